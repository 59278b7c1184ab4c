//! A finding in its JSON form, as another host or an earlier run tells it.

use super::{Finding, Outcome, Severity, Side, Subject};
use serde::{Deserialize, Serialize};

/// All of its text is data, the fix included.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FindingRecord {
    pub id: String,
    pub severity: Severity,
    pub side: Side,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subject: Option<Box<Subject>>,
    #[serde(default)]
    pub summary: String,
    #[serde(default)]
    pub evidence: Vec<String>,
    #[serde(default)]
    pub fix: String,
    /// An error that kept RDMA from being tested, and does not show that it is broken.
    #[serde(default)]
    pub untested: bool,
    /// `--ignore` named the id, so the finding had no part in the verdict.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ignored: bool,
}

impl From<Finding> for FindingRecord {
    fn from(finding: Finding) -> Self {
        let Finding { kind, severity, side, subject, summary, evidence, fix } = finding;
        Self {
            id: kind.id.into(),
            severity,
            side,
            subject,
            summary,
            evidence,
            fix,
            untested: severity == Severity::Error && kind.outcome != Outcome::Broken,
            ignored: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnose::kinds::{PORT_DOWN, PORT_SHARED, WRONG_KEY};

    fn retold(finding: Finding) -> FindingRecord {
        serde_json::from_value(serde_json::json!(finding)).unwrap()
    }

    #[test]
    fn json_tells_broken_from_untested() {
        let findings = [
            WRONG_KEY.error(Side::Both, ""),
            PORT_DOWN.error(Side::Both, ""),
            PORT_SHARED.note(Side::Both, ""),
        ];
        assert_eq!(findings.map(|finding| retold(finding).untested), [true, false, false]);
    }
}
