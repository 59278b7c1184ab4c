//! Audits one host from its snapshot, for `doctor` and to explain a failed test.
//!
//! The audit first follows the chain from PCI function to GID for each port. Only the first missing step, the
//! gap, is reported, since the rest follows from it. Then the tables of rules below look for what limits the
//! ports that work.

mod access;
mod adapter;
mod arp;
mod bond;
mod defaults;
mod down_ports;
mod egress;
mod gids;
mod gpu;
mod health;
mod kernel;
mod link;
mod network;
mod partitions;
mod process;
mod roce_switch;
mod routes;
mod unequal_rails;
mod virtual_function;

pub use egress::{Egress, KernelRoutes, egress_sources, egress_to};
pub use gids::preferred;

use super::kinds::*;
use crate::host::snapshot::Snapshot;
use crate::host::{Device, Function, Port};
use crate::model::{Finding, Host, Severity, Subject};
use crate::name::Name;
use crate::path::PortFilter;
use rdmakit_verbs::PortState;
use std::fmt;

/// The most ports that are audited: more than a host has, and few enough for rules that compare every pair.
const MOST_PORTS: usize = 512;

type PortRule = fn(&Audit, DevicePort) -> Option<Finding>;

/// Applied to each working port.
const PORT_RULES: &[PortRule] = &[
    gids::foreign_gids,
    gids::only_link_local,
    routes::emptied_table,
    arp::shared_subnet,
    partitions::limited_at_index_0,
    bond::weak_member,
    process::cgroup_quota,
];

/// Applied to each working port of a real adapter. A software device's speed is that of the CPU.
const ADAPTER_RULES: &[PortRule] = &[
    health::firmware_errors,
    health::pcie_errors,
    adapter::pcie_bandwidth,
    adapter::relaxed_ordering,
    bond::not_offloaded,
    link::low_rate,
    link::saturated_counter,
    virtual_function::active_without_guid,
    network::mtu,
    network::flow_control,
];

/// Applied once, if any port works.
const HOST_RULES: &[fn(&Audit) -> Option<Finding>] = &[
    gids::no_ipoib,
    process::memlock,
    process::numa,
    process::governor,
    process::clock,
    kernel::cm_module,
    kernel::vendor_stack,
    defaults::mixed_link_layers,
    defaults::no_common_gid_index,
    gpu::peer_memory,
    gpu::redirection,
    gpu::distance,
];

/// One port of one device.
#[derive(Clone, Copy)]
struct DevicePort<'a> {
    device: &'a Device,
    port: &'a Port,
}

impl fmt::Display for DevicePort<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.device.name, self.port.number)
    }
}

impl<'a> DevicePort<'a> {
    fn all(snapshot: &'a Snapshot) -> impl Iterator<Item = Self> {
        let devices = snapshot.devices.iter();
        devices.flat_map(|device| device.ports.iter().map(move |port| Self { device, port })).take(MOST_PORTS)
    }

    fn function(self) -> Option<&'a Function> {
        self.device.function.as_ref()
    }

    /// The part of a finding's subject that names this port. `examine` adds the host.
    fn subject(self) -> Subject {
        let (device, interface) = (Some(self.device.name.clone()), self.port.netdev.clone());
        Subject { device, port: Some(self.port.number), interface, ..Subject::default() }
    }

    fn is_active(self) -> bool {
        self.port.state == Some(PortState::Active)
    }

    fn is_roce(self) -> bool {
        self.port.is_ethernet() && !self.device.iwarp
    }
}

/// What every rule is given.
struct Audit<'a> {
    snapshot: &'a Snapshot,
    side: Host,
    host: &'a Name,
    /// True when the audit is for a test, whose report leaves out what concerns only other programs.
    for_test: bool,
    /// The working ports: those that the user asked about and that have no gap.
    usable: Vec<DevicePort<'a>>,
}

/// The first thing that is missing for a device or a port.
struct Gap {
    finding: Finding,
    /// The finding's severity if another port works. `None` drops it, as for a port that nobody uses.
    if_another_works: Option<Severity>,
}

/// Audits the whole host, or, given the `port` that a test has opened, only that port and the host's
/// settings.
pub fn audit(snapshot: &Snapshot, side: Host, port: Option<(&Name, u8)>) -> Vec<Finding> {
    let Some((device, number)) = port else {
        return examine(snapshot, side, &[PortFilter::default()], false);
    };
    // The soft device is in no snapshot, and needs none of what is audited.
    if !DevicePort::all(snapshot).any(|target| target.device.name == *device && target.port.number == number)
    {
        return Vec::new();
    }
    let pick = PortFilter { device: Some(device.clone()), port: Some(number), gid_index: None };
    examine(snapshot, side, &[pick], true)
}

/// The first thing that keeps programs off a port, whether or not other ports work.
pub(super) fn obstacle(snapshot: &Snapshot, device: &Device, port: &Port) -> Option<Finding> {
    let audit =
        Audit { snapshot, side: Host::Local, host: &snapshot.host, for_test: true, usable: Vec::new() };
    let gap = access::gap(&audit, device).or_else(|| audit.port_gap(DevicePort { device, port }));
    gap.map(|gap| gap.finding)
}

/// Audits this host, or only the device, port and GID that the user has named.
pub fn audit_pick(snapshot: &Snapshot, pick: &PortFilter) -> Vec<Finding> {
    audit_devices(snapshot, pick, &[])
}

/// As [`audit_pick`], for each of `devices` if there are any. An interface's name stands for its port.
pub fn audit_devices(snapshot: &Snapshot, pick: &PortFilter, devices: &[Name]) -> Vec<Finding> {
    let on_host = |name: Option<&Name>| {
        let has_interface = |target: &DevicePort| {
            let of_gids = target.port.gids.iter().filter_map(|slot| slot.netdev.as_ref());
            let mut all = of_gids.chain(snapshot.interfaces_of(target.port).map(|own| &own.name));
            name.is_some() && (target.port.netdev.as_ref() == name || all.any(|own| Some(own) == name))
        };
        let is_device = snapshot.devices.iter().any(|device| Some(&device.name) == name);
        match DevicePort::all(snapshot).find(has_interface).filter(|_| !is_device) {
            Some(DevicePort { device, port }) => PortFilter {
                device: Some(device.name.clone()),
                port: pick.port.or(Some(port.number)),
                ..*pick
            },
            None => PortFilter { device: name.cloned(), ..*pick },
        }
    };
    let names = devices.iter().map(Some).chain(devices.is_empty().then_some(pick.device.as_ref()));
    examine(snapshot, Host::Local, &names.map(on_host).collect::<Vec<_>>(), false)
}

fn examine(snapshot: &Snapshot, side: Host, picks: &[PortFilter], for_test: bool) -> Vec<Finding> {
    let of_pick = |pick| {
        let mut audit = Audit { snapshot, side, host: &snapshot.host, for_test, usable: Vec::new() };
        match audit.find_gaps(pick) {
            Err(finding) => vec![*finding],
            Ok(gaps) if audit.usable.is_empty() => gaps.into_iter().map(|gap| gap.finding).collect(),
            Ok(gaps) => audit.judge_working_host(gaps, pick),
        }
    };
    let mut findings = down_ports::join(snapshot, picks.iter().flat_map(of_pick).collect());
    for finding in &mut findings {
        finding.subject.get_or_insert_default().host = Some(snapshot.host.clone());
    }
    condense(findings)
}

impl Audit<'_> {
    /// The findings of a host on which some port works, so that the `gaps` of the others matter less.
    fn judge_working_host(&self, gaps: Vec<Gap>, pick: &PortFilter) -> Vec<Finding> {
        let forced =
            |&target: &DevicePort| Some(gids::forced(self, target, pick.gid_index?)?.about(target.subject()));
        let mut findings: Vec<_> = self.usable.iter().filter_map(forced).collect();
        findings.extend(
            gaps.into_iter()
                .filter_map(|gap| Some(Finding { severity: gap.if_another_works?, ..gap.finding })),
        );
        for (rules, ports) in [(PORT_RULES, self.usable.clone()), (ADAPTER_RULES, self.adapters().collect())]
        {
            for rule in rules {
                findings.extend(
                    ports.iter().filter_map(|&target| Some(rule(self, target)?.about(target.subject()))),
                );
            }
        }
        findings.extend(unequal_rails::differences(self));
        findings.extend(HOST_RULES.iter().filter_map(|rule| rule(self)));
        findings
    }

    fn port_gap(&self, target: DevicePort) -> Option<Gap> {
        [link::gap, roce_switch::gap, gids::gap].iter().find_map(|gap| gap(self, target))
    }

    /// Puts the working ports in `usable`, and returns the others' gaps, the likeliest to matter first.
    fn find_gaps(&mut self, pick: &PortFilter) -> Result<Vec<Gap>, Box<Finding>> {
        let snapshot = self.snapshot;
        let has_port = |device: &Device| {
            pick.port.is_none_or(|number| {
                device.timed_out || device.ports.iter().any(|port| port.number == number)
            })
        };
        let named =
            |device: &Device| pick.device.as_ref().map_or(!device.management, |name| device.name == *name);
        let devices: Vec<_> =
            snapshot.devices.iter().filter(|device| named(device) && has_port(device)).collect();
        if devices.is_empty() && snapshot.devices.iter().any(|device| !device.management) {
            return Err(self.no_such_device(pick).into());
        }
        let mut gaps = Vec::new();
        for &device in &devices {
            let ports =
                device.ports.iter().filter(|port| pick.port.is_none_or(|number| port.number == number));
            if let Some(gap) = access::gap(self, device) {
                let idle = !device.timed_out && ports.clone().all(|port| port.state == Some(PortState::Down));
                let subject = Subject { device: Some(device.name.clone()), ..Subject::default() };
                gaps.push(Gap {
                    finding: gap.finding.about(subject),
                    if_another_works: gap.if_another_works.filter(|_| !idle),
                });
                continue;
            }
            for target in ports.map(|port| DevicePort { device, port }) {
                match self.port_gap(target) {
                    Some(gap) => gaps.push(Gap { finding: gap.finding.about(target.subject()), ..gap }),
                    None => self.usable.push(target),
                }
            }
        }
        self.usable.truncate(MOST_PORTS);
        if pick.device.is_none() || devices.is_empty() {
            gaps.extend(kernel::gaps(self));
        }
        if gaps.is_empty() && self.usable.is_empty() {
            return Err(kernel::no_device(self).into());
        }
        gaps.sort_by_key(|gap| std::cmp::Reverse(gap.if_another_works));
        // Beside a port that somebody uses, the idle ones would only distract.
        if gaps.first().is_some_and(|gap| gap.if_another_works >= Some(Severity::Warning)) {
            gaps.retain(|gap| gap.if_another_works.is_some());
        }
        Ok(gaps)
    }

    fn no_such_device(&self, pick: &PortFilter) -> Finding {
        let what = match (&pick.device, pick.port) {
            (Some(device), Some(port)) => format!("port {device}/{port}"),
            (Some(device), None) => format!("device {device}"),
            (None, port) => format!("port {}", port.unwrap_or_default()),
        };
        NO_SUCH_DEVICE
            .error(self.side, format!("{} has no {what}", self.host))
            .evidence(format!("{} has {}", self.host, list(DevicePort::all(self.snapshot))))
            .fix("name one of those, or leave out -d and -i")
    }

    /// The working ports of real adapters.
    fn adapters(&self) -> impl Iterator<Item = DevicePort<'_>> + Clone {
        self.usable.iter().copied().filter(|target| target.device.is_adapter())
    }
}

/// Joins the first 16 items with commas, and counts the rest.
pub(super) fn list(items: impl IntoIterator<Item = impl fmt::Display>) -> String {
    let mut items = items.into_iter();
    let shown = items.by_ref().take(16).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Sorts findings worst first, and merges those of one kind and severity, so that eight adapters with one
/// fault make one finding. It keeps the first's subject, and quotes the others and any fix that differs.
fn condense(findings: Vec<Finding>) -> Vec<Finding> {
    const MOST_QUOTED: usize = 15;
    let mut groups: Vec<(Finding, Vec<Finding>)> = Vec::new();
    for finding in findings {
        let alike = |other: &Finding| (other.kind, other.severity) == (finding.kind, finding.severity);
        let is_new = |other: &Finding| other.summary != finding.summary;
        match groups.iter_mut().find(|(first, _)| alike(first)) {
            Some((first, rest)) if is_new(first) && rest.iter().all(is_new) => rest.push(finding),
            Some(_) => {}
            None => groups.push((finding, Vec::new())),
        }
    }
    groups.sort_by_key(|(first, _)| std::cmp::Reverse(first.severity));
    let join = |(first, rest): (Finding, Vec<Finding>)| {
        let also = rest.iter().take(MOST_QUOTED).map(|other| match other.fix == first.fix {
            true => format!("also: {}", other.summary),
            false => format!("also: {}; fix: {}", other.summary, other.fix),
        });
        let more = (rest.len() > MOST_QUOTED).then(|| format!("and {} more", rest.len() - MOST_QUOTED));
        let lines: Vec<_> = also.chain(more).collect();
        first.all_evidence(lines)
    };
    groups.into_iter().map(join).collect()
}
