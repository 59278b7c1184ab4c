//! `mesh` with its ranks on loopback. `cargo xtask mesh` has real launchers.

#[expect(dead_code, reason = "tests/cli uses the rest")]
#[path = "cli/harness.rs"]
mod harness;

use harness::*;
use nix::sys::signal::Signal;
use rdmakit_test_adapter::{Adapter, Profile, free_port};
use serde_json::Value;
use std::fs::DirEntry;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use tempfile::{NamedTempFile, TempDir};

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
fn efa_hosts_are_measured_with_the_operation_that_each_pair_has() {
    let (_machine, efa) = (together(), Adapter::new(&Profile::EFA));
    let hosts = [efa.clone(), efa.clone().host(2), efa.host(3).set("efa-rdma", "none")];
    let commands = hosts.iter().map(|host| on(host, "mesh -D 20ms --min-gbps 0.001 --retests 0 --json"));
    let report = launch(3, commands)[0].json();
    assert_eq!(list(&report, "pairs").iter().filter(|pair| pair["gbps"].as_f64() > Some(0.0)).count(), 6);
    assert!(list(&report, "findings").iter().all(|finding| finding["severity"] != "error"), "{report:#}");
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
        ("--hosts me@a,b", 0, "--ssh"),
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

/// Starts four ranks for a long run, and returns once pairs are being tested. Ranks 1 to 3 call `called`.
fn long_run(port: u16, called: u16) -> Vec<Running> {
    let start_rank = |rank: u16| {
        let port = if rank == 0 { port } else { called };
        let mut command = rdmakit(&format!("mesh -d soft -D 300ms --json --coordinator 127.0.0.1:{port}"));
        start(command.env("RANK", rank.to_string()).env("WORLD_SIZE", "4"))
    };
    let ranks: Vec<_> = (0..4).map(start_rank).collect();
    let threads = || std::fs::read_dir(format!("/proc/{}/task", ranks[3].child.id())).unwrap().flatten();
    let is_at_work =
        |thread: DirEntry| std::fs::read(thread.path().join("comm")).is_ok_and(|n| n == b"agent\n");
    eventually("the first test", || threads().any(is_at_work).then_some(()));
    ranks
}

#[track_caller]
fn assert_only_finding(coordinator: Running, id: &str) -> Value {
    let report = coordinator.wait().reports(3, Some(id));
    assert_eq!((list(&report, "findings").len(), culprits(&report)), (1, vec![]), "{report:#}");
    report
}

/// Longer than a rank waits for a silent coordinator.
const OUTAGE: Duration = Duration::from_secs(5);

#[test]
fn a_frozen_coordinator_blames_nobody() {
    let _machine = together();
    let port = free_port().unwrap();
    let mut ranks = long_run(port, port);
    ranks[0].signal(Signal::SIGSTOP);
    std::thread::sleep(OUTAGE);
    ranks[0].signal(Signal::SIGCONT);
    let report = assert_only_finding(ranks.remove(0), "coordinator-lost");
    let lost: Vec<_> = list(&report, "hosts").iter().map(|host| &host["lost"]).collect();
    assert_eq!(lost, [false; 4], "{report:#}");
}

#[test]
fn a_coordinator_that_is_cut_off_blames_nobody() {
    let _machine = together();
    let (relay, port) = (TcpListener::bind("127.0.0.1:0").unwrap(), free_port().unwrap());
    let (called, cut) = (relay.local_addr().unwrap().port(), Arc::new(AtomicBool::new(false)));
    let is_cut = Arc::clone(&cut);
    std::thread::spawn(move || {
        for near in relay.incoming().flatten() {
            let Ok(far) = TcpStream::connect(("127.0.0.1", port)) else { continue };
            for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                let (is_cut, mut chunk) = (Arc::clone(&is_cut), [0; 4096]);
                std::thread::spawn(move || {
                    while let Ok(count @ 1..) = from.read(&mut chunk) {
                        if !is_cut.load(Ordering::Relaxed) && to.write_all(&chunk[..count]).is_err() {
                            break;
                        }
                    }
                    // A dead link does not pass on the other end's hanging up either.
                    std::thread::sleep(OUTAGE);
                });
            }
        }
    });
    let mut ranks = long_run(port, called);
    cut.store(true, Ordering::Relaxed);
    assert_only_finding(ranks.remove(0), "coordinator-lost");
}

#[test]
fn hosts_that_all_hang_up_within_a_moment_are_no_culprits() {
    let _machine = together();
    let port = free_port().unwrap();
    let mut ranks = long_run(port, port);
    while ranks.len() > 1 {
        drop(ranks.pop());
        std::thread::sleep(Duration::from_millis(50));
    }
    assert_only_finding(ranks.remove(0), "coordinator-lost");
}

#[test]
fn a_frozen_rank_is_still_a_culprit() {
    let _machine = together();
    let port = free_port().unwrap();
    let mut ranks = long_run(port, port);
    ranks[2].signal(Signal::SIGSTOP);
    assert_eq!(culprits(&ranks.remove(0).wait().reports(3, Some("peer-lost"))), [("2", "peer-lost")]);
}

/// `mesh --ssh` with a stand-in for ssh, for which every name leads to this machine.
fn over_ssh(prefix: &str, words: &str) -> (Running, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    // The files are made by a child, since a descriptor that another test's fork inherits would make them
    // unrunnable. They are open to all, as one test changes its user.
    let script = format!(
        r#"cp "$0" rdmakit; chmod 755 .
           echo '#!/bin/sh
           while [ "$1" != -- ]; do shift; done
           SSH_CONNECTION="127.0.0.1 1 127.0.0.1 22" exec $3' > ssh; chmod 755 ssh
           PATH=$PWD:$PATH exec {prefix} rdmakit mesh --ssh -d soft -D 20ms --json {words}"#
    );
    (start(Command::new("sh").args(["-c", &script, PROGRAM]).current_dir(&folder)), folder)
}

#[test]
fn a_coordinator_short_of_descriptors_or_threads_names_the_limit() {
    let _machine = together();
    // Root is not held to a limit on processes.
    let is_root = std::fs::metadata("/proc/self").unwrap().uid() == 0;
    let user = if is_root { "setpriv --reuid 64123 --regid 64123 --clear-groups" } else { "" };
    for (prefix, limit) in
        [("prlimit --nofile=48".into(), "ulimit -n"), (format!("{user} prlimit --nproc=32"), "ulimit -u")]
    {
        let (coordinator, _folder) = over_ssh(&prefix, "--hosts 'n[01-32]' --quick");
        let report = assert_only_finding(coordinator, "process-limit");
        assert!(report["findings"][0]["summary"].as_str().unwrap().contains(limit), "{report:#}");
        assert_eq!(list(&report, "hosts").len(), 32);
    }
    let mut rank_0 = with_descriptor_limit(64, "mesh -d soft --json --timeout 1 --coordinator 127.0.0.1");
    assert_only_finding(start(rank_0.env("RANK", "0").env("WORLD_SIZE", "32")), "process-limit");
}

#[test]
fn two_names_of_one_machine_are_no_plain_pass() {
    let _machine = together();
    let (coordinator, _folder) = over_ssh("", "--hosts n003,n03 --many-to-one N003");
    let report = coordinator.wait().json();
    let warning = list(&report, "findings").iter().find(|finding| finding["id"] == "same-machine");
    let summary = warning.unwrap_or_else(|| panic!("{report:#}"))["summary"].as_str().unwrap();
    assert!(summary.starts_with("n003 and n03 ") && report["verdict"] != "pass", "{report:#}");
    assert_eq!(report["many_to_one"][0]["to"], "n003", "{report:#}");
}

#[test]
fn a_host_file_gives_its_hosts_or_names_the_line() {
    let _machine = together();
    let with = |text: &str| {
        let mut file = NamedTempFile::new().unwrap();
        file.write_all(text.as_bytes()).unwrap();
        let (coordinator, _folder) = over_ssh("", &format!("--retests 0 --hostfile {:?}", file.path()));
        coordinator.wait()
    };
    for text in ["NODELIST\nn1\nn2\n", "n1:8\nn2:8\n", "n1 SLOTS=4\nn2 SLOTS=4\n"] {
        let report = with(text).json();
        let names: Vec<_> = list(&report, "hosts").iter().map(|host| &host["name"]).collect();
        assert_eq!(names, ["n1", "n2"], "{text:?}");
    }
    for text in ["n1 idle\nn2 alloc\n", "hostname,rack\nn1,r1\nn2,r1\n", "10.0.0.1 n1\n10.0.0.2 n2\n"] {
        let report = with(text).reports(2, Some("bad-usage"));
        assert!(report["findings"][0]["summary"].as_str().unwrap().contains("line 1:"), "{report:#}");
    }
}

#[test]
fn between_two_hosts_the_fix_is_that_of_the_cause() {
    let _machine = together();
    let first = Adapter::new(&Profile::CONNECTX_ROCE);
    let hosts = [first.clone(), first.host(2).port_down()];
    let report =
        launch(2, hosts.iter().map(|host| on(host, "mesh -D 20ms --json")))[0].reports(1, Some("port-down"));
    let (fix, subject) = (report["findings"][0]["fix"].as_str().unwrap(), &report["findings"][0]["subject"]);
    assert!(fix.contains("ip link set") && !fix.contains("filters"), "{fix}");
    assert!(
        subject["host"].as_str().unwrap().ends_with(":1") && subject["device"] == "mlx5_bond_0",
        "{subject}"
    );
}

#[test]
fn bonds_are_held_to_their_sum_and_a_host_with_fewer_members_is_named() {
    let _machine = alone();
    let bond = Adapter::new(&Profile::CONNECTX_ROCE).bond(2).delivers(10);
    let hosts = [bond.clone(), bond.clone().host(2), bond.host(3).bond(1)];
    let report = launch(3, hosts.iter().map(|host| on(host, "mesh -D 20ms --retests 0 --json")))[0].json();
    let ceilings = list(&report, "pairs").iter().map(|pair| pair["ceiling_gbps"].as_f64().unwrap());
    assert_eq!(ceilings.filter(|&ceiling| ceiling > 4.9).count(), 2, "{report:#}");
    assert!(report["findings"].to_string().contains("the number of links of"), "{report:#}");
}

#[test]
fn a_fleet_above_its_ceilings_is_no_pass() {
    let _machine = alone();
    let fast = Adapter::new(&Profile::CONNECTX_ROCE).delivers(125);
    let hosts = [fast.clone(), fast.host(2)];
    let ended = launch(2, hosts.iter().map(|host| on(host, "mesh --json")));
    assert_eq!(ended[0].reports(0, Some("speed-not-judged"))["verdict"], "warn");
}

#[test]
fn as_nccl_each_rank_chooses_by_its_own_settings() {
    let (_machine, first) = (together(), Adapter::new(&Profile::CONNECTX_ROCE).set("rails", 2));
    let rank = |host: u8| {
        let words = "mesh --as nccl -D 20ms --min-gbps 0.001 --json";
        let mut command = on(&first.clone().host(host), words);
        command.env("NCCL_IB_HCA", "mlx5_1").env("NCCL_IB_DISABLE", if host == 3 { "1" } else { "0" });
        command
    };
    let report = launch(4, (1..=4).map(rank))[0].json();
    assert_eq!(list(&report, "rails").iter().map(|rail| &rail["name"]).collect::<Vec<_>>(), ["mlx5_1/1"]);
    assert!(culprits(&report).contains(&("2", "socket-fallback")), "{report:#}");
    assert_eq!(report["selection"][0]["device"], "mlx5_1");
}

#[test]
fn as_ucx_a_port_that_the_settings_rule_out_is_an_error() {
    let (_machine, first) = (together(), Adapter::new(&Profile::CONNECTX_ROCE).set("rails", 2));
    let rank = |host: u8| {
        let mut command = on(&first.clone().host(host), "mesh --as ucx -D 20ms --min-gbps 0.001 --json");
        command.env("UCX_IB_ROCE_SUBNETS", "127.0.0.0/16");
        command
    };
    launch(2, (1..=2).map(rank))[0].reports(1, Some("gid-index-empty"));
}

#[test]
fn a_copy_that_outlasts_the_timeout_but_keeps_moving_blames_nobody() {
    let (_machine, folder) = (together(), tempfile::tempdir().unwrap());
    // This ssh passes on the first six megabytes at a megabyte a second.
    let script = r#"echo '#!/bin/sh
        while [ "$1" != -- ]; do shift; done
        export SSH_CONNECTION="127.0.0.1 1 127.0.0.1 22"
        { for _ in 1 2 3 4 5 6; do head -c 1000000; sleep 1; done; exec cat; } | sh -c "$3" | cat' > ssh
        chmod 755 ssh
        PATH=$PWD:$PATH exec "$0" mesh n1 n2 --ssh --copy --timeout 4 -d soft -D 20ms --retests 0 --json"#;
    let report = run(Command::new("sh").args(["-c", script, PROGRAM]).current_dir(&folder)).json();
    assert!(!has_finding(&report, "ssh-failed") && list(&report, "pairs").len() == 2, "{report:#}");
}

#[test]
fn thirty_two_logins_fit_in_96_descriptors() {
    let _machine = together();
    let words = "--hosts 'n[01-32]' --quick --parallel 4 --retests 0";
    let (coordinator, _folder) = over_ssh("prlimit --nofile=96", words);
    let report = coordinator.wait().json();
    let measured = list(&report, "pairs").iter().filter(|pair| pair["state"] == "measured").count();
    assert!(measured >= 4 * 32 && culprits(&report).is_empty(), "{:#}", report["findings"]);
}

#[test]
fn running_servers_take_part_and_a_host_without_one_is_no_culprit() {
    let _machine = together();
    let port = free_port().unwrap();
    let server = |host: u8| {
        let mut server = start(&mut rdmakit(&format!("serve --bind 127.0.0.{host} -p {port}")));
        server.port();
        server
    };
    let _servers = [1, 2, 3].map(server);
    // The servers are as good as new after a run.
    for (hosts, is_whole) in [("127.0.0.[1-4]", false), ("127.0.0.[1-3]", true)] {
        let words = format!("mesh --hosts {hosts} -p {port} -d soft -D 20ms --retests 0 --json");
        let report = run(&mut rdmakit(&words)).json();
        let measured = list(&report, "pairs").iter().filter(|pair| pair["state"] == "measured").count();
        let seen = (measured, culprits(&report), has_finding(&report, "control-channel-blocked"));
        assert_eq!(seen, (6, vec![], !is_whole), "{report:#}");
    }
    let mut stranger = rdmakit(&format!("mesh --hosts 127.0.0.[1-3] -p {port} -d soft --json"));
    run(stranger.env("RDMAKIT_KEY", KEY.replace("-01", "-10"))).reports(3, Some("wrong-key"));
}

/// Starts eight pods of an Indexed Job for a long run, and returns once one whose port is down is a culprit.
fn long_run_with_a_dead_port() -> Vec<Running> {
    let (port, first) = (free_port().unwrap(), Adapter::new(&Profile::CONNECTX_ROCE));
    let start_pod = |index: u8| {
        let host = first.clone().host(index + 1);
        let host = if index == 5 { host.port_down() } else { host };
        let mut command = on(&host, &format!("mesh -D 50ms --json --coordinator 127.0.0.1:{port}"));
        command.env("JOB_COMPLETION_INDEX", index.to_string()).env("NODE_NAME", format!("node{index}"));
        start(command.env("WORLD_SIZE", "8"))
    };
    let mut pods: Vec<_> = (0..8).map(start_pod).collect();
    assert!(pods[0].await_line("testing 8 hosts on 1 rail: ").contains("which take about"));
    pods[0].await_line(r#""culprits":[{"host":"node5""#);
    pods
}

#[test]
fn sigterm_gives_the_culprits_so_far() {
    let _machine = together();
    let report = long_run_with_a_dead_port().remove(0).stop().reports(1, Some("port-down"));
    assert!(culprits(&report).contains(&("node5", "port-down")), "{report:#}");
    assert!(has_finding(&report, "interrupted") && list(&report, "pairs").len() < 42, "{report:#}");
}

#[test]
fn ranks_that_get_the_signal_before_rank_0_are_no_culprits() {
    let _machine = together();
    let mut pods = long_run_with_a_dead_port();
    pods.drain(4..).for_each(|pod| drop(pod.stop()));
    let report = pods.remove(0).stop().reports(1, Some("port-down"));
    assert!(culprits(&report).contains(&("node5", "port-down")), "{report:#}");
    assert!(!has_finding(&report, "peer-lost"), "{report:#}");
}

#[test]
fn a_pair_costs_three_messages_to_the_coordinator() {
    const PREAMBLE: usize = 10;
    const HEARTBEAT: usize = 17;
    let (_machine, adapter) = (alone(), Adapter::new(&Profile::CONNECTX_ROCE));
    for device in ["soft", "mlx5_bond_0"] {
        let (relay, port) = (TcpListener::bind("127.0.0.1:0").unwrap(), free_port().unwrap());
        let called = relay.local_addr().unwrap().port();
        let counter = std::thread::spawn(move || {
            let (mut near, _) = relay.accept().unwrap();
            let mut far = eventually("rank 0", || TcpStream::connect(("127.0.0.1", port)).ok());
            let (mut from, mut to) = (far.try_clone().unwrap(), near.try_clone().unwrap());
            std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            let mut pass_on = |len: usize| {
                let mut bytes = vec![0; len];
                near.read_exact(&mut bytes).and_then(|()| far.write_all(&bytes)).ok().map(|()| bytes)
            };
            pass_on(PREAMBLE).unwrap();
            let frames = std::iter::from_fn(|| {
                let len = u16::from_be_bytes(pass_on(2)?.try_into().unwrap());
                pass_on(len.into())
            });
            frames.filter(|frame| frame.len() > HEARTBEAT).count()
        });
        let ranks = [(1, port), (2, called)].map(|(host, port)| {
            let words = format!("mesh -d {device} -D 20ms --retests 0 --json --coordinator 127.0.0.1:{port}");
            let mut command = on(&adapter.clone().host(host), &words);
            start(command.env("RANK", (host - 1).to_string()).env("WORLD_SIZE", "2"))
        });
        let [report, _] = ranks.map(Running::wait);
        assert_eq!(list(&report.json(), "pairs")[0]["state"], "measured", "{report:#?}");
        // Rank 1 joins with a handshake, a greeting and its ports. As the pair's server it then only accepts
        // the channel, and the other two messages are rank 0's.
        assert_eq!(counter.join().unwrap(), 3 + 1, "{device}");
    }
}

#[test]
fn a_run_whose_rank_0_was_killed_can_be_shown() {
    let _machine = together();
    let mut pods = long_run_with_a_dead_port();
    pods[0].signal(Signal::SIGKILL);
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(pods.remove(0).wait().stdout.as_bytes()).unwrap();
    let shown = run(rdmakit("report").arg(file.path()));
    let expected = ["culprit node5: port-down", "directed pairs tested", "was cut short", "FAIL"];
    assert!(shown.status == Some(0) && expected.iter().all(|text| shown.stdout.contains(text)), "{shown:#?}");
    assert!(pods.into_iter().all(|pod| pod.wait().status == Some(3)));
}

#[test]
fn the_rails_of_a_host_run_at_once() {
    let (_machine, first) = (together(), Adapter::new(&Profile::CONNECTX_ROCE).set("rails", 4));
    let words = "mesh -D 20ms --parallel 4 --retests 0 --json";
    let ended = launch(2, [first.clone(), first.host(2)].iter().map(|host| on(host, words)));
    assert!(ended[0].stderr.starts_with("testing 2 hosts on 4 rails: 1 round"), "{ended:#?}");
    let report = ended[0].json();
    assert_eq!(list(&report, "pairs").iter().filter(|pair| pair["state"] == "measured").count(), 8);
}
