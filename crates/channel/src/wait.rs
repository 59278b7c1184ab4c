//! How a blocking call on a channel waits for the engine: by sleeping or by spinning, up to its deadline.

use crate::engine::{BEFORE_SLEEP, Engine, Step, Want};
use crate::wire::{Half, Wire};
use crate::{Error, Mode, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

/// How often a spinning call offers its processor to a thread that it may be waiting for.
const SPINS_PER_YIELD: u32 = 64;

/// The lock around an engine, and the descriptors that its halves sleep on. Tests implement this with loom.
pub(crate) trait EngineLock {
    type Wire: Wire;

    fn mode(&self) -> Mode;

    fn lock<T>(&self, act: impl FnOnce(&mut Engine<Self::Wire>) -> T) -> T;

    /// Sleeps until the half's descriptor is readable or `limit` passes. It may return early.
    fn sleep(&self, half: Half, limit: Option<Duration>) -> Result<()>;

    /// Runs `act` under the lock, and then wakes any half whose wait it has ended.
    #[inline]
    fn with<T>(&self, act: impl FnOnce(&mut Engine<Self::Wire>) -> T) -> T {
        self.lock(|engine| {
            let outcome = act(engine);
            engine.wake_sleepers();
            outcome
        })
    }
}

/// How long one call may wait. Each call takes a fresh copy.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Deadline {
    pub(crate) nonblocking: bool,
    pub(crate) timeout: Option<Duration>,
    /// When the call first had to wait. A call that never waits never reads the clock.
    since: Option<Instant>,
}

impl Deadline {
    pub(crate) fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, ..Self::default() }
    }

    /// The time left, if there is a limit.
    pub(crate) fn left(&mut self) -> Result<Option<Duration>> {
        if self.nonblocking {
            return Err(Error::WouldBlock);
        }
        let Some(timeout) = self.timeout else { return Ok(None) };
        match timeout.saturating_sub(self.since.get_or_insert_with(Instant::now).elapsed()) {
            Duration::ZERO => Err(Error::TimedOut),
            left => Ok(Some(left)),
        }
    }
}

/// Waits until `want` is ready, and runs `act` without releasing the lock in between.
#[inline]
pub(crate) fn wait<H: EngineLock, T>(
    shared: &H,
    want: Want,
    deadline: &mut Deadline,
    mut act: impl FnMut(&mut Engine<H::Wire>) -> Result<T>,
) -> Result<T> {
    let sleeps = shared.mode() == Mode::Event;
    let (mut waited, mut spins) = (false, 0u32);
    loop {
        let outcome = shared.with(|engine| {
            if waited && sleeps {
                let stats = &mut engine.stats;
                *(if want == Want::Piece {
                    &mut stats.receiver_wakeups
                } else {
                    &mut stats.sender_wakeups
                }) += 1;
            }
            if engine.attempt(want) {
                return Some(act(engine));
            }
            if !waited {
                engine.count_wait(want);
            }
            if sleeps {
                BEFORE_SLEEP.into_iter().for_each(|step| engine.step(step));
                return (!engine.park(want)).then(|| act(engine));
            }
            if spins % SPINS_PER_YIELD == 0 {
                engine.step(Step::TakeEvents);
            }
            None
        });
        if let Some(outcome) = outcome {
            return outcome;
        }
        waited = true;
        let left = deadline.left()?;
        spins = spins.wrapping_add(1);
        if sleeps {
            shared.sleep(want.half(), left)?;
        } else if spins % SPINS_PER_YIELD == 0 {
            std::thread::yield_now();
        } else {
            std::hint::spin_loop();
        }
    }
}

/// Sleeps until `fd` is readable, a signal arrives or `limit` passes.
pub(crate) fn sleep_on(fd: BorrowedFd<'_>, limit: Option<Duration>) -> Result<()> {
    let limit = limit.map(|limit| limit.min(Duration::from_secs(i32::MAX as u64)).into());
    match ppoll(&mut [PollFd::new(fd, PollFlags::POLLIN)], limit, None) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(errno) => Err(Error::io("ppoll")(errno)),
    }
}
