//! The distances between GPUs and ports that `devices` shows, and the hosts that must get no advice on them.

use crate::tree::*;
use serde_json::{Value, json};

/// The upstream bridge of the switch under which mlx5_0 lies.
const SWITCH: &str = "sys/devices/pci0000:00/0000:00:01.0/0000:01:00.0";

fn host() -> Tree {
    let tree = Tree::empty();
    tree.add_device_at(&format!("{SWITCH}/0000:02:00.0/0000:03:00.0"), 0, "InfiniBand");
    tree
}

fn add_gpu(tree: &Tree, path: &str) {
    tree.add_function(path, "0x030200", "0x10de");
}

fn distances(tree: &Tree) -> Value {
    let report = tree.run("devices").report;
    report["gpus"].as_array().unwrap().iter().map(|gpu| gpu["distances"]["mlx5_0/1"].clone()).collect()
}

#[test]
fn devices_gives_each_distance_as_nccl_names_it() {
    let (tree, lower) = (host(), format!("{SWITCH}/0000:02:02.0/0000:05:00.0"));
    let far = "sys/devices/pci0000:80/0000:80:01.0/0000:81:00.0";
    add_gpu(&tree, &format!("{SWITCH}/0000:02:01.0/0000:04:00.0"));
    add_gpu(&tree, &format!("{lower}/0000:06:00.0/0000:07:00.0"));
    add_gpu(&tree, "sys/devices/pci0000:40/0000:40:01.0/0000:41:00.0");
    add_gpu(&tree, far);
    tree.set(far, &[("numa_node", "1")]);
    assert_eq!(distances(&tree), json!(["PIX", "PXB", "PHB", "SYS"]));
    let text = String::from_utf8(tree.command("devices").output().unwrap().stdout).unwrap();
    assert!(text.contains("0000:81:00.0  SYS\n") && text.contains("SYS: across NUMA nodes"), "{text}");

    // Broadcom's switch shows as two levels, and is one.
    let ports = ["0000:02:00.0", "0000:02:02.0"].map(|port| format!("{SWITCH}/{port}"));
    for bridge in [SWITCH, &ports[0], &ports[1], &lower, &format!("{lower}/0000:06:00.0")] {
        tree.set(bridge, &[("vendor", "0x1000"), ("device", "0xc030")]);
    }
    assert_eq!(distances(&tree)[1], "PIX");
}

#[test]
fn a_flat_tree_gives_no_distance() {
    let tree = host();
    add_gpu(&tree, "sys/devices/pci0000:00/0000:00:07.0");
    assert_eq!(distances(&tree), json!([null]));
}

#[test]
fn grace_is_not_far_from_its_adapters_and_a_spark_needs_no_module() {
    let (tree, root_port) = (host(), "sys/devices/pci0009:00/0009:00:00.0");
    add_gpu(&tree, &format!("{root_port}/0009:01:00.0"));
    tree.modules(&["nvidia", "nvidia_peermem"]).finds(&["note gpu-nic-distance"]);
    tree.set(root_port, &[("vendor", "0x10de"), ("device", "0x22b1")]).finds(&[]);
    assert_eq!(distances(&tree), json!(["P2C"]));
    tree.set(root_port, &[("device", "0x22ce")]).modules(&["nvidia"]).finds(&[]);
    assert_eq!(tree.run("devices").report["gpus"][0]["unified_memory"], true);
}
