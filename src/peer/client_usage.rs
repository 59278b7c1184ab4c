//! What one client of a server is using, over all the sessions that it has opened for its rails.

use super::Caps;
use crate::model::Fault;
use crate::units;
use parking_lot::Mutex;
use std::time::{Duration, Instant};

struct Totals {
    memory: u64,
    qps: u32,
    /// When the client last sent a request or ended a run.
    active_at: Instant,
    runs: u64,
}

pub(super) struct ClientUsage(Mutex<Totals>);

/// Counts one run's memory and queue pairs until it is dropped.
pub(super) struct Reservation<'a> {
    usage: &'a ClientUsage,
    memory: u64,
    qps: u32,
}

impl ClientUsage {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Totals { memory: 0, qps: 0, active_at: Instant::now(), runs: 0 }))
    }

    /// Refuses a run that would take the client beyond `caps`.
    pub(super) fn reserve(
        &self,
        caps: Option<Caps>,
        memory: u64,
        qps: u32,
    ) -> Result<Reservation<'_>, Fault> {
        let mut totals = self.0.lock();
        let (all_memory, all_qps) = (totals.memory.saturating_add(memory), totals.qps.saturating_add(qps));
        let refuse = |why| Err(Fault::Refused { why });
        if let Some(caps) = caps.filter(|caps| all_qps > caps.qps) {
            return refuse(format!("the server gives a client {} queue pairs (its --max-qps)", caps.qps));
        } else if let Some(caps) = caps.filter(|caps| all_memory > caps.memory) {
            let (needed, allowed) =
                (units::bytes(all_memory.next_multiple_of(1 << 10)), units::bytes(caps.memory));
            return refuse(format!(
                "the run needs {needed}, and the server gives a client {allowed} (its --max-memory)"
            ));
        }
        (totals.memory, totals.qps) = (all_memory, all_qps);
        Ok(Reservation { usage: self, memory, qps })
    }

    pub(super) fn note_request(&self) {
        self.0.lock().active_at = Instant::now();
    }

    pub(super) fn note_run(&self) {
        self.0.lock().runs += 1;
    }

    pub(super) fn runs(&self) -> u64 {
        self.0.lock().runs
    }

    /// How long the client has sent no request, and had no run on a session other than one that has
    /// `own_qps`.
    pub(super) fn idle_time(&self, own_qps: u32) -> Duration {
        let totals = self.0.lock();
        if totals.qps > own_qps { Duration::ZERO } else { totals.active_at.elapsed() }
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut totals = self.usage.0.lock();
        totals.memory = totals.memory.saturating_sub(self.memory);
        totals.qps = totals.qps.saturating_sub(self.qps);
        totals.active_at = Instant::now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clients_sessions_share_its_limits() {
        let (usage, caps) = (ClientUsage::new(), Some(Caps { memory: 100, qps: 4, time: Duration::MAX }));
        let first = usage.reserve(caps, 60, 2).unwrap();
        assert!(usage.reserve(caps, 60, 1).is_err() && usage.reserve(caps, 1, 3).is_err());
        drop(first);
        assert!(usage.reserve(caps, 100, 4).is_ok());
    }
}
