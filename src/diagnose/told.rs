//! A finding that was made elsewhere: by another host, or by an earlier run.

use super::{Finding, Kind, Outcome, Severity, Side};
use crate::name::Name;
use serde::{Deserialize, Serialize};

/// All of its text is data, the fix included.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Told {
    pub id: String,
    pub severity: Severity,
    pub side: Side,
    #[serde(default)]
    pub summary: String,
    #[serde(default)]
    pub evidence: Vec<String>,
    #[serde(default)]
    pub fix: String,
    #[serde(default)]
    pub untested: bool,
}

impl From<Finding> for Told {
    fn from(finding: Finding) -> Self {
        let Finding { kind, severity, side, summary, evidence, fix } = finding;
        Self {
            id: kind.id.into(),
            severity,
            side,
            summary,
            evidence,
            fix,
            untested: kind.outcome != Outcome::Broken,
        }
    }
}

impl Told {
    /// The id may be one that only another release knows, so the kind is made anew. It is never freed,
    /// which suits the few findings of a report.
    pub fn kind(&self) -> &'static Kind {
        let outcome = if self.untested { Outcome::Untested } else { Outcome::Broken };
        Box::leak(Box::new(Kind { id: Name::new(&self.id).to_string().leak(), outcome }))
    }

    pub fn finding(&self) -> Finding {
        self.kind()
            .at(self.severity, self.side, &self.summary)
            .all_evidence(self.evidence.clone())
            .fix(&self.fix)
    }
}
