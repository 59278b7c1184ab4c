//! `rdmakit paths`: tests many flows to a host each way, traces them, and names the hop that the bad ones
//! share.

use super::Usage;
use super::options::TestOptions;
use crate::job::FlowRange;
use crate::report::StatusLine;
use clap::{Args, value_parser};
use std::process::ExitCode;

/// Probe and trace many flows to a host, and name the switch that the bad ones share
#[derive(Args)]
#[command(after_help = "\
Examples:
  rdmakit paths node2 --ssh -d mlx5_2
  rdmakit paths node2 --ssh --flows 512 --html paths.html    on a fabric with dozens of spines
  rdmakit paths node2 --ssh --bandwidth                      also find a slow link")]
pub struct Paths {
    /// How many flows to probe each way, up to 4096; eight for each parallel path is enough
    #[arg(long, value_name = "N", default_value_t = FlowRange::USUAL_COUNT, conflicts_with = "flow_label")]
    #[arg(value_parser = value_parser!(u16).range(1..=4096), help_heading = "Test")]
    flows: u16,
    /// Also measure each flow's bandwidth, which loads the link for 50 ms a flow
    #[arg(long, help_heading = "Test")]
    bandwidth: bool,
    #[command(flatten)]
    test: TestOptions,
}

impl Paths {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        if self.test.rdma_cm {
            return Err(Usage("with -R librdmacm chooses the flow, so `paths` cannot use it".into()));
        } else if !self.bandwidth && self.test.spec()?.gpus.any(|choice| !choice.is_none()) {
            return Err(Usage("flows are probed in host memory, so a GPU needs --bandwidth".into()));
        } else if self.test.spec()?.flow_label == Some(0) {
            return Err(Usage(
                "--flow-label 0 lets the adapter choose the flow; give another, or leave it out".into(),
            ));
        }
        crate::host::process::raise_descriptor_limit();
        self.test.run("paths", |job, report| {
            let steps = StatusLine::default();
            let outcome =
                job.test_paths(FlowRange::random(self.flows), self.bandwidth, &|step| steps.show(step));
            drop(steps);
            match outcome {
                Ok(test) => {
                    test.sweep.iter().for_each(|sweep| report.paths(sweep));
                    report.add(test.findings);
                }
                Err(findings) => report.add(findings),
            }
        })
    }
}
