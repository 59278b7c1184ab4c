//! The GPU steps of `check`, after those in host memory: each host's GPU alone, and then both together.

use super::{ping, series};
use crate::bench::Settings;
use crate::diagnose::kinds::INTERRUPTED;
use crate::diagnose::speed::{self, JudgedMeasurement};
use crate::diagnose::{self, gpu};
use crate::interrupt;
use crate::job::{BandwidthTest, Findings, Job};
use crate::model::{Finding, Mode, Op, Plan, Severity};
use crate::report::Report;

pub(super) struct GpuCheck<'a> {
    /// The ping and then the bandwidth figures, in host memory.
    pub(super) on_host: &'a [JudgedMeasurement],
    pub(super) min_gbps: Option<f64>,
    pub(super) max_latency_us: Option<f64>,
}

impl GpuCheck<'_> {
    /// Tests the GPUs of the job's path, of which there is at least one.
    pub(super) fn run(&self, job: &mut Job, report: &mut Report) {
        let [ping, bandwidth @ ..] = self.on_host else { return };
        let repeat = |job: &mut Job, plan: &Plan| -> Result<_, Findings> {
            let test = BandwidthTest {
                settings: Settings::new(Mode::Bandwidth, plan.op, plan.size, plan.limit),
                verified_messages: 4,
                other_flows: 0,
                round_trip: ping.measurement.latency,
                min_gbps: self.min_gbps,
                measure: &series::measure,
            };
            Ok(test.run(job)?.0)
        };
        // A write takes data out of this host's memory and into the peer's, and a read the other way. On an
        // EFA device without writes, a send takes the write's place.
        let has_writes = bandwidth.iter().any(|judged| judged.measurement.plan.op == Op::Write);
        let (compared, others): (Vec<_>, Vec<_>) =
            bandwidth.iter().partition(|judged| judged.measurement.plan.op != Op::Send || !has_writes);
        let has_one_gpu = job.path.ends.any(|end| end.gpu.is_none());
        let (mut results, mut causes, mut failed) = (Vec::new(), Findings::new(), false);
        for host in job.path.gpu_hosts() {
            match job.compare_gpu(host, &compared, &repeat) {
                Ok((comparisons, cause)) => {
                    let step = |judged: JudgedMeasurement| {
                        report.outcome(&judged.measurement.plan.op.to_string(), Ok(judged))
                    };
                    results = comparisons
                        .into_iter()
                        .map(|comparison| comparison.on_gpu)
                        .filter_map(step)
                        .collect();
                    causes.extend(cause);
                }
                Err(findings) => {
                    failed = true;
                    let is_interrupted = findings.iter().any(|finding| *finding.kind == INTERRUPTED);
                    report.outcome("gpu", Err(findings));
                    if is_interrupted {
                        break;
                    }
                }
            }
        }
        // With one GPU, its comparisons are already the figures for writes and reads.
        let rest = if has_one_gpu { others } else { bandwidth.iter().collect() };
        results.retain(|_| has_one_gpu);
        let mut together = || {
            ping::step(job, report, &ping::default_settings(), self.max_latency_us)?;
            rest.iter().try_for_each(|JudgedMeasurement { measurement, .. }| {
                let judged =
                    report.outcome(&measurement.plan.op.to_string(), repeat(job, &measurement.plan))?;
                results.push(judged);
                Some(())
            })
        };
        let is_complete = !failed && together().is_some();
        report.add(causes.clone());
        if is_complete && interrupt::requested() {
            report.add([diagnose::connect::interrupted()]);
        } else if is_complete {
            report.add(self.review(job, &results, &causes));
        }
    }

    /// The findings about the `results` with every GPU in use, beyond the `causes` that have been named.
    fn review(&self, job: &Job, results: &[JudgedMeasurement], causes: &[Finding]) -> Findings {
        let size = results.iter().map(|judged| judged.measurement.plan.size).max().unwrap_or(1);
        let mut findings = gpu::hindrances(&job.path, size);
        findings.retain(|new| causes.iter().all(|cause| (cause.kind, cause.side) != (new.kind, new.side)));
        let on_host = self.on_host.iter().filter_map(JudgedMeasurement::slowness);
        let said = causes.iter().map(|cause| cause.severity).chain(on_host).max().unwrap_or(Severity::Note);
        let in_gpu_memory =
            |finding: Finding| Finding { summary: format!("in GPU memory, {}", finding.summary), ..finding };
        let slow = speed::too_slow(&job.path, results).filter(|slow| slow.severity > said);
        let below =
            results.iter().filter_map(|judged| speed::below_minimum([judged].into_iter(), self.min_gbps?));
        findings.extend(slow.into_iter().chain(below).map(in_gpu_memory));
        findings
    }
}
