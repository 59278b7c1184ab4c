//! What the probes of one peer have last shown, and the findings that follow from it.

use crate::model::{Finding, Outcome, Side, Subject};
use crate::name::Name;

#[derive(Clone)]
pub struct PeerStatus {
    /// The host as the user named it.
    pub name: Name,
    /// Why no rail could be probed, if none could.
    pub failure: Option<Finding>,
    /// After a failure, these are the rails as they were last seen.
    pub rails: Vec<RailStatus>,
}

#[derive(Clone)]
pub struct RailStatus {
    pub name: String,
    /// False for a rail with no path, as when a port is down.
    pub was_probed: bool,
    pub finding: Option<Finding>,
}

impl PeerStatus {
    /// Each rail that is known to work or not, and which of the two.
    pub fn verdicts(&self) -> impl Iterator<Item = (&str, bool)> {
        let is_known = |rail: &&RailStatus| {
            self.failure.is_none()
                && rail.finding.as_ref().is_none_or(|it| it.kind.outcome == Outcome::Broken)
        };
        self.rails.iter().filter(is_known).map(|rail| (&*rail.name, rail.finding.is_none()))
    }

    /// A fault of this `host` is the same for all peers. Any other has the peer in its subject.
    pub(super) fn findings(&self, host: &Name) -> impl Iterator<Item = Finding> {
        let of_rails =
            self.rails.iter().filter_map(|rail| Some((rail.finding.clone()?, Some(rail.name.clone()))));
        let all = self.failure.iter().map(|failure| (failure.clone(), None)).chain(of_rails);
        all.map(move |(finding, rail)| {
            let known = finding.subject.as_deref().cloned().unwrap_or_default();
            let subject = match finding.side {
                Side::Local if finding.kind.outcome == Outcome::Broken => {
                    Subject { host: Some(host.clone()), rail: None, ..known }
                }
                Side::Remote => Subject { host: Some(self.name.clone()), rail, ..known },
                _ => Subject { host: Some(self.name.clone()), rail, ..Subject::default() },
            };
            Finding { subject: Some(subject.into()), ..finding }
        })
    }
}
