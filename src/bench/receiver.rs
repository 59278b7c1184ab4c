//! The end that the peer's operations aim at: keeps receives posted, and checks what arrives.

use super::buffers::Buffer;
use super::endpoint::{Endpoint, Tag};
use super::pattern::Pattern;
use crate::model::{Fault, Op, Plan, Role};
use rdmakit_verbs::{Completion, QueuePair, SharedReceiveQueue, Slice};

pub(super) struct Receiver {
    pub(super) buffer: Buffer,
    /// Over all queue pairs.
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
            let layout = buffer.layout;
            for lane in 0..qps.len() {
                buffer.fill(layout.offset(lane, 0), layout.area_len(), Pattern::new(seed, role, lane, 0))?;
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
        for (lane, qp) in qps.iter_mut().enumerate().take(queues) {
            (0..depth).try_for_each(|message| receiver.post(qp, lane, message))?;
        }
        Ok(receiver)
    }

    #[inline]
    fn post(&mut self, qp: &mut QueuePair, lane: usize, message: u64) -> Result<(), Fault> {
        let buffer = if self.op == Op::Send { self.buffer.landing(lane, message)? } else { Slice::EMPTY };
        Ok(match &mut self.shared {
            Some(shared) => shared.post_recv(Tag::receive(lane), buffer),
            None => qp.post_recv(Tag::receive(lane), buffer),
        }?)
    }

    /// A checked run has fewer receives than slots, so not even a write, which needs a receive only
    /// for its last packet, can reach this message's slot before the receive is posted again.
    #[inline]
    pub(super) fn complete(&mut self, completion: &Completion, qps: &mut [QueuePair]) -> Result<(), Fault> {
        let lane = Tag::of(completion).lane();
        let message = self.received[lane];
        if let Some(seed) = self.verify {
            let layout = self.buffer.layout;
            let len = completion.received_bytes().unwrap_or(0) as usize;
            if len != layout.size
                || completion.immediate() != (self.op == Op::WriteImm).then_some(message as u32)
            {
                return Err(Fault::WrongData { message, offset: len.min(layout.size) as u64 });
            }
            self.buffer.check(
                layout.offset(lane, message),
                len,
                Pattern::new(seed, self.peer, lane, message),
                message,
            )?;
        }
        self.received[lane] += 1;
        self.total += 1;
        self.post(&mut qps[lane], lane, message + self.depth)
    }
}
