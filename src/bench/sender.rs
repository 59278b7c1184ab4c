//! `Sender`: keeps the send queues full at top speed, with requests that are built once and posted often.

use super::buffers::Outgoing;
use super::endpoint::WrId;
use super::stream::SendSource;
use crate::model::{Fault, Plan};
use rdmakit_verbs::{QueuePair, SendList};

/// Which of a queue pair's messages ask for a completion. Messages count from 1.
#[derive(Clone, Copy, Debug)]
struct SignalPolicy {
    depth: u64,
    list: u64,
    interval: u64,
}

impl SignalPolicy {
    fn new(plan: &Plan) -> Self {
        let (depth, list, asked) =
            (u64::from(plan.depth), u64::from(plan.post_list), u64::from(plan.signal_every));
        // Lists are posted whole, so a signal must come by the last list that the queue has room for.
        let interval =
            if asked < list { asked } else { asked.next_multiple_of(list).min(depth / list * list) };
        Self { depth, list, interval }
    }

    /// The next signalled message after `last`. The final one always is, so that the run can end.
    #[inline(always)]
    fn after(&self, last: u64, goal: u64) -> u64 {
        let next = (last + self.interval).min(goal);
        if self.interval < self.list { next.min((last + 1).next_multiple_of(self.list)) } else { next }
    }
}

struct QpProgress {
    /// The prepared requests, posted in a circle: a whole number of lists, which between them use every
    /// slot.
    ring: SendList,
    cursor: usize,
    posted: u64,
    completed: u64,
    goal: u64,
    signalled: u64,
    next_signal: u64,
}

pub(super) struct Sender {
    queues: Vec<QpProgress>,
    policy: SignalPolicy,
    ring_len: usize,
    completed: u64,
}

impl Sender {
    pub(super) fn new(
        plan: &Plan,
        outgoing: &Outgoing,
        qps: &mut [QueuePair],
        goal: u64,
    ) -> Result<Self, Fault> {
        let policy = SignalPolicy::new(plan);
        let ring_len = outgoing.buffer.layout.slots.next_multiple_of(plan.post_list as usize);
        let prepare = |(qp_index, qp): (usize, &mut QueuePair)| {
            let requests = (0..ring_len as u64).map(|slot| outgoing.plain_request(qp_index, slot));
            let ring = qp.prepare(&requests.collect::<Result<Vec<_>, _>>()?)?;
            Ok(QpProgress {
                ring,
                cursor: 0,
                posted: 0,
                completed: 0,
                goal,
                signalled: 0,
                next_signal: policy.after(0, goal),
            })
        };
        Ok(Self {
            queues: qps.iter_mut().enumerate().map(prepare).collect::<Result<_, Fault>>()?,
            policy,
            ring_len,
            completed: 0,
        })
    }

    /// Posts as much as there is room for, up to `allowed` messages since the start.
    #[inline(always)]
    pub(super) fn refill_within(
        &mut self,
        index: usize,
        qp: &mut QueuePair,
        allowed: u64,
    ) -> Result<(), Fault> {
        let (queue, policy) = (&mut self.queues[index], self.policy);
        let (mut posted, mut cursor) = (queue.posted, queue.cursor);
        let room_ends = (queue.completed + policy.depth).min(allowed);
        let (list, ring_len) = (policy.list as usize, self.ring_len);
        let wrap = |cursor: usize| if cursor == ring_len { 0 } else { cursor };
        if policy.interval == policy.list {
            // Each list ends with a signal, so none has to be cleared. A shorter last list is posted below.
            let (ends, before) = (room_ends.min(queue.goal), posted);
            while posted + policy.list <= ends {
                posted += policy.list;
                queue.ring.set_signal(cursor + list - 1, Some(WrId::send(index, posted)));
                qp.post_list(&mut queue.ring, cursor..cursor + list)?;
                cursor = wrap(cursor + list);
            }
            if posted > before {
                (queue.signalled, queue.next_signal) = (posted, policy.after(posted, queue.goal));
            }
        }
        loop {
            // Whole lists with no signal in them are nearly all that a fast run posts.
            let plain_ends = room_ends.min(queue.next_signal.saturating_sub(1));
            while posted + policy.list <= plain_ends {
                let room = (plain_ends - posted).min((ring_len - cursor) as u64) as usize;
                let count = if list == 1 { room } else { room - room % list };
                qp.post_lists(&mut queue.ring, cursor..cursor + count, list)?;
                (posted, cursor) = (posted + count as u64, wrap(cursor + count));
            }
            let end = (posted + policy.list).min(queue.goal);
            if end == posted || end > room_ends {
                (queue.posted, queue.cursor) = (posted, cursor);
                return Ok(());
            }
            let place = |message: u64| cursor + (message - posted - 1) as usize;
            let first = queue.next_signal;
            while queue.signalled < queue.next_signal && queue.next_signal <= end {
                queue.signalled = queue.next_signal;
                queue.ring.set_signal(place(queue.signalled), Some(WrId::send(index, queue.signalled)));
                queue.next_signal = policy.after(queue.signalled, queue.goal);
            }
            qp.post_list(&mut queue.ring, cursor..cursor + (end - posted) as usize)?;
            (first..queue.signalled + 1).for_each(|message| queue.ring.set_signal(place(message), None));
            (posted, cursor) = (end, wrap(cursor + list));
        }
    }
}

impl SendSource for Sender {
    #[inline(always)]
    fn refill(&mut self, index: usize, qp: &mut QueuePair) -> Result<(), Fault> {
        self.refill_within(index, qp, u64::MAX)
    }

    #[inline(always)]
    fn complete(&mut self, id: WrId) -> Result<(), Fault> {
        let queue = &mut self.queues[id.qp_index()];
        // Where every message is signalled, each completion counts one, since on SRD they come in any order.
        let finished = if self.policy.interval == 1 { 1 } else { id.message() - queue.completed };
        self.completed += finished;
        queue.completed += finished;
        Ok(())
    }

    #[inline(always)]
    fn completed(&self) -> u64 {
        self.completed
    }

    fn completed_on(&self, qp_index: usize) -> u64 {
        self.queues[qp_index].completed
    }

    fn wind_down(&mut self) -> u64 {
        let goal = |queue: &mut QpProgress| {
            // Unsignalled messages at the end need one more, signalled, to report their completion.
            queue.goal = queue.posted + u64::from(queue.signalled < queue.posted);
            queue.next_signal = queue.goal;
            queue.goal
        };
        self.queues.iter_mut().map(goal).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::Settings;
    use crate::model::{Limit, Mode, Op};

    #[test]
    fn a_queue_with_no_room_for_a_list_always_has_a_signal_on_its_way() {
        let limits = crate::path::fixtures::roce("a", 1, &[]).limits;
        for (depth, list, every) in
            (1..=12).flat_map(|d| (1..=d).flat_map(move |l| (1..=d).map(move |q| (d, l, q))))
        {
            let base = Settings::new(Mode::Bandwidth, Op::Write, 8, Limit::count(1));
            let settings =
                Settings { depth: Some(depth), post_list: list, signal_every: Some(every), ..base };
            let policy = SignalPolicy::new(&settings.plan(limits, false).unwrap());
            let mut completed = 0;
            while completed < 100 {
                // The worst case: everything up to `completed` is known, and as much as fits is posted.
                let posted = (completed + policy.depth) / policy.list * policy.list;
                completed = policy.after(completed, u64::MAX);
                assert!(completed <= posted, "{policy:?} stalls");
            }
        }
    }
}
