//! Tests of path choice and fault diagnosis on the test adapter, a simulated RDMA device. The adapter also
//! fails any test in which rdmakit breaks a rule of real adapters.

use crate::harness::*;
use rdmakit_test_adapter::{Adapter, Profile};
use serde_json::Value;

fn roce() -> Adapter {
    Adapter::new(&Profile::CONNECTX_ROCE)
}

fn infiniband() -> Adapter {
    Adapter::new(&Profile::CONNECTX_IB).set("rails", 1)
}

fn first_finding(report: &Value) -> String {
    report["findings"][0].to_string()
}

#[test]
fn every_operation_keeps_the_rules_on_every_profile() {
    let _machine = together();
    for (profile, atomics) in
        [(&Profile::CONNECTX_ROCE, true), (&Profile::CONNECTX_IB, true), (&Profile::MINIMAL, false)]
    {
        let here = Adapter::new(profile);
        let (server, host) = serve(on(&here.clone().host(2), "serve"), "127.0.0.2");
        // Naming the devices spares the probing of InfiniBand's pairs each time.
        let devices = if profile.name == "connectx-ib" { "-d mlx5_1 --remote-device mlx5_1" } else { "" };
        for op in OPS {
            let atomic = op.ends_with("add") || op.ends_with("swap");
            let qps = if op == "channel" { 1 } else { 2 };
            for command in ["bw -b --verify", "bw -e", "lat --verify"] {
                let words = format!("{command} --op {op} -q {qps} -n 40 --json {host} {devices}");
                let ended = run(&mut on(&here, &words));
                if atomic && !atomics {
                    ended.reports(3, Some("unsupported"));
                } else {
                    ended.passes();
                }
            }
        }
        server.stop();
    }
}

#[test]
fn roce_v2_is_found_at_whatever_index_each_host_has_it() {
    let _machine = together();
    let here = roce();
    let path = &between(&here, &here.clone().set("gid-shift", 4).set("routers", 2), "ping -c 3 --json")
        .passes()["path"];
    assert_eq!([&path["local"]["gid_index"], &path["remote"]["gid_index"]], [5, 9]);
    assert_eq!([&path["protocol"], &path["remote"]["gid"]], ["roce-v2", "::ffff:127.0.0.2"]);
}

#[test]
fn infiniband_probes_for_the_pair_that_is_cabled() {
    let _machine = together();
    let here = Adapter::new(&Profile::CONNECTX_IB).pkeys(&[0x7fff, 0x8005]);
    let there = here.clone().pkeys(&[0x0005]).set("subnet", 1);
    let path = &between(&here, &there, "lat -n 3 --json").passes()["path"];
    assert_eq!([&path["local"]["device"], &path["remote"]["device"]], ["mlx5_1", "mlx5_1"]);
    let report = between(&here, &there, "ping -d mlx5_0 --json").reports(1, Some("rails-not-connected"));
    assert!(first_finding(&report).contains("-d mlx5_1"));
}

#[test]
fn what_is_beyond_a_device_is_unsupported() {
    let _machine = together();
    for words in ["-t 65", "-s 9M", "-s 64 -I 64", "-m 4096"] {
        run(&mut on(&Adapter::new(&Profile::MINIMAL), &format!("bw -n 1 --json {words}")))
            .reports(3, Some("unsupported"));
    }
}

#[test]
fn a_port_that_goes_down_mid_run_is_reported_as_that() {
    let _machine = together();
    for (remote, side) in [(false, "local"), (true, "remote")] {
        let healthy = roce();
        let failing = healthy.clone().down_after_bytes(20 << 20);
        let (here, there) = if remote { (&healthy, &failing) } else { (&failing, &healthy) };
        let report = between(here, there, "check --json").reports(1, Some("port-down"));
        assert!(
            report["findings"][0]["side"] == side && first_finding(&report).contains("went down"),
            "{report}"
        );
    }
}

#[test]
fn faults_on_one_host_are_placed_there() {
    let _machine = together();
    let (roce, infiniband) = (roce(), infiniband());
    for (here, there, id, side) in [
        (&roce, roce.clone().port_down(), "port-down", "remote"),
        (&infiniband, infiniband.clone().no_subnet_manager(), "no-subnet-manager", "remote"),
        (&infiniband, infiniband.clone().pkeys(&[0x8009]), "pkey-mismatch", "both"),
        (&roce, infiniband.clone(), "link-layer-mismatch", "both"),
    ] {
        assert_eq!(between(here, &there, "check --json").reports(1, Some(id))["findings"][0]["side"], side);
    }
}

#[test]
fn forced_gids_are_explained() {
    let _machine = together();
    let roce = roce();
    let ping = |there: &Adapter, words: &str| between(&roce, there, &format!("ping -c 3 --json {words}"));
    let mixed = ping(&roce, "-x 4 --remote-gid-index 5").reports(1, Some("gid-wrong-kind"));
    assert!(
        mixed["findings"][0]["side"] == "local" && first_finding(&mixed).contains("a probe passes"),
        "{mixed}"
    );
    ping(&roce, "-x 2").reports(1, Some("gid-index-empty"));
    ping(&roce.clone().set("gid-shift", 1), "-x 5 --remote-gid-index 5")
        .reports(1, Some("gid-index-differs"));
    assert_eq!(ping(&roce, "-x 4").reports(0, Some("gid-wrong-kind"))["verdict"], "warn");
    let routed = ping(&roce.clone().set("routers", 1), "-x 4").reports(1, Some("gid-wrong-kind"));
    assert!(first_finding(&routed).contains("-x 5 --remote-gid-index 5"), "{routed}");
    ping(&roce, "--remote-device mlx5_9").reports(3, Some("no-such-device"));
}

#[test]
fn mtu_faults_come_with_the_size_that_works() {
    let _machine = together();
    let roce = roce();
    let report = between(&roce, &roce.clone().black_hole_above(1024), "check --json")
        .reports(1, Some("path-mtu-blackhole"));
    assert!(first_finding(&report).contains("-m 1024"), "{report}");
    let report =
        between(&roce, &roce.clone().mtu(1024), "bw -n 9 --verify --json").reports(0, Some("mtu-mismatch"));
    assert_eq!(report["path"]["mtu"], 1024);
}

#[test]
fn an_open_server_sends_no_bulk_where_its_nonce_does_not_arrive() {
    let _machine = together();
    let (mut server, host) = serve(on(&infiniband().host(2), "serve --open"), "127.0.0.2");
    // The client is on another fabric, so no packet passes.
    run(&mut on(&infiniband(), &format!("bw --op read --open --json {host}")))
        .reports(1, Some("rails-not-connected"));
    assert_eq!(server.await_line("left after "), "0 runs");
}
