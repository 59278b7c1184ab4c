//! Tests of the ceilings of bonds, and of ports that report a wrong rate, on the test adapter.

use crate::harness::*;
use rdmakit_test_adapter::{Adapter, Profile};
use serde_json::Value;

/// The payload rate of one link of `connectx-roce`.
const LINK: f64 = 2.451;

fn roce() -> Adapter {
    Adapter::new(&Profile::CONNECTX_ROCE)
}

/// A result's figure and its ceiling, both counted in links.
fn in_links(result: &Value) -> (f64, f64) {
    let links = |field: &str| result[field].as_f64().unwrap_or(f64::NAN) / LINK;
    (links("gbps"), (100.0 * links("ceiling_gbps")).round() / 100.0)
}

#[test]
fn several_queue_pairs_use_every_member_of_a_bond_whatever_its_hash() {
    let _machine = alone();
    let bond = roce().bond(2).set("bond-hash", "layer2").delivers(4);
    for (words, members) in
        [("", 1.0), ("-q 2", 2.0), ("-q 2 --threads 2", 2.0), ("-q 2 --flow-label 7", 1.0)]
    {
        let report = between(&bond, &bond, format!("bw --json -t 16 -n 100 {words}").trim()).json();
        let (figure, ceiling) = in_links(&results(&report)[0]);
        assert!(ceiling == members && (0.6..1.01).contains(&(figure / 0.04 / members)), "{words}: {report}");
        assert_eq!(has_finding(&report, "bond-single-flow"), words.is_empty(), "{report}");
    }
}

#[test]
fn a_port_that_reports_too_low_a_rate_is_held_to_its_true_one() {
    let _machine = alone();
    // The link carries nine tenths of the rate that `ibv_query_port` gives, which is half the truth.
    let link = roce().set("reports", 50).delivers(45);
    let report = between(&link, &link, "check --json").json();
    assert!(report["verdict"] != "pass" && has_finding(&report, "bandwidth-low"), "{report}");
    assert!(results(&report)[1..].iter().all(|result| in_links(result).1 == 2.0), "{report}");
}

#[test]
fn a_figure_above_every_ceiling_is_no_pass_without_a_minimum() {
    let _machine = alone();
    let link = roce().delivers(125);
    assert_eq!(between(&link, &link, "check --json").reports(0, Some("speed-not-judged"))["verdict"], "warn");
    between(&link, &link, "check --json --min-gbps 1").passes();
}

#[test]
fn tune_does_not_take_one_member_for_the_whole_link() {
    let _machine = alone();
    let bond = roce().bond(2).set("bond-hash", "layer2").delivers(10);
    let report = between(&bond, &bond, "tune --json -t 32 --keep size,depth").json();
    let (figure, _) = in_links(&report["best"]);
    assert!(report["best"]["qps"].as_u64() > Some(1) && figure > 0.15, "{report}");
    assert_eq!(report["path"]["data_gbps"], 5.0, "{report}");
}
