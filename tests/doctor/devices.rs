//! Tests of listing a host's ports, choosing a GID, and explaining a forced one.

use crate::tree::*;
use rdmakit_test_adapter::{Adapter, Profile};
use serde_json::json;

/// Two 100 Gb/s ports in a bond, at MTU 1500.
pub fn bonded() -> Tree {
    let tree = Tree::roce();
    tree.add_netdev("bond0", "1500").add_netdev("eth1", "1500").gids(PORT, "bond0", &["fe80::1", "10.0.0.1"]);
    tree.set("sys/class/net/bond0/bonding", &[("mode", "802.3ad 4"), ("slaves", "eth0 eth1")]);
    tree.remove("proc/net/route").route("bond0", "10.0.0.0", 24, "0.0.0.0");
    tree.remove(DEVICE).link("sys/class/infiniband/mlx5_bond_0", format!("{CARD}/infiniband/mlx5_0"));
    // The second port's function has no device of its own.
    let second = format!("{BRIDGE}/0000:01:00.1");
    tree.add_function(&second, "0x020000", "0x15b3").link(&format!("{second}/driver"), "mlx5_core");
    tree
}

#[test]
fn the_bonded_host_is_understood() {
    let tree = bonded();
    let run = |words: &str| tree.run(words);
    let ran = run("devices").finds(&[]);
    assert_eq!(ran.report["devices"][0]["name"], "mlx5_bond_0");
    let facts = ["state", "link_layer", "rate_gbps", "active_mtu", "max_mtu", "gid_index"]
        .map(|key| &ran.port()[key]);
    assert_eq!(json!(facts), json!(["active", "ethernet", 100.0, 1024, 4096, 3]));
    for (index, why) in [(0, "link-local and RoCE v1"), (1, "is link-local, so"), (2, "is RoCE v1")] {
        let ran = run(&format!("doctor -x {index}")).saying(why).saying("use -x 3");
        assert_eq!((ran.status, &ran.report["findings"][0]["id"]), (0, &json!("gid-wrong-kind")));
    }
    assert!(!run("doctor -x 3").report.to_string().contains("gid-wrong-kind"));
    let ran = run("doctor -x 7");
    assert_eq!((ran.status, &ran.report["findings"][0]["id"]), (1, &json!("gid-index-empty")));

    assert_eq!(tree.finds(&["note mtu-small"]).port()["netdev"], "bond0");
    let text = String::from_utf8(tree.command("devices").output().unwrap().stdout).unwrap();
    let chosen: Vec<_> =
        text.lines().filter(|line| line.ends_with("chosen")).flat_map(str::split_whitespace).collect();
    assert_eq!(chosen, ["mlx5_bond_0/1", "3", "10.0.0.1", "RoCE", "v2", "bond0", "<-", "chosen"], "{text}");
    assert!(text.contains("1024 of 4096") && !text.contains("PASS"), "{text}");
}

#[test]
fn verbs_is_believed_without_sysfs() {
    let on = |adapter: &Adapter, words: &str| run(adapter.command(PROGRAM).args(words.split(' ')));
    let roce = Adapter::new(&Profile::CONNECTX_ROCE);
    assert_eq!(on(&roce, "devices").finds(&[]).port()["gid_index"], 5);
    on(&roce, "doctor -x 4").saying("is RoCE v1");
    assert_eq!(on(&roce, "devices --for 127.0.0.2").report["path"]["local"]["gid_index"], 5);
    for profile in Profile::ALL {
        let report = on(&Adapter::new(profile), "doctor").report;
        // The limit is that of whoever runs the tests.
        let expected =
            |finding: &serde_json::Value| finding["id"] == "mtu-small" || finding["id"] == "memlock-limit";
        assert!(report["findings"].as_array().unwrap().iter().all(expected), "{report:#}");
    }
    on(&roce.port_down(), "doctor").finds(&["error port-down"]);
    on(&Adapter::new(&Profile::CONNECTX_IB).no_subnet_manager(), "doctor")
        .finds(&["error no-subnet-manager"]);
}

#[test]
fn the_route_chooses_the_port_and_the_gid() {
    let tree = Tree::roce();
    let port = tree.add_roce(1, "10.0.1.1");
    tree.gids(&port, "eth1", &["fe80::2", "10.0.7.1", "10.0.1.1"]).route("eth1", "10.0.7.0", 24, "0.0.0.0");
    tree.route("eth1", "10.9.0.0", 16, "10.0.1.254");
    let to = |address: &str| tree.run(&format!("devices --for {address}"));
    for (address, device, index) in [
        ("10.0.0.9", "mlx5_0", 3),
        ("10.0.7.9", "mlx5_1", 3),
        ("10.0.1.1", "mlx5_1", 5),
        ("10.9.3.3", "mlx5_1", 5),
    ] {
        let report = to(address).finds(&[]).report;
        let local = &report["path"]["local"];
        assert_eq!(
            json!([local["device"], local["gid_index"], report["devices"][0]["name"]]),
            json!([device, index, device])
        );
    }
    to("192.0.2.1").finds(&["error route-missing"]);
    tree.route("eno1", "0.0.0.0", 0, "172.16.0.1");
    to("192.0.2.1").finds(&["error cm-address-not-rdma"]).saying("eno1");
    tree.write(&format!("{PORT}/state"), "1: DOWN");
    to("10.0.0.9").finds(&["error port-down"]);
    to("node2").finds(&["error bad-usage"]);
}

#[test]
fn without_routes_only_a_sole_address_is_assumed() {
    let tree = Tree::roce();
    let ran = tree.remove("proc/net/route").run("devices --for 10.0.0.2").finds(&[]);
    assert_eq!(json!([ran.report["path"]["assumed"], ran.port()["gid_index"]]), json!([true, 3]));
    tree.add_roce(1, "10.0.1.1");
    tree.remove("proc/net/route").run("devices --for 10.5.0.2").finds(&["error unsupported"]);
}

#[test]
fn the_oddities_of_old_kernels() {
    let tree = Tree::infiniband(1);
    tree.link("sys/class/infiniband/scif0", "nowhere");
    tree.set(PORT, &[("gids/1", "fe80:0000:0000:0000:0000:0000:0000:0000"), ("phys_state", "4: ACTIVE")]);
    let ran = tree.set(PORT, &[("rate", "40 Gb/sec (4X QDR)"), ("link_layer", "InfiniBand\n")]).finds(&[]);
    let facts = ["physical_state", "link_layer", "rate_gbps", "data_gbps", "lid"].map(|key| &ran.port()[key]);
    assert_eq!(json!(facts), json!(["training", "infiniband", 40.0, 32.0, 26]));
    assert!(ran.port()["gids"][1].is_null() && ran.report["devices"][1].is_null());
}
