//! Tests of how bandwidth figures are judged against their ceilings.

use super::*;
use crate::bench::Settings;
use crate::host::counters::Growth;
use crate::model::{InitiatorStats, Limit, Mode, Op, Pair, Severity, Span};
use crate::path::fixtures::{best, two_roce_hosts};

/// A measurement of 64 KiB writes on a link of 100 Gb/s with MTU 1024.
pub fn judged(mib_per_second: f64) -> JudgedMeasurement {
    let path = best(&two_roce_hosts());
    let plan = Settings::new(Mode::Bandwidth, Op::Write, 65_536, Limit::count(1))
        .plan(path.ends.local.port.limits, false);
    let whole = Span { messages: (mib_per_second * 1600.0) as u64, elapsed: Duration::from_secs(100) };
    JudgedMeasurement::new(
        &path,
        Measurement::new(plan.unwrap(), InitiatorStats { whole, ..InitiatorStats::default() }, None),
    )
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
    let verdicts = [0.851, 0.849, 0.601, 0.599]
        .map(|share| too_slow(&[judged(share * ceiling)]).map(|finding| finding.severity));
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
fn a_slow_flow_is_told_from_a_bond_and_from_a_hiccup() {
    let (path, one, many) = (best(&two_roce_hosts()), judged(2700.0), judged(22_000.0));
    let fast = judged(10_800.0);
    assert_eq!(slow_flow((256, [&one, &one]), (258, &fast)).unwrap().kind, &SOME_FLOWS_SLOW);
    assert!(slow_flow((256, [&one, &fast]), (258, &fast)).is_none());
    let bond = needs_several_qps(&path, &one, &many);
    assert!(bond.kind == &BOND_SINGLE_FLOW && !bond.evidence[1].contains('%'), "{:?}", bond.evidence);
}

#[test]
fn a_shared_port_is_not_failed() {
    let mut half = judged(5000.0);
    half.measurement.other_clients = 1;
    assert_eq!((half.slowness(), caveats(&[half])[0].kind), (Some(Severity::Warning), &PORT_SHARED));
}
