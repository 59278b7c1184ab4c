//! Tests of flows on the test adapter, whose `dead-path` drops the packets of some UDP source ports.

use crate::harness::*;
use rdmakit_test_adapter::{Adapter, Profile};
use serde_json::Value;

fn roce() -> Adapter {
    Adapter::new(&Profile::CONNECTX_ROCE)
}

fn flows(report: &Value) -> &[Value] {
    report["flows"].as_array().unwrap()
}

#[test]
fn check_gives_the_ports_and_the_direction_of_dead_flows_and_measures_on_a_good_one() {
    let _machine = together();
    let here = roce();
    // With half of the paths dead, the first probe and the ping would often draw one.
    let ended = between(&here, &here.clone().set("dead-path", "1/2"), "check --json");
    let report = ended.reports(1, Some("some-flows-dropped"));
    assert_eq!((flows(&report).len(), results(&report).len()), (128, 4), "{:#}", report["findings"]);
    for flow in flows(&report) {
        let is_dead = flow["direction"] == "reverse" && flow["udp_port"].as_u64().unwrap() % 2 == 1;
        assert_eq!(flow["verdict"] == "fail", is_dead, "{flow}");
        assert_eq!(
            report["findings"][0]["evidence"][0].to_string().contains(&flow["udp_port"].to_string()),
            flow["udp_port"].as_u64().unwrap() % 2 == 1
        );
    }
    assert_eq!(report["rails"][0]["flows_probed"], 64);
    assert!(report["findings"][0]["fix"].as_str().unwrap().contains("`rdmakit paths 127.0.0.2:"));
}

#[test]
fn an_adapter_that_ignores_labels_gets_no_ports_and_no_traces() {
    let _machine = together();
    let there = roce();
    let here = there.clone().set("dead-path", "3/8").set("flow-labels", "ignored");
    let report = between(&here, &there, "paths --json").reports(1, Some("some-flows-dropped"));
    assert!(has_finding(&report, "flow-labels-ignored"), "{:#}", report["findings"]);
    assert!(flows(&report).iter().all(|flow| flow["udp_port"].is_null() == (flow["direction"] == "forward")));
}

#[test]
fn paths_takes_any_number_of_flows_and_can_measure_each() {
    let _machine = together();
    let here = roce();
    assert_eq!(flows(&between(&here, &here, "paths --flows 70 --json").passes()).len(), 140);
    let report = between(&here, &here, "paths --flow-label 5 --bandwidth --json").passes();
    assert_eq!(flows(&report).len(), 2);
    for flow in flows(&report) {
        assert!(flow["udp_port"] == 0xc005 && flow["loss"] == 0.0, "{flow}");
        assert!(flow["gbps"].as_f64() > Some(0.0) && flow["round_trip_us"].as_f64() > Some(0.0), "{flow}");
    }
    for words in [
        "paths --flows 0",
        "paths --flows 4097",
        "paths -R",
        "paths --flow-label 0",
        "bw --dscp 64",
        "bw --dscp 1 --tclass 4",
    ] {
        run(&mut rdmakit(&format!("{words} -d soft --json"))).reports(2, Some("bad-usage"));
    }
}

#[test]
fn paths_says_that_infiniband_has_no_flows() {
    let _machine = together();
    let here = Adapter::new(&Profile::CONNECTX_IB);
    let report = between(&here, &here, "paths -d mlx5_1 --json").reports(3, Some("unsupported"));
    let finding = report["findings"][0].to_string();
    assert!(finding.contains("InfiniBand") && finding.contains("`ibtracert "), "{finding}");
}
