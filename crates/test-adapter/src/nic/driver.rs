//! The thread that plays the adapter's own processor: it answers peers whatever the program is doing.

use super::{Handle, Locked};
use crate::rule::Verb;
use crate::wire::{DATAGRAM, Socket};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{SigSet, SigmaskHow};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The longest sleep. Below any time-out, so that starting a timer never has to wake the thread.
const TICK: Duration = Duration::from_millis(20);

pub(super) struct Driver {
    alarm: Arc<EventFd>,
    /// `None` while it is awake or has been woken.
    asleep_until: Option<Instant>,
}

impl Driver {
    pub(super) fn start() -> std::io::Result<Self> {
        let alarm = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let shared = Arc::clone(&alarm);
        // The program's signals are not for a thread that it does not know it has.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let spawned = std::thread::Builder::new().name("test-adapter".into()).spawn(move || run(&shared));
        mask.thread_set_mask()?;
        spawned.map(|_| Self { alarm, asleep_until: None })
    }

    pub(super) fn wake(&mut self) {
        if self.asleep_until.take().is_some() {
            let _ = self.alarm.write(1);
        }
    }

    /// Sees that the thread runs by `deadline`, and watches for room in a `congested` socket.
    pub(super) fn need(&mut self, deadline: Option<Instant>, congested: bool) {
        if congested || deadline.is_some_and(|deadline| Some(deadline) < self.asleep_until) {
            self.wake();
        }
    }
}

/// A queue pair as the thread left it. Holding the socket keeps its descriptor from being reused.
struct Watch {
    socket: Arc<Socket>,
    qp: Handle,
    events: PollFlags,
}

/// Asks that this thread run as soon as it wakes, as an adapter would, on a machine whose processors
/// are all busy. Anyone may have the short time slice (from Linux 6.12); the priority takes a privilege.
#[allow(unsafe_code)]
fn hurry() {
    for nice in [0, -10] {
        // SAFETY: the struct is plain integers, and the call only reads it.
        unsafe {
            let mut attr: libc::sched_attr = std::mem::zeroed();
            (attr.size, attr.sched_nice, attr.sched_runtime) = (size_of_val(&attr) as u32, nice, 100_000);
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0);
        }
    }
}

fn run(alarm: &EventFd) -> Verb {
    hurry();
    let mut buffer = vec![0; DATAGRAM];
    let mut nic = Locked::acquire()?;
    loop {
        let until =
            nic.qps.iter().filter_map(|(_, qp)| qp.deadline()).fold(Instant::now() + TICK, Instant::min);
        let watch = |(handle, qp): (Handle, &super::qp::Qp)| Watch {
            socket: Arc::clone(&qp.socket),
            qp: handle,
            events: PollFlags::POLLIN
                | if qp.queues.congested { PollFlags::POLLOUT } else { PollFlags::empty() },
        };
        let watched: Vec<_> = nic.qps.iter().map(watch).collect();
        nic.driver.asleep_until = Some(until);
        drop(nic);
        let ready = sleep(alarm, &watched, until);
        nic = Locked::acquire()?;
        nic.driver.asleep_until = None;

        let now = Instant::now();
        nic.announce_fallen_ports(now);
        let due = nic.qps.iter().filter(|(handle, qp)| {
            ready.contains(handle) || qp.deadline().is_some_and(|deadline| deadline <= now)
        });
        for qp in due.map(|(handle, _)| handle).collect::<Vec<_>>() {
            // What fails here has been reported, and must not stop the other queue pairs.
            let _ = nic.receive(qp, now, &mut buffer).and_then(|()| nic.advance(qp, now));
        }
    }
}

/// Gives the queue pairs whose sockets are ready.
fn sleep(alarm: &EventFd, watched: &[Watch], until: Instant) -> Vec<Handle> {
    let sockets = watched.iter().map(|watch| PollFd::new(watch.socket.as_fd(), watch.events));
    let mut fds: Vec<_> = sockets.chain([PollFd::new(alarm.as_fd(), PollFlags::POLLIN)]).collect();
    let _ = ppoll(&mut fds, Some(until.saturating_duration_since(Instant::now()).into()), None);
    if fds.last().and_then(PollFd::any) == Some(true) {
        let _ = alarm.read();
    }
    watched.iter().zip(&fds).filter(|(_, fd)| fd.any() == Some(true)).map(|(watch, _)| watch.qp).collect()
}
