//! A sender that is held to a rate. It reads the clock at every poll, which a run at full speed never does.

use super::endpoint::Tag;
use super::sender::Sender;
use super::stream::Source;
use crate::model::{Fault, Plan};
use rdmakit_verbs::QueuePair;
use std::time::Instant;

pub(super) struct Pacer {
    sender: Sender,
    started: Instant,
    /// Messages a second on each queue pair.
    rate: f64,
    depth: u64,
    /// How many messages each queue pair may have posted by now.
    allowed: u64,
    /// Turns that went unused for so long that making up for them would be a burst above the limit.
    forfeited: u64,
}

impl Pacer {
    pub(super) fn new(sender: Sender, plan: &Plan, rate: f64) -> Self {
        let (rate, depth) = (rate / f64::from(plan.qps), plan.depth.into());
        Self { sender, started: Instant::now(), rate, depth, allowed: 0, forfeited: 0 }
    }
}

impl Source for Pacer {
    fn refill(&mut self, lane: usize, qp: &mut QueuePair) -> Result<(), Fault> {
        self.sender.refill_within(lane, qp, self.allowed)
    }

    fn tick(&mut self, qps: &mut [QueuePair]) -> Result<(), Fault> {
        let turns = (self.started.elapsed().as_secs_f64() * self.rate) as u64 - self.forfeited;
        let usable = turns.min(self.sender.completed() / qps.len() as u64 + 2 * self.depth);
        self.forfeited += turns - usable;
        if usable == std::mem::replace(&mut self.allowed, usable) {
            return Ok(());
        }
        qps.iter_mut().enumerate().try_for_each(|(lane, qp)| self.refill(lane, qp))
    }

    fn complete(&mut self, tag: Tag) -> Result<(), Fault> {
        self.sender.complete(tag)
    }

    fn completed(&self) -> u64 {
        self.sender.completed()
    }

    fn completed_on(&self, lane: usize) -> u64 {
        self.sender.completed_on(lane)
    }

    fn wind_down(&mut self) -> u64 {
        self.sender.wind_down()
    }
}
