//! Lab scenarios in which `check` must name a fault in the network between the hosts.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::expect::{self, Diagnosis, SERVE_PORT, fails, passes, rdmakit, warns};
use crate::lab::node::{Fault, Lab, Node, nft_rule};

scenarios![
    control_port_blocked,
    full_roce_dropped,
    mtu_black_hole,
    unequal_mtus,
    loss,
    full_loss_on_the_way_back,
    full_a_policer,
    full_delay_and_a_slow_link,
    full_vlan,
    second_address,
    full_separate_networks,
    full_one_class_dropped,
    full_corruption,
    corruption_between_soft_devices,
    full_bond,
];

const CHECK: &str = "check 198.18.0.2";

fn queue(node: &Node, interface: &str, discipline: &str) -> Result<Fault> {
    node.plant(
        format!("tc qdisc replace dev {interface} root {discipline}"),
        format!("tc qdisc del dev {interface} root"),
    )
}

fn mtu(node: &Node, interface: &str, mtu: u32, usual: u32) -> Result<Fault> {
    node.plant(format!("ip link set {interface} mtu {mtu}"), format!("ip link set {interface} mtu {usual}"))
}

fn control_port_blocked(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    for (action, words) in [
        ("drop", "timed out"),
        ("reject with tcp reset", "refused"),
        ("reject with icmpx admin-prohibited", "prohibited"),
    ] {
        let _fault = lab.b.filter_input(&format!("iifname eth0 tcp dport {SERVE_PORT} {action}"))?;
        fails(&lab.a, CHECK, 3, "control-channel-blocked")?.on("remote")?.says(words)?;
    }
    Ok(())
}

fn full_roce_dropped(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    for (guests, direction) in [
        (&[&lab.b][..], "dropped from a to b"),
        (&[&lab.a], "dropped from b to a"),
        (&[&lab.a, &lab.b], "both directions"),
    ] {
        let faults = guests.iter().map(|guest| guest.filter_input("udp dport 4791 drop"));
        let _faults = faults.collect::<Result<Vec<_>>>()?;
        fails(&lab.a, CHECK, 1, "data-path-filtered")?.says(direction)?.says("UDP port 4791")?;
    }
    // A drop in the sender's own stack flushes the queue pair at once, with no retry.
    let _fault = lab.a.plant(nft_rule("output", "udp dport 4791 drop"), "nft delete table inet fault")?;
    fails(&lab.a, CHECK, 1, "data-path-filtered")?.says("dropped from a to b").map(drop)
}

fn mtu_black_hole(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    let _jumbo = (mtu(&lab.a, "eth0", 9000, 1500)?, mtu(&lab.b, "eth0", 9000, 1500)?);
    // The second case narrows only the way back, which the control connection's longer answers take too.
    for (port, bytes, largest) in [("b0", 1500, "-m 1024"), ("a0", 2200, "-m 2048")] {
        let _fault = mtu(&lab.host, port, bytes, 9000)?;
        fails(&lab.a, CHECK, 1, "path-mtu-blackhole")?.on("path")?.says(largest)?;
    }
    Ok(())
}

fn unequal_mtus(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    let _fault = mtu(&lab.a, "eth0", 9000, 1500)?;
    let Diagnosis(report) = warns(&lab.a, CHECK, "mtu-mismatch")?;
    ensure!(report["path"]["mtu"] == 1024 && expect::results(&report).len() == 4, "{report:#}");
    Ok(())
}

/// The percentage that a finding's summary starts with.
fn percent(report: &Value) -> Option<f64> {
    report["findings"][0]["summary"].as_str()?.split_once('%')?.0.parse().ok()
}

fn loss(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    for planted in [1.0, 5.0] {
        let _fault = queue(&lab.a, "eth0", &format!("netem limit 10000 loss {planted}%"))?;
        let Diagnosis(report) = warns(&lab.a, CHECK, "lossy-fabric")?.says("from a to b are lost")?;
        ensure!(percent(&report).is_some_and(|found| (0.5..2.0).contains(&(found / planted))), "{report:#}");
        ensure!(!report["findings"].to_string().contains("damaged"), "{report:#}");
    }
    Ok(())
}

fn full_loss_on_the_way_back(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    let _fault = queue(&lab.b, "eth0", "netem limit 10000 loss 2%")?;
    warns(&lab.a, CHECK, "lossy-fabric")?.says("from b to a are lost").map(drop)
}

fn full_a_policer(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    let _fault = queue(&lab.host, "b0", "tbf rate 8mbit burst 16k latency 20ms")?;
    warns(&lab.a, CHECK, "lossy-fabric")?.says("from a to b are lost").map(drop)
}

fn full_delay_and_a_slow_link(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    for (impairment, threshold, id) in [
        ("delay 20ms", "--max-latency-us 15000", "above-max-latency"),
        ("rate 8mbit", "--min-gbps 0.01", "below-min-gbps"),
    ] {
        let _fault = queue(&lab.a, "eth0", &format!("netem limit 10000 {impairment}"))?;
        passes(&lab.a, CHECK)?;
        let Diagnosis(report) = fails(&lab.a, &format!("{CHECK} {threshold}"), 1, id)?;
        ensure!(!report.to_string().contains("lossy-fabric"), "{report:#}");
    }
    Ok(())
}

/// Gives a guest an address in 198.18.100.0/24, on VLAN 100 of `eth0`.
pub(super) fn add_vlan(guest: &Node) -> Result<Fault> {
    let number = guest.role.number();
    let setup = format!(
        "ip link add link eth0 name eth0.100 type vlan id 100 && ip addr add 198.18.100.{number}/24 dev \
         eth0.100 && ip link set eth0.100 up"
    );
    guest.plant(setup, "ip link del eth0.100")
}

fn full_vlan(lab: &Lab) -> Result<()> {
    let _vlans = (add_vlan(&lab.a)?, add_vlan(&lab.b)?);
    // RoCE now passes only if it really crosses the VLAN.
    let _only_there = lab.b.filter_input("iifname eth0 udp dport 4791 drop")?;
    let _server = expect::serve(&lab.b)?;
    for test in ["check 198.18.100.2", "ping 198.19.0.2 -c 5"] {
        let report = passes(&lab.a, test)?;
        ensure!(report["path"]["local"]["netdev"] == "eth0.100", "{report:#}");
        ensure!(report["path"]["remote"]["gid"] == "::ffff:198.18.100.2", "{report:#}");
    }
    Ok(())
}

fn second_address(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    let own = "198.18.0.1/24 dev eth0";
    let _fault = lab.a.plant(
        format!("ip addr del {own} && ip addr add 198.18.77.1/24 dev eth0 && ip addr add {own}"),
        format!("ip -4 addr flush eth0 && ip addr add {own}"),
    )?;
    for host in ["198.18.0.2", "198.19.0.2"] {
        let report = passes(&lab.a, &format!("ping {host} -c 5"))?;
        let local = &report["path"]["local"];
        ensure!(local["gid"] == "::ffff:198.18.0.1" && local["gid_index"] != 1, "{report:#}");
    }
    Ok(())
}

fn full_separate_networks(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    let _unplugged = lab.host.plant("ip link set b0 nomaster", "ip link set b0 master br0")?;
    for guest in [&lab.a, &lab.b] {
        guest.run("ip neigh flush dev eth0")?.ok()?;
    }
    fails(&lab.a, "check 198.19.0.2", 1, "neighbour-unresolved")?;
    let own = "198.18.0.2/24 dev eth0";
    let _moved = lab.b.plant(
        format!("ip addr del {own} && ip addr add 198.18.9.2/24 dev eth0"),
        format!("ip -4 addr flush eth0 && ip addr add {own}"),
    )?;
    fails(&lab.a, "check 198.19.0.2", 1, "route-missing").map(drop)
}

fn full_one_class_dropped(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    let _fault = lab.b.filter_input("ip dscp 26 drop")?;
    fails(&lab.a, &format!("{CHECK} --tclass 104"), 1, "traffic-class-mismatch")?.says("keep jobs")?;
    fails(&lab.host, "ping 198.18.0.2 -d soft --tclass 104", 1, "traffic-class-mismatch").map(drop)
}

fn full_corruption(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    let _fault = queue(&lab.a, "eth0", "netem limit 10000 corrupt 2%")?;
    names_corruption(expect::report(&lab.a, &rdmakit(CHECK), 0)?)
}

fn names_corruption(report: Value) -> Result<()> {
    let certain = report["findings"][0]["id"] == "packet-corruption";
    let diagnosis =
        Diagnosis::new(report, "warn", if certain { "packet-corruption" } else { "lossy-fabric" })?;
    diagnosis.says("from a to b")?.says(if certain { "damaged" } else { "corruption" }).map(drop)
}

/// The kernel counts a bad UDP checksum as it counts a full socket, so corruption could pass for overflow.
fn corruption_between_soft_devices(lab: &Lab) -> Result<()> {
    let _server = lab.b.serve(rdmakit("serve -d soft"), SERVE_PORT)?;
    let _fault = queue(&lab.a, "eth0", "netem limit 10000 corrupt 5%")?;
    let report = expect::report(&lab.a, &rdmakit("bw 198.18.0.2 -d soft -s 8K -t 16 -n 1000"), 0)?;
    names_corruption(report)
}

fn full_bond(lab: &Lab) -> Result<()> {
    // The bond has two members, each a veth into a bridge that stands in for the switch.
    let build = "set -e; modprobe bonding max_bonds=0; rdma link del rxe0; ip addr del 198.18.0.1/24 dev \
                 eth0
        ip link add sw type bridge; ip link set eth0 master sw; ip link set sw up
        ip link add bond0 type bond mode active-backup miimon 100
        for n in 0 1; do
            ip link add leg$n type veth peer name port$n
            ip link set port$n master sw up; ip link set leg$n master bond0
        done
        ip addr add 198.18.0.1/24 dev bond0; ip link set bond0 up; rdma link add rxe0 type rxe netdev bond0
        until busybox ping -c 1 -W 1 198.18.0.2; do sleep 0.2; done";
    let undo = "set -e; rdma link del rxe0; for link in bond0 leg0 leg1 sw; do ip link del $link; done
        ip addr add 198.18.0.1/24 dev eth0; rdma link add rxe0 type rxe netdev eth0
        busybox arping -U -c 1 -I eth0 198.18.0.1 || true";
    let _bond = lab.a.plant(build, undo)?;
    let _server = expect::serve(&lab.b)?;
    passes(&lab.a, CHECK)?;
    let mut running = lab.a.spawn(rdmakit("bw 198.18.0.2 -D 50"))?;
    running.wait_for_line(" s of 50")?;
    let pid = running.pid();
    lab.a.run(format!("ip link set port0 down && sleep 3 && {{ kill -INT {pid} || true; }}"))?.ok()?;
    // The run fails only if a packet meets the dead member. If none does, the failover is a warning.
    let report = running.wait()?.json()?;
    let verdict = if report["results"][0]["failed_at"].is_null() { "warn" } else { "fail" };
    Diagnosis::new(report, verdict, "bond-failover")?.on("local").map(drop)
}
