//! Reads ports' counters from sysfs, procfs, RDMA netlink and ethtool. The sampler opens no RDMA device, so
//! it needs no access to one.

use super::Sample;
use super::catalogue::{CATALOGUE, Counter, Source};
use super::sources::{Files, Sockets};
use crate::host::folder::Folder;
use crate::host::timeout::{DEVICE_TIMEOUT, run_one};
use crate::host::tree::Node;
use crate::name::Name;
use std::time::Instant;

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
        self.ports.iter().map(|port| self.sample_port(port).unwrap_or_else(|| Sample::of(|_| None))).collect()
    }

    fn sample_port(&self, port: &SampledPort) -> Option<Sample> {
        let entry = self.root.at(format!("sys/class/infiniband/{}", port.device));
        let device = Folder::open(&entry)?;
        let folder = device.folder("ports")?.folder(&port.number.to_string())?;
        let mut sample = Files::new(&self.root, &entry, port).sample(&device, &folder);
        if let Some(mut sockets) = Sockets::new(&self.root, &entry, port) {
            sample.counts.extend(run_one(move || sockets.counts(), DEVICE_TIMEOUT).unwrap_or_default());
        }
        sample.counts.extend(Sample::of_soft(&self.root, &[]).counts);
        Some(sample)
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

        let (words, failures) =
            ("PORT/counters/port_xmit_data", "sys/class/net/v0/bonding_slave/link_failure_count");
        let bridge = "sys/devices/pci0000:00/0000:00:01.0";
        let card = format!("{bridge}/0000:01:00.0");
        let [of_bridge, of_card] = [bridge, &card].map(|hop| format!("{hop}/aer_dev_correctable"));
        let link = tree.path().join("sys/class/infiniband/mlx5_0/device");
        std::os::unix::fs::symlink(tree.path().join(&card), link).unwrap();
        let before = sample(&[(&of_bridge, "RxErr 1\nTOTAL_ERR_COR 1\n"), (&of_card, "TOTAL_ERR_COR 0\n")]);
        let after = sample(&[(&of_bridge, "RxErr 5\nTOTAL_ERR_COR 5\n"), (&of_card, "TOTAL_ERR_COR 2\n")]);
        assert_eq!(after.since(&before).total(&[PcieCorrected]), Some(6));

        let marks = "sys/class/infiniband/mlx5_0/hw_counters/received_ecns";
        let before = sample(&[(words, "100\n"), (failures, "2\n"), (marks, "1\n")]);
        let growth = sample(&[(words, "350\n"), (failures, "3\n"), (marks, "8\n")]).since(&before);
        assert_eq!(growth.total(&[EcnMarks]), Some(7));
        assert_eq!((growth.total(&[DataSent]), growth.total(&[DataReceived])), (Some(1000), None));
        assert_eq!(
            (growth.bond_member_changed, growth.total(&[ActiveMemberFailures])),
            (Some(false), Some(1))
        );
    }
}
