//! Follows a measurement over time, on a thread beside the measuring loop.

use super::{Findings, Job};
use crate::diagnose;
use crate::model::Direction;
use crate::model::timeline::{History, Interval, ProgressEvent, Timeline};
use std::sync::mpsc;
use std::time::{Duration, SystemTime};

/// Gets each interval as it ends, with the time at which the run started.
pub type EachInterval<'a> = &'a mut (dyn FnMut(SystemTime, Interval) + Send);

impl Job {
    /// Refuses intervals that would miss the server's share, because it is too old to report it.
    pub fn require_progress(&self, direction: Direction) -> Result<(), Findings> {
        let missing = self.session.missing_progress().filter(|_| direction != Direction::Forward);
        missing
            .map_or(Ok(()), |name| Err(vec![diagnose::connect::outdated(&self.path.ends.remote.host, name)]))
    }

    /// Runs `measure`, which makes one measurement. Its history is `None` if it never started, or if it could
    /// not be followed.
    pub fn with_history<T>(
        &mut self,
        interval: Option<Duration>,
        each: EachInterval<'_>,
        measure: impl FnOnce(&mut Self) -> T,
    ) -> (T, Option<History>) {
        let (sender, events) = mpsc::channel();
        std::thread::scope(|scope| {
            let follow = move || follow(&events, interval, each);
            let thread = std::thread::Builder::new().name("history".into()).spawn_scoped(scope, follow);
            self.session.progress = Some(sender);
            let outcome = measure(self);
            self.session.progress = None;
            (outcome, thread.ok().and_then(|thread| thread.join().ok()?))
        })
    }
}

fn follow(
    events: &mpsc::Receiver<ProgressEvent>,
    interval: Option<Duration>,
    each: EachInterval<'_>,
) -> Option<History> {
    let ProgressEvent::Started { time, ends, batch } = events.recv().ok()? else { return None };
    let mut timeline = Timeline::new(time, ends, batch, interval);
    let mut each = |interval| each(time, interval);
    for event in events {
        match event {
            ProgressEvent::Sample { end, sample } => timeline.add(end, sample, &mut each),
            ProgressEvent::Failed { after } => return Some(timeline.finish(Some(after), &mut each)),
            ProgressEvent::Started { .. } => break,
        }
    }
    Some(timeline.finish(None, &mut each))
}
