//! Tests on the real libibverbs and mlx5 provider, over a simulated ConnectX. The provider builds its own
//! work queue entries and parses its own completions, which no stand-in for libibverbs can check.
//!
//! The simulator is only as fast as this machine, so no test here judges a speed.

mod host;
pub mod simulator;

use crate::harness::*;
use rdmakit_test_adapter::free_port;
use serde_json::Value;
use simulator::{Fabric, Link};

/// Runs each line as a client on host 1 against one server on host 2, and hands its outcome to `expect`.
fn against_a_server(link: Link, lines: &[String], expect: impl Fn(&str, Ended)) {
    let _machine = together();
    let Some(fabric) = Fabric::new(link) else { return };
    let (server, host) = serve(fabric.on(2, 1, "serve"), "127.0.0.2");
    for line in lines {
        expect(line, run(&mut fabric.on(1, 1, &format!("{line} --json {host}"))));
    }
    assert_eq!(server.stop().status, Some(0));
}

fn assert_on_mlx5(report: &Value) {
    let path = &report["path"];
    assert_eq!([&path["local"]["device"], &path["remote"]["device"]], ["mlx5_0"; 2], "{report}");
}

/// Asserts that each of the 64 messages of each queue pair and direction arrived.
fn carries_everything(line: &str, ended: Ended) {
    let report = ended.passes();
    assert_on_mlx5(&report);
    let result = &results(&report)[0];
    let streams = result["qps"].as_u64().unwrap() * if result["direction"] == "both" { 2 } else { 1 };
    assert_eq!(result["messages"], 64 * streams, "{line}: {report}");
}

fn for_every_op(commands: &[&str]) -> Vec<String> {
    commands.iter().flat_map(|command| OPS.map(|op| format!("{command} --op {op} -n 64"))).collect()
}

#[test]
fn bw_carries_every_operation() {
    against_a_server(Link::Roce, &for_every_op(&["bw -b --verify", "bw -e"]), carries_everything);
}

#[test]
fn lat_carries_every_operation() {
    against_a_server(Link::Roce, &for_every_op(&["lat --verify"]), carries_everything);
}

#[test]
fn post_lists_carry_every_operation() {
    let mut lines = for_every_op(&["bw -q 2 -l 8 -t 16"]);
    lines.retain(|line| !line.contains("channel"));
    // Inline requests take several blocks each, and so wrap around the end of the send queue.
    lines.push("bw --op send -l 8 -t 16 -s 200 -I 200 -n 64".into());
    against_a_server(Link::Roce, &lines, carries_everything);
}

#[test]
fn uc_and_ud_lose_nothing() {
    let lines = [
        "bw -c uc --op send",
        "bw -c uc --op write-imm -l 8",
        "bw -c ud --op send -s 2K -l 8",
        "lat -c uc --op write",
        "lat -c ud --op send",
    ];
    against_a_server(Link::Roce, &lines.map(|line| format!("{line} -n 64")), carries_everything);
}

#[test]
fn check_measures_everything_on_roce_and_infiniband() {
    for link in [Link::Roce, Link::Infiniband] {
        against_a_server(link, &["check".into()], |_, ended| assert_on_mlx5(&ended.checks_at_any_speed()));
    }
}

#[test]
fn a_dead_rail_of_five_is_named() {
    let _machine = together();
    let id = "rails-not-connected";
    for link in [Link::Roce, Link::Infiniband] {
        let Some(fabric) = Fabric::new(link) else { return };
        let on = |host, words: &str| {
            let mut command = fabric.on(host, 5, words);
            command.env("SIM_DEAD_RAIL", "3");
            command
        };
        let (server, host) = serve(on(2, "serve"), "127.99.0.2");
        let report = run(&mut on(1, &format!("ping -c 3 --json {host}"))).reports(1, Some(id));
        assert_eq!(crate::rails::rails(&report), format!("mlx5_0 mlx5_1 mlx5_2 mlx5_3:{id} mlx5_4"));
        assert_eq!(crate::rails::errors(&report), [format!("{id} path mlx5_3")]);
        assert_eq!(server.stop().status, Some(0));
    }
}

#[test]
fn the_channel_delivers_a_stream_unchanged() {
    let _machine = together();
    let Some(fabric) = Fabric::new(Link::Roce) else { return };
    let data: Vec<_> = (0..1_000_003u32).flat_map(u32::to_le_bytes).collect();
    let [input, output] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&input, &data).unwrap();
    let mut command = fabric.on(2, 1, "pipe --listen -p 0 --bind 127.0.0.2");
    let mut listener = start_with_output(&mut command, Some(output.reopen().unwrap().into()));
    let mut sender = fabric.on(1, 1, &format!("pipe 127.0.0.2:{} --json", listener.port()));
    assert_on_mlx5(&run(sender.stdin(input.reopen().unwrap())).passes());
    assert_eq!(listener.wait().status, Some(0));
    assert!(std::fs::read(output).unwrap() == data);
}

#[test]
fn mesh_names_the_one_of_two_hosts_that_lacks_a_rail() {
    let _machine = together();
    let Some(fabric) = Fabric::new(Link::Roce) else { return };
    for lacking in [0, 1] {
        let words = format!("mesh --strict -D 20ms --json --coordinator 127.0.0.1:{}", free_port().unwrap());
        let ranks = [0, 1].map(|rank| {
            let mut command = fabric.on(rank + 1, if rank == lacking { 1 } else { 2 }, &words);
            start(command.env("RANK", rank.to_string()).env("WORLD_SIZE", "2"))
        });
        let [coordinator, _] = ranks.map(Running::wait);
        let report = coordinator.json();
        let culprits = report["culprits"].as_array().unwrap().iter();
        let missing: Vec<_> = culprits.filter(|culprit| culprit["finding"] == "rail-missing").collect();
        let is_lacking = |host: &Value| host.as_str().unwrap().ends_with(&format!(":{lacking}"));
        assert!(matches!(missing[..], [culprit] if is_lacking(&culprit["host"])), "{report:#}");
        assert_eq!(coordinator.status, Some(1), "{report:#}");
    }
}
