//! Tests of the perftest and pingpong commands: against the stock tools, and against themselves on soft.

use crate::harness::*;
use nix::sys::signal::Signal;
use rdmakit_test_adapter::{Adapter, Process, Profile, free_port};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

pub fn listening(mut command: Command, port: u16) -> Running {
    let mut server = start(command.args(["-p", &port.to_string()]));
    let local = format!(":{port:04X} 0");
    eventually("a listener", || {
        let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(std::fs::read_to_string);
        let listens = tables
            .iter()
            .flatten()
            .flat_map(|table| table.lines())
            .any(|line| line.contains(&local) && line.contains(" 0A "));
        (listens || server.child.try_wait().unwrap().is_some()).then_some(())
    });
    server
}

/// Runs a client's and a server's command line against each other on soft. Returns the client first.
pub fn on_soft(client: &str, server: &str) -> [Ended; 2] {
    let port = free_port().unwrap();
    let server = listening(rdmakit(&format!("{server} -d soft")), port);
    [run(&mut rdmakit(&format!("{client} -d soft -p {port} 127.0.0.1"))), server.wait()]
}

pub fn rows(text: &str) -> Vec<Vec<f64>> {
    let numbers =
        |line: &str| line.split_whitespace().map(|word| word.parse().ok()).collect::<Option<Vec<f64>>>();
    text.lines().filter_map(numbers).filter(|row| !row.is_empty()).collect()
}

/// Each line's words, without what differs from one run or library to the next.
fn outline(text: &str) -> Vec<String> {
    let word = |word: &str| {
        if word.contains(|c: char| c.is_ascii_digit()) || ["ON", "OFF"].contains(&word) {
            "_".into()
        } else {
            word.to_owned()
        }
    };
    let notices = ["WARNING", "Post List requested", "Disabling"];
    let lines = text.lines().filter(|line| !notices.iter().any(|notice| line.contains(notice)));
    lines.map(|line| line.split_whitespace().map(word).collect::<Vec<String>>().join(" ")).collect()
}

/// Runs `line` with rdmakit in each role, and compares what it prints with what the original does there.
pub fn matches_stock(profile: &Profile, line: &str) {
    let program = line.split(' ').next().unwrap();
    if !std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .any(|dir| dir.join(program).exists())
    {
        return skip(&format!("`{line}` needs {program}"));
    }
    let (here, port) = (Adapter::new(profile), free_port().unwrap());
    let there = here.clone().host(2);
    let stock = |adapter: &Adapter, rest: &str| {
        Process::start(
            adapter.command(program).args(format!("{line} -p {port} {rest}").split_whitespace().skip(1)),
        )
        .unwrap()
    };
    let mut stock_server = stock(&there, "");
    stock_server.await_listener(port).unwrap();
    let client = run(&mut on(&here, &format!("{line} -p {port} 127.0.0.2")));
    assert_eq!(client.status, Some(0), "{line}: {client:#?}");
    let stock_server = stock_server.wait().unwrap();
    let server = listening(on(&there, line), port);
    let stock_client = stock(&here, "127.0.0.2").wait().unwrap();
    for (ours, theirs) in [(client, stock_client), (server.wait(), stock_server)] {
        assert!(ours.status == Some(0) && theirs.status.success(), "{line}: {ours:#?} {theirs:#?}");
        // A busy machine spoils the original's calibration, and its figures then read `inf`.
        let theirs = theirs.stdout.replace("-nan", "0").replace("nan", "0").replace("inf", "0");
        assert_eq!(outline(&ours.stdout), outline(&theirs), "{line}");
        assert!(rows(&ours.stdout).iter().all(|row| row[1] > 0.0), "{line}: {ours:#?}");
    }
}

#[test]
fn bandwidth_commands_talk_to_the_originals_and_print_as_they_do() {
    let _machine = together();
    for line in
        ["ib_write_bw -q 2", "ib_read_bw -b --report-both", "ib_send_bw -e", "ib_atomic_bw -A CMP_AND_SWAP"]
    {
        matches_stock(&Profile::CONNECTX_ROCE, &format!("{line} -F -n 50"));
    }
    matches_stock(&Profile::CONNECTX_IB, "ib_send_bw -d mlx5_1 -b -s 64 -F -n 50");
}

#[test]
fn latency_commands_talk_to_the_originals_and_print_as_they_do() {
    let _machine = together();
    for command in ["ib_write_lat", "ib_read_lat", "ib_send_lat", "ib_atomic_lat"] {
        matches_stock(&Profile::CONNECTX_ROCE, &format!("{command} -F -n 20"));
    }
}

#[test]
fn the_pingpong_takes_each_of_the_originals_flags() {
    let _machine = together();
    for flags in ["-c -s 9000 -e", "-c -N -o", "-t", "-c -j"] {
        matches_stock(&Profile::CONNECTX_ROCE, &format!("ibv_rc_pingpong -g 5 -n 20 {flags}"));
    }
    for flag in ["-o", "-O", "-j", "-t", "-N"] {
        let [client, _] = on_soft(&format!("ibv_rc_pingpong {flag}"), "ibv_rc_pingpong");
        assert!(client.status == Some(1) && client.stderr.contains("unsupported"), "{client:#?}");
    }
}

#[test]
fn sweeps_and_timed_runs_work_on_soft() {
    let _machine = together();
    for (line, count) in [
        ("ib_send_bw -a -b -n 5", 23),
        ("ib_write_lat -a -n 5", 23),
        ("ib_write_bw --write_with_imm --reversed -l 5 -n 20", 1),
        ("ib_send_bw -D 1 --cpu_util", 1),
        ("ib_send_lat -D 1", 1),
    ] {
        for end in on_soft(line, line) {
            let rows = rows(&end.stdout);
            assert!(end.status == Some(0) && rows.len() == count, "{line}: {end:#?}");
            assert!(rows[count - 1][3] > 0.0, "{line}: {end:#?}");
        }
    }
}

#[test]
fn one_figure_the_json_file_and_a_rate_limit_agree() {
    let (_machine, file) = (together(), tempfile::NamedTempFile::new().unwrap());
    let line = "ib_write_bw -n 50 --report_gbits --output=bandwidth";
    let limited = format!("{line} --rate_limit 0.1 --out_json --out_json_file {}", file.path().display());
    let [client, server] = on_soft(&limited, line);
    let figure: f64 = client.stdout.trim().parse().unwrap();
    let json: serde_json::Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    assert!(figure > 0.0 && figure <= 0.1 && json["results"]["bw_avg"] == figure, "{client:#?} {json}");
    assert_eq!(server.stdout, client.stdout);
}

#[test]
fn options_that_differ_are_named() {
    let _machine = together();
    for (client, server, said) in [
        ("ib_write_bw -q 3", "ib_write_bw", "-q (here 1, there more)"),
        ("ib_write_bw", "ib_write_bw -q 2", "-q (here 2, there 1)"),
        ("ib_send_bw -n 10", "ib_send_bw -n 20", "only 10 of 20 messages"),
        ("ib_write_bw -s 1M", "ib_write_bw -s 64", "different sizes"),
    ] {
        let ends = on_soft(client, server);
        assert!(ends.iter().any(|end| end.status != Some(0) && end.stderr.contains(said)), "{ends:#?}");
    }
}

#[test]
fn what_is_not_built_is_refused_by_name_in_one_line() {
    for flag in ["-c XRC", "--use_neuron", "-O", "--mmap"] {
        let ended = run(&mut rdmakit(&format!("ib_write_bw {flag}")));
        assert!(
            ended.status == Some(1) && ended.stderr.contains(flag) && ended.stderr.lines().count() == 1,
            "{ended:#?}"
        );
    }
}

#[test]
fn a_silent_peer_ends_in_a_time_out() {
    let (mut command, port) = (rdmakit("ib_read_bw -d soft"), free_port().unwrap());
    command.env("RDMAKIT_PEER_TIMEOUT", "200ms");
    let server = listening(command, port);
    let _silent = TcpStream::connect(("127.0.0.1", port)).unwrap();
    let ended = server.wait();
    assert!(ended.status == Some(1) && ended.stderr.contains("silent"), "{ended:#?}");
}

#[test]
fn a_newer_client_gets_its_version_back_and_a_block_of_its_length() {
    let port = free_port().unwrap();
    let server = listening(rdmakit("ib_read_bw -d soft"), port);
    let mut client = TcpStream::connect(("127.0.0.1", port)).unwrap();
    client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let mut exchange = |ours: &[u8]| {
        let mut theirs = ours.to_vec();
        client.write_all(ours).and_then(|()| client.read_exact(&mut theirs)).map(|()| theirs).unwrap()
    };
    assert!(exchange(b"6.29\0\0\0\0\0\0\0\0\0\0\0\0").starts_with(b"6.29\0"));
    for step in [&4096u32.to_be_bytes()[..], &64u32.to_be_bytes(), b"3\0"] {
        exchange(step);
    }
    assert_eq!(exchange(&[0; 312])[8..12], [0, 0, 0, 4]);
    assert!(server.wait().stderr.contains("-n (here 1000, there 0)"));
}

#[test]
fn an_endless_run_ends_in_good_order_on_ctrl_c() {
    let (_machine, port, line) =
        (together(), free_port().unwrap(), "ib_write_bw -d soft --run_infinitely -D 1");
    let server = listening(rdmakit(line), port);
    let mut client = start(&mut rdmakit(&format!("{line} -p {port} 127.0.0.1")));
    client.await_line("\n 65536 ");
    client.signal(Signal::SIGINT);
    assert_eq!([client.wait().status, server.wait().status], [Some(0); 2]);
}

#[test]
fn links_run_their_commands_and_replace_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let link = || run(Command::new(PROGRAM).arg("link").arg(dir.path())).status;
    assert_eq!([link(), link()], [Some(0); 2]);
    let path = dir.path().join("ib_send_lat");
    assert!(run(Command::new(&path).arg("-h")).stdout.contains("ib_send_lat HOST"));
    std::fs::remove_file(&path).and_then(|()| std::fs::write(&path, "theirs")).unwrap();
    assert_eq!((link(), std::fs::read_to_string(&path).unwrap()), (Some(2), "theirs".into()));
}

#[test]
fn a_native_run_keeps_below_its_rate_limit() {
    let _machine = together();
    let report = run(&mut rdmakit("bw -d soft -n 50 -q 2 --rate-limit 0.2 --flow-label 9 --json")).passes();
    assert!(report["results"][0]["gbps"].as_f64().is_some_and(|gbps| gbps > 0.0 && gbps <= 0.2), "{report}");
}
