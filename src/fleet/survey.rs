//! Compares the fleet's ports without traffic: which differ from the rest, and which `mesh` left untested.

use super::matrix::RailResults;
use super::rails::{self, RailFilter};
use super::{Member, folded};
use crate::diagnose::kinds::*;
use crate::diagnose::rails::SPARE_OR_LOST;
use crate::diagnose::{pcie, wording};
use crate::host::DeviceKind;
use crate::host::inventory::UsablePort;
use crate::model::gpu::MemoryName;
use crate::model::library::Library;
use crate::model::{Finding, FindingRecord, Severity, Side, fleet};
use crate::path::rails as port_rules;
use crate::units::figure;
use rdmakit_verbs::{LinkLayer, Mtu, PortState};
use std::collections::BTreeMap;

type Fact = fn(&fleet::PortSummary) -> Option<String>;

/// The facts that are compared: each one's name in a sentence, how much a difference matters, and its value.
const COMPARED: [(&str, Severity, Fact); 5] = [
    ("rate", Severity::Warning, fleet::PortSummary::rate),
    ("number of links", Severity::Warning, |port| {
        Some(format!("{:.0}", (port.total_gbps? / port.data_gbps?).max(1.0)))
    }),
    ("PCIe link", Severity::Warning, |port| port.pcie.as_ref().map(ToString::to_string)),
    ("MTU", Severity::Warning, |port| port.active_mtu.map(|mtu| mtu.to_string())),
    ("firmware", Severity::Note, |port| port.firmware.clone()),
];

pub(super) fn facts(members: &[Member], matrix: &RailResults, member: usize) -> Option<fleet::PortSummary> {
    let port = matrix.rail.port(members, member)?;
    // A port that is down reports a rate and an MTU that it does not have.
    let active = port.state == PortState::Active;
    let mtu = matrix.mtus[member].or((active && port.kind != DeviceKind::Soft).then_some(port.active_mtu));
    Some(fleet::PortSummary {
        device: port.device.to_string(),
        port: port.number,
        data_gbps: port.data_gbps.filter(|_| active),
        total_gbps: port.total_gbps.filter(|_| active),
        active_mtu: mtu.map(Mtu::bytes),
        pcie: port.pcie.clone(),
        firmware: port.firmware.clone(),
        memory: matrix.memory[member],
    })
}

/// The note for hosts that were asked for GPU memory, and have none but the host's.
pub(super) fn unified_memory(members: &[Member], matrices: &[RailResults]) -> Option<Finding> {
    let used_host_memory = |&member: &u32| {
        matrices.iter().any(|matrix| matrix.memory[member as usize] == Some(MemoryName::Host))
    };
    let hosts: Vec<_> = (0..members.len() as u32).filter(used_host_memory).collect();
    (!hosts.is_empty()).then(|| {
        crate::diagnose::gpu::unified(Side::Remote, &format!("the GPU of {}", super::folded(members, hosts)))
    })
}

pub(super) fn differences(members: &[Member], matrix: &RailResults) -> Vec<Finding> {
    let all: Vec<_> = (0..members.len()).map(|member| facts(members, matrix, member)).collect();
    let of_ports = COMPARED.into_iter().map(|(what, severity, fact)| {
        (what, severity, all.iter().map(|facts| fact(facts.as_ref()?)).collect())
    });
    let classes = matrix.traffic_classes.iter().map(|class| Some(format!("class {}", (*class)?))).collect();
    let compare = |(what, severity, values): (&str, Severity, Vec<Option<String>>)| {
        let mut by_value: BTreeMap<String, Vec<u32>> = BTreeMap::new();
        for (member, value) in (0..).zip(values).filter_map(|(member, value)| Some((member, value?))) {
            by_value.entry(value).or_default().push(member);
        }
        let mut kinds: Vec<_> = by_value.into_iter().collect();
        kinds.sort_by_key(|(_, hosts)| std::cmp::Reverse(hosts.len()));
        let ([(_, most), (_, next), ..], rail) = (&kinds[..], &matrix.rail.name) else { return None };
        let summary = if most.len() > next.len() {
            let odd = folded(members, kinds[1..].iter().flat_map(|(_, hosts)| hosts.clone()));
            format!("the {what} of {odd} on rail {rail} differs from the rest")
        } else {
            format!("the hosts differ in their {what} on rail {rail}")
        };
        let lines = kinds.iter().map(|(value, hosts)| format!("{value}: {}", folded(members, hosts.clone())));
        Some(
            HOSTS_DIFFER
                .at(severity, Side::Remote, summary)
                .all_evidence(lines)
                .fix("if that is not intended, compare `rdmakit doctor` on one host of each kind"),
        )
    };
    of_ports.chain([("traffic class", Severity::Warning, classes)]).filter_map(compare).collect()
}

/// Lines of evidence, each with the hosts that it is true of.
#[derive(Default)]
struct ValueCounts(BTreeMap<String, Vec<u32>>);

impl ValueCounts {
    /// An error if one line is true of most of the `hosts`, as it is of a rail that the fleet has lost.
    fn severity(&self, hosts: usize) -> Severity {
        if self.0.values().any(|those| 2 * those.len() > hosts) { Severity::Error } else { Severity::Warning }
    }

    fn add(&mut self, line: String, member: usize) {
        self.0.entry(line).or_default().push(member as u32);
    }

    /// Makes one finding of all the lines, if there are any. `finding` is given all of their hosts, folded.
    fn finding(self, members: &[Member], finding: impl FnOnce(String) -> Finding) -> Option<Finding> {
        let lines = self.0.iter().map(|(line, hosts)| format!("{line}: {}", folded(members, hosts.clone())));
        (!self.0.is_empty())
            .then(|| finding(folded(members, self.0.values().flatten().copied())).all_evidence(lines))
    }
}

/// One finding for each kind of mistake in the hosts' settings for `library`. A port that the library would
/// leave out is on no rail, so no test shows it.
pub(super) fn library_settings(members: &[Member], library: Library) -> Vec<Finding> {
    let mut by_kind = BTreeMap::<_, (Vec<u32>, &FindingRecord)>::new();
    for (index, member) in (0..).zip(members) {
        for found in &member.settings_findings {
            let (hosts, _) = by_kind.entry((found.severity, &found.id)).or_insert((Vec::new(), found));
            hosts.extend((hosts.last() != Some(&index)).then_some(index));
        }
    }
    let finding = |(hosts, example): (Vec<u32>, &FindingRecord)| {
        let first = &members[hosts[0] as usize].name;
        let summary = format!("the settings of {library} are amiss on {}", folded(members, hosts));
        let lines = [&example.summary].into_iter().chain(example.evidence.iter().take(4));
        let finding =
            by_id(&example.id)?.at(example.severity, Side::Remote, summary).all_evidence(lines.cloned());
        Some(finding.fix(format!(
            "next: on {first}, run `rdmakit doctor --as {}` in the job's environment",
            library.argument()
        )))
    };
    by_kind.into_values().rev().filter_map(finding).collect()
}

/// Reports PCIe links that carry less than their ports. Such a link lowers the ceiling, so no figure shows
/// it.
pub(super) fn narrow_pcie(members: &[Member], matrices: &[RailResults]) -> Vec<Finding> {
    let [mut faulty, mut by_design] = <[ValueCounts; 2]>::default();
    for (matrix, member) in
        matrices.iter().flat_map(|matrix| (0..members.len()).map(move |member| (matrix, member)))
    {
        let (Some(port), free) = (matrix.rail.port(members, member), f64::from(matrix.link_gbps[member]))
        else {
            continue;
        };
        if let Some(link) = port.pcie.as_ref().filter(|link| link.payload_gbps() < free) {
            let narrow =
                if pcie::severity(port.pcie_cause) == Severity::Note { &mut by_design } else { &mut faulty };
            narrow.add(
                format!(
                    "{port} has {link}, which carries {} of {} Gb/s",
                    figure(link.payload_gbps()),
                    figure(free)
                ),
                member,
            );
        }
    }
    let summary = |hosts| format!("PCIe holds ports of {hosts} below what their links could carry");
    let faulty = faulty.finding(members, |hosts| {
        PCIE_LINK_LIMITED
            .warning(Side::Remote, summary(hosts))
            .fix("run `rdmakit doctor` on one of them, which shows what the card and its slot can do")
    });
    let by_design = by_design.finding(members, |hosts| {
        PCIE_LINK_LIMITED
            .note(Side::Remote, summary(hosts))
            .fix("none needed; that is the best that this hardware can do")
    });
    faulty.into_iter().chain(by_design).collect()
}

/// Reports the ports that are on no rail, such as one that most hosts have lost, unless the user chose the
/// rails.
pub(super) fn untested_ports(
    members: &[Member],
    matrices: &[RailResults],
    filter: &RailFilter,
) -> Vec<Finding> {
    let [mut unmanaged, mut down, mut active, mut unaddressed] = <[ValueCounts; 4]>::default();
    let listed = members.iter().filter(|member| member.host_ports.is_some()).count();
    let mut uses = BTreeMap::<_, usize>::new();
    for port in members.iter().flat_map(|member| rails::in_use(member, filter)) {
        *uses.entry(port.to_string()).or_default() += 1;
    }
    // A few hosts may have a cable more than the rest by design.
    let is_used_elsewhere =
        |port: &UsablePort| uses.get(&port.to_string()).is_some_and(|&n| n >= listed.div_ceil(4).max(2));
    let mut may_be_lost = false;
    for (index, member) in members.iter().enumerate().filter(|_| filter.subnets.is_empty()) {
        let tested: Vec<_> = matrices.iter().filter_map(|matrix| matrix.rail.port(members, index)).collect();
        let is_left_out = |port: &&UsablePort| !tested.iter().any(|tested| std::ptr::eq(*tested, *port));
        rails::in_use(member, filter)
            .into_iter()
            .filter(is_left_out)
            .for_each(|port| active.add(port.to_string(), index));
        // With no rail at all, the diagnosis has said why.
        let Some(host_ports) = member.host_ports.as_ref().filter(|_| !tested.is_empty()) else { continue };
        let counts = |port: &&UsablePort| filter.allows(port);
        for port in host_ports.ports.iter().filter(is_left_out).filter(counts) {
            match (port.state, port.link_layer) {
                (PortState::Active | PortState::Unknown, _) => {}
                (PortState::Init, LinkLayer::Infiniband) => unmanaged.add(port.to_string(), index),
                _ if port_rules::has_address(port) || is_used_elsewhere(port) => {
                    down.add(port.to_string(), index);
                }
                _ if port_rules::is_down(port) => {
                    may_be_lost |= port_rules::may_be_lost(port, &host_ports.ports);
                    unaddressed.add(port.to_string(), index);
                }
                _ => {}
            }
        }
    }
    let others_managed = members.iter().flat_map(rails::ports).any(UsablePort::has_subnet_manager);
    let severities = [&unmanaged, &down].map(|ports| ports.severity(listed));
    let findings = [
        unmanaged.finding(members, |hosts| {
            NO_SUBNET_MANAGER
                .at(
                    severities[0],
                    Side::Remote,
                    format!(
                        "ports of {hosts} have a link that no subnet manager has configured, and were not \
                         tested"
                    ),
                )
                .fix(wording::subnet_manager_fix(others_managed))
        }),
        down.finding(members, |hosts| {
            PORT_DOWN
                .at(
                    severities[1],
                    Side::Remote,
                    format!("ports of {hosts} that have an address, or that other hosts use, are down"),
                )
                .fix(
                    "if many hosts have lost the same port, look at that rail's switch; otherwise run \
                     `rdmakit doctor` there",
                )
        }),
        unaddressed.finding(members, |hosts| {
            let severity = if may_be_lost { Severity::Warning } else { Severity::Note };
            let summary = format!("ports of {hosts} are down and have no address, and were not tested");
            PORT_UNTESTED.at(severity, Side::Remote, summary).fix(SPARE_OR_LOST)
        }),
        active.finding(members, |_| {
            PORT_UNTESTED
                .note(
                    Side::Remote,
                    "some active ports are on no rail that most hosts have, and were not tested",
                )
                .fix("test those hosts by themselves")
        }),
    ];
    findings.into_iter().flatten().collect()
}
