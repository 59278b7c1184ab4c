//! The one lock around the test adapter's state, and waiting for progress under it.
//!
//! The lock is the standard library's, which sleeps when contended. One that yields first gives away a whole
//! time slice on a busy machine, and the link then falls short of its rate.

use super::Nic;
use crate::rule::Verb;
use nix::errno::Errno;
use std::io::Write;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

static PROGRESS: Condvar = Condvar::new();
/// How many threads wait for `PROGRESS`, which saves a system call when none does. Used only under the lock.
static WAITERS: AtomicUsize = AtomicUsize::new(0);

/// Wakes threads that wait for a completion, a write or an acknowledged event.
pub(super) fn announce_progress() {
    if WAITERS.swap(0, Ordering::Relaxed) > 0 {
        PROGRESS.notify_all();
    }
}

/// The adapter, locked. The guard is absent only inside [`wait`](Self::wait).
pub(crate) struct Locked(Option<MutexGuard<'static, Nic>>);

impl Locked {
    /// Reads the settings and starts the driver on first use.
    pub(crate) fn acquire() -> Verb<Self> {
        static NIC: OnceLock<Option<Mutex<Nic>>> = OnceLock::new();
        let nic = NIC.get_or_init(|| {
            let complain = |error: &String| drop(writeln!(std::io::stderr(), "test-adapter: {error}"));
            Nic::start().inspect_err(complain).ok().map(Mutex::new)
        });
        Ok(Self(Some(nic.as_ref().ok_or(Errno::EINVAL)?.lock().unwrap_or_else(PoisonError::into_inner))))
    }

    /// Releases the lock until there is progress, or for `most`.
    pub(crate) fn wait(&mut self, most: Duration) {
        WAITERS.fetch_add(1, Ordering::Relaxed);
        let wait = |guard| PROGRESS.wait_timeout(guard, most).unwrap_or_else(PoisonError::into_inner).0;
        self.0 = self.0.take().map(wait);
    }
}

impl Deref for Locked {
    type Target = Nic;

    fn deref(&self) -> &Nic {
        self.0.as_ref().expect("held outside `wait`")
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut Nic {
        self.0.as_mut().expect("held outside `wait`")
    }
}
