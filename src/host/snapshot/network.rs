//! Reads network interfaces and routes for a snapshot, and derives from them what sysfs omits about a port.

use super::{Bond, Interface, Route, Snapshot, policy};
use crate::host::bounded::{FEW, MOST_INTERFACES};
use crate::host::net::{self, same_subnet};
use crate::host::netlink::dcb;
use crate::host::timeout::{DEVICE_TIMEOUT, run_one};
use crate::host::tree::Node;
use crate::host::{DriverFamily, Port, VerbsAccess};
use crate::name::Name;
use rdmakit_verbs::Mtu;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The bytes of an interface's MTU that the kernel reserves for RoCE's longest headers.
pub const ROCE_HEADERS: u32 = 96;

pub(super) fn add(snapshot: &mut Snapshot, root: &Node) {
    let ports = || snapshot.devices.iter().flat_map(|device| &device.ports);
    let of_gids = ports().flat_map(|port| &port.gids).filter_map(|slot| slot.netdev.clone());
    let rdma: BTreeSet<_> = ports().filter_map(|port| port.netdev.clone()).chain(of_gids).collect();
    let mut nodes = root.at("sys/class/net").directories();
    // A host of containers has thousands of interfaces, so those of RDMA ports and of hardware come first.
    nodes.sort_by_cached_key(|node| (!rdma.contains(&Name::new(node.name())), !node.at("device").exists()));
    nodes.truncate(MOST_INTERFACES);

    let root = root.clone();
    // Addresses and speeds are read under a lock that a stuck driver may hold.
    let read = move || {
        let addresses = if root.is_this_machine() { net::addresses() } else { Vec::new() };
        nodes.iter().map(|node| interface(&root, node, &addresses)).collect::<Vec<_>>()
    };
    match run_one(read, DEVICE_TIMEOUT) {
        Some(interfaces) => snapshot.interfaces = interfaces,
        None => snapshot.unread.push("network interfaces (the kernel did not answer)".into()),
    }

    let mut devices = std::mem::take(&mut snapshot.devices);
    for device in devices.iter_mut().filter(|device| device.verbs != Some(VerbsAccess::Opens)) {
        let mellanox = DriverFamily::of(device).is_some_and(|family| family.provider.starts_with("mlx"));
        for port in device.ports.iter_mut().filter(|port| port.is_ethernet()) {
            port.max_mtu = mellanox.then_some(Mtu::B4096);
            derive_from_interface(snapshot, port);
        }
    }
    snapshot.devices = devices;
}

/// sysfs has no file for a port's MTU or a GID's prefix, but both follow from the interface.
fn derive_from_interface(snapshot: &mut Snapshot, port: &mut Port) {
    if let Some(interface) = snapshot.interface_of(port) {
        let fits = |mtu: &Mtu| interface.mtu.is_some_and(|room| mtu.bytes() + ROCE_HEADERS <= room);
        port.active_mtu = Mtu::ALL.iter().copied().rfind(fits);
    }
    for slot in &mut port.gids {
        let (ip, netdev) = (slot.gid.ip(), slot.netdev.as_ref());
        let on_link = snapshot
            .routes
            .iter()
            .filter(|route| Some(&route.interface) == netdev && route.gateway.is_none());
        let covering =
            on_link.filter(|route| route.prefix_len > 0 && same_subnet(route.network, ip, route.prefix_len));
        slot.prefix_len = covering.map(|route| route.prefix_len).max();
        // A recorded tree shows an interface's addresses only through the GIDs.
        let interface = snapshot.interfaces.iter_mut().find(|interface| Some(&interface.name) == netdev);
        if let Some((interface, len)) = interface.zip(slot.prefix_len).filter(|_| !snapshot.live)
            && !interface.addresses.contains(&(ip, len))
            && interface.addresses.len() < FEW
        {
            interface.addresses.push((ip, len));
        }
    }
}

fn interface(root: &Node, node: &Node, addresses: &[net::Address]) -> Interface {
    const IFF_UP: u32 = 1;
    let name = Name::new(node.name());
    let (physical, bonding) = (node.at("device").exists(), node.at("bonding"));
    let bond = bonding.exists().then(|| bond(root, &bonding));
    let arp = policy::arp_settings(root, node.name());
    let operating =
        node.at("operstate").first_line().filter(|state| state != "unknown").map(|state| state == "up");
    let own = addresses.iter().filter(|address| address.interface == name);
    let priorities = (physical && root.is_this_machine()).then(|| dcb::priorities(node.name())).flatten();
    Interface {
        up: node.at("flags").hex::<u32>().map(|flags| flags & IFF_UP != 0),
        carrier: node.at("carrier").number::<u8>().map(|carrier| carrier == 1).or(operating),
        mtu: node.at("mtu").number(),
        speed_gbps: net::speed_gbps(node),
        physical,
        master: node.at("master").link_name().map(Name::from),
        bond,
        addresses: own.map(|address| (address.ip, address.prefix_len)).take(FEW).collect(),
        // 3 only leaves out addresses of host scope, and 4 to 7 mean nothing.
        answers_any_arp: arp.map(|arp| !matches!(arp.arp_ignore, 1 | 2 | 8) && arp.arp_filter == 0),
        arp,
        replies_by_itself: None,
        tables: Vec::new(),
        is_vrf: policy::is_vrf(node),
        parent: parent(node),
        pfc: priorities.as_ref().map(|known| known.pfc),
        dscp_map: priorities.map(|known| known.dscp_map).unwrap_or_default(),
        ecn: ecn(&node.at("ecn")),
        name,
    }
}

fn bond(root: &Node, bonding: &Node) -> Bond {
    /// Bits of a member's LACP state: it is collecting and distributing, and the switch has never answered.
    const IN_USE: u8 = 0x30;
    const DEFAULTED: u8 = 0x40;
    let first_word = |file| Some(bonding.at(file).first_line()?.split(' ').next()?.to_owned());
    let names = bonding.at("slaves").text().unwrap_or_default();
    let members: Vec<_> = names.split_whitespace().take(16).map(Name::new).collect();
    // In other modes than LACP these files hold no number.
    let lacp =
        |member: &Name, file| root.at("sys/class/net").at(member.as_str()).at("bonding_slave").at(file);
    let state = |member: &Name| lacp(member, "ad_actor_oper_port_state").number::<u8>();
    let active = bonding.at("ad_aggregator").number::<u16>();
    let is_left_out = |member: &&Name| {
        active
            .zip(lacp(member, "ad_aggregator_id").number::<u16>())
            .is_some_and(|(active, own)| active != own)
            || state(member).is_some_and(|state| state & IN_USE != IN_USE && state & DEFAULTED == 0)
    };
    let is_unanswered = |member: &&Name| state(member).is_some_and(|state| state & DEFAULTED != 0);
    Bond {
        mode: first_word("mode").map(Name::from),
        hash_policy: first_word("xmit_hash_policy"),
        unaggregated: members.iter().filter(is_left_out).cloned().collect(),
        unanswered: members.iter().filter(is_unanswered).cloned().collect(),
        members,
    }
}

/// An IPoIB partition names its parent in a file. A VLAN or a macvlan has one link, to a lower interface of
/// which it is not the master.
fn parent(node: &Node) -> Option<Name> {
    let is_parent = |link: &Node| {
        link.name().starts_with("lower_") && link.at("master").link_name().as_deref() != Some(node.name())
    };
    let linked =
        || Some(Name::new(node.children().into_iter().find(is_parent)?.name().strip_prefix("lower_")?));
    node.at("parent").first_line().map(Name::from).or_else(linked)
}

/// A bit for each priority that has ECN. Only NVIDIA's own driver shows this outside debugfs.
fn ecn(node: &Node) -> Option<u8> {
    let on = |role: &str, priority: u8| {
        node.at(format!("{role}/enable/{priority}")).number::<u8>().map(|on| on & 1)
    };
    (0..8).map(|priority| Some((on("roce_np", priority)? & on("roce_rp", priority)?) << priority)).sum()
}

pub(super) fn routes(root: &Node) -> Vec<Route> {
    const REJECT: u32 = 0x200;
    let number = |hex: &str| u32::from_str_radix(hex, 16).ok();
    // The kernel prints an IPv4 address as the number that its bytes make in the host's order.
    let v4 = |hex: &str| Some(IpAddr::from(Ipv4Addr::from(number(hex)?.to_ne_bytes())));
    let v6 = |hex: &str| Some(IpAddr::from(Ipv6Addr::from_bits(u128::from_str_radix(hex, 16).ok()?)));
    let parse = |line: &str| {
        let (interface, network, prefix_len, gateway, metric, flags) =
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                [interface, network, gateway, flags, _, _, metric, mask, _, _, _] => (
                    interface,
                    v4(network)?,
                    number(mask)?.count_ones(),
                    v4(gateway)?,
                    metric.parse().ok()?,
                    flags,
                ),
                [network, len, _, _, gateway, metric, _, _, flags, interface] => {
                    (interface, v6(network)?, number(len)?, v6(gateway)?, number(metric)?, flags)
                }
                _ => return None,
            };
        let gateway = Some(gateway).filter(|gateway| !gateway.is_unspecified());
        let route = Route {
            network,
            prefix_len: prefix_len.try_into().ok()?,
            gateway,
            metric,
            interface: Name::new(interface),
        };
        (number(flags)? & REJECT == 0).then_some(route)
    };
    let tables =
        ["proc/net/route", "proc/net/ipv6_route"].map(|file| root.at(file).text().unwrap_or_default());
    tables.iter().flat_map(|table| table.lines().filter_map(parse).take(MOST_INTERFACES / 2)).collect()
}
