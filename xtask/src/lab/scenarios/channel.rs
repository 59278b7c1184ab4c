//! Lab scenarios for the message channel, through its `soak` example (event mode, depth 16).

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::cargo;
use crate::lab::job::Background;
use crate::lab::node::{Fault, Lab, Node};

scenarios![both_ways_with_loss, soft_against_the_kernel, full_idle_until_the_peer_dies];

const PORT: u16 = 18530;
const COUNTERS: &str = "/sys/class/infiniband/rxe0/ports/1/hw_counters";
const EQUAL: &str = "are equal";

/// Starts `soak` on `b` and on `client`, each with its own arguments after the address.
fn soak(lab: &Lab, client: &Node, client_args: &str, server_args: &str) -> Result<[Background; 2]> {
    let program = cargo::build_example("soak")?;
    [client, &lab.b].iter().try_for_each(|node| node.install(&program, "soak"))?;
    let address = format!("{}:{PORT}", lab.b.address);
    let server = lab.b.serve(format!("soak listen {address} {server_args}"), PORT)?;
    let client =
        client.within(Duration::from_secs(180)).spawn(format!("soak connect {address} {client_args}"))?;
    Ok([client, server])
}

fn drop_input(node: &Node, matching: &str) -> Result<Fault> {
    node.filter_input(&format!("{matching} counter drop"))
}

fn on_both(lab: &Lab, command: &str) -> Result<[String; 2]> {
    Ok([lab.a.run(command)?.ok()?.stdout, lab.b.run(command)?.ok()?.stdout])
}

fn both_ways_with_loss(lab: &Lab) -> Result<()> {
    let rnr = format!("grep -H . {COUNTERS}/*rnr*");
    let before = on_both(lab, &rnr)?;
    let loss = "udp dport 4791 numgen random mod 100 0";
    let _faults = [drop_input(&lab.a, loss)?, drop_input(&lab.b, loss)?];
    for end in soak(lab, &lab.a, "2000", "2000")? {
        end.wait()?.ok()?.says(EQUAL)?;
    }
    for rules in on_both(lab, "nft list table inet fault")? {
        ensure!(rules.contains("packets") && !rules.contains("packets 0 "), "nothing was dropped: {rules}");
    }
    let after = on_both(lab, &rnr)?;
    ensure!(before == after, "an RNR counter moved from {before:#?} to {after:#?}");
    Ok(())
}

fn soft_against_the_kernel(lab: &Lab) -> Result<()> {
    for end in soak(lab, &lab.host, "500 --soft", "500")? {
        end.wait()?.ok()?.says(EQUAL)?;
    }
    Ok(())
}

fn full_idle_until_the_peer_dies(lab: &Lab) -> Result<()> {
    let mut ends = soak(lab, &lab.a, "100 --idle", "100 --idle")?;
    for end in &mut ends {
        end.wait_for_line(EQUAL)?;
    }
    for (node, end) in [&lab.a, &lab.b].into_iter().zip(&ends) {
        // CPU time, context switches and packet counts must not change over several keepalive periods.
        let pid = end.pid();
        let look = format!(
            "cat /proc/{pid}/task/*/schedstat; grep ctxt /proc/{pid}/task/*/status; \
             cut -d' ' -f14,15 /proc/{pid}/stat; cat {COUNTERS}/{{sent,rcvd}}_pkts"
        );
        let before = node.run(format!("set -e; sleep 1; {look}"))?.ok()?.stdout;
        let after = node.run(format!("set -e; sleep 3; {look}"))?.ok()?.stdout;
        ensure!(before == after, "an idle channel went from\n{before}to\n{after}");
    }
    // No reset and no end of file gets through, so only the keepalive can tell.
    let _faults = [drop_input(&lab.a, "iifname eth0")?, drop_input(&lab.b, "iifname eth0")?];
    for end in ends {
        end.wait()?.ok()?.says("the peer is gone")?;
    }
    Ok(())
}
