//! `rdmakit tune`: runs the search for the best settings, and reports each step of it.

use super::options::{TestOptions, message_size};
use super::{Usage, series};
use crate::bench::Settings;
use crate::job::{Findings, Job};
use crate::model::run::Fields;
use crate::model::tuning::{Best, Bottleneck, Knob, Point};
use crate::model::{Limit, MAX_QPS, Mode, Op, Plan};
use crate::report::Report;
use crate::tune::trials::{Trials, apparent_limit};
use crate::tune::{Bounds, Search, commands};
use clap::{Args, value_parser};
use std::process::ExitCode;
use std::time::{Duration, Instant};

/// How long the rate must hold, in the runs at the first and at the best settings.
const STEADY: Duration = Duration::from_millis(100);

/// Go from the given settings to the best ones, one change at a time, and show each gain
#[derive(Args)]
#[command(after_help = "\
Examples:
  rdmakit tune node2 --ssh -s 16 -t 1 -Q 1       from a program that waits for each small message
  rdmakit tune node2 --ssh -s 512 --keep size    when the size is not yours to change")]
#[command(next_help_heading = "Settings to start from")]
pub struct Tune {
    /// The operation
    #[arg(long, value_enum, default_value_t = Op::Write)]
    op: Op,
    /// The message size [default: 64K, or 8 for atomics]
    #[arg(short, long, value_name = "BYTES", value_parser = message_size)]
    size: Option<u32>,
    /// Messages in flight on each queue pair [default: as for bw]
    #[arg(short = 't', long, value_name = "N", alias = "depth")]
    tx_depth: Option<u32>,
    /// Messages posted with one doorbell
    #[arg(short = 'l', long, value_name = "N", default_value_t = 1)]
    post_list: u32,
    /// Ask for a completion once in this many messages [default: as for bw]
    #[arg(short = 'Q', long, value_name = "N")]
    cq_mod: Option<u32>,
    /// Send messages of up to this size inline
    #[arg(short = 'I', long, value_name = "BYTES", value_parser = crate::units::parse_inline)]
    inline: Option<u32>,
    /// The number of queue pairs
    #[arg(short, long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MAX_QPS)))]
    qp: u32,
    /// What the application cannot change; separate several with commas
    #[arg(long, value_enum, value_name = "SETTING", value_delimiter = ',')]
    keep: Vec<Knob>,
    #[command(flatten)]
    test: TestOptions,
}

impl Tune {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        if self.op == Op::Channel {
            return Err(Usage(
                "the channel chooses its own settings; tune --op send shows what they are worth".into(),
            ));
        }
        let size = self.size.unwrap_or(if self.op.is_atomic() { 8 } else { 64 << 10 });
        let given = Settings {
            qps: self.qp,
            depth: self.tx_depth,
            post_list: self.post_list,
            signal_every: self.cq_mod,
            inline: self.inline,
            ..Settings::new(Mode::Bandwidth, self.op, size, Limit::steady(STEADY))
        };
        given.check().map_err(Usage)?;
        self.test.gpu.admit(&given)?;
        self.test.run("tune", |job, report| {
            self.search(job, report, &given).unwrap_or_else(|findings| report.add(findings))
        })
    }

    fn search(&self, job: &mut Job, report: &mut Report, given: &Settings) -> Result<(), Findings> {
        let started = Instant::now();
        let first = series::measure(job, given)?;
        let (plan, ends) = (&first.measurement.plan, &job.path.ends);
        let &Plan { size, qps, depth, post_list, signal_every, .. } = plan;
        let start = Point {
            size,
            qps,
            depth,
            post_list,
            signal_every,
            inline: first.measurement.inline,
            mtu: job.path.mtu,
        };
        let bounds = Bounds {
            sizes: !self.op.is_atomic(),
            inline: !self.op.fetches() && ends.local.gpu.is_none(),
            mtu: ends.local.port.active_mtu.min(ends.remote.port.active_mtu),
            depth: ends.local.port.limits.common(ends.remote.port.limits).queue_depth,
            in_flight: if job.path.is_software() { 2 << 20 } else { 64 << 20 },
        };
        report.tuning_start(&start, &first);

        // librdmacm chooses the MTU, so the search must leave it alone.
        let keep: Vec<_> = self.keep.iter().copied().chain(job.path.cm.then_some(Knob::Mtu)).collect();
        let mut trials = Trials { job, op: self.op, started };
        let mut search = Search::new(&mut trials, bounds, &keep, start, first.measurement.gbps());
        while let Some(step) = search.step()? {
            report.tuning_step(&step);
        }
        let (point, out_of_time) = (search.point, search.out_of_time);
        let best = trials.measure(&point, Limit::steady(STEADY))?;
        let (path, gbps) = (trials.job.path.clone(), best.measurement.gbps());
        let mut search = Search::new(&mut trials, bounds, &keep, point, gbps);
        let bottleneck = match apparent_limit(&path, &best) {
            full @ (Bottleneck::Link | Bottleneck::Pcie) => full,
            otherwise => search.bottleneck(otherwise)?,
        };
        let smallest = search.smallest_good_size(gbps)?;
        let out_of_time = out_of_time || search.out_of_time;
        let result = Best {
            point,
            gbps,
            bottleneck,
            smallest,
            out_of_time,
            bw_command: commands::bw(self.op, &point, &path, &self.test.peer_arguments()),
            perftest_command: commands::perftest(self.op, &point, &path),
            unknown: Fields::new(),
        };
        report.tuning_best(result, &best);
        job.path = path;
        report.add(job.review(&[best], false));
        Ok(())
    }
}
