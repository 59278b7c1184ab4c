//! Tests of the findings about what limits a working port. Each has a similar case that must raise none.

use crate::tree::*;
use serde_json::json;

#[test]
fn pcie_link_limited() {
    let tree = Tree::roce();
    // A bridge that has slowed down for an older card still carries the port.
    tree.pcie(BRIDGE, "current", "16", "8.0").pcie(CARD, "current", "16", "8.0").finds(&[]);
    tree.pcie(BRIDGE, "current", "8", "8.0")
        .finds(&["warning pcie-link-limited"])
        .saying("0000:00:01.0 runs at x8");
    tree.write("proc/cpuinfo", "flags : fpu hypervisor\n").finds(&[]);
}

#[test]
fn pcie_shared_or_split() {
    let shared = Tree::infiniband(1);
    shared.add_device_at(&format!("{BRIDGE}/0000:01:00.1"), 1, "InfiniBand");
    shared.finds(&[]);
    shared
        .pcie(BRIDGE, "current", "16", "8.0")
        .finds(&["note pcie-shared-or-split"])
        .saying("mlx5_0/1, mlx5_1/1");

    let split = Tree::infiniband(2);
    for device in [DEVICE, "sys/class/infiniband/mlx5_1"] {
        let card = format!("{device}/device");
        split
            .set(device, &[("sys_image_guid", "0002:c903:0000:0100")])
            .pcie(&card, "current", "8", "8.0")
            .pcie(&card, "max", "8", "8.0");
    }
    split.finds(&["warning pcie-shared-or-split"]).saying("split");
}

#[test]
fn relaxed_ordering_off() {
    let (tree, file) = (Tree::roce(), format!("{CARD}/config"));
    let mut config = [0; 256];
    (config[0x34], config[0x40], config[0x41], config[0x60]) = (0x40, 0x01, 0x60, 0x10);
    tree.write(&file, config).finds(&["note relaxed-ordering-off"]);
    // A user other than root can read only this much of the configuration space.
    assert!(
        tree.write(&file, &config[..64]).finds(&[]).report["unread"]
            .to_string()
            .contains("configuration space")
    );
    config[0x68] = 0x10;
    tree.write(&file, config).finds(&[]);
    config[0x41] = 0x40;
    tree.write(&file, config).finds(&[]);
}

#[test]
fn link_rate_low() {
    Tree::infiniband(1)
        .set(PORT, &[("rate", "25 Gb/sec (1X EDR)")])
        .finds(&["warning link-rate-low"])
        .saying("one lane");
    Tree::roce().set(PORT, &[("rate", "25 Gb/sec (1X EDR)")]).finds(&[]);
    let slow = [("rate", "50 Gb/sec (2X EDR)")];
    Tree::infiniband(2).set(PORT, &slow).finds(&["note link-rate-low"]);
    let tree = Tree::infiniband(8);
    tree.set(PORT, &slow).finds(&["warning link-rate-low"]).saying("mlx5_0/1 on node1 runs at 50");
    tree.run("doctor -d mlx5_1").finds(&[]);
    tree.set(PORT, &[("sm_lid", "0x2")]).finds(&[]);
}

#[test]
fn only_a_saturated_counter_is_a_finding() {
    let tree = Tree::infiniband(1);
    let ran = tree.set(PORT, &[("counters/link_downed", "3"), ("counters/symbol_error", "255")]).finds(&[]);
    assert_eq!(ran.port()["errors"]["link_downed"], 3);
    tree.set(PORT, &[("counters/link_downed", "255")])
        .finds(&["note link-flap-errors"])
        .saying("link_downed is 255");
}

#[test]
fn same_subnet_arp() {
    let tree = Tree::roce();
    tree.add_roce(1, "10.0.0.2");
    tree.finds(&[]);
    tree.set(
        "proc/sys/net/ipv4/conf",
        &[("all/arp_ignore", "0"), ("eth0/arp_ignore", "0"), ("eth1/arp_ignore", "0")],
    );
    tree.finds(&["warning same-subnet-arp"]).saying("eth0, eth1");
    tree.link("sys/class/net/eth1/master", "vrf1").finds(&[]);
    tree.remove("sys/class/net/eth1/master").write("proc/sys/net/ipv4/conf/all/arp_ignore", "1").finds(&[]);
}

#[test]
fn bonds() {
    let tree = Tree::roce();
    tree.add_netdev("bond0", "9000").add_netdev("eth1", "9000").gids(PORT, "bond0", &["fe80::1", "10.0.0.1"]);
    tree.set("sys/class/net/bond0/bonding", &[("mode", "802.3ad 4"), ("slaves", "eth0 eth1")]).finds(&[]);
    tree.write("sys/class/net/eth1/speed", "25000")
        .finds(&["warning link-rate-low"])
        .saying("eth1 runs at 25");
    tree.write("sys/class/net/eth1/carrier", "0").finds(&["warning bond-degraded"]).saying("eth1");
}

#[test]
fn mtu_small() {
    let tree = Tree::roce();
    tree.write("sys/class/net/eth0/mtu", "4200").finds(&[]);
    tree.write("sys/class/net/eth0/mtu", "4096")
        .finds(&["note mtu-small"])
        .saying("carry 2048")
        .saying("eth0 mtu 4200");
}

#[test]
fn flow_control_off() {
    let tree = Tree::roce();
    tree.with(|host| host["interfaces"][0]["pfc"] = json!(0)).finds(&["note flow-control-off"]).saying("PFC");
    for (role, priority) in ["roce_np", "roce_rp"].into_iter().flat_map(|role| (0..8).map(move |n| (role, n)))
    {
        tree.write(&format!("sys/class/net/eth0/ecn/{role}/enable/{priority}"), "0");
    }
    tree.finds(&["note flow-control-off"]).saying("ECN");
    tree.with(|host| host["interfaces"][0]["pfc"] = json!(8)).finds(&[]);
    tree.set("sys/class/net/eth0/ecn", &[("roce_np/enable/3", "1"), ("roce_rp/enable/3", "1")]).finds(&[]);
}

#[test]
fn memlock_limit() {
    let tree = Tree::roce();
    let limit =
        |soft| tree.write("proc/self/limits", format!("Max locked memory  {soft}  unlimited  bytes\n"));
    limit("unlimited").finds(&[]);
    limit("134217728").finds(&["note memlock-limit"]);
    limit("65536").finds(&["warning memlock-limit"]).saying("64 KiB");
    tree.write("proc/self/status", "CapEff:\t0000000000004000\n").finds(&[]);
    tree.write("proc/self/uid_map", "0 1000 1\n").finds(&["warning memlock-limit"]);
}

#[test]
fn registration_resources() {
    let tree = Tree::roce();
    tree.write("proc/self/cgroup", "0::/jobs/7\n");
    tree.set(
        "sys/fs/cgroup/jobs",
        &[
            ("rdma.max", "mlx5_0 hca_handle=max hca_object=20"),
            ("rdma.current", "mlx5_0 hca_handle=2 hca_object=19"),
        ],
    );
    tree.finds(&[]);
    tree.write("sys/fs/cgroup/jobs/rdma.current", "mlx5_0 hca_handle=2 hca_object=20");
    tree.finds(&["warning registration-resources"]).saying("/jobs allows hca_object=20");
}

#[test]
fn numa_remote() {
    let tree = Tree::roce();
    tree.write("proc/self/status", "Cpus_allowed_list:\t7-15\n").finds(&[]);
    tree.write("proc/self/status", "Cpus_allowed_list:\t8-15\n")
        .finds(&["note numa-remote"])
        .saying("--cpunodebind=0");
    tree.set(CARD, &[("numa_node", "-1")]).finds(&[]);
}

#[test]
fn slow_clock() {
    let (tree, source) = (Tree::roce(), "sys/devices/system/clocksource/clocksource0/current_clocksource");
    for fast in ["tsc\n", "kvm-clock\n", "arch_sys_counter\n", ""] {
        tree.write(source, fast).finds(&[]);
    }
    tree.write(source, "hpet\n").finds(&["note slow-clock"]).saying("its clock source is hpet");
    tree.write(source, "refined-jiffies\n").finds(&["warning slow-clock"]);
    tree.set(DEVICE, &[("parent", "eth0")]).finds(&[]);
}

#[test]
fn a_software_device_gets_no_notes_on_speed() {
    let tree = Tree::roce();
    tree.write("sys/devices/system/cpu/cpu0/cpufreq/scaling_governor", "powersave")
        .write("sys/class/net/eth0/mtu", "1500");
    tree.finds(&["note mtu-small", "note cpu-power-state"]);
    assert!(tree.set(DEVICE, &[("parent", "eth0")]).finds(&[]).port()["rate_gbps"].is_null());
}

/// An adapter and a GPU under one PCIe switch, and the switch's port above the GPU.
fn gpu_host() -> (Tree, String) {
    let (tree, switch) = (Tree::empty(), format!("{BRIDGE}/0000:01:00.0"));
    tree.add_device_at(&format!("{switch}/0000:02:00.0/0000:03:00.0"), 0, "InfiniBand");
    tree.add_function(&format!("{switch}/0000:02:01.0/0000:04:00.0"), "0x030200", "0x10de");
    (tree, format!("{switch}/0000:02:01.0"))
}

#[test]
fn gpu_memory_unregistrable() {
    let (tree, _) = gpu_host();
    tree.modules(&["nvidia", "nvidia_peermem"]).finds(&[]);
    tree.modules(&["nvidia"])
        .write("proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.1");
    tree.finds(&["note gpu-memory-unregistrable"]);
    tree.write(
        "proc/driver/nvidia/version",
        "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  560.1",
    )
    .finds(&["note gpu-memory-unregistrable"])
    .saying("dma-buf works");
    tree.write("proc/sys/kernel/osrelease", "5.4.0-200")
        .finds(&["note gpu-memory-unregistrable"])
        .saying("5.12");
}

#[test]
fn acs_iommu() {
    let (tree, bridge) = gpu_host();
    let mut config = [0; 4096];
    config[0x100..0x104].copy_from_slice(&[0x01, 0, 0x01, 0x14]);
    config[0x140..0x148].copy_from_slice(&[0x0d, 0, 0x01, 0, 0x1f, 0, 0x1d, 0]);
    // Traffic between the GPU and the adapter never climbs as far as the root port.
    tree.write(&format!("{BRIDGE}/config"), config).finds(&[]);
    tree.write(&format!("{bridge}/config"), config)
        .finds(&["note acs-iommu"])
        .saying("setpci -s 0000:02:01.0");
    config[0x146] = 0x01;
    tree.write(&format!("{bridge}/config"), config).finds(&[]);
}

#[test]
fn gpu_nic_distance() {
    let (tree, _) = gpu_host();
    let far = "sys/devices/pci0000:80/0000:80:01.0/0000:81:00.0";
    tree.add_function(far, "0x030200", "0x10de").set(far, &[("numa_node", "1")]);
    tree.finds(&["note gpu-nic-distance"]).saying("[\"0000:81:00.0 (across NUMA nodes)\"]");
}
