//! Tests of `doctor` on the shapes of real adapters and hosts: management bridges, PCIe links that are narrow
//! by design, RoCE that is switched off, virtual functions, and tables that mislead other programs.

use crate::tree::*;
use serde_json::{Value, json};

const POLLING: &[(&str, &str)] = &[("state", "1: DOWN"), ("phys_state", "2: Polling")];
const NO_LID: &[(&str, &str)] = &[("state", "1: DOWN"), ("lid", "0xffff")];
const GPU: &str = "sys/devices/pci0000:80/0000:80:01.0/0000:81:00.0";

#[track_caller]
fn fix_lacks(ran: Ran, text: &str) -> Ran {
    let findings = ran.report["findings"].as_array().unwrap();
    assert!(findings.iter().all(|finding| !finding["fix"].to_string().contains(text)), "{findings:#?}");
    ran
}

/// Sets the link of `CARD` and `BRIDGE`, and then the best of each, as lanes and GT/s.
fn set_link(tree: &Tree, [now, card, slot]: [(&str, &str); 3]) {
    for (end, best) in [(CARD, card), (BRIDGE, slot)] {
        tree.pcie(end, "current", now.0, now.1).pcie(end, "max", best.0, best.1);
    }
}

/// Audits the tree as if devlink had said this about the function at `pointer` in its snapshot.
fn with_devlink(tree: &Tree, pointer: &str, devlink: Value) -> Ran {
    tree.with(|host| host.pointer_mut(pointer).unwrap()["devlink"] = devlink)
}

fn switch(name: &str, on: bool, mode: &str) -> Value {
    json!({ "name": name, "on": on, "mode": mode })
}

#[test]
fn an_nvswitch_bridge_does_not_stand_in_for_the_rails() {
    let tree = Tree::infiniband(1);
    let function = |n| format!("sys/devices/pci0000:00/0000:00:09.0/0000:09:00.{n}");
    for n in 0..4 {
        tree.add_device_at(&function(n), 4 + n, "InfiniBand");
        tree.pcie(&function(n), "current", "16", "32.0");
        let card_guid = format!("infiniband/mlx5_{}/sys_image_guid", 4 + n);
        tree.set(&function(n), &[("device", "0x1021"), (&card_guid, "0002:c903:0000:0900")]);
    }
    // With no GPU and no product data, nothing marks the four.
    tree.set(PORT, POLLING).finds(&["warning port-down"]);
    tree.add_function(GPU, "0x030200", "0x10de").finds(&["error port-down"]).saying("mlx5_0/1");
    assert_eq!(tree.run("doctor -d mlx5_5").status, 0);
    // Root reads the product data, which decides, and a mark on one function holds for all.
    tree.write(&format!("{}/vpd", function(0)), "PN MCX7")
        .finds(&["warning port-down", "note gpu-nic-distance"]);
    tree.remove(GPU).write(&format!("{}/vpd", function(2)), "SMDL=SW_MNG").finds(&["error port-down"]);
    // Virtual functions after a card's second port take the same numbers.
    tree.link(&format!("{}/physfn", function(3)), function(0)).finds(&["warning port-down"]);
}

#[test]
fn only_a_link_below_the_best_of_both_ends_is_told_to_reseat() {
    let tree = Tree::roce();
    set_link(&tree, [("8", "8.0"), ("16", "8.0"), ("16", "16.0")]);
    tree.finds(&["warning pcie-link-limited"]).saying("reseat");
    set_link(&tree, [("8", "8.0"), ("16", "8.0"), ("8", "16.0")]);
    fix_lacks(tree.finds(&["warning pcie-link-limited"]), "reseat").saying("wider slot");
    set_link(&tree, [("8", "8.0"), ("8", "8.0"), ("16", "16.0")]);
    tree.finds(&["note pcie-link-limited"]).saying("none needed");
    tree.pcie(CARD, "max", "16", "8.0").remove(&format!("{BRIDGE}/max_link_width"));
    tree.finds(&["warning pcie-link-limited"]).saying("only if LnkSta");
}

#[test]
fn a_gb300_is_as_fast_as_it_was_built() {
    let (tree, uplink) = (Tree::empty(), format!("{BRIDGE}/0000:01:00.0"));
    let (downlink, card) = (format!("{uplink}/0000:02:00.0"), format!("{uplink}/0000:02:00.0/0000:03:00.0"));
    tree.set(&tree.add_device_at(&card, 0, "InfiniBand"), &[("rate", "800 Gb/sec (4X XDR)")]);
    for (hop, now, best) in
        [(BRIDGE, "32", "32"), (&uplink, "32", "64"), (&downlink, "64", "64"), (&card, "64", "64")]
    {
        tree.pcie(hop, "current", "16", now).pcie(hop, "max", "16", best);
    }
    let gpu_switch = "sys/devices/pci0009:00/0009:00:00.0/0009:01:00.0";
    tree.add_function(&format!("{gpu_switch}/0009:02:01.0/0009:06:00.0"), "0x030200", "0x10de");
    tree.finds(&["note pcie-link-limited", "note gpu-nic-distance"]);
    let direct = format!("{gpu_switch}/0009:02:00.0/0009:03:00.0");
    tree.add_function(&direct, "0x080100", "0x15b3").set(&direct, &[("device", "0x2100")]);
    fix_lacks(tree.finds(&["note pcie-link-limited"]), "slot").saying("Data Direct");
}

#[test]
fn a_spark_has_half_a_port_on_each_link() {
    let tree = Tree::roce();
    let other = tree.add_roce(1, "10.0.1.1");
    tree.set("sys/class/infiniband/mlx5_1", &[("sys_image_guid", "0002:c903:0000:0100")]);
    tree.set(PORT, &[("rate", "200 Gb/sec (4X HDR)")]).write("sys/class/net/eth0/speed", "200000");
    set_link(&tree, [("4", "32.0"); 3]);
    tree.run("doctor -d mlx5_0").finds(&["warning pcie-shared-or-split"]).saying("also use mlx5_1/1");
    tree.set(&other, POLLING)
        .run("doctor -d mlx5_0")
        .finds(&["warning pcie-shared-or-split"])
        .saying("now down");
    set_link(&tree, [("2", "32.0"), ("4", "32.0"), ("4", "32.0")]);
    tree.run("doctor -d mlx5_0").finds(&["warning pcie-link-limited"]).saying("reseat");
}

#[test]
fn a_gid_table_without_slots_means_that_roce_is_off() {
    let tree = Tree::roce();
    tree.remove(&format!("{PORT}/gids"))
        .write(&format!("{PORT}/gids/gone"), "")
        .remove(&format!("{PORT}/gids/gone"));
    tree.set(PORT, &[("cap_mask", "0x00010000")]).finds(&[]);
    let ran = tree.set(PORT, &[("cap_mask", "0x00000000")]).finds(&["error roce-disabled"]);
    ran.saying("pci/0000:01:00.0 name enable_roce value true cmode driverinit").saying("interrupts");
    let pending = json!({ "switches": [switch("enable_roce", true, "driverinit")] });
    with_devlink(&tree, "/devices/0/function", pending).saying("has not taken effect");
    tree.add_roce(1, "10.0.1.1");
    tree.finds(&["note roce-disabled"]);
    tree.write(&format!("{CARD}/mlx5_core.rdma-rep.0/uevent"), "").finds(&[]);
    fix_lacks(tree.run("doctor -d mlx5_0").finds(&["error roce-disabled"]), "enable_roce")
        .saying("switchdev");
}

#[test]
fn an_adapter_without_a_device_is_named_whoever_made_it() {
    let tree = Tree::empty();
    let found = &["error rdma-driver-not-loaded"];
    for (vendor, driver, module) in [("0x14e4", "bnxt_en", "bnxt_re"), ("0x1dd8", "ionic", "ionic_rdma")] {
        tree.add_function(BRIDGE, "0x020000", vendor).link(&format!("{BRIDGE}/driver"), driver);
        tree.write(&format!("{BRIDGE}/{driver}.rdma.0/uevent"), "").modules(&[driver]);
        tree.finds(found).saying(&format!("modprobe {module}"));
    }
    let with = |switches: Value| {
        with_devlink(&tree, "/bare_adapters/0", json!({ "switches": switches })).finds(found)
    };
    with(json!([switch("enable_rdma", false, "driverinit")]))
        .saying("enable_rdma value true cmode driverinit");
    let intel =
        |iwarp| json!([switch("enable_roce", false, "runtime"), switch("enable_iwarp", iwarp, "runtime")]);
    with(intel(false)).saying("enable_roce value true cmode runtime");
    fix_lacks(with(intel(true)), "enable_roce");
}

#[test]
fn firmware_errors_matter_until_the_adapter_recovers() {
    let tree = Tree::roce();
    assert!(tree.finds(&[]).report["unread"].to_string().contains("the firmware's health"));
    let with = |name: &str, failed: bool, errors: u64| {
        let reporters = json!({ "reporters": [{ "name": name, "failed": failed, "errors": errors }] });
        with_devlink(&tree, "/devices/0/function", reporters)
    };
    with("fw", false, 0).finds(&[]);
    with("fw_fatal", false, 2).finds(&["note adapter-fault"]).saying("counts 2 errors");
    with("fw_fatal", true, 2).finds(&["warning adapter-fault"]);
    tree.set(PORT, POLLING);
    with("fw_fatal", true, 2).finds(&["error adapter-fault"]).saying("has failed");
}

#[test]
fn pcie_errors_count_on_the_bridge_too() {
    let tree = Tree::roce();
    assert!(tree.finds(&[]).report["unread"].to_string().contains("PCIe error counts"));
    tree.set(CARD, &[("aer_dev_fatal", "TOTAL_ERR_FATAL 0")]);
    tree.set(BRIDGE, &[("aer_dev_correctable", "BadTLP 9\nTOTAL_ERR_COR 9")]).finds(&[]);
    tree.set(BRIDGE, &[("aer_dev_correctable", "BadTLP 5000\nTOTAL_ERR_COR 5000")])
        .finds(&["note adapter-fault"])
        .saying("0000:00:01.0 counts 5000 corrected");
    tree.set(BRIDGE, &[("aer_dev_fatal", "DLP 1\nTOTAL_ERR_FATAL 1")]).finds(&["warning adapter-fault"]);
}

#[test]
fn no_second_subnet_manager_is_started() {
    let tree = Tree::infiniband(4);
    fix_lacks(tree.set(PORT, &[("state", "2: INIT")]).finds(&["warning no-subnet-manager"]), "start")
        .saying("log");
    let alone = Tree::infiniband(1).set(PORT, &[("state", "2: INIT")]).finds(&["error no-subnet-manager"]);
    alone.saying("sminfo").saying("only if the fabric is yours");
}

#[test]
fn a_slurm_job_gets_its_locked_memory_from_slurm() {
    let tree = Tree::infiniband(1);
    tree.write("proc/self/limits", format!("Max locked memory  {}  unlimited  bytes\n", 64 << 20));
    tree.finds(&["warning memlock-limit"]).saying("limits.conf");
    tree.write("proc/self/cgroup", "0::/system.slice/slurmstepd.scope/job_7/step_0\n");
    fix_lacks(tree.finds(&["warning memlock-limit"]), "limits.conf").saying("PropagateResourceLimitsExcept");
}

#[test]
fn a_guest_knows_a_virtual_function_by_its_product_id() {
    let tree = Tree::infiniband(1);
    tree.set(PORT, NO_LID).set(DEVICE, &[("node_guid", "0000:0000:0000:0000")]).finds(&["error port-down"]);
    tree.set(CARD, &[("device", "0x101c")]).finds(&["error vf-not-provisioned"]).saying("on the hypervisor");
}

#[test]
fn a_subnet_manager_may_ignore_virtual_functions() {
    let (tree, function) = (Tree::infiniband(1), format!("{BRIDGE}/0000:01:00.1"));
    let port = tree.add_device_at(&function, 1, "InfiniBand");
    tree.link(&format!("{function}/physfn"), CARD).run("doctor -d mlx5_1").finds(&[]);
    tree.set(&port, NO_LID)
        .run("doctor -d mlx5_1")
        .finds(&["error vf-not-provisioned"])
        .saying("virtualization");
    tree.set(PORT, NO_LID).run("doctor -d mlx5_1").finds(&["error port-down"]);
}

#[test]
fn one_gid_index_may_not_serve_every_port() {
    let tree = Tree::roce();
    let port = tree.add_roce(1, "10.0.1.1");
    tree.finds(&[]);
    tree.gids(&port, "eth1", &["fe80::1", "::", "10.0.1.1"])
        .finds(&["note gid-index-differs"])
        .saying("mlx5_1/1 needs 5");
}

#[test]
fn roce_beside_infiniband_is_noted() {
    let tree = Tree::infiniband(1);
    let port = tree.add_roce(1, "10.0.1.1");
    tree.finds(&["note link-layer-mismatch"]).saying("RoCE: mlx5_1/1");
    tree.set(&port, POLLING).gids(&port, "eth1", &["fe80::1"]).finds(&[]);
}

#[test]
fn the_old_peer_memory_module_fits_only_old_gpu_drivers() {
    let tree = Tree::infiniband(1);
    tree.add_function(&format!("{BRIDGE}/0000:05:00.0"), "0x030200", "0x10de").modules(&[
        "nvidia",
        "nv_peer_mem",
        "mlx5_ib",
    ]);
    tree.write("sys/module/nvidia/version", "450.80.02").finds(&[]);
    tree.write("sys/module/nvidia/version", "550.54.15")
        .finds(&["note gpu-memory-unregistrable"])
        .saying("nvidia_peermem");
}
