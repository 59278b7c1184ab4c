//! `mesh` with its ranks on loopback. `cargo xtask mesh` has real launchers.

#[expect(dead_code, reason = "tests/cli uses the rest")]
#[path = "cli/harness.rs"]
mod harness;

use harness::*;
use rdmakit_test_adapter::{Adapter, Profile, free_port};
use serde_json::Value;
use std::process::Command;

/// Runs each command as one of `size` ranks, and gives how they ended.
fn launch(size: usize, commands: impl IntoIterator<Item = Command>) -> Vec<Ended> {
    let port = free_port().unwrap();
    let start_rank = |(rank, mut command): (usize, Command)| {
        command.envs(
            [("RANK", rank), ("WORLD_SIZE", size), ("MASTER_PORT", port.into())]
                .map(|(name, value)| (name, value.to_string())),
        );
        start(command.env("MASTER_ADDR", "127.0.0.1"))
    };
    let running: Vec<_> = commands.into_iter().enumerate().map(start_rank).collect();
    running.into_iter().map(Running::wait).collect()
}

fn list<'a>(report: &'a Value, name: &str) -> &'a [Value] {
    report[name].as_array().unwrap()
}

/// The culprits' ranks, which end the names of ranks that share a machine, and their findings.
fn culprits(report: &Value) -> Vec<(&str, &str)> {
    let all = list(report, "culprits").iter();
    all.map(|culprit| {
        (culprit["host"].as_str().unwrap().rsplit(':').next().unwrap(), culprit["finding"].as_str().unwrap())
    })
    .collect()
}

#[test]
fn a_rank_with_another_key_is_missing_and_the_rest_finish() {
    let _machine = together();
    let mut commands = [(); 4].map(|()| rdmakit("mesh -d soft -D 20ms --timeout 4 --retests 0 --json"));
    commands[3].env("RDMAKIT_KEY", KEY.replace("-01", "-10"));
    let ended = launch(4, commands);
    let report = ended[0].reports(3, Some("host-missing"));
    assert_eq!(culprits(&report), [("rank3", "host-missing")]);
    assert!(report["findings"][0]["evidence"].to_string().contains("the keys differ"), "{report:#}");
    assert_eq!(list(&report, "pairs").iter().filter(|pair| pair["gbps"].as_f64() > Some(0.0)).count(), 6);
    let others: Vec<_> = ended[1..].iter().map(|rank| (rank.status, rank.stdout.as_str())).collect();
    assert_eq!(others, [(Some(0), ""), (Some(0), ""), (Some(3), "")]);
}

#[test]
fn on_adapters_a_dead_port_is_named_and_the_rest_have_a_ceiling() {
    let _machine = together();
    let first = Adapter::new(&Profile::CONNECTX_ROCE);
    let hosts =
        [first.clone(), first.clone().host(2).port_down(), first.clone().host(3).mtu(1024), first.host(4)];
    let report =
        launch(4, hosts.iter().map(|host| on(host, "mesh -D 20ms --json")))[0].reports(1, Some("port-down"));
    assert_eq!(culprits(&report)[0], ("1", "port-down"), "{report:#}");
    let measured: Vec<_> = list(&report, "pairs").iter().filter(|pair| pair["state"] == "measured").collect();
    assert!(measured.len() == 6 && measured.iter().all(|pair| pair["ceiling_gbps"].is_f64()), "{report:#}");
    let differs = list(&report, "findings").iter().find(|finding| finding["id"] == "hosts-differ").unwrap();
    assert!(
        differs["summary"].as_str().unwrap().ends_with(":2 on rail mlx5_bond_0/1 differs from the rest"),
        "{differs}"
    );
}

#[test]
fn what_cannot_be_a_fleet_is_bad_usage() {
    let _machine = together();
    let ranks = [("RANK", "0"), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "127.0.0.1"), ("RDMAKIT_KEY", "")];
    for (words, variables, why) in [
        ("", 0, "srun"),
        ("", 2, "--coordinator"),
        ("", 4, "need a key"),
        ("--hosts n[1-99999999999] --ssh", 0, "at most 16384"),
        ("--hosts a,b", 0, "--ssh"),
        ("--open --html /nowhere/page.html", 3, "no folder"),
        ("--open --csv", 3, "name a file"),
        ("--csv node2", 0, "ends in .csv"),
    ] {
        let mut command = rdmakit(&format!("mesh --json {words}"));
        let report =
            run(command.env_clear().envs(ranks[..variables].iter().copied())).reports(2, Some("bad-usage"));
        assert!(report["findings"][0]["summary"].as_str().unwrap().contains(why), "{report:#}");
    }
}
