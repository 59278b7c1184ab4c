//! Tests of `check` and `ping` on hosts with several rails, which the test adapter models.

use crate::harness::*;
use rdmakit_test_adapter::{Adapter, Profile};
use serde_json::Value;

const PING: &str = "ping -c 3 --json";

/// A host with links of 0.3 Gb/s, so that two cores can fill several.
pub fn host(rails: u8) -> Adapter {
    Adapter::new(&Profile::CONNECTX_ROCE).set("rails", rails).set("reports", 833)
}

/// Runs a client on `here` against a server on `there`, which it reaches at an address that is on no rail.
#[track_caller]
fn over_management(here: &Adapter, there: &Adapter, words: &str) -> Ended {
    let (server, host) = serve(on(&there.clone().host(2), "serve --max-clients 1"), "127.99.0.2");
    let ended = run(&mut on(here, &format!("{words} {host}")));
    assert_eq!(server.stop().status, Some(0));
    ended
}

/// Each rail's name, followed by the id of its finding if it has one.
pub fn rails(report: &Value) -> String {
    let rail = |rail: &Value| {
        assert_eq!(rail["verdict"] == "pass", rail["finding"].is_null(), "{report:#}");
        let words = [&rail["name"], &rail["finding"]].into_iter().filter_map(Value::as_str);
        words.collect::<Vec<_>>().join(":")
    };
    report["rails"].as_array().unwrap().iter().map(rail).collect::<Vec<_>>().join(" ")
}

/// The id, side and device of each error.
pub fn errors(report: &Value) -> Vec<String> {
    let errors = report["findings"].as_array().unwrap().iter().filter(|found| found["severity"] == "error");
    let describe = |found: &Value| {
        [&found["id"], &found["side"], &found["subject"]["device"]]
            .map(|word| word.as_str().unwrap_or("-"))
            .join(" ")
    };
    errors.map(describe).collect()
}

fn devices(path: &Value) -> [&str; 2] {
    ["local", "remote"].map(|end| path[end]["device"].as_str().unwrap())
}

#[test]
fn every_rail_is_tested_against_its_like_as_one_client() {
    let _machine = together();
    let here = host(4).set("one-switch", true);
    let report = over_management(&here, &here.clone().set("rail-names", "roce"), PING).passes();
    assert_eq!(rails(&report), "mlx5_0 mlx5_1 mlx5_2 mlx5_3");
    assert_eq!(devices(&report["rails"][2]["path"]), ["mlx5_2", "roce2"]);
    assert_eq!(report["findings"], Value::Array(Vec::new()));
    assert!(report["rails"].as_array().unwrap().iter().any(|rail| rail["results"] == report["results"]));
}

#[test]
fn a_dead_a_down_and_a_missing_rail_each_get_their_own_cause() {
    let _machine = together();
    let here = host(4);
    let there = here.clone().set("rails", 3).set("dead-rail", 0).set("down-rail", 2);
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str| folder.path().join(name).display().to_string();
    let files = format!("--csv {} --html {} --prometheus {}", file("r.csv"), file("r.html"), file("r.prom"));
    let ended = over_management(&here, &there, &format!("{PING} {files}"));
    let report = ended.reports(1, Some("data-path-filtered"));
    assert_eq!(rails(&report), "mlx5_0:data-path-filtered mlx5_1 mlx5_2:port-down mlx5_3:rail-missing");
    assert_eq!(
        errors(&report),
        ["data-path-filtered path mlx5_0", "port-down remote mlx5_2", "rail-missing remote mlx5_3"]
    );
    assert!(devices(&report["path"]) == ["mlx5_1"; 2] && !has_finding(&report, "wrong-device-chosen"));

    let read = |name| std::fs::read_to_string(file(name)).unwrap();
    let (table, metrics) = (read("r.csv"), read("r.prom"));
    assert!(table.lines().count() == 5 && table.contains(",mlx5_2,fail,port-down\n"), "{table}");
    assert!(metrics.contains(r#"device="mlx5_2",port="1",rail="mlx5_2",verdict="fail"} 1"#), "{metrics}");
    assert!(metrics.contains(r#"device="mlx5_1",port="1",op="ping""#), "{metrics}");
    let page = read("r.html");
    assert!(page.contains("<td>mlx5_3</td>") && page.contains("<code>lspci</code>") && !page.contains('`'));
    assert!(report["version"] == env!("CARGO_PKG_VERSION") && report["arguments"][0] == "ping");
    std::fs::write(file("r.json"), ended.stdout).unwrap();
    let shown = run(&mut rdmakit(&format!("report {}", file("r.json")))).stdout;
    let is_row = |line: &str| line.split_whitespace().eq(["mlx5_2", "FAIL", "-", "port-down"]);
    assert!(shown.lines().any(is_row) && shown.contains(" mlx5_0 to "), "{shown}");
}

#[test]
fn swapped_cables_are_named_on_both_their_rails() {
    let _machine = together();
    let here = host(3);
    let report =
        over_management(&here, &here.clone().set("swap", "0,2"), PING).reports(1, Some("rails-swapped"));
    assert_eq!(rails(&report), "mlx5_0:rails-swapped mlx5_1 mlx5_2:rails-swapped");
    assert_eq!(errors(&report), ["rails-swapped both mlx5_0", "rails-swapped both mlx5_2"]);
    // These two do not tell their prefixes.
    over_management(&here, &here.clone().set("swap", "1,2"), PING).reports(1, Some("rails-swapped"));
}

#[test]
fn ports_may_be_named_by_address_and_with_their_number() {
    let (_machine, here) = (together(), host(3).set("one-switch", true));
    let report = over_management(&here, &here, &format!("{PING} -d mlx5_0:1 --remote-device 127.2.0.2"));
    assert_eq!(devices(&report.passes()["path"]), ["mlx5_0", "mlx5_2"]);
    run(&mut on(&here, &format!("{PING} -d mlx5_0/2 -i 1"))).reports(2, Some("bad-usage"));
}

#[test]
fn a_test_of_this_host_does_not_pass_over_a_rail_that_is_down() {
    let (_machine, here) = (together(), host(2).set("down-rail", 1));
    let verdict = |words| run(&mut on(&here, &format!("{PING}{words}"))).json()["verdict"].clone();
    assert_eq!(["", " -d mlx5_0"].map(verdict), ["warn", "pass"]);
}

#[test]
fn a_rails_address_as_host_means_that_rail() {
    let (_machine, here) = (together(), host(3).host(3));
    let ping = |there: Adapter| {
        let (_server, address) = serve(on(&there.host(2), "serve"), "127.2.0.2");
        run(&mut on(&here, &format!("{PING} {address}")))
    };
    assert_eq!(devices(&ping(here.clone()).passes()["path"]), ["mlx5_2"; 2]);
    ping(here.clone().set("down-rail", 2)).reports(1, Some("port-down"));
    assert_eq!(ping(here.clone().set("dead-rail", 2)).status, Some(1));
}

#[test]
fn a_port_that_is_down_on_both_hosts_is_named() {
    let (_machine, both) =
        (together(), Adapter::new(&Profile::CONNECTX_IB).set("rails", 3).set("down-rail", 2));
    let report = over_management(&both, &both, PING).json();
    assert_eq!(report["findings"][0]["summary"], "down on both hosts, and not tested: mlx5_2");
    assert_eq!(report["verdict"], "warn");
}

#[test]
fn a_rail_that_this_host_lacks_has_a_name_of_its_own() {
    let (_machine, here) = (together(), host(2).set("rail-names", "mlx5_1"));
    let report =
        over_management(&here, &here.clone().set("rails", 11).set("rail-names", "mlx5_"), PING).json();
    let rails = rails(&report);
    assert!(rails.starts_with("mlx5_10 mlx5_11 ") && rails.contains("peer-mlx5_10:rail-missing"), "{rails}");
}

#[test]
fn flows_that_do_not_fit_beside_other_rails_are_probed_alone() {
    let (_machine, here) = (together(), host(3).set("dead-path", "1/8"));
    let (_server, address) = serve(on(&here.clone().host(2), "serve --max-qps 100"), "127.99.0.2");
    let report = run(&mut on(&here, &format!("check --json {address}"))).json();
    let probed: Vec<_> =
        report["rails"].as_array().unwrap().iter().map(|rail| &rail["flows_probed"]).collect();
    assert_eq!(probed, [64; 3], "{report:#}");
}

#[test]
fn infiniband_ports_of_other_names_are_paired_by_what_they_reach() {
    let _machine = together();
    let here = Adapter::new(&Profile::CONNECTX_IB).set("rails", 2);
    let there = here.clone().set("rail-names", "ibp").set("swap", "0,1");
    let report = over_management(&here, &there, PING).passes();
    assert_eq!(devices(&report["rails"][0]["path"]), ["mlx5_0", "ibp1"]);
}

#[test]
fn a_stopped_check_says_so_once_and_passes_no_rail() {
    let _machine = together();
    let here = host(3);
    let (_server, address) = serve(on(&here.clone().host(2), "serve"), "127.99.0.2");
    let mut client = start(&mut on(&here, &format!("check {address}")));
    client.await_line("3 rails, at once");
    client.signal(nix::sys::signal::Signal::SIGINT);
    let ended = client.wait();
    let said = |text| ended.stdout.matches(text).count();
    assert!(ended.status == Some(3) && said("error   interrupted") == 1 && said("PASS") == 0, "{ended:?}");
}

#[test]
fn a_named_device_meets_only_its_counterpart() {
    let _machine = together();
    let here = host(4).set("one-switch", true);
    let there = here.clone().set("rails", 3).set("down-rail", 2);
    let ping = |devices: &str| over_management(&here, &there, &format!("{PING} -d {devices}"));
    let report = ping("mlx5_1").passes();
    assert_eq!(devices(&report["path"]), ["mlx5_1"; 2]);
    assert_eq!(report["findings"][0]["summary"], "3 other rails were not tested: mlx5_[0,2-3]");
    assert_eq!(errors(&ping("mlx5_2").reports(1, Some("port-down"))), ["port-down remote mlx5_2"]);
    ping("mlx5_3").reports(1, Some("rail-missing"));
    assert_eq!(devices(&ping("mlx5_3 --remote-device mlx5_0").passes()["path"]), ["mlx5_3", "mlx5_0"]);
    for list in ["mlx5_0,mlx5_1", "mlx5_[0-1]"] {
        assert_eq!(rails(&ping(list).passes()), "mlx5_0 mlx5_1");
    }
    ping("mlx5_0,mlx5_9").reports(3, Some("no-such-device"));
    // The test adapter's GIDs are all on loopback.
    assert_eq!(devices(&ping("lo").passes()["path"]), ["mlx5_0"; 2]);
    run(&mut on(&here, "bw --json -d mlx5_0,mlx5_1")).reports(2, Some("bad-usage"));
}

#[test]
fn a_test_of_one_path_says_how_many_rails_it_leaves_out() {
    let _machine = together();
    let here = host(3);
    let left_out = |ended: Ended| ended.passes()["findings"][0]["summary"].to_string();
    assert!(left_out(between(&here, &here, PING)).contains("2 other rails"));
    assert!(left_out(over_management(&here, &here, "lat -n 3 --json")).contains("2 other rails"));
    let all = between(&here, &here, &format!("{PING} --all-rails")).passes();
    assert_eq!(rails(&all), "mlx5_0 mlx5_1 mlx5_2");
}

#[test]
fn cross_rail_probes_unlike_rails() {
    let _machine = together();
    let (apart, words) = (host(3), format!("{PING} --cross-rail"));
    let joined = apart.clone().set("one-switch", true);
    assert_eq!(over_management(&joined, &joined, &words).passes()["cross_rail"].as_array().unwrap().len(), 6);
    let report = over_management(&apart, &apart, &words).reports(1, Some("rails-not-connected"));
    assert_eq!(rails(&report), "mlx5_0 mlx5_1 mlx5_2");
    assert_eq!(report["findings"][0]["summary"], "no packet passes on 6 of 6 pairs of unlike rails");
}

#[test]
fn a_dead_path_across_rails_is_not_taken_for_rails_that_are_apart() {
    let (_machine, here) = (together(), host(3).set("one-switch", true));
    let report = over_management(&here, &here.clone().set("dead-path", "1/8"), "check --cross-rail --json");
    let report = report.reports(1, Some("some-flows-dropped"));
    let is_across = |found: &&Value| found["evidence"].to_string().contains("across rails: ");
    let across = report["findings"].as_array().unwrap().iter().find(is_across).unwrap();
    assert!(
        across["id"] == "some-flows-dropped" && !has_finding(&report, "rails-not-connected"),
        "{report:#}"
    );
    let fix = across["fix"].as_str().unwrap();
    let device = |flag| fix.split(flag).nth(1).unwrap().split(' ').next().unwrap();
    assert!(device(" -d ") != device(" --remote-device ") && fix.contains(" --tclass 0`"), "{fix}");
}

#[test]
fn only_a_rail_that_is_slow_alone_is_blamed() {
    let _machine = alone();
    let here = host(2);
    let report = over_management(&here.clone().set("slow-rail", 1), &here, "check --json").json();
    assert_eq!(rails(&report), "mlx5_0 mlx5_1:bandwidth-low");
    assert_eq!(errors(&report), ["bandwidth-low path mlx5_1"]);
    assert_eq!(report["rails"][1]["alone"], true);

    let report = over_management(&here.clone().set("one-link", true), &here, "check --json").passes();
    assert!(has_finding(&report, "passes-alone") && !has_finding(&report, "port-shared"), "{report:#}");
}
