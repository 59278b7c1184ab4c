//! Polling loops that end at a timeout or on Ctrl-C.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

/// How often a wait looks at its condition and at Ctrl-C.
pub const TICK: Duration = Duration::from_millis(20);

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Turns the signals that would end the process into errors from waits, so that destructors run.
pub fn catch_interrupts() -> Result<()> {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(&INTERRUPTED))?;
    }
    Ok(())
}

pub fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

#[derive(Clone, Copy)]
pub struct Timeout {
    time: Duration,
    interruptible: bool,
}

impl Timeout {
    pub const fn new(time: Duration) -> Self {
        Self { time, interruptible: true }
    }

    /// A timeout that Ctrl-C does not shorten, for the steps that clean up after Ctrl-C.
    pub const fn uninterruptible(time: Duration) -> Self {
        Self { time, interruptible: false }
    }

    /// Fails once a wait that began at `start` must end.
    pub fn check(self, start: Instant) -> Result<()> {
        ensure!(!(self.interruptible && interrupted()), "interrupted");
        ensure!(start.elapsed() < self.time, "timed out after {:?}", self.time);
        Ok(())
    }

    /// Calls `attempt` until it gives a value.
    pub fn poll<T>(self, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let start = Instant::now();
        loop {
            if let Some(value) = attempt()? {
                return Ok(value);
            }
            self.check(start)?;
            thread::sleep(TICK);
        }
    }

    pub fn until(self, mut done: impl FnMut() -> bool) -> Result<()> {
        self.poll(|| Ok(done().then_some(())))
    }
}
