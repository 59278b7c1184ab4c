//! The bandwidth loops, sending and receiving. For each message they use no allocation, lock or clock.

use super::endpoint::{Endpoint, WrId};
use super::meter::Meter;
use super::periodic_checks::PeriodicChecks;
use super::receiver::Receiver;
use crate::model::{Fault, InitiatorStats, Limit, Plan, Span};
use rdmakit_verbs::{Completion, QueuePair};
use std::time::Instant;

pub(super) const POLL_BATCH: usize = 32;

/// Posts the messages of a bandwidth run, and counts their completions.
pub(super) trait SendSource {
    /// Posts as much as the queue pair has room for.
    fn refill(&mut self, qp_index: usize, qp: &mut QueuePair) -> Result<(), Fault>;
    /// Called before each poll, for a source that posts by the clock.
    #[inline(always)]
    fn tick(&mut self, _: &mut [QueuePair]) -> Result<(), Fault> {
        Ok(())
    }
    fn complete(&mut self, id: WrId) -> Result<(), Fault>;
    /// The messages completed over all queue pairs.
    fn completed(&self) -> u64;

    /// The messages completed on one queue pair.
    fn completed_on(&self, qp_index: usize) -> u64;
    /// Starts no more messages than it must to finish, and returns how many the run will have in all.
    fn wind_down(&mut self) -> u64;
}

fn refill_all(source: &mut impl SendSource, qps: &mut [QueuePair]) -> Result<(), Fault> {
    qps.iter_mut().enumerate().try_for_each(|(qp_index, qp)| source.refill(qp_index, qp))
}

/// Sends until `limit`, and serves the peer's messages meanwhile.
pub(super) fn send(
    (plan, limit): (&Plan, Limit),
    source: &mut impl SendSource,
    endpoint: &mut Endpoint,
    mut receiver: Option<&mut Receiver>,
    periodic: &mut PeriodicChecks<'_>,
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
        let found = periodic.poll(endpoint, &mut room)?;
        // A window must end on a completion, or a long message would count in the wrong one.
        let arrived = (sample_due && !found.is_empty()).then(|| (source.completed(), started.elapsed()));
        for (index, completion) in found.iter().enumerate() {
            let id = WrId::of(completion);
            match &mut receiver {
                Some(receiver) if id.is_receive() => receiver.complete(completion, &mut endpoint.qps)?,
                _ => {
                    source.complete(id)?;
                    // One refill serves consecutive completions from one queue.
                    if found.get(index + 1).is_none_or(|next| !WrId::of(next).shares_queue_with(id)) {
                        source.refill(id.qp_index(), &mut endpoint.qps[id.qp_index()])?;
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
        if messages < goal && periodic.after_poll(endpoint, messages)? && !ending {
            ending = steady.is_some() || periodic.is_over(limit.time);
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
                starved: periodic.starved,
                qps: endpoint.qp_stats(&|qp_index| source.completed_on(qp_index)),
                ..InitiatorStats::default()
            });
        }
    }
}

/// Serves the peer's messages until `done`.
pub(super) fn receive(
    endpoint: &mut Endpoint,
    receiver: &mut Receiver,
    periodic: &mut PeriodicChecks<'_>,
    done: impl Fn(&Receiver, &PeriodicChecks<'_>) -> bool,
) -> Result<(), Fault> {
    let mut room = [Completion::default(); POLL_BATCH];
    while !done(receiver, periodic) {
        for completion in periodic.poll(endpoint, &mut room)? {
            if WrId::of(completion).is_receive() {
                receiver.complete(completion, &mut endpoint.qps)?;
            }
        }
        periodic.after_poll(endpoint, receiver.total)?;
    }
    Ok(())
}
