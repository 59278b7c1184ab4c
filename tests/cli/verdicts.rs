//! Tests of `check`'s verdict on links of a known speed, which the test adapter models.

use crate::harness::*;
use rdmakit_test_adapter::{Adapter, Profile};
use serde_json::Value;

/// Checks a link that delivers `percent`, and compares every figure with that.
///
/// The adapter moves real data, so on a busy machine it falls behind and then catches up. A run that
/// reports `host-busy` shows nothing and is repeated; any other wrong figure fails at once.
#[track_caller]
fn check(link: &Adapter, percent: u32) -> Ended {
    let link = link.clone().delivers(percent);
    let share = |result: &Value| {
        100.0 * result["gbps"].as_f64().unwrap() / result["ceiling_gbps"].as_f64().unwrap_or(f64::NAN)
    };
    let mut seen = Vec::new();
    for attempts_left in (0..6).rev() {
        let ended = between(&link, &link, "check --json");
        let shares: Vec<_> = results(&ended.json()).iter().skip(1).map(share).collect();
        assert_eq!(shares.len(), 3, "{}", ended.stdout);
        let near = f64::from(percent) - 6.0..f64::from(percent) + 4.0;
        let is_right = shares.iter().all(|share| near.contains(share));
        seen.push(shares);
        if attempts_left > 0 && has_finding(&ended.json(), "host-busy") {
            continue;
        } else if is_right {
            return ended;
        }
        break;
    }
    panic!("a link of {percent}% measured {seen:.0?}");
}

#[test]
fn a_healthy_link_passes_on_every_profile_that_has_reliable_connections() {
    let _machine = alone();
    for (profile, ceiling) in [
        (&Profile::CONNECTX_ROCE, 2.451),
        (&Profile::CONNECTX_IB, 1.987),
        (&Profile::BROADCOM, 2.451),
        (&Profile::MANA, 2.315),
        (&Profile::MINIMAL, 2.315),
    ] {
        let report = check(&Adapter::new(profile).set("rails", 1).set("reorder", true), 95).passes();
        assert!((report["results"][1]["ceiling_gbps"].as_f64().unwrap() - ceiling).abs() < 0.001, "{report}");
    }
}

#[test]
fn seventy_percent_warns_and_forty_fails() {
    let _machine = alone();
    let roce = Adapter::new(&Profile::CONNECTX_ROCE);
    assert_eq!(check(&roce, 70).reports(0, Some("bandwidth-low"))["verdict"], "warn");
    let report = check(&roce, 40).reports(1, Some("bandwidth-low"));
    assert_eq!(report["verdict"], "fail");
    assert!(has_finding(&report, "counters-unread"), "the test adapter has no counters: {report}");
}

#[test]
fn a_bond_is_measured_on_all_members_and_judged_against_their_sum() {
    let _machine = alone();
    // One member alone would give 25%. Under this hash, only queue pairs with label 0 reach both.
    let report = check(&Adapter::new(&Profile::CONNECTX_ROCE).bond(2).set("bond-hash", "layer2"), 50).json();
    assert!((report["results"][1]["ceiling_gbps"].as_f64().unwrap() - 4.902).abs() < 0.001, "{report}");
    assert!(report["verdict"] == "fail" && report["results"][1]["qps"].as_u64() > Some(1), "{report}");
}

#[test]
#[ignore = "the test adapter must move 4.7 Gb/s steadily, which takes more than two cores"]
fn a_bond_is_not_called_slow_for_what_one_queue_pair_gets() {
    let _machine = alone();
    // Under this hash, only queue pairs with label 0 reach both members.
    let bond = Adapter::new(&Profile::CONNECTX_ROCE).bond(2).set("bond-hash", "layer2");
    let report = check(&bond, 95).passes();
    assert!((report["results"][1]["ceiling_gbps"].as_f64().unwrap() - 4.902).abs() < 0.001, "{report}");
    assert!(
        has_finding(&report, "bond-single-flow") && report["results"][1]["qps"].as_u64() > Some(1),
        "{report}"
    );
}

#[test]
fn both_ends_on_one_port_get_no_percentage() {
    let _machine = together();
    let report = run(&mut on(&Adapter::new(&Profile::CONNECTX_ROCE).delivers(40), "check --json")).passes();
    assert!(
        has_finding(&report, "speed-not-judged")
            && results(&report).len() == 4
            && results(&report).iter().all(|result| result["ceiling_gbps"].is_null()),
        "{report}"
    );
}
