//! Made-up hosts and paths for tests, shaped like real ones.

use super::{HostView, Path, PortFilter, candidates};
use crate::host::inventory::{Inventory, UsablePort};
use crate::host::priorities::{DscpMap, Priorities};
use crate::host::routing::{MatchedRoute, Source, SourceRoutes, Table};
use crate::host::{DeviceKind, GidSlot, Limits};
use crate::model::Pair;
use crate::name::Name;
use rdmakit_verbs::{GidType, Lid, LinkLayer, Mtu, PortState, Transport};
use std::net::IpAddr;

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn slot(index: u8, address: &str, gid_type: GidType) -> GidSlot {
    let prefix_len = Some(if ip(address).is_ipv4() { 24 } else { 64 });
    GidSlot {
        index,
        gid: ip(address).into(),
        gid_type,
        netdev: Some(Name::new("bond0")),
        prefix_len,
        vlan: false,
    }
}

/// A 100 Gb/s ConnectX at MTU 1024: each address as RoCE v1 and then v2, the link-local one first.
pub fn roce(device: &str, id: u8, addresses: &[&str]) -> UsablePort {
    let link_local = format!("fe80::{id}");
    let all = [link_local.as_str()].into_iter().chain(addresses.iter().copied());
    let slots = all.flat_map(|address| [(address, GidType::RoceV1), (address, GidType::RoceV2)]);
    UsablePort {
        device: Name::new(device),
        number: 1,
        kind: DeviceKind::Adapter,
        node_guid: id.into(),
        transport: Transport::Infiniband,
        state: PortState::Active,
        link_layer: LinkLayer::Ethernet,
        data_gbps: Some(100.0),
        total_gbps: None,
        highest_gbps: None,
        active_mtu: Mtu::B1024,
        max_mtu: Mtu::B4096,
        lid: Lid(0),
        sm_lid: Lid(0),
        global_route_required: true,
        gids: (0..).zip(slots).map(|(index, (address, gid_type))| slot(index, address, gid_type)).collect(),
        pkeys: Vec::new(),
        addresses: Vec::new(),
        partitions: Vec::new(),
        limits: Limits {
            queue_depth: 32_768,
            cq_entries: 1 << 22,
            message_size: 1 << 30,
            atomics: true,
            srd: None,
        },
        pcie: None,
        pcie_cause: Default::default(),
        management: false,
        firmware: None,
        interfaces: Vec::new(),
        physical_function: None,
    }
}

pub fn infiniband(device: &str, lid: u8, sm_lid: u16) -> UsablePort {
    UsablePort {
        link_layer: LinkLayer::Infiniband,
        active_mtu: Mtu::B4096,
        lid: Lid(lid.into()),
        sm_lid: Lid(sm_lid),
        global_route_required: false,
        gids: vec![slot(0, &format!("fe80::{lid}"), GidType::Infiniband)],
        pkeys: vec![(0, 0xffff)],
        ..roce(device, lid, &[])
    }
}

pub fn view(host: &str, control: &str, ports: Vec<UsablePort>) -> HostView {
    let inventory =
        Inventory { host: Name::new(host), ports, obstacles: Vec::new(), addresses_withheld: false };
    HostView {
        selection: None,
        inventory,
        pick: PortFilter::default(),
        control: Some(ip(control)),
        routes: Default::default(),
    }
}

/// Two hosts whose control connection runs over their only RoCE ports.
pub fn two_roce_hosts() -> Pair<HostView> {
    Pair {
        local: view("node1", "10.0.0.1", vec![roce("mlx5_bond_0", 1, &["10.0.0.1"])]),
        remote: view("node2", "10.0.0.2", vec![roce("mlx5_bond_0", 2, &["10.0.0.2"])]),
    }
}

/// PFC on one priority, with each DSCP in the priority of its top three bits, as mlx5 maps them by default.
pub fn pfc_on(priority: u8) -> Priorities {
    Priorities { pfc: 1 << priority, dscp_map: DscpMap((0..64).map(|dscp| (dscp, dscp >> 3)).collect()) }
}

pub fn best(views: &Pair<HostView>) -> Path {
    candidates(views).unwrap().paths.remove(0)
}

/// Two hosts with two routed rails. Each rail's address has a table with a route to all the other host's.
pub fn policy_routed_hosts() -> Pair<HostView> {
    let address = |rail: u8, host: u8| format!("10.1{rail}.{host}.2");
    let host = |name, own: u8| {
        let port = |rail| roce(&format!("mlx5_{rail}"), 2 * own + rail, &[&address(rail, own)]);
        let mut view = view(name, &format!("192.0.2.{own}"), vec![port(0), port(1)]);
        for rail in 0..2 {
            let table = Table { id: 100 + u32::from(rail), vrf: None };
            let route = MatchedRoute { table: table.clone(), prefix_len: 8, gateway: None };
            view.routes.by_gid.push(SourceRoutes {
                source: Source { ip: ip(&address(rail, own)), interface: Name::new("bond0") },
                own_table: Some(table),
                to: [0, 1].map(|to| (ip(&address(to, 3 - own)), Some(route.clone()))).into(),
            });
            view.routes.unbound.insert(ip(&address(rail, 3 - own)), ip(&address(0, own)));
        }
        view
    };
    Pair { local: host("node1", 1), remote: host("node2", 2) }
}
