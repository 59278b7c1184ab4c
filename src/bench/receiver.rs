//! `Receiver`: the target of the peer's operations, which keeps receives posted and checks their payloads.

use super::buffers::Buffer;
use super::endpoint::{Endpoint, WrId};
use super::pattern::Pattern;
use super::reorder::ReorderWindow;
use crate::model::{Fault, Op, Plan, Role, Service};
use rdmakit_verbs::{Completion, QueuePair, SharedReceiveQueue, Slice};

pub(super) struct Receiver {
    pub(super) buffer: Buffer,
    /// Messages received over all queue pairs.
    pub(super) total: u64,
    /// For each queue pair, how many receives have been used up and are done with.
    retired: Vec<u64>,
    op: Op,
    depth: u64,
    /// How many receives are posted with one call.
    list: u64,
    /// Whether a receive names a buffer. Only a send fills one, but EFA ignores a receive that has none.
    needs_buffers: bool,
    verify: Option<u64>,
    /// For each queue pair of a checked run on SRD, the messages that have overtaken an earlier one.
    windows: Vec<ReorderWindow>,
    peer: Role,
    shared: Option<SharedReceiveQueue>,
}

impl Receiver {
    pub(super) fn new(
        plan: &Plan,
        role: Role,
        mut buffer: Buffer,
        endpoint: &mut Endpoint,
    ) -> Result<Self, Fault> {
        let (qps, shared) = (&mut endpoint.qps, endpoint.shared_receives.take());
        let queues = if shared.is_some() { 1 } else { qps.len() };
        if let (Op::Read, Some(seed)) = (plan.op, plan.verify) {
            for qp_index in 0..qps.len() {
                let pattern = Pattern::new(seed, role, qp_index, 0);
                buffer.fill((qp_index, 0), buffer.layout.area_len(), pattern)?;
            }
        }
        let depth = if plan.op.is_two_sided() { plan.recv_depth.into() } else { 0 };
        let numbered = if plan.numbers_messages() { qps.len() } else { 0 };
        let mut receiver = Self {
            buffer,
            total: 0,
            retired: vec![0; qps.len()],
            op: plan.op,
            depth,
            list: plan.features.recv_list.unwrap_or(1).into(),
            needs_buffers: plan.op == Op::Send || plan.features.service == Service::Srd,
            verify: plan.verify,
            windows: vec![ReorderWindow::new(plan.depth); numbered],
            peer: role.peer(),
            shared,
        };
        for (qp_index, qp) in qps.iter_mut().enumerate().take(queues) {
            (0..depth).try_for_each(|number| receiver.post(qp, qp_index, number))?;
        }
        Ok(receiver)
    }

    /// Posts a queue pair's receive of this `number`, which decides its slot.
    #[inline(always)]
    pub(super) fn post(&mut self, qp: &mut QueuePair, qp_index: usize, number: u64) -> Result<(), Fault> {
        let (id, buffer) = receive(&self.buffer, self.needs_buffers, qp_index, number)?;
        Ok(match &mut self.shared {
            Some(shared) => shared.post_recv(id, buffer),
            None => qp.post_recv(id, buffer),
        }?)
    }

    /// Replaces a receive that is done with, at once or when there is a whole list of them.
    #[inline(always)]
    fn retire(&mut self, qp: &mut QueuePair, qp_index: usize) -> Result<(), Fault> {
        self.retired[qp_index] += 1;
        let end = self.retired[qp_index] + self.depth;
        if self.list == 1 {
            return self.post(qp, qp_index, end - 1);
        } else if !self.retired[qp_index].is_multiple_of(self.list) {
            return Ok(());
        }
        let one = |number| receive(&self.buffer, self.needs_buffers, qp_index, number);
        let list = (end - self.list..end).map(one).collect::<Result<Vec<_>, _>>()?;
        Ok(match &mut self.shared {
            Some(shared) => shared.post_recv_list(&list),
            None => qp.post_recv_list(&list),
        }?)
    }

    /// Counts and checks a received message, and posts its receive again.
    ///
    /// A checked run has fewer receives than slots. So not even a write, which needs a receive only for its
    /// last packet, can overwrite the slot before this returns. Where messages overtake each other, that
    /// holds because a receive is replaced only once all earlier messages have been checked too.
    #[inline(always)]
    pub(super) fn complete(&mut self, completion: &Completion, qps: &mut [QueuePair]) -> Result<(), Fault> {
        let qp_index = WrId::of(completion).qp_index();
        self.total += 1;
        let Some(seed) = self.verify else { return self.retire(&mut qps[qp_index], qp_index) };
        self.check(completion, seed)?;
        if self.windows.is_empty() {
            return self.retire(&mut qps[qp_index], qp_index);
        }
        while self.windows[qp_index].pop().is_some() {
            self.retire(&mut qps[qp_index], qp_index)?;
        }
        Ok(())
    }

    fn check(&mut self, completion: &Completion, seed: u64) -> Result<(), Fault> {
        let (id, immediate) = (WrId::of(completion), completion.immediate());
        let (qp_index, size) = (id.qp_index(), self.buffer.layout.size);
        let next = self.retired[qp_index];
        let (message, is_expected) = match (self.windows.get_mut(qp_index), immediate) {
            (Some(window), Some(low)) => (window.widen(low), window.insert(window.widen(low))),
            (Some(_), None) => (next, false),
            (None, _) => (next, immediate == (self.op == Op::WriteImm).then_some(next as u32)),
        };
        let len = completion.received_bytes().unwrap_or(0) as usize;
        if len != size || !is_expected {
            return Err(Fault::WrongData { message, offset: len.min(size) as u64 });
        }
        let slot = (qp_index, if self.op == Op::Send { id.message() } else { message });
        self.buffer.check(slot, len, Pattern::new(seed, self.peer, qp_index, message), message)
    }
}

/// The id and the buffer of a queue pair's receive of this `number`.
#[inline(always)]
fn receive(buffer: &Buffer, fills: bool, qp_index: usize, number: u64) -> Result<(u64, Slice<'_>), Fault> {
    let slice = if fills { buffer.receive_slot(qp_index, number)? } else { Slice::EMPTY };
    Ok((WrId::receive(qp_index, number), slice))
}
