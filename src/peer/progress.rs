//! `ProgressSampler`: thins the counts that a measuring loop reports down to a few samples a second.

use crate::model::Span;
use crate::model::timeline::ProgressSample;
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_millis(50);
/// A loop reports more often than this even while it sleeps, so a longer gap means that it was not running.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

pub(super) struct ProgressSampler {
    started: Instant,
    observed: Duration,
    /// The count, and when it was first seen.
    latest: ProgressSample,
    given: Span,
    absent: Duration,
}

impl ProgressSampler {
    pub(super) fn start() -> Self {
        let (observed, absent) = Default::default();
        Self { started: Instant::now(), observed, latest: Default::default(), given: Span::default(), absent }
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    /// Takes the count so far, and returns a sample if one is due. The last count before a silence is always
    /// given apart from the first after it, so that both ends of the silence are known.
    pub(super) fn observe(&mut self, messages: u64) -> Option<ProgressSample> {
        let (elapsed, earlier) = (self.elapsed(), self.latest);
        let gap = elapsed - std::mem::replace(&mut self.observed, elapsed);
        self.absent += if gap > LONGEST_SLEEP { gap } else { Duration::ZERO };
        if messages > earlier.total.messages {
            let absent = std::mem::take(&mut self.absent);
            self.latest = ProgressSample { total: Span { messages, elapsed }, absent };
        }
        (earlier.total != self.given && elapsed - self.given.elapsed >= PERIOD).then(|| {
            self.given = earlier.total;
            earlier
        })
    }

    /// The samples that have not been given yet, once the run has ended with this many messages.
    pub(super) fn finish(&mut self, messages: u64) -> impl Iterator<Item = ProgressSample> + use<> {
        let due = self.observe(messages);
        due.into_iter().chain([self.latest])
    }
}
