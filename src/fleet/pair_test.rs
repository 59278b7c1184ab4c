//! Tests one pair of a fleet, on the agent that is the pair's client.

use super::bad_flows::BadFlows;
use super::message::{DirectionResult, Load, PairOutcome, Purpose, Task};
use crate::bench::Settings;
use crate::diagnose;
use crate::diagnose::kinds::*;
use crate::diagnose::speed::JudgedMeasurement;
use crate::job::{BandwidthTest, Findings, Job, JobSpec};
use crate::model::fleet::State;
use crate::model::gpu::MemoryName;
use crate::model::library::JobEnvironment;
use crate::model::{Direction, Finding, FindingRecord, Limit, Mode, Op, Pair, Plan, ProbeResult, Severity};
use crate::path::Ceiling;
use crate::peer::PeerSpec;
use std::sync::atomic::AtomicU64;

/// The queue depth on a software device, which is no faster with more. A slow link would take seconds to
/// drain more.
const SOFTWARE_DEPTH: u32 = 4;

/// Runs `task` with `peer`. In an incast, `await_others` returns once all senders are ready.
pub(super) fn run(
    peer: PeerSpec,
    task: &Task,
    library: Option<JobEnvironment>,
    await_others: impl FnOnce(),
) -> PairOutcome {
    let ([local, remote], load) = (task.picks.clone(), task.load);
    let spec = JobSpec {
        peer,
        picks: Pair { local, remote },
        rails: Default::default(),
        mtu: load.mtu,
        traffic_class: load.traffic_class,
        service_level: load.service_level,
        flow_label: None,
        host_arguments: String::new(),
        library,
        cm: false,
        gpus: Pair { local: load.gpus[0], remote: load.gpus[1] },
    };
    let mut outcome = PairOutcome::default();
    let tested = Job::start(&spec).and_then(|mut job| {
        job.join_fleet();
        job.open_gpus()?;
        outcome.memory = job.path.ends.each().map(|(host, end)| {
            let name = end.gpu.as_ref().map_or(MemoryName::Host, |gpu| gpu.id.api.into());
            (!spec.gpus[host].is_none()).then_some(name)
        });
        outcome.traffic_class = Some(job.path.traffic_class);
        outcome.mtus = Some(job.path.ends.each().map(|(_, end)| end.port.active_mtu));
        outcome.link_gbps = Ceiling::of(&job.path, 64 << 10).map(|ceiling| ceiling.link_gbps as f32);
        match task.purpose {
            Purpose::Incast => run_incast(&mut job, load, &mut outcome, await_others),
            purpose => both_ways(&mut job, load, &mut outcome, purpose == Purpose::Explain),
        }
    });
    outcome.causes.extend(tested.err().into_iter().flatten().map(FindingRecord::from));
    outcome
}

fn settings(job: &Job, load: Load, direction: Direction) -> Settings {
    // Hosts with software devices often share their processors, so these must not spin.
    let software = job.path.is_software();
    // Older EFA devices have no writes, and their sends are short.
    let op = if job.path.limits().largest(Op::Write).is_some() { Op::Write } else { Op::Send };
    Settings {
        direction,
        size_may_shrink: op == Op::Send,
        events: software || load.events,
        depth: software.then_some(SOFTWARE_DEPTH),
        ..Settings::new(Mode::Bandwidth, op, load.size, Limit::time(load.time))
    }
}

fn measure(job: &mut Job, settings: &Settings) -> Result<JudgedMeasurement, Findings> {
    job.measure(settings, &AtomicU64::new(0))
}

fn direction_result(judged: &JudgedMeasurement) -> DirectionResult {
    DirectionResult {
        state: State::Measured,
        gbps: judged.measurement.gbps() as f32,
        ceiling_gbps: judged.ceiling_gbps.map(|ceiling| ceiling as f32),
        slowness: judged.slowness().filter(|_| judged.shows_the_link()),
        others_gbps: judged.others_gbps() as f32,
        unjudged: false,
    }
}

/// The state of each direction, if the probe shows that at least one is dead.
fn dead_directions(probe: &ProbeResult) -> Option<[DirectionResult; 2]> {
    let fates = probe.each().map(|(_, outcome)| outcome);
    let silent = fates.iter().all(|outcome| outcome.fault.as_ref().is_some_and(|fault| fault.is_silence()));
    let state = |arrived| if arrived { State::Unanswered } else { State::Blocked };
    (silent && probe.any(|outcome| !outcome.arrived)).then(|| {
        fates.map(|outcome| DirectionResult { state: state(outcome.arrived), ..DirectionResult::default() })
    })
}

fn both_ways(job: &mut Job, load: Load, outcome: &mut PairOutcome, explain: bool) -> Result<(), Findings> {
    if let Some(mut sweep) = job.sweep_flows(load.flows)? {
        outcome.bad_flows = sweep.each().map(|(_, way)| BadFlows::of(way));
        if explain && outcome.bad_flows.iter().any(Option::is_some) {
            outcome.remarks.extend(job.trace_bad_flows(&mut sweep)?.into_iter().map(FindingRecord::from));
        }
    } else if let Some(results) = job.probe()?.as_ref().and_then(dead_directions) {
        outcome.results = results;
        if !explain {
            return Ok(());
        }
    }
    let (mut measured, mut unfilled_bond) = (Vec::new(), None);
    for (index, direction) in [Direction::Forward, Direction::Reverse].into_iter().enumerate() {
        let test = BandwidthTest {
            settings: settings(job, load, direction),
            verified_messages: 2,
            other_flows: 0,
            round_trip: None,
            min_gbps: load.min_gbps.map(Into::into),
            measure: &measure,
        };
        let (judged, explanation) = test.run(job)?;
        let unjudged = load.min_gbps.is_none() && diagnose::speed::is_unjudged(&job.path, &judged);
        outcome.results[index] = DirectionResult { unjudged, ..direction_result(&judged) };
        unfilled_bond = unfilled_bond.or(explanation.filter(|finding| *finding.kind == BOND_NOT_FILLED));
        measured.push(judged);
    }
    if explain {
        outcome.causes.extend(slow_gpus(job, load, &measured)?.into_iter().map(FindingRecord::from));
        explain_figures(job, load, &measured, outcome);
        outcome.causes.extend(unfilled_bond.map(FindingRecord::from));
    }
    Ok(())
}

/// The findings about each GPU that is slower than host memory, if any of the `results` is slow.
fn slow_gpus(job: &mut Job, load: Load, results: &[JudgedMeasurement]) -> Result<Findings, Findings> {
    let hosts = job.path.gpu_hosts();
    let mut findings = Findings::new();
    let slow = results.iter().filter(|judged| judged.slowness().is_some() && !hosts.is_empty());
    let repeat = |job: &mut Job, plan: &Plan| {
        measure(job, &Settings { qps: plan.qps, ..settings(job, load, plan.direction) })
    };
    let on_host = slow.map(|judged| job.with_gpu_of(None, |job| repeat(job, &judged.measurement.plan)));
    let on_host = on_host.collect::<Result<Vec<_>, _>>()?;
    for host in hosts {
        findings.extend(job.compare_gpu(host, &on_host.iter().collect::<Vec<_>>(), &repeat)?.1);
    }
    Ok(findings)
}

fn explain_figures(job: &mut Job, load: Load, results: &[JudgedMeasurement], outcome: &mut PairOutcome) {
    // A lowered ceiling explains a figure only if the figure reaches it.
    let at_ceiling = results.iter().all(|judged| judged.slowness().is_none());
    let limits = if at_ceiling { diagnose::choice::limits(&job.path, load.size) } else { Vec::new() };
    let excused = results.iter().all(|judged| judged.slowness().is_none() || judged.is_crowded_out());
    let is_cause = |finding: &Finding| {
        let seen =
            [&LOSSY_FABRIC, &PACKET_CORRUPTION, &FABRIC_PATH_COLLISION, &BOND_FAILOVER, &LINK_FLAP_ERRORS];
        let flow_control = [&SENDER_PAUSED, &RECEIVER_PAUSING, &RECEIVER_DISCARDING];
        (seen.contains(&finding.kind) || flow_control.contains(&finding.kind))
            && finding.severity > Severity::Note
            || excused && *finding.kind == PORT_SHARED
            || at_ceiling && [&PCIE_LINK_LIMITED, &LINK_RATE_LOW].contains(&finding.kind)
    };
    for finding in job.review(results, false).into_iter().chain(limits).chain(job.remarks.clone()) {
        if is_cause(&finding) { &mut outcome.causes } else { &mut outcome.remarks }.push(finding.into());
    }
}

fn run_incast(
    job: &mut Job,
    load: Load,
    outcome: &mut PairOutcome,
    await_others: impl FnOnce(),
) -> Result<(), Findings> {
    // The receiver has a thread for each sender, and cannot spin in them all.
    let settings = Settings { events: true, ..settings(job, load, Direction::Forward) };
    job.sweep_flows(load.flows)?;
    await_others();
    let judged = measure(job, &settings);
    outcome.congestion = job.congestion_signals();
    let judged = judged?;
    outcome.results[0] = direction_result(&judged);
    outcome.bytes = judged.measurement.completed.saturating_mul(judged.measurement.plan.size.into());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::InitiatorStats;
    use crate::model::{Measurement, Span};
    use crate::path::fixtures::{best, two_roce_hosts};
    use std::time::Duration;

    /// The result of a measurement on a link of 100 Gb/s.
    fn measured(size: u32, gbps: u64) -> DirectionResult {
        let path = best(&two_roce_hosts());
        let plan = Settings::new(Mode::Bandwidth, Op::Write, size, Limit::count(1))
            .plan(path.ends.local.port.limits, false);
        let whole =
            Span { messages: gbps * 1_000_000_000 / u64::from(size), elapsed: Duration::from_secs(8) };
        direction_result(&JudgedMeasurement::new(
            &path,
            Measurement::new(plan.unwrap(), InitiatorStats { whole, ..InitiatorStats::default() }, None),
        ))
    }

    #[test]
    fn small_messages_are_not_held_to_the_ceiling() {
        assert_eq!([256, 65_536].map(|size| measured(size, 10).slowness), [None, Some(Severity::Error)]);
    }
}
