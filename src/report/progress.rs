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
        let (mut last_count, mut last_elapsed) = (0, Duration::ZERO);
        while ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
            let (count, elapsed) = (messages.load(Ordering::Relaxed), started.elapsed());
            let per_second = (count - last_count) as f64 / (elapsed - last_elapsed).as_secs_f64();
            let line = self.describe(count, elapsed, per_second);
            print_error(&if is_terminal { format!("{ERASE_LINE}{line}") } else { format!("{line}\n") });
            (last_count, last_elapsed) = (count, elapsed);
            wait =
                if is_terminal { Duration::from_millis(500) } else { elapsed.min(Duration::from_secs(30)) };
        }
        if is_terminal && !last_elapsed.is_zero() {
            print_error(ERASE_LINE);
        }
    }

    fn describe(&self, messages: u64, elapsed: Duration, per_second: f64) -> String {
        let rail = self.rail.as_ref().map(|rail| format!("{rail} ")).unwrap_or_default();
        let mut line = format!("{rail}{} {}: {} s", self.op, bytes(self.size.into()), elapsed.as_secs());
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
