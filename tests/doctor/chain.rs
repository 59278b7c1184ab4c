//! Tests that `doctor` names each gap between a PCI function and a GID, and nothing that follows from it.

use crate::tree::*;
use serde_json::{Value, json};

const DOWN: &[(&str, &str)] =
    &[("state", "1: DOWN"), ("phys_state", "2: Polling"), ("rate", "10 Gb/sec (4X SDR)")];

fn without_device() -> Tree {
    let tree = Tree::roce();
    tree.remove(DEVICE).remove(&format!("{CARD}/infiniband")).remove("sys/class/infiniband_verbs");
    tree
}

#[test]
fn healthy_hosts_have_no_findings() {
    Tree::roce().finds(&[]);
    Tree::infiniband(8).finds(&[]);
}

#[test]
fn no_rdma_device() {
    let tree = Tree::empty();
    tree.add_function(BRIDGE, "0x020000", "0x8086").finds(&["error no-rdma-device"]).saying("node1");
    tree.run("doctor -d mlx5_0").finds(&["error no-rdma-device"]);
    tree.run("devices").finds(&["error no-rdma-device"]);
    tree.run("devices --for 10.0.0.2").finds(&["error no-rdma-device"]);
}

#[test]
fn rdma_driver_not_loaded() {
    let (tree, found) = (without_device(), &["error rdma-driver-not-loaded"]);
    tree.modules(&["mlx5_core"]).finds(found).saying("modprobe mlx5_ib");
    tree.modules(&["mlx5_core", "mlx5_ib", "ib_core"]).finds(found).saying("enable_roce");
    tree.link(&format!("{CARD}/driver"), "vfio-pci").finds(found).saying("virtual machine");
    tree.remove(&format!("{CARD}/driver")).finds(found).saying("no driver");
    tree.set(CARD, &[("vendor", "0x8086"), ("ice.roce.0/uevent", "")]).link(&format!("{CARD}/driver"), "ice");
    tree.finds(found).saying("modprobe irdma");
}

#[test]
fn a_plain_ethernet_card_is_not_blamed_for_another_adapter() {
    let (tree, other) = (Tree::infiniband(1), "sys/devices/pci0000:00/0000:00:09.0");
    tree.add_function(other, "0x020000", "0x8086").set(other, &[("ice.roce.0/uevent", "")]);
    tree.link(&format!("{other}/driver"), "ice").finds(&[]);
    tree.set(PORT, DOWN).finds(&["error port-down"]);
}

#[test]
fn a_card_without_a_device_is_not_excused_by_another_card() {
    let tree = Tree::infiniband(1);
    let add = |function: &str| {
        tree.add_function(function, "0x020000", "0x15b3").link(&format!("{function}/driver"), "mlx5_core")
    };
    add(&format!("{BRIDGE}/0000:01:00.1")).finds(&[]);
    add("sys/devices/pci0000:00/0000:00:09.0").finds(&["note rdma-driver-not-loaded"]).saying("0000:00:09.0");
    tree.write("sys/module/ib_core/parameters/netns_mode", "N").finds(&[]);
}

#[test]
fn vendor_stack_kernel_mismatch() {
    let tree = without_device();
    tree.write("lib/modules/6.5.0/updates/dkms/mlx_compat.ko", "").modules(&["mlx5_core (OE)", "ib_core"]);
    tree.finds(&["error vendor-stack-kernel-mismatch"]).saying("built for 6.5.0");
    let whole = ["mlx5_core (OE)", "ib_core (OE)", "mlx5_ib (OE)", "mlx_compat (OE)", "rdma_ucm (OE)"];
    assert_eq!(Tree::roce().modules(&whole).finds(&[]).report["vendor_stack"], "NVIDIA OFED");
}

#[test]
fn netns_mode() {
    let tree = without_device();
    tree.modules(&["mlx5_ib"])
        .write("sys/module/ib_core/parameters/netns_mode", "N")
        .finds(&["error netns-mode"]);
}

#[test]
fn access_modules_missing() {
    let tree = Tree::roce();
    // What a tree does not hold is unknown.
    tree.remove("sys/class/infiniband_verbs").write("sys/module/ib_core/taint", "").finds(&[]);
    tree.modules(&["ib_core", "mlx5_ib"]).finds(&["error access-modules-missing"]).saying("ib_uverbs");
    tree.modules(&["ib_core", "mlx5_ib", "ib_uverbs"])
        .finds(&["note access-modules-missing"])
        .saying("rdma_ucm");
}

#[test]
fn uverbs_node_missing() {
    let tree = Tree::infiniband(2);
    tree.write("dev/infiniband/rdma_cm", "").set(PORT, DOWN);
    tree.finds(&["error uverbs-node-missing"]).saying("uverbs1");
    tree.set(PORT, &[("state", "4: ACTIVE"), ("rate", "100 Gb/sec (4X EDR)")]);
    tree.write("dev/infiniband/uverbs1", "").finds(&["note uverbs-node-missing"]).saying("uverbs0");
}

#[test]
fn uverbs_permission() {
    for (errno, mode, fix) in [(libc::EACCES, 0o600, "chmod 666"), (libc::EPERM, 0o666, "DeviceAllow")] {
        let refused = json!({ "refused": { "errno": errno, "mode": mode, "owner": 0 } });
        Tree::roce()
            .with(|host| host["devices"][0]["uverbs"]["node"] = refused)
            .finds(&["error uverbs-permission"])
            .saying(fix);
    }
}

#[test]
fn libibverbs_and_its_provider() {
    let with = |library: Value, verbs: Value| {
        Tree::roce().with(|host| (host["library"], host["devices"][0]["verbs"]) = (library, verbs))
    };
    let unlisted = || json!("unlisted");
    with(json!({ "load_error": "no such file" }), Value::Null).finds(&["error libibverbs-missing"]);
    with(json!({ "installed": ["mlx5"] }), unlisted())
        .finds(&["error provider-missing"])
        .saying("mlx5.driver");
    with(json!({ "configured": ["mlx5"], "installed": ["rxe"] }), unlisted())
        .finds(&["error provider-missing"]);
    with(json!({ "configured": ["mlx5"], "installed": ["mlx5"] }), unlisted())
        .finds(&["error provider-abi-mismatch"]);
    with(json!({}), json!({ "fails": { "error": "EIO" } })).finds(&["error device-open-failed"]);
    with(json!({ "configured": ["mlx5", "efa"] }), json!("opens")).finds(&[]);
}

#[test]
fn port_down() {
    let tree = Tree::roce();
    tree.set(PORT, DOWN).set("sys/class/net/eth0", &[("carrier", "0"), ("mtu", "1500")]);
    assert!(tree.finds(&["error port-down"]).saying("cable").port()["rate_gbps"].is_null());
    tree.write("sys/class/net/eth0/flags", "0x1002")
        .finds(&["error port-down"])
        .saying("ip link set eth0 up");

    // Beside a port that works, a port that is down matters only if it has an address.
    tree.add_roce(1, "10.0.1.1");
    tree.finds(&["error port-down"]);
    tree.gids(PORT, "eth0", &["fe80::1"]).finds(&[]);
    tree.run("doctor -d mlx5_0").finds(&["error port-down"]);
    tree.run("doctor -d mlx5_7").finds(&["error no-such-device"]).saying("mlx5_1/1");
}

#[test]
fn several_ports_that_are_down_are_named_together() {
    let tree = Tree::roce();
    for number in 1..=3 {
        tree.set(&tree.add_roce(number, &format!("10.0.{number}.1")), DOWN);
        tree.write(&format!("sys/class/net/eth{number}/flags"), "0x1002");
    }
    tree.finds(&["error port-down"])
        .saying("3 of 4 ports are down on node1: mlx5_[1-3]")
        .saying("`ip link set eth1 up; ip link set eth2 up; ip link set eth3 up`");
    tree.run("doctor -d mlx5_[0-1],eth3").finds(&["error port-down"]).saying("mlx5_[1,3]");
    tree.run("doctor -d eth0").finds(&[]);
}

#[test]
fn no_subnet_manager_comes_before_an_idle_port() {
    let tree = Tree::infiniband(2);
    tree.set(PORT, DOWN).finds(&[]);
    tree.set(
        "sys/class/infiniband/mlx5_1/ports/1",
        &[("state", "2: INIT"), ("sm_lid", "0x0"), ("lid", "0xffff")],
    );
    tree.finds(&["error no-subnet-manager"]).saying("mlx5_1/1");
}

#[test]
fn a_management_device_is_neither_usable_nor_faulty() {
    let tree = Tree::infiniband(1);
    tree.set("sys/class/infiniband/smi0/ports/1", &[("state", "2: INIT"), ("link_layer", "InfiniBand")])
        .finds(&[]);
    tree.write("sys/class/infiniband/smi0/ports/1/state", "4: ACTIVE")
        .set(PORT, DOWN)
        .finds(&["error port-down"]);
}

#[test]
fn vf_not_provisioned() {
    let tree = Tree::infiniband(1);
    let function = format!("{BRIDGE}/0000:01:00.2");
    let port = tree.add_device_at(&function, 2, "InfiniBand");
    tree.link(&format!("{function}/physfn"), CARD)
        .set(&port, DOWN)
        .write("sys/class/infiniband/mlx5_2/node_guid", "0000:0000:0000:0000");
    tree.finds(&[]);
    tree.run("doctor -d mlx5_2").finds(&["error vf-not-provisioned"]).saying("node_guid");
    tree.set(PORT, DOWN).run("doctor -d mlx5_2").finds(&["error port-down"]);
}

#[test]
fn addresses() {
    let tree = Tree::roce();
    tree.gids(PORT, "eth0", &["fe80::1"]).finds(&["warning no-ip-address"]).saying("dev eth0");
    assert_eq!(tree.run("doctor --strict").status, 1);
    tree.gids(PORT, "eth0", &[])
        .write(&format!("{CARD}/net/eth0/dev_port"), "0")
        .finds(&["error no-ip-address"]);
    tree.remove(&format!("{CARD}/net")).finds(&["error container-no-roce-netdev"]);
    tree.remove(&format!("{PORT}/gids")).finds(&[]);
}

#[test]
fn gids_of_another_namespace() {
    let tree = Tree::roce();
    let seen_with = |address: &str, prefix_len: Value| {
        tree.with(|host| {
            host["interfaces"][0]["addresses"] = json!([[address, 24]]);
            host["devices"][0]["verbs"] = "opens".into();
            let gids = host["devices"][0]["ports"][0]["gids"].as_array_mut().unwrap();
            gids.iter_mut().for_each(|gid| gid["prefix_len"] = prefix_len.clone());
        })
    };
    seen_with("10.0.0.1", json!(24)).finds(&[]);
    seen_with("172.17.0.2", Value::Null).finds(&["warning container-no-roce-netdev"]).saying("10.0.0.1");
}

#[test]
fn infiniband_without_ipoib() {
    let tree = Tree::infiniband(1);
    tree.with(|host| host["live"] = true.into()).finds(&["note cm-address-not-rdma"]).saying("ib_ipoib");
    tree.add_netdev("ib0", "2044").write(&format!("{CARD}/net/ib0/dev_port"), "0");
    tree.with(|host| {
        (host["live"], host["interfaces"][0]["addresses"]) = (true.into(), json!([["10.0.0.1", 24]]))
    })
    .finds(&[]);
}

#[test]
fn adapter_fault() {
    let tree = Tree::roce();
    tree.set(
        CARD,
        &[("aer_dev_correctable", "RxErr 7\nTOTAL_ERR_COR 7"), ("aer_dev_fatal", "TOTAL_ERR_FATAL 0")],
    )
    .finds(&[]);
    tree.with(|host| host["devices"][0]["silent"] = true.into()).finds(&["error adapter-fault"]);
    tree.set(CARD, &[("aer_dev_fatal", "DLP 2\nTOTAL_ERR_FATAL 2")]).finds(&["warning adapter-fault"]);
    tree.write(&format!("{CARD}/config"), [0xff; 64])
        .set(PORT, DOWN)
        .finds(&["error adapter-fault"])
        .saying("all ones");
}
