//! `rdmakit lat`: measures round trips, at one message size or over a sweep.

use super::Usage;
use super::options::{TestOptions, positive};
use super::series::{self, Series};
use crate::diagnose::speed;
use crate::model::Mode;
use clap::Args;
use std::process::ExitCode;

/// Measure full round trips, at one size or over a sweep
#[derive(Args)]
#[command(after_help = "\
Examples:
  rdmakit lat node2 --ssh                         8-byte writes, each answered by one
  rdmakit lat node2 --ssh --op send -e -n 100000  what sleeping on events costs")]
pub struct Lat {
    #[command(flatten)]
    series: Series,
    /// Fail if the median is above this many microseconds; a sweep's best size counts
    #[arg(long, value_name = "US", value_parser = positive)]
    max_latency_us: Option<f64>,
    #[command(flatten)]
    test: TestOptions,
}

impl Lat {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        let runs = self.series.settings(Mode::Latency, |_| {})?;
        runs.iter().try_for_each(|settings| self.test.gpu.admit(settings))?;
        self.test.run("lat", |job, report| {
            let results = series::run(job, report, &runs, Default::default());
            let is_replaced =
                results.iter().zip(&runs).any(|(judged, asked)| judged.measurement.plan.op != asked.op);
            report.add(is_replaced.then(crate::diagnose::gpu::write_replaced));
            report.add(self.max_latency_us.and_then(|maximum| speed::above_maximum(results.iter(), maximum)));
        })
    }
}
