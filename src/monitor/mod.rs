//! What `top` and `watch` run: sampling on a schedule, probing peers, and the listener that serves metrics.

pub mod http;
mod peers;

pub use peers::Peers;

use crate::diagnose::live::{Interval, Judge};
use crate::host::live::HostSampler;
use crate::host::tree::Node;
use crate::name::Name;
use crate::{host, interrupt};
use std::time::{Duration, Instant, SystemTime};

/// How soon a wait notices Ctrl-C.
const TICK: Duration = Duration::from_millis(100);

/// Gives one [`Interval`] after another until the program is asked to stop. The first comes at once, and has
/// states but no rates.
pub struct Monitor {
    sampler: HostSampler,
    judge: Judge,
    peers: Peers,
    interval: Duration,
    due: Instant,
}

impl Monitor {
    /// `devices` are the devices or interfaces to follow. None stands for all.
    pub fn new(root: Node, devices: Vec<Name>, port: Option<u8>, interval: Duration) -> Self {
        let judge = Judge::new(host::name_in(&root), devices, port);
        Self {
            sampler: HostSampler::new(root),
            judge,
            peers: Peers::default(),
            interval,
            due: Instant::now(),
        }
    }

    pub fn with_peers(self, peers: Peers) -> Self {
        Self { peers, ..self }
    }

    /// Like `next`, but waits until every peer has been tried, so that none passes for want of a result.
    pub fn last_interval(&mut self) -> Option<Interval> {
        self.peers.await_first_results();
        self.next()
    }
}

/// Sleeps until `time`. Returns false, and sooner, if the program is asked to stop.
fn sleep_until(time: Instant) -> bool {
    while let Some(left) = time.checked_duration_since(Instant::now()).filter(|_| !interrupt::requested()) {
        std::thread::sleep(left.min(TICK));
    }
    !interrupt::requested()
}

impl Iterator for Monitor {
    type Item = Interval;

    fn next(&mut self) -> Option<Interval> {
        let devices = sleep_until(self.due).then(|| self.sampler.sample())?;
        // Samples that were missed are not made up for, since a rate over a short time is mostly noise.
        self.due = (self.due + self.interval).max(Instant::now() + self.interval / 2);
        let peers = (!self.peers.is_empty()).then(|| self.peers.latest());
        Some(self.judge.judge(SystemTime::now(), devices, peers))
    }
}
