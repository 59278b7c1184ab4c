//! The queue of acknowledgements, read responses and atomic results that a soft responder has yet to send.

use super::qp::QpIdentity;
use super::qp_params::{QpParams, Shared};
use super::window;
use crate::soft::outbox::Outbox;
use crate::soft::wire::{Body, Nak, Position, Range, Syndrome};
use crate::{Access, Psn};
use std::collections::VecDeque;

/// The longest queue, so that a peer cannot make it grow. Further replies can be asked for again.
const MAX_QUEUED: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reply {
    Ack(Syndrome),
    /// The memory is read only as each packet leaves.
    Read {
        rest: Range,
        first: bool,
    },
    Atomic {
        original: u64,
    },
}

struct QueuedReply {
    psn: Psn,
    reply: Reply,
    /// Whether this first answers a read or an atomic, and so uses one of the responder's resources.
    counted: bool,
}

#[derive(Default)]
pub(super) struct Replies(VecDeque<QueuedReply>);

impl Replies {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn fetches(&self) -> usize {
        self.0.iter().filter(|queued| queued.counted).count()
    }

    /// Queues an ACK or a NAK. Acknowledgements are cumulative, so it replaces an ACK that is waiting.
    pub(super) fn acknowledge(&mut self, psn: Psn, syndrome: Syndrome) {
        let last_is_plain = self.0.back().is_some_and(|queued| queued.reply == Reply::Ack(Syndrome::Ack));
        if last_is_plain || self.0.len() >= MAX_QUEUED {
            self.0.pop_back();
        }
        self.0.push_back(QueuedReply { psn, reply: Reply::Ack(syndrome), counted: false });
    }

    /// Queues a response. After a `repeated` request the peer will ask again for everything from `psn` on.
    pub(super) fn push(&mut self, psn: Psn, reply: Reply, repeated: bool) {
        if repeated {
            self.0.retain(|queued| queued.psn.since(psn) < 0);
        }
        if !repeated || self.0.len() < MAX_QUEUED {
            self.0.push_back(QueuedReply { psn, reply, counted: !repeated });
        }
    }

    /// Sends about one batch. If a region has gone in the middle of a read, only its NAK remains.
    pub(super) fn transmit(
        &mut self,
        msn: u32,
        (id, params): (&QpIdentity, &QpParams),
        shared: &mut Shared,
        outbox: &mut Outbox,
    ) -> Result<(), Nak> {
        for _ in 0..window::piece(params.mtu) {
            let Some(queued) = self.0.front_mut() else { break };
            let psn = queued.psn;
            let (body, payload, done) = match &mut queued.reply {
                Reply::Ack(syndrome) => (Body::Ack { syndrome: *syndrome, msn }, &[][..], true),
                Reply::Atomic { original } => {
                    (Body::AtomicResponse { original: *original, msn }, &[][..], true)
                }
                Reply::Read { rest, first } => {
                    let part = Range { start: rest.start, len: rest.len.min(params.mtu) };
                    let Some(payload) = shared.regions.bytes(id.domain, part.into(), Access::REMOTE_READ)
                    else {
                        self.0.clear();
                        self.acknowledge(psn, Syndrome::Nak(Nak::RemoteAccess));
                        return Err(Nak::RemoteAccess);
                    };
                    *rest = Range { start: rest.start.offset(part.len.into()), len: rest.len - part.len };
                    let position = Position { first: std::mem::take(first), last: rest.len == 0 };
                    queued.psn = psn.plus(1);
                    (Body::ReadResponse { position, msn }, payload, position.last)
                }
            };
            params.send(&params.packet(psn, body, payload), outbox, &mut shared.counters);
            if done {
                self.0.pop_front();
            }
        }
        Ok(())
    }
}
