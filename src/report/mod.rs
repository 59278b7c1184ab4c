//! Shows a test's results as they come, and its verdict at the end: in the terminal, or as one JSON document.

mod curve;
#[cfg(test)]
mod fuzz;
mod host;
mod json;
mod log;
mod out;
mod progress;
pub mod saved;
mod steps;
mod terminal;
mod tuning;

pub use log::Log;
pub use out::{escape, print, print_error};
pub use steps::Steps;
pub use tuning::Best;

use crate::diagnose::speed::JudgedMeasurement;
use crate::model::{Finding, Outcome, Severity, Verdict};
use crate::path::Path;
use std::process::ExitCode;
use std::sync::atomic::AtomicU64;
use std::time::UNIX_EPOCH;

#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    pub json: bool,
    /// A warning fails the test.
    pub strict: bool,
}

pub struct Report {
    style: Style,
    files: saved::Files,
    document: json::Document,
    table_started: bool,
    /// Whether the terminal has had anything yet.
    started: bool,
}

impl Report {
    pub fn new(command: &'static str, style: Style) -> Self {
        Self {
            style,
            files: saved::Files::default(),
            document: json::Document::new(command),
            table_started: false,
            started: false,
        }
    }

    pub fn writing(self, files: saved::Files) -> Self {
        Self { files, ..self }
    }

    pub fn target(&mut self, target: Option<&crate::model::Target>) {
        self.document.target = target.map(|target| target.host.clone());
    }

    pub fn fleet(&mut self, fleet: crate::model::fleet::Fleet) {
        self.show(|| saved::heat_map(&fleet));
        self.document.fleet = Some(fleet);
    }

    fn show(&mut self, text: impl FnOnce() -> String) {
        if !self.style.json && !self.files.stdout_is_taken {
            self.started = true;
            print(&text());
        }
    }

    pub fn path(&mut self, path: &Path) {
        self.document.path = Some(path.into());
        self.show(|| terminal::path(path));
    }

    /// Runs `work`, showing on standard error how far it has come once it takes long.
    pub fn while_running<T>(
        &self,
        settings: &crate::bench::Settings,
        work: impl FnOnce(&AtomicU64) -> T,
    ) -> T {
        progress::show(settings, work)
    }

    /// How one of `check`'s steps, or `ping`'s only one, turned out. Returns its result unless it failed.
    pub fn outcome(
        &mut self,
        name: &str,
        outcome: Result<JudgedMeasurement, Vec<Finding>>,
    ) -> Option<JudgedMeasurement> {
        match &outcome {
            Ok(rated) => {
                self.document.results.push(json::Row::new(name, rated));
                self.show(|| terminal::step(name, rated));
            }
            Err(findings) => self.show(|| terminal::failed_step(name, findings.first())),
        }
        outcome.map_err(|findings| self.add(findings)).ok()
    }

    /// A line of `bw`'s or `lat`'s table.
    pub fn row(&mut self, rated: &JudgedMeasurement) {
        self.document.results.push(json::Row::new(&rated.measurement.plan.op.to_string(), rated));
        if !std::mem::replace(&mut self.table_started, true) {
            self.show(|| terminal::heading(rated));
        }
        self.show(|| terminal::row(rated));
    }

    pub fn curve(&mut self, sweep: &[&JudgedMeasurement]) {
        self.show(|| curve::draw(sweep));
    }

    pub fn add(&mut self, findings: impl IntoIterator<Item = Finding>) {
        self.document.findings.extend(findings);
    }

    /// Findings of one severity stay in the order in which they were added, which is root cause first.
    pub fn finish(mut self) -> ExitCode {
        let findings = &mut self.document.findings;
        findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
        let (verdict, outcome) = match findings.first().map(|first| (first.severity, first.kind.outcome)) {
            Some((Severity::Error, outcome)) => (Verdict::Fail, Some(outcome)),
            Some((Severity::Warning, _)) if self.style.strict => (Verdict::Fail, Some(Outcome::Broken)),
            Some((Severity::Warning, _)) => (Verdict::Warn, None),
            _ => (Verdict::Pass, None),
        };
        self.document.verdict = verdict;
        // An audit may be of a recording, and must come out the same each time.
        let now = UNIX_EPOCH.elapsed().ok().filter(|_| self.document.host.is_none());
        self.document.time = now.and_then(|time| time.as_secs().try_into().ok());
        if self.style.json {
            print(&self.document.to_text());
        } else if self.files.stdout_is_taken {
            print_error(&terminal::ending(&self.document.findings, verdict, false));
        } else {
            print(&terminal::ending(&self.document.findings, verdict, self.started));
        }
        // Bad usage that shows only during the run must not replace the files of a good one.
        let is_bad_usage = self.document.findings.iter().any(Finding::is_bad_usage);
        let written = is_bad_usage || !self.files.any() || saved::write(self.document, &self.files);
        out::exit_code(outcome.or((!written).then_some(Outcome::Untested)))
    }
}

/// The exit status of a command that prints no report.
pub fn done() -> ExitCode {
    out::exit_code(None)
}

/// For a command whose standard output is not ours to add to.
pub fn print_finding_as_error(finding: &Finding) {
    print_error(&terminal::finding(finding));
}
