//! Findings about two hosts' rails as a whole: one that a host lacks, those left untested, those that pass
//! only alone, and traffic between unlike rails.

use super::dead_path::ProbedPath;
use super::kinds::*;
use crate::host::DeviceKind;
use crate::host::inventory::UsablePort;
use crate::model::{Finding, Host, Kind, Pair, Severity, Side, Subject, Target, hostlist, rail_name};
use crate::path::rails::{self, Rail};
use crate::path::selection::Part;
use crate::path::{HostView, Path};
use crate::units::counted;

/// What rails can do to each other by sharing a host's memory, cores and limits.
static CROWDING: [&Kind; 15] = [
    &ACS_IOMMU,
    &GPU_BAR_SMALL,
    &GPU_NIC_DISTANCE,
    &BANDWIDTH_LOW,
    &BELOW_MIN_GBPS,
    &BOND_NOT_FILLED,
    &SOME_FLOWS_SLOW,
    &TEST_TOO_LIGHT,
    &SENDER_PAUSED,
    &RECEIVER_PAUSING,
    &RECEIVER_DISCARDING,
    &FABRIC_PATH_COLLISION,
    &RECEIVER_NOT_READY,
    &SERVER_LIMIT,
    &PROCESS_LIMIT,
];
/// What the load of other rails can bring on too, but what a healthy fabric never does.
static LOSS: [&Kind; 2] = [&LOSSY_FABRIC, &TRANSFER_FAILED];

/// The rails' names, folded as in `mlx5_[0-3]`.
pub fn folded<'a>(rails: impl IntoIterator<Item = &'a Rail>) -> String {
    let names: Vec<_> = rails.into_iter().map(Rail::name).collect();
    hostlist::fold(names.iter().map(String::as_str))
}

/// The error for a rail that one host lacks.
pub fn missing(rail: &Rail, views: &Pair<HostView>) -> Option<Finding> {
    let (lacking, _) = rail.ports.each().into_iter().find(|(_, port)| port.is_none())?;
    let port = rail.ports[lacking.other()].as_ref()?;
    let (inventory, other) = (&views[lacking].inventory, &views[lacking.other()].inventory.host);
    let (name, in_use) = (&inventory.host, rails::in_use(inventory.ports.iter().filter(|p| !p.management)));
    let in_use: Vec<_> = in_use.iter().map(|port| rail_name(&port.device, port.number)).collect();
    let has = (!in_use.is_empty())
        .then(|| format!("{name} has {} in use", hostlist::fold(in_use.iter().map(String::as_str))));
    // If the host has another port of that name, the name would point at a healthy one.
    let is_free = !inventory.ports.iter().any(|own| own.device == port.device);
    let subject = Subject {
        host: Some(name.clone()),
        device: is_free.then(|| port.device.clone()),
        port: is_free.then_some(port.number),
        rail: Some(rail.name()),
        ..Subject::default()
    };
    let finding = RAIL_MISSING
        .error(lacking, format!("{name} has no port that goes with {port} of {other}"))
        .all_evidence(has)
        .all_evidence(inventory.obstacles.iter().take(8).cloned())
        .fix(format!(
            "on {name}: run `rdmakit doctor`, and look for the adapter in `lspci` and `dmesg`; if the hosts \
             are meant to differ, name the rails with -d, or both ends with -d and --remote-device"
        ));
    let selection = views[lacking].selection.as_ref();
    let reasons: Vec<_> =
        selection.iter().flat_map(|own| own.reasons(Part::Ports)).map(ToString::to_string).collect();
    let finding = match selection.filter(|_| !reasons.is_empty()) {
        None => finding,
        Some(own) => finding.all_evidence(reasons).fix(format!(
            "next: on {name}, `rdmakit devices --as {}` shows whether its settings leave the port out, or it \
             has none",
            own.library.argument()
        )),
    };
    Some(finding.about(subject))
}

/// The note that a test left these rails out. It is a warning if one is down and the user has not `narrowed`
/// the test. `host_arguments` reach the peer.
pub fn untested(
    others: &[&Rail],
    views: &Pair<HostView>,
    narrowed: bool,
    host_arguments: &str,
) -> Option<Finding> {
    let verb = if others.len() == 1 { "was" } else { "were" };
    let summary = format!(
        "{} {verb} not tested: {}",
        counted(others.len(), "other rail"),
        folded(others.iter().copied())
    );
    let subject = Subject { host: Some(views.local.inventory.host.clone()), ..Subject::default() };
    let ends = others.iter().flat_map(|rail| rail.ports.each());
    let down =
        ends.filter_map(|(host, port)| Some((host, port.as_ref().filter(|port| rails::is_down(port))?)));
    let down: std::collections::BTreeSet<_> =
        down.map(|(host, port)| format!("{port} on {} is down", views[host].inventory.host)).collect();
    let severity = if down.is_empty() || narrowed { Severity::Note } else { Severity::Warning };
    let fix = format!("`rdmakit check{host_arguments} --all-rails` tests every rail");
    let finding = PORT_UNTESTED.at(severity, Side::Both, summary).all_evidence(down);
    (!others.is_empty()).then(|| finding.fix(fix).about(subject))
}

/// The warning for a HOST that is this machine under another name than that of loopback.
pub fn same_machine(target: &Target, views: &Pair<HostView>) -> Option<Finding> {
    let [ours, theirs] = [&views.local, &views.remote].map(|view| {
        let adapters = view.inventory.ports.iter().filter(|port| port.kind == DeviceKind::Adapter);
        (&view.inventory.host, adapters.map(|port| port.node_guid).collect::<Vec<_>>())
    });
    let is_loopback =
        target.host == "localhost" || target.host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
    (ours == theirs && ours.1.iter().any(|&guid| guid != 0) && !is_loopback).then(|| {
        let summary = format!("{} is this machine, so no link to another host is tested", target.host);
        SAME_MACHINE.warning(Side::Both, summary).fix("name another host")
    })
}

/// What to do about ports that are down, have no address, and so are on no rail.
pub const SPARE_OR_LOST: &str = "if they are meant to be up, look at their switch; naming the rails with -d \
                                 makes a lost one an error, and leaves spare ports out";

/// The finding for ports that are down on both hosts and have no address. They may be uncabled, or behind a
/// dead switch.
pub fn down_on_both(all: &[Rail], views: &Pair<HostView>) -> Option<Finding> {
    let down = |host: Host| views[host].inventory.ports.iter().filter(|port| rails::is_down(port));
    let ports: Vec<_> = down(Host::Local)
        .filter(|port| {
            down(Host::Remote).any(|other| (&other.device, other.number) == (&port.device, port.number))
        })
        .filter(|port| !all.iter().any(|rail| rail.is_named_by(Host::Local, &rails::pick(port, None))))
        .collect();
    let names: Vec<_> = ports.iter().map(|port| rail_name(&port.device, port.number)).collect();
    let may_be_lost = ports.iter().any(|port| rails::may_be_lost(port, &views.local.inventory.ports));
    let severity = if may_be_lost { Severity::Warning } else { Severity::Note };
    let summary =
        format!("down on both hosts, and not tested: {}", hostlist::fold(names.iter().map(String::as_str)));
    (!names.is_empty()).then(|| PORT_UNTESTED.at(severity, Side::Both, summary).fix(SPARE_OR_LOST))
}

/// The error for a rail with an address at only one end.
pub fn lost_address(path: &Path) -> Option<Finding> {
    let lacks = path.ends.map(|end| end.port.lacks_address());
    (lacks.local != lacks.remote).then(|| {
        let consequence = "applications cannot use this rail";
        path.set_subject(super::choice::no_routable_address(path, Severity::Error, consequence))
    })
}

fn may_be_crowding(finding: &&Finding) -> bool {
    finding.severity > Severity::Note && (CROWDING.contains(&finding.kind) || LOSS.contains(&finding.kind))
        || finding.severity == Severity::Error && *finding.kind == MEMLOCK_LIMIT
}

/// Whether a rail with these findings, measured beside others, must be measured alone before it is blamed.
pub fn needs_test_alone(findings: &[Finding]) -> bool {
    findings.iter().any(|finding| may_be_crowding(&finding))
}

/// What a rail's first test proved and its test alone missed, unless the other rails' load can have caused
/// it.
pub fn missed_alone(together: &[Finding], alone: &[Finding]) -> Vec<Finding> {
    let own = [
        &SOME_FLOWS_DROPPED,
        &PATH_MTU_BLACKHOLE,
        &LINK_FLAP_ERRORS,
        &BOND_FAILOVER,
        &PACKET_CORRUPTION,
        &DATA_CORRUPTION,
    ];
    let is_missed =
        |found: &&Finding| own.contains(&found.kind) && alone.iter().all(|again| again.kind != found.kind);
    together.iter().filter(is_missed).cloned().collect()
}

#[test]
fn a_proven_fault_outlives_the_test_alone() {
    let together = [SOME_FLOWS_DROPPED.error(Side::Path, ""), BANDWIDTH_LOW.warning(Side::Path, "")];
    let kept = missed_alone(&together, &[]);
    assert_eq!(kept.iter().map(|finding| finding.kind.id).collect::<Vec<_>>(), ["some-flows-dropped"]);
    assert!(passes_alone(&together, &kept, 7).is_none() && missed_alone(&together, &kept).is_empty());
}

/// The finding for a rail that had the findings `together` beside `others` more rails, and has none such
/// `alone`.
pub fn passes_alone(together: &[Finding], alone: &[Finding], others: usize) -> Option<Finding> {
    if needs_test_alone(alone) || alone.iter().any(|finding| finding.severity == Severity::Error) {
        return None;
    }
    let causes: Vec<_> = together.iter().filter(may_be_crowding).collect();
    let others = counted(others, "other rail");
    let finding = if causes.iter().any(|cause| LOSS.contains(&cause.kind)) {
        PASSES_ALONE
            .warning(Side::Path, format!("the rail lost packets beside {others}, and passed alone"))
            .fix(
                "next: run it again; if only all rails at once lose packets, look at PFC on the hosts and \
                 the switches, and otherwise for an outage in the switches' logs",
            )
    } else {
        let summary = format!(
            "the rail fell short beside {others}, and passed alone: the limit is one that the rails share, \
             such as memory, PCIe or cores"
        );
        PASSES_ALONE.note(Side::Both, summary).fix(
            "if all rails must fill at once from host memory, give the test a core for each, and see what \
             `rdmakit doctor` says on both hosts",
        )
    };
    let lines =
        causes.iter().flat_map(|cause| [&cause.summary].into_iter().chain(cause.evidence.iter().take(3)));
    Some(finding.all_evidence(lines.map(|line| format!("together: {line}"))))
}

/// Whether a job would spread over both rails. A storage bond beside the GPUs' rails is on a network of its
/// own.
pub fn are_of_one_kind(a: &Pair<&UsablePort>, b: &Pair<&UsablePort>) -> bool {
    let kind = |port: &UsablePort| (port.link_layer, port.transport, port.total_gbps > port.data_gbps);
    let rate = |ends: &Pair<&UsablePort>| {
        ends.local.data_gbps.into_iter().chain(ends.remote.data_gbps).reduce(f64::max)
    };
    kind(a.local) == kind(b.local) && rate(a) == rate(b)
}

/// The findings of `--cross-rail`.
pub fn across(probed: &[ProbedPath], host_arguments: &str) -> Option<Finding> {
    const MOST_LISTED: usize = 8;
    let failed: Vec<_> = probed.iter().filter(|tried| !tried.passed()).collect();
    if probed.is_empty() {
        let summary = "no two working rails are of one kind and rate, so nothing was probed across rails";
        return Some(
            PORT_UNTESTED.note(Side::Both, summary).fix("to test two ports, use -d and --remote-device"),
        );
    }
    let first = failed.first()?;
    let faults = failed.iter().flat_map(|tried| tried.result.each());
    let own = faults.filter_map(|(host, fate)| Some((host, fate.fault.as_ref()?)));
    // A probe that a host could not make says nothing about the network.
    if let Some((host, fault)) =
        own.into_iter().find(|(_, fault)| fault.distance() <= 1 && !fault.is_silence())
    {
        return Some(super::run::fault(&first.path, host, fault));
    }
    let mut from = std::collections::BTreeMap::<_, Vec<_>>::new();
    for tried in &failed {
        let names = tried.path.ends.map(|end| rail_name(&end.port.device, end.port.number));
        from.entry(names.local).or_default().push(names.remote);
    }
    let hosts = first.path.ends.map(|end| &end.host);
    let lines = from.iter().take(MOST_LISTED).map(|(local, remotes)| {
        let remotes = hostlist::fold(remotes.iter().map(String::as_str));
        format!("{} {local} does not reach {} {remotes}", hosts[Host::Local], hosts[Host::Remote])
    });
    let summary = format!("no packet passes on {} of {} pairs of unlike rails", failed.len(), probed.len());
    let finding = RAILS_NOT_CONNECTED.error(Side::Path, summary).all_evidence(lines).fix(format!(
        "if the rails are meant to be joined, `rdmakit ping{host_arguments} {}` looks for the cause; if not, \
         keep jobs on their rails with NCCL_CROSS_NIC=0",
        super::choice::flags_for(&first.path)
    ));
    Some(finding.about(Subject { host: Some(hosts.remote.clone()), ..Subject::default() }))
}

#[test]
fn this_machine_under_its_own_name_is_no_second_host() {
    let mut views = crate::path::fixtures::two_roce_hosts();
    let is_same = |views: &_, host: &str| same_machine(&host.parse().unwrap(), views).is_some();
    assert!(!is_same(&views, "node1"));
    views.remote = views.local.clone();
    assert_eq!(["node1", "127.0.0.1", "localhost"].map(|host| is_same(&views, host)), [true, false, false]);
}
