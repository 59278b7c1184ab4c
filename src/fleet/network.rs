//! The coordinator's connections and its clock. A run has a [`Hub`], and a benchmark has simulated ranks.

use crate::peer::{Hub, LinkEvent, LinkId};
use std::time::{Duration, Instant};

pub(super) trait Network {
    fn now(&self) -> Instant;
    fn send(&self, link: LinkId, frame: &[u8]);
    fn close(&self, link: LinkId);
    /// The events that have come, or that come within `time`.
    fn wait(&self, time: Duration) -> Vec<(LinkId, LinkEvent)>;
    /// The links on which nothing has arrived for `time`.
    fn quiet_links(&self, time: Duration) -> Vec<LinkId>;
    /// When the coordinator last resumed after not running, and how long it had not run.
    fn last_stall(&self) -> Option<(Instant, Duration)>;
}

impl Network for Hub {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn send(&self, link: LinkId, frame: &[u8]) {
        Hub::send(self, link, frame);
    }

    fn close(&self, link: LinkId) {
        Hub::close(self, link);
    }

    fn wait(&self, time: Duration) -> Vec<(LinkId, LinkEvent)> {
        Hub::wait(self, time)
    }

    fn quiet_links(&self, time: Duration) -> Vec<LinkId> {
        Hub::quiet_links(self, time)
    }

    fn last_stall(&self) -> Option<(Instant, Duration)> {
        Hub::last_stall(self)
    }
}
