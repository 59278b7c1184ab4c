//! Adds how a run went over time to the report: its intervals as they end, then its worst stretches.

use super::terminal::{BOLD, DIM};
use super::{Report, print};
use crate::model::run::{IntervalRecord, ResultRecord};
use crate::model::timeline::{History, Interval};
use crate::model::{Direction, MemoryKinds, Mode, Op};
use crate::units::{figure, gbps, time_of_day};
use std::time::{SystemTime, UNIX_EPOCH};

/// What a run's history is a history of.
#[derive(Clone, Copy)]
pub struct Followed {
    pub mode: Mode,
    pub op: Op,
    pub size: u32,
    pub direction: Direction,
    pub memory: MemoryKinds,
}

impl Followed {
    fn record(self, started: SystemTime, interval: &Interval) -> IntervalRecord {
        let is_bandwidth = self.mode == Mode::Bandwidth;
        IntervalRecord {
            time: Some(epoch_seconds(started + interval.start)),
            seconds: Some(interval.length.as_secs_f64()),
            gbps: is_bandwidth.then(|| gbps(interval.per_second, self.size)),
            mean_us: Some(1e6 / interval.per_second).filter(|mean| !is_bandwidth && mean.is_finite()),
            ..IntervalRecord::default()
        }
    }

    fn describe(self, started: SystemTime, interval: &Interval) -> String {
        let amount = match self.mode {
            Mode::Bandwidth => format!("{} Gb/s", figure(gbps(interval.per_second, self.size))),
            Mode::Latency => format!("{:.0} round trips", interval.per_second),
        };
        format!("{amount} at {}", time_of_day(started + interval.start))
    }
}

/// Seconds since 1970, to the millisecond.
fn epoch_seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).map_or(0.0, |since| since.as_millis() as f64 / 1e3)
}

impl Report {
    /// A function that prints each interval of messages of `size` bytes as it ends, from any thread.
    pub fn interval_rows(&mut self, size: u32) -> impl FnMut(SystemTime, Interval) + Send + use<> {
        let mut is_shown = false;
        self.show(|| {
            is_shown = true;
            format!("\n{BOLD}{:<23}{:>10}{:>11}{:>11}{BOLD:#}\n", "from", "seconds", "Gb/s", "Mpps")
        });
        move |started, interval| {
            if is_shown {
                let (time, into) = (time_of_day(started + interval.start), interval.start.as_secs_f64());
                let [gbps, mpps] = [gbps(interval.per_second, size), interval.per_second / 1e6].map(figure);
                print(&format!("{time} {into:>9.2} {gbps:>10} {mpps:>10}\n"));
            }
        }
    }

    /// Adds `history` to the last result, or as a result of its own if the run failed.
    pub fn history(&mut self, run: Followed, history: &History) {
        let record = |interval: &Interval| run.record(history.started, interval);
        if history.failed {
            let whole = history.whole;
            let before =
                Interval { start: Default::default(), length: whole.elapsed, per_second: whole.per_second() };
            let IntervalRecord { gbps, mean_us, .. } = record(&before);
            self.run.results.push(ResultRecord {
                op: Some(run.op.to_string()),
                size: Some(run.size.into()),
                messages: Some(whole.messages),
                seconds: Some(whole.elapsed.as_secs_f64()),
                mpps: gbps.map(|_| whole.per_second() / 1e6),
                direction: Some(run.direction),
                memory: Some(super::records::memory(run.memory)),
                partial: Some(true),
                failed_at: Some(epoch_seconds(history.started + whole.elapsed)),
                gbps,
                mean_us,
                ..ResultRecord::default()
            });
            let rate = gbps.map(|gbps| format!(", {} Gb/s", figure(gbps))).unwrap_or_default();
            let (seconds, time) = (whole.elapsed.as_secs_f64(), time_of_day(history.started + whole.elapsed));
            self.show(|| {
                format!(
                    "{BOLD}failed{BOLD:#}  at {time}, after {} messages in {seconds:.1} s{rate}\n",
                    whole.messages
                )
            });
        }
        let Some(result) = self.run.results.last_mut() else { return };
        let stalls = history.stalls.iter().filter(|stall| !stall.is_own).map(|stall| record(&stall.interval));
        result.stalls = Some(stalls.collect()).filter(|stalls: &Vec<_>| !stalls.is_empty());
        result.intervals = history.worst_interval.map(|_| history.intervals.iter().map(record).collect());
        result.worst_interval = history.worst_interval.as_ref().map(record);
        result.worst_second = history.worst_second.as_ref().map(record);
        for (what, worst) in [("interval", history.worst_interval), ("second", history.worst_second)] {
            if let Some(worst) = worst.filter(|_| !history.failed) {
                self.show(|| {
                    format!("{DIM}the worst {what}:{DIM:#} {}\n", run.describe(history.started, &worst))
                });
            }
        }
    }
}
