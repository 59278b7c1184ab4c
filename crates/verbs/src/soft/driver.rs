//! Joins the engine to the socket and the clock.
//!
//! Progress happens inside the caller's posts and polls. A background thread does it instead while
//! the caller has stopped polling or may be asleep on an armed completion queue, and otherwise naps.
//! The caller's polls keep putting its alarm back, since each waking would hold up a spinning thread.

use super::engine::Engine;
use super::outbox::Outbox;
use super::socket::{Inbox, Socket};
use crate::{Completion, Result};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use parking_lot::{Mutex, MutexGuard};
use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// The thread takes over once a whole nap has passed without a poll, so within two. Far below any ACK time-out in use.
const NAP: Duration = Duration::from_millis(2);

/// A flood must not keep the timers from ever running.
const RECEIVES_BEFORE_TIMERS: usize = 8;

/// What the background thread is blocked on.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Thread {
    /// A nap, after which it looks whether the caller is still polling.
    Napping,
    /// The socket, until this time if any.
    Watching(Option<Instant>),
    /// Nothing for long: it has been signalled.
    Woken,
    Stopping,
}

pub(super) struct State {
    pub(super) engine: Engine,
    /// The descriptor to signal for each completion queue that has a channel.
    pub(super) channels: HashMap<u32, Arc<EventFd>>,
    outbox: Outbox,
    inbox: Inbox,
    thread: Thread,
    /// When the caller last put the alarm back.
    snoozed: Instant,
}

pub(super) struct Driver {
    pub(super) socket: Socket,
    /// A fair lock, since a caller that polls in a loop holds it nearly all the time.
    state: Mutex<State>,
    polled: AtomicBool,
    wake: EventFd,
    /// Ends a nap.
    alarm: TimerFd,
}

pub(super) fn event_fd() -> io::Result<EventFd> {
    Ok(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?)
}

/// Fails only if the count is at its maximum, and the descriptor is readable then.
fn signal(fd: &EventFd) {
    let _ = fd.write(1);
}

impl Driver {
    pub(super) fn new(socket: Socket) -> io::Result<Self> {
        let state = State {
            engine: Engine::new(socket.local, socket.receive_buffer),
            channels: HashMap::new(),
            outbox: Outbox::new(socket.local, socket.segments),
            inbox: Inbox::new(),
            thread: Thread::Napping,
            snoozed: Instant::now(),
        };
        let alarm = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        Ok(Self {
            socket,
            state: Mutex::new(state),
            polled: AtomicBool::new(false),
            wake: event_fd()?,
            alarm,
        })
    }

    /// While this is held, the engine touches no memory.
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Changes the engine, then sees that whoever needs to know of it does.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let outcome = change(&mut state);
        self.settle(&mut state);
        outcome
    }

    pub(super) fn poll_cq(&self, cq: u32, out: &mut [Completion]) -> Result<usize> {
        self.polled.store(true, Ordering::Relaxed);
        self.update(|state| {
            if !state.engine.shared.cqs.has_entries(cq) {
                self.transmit(state);
                let now = self.receive(state);
                if state.thread == Thread::Napping && now - state.snoozed > NAP / 2 {
                    state.snoozed = now;
                    self.set_alarm();
                }
                // A caller that is not about to sleep will post or poll again, and the acknowledgement
                // can leave with that. This halves the system calls of a round trip.
                if state.engine.shared.cqs.any_armed() {
                    self.transmit(state);
                }
            }
            state.engine.poll_cq(cq, out)
        })
    }

    pub(super) fn transmit(&self, state: &mut State) {
        if state.engine.wants_to_transmit() {
            state.engine.transmit(Instant::now(), &mut state.outbox);
        }
        state.engine.shared.counters.send_err += self.socket.send(&mut state.outbox);
    }

    /// Timers come after packets: if this process was held up, the acknowledgement is there already.
    fn receive(&self, state: &mut State) -> Instant {
        let now = Instant::now();
        for _ in 0..RECEIVES_BEFORE_TIMERS {
            let emptied = self.socket.receive(&mut state.inbox, |from, index, datagram| {
                state.engine.handle_datagram(now, from, index, datagram);
            });
            if emptied || state.engine.deadline().is_none_or(|deadline| deadline > now) {
                break;
            }
        }
        state.engine.handle_timeout(now);
        now
    }

    /// Signals the channels that are owed an event, and the thread if it is waiting for the wrong thing.
    fn settle(&self, state: &mut State) {
        for cq in state.engine.shared.cqs.fired.drain(..) {
            state.channels.get(&cq).inspect(|channel| signal(channel));
        }
        let engine = &state.engine;
        let needed = match state.thread {
            Thread::Napping => engine.shared.cqs.any_armed(),
            Thread::Watching(until) => {
                let sooner =
                    engine.deadline().is_some_and(|deadline| until.is_none_or(|until| deadline < until));
                sooner || engine.wants_to_transmit() || !state.outbox.is_empty()
            }
            Thread::Woken | Thread::Stopping => false,
        };
        if needed {
            state.thread = Thread::Woken;
            signal(&self.wake);
        }
    }

    pub(super) fn stop(&self) {
        self.lock().thread = Thread::Stopping;
        signal(&self.wake);
    }

    /// The background thread.
    pub(super) fn run(&self) {
        loop {
            let mut state = self.lock();
            if state.thread == Thread::Stopping {
                return;
            }
            if self.polled.swap(false, Ordering::Relaxed) && !state.engine.shared.cqs.any_armed() {
                state.thread = Thread::Napping;
                drop(state);
                while !self.nap() && self.polled.swap(false, Ordering::Relaxed) {}
                continue;
            }
            state.thread = Thread::Woken;
            self.receive(&mut state);
            self.transmit(&mut state);
            self.settle(&mut state);
            let until = state.engine.deadline();
            let unsent = state.engine.wants_to_transmit() || !state.outbox.is_empty();
            state.thread = Thread::Watching(until);
            drop(state);
            let events = if unsent { PollFlags::POLLIN | PollFlags::POLLOUT } else { PollFlags::POLLIN };
            self.sleep(
                PollFd::new(self.socket.as_fd(), events),
                until.map(|until| until.saturating_duration_since(Instant::now())),
            );
        }
    }

    /// Setting it also takes back an expiry. It fails only for a bad descriptor or time.
    fn set_alarm(&self) {
        let _ = self.alarm.set(Expiration::OneShot(NAP.into()), TimerSetTimeFlags::empty());
    }

    /// Returns whether the thread was signalled.
    fn nap(&self) -> bool {
        self.set_alarm();
        self.sleep(PollFd::new(self.alarm.as_fd(), PollFlags::POLLIN), None)
    }

    /// Returns whether the thread was signalled.
    fn sleep(&self, on: PollFd<'_>, timeout: Option<Duration>) -> bool {
        let mut fds = [PollFd::new(self.wake.as_fd(), PollFlags::POLLIN), on];
        // An interrupted wait is only a short one.
        let _ = ppoll(&mut fds, timeout.map(Into::into), None);
        fds[0].any().unwrap_or(false) && self.wake.read().is_ok()
    }
}
