//! What `bw` and `lat` share: their options, and running one size or a sweep.

use super::Usage;
use super::options::message_size;
use super::soak::{self, SoakOptions};
use crate::bench::Settings;
use crate::diagnose;
use crate::diagnose::kinds::INTERRUPTED;
use crate::diagnose::speed::JudgedMeasurement;
use crate::job::{Findings, Job};
use crate::model::{
    Direction, Features, Finding, Limit, MAX_QPS, Memory, MemoryKinds, Mode, Op, Service, Side,
};
use crate::report::{Progress, Report};
use crate::{interrupt, units};
use clap::{Args, value_parser};
use std::time::Duration;

/// How long a rate must hold. A sweep needs less, since a wrong figure stands out among its neighbours.
const STEADY: Duration = Duration::from_millis(150);
const STEADY_IN_SWEEP: Duration = Duration::from_millis(50);

#[derive(Args)]
#[command(next_help_heading = "Test")]
pub struct Series {
    /// The operation
    #[arg(long, value_enum, default_value_t = Op::Write)]
    op: Op,
    /// The message size, such as 65536 or 64K [default: 64K for bw, 8 for lat and for atomics]
    #[arg(short, long, value_name = "BYTES", value_parser = message_size)]
    size: Option<u32>,
    /// Sweep the sizes from 2 bytes to 8 MiB
    #[arg(short, long, conflicts_with = "size")]
    all: bool,
    /// Run this many messages on each queue pair [default: until the figure is steady]
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    iters: Option<u64>,
    /// Run for this long, in seconds or as 500ms or 2m
    #[arg(short = 'D', long, value_name = "TIME", conflicts_with = "iters")]
    #[arg(value_parser = units::parse_duration)]
    duration: Option<Duration>,
    /// The number of queue pairs
    #[arg(short, long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MAX_QPS)))]
    qp: u32,
    /// Send messages of up to this size inline [default: 0 for bw, 220 for lat where the device allows]
    #[arg(short = 'I', long, value_name = "BYTES", alias = "inline_size", value_parser = units::parse_inline)]
    inline: Option<u32>,
    /// Both directions: at once for bw, in turn for lat
    #[arg(short, long)]
    bidirectional: bool,
    /// Have the other end start the operations
    #[arg(long, alias = "reversed", conflicts_with = "bidirectional")]
    reverse: bool,
    /// Sleep on completion events instead of spinning
    #[arg(short, long)]
    events: bool,
    /// Check every byte, with payloads that differ by message and offset; this lowers the figure
    #[arg(long)]
    verify: bool,
    /// The transport; on uc and ud the figure counts only what arrived, and loss is reported [default: rc,
    /// or srd on EFA]
    #[arg(short, long, value_enum, ignore_case = true)]
    connection: Option<Service>,
    /// Receive through one queue that all queue pairs share
    #[arg(long)]
    use_srq: bool,
    /// Put the buffers in 2 MiB huge pages, which both hosts must have reserved
    #[arg(long, alias = "use_hugepages")]
    use_hugepages: bool,
}

impl Series {
    /// The settings of each run in order, changed by `adjust` and then validated.
    pub fn settings(&self, mode: Mode, adjust: impl Fn(&mut Settings)) -> Result<Vec<Settings>, Usage> {
        if self.all && self.op.is_atomic() {
            return Err(Usage(format!(
                "{} works on 8 bytes only, so there are no sizes for -a to sweep",
                self.op
            )));
        }
        let default_size = if mode == Mode::Latency || self.op.is_atomic() { 8 } else { 64 << 10 };
        // A datagram is one packet, and which sizes fit depends on the path.
        if self.connection == Some(Service::Ud) && (self.all || self.size.unwrap_or(default_size) > 4096) {
            return Err(Usage("-c ud needs -s with a size of at most the path's MTU".into()));
        }
        let features = Features {
            service: self.connection.unwrap_or_default(),
            shared_receives: self.use_srq,
            memory: MemoryKinds::both(if self.use_hugepages { Memory::HugePages } else { Memory::Pinned }),
            ..Features::default()
        };
        let sizes = if self.all {
            (1..=23).map(|power| 1 << power).collect()
        } else {
            vec![self.size.unwrap_or(default_size)]
        };
        let directions: &[_] = match (self.bidirectional, self.reverse, mode) {
            (true, _, Mode::Latency) => &[Direction::Forward, Direction::Reverse],
            (true, _, Mode::Bandwidth) => &[Direction::Both],
            (_, true, _) => &[Direction::Reverse],
            _ => &[Direction::Forward],
        };
        let steady = Limit::steady(if self.all { STEADY_IN_SWEEP } else { STEADY });
        let limit = self.iters.map(Limit::count).or(self.duration.map(Limit::time)).unwrap_or(steady);
        let one = |(size, &direction)| {
            let (qps, inline, events, verify) = (self.qp, self.inline, self.events, self.verify);
            let mut settings = Settings {
                size_may_shrink: self.size.is_none() && !self.all,
                service_is_named: self.connection.is_some(),
                direction,
                qps,
                inline,
                events,
                verify,
                features,
                ..Settings::new(mode, self.op, size, limit)
            };
            adjust(&mut settings);
            settings.check().map(|()| settings).map_err(Usage)
        };
        sizes
            .into_iter()
            .flat_map(|size| directions.iter().map(move |direction| (size, direction)))
            .map(one)
            .collect()
    }
}

/// Makes one run, and shows its progress. It fails if it is stopped before any message completes.
pub fn measure(job: &mut Job, settings: &Settings) -> Result<JudgedMeasurement, Findings> {
    let judged = job.in_turn(settings, |job, settings| {
        let &Settings { mode, op, size, qps, limit, .. } = settings;
        let (initiates, verified) = (settings.direction != Direction::Reverse, settings.verify);
        let progress =
            Progress { rail: job.name_among_rails(), initiates, verified, mode, op, size, qps, limit };
        (!interrupt::requested()).then(|| progress.show_during(|count| job.measure(settings, count)))
    });
    judged
        .transpose()?
        .filter(|judged| judged.measurement.span.messages > 0)
        .ok_or_else(|| vec![diagnose::connect::interrupted()])
}

/// The warning for a test that was stopped after it had some figures.
pub fn stopped_early() -> Finding {
    INTERRUPTED
        .warning(Side::Local, "stopped early; the figures cover what had completed")
        .fix("let it finish for the whole result")
}

/// Makes and reports each run, until one fails or the user stops them, and returns what was measured.
pub fn run(
    job: &mut Job,
    report: &mut Report,
    runs: &[Settings],
    soak: SoakOptions,
) -> Vec<JudgedMeasurement> {
    let (mut results, mut failed) = (Vec::new(), false);
    // EFA's sends are short, so a sweep ends at the last size that fits.
    let limits = Some(job.path.limits()).filter(|_| job.path.is_efa() && runs.len() > 2);
    let fits = |run: &&Settings| {
        limits.and_then(|limits| limits.largest(run.op)).is_none_or(|most| run.size <= most)
    };
    for settings in runs.iter().filter(fits) {
        let outcome = match settings.limit.steady {
            Some(_) => measure(job, settings).inspect(|judged| report.row(judged)),
            None => soak::measure(job, report, settings, soak),
        };
        match outcome {
            Ok(judged) => results.push(judged),
            Err(findings)
                if results.is_empty() || findings.iter().any(|finding| *finding.kind != INTERRUPTED) =>
            {
                report.add(findings);
                failed = true;
                break;
            }
            Err(_) => break,
        }
    }
    if !failed {
        report.add(job.review(&results, false));
    }
    if interrupt::requested() && !results.is_empty() {
        report.add([stopped_early()]);
    }
    let first_direction = |judged: &&JudgedMeasurement| {
        runs.first().is_some_and(|first| first.direction == judged.measurement.plan.direction)
    };
    let sweep: Vec<_> = results.iter().filter(first_direction).collect();
    if sweep.len() > 2 {
        report.curve(&sweep);
    }
    results
}
