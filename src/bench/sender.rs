//! The tuned sender: every request is built once, and posting one changes at most its signal.

use super::buffers::Outgoing;
use super::endpoint::Tag;
use super::stream::Source;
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
        // Lists go in whole, so a signal must come by the last list that the queue has room for.
        let interval =
            if asked < list { asked } else { asked.next_multiple_of(list).min(depth / list * list) };
        Self { depth, list, interval }
    }

    /// The next signalled message after `last`. The final one always is, so that the run can end.
    #[inline]
    fn after(&self, last: u64, goal: u64) -> u64 {
        let next = (last + self.interval).min(goal);
        if self.interval < self.list { next.min((last + 1).next_multiple_of(self.list)) } else { next }
    }
}

struct Lane {
    /// A whole number of lists, which between them visit every slot.
    ring: SendList,
    cursor: usize,
    posted: u64,
    completed: u64,
    goal: u64,
    signalled: u64,
    next_signal: u64,
}

pub(super) struct Sender {
    lanes: Vec<Lane>,
    cadence: SignalPolicy,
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
        let cadence = SignalPolicy::new(plan);
        let ring_len = outgoing.buffer.layout.slots.next_multiple_of(plan.post_list as usize);
        let lane = |(lane, qp): (usize, &mut QueuePair)| {
            let requests = (0..ring_len as u64).map(|slot| outgoing.plain_request(lane, slot));
            let ring = qp.prepare(&requests.collect::<Result<Vec<_>, _>>()?)?;
            Ok(Lane {
                ring,
                cursor: 0,
                posted: 0,
                completed: 0,
                goal,
                signalled: 0,
                next_signal: cadence.after(0, goal),
            })
        };
        Ok(Self {
            lanes: qps.iter_mut().enumerate().map(lane).collect::<Result<_, Fault>>()?,
            cadence,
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
        let (lane, cadence) = (&mut self.lanes[index], self.cadence);
        let (mut posted, mut cursor) = (lane.posted, lane.cursor);
        let room_ends = (lane.completed + cadence.depth).min(allowed);
        let (list, ring_len) = (cadence.list as usize, self.ring_len);
        let wrap = |cursor: usize| if cursor == ring_len { 0 } else { cursor };
        if cadence.interval == cadence.list {
            // Each list ends with a signal, so none is ever taken back. A shorter last one is left to the
            // rest.
            let (ends, before) = (room_ends.min(lane.goal), posted);
            while posted + cadence.list <= ends {
                posted += cadence.list;
                lane.ring.set_signal(cursor + list - 1, Some(Tag::send(index, posted)));
                qp.post_list(&mut lane.ring, cursor..cursor + list)?;
                cursor = wrap(cursor + list);
            }
            if posted > before {
                (lane.signalled, lane.next_signal) = (posted, cadence.after(posted, lane.goal));
            }
        }
        loop {
            // Whole lists with no signal in them are nearly all that a fast run posts.
            let plain_ends = room_ends.min(lane.next_signal.saturating_sub(1));
            while posted + cadence.list <= plain_ends {
                let room = (plain_ends - posted).min((ring_len - cursor) as u64) as usize;
                let count = if list == 1 { room } else { room - room % list };
                qp.post_lists(&mut lane.ring, cursor..cursor + count, list)?;
                (posted, cursor) = (posted + count as u64, wrap(cursor + count));
            }
            let end = (posted + cadence.list).min(lane.goal);
            if end == posted || end > room_ends {
                (lane.posted, lane.cursor) = (posted, cursor);
                return Ok(());
            }
            let place = |message: u64| cursor + (message - posted - 1) as usize;
            let first = lane.next_signal;
            while lane.signalled < lane.next_signal && lane.next_signal <= end {
                lane.signalled = lane.next_signal;
                lane.ring.set_signal(place(lane.signalled), Some(Tag::send(index, lane.signalled)));
                lane.next_signal = cadence.after(lane.signalled, lane.goal);
            }
            qp.post_list(&mut lane.ring, cursor..cursor + (end - posted) as usize)?;
            (first..lane.signalled + 1).for_each(|message| lane.ring.set_signal(place(message), None));
            (posted, cursor) = (end, wrap(cursor + list));
        }
    }
}

impl Source for Sender {
    #[inline]
    fn refill(&mut self, index: usize, qp: &mut QueuePair) -> Result<(), Fault> {
        self.refill_within(index, qp, u64::MAX)
    }

    #[inline]
    fn complete(&mut self, tag: Tag) -> Result<(), Fault> {
        let lane = &mut self.lanes[tag.lane()];
        self.completed += tag.message() - lane.completed;
        lane.completed = tag.message();
        Ok(())
    }

    #[inline]
    fn completed(&self) -> u64 {
        self.completed
    }

    fn completed_on(&self, lane: usize) -> u64 {
        self.lanes[lane].completed
    }

    fn wind_down(&mut self) -> u64 {
        let goal = |lane: &mut Lane| {
            // An unsignalled tail needs one more message to report on it.
            lane.goal = lane.posted + u64::from(lane.signalled < lane.posted);
            lane.next_signal = lane.goal;
            lane.goal
        };
        self.lanes.iter_mut().map(goal).sum()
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
            let cadence = SignalPolicy::new(&settings.plan(limits, false).unwrap());
            let mut completed = 0;
            while completed < 100 {
                // The worst case: everything up to `completed` is known, and as much as fits is posted.
                let posted = (completed + cadence.depth) / cadence.list * cadence.list;
                completed = cadence.after(completed, u64::MAX);
                assert!(completed <= posted, "{cadence:?} stalls");
            }
        }
    }
}
