//! Turns the findings of successive samples into episodes, so that each is reported when it starts and when
//! it ends.

use crate::diagnose::kinds::LINK_FLAP_ERRORS;
use crate::model::Finding;
use std::time::{Duration, SystemTime};

/// A finding, and the time over which it was seen.
#[derive(Clone)]
pub struct Episode {
    /// As it was last seen.
    pub finding: Finding,
    pub since: SystemTime,
    /// The time of the first sample that no longer showed the finding, or else of the latest.
    pub until: SystemTime,
}

impl Episode {
    pub fn duration(&self) -> Duration {
        self.until.duration_since(self.since).unwrap_or_default()
    }
}

#[derive(Default)]
pub(super) struct Episodes(Vec<Open>);

struct Open {
    episode: Episode,
    /// How many samples in a row have not shown the finding, and how many such end it.
    absent: u32,
    ends_after: u32,
}

/// A port's interface may be unknown at times, so it is no part of the identity. A flap and bit errors share
/// an id, and a failing cable's errors must not hide its flaps.
fn is_same(a: &Finding, b: &Finding) -> bool {
    let [a_subject, b_subject] =
        [a, b].map(|one| one.subject.as_ref().map(|of| (&of.host, &of.device, of.port, &of.rail)));
    a.kind == b.kind && a_subject == b_subject && (*a.kind != LINK_FLAP_ERRORS || a.summary == b.summary)
}

impl Episodes {
    /// Takes one sample's findings, each with the number of samples without it that end it. Returns those
    /// that start, the gravest first, and the episodes that end.
    pub(super) fn advance(
        &mut self,
        time: SystemTime,
        seen: impl Iterator<Item = (Finding, u32)>,
    ) -> (Vec<Finding>, Vec<Episode>) {
        for open in &mut self.0 {
            if open.absent == 0 {
                open.episode.until = time;
            }
            open.absent += 1;
        }
        let mut started = Vec::new();
        for (finding, ends_after) in seen {
            match self.0.iter_mut().find(|open| is_same(&open.episode.finding, &finding)) {
                Some(Open { absent: 0, .. }) => {}
                Some(open) => {
                    // A lasting state after passing events, or a graver finding, is news under the same id.
                    if ends_after < open.ends_after || finding.severity > open.episode.finding.severity {
                        started.push(finding.clone());
                    }
                    let episode = Episode { finding, since: open.episode.since, until: time };
                    *open = Open { episode, absent: 0, ends_after };
                }
                None => {
                    started.push(finding.clone());
                    self.0.push(Open {
                        episode: Episode { finding, since: time, until: time },
                        absent: 0,
                        ends_after,
                    });
                }
            }
        }
        started.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
        self.0.sort_by_key(|open| std::cmp::Reverse(open.episode.finding.severity));
        let ended = self.0.extract_if(.., |open| open.absent >= open.ends_after);
        (started, ended.map(|open| open.episode).collect())
    }

    pub(super) fn active(&self) -> Vec<Episode> {
        self.0.iter().map(|open| open.episode.clone()).collect()
    }
}
