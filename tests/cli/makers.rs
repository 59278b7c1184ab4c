//! Tests of where one maker's adapters differ from another's, as the test adapter plays them.

use crate::compat::listening;
use crate::harness::*;
use rdmakit_test_adapter::{Adapter, Profile, free_port, notes};

fn connectx() -> Adapter {
    Adapter::new(&Profile::CONNECTX_ROCE)
}

/// Runs a perftest or pingpong command against itself. Returns the client first.
fn compat_pair(adapter: &Adapter, words: &str) -> [Ended; 2] {
    let port = free_port().unwrap();
    let server = listening(on(&adapter.clone().host(2), words), port);
    [run(&mut on(adapter, &format!("{words} -p {port} 127.0.0.2"))), server.wait()]
}

#[test]
fn lists_go_through_the_extended_calls_only_where_those_work() {
    let _machine = together();
    let broadcom = Adapter::new(&Profile::BROADCOM);
    between(&broadcom, &broadcom, "bw -l 8 -n 64 --json").passes();
    for (adapter, api) in [(&broadcom, "OFF"), (&connectx(), "ON")] {
        let [client, _] = compat_pair(adapter, "ib_write_bw -l 8 -n 64");
        let shown = client.stdout.contains(&format!("ibv_wr* API     : {api}"));
        assert!(client.status == Some(0) && shown, "{client:#?}");
    }
    // This command posts no lists, so it may still ask for the calls.
    let [client, _] = compat_pair(&broadcom, "ibv_rc_pingpong -N -n 5");
    assert_eq!(client.status, Some(0), "{client:#?}");
}

#[test]
fn a_read_back_never_overtakes_its_write() {
    let _machine = together();
    let reordering = connectx().set("reorder", true);
    let ended = between(&reordering, &reordering, "check --json");
    ended.checks_at_any_speed();
    assert!(!notes(&ended.stderr).contains(&"stale-read"), "{ended:#?}");
}

#[test]
fn old_bytes_are_read_again_before_they_count_as_corruption() {
    let _machine = together();
    let late = connectx().set("reorder", "first");
    let ended = between(&late, &late, "bw --verify -t 2 -n 4 --json");
    assert_eq!(results(&ended.passes())[0]["messages"], 4);
    assert!(notes(&ended.stderr).contains(&"stale-read"), "{ended:#?}");
}

#[test]
fn damage_to_a_write_or_to_one_read_back_is_corruption() {
    let _machine = together();
    let healthy = connectx().set("reorder", true);
    // A message is 16 packets, so a second read of a damaged one would come back whole.
    let damaging = healthy.clone().set("corrupt", 40);
    for (here, there) in [(&healthy, &damaging), (&damaging, &healthy)] {
        between(here, there, "bw --verify -n 4 --json").reports(1, Some("data-corruption"));
    }
    between(&healthy, &damaging, "check --json").reports(1, Some("data-corruption"));
}

#[test]
fn mana_runs_check_and_a_channel_that_sleeps() {
    let _machine = together();
    let mana = Adapter::new(&Profile::MANA);
    between(&mana, &mana, "check --json").checks_at_any_speed();
    between(&mana, &mana, "lat --op channel -e --verify -n 20 --json").passes();
}

#[test]
fn outstanding_reads_are_the_most_that_both_ends_allow() {
    let _machine = together();
    let broadcom = Adapter::new(&Profile::BROADCOM);
    let fabric = |profile: &str| Adapter::parse(&format!("{profile} fabric=reads-{}", std::process::id()));
    let (deep, shallow) = (fabric("broadcom").unwrap(), fabric("connectx-roce").unwrap());
    for (here, there, words, expected) in [
        (&broadcom, &broadcom, "", 126),
        (&broadcom, &broadcom, "--reversed", 126),
        (&broadcom, &broadcom, "-t 32", 32),
        (&deep, &shallow, "", 16),
        (&shallow, &deep, "", 16),
    ] {
        let ended = between(here, there, &format!("bw --op read -s 4K -n 1000 --json {words}"));
        assert_eq!(results(&ended.passes())[0]["outstanding_reads"], expected, "{words}");
        let is_deep = ended.stderr.contains("max_rd_atomic is 126");
        assert_eq!(is_deep, expected > 16 && words != "--reversed", "{ended:#?}");
    }
    let report = between(&broadcom, &broadcom, "bw -n 9 --json").passes();
    assert_eq!(results(&report)[0].get("outstanding_reads"), None);
}

#[test]
fn ordering_is_relaxed_unless_only_order_vouches_for_a_payload() {
    let _machine = together();
    let adapter = connectx().set("strict-delivers", 2);
    let is_strict = |ended: &Ended| notes(&ended.stderr).contains(&"strict-ordering");
    for (words, strict) in [
        ("bw", false),
        ("bw --op send --verify", false),
        ("bw --op channel", false),
        ("lat --op send", false),
        ("lat --op read", false),
        ("lat --op write", true),
        ("bw --verify", true),
        ("bw --op fetch-add --verify", true),
    ] {
        // With no peer named, both ends are in this one process.
        let ended = run(&mut on(&adapter, &format!("{words} -n 4 --json")));
        ended.passes();
        assert_eq!(is_strict(&ended), strict, "{words}");
    }
    for ended in compat_pair(&adapter, "ib_write_lat -n 5") {
        assert!(ended.stdout.contains("PCIe relax order: ON") && !is_strict(&ended), "{ended:#?}");
    }
    // At 2% of the link's rate a megabyte takes 171 ms.
    let report = between(&adapter, &adapter, "lat --op read -s 1M -n 10 --json").passes();
    assert!(results(&report)[0]["min_us"].as_f64().unwrap() < 170e3, "{report}");
    let report = between(&adapter, &adapter, "bw --verify -n 4 --json").passes();
    assert!(results(&report)[0]["gbps"].as_f64().unwrap() < 0.05, "{report}");
}

#[test]
fn a_failure_against_perftest_6_24_on_a_connectx_names_the_flag_against_reordering() {
    let _machine = together();
    for (adapter, named) in [(connectx(), true), (Adapter::new(&Profile::BROADCOM), false)] {
        for ended in compat_pair(&adapter.black_hole_above(256), "ib_write_bw -n 5") {
            assert!(ended.status == Some(1) && ended.stderr.contains("--no_ddp") == named, "{ended:#?}");
        }
    }
}
