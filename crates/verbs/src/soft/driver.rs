//! Runs the soft device: joins its protocol engine to the UDP socket and the clock.
//!
//! Progress happens inside the caller's posts and polls. A background thread takes over when the caller has
//! stopped polling, or may be asleep on an armed completion queue. Otherwise the thread sleeps on a timer,
//! which the caller's polls keep postponing, since each wake-up would hold up a spinning caller.

use super::engine::Engine;
use super::outbox::Outbox;
use super::socket::{Inbox, Socket};
use super::source_ports::SourcePorts;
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

/// The thread takes over after a whole interval with no poll. Two are far below any ACK time-out in use.
const IDLE_INTERVAL: Duration = Duration::from_millis(2);

/// Timers run after at most this many receive calls, so that a flood of packets cannot starve them.
const RECEIVES_BEFORE_TIMERS: usize = 8;

/// What the background thread is blocked on.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ThreadState {
    /// The idle timer, after which the thread checks whether the caller is still polling.
    Idle,
    /// The socket, until this time if any.
    Watching(Option<Instant>),
    /// Nothing: the thread has been signalled, or is running.
    Woken,
    Stopping,
}

pub(super) struct State {
    pub(super) engine: Engine,
    /// The descriptor to signal for each completion queue that has a channel.
    pub(super) channels: HashMap<u32, Arc<EventFd>>,
    pub(super) source_ports: SourcePorts,
    outbox: Outbox,
    inbox: Inbox,
    thread: ThreadState,
    /// When a poll last postponed the idle timer.
    timer_restarted: Instant,
}

pub(super) struct Driver {
    pub(super) socket: Socket,
    /// A fair lock, since a caller that polls in a loop holds it nearly all the time.
    state: Mutex<State>,
    polled: AtomicBool,
    wake: EventFd,
    /// Expires when the caller has not polled for `IDLE_INTERVAL`.
    idle_timer: TimerFd,
}

pub(super) fn event_fd() -> io::Result<EventFd> {
    Ok(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?)
}

/// Makes `fd` readable. The write fails only if the count is at its maximum, when it is readable anyway.
fn signal(fd: &EventFd) {
    let _ = fd.write(1);
}

impl Driver {
    pub(super) fn new(socket: Socket) -> io::Result<Self> {
        let state = State {
            engine: Engine::new(socket.local, socket.receive_buffer),
            channels: HashMap::new(),
            source_ports: SourcePorts::default(),
            outbox: Outbox::new(socket.local, socket.segments),
            inbox: Inbox::new(),
            thread: ThreadState::Idle,
            timer_restarted: Instant::now(),
        };
        let idle_timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        Ok(Self {
            socket,
            state: Mutex::new(state),
            polled: AtomicBool::new(false),
            wake: event_fd()?,
            idle_timer,
        })
    }

    /// While the guard is held, the engine touches no registered memory.
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Applies `change`, and then wakes whoever it affects.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let outcome = change(&mut state);
        self.wake_waiters(&mut state);
        outcome
    }

    pub(super) fn poll_cq(&self, cq: u32, out: &mut [Completion]) -> Result<usize> {
        self.polled.store(true, Ordering::Relaxed);
        self.update(|state| {
            if !state.engine.shared.cqs.has_entries(cq) {
                self.transmit(state);
                let now = self.receive(state);
                if state.thread == ThreadState::Idle && now - state.timer_restarted > IDLE_INTERVAL / 2 {
                    state.timer_restarted = now;
                    self.restart_idle_timer();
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
        while let Some(batch) = state.outbox.oldest() {
            let refused = match batch.to.source_port.map(|port| state.source_ports.get(port)) {
                None => self.socket.send(&mut state.outbox),
                Some(Some(sender)) => sender.send(&mut state.outbox),
                // The queue pair has been destroyed, and its socket with it.
                Some(None) => {
                    state.outbox.discard(1);
                    continue;
                }
            };
            let Some(refused) = refused else { return };
            state.engine.shared.counters.send_err += refused;
        }
    }

    /// Handles waiting packets and then timers, and returns the time. Packets come first: if this process was
    /// held up, the acknowledgement that a timer waits for may have arrived.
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

    /// Signals the completion channels that are owed an event, and the thread if it has new work.
    fn wake_waiters(&self, state: &mut State) {
        for cq in state.engine.shared.cqs.fired.drain(..) {
            state.channels.get(&cq).inspect(|channel| signal(channel));
        }
        let engine = &state.engine;
        let needed = match state.thread {
            ThreadState::Idle => engine.shared.cqs.any_armed(),
            ThreadState::Watching(until) => {
                let sooner =
                    engine.deadline().is_some_and(|deadline| until.is_none_or(|until| deadline < until));
                sooner || engine.wants_to_transmit() || !state.outbox.is_empty()
            }
            ThreadState::Woken | ThreadState::Stopping => false,
        };
        if needed {
            state.thread = ThreadState::Woken;
            signal(&self.wake);
        }
    }

    pub(super) fn stop(&self) {
        self.lock().thread = ThreadState::Stopping;
        signal(&self.wake);
    }

    /// The background thread.
    pub(super) fn run(&self) {
        loop {
            let mut state = self.lock();
            if state.thread == ThreadState::Stopping {
                return;
            }
            if self.polled.swap(false, Ordering::Relaxed) && !state.engine.shared.cqs.any_armed() {
                state.thread = ThreadState::Idle;
                drop(state);
                while !self.sleep_while_idle() && self.polled.swap(false, Ordering::Relaxed) {}
                continue;
            }
            state.thread = ThreadState::Woken;
            self.receive(&mut state);
            self.transmit(&mut state);
            self.wake_waiters(&mut state);
            let until = state.engine.deadline();
            let unsent = state.engine.wants_to_transmit() || !state.outbox.is_empty();
            state.thread = ThreadState::Watching(until);
            let sender =
                state.outbox.oldest().and_then(|batch| state.source_ports.get(batch.to.source_port?));
            drop(state);
            let writable = if unsent { PollFlags::POLLOUT } else { PollFlags::empty() };
            self.sleep(
                &mut [
                    self.woken(),
                    PollFd::new(self.socket.as_fd(), PollFlags::POLLIN),
                    PollFd::new(sender.as_deref().unwrap_or(&self.socket).as_fd(), writable),
                ],
                until.map(|until| until.saturating_duration_since(Instant::now())),
            );
        }
    }

    /// Restarts the idle timer, which also clears an expiry. This fails only for a bad descriptor or time.
    fn restart_idle_timer(&self) {
        let _ = self.idle_timer.set(Expiration::OneShot(IDLE_INTERVAL.into()), TimerSetTimeFlags::empty());
    }

    /// Sleeps until the idle timer expires. Returns whether the thread was signalled instead.
    fn sleep_while_idle(&self) -> bool {
        self.restart_idle_timer();
        self.sleep(&mut [self.woken(), PollFd::new(self.idle_timer.as_fd(), PollFlags::POLLIN)], None)
    }

    fn woken(&self) -> PollFd<'_> {
        PollFd::new(self.wake.as_fd(), PollFlags::POLLIN)
    }

    /// Sleeps until one of `fds` is ready or `timeout` passes. The first is [`Self::woken`]. Returns whether
    /// the thread was signalled.
    fn sleep(&self, fds: &mut [PollFd<'_>], timeout: Option<Duration>) -> bool {
        // An interrupted wait only returns early, which the caller allows for.
        let _ = ppoll(fds, timeout.map(Into::into), None);
        fds[0].any().unwrap_or(false) && self.wake.read().is_ok()
    }
}
