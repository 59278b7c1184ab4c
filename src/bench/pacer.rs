//! `Pacer`: a sender that is held to a rate limit. Unlike the others, it reads the clock at every poll.

use super::endpoint::WrId;
use super::sender::Sender;
use super::stream::SendSource;
use crate::model::{Fault, Plan};
use rdmakit_verbs::QueuePair;
use std::time::Instant;

/// A sender that has fallen behind makes up for this many seconds at most, which covers the scheduler's
/// pauses.
const CATCH_UP: f64 = 0.1;

pub(super) struct Pacer {
    sender: Sender,
    started: Instant,
    /// Messages a second on each queue pair.
    rate: f64,
    depth: u64,
    list: u64,
    /// How many messages each queue pair may have posted by now.
    allowed: u64,
    /// Messages that are overdue and left out, because catching up would be a burst above the limit.
    skipped: u64,
}

impl Pacer {
    pub(super) fn new(sender: Sender, plan: &Plan, rate: f64) -> Self {
        let (rate, depth) = (rate / f64::from(plan.qps), plan.depth.into());
        let list = plan.post_list.into();
        Self { sender, started: Instant::now(), rate, depth, list, allowed: 0, skipped: 0 }
    }
}

impl SendSource for Pacer {
    fn refill(&mut self, qp_index: usize, qp: &mut QueuePair) -> Result<(), Fault> {
        self.sender.refill_within(qp_index, qp, self.allowed)
    }

    fn tick(&mut self, qps: &mut [QueuePair]) -> Result<(), Fault> {
        let due = (self.started.elapsed().as_secs_f64() * self.rate) as u64 - self.skipped;
        let catch_up = (self.rate * CATCH_UP).ceil() as u64;
        // A full queue may still earn its next list.
        let ahead = self.depth + catch_up.max(self.list).min(self.depth);
        let has_room = self.sender.completed() / qps.len() as u64 + ahead;
        let usable = due.min(has_room).min(self.allowed.saturating_add(catch_up));
        self.skipped += due - usable;
        if usable == std::mem::replace(&mut self.allowed, usable) {
            return Ok(());
        }
        qps.iter_mut().enumerate().try_for_each(|(qp_index, qp)| self.refill(qp_index, qp))
    }

    fn complete(&mut self, id: WrId) -> Result<(), Fault> {
        self.sender.complete(id)
    }

    fn completed(&self) -> u64 {
        self.sender.completed()
    }

    fn completed_on(&self, qp_index: usize) -> u64 {
        self.sender.completed_on(qp_index)
    }

    fn wind_down(&mut self) -> u64 {
        self.sender.wind_down()
    }
}
