//! What `check` and `ping` share: their options for rails, and running one procedure on each rail.

use super::Usage;
use super::as_library::AsLibrary;
use super::options::{TestOptions, on_path};
use crate::diagnose;
use crate::job::{Findings, Hosts, Job, selection};
use crate::path::rails::Rail;
use crate::peer::PeerSpec;
use crate::report::{RailReport, Report};
use clap::Args;
use std::process::ExitCode;

/// What a command does on one rail. It may run on several at once, and twice on one.
pub type Procedure<'a> = &'a (dyn Fn(&mut Job, &mut Report) + Sync);

#[derive(Args)]
#[command(next_help_heading = "Rails")]
pub struct Rails {
    /// Test every rail, even if HOST is one rail's address or is left out
    #[arg(long, conflicts_with_all = ["device", "remote_device"])]
    all_rails: bool,
    /// Also probe between unlike rails, as NCCL may send
    #[arg(long, conflicts_with = "remote_device")]
    cross_rail: bool,
    #[command(flatten)]
    job: AsLibrary,
}

impl Rails {
    /// Reaches the peer, runs `procedure` on each rail, and gives the verdict.
    pub fn run(
        &self,
        test: &TestOptions,
        command: &'static str,
        procedure: Procedure<'_>,
    ) -> Result<ExitCode, Usage> {
        let mut spec = test.spec()?;
        spec.rails.all = self.all_rails || self.cross_rail || self.job.library.is_some();
        spec.library = self.job.environment();
        if spec.cm && spec.library.is_some() {
            return Err(Usage("--as connects as NCCL and UCX do, without librdmacm, so leave out -R".into()));
        }
        test.with_report(command, |report| {
            let mut views = None;
            let mut test_all = || {
                let mut hosts = Hosts::connect(&spec)?;
                report.selections(views.insert(hosts.views.clone()));
                selection::check(&spec, &hosts.views)?;
                if let PeerSpec::Serve { target, .. } | PeerSpec::Ssh { target, .. } = &spec.peer {
                    report.add(diagnose::rails::same_machine(target, &hosts.views));
                }
                let down = diagnose::rails::down_on_both(&hosts.rails, &hosts.views);
                report
                    .add(down.filter(|_| spec.picks.local.device.is_none() && spec.rails.devices.is_empty()));
                match hosts.several(self.cross_rail)? {
                    Some(rails) => {
                        self.test_several(&mut hosts, &rails, &spec.host_arguments, report, procedure)?
                    }
                    None => {
                        let mut job = hosts.one_path()?;
                        job.require_addresses();
                        on_path(Ok(&mut job), report, procedure);
                        report.only_rail();
                        report.add(self.cross_rail.then(|| diagnose::rails::across(&[], "")).flatten());
                    }
                }
                Ok::<_, Findings>(())
            };
            let failure = test_all().err();
            report.add(failure.into_iter().flatten());
            views.inspect(|views| self.job.conclude(report, views, command));
        })
    }

    fn test_several(
        &self,
        hosts: &mut Hosts<'_>,
        rails: &[Rail],
        host_arguments: &str,
        report: &mut Report,
        procedure: Procedure<'_>,
    ) -> Result<(), Findings> {
        let test = |rail: &Rail, job: Result<&mut Job, Findings>| {
            let mut own = RailReport::new(rail);
            on_path(job, &mut own.report, procedure);
            own
        };
        let at_once = hosts.most_at_once(rails);
        report.rails_start(&hosts.views, rails, at_once);
        let mut reports = hosts.test_each(rails, at_once, &test);
        for (rail, first) in rails.iter().zip(&mut reports).filter(|_| at_once > 1) {
            if !diagnose::rails::needs_test_alone(first.findings()) {
                first.forget_busy_host();
                continue;
            }
            for mut alone in hosts.test_each(std::slice::from_ref(rail), 1, &test) {
                alone.report.add(diagnose::rails::missed_alone(first.findings(), alone.findings()));
                alone.report.add(diagnose::rails::passes_alone(
                    first.findings(),
                    alone.findings(),
                    at_once - 1,
                ));
                alone.alone = true;
                *first = alone;
            }
        }
        let dead = rails.iter().zip(&reports).filter(|(_, report)| !report.carried_data());
        let dead: Vec<_> = dead.map(|(rail, _)| rail).collect();
        report.rails(reports);
        let others = hosts.rails.iter().filter(|other| !rails.iter().any(|rail| rail.is(other)));
        let others: Vec<_> = others.collect();
        report.add(diagnose::rails::untested(&others, &hosts.views, true, host_arguments));
        if self.cross_rail {
            let probed = hosts.probe_across(rails, &dead)?;
            report.cross_rail(&probed);
            report.add(diagnose::rails::across(&probed, host_arguments));
            report.add(hosts.find_bad_flows_across(&probed));
        }
        Ok(())
    }
}
