//! Reads one port's counters where the kernel keeps them: in files, and behind netlink and ethtool. Both
//! readers can be kept, and are then cheap to ask again.

use super::Sample;
use super::catalogue::{CATALOGUE, Counter, Source};
use super::sampler::SampledPort;
use crate::host::ethtool::Statistics;
use crate::host::folder::Folder;
use crate::host::netlink::rdma;
use crate::host::tree::Node;
use crate::host::{reader, wires};
use crate::name::Name;
use nix::errno::Errno;
use std::collections::BTreeMap;
use std::time::Instant;

const LINK_FAILURES: &str = "bonding_slave/link_failure_count";
/// sysfs caches `hw_counters` for `lifespan` milliseconds. A longer time than this would show in rates.
const LONGEST_LIFESPAN: u64 = 50;

/// The counters that are files of sysfs.
pub(in crate::host) struct Files {
    interfaces: Node,
    own: Option<Node>,
    bonding: Option<Node>,
    /// The card and the bridges above it, as far as they count PCIe errors.
    hops: Vec<Node>,
    /// Standard counters that the firmware refuses. It logs an error for each attempt, so none is repeated.
    refused: Vec<&'static str>,
}

impl Files {
    /// `entry` is the device's in /sys/class/infiniband.
    pub(in crate::host) fn new(root: &Node, entry: &Node, port: &SampledPort) -> Self {
        let interfaces = root.at("sys/class/net");
        let own = port.netdev.as_ref().map(|netdev| interfaces.at(netdev.as_str()));
        let counts_errors = |hop: &Node| {
            CATALOGUE.iter().any(|counter| counter.source == Source::Pcie && hop.at(counter.name).exists())
        };
        let hops = entry.at("device").ancestry().into_iter().filter(counts_errors).collect();
        Self { bonding: own.as_ref().and_then(bonding_under), interfaces, own, hops, refused: Vec::new() }
    }

    /// The members of the bond under the port that have no link.
    pub(in crate::host) fn lost_bond_members(&self) -> Vec<Name> {
        let members = self.bonding.as_ref().and_then(|bond| bond.at("slaves").text()).unwrap_or_default();
        let is_lost = |member: &Name| {
            let status = self.interfaces.at(member.as_str()).at("bonding_slave/mii_status").text();
            status.is_some_and(|status| status == "down")
        };
        members.split_whitespace().map(Name::new).filter(is_lost).collect()
    }

    pub(in crate::host) fn sample(&mut self, device: &Folder, port: &Folder) -> Sample {
        let interface = |name: &str| self.interfaces.at(Name::new(name).as_str());
        let bond_setting = |file| self.bonding.as_ref()?.at(file).text();
        let active = bond_setting("active_slave").map(|name| interface(&name));
        let (standard, mut driver) = (port.folder("counters"), port.folder("hw_counters"));
        let of_driver = driver.as_mut().map(Folder::names).unwrap_or_default();
        let (whole_device, own) = (device.folder("hw_counters"), self.own.as_ref().and_then(Folder::open));
        // Only a software device, which has no standard counters, shares its interface's traffic counts.
        let statistics = own.as_ref().filter(|_| standard.is_none()).and_then(|own| own.folder("statistics"));
        let hops: Vec<_> = self.hops.iter().filter_map(Folder::open_resolved).collect();
        let refused = &mut self.refused;
        let mut read = |counter: &'static Counter| match counter.source {
            Source::Standard if refused.contains(&counter.name) => None,
            Source::Standard if standard.is_some() => {
                let text = standard.as_ref()?.read(counter.name);
                refused.extend((text == Err(Errno::EINVAL)).then_some(counter.name));
                text.ok()?.parse().ok()
            }
            // Soft-RoCE has no standard counters, and keeps `link_downed` among its own.
            Source::Standard | Source::Driver if of_driver.iter().any(|name| name == counter.name) => {
                driver.as_ref()?.number(counter.name)
            }
            Source::WholeDevice => whole_device.as_ref()?.number(counter.name),
            // A sum that lacks one hop would fall, and then seem to grow.
            Source::Pcie if hops.len() == self.hops.len() => {
                let totals = hops.iter().map(|hop| match hop.read(counter.name) {
                    Err(Errno::ENOENT) => Some(None),
                    text => reader::aer_total(&text.ok()?).map(Some),
                });
                totals.collect::<Option<Vec<_>>>()?.into_iter().flatten().reduce(u64::saturating_add)
            }
            Source::Carrier => own.as_ref()?.number(counter.name),
            Source::Interface(file) => statistics.as_ref()?.number(file),
            Source::BondMembers => bond_setting("slaves")?
                .split(' ')
                .filter_map(|member| interface(member).at(LINK_FAILURES).number())
                .reduce(u64::saturating_add),
            Source::BondActiveMember => active.as_ref()?.at(LINK_FAILURES).number(),
            Source::Standard | Source::Driver | Source::Pcie | Source::Ethernet | Source::Udp(_) => None,
        };
        // The data counters are read first, so this is their time.
        let taken = Instant::now();
        let counts =
            CATALOGUE.iter().filter_map(|counter| read(counter).map(|count| (counter.name.into(), count)));
        let counts = counts.collect();
        Sample { taken, counts, bond_active_member: active.and_then(|active| active.at("ifindex").number()) }
    }
}

/// The `bonding` directory of the interface itself, or of the bond below it if it is a VLAN.
fn bonding_under(interface: &Node) -> Option<Node> {
    let lower = interface.children().into_iter().filter(|entry| entry.name().starts_with("lower_"));
    [interface.clone()].into_iter().chain(lower).map(|interface| interface.at("bonding")).find(Node::exists)
}

/// The counters that a running kernel gives over sockets. A stuck driver can hold such a request for ever.
pub(in crate::host) struct Sockets {
    /// The port, if its `hw_counters` are not in sysfs or are stale there.
    over_netlink: Option<(Name, u8)>,
    ethernet: Option<Name>,
    wires: BTreeMap<Name, Statistics>,
}

impl Sockets {
    /// `None` for a recorded tree.
    pub(in crate::host) fn new(root: &Node, entry: &Node, port: &SampledPort) -> Option<Self> {
        let node = root.is_this_machine().then(|| entry.at(format!("ports/{}", port.number)))?;
        let in_sysfs = node.at("hw_counters");
        let is_fresh = in_sysfs.exists() && in_sysfs.at("lifespan").number() <= Some(LONGEST_LIFESPAN);
        let is_ethernet = node.at("link_layer").text().is_some_and(|layer| layer == "Ethernet");
        Some(Self {
            over_netlink: (!is_fresh).then(|| (port.device.clone(), port.number)),
            ethernet: port.netdev.clone().filter(|_| is_ethernet),
            wires: BTreeMap::new(),
        })
    }

    /// The catalogued counts, under the keys that a `Sample` gives them.
    pub(super) fn counts(&mut self) -> Vec<(String, u64)> {
        let of_driver =
            self.over_netlink.as_ref().and_then(|(device, port)| rdma::hw_counters(device.as_str(), *port));
        let mut counts = of_driver.unwrap_or_default();
        counts
            .retain(|(name, _)| Counter::named(name).is_some_and(|counter| counter.source == Source::Driver));
        for wire in self.ethernet.iter().flat_map(|own| wires::under(&Node::this_machine(), own)) {
            let statistics = self.wires.entry(wire.clone()).or_default();
            let read = statistics.read(&wire, |name| Counter::of_ethernet(name).is_some());
            counts.extend(read.into_iter().flatten().map(|(name, count)| (format!("{name}@{wire}"), count)));
        }
        counts
    }

    pub(in crate::host) fn add_to(&mut self, sample: &mut Sample) {
        sample.counts.extend(self.counts());
    }
}
