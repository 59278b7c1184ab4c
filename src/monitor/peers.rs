//! Probes each peer on a thread of its own, through the peer's outages, and keeps what was last seen.

use super::{TICK, sleep_until};
use crate::diagnose::live::PeerStatus;
use crate::interrupt;
use crate::job::{JobSpec, RailProbes};
use crate::name::Name;
use parking_lot::Mutex;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// Each probe makes queue pairs at both ends, so probes come no oftener than this, whatever the interval.
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);
/// How long a connection is used. A new one finds new rails, and stays within `serve`'s limits on time.
const CONNECTION_TIME: Duration = Duration::from_secs(100);
/// The same while a rail fails, since its port may come back with another GID.
const WHILE_FAILING: Duration = Duration::from_secs(5);
/// How long the threads get to close their devices when the program ends.
const LAST_WAIT: Duration = Duration::from_secs(2);

/// A peer's status, once it has one.
type Latest = Arc<Mutex<Option<PeerStatus>>>;

#[derive(Default)]
pub struct Peers(Vec<(Latest, JoinHandle<()>)>);

impl Peers {
    pub fn start(peers: Vec<(Name, JobSpec)>, interval: Duration) -> std::io::Result<Self> {
        let start = |(name, spec)| {
            let latest = Latest::default();
            let shared = Arc::clone(&latest);
            let run = move || follow(name, &spec, interval.max(SHORTEST_PERIOD), &shared);
            Ok((latest, std::thread::Builder::new().name("peer".into()).spawn(run)?))
        };
        peers.into_iter().map(start).collect::<std::io::Result<_>>().map(Self)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn latest(&self) -> Vec<PeerStatus> {
        self.0.iter().filter_map(|(latest, _)| latest.lock().clone()).collect()
    }

    /// Waits until every peer has been tried once. Each step of that has a deadline of its own.
    pub(super) fn await_first_results(&self) {
        let is_pending =
            |(latest, thread): &(Latest, JoinHandle<()>)| latest.lock().is_none() && !thread.is_finished();
        while self.0.iter().any(is_pending) && sleep_until(Instant::now() + TICK) {}
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        let deadline = Instant::now() + LAST_WAIT;
        while self.0.iter().any(|(_, thread)| !thread.is_finished()) && Instant::now() < deadline {
            interrupt::request();
            std::thread::sleep(TICK / 10);
        }
    }
}

fn follow(name: Name, spec: &JobSpec, period: Duration, latest: &Latest) {
    let mut status = PeerStatus { name, failure: None, rails: Vec::new() };
    // What is found while the program stops is about that, and not about the peer.
    let publish = |status: &PeerStatus| {
        if !interrupt::requested() {
            *latest.lock() = Some(status.clone());
        }
    };
    let mut due = Instant::now();
    while sleep_until(due) {
        let opened = Instant::now();
        due = opened + period;
        let mut probes = match RailProbes::open(spec, &status.rails) {
            Ok(probes) => probes,
            Err(findings) => {
                status.failure = findings.into_iter().next();
                publish(&status);
                continue;
            }
        };
        loop {
            (status.failure, status.rails) = (None, probes.rails.clone());
            publish(&status);
            due = Instant::now() + period;
            let lifetime = if probes.is_any_failing() { WHILE_FAILING } else { CONNECTION_TIME };
            if due > opened + lifetime || !sleep_until(due) || !probes.repeat() {
                break;
            }
        }
    }
}
