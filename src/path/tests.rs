//! Tests of choosing a path and of its ceiling, on made-up hosts.

use super::fixtures::*;
use super::*;
use crate::model::{Host, Pair};
use rdmakit_verbs::PortState;

fn chosen(views: &Pair<HostView>) -> [(String, u8); 2] {
    best(views).ends.each().map(|(_, end)| (end.port.device.to_string(), end.gid.index))
}

fn on(local: (&str, u8), remote: (&str, u8)) -> [(String, u8); 2] {
    [local, remote].map(|(device, index)| (device.to_owned(), index))
}

#[test]
fn the_named_address_wins_as_roce_v2_at_whatever_index_it_has() {
    let mut views = two_roce_hosts();
    assert_eq!(chosen(&views), on(("mlx5_bond_0", 3), ("mlx5_bond_0", 3)));
    views.remote.inventory.ports =
        vec![roce("mlx5_0", 3, &["10.9.0.2"]), roce("mlx5_1", 2, &["10.7.0.2", "10.0.0.2"])];
    assert_eq!(chosen(&views), on(("mlx5_bond_0", 3), ("mlx5_1", 5)));
    assert_eq!(candidates(&views).unwrap().eligible, 1, "no other network stands in for the named one");
}

#[test]
fn over_a_management_network_the_routes_find_the_rdma_one() {
    let mut views = Pair {
        local: view(
            "a",
            "192.168.0.1",
            vec![roce("mlx5_0", 1, &["10.1.0.1"]), roce("mlx5_1", 2, &["10.2.0.1"])],
        ),
        remote: view(
            "b",
            "192.168.0.2",
            vec![roce("mlx5_0", 3, &["10.3.0.2"]), roce("mlx5_1", 4, &["10.4.0.2"])],
        ),
    };
    views.local.routes.unbound.insert(ip("10.3.0.2"), ip("10.2.0.1"));
    views.remote.routes.unbound.insert(ip("10.2.0.1"), ip("10.3.0.2"));
    assert_eq!(chosen(&views), on(("mlx5_1", 3), ("mlx5_0", 3)));
    assert_eq!(candidates(&views).unwrap().eligible, 4, "v1 and link-local pairs are not tried");
}

#[test]
fn one_forced_index_is_matched_in_kind_and_two_must_agree() {
    let mut views = two_roce_hosts();
    for index in 0..4 {
        views.local.pick.gid_index = Some(index);
        assert_eq!(best(&views).ends.remote.gid.index, index);
    }
    for index in [1, 2] {
        views.remote.pick.gid_index = Some(index);
        assert!(matches!(candidates(&views), Err(NoPath::GidKinds(_))));
    }
    views.remote.pick.gid_index = Some(9);
    assert!(matches!(candidates(&views), Err(NoPath::GidIndexEmpty(Host::Remote, _, 9))));
}

#[test]
fn infiniband_goes_by_lid_with_a_shared_partition() {
    let mut views = Pair {
        local: view("a", "192.168.0.1", vec![infiniband("mlx5_0", 1, 7), infiniband("mlx5_1", 2, 8)]),
        remote: view("b", "192.168.0.2", vec![infiniband("mlx5_0", 3, 8)]),
    };
    views.local.inventory.ports[1].pkeys = vec![(0, 0x7fff), (2, 0x8005)];
    views.remote.inventory.ports[0].pkeys = vec![(0, 0x7fff), (1, 0x0005)];
    let path = best(&views);
    assert_eq!((path.ends.local.port.lid.0, path.global), (2, false));
    assert_eq!(
        (path.ends.local.pkey_index, path.ends.remote.pkey_index),
        (2, 1),
        "two limited members cannot talk"
    );
    assert_eq!(candidates(&views).unwrap().eligible, 2, "only a probe can tell which rail is connected");

    views.remote.inventory.ports[0].global_route_required = true;
    assert!(best(&views).global);
    views.remote.inventory.ports[0].pkeys = vec![(0, 0x8009)];
    assert!(matches!(candidates(&views), Err(NoPath::Partitions)));
}

#[test]
fn ipoib_addresses_name_their_ports() {
    let mut views = Pair {
        local: view("a", "10.1.0.1", vec![infiniband("mlx5_0", 1, 7), infiniband("mlx5_1", 2, 7)]),
        remote: view("b", "10.1.0.2", vec![infiniband("mlx5_0", 3, 7), infiniband("mlx5_1", 4, 7)]),
    };
    views.local.inventory.ports[1].addresses = vec![ip("10.1.0.1")];
    views.remote.inventory.ports[0].addresses = vec![ip("10.1.0.2")];
    assert_eq!(chosen(&views), on(("mlx5_1", 0), ("mlx5_0", 0)));
}

#[test]
fn the_first_gap_is_the_reason() {
    let mut views = two_roce_hosts();
    views.remote.inventory.ports = vec![infiniband("mlx5_0", 3, 7)];
    assert!(matches!(candidates(&views), Err(NoPath::LinkLayers)));
    views.remote.inventory.ports[0].state = PortState::Init;
    assert!(matches!(candidates(&views), Err(NoPath::Inactive(Host::Remote, _))));
    views.remote.pick.device = Some(Name::new("mlx5_9"));
    assert!(matches!(candidates(&views), Err(NoPath::NoSuchDevice(Host::Remote, _))));
    views.remote.inventory.ports.clear();
    assert!(matches!(candidates(&views), Err(NoPath::NoDevice(Host::Remote))));
}

fn ceiling(path: &Path) -> Option<f64> {
    Ceiling::of(path, 65_536).map(|ceiling| (ceiling.gbps * 10.0).round() / 10.0)
}

#[test]
fn the_ceiling_counts_every_header() {
    let mut path = best(&two_roce_hosts());
    assert_eq!(ceiling(&path), Some(92.6));
    path.mtu = Mtu::B4096;
    assert_eq!(ceiling(&path), Some(98.0));
    path.ends.remote.gid.vlan = true;
    assert_eq!(ceiling(&path), Some(97.9));
    path.ends.remote.port.data_gbps = Some(25.0);
    assert_eq!(ceiling(&path), Some(24.5));

    let ib = Pair {
        local: view("a", "::1", vec![infiniband("a", 1, 1)]),
        remote: view("b", "::2", vec![infiniband("b", 2, 1)]),
    };
    assert_eq!(ceiling(&best(&ib)), Some(99.4));
}

#[test]
fn a_narrow_pcie_link_lowers_the_ceiling() {
    let mut path = best(&two_roce_hosts());
    path.ends.remote.port.pcie =
        Some(crate::model::PcieLink { function: Name::new("0000:01:00.0"), lanes: 16, speed: 8.0 });
    assert_eq!(Ceiling::of(&path, 65_536).unwrap().pcie, None);
    path.ends.remote.port.pcie.as_mut().unwrap().lanes = 8;
    assert_eq!((ceiling(&path), Ceiling::of(&path, 65_536).unwrap().pcie), (Some(57.6), Some(Host::Remote)));
}

#[test]
fn software_and_a_single_port_have_no_ceiling() {
    let mut path = best(&two_roce_hosts());
    path.ends.remote.port.kind = DeviceKind::Kernel;
    assert_eq!(ceiling(&path), None);
    path.ends.remote = path.ends.local.clone();
    assert_eq!(ceiling(&path), None);
}

#[test]
fn librdmacm_gets_the_ports_that_have_addresses() {
    let host = |name, control, lid: u8, address| {
        let second = UsablePort { addresses: vec![ip(address)], ..infiniband("mlx5_1", lid + 1, 1) };
        view(name, control, vec![infiniband("mlx5_0", lid, 1), second])
    };
    let mut views =
        Pair { local: host("a", "192.0.2.1", 2, "10.1.0.1"), remote: host("b", "192.0.2.2", 4, "10.1.0.2") };
    let found = super::candidates_through_cm(&views).unwrap();
    assert_eq!((found.eligible, found.paths[0].ends.remote.address), (1, Some(ip("10.1.0.2"))));

    for view in [&mut views.local, &mut views.remote] {
        view.inventory.ports[1].transport = rdmakit_verbs::Transport::Iwarp;
        view.inventory.ports[0].state = rdmakit_verbs::PortState::Down;
    }
    assert!(super::candidates_through_cm(&views).is_err(), "iWARP must not hide a port that is down");
    (views.local.control, views.remote.control) = (Some(ip("10.1.0.1")), Some(ip("10.1.0.2")));
    assert!(super::candidates_through_cm(&views).unwrap().paths[0].is_iwarp());
}

#[test]
fn a_management_device_is_taken_only_if_it_is_named() {
    let host = |name, control, lid| {
        let manager = UsablePort { management: true, ..infiniband("mlx5_0", lid, 7) };
        let down = UsablePort { state: PortState::Down, ..infiniband("mlx5_4", lid + 1, 7) };
        view(name, control, vec![manager, down])
    };
    let mut views = Pair { local: host("a", "::1", 1), remote: host("b", "::2", 3) };
    assert!(matches!(candidates(&views), Err(NoPath::Inactive(_, port)) if !port.management));
    (views.local.pick.device, views.remote.pick.device) =
        (Some(Name::new("mlx5_0")), Some(Name::new("mlx5_0")));
    assert_eq!(chosen(&views), on(("mlx5_0", 0), ("mlx5_0", 0)));
}

#[test]
fn the_partition_is_the_one_that_the_channel_takes() {
    let (ours, theirs) = (vec![(0, 0x8002), (1, 0x8005)], vec![(0, 0x8002), (4, 0x0005)]);
    let host = |name, control, lid, pkeys: &Vec<_>| {
        view(name, control, vec![UsablePort { pkeys: pkeys.clone(), ..infiniband("mlx5_0", lid, 7) }])
    };
    let path = best(&Pair { local: host("a", "::1", 1, &ours), remote: host("b", "::2", 2, &theirs) });
    let chosen = (path.ends.local.pkey_index, path.ends.remote.pkey_index);
    assert_eq!(chosen, (1, 4), "the highest shared partition, and not the first");
    let of_channel = rdmakit_verbs::ranking::pkey_index(&ours, theirs.iter().map(|&(_, pkey)| pkey));
    assert_eq!(of_channel, Some(chosen.0));
}

#[test]
fn a_rail_with_its_own_table_goes_to_its_counterpart() {
    let mut views = policy_routed_hosts();
    views.local.pick.device = Some(Name::new("mlx5_1"));
    assert_eq!(chosen(&views), on(("mlx5_1", 3), ("mlx5_1", 3)), "although the main tables lead to rail 0");
    views.remote.routes.by_gid.clear();
    assert_eq!(chosen(&views), on(("mlx5_1", 3), ("mlx5_1", 3)), "with a server that tells only those");

    let mut views = policy_routed_hosts();
    views.remote.control = Some(ip("10.11.2.2"));
    assert_eq!(chosen(&views), on(("mlx5_1", 3), ("mlx5_1", 3)));
}

#[test]
fn a_gid_of_another_namespace_comes_last() {
    let mut views = two_roce_hosts();
    views.local.control = None;
    views.remote.inventory.ports = vec![roce("mlx5_0", 2, &["10.0.0.9", "10.7.0.2"])];
    views.remote.inventory.ports[0].gids[3].prefix_len = None;
    assert_eq!((best(&views).ends.remote.gid.index, candidates(&views).unwrap().eligible), (5, 1));
}

#[test]
fn an_ipoib_childs_address_names_its_partition() {
    let host = |name, control, lid| {
        let (addresses, partitions) = (vec![ip(control)], vec![(ip(control), 0x8005)]);
        let pkeys = vec![(0, 0xffff), (lid, 0x8005)];
        view(
            name,
            control,
            vec![UsablePort { addresses, partitions, pkeys, ..infiniband("mlx5_0", lid as u8, 7) }],
        )
    };
    let mut views = Pair { local: host("a", "10.5.0.1", 1), remote: host("b", "10.5.0.2", 2) };
    let indexes = |views: &Pair<HostView>| best(views).ends.each().map(|(_, end)| end.pkey_index);
    assert_eq!(indexes(&views), [1, 2]);
    views.remote.inventory.ports[0].partitions.clear();
    assert_eq!(indexes(&views), [1, 2], "this host's address tells, if the server's does not");
    views.local.control = None;
    assert_eq!(indexes(&views), [0, 0]);
}
