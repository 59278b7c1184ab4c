//! Compares a host with what `doctor --expect` says it should have. A host cannot tell by itself that an
//! adapter has vanished, or that all of its ports are slow.

mod figures;
mod good_host;

pub use figures::Figures;

use super::audit::{self, list};
use super::kinds::{BELOW_EXPECTATION, EXPECTATION_UNVERIFIED};
use super::wording::{self, CHECK_CABLING};
use crate::host::snapshot::Snapshot;
use crate::host::{Device, Port};
use crate::model::{Finding, Severity, Side, Subject, hostlist};
use crate::name::Name;
use crate::path::PortFilter;
use rdmakit_verbs::{Mtu, PortState};
use std::fmt;

const FIND_ADAPTER: &str = "look for the missing adapter in `lspci` and `dmesg`; if it has dropped off the \
                            bus, drain and power-cycle the host, which interrupts all work on it";

pub enum Expectation {
    Figures(Figures),
    /// No less than this host has.
    Like(Box<Snapshot>),
}

impl Expectation {
    pub fn like(good: Snapshot) -> Result<Self, String> {
        match DataPort::all(&good, &PortFilter::default(), &[]).iter().any(|port| port.is_active()) {
            true => Ok(Self::Like(good.into())),
            false => {
                Err(format!("{} had no active port, so any host would pass; record a good one", good.host))
            }
        }
    }

    /// The shortfalls of the ports that `pick` allows, and then what could not be compared. `several` has the
    /// devices of a -d that names more than one.
    pub fn compare(&self, snapshot: &Snapshot, pick: &PortFilter, several: &[Name]) -> Vec<Finding> {
        let ports = DataPort::all(snapshot, pick, several);
        let (comparison, unverified) = match self {
            Self::Figures(figures) => (figures.compare(&ports), Severity::Error),
            // Nobody asked for a fact by name that the good host merely happened to show.
            Self::Like(good) => {
                (good_host::compare(&DataPort::all(good, pick, several), &ports), Severity::Warning)
            }
        };
        let host = &snapshot.host;
        let about = |subject: &Subject| Subject { host: Some(host.clone()), ..subject.clone() };
        let short = comparison.shortfalls.first().map(|first| {
            let mut fixes = Vec::new();
            for shortfall in &comparison.shortfalls {
                fixes.extend(Some(shortfall.fix).filter(|fix| !fixes.contains(fix)));
            }
            let rest = &comparison.shortfalls[1..];
            BELOW_EXPECTATION
                .error(Side::Local, format!("on {host}, {}", first.text))
                .all_evidence(rest.iter().take(24).map(|other| format!("also: {}", other.text)))
                .all_evidence((rest.len() > 24).then(|| format!("and {} more", rest.len() - 24)))
                .all_evidence(comparison.evidence)
                .fix(format!("on {host}: {}", fixes.join(". Also ")))
                .about(about(&first.subject))
        });
        let unknown = comparison.unknown.first().map(|(subject, _)| {
            let what = list(comparison.unknown.iter().map(|(_, what)| what));
            EXPECTATION_UNVERIFIED
                .at(unverified, Side::Local, format!("not all that is expected of {host} could be read"))
                .evidence(format!("unknown: {what}"))
                .fix("run this on the host itself, outside any container; or leave that out of --expect")
                .about(about(subject))
        });
        short.into_iter().chain(unknown).collect()
    }
}

/// A port that could carry a job's data.
#[derive(Clone, Copy)]
struct DataPort<'a> {
    snapshot: &'a Snapshot,
    device: &'a Device,
    port: &'a Port,
}

impl fmt::Display for DataPort<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.device.name, self.port.number)
    }
}

impl<'a> DataPort<'a> {
    /// A virtual function beside its physical one adds no cable, so it cannot make up for a lost adapter.
    fn all(snapshot: &'a Snapshot, pick: &PortFilter, several: &[Name]) -> Vec<Self> {
        let named = if several.is_empty() { pick.device.as_slice() } else { several };
        let functions = || snapshot.devices.iter().filter_map(|device| device.function.as_ref());
        let counts = |device: &&Device| {
            let parent = device.function.as_ref().and_then(|function| function.parent.as_ref());
            let is_extra = parent.is_some_and(|parent| functions().any(|other| other.address == *parent));
            let is_it = |name: &Name| {
                *name == device.name || device.ports.iter().any(|port| port.netdev.as_ref() == Some(name))
            };
            if named.is_empty() { !device.management && !is_extra } else { named.iter().any(is_it) }
        };
        let devices = snapshot.devices.iter().filter(counts);
        let ports =
            devices.flat_map(|device| device.ports.iter().map(move |port| Self { snapshot, device, port }));
        ports.filter(|own| pick.port.is_none_or(|number| number == own.port.number)).take(512).collect()
    }

    fn is_active(self) -> bool {
        self.port.state == Some(PortState::Active)
    }

    /// Why no program can use the port, although it may be active. In switchdev mode they use its virtual
    /// functions, and the port itself has no GIDs.
    fn obstacle(self) -> Option<Finding> {
        let own = self.device.function.as_ref().map(|function| &function.address);
        let serves = |device: &Device| {
            let parent = device.function.as_ref().and_then(|function| function.parent.as_ref());
            parent.is_some()
                && parent == own
                && device.ports.iter().any(|port| audit::obstacle(self.snapshot, device, port).is_none())
        };
        audit::obstacle(self.snapshot, self.device, self.port)
            .filter(|_| !self.snapshot.devices.iter().any(serves))
    }

    /// Whether both are of one model and link layer, and both are bonds or neither is.
    fn is_like(self, other: DataPort) -> bool {
        (&self.device.board, self.port.link_layer, self.port.bond.is_some())
            == (&other.device.board, other.port.link_layer, other.port.bond.is_some())
    }

    /// The advertised rate, or a bond's sum.
    fn gbps(self) -> Option<f64> {
        [self.port.rate_gbps, self.port.total_gbps].into_iter().flatten().reduce(f64::max)
    }

    fn subject(self) -> Subject {
        let (device, interface) = (Some(self.device.name.clone()), self.port.netdev.clone());
        Subject { device, port: Some(self.port.number), interface, ..Subject::default() }
    }
}

struct Shortfall {
    subject: Subject,
    text: String,
    fix: &'static str,
}

#[derive(Default)]
struct Comparison {
    shortfalls: Vec<Shortfall>,
    /// The expected facts that could not be read, each with its port.
    unknown: Vec<(Subject, String)>,
    evidence: Vec<String>,
}

/// One thing that is expected of a port.
#[derive(Clone, Debug, PartialEq)]
enum Need {
    Gbps(f64),
    Mtu(Mtu),
    InterfaceMtu(u32),
    /// A bit for each priority.
    Pfc(u8),
    /// This version or a later one.
    Firmware(String),
    /// What the narrowest PCIe link carries, and that link in words.
    Pcie(f64, String),
    /// A GID that is not link-local.
    Address,
    /// A device that opens, and a port that has GIDs.
    Usable,
}

impl Need {
    /// What the need is called, what it asks for, and the fix for a port that lacks it.
    fn wording(&self) -> (&'static str, String, &'static str) {
        const MTU: &str =
            "raise the MTU on the switch port and then on the host, which interrupts the port's traffic";
        match self {
            Self::Gbps(gbps) => (
                "rate",
                format!("{gbps} Gb/s"),
                "check the switch port's speed and split; then reseat or replace the cable, which \
                 interrupts its traffic",
            ),
            Self::Mtu(mtu) => ("MTU", format!("MTU {mtu}"), MTU),
            Self::InterfaceMtu(bytes) => ("interface's MTU", format!("MTU {bytes}"), MTU),
            Self::Pfc(mask) => (
                "PFC",
                wording::pfc(*mask),
                "switch PFC on with `dcb pfc set dev INTERFACE prio-pfc N:on`, which can interrupt the \
                 port's traffic",
            ),
            Self::Firmware(version) => (
                "firmware",
                format!("firmware {version} or later"),
                "update the card's firmware and reset it, which interrupts its traffic",
            ),
            Self::Pcie(_, link) => (
                "PCIe link",
                format!("PCIe {link}"),
                "reseat the card or correct the BIOS, which interrupts all work on the host",
            ),
            Self::Address => {
                ("GID table", "an IP address".into(), "give the port's interface its address again")
            }
            Self::Usable => ("access", "none".into(), "`rdmakit doctor -d DEVICE` gives that fault's fix"),
        }
    }

    /// Whether the port meets the need, and what it has in words. `None` if that is unknown.
    fn measure(&self, target: DataPort) -> Option<(bool, String)> {
        let DataPort { snapshot, device, port } = target;
        Some(match self {
            Self::Gbps(least) => target.gbps().map(|gbps| (gbps >= *least, format!("{gbps} Gb/s")))?,
            Self::Mtu(least) => port.active_mtu.map(|mtu| (mtu >= *least, format!("MTU {mtu}")))?,
            Self::InterfaceMtu(least) => snapshot
                .interface_of(port)?
                .mtu
                .map(|mtu| (mtu >= *least, format!("MTU {mtu} on its interface")))?,
            // InfiniBand is lossless by its credits.
            Self::Pfc(_) if port.is_infiniband() => (true, String::new()),
            Self::Pfc(least) => {
                snapshot.pfc(port).map(|mask| (mask & least == *least, wording::pfc(mask)))?
            }
            Self::Firmware(least) => {
                let version = device.firmware.as_ref()?;
                (hostlist::natural(version) >= hostlist::natural(least), format!("firmware {version}"))
            }
            Self::Pcie(least, _) => {
                let link = device.pcie_link(snapshot.system.virtual_machine)?;
                (link.payload_gbps() >= *least, format!("PCIe {link}"))
            }
            Self::Address => {
                let has_one = port.gids.iter().any(|slot| !slot.is_link_local());
                (has_one || port.gids_read).then(|| (has_one, "no routable GID".into()))?
            }
            Self::Usable => match target.obstacle() {
                Some(found) => (false, format!("a fault that keeps programs off it ({})", found.kind.id)),
                None => (true, String::new()),
            },
        })
    }
}

impl Comparison {
    fn of_port(target: DataPort, needs: &[Need]) -> Self {
        let mut comparison = Self::default();
        for need in needs {
            let (name, expected, fix) = need.wording();
            match need.measure(target) {
                Some((true, _)) => {}
                Some((false, has)) => {
                    comparison.lacks(
                        target.subject(),
                        format!("{target} has {has}, and should have {expected}"),
                        fix,
                    );
                }
                None => comparison.unknown.push((target.subject(), format!("the {name} of {target}"))),
            }
        }
        comparison
    }

    fn lacks(&mut self, subject: Subject, text: String, fix: &'static str) {
        self.shortfalls.push(Shortfall { subject, text, fix });
    }

    fn inactive(&mut self, target: DataPort) {
        match target.port.state.filter(|state| *state != PortState::Unknown) {
            Some(state) => self.lacks(
                target.subject(),
                format!("{target} is {state:?}, and should be active"),
                CHECK_CABLING,
            ),
            None => self.unknown.push((target.subject(), format!("the state of {target}"))),
        }
    }

    fn add(&mut self, other: Self) {
        self.shortfalls.extend(other.shortfalls);
        self.unknown.extend(other.unknown);
    }
}
