//! A measurement of `bw` or `lat` whose length the user has set, followed over time.

use super::series;
use crate::bench::Settings;
use crate::diagnose::history as findings_of;
use crate::diagnose::speed::JudgedMeasurement;
use crate::job::{Findings, Job};
use crate::model::Mode;
use crate::report::{Followed, Report};
use std::sync::atomic::AtomicU64;
use std::time::Duration;

/// The options of `bw` that concern the course of a run.
#[derive(Clone, Copy, Default)]
pub struct SoakOptions {
    pub interval: Option<Duration>,
    pub min_gbps: Option<f64>,
}

/// Makes one run, and reports its row and its history. A run that fails keeps the figures that it had.
pub fn measure(
    job: &mut Job,
    report: &mut Report,
    settings: &Settings,
    SoakOptions { interval, min_gbps }: SoakOptions,
) -> Result<JudgedMeasurement, Findings> {
    let &Settings { mode, op, direction, .. } = settings;
    let size = settings.size_within(job.path.limits());
    let (mut outcome, history) = match interval {
        None => job.with_history(None, &mut |_, _| {}, |job| series::measure(job, settings)),
        Some(_) => {
            job.require_progress(direction)?;
            // The rows take the place of the progress line.
            let measure = |job: &mut Job| job.measure(settings, &AtomicU64::new(0));
            job.with_history(interval, &mut report.interval_rows(size), measure)
        }
    };
    outcome.iter().for_each(|judged| report.row(judged));
    let Some(mut history) = history.filter(|history| history.whole.messages > 0) else { return outcome };
    history.failed = outcome.is_err();
    let memory = job.on_gpus(settings).features.memory;
    report.history(Followed { mode, op, size, direction, memory }, &history);
    match &mut outcome {
        Err(findings) => {
            findings
                .first_mut()
                .into_iter()
                .for_each(|first| first.evidence.push(findings_of::last_completion(&history)));
        }
        Ok(judged) => {
            report.add(findings_of::stalls(&history, job.path.is_software()));
            // A figure that misses the minimum as a whole has its own finding.
            let minimum = min_gbps.filter(|&minimum| judged.measurement.gbps() >= minimum);
            let below =
                minimum.and_then(|minimum| findings_of::interval_below_minimum(&history, size, minimum));
            let dip = || {
                findings_of::dip(
                    &history,
                    size,
                    job.path.is_software(),
                    minimum.filter(|_| interval.is_none()),
                )
            };
            report.add(below.or_else(dip).filter(|_| mode == Mode::Bandwidth));
        }
    }
    outcome
}
