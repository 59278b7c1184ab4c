//! Which clients are loading which port, so that none takes a shared link for a slow one.

use crate::bench::PortSelection;
use crate::model::Mode;
use crate::name::Name;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

struct Run {
    port: (Name, u8),
    /// Round trips suffer from a load, but are none themselves.
    heavy: bool,
    rivals: Arc<AtomicU32>,
}

#[derive(Default)]
pub(super) struct Loads(Mutex<Vec<Run>>);

/// Lists a run for as long as it lives.
pub(super) struct Listing<'a> {
    loads: &'a Loads,
    rivals: Arc<AtomicU32>,
}

impl Loads {
    pub(super) fn add(&self, at: &PortSelection, mode: Mode) -> Listing<'_> {
        let run = Run {
            port: (at.device.clone(), at.port),
            heavy: mode == Mode::Bandwidth,
            rivals: Arc::default(),
        };
        let mut runs = self.0.lock();
        for other in runs.iter().filter(|other| other.port == run.port) {
            other.rivals.fetch_add(run.heavy.into(), Ordering::Relaxed);
            run.rivals.fetch_add(other.heavy.into(), Ordering::Relaxed);
        }
        let rivals = Arc::clone(&run.rivals);
        runs.push(run);
        Listing { loads: self, rivals }
    }
}

impl Listing<'_> {
    /// How many other loads have overlapped this run so far.
    pub(super) fn rivals(&self) -> u32 {
        self.rivals.load(Ordering::Relaxed)
    }
}

impl Drop for Listing<'_> {
    fn drop(&mut self) {
        self.loads.0.lock().retain(|run| !Arc::ptr_eq(&run.rivals, &self.rivals));
    }
}
