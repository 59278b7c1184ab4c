//! Tracks which of `serve`'s clients load which port, so that none takes a shared link for a slow one.

use crate::bench::PortSelection;
use crate::model::Mode;
use crate::name::Name;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

struct Run {
    port: (Name, u8),
    /// True for a bandwidth run. A latency run suffers from a load, but is none itself.
    heavy: bool,
    other_clients: Arc<AtomicU32>,
}

#[derive(Default)]
pub(super) struct PortLoads(Mutex<Vec<Run>>);

/// Keeps a run in the list of its port until dropped.
pub(super) struct RunRegistration<'a> {
    loads: &'a PortLoads,
    other_clients: Arc<AtomicU32>,
}

impl PortLoads {
    pub(super) fn add(&self, at: &PortSelection, mode: Mode) -> RunRegistration<'_> {
        let run = Run {
            port: (at.device.clone(), at.port),
            heavy: mode == Mode::Bandwidth,
            other_clients: Arc::default(),
        };
        let mut runs = self.0.lock();
        for other in runs.iter().filter(|other| other.port == run.port) {
            other.other_clients.fetch_add(run.heavy.into(), Ordering::Relaxed);
            run.other_clients.fetch_add(other.heavy.into(), Ordering::Relaxed);
        }
        let other_clients = Arc::clone(&run.other_clients);
        runs.push(run);
        RunRegistration { loads: self, other_clients }
    }
}

impl RunRegistration<'_> {
    /// How many other loads have overlapped this run so far.
    pub(super) fn other_clients(&self) -> u32 {
        self.other_clients.load(Ordering::Relaxed)
    }
}

impl Drop for RunRegistration<'_> {
    fn drop(&mut self) {
        self.loads.0.lock().retain(|run| !Arc::ptr_eq(&run.other_clients, &self.other_clients));
    }
}
