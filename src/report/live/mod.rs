//! What `watch` prints for each interval, as log lines or JSON lines, and the metrics that it serves.

mod json;
mod lines;
mod metrics;
mod queue;

pub use json::document;
pub use metrics::Metrics;

use super::{Ignored, Style, stdio};
use crate::diagnose::live::{Episode, Interval};
use crate::model::{Finding, Outcome};
use queue::Queue;
use std::process::ExitCode;

/// The most starts, and the most ends, that wait for a reader who has stalled.
const MOST_CARRIED: usize = 1024;

/// The findings that have started and ended since a line was last printed.
#[derive(Default)]
pub struct Changes {
    pub started: Vec<Finding>,
    pub ended: Vec<Episode>,
}

/// The output of `watch`.
pub struct Stream {
    style: Style,
    /// Only starts and ends are printed.
    quiet: bool,
    ignored: Ignored,
    queue: Queue,
    changes: Changes,
    gravest: Option<Finding>,
}

impl Stream {
    pub fn start(style: Style, quiet: bool, ignored: Ignored) -> std::io::Result<Self> {
        Ok(Self { style, quiet, ignored, queue: Queue::start()?, changes: Changes::default(), gravest: None })
    }

    /// Whether printing would have to wait for the reader.
    pub fn is_stalled(&self) -> bool {
        self.queue.is_full()
    }

    /// Keeps an interval's starts and ends for the next line.
    pub fn note(&mut self, interval: &Interval) {
        // What is known to be broken outweighs what could not be tested.
        let weight = |finding: &Finding| (finding.severity, finding.kind.outcome == Outcome::Broken);
        let deciding =
            interval.active.iter().map(|episode| &episode.finding).filter(|one| !self.ignored.covers(one));
        self.gravest = deciding.chain(&self.gravest).max_by_key(|finding| weight(finding)).cloned();
        let Changes { started, ended } = &mut self.changes;
        started.extend(interval.started.iter().take(MOST_CARRIED.saturating_sub(started.len())).cloned());
        ended.extend(interval.ended.iter().take(MOST_CARRIED.saturating_sub(ended.len())).cloned());
    }

    /// Takes the first sample, which has no rates. People get its findings at once, and JSON has them in its
    /// first line.
    pub fn begin(&mut self, first: &Interval) {
        self.note(first);
        if !self.style.json {
            let changes = std::mem::take(&mut self.changes);
            self.queue.print(lines::opening(first) + &lines::changes(first.time, changes, &self.ignored));
        }
    }

    pub fn print(&mut self, interval: &Interval) {
        self.note(interval);
        let changes = std::mem::take(&mut self.changes);
        if self.quiet && changes.started.is_empty() && changes.ended.is_empty() {
            return;
        }
        self.queue.print(if self.style.json {
            document(interval, changes, &self.ignored, None)
        } else {
            let rates = if self.quiet { String::new() } else { lines::ports(interval) };
            rates + &lines::changes(interval.time, changes, &self.ignored)
        });
    }

    /// A run that `is_complete` fails if it ever had an error. One that was stopped has done what was asked.
    pub fn finish(self, is_complete: bool) -> ExitCode {
        self.queue.flush();
        let gravest = self.gravest.filter(|_| is_complete);
        exit_code(gravest.as_ref(), self.style.strict)
    }
}

pub fn exit_code(gravest: Option<&Finding>, strict: bool) -> ExitCode {
    stdio::exit_code(Ignored::default().verdict(gravest, strict).1)
}
