//! Tests over SRD on the test adapter's `efa` profile, which shuffles requests and enforces EFA's rules.

use crate::compat::{listening, matches_stock};
use crate::harness::*;
use rdmakit_test_adapter::{Adapter, Profile, free_port, notes};
use serde_json::Value;

fn efa() -> Adapter {
    Adapter::new(&Profile::EFA)
}

fn ops_and_sizes(report: &Value) -> Vec<(&str, u64)> {
    results(report).iter().map(|row| (row["op"].as_str().unwrap(), row["size"].as_u64().unwrap())).collect()
}

#[test]
fn every_operation_is_verified_although_requests_overtake() {
    let (_machine, here) = (together(), efa());
    let (server, host) = serve(on(&here.clone().host(2), "serve"), "127.0.0.2");
    for op in ["write", "read", "send", "write-imm"] {
        for command in ["bw --verify -b -t 8 -s 4000", "bw -l 3 -t 16 -c srd", "bw -e", "lat --verify"] {
            let ended = run(&mut on(&here, &format!("{command} --op {op} -q 2 -n 100 --json {host}")));
            assert_eq!(ended.passes()["path"]["protocol"], "efa");
            assert!(command.starts_with("lat") || notes(&ended.stderr).contains(&"shuffled"), "{ended:#?}");
        }
    }
    server.stop();
}

#[test]
fn a_damaged_payload_is_still_found() {
    let (_machine, here) = (together(), efa());
    for op in ["send", "write-imm", "write"] {
        between(
            &here,
            &here.clone().set("corrupt", 7),
            &format!("bw --verify --op {op} -s 4000 -n 50 --json"),
        )
        .reports(1, Some("data-corruption"));
    }
}

#[test]
fn check_measures_what_both_devices_have_and_judges_it_by_the_minimum_alone() {
    let (_machine, here) = (together(), efa());
    let (ping, send) = (("ping", 32), ("send", 8928));
    let report = between(&here, &here, "check --json").reports(0, Some("speed-not-judged"));
    assert_eq!(ops_and_sizes(&report), [ping, ("write", 65_536), ("read", 65_536), send]);
    assert!(report["verdict"] == "warn" && results(&report)[1]["ceiling_gbps"].is_null(), "{report:#}");
    let report =
        between(&here, &here.clone().set("efa-rdma", "none"), "check --min-gbps 0.001 --json").passes();
    assert_eq!(ops_and_sizes(&report), [ping, send]);
    assert!(report["findings"].to_string().contains("reads is not measured"), "{report:#}");
}

#[test]
fn a_default_size_or_a_sweep_fits_the_longest_send() {
    let (_machine, here) = (together(), efa());
    let largest = |words| ops_and_sizes(&between(&here, &here, words).passes()).pop().unwrap().1;
    assert_eq!(["bw --op send -n 9 --json", "bw --op send -a -n 9 --json"].map(largest), [8928, 8192]);
}

#[test]
fn what_efa_lacks_is_unsupported_and_never_replaced() {
    let (_machine, here) = (together(), efa().set("efa-rdma", "read"));
    let (server, host) = serve(on(&here.clone().host(2), "serve"), "127.0.0.2");
    for options in [
        "--op write",
        "--op fetch-add",
        "--op channel",
        "--op send -s 9000",
        "--op read -c rc",
        "--op read -Q 4",
        "-R",
    ] {
        run(&mut on(&here, &format!("bw -n 9 --json {options} {host}"))).reports(3, Some("unsupported"));
    }
    server.stop();
    run(&mut rdmakit("bw -n 9 -d soft -c srd --json")).reports(3, Some("unsupported"));
}

#[test]
fn silence_points_to_the_security_group() {
    let (_machine, here) = (together(), efa());
    let report = between(&here, &here.clone().set("fabric", "elsewhere"), "ping --json")
        .reports(1, Some("data-path-filtered"));
    assert!(report["findings"][0]["fix"].as_str().unwrap().contains("security group"), "{report:#}");
}

#[test]
fn the_perftest_commands_take_srd() {
    let _machine = together();
    for line in ["ib_send_bw -s 4096", "ib_read_bw -q 2", "ib_send_lat", "ib_read_lat"] {
        matches_stock(&Profile::EFA, &format!("{line} -c SRD -x 0 -Q 1 -F -n 50"));
    }
    let (here, port) = (efa(), free_port().unwrap());
    for (line, said) in [
        ("ib_write_bw -c SRD -n 50", " 65536 "),
        ("ib_write_lat -c SRD -n 50", " 2 "),
        ("ib_send_bw -c SRD -a -n 9", " 8192 "),
        ("ib_write_bw", "give -c SRD to both sides"),
    ] {
        let server = listening(on(&here.clone().host(2), line), port);
        for end in [run(&mut on(&here, &format!("{line} -p {port} 127.0.0.2"))), server.wait()] {
            assert_eq!(end.status == Some(0), line.contains("SRD"), "{end:#?}");
            assert!(end.stdout.contains(said) || end.stderr.contains(said), "{end:#?}");
        }
    }
}
