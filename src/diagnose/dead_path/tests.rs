//! Tests of the dead-path rules, on a made-up network that drops chosen probes.

use super::*;
use crate::name::Name;
use crate::path::fixtures::*;
use rdmakit_verbs::Status;

const RETRY_EXCEEDED: Fault = Fault::Completion { status: Status::RETRY_EXCEEDED, vendor: 0x81 };

/// The first finding on a network that `carries` a packet of some size from a host.
fn diagnose(
    views: &Pair<HostView>,
    class: u8,
    connect: Option<i32>,
    carries: impl Fn(&Path, u32, Host) -> bool,
) -> Finding {
    diagnose_audited((views, &[]), class, connect, carries)
}

fn diagnose_audited(
    (views, audits): (&Pair<HostView>, &[Finding]),
    class: u8,
    connect: Option<i32>,
    carries: impl Fn(&Path, u32, Host) -> bool,
) -> Finding {
    let path = Path { traffic_class: class, ..best(views) };
    let probe = |probed: Path, size: u32| {
        let refused = connect.filter(|_| probed.ends.local.gid == path.ends.local.gid);
        let fate = |from: Host| {
            let arrived = refused.is_none() && carries(&probed, size, from);
            let fault = refused.map(|errno| Fault::Connect { text: "RTR failed".into(), errno: Some(errno) });
            ProbeOutcome {
                arrived,
                fault: fault.or((!arrived || !carries(&probed, 0, from.other())).then_some(RETRY_EXCEEDED)),
            }
        };
        ProbedPath { result: Pair { local: fate(Host::Local), remote: fate(Host::Remote) }, path: probed }
    };
    let unpicked = views.map(|view| HostView { pick: Default::default(), ..view.clone() });
    let evidence = DeadPathEvidence {
        views,
        traffic: &Traffic { path: &path, growth: Pair::default(), packets: 0, shared: false },
        audits,
        fault: (Host::Local, &RETRY_EXCEEDED),
        small: probe(path.clone(), 16),
        flows: (1..4).map(|label| probe(Path { flow_label: Some(label), ..path.clone() }, 16)).collect(),
        full_flows: (1..4)
            .map(|label| probe(Path { flow_label: Some(label), ..path.clone() }, path.mtu.bytes()))
            .collect(),
        sizes: Mtu::ALL
            .iter()
            .filter(|&&mtu| mtu <= path.mtu)
            .map(|&mtu| probe(Path { mtu, ..path.clone() }, mtu.bytes()))
            .collect(),
        classes: vec![probe(Path { traffic_class: 0, ..path.clone() }, 16)],
        others: crate::path::candidates(&unpicked)
            .unwrap()
            .paths
            .into_iter()
            .map(|other| probe(other, 16))
            .collect(),
    };
    evidence.explain().remove(0)
}

#[track_caller]
fn assert_says(finding: Finding, id: &str, words: &[&str]) {
    let text = format!("{} {:?} {}", finding.summary, finding.evidence, finding.fix);
    assert!(
        finding.kind.id == id && words.iter().all(|word| text.contains(word)),
        "{}: {text}",
        finding.kind.id
    );
}

fn routed_hosts() -> Pair<HostView> {
    let mut views = Pair {
        local: view("node1", "192.168.0.1", vec![roce("mlx5_0", 1, &["10.1.0.1"])]),
        remote: view("node2", "192.168.0.2", vec![roce("mlx5_0", 2, &["10.2.0.2"])]),
    };
    views.local.routes.unbound.insert(ip("10.2.0.2"), ip("10.1.0.1"));
    views.remote.routes.unbound.insert(ip("10.1.0.1"), ip("10.2.0.2"));
    views
}

#[test]
fn a_filter_is_named_with_its_direction_and_no_host_firewall_on_adapters() {
    let views = two_roce_hosts();
    let forward = diagnose(&views, 0, None, |_, _, from| from == Host::Remote);
    assert!(!forward.fix.contains("firewall"));
    assert_says(
        forward,
        "data-path-filtered",
        &["dropped from node1 to node2", "4791 from 10.0.0.1 to 10.0.0.2,", "0x81"],
    );
    assert_says(
        diagnose(&views, 0, None, |_, _, from| from == Host::Local),
        "data-path-filtered",
        &["dropped from node2 to node1"],
    );
    assert_says(diagnose(&views, 0, None, |_, _, _| false), "data-path-filtered", &["both directions"]);
}

#[test]
fn a_threshold_is_a_black_hole_and_scatter_is_not() {
    let views = two_roce_hosts();
    assert_says(
        diagnose(&views, 0, None, |_, size, _| size <= 512),
        "path-mtu-blackhole",
        &["256, 512 pass; 1024 fail", "-m 512"],
    );
    assert_says(diagnose(&views, 0, None, |_, size, _| size != 512), "transfer-failed", &["next: "]);
}

#[test]
fn a_dropped_class_comes_with_one_that_passes() {
    let finding = diagnose(&two_roce_hosts(), 104, None, |path, _, _| path.traffic_class != 104);
    assert!(!finding.fix.contains("--tclass"), "{}", finding.fix);
    assert_says(finding, "traffic-class-mismatch", &["DSCP 26", "pass in traffic class 0"]);
}

#[test]
fn a_forced_gid_that_crosses_no_router_is_to_blame() {
    let crosses = |path: &Path, _, _| path.ends.local.gid.index == 3;
    for (index, why) in [(1, "link-local"), (2, "RoCE v1")] {
        let mut views = routed_hosts();
        views.local.pick.gid_index = Some(index);
        assert_says(
            diagnose(&views, 0, None, crosses),
            "gid-wrong-kind",
            &[why, "-x 3 --remote-gid-index 3"],
        );
    }
}

#[test]
fn a_named_device_is_to_blame_if_another_works() {
    let mut views = two_roce_hosts();
    views.local.inventory.ports.push(roce("mlx5_7", 7, &["10.7.0.1"]));
    views.local.pick.device = Some(Name::new("mlx5_7"));
    let finding = diagnose(&views, 0, None, |path, _, _| path.ends.local.port.node_guid == 1);
    assert_eq!(finding.side, Side::Local);
    assert_says(finding, "wrong-device-chosen", &["-d mlx5_bond_0"]);
}

#[test]
fn a_failure_to_connect_goes_by_its_error_number() {
    let dead = |_: &Path, _, _| false;
    assert_says(
        diagnose(&routed_hosts(), 0, Some(libc::ETIMEDOUT), dead),
        "neighbour-unresolved",
        &["10.2.0.2"],
    );
    assert_says(
        diagnose(&routed_hosts(), 0, Some(libc::ENETUNREACH), dead),
        "route-missing",
        &["ip route add 10.2.0.2"],
    );
    assert_says(diagnose(&routed_hosts(), 0, Some(libc::ENODATA), dead), "gid-index-drift", &[]);
}

#[test]
fn where_nothing_shows_that_a_wire_exists_no_filter_is_claimed() {
    assert_says(
        diagnose(&routed_hosts(), 0, None, |_, _, _| false),
        "rails-not-connected",
        &["or a filter", "next: "],
    );
    let fabrics = Pair {
        local: view("a", "::1", vec![infiniband("a", 1, 7)]),
        remote: view("b", "::2", vec![infiniband("b", 2, 8)]),
    };
    assert_says(
        diagnose(&fabrics, 0, None, |_, _, _| false),
        "rails-not-connected",
        &["LID 7", "LID 8", "ibtracert 1 2"],
    );
}

#[test]
fn infiniband_ports_that_a_probe_joins_are_on_one_fabric() {
    let views = Pair {
        local: view("a", "::1", vec![infiniband("a", 1, 7)]),
        remote: view("b", "::2", vec![infiniband("b", 2, 7)]),
    };
    let finding = diagnose(&views, 0, None, |_, _, from| from == Host::Local);
    assert_says(finding, "data-path-filtered", &["dropped from b to a", "ibtracert 2 1"]);
}

#[test]
fn a_probe_that_was_never_sent_is_no_dropped_flow() {
    let views = two_roce_hosts();
    let path = best(&views);
    let tried = |fault: Option<Fault>| {
        let remote = ProbeOutcome { arrived: fault.is_none(), fault: None };
        ProbedPath {
            path: path.clone(),
            result: Pair { local: ProbeOutcome { fault, arrived: remote.arrived }, remote },
        }
    };
    let unsent = [
        Fault::Memlock { needed: 2, allowed: 1 },
        Fault::Connect { text: "RTR failed".into(), errno: Some(libc::ETIMEDOUT) },
    ];
    for fault in unsent {
        let evidence = DeadPathEvidence {
            views: &views,
            traffic: &Traffic { path: &path, growth: Pair::default(), packets: 0, shared: false },
            fault: (Host::Local, &RETRY_EXCEEDED),
            small: tried(None),
            flows: vec![tried(None), tried(Some(fault))],
            audits: &[],
            full_flows: Vec::new(),
            sizes: Vec::new(),
            classes: Vec::new(),
            others: Vec::new(),
        };
        assert_says(evidence.explain().remove(0), "transfer-failed", &["pass now"]);
    }
}

#[test]
fn a_named_rail_that_is_broken_is_not_the_users_mistake() {
    let mut views = two_roce_hosts();
    views.local.inventory.ports.push(roce("mlx5_7", 7, &["10.7.0.1"]));
    views.remote.inventory.ports.push(roce("mlx5_7", 8, &["10.7.0.2"]));
    views.local.pick.device = Some(Name::new("mlx5_7"));
    let finding = diagnose(&views, 0, None, |path, _, _| path.ends.local.port.node_guid == 1);
    assert_says(finding, "data-path-filtered", &["from 10.7.0.1 to 10.7.0.2", "a probe passes on"]);
}

#[test]
fn a_dead_member_of_a_bond_is_not_a_class_or_a_size() {
    let finding = diagnose(&two_roce_hosts(), 104, None, |path, _, _| {
        path.flow_label == Some(2) || path.traffic_class == 0
    });
    assert_says(
        finding,
        "some-flows-dropped",
        &["1 of 4", "from node1 to node2, UDP source ports 49153, 49155"],
    );
}

#[test]
fn a_small_mtu_on_one_of_several_links_is_not_called_loss_under_load() {
    let finding =
        diagnose(&two_roce_hosts(), 0, None, |path, size, _| path.flow_label != Some(2) || size < 512);
    assert_says(finding, "path-mtu-blackhole", &["on some flows", "--flow-label 2"]);
}

#[test]
fn arp_from_the_wrong_port_is_offered_only_where_the_packets_were_going() {
    let (views, audits) = (two_roce_hosts(), [SAME_SUBNET_ARP.warning(Side::Remote, "")]);
    let dropping = |sender| diagnose_audited((&views, &audits), 0, None, |_, _, from| from != sender);
    assert_says(dropping(Host::Local), "data-path-filtered", &["another port of node2", "ip neigh", "4791"]);
    assert!(!dropping(Host::Remote).summary.contains("ARP"));
}

#[test]
fn a_rail_that_has_lost_its_address_lacks_no_route() {
    for (host, name) in [(Host::Local, "node1"), (Host::Remote, "node2")] {
        let mut views = routed_hosts();
        let bare = if host == Host::Local { &mut views.local } else { &mut views.remote };
        bare.inventory.ports[0].gids.truncate(2);
        // The soft device and rxe leave ARP to the kernel, so nothing shows that the ports share a wire.
        views.local.inventory.ports[0].gids.iter_mut().for_each(|slot| slot.prefix_len = None);
        for errno in [None, Some(libc::ENETUNREACH), Some(libc::ETIMEDOUT)] {
            let finding = diagnose(&views, 0, errno, |_, _, _| false);
            assert_eq!((finding.kind.id, finding.side), ("no-ip-address", host.into()), "{}", finding.fix);
            assert_eq!(finding.fix, format!("on {name}: `ip addr add ADDRESS/PREFIX dev bond0`"));
        }
    }
}

#[test]
fn no_route_is_offered_for_a_link_local_gid_that_was_forced() {
    let mut views = routed_hosts();
    views.local.pick.gid_index = Some(1);
    let finding = diagnose(&views, 0, Some(libc::ENETUNREACH), |_, _, _| false);
    assert_says(finding, "gid-wrong-kind", &["link-local"]);
}

#[test]
fn an_address_that_an_open_server_withholds_is_no_fault_of_the_network() {
    let first_id = |mut views: Pair<HostView>| {
        views.remote.inventory.addresses_withheld = true;
        diagnose(&views, 0, None, |_, _, _| false).kind.id
    };
    assert_eq!(first_id(routed_hosts()), "server-limit");
    assert_eq!(first_id(two_roce_hosts()), "data-path-filtered", "a keyed client would take the same path");
}

#[test]
fn a_rail_whose_table_is_empty_is_no_wrong_choice() {
    for (host, name) in [(Host::Local, "node1"), (Host::Remote, "node2")] {
        let mut views = policy_routed_hosts();
        let flushed = if host == Host::Local { &mut views.local } else { &mut views.remote };
        flushed.routes.by_gid[1].to.values_mut().for_each(|route| *route = None);
        views.local.pick =
            crate::path::PortFilter { device: Some(Name::new("mlx5_1")), port: None, gid_index: Some(3) };
        views.remote.pick.device = Some(Name::new("mlx5_1"));
        let on_rail_0 = |path: &Path, _, _| !path.ends.any(|end| end.port.device.as_str() == "mlx5_1");
        for errno in [None, Some(libc::ETIMEDOUT)] {
            let finding = diagnose(&views, 0, errno, on_rail_0);
            assert_says(
                finding,
                "route-missing",
                &[&format!("on {name}: `ip route add"), "bond0 table 101`"],
            );
        }
    }
}
