//! Tests of `watch` on a tree whose files change under it, and of its listener for metrics.

use crate::tree::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

/// The longest wait for anything. A passing test never reaches it.
pub const TIMEOUT: Duration = Duration::from_secs(60);

struct Watch {
    child: Child,
    lines: Receiver<String>,
    /// Each start and end so far, as `+ID DEVICE` or `-ID DEVICE`.
    changes: Vec<String>,
    highest_gbps: f64,
}

impl Watch {
    fn start(tree: &Tree, words: &str) -> Self {
        let mut command = tree.command(format!("watch --json --interval 20ms {words}").trim());
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (stdout, (sender, lines)) = (BufReader::new(child.stdout.take().unwrap()), mpsc::channel());
        std::thread::spawn(move || stdout.lines().try_for_each(|line| sender.send(line.unwrap())));
        let mut watch = Self { child, lines, changes: Vec::new(), highest_gbps: 0.0 };
        watch.next();
        watch
    }

    fn next(&mut self) -> Value {
        let line: Value = serde_json::from_str(&self.lines.recv_timeout(TIMEOUT).unwrap()).unwrap();
        for (sign, field) in [('+', "findings"), ('-', "ended")] {
            let change =
                |one: &Value| format!("{sign}{} {}", one["id"], one["subject"]["device"]).replace('"', "");
            self.changes.extend(line[field].as_array().into_iter().flatten().map(change));
        }
        let rates = line["ports"].as_array().unwrap().iter().filter_map(|port| port["tx_gbps"].as_f64());
        self.highest_gbps = rates.fold(self.highest_gbps, f64::max);
        line
    }

    /// Reads on until `count` samples have begun after this call, and returns the last.
    fn after(&mut self, count: usize) -> Value {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        while self.next()["time"].as_f64().unwrap() < now {}
        (1..count).for_each(|_| drop(self.next()));
        self.next()
    }

    #[track_caller]
    fn shows(&mut self, samples: usize, expected: &[&str]) -> Value {
        let last = self.after(samples);
        assert_eq!(std::mem::take(&mut self.changes), expected, "{last}");
        last
    }

    fn address(&mut self) -> String {
        let mut line = String::new();
        BufReader::new(self.child.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        line.trim().strip_prefix("listening on ").unwrap().into()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

fn counted(tree: &Tree, port: &str) {
    let counts = [
        ("counters/port_xmit_data", "1000000"),
        ("counters/port_rcv_data", "4294967295"),
        ("counters/symbol_error", "65535"),
        ("counters/link_downed", "17"),
        ("hw_counters/packet_seq_err", "123456"),
    ];
    tree.set(port, &counts);
}

pub fn two_ports() -> Tree {
    let tree = Tree::infiniband(2);
    counted(&tree, PORT);
    tree
}

#[test]
fn old_counts_resets_and_damaged_files_give_no_rate_and_no_alarm() {
    let tree = two_ports();
    let mut watch = Watch::start(&tree, "");
    let port = &watch.shows(1, &[])["ports"][0];
    assert_eq!((&port["tx_gbps"], &port["rx_gbps"]), (&json!(0.0), &json!(null)));
    assert_eq!(
        (&port["state"], &port["saturated"]),
        (&json!("active"), &json!(["port_rcv_data", "symbol_error"]))
    );
    let files =
        ["counters/port_xmit_data", "hw_counters/packet_seq_err", "counters/link_downed", "state", "rate"];
    for file in files.map(|file| format!("{PORT}/{file}")) {
        let whole = std::fs::read(tree.path(&file)).unwrap();
        for damaged in [&whole[..1], b"", b"0\n", b"N/A (no PMA)\n", b"\xff-1"] {
            tree.write(&file, damaged);
            watch.shows(1, &[]);
            tree.write(&file, &whole);
            watch.shows(1, &[]);
        }
        nix::unistd::mkfifo(&tree.remove(&file).path(&file), nix::sys::stat::Mode::S_IRWXU).unwrap();
        watch.shows(1, &[]);
        tree.remove(&file).write(&file, whole);
    }
    tree.set(PORT, &[("counters/port_xmit_data", "9000000000000000")]);
    watch.shows(2, &[]);
    assert_eq!(watch.highest_gbps, 0.0);
}

#[test]
fn a_rate_is_four_bytes_a_word_over_the_time_between_samples() {
    let tree = two_ports();
    let mut command = tree.command("watch --json --interval 1s --count 2");
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut next = || serde_json::from_str::<Value>(&lines.next().unwrap().unwrap()).unwrap();
    let first = next();
    tree.set(PORT, &[("counters/port_xmit_data", "1251000000")]);
    let second = next();
    let seconds = second["time"].as_f64().unwrap() - first["time"].as_f64().unwrap();
    let gigabits = second["ports"][0]["tx_gbps"].as_f64().unwrap() * seconds;
    assert!((30.0..50.0).contains(&gigabits), "40 Gb were sent: {second}");
    assert!(lines.next().is_none() && child.wait().unwrap().success());
}

#[test]
fn a_finding_is_reported_when_it_starts_and_when_it_ends() {
    let tree = two_ports();
    let mut watch = Watch::start(&tree, "");
    for (file, value, id) in [
        ("counters/link_downed", "18", "link-flap-errors"),
        ("hw_counters/packet_seq_err", "123999", "lossy-fabric"),
    ] {
        tree.set(PORT, &[(file, value)]);
        watch.shows(8, &[&format!("+{id} mlx5_0"), &format!("-{id} mlx5_0")]);
    }
    for (file, bad, good, id) in [
        ("state", "1: DOWN", "4: ACTIVE", "port-down"),
        ("state", "2: INIT", "4: ACTIVE", "no-subnet-manager"),
        ("rate", "25 Gb/sec (1X EDR)", "100 Gb/sec (4X EDR)", "link-rate-low"),
    ] {
        tree.set(PORT, &[(file, bad)]);
        watch.shows(1, &[&format!("+{id} mlx5_0")]);
        watch.shows(8, &[]);
        tree.set(PORT, &[(file, good)]);
        watch.shows(1, &[&format!("-{id} mlx5_0")]);
    }
}

#[test]
fn a_flap_between_two_samples_is_seen_on_a_device_without_standard_counters() {
    let tree = Tree::roce();
    tree.set(PORT, &[("hw_counters/link_downed", "0")]);
    let mut watch = Watch::start(&tree, "");
    tree.set(PORT, &[("hw_counters/link_downed", "1")]);
    watch.shows(8, &["+link-flap-errors mlx5_0", "-link-flap-errors mlx5_0"]);
}

#[test]
fn a_bond_is_degraded_for_as_long_as_a_member_has_no_link() {
    let (tree, status) = (Tree::roce(), "sys/class/net/v1/bonding_slave/mii_status");
    tree.write("sys/class/net/eth0/bonding/slaves", "v0 v1").write(status, "down");
    let mut watch = Watch::start(&tree, "");
    watch.shows(8, &["+bond-degraded mlx5_0"]);
    tree.write(status, "up");
    watch.shows(1, &["-bond-degraded mlx5_0"]);
}

#[test]
fn a_named_port_must_be_there_and_up_from_the_start() {
    let tree = two_ports();
    tree.set(PORT, &[("state", "1: DOWN")]);
    let status = |devices| {
        let output = tree.command(&format!("watch --interval 1ms -c 2 -d {devices}")).output().unwrap();
        output.status.code().unwrap()
    };
    assert_eq!(["mlx5_1", "mlx5_[0-1]"].map(status), [0, 1]);
    assert_ne!(status("mlx5_1:2"), 0);
}

#[test]
fn ports_come_and_go() {
    let tree = two_ports();
    let mut watch = Watch::start(&tree, "");
    counted(&tree, &tree.add_device(2, "InfiniBand"));
    assert_eq!(watch.shows(2, &[])["ports"][2]["device"], "mlx5_2");
    let [old, new] = ["mlx5_2", "ibp3s0"].map(|name| tree.path(&format!("sys/class/infiniband/{name}")));
    std::fs::rename(old, new).unwrap();
    assert_eq!(watch.shows(3, &[])["ports"][0]["device"], "ibp3s0");
    tree.remove(DEVICE);
    assert_eq!(watch.shows(2, &["+adapter-fault mlx5_0"])["ports"].as_array().unwrap().len(), 2);
    tree.set(
        &format!("{CARD}/infiniband/mlx5_0/ports/1"),
        &[("counters/link_downed", "99"), ("counters/port_xmit_data", "2000000")],
    );
    tree.add_device(0, "InfiniBand");
    watch.shows(2, &["-adapter-fault mlx5_0"]);
    assert_eq!(watch.highest_gbps, 0.0);
}

#[test]
fn a_counted_run_has_a_verdict_and_lines_with_the_time() {
    let tree = Tree::roce();
    let run = |words: &str| {
        let output = tree.command(format!("watch --interval 1ms -c 2 {words}").trim()).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    };
    assert_eq!(run("").0, 0);
    tree.set(PORT, &[("state", "1: DOWN")]);
    let (status, text) = run("");
    assert!(
        text.lines().all(|line| humantime::parse_rfc3339(line.split(' ').next().unwrap()).is_ok()),
        "{text}"
    );
    assert_eq!(
        (status, text.matches("error port-down: mlx5_0/1 on node1").count(), text.lines().count()),
        (1, 1, 4)
    );
    let (status, text) = run("--quiet --ignore port-down");
    assert!(status == 0 && text.lines().count() == 2 && text.contains("port-down (ignored)"), "{text}");
}

fn ask(address: &str, request: &[u8]) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(request).unwrap();
    std::io::read_to_string(stream).unwrap()
}

#[test]
fn metrics_are_served_past_idle_and_bad_clients_and_odd_names() {
    let tree = two_ports();
    for name in ["a\"b\n", "a_b_"] {
        tree.link(&format!("sys/class/infiniband/{name}"), format!("{CARD}/infiniband/mlx5_0"));
    }
    tree.write(&format!("{DEVICE}/fw_ver"), "1\"\\\u{1b}");
    let mut watch = Watch::start(&tree, "--listen 127.0.0.1:0");
    let address = watch.address();
    let mut idle: Vec<_> = (0..400).map(|_| TcpStream::connect(&address).unwrap()).collect();
    idle[399].write_all(b"GET /metr").unwrap();
    let metrics = ask(&address, b"GET /metrics?x HTTP/1.1\r\n\r\n");
    for series in [
        r#"rdmakit_port_transmitted_bytes_total{device="mlx5_0",port="1"} 4000000"#,
        r#"rdmakit_port_up{device="a_b_-2",port="1"} 1"#,
        r#"rdmakit_port_saturated{device="mlx5_0",port="1",counter="symbol_error"} 1"#,
        r#"rdmakit_port_events_total{device="mlx5_0",port="1",event="link_flap",counter="link_downed"} 17"#,
        r#"firmware="1\"\\\\u{1b}"} 1"#,
    ] {
        assert!(metrics.lines().any(|line| line.ends_with(series)), "{series}\n{metrics}");
    }
    assert!(std::fs::read_dir(format!("/proc/{}/fd", watch.child.id())).unwrap().count() < 320);
    let long = format!("GET /metrics HTTP/1.1\r\nA: {}", "a".repeat(20_000));
    for (request, status) in [
        ("GET / HTTP/1.0\r\n\r\n", 404),
        ("POST /metrics HTTP/1.1\r\n\r\n", 405),
        ("\u{16}\u{3}", 400),
        (&long, 431),
    ] {
        assert!(ask(&address, request.as_bytes()).starts_with(&format!("HTTP/1.1 {status} ")), "{status}");
    }
    assert!(ask(&address, b"HEAD /metrics HTTP/1.1\r\n\r\n").ends_with("close\r\n\r\n"));
    idle[399].set_read_timeout(Some(TIMEOUT)).unwrap();
    assert_eq!(idle[399].read(&mut [0]).unwrap(), 0, "half a request has a deadline");
    let taken = tree.command(&format!("watch --listen {address}")).output().unwrap();
    assert_eq!(taken.status.code(), Some(3));
}

#[test]
fn a_reader_that_stalls_does_not_keep_it_from_stopping() {
    let tree = two_ports();
    let (reader, mut writer) = std::io::pipe().unwrap();
    let size = nix::fcntl::fcntl(&writer, nix::fcntl::F_GETPIPE_SZ).unwrap();
    writer.write_all(&vec![b'\n'; size as usize]).unwrap();
    let mut command = tree.command("watch --interval 1ms --listen 127.0.0.1:0");
    let child = command.stdout(writer).stderr(Stdio::piped()).spawn().unwrap();
    let mut watch = Watch { child, lines: mpsc::channel().1, changes: Vec::new(), highest_gbps: 0.0 };
    assert!(ask(&watch.address(), b"GET /metrics HTTP/1.1\r\n\r\n").contains("rdmakit_ports_active 2"));
    kill(Pid::from_raw(watch.child.id() as i32), Signal::SIGTERM).unwrap();
    assert_eq!(crate::top::wait(&mut watch.child).code(), Some(0));
    drop(reader);
}
