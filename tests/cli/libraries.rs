//! Tests of `--as` between two hosts, each of which has its own files.

use crate::harness::*;
use crate::rails::{host, rails};
use rdmakit_test_adapter::{Adapter, Profile};
use serde_json::{Value, json};

/// Pings with `variables` in this host's environment, and `their_file` as the peer's ~/.nccl.conf.
fn ping(adapter: &Adapter, variables: &[(&str, &str)], their_file: &str, words: &str) -> Ended {
    let homes = [(); 2].map(|()| tempfile::tempdir().unwrap());
    std::fs::write(homes[1].path().join(".nccl.conf"), their_file).unwrap();
    let mut server = on(&adapter.clone().host(2), "serve");
    server.env("HOME", homes[1].path());
    let (server, address) = serve(server, "127.99.0.2");
    let mut client = on(adapter, &format!("ping -c 3 --json {address} {words}"));
    let ended = run(client.env("HOME", homes[0].path()).envs(variables.iter().copied()));
    assert_eq!(server.stop().status, Some(0));
    ended
}

fn gid_indexes(report: &Value) -> Value {
    json!(["local", "remote"].map(|end| &report["path"][end]["gid_index"]))
}

#[test]
fn every_port_of_the_list_is_tested_in_the_librarys_class() {
    let _machine = together();
    let variables = [("NCCL_IB_HCA", "^mlx5_1"), ("NCCL_IB_TC", "160"), ("NCCL_IB_SL", "2")];
    let report = ping(&host(3).set("dead-rail", 1), &variables, "", "--as nccl").passes();
    assert_eq!(rails(&report), "mlx5_0 mlx5_2");
    assert_eq!(json!([&report["path"]["traffic_class"], &report["path"]["service_level"]]), json!([160, 2]));
    assert_eq!(report["selection"][1]["device"], "mlx5_2");
    let report =
        ping(&host(3).set("down-rail", 2), &variables, "", "--as nccl").reports(1, Some("port-down"));
    assert_eq!(rails(&report), "mlx5_0 mlx5_2:port-down");
    ping(&host(3), &variables, "", "--as nccl -d mlx5_1").reports(3, Some("no-such-device"));
    let report =
        ping(&host(3), &[], "NCCL_IB_HCA=mlx5_0,mlx5_1", "--as nccl").reports(1, Some("rail-missing"));
    assert!(report["findings"][0]["evidence"].to_string().contains(".nccl.conf:1"), "{report:#}");
    let mistyped = [("UCX_NET_DEVICES", "mlx5_0:1,mlx5_9")];
    ping(&host(1), &mistyped, "", "--as ucx").reports(0, Some("no-such-device"));
}

#[test]
fn the_peer_chooses_by_its_own_file_where_the_environment_is_silent() {
    let (_machine, adapter) = (together(), Adapter::new(&Profile::CONNECTX_ROCE));
    let report = ping(&adapter, &[], "NCCL_IB_GID_INDEX=9", "--as nccl").reports(1, Some("gid-index-empty"));
    assert_eq!(report["findings"][0]["side"], "remote");
    assert!(!report["findings"].to_string().contains("-x"), "{report:#}");
    let report = ping(&adapter, &[("NCCL_IB_GID_INDEX", "5")], "NCCL_IB_GID_INDEX=9", "--as nccl").passes();
    assert_eq!(gid_indexes(&report), json!([5, 5]));
    ping(&adapter, &[], "NCCL_IB_DISABLE=1", "--as nccl").reports(1, Some("socket-fallback"));
    ping(&adapter, &[], "NCCL_IB_TC=104", "--as nccl").reports(0, Some("traffic-class-mismatch"));
}

#[test]
fn an_old_nccl_fails_across_a_router_where_the_plain_test_passes_with_a_notice() {
    let (_machine, routed) = (together(), Adapter::new(&Profile::CONNECTX_ROCE).set("routers", 1));
    let report = ping(&routed, &[], "", "--as nccl@2.18").reports(1, Some("gid-wrong-kind"));
    assert_eq!(gid_indexes(&report), json!([0, 0]));
    assert!(report["findings"][0]["fix"].as_str().unwrap().contains("NCCL_IB_GID_INDEX=5"), "{report:#}");
    assert!(has_finding(&ping(&routed, &[("NCCL_IB_GID_INDEX", "0")], "", "").passes(), "job-path-differs"));
    assert!(!has_finding(&ping(&routed, &[("NCCL_IB_GID_INDEX", "5")], "", "").passes(), "job-path-differs"));
}

#[test]
fn the_librarys_partition_is_tested_although_another_would_work() {
    let (_machine, adapter) = (together(), Adapter::new(&Profile::CONNECTX_IB).set("pkeys", "7fff,8001"));
    let list = ("NCCL_IB_HCA", "mlx5_1");
    ping(&adapter, &[list], "", "--as nccl").reports(1, Some("pkey-mismatch"));
    ping(&adapter, &[list, ("NCCL_IB_PKEY", "1")], "", "--as nccl").passes();
}

#[test]
fn doctor_reads_a_running_process() {
    let (_machine, adapter) = (together(), Adapter::new(&Profile::CONNECTX_ROCE));
    let mut job = rdmakit("serve");
    job.env("NCCL_IB_GID_INDEX", "9");
    let (job, _) = serve(job, "127.0.0.1");
    let ended = run(&mut on(&adapter, &format!("doctor --json --as nccl --pid {}", job.child.id())));
    ended.reports(1, Some("gid-index-empty"));
    assert!(!ended.stdout.contains(KEY));
}
