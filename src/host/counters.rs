//! A port's counters, read before and after a test.

use super::tree::Node;
use crate::name::Name;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Each read of these can be a command to the firmware, so only the ones that the rules use are read.
const PORT_COUNTERS: [&str; 7] = [
    "link_downed",
    "link_error_recovery",
    "symbol_error",
    "port_rcv_errors",
    "port_xmit_wait",
    WORDS_SENT,
    WORDS_RECEIVED,
];

/// Of four bytes each. A RoCE port may leave out TCP, but its interface's counts can be seconds old.
const WORDS_SENT: &str = "port_xmit_data";
const WORDS_RECEIVED: &str = "port_rcv_data";
pub const CARRIER_CHANGES: &str = "carrier_changes";
pub const BOND_LINK_FAILURES: &str = "bond_link_failures";
/// No count, but a number that differs when the active member does.
pub const BOND_ACTIVE_MEMBER: &str = "bond_active_member";
/// That member's own link failures, whose growth means something only if it has not changed.
pub const BOND_ACTIVE_FAILURES: &str = "bond_active_link_failures";
/// For the whole host, whatever the port.
pub const UDP_DELIVERED: &str = "udp_in_datagrams";
pub const UDP_BAD_CHECKSUMS: &str = "udp_in_csum_errors";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters(BTreeMap<String, u64>);

impl<S: Into<String>> FromIterator<(S, u64)> for Counters {
    fn from_iter<I: IntoIterator<Item = (S, u64)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }
}

impl Counters {
    pub fn read(root: &Node, device: &Name, port: u8, netdev: Option<&Name>) -> Self {
        let port = root.at(format!("sys/class/infiniband/{device}/ports/{port}"));
        let mut files = port.at("hw_counters").children();
        if files.is_empty() && !port.exists() {
            return Self::default();
        }
        files.extend(PORT_COUNTERS.map(|name| port.at("counters").at(name)));
        let own = files.iter().filter_map(|file| Some((file.name(), file.number()?)));
        own.chain(netdev.into_iter().flat_map(|netdev| of_netdev(root, netdev))).chain(udp(root)).collect()
    }

    /// The soft device's own, and those of the UDP under it.
    pub fn of_soft(root: &Node, own: Vec<(&'static str, u64)>) -> Self {
        own.into_iter().chain(udp(root)).collect()
    }

    pub fn bytes_sent(&self) -> u64 {
        self.get(WORDS_SENT).unwrap_or(0).saturating_mul(4)
    }

    pub fn bytes_received(&self) -> u64 {
        self.get(WORDS_RECEIVED).unwrap_or(0).saturating_mul(4)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<u64> {
        self.0.get(name).copied()
    }

    /// How much each has grown since `earlier`. One that fell has wrapped or been reset, and is left out.
    pub fn since(&self, earlier: &Self) -> Self {
        let growth = |(name, &now): (&String, &u64)| {
            let then = earlier.get(name)?;
            Some((
                name.clone(),
                if name == BOND_ACTIVE_MEMBER { u64::from(now != then) } else { now.checked_sub(then)? },
            ))
        };
        self.0.iter().filter_map(growth).collect()
    }
}

fn of_netdev(root: &Node, netdev: &Name) -> Vec<(&'static str, u64)> {
    let net = root.at("sys/class/net");
    let own = net.at(netdev.as_str());
    // A VLAN's bond lies below it.
    let lower = own.children().into_iter().filter(|entry| entry.name().starts_with("lower_"));
    let bonding =
        [own.clone()].into_iter().chain(lower).map(|interface| interface.at("bonding")).find(Node::exists);
    let of_member = |member: &str, file: &str| net.at(Name::new(member).as_str()).at(file).number::<u64>();
    let members = bonding.as_ref().and_then(|bonding| bonding.at("slaves").text());
    let failures = members.map(|members| {
        members
            .split(' ')
            .filter_map(|member| of_member(member, "bonding_slave/link_failure_count"))
            .fold(0, u64::saturating_add)
    });
    let active = bonding.and_then(|bonding| bonding.at("active_slave").text());
    let of_active = |file| of_member(active.as_ref()?, file);
    let all = [
        (CARRIER_CHANGES, own.at(CARRIER_CHANGES).number()),
        (BOND_LINK_FAILURES, failures),
        (BOND_ACTIVE_MEMBER, of_active("ifindex")),
        (BOND_ACTIVE_FAILURES, of_active("bonding_slave/link_failure_count")),
    ];
    all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

/// The sums over IPv4, which has a line of names and a line of values, and IPv6, which has a line for each.
fn udp(root: &Node) -> Vec<(&'static str, u64)> {
    let [v4, v6] = ["snmp", "snmp6"].map(|file| root.at("proc/net").at(file).text().unwrap_or_default());
    let total = |field: &str| {
        let mut lines = v4.lines().filter_map(|line| line.strip_prefix("Udp:"));
        let (names, values) = (lines.next()?.split_whitespace(), lines.next()?.split_whitespace());
        let four: u64 = names.zip(values).find(|(name, _)| *name == field)?.1.parse().ok()?;
        let six = v6
            .lines()
            .find_map(|line| line.strip_prefix("Udp6")?.strip_prefix(field)?.trim().parse::<u64>().ok());
        Some(four.saturating_add(six.unwrap_or(0)))
    };
    [(UDP_DELIVERED, "InDatagrams"), (UDP_BAD_CHECKSUMS, "InCsumErrors")]
        .into_iter()
        .filter_map(|(name, field)| Some((name, total(field)?)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growth_is_read_from_the_port_the_bond_and_udp() {
        let tree = tempfile::tempdir().unwrap();
        let read = |files: &[(&str, &str)]| {
            for (path, text) in files {
                let path = tree.path().join(path);
                std::fs::create_dir_all(path.parent().unwrap()).unwrap();
                std::fs::write(path, text).unwrap();
            }
            Counters::read(&Node::root(tree.path()), &Name::new("mlx5_0"), 1, Some(&Name::new("bond0")))
        };
        let (sequence, symbols) = (
            "sys/class/infiniband/mlx5_0/ports/1/hw_counters/packet_seq_err",
            "sys/class/infiniband/mlx5_0/ports/1/counters/symbol_error",
        );
        let before = read(&[
            (sequence, "5\n"),
            (symbols, "9"),
            ("sys/class/net/bond0/bonding/active_slave", "v1\n"),
            ("sys/class/net/v0/ifindex", "4\n"),
            ("sys/class/net/v1/ifindex", "7\n"),
            ("proc/net/snmp", "Udp: InDatagrams NoPorts\nUdp: 10 3\n"),
        ]);
        let after = read(&[
            (sequence, "12\n"),
            (symbols, "0"),
            ("sys/class/net/bond0/bonding/active_slave", "v0\n"),
            ("proc/net/snmp6", "Udp6InDatagrams \t4\n"),
        ]);
        let expected = [("packet_seq_err", 7), (BOND_ACTIVE_MEMBER, 1), (UDP_DELIVERED, 4)];
        assert_eq!(after.since(&before), expected.into_iter().collect());

        let words = "sys/class/infiniband/mlx5_0/ports/1/counters/port_xmit_data";
        let failures = "sys/class/net/v0/bonding_slave/link_failure_count";
        let before = read(&[(words, "100\n"), (failures, "2\n")]);
        let growth = read(&[(words, "350\n"), (failures, "3\n")]).since(&before);
        assert_eq!((growth.bytes_sent(), growth.bytes_received()), (1000, 0));
        assert_eq!(
            [BOND_ACTIVE_MEMBER, BOND_ACTIVE_FAILURES].map(|name| growth.get(name)),
            [Some(0), Some(1)]
        );
    }
}
