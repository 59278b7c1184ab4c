//! The initiator's part in checking payloads. Sends and writes with an immediate value are checked
//! by their receiver; everything else is checked here, by what comes back.

use super::buffers::Outgoing;
use super::endpoint::Tag;
use super::pattern::{Pattern, mix};
use super::stream::Source;
use crate::model::{Fault, Op, Plan, Role};
use rdmakit_verbs::{QueuePair, SendRequest};

#[derive(Clone, Copy)]
pub(super) struct Checks {
    pub(super) seed: u64,
    pub(super) role: Role,
}

impl Checks {
    /// Each read starts at another word of the peer's area, so that no two in a row bring the same bytes.
    fn read_start(outgoing: &Outgoing, message: u64) -> usize {
        let layout = outgoing.buffer.layout;
        let choices = (layout.area_len() - layout.size) as u64 / 8 + 1;
        ((mix(message / choices) % choices + message) % choices) as usize
    }

    /// Fills the message's slot. For an answer's sink, that makes sure that old bytes cannot pass.
    pub(super) fn prepare(self, outgoing: &mut Outgoing, lane: usize, message: u64) -> Result<(), Fault> {
        let layout = outgoing.buffer.layout;
        outgoing.buffer.fill(
            layout.offset(lane, message),
            layout.size,
            Pattern::new(self.seed, self.role, lane, message),
        )
    }

    pub(super) fn request(
        self,
        outgoing: &Outgoing,
        lane: usize,
        message: u64,
    ) -> Result<SendRequest<'_>, Fault> {
        let area = outgoing.buffer.layout.offset(lane, 0);
        let remote_offset = match outgoing.op {
            Op::Read => area + 8 * Self::read_start(outgoing, message),
            // One counter for each queue pair, so each result must be the message's own number.
            Op::FetchAdd | Op::CompareSwap => area,
            _ => return outgoing.plain_request(lane, message),
        };
        Ok(outgoing.request(outgoing.buffer.slot(lane, message)?, remote_offset, message))
    }

    /// Checks the answer to a read or an atomic.
    pub(super) fn check_answer(self, outgoing: &Outgoing, lane: usize, message: u64) -> Result<(), Fault> {
        let layout = outgoing.buffer.layout;
        let offset = layout.offset(lane, message);
        if outgoing.op == Op::Read {
            let pattern =
                Pattern::new(self.seed, self.role.peer(), lane, 0).skip(Self::read_start(outgoing, message));
            return outgoing.buffer.check(offset, layout.size, pattern, message);
        }
        let mut found = [0; 8];
        outgoing.buffer.read(offset, &mut found)?;
        // Some adapters hand an atomic's result over in network byte order.
        let right = found == message.to_ne_bytes() || found == message.to_be_bytes();
        if right { Ok(()) } else { Err(Fault::WrongData { message, offset: 0 }) }
    }
}

#[derive(Clone, Copy)]
struct Lane {
    posted: u64,
    completed: u64,
    goal: u64,
}

/// A sender whose every message is different, signalled and checked.
pub(super) struct Verifier<'a> {
    checks: Checks,
    outgoing: &'a mut Outgoing,
    lanes: Vec<Lane>,
    depth: u64,
    reads_back: bool,
    completed: u64,
}

impl<'a> Verifier<'a> {
    pub(super) fn new(plan: &Plan, checks: Checks, outgoing: &'a mut Outgoing, goal: u64) -> Self {
        let lanes = vec![Lane { posted: 0, completed: 0, goal }; plan.qps as usize];
        Self {
            checks,
            outgoing,
            lanes,
            depth: plan.depth.into(),
            reads_back: plan.reads_back(),
            completed: 0,
        }
    }

    /// Of the `2 * depth` slots, the messages in flight leave free those that are `depth` further on.
    fn read_back_slot(&self, message: u64) -> u64 {
        message + self.depth
    }
}

impl Source for Verifier<'_> {
    fn refill(&mut self, index: usize, qp: &mut QueuePair) -> Result<(), Fault> {
        let Lane { posted, completed, goal } = self.lanes[index];
        for message in posted..goal.min(completed + self.depth) {
            self.checks.prepare(self.outgoing, index, message)?;
            let mut request = self.checks.request(self.outgoing, index, message)?;
            if self.reads_back {
                qp.post_send(&request)?;
                let buffer = &self.outgoing.buffer;
                let written = self.outgoing.target.offset(buffer.layout.offset(index, message) as u64);
                request = SendRequest::read(buffer.slot(index, self.read_back_slot(message))?, written);
            }
            qp.post_send(&request.signalled(Tag::send(index, message)))?;
            self.lanes[index].posted += 1;
        }
        Ok(())
    }

    fn complete(&mut self, tag: Tag) -> Result<(), Fault> {
        let (lane, message) = (tag.lane(), tag.message());
        self.lanes[lane].completed += 1;
        self.completed += 1;
        if self.reads_back {
            let (buffer, pattern) =
                (&self.outgoing.buffer, Pattern::new(self.checks.seed, self.checks.role, lane, message));
            buffer.check(
                buffer.layout.offset(lane, self.read_back_slot(message)),
                buffer.layout.size,
                pattern,
                message,
            )
        } else if self.outgoing.op.fetches() {
            self.checks.check_answer(self.outgoing, lane, message)
        } else {
            Ok(())
        }
    }

    fn completed(&self) -> u64 {
        self.completed
    }

    fn completed_on(&self, lane: usize) -> u64 {
        self.lanes[lane].completed
    }

    fn wind_down(&mut self) -> u64 {
        self.lanes.iter_mut().for_each(|lane| lane.goal = lane.posted);
        self.lanes.iter().map(|lane| lane.goal).sum()
    }
}
