//! Reads ports' counters from sysfs, procfs, RDMA netlink and ethtool. The sampler opens no RDMA device, so
//! it needs no access to one.

use super::Sample;
use super::catalogue::{CATALOGUE, Counter, Source};
use crate::host::netlink::rdma;
use crate::host::timeout::{DEVICE_TIMEOUT, run_one};
use crate::host::tree::Node;
use crate::host::{ethtool, reader, wires};
use crate::name::Name;
use std::time::Instant;

const LINK_FAILURES: &str = "bonding_slave/link_failure_count";

#[derive(Clone)]
pub struct SampledPort {
    pub device: Name,
    pub number: u8,
    /// The interface whose carrier, bond and Ethernet statistics are sampled with the port.
    pub netdev: Option<Name>,
}

pub struct Sampler {
    root: Node,
    ports: Vec<SampledPort>,
}

impl Sampler {
    pub fn new(root: Node, ports: Vec<SampledPort>) -> Self {
        Self { root, ports }
    }

    /// One sample for each port, in order. A port that sysfs does not have gives an empty one.
    pub fn sample(&self) -> Vec<Sample> {
        self.ports.iter().map(|port| self.sample_port(port)).collect()
    }

    fn sample_port(&self, SampledPort { device, number, netdev }: &SampledPort) -> Sample {
        let whole_device = self.root.at(format!("sys/class/infiniband/{device}"));
        let port = whole_device.at(format!("ports/{number}"));
        if !port.exists() {
            return Sample::of(|_| None);
        }
        let interface = |name: &str| self.root.at("sys/class/net").at(Name::new(name).as_str());
        let own = netdev.as_ref().map(|netdev| interface(netdev.as_str()));
        let bonding = own.as_ref().and_then(bonding_under);
        let bond_setting = |file| bonding.as_ref()?.at(file).text();
        let active = bond_setting("active_slave").map(|name| interface(&name));
        let (in_sysfs, live) = (port.at("hw_counters"), self.root.is_this_machine());
        let over_netlink = (live && !in_sysfs.exists()).then(|| netlink_counters(device, *number)).flatten();
        let is_ethernet = port.at("link_layer").text().is_some_and(|layer| layer == "Ethernet");
        let wires =
            netdev.iter().filter(|_| live && is_ethernet).flat_map(|own| wires::under(&self.root, own));
        let ethernet = ethernet_statistics(wires.collect());
        let mut sample = Sample::of(|counter| match counter.source {
            Source::Standard => port.at("counters").at(counter.name).number(),
            Source::Driver => match &over_netlink {
                Some(counts) => counts.iter().find(|(name, _)| name == counter.name).map(|&(_, count)| count),
                None => in_sysfs.at(counter.name).number(),
            },
            Source::WholeDevice => whole_device.at("hw_counters").at(counter.name).number(),
            Source::Ethernet => None,
            Source::Pcie => reader::errors_towards_cpu(&whole_device.at("device"), counter.name),
            Source::Carrier => own.as_ref()?.at(counter.name).number(),
            Source::BondMembers => bond_setting("slaves")?
                .split(' ')
                .filter_map(|member| interface(member).at(LINK_FAILURES).number())
                .reduce(u64::saturating_add),
            Source::BondActiveMember => active.as_ref()?.at(LINK_FAILURES).number(),
            Source::Udp(field) => udp_statistic(&self.root, field),
        });
        sample.counts.extend(ethernet);
        Sample { bond_active_member: active.and_then(|active| active.at("ifindex").number()), ..sample }
    }
}

impl Sample {
    fn of(read: impl Fn(&Counter) -> Option<u64>) -> Self {
        let counts = CATALOGUE.iter().filter_map(|counter| Some((counter.name.into(), read(counter)?)));
        Self { taken: Instant::now(), bond_active_member: None, counts: counts.collect() }
    }

    /// The soft device has no sysfs entry, so the process that opened it supplies its `own` counts.
    pub fn of_soft(root: &Node, own: &[(&str, u64)]) -> Self {
        Self::of(|counter| match counter.source {
            Source::Udp(field) => udp_statistic(root, field),
            _ => own.iter().find(|(name, _)| *name == counter.name).map(|&(_, count)| count),
        })
    }
}

fn netlink_counters(device: &Name, port: u8) -> Option<Vec<(String, u64)>> {
    let device = device.clone();
    run_one(move || rdma::hw_counters(device.as_str(), port), DEVICE_TIMEOUT)?
}

/// The catalogued statistics of these interfaces, under the keys that a `Sample` gives them.
fn ethernet_statistics(wires: Vec<Name>) -> Vec<(String, u64)> {
    let of_wire = |wire: Name| {
        let counts = ethtool::statistics(&wire, |name| Counter::of_ethernet(name).is_some());
        counts.into_iter().flatten().map(move |(name, count)| (format!("{name}@{wire}"), count))
    };
    run_one(move || wires.into_iter().flat_map(of_wire).collect(), DEVICE_TIMEOUT).unwrap_or_default()
}

/// The `bonding` directory of the interface itself, or of the bond below it if it is a VLAN.
fn bonding_under(interface: &Node) -> Option<Node> {
    let lower = interface.children().into_iter().filter(|entry| entry.name().starts_with("lower_"));
    [interface.clone()].into_iter().chain(lower).map(|interface| interface.at("bonding")).find(Node::exists)
}

/// The sum of one UDP statistic over IPv4, which has a line of names and a line of values, and IPv6, which
/// has a line for each name.
fn udp_statistic(root: &Node, field: &str) -> Option<u64> {
    let [v4, v6] = ["snmp", "snmp6"].map(|file| root.at("proc/net").at(file).text().unwrap_or_default());
    let mut lines = v4.lines().filter_map(|line| line.strip_prefix("Udp:"));
    let (names, values) = (lines.next()?.split_whitespace(), lines.next()?.split_whitespace());
    let four: u64 = names.zip(values).find(|(name, _)| *name == field)?.1.parse().ok()?;
    let six = v6.lines().find_map(|line| line.strip_prefix("Udp6")?.strip_prefix(field)?.trim().parse().ok());
    Some(four.saturating_add(six.unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::counters::{Change, Meaning::*};

    #[test]
    fn a_change_is_a_growth_a_reset_or_saturated() {
        let tree = tempfile::tempdir().unwrap();
        let port =
            |device| SampledPort { device: Name::new(device), number: 1, netdev: Some(Name::new("bond0")) };
        let sampler = Sampler::new(Node::root(tree.path()), vec![port("mlx5_0"), port("gone")]);
        let sample = |files: &[(&str, &str)]| {
            for (path, text) in files {
                let path = tree.path().join(path.replace("PORT", "sys/class/infiniband/mlx5_0/ports/1"));
                std::fs::create_dir_all(path.parent().unwrap()).unwrap();
                std::fs::write(path, text).unwrap();
            }
            let [sample, of_missing_port] = sampler.sample().try_into().unwrap();
            assert!(of_missing_port.is_empty());
            sample
        };
        let before = sample(&[
            ("PORT/hw_counters/packet_seq_err", "5\n"),
            ("PORT/counters/symbol_error", "9"),
            ("PORT/counters/link_downed", "250"),
            ("sys/class/net/bond0/bonding/active_slave", "v1\n"),
            ("sys/class/net/v0/ifindex", "4\n"),
            ("sys/class/net/v1/ifindex", "7\n"),
            ("proc/net/snmp", "Udp: InDatagrams NoPorts\nUdp: 10 3\n"),
        ]);
        std::thread::sleep(std::time::Duration::from_millis(5));
        let after = sample(&[
            ("PORT/hw_counters/packet_seq_err", "12\n"),
            ("PORT/counters/symbol_error", "0"),
            ("PORT/counters/link_downed", "255"),
            ("sys/class/net/bond0/bonding/active_slave", "v0\n"),
            ("proc/net/snmp6", "Udp6InDatagrams \t4\n"),
        ]);
        let growth = after.since(&before);
        let changes = [GapsReported, BitErrors, LinkFlaps, UdpDelivered]
            .map(|meaning| growth.counts(&[meaning]).next().unwrap().change);
        assert_eq!(changes, [Change::Grew(7), Change::Reset, Change::Saturated(5), Change::Grew(4)]);
        assert_eq!((growth.total(&[BitErrors]), growth.bond_member_changed), (None, Some(true)));
        assert!(growth.elapsed.as_millis() >= 5);
        // Release 0.1.0 sends and expects the active member among the counts.
        let sent = serde_json::to_value(&after).unwrap();
        assert_eq!((&sent["bond_active_member"], &sent["packet_seq_err"]), (&4.into(), &12.into()));
        assert_eq!(serde_json::from_value::<Sample>(sent).unwrap().bond_active_member, Some(4));

        let (words, failures) = ("PORT/counters/port_xmit_data", format!("sys/class/net/v0/{LINK_FAILURES}"));
        let bridge = "sys/devices/pci0000:00/0000:00:01.0";
        let card = format!("{bridge}/0000:01:00.0");
        let [of_bridge, of_card] = [bridge, &card].map(|hop| format!("{hop}/aer_dev_correctable"));
        let link = tree.path().join("sys/class/infiniband/mlx5_0/device");
        std::os::unix::fs::symlink(tree.path().join(&card), link).unwrap();
        let before = sample(&[(&of_bridge, "RxErr 1\nTOTAL_ERR_COR 1\n"), (&of_card, "TOTAL_ERR_COR 0\n")]);
        let after = sample(&[(&of_bridge, "RxErr 5\nTOTAL_ERR_COR 5\n"), (&of_card, "TOTAL_ERR_COR 2\n")]);
        assert_eq!(after.since(&before).total(&[PcieCorrected]), Some(6));

        let marks = "sys/class/infiniband/mlx5_0/hw_counters/received_ecns";
        let before = sample(&[(words, "100\n"), (&failures, "2\n"), (marks, "1\n")]);
        let growth = sample(&[(words, "350\n"), (&failures, "3\n"), (marks, "8\n")]).since(&before);
        assert_eq!(growth.total(&[CongestionSignals]), Some(7));
        assert_eq!((growth.total(&[DataSent]), growth.total(&[DataReceived])), (Some(1000), None));
        assert_eq!(
            (growth.bond_member_changed, growth.total(&[ActiveMemberFailures])),
            (Some(false), Some(1))
        );
    }
}
