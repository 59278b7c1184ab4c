//! Tests of flows across Linux routers: two leaves and eight spines in network namespaces (`spines.sh`), with
//! the soft device on the hosts. The `full_` tests take minutes, and run with `--ignored`.

use crate::harness::*;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::io::Write;
use std::process::{Command, Stdio};

/// The control connection has to cross the spines too.
const DEAD: &str = "meta l4proto != tcp drop";
const LOSSY: &str = "meta l4proto udp numgen random mod 100 < 2 drop";

struct Fabric {
    /// On host b.
    server: Option<Running>,
    keeper: Running,
}

impl Fabric {
    fn new() -> Option<Self> {
        let works = |command: &mut Command| command.output().is_ok_and(|output| output.status.success());
        if !works(Command::new("unshare").args(["-nm", "nft", "add table t"])) {
            skip("the fabric needs root, `unshare` and `nft`");
            return None;
        }
        let mut script = Command::new("unshare");
        let mut keeper = start(script.args(["-nm", "bash", "tests/cli/spines.sh"]).stdin(Stdio::piped()));
        keeper.await_line("the fabric is ready");
        let mut fabric = Self { server: None, keeper };
        fabric.server.insert(start(&mut fabric.rdmakit("b", "serve -d soft"))).port();
        Some(fabric)
    }

    fn on(&self, node: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["-m", "-t", &self.keeper.child.id().to_string(), "ip", "netns", "exec", node]);
        command
    }

    /// The program on `node`, with no capability.
    fn rdmakit(&self, node: &str, words: &str) -> Command {
        let mut command = self.on(node);
        command
            .args(["setpriv", "--bounding-set=-all", "--inh-caps=-all", PROGRAM])
            .args(words.split_whitespace());
        command.env("RDMAKIT_KEY", KEY).stdin(Stdio::null());
        command
    }

    fn test(&self, words: &str) -> Ended {
        run(&mut self.rdmakit("a", &format!("{words} 10.2.0.2 -d soft --json")))
    }

    /// Replaces the filter of `node` with one rule at `hook`.
    fn plant(&self, node: &str, hook: &str, rule: &str) {
        let mut nft = start(self.on(node).args(["nft", "-f", "-"]).stdin(Stdio::piped()));
        let table =
            format!("table inet fault {{\nchain c {{\ntype filter hook {hook} priority 0\n{rule}\n}}\n}}");
        writeln!(nft.child.stdin.take().unwrap(), "flush ruleset\n{table}").unwrap();
        let ended = nft.wait();
        assert_eq!(ended.status, Some(0), "{ended:?}");
    }

    /// Asserts that `check` finds dead flows both ways, and measures all the same.
    fn check_finds_dead_flows(&self) -> Value {
        let report = self.test("check").reports(1, Some("some-flows-dropped"));
        assert_eq!(results(&report).len(), 4, "{:#}", report["findings"]);
        for (finding, direction) in list(&report, "findings").iter().zip(["forward", "reverse"]) {
            let (ports, evidence) = (failing(&report, direction), finding["evidence"][0].to_string());
            assert!(
                !ports.is_empty()
                    && ports.iter().all(|flow| evidence.contains(&flow["udp_port"].to_string())),
                "{finding:#}"
            );
        }
        report
    }
}

fn list<'a>(report: &'a Value, name: &str) -> &'a [Value] {
    report[name].as_array().unwrap()
}

fn failing<'a>(report: &'a Value, direction: &str) -> Vec<&'a Value> {
    list(report, "flows")
        .iter()
        .filter(|flow| flow["verdict"] == "fail" && flow["direction"] == direction)
        .collect()
}

fn suspects(report: &Value) -> BTreeSet<&str> {
    list(report, "suspects").iter().map(|suspect| suspect["hop"].as_str().unwrap()).collect()
}

#[track_caller]
fn assert_healthy(report: &Value) {
    let flows = list(report, "flows");
    assert!(flows.len() == 128 && flows.iter().all(|flow| flow["verdict"] == "pass"), "{report:#}");
    assert!(
        list(report, "findings").iter().all(|finding| finding["side"] != "path"),
        "{:#}",
        report["findings"]
    );
}

#[test]
fn check_finds_a_dead_spine_and_paths_names_it() {
    let _machine = together();
    let Some(fabric) = Fabric::new() else { return };
    fabric.plant("spine5", "forward", DEAD);
    let folder = tempfile::tempdir().unwrap();
    let [page, saved] = ["page.html", "run.json"].map(|name| folder.path().join(name));
    let ended = fabric.test(&format!("paths --html {}", page.display()));
    let report = ended.reports(1, Some("some-flows-dropped"));
    assert_eq!(suspects(&report), ["10.101.5.2", "10.102.5.2"].into(), "{:#}", report["findings"]);
    for flow in list(&report, "flows").iter().filter(|flow| flow["hops"][1].is_string()) {
        let is_dead = flow["hops"][1].as_str().unwrap().ends_with(".5.2");
        assert_eq!([flow["verdict"] == "fail", flow["round_trip_us"].is_null()], [is_dead; 2], "{flow}");
    }
    std::fs::write(&saved, &ended.stdout).unwrap();
    let [text, again] = ["report", "report --html -"].map(|words| run(rdmakit(words).arg(&saved)).stdout);
    assert!(text.lines().any(|line| line.contains("10.101.5.2") && line.ends_with("suspect")), "{text}");
    assert!(again.contains("<svg class=\"hops\"") && again == std::fs::read_to_string(page).unwrap());

    // A label takes the same path in every run, so the finding's advice repeats the fault.
    let report = fabric.check_finds_dead_flows();
    let label = &failing(&report, "forward")[0]["label"];
    fabric.test(&format!("ping --flow-label {label}")).reports(1, Some("some-flows-dropped"));
}

#[test]
fn paths_names_a_spine_that_loses_2_percent_one_way() {
    let _machine = together();
    let Some(fabric) = Fabric::new() else { return };
    fabric.plant("spine2", "forward", &format!("ip saddr 10.2.0.2 {LOSSY}"));
    let report = fabric.test("paths").reports(1, Some("lossy-fabric"));
    assert_eq!(report["suspects"][0]["hop"], "10.102.2.2", "{:#}", report["findings"]);
    assert!(failing(&report, "forward").is_empty() && !failing(&report, "reverse").is_empty());
}

#[test]
fn a_healthy_fabric_raises_nothing_until_it_changes_the_header() {
    let _machine = together();
    let Some(fabric) = Fabric::new() else { return };
    let report = fabric.test("check --dscp 26").passes();
    assert_eq!(report["path"]["traffic_class"], 106);
    assert_healthy(&report);
    fabric.plant("spine3", "forward", "ip saddr 10.1.0.2 ip dscp 26 ip dscp set 8");
    fabric.plant("leaf-a", "forward", "ip saddr 10.2.0.2 ip ecn set not-ect");
    let report = fabric.test("check --dscp 26").reports(0, Some("dscp-rewritten"));
    assert!(report["findings"][0]["summary"].to_string().contains("arrive with DSCP 8"), "{report:#}");
    assert_eq!(report["findings"][1]["id"], "ecn-bleached");
}

#[test]
fn mesh_finds_a_dead_spine_and_blames_no_host() {
    let _machine = together();
    let Some(mut fabric) = Fabric::new() else { return };
    fabric.server = None;
    fabric.plant("spine5", "forward", DEAD);
    let rank = |(rank, host): (usize, &str)| {
        let mut command = fabric.rdmakit(host, "mesh -d soft --rail 10.0.0.0/8 -D 50ms --json");
        start(command.env("RANK", rank.to_string()).envs([("WORLD_SIZE", "3"), ("MASTER_ADDR", "10.1.0.2")]))
    };
    let ranks: Vec<_> = ["a", "b", "c"].into_iter().enumerate().map(rank).collect();
    let ended: Vec<_> = ranks.into_iter().map(Running::wait).collect();
    let report = ended[0].json();
    let finding = list(&report, "findings").iter().find(|finding| finding["id"] == "some-flows-dropped");
    let finding = finding.unwrap_or_else(|| panic!("{report:#}")).to_string();
    assert!(
        ended[0].status == Some(1)
            && finding.contains("in 2 of 3 pairs")
            && finding.contains("again alone: UDP source port"),
        "{finding}"
    );
    let culprits =
        list(&report, "culprits").iter().filter(|culprit| culprit["finding"] == "some-flows-dropped");
    assert_eq!(culprits.map(|culprit| &culprit["scope"]).collect::<Vec<_>>(), ["pair"; 2]);
    assert!(list(&report, "pairs").iter().all(|pair| pair["gbps"].as_f64() > Some(0.0)), "{report:#}");
}

#[test]
fn the_server_traces_and_probes_only_towards_its_client() {
    let _machine = together();
    let (_server, host) = serve(rdmakit("serve -d soft"), "127.0.0.1");
    let third_host = std::net::UdpSocket::bind("127.0.0.9:0").unwrap();
    let port = third_host.local_addr().unwrap().port();
    let at = json!({
        "device": "soft", "port": 1, "gid": "::ffff:127.0.0.1", "gid_type": "roce-v2", "gid_index": 0,
        "pkey_index": 0, "peer_is_soft": true,
    });
    let client = json!({
        "lid": 0, "gid": "::ffff:127.0.0.9", "soft": { "udp_port": port, "receive_buffer": 65536 },
        "active_mtu": 1024, "responder_resources": 1, "qps": [], "target": null,
    });
    let params =
        json!({ "mtu": 1024, "traffic_class": 0, "service_level": 0, "global": true, "ack_timeout": 14 });
    let plan = json!({
        "flows": [{ "label": 5, "is_bad": true, "arrives": true }], "traffic_class": 0, "routers": 1,
        "time": { "secs": 1, "nanos": 0 },
    });
    let requests = [
        json!({ "request": "hello", "program": "a test" }),
        json!({ "request": "headers", "at": at, "params": params,
            "client": { "roce": client, "udp_port": port } }),
        json!({ "request": "trace", "at": at, "client": client, "plan": plan }),
        // A trace has two replies, and this request fetches the second.
        json!({ "request": "hello", "program": "a test" }),
    ];
    let key = std::array::from_fn(|at| u8::from_str_radix(&KEY[4 + 2 * at..][..2], 16).unwrap());
    let replies = crate::namespaces::replies(&host, Some(key), &requests);
    assert_eq!([&replies[1]["fault"]["fault"], &replies[3]["routes"]], [&json!("refused"), &json!([])]);
    third_host.set_nonblocking(true).unwrap();
    assert!(third_host.recv(&mut [0; 64]).is_err());
}

#[test]
#[ignore = "takes minutes"]
fn full_20_runs_each_of_a_healthy_fabric_and_of_a_dead_spine() {
    let _machine = together();
    let Some(fabric) = Fabric::new() else { return };
    (0..20).for_each(|_| assert_healthy(&fabric.test("check").passes()));
    let report = fabric.test("paths").passes();
    assert!(suspects(&report).is_empty());
    assert_healthy(&report);
    fabric.plant("spine5", "forward", DEAD);
    (0..20).for_each(|_| drop(fabric.check_finds_dead_flows()));
    // The checks have used up the routers' answers.
    assert_eq!(suspects(&fabric.test("paths").json()), ["10.101.5.2", "10.102.5.2"].into());
}

#[test]
#[ignore = "takes minutes"]
fn full_a_silent_a_narrow_and_a_slow_spine_and_ipv6() {
    let _machine = together();
    let Some(fabric) = Fabric::new() else { return };
    fabric.plant("spine1", "prerouting", "meta l4proto udp drop");
    let report = fabric.test("paths").reports(1, Some("some-flows-dropped"));
    let summary = report["findings"][0]["summary"].to_string();
    assert!(suspects(&report).is_empty() && summary.contains("an unknown hop after 10.1.0.1"), "{summary}");

    fabric.plant("spine1", "forward", "meta l4proto udp meta length > 600 drop");
    // With a limit on its answers, it is chance whether the far leaf shows in enough traces.
    let unlimited = "echo 0 >/proc/sys/net/ipv4/icmp_ratemask";
    for leaf in ["leaf-a", "leaf-b"] {
        assert_eq!(run(fabric.on(leaf).args(["sh", "-c", unlimited])).status, Some(0));
    }
    let report = fabric.test("paths").reports(1, Some("path-mtu-blackhole"));
    // Traces are small and pass the spine, so it ties with the far leaf's port, which the same flows cross.
    let tied = ["10.101.1.2", "10.102.1.1", "10.102.1.2", "10.101.1.1"];
    assert_eq!(suspects(&report), tied.into(), "{:#}", report["findings"]);

    fabric.plant("spine1", "forward", "meta nfproto ipv6 meta l4proto udp drop");
    let report = run(&mut fabric.rdmakit("a", "paths fd00:2::2 -d soft --json"))
        .reports(1, Some("some-flows-dropped"));
    assert_eq!(suspects(&report), ["fd00:101:1::2", "fd00:102:1::2"].into(), "{:#}", report["findings"]);

    let slow = "tc qdisc add dev to-b root tbf rate 50mbit burst 64kb limit 8mb";
    assert_eq!(run(fabric.on("spine6").args(slow.split(' '))).status, Some(0));
    let report = fabric.test("paths --bandwidth").reports(0, Some("some-flows-slow"));
    assert_eq!(report["suspects"][0]["hop"], "10.101.6.2", "{:#}", report["findings"]);
}
