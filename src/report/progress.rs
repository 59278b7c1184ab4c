//! The progress line that a long measurement shows on standard error, from a thread of its own.

use super::print_error;
use crate::model::{Limit, Mode, Op};
use crate::units::{bytes, figure};
use std::io::IsTerminal;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

pub(super) const ERASE_LINE: &str =
    "\r                                                                              \r";

/// What the progress line needs to know of a measurement.
pub struct Progress {
    /// The rail's name, where several are tested.
    pub rail: Option<String>,
    /// Whether this end starts the operations, and so sees each one complete.
    pub initiates: bool,
    pub verified: bool,
    pub mode: Mode,
    pub op: Op,
    pub size: u32,
    pub qps: u32,
    pub limit: Limit,
}

impl Progress {
    /// Shows the line while `work` runs. `work` keeps the count of completed messages that it is given.
    pub fn show_during<T>(&self, work: impl FnOnce(&AtomicU64) -> T) -> T {
        let messages = &AtomicU64::new(0);
        let (running, ended) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            // If no thread can be had, the measurement goes on without its line.
            let _ = std::thread::Builder::new()
                .name("progress".into())
                .spawn_scoped(scope, move || self.update_until(&ended, messages));
            let outcome = work(messages);
            drop(running);
            outcome
        })
    }

    fn update_until(&self, ended: &mpsc::Receiver<()>, messages: &AtomicU64) {
        let is_terminal = std::io::stderr().is_terminal();
        // A run that ends by itself within seconds is not worth a line in a log.
        if !is_terminal && self.limit.steady.is_some() {
            return;
        }
        let (started, mut wait) = (Instant::now(), Duration::from_secs(if is_terminal { 1 } else { 2 }));
        let (mut last_count, mut last_elapsed, mut moved_at) = (0, Duration::ZERO, Duration::ZERO);
        while ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
            let (count, elapsed) = (messages.load(Ordering::Relaxed), started.elapsed());
            let per_second = (count - last_count) as f64 / (elapsed - last_elapsed).as_secs_f64();
            moved_at = if count > last_count { elapsed } else { moved_at };
            let line = self.describe(count, elapsed, elapsed - moved_at, per_second);
            print_error(&if is_terminal {
                format!("{ERASE_LINE}{line}")
            } else {
                format!("{}  {line}\n", crate::units::time_of_day(std::time::SystemTime::now()))
            });
            (last_count, last_elapsed) = (count, elapsed);
            wait =
                if is_terminal { Duration::from_millis(500) } else { elapsed.min(Duration::from_secs(30)) };
        }
        if is_terminal && !last_elapsed.is_zero() {
            print_error(ERASE_LINE);
        }
    }

    fn describe(&self, messages: u64, elapsed: Duration, silence: Duration, per_second: f64) -> String {
        let rail = self.rail.as_ref().map(|rail| format!("{rail} ")).unwrap_or_default();
        let is_ping = (self.mode, self.op, self.verified) == (Mode::Latency, Op::Send, true);
        let name = if is_ping { "ping".into() } else { format!("{} {}", self.op, bytes(self.size.into())) };
        if self.initiates && self.mode == Mode::Latency && silence.as_secs() > 0 {
            return format!("{rail}{name}: no reply for {} s", silence.as_secs());
        }
        let mut line = format!("{rail}{name}: {} s", elapsed.as_secs());
        if let Limit { time: Some(time), steady: None, count: None, .. } = self.limit {
            line += &format!(" of {}", time.as_secs_f64());
        }
        // An end that only has its memory written or read sees no messages.
        if messages > 0 {
            line += &format!(", {messages} messages");
            if let Some(count) = self.limit.count {
                line += &format!(" ({:.0}%)", 100.0 * messages as f64 / count as f64 / f64::from(self.qps));
            }
            if self.mode == Mode::Bandwidth {
                line += &format!(", now {} Gb/s", figure(per_second * f64::from(self.size) * 8e-9));
            }
        }
        line
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ping_without_an_answer_says_so() {
        let (mode, op, limit) = (Mode::Latency, Op::Send, Limit::count(10));
        let ping =
            Progress { rail: None, initiates: true, verified: true, mode, op, size: 32, qps: 1, limit };
        let four = Duration::from_secs(4);
        assert_eq!(ping.describe(0, four, four, 0.0), "ping: no reply for 4 s");
        assert_eq!(ping.describe(5, four, Duration::ZERO, 1.0), "ping: 4 s, 5 messages (50%)");
    }
}
