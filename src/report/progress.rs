//! A line on standard error during a long run, from a thread of its own.

use super::print_error;
use crate::bench::Settings;
use crate::model::Mode;
use crate::units::{bytes, figure};
use std::io::IsTerminal;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

pub(super) const ERASE_LINE: &str =
    "\r                                                                              \r";

pub(super) fn show<T>(settings: &Settings, work: impl FnOnce(&AtomicU64) -> T) -> T {
    let messages = AtomicU64::new(0);
    let (running, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let messages = &messages;
        // Without a thread there is only no progress line.
        let _ = std::thread::Builder::new()
            .name("progress".into())
            .spawn_scoped(scope, move || follow(settings, messages, &ended));
        let outcome = work(messages);
        drop(running);
        outcome
    })
}

fn follow(settings: &Settings, messages: &AtomicU64, ended: &mpsc::Receiver<()>) {
    let terminal = std::io::stderr().is_terminal();
    // A run that ends by itself within seconds is not worth a line in a log.
    if !terminal && settings.limit.steady.is_some() {
        return;
    }
    let started = Instant::now();
    let (mut before, mut wait) = ((0, started), Duration::from_secs(if terminal { 1 } else { 2 }));
    while ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
        let now = (messages.load(Ordering::Relaxed), Instant::now());
        let line = describe(
            settings,
            now.0,
            now.1 - started,
            (now.0 - before.0) as f64 / (now.1 - before.1).as_secs_f64(),
        );
        print_error(&if terminal { format!("{ERASE_LINE}{line}") } else { format!("{line}\n") });
        before = now;
        wait = if terminal {
            Duration::from_millis(500)
        } else {
            (now.1 - started).min(Duration::from_secs(30))
        };
    }
    if terminal && before.1 != started {
        print_error(ERASE_LINE);
    }
}

fn describe(settings: &Settings, messages: u64, elapsed: Duration, per_second: f64) -> String {
    let mut line = format!("{} {}: {} s", settings.op, bytes(settings.size.into()), elapsed.as_secs());
    if let Some(time) = settings
        .limit
        .time
        .filter(|_| settings.limit.steady.or(settings.limit.count.map(|_| elapsed)).is_none())
    {
        line += &format!(" of {}", time.as_secs_f64());
    }
    // An end that only has its memory written or read sees no messages.
    if messages > 0 {
        line += &format!(", {messages} messages");
        if let Some(count) = settings.limit.count {
            line += &format!(" ({:.0}%)", 100.0 * messages as f64 / count as f64 / f64::from(settings.qps));
        }
        if settings.mode == Mode::Bandwidth {
            line += &format!(", now {} Gb/s", figure(per_second * f64::from(settings.size) * 8e-9));
        }
    }
    line
}
