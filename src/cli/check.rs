use super::options::{Test, positive};
use super::{Usage, ping, series};
use crate::bench::Settings;
use crate::diagnose;
use crate::diagnose::speed::{self, JudgedMeasurement, SEVERAL_QPS};
use crate::interrupt;
use crate::job::{Findings, Job};
use crate::model::{Finding, Latency, Limit, Mode, Op, Span};
use crate::report::Report;
use clap::Args;
use std::process::ExitCode;
use std::time::Duration;

const SIZE: u32 = 64 << 10;
/// Long enough for congestion control to settle and for retransmissions to show.
const STEADY: Duration = Duration::from_millis(400);
const LONGEST: Duration = Duration::from_millis(1200);
const DRAIN: Duration = Duration::from_millis(500);

/// Test the whole way to a host: choose the path, ping, measure, judge and explain
#[derive(Args)]
#[command(after_help = "\
Examples:
  rdmakit check                              both ends on this machine
  rdmakit check node2 --ssh --copy           nothing to install or start on node2
  rdmakit check node2 --tclass 104 --json    in the lossless class, against `rdmakit serve`")]
pub struct Check {
    /// Fail if an operation stays below this many Gb/s
    #[arg(long, value_name = "GBPS", value_parser = positive, help_heading = "Test")]
    min_gbps: Option<f64>,
    /// Fail if the median round trip is above this many microseconds
    #[arg(long, value_name = "US", value_parser = positive, help_heading = "Test")]
    max_latency_us: Option<f64>,
    #[command(flatten)]
    test: Test,
}

impl Check {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        self.test.run("check", |job, report| {
            let Some(ping) = ping::step(job, report, &ping::usual(), self.max_latency_us) else { return };
            let round_trip = ping.measurement.latency;
            let (mut results, mut several_qps) = (vec![ping], None);
            for op in [Op::Write, Op::Read, Op::Send] {
                if op == Op::Send && job.path.is_iwarp() {
                    report.add([diagnose::cm::sends_left_out()]);
                    continue;
                }
                let outcome = self.bandwidth(job, report, (op, round_trip), &mut several_qps);
                let Some(rated) = report.outcome(&op.to_string(), outcome) else { return };
                results.push(rated);
            }
            // A figure that was cut short is not one to pass or fail a link on.
            if interrupt::requested() {
                return report.add([diagnose::connect::interrupted()]);
            }
            report.add(job.review(&results, true));
            report.add(speed::too_slow(&results));
            for rated in &results[1..] {
                report.add(
                    self.min_gbps.and_then(|minimum| speed::below_minimum([rated].into_iter(), minimum)),
                );
            }
            report.add(several_qps);
        })
    }

    /// Shows first that `op` moves the right bytes, then measures it, on several queue pairs if one is slow.
    fn bandwidth(
        &self,
        job: &mut Job,
        report: &Report,
        (op, round_trip): (Op, Option<Latency>),
        several_qps: &mut Option<Finding>,
    ) -> Result<JudgedMeasurement, Findings> {
        let (shortest_us, usual_us) = round_trip.map_or((0.0, 0.0), |trip| (trip.min_us, trip.p50_us));
        let few = Limit { count: Some(4), ..Limit::time(DRAIN) };
        let checked =
            Settings { verify: true, depth: Some(2), ..Settings::new(Mode::Bandwidth, op, SIZE, few) };
        let Span { messages, elapsed } = series::measure(job, report, &checked)?.measurement.span;
        // A run ends only when its queues have drained, which on a link that crawls could take minutes.
        // The round trip is left out, since a long link needs more in flight and not less.
        let each = (elapsed.as_secs_f64() / messages as f64 - usual_us * 1e-6).max(1e-9);
        let in_flight = (f64::from(SIZE) * DRAIN.as_secs_f64() / each) as u32;
        let limit = Limit { time: Some(LONGEST), ..Limit::steady(STEADY) };
        let mut settings = Settings { in_flight, ..Settings::new(Mode::Bandwidth, op, SIZE, limit) };
        // A known label, so that a slow flow can be tried again.
        let label = job.path.has_free_flow_label().then(crate::random::flow_label);
        let alone = |job: &mut Job, label, settings: &Settings| {
            job.on_flow(label, |job| series::measure(job, report, settings))
        };
        let mut one = alone(job, label, &settings)?;
        // Four messages can meet one hiccup, and the link must not be judged on the short queue that follows.
        let drains = (one.measurement.span.per_second() * f64::from(SIZE) * DRAIN.as_secs_f64()) as u32;
        let was_held_back = in_flight / SIZE <= one.measurement.plan.depth;
        settings.in_flight = in_flight.max(drains);
        if was_held_back && drains / 4 > in_flight {
            one = alone(job, label, &settings)?;
        }
        let wanting = |rated: &JudgedMeasurement| {
            rated.slowness().is_some()
                || !job.path.is_software()
                    && self.min_gbps.is_some_and(|minimum| rated.measurement.gbps() < minimum)
        };
        if wanting(&one) && !one.measurement.partial && settings.in_flight >= SEVERAL_QPS * SIZE {
            let many = series::measure(job, report, &Settings { qps: SEVERAL_QPS, ..settings.clone() })?;
            let only_one_is_slow = many.slowness().is_none() && one.slowness().is_some();
            if only_one_is_slow && one.measurement.rivals == 0 && several_qps.is_none() {
                // Beside another program's queue pair, many of ours get a larger share than one.
                job.listen(&mut one);
                if !one.is_crowded_out() {
                    let path = job.path.clone();
                    let again = |label| alone(job, Some(label), &settings);
                    *several_qps = speed::one_against_many(&path, (&one, &many), label, again)?;
                }
            }
            if many.measurement.gbps() > one.measurement.gbps() {
                one = many;
            }
        }
        let mut best = one.over(shortest_us);
        job.listen(&mut best);
        Ok(best)
    }
}
