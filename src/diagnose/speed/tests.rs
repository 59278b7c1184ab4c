//! Tests of how bandwidth figures are judged against their ceilings.

use super::*;
use crate::bench::Settings;
use crate::host::DeviceKind;
use crate::host::counters::Growth;
use crate::host::inventory::UsablePort;
use crate::model::{InitiatorStats, Limit, Mode, Op, Pair, PcieLink, Severity, Span};
use crate::name::Name;
use crate::path::fixtures::{best, two_roce_hosts};
use rdmakit_verbs::Transport;

/// A measurement of 64 KiB writes on a link of 100 Gb/s with MTU 1024.
pub fn judged(mib_per_second: f64) -> JudgedMeasurement {
    judged_on(&best(&two_roce_hosts()), 1, mib_per_second * 8.388_608e-3)
}

fn judged_on(path: &Path, qps: u32, gbps: f64) -> JudgedMeasurement {
    let settings = Settings { qps, ..Settings::new(Mode::Bandwidth, Op::Write, 65_536, Limit::count(1)) };
    let plan = settings.plan(path.ends.local.port.limits, false).unwrap();
    let whole = Span { messages: (gbps * 1e11 / 8.0 / 65_536.0) as u64, elapsed: Duration::from_secs(100) };
    let stats = InitiatorStats { whole, ..InitiatorStats::default() };
    JudgedMeasurement::new(path, Measurement::new(plan, stats, None))
}

/// A path of 100 Gb/s with MTU 1024, after `change` to both its ports.
fn path_with(change: impl Fn(&mut UsablePort)) -> Path {
    let mut path = best(&two_roce_hosts());
    change(&mut path.ends.local.port);
    change(&mut path.ends.remote.port);
    path
}

fn ceiling(path: &Path, qps: u32, gbps: f64) -> Option<f64> {
    judged_on(path, qps, gbps).ceiling_gbps.map(f64::round)
}

#[test]
fn one_queue_pair_is_held_to_a_member_and_many_to_the_bond() {
    let mut bond = path_with(|port| port.total_gbps = Some(400.0));
    assert_eq!([1, 2, 16].map(|qps| ceiling(&bond, qps, 90.0)), [93.0, 185.0, 370.0].map(Some));
    // An adapter that spreads one queue pair over its links is held to them all.
    assert_eq!(ceiling(&bond, 1, 200.0), Some(370.0));
    assert_eq!(ceiling(&Path { flow_label: Some(7), ..bond.clone() }, 16, 90.0), Some(93.0));
    // A released peer sends no total.
    bond.ends.remote.port.total_gbps = None;
    assert_eq!(ceiling(&bond, 16, 90.0), Some(93.0));
}

#[test]
fn a_bond_that_carries_only_one_members_rate_fails() {
    let bond = path_with(|port| port.total_gbps = Some(200.0));
    let verdict = |many: &JudgedMeasurement| {
        let finding = across_members(&bond, &judged_on(&bond, 1, 90.0), many)?;
        Some((finding.kind.id, finding.severity))
    };
    assert_eq!(verdict(&judged_on(&bond, 16, 180.0)), Some(("bond-single-flow", Severity::Note)));
    let mut half = judged_on(&bond, 16, 91.0);
    assert_eq!(verdict(&half), Some(("bond-not-filled", Severity::Error)));
    half.measurement.starved = 0.5;
    assert_eq!(verdict(&half), None);
}

#[test]
fn a_disproved_ceiling_gives_way_to_the_next_candidate() {
    let mut path = path_with(|port| port.highest_gbps = Some(400.0));
    assert_eq!([90.0, 125.0, 380.0].map(|gbps| ceiling(&path, 1, gbps)), [Some(93.0), Some(370.0), None]);
    let raised = [judged_on(&path, 1, 125.0)];
    assert_eq!((raised[0].slowness(), caveats(&raised)[0].kind), (Some(Severity::Error), &CEILING_EXCEEDED));
    crate::path::raise_disproved_rates(&mut path, 65_536, 125.0);
    assert_eq!(ceiling(&path, 16, 90.0), Some(370.0));

    let link = PcieLink { function: Name::new("0000:01:00.0"), lanes: 8, speed: 8.0 };
    let narrow = path_with(|port| port.pcie = Some(link.clone()));
    assert_eq!([55.0, 59.5, 70.0].map(|gbps| ceiling(&narrow, 1, gbps)), [Some(58.0), Some(60.0), None]);
}

#[test]
fn a_figure_on_an_adapter_is_never_left_unjudged_in_silence() {
    let severity = |path: &Path, gbps| Some(not_judged(path, &[judged_on(path, 1, gbps)])?.severity);
    let plain = path_with(|_| ());
    assert_eq!((severity(&plain, 90.0), severity(&plain, 125.0)), (None, Some(Severity::Warning)));
    assert_eq!(severity(&path_with(|port| port.data_gbps = None), 90.0), Some(Severity::Warning));
    assert_eq!(severity(&path_with(|port| port.transport = Transport::Iwarp), 90.0), Some(Severity::Warning));
    assert_eq!(severity(&path_with(|port| port.node_guid = 1), 90.0), Some(Severity::Note));
    assert_eq!(severity(&path_with(|port| port.kind = DeviceKind::Kernel), 90.0), None);
}

#[test]
fn the_two_field_results_pass() {
    for (mib, percent) in [(10_829.17, 98.0), (10_313.14, 93.0)] {
        assert_eq!(((100.0 * judged(mib).share().unwrap()).round(), judged(mib).slowness()), (percent, None));
    }
}

#[test]
fn the_verdict_turns_at_85_and_60_percent() {
    let ceiling = 92.586 / 8.388_608e-3;
    let verdicts = [0.851, 0.849, 0.601, 0.599].map(|share| {
        too_slow(&best(&two_roce_hosts()), &[judged(share * ceiling)]).map(|finding| finding.severity)
    });
    assert_eq!(verdicts, [None, Some(Severity::Warning), Some(Severity::Warning), Some(Severity::Error)]);
}

#[test]
fn a_figure_above_the_ceiling_gets_no_percentage() {
    let fast = [judged(22_000.0)];
    assert_eq!((fast[0].share(), caveats(&fast)[0].kind), (None, &CEILING_EXCEEDED));
}

#[test]
fn a_link_is_not_failed_for_a_busy_cpu() {
    let mut half = judged(5000.0);
    half.measurement.starved = 0.1;
    assert_eq!(half.slowness(), Some(Severity::Error));
    half.measurement.starved = 0.5;
    assert_eq!((half.slowness(), caveats(&[half])[0].kind), (Some(Severity::Warning), &HOST_BUSY));
}

#[test]
fn a_running_job_excuses_only_what_it_takes_in_that_direction() {
    let last_received = |mib, counter: &str, gbps: u64| {
        let mut judged = judged(mib);
        let remote = [(counter, gbps * 1_000_000_000 / 32)].into_iter().collect();
        judged.note_others(&Pair { local: Growth::default(), remote });
        (
            judged.slowness().unwrap(),
            caveats(&[judged]).first().map(|finding| (finding.kind.id, finding.side)),
        )
    };
    let shared = Some(("port-shared", Side::Remote));
    assert_eq!(last_received(5000.0, "port_rcv_data", 50), (Severity::Warning, shared));
    assert_eq!(last_received(60.0, "port_rcv_data", 60), (Severity::Error, shared));
    assert_eq!(last_received(1000.0, "port_rcv_data", 10), (Severity::Error, shared));
    assert_eq!(last_received(5000.0, "port_xmit_data", 50), (Severity::Error, None));
    assert_eq!(last_received(5000.0, "port_rcv_data", 1), (Severity::Error, None));
}

#[test]
fn a_link_is_not_failed_for_its_length() {
    // 32 MiB are in flight, which a round trip of 20 ms turns into 1600 MiB a second.
    let full_window = [judged(1590.0).over(20_000.0)];
    assert_eq!(
        (full_window[0].slowness(), caveats(&full_window)[0].kind),
        (Some(Severity::Warning), &TEST_TOO_LIGHT)
    );
    for (mib, round_trip_us) in [(800.0, 20_000.0), (4000.0, 20_000.0), (1590.0, 3.0), (1590.0, 0.0)] {
        assert_eq!(judged(mib).over(round_trip_us).slowness(), Some(Severity::Error));
    }
}

#[test]
fn a_slow_flow_is_told_from_a_hiccup() {
    let one = judged(2700.0);
    let fast = judged(10_800.0);
    assert_eq!(slow_flow((256, [&one, &one]), (258, &fast)).unwrap().kind, &SOME_FLOWS_SLOW);
    assert!(slow_flow((256, [&one, &fast]), (258, &fast)).is_none());
}

#[test]
fn a_shared_port_is_not_failed() {
    let mut half = judged(5000.0);
    half.measurement.other_clients = 1;
    assert_eq!((half.slowness(), caveats(&[half])[0].kind), (Some(Severity::Warning), &PORT_SHARED));
}
