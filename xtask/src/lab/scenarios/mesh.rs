//! Lab scenarios for `mesh`, with the two guests as the fleet.

use anyhow::{Result, ensure};
use serde_json::Value;
use std::time::Duration;

use super::expect::{Diagnosis, wrapped};
use crate::lab::node::Lab;

scenarios![over_ssh, full_one_way_block_on_one_of_two_rails];

const TIMEOUT: Duration = Duration::from_secs(120);

/// Each pair's sender, rail and state.
fn pairs(report: &Value) -> Vec<String> {
    let pairs = report["pairs"].as_array().into_iter().flatten();
    let mut pairs: Vec<_> = pairs
        .map(|pair| ["from", "rail", "state"].map(|name| pair[name].as_str().unwrap_or("-")).join(" "))
        .collect();
    pairs.sort();
    pairs
}

fn over_ssh(lab: &Lab) -> Result<()> {
    let _daemons = [lab.sshd(&lab.a)?, lab.sshd(&lab.b)?];
    // Guest `a` is in its own fleet, so it must trust itself.
    lab.a.run("cat /root/.ssh/id_ed25519.pub >>/run/lab/ssh/authorized")?.ok()?;
    lab.a.run(r#"echo "* $(cat /run/lab/ssh/host.pub)" >>/root/.ssh/known_hosts"#)?.ok()?;
    let mesh = "rdmakit mesh --hosts '198.19.0.[1-2]' --ssh --timeout 60 --json";
    let report = lab.a.within(TIMEOUT).run(mesh)?.ok()?.json()?;
    ensure!(
        pairs(&report) == ["198.19.0.1 rxe0/1 measured", "198.19.0.2 rxe0/1 measured"]
            && report["verdict"] == "pass",
        "{report:#}"
    );
    Ok(())
}

/// The second rail works, which must not turn the first rail's diagnosis into "wrong device".
fn full_one_way_block_on_one_of_two_rails(lab: &Lab) -> Result<()> {
    let second_rail = [&lab.a, &lab.b]
        .map(|guest| guest.plant("rdma link add rxe1 type rxe netdev eth1", "rdma link delete rxe1"));
    let _rails = second_rail.into_iter().collect::<Result<Vec<_>>>()?;
    let _fault = lab.b.filter_input("iifname eth0 udp dport 4791 drop")?;
    let rank = |rank| wrapped(&format!("env RANK={rank} WORLD_SIZE=2 MASTER_ADDR=198.19.0.1"), "mesh");
    let follower = lab.b.within(TIMEOUT).spawn(rank(1))?;
    let report = lab.a.within(TIMEOUT).run(rank(0))?.exits(1)?.json()?;
    follower.wait()?.ok()?;
    let [a, b] = [0, 1].map(|rank| report["hosts"][rank]["name"].as_str().unwrap_or_default());
    let expected = [(a, "0/1 blocked"), (a, "1/1 measured"), (b, "0/1 unanswered"), (b, "1/1 measured")];
    let culprit = serde_json::json!([{
        "host": a, "peer": b, "scope": "pair", "direction": "out", "rail": "rxe0/1",
        "finding": "data-path-filtered"
    }]);
    ensure!(
        pairs(&report) == expected.map(|(host, rest)| format!("{host} rxe{rest}"))
            && report["culprits"] == culprit,
        "{report:#}"
    );
    Diagnosis::new(report, "fail", "data-path-filtered")?.says("4791").map(drop)
}
