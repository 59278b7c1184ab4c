//! Everything that the program prints or writes about a run.
//!
//! A command fills a [`Report`], which shows each result in the terminal as it comes and records it in a
//! [`Run`]. JSON, CSV, HTML and Prometheus metrics are all made from that `Run`, as is the terminal's view
//! of a saved one, so `rdmakit report` writes the same files as the run itself did.

mod changes;
mod csv;
mod explanation;
mod files;
mod flows;
#[cfg(test)]
mod fuzz;
mod grid;
mod history;
mod host;
mod html;
mod json;
pub mod live;
mod log;
mod place;
mod progress;
mod prometheus;
mod rail_table;
mod rails;
mod records;
pub mod saved;
mod selection;
mod status_line;
mod stdio;
mod tables;
mod terminal;
#[cfg(test)]
mod tests;
pub mod top;
mod verdict;

pub use files::Files;
pub use history::Followed;
#[cfg(test)]
pub use json::Journal;
pub use log::Log;
pub use progress::Progress;
pub use rails::RailReport;
pub use status_line::StatusLine;
pub use stdio::{escape, print, print_error};
#[cfg(test)]
pub use tests::{check_formats, page_of};
pub use verdict::Ignored;

use crate::diagnose::speed::JudgedMeasurement;
use crate::model::fleet::Fleet;
use crate::model::journal::Entry;
use crate::model::run::{Fields, Run};
use crate::model::tuning::{Best, Point, Step, StepRecord};
use crate::model::{Finding, Outcome, Pair, Severity, Subject, Target, Verdict, secret};
use crate::path::{End, Path};
use std::process::ExitCode;
use std::time::UNIX_EPOCH;

#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    pub json: bool,
    /// A warning fails the test.
    pub strict: bool,
}

/// A run in progress.
pub struct Report {
    style: Style,
    files: Files,
    run: Run,
    /// These join `run` at the end, when they have decided the verdict and the exit status.
    findings: Vec<Finding>,
    /// The two ends of the path, once there is one. They are the subjects of findings that name none.
    ends: Option<Pair<Subject>>,
    has_shown_anything: bool,
    /// True for the report of one of several rails, which only records.
    quiet: bool,
    ignored: Ignored,
    /// One line stands for the whole report.
    brief: bool,
    has_failed_step: bool,
    journal: json::Journal,
}

impl Report {
    pub fn new(command: &str, style: Style) -> Self {
        let (run, files) = (Run::new(command), Files::default());
        Self {
            style,
            files,
            run,
            findings: Vec::new(),
            ends: None,
            has_shown_anything: false,
            ignored: Ignored::default(),
            brief: false,
            quiet: false,
            has_failed_step: false,
            journal: Default::default(),
        }
    }

    pub fn with_files(self, files: Files) -> Self {
        Self { files, ..self }
    }

    /// Prints text for people, unless a document has standard output.
    fn show(&mut self, text: impl FnOnce() -> String) {
        if !self.quiet && !self.brief && !self.style.json && !self.files.stdout_is_taken {
            self.has_shown_anything = true;
            print(&text());
        }
    }

    pub fn target(&mut self, target: Option<&Target>) {
        self.run.target = target.map(|target| target.host.clone());
    }

    pub fn keeps_journal(&self) -> bool {
        self.style.json
    }

    /// Prints entries of `mesh`'s journal, ahead of the rest of its document.
    pub fn record(&self, entries: &mut dyn Iterator<Item = Entry>) {
        stdio::print_with(|out| self.journal.write(entries, out));
    }

    pub fn fleet(&mut self, fleet: Fleet) {
        self.show(|| terminal::heat_map::draw(&fleet));
        self.run.fleet = Some(fleet);
    }

    pub fn path(&mut self, path: &Path) {
        self.run.path = Some(records::path(path));
        self.ends = Some(path.ends.map(End::subject));
        self.show(|| terminal::path(path));
    }

    /// Reports how one step of `check` or `ping` turned out, and returns its measurement unless it failed.
    pub fn outcome(
        &mut self,
        name: &str,
        outcome: Result<JudgedMeasurement, Vec<Finding>>,
    ) -> Option<JudgedMeasurement> {
        match &outcome {
            Ok(judged) => {
                self.run.results.push(records::result(name, judged));
                self.show(|| terminal::step(name, judged));
            }
            Err(findings) => self.show(|| terminal::failed_step(name, findings.first())),
        }
        self.has_failed_step |= outcome.is_err();
        outcome.map_err(|findings| self.add(findings)).ok()
    }

    /// Reports a row of the table of `bw` or `lat`.
    pub fn row(&mut self, judged: &JudgedMeasurement) {
        if self.run.results.is_empty() {
            self.show(|| terminal::heading(judged));
        }
        self.run.results.push(records::result(judged.measurement.plan.op, judged));
        self.show(|| terminal::row(judged));
    }

    pub fn curve(&mut self, sweep: &[&JudgedMeasurement]) {
        self.show(|| terminal::curve::draw(sweep));
    }

    pub fn tuning_start(&mut self, point: &Point, judged: &JudgedMeasurement) {
        self.run.results.push(records::result(judged.measurement.plan.op, judged));
        self.run.steps = Some(Vec::new());
        self.show(|| terminal::tuning::start(point, judged.measurement.gbps()));
    }

    pub fn tuning_step(&mut self, step: &Step) {
        let (change, gbps, gain, settings) = (step.knob, step.gbps, step.gain(), step.to);
        let record = StepRecord { change, gbps, gain, settings, unknown: Fields::new() };
        self.run.steps.get_or_insert_default().push(record);
        self.show(|| terminal::tuning::step(step));
    }

    pub fn tuning_best(&mut self, best: Best, judged: &JudgedMeasurement) {
        self.run.results.push(records::result(judged.measurement.plan.op, judged));
        self.show(|| terminal::tuning::conclusion(&best));
        self.run.best = Some(best);
    }

    pub fn add(&mut self, findings: impl IntoIterator<Item = Finding>) {
        self.findings.extend(findings.into_iter().map(|finding| match &self.ends {
            Some(ends) => finding.about_path(ends),
            None => finding,
        }));
    }

    /// Adds findings that the user may want to stop the test for, and so shows them now, on standard error.
    pub fn announce(&mut self, findings: Vec<Finding>) {
        for finding in &findings {
            let lines = [&finding.summary].into_iter().chain(&finding.evidence);
            print_error(&format!("{}\n", lines.map(|line| escape(line)).collect::<Vec<_>>().join("\n  ")));
        }
        self.add(findings);
    }

    /// Whether an error so far says that RDMA is broken or too slow.
    pub fn says_broken(&self) -> bool {
        self.findings
            .iter()
            .any(|found| found.severity == Severity::Error && found.kind.outcome == Outcome::Broken)
    }

    /// Gives the verdict and writes the files.
    pub fn finish(mut self) -> ExitCode {
        self.findings.extend(self.incomplete_test());
        let Self { style, files, mut run, mut findings, has_shown_anything, ignored, brief, journal, .. } =
            self;
        let (verdict, outcome) = judge(&mut findings, style, &ignored);
        let is_bad_usage = findings.iter().any(Finding::is_bad_usage);
        run.verdict = verdict;
        run.findings = findings.into_iter().map(|finding| ignored.record(finding)).collect();
        run.version = Some(env!("CARGO_PKG_VERSION").into());
        // An audit has no time and no arguments, since a snapshot must give the same document as its host
        // did.
        let hide = |word: std::ffi::OsString| secret::hide_keys(&word.to_string_lossy());
        run.arguments =
            std::env::args_os().skip(1).filter(|_| run.host.is_none() && !is_bad_usage).map(hide).collect();
        // Metrics need a time even so, or a file that nothing renews would stay green.
        let now = UNIX_EPOCH.elapsed().ok().filter(|_| run.host.is_none() || files.prometheus.is_some());
        run.time = now.and_then(|time| time.as_secs().try_into().ok());
        if style.json {
            stdio::print_with(|out| journal.finish(&run, out));
        } else if brief {
            print(&verdict::brief(&run));
        } else if files.stdout_is_taken {
            print_error(&terminal::ending(&run, &run.findings, false));
        } else {
            print(&terminal::ending(&run, &run.findings, has_shown_anything));
        }
        // Bad usage that shows only during the run must not replace the files of a good one.
        let failed_to_write = !is_bad_usage && !files.write(&run);
        stdio::exit_code(outcome.or(failed_to_write.then_some(Outcome::Untested)))
    }
}

/// The verdict on `findings`, and what a failure means. It puts the gravest first and the ignored last, and
/// leaves those of one severity in the order in which they were added, which is root cause first.
fn judge(findings: &mut [Finding], style: Style, ignored: &Ignored) -> (Verdict, Option<Outcome>) {
    findings.sort_by_key(|finding| (ignored.covers(finding), std::cmp::Reverse(finding.severity)));
    ignored.verdict(findings.first(), style.strict)
}

/// Shows a saved run and writes its files. The status tells whether that worked, and not how the run went.
pub fn show_saved(run: &Run, files: &Files) -> ExitCode {
    if !files.stdout_is_taken {
        print(&terminal::saved_run::text(run));
    }
    stdio::exit_code((!files.write(run)).then_some(Outcome::Untested))
}

/// The exit status of a command that prints no report: success, unless its output could not be written.
pub fn done() -> ExitCode {
    stdio::exit_code(None)
}

/// Prints a finding on standard error, for a command whose standard output must match another program's.
pub fn print_finding_as_error(finding: &Finding) {
    print_error(&terminal::findings::one(&finding.clone().into(), &Run::new("")));
}
