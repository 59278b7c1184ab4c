//! Shows a test's results as they come, and its verdict at the end: in the terminal, or as one JSON document.

mod curve;
mod host;
mod json;
mod out;
mod progress;
mod terminal;
mod tuning;

pub use out::{escape, print, print_error};
pub use tuning::Best;

use crate::diagnose::speed::Rated;
use crate::diagnose::{Finding, Outcome, Severity};
use crate::path::Path;
use serde::Serialize;
use std::process::ExitCode;
use std::sync::atomic::AtomicU64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Pass,
    Warn,
    Fail,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    pub json: bool,
    /// A warning fails the test.
    pub strict: bool,
}

pub struct Report {
    style: Style,
    document: json::Document,
    table_started: bool,
    /// Whether the terminal has had anything yet.
    started: bool,
}

impl Report {
    pub fn new(command: &'static str, style: Style) -> Self {
        Self { style, document: json::Document::new(command), table_started: false, started: false }
    }

    fn show(&mut self, text: impl FnOnce() -> String) {
        if !self.style.json {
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
    pub fn outcome(&mut self, name: &str, outcome: Result<Rated, Vec<Finding>>) -> Option<Rated> {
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
    pub fn row(&mut self, rated: &Rated) {
        self.document.results.push(json::Row::new(&rated.measurement.plan.op.to_string(), rated));
        if !std::mem::replace(&mut self.table_started, true) {
            self.show(|| terminal::heading(rated));
        }
        self.show(|| terminal::row(rated));
    }

    pub fn curve(&mut self, sweep: &[&Rated]) {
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
        print(&if self.style.json {
            self.document.to_text()
        } else {
            terminal::ending(&self.document.findings, verdict, self.started)
        });
        out::exit_code(outcome)
    }
}

/// The exit status of a command that prints no report.
pub fn done() -> ExitCode {
    out::exit_code(None)
}
