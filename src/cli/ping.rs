//! `rdmakit ping`: makes verified round trips. `check` starts with the same step.

use super::options::{TestOptions, message_size, positive};
use super::rails::Rails;
use super::{Usage, device_list, series};
use crate::bench::Settings;
use crate::diagnose::speed::{self, JudgedMeasurement};
use crate::job::Job;
use crate::model::{Limit, Mode, Op};
use crate::report::Report;
use clap::{Args, value_parser};
use std::process::ExitCode;
use std::time::Duration;

/// A message this small is inline and one packet on any device, so it shows whether anything works at all.
const SIZE: u32 = 32;

/// Make RDMA round trips on every rail, with every payload verified
#[derive(Args)]
#[command(mut_arg("device", device_list::take_several))]
#[command(after_help = "\
Examples:
  rdmakit ping node2 --ssh
  rdmakit ping node2 --ssh -c 100 -s 8K    messages of several packets")]
pub struct Ping {
    /// The number of round trips [default: 1000, or as many as fit in 2 s]
    #[arg(short, long, short_alias = 'n', value_name = "N", value_parser = value_parser!(u64).range(1..))]
    #[arg(help_heading = "Test")]
    count: Option<u64>,
    /// The message size
    #[arg(short, long, value_name = "BYTES", default_value_t = SIZE, value_parser = message_size)]
    #[arg(help_heading = "Test")]
    size: u32,
    /// Fail if the median is above this many microseconds
    #[arg(long, value_name = "US", value_parser = positive, help_heading = "Test")]
    max_latency_us: Option<f64>,
    #[command(flatten)]
    rails: Rails,
    #[command(flatten)]
    test: TestOptions,
}

pub(super) fn default_settings() -> Settings {
    let limit = Limit { count: Some(1000), ..Limit::time(Duration::from_secs(2)) };
    Settings { verify: true, ..Settings::new(Mode::Latency, Op::Send, SIZE, limit) }
}

/// Runs and reports the ping, and returns its measurement unless it failed.
pub(super) fn step(
    job: &mut Job,
    report: &mut Report,
    settings: &Settings,
    maximum_us: Option<f64>,
) -> Option<JudgedMeasurement> {
    let outcome = series::measure(job, settings);
    let judged = report.outcome("ping", outcome)?;
    report.add(maximum_us.and_then(|maximum| speed::above_maximum([&judged].into_iter(), maximum)));
    Some(judged)
}

impl Ping {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        let settings = Settings {
            size: self.size,
            limit: self.count.map_or(default_settings().limit, Limit::count),
            ..default_settings()
        };
        settings.check().map_err(Usage)?;
        self.rails.run(&self.test, "ping", &|job, report| {
            if let Some(judged) = step(job, report, &settings, self.max_latency_us) {
                report.add(judged.measurement.partial.then(series::stopped_early));
                report.add(job.review(&[judged], false));
            }
        })
    }
}
