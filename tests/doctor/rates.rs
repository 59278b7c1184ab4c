//! Tests of a port's true rate and of the bond under it, on built trees.

use crate::tree::*;
use serde_json::{Value, json};

const BOND: &str = "sys/class/net/team/bonding";

/// Puts eth0 and eth1 in an LACP bond whose name does not say that it is one.
fn add_bond(tree: &Tree) {
    tree.add_netdev("team", "9000").write("sys/class/net/team/speed", "200000");
    tree.set(BOND, &[("mode", "802.3ad 4"), ("slaves", "eth0 eth1"), ("ad_aggregator", "1")]);
    for member in ["eth0", "eth1"] {
        tree.link(&format!("sys/class/net/{member}/master"), "sys/class/net/team");
        set_lacp(tree, member, ["active", "1", "61"]);
    }
    tree.gids(PORT, "team", &["fe80::1", "10.0.0.1"]);
    tree.remove("proc/net/route").route("team", "10.0.0.0", 24, "0.0.0.0");
}

fn set_lacp(tree: &Tree, member: &str, [state, aggregator, bits]: [&str; 3]) {
    let files = [("state", state), ("ad_aggregator_id", aggregator), ("ad_actor_oper_port_state", bits)];
    tree.set(&format!("sys/class/net/{member}/bonding_slave"), &files);
}

/// Both 100 Gb/s ports of one card, under one RDMA device.
fn offloaded_bond() -> Tree {
    let (tree, second) = (Tree::roce(), format!("{BRIDGE}/0000:01:00.1"));
    tree.add_function(&second, "0x020000", "0x15b3").link(&format!("{second}/driver"), "mlx5_core");
    tree.add_netdev("eth1", "9000").link("sys/class/net/eth1/device", &second);
    add_bond(&tree);
    tree
}

fn rates(ran: &Ran) -> Value {
    json!([ran.port()["data_gbps"], ran.port()["total_gbps"]])
}

fn narrow_the_slot(tree: &Tree) {
    tree.pcie(CARD, "current", "8", "16.0").pcie(BRIDGE, "current", "8", "16.0");
}

#[test]
fn the_interfaces_speed_counts_both_ways() {
    let tree = Tree::roce();
    assert_eq!(rates(&tree.write("sys/class/net/eth0/speed", "25000").finds(&[])), json!([25.0, null]));
    narrow_the_slot(&tree);
    let ran = tree.write("sys/class/net/eth0/speed", "200000").finds(&["warning pcie-link-limited"]);
    assert_eq!(rates(&ran), json!([200.0, null]));
    // A pod's macvlan shows the speed of whatever lies under it, which may be a bond.
    assert_eq!(rates(&tree.remove("sys/class/net/eth0/device").finds(&[])), json!([100.0, null]));
}

#[test]
fn an_offloaded_bond_has_its_members_sum() {
    let tree = offloaded_bond();
    assert_eq!(rates(&tree.finds(&[])), json!([100.0, 200.0]));
    tree.add_netdev("vlan7", "9000").link("sys/class/net/vlan7/lower_team", "sys/class/net/team");
    tree.gids(PORT, "vlan7", &["fe80::1", "10.0.0.1"]);
    assert_eq!(rates(&tree.finds(&[])), json!([100.0, 200.0]));
    narrow_the_slot(&tree);
    tree.finds(&["warning pcie-link-limited"]);
    tree.set(BOND, &[("mode", "active-backup 1")]);
    assert_eq!(rates(&tree.finds(&[])), json!([100.0, 100.0]));
}

#[test]
fn a_member_that_lacp_leaves_out_is_found() {
    let tree = offloaded_bond();
    tree.write("sys/class/net/team/speed", "100000");
    set_lacp(&tree, "eth1", ["backup", "2", "5"]);
    let ran = tree.finds(&["warning bond-degraded"]).saying("nothing through eth1");
    assert_eq!(rates(&ran), json!([100.0, 100.0]));
    set_lacp(&tree, "eth1", ["backup", "1", "13"]);
    tree.finds(&["warning bond-degraded"]);
    set_lacp(&tree, "eth1", ["backup", "2", "69"]);
    tree.finds(&["warning bond-degraded"]).saying("not answered LACP on eth1");
    // A standby member is normal in active-backup mode.
    tree.set(BOND, &[("mode", "active-backup 1"), ("ad_aggregator", "")]);
    set_lacp(&tree, "eth1", ["backup", "N/A", "N/A"]);
    tree.finds(&[]);
}

#[test]
fn a_bond_across_two_cards_is_not_offloaded() {
    let tree = Tree::roce();
    let second = tree.add_roce(1, "10.0.0.1");
    add_bond(&tree);
    tree.gids(&second, "team", &["fe80::1", "10.0.0.1"]);
    let ran = tree.finds(&["warning bond-not-offloaded"]).saying("mlx5_1").saying("interrupts");
    assert_eq!(rates(&ran), json!([100.0, null]));
    tree.set(BOND, &[("mode", "active-backup 1")]).finds(&[]);
}
