//! `Timeline`: turns a run's counts of completed messages into intervals, its worst second and its stalls.
//! The caller supplies the times.

use super::Span;
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

/// The most intervals that are kept. Later ones still count for the worst.
pub const MAX_INTERVALS: usize = 100_000;
/// A run longer than this reports its worst second.
const LONG_RUN: Duration = Duration::from_secs(10);
/// A shorter silence is an ordinary time-out, or a pause of the scheduler.
const SHORTEST_STALL: Duration = Duration::from_millis(250);
/// A silence is a stall if this many batches of messages would usually have completed in it.
const STALL_BATCHES: f64 = 4.0;
const MAX_STALLS: usize = 100;

/// What one initiating end had completed, some time into its run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProgressSample {
    pub total: Span,
    /// How long the measuring thread has not been running since the previous sample.
    pub absent: Duration,
}

#[derive(Clone, Copy, Debug)]
pub enum ProgressEvent {
    Started {
        time: SystemTime,
        /// The number of ends that will give samples.
        ends: usize,
        /// See [`super::Plan::completion_batch`].
        batch: u64,
    },
    Sample {
        end: usize,
        sample: ProgressSample,
    },
    Failed {
        after: Duration,
    },
}

/// A stretch of a run, and the messages a second that completed in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    pub start: Duration,
    pub length: Duration,
    pub per_second: f64,
}

impl Interval {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.start < other.start + other.length && other.start < self.start + self.length
    }
}

/// A stretch in which next to nothing completed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stall {
    pub interval: Interval,
    /// The measuring thread was not running for most of it, so it says nothing about the network.
    pub is_own: bool,
}

/// How a run went over time.
#[derive(Clone, Debug)]
pub struct History {
    pub started: SystemTime,
    /// From the start to the last completion.
    pub whole: Span,
    pub intervals: Vec<Interval>,
    pub worst_interval: Option<Interval>,
    pub worst_second: Option<Interval>,
    pub stalls: Vec<Stall>,
    pub failed: bool,
}

/// Cuts the ends' counts into periods. Messages are spread evenly over the time between two samples, so a
/// message that takes longer than a period does not make the rate jump.
struct Periods {
    length: Duration,
    /// For each end, the messages of its periods that have not been handed out. The last is still filling.
    open: Vec<VecDeque<f64>>,
    next_start: Duration,
    worst: Option<Interval>,
}

impl Periods {
    fn new(length: Duration, ends: usize) -> Self {
        Self { length, open: vec![VecDeque::from([0.0]); ends], next_start: Duration::ZERO, worst: None }
    }

    fn add(&mut self, end: usize, stretch: Interval) {
        let (open, mut from, until) = (&mut self.open[end], stretch.start, stretch.start + stretch.length);
        loop {
            let (last, edge) = (open.len() - 1, self.next_start + self.length * open.len() as u32);
            open[last] += stretch.per_second * (edge.min(until) - from).as_secs_f64();
            if until < edge {
                return;
            }
            open.push_back(0.0);
            from = edge;
        }
    }

    fn take(&mut self, length: Duration) -> Interval {
        let messages: f64 = self.open.iter_mut().filter_map(VecDeque::pop_front).sum();
        let interval =
            Interval { start: self.next_start, length, per_second: messages / length.as_secs_f64() };
        self.next_start += length;
        self.worst = self.worst.filter(|worst| worst.per_second <= interval.per_second).or(Some(interval));
        interval
    }

    /// The next period that every end has got through.
    fn pop(&mut self) -> Option<Interval> {
        self.open.iter().all(|open| open.len() > 1).then(|| self.take(self.length))
    }

    /// What is left of the last period when the run ends at `end`, unless that is too short to judge.
    fn rest(&mut self, end: Duration) -> Option<Interval> {
        let length = end.saturating_sub(self.next_start);
        let is_shared = self.open.iter().all(|open| open.len() == 1);
        (2 * length >= self.length && is_shared).then(|| self.take(length))
    }
}

/// Whether a silence is too long for messages that complete at `usual` a second, `batch` at a time. Long or
/// paced messages leave silences too. What completes at the end of one tells nothing, since a full queue
/// drains at once after a stall.
fn is_stall(silence: Duration, usual: f64, batch: f64) -> bool {
    silence >= SHORTEST_STALL && silence.as_secs_f64() * usual > STALL_BATCHES * batch
}

pub struct Timeline {
    started: SystemTime,
    /// How many of one end's messages may complete together in a healthy run.
    batch: f64,
    /// Each end's latest sample.
    latest: Vec<Span>,
    periods: Option<Periods>,
    seconds: Periods,
    intervals: Vec<Interval>,
    silences: Vec<Stall>,
}

impl Timeline {
    pub fn new(started: SystemTime, ends: usize, batch: u64, interval: Option<Duration>) -> Self {
        Self {
            started,
            batch: batch as f64,
            latest: vec![Span::default(); ends],
            periods: interval.map(|length| Periods::new(length, ends)),
            seconds: Periods::new(Duration::from_secs(1), ends),
            intervals: Vec::new(),
            silences: Vec::new(),
        }
    }

    /// Takes a sample, and passes each interval that it completes to `each`.
    pub fn add(&mut self, end: usize, sample: ProgressSample, each: &mut dyn FnMut(Interval)) {
        let (before, now) = (self.latest[end], sample.total);
        if now.elapsed <= before.elapsed || now.messages < before.messages {
            return;
        }
        let span = Span { messages: now.messages - before.messages, elapsed: now.elapsed - before.elapsed };
        let stretch = Interval { start: before.elapsed, length: span.elapsed, per_second: span.per_second() };
        self.latest[end] = now;
        if stretch.length >= SHORTEST_STALL && span.messages > 0 {
            self.silences.push(Stall { interval: stretch, is_own: sample.absent > stretch.length / 2 });
            if self.silences.len() > MAX_STALLS {
                self.silences.sort_by_key(|stall| std::cmp::Reverse(stall.interval.length));
                self.silences.pop();
            }
        }
        // What completes after a stall was not carried during it, but in the time of one batch at its end.
        let usual = before.per_second();
        if span.messages > 0 && is_stall(stretch.length, usual, self.batch) {
            let busy = Duration::from_secs_f64(self.batch / usual).max(Duration::from_micros(1));
            let per_second = Span { elapsed: busy, ..span }.per_second();
            self.spread(end, Interval { length: stretch.length - busy, per_second: 0.0, ..stretch }, each);
            self.spread(end, Interval { start: now.elapsed - busy, length: busy, per_second }, each);
        } else {
            self.spread(end, stretch, each);
        }
    }

    fn spread(&mut self, end: usize, stretch: Interval, each: &mut dyn FnMut(Interval)) {
        self.seconds.add(end, stretch);
        while self.seconds.pop().is_some() {}
        self.periods.iter_mut().for_each(|periods| periods.add(end, stretch));
        while let Some(interval) = self.periods.as_mut().and_then(Periods::pop) {
            self.keep(interval, each);
        }
    }

    fn keep(&mut self, interval: Interval, each: &mut dyn FnMut(Interval)) {
        each(interval);
        self.intervals.extend((self.intervals.len() < MAX_INTERVALS).then_some(interval));
    }

    /// Ends the run. `failure` is how long it had run when it failed; nothing completed until then.
    pub fn finish(mut self, failure: Option<Duration>, each: &mut dyn FnMut(Interval)) -> History {
        let whole = Span {
            messages: self.latest.iter().map(|latest| latest.messages).fold(0, u64::saturating_add),
            elapsed: self.latest.iter().map(|latest| latest.elapsed).max().unwrap_or_default(),
        };
        for (end, elapsed) in (0..self.latest.len()).zip(failure.into_iter().cycle()) {
            let total = Span { elapsed, ..self.latest[end] };
            self.add(end, ProgressSample { total, absent: Duration::ZERO }, each);
        }
        // Once one direction has finished, the sum of both would read as a dip.
        let end = self.latest.iter().map(|latest| latest.elapsed).min().unwrap_or_default();
        if let Some(rest) = self.periods.as_mut().and_then(|periods| periods.rest(end)) {
            self.keep(rest, each);
        }
        let usual = whole.per_second() / self.latest.len() as f64;
        self.silences.retain(|stall| is_stall(stall.interval.length, usual, self.batch));
        self.silences.sort_by_key(|stall| stall.interval.start);
        // Both directions stall together. If one end was not running, that is why the other waited.
        self.silences.dedup_by(|later, earlier| {
            let is_same = later.interval.overlaps(&earlier.interval);
            earlier.is_own |= is_same && later.is_own;
            is_same
        });
        History {
            started: self.started,
            whole,
            intervals: self.intervals,
            worst_interval: self.periods.and_then(|periods| periods.worst),
            worst_second: self.seconds.worst.filter(|_| end > LONG_RUN),
            stalls: self.silences,
            failed: failure.is_some(),
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    /// A run of `ends` in which `rate` gives the messages that complete in each 50 ms, by the time in ms.
    pub fn history(ends: usize, until: u64, failure: Option<u64>, rate: impl Fn(u64) -> u64) -> History {
        in_batches(50, (ends, until, failure), rate)
    }

    fn in_batches(batch: u64, run: (usize, u64, Option<u64>), rate: impl Fn(u64) -> u64) -> History {
        let ((ends, until, failure), mut messages) = (run, 0);
        let mut timeline = Timeline::new(SystemTime::UNIX_EPOCH, ends, batch, Some(ms(2000)));
        for now in (50..=until).step_by(50).filter(|&now| rate(now) > 0) {
            messages += rate(now);
            let sample = ProgressSample { total: Span { messages, elapsed: ms(now) }, absent: ms(0) };
            (0..ends).for_each(|end| timeline.add(end, sample, &mut drop));
        }
        timeline.finish(failure.map(ms), &mut drop)
    }

    fn rates(history: &History) -> Vec<f64> {
        history.intervals.iter().map(|interval| interval.per_second.round()).collect()
    }

    #[test]
    fn a_dip_shows_in_its_interval_and_as_the_worst_second() {
        let run = history(1, 11_000, None, |now| if (4001..=5000).contains(&now) { 5 } else { 50 });
        assert_eq!(rates(&run), [1000.0, 1000.0, 550.0, 1000.0, 1000.0, 1000.0]);
        let worst = run.worst_second.unwrap();
        assert_eq!((worst.start, worst.per_second.round(), run.stalls.len()), (ms(4000), 100.0, 0));
        assert_eq!((run.worst_interval.unwrap().start, run.intervals[5].length), (ms(4000), ms(1000)));
    }

    #[test]
    fn a_silence_of_both_directions_is_one_stall() {
        let run = history(2, 6100, None, |now| if (2001..3500).contains(&now) { 0 } else { 50 });
        let stalls: Vec<_> =
            run.stalls.iter().map(|stall| (stall.interval.start, stall.interval.length)).collect();
        assert_eq!((stalls, run.worst_second), (vec![(ms(2000), ms(1500))], None));
        let outage = history(1, 8000, None, |now| if (1001..6000).contains(&now) { 0 } else { 50 });
        assert_eq!(rates(&outage), [500.0, 0.0, 25.0, 1000.0]);
        assert_eq!(rates(&run), [2000.0, 550.0, 2000.0]);
    }

    #[test]
    fn messages_longer_than_an_interval_give_an_even_rate_and_no_stall() {
        let run = in_batches(300, (1, 12_000, None), |now| if now % 3000 == 0 { 300 } else { 0 });
        assert_eq!((rates(&run), run.stalls.len()), (vec![100.0; 6], 0));
    }

    #[test]
    fn long_messages_that_finish_together_on_many_queue_pairs_are_no_stall() {
        let run = in_batches(8, (1, 12_000, None), |now| u64::from(now > 1000 && now % 3000 < 400));
        assert_eq!((run.whole.messages, run.stalls.len()), (25, 0));
    }

    #[test]
    fn a_burst_at_its_end_does_not_hide_a_stall() {
        let rate = |now| match now {
            1001..5000 => 0,
            5000 => 3000,
            _ => 50,
        };
        let run = history(1, 8000, None, rate);
        assert_eq!((run.stalls.len(), run.stalls[0].interval.length), (1, ms(4000)));
        assert_eq!(rates(&run), [500.0, 0.0, 2000.0, 1000.0]);
    }

    #[test]
    fn a_failed_run_keeps_what_came_before() {
        let run = history(1, 3000, Some(6000), |_| 50);
        assert_eq!(rates(&run), [1000.0, 500.0, 0.0]);
        assert_eq!((run.whole, run.failed), (Span { messages: 3000, elapsed: ms(3000) }, true));
    }
}
