//! The test adapter's background thread, which answers peers whatever the program is doing.

use super::{Handle, Locked};
use crate::rule::Verb;
use crate::wire::{DATAGRAM, Socket};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{SigSet, SigmaskHow};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The longest sleep. It is below any time-out, so that starting a timer never has to wake the thread.
const TICK: Duration = Duration::from_millis(20);

pub(super) struct Driver {
    wakeup: Arc<EventFd>,
    /// `None` while the thread is awake or has been woken.
    asleep_until: Option<Instant>,
}

impl Driver {
    pub(super) fn start() -> std::io::Result<Self> {
        let wakeup = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let shared = Arc::clone(&wakeup);
        // Signals are blocked in the thread, since the program does not know that it exists.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let spawned = std::thread::Builder::new().name("test-adapter".into()).spawn(move || run(&shared));
        mask.thread_set_mask()?;
        spawned.map(|_| Self { wakeup, asleep_until: None })
    }

    pub(super) fn wake(&mut self) {
        if self.asleep_until.take().is_some() {
            let _ = self.wakeup.write(1);
        }
    }

    /// Makes sure that the thread runs by `deadline`, and that it watches for room in a `congested` socket.
    pub(super) fn schedule(&mut self, deadline: Option<Instant>, congested: bool) {
        if congested || deadline.is_some_and(|deadline| Some(deadline) < self.asleep_until) {
            self.wake();
        }
    }
}

/// A queue pair's socket that the thread sleeps on. Holding it keeps its descriptor from being reused.
struct WatchedSocket {
    socket: Arc<Socket>,
    qp: Handle,
    events: PollFlags,
}

/// Asks that this thread run as soon as it wakes, even on a machine whose processors are all busy. Anyone may
/// have the short time slice (from Linux 6.12); the priority needs a privilege.
#[allow(unsafe_code)]
fn raise_priority() {
    for nice in [0, -10] {
        // SAFETY: the struct is plain integers, and the call only reads it.
        unsafe {
            let mut attr: libc::sched_attr = std::mem::zeroed();
            (attr.size, attr.sched_nice, attr.sched_runtime) = (size_of_val(&attr) as u32, nice, 100_000);
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0);
        }
    }
}

fn run(wakeup: &EventFd) -> Verb {
    raise_priority();
    let mut buffer = vec![0; DATAGRAM];
    let mut nic = Locked::acquire()?;
    loop {
        let until =
            nic.qps.iter().filter_map(|(_, qp)| qp.deadline()).fold(Instant::now() + TICK, Instant::min);
        let watch = |(handle, qp): (Handle, &super::qp::Qp)| WatchedSocket {
            socket: Arc::clone(&qp.socket),
            qp: handle,
            events: PollFlags::POLLIN
                | if qp.queues.congested { PollFlags::POLLOUT } else { PollFlags::empty() },
        };
        let watched: Vec<_> = nic.qps.iter().map(watch).collect();
        nic.driver.asleep_until = Some(until);
        drop(nic);
        let ready = sleep(wakeup, &watched, until);
        nic = Locked::acquire()?;
        nic.driver.asleep_until = None;

        let now = Instant::now();
        nic.raise_port_down_events(now);
        let due = nic.qps.iter().filter(|(handle, qp)| {
            ready.contains(handle) || qp.deadline().is_some_and(|deadline| deadline <= now)
        });
        for qp in due.map(|(handle, _)| handle).collect::<Vec<_>>() {
            // A failure here has been reported, and must not stop the other queue pairs.
            let _ = nic.receive(qp, now, &mut buffer).and_then(|()| nic.advance(qp, now));
        }
    }
}

/// Sleeps until `until` or an event, and returns the queue pairs whose sockets are ready.
fn sleep(wakeup: &EventFd, watched: &[WatchedSocket], until: Instant) -> Vec<Handle> {
    let sockets = watched.iter().map(|watch| PollFd::new(watch.socket.as_fd(), watch.events));
    let mut fds: Vec<_> = sockets.chain([PollFd::new(wakeup.as_fd(), PollFlags::POLLIN)]).collect();
    let _ = ppoll(&mut fds, Some(until.saturating_duration_since(Instant::now()).into()), None);
    if fds.last().and_then(PollFd::any) == Some(true) {
        let _ = wakeup.read();
    }
    watched.iter().zip(&fds).filter(|(_, fd)| fd.any() == Some(true)).map(|(watch, _)| watch.qp).collect()
}
