//! `rdmakit check`: many flows, a ping, then the bandwidth of writes, reads and sends, judged against the
//! path's ceiling.

use super::gpu_check::GpuCheck;
use super::options::{TestOptions, positive};
use super::rails::Rails;
use super::{Usage, device_list, ping, series};
use crate::bench::Settings;
use crate::diagnose;
use crate::diagnose::kinds::BOND_SINGLE_FLOW;
use crate::diagnose::speed;
use crate::interrupt;
use crate::job::BandwidthTest;
use crate::model::{Finding, Limit, Mode, Op};
use clap::Args;
use std::process::ExitCode;
use std::time::Duration;

const SIZE: u32 = 64 << 10;
/// Long enough for congestion control to settle and for retransmissions to show.
const STEADY: Duration = Duration::from_millis(400);
const LONGEST: Duration = Duration::from_millis(1200);

/// Test every rail to a host: ping, measure, judge and explain
#[derive(Args)]
#[command(mut_arg("device", device_list::take_several))]
#[command(after_help = "\
Examples:
  rdmakit check                              both ends on this machine
  rdmakit check node2 --ssh --copy           nothing to install or start on node2
  rdmakit check node2 --ssh --gpu nearest    each rail with its nearest GPU, against host memory
  rdmakit check node2 --dscp 26 --json       in a class of your choice, against `rdmakit serve`")]
pub struct Check {
    /// Fail if an operation stays below this many Gb/s
    #[arg(long, value_name = "GBPS", value_parser = positive, help_heading = "Test")]
    min_gbps: Option<f64>,
    /// Fail if the median round trip is above this many microseconds
    #[arg(long, value_name = "US", value_parser = positive, help_heading = "Test")]
    max_latency_us: Option<f64>,
    #[command(flatten)]
    rails: Rails,
    #[command(flatten)]
    test: TestOptions,
}

impl Check {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        self.rails.run(&self.test, "check", &|job, report| {
            report.announce(job.busy_ports());
            // Host memory comes first, which tells a fault of the network from one of a GPU.
            let gpus = job.swap_gpus(Default::default());
            // The flows come first, so that the ping and the measurements keep off any that are dead.
            match job.check_flows() {
                Ok(test) => {
                    test.sweep.iter().for_each(|sweep| report.flows(sweep));
                    report.add(test.findings);
                }
                Err(findings) => return drop(report.outcome("flows", Err(findings))),
            }
            let Some(ping) = ping::step(job, report, &ping::default_settings(), self.max_latency_us) else {
                return;
            };
            let round_trip = ping.measurement.latency;
            let (mut results, mut explanations) = (vec![ping], Vec::<Finding>::new());
            for op in [Op::Write, Op::Read, Op::Send] {
                if op == Op::Send && job.path.is_iwarp() {
                    report.add([diagnose::cm::sends_left_out()]);
                    continue;
                }
                let Some(largest) = job.path.limits().largest(op) else {
                    report.add([diagnose::efa::left_out(op)]);
                    continue;
                };
                let size = if job.path.is_efa() { SIZE.min(largest) } else { SIZE };
                let limit = Limit { time: Some(LONGEST), ..Limit::steady(STEADY) };
                let test = BandwidthTest {
                    settings: Settings::new(Mode::Bandwidth, op, size, limit),
                    verified_messages: 4,
                    // Why one queue pair is slow need be found out only once.
                    other_flows: if explanations.iter().all(|known| *known.kind == BOND_SINGLE_FLOW) {
                        3
                    } else {
                        0
                    },
                    round_trip,
                    min_gbps: self.min_gbps,
                    measure: &series::measure,
                };
                let outcome = test.run(job).map(|(judged, explanation)| {
                    let is_new = |new: &Finding| explanations.iter().all(|known| known.kind != new.kind);
                    explanations.extend(explanation.filter(is_new));
                    judged
                });
                let Some(judged) = report.outcome(&op.to_string(), outcome) else { return };
                results.push(judged);
            }
            // A figure that was cut short is not one to pass or fail a link on.
            if interrupt::requested() {
                return report.add([diagnose::connect::interrupted()]);
            }
            report.add(job.review(&results, true));
            report.add(explanations);
            report.add(speed::too_slow(&job.path, &results));
            report.add(speed::not_judged(&job.path, &results).filter(|_| self.min_gbps.is_none()));
            for judged in &results[1..] {
                report.add(
                    self.min_gbps.and_then(|minimum| speed::below_minimum([judged].into_iter(), minimum)),
                );
            }
            if gpus.any(Option::is_some) {
                job.swap_gpus(gpus);
                let Self { min_gbps, max_latency_us, .. } = self;
                GpuCheck { on_host: &results, min_gbps, max_latency_us }.run(job, report);
            } else if !self.test.gpu.is_given() {
                report.add(job.gpus_untested());
            }
        })
    }
}
