//! A finding: one thing that is wrong or worth knowing, with its evidence and its fix.

use super::{Host, Pair};
use crate::name::Name;
use serde::{Deserialize, Serialize};

/// What an error means for the question "does RDMA work?", which sets the exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Broken = 1,
    Usage = 2,
    Untested = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Pass,
    Warn,
    Fail,
}

/// A kind of finding. Scripts match on the id, so an id never changes.
#[derive(Debug, PartialEq, Eq)]
pub struct Kind {
    pub id: &'static str,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Note,
    Warning,
    Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Local,
    Remote,
    Both,
    /// Somewhere from one adapter to the other.
    Path,
}

impl From<Host> for Side {
    fn from(host: Host) -> Self {
        match host {
            Host::Local => Self::Local,
            Host::Remote => Self::Remote,
        }
    }
}

impl Side {
    /// The side that covers the hosts marked true, or `None` if neither is.
    pub fn of(holds: Pair<bool>) -> Option<Self> {
        match (holds.local, holds.remote) {
            (true, true) => Some(Self::Both),
            (true, false) => Some(Self::Local),
            (false, true) => Some(Self::Remote),
            (false, false) => None,
        }
    }
}

/// What a finding is about, as far as that is known. An id and a subject identify a finding across runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Subject {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interface: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rail: Option<String>,
}

/// What the rail of a port is called: the device's name, followed by the port's number unless that is 1.
pub fn rail_name(device: &Name, port: u8) -> String {
    if port == 1 { device.to_string() } else { format!("{device}/{port}") }
}

/// The summary and evidence may quote a peer, and are escaped when shown. The fix may be pasted into a shell,
/// so it is built only from the program's own words, numbers, addresses and `Name`s.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(into = "super::FindingRecord")]
#[must_use]
pub struct Finding {
    pub kind: &'static Kind,
    pub severity: Severity,
    pub side: Side,
    pub subject: Option<Box<Subject>>,
    pub summary: String,
    pub evidence: Vec<String>,
    pub fix: String,
}

impl Kind {
    pub fn at(
        &'static self,
        severity: Severity,
        side: impl Into<Side>,
        summary: impl Into<String>,
    ) -> Finding {
        Finding {
            kind: self,
            severity,
            side: side.into(),
            subject: None,
            summary: summary.into(),
            evidence: Vec::new(),
            fix: String::new(),
        }
    }

    pub fn error(&'static self, side: impl Into<Side>, summary: impl Into<String>) -> Finding {
        self.at(Severity::Error, side, summary)
    }

    pub fn warning(&'static self, side: impl Into<Side>, summary: impl Into<String>) -> Finding {
        self.at(Severity::Warning, side, summary)
    }

    pub fn note(&'static self, side: impl Into<Side>, summary: impl Into<String>) -> Finding {
        self.at(Severity::Note, side, summary)
    }
}

impl Finding {
    pub fn is_bad_usage(&self) -> bool {
        self.severity == Severity::Error && self.kind.outcome == Outcome::Usage
    }
    /// Sets the subject, unless a rule that knew better has set one.
    pub fn about(mut self, subject: Subject) -> Self {
        self.subject.get_or_insert_with(|| subject.into());
        self
    }

    /// Sets the subject from the side: that end of the path, or else the rail, named by the local port.
    pub fn about_path(self, ends: &Pair<Subject>) -> Self {
        let subject = match self.side {
            Side::Local => ends.local.clone(),
            Side::Remote => ends.remote.clone(),
            Side::Both | Side::Path => {
                let Subject { device, port, .. } = ends.local.clone();
                let rail = device.as_ref().zip(port).map(|(device, port)| rail_name(device, port));
                Subject { device, port, rail, ..Subject::default() }
            }
        };
        self.about(subject)
    }

    pub fn evidence(self, line: impl Into<String>) -> Self {
        self.all_evidence([line.into()])
    }

    pub fn all_evidence(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        self.evidence.extend(lines);
        self
    }

    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: fix.into(), ..self }
    }
}
