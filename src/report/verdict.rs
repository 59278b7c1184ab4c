//! How findings decide the verdict, which those of `--ignore` do not, and the one line of `--brief`.

use super::Report;
use super::tables::json_name;
use crate::diagnose::kinds::TEST_INCOMPLETE;
use crate::model::run::Run;
use crate::model::{Finding, FindingRecord, Kind, Outcome, Severity, Side, Subject, Verdict};
use crate::name::Name;

/// node-problem-detector cuts a plugin's output at this many bytes, the line's end included.
const BRIEF_BYTES: usize = 80;

/// The kinds of finding that are shown, and decide nothing.
#[derive(Clone, Default)]
pub struct Ignored(pub Vec<&'static Kind>);

impl Ignored {
    pub fn covers(&self, finding: &Finding) -> bool {
        self.0.contains(&finding.kind)
    }

    pub(super) fn record(&self, finding: Finding) -> FindingRecord {
        FindingRecord { ignored: self.covers(&finding), ..finding.into() }
    }

    /// The verdict that follows from the `gravest` finding, and the outcome if that is a failure.
    pub(super) fn verdict(&self, gravest: Option<&Finding>, strict: bool) -> (Verdict, Option<Outcome>) {
        match gravest.filter(|first| !self.covers(first)).map(|first| (first.severity, first.kind.outcome)) {
            Some((Severity::Error, outcome)) => (Verdict::Fail, Some(outcome)),
            Some((Severity::Warning, _)) if strict => (Verdict::Fail, Some(Outcome::Broken)),
            Some((Severity::Warning, _)) => (Verdict::Warn, None),
            _ => (Verdict::Pass, None),
        }
    }
}

impl Report {
    pub fn ignoring(self, ignored: Ignored) -> Self {
        Self { ignored, ..self }
    }

    pub fn in_brief(self, brief: bool) -> Self {
        Self { brief, ..self }
    }

    /// Ignoring the error that stopped a test does not make the test pass. One dead rail stops no other.
    pub(super) fn incomplete_test(&self) -> Option<Finding> {
        let run = &self.run;
        let errors = || self.findings.iter().filter(|finding| finding.severity == Severity::Error);
        let stopped = run.results.is_empty() && run.fleet.is_none() || self.has_failed_step;
        // An audit does not look at the ports of a device that cannot be opened.
        let hides_ports = |error: &Finding| {
            error.subject.as_ref().is_some_and(|of| of.device.is_some() && of.port.is_none())
        };
        let cause = errors().find(|error| match run.host {
            Some(_) => hides_ports(error),
            None => stopped || error.kind.outcome != Outcome::Broken,
        })?;
        errors().all(|error| self.ignored.covers(error)).then(|| {
            let id = cause.kind.id;
            let finding = TEST_INCOMPLETE
                .error(Side::Both, format!("{id} is ignored, but it kept the test from running to its end"))
                .fix(format!("see the fix for {id}"));
            Finding { subject: cause.subject.clone(), ..finding }
        })
    }
}

/// A subject in a few words, such as `node1 mlx5_0/1`.
pub(super) fn subject_text(subject: &Subject) -> String {
    let port = subject.device.as_ref().map(|device| match subject.port {
        Some(number) => format!("{device}/{number}"),
        None => device.to_string(),
    });
    // A rail's name may come from a peer, and the line must stay one line of ASCII.
    let plain = |rail: &String| rail.chars().map(|c| if c.is_ascii_graphic() { c } else { '_' }).collect();
    let part = port.or(subject.rail.as_ref().map(plain)).or(subject.interface.as_ref().map(Name::to_string));
    subject.host.iter().map(Name::to_string).chain(part).collect::<Vec<_>>().join(" ")
}

pub(super) fn brief(run: &Run) -> String {
    let verdict = json_name(run.verdict).to_uppercase();
    let Some(first) = run.findings.first().filter(|_| run.verdict != Verdict::Pass) else {
        return verdict + "\n";
    };
    let line = |subject: &Subject| format!("{verdict} {} {}", first.id, subject_text(subject));
    let mut subject = first.subject.as_deref().cloned().unwrap_or_default();
    // A long host name gives way to the port, which the reader is less likely to know.
    let excess = (line(&subject).len() + 1).saturating_sub(BRIEF_BYTES);
    subject.host = subject.host.and_then(|host| {
        let kept = host.as_str().len().checked_sub(excess).filter(|&kept| kept > 0)?;
        Some(Name::new(&host.as_str()[..kept]))
    });
    line(&subject).trim_end().chars().take(BRIEF_BYTES - 1).chain(['\n']).collect()
}
