//! Lab scenarios with no fault: each way to reach the peer, and each operation from Soft-RoCE and soft.

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::Value;
use std::time::Duration;

use super::expect::{self, SERVE_PORT, passes, rdmakit};
use crate::lab::node::{Lab, Node};

scenarios![
    conformance,
    through_serve,
    full_twenty_runs_raise_no_alarm,
    full_through_ssh,
    through_ssh_with_a_copy,
    over_the_management_network,
    both_ends_in_one_guest,
    from_soft,
    full_every_operation_between_kernels,
    every_operation_between_soft_and_kernel,
    ipv6_between_soft_and_kernel,
    soft_packets_are_well_formed,
];

fn conformance(lab: &Lab) -> Result<()> {
    let guest = lab.a.within(Duration::from_secs(300));
    let output = guest.cargo_test("conformance", &[], &["system"])?.ok()?;
    ensure!(!output.stdout.contains("no RDMA device") && !output.stdout.contains("no active"), "{output}");
    output.says("system::atomics").map(drop)
}

/// Fails unless `report` is of a full `check` that chose the device `local` here and `rxe0` on `b`.
fn checked(report: &Value, local: &str) -> Result<()> {
    let (path, results) = (&report["path"], expect::results(report));
    let chosen = path["local"]["device"] == local
        && path["remote"]["device"] == "rxe0"
        && path["remote"]["gid"] == "::ffff:198.18.0.2";
    ensure!(
        chosen && results.len() == 4 && results[1..].iter().all(|result| result["gbps"].as_f64() > Some(0.0)),
        "{report:#}"
    );
    Ok(())
}

fn through_serve(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    checked(&passes(&lab.a, "check 198.18.0.2")?, "rxe0")
}

fn full_twenty_runs_raise_no_alarm(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    (0..20).try_for_each(|_| checked(&passes(&lab.a, "check 198.18.0.2")?, "rxe0"))
}

fn full_through_ssh(lab: &Lab) -> Result<()> {
    let _sshd = lab.sshd(&lab.b)?;
    checked(&passes(&lab.a, "check 198.18.0.2 --ssh")?, "rxe0")?;
    // As from a terminal, the signal reaches ssh too.
    let mut running = lab.a.spawn(rdmakit("bw 198.18.0.2 --ssh -D 50"))?;
    running.wait_for_line(" s of 50")?;
    running.signal(Signal::SIGINT)?;
    let report = running.wait()?.json()?;
    ensure!(report["results"][0]["partial"] == true, "{report:#}");
    Ok(())
}

fn through_ssh_with_a_copy(lab: &Lab) -> Result<()> {
    let _sshd = lab.sshd(&lab.b)?;
    let _missing = lab.b.plant("mv /usr/local/bin/rdmakit /root/", "mv /root/rdmakit /usr/local/bin/")?;
    expect::fails(&lab.a, "ping 198.18.0.2 --ssh", 3, "ssh-failed")?.says("--copy")?;
    passes(&lab.a, "ping 198.18.0.2 --ssh --copy -c 5").map(drop)
}

fn over_the_management_network(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    let report = passes(&lab.a, "ping 198.19.0.2 -c 5")?;
    ensure!(report["path"]["remote"]["gid"] == "::ffff:198.18.0.2", "{report:#}");
    let report = passes(&lab.host, "ping 198.19.0.2 -c 5 -d soft")?;
    ensure!(report["path"]["local"]["gid"] == "::ffff:198.18.0.254", "{report:#}");
    Ok(())
}

fn both_ends_in_one_guest(lab: &Lab) -> Result<()> {
    checked(&passes(&lab.b, "check")?, "rxe0")
}

fn from_soft(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    checked(&passes(&lab.host, "check 198.18.0.2 -d soft")?, "soft")
}

/// Runs each operation with verified payloads, started by each end in turn.
fn every_operation(client: &Node, options: &str) -> Result<()> {
    for op in ["write", "read", "send", "write-imm", "fetch-add", "compare-swap", "channel"] {
        let size = if op.ends_with("add") || op.ends_with("swap") { 8 } else { 9001 };
        let queues = if op == "channel" { "" } else { "-q 2" };
        for test in ["bw -t 4 -n 12", "bw -t 4 -n 12 --reverse -e", "lat -b -n 4"] {
            let report = passes(client, &format!("{test} --op {op} -s {size} {queues} --verify {options}"))?;
            ensure!(expect::results(&report).iter().all(|result| result["verified"] == true), "{report:#}");
        }
    }
    Ok(())
}

fn full_every_operation_between_kernels(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    every_operation(&lab.a, "198.18.0.2")
}

fn every_operation_between_soft_and_kernel(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    every_operation(&lab.host, "198.18.0.2 -d soft")?;
    // Now soft serves. An open server needs proof of the path, so soft must accept the kernel's write.
    let _open = lab.host.serve("rdmakit serve --open -d soft", SERVE_PORT)?;
    passes(&lab.a, "bw 198.18.0.254 --open --op read -b -n 8 --verify").map(drop)
}

fn ipv6_between_soft_and_kernel(lab: &Lab) -> Result<()> {
    let address = |node: &Node, last: u8, interface: &str| {
        let which = format!("2001:db8::{last}/64 dev {interface}");
        node.plant(format!("ip addr add {which} nodad"), format!("ip addr del {which}"))
    };
    let _addresses = (address(&lab.b, 2, "eth0")?, address(&lab.host, 9, "br0")?);
    let _server = expect::serve(&lab.b)?;
    let report = passes(&lab.host, "bw 2001:db8::2 -d soft -b -n 8 --verify")?;
    ensure!(report["path"]["remote"]["gid"] == "2001:db8::2", "{report:#}");
    Ok(())
}

/// Has tshark decode every header that soft sends. The kernel checks the ICRCs by accepting the packets.
fn soft_packets_are_well_formed(lab: &Lab) -> Result<()> {
    let _server = expect::serve(&lab.b)?;
    let fields = "-T fields -e infiniband.bth.opcode -e _ws.malformed -e _ws.expert.message -E separator=,";
    // Without this, tshark tries its guessers for other protocols on the random payloads.
    let bare = "--disable-protocol rpcordma --disable-protocol smb_direct --disable-protocol smc \
                --disable-protocol iser --disable-protocol nvme-rdma --disable-protocol infiniband_sdp \
                --disable-protocol lnet --disable-protocol fcoib";
    let mut capture = lab
        .host
        .spawn(format!("tshark -l -n -i b0 -f 'udp port 4791 and src 198.18.0.254' {bare} {fields}"))?;
    capture.wait_for_line("Capture started")?;
    for op in ["write", "write-imm", "send", "read"] {
        for size in [7, 3001] {
            passes(&lab.host, &format!("bw 198.18.0.2 -d soft -b -n 2 --op {op} -s {size}"))?;
        }
    }
    passes(&lab.host, "bw 198.18.0.2 -d soft -n 60 -t 1 --op channel -s 7 -b")?;
    passes(&lab.host, "bw 198.18.0.2 -d soft -b -n 2 --op compare-swap")?;
    passes(&lab.host, "bw 198.18.0.2 -d soft -n 1 --op fetch-add")?;
    capture.wait_for_line("20,")?;
    capture.signal(Signal::SIGINT)?;
    let decoded = capture.wait()?.stdout;
    let mut opcodes = std::collections::BTreeSet::new();
    for line in decoded.lines() {
        let opcode = line.strip_suffix(",,").and_then(|opcode| opcode.parse::<u8>().ok());
        ensure!(opcode.is_some(), "tshark finds fault with a packet: {line}");
        opcodes.extend(opcode);
    }
    // Expect all 21 RC opcodes but 3, a long send's last packet with an immediate value.
    ensure!(
        (0..=20).all(|opcode| opcode == 3 || opcodes.contains(&opcode)),
        "only these were seen: {opcodes:?}"
    );
    Ok(())
}
