//! `rdmakit diff`: compares two saved runs or two snapshots.

use super::Usage;
use crate::diagnose::changes;
use crate::model::host_record::HostRecord;
use crate::report::saved::{self, Saved};
use crate::report::{Report, Style};
use clap::Args;
use std::path::PathBuf;
use std::process::ExitCode;

/// Show what changed between two saved runs or two snapshots, the worse first
#[derive(Args)]
#[command(after_help = "\
Examples:
  rdmakit diff before.json after.json    two runs of check, bw, lat or mesh with --json
  rdmakit diff good.snap bad.snap        two files from `rdmakit doctor --record`")]
pub struct Diff {
    /// The earlier or the good one, or - for standard input
    old: PathBuf,
    /// The later one; the status is 1 if it is worse
    new: PathBuf,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

impl Diff {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        if self.old.as_os_str() == "-" && self.new.as_os_str() == "-" {
            return Err(Usage("only one of the two files can be standard input".into()));
        }
        let (old, new) =
            (saved::open_any(&self.old).map_err(Usage)?, saved::open_any(&self.new).map_err(Usage)?);
        let found = match (&old, &new) {
            (Saved::Run(old), Saved::Run(new)) if old.command == new.command => changes::of_runs(old, new),
            (Saved::Snapshot(old), Saved::Snapshot(new)) => {
                changes::of_snapshots((old, &HostRecord::new(old)), (new, &HostRecord::new(new)))
            }
            _ => {
                let kind = |saved: &Saved| match saved {
                    Saved::Run(run) => format!("a run of `{}`", run.command),
                    Saved::Snapshot(_) => "a snapshot".into(),
                };
                let (first, second) = (self.old.display(), self.new.display());
                let (old, new) = (kind(&old), kind(&new));
                return Err(Usage(format!(
                    "{first} is {old} and {second} is {new}; only two of a kind can be compared"
                )));
            }
        };
        let mut report = Report::new("diff", Style { json: self.json, ..Style::default() });
        report.add(changes::verdict(&found));
        report.changes(found);
        Ok(report.finish())
    }
}
