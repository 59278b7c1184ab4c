//! The audit of one host. First the chain from PCI function to GID, of which only the first gap counts,
//! since the rest follows from it. Then what limits the ports that work.

mod access;
mod adapter;
mod egress;
mod gids;
mod gpu;
mod kernel;
mod link;
mod network;
mod process;

pub use egress::{Egress, egress_to};
pub use gids::preferred;

use super::kinds::*;
use crate::host::snapshot::Snapshot;
use crate::host::{Device, Function, Port};
use crate::model::{Finding, Host, Severity};
use crate::name::Name;
use crate::path::PortFilter;
use rdmakit_verbs::PortState;
use std::fmt;

/// More than a host has, and few enough for rules that compare every pair.
const MOST_PORTS: usize = 512;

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
    /// Whether a test is asking, to which what concerns only other programs is noise.
    for_test: bool,
    /// The ports in question in whose chain no gap was found.
    usable: Vec<DevicePort<'a>>,
}

/// The first thing that is missing for a device or a port.
struct Gap {
    finding: Finding,
    /// What it amounts to if another port works. A port that nobody uses is not worth a word.
    otherwise: Option<Severity>,
}

/// The whole host, or only what concerns the host as such and one port that a test has opened.
pub fn audit(snapshot: &Snapshot, side: Host, port: Option<(&Name, u8)>) -> Vec<Finding> {
    let Some((device, number)) = port else { return examine(snapshot, side, &PortFilter::default(), false) };
    // The soft device is in no snapshot, and needs none of what is audited.
    if !DevicePort::all(snapshot).any(|place| place.device.name == *device && place.port.number == number) {
        return Vec::new();
    }
    examine(
        snapshot,
        side,
        &PortFilter { device: Some(device.clone()), port: Some(number), gid_index: None },
        true,
    )
}

/// This host, narrowed to what the user has named.
pub fn audit_pick(snapshot: &Snapshot, pick: &PortFilter) -> Vec<Finding> {
    examine(snapshot, Host::Local, pick, false)
}

fn examine(snapshot: &Snapshot, side: Host, pick: &PortFilter, for_test: bool) -> Vec<Finding> {
    let mut audit = Audit { snapshot, side, host: &snapshot.host, for_test, usable: Vec::new() };
    let gaps = match audit.walk(pick) {
        Ok(gaps) => gaps,
        Err(finding) => return vec![*finding],
    };
    if audit.usable.is_empty() {
        return condense(gaps.into_iter().map(|gap| gap.finding));
    }
    let lesser = gaps.into_iter().filter_map(|gap| Some(Finding { severity: gap.otherwise?, ..gap.finding }));
    let rules =
        [gids::rules, adapter::rules, link::rules, network::rules, process::rules, kernel::rules, gpu::rules];
    let forced = pick.gid_index.map(|index| gids::forced(&audit, index)).unwrap_or_default();
    condense(forced.into_iter().chain(lesser).chain(rules.iter().flat_map(|rule| rule(&audit))))
}

impl Audit<'_> {
    /// Fills `usable`, and gives the gaps of the rest, the likeliest to matter first.
    fn walk(&mut self, pick: &PortFilter) -> Result<Vec<Gap>, Box<Finding>> {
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
                gaps.push(Gap { otherwise: gap.otherwise.filter(|_| !idle), ..gap });
                continue;
            }
            for place in ports.map(|port| DevicePort { device, port }) {
                match link::gap(self, place).or_else(|| gids::gap(self, place)) {
                    Some(gap) => gaps.push(gap),
                    None => self.usable.push(place),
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
        gaps.sort_by_key(|gap| std::cmp::Reverse(gap.otherwise));
        // Beside a port that somebody uses, the idle ones would only distract.
        if gaps.first().is_some_and(|gap| gap.otherwise == Some(Severity::Warning)) {
            gaps.retain(|gap| gap.otherwise.is_some());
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

    /// The usable ports of real adapters. A software device's speed is that of the CPU.
    fn adapters(&self) -> impl Iterator<Item = DevicePort<'_>> + Clone {
        self.usable.iter().copied().filter(|place| place.device.is_adapter())
    }
}

/// The first few, with the number of the rest.
fn list(items: impl IntoIterator<Item = impl fmt::Display>) -> String {
    let mut items = items.into_iter();
    let shown = items.by_ref().take(16).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Worst first. Eight adapters with one fault make one finding, which keeps the fixes that differ.
fn condense(findings: impl Iterator<Item = Finding>) -> Vec<Finding> {
    const MOST_QUOTED: usize = 15;
    let mut groups: Vec<(Finding, Vec<Finding>)> = Vec::new();
    for finding in findings {
        match groups
            .iter_mut()
            .find(|(first, _)| (first.kind, first.severity) == (finding.kind, finding.severity))
        {
            Some((first, rest)) if first.summary != finding.summary && !rest.contains(&finding) => {
                rest.push(finding)
            }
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
