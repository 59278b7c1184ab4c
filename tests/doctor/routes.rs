//! Tests of policy routing, VRFs, shared subnets, VLANs and link-local addresses.

use crate::tree::*;
use serde_json::{Value, json};
use std::io::Write;
use std::process::Command;

/// Two rails with a table each, and the default route on a management network.
const RAILS: &str = "ip link set lo up
    for name in eth0 eth1 mgmt0; do
        ip link add $name up type veth peer name far-$name; ip link set far-$name up
    done
    ip addr add 192.0.2.1/24 dev mgmt0; ip route add default via 192.0.2.254
    for n in 0 1; do
        ip addr add 10.1$n.1.2/24 dev eth$n
        ip route add 10.1$n.1.0/24 dev eth$n table 10$n
        ip route add 10.0.0.0/8 via 10.1$n.1.1 dev eth$n table 10$n
        ip rule add from 10.1$n.1.2 table 10$n
    done";

/// The program in a network namespace that has `RAILS` and then `change`, with the tree as its /sys.
fn live(tree: &Tree, change: &str, words: &str) -> Command {
    let mut command = Command::new("unshare");
    let script = format!("{RAILS}\n{change}\nmount --bind sys /sys; exec \"$0\" \"$@\"");
    command.args(["-rnm", "sh", "-ec", &script, PROGRAM]).args(words.split(' ')).current_dir(tree.path(""));
    command
}

fn rails() -> Option<Tree> {
    let tree = Tree::empty();
    tree.add_roce(0, "10.10.1.2");
    tree.add_roce(1, "10.11.1.2");
    tree.add_netdev("mgmt0", "1500");
    if live(&tree, "", "--version").output().is_ok_and(|output| output.status.success()) {
        return Some(tree);
    }
    let why = "`unshare -rnm`, veth interfaces or routing rules do not work here";
    assert!(std::env::var_os("RDMAKIT_NO_SKIP").is_none(), "{why}");
    // Unlike `eprintln!`, this is not captured by the test runner.
    std::io::stderr().write_all(format!("SKIPPED: {why}\n").as_bytes()).unwrap();
    None
}

/// Audits the live routes. Verbs cannot open the tree's devices, so the rest is taken from the tree.
fn audit_live(tree: &Tree, change: &str) -> Ran {
    run(&mut live(tree, change, "doctor --record live.json"));
    let recorded: Value = serde_json::from_slice(&std::fs::read(tree.path("live.json")).unwrap()).unwrap();
    tree.with(|snapshot| {
        for part in ["interfaces", "routes"] {
            snapshot[part] = recorded[part].clone();
        }
    })
}

fn egress(ran: Ran) -> Value {
    let path = &ran.report["path"];
    json!([path["local"]["device"], path["local"]["gid_index"], path["table"], path["gateway"]])
}

#[test]
fn each_gid_has_its_own_routes() {
    let Some(tree) = rails() else { return };
    let to = |change, address| run(&mut live(&tree, change, &format!("devices --for {address}")));
    assert_eq!(egress(to("", "10.10.2.2")), json!(["mlx5_0", 3, 100, "10.10.1.1"]));
    assert_eq!(egress(to("", "10.11.2.2")), json!(["mlx5_1", 3, 101, "10.11.1.1"]));
    assert_eq!(egress(to("", "10.11.1.9")), json!(["mlx5_1", 3, 101, null]));
    let main_too = "ip route add 10.0.0.0/8 via 10.10.1.1";
    assert_eq!(egress(to(main_too, "10.11.2.2")), json!(["mlx5_1", 3, 101, "10.11.1.1"]));
    // With an interface given, the kernel would take any address to be on that link.
    to("", "198.51.100.1").saying("cm-address-not-rdma").saying("mgmt0");
    to("ip route add default via 10.10.1.1 table 100", "192.0.2.9").saying("cm-address-not-rdma");
    to("ip route flush table 101", "10.11.2.2").saying("route-missing").saying("dev eth1 table 101");

    audit_live(&tree, "").finds(&[]);
    let mut replay = Command::new(PROGRAM);
    replay.args(["devices", "--for", "10.11.2.2", "--replay"]).arg(tree.path("snapshot.json"));
    assert_eq!(egress(run(&mut replay)), json!(["mlx5_1", 3, 101, "10.11.1.1"]));
}

#[test]
fn a_link_flap_empties_the_table() {
    let Some(tree) = rails() else { return };
    let flap = "ip link set eth1 down; ip link set eth1 up";
    let ran = audit_live(&tree, flap).finds(&["error route-missing"]);
    let ran = ran.saying("ip route add 10.0.0.0/8 via GATEWAY dev eth1 table 101");
    assert_eq!(ran.report["findings"][0]["subject"]["device"], "mlx5_1");
    let two_gateways = "ip route add 10.0.0.0/8 table 101 nexthop via 10.11.1.1 nexthop via 10.11.1.3";
    audit_live(&tree, &format!("{flap}; {two_gateways}")).finds(&[]);
    audit_live(&tree, &format!("{flap}; ip route add 10.0.0.0/8 via 10.11.1.1"))
        .finds(&["note route-missing"]);
    // RDMA's lookups carry no mark, and a rule for a whole range is not the rail's.
    let unrelated = "ip rule del table 101; ip rule add from 10.11.1.2 fwmark 1 table 7
        ip rule add from 10.0.0.0/8 table 8";
    audit_live(&tree, unrelated).finds(&[]);
}

#[test]
fn the_kernel_tells_whether_replies_leave_by_their_own_port() {
    let Some(tree) = rails() else { return };
    tree.gids("sys/class/infiniband/mlx5_1/ports/1", "eth1", &["fe80::1", "10.10.1.3"]);
    let strict = "ip addr flush dev eth1; ip addr add 10.10.1.3/24 dev eth1
        echo 1 | tee /proc/sys/net/ipv4/conf/all/arp_ignore >/proc/sys/net/ipv4/conf/all/rp_filter
        echo 0 >/proc/sys/net/ipv4/conf/eth1/rp_filter";
    audit_live(&tree, strict).finds(&["warning same-subnet-arp"]).saying("rp_filter is 1");
    let rule = "ip route add 10.10.1.0/24 dev eth1 table 7; ip rule add from 10.10.1.3 table 7
        ip route del 10.0.0.0/8 table 100";
    audit_live(&tree, &format!("{strict}; {rule}")).finds(&[]);
}

#[test]
fn arp_filters_need_source_routing() {
    let tree = Tree::roce();
    tree.add_roce(1, "10.0.0.2");
    for (settings, without_tables) in [
        (["2", "0", "2", "1"], Some("rp_filter is 1")),
        (["0", "1", "2", "0"], Some("arp_filter is 1")),
        (["1", "0", "0", "2"], Some("arp_announce is 0")),
        (["1", "0", "2", "2"], None),
    ] {
        let names = ["arp_ignore", "arp_filter", "arp_announce", "rp_filter"];
        tree.set("proc/sys/net/ipv4/conf/all", &names.into_iter().zip(settings).collect::<Vec<_>>());
        tree.write("proc/net/fib_trie", "Id 101:\nMain:\nLocal:\n").finds(&[]);
        tree.write("proc/net/fib_trie", "Main:\nLocal:\n");
        match without_tables {
            Some(cause) => tree
                .finds(&["warning same-subnet-arp"])
                .saying(cause)
                .saying("ip route add 10.0.0.0/24 dev eth1 table N; ip rule add from 10.0.0.2 table N"),
            None => tree.finds(&[]),
        };
    }
    tree.write("proc/sys/net/ipv4/conf/all/arp_ignore", "3").finds(&["warning same-subnet-arp"]);
}

#[test]
fn in_a_vrf_the_address_goes_on_the_member() {
    let tree = Tree::roce();
    tree.gids(PORT, "eth0", &["fe80::1"])
        .add_netdev("red", "65575")
        .write("sys/class/net/red/flags", "0x481");
    tree.link("sys/class/net/eth0/master", "sys/class/net/red");
    tree.finds(&["warning no-ip-address"]).saying("ip addr add ADDRESS/PREFIX dev eth0");
    tree.gids(PORT, "eth0", &["fe80::1", "10.0.0.1"]).finds(&[]);
    tree.set(PORT, &[("gid_attrs/ndevs/2", "red"), ("gid_attrs/ndevs/3", "red")]);
    tree.finds(&["warning no-ip-address"]).saying("a VRF").saying("dev eth0");
}

#[test]
fn addresses_in_169_254_are_usable_unless_other_ports_have_better() {
    let tree = Tree::empty();
    tree.add_roce(0, "169.254.35.62");
    tree.finds(&[]);
    let second = tree.add_roce(1, "10.0.0.1");
    tree.finds(&["note no-ip-address"]).saying("mlx5_0");
    tree.gids(&second, "eth1", &["fe80::2"]).finds(&["note no-ip-address"]).saying("mlx5_1");
}

#[test]
fn a_vlan_is_raised_after_its_parent() {
    let tree = Tree::roce();
    tree.add_netdev("vlan100", "1500").link("sys/class/net/vlan100/lower_eth0", "sys/class/net/eth0");
    tree.set(PORT, &[("gid_attrs/ndevs/2", "vlan100"), ("gid_attrs/ndevs/3", "vlan100")]);
    tree.finds(&["note mtu-small"]).saying("`ip link set vlan100 mtu 4200`").saying("librdmacm");
    tree.write("sys/class/net/eth0/mtu", "1500")
        .finds(&["note mtu-small"])
        .saying("`ip link set eth0 mtu 4200; ip link set vlan100 mtu 4200`");
}

#[test]
fn a_pod_chooses_its_own_gid_over_the_hosts() {
    let tree = Tree::roce();
    tree.gids(PORT, "eth0", &["fe80::1", "10.9.0.1", "10.0.0.1"]);
    assert_eq!(tree.run("devices").port()["gid_index"], 5);
}

#[test]
fn partitions_are_listed() {
    let adapter = rdmakit_test_adapter::Adapter::new(&rdmakit_test_adapter::Profile::CONNECTX_IB);
    let adapter = adapter.pkeys(&[0x8012, 0x7fff]);
    let pkeys = json!([{ "index": 0, "pkey": 0x8012 }, { "index": 1, "pkey": 0x7fff }]);
    assert_eq!(run(adapter.command(PROGRAM).arg("devices")).port()["pkeys"], pkeys);
    for (command, shown) in [("devices", "0x7fff  limited"), ("doctor", "0x7fff at index 1")] {
        let text = String::from_utf8(adapter.command(PROGRAM).arg(command).output().unwrap().stdout).unwrap();
        assert!(text.contains(shown), "{text}");
    }
}

#[test]
fn a_limited_membership_at_index_0_is_noted() {
    let tree = Tree::infiniband(1);
    let with =
        |first, second| tree.set(PORT, &[("pkeys/0", first), ("pkeys/1", second), ("pkeys/2", "0x0000")]);
    with("0x7fff", "0x8012").finds(&["note pkey-mismatch"]).saying("NCCL_IB_PKEY=1");
    with("0x7fff", "0x8000").finds(&["note pkey-mismatch"]).saying("partitions.conf");
    with("0x8012", "0x7fff").finds(&[]);
}
