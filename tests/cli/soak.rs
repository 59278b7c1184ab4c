//! Tests of long runs: intervals, stalls, and what is kept of a run that fails.

use crate::harness::*;
use nix::sys::signal::Signal;
use rdmakit_test_adapter::{Adapter, Profile};
use serde_json::Value;
use std::time::{Duration, UNIX_EPOCH};

fn intervals(report: &Value) -> Vec<f64> {
    let all = results(report)[0]["intervals"].as_array().unwrap();
    all.iter().map(|interval| interval["gbps"].as_f64().unwrap()).collect()
}

#[test]
fn the_intervals_add_up_to_the_run_in_every_direction() {
    let _machine = together();
    for options in ["", "--reverse", "-b --op send", "--op channel -b", "--threads 2"] {
        let before = UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        let report = run(&mut rdmakit(&format!("bw -d soft -D 1 --interval 250ms --json {options}"))).json();
        let (result, rates) = (&results(&report)[0], intervals(&report));
        let share = rates.iter().sum::<f64>() / rates.len() as f64 / result["gbps"].as_f64().unwrap();
        assert!(rates.len() >= 3 && (0.7..1.3).contains(&share), "{options}: {report:#}");
        assert_eq!(result["worst_interval"]["gbps"], rates.iter().copied().fold(f64::MAX, f64::min));
        assert!((before..before + 30.0).contains(&result["intervals"][0]["time"].as_f64().unwrap()));
    }
}

/// Runs `bw` with a row for each interval, and stops the server or the client for a second in the middle.
fn interrupted(stop_server: bool) -> (Ended, String) {
    let (server, host) = serve(rdmakit("serve"), "127.0.0.1");
    let page = tempfile::NamedTempFile::new().unwrap();
    let words = format!("bw {host} -d soft -D 4 --interval 250ms --rate-limit 0.05 --min-gbps 0.01 --html");
    let mut client = start(rdmakit(&words).arg(page.path()));
    client.await_line(" 0.50 ");
    let stopped = if stop_server { &server } else { &client };
    stopped.signal(Signal::SIGSTOP);
    std::thread::sleep(Duration::from_millis(1500));
    stopped.signal(Signal::SIGCONT);
    (client.wait(), std::fs::read_to_string(page.path()).unwrap())
}

#[test]
fn a_stall_is_shown_with_its_time_and_fails_the_minimum() {
    let _machine = together();
    let (ended, page) = interrupted(true);
    for said in ["below-min-gbps", "the worst interval carried", "traffic-stalled", " UTC, "] {
        assert!(ended.status == Some(1) && ended.stdout.contains(said), "{said}: {ended:#?}");
    }
    assert!(page.contains("Gb/s over time") && page.contains("a stall of"), "{page}");
}

#[test]
fn a_client_that_was_stopped_does_not_blame_the_network() {
    let _machine = together();
    let (ended, _) = interrupted(false);
    assert!(
        ended.stdout.contains("was stopped or kept off") && !ended.stdout.contains("traffic-stalled"),
        "{ended:#?}"
    );
}

#[test]
fn a_run_that_fails_keeps_its_figures_and_says_when() {
    let (_machine, here) = (together(), Adapter::new(&Profile::CONNECTX_ROCE));
    for options in ["", "--reverse --interval 100ms"] {
        let words = format!("bw -D 20 --rate-limit 0.05 --json {options}");
        let report = between(&here.clone().set("down-after-ms", 700), &here, &words).json();
        let (result, first) = (&results(&report)[0], &report["findings"][0]);
        assert!(result["gbps"].as_f64() > Some(0.0) && result["partial"] == true, "{report:#}");
        assert!(result["failed_at"].as_f64() <= Some(report["time"].as_f64().unwrap() + 1.0), "{report:#}");
        assert!(
            first["severity"] == "error" && first["evidence"].to_string().contains("messages completed at"),
            "{report:#}"
        );
    }
}

#[test]
fn a_run_of_over_ten_seconds_reports_its_worst_second() {
    let _machine = together();
    let report = run(&mut rdmakit("bw -d soft -e -s 1K -D 10.2 --rate-limit 0.001 --json")).json();
    let result = &results(&report)[0];
    assert!(
        result["worst_second"]["gbps"].as_f64().unwrap() <= 0.00101 && result["intervals"].is_null(),
        "{report:#}"
    );
}

#[test]
fn intervals_that_cannot_be_kept_are_refused() {
    for options in ["--interval 1ms", "--interval 1 -a", "--interval 100ms -D 24h", "--interval 5 -D 2"] {
        run(&mut rdmakit(&format!("bw -d soft --json {options}"))).reports(2, Some("bad-usage"));
    }
}
