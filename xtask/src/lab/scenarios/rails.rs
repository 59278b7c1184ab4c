//! Lab scenarios on four routed rails with a routing table each, as on a GPU cluster.
//!
//! Rail N is the interface `railN` and the device `rxe_N`, with 10.1N.1.2 on a and 10.1N.2.2 on b. The router
//! is a network namespace in guest a, with the interfaces `aN` and `bN`.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::expect::{self, fails, passes, rdmakit};
use crate::lab::node::{Fault, Lab, Node};

scenarios![
    healthy_and_then_broken,
    full_check_and_ssh,
    full_swapped_behind_strict_switches,
    full_two_black_holes_are_no_swap,
    full_an_outage_is_no_wrong_choice,
];

/// b's address on the management network.
const PING: &str = "ping -c 5 198.19.0.2";
const ROUTER: &str = "ip netns exec router";

/// The routes of rail `$n` on host number `host`.
fn routes(host: u8) -> String {
    format!(
        "ip route replace 10.1$n.{host}.0/24 dev rail$n table 10$n
         ip route replace 10.0.0.0/8 via 10.1$n.{host}.1 dev rail$n table 10$n"
    )
}

fn add_rails(node: &Node, host: u8) -> Result<Fault> {
    let add = format!(
        "set -e; modprobe -a 8021q macvlan; rdma link del rxe0
         for n in 0 1 2 3; do
             ip link add link eth0 name v$n up type vlan id {host}0$n
             # Or this interface, which has no RDMA device, would answer ARP for the rail's address too.
             sysctl -qw net.ipv4.conf.v$n.arp_ignore=8
             ip link add rail$n link v$n up type macvlan mode bridge
             ip address add 10.1$n.{host}.2/24 dev rail$n
             rdma link add rxe_$n type rxe netdev rail$n
             ip rule add from 10.1$n.{host}.2 table 10$n
             {}
         done",
        routes(host)
    );
    let remove = "set -e
         for n in 0 1 2 3; do rdma link del rxe_$n; ip link del v$n; ip rule del table 10$n; done
         rdma link add rxe0 type rxe netdev eth0";
    node.plant(add, remove)
}

/// Builds the rails. They are removed when the guards are dropped, the router first.
fn rails(lab: &Lab) -> Result<[Fault; 3]> {
    let (a, b) = (add_rails(&lab.a, 1)?, add_rails(&lab.b, 2)?);
    let router = lab.a.plant(
        format!(
            "set -e; ip netns add router; {ROUTER} sysctl -qw net.ipv4.ip_forward=1
             for n in 0 1 2 3; do
                 ip link add a$n link v$n netns router type macvlan mode bridge
                 ip link add link eth0 name b$n netns router type vlan id 20$n
                 printf 'address add %s dev %s\\nlink set %s up\\n' 10.1$n.1.1/24 a$n a$n 10.1$n.2.1/24 b$n \
             b$n | ip -n router -batch -
             done"
        ),
        "for n in 0 1 2 3; do ip -n router link del b$n; done; ip netns del router",
    )?;
    Ok([router, a, b])
}

/// Exchanges the networks that b's rails 1 and 3 are plugged into.
fn swap(lab: &Lab) -> Result<Fault> {
    let plug = |first, second| {
        format!(
            "ip -n router -batch - <<END
             address flush dev b1
             address flush dev b3
             address add 10.11.2.1/24 dev {first}
             address add 10.13.2.1/24 dev {second}\nEND"
        )
    };
    lab.a.plant(plug("b3", "b1"), plug("b1", "b3"))
}

fn black_hole(lab: &Lab, rail: u8) -> Result<Fault> {
    let route = |verb| format!("ip -n router route {verb} blackhole 10.1{rail}.2.2");
    lab.a.plant(route("add"), route("del"))
}

/// Runs rdmakit on a, and expects these errors and no others, each as its id, host and device.
fn finds(lab: &Lab, words: &str, expected: &[&str]) -> Result<Value> {
    let report = lab.a.run(rdmakit(words))?.exits(1)?.json()?;
    let errors = report["findings"].as_array().into_iter().flatten().filter(|f| f["severity"] == "error");
    let describe = |error: &Value| {
        let words = [&error["id"], &error["subject"]["host"], &error["subject"]["device"]];
        words.into_iter().filter_map(Value::as_str).collect::<Vec<_>>().join(" ")
    };
    ensure!(errors.map(describe).eq(expected.iter().copied()), "expected {expected:?}: {report:#}");
    Ok(report)
}

fn all_pass(report: &Value) -> Result<()> {
    let is_sound = |(number, rail): (usize, &Value)| {
        let devices = ["local", "remote"].map(|end| &rail["path"][end]["device"]);
        rail["verdict"] == "pass" && devices.iter().all(|device| **device == format!("rxe_{number}"))
    };
    let rails = report["rails"].as_array().into_iter().flatten().enumerate();
    ensure!(rails.map(is_sound).eq([true; 4]), "{report:#}");
    Ok(())
}

/// Building the rails takes longer than a test, so the faults share them.
fn healthy_and_then_broken(lab: &Lab) -> Result<()> {
    let (_rails, _server) = (rails(lab)?, expect::serve(&lab.b)?);
    all_pass(&passes(&lab.a, &format!("{PING} --strict"))?)?;
    {
        let _hole = black_hole(lab, 0)?;
        let restore = |n| format!("n={n}; ip link set rail$n up; {}", routes(2));
        let _down = lab.b.plant("ip link set rail2 down", restore(2))?;
        let _emptied = lab.b.plant("ip route flush table 103", restore(3))?;
        let report =
            finds(lab, PING, &["data-path-filtered rxe_0", "port-down b rxe_2", "route-missing b rxe_3"])?;
        ensure!(report["path"]["local"]["device"] == "rxe_1", "{report:#}");
    }
    let _swap = swap(lab)?;
    finds(lab, PING, &["rails-swapped b rxe_1", "rails-swapped b rxe_3"]).map(drop)
}

fn full_check_and_ssh(lab: &Lab) -> Result<()> {
    let (_rails, _server) = (rails(lab)?, expect::serve(&lab.b)?);
    all_pass(&lab.a.run(rdmakit("check 198.19.0.2 --cross-rail"))?.ok()?.json()?)?;
    let by_interface = passes(&lab.a, "ping -c 5 10.12.2.2 -d rail2")?;
    ensure!(by_interface["path"]["remote"]["device"] == "rxe_2", "{by_interface:#}");
    let _sshd = lab.sshd(&lab.b)?;
    all_pass(&passes(&lab.a, "ping -c 5 198.18.0.2 --ssh")?)
}

/// Neither the router nor b answers ARP for an address of another interface.
fn full_swapped_behind_strict_switches(lab: &Lab) -> Result<()> {
    let (_rails, _server) = (rails(lab)?, expect::serve(&lab.b)?);
    let strict = |value| format!("sysctl -qw net.ipv4.conf.all.arp_ignore={value}");
    lab.a.run(format!("{ROUTER} {}", strict(2)))?.ok()?;
    let (_strict, _swap) = (lab.b.plant(strict(1), strict(0))?, swap(lab)?);
    for devices in ["-d rxe_1", "-d rxe_1 --remote-device rxe_1"] {
        finds(lab, &format!("{PING} {devices}"), &["rails-swapped b rxe_1"])?;
    }
    Ok(())
}

fn full_two_black_holes_are_no_swap(lab: &Lab) -> Result<()> {
    let (_rails, _server) = (rails(lab)?, expect::serve(&lab.b)?);
    let _holes = [black_hole(lab, 1)?, black_hole(lab, 3)?];
    finds(lab, PING, &["data-path-filtered rxe_1", "data-path-filtered rxe_3"]).map(drop)
}

fn full_an_outage_is_no_wrong_choice(lab: &Lab) -> Result<()> {
    let (_rails, _server) = (rails(lab)?, expect::serve(&lab.b)?);
    let words = "ping -c 100000000 198.19.0.2 -d rxe_1 -x 1";
    let mut client = lab.a.spawn(format!("{} 2>&1", rdmakit(words)))?;
    client.wait_for_line("messages")?;
    let _hole = black_hole(lab, 1)?;
    client.wait()?.exits(1)?.says("data-path-filtered")?;
    fails(&lab.a, words, 1, "data-path-filtered").map(drop)
}
