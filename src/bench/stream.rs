//! The bandwidth loops. They allocate nothing, take no lock and read no clock for each message.

use super::endpoint::{Endpoint, Tag};
use super::meter::Meter;
use super::periodic_checks::PeriodicChecks;
use super::receiver::Receiver;
use crate::model::{Fault, InitiatorStats, Limit, Plan, Span};
use rdmakit_verbs::{Completion, QueuePair};
use std::time::Instant;

pub(super) const POLL_BATCH: usize = 32;

/// Whatever keeps the send queues full.
pub(super) trait Source {
    /// Posts as much as queue pair `lane` has room for.
    fn refill(&mut self, lane: usize, qp: &mut QueuePair) -> Result<(), Fault>;
    /// Called before each poll, for a source that posts by the clock.
    #[inline]
    fn tick(&mut self, _: &mut [QueuePair]) -> Result<(), Fault> {
        Ok(())
    }
    fn complete(&mut self, tag: Tag) -> Result<(), Fault>;
    /// Over all queue pairs.
    fn completed(&self) -> u64;

    /// The messages completed on one queue pair.
    fn completed_on(&self, lane: usize) -> u64;
    /// Posts no more than it must from now on, and returns how many that makes in all.
    fn wind_down(&mut self) -> u64;
}

fn refill_all(source: &mut impl Source, qps: &mut [QueuePair]) -> Result<(), Fault> {
    qps.iter_mut().enumerate().try_for_each(|(lane, qp)| source.refill(lane, qp))
}

/// Sends until `limit`, and serves the peer's messages meanwhile.
pub(super) fn send(
    (plan, limit): (&Plan, Limit),
    source: &mut impl Source,
    endpoint: &mut Endpoint,
    mut receiver: Option<&mut Receiver>,
    pulse: &mut PeriodicChecks<'_>,
) -> Result<InitiatorStats, Fault> {
    let mut room = [Completion::default(); POLL_BATCH];
    let mut goal = limit.count.map_or(u64::MAX, |count| count * u64::from(plan.qps));
    let least = u64::from(plan.qps) * u64::from((8 * plan.signal_every.max(plan.post_list)).max(plan.depth));
    let mut meter = limit.steady.map(|span| Meter::new(span, least));
    let (mut steady, mut sample_due, mut ending) = (None, false, false);

    let started = Instant::now();
    refill_all(source, &mut endpoint.qps)?;
    loop {
        source.tick(&mut endpoint.qps)?;
        let found = pulse.poll(endpoint, &mut room)?;
        // A window must end on a completion, or a long message would count in the wrong one.
        let arrived = (sample_due && !found.is_empty()).then(|| (source.completed(), started.elapsed()));
        for (index, completion) in found.iter().enumerate() {
            let tag = Tag::of(completion);
            match &mut receiver {
                Some(receiver) if tag.is_receive() => receiver.complete(completion, &mut endpoint.qps)?,
                _ => {
                    source.complete(tag)?;
                    // One refill serves a row of completions from one queue.
                    if found.get(index + 1).is_none_or(|next| !Tag::of(next).shares_queue_with(tag)) {
                        source.refill(tag.lane(), &mut endpoint.qps[tag.lane()])?;
                    }
                }
            }
        }
        let messages = source.completed();
        if let (Some((_, elapsed)), Some(meter)) =
            (arrived.filter(|&(before, _)| messages > before), &mut meter)
        {
            sample_due = false;
            steady = meter.sample(Span { messages, elapsed });
        }
        if messages < goal && pulse.beat(endpoint, messages)? && !ending {
            ending = steady.is_some() || pulse.is_over(limit.time);
            sample_due = meter.is_some() && !ending;
            if ending {
                goal = source.wind_down();
                refill_all(source, &mut endpoint.qps)?;
            }
        }
        if messages >= goal {
            return Ok(InitiatorStats {
                whole: Span { messages, elapsed: started.elapsed() },
                steady,
                starved: pulse.starved,
                qps: endpoint.qp_stats(&|lane| source.completed_on(lane)),
                ..InitiatorStats::default()
            });
        }
    }
}

/// Serves the peer's messages until `done`.
pub(super) fn receive(
    endpoint: &mut Endpoint,
    receiver: &mut Receiver,
    pulse: &mut PeriodicChecks<'_>,
    done: impl Fn(&Receiver, &PeriodicChecks<'_>) -> bool,
) -> Result<(), Fault> {
    let mut room = [Completion::default(); POLL_BATCH];
    while !done(receiver, pulse) {
        for completion in pulse.poll(endpoint, &mut room)? {
            if Tag::of(completion).is_receive() {
                receiver.complete(completion, &mut endpoint.qps)?;
            }
        }
        pulse.beat(endpoint, receiver.total)?;
    }
    Ok(())
}
