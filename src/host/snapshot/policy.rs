//! Adds policy routing to a snapshot: the tables of the RDMA addresses, and the settings that decide which
//! interface answers ARP.

use super::{ArpSettings, Snapshot};
use crate::host::net::{self, is_link_local, same_subnet};
use crate::host::routing;
use crate::host::timeout::{DEVICE_TIMEOUT, run_one};
use crate::host::tree::Node;
use crate::name::Name;
use std::cmp::Reverse;
use std::collections::BTreeSet;

/// The kernel takes the larger of the interface's value and that of `all`.
pub(super) fn arp_settings(root: &Node, interface: &str) -> Option<ArpSettings> {
    let of_scope = |scope, key| root.at("proc/sys/net/ipv4/conf").at(scope).at(key).number::<u8>();
    let setting = |key| of_scope("all", key).max(of_scope(interface, key));
    Some(ArpSettings {
        arp_ignore: setting("arp_ignore")?,
        arp_filter: setting("arp_filter").unwrap_or(0),
        arp_announce: setting("arp_announce").unwrap_or(0),
        rp_filter: setting("rp_filter").unwrap_or(0),
    })
}

/// sysfs gives a VRF no type. It is the only master that does no ARP.
pub(super) fn is_vrf(interface: &Node) -> bool {
    const MASTER_WITHOUT_ARP: u32 = (libc::IFF_MASTER | libc::IFF_NOARP) as u32;
    interface.at("flags").hex::<u32>().is_some_and(|flags| flags & MASTER_WITHOUT_ARP == MASTER_WITHOUT_ARP)
        && !interface.at("bonding").exists()
        && !interface.at("bridge").exists()
}

pub(super) fn add(snapshot: &mut Snapshot, root: &Node) {
    if snapshot.live { ask_kernel(snapshot) } else { infer_from_main_table(snapshot, root) }
}

fn ask_kernel(snapshot: &mut Snapshot) {
    let ports = snapshot.devices.iter().flat_map(|device| &device.ports).filter(|port| port.is_ethernet());
    let rdma: BTreeSet<Name> =
        ports.flat_map(|port| &port.gids).filter_map(|slot| slot.netdev.clone()).collect();
    let read = move || {
        let all = net::addresses();
        let mut own = all.clone();
        own.retain(|address| rdma.contains(&address.interface) && !is_link_local(address.ip));
        let replies = own.iter().filter_map(|address| {
            Some((address.interface.clone(), routing::replies_by_own_interface(address, &all)?))
        });
        Some((routing::tables_of(&own).ok()?, replies.collect::<Vec<_>>()))
    };
    let Some((tables, replies)) = run_one(read, DEVICE_TIMEOUT).flatten() else {
        return snapshot.unread.push("routing rules and their tables".into());
    };
    for interface in &mut snapshot.interfaces {
        let own = tables.iter().filter(|(name, _)| *name == interface.name);
        interface.tables = own.map(|(_, table)| table.clone()).take(crate::host::bounded::FEW).collect();
        interface.replies_by_itself =
            replies.iter().find(|(name, _)| *name == interface.name).map(|(_, by_itself)| *by_itself);
    }
}

/// A tree holds no rules. But if fib_trie lists no further table, the main one decides for every source.
fn infer_from_main_table(snapshot: &mut Snapshot, root: &Node) {
    let Some(trie) = root.at("proc/net/fib_trie").text() else { return };
    if trie.lines().any(|line| line.starts_with("Id ")) {
        return snapshot.unread.push("routing rules and their tables".into());
    }
    for interface in &mut snapshot.interfaces {
        let Some(&(ip, _)) = interface.addresses.iter().find(|(ip, _)| ip.is_ipv4()) else { continue };
        let matching =
            snapshot.routes.iter().filter(|route| same_subnet(route.network, ip, route.prefix_len));
        let first = matching.min_by_key(|route| (Reverse(route.prefix_len), route.metric));
        interface.replies_by_itself = first.map(|route| route.interface == interface.name);
    }
}
