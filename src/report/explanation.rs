//! Adds to the report what `explain` has besides findings: the logs' size, and their common factor.

use super::terminal::BOLD;
use super::{Report, escape};
use crate::model::Finding;
use crate::model::run::CommonFactor;
use std::process::ExitCode;

impl Report {
    pub fn logs(&mut self, files: usize, lines: u64, factor: Option<CommonFactor>) {
        let count = |count: u64, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        self.show(|| {
            let read =
                format!("{BOLD}read{BOLD:#}    {} in {}\n", count(lines, "line"), count(files as u64, "log"));
            read + &factor.iter().map(culprit).collect::<String>()
        });
        self.run.culprits = Some(factor.into_iter().collect());
    }

    /// Shows what a kind of finding means. Nothing was tested, so people are shown no verdict.
    pub fn describe(mut self, finding: Finding) -> ExitCode {
        if self.style.json || self.files.stdout_is_taken {
            self.add([finding]);
            return self.finish();
        }
        let (id, status) = (finding.kind.id, finding.kind.outcome as u8);
        self.show(|| {
            format!("{BOLD}{id}{BOLD:#}\n{}\nAs an error, it gives exit status {status}.\n", finding.summary)
        });
        if !finding.fix.is_empty() {
            self.show(|| format!("{BOLD}fix:{BOLD:#} {}\n", finding.fix));
        }
        super::done()
    }
}

pub(super) fn culprit(CommonFactor { host, finding }: &CommonFactor) -> String {
    format!("{BOLD}culprit{BOLD:#} {} ({})\n", escape(host), escape(finding))
}
