//! `Receiver`: the target of the peer's operations, which keeps receives posted and checks their payloads.

use super::buffers::Buffer;
use super::endpoint::{Endpoint, WrId};
use super::pattern::Pattern;
use crate::model::{Fault, Op, Plan, Role};
use rdmakit_verbs::{Completion, QueuePair, SharedReceiveQueue, Slice};

pub(super) struct Receiver {
    pub(super) buffer: Buffer,
    /// Messages received over all queue pairs.
    pub(super) total: u64,
    received: Vec<u64>,
    op: Op,
    depth: u64,
    verify: Option<u64>,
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
        let mut receiver = Self {
            buffer,
            total: 0,
            received: vec![0; qps.len()],
            op: plan.op,
            depth,
            verify: plan.verify,
            peer: role.peer(),
            shared,
        };
        for (qp_index, qp) in qps.iter_mut().enumerate().take(queues) {
            (0..depth).try_for_each(|message| receiver.post(qp, qp_index, message))?;
        }
        Ok(receiver)
    }

    #[inline(always)]
    fn post(&mut self, qp: &mut QueuePair, qp_index: usize, message: u64) -> Result<(), Fault> {
        let buffer =
            if self.op == Op::Send { self.buffer.receive_slot(qp_index, message)? } else { Slice::EMPTY };
        Ok(match &mut self.shared {
            Some(shared) => shared.post_recv(WrId::receive(qp_index), buffer),
            None => qp.post_recv(WrId::receive(qp_index), buffer),
        }?)
    }

    /// Counts and checks a received message, and posts its receive again.
    ///
    /// A checked run has fewer receives than slots. So not even a write, which needs a receive only for its
    /// last packet, can overwrite the slot before this returns.
    #[inline(always)]
    pub(super) fn complete(&mut self, completion: &Completion, qps: &mut [QueuePair]) -> Result<(), Fault> {
        let qp_index = WrId::of(completion).qp_index();
        let message = self.received[qp_index];
        if let Some(seed) = self.verify {
            let layout = self.buffer.layout;
            let len = completion.received_bytes().unwrap_or(0) as usize;
            if len != layout.size
                || completion.immediate() != (self.op == Op::WriteImm).then_some(message as u32)
            {
                return Err(Fault::WrongData { message, offset: len.min(layout.size) as u64 });
            }
            let pattern = Pattern::new(seed, self.peer, qp_index, message);
            self.buffer.check((qp_index, message), len, pattern, message)?;
        }
        self.received[qp_index] += 1;
        self.total += 1;
        self.post(&mut qps[qp_index], qp_index, message + self.depth)
    }
}
