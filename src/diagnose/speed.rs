//! Judging a figure.

use super::kinds::*;
use super::{Finding, Severity, Side};
use crate::bench::{Direction, MAX_READS, Measurement, Mode, Op};
use crate::host::counters::Counters;
use crate::path::{Ceiling, Host, Pair, Path};
use crate::units::{bytes, figure};
use std::time::Duration;

/// The shares of a ceiling from which a figure passes, and from which it is only a warning.
pub const PASS: f64 = 0.85;
pub const WARN: f64 = 0.60;
/// With this many, a bond's hash is all but sure to use every member.
pub const SEVERAL_QPS: u32 = 16;
/// With smaller messages, the CPU or the adapter may set the pace of a healthy link.
pub const LINK_FILLING_SIZE: u32 = 4096;
/// Above this share, a figure is beyond what the error of measurement explains.
const IMPOSSIBLE: f64 = 1.01;
/// Other traffic below this share of the ceiling explains nothing.
const TRICKLE: f64 = 0.05;
/// The share of a run from which a measuring thread's absence is worth a word.
const NOTICEABLE: f64 = 0.03;

/// A measurement beside the most that its path could carry.
#[derive(Clone, Debug)]
pub struct Rated {
    pub measurement: Measurement,
    /// `None` where there is none, or the figure shows that it was wrong.
    pub ceiling_gbps: Option<f64>,
    disproved_gbps: Option<f64>,
    /// Whose port other programs loaded in this run's direction, and with how many Gb/s.
    others: Option<(Host, f64)>,
    /// The shortest round trip, if it is so long that what was in flight could not fill the link.
    long_trip_us: Option<f64>,
}

impl Rated {
    pub fn new(path: &Path, measurement: Measurement) -> Self {
        let plan = &measurement.plan;
        let directions = if plan.direction == Direction::Both { 2.0 } else { 1.0 };
        let ceiling = Ceiling::of(path, plan.size)
            .filter(|_| plan.mode == Mode::Bandwidth && plan.features.rate.is_none())
            .map(|ceiling| directions * ceiling.gbps);
        let holds = |ceiling: &f64| measurement.gbps() <= IMPOSSIBLE * ceiling;
        Self {
            ceiling_gbps: ceiling.filter(holds),
            disproved_gbps: ceiling.filter(|ceiling| !holds(ceiling)),
            others: None,
            long_trip_us: None,
            measurement,
        }
    }

    /// `growth` is that of the ports' counters over a `pause` in which the test sent nothing.
    pub fn note_others(&mut self, growth: &Pair<Counters>, pause: Duration) {
        let plan = &self.measurement.plan;
        let (forward, reverse) = (plan.direction != Direction::Reverse, plan.direction != Direction::Forward);
        let (outward, inward) = if plan.op == Op::Read { (reverse, forward) } else { (forward, reverse) };
        let load = |(host, counters): (Host, &Counters)| {
            let (sends, receives) = if host == Host::Local { (outward, inward) } else { (inward, outward) };
            let bytes = f64::from(u8::from(sends)) * counters.bytes_sent() as f64
                + f64::from(u8::from(receives)) * counters.bytes_received() as f64;
            (host, bytes * 8e-9 / pause.as_secs_f64())
        };
        let heaviest = growth.each().map(load).into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
        self.others =
            heaviest.filter(|&(_, gbps)| self.ceiling_gbps.is_some_and(|ceiling| gbps >= TRICKLE * ceiling));
    }

    pub fn others_gbps(&self) -> f64 {
        self.others.map_or(0.0, |(_, gbps)| gbps)
    }

    /// Whether other programs' traffic is all that keeps it from passing.
    pub fn is_crowded_out(&self) -> bool {
        self.others.is_some() && self.reaches(PASS)
    }

    /// Whether it is this share of what other programs left free.
    fn reaches(&self, share: f64) -> bool {
        self.ceiling_gbps
            .is_some_and(|ceiling| self.measurement.gbps() >= share * (ceiling - self.others_gbps()))
    }

    /// Takes the path's shortest round trip into account.
    pub fn over(self, round_trip_us: f64) -> Self {
        let window_gbps = self.in_flight() as f64 * 8e-3 / round_trip_us;
        // A figure well above that shows that the round trip was a passing queue's.
        let binds =
            self.slowness().is_some() && (PASS..1.1).contains(&(self.measurement.gbps() / window_gbps));
        Self { long_trip_us: binds.then_some(round_trip_us), ..self }
    }

    /// The most bytes that the run had under way.
    fn in_flight(&self) -> u64 {
        let plan = &self.measurement.plan;
        let depth = if plan.op.fetches() { plan.depth.min(MAX_READS.into()) } else { plan.depth };
        u64::from(plan.size) * u64::from(depth) * u64::from(plan.qps)
    }

    pub fn share(&self) -> Option<f64> {
        self.ceiling_gbps.map(|ceiling| self.measurement.gbps() / ceiling)
    }

    /// Whether its settings are ones with which a healthy link is filled.
    pub fn shows_the_link(&self) -> bool {
        let plan = &self.measurement.plan;
        plan.mode == Mode::Bandwidth
            && plan.size >= LINK_FILLING_SIZE
            && plan.depth > 1
            && plan.verify.is_none()
    }

    pub fn disproves_ceiling(&self) -> bool {
        self.disproved_gbps.is_some()
    }

    /// How bad it is, if it is too slow. A link cannot be failed for its length, for others' load, or for
    /// time in which it was given nothing to carry.
    pub fn slowness(&self) -> Option<Severity> {
        self.share().filter(|&share| share < PASS)?;
        let excused = self.long_trip_us.is_some() || self.measurement.rivals > 0;
        Some(if excused || self.reaches(WARN * (1.0 - self.measurement.starved)) {
            Severity::Warning
        } else {
            Severity::Error
        })
    }

    fn against_ceiling(&self) -> String {
        let Measurement { plan, .. } = &self.measurement;
        let (gbps, plural) = (figure(self.measurement.gbps()), if plan.qps == 1 { "" } else { "s" });
        let share = self.share().zip(self.ceiling_gbps);
        let share =
            share.map(|(share, ceiling)| format!(", {:.0}% of {}", (100.0 * share).floor(), figure(ceiling)));
        format!(
            "{} reaches {gbps} Gb/s on {} queue pair{plural}{}",
            plan.op,
            plan.qps,
            share.unwrap_or_default()
        )
    }
}

/// What a reader must know to read these figures rightly.
pub fn caveats(results: &[Rated]) -> Vec<Finding> {
    results.iter().filter_map(loss).chain(remarks(results)).collect()
}

fn loss(rated: &Rated) -> Option<Finding> {
    let Measurement { lost, completed, plan, .. } = &rated.measurement;
    let summary = format!(
        "{lost} of {completed} messages of {} bytes were lost; the figure counts only those that arrived",
        plan.size
    );
    (*lost > 0).then(|| MESSAGES_LOST.warning(Side::Path, summary).fix(super::run::LOSS_FIX))
}

fn remarks(results: &[Rated]) -> Vec<Finding> {
    let rivals = results.iter().map(|rated| rated.measurement.rivals).max().filter(|&rivals| rivals > 0).map(
        |rivals| {
            let clients = if rivals == 1 {
                "another client's load".into()
            } else {
                format!("{rivals} loads of other clients")
            };
            PORT_SHARED
                .note(
                    Side::Remote,
                    format!("{clients} shared the server's port, so these figures are not the link's best"),
                )
                .fix("run it again when the server is idle")
        },
    );
    let exceeded = results.iter().find_map(|rated| {
        let (gbps, ceiling) = (figure(rated.measurement.gbps()), figure(rated.disproved_gbps?));
        Some(
            CEILING_EXCEEDED
                .note(Side::Both, format!("{gbps} Gb/s is above the derived ceiling of {ceiling}, so that ceiling was wrong and no percentage is given"))
                .fix("compare the figure with the real link speed yourself; a bond's port may report one member's rate"),
        )
    });
    let shared = rivals.or_else(|| port_in_use(results));
    [shared, exceeded, host_busy(results), long_link(results)].into_iter().flatten().collect()
}

fn port_in_use(results: &[Rated]) -> Option<Finding> {
    let (host, gbps) = results.iter().filter_map(|rated| rated.others).max_by(|a, b| a.1.total_cmp(&b.1))?;
    let summary = format!(
        "the port carried {} Gb/s of other traffic while the test paused, so these figures are not the link's best",
        figure(gbps)
    );
    Some(PORT_SHARED.note(host, summary).fix(super::wording::WHEN_IDLE))
}

fn long_link(results: &[Rated]) -> Option<Finding> {
    let round_trip_us = results.iter().find_map(|rated| rated.long_trip_us)?;
    let bound = results.iter().filter(|rated| rated.long_trip_us.is_some());
    let summary = format!(
        "the round trip of {} us, and not the link's rate, limits these figures",
        figure(round_trip_us)
    );
    let finding = TEST_TOO_LIGHT
        .warning(Side::Path, summary)
        .all_evidence(bound.map(|rated| format!("{}, with {} in flight", rated.against_ceiling(), bytes(rated.in_flight()))))
        .fix("if the hosts are that far apart, keep more in flight, as with `rdmakit bw -q 64 -t 512`; if not, look at the route and at its queues");
    Some(finding)
}

fn host_busy(results: &[Rated]) -> Option<Finding> {
    let worst = results.iter().max_by(|a, b| a.measurement.starved.total_cmp(&b.measurement.starved))?;
    let side = match worst.measurement.plan.direction {
        Direction::Forward => Side::Local,
        Direction::Reverse => Side::Remote,
        Direction::Both => Side::Both,
    };
    let percent = 100.0 * worst.measurement.starved;
    (worst.measurement.starved >= NOTICEABLE).then(|| {
        HOST_BUSY
            .note(side, format!("other work kept the measuring thread off its CPU, so the link may have stood idle for {percent:.0}% of a run"))
            .fix("give it an idle core, as with `taskset -c CPU`, or keep more in flight with `bw -t`")
    })
}

/// For one figure that its own settings, rather than the network, kept low.
pub fn too_light(rated: &Rated) -> Option<Finding> {
    const ENOUGH_IN_FLIGHT: u64 = 64 << 10;
    const ENOUGH_TIME: Duration = Duration::from_millis(1);
    let Measurement { plan, span, .. } = &rated.measurement;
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
    rated.share().is_none_or(|share| share < PASS).then_some(finding)
}

/// `check`'s verdict on its bandwidth figures.
pub fn too_slow(results: &[Rated]) -> Option<Finding> {
    let slow: Vec<_> = results.iter().filter(|rated| rated.slowness().is_some()).collect();
    let worst = slow.iter().filter_map(|rated| rated.share()).min_by(f64::total_cmp)?;
    let summary = format!("bandwidth falls to {:.0}% of what this path can carry", (100.0 * worst).floor());
    let finding =
        BANDWIDTH_LOW.at(slow.iter().filter_map(|rated| rated.slowness()).max()?, Side::Path, summary);
    Some(finding.all_evidence(slow.iter().map(|rated| rated.against_ceiling())).fix(
        "deal with any other finding first; then run `rdmakit check` on each host alone, which tests its adapter and PCIe \
         without the network, and against a third host, which tells a slow or busy link between these two from a slow host",
    ))
}

/// Why `many` queue pairs filled a link and `one` did not. Where flow labels choose the way, `label` is the
/// one that it had, and `again` repeats it under any.
pub fn one_against_many<E>(
    path: &Path,
    (one, many): (&Rated, &Rated),
    label: Option<u32>,
    mut again: impl FnMut(u32) -> Result<Rated, E>,
) -> Result<Option<Finding>, E> {
    const OTHER_FLOWS: u32 = 3;
    let Some(label) = label else { return Ok(Some(needs_several_qps(path, one, many))) };
    for other in (1..=OTHER_FLOWS).map(|step| label ^ step) {
        let fast = again(other)?;
        if fast.slowness().is_some() {
            continue;
        }
        // Once may have been a hiccup.
        let slow = again(label)?;
        let undisturbed = slow.measurement.starved < NOTICEABLE && slow.measurement.rivals == 0;
        let differs = undisturbed
            && slow.slowness().is_some()
            && slow.measurement.gbps() < PASS * fast.measurement.gbps();
        return Ok(differs.then(|| {
            let under = |(label, rated): (u32, &Rated)| format!("under flow label {label}, {}", rated.against_ceiling());
            SOME_FLOWS_SLOW
                .warning(Side::Path, "some flows are slow and others fill the path: one of several parallel links is slower, or busy")
                .all_evidence([(label, one), (other, &fast), (label, &slow)].map(under))
                .fix(format!("run `rdmakit bw --flow-label {label} -D 60`, and see which bond member or uplink carries it"))
        }));
    }
    Ok(Some(needs_several_qps(path, one, many)))
}

fn needs_several_qps(path: &Path, one: &Rated, many: &Rated) -> Finding {
    let bonded = path.ends.map(|end| {
        [Some(&end.port.device), end.gid.netdev.as_ref()]
            .iter()
            .flatten()
            .any(|name| name.as_str().contains("bond"))
    });
    let finding = match Side::of(bonded) {
        Some(side) => {
            BOND_SINGLE_FLOW.note(side, "one queue pair rides one member of the bond; several fill it")
        }
        None => ONE_QP_LIMITED.note(Side::Path, "one queue pair does not fill this path; several do"),
    };
    finding
        .all_evidence([one, many].map(Rated::against_ceiling))
        .fix("have applications use several queue pairs, as NCCL_IB_QPS_PER_CONNECTION does")
}

/// A sweep passes if its best size does.
pub fn below_minimum<'a>(results: impl Iterator<Item = &'a Rated>, minimum: f64) -> Option<Finding> {
    let best = results.map(|rated| &rated.measurement).max_by(|a, b| a.gbps().total_cmp(&b.gbps()))?;
    let summary =
        format!("{} reaches {} Gb/s, below the {minimum} of --min-gbps", best.plan.op, figure(best.gbps()));
    (best.gbps() < minimum).then(|| {
        BELOW_MIN_GBPS
            .error(Side::Path, summary)
            .fix("deal with any other finding; `rdmakit check` compares the link with its ceiling")
    })
}

/// A sweep passes if its best size does.
pub fn above_maximum<'a>(results: impl Iterator<Item = &'a Rated>, maximum_us: f64) -> Option<Finding> {
    let best =
        results.filter_map(|rated| rated.measurement.latency).min_by(|a, b| a.p50_us.total_cmp(&b.p50_us))?;
    let summary = format!(
        "the median round trip is {} us, above the {maximum_us} of --max-latency-us",
        figure(best.p50_us)
    );
    (best.p50_us > maximum_us).then(|| {
        ABOVE_MAX_LATENCY
            .error(Side::Path, summary)
            .evidence(format!("the shortest is {} us", figure(best.min_us)))
            .fix("if the shortest is too long as well, look at the route and the distance; if not, at queueing and busy CPUs")
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::{Limit, Settings, Span, Tally};
    use crate::path::fixtures::{best, two_roce_hosts};

    /// At 100 Gb/s and MTU 1024, with 64 KiB messages.
    fn rated(mib_per_second: f64) -> Rated {
        let path = best(&two_roce_hosts());
        let plan = Settings::new(Mode::Bandwidth, Op::Write, 65_536, Limit::count(1))
            .plan(path.ends.local.port.limits, false);
        let whole = Span { messages: (mib_per_second * 1600.0) as u64, elapsed: Duration::from_secs(100) };
        Rated::new(&path, Measurement::new(plan.unwrap(), Tally { whole, ..Tally::default() }, None))
    }

    #[test]
    fn the_two_field_results_pass() {
        for (mib, percent) in [(10_829.17, 98.0), (10_313.14, 93.0)] {
            assert_eq!(
                ((100.0 * rated(mib).share().unwrap()).round(), rated(mib).slowness()),
                (percent, None)
            );
        }
    }

    #[test]
    fn the_verdict_turns_at_85_and_60_percent() {
        let ceiling = 92.586 / 8.388_608e-3;
        let verdicts = [0.851, 0.849, 0.601, 0.599]
            .map(|share| too_slow(&[rated(share * ceiling)]).map(|finding| finding.severity));
        assert_eq!(verdicts, [None, Some(Severity::Warning), Some(Severity::Warning), Some(Severity::Error)]);
    }

    #[test]
    fn a_figure_above_the_ceiling_gets_no_percentage() {
        let fast = [rated(22_000.0)];
        assert_eq!((fast[0].share(), caveats(&fast)[0].kind), (None, &CEILING_EXCEEDED));
    }

    #[test]
    fn a_link_is_not_failed_for_a_busy_cpu() {
        let mut half = rated(5000.0);
        half.measurement.starved = 0.1;
        assert_eq!(half.slowness(), Some(Severity::Error));
        half.measurement.starved = 0.5;
        assert_eq!((half.slowness(), caveats(&[half])[0].kind), (Some(Severity::Warning), &HOST_BUSY));
    }

    #[test]
    fn a_running_job_excuses_only_what_it_takes_in_that_direction() {
        let heard = |mib, counter: &str, gbps: u64| {
            let mut rated = rated(mib);
            let remote = [(counter, gbps * 1_000_000_000 / 32)].into_iter().collect();
            rated.note_others(&Pair { local: Counters::default(), remote }, Duration::from_secs(1));
            (
                rated.slowness().unwrap(),
                caveats(&[rated]).first().map(|finding| (finding.kind.id, finding.side)),
            )
        };
        let shared = Some(("port-shared", Side::Remote));
        assert_eq!(heard(5000.0, "port_rcv_data", 50), (Severity::Warning, shared));
        assert_eq!(heard(60.0, "port_rcv_data", 60), (Severity::Error, shared));
        assert_eq!(heard(1000.0, "port_rcv_data", 10), (Severity::Error, shared));
        assert_eq!(heard(5000.0, "port_xmit_data", 50), (Severity::Error, None));
        assert_eq!(heard(5000.0, "port_rcv_data", 1), (Severity::Error, None));
    }

    #[test]
    fn a_link_is_not_failed_for_its_length() {
        // 32 MiB are in flight, which a round trip of 20 ms turns into 1600 MiB a second.
        let full_window = [rated(1590.0).over(20_000.0)];
        assert_eq!(
            (full_window[0].slowness(), caveats(&full_window)[0].kind),
            (Some(Severity::Warning), &TEST_TOO_LIGHT)
        );
        for (mib, round_trip_us) in [(800.0, 20_000.0), (4000.0, 20_000.0), (1590.0, 3.0), (1590.0, 0.0)] {
            assert_eq!(rated(mib).over(round_trip_us).slowness(), Some(Severity::Error));
        }
    }

    #[test]
    fn a_slow_flow_is_told_from_a_bond_and_from_a_hiccup() {
        let (path, one, many) = (best(&two_roce_hosts()), rated(2700.0), rated(22_000.0));
        let explain = |is_slow: fn(u32) -> bool| {
            let again = |label| Ok::<_, ()>(rated(if is_slow(label) { 2700.0 } else { 10_800.0 }));
            one_against_many(&path, (&one, &many), Some(256), again).unwrap()
        };
        assert_eq!(explain(|label| label <= 257).unwrap().kind, &SOME_FLOWS_SLOW);
        assert!(explain(|_| false).is_none());
        let bond = explain(|_| true).unwrap();
        assert!(bond.kind == &BOND_SINGLE_FLOW && !bond.evidence[1].contains('%'), "{:?}", bond.evidence);
    }

    #[test]
    fn a_shared_port_is_not_failed() {
        let mut half = rated(5000.0);
        half.measurement.rivals = 1;
        assert_eq!((half.slowness(), caveats(&[half])[0].kind), (Some(Severity::Warning), &PORT_SHARED));
    }
}
