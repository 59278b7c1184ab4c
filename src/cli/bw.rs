//! `rdmakit bw`: measures bandwidth, at one message size or over a sweep.

use super::Usage;
use super::options::{TestOptions, positive};
use super::series::{self, Series};
use super::soak::SoakOptions;
use crate::diagnose::speed;
use crate::model::timeline::MAX_INTERVALS;
use crate::model::{Limit, Mode};
use crate::units;
use clap::Args;
use std::process::ExitCode;
use std::time::Duration;

/// The ends report their progress twice in this time.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

/// Measure bandwidth, at one size or over a sweep
#[derive(Args)]
#[command(after_help = "\
Examples:
  rdmakit bw node2 --ssh                      64 KiB writes, until the figure is steady
  rdmakit bw node2 --ssh --op read -a         a curve over all sizes
  rdmakit bw node2 -q 8 -b -D 60 --verify     a checked load, against `rdmakit serve`
  rdmakit bw node2 --ssh -D 1h --interval 10  a soak run, with a row every ten seconds")]
pub struct Bw {
    #[command(flatten)]
    series: Series,
    /// Messages in flight on each queue pair [default: 2 to 512, by the size and the link]
    #[arg(short = 't', long, value_name = "N", alias = "depth")]
    tx_depth: Option<u32>,
    /// Messages posted with one doorbell
    #[arg(
        short = 'l',
        long,
        value_name = "N",
        alias = "post_list",
        default_value_t = 1,
        conflicts_with = "verify"
    )]
    post_list: u32,
    /// Ask for a completion once in this many messages [default: a quarter of the depth, or less]
    #[arg(short = 'Q', long, value_name = "N", conflicts_with = "verify")]
    cq_mod: Option<u32>,
    /// Threads at each end, for an adapter that one core cannot fill; each takes a share of the queue pairs,
    /// and at least one
    #[arg(long, value_name = "N", default_value_t = 1)]
    threads: u32,
    /// Send at most this many Gb/s of payload in each direction
    #[arg(long, value_name = "GBPS", alias = "rate_limit", value_parser = positive)]
    rate_limit: Option<f64>,
    /// Print a row this often, with its time of day; without -D or -n, the run takes ten of them
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration, conflicts_with = "all")]
    interval: Option<Duration>,
    /// Fail below this many Gb/s; a sweep's best size counts, and with --interval the worst interval
    #[arg(long, value_name = "GBPS", value_parser = positive)]
    min_gbps: Option<f64>,
    #[command(flatten)]
    test: TestOptions,
}

impl Bw {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        let runs = self.series.settings(Mode::Bandwidth, |settings| {
            settings.features.rate = self.rate_limit.map(|gbps| gbps * 1e9 / 8.0 / f64::from(settings.size));
            (settings.depth, settings.post_list, settings.signal_every) =
                (self.tx_depth, self.post_list, self.cq_mod);
            (settings.threads, settings.qps) =
                (self.threads, if settings.qps == 1 { self.threads.max(1) } else { settings.qps });
            if let Some(interval) = self.interval.filter(|_| settings.limit.steady.is_some()) {
                settings.limit = Limit::time(10 * interval);
            }
        })?;
        runs.iter().try_for_each(|settings| self.test.gpu.admit(settings))?;
        if let Some(interval) = self.interval {
            let count = runs[0].limit.time.map_or(1.0, |time| time.div_duration_f64(interval));
            if interval < SHORTEST_INTERVAL || !(1.0..=MAX_INTERVALS as f64).contains(&count) {
                let rule = format!("at least 100 ms, and a run takes from 1 to {MAX_INTERVALS} of them");
                return Err(Usage(format!("--interval is {rule}; change it or -D")));
            }
        }
        // Of a sweep only the best size is held to the minimum.
        let soak =
            SoakOptions { interval: self.interval, min_gbps: self.min_gbps.filter(|_| runs.len() == 1) };
        self.test.run("bw", |job, report| {
            let results = series::run(job, report, &runs, soak);
            if let ([only], [_]) = (&results[..], &runs[..]) {
                report.add(speed::too_light(only));
                report.add(speed::part_of_bond(&job.path, only).filter(|_| only.measurement.plan.qps == 1));
            }
            report.add(self.min_gbps.and_then(|minimum| speed::below_minimum(results.iter(), minimum)));
        })
    }
}
