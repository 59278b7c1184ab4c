//! The findings about measured bandwidth and latency: too slow, or not to be taken at face value.

mod bond;
mod judged;

pub use bond::{across_members, part_of_bond};
pub use judged::JudgedMeasurement;
pub(super) use judged::TRICKLE;

use super::kinds::*;
use crate::model::{Direction, Finding, Measurement, Side};
use crate::path::Path;
use crate::units::{bytes, figure};
use std::time::Duration;

/// The shares of a ceiling from which a figure passes, and from which it is only a warning.
pub const PASS: f64 = 0.85;
pub const WARN: f64 = 0.60;
/// With this many, a bond's hash is all but sure to use every member.
pub const SEVERAL_QPS: u32 = 16;
/// With smaller messages, the CPU or the adapter may set the pace of a healthy link.
pub const LINK_FILLING_SIZE: u32 = 4096;
/// A busy CPU is reported if it may have left the link idle for this share of a run.
const NOTICEABLE: f64 = 0.03;

/// The findings that qualify these figures: lost messages, a shared port, a busy CPU or a long link.
pub fn caveats(results: &[JudgedMeasurement]) -> Vec<Finding> {
    results.iter().filter_map(loss).chain(remarks(results)).collect()
}

fn loss(judged: &JudgedMeasurement) -> Option<Finding> {
    let Measurement { lost, completed, plan, .. } = &judged.measurement;
    let summary = format!(
        "{lost} of {completed} messages of {} bytes were lost; the figure counts only those that arrived",
        plan.size
    );
    (*lost > 0).then(|| MESSAGES_LOST.warning(Side::Path, summary).fix(super::run::LOSS_FIX))
}

fn remarks(results: &[JudgedMeasurement]) -> Vec<Finding> {
    let other_clients = results
        .iter()
        .map(|judged| judged.measurement.other_clients)
        .max()
        .filter(|&other_clients| other_clients > 0)
        .map(|other_clients| {
            let clients = if other_clients == 1 {
                "another client's load".into()
            } else {
                format!("{other_clients} loads of other clients")
            };
            PORT_SHARED
                .note(
                    Side::Remote,
                    format!("{clients} shared the server's port, so these figures are not the link's best"),
                )
                .fix("run it again when the server is idle")
        });
    let shared = other_clients.or_else(|| port_in_use(results));
    let exceeded = results.iter().find_map(ceiling_exceeded);
    [shared, exceeded, host_busy(results), long_link(results)].into_iter().flatten().collect()
}

fn ceiling_exceeded(judged: &JudgedMeasurement) -> Option<Finding> {
    let (gbps, derived) = (figure(judged.measurement.gbps()), figure(judged.disproved_gbps?));
    let instead = judged.ceiling_gbps.map_or("no percentage is given".into(), |next| {
        format!("the next candidate, {}, takes its place", figure(next))
    });
    let summary = format!(
        "{gbps} Gb/s is above the derived ceiling of {derived}, so that ceiling was wrong and {instead}"
    );
    let fix = "compare the rates in `rdmakit devices` on both hosts with those of their switch ports";
    Some(CEILING_EXCEEDED.note(Side::Both, summary).fix(fix))
}

/// Whether a figure should have been compared with a link's rate and could not be. Software devices and a
/// loop within one port have no link.
pub fn is_unjudged(path: &Path, judged: &JudgedMeasurement) -> bool {
    judged.shows_the_link() && judged.ceiling_gbps.is_none() && !path.is_software() && !path.is_one_port()
}

pub const GIVE_MINIMUM: &str = "give --min-gbps, with about 85% of what the link should carry";

/// The finding that keeps figures on an adapter from passing in silence when nothing has judged them.
pub fn not_judged(path: &Path, results: &[JudgedMeasurement]) -> Option<Finding> {
    if path.is_one_port() && !path.is_software() {
        let summary = "both ends are on one port, so no link was tested and the speed was not judged";
        let fix = "test against another host, or compare these figures with those of a port that works";
        return Some(SPEED_NOT_JUDGED.note(Side::Local, summary).fix(fix));
    }
    let unjudged: Vec<_> = results.iter().filter(|judged| is_unjudged(path, judged)).collect();
    let why = if unjudged.first()?.disproves_ceiling() {
        "it is above every rate that the hosts report, so the link's true rate is unknown"
    } else if path.is_iwarp() {
        "no ceiling is derived for iWARP"
    } else if path.is_efa() {
        "no ceiling is derived for EFA"
    } else {
        "a port does not report its rate"
    };
    let finding = SPEED_NOT_JUDGED.warning(Side::Path, format!("the speed was not judged: {why}"));
    Some(finding.all_evidence(unjudged.iter().map(|judged| judged.against_ceiling())).fix(GIVE_MINIMUM))
}

fn port_in_use(results: &[JudgedMeasurement]) -> Option<Finding> {
    let (host, gbps) =
        results.iter().filter_map(|judged| judged.others).max_by(|a, b| a.1.total_cmp(&b.1))?;
    let summary = format!(
        "the port carried {} Gb/s of other traffic while the test paused, so these figures are not the \
         link's best",
        figure(gbps)
    );
    Some(PORT_SHARED.note(host, summary).fix(super::wording::WHEN_IDLE))
}

fn long_link(results: &[JudgedMeasurement]) -> Option<Finding> {
    let round_trip_us = results.iter().find_map(|judged| judged.long_trip_us)?;
    let bound = results.iter().filter(|judged| judged.long_trip_us.is_some());
    let summary = format!(
        "the round trip of {} us, and not the link's rate, limits these figures",
        figure(round_trip_us)
    );
    let finding = TEST_TOO_LIGHT
        .warning(Side::Path, summary)
        .all_evidence(bound.map(|judged| {
            format!("{}, with {} in flight", judged.against_ceiling(), bytes(judged.in_flight()))
        }))
        .fix(
            "if the hosts are that far apart, keep more in flight, as with `rdmakit bw -q 64 -t 512`; if \
             not, look at the route and at its queues",
        );
    Some(finding)
}

fn host_busy(results: &[JudgedMeasurement]) -> Option<Finding> {
    let worst = results.iter().max_by(|a, b| a.measurement.starved.total_cmp(&b.measurement.starved))?;
    let side = match worst.measurement.plan.direction {
        Direction::Forward => Side::Local,
        Direction::Reverse => Side::Remote,
        Direction::Both => Side::Both,
    };
    let percent = 100.0 * worst.measurement.starved;
    worst.was_starved().then(|| {
        HOST_BUSY
            .note(
                side,
                format!(
                    "other work kept the measuring thread off its CPU, so the link may have stood idle for \
                     {percent:.0}% of a run"
                ),
            )
            .fix("give it an idle core, as with `taskset -c CPU`, or keep more in flight with `bw -t`")
    })
}

/// The finding for a figure that the test's own settings, rather than the network, kept low.
pub fn too_light(judged: &JudgedMeasurement) -> Option<Finding> {
    const ENOUGH_IN_FLIGHT: u64 = 64 << 10;
    const ENOUGH_TIME: Duration = Duration::from_millis(1);
    let Measurement { plan, span, .. } = &judged.measurement;
    let in_flight = u64::from(plan.size) * u64::from(plan.depth) * u64::from(plan.qps);
    let why = if in_flight < ENOUGH_IN_FLIGHT && !plan.op.is_atomic() {
        format!(
            "at most {} are in flight, so this figure shows the round trip and the CPU, and not the link",
            bytes(in_flight)
        )
    } else if span.elapsed < ENOUGH_TIME && plan.limit.count.is_some() {
        "the run was over within a millisecond, so this figure shows its start, and not the link".to_owned()
    } else {
        return None;
    };
    let finding = TEST_TOO_LIGHT
        .note(Side::Local, why)
        .fix("run `rdmakit tune` with the same options to see what each change gains");
    judged.share().is_none_or(|share| share < PASS).then_some(finding)
}

/// `check`'s verdict on its bandwidth figures.
pub fn too_slow(path: &Path, results: &[JudgedMeasurement]) -> Option<Finding> {
    let slow: Vec<_> = results.iter().filter(|judged| judged.slowness().is_some()).collect();
    let worst = slow.iter().filter_map(|judged| judged.share()).min_by(f64::total_cmp)?;
    let summary = format!("bandwidth is {:.0}% of what this path can carry", (100.0 * worst).floor());
    let finding =
        BANDWIDTH_LOW.at(slow.iter().filter_map(|judged| judged.slowness()).max()?, Side::Path, summary);
    let [local, remote] =
        path.ends.each().map(|(_, end)| format!("`rdmakit check -d {}` on {}", end.port.device, end.host));
    Some(finding.all_evidence(slow.iter().map(|judged| judged.against_ceiling())).fix(format!(
        "deal with any other finding first. Then {local} and {remote} test each adapter and its PCIe without \
         the network: if one is as slow as this, the fault is in that host. If neither is, test each \
         against a third host, to find whose link it is"
    )))
}

/// Compares two runs of one queue pair under a slow flow label with a run that filled the link under another.
pub fn slow_flow(
    (slow_label, [first, again]): (u32, [&JudgedMeasurement; 2]),
    (fast_label, fast): (u32, &JudgedMeasurement),
) -> Option<Finding> {
    let undisturbed = !again.was_starved() && again.measurement.other_clients == 0;
    let still_slow = again.slowness().is_some() && again.measurement.gbps() < PASS * fast.measurement.gbps();
    let under = |(label, run): (u32, &JudgedMeasurement)| {
        format!("under flow label {label}, {}", run.against_ceiling())
    };
    let summary =
        "some flows are slow and others fill the path: one of several parallel links is slower, or busy";
    (undisturbed && still_slow).then(|| {
        SOME_FLOWS_SLOW
            .warning(Side::Path, summary)
            .all_evidence([(slow_label, first), (fast_label, fast), (slow_label, again)].map(under))
            .fix(format!(
                "run `rdmakit bw --flow-label {slow_label} -D 60`, and see which bond member or uplink \
                 carries it"
            ))
    })
}

/// For a path that `many` queue pairs filled and `one` did not, under any flow label that was tried.
pub fn needs_several_qps(one: &JudgedMeasurement, many: &JudgedMeasurement) -> Finding {
    ONE_QP_LIMITED
        .note(Side::Path, "one queue pair does not fill this path; several do")
        .all_evidence([one, many].map(JudgedMeasurement::against_ceiling))
        .fix("have applications use several queue pairs, as NCCL_IB_QPS_PER_CONNECTION does")
}

/// The finding for a missed --min-gbps. A sweep passes if its best size does.
pub fn below_minimum<'a>(
    results: impl Iterator<Item = &'a JudgedMeasurement>,
    minimum: f64,
) -> Option<Finding> {
    let best = results.map(|judged| &judged.measurement).max_by(|a, b| a.gbps().total_cmp(&b.gbps()))?;
    let summary =
        format!("{} reaches {} Gb/s, below the {minimum} of --min-gbps", best.plan.op, figure(best.gbps()));
    (best.gbps() < minimum).then(|| {
        BELOW_MIN_GBPS
            .error(Side::Path, summary)
            .fix("deal with any other finding; `rdmakit check` compares the link with its ceiling")
    })
}

/// The finding for an exceeded --max-latency-us. A sweep passes if its best size does.
pub fn above_maximum<'a>(
    results: impl Iterator<Item = &'a JudgedMeasurement>,
    maximum_us: f64,
) -> Option<Finding> {
    let best = results
        .filter_map(|judged| judged.measurement.latency)
        .min_by(|a, b| a.p50_us.total_cmp(&b.p50_us))?;
    let summary = format!(
        "the median round trip is {} us, above the {maximum_us} of --max-latency-us",
        figure(best.p50_us)
    );
    (best.p50_us > maximum_us).then(|| {
        ABOVE_MAX_LATENCY
            .error(Side::Path, summary)
            .evidence(format!("the shortest is {} us", figure(best.min_us)))
            .fix(
                "if the shortest is too long as well, look at the route and the distance; if not, at \
                 queueing and busy CPUs",
            )
    })
}

#[cfg(test)]
pub mod tests;
