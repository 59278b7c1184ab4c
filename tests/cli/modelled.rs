//! Tests of `bw` and `tune` on the test adapter's `no-data` profile, whose link has an exactly known speed.
//! Links are slow and queues long, so that the link decides each figure and the program does not.

use crate::harness::*;
use rdmakit_test_adapter::{Adapter, Profile};
use serde_json::Value;

/// The margin for the adapter rounding each request's time down to a picosecond.
const ROUNDING: f64 = 1.001;
/// The margin for a steady-state figure. Its clock starts at a poll, which on a busy machine is late.
const STEADY_STATE: f64 = 1.01;

fn link(gbps: f64) -> Adapter {
    Adapter::new(&Profile::NO_DATA).set("gbps", gbps)
}

fn gbps(figure: &Value) -> f64 {
    figure["gbps"].as_f64().unwrap_or_else(|| panic!("no figure in {figure}"))
}

#[track_caller]
fn bw(link: &Adapter, words: &str) -> f64 {
    let report = between(link, link, &format!("bw --json {words}")).json();
    assert!(results(&report).len() == 1 && report["path"]["data_gbps"] == 100.0, "{report}");
    gbps(&results(&report)[0])
}

#[test]
fn bw_never_reports_more_than_the_link_carries() {
    let _machine = together();
    let link = link(2.0).set("latency-ns", 2000);
    for words in [
        "",
        "-n 1",
        "-n 100 -q 4",
        "-D 50ms --op read",
        "-D 50ms -s 1M",
        "-D 50ms -s 512 -l 32 -Q 32",
        "-D 50ms -q 4 --threads 2",
    ] {
        let figure = bw(&link, words);
        let error = if words.is_empty() { STEADY_STATE } else { ROUNDING };
        assert!(figure > 0.0 && figure <= 2.0 * error, "bw {words} gave {figure}");
    }
}

#[test]
fn bw_never_reports_more_than_latency_or_the_doorbell_allows() {
    let _machine = together();
    // Either way, 1000 bytes take at least 100 us.
    for (setting, words) in [("latency-ns", "-t 1 -Q 1"), ("doorbell-ns", "-l 1")] {
        let figure = bw(&link(92.0).set(setting, 100_000), &format!("-s 1000 -n 200 {words}"));
        assert!(figure > 0.0 && figure <= 0.08 * ROUNDING, "{setting} gave {figure}");
    }
}

/// A run that a busy machine disturbed is repeated. A figure that is too high is never excused.
#[test]
fn tune_credits_queue_pairs_when_one_cannot_fill_the_link() {
    let _machine = alone();
    let link = link(16.0).set("qp-gbps", 4);
    let mut seen = Vec::new();
    for _ in 0..4 {
        let report = between(&link, &link, "tune --json -s 64K -t 128 --keep size,depth").json();
        let (best, steps) = (&report["best"], report["steps"].as_array().map_or(&[][..], Vec::as_slice));
        assert!(steps.iter().all(|step| gbps(step) <= 16.0 * ROUNDING), "{report}");
        assert!(gbps(best) <= 16.0 * STEADY_STATE, "{report}");
        let credited = steps.iter().any(|step| step["change"] == "qps" && gbps(step) > 6.0);
        if credited && best["qps"].as_u64() > Some(1) {
            return;
        }
        seen.push(report.to_string());
    }
    panic!("queue pairs were never credited: {seen:#?}");
}

#[test]
fn a_missed_threshold_says_that_the_adapter_gave_no_counters() {
    let _machine = together();
    // Messages this small are not judged against the ceiling, so only the threshold can fail them.
    let bw = |words| between(&link(92.0), &link(92.0), &format!("bw --json -s 512 -n 200 {words}"));
    let report = bw("--min-gbps 1000").reports(1, Some("below-min-gbps"));
    assert!(has_finding(&report, "counters-unread"), "{report}");
    assert!(!has_finding(&bw("--min-gbps 1e-9").json(), "counters-unread"));
}
