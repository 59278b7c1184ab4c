//! Property tests: spoilt snapshots and server replies go through the rules and into the terminal.

use super::terminal::{self, curve};
use super::{escape, host, records};
use crate::bench::Settings;
use crate::diagnose::audit::{audit, audit_pick, egress_to};
use crate::diagnose::speed::{self, JudgedMeasurement};
use crate::diagnose::traffic::Traffic;
use crate::diagnose::{choice, run};
use crate::fuzz::{assert_inert, assert_safe_fixes, edits, integer, spoil};
use crate::host::snapshot::Snapshot;
use crate::model::host_record::HostRecord;
use crate::model::{Fault, Finding, Host, InitiatorStats, Limit, Measurement, Mode, Op, Pair};
use crate::path::fixtures::{best, infiniband, ip, roce, two_roce_hosts};
use crate::path::{PortFilter, candidates};
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

#[rustfmt::skip]
const WORDS: &[&str] = &[
    "down", "init", "armed", "active", "ethernet", "infiniband", "unknown", "roce-v1", "roce-v2", "iwarp",
    "adapter", "kernel", "soft", "opens", "missing", "unlisted", "unlimited", "eth0", "bond0", "mlx5_2",
    "10.0.0.2", "::ffff:10.0.0.2", "fd00::1", "nvidia", "ib_core", "mlx_compat", "DMA", "layer2", "8-15",
];
#[rustfmt::skip]
const COUNTERS: &[&str] = &[
    "sent_pkts", "rcvd_pkts", "out_of_sequence", "out_of_seq_request", "packet_seq_err", "rcvd_seq_err",
    "implied_nak_seq_err", "out_of_buffer", "completer_retry_err", "local_ack_timeout_err", "symbol_error",
    "port_rcv_errors", "link_downed", "carrier_changes", "bond_link_failures", "rp_cnp_handled",
    "port_xmit_wait", "socket_overruns", "icrc_errors", "udp_in_datagrams", "udp_in_csum_errors",
    "duplicate_request", "rx_crc_errors_phy@eth0", "rx_pcs_symbol_err_phy@$(x)", "rx_discards_phy@`x`",
    "rx_prio3_pause_duration@;x", "tx_prio3_pause_duration@", "tx_pause_frames@eth1", "rx_crc_errors_phy",
];

fn check(findings: &[Finding]) {
    assert_safe_fixes(findings);
    let records: Vec<_> = findings.iter().cloned().map(Into::into).collect();
    assert_inert(&terminal::ending(&super::Run::new("check"), &records, false));
}

fn faults() -> Value {
    json!([
        { "fault": "unsupported", "what": "x" },
        { "fault": "refused", "why": "x" },
        { "fault": "verb", "text": "x", "errno": 12 },
        { "fault": "connect", "text": "x", "errno": 110 },
        { "fault": "memlock", "needed": 2048, "allowed": 1024 },
        { "fault": "device-gone", "device": "mlx5_0" },
        Fault::Completion { status: rdmakit_verbs::Status::RETRY_EXCEEDED, vendor: 1 },
        { "fault": "stalled", "seconds": 6 },
        { "fault": "wrong-data", "message": 1, "offset": 1 },
        { "fault": "wrong-count", "sent": 2, "received": 1 },
        { "fault": "lost", "sent": 2, "received": 1 },
    ])
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(200))]

    #[test]
    fn any_snapshot_can_be_audited_and_shown(edits in edits(WORDS), gid_index in prop::option::of(0..5u8)) {
        let good = serde_json::from_str(include_str!("../../tests/doctor/snapshot-v1.json")).unwrap();
        let snapshot: Snapshot = spoil(good, &edits, &[]);
        let device = snapshot.devices.first().map(|device| device.name.clone());
        check(&audit(&snapshot, Host::Remote, None));
        check(&audit(&snapshot, Host::Remote, device.as_ref().map(|device| (device, 1))));
        check(&audit_pick(&snapshot, &PortFilter { device, port: None, gid_index }));
        for table in [host::table::settings, host::table::ports, host::table::gids] {
            assert_inert(&host::table::sections([table(&snapshot), String::new()]));
        }
        serde_json::to_string(&HostRecord::new(&snapshot)).unwrap();
        for address in ["10.0.0.2", "192.0.2.1", "fe80::2"].map(ip) {
            match egress_to(&snapshot, address, None) {
                Ok(way) => assert_inert(&host::table::egress(address, &way)),
                Err(finding) => check(&[*finding]),
            }
        }
    }

    #[test]
    fn any_inventory_gives_a_path_or_a_reason(edits in edits(WORDS), ib: bool, size in 1..=1u32 << 30) {
        let mut views = two_roce_hosts();
        for (id, view) in [(1, &mut views.local), (2, &mut views.remote)] {
            let mut port = if ib { infiniband("mlx5_2", id, 1) } else { roce("mlx5_2", id, &["fd00::1"]) };
            port.pcie = serde_json::from_value(json!({ "function": "f", "lanes": 8, "speed": 8.0 })).unwrap();
            view.inventory.ports.truncate(usize::from(!ib));
            view.inventory.ports.push(port);
        }
        let remote = &mut views.remote;
        (remote.inventory, remote.pick) = spoil(json!([remote.inventory, remote.pick]), &edits, &[]);
        let paths = candidates(&views).map(|found| found.paths);
        let paths = paths.inspect_err(|why| check(&[choice::no_path(why, &views, None)])).unwrap_or_default();
        for (index, path) in paths.iter().enumerate() {
            check(&[choice::remarks(path, &paths[0]), choice::limits(path, size)].concat());
            check(choice::faster_path(&paths, index).as_slice());
            assert_inert(&terminal::path(path));
            let limits = path.ends.local.port.limits.common(path.ends.remote.port.limits);
            let settings = Settings::new(Mode::Bandwidth, Op::Send, size, Limit::count(1));
            if let Ok(plan) = settings.plan(limits, path.is_software()) {
                assert!(plan.depth <= limits.queue_depth, "{plan:?}");
            }
        }
    }

    #[test]
    fn any_stats_or_fault_can_be_judged_and_shown(edits in edits(&[]), lost in integer(), both: bool) {
        let span = json!({ "messages": 1000, "elapsed": { "secs": 1, "nanos": 5 } });
        let stats = |latency| json!({
            "whole": span, "steady": span, "latency": latency, "inline": false, "starved": span["elapsed"],
        });
        let latency =
            json!({ "min_us": 1, "mean_us": 2, "p50_us": 2, "p99_us": 3, "p999_us": 4, "max_us": 5 });
        let good = json!([[stats(Value::Null), stats(latency)], faults()]);
        let (all_stats, faults): ([InitiatorStats; 2], Vec<Fault>) = spoil(good, &edits, &[]);
        let path = best(&two_roce_hosts());
        let settings = Settings::new(Mode::Bandwidth, Op::Write, 65_536, Limit::count(1));
        let plan = settings.plan(path.ends.local.port.limits, false).unwrap();
        for stats in all_stats.clone() {
            let measurement = Measurement::new(plan.clone(), stats, both.then(|| all_stats[0].clone()));
            let judged = [JudgedMeasurement::new(&path, measurement.without_lost(lost))];
            assert_inert(&(terminal::step("x", &judged[0]) + &terminal::row(&judged[0])));
            assert_inert(&curve::draw(&[&judged[0]]));
            serde_json::to_string(&records::result("x", &judged[0])).unwrap();
            check(&speed::caveats(&judged));
            check(speed::too_slow(&path, &judged).or(speed::too_light(&judged[0])).as_slice());
        }
        for fault in faults {
            check(&[run::fault(&path, Host::Remote, &fault)]);
            assert_inert(&escape(&fault.to_string()));
        }
    }

    #[test]
    fn any_counters_can_be_explained(
        growth in prop::array::uniform2(prop::collection::vec((select(COUNTERS), integer()), 0..12)),
        packets in integer(),
        (failed, shared, software) in any::<(bool, bool, bool)>(),
    ) {
        let mut path = best(&two_roce_hosts());
        if software {
            path.ends.remote.port.kind = crate::host::DeviceKind::Kernel;
        }
        let [local, remote] = growth.map(|counters| counters.into_iter().collect());
        let traffic = Traffic { path: &path, growth: Pair { local, remote }, packets, shared };
        check(&traffic.impairments(failed));
        check(&traffic.pauses_in_failure().into_iter().chain(traffic.unread()).collect::<Vec<_>>());
        check(&traffic.link_change(failed).into_iter().chain(traffic.congestion()).collect::<Vec<_>>());
    }
}
