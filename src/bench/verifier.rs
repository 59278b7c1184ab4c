//! The initiator's part in checking payloads. Sends and writes with an immediate value are checked by their
//! receiver; every other operation is checked here, by what comes back.

use super::buffers::Outgoing;
use super::endpoint::WrId;
use super::pattern::{Pattern, mix};
use super::reorder::ReorderWindow;
use super::stream::SendSource;
use crate::model::{Fault, Op, Plan, Role};
use rdmakit_verbs::{QueuePair, SendRequest};
use std::time::Duration;

/// How long a write that has completed gets to reach memory, before it is read back a second time.
const PLACEMENT_WAIT: Duration = Duration::from_millis(20);
/// The bit of a work request's message number that marks a read-back. No run has this many messages.
const READ_BACK: u64 = 1 << 47;

#[derive(Clone, Copy)]
pub(super) struct PayloadChecks {
    pub(super) seed: u64,
    pub(super) role: Role,
}

impl PayloadChecks {
    /// The word of the peer's area at which a read starts, so that consecutive reads bring other bytes.
    fn read_start(outgoing: &Outgoing, message: u64) -> usize {
        let layout = outgoing.buffer.layout;
        let choices = (layout.area_len() - layout.size) as u64 / 8 + 1;
        ((mix(message / choices) % choices + message) % choices) as usize
    }

    /// Fills the message's slot. For a read or an atomic, that keeps old bytes from passing the check.
    pub(super) fn prepare(self, outgoing: &mut Outgoing, qp_index: usize, message: u64) -> Result<(), Fault> {
        let pattern = Pattern::new(self.seed, self.role, qp_index, message);
        outgoing.buffer.fill((qp_index, message), outgoing.buffer.layout.size, pattern)
    }

    pub(super) fn request(
        self,
        outgoing: &Outgoing,
        qp_index: usize,
        message: u64,
    ) -> Result<SendRequest<'_>, Fault> {
        let area = outgoing.buffer.layout.offset(qp_index, 0);
        let remote_offset = match outgoing.op {
            Op::Read => area + 8 * Self::read_start(outgoing, message),
            // Each queue pair has one counter, so each result must be the message's own number.
            Op::FetchAdd | Op::CompareSwap => area,
            _ => return outgoing.plain_request(qp_index, message),
        };
        let remote = outgoing.target.offset(remote_offset as u64);
        Ok(outgoing.request(outgoing.buffer.slot(qp_index, message)?, remote, message))
    }

    /// Checks the answer to a read or an atomic.
    pub(super) fn check_answer(
        self,
        outgoing: &Outgoing,
        qp_index: usize,
        message: u64,
    ) -> Result<(), Fault> {
        let layout = outgoing.buffer.layout;
        if outgoing.op == Op::Read {
            let pattern = Pattern::new(self.seed, self.role.peer(), qp_index, 0)
                .skip(Self::read_start(outgoing, message));
            return outgoing.buffer.check((qp_index, message), layout.size, pattern, message);
        }
        let mut found = [0; 8];
        outgoing.buffer.read(layout.offset(qp_index, message), &mut found)?;
        // Some adapters return an atomic's result in network byte order.
        let right = found == message.to_ne_bytes() || found == message.to_be_bytes();
        if right { Ok(()) } else { Err(Fault::WrongData { message, offset: 0 }) }
    }
}

#[derive(Clone, Copy, Default)]
struct QpProgress {
    posted: u64,
    /// The writes that have completed. A message counts as `completed` only once it has been read back.
    written: u64,
    completed: u64,
    goal: u64,
    /// Whether message number `completed` is being read back, and whether an earlier try found old bytes.
    reading: bool,
    found_old: bool,
}

/// A sender whose every message is different, signalled and checked.
pub(super) struct Verifier<'a> {
    checks: PayloadChecks,
    outgoing: &'a mut Outgoing,
    queues: Vec<QpProgress>,
    /// For each queue pair, the messages that have completed ahead of an earlier one, as they may on SRD.
    windows: Vec<ReorderWindow>,
    depth: u64,
    reads_back: bool,
    /// Whether reads are fenced. Software devices place data in order, and kernel Soft-RoCE stalls for good
    /// when it has to send a fenced read again. SRD has no fence.
    fence: bool,
    completed: u64,
}

impl<'a> Verifier<'a> {
    pub(super) fn new(
        plan: &Plan,
        checks: PayloadChecks,
        outgoing: &'a mut Outgoing,
        goal: u64,
        fence: bool,
    ) -> Self {
        let queues = vec![QpProgress { goal, ..QpProgress::default() }; plan.qps as usize];
        let (depth, reads_back) = (plan.depth.into(), plan.reads_back());
        let windows = vec![ReorderWindow::new(plan.depth); plan.qps as usize];
        Self { checks, outgoing, queues, windows, depth, reads_back, fence, completed: 0 }
    }

    /// The slot that a write is read back into. Of the `2 * depth` slots, the one `depth` further on is free.
    fn read_back_slot(&self, message: u64) -> u64 {
        message + self.depth
    }

    /// Reads the oldest unchecked write back, once that has completed. An adapter that places data out of
    /// order lets a read overtake a write, unless the read is fenced. Fenced reads run one at a time.
    fn read_back(&mut self, qp_index: usize, qp: &mut QueuePair) -> Result<(), Fault> {
        let QpProgress { written, completed: message, reading, .. } = self.queues[qp_index];
        if !reading && message < written {
            let buffer = &self.outgoing.buffer;
            let source = self.outgoing.target.offset(buffer.layout.offset(qp_index, message) as u64);
            let read = SendRequest::read(buffer.slot(qp_index, self.read_back_slot(message))?, source);
            let read = if self.fence { read.fenced() } else { read };
            qp.post_send(&read.signalled(WrId::send(qp_index, message | READ_BACK)))?;
            self.queues[qp_index].reading = true;
        }
        Ok(())
    }

    /// Checks what was read back. Returns false if the message is to be read again, which only the slot's
    /// old bytes earn, and only once: a second read would hide any other damage that the first one met.
    fn check_read_back(&mut self, qp_index: usize, message: u64) -> Result<bool, Fault> {
        let (buffer, slot) = (&self.outgoing.buffer, (qp_index, self.read_back_slot(message)));
        let pattern = |message| Pattern::new(self.checks.seed, self.checks.role, qp_index, message);
        let queue = &mut self.queues[qp_index];
        queue.reading = false;
        let is_second_try = std::mem::take(&mut queue.found_old);
        let Err(fault) = buffer.check(slot, buffer.layout.size, pattern(message), message) else {
            return Ok(true);
        };
        let old = message.checked_sub(buffer.layout.slots as u64).map(pattern);
        if is_second_try || !buffer.is_partly_old(slot, pattern(message), old)? {
            return Err(fault);
        }
        queue.found_old = true;
        std::thread::sleep(PLACEMENT_WAIT);
        Ok(false)
    }
}

impl SendSource for Verifier<'_> {
    fn refill(&mut self, index: usize, qp: &mut QueuePair) -> Result<(), Fault> {
        self.read_back(index, qp)?;
        let QpProgress { posted, completed, goal, .. } = self.queues[index];
        for message in posted..goal.min(completed + self.depth) {
            self.checks.prepare(self.outgoing, index, message)?;
            let request = self.checks.request(self.outgoing, index, message)?;
            qp.post_send(&request.signalled(WrId::send(index, message)))?;
            self.queues[index].posted += 1;
        }
        Ok(())
    }

    fn complete(&mut self, id: WrId) -> Result<(), Fault> {
        let (qp_index, message) = (id.qp_index(), id.message() & !READ_BACK);
        if id.message() & READ_BACK != 0 {
            let passed = u64::from(self.check_read_back(qp_index, message)?);
            self.queues[qp_index].completed += passed;
            self.completed += passed;
            return Ok(());
        } else if !self.windows[qp_index].insert(message) {
            return Err(Fault::WrongData { message, offset: 0 });
        }
        while let Some(message) = self.windows[qp_index].pop() {
            if self.reads_back {
                self.queues[qp_index].written += 1;
                continue;
            } else if self.outgoing.op.fetches() {
                self.checks.check_answer(self.outgoing, qp_index, message)?;
            }
            self.queues[qp_index].completed += 1;
            self.completed += 1;
        }
        Ok(())
    }

    fn completed(&self) -> u64 {
        self.completed
    }

    fn completed_on(&self, qp_index: usize) -> u64 {
        self.queues[qp_index].completed
    }

    fn wind_down(&mut self) -> u64 {
        self.queues.iter_mut().for_each(|queue| queue.goal = queue.posted);
        self.queues.iter().map(|queue| queue.goal).sum()
    }
}
