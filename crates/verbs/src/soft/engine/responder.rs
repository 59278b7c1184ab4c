//! The responder: the half of a soft queue pair that carries out the peer's requests, strictly in order.

use super::completions::{Entry, Frees};
use super::qp::QpIdentity;
use super::qp_params::{QpParams, Shared};
use super::replies::{Replies, Reply};
use crate::request::{Atomic, Sge};
use crate::soft::outbox::Outbox;
use crate::soft::wire::{Body, Nak, Packet, Position, Range, Syndrome};
use crate::{Access, Completion, CompletionKind, Psn, RemoteAddress, Status};
use std::collections::VecDeque;

/// Why a request was not carried out.
#[derive(Clone, Copy, Debug)]
pub(super) enum Refusal {
    /// No receive is posted. The peer will try again.
    NotReady,
    /// The request is at fault, and the connection ends.
    Request(Nak),
    /// The oldest receive cannot take the message, and the connection ends.
    Receive(Status),
}

const INVALID: Refusal = Refusal::Request(Nak::InvalidRequest);
const FORBIDDEN: Refusal = Refusal::Request(Nak::RemoteAccess);

/// A message of which some packets have arrived.
#[derive(Clone, Copy)]
enum Inbound {
    /// A send, which fills the oldest receive.
    Send {
        received: u32,
    },
    Write {
        range: Range,
        received: u32,
    },
}

pub(super) struct Responder {
    expected: Psn,
    msn: u32,
    /// A NAK for `expected` has been queued. Later packets are dropped silently until that one arrives.
    refused: bool,
    inbound: Option<Inbound>,
    receives: VecDeque<(u64, Sge)>,
    /// Receives that are posted, or completed and not yet polled.
    slots_used: u32,
    depth: u32,
    /// The results of the latest atomics, since one that is repeated must not be carried out again.
    atomic_results: VecDeque<(Psn, u64)>,
    replies: Replies,
}

impl Responder {
    pub(super) fn new(depth: u32) -> Self {
        Self {
            expected: Psn::new(0),
            msn: 0,
            refused: false,
            inbound: None,
            receives: VecDeque::with_capacity(depth as usize),
            slots_used: 0,
            depth,
            atomic_results: VecDeque::new(),
            replies: Replies::default(),
        }
    }

    pub(super) fn start(&mut self, first_psn: Psn) {
        self.expected = first_psn;
    }

    /// Queues a receive, and returns whether there was room.
    pub(super) fn post(&mut self, id: u64, buffer: Sge) -> bool {
        let room = self.slots_used < self.depth;
        if room {
            self.slots_used += 1;
            self.receives.push_back((id, buffer));
        }
        room
    }

    pub(super) fn free_slot(&mut self) {
        self.slots_used -= 1;
    }

    pub(super) fn has_replies(&self) -> bool {
        !self.replies.is_empty()
    }

    /// Sends the queued replies. An error ends the connection, and its NAK is already queued.
    pub(super) fn transmit(
        &mut self,
        on: (&QpIdentity, &QpParams),
        shared: &mut Shared,
        outbox: &mut Outbox,
    ) -> Result<(), Refusal> {
        self.replies.transmit(self.msn, on, shared, outbox).map_err(Refusal::Request)
    }

    /// Handles a request packet. An error ends the connection, and its NAK is already queued.
    pub(super) fn handle(
        &mut self,
        packet: &Packet<'_>,
        on: (&QpIdentity, &QpParams),
        shared: &mut Shared,
    ) -> Result<(), Refusal> {
        match packet.psn.since(self.expected) {
            ..0 => {
                shared.counters.duplicate_request += 1;
                self.repeat(packet, on, shared);
                return Ok(());
            }
            1.. => {
                if !std::mem::replace(&mut self.refused, true) {
                    shared.counters.out_of_seq_request += 1;
                    self.replies.acknowledge(self.expected, Syndrome::Nak(Nak::Sequence));
                }
                return Ok(());
            }
            0 => {}
        }
        let outcome = self.execute(packet, on, shared);
        self.refused = outcome.is_err();
        let nak = match outcome {
            Ok(packets) => {
                self.expected = self.expected.plus(packets);
                self.msn = self.msn.wrapping_add(self.inbound.is_none().into());
                // A message's end is acknowledged unasked too, so that no requester waits for its timer.
                let wanted = packet.ack_request || self.inbound.is_none();
                if wanted && matches!(packet.body, Body::Send { .. } | Body::Write { .. }) {
                    self.replies.acknowledge(packet.psn, Syndrome::Ack);
                }
                return Ok(());
            }
            Err(Refusal::NotReady) => {
                shared.counters.send_rnr_err += 1;
                self.replies.acknowledge(packet.psn, Syndrome::NotReady(on.1.min_rnr_timer));
                return Ok(());
            }
            Err(Refusal::Request(nak)) => nak,
            Err(Refusal::Receive(Status::LOCAL_LENGTH)) => Nak::InvalidRequest,
            Err(Refusal::Receive(_)) => Nak::RemoteOperation,
        };
        self.replies.acknowledge(packet.psn, Syndrome::Nak(nak));
        outcome.map(drop)
    }

    /// Carries out a request packet, and returns how many PSNs it takes.
    fn execute(
        &mut self,
        packet: &Packet<'_>,
        (id, params): (&QpIdentity, &QpParams),
        shared: &mut Shared,
    ) -> Result<u64, Refusal> {
        let fits = |last: bool| {
            packet.payload.len() == params.mtu as usize || last && packet.payload.len() < params.mtu as usize
        };
        let can_fetch = self.inbound.is_none() && self.replies.fetches() < params.responder_resources;
        match (packet.body, self.inbound) {
            (Body::Send { position: Position { first: true, last }, immediate }, None) if fits(last) => {
                self.send(packet, 0, (last, immediate), id, shared)?;
            }
            (
                Body::Send { position: Position { first: false, last }, immediate },
                Some(Inbound::Send { received }),
            ) if fits(last) => {
                self.send(packet, received, (last, immediate), id, shared)?;
            }
            (Body::Write { range: Some(range), last, immediate }, None) if fits(last) => {
                permit(range, Access::REMOTE_WRITE, id, shared)?;
                self.write(packet, (range, 0), (last, immediate), id, shared)?;
            }
            (Body::Write { range: None, last, immediate }, Some(Inbound::Write { range, received }))
                if fits(last) =>
            {
                self.write(packet, (range, received), (last, immediate), id, shared)?;
            }
            (Body::Read(range), _) if can_fetch => {
                permit(range, Access::REMOTE_READ, id, shared)?;
                self.replies.push(packet.psn, Reply::Read { rest: range, first: true }, false);
                return Ok(params.packets(range.len));
            }
            (Body::Atomic(target, atomic), _) if can_fetch && target.address % 8 == 0 => {
                let original = apply(target, atomic, id, shared)?;
                if self.atomic_results.len() >= params.responder_resources.max(super::MAX_READS.into()) {
                    self.atomic_results.pop_front();
                }
                self.atomic_results.push_back((packet.psn, original));
                self.replies.push(packet.psn, Reply::Atomic { original }, false);
            }
            _ => return Err(INVALID),
        }
        Ok(1)
    }

    fn send(
        &mut self,
        packet: &Packet<'_>,
        offset: u32,
        (last, immediate): (bool, Option<u32>),
        id: &QpIdentity,
        shared: &mut Shared,
    ) -> Result<(), Refusal> {
        let &(_, buffer) = self.receives.front().ok_or(Refusal::NotReady)?;
        let len = packet.payload.len() as u32;
        let received = offset
            .checked_add(len)
            .filter(|&end| end <= buffer.len)
            .ok_or(Refusal::Receive(Status::LOCAL_LENGTH))?;
        let place = Sge { address: buffer.address.wrapping_add(offset.into()), len, key: buffer.key };
        let place = shared.regions.bytes_mut(id.domain, place, Access::LOCAL_WRITE);
        place.ok_or(Refusal::Receive(Status::LOCAL_PROTECTION))?.copy_from_slice(packet.payload);
        self.inbound = (!last).then_some(Inbound::Send { received });
        if last {
            let done =
                |wr_id| Completion::new(wr_id, id.number, CompletionKind::Receive, received, immediate);
            self.complete(done, packet.solicited, id, shared);
        }
        Ok(())
    }

    fn write(
        &mut self,
        packet: &Packet<'_>,
        (range, offset): (Range, u32),
        (last, immediate): (bool, Option<u32>),
        id: &QpIdentity,
        shared: &mut Shared,
    ) -> Result<(), Refusal> {
        let len = packet.payload.len() as u32;
        let received = offset
            .checked_add(len)
            .filter(|&end| end <= range.len && last == (end == range.len))
            .ok_or(INVALID)?;
        if immediate.is_some() && self.receives.is_empty() {
            return Err(Refusal::NotReady);
        }
        // Checked for each packet, since the region may have gone since the first.
        let place = Range { start: range.start.offset(offset.into()), len };
        shared
            .regions
            .bytes_mut(id.domain, place.into(), Access::REMOTE_WRITE)
            .ok_or(FORBIDDEN)?
            .copy_from_slice(packet.payload);
        self.inbound = (!last).then_some(Inbound::Write { range, received });
        if immediate.is_some() {
            let done =
                |wr_id| Completion::new(wr_id, id.number, CompletionKind::ReceiveWrite, range.len, immediate);
            self.complete(done, packet.solicited, id, shared);
        }
        Ok(())
    }

    /// Answers again a request that was carried out before. One that makes no sense is dropped, as the
    /// specification demands, since it may be a stray from an earlier connection.
    fn repeat(&mut self, packet: &Packet<'_>, (id, params): (&QpIdentity, &QpParams), shared: &Shared) {
        match packet.body {
            Body::Read(range) => {
                let behind = self.expected.since(packet.psn).unsigned_abs();
                if params.packets(range.len) <= behind.into()
                    && permit(range, Access::REMOTE_READ, id, shared).is_ok()
                {
                    self.replies.push(packet.psn, Reply::Read { rest: range, first: true }, true);
                }
            }
            Body::Atomic(..) => {
                if let Some(&(psn, original)) =
                    self.atomic_results.iter().rfind(|(psn, _)| *psn == packet.psn)
                {
                    self.replies.push(psn, Reply::Atomic { original }, true);
                }
            }
            _ if packet.ack_request => self.replies.acknowledge(self.expected.previous(), Syndrome::Ack),
            _ => {}
        }
    }

    fn complete(
        &mut self,
        completion: impl FnOnce(u64) -> Completion,
        solicited: bool,
        id: &QpIdentity,
        shared: &mut Shared,
    ) {
        if let Some((wr_id, _)) = self.receives.pop_front() {
            shared
                .cqs
                .push(id.recv_cq, Entry { completion: completion(wr_id), frees: Frees::Receive, solicited });
        }
    }

    /// Completes the oldest receive with `status`, and the rest as flushed.
    pub(super) fn fail(&mut self, mut status: Status, id: &QpIdentity, shared: &mut Shared) {
        self.inbound = None;
        while !self.receives.is_empty() {
            self.complete(|wr_id| Completion::failed(wr_id, id.number, status), false, id, shared);
            status = Status::FLUSHED;
        }
    }
}

impl From<Range> for Sge {
    fn from(range: Range) -> Self {
        Self { address: range.start.address, len: range.len, key: range.start.key.0 }
    }
}

/// Checks the whole of a request against the queue pair's rights and the region's, before a byte is touched.
fn permit(range: Range, needed: Access, id: &QpIdentity, shared: &Shared) -> Result<(), Refusal> {
    if !(id.remote_access | Access::LOCAL_WRITE).allows(needed) || range.len > super::MAX_MESSAGE {
        return Err(INVALID);
    }
    shared.regions.bytes(id.domain, range.into(), needed).map(drop).ok_or(FORBIDDEN)
}

fn apply(
    target: RemoteAddress,
    atomic: Atomic,
    id: &QpIdentity,
    shared: &mut Shared,
) -> Result<u64, Refusal> {
    let range = Range { start: target, len: 8 };
    permit(range, Access::REMOTE_ATOMIC, id, shared)?;
    let bytes = shared.regions.bytes_mut(id.domain, range.into(), Access::REMOTE_ATOMIC);
    let bytes = bytes.and_then(|bytes| bytes.first_chunk_mut()).ok_or(FORBIDDEN)?;
    let original = u64::from_ne_bytes(*bytes);
    *bytes = match atomic {
        Atomic::FetchAdd { add } => original.wrapping_add(add),
        Atomic::CompareSwap { compare, swap } if original == compare => swap,
        Atomic::CompareSwap { .. } => original,
    }
    .to_ne_bytes();
    Ok(original)
}
