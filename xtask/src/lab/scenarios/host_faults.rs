//! Lab scenarios in which `check` must name a fault of one host, or a mistake in its options.

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use std::time::{Duration, Instant};

use super::expect::{self, AS_NOBODY, Diagnosis, SERVE_PORT, fails, passes, rdmakit, warns, wrapped};
use crate::lab::node::Lab;

scenarios![
    no_device,
    netdev_down,
    full_no_spare_port_stands_in_for_the_only_rail,
    no_ip_address,
    gids_of_different_families,
    empty_gid_index,
    full_memlock_limit,
    full_device_out_of_reach,
    full_peer_killed,
    strays_and_two_clients,
    too_light,
    slow_receiver,
];

const CHECK: &str = "check 198.18.0.2";
/// Reaches the peer over the management network, for faults that take eth0's address away.
const CHECK_OVER_ETH1: &str = "check 198.19.0.2";

fn no_device(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    for (guest, side) in [(&lab.a, "local"), (&lab.b, "remote")] {
        let _fault = guest.plant("rdma link del rxe0", "rdma link add rxe0 type rxe netdev eth0")?;
        fails(&lab.a, CHECK, 1, "no-rdma-device")?.on(side)?;
    }
    Ok(())
}

fn netdev_down(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    for (guest, side) in [(&lab.a, "local"), (&lab.b, "remote")] {
        let up = "ip link set eth0 up && until rdma link | grep -q ACTIVE \
                  && ip -6 addr show eth0 -tentative | grep -q fe80; do sleep 0.2; done";
        let _fault = guest.plant("ip link set eth0 down", up)?;
        fails(&lab.a, CHECK_OVER_ETH1, 1, "port-down")?.on(side)?.says("ip link set eth0 up")?;
    }
    Ok(())
}

/// Each guest gets a second port, which works on link-local GIDs and is on no rail.
fn full_no_spare_port_stands_in_for_the_only_rail(lab: &Lab) -> Result<()> {
    let add = "ip link add m0 link eth1 type macvlan mode bridge && ip link set m0 up \
               && rdma link add rxe1 type rxe netdev m0 \
               && until ip -6 addr show m0 -tentative | grep -q fe80; do sleep 0.2; done";
    let remove = "rdma link del rxe1 && ip link del m0";
    let _spares = [lab.a.plant(add, remove)?, lab.b.plant(add, remove)?];
    let _server = expect::serve(&lab.b)?;
    let up = "ip link set eth0 up && until rdma link show rxe0/1 | grep -q ACTIVE \
              && ip -6 addr show eth0 -tentative | grep -q fe80; do sleep 0.2; done";
    let _fault = lab.b.plant("ip link set eth0 down", up)?;
    warns(&lab.a, &format!("{CHECK_OVER_ETH1} -d rxe1"), "no-ip-address")?;
    fails(&lab.a, CHECK_OVER_ETH1, 1, "port-down")?.on("remote").map(drop)
}

fn no_ip_address(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    let _fault = lab.a.plant("ip addr del 198.18.0.1/24 dev eth0", "ip addr add 198.18.0.1/24 dev eth0")?;
    let Diagnosis(report) = warns(&lab.a, CHECK_OVER_ETH1, "no-ip-address")?.on("local")?;
    ensure!(
        expect::results(&report).len() == 4 && report["path"]["local"]["gid"].to_string().contains("fe80:"),
        "{report:#}"
    );
    Ok(())
}

fn gids_of_different_families(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    let diagnosis = fails(&lab.a, &format!("{CHECK} -x 0 --remote-gid-index 1"), 1, "gid-wrong-kind")?;
    diagnosis.on("local")?.says("a probe passes")?.says("-x 1 --remote-gid-index 1").map(drop)
}

fn empty_gid_index(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    fails(&lab.a, &format!("{CHECK} -x 5"), 1, "gid-index-empty")?.on("local")?;
    fails(&lab.a, &format!("{CHECK} --remote-gid-index 5"), 1, "gid-index-empty")?.on("remote").map(drop)
}

/// Runs first the client and then the server under `prefix`, and expects `id` on that side.
fn either_end_under(lab: &Lab, prefix: &str, id: &str, text: &str) -> Result<()> {
    for (client, server, side) in [(prefix, "", "local"), ("", prefix, "remote")] {
        let _server = lab.b.serve(wrapped(server, "serve"), SERVE_PORT)?;
        Diagnosis::new(expect::report(&lab.a, &wrapped(client, CHECK), 1)?, "fail", id)?
            .on(side)?
            .says(text)?;
    }
    Ok(())
}

fn full_memlock_limit(lab: &Lab) -> Result<()> {
    let limited = format!("prlimit --memlock=65536:65536 {AS_NOBODY}");
    either_end_under(lab, &limited, "memlock-limit", "bytes needed, 65536 bytes allowed")
}

fn full_device_out_of_reach(lab: &Lab) -> Result<()> {
    let hiding =
        |directory: &str| format!("unshare -m sh -c 'mount -t tmpfs none {directory} && exec \"$@\"' -");
    either_end_under(lab, &hiding("/dev/infiniband"), "uverbs-node-missing", "/dev/infiniband")?;
    either_end_under(lab, &hiding("/etc/libibverbs.d"), "provider-missing", "rxe")?;
    let private = |guest: &crate::lab::node::Node| {
        guest.plant("chmod 600 /dev/infiniband/uverbs*", "chmod 666 /dev/infiniband/uverbs*")
    };
    let _faults = (private(&lab.a)?, private(&lab.b)?);
    either_end_under(lab, AS_NOBODY, "uverbs-permission", "/dev/infiniband/uverbs")
}

fn full_peer_killed(lab: &Lab) -> Result<()> {
    // A frozen server closes no connection, so it takes a timeout to notice.
    for (signal, seconds) in [(Signal::SIGKILL, 5), (Signal::SIGSTOP, 10)] {
        let server = expect::serve(&lab.b)?;
        let mut client = lab.a.spawn(rdmakit("bw 198.18.0.2 -D 50"))?;
        client.wait_for_line(" s of 50")?;
        server.signal(signal)?;
        let killed = Instant::now();
        let report = client.wait()?.exits(3)?.json()?;
        ensure!(killed.elapsed() < Duration::from_secs(seconds), "it took {:?}", killed.elapsed());
        Diagnosis::new(report, "fail", "peer-lost")?.on("remote")?;
    }
    let _server = expect::serve(&lab.b)?;
    let mut client = lab.a.spawn(rdmakit("bw 198.18.0.2 --op read -D 50"))?;
    client.wait_for_line(" s of 50")?;
    client.signal(Signal::SIGKILL)?;
    let await_no_qps = "while rdma resource show qp | grep -q 'type RC'; do sleep 0.2; done";
    lab.b.within(Duration::from_secs(10)).run(await_no_qps)?.ok().map(drop)
}

/// A stray connection and a second client must not disturb a check.
fn strays_and_two_clients(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    lab.a.run(format!("echo 'hello, is this a web server?' > /dev/tcp/198.18.0.2/{SERVE_PORT}"))?.ok()?;
    let other = lab.a.spawn(rdmakit(CHECK))?;
    passes(&lab.a, CHECK)?;
    let report = other.wait()?.ok()?.json()?;
    ensure!(report["verdict"] == "pass", "{report:#}");
    Ok(())
}

fn too_light(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    Diagnosis::new(passes(&lab.a, "bw 198.18.0.2 -s 2 -t 1")?, "pass", "test-too-light")?
        .says("rdmakit tune")
        .map(drop)
}

/// With one receive posted, an emulated guest cannot keep up with this machine's sends.
fn slow_receiver(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    let report = passes(&lab.host, "bw 198.18.0.2 -d soft --op send -s 9001 -t 1 -n 300 --verify")?;
    let mut findings = report["findings"].as_array().into_iter().flatten();
    ensure!(
        findings.any(|finding| finding["id"] == "receiver-not-ready" && finding["side"] == "remote"),
        "{report:#}"
    );
    Ok(())
}
