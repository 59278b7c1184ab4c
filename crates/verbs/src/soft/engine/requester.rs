//! The requester: the half of a soft queue pair that sends requests, and retransmits them by go-back-N.
//!
//! Packets are counted from 0 in 64 bits, and become 24-bit PSNs only on the wire, so no comparison here has
//! to allow for the wrap. Always `acked <= next <= sent <= tail`.

use super::completions::{Entry, Frees};
use super::qp::QpIdentity;
use super::qp_params::{QpParams, Shared};
use super::window;
use crate::request::{Operation, Sge, Work};
use crate::soft::outbox::Outbox;
use crate::soft::wire::{Body, Nak, Packet, Position, Range, Syndrome};
use crate::{Access, Completion, Psn, Status};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// The RNR timer's codes, in units of 10 us (InfiniBand Architecture Specification, 9.7.5.2.8).
const RNR_DELAYS: [u32; 32] = [
    65536, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048,
    3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152,
];

/// A request that has not completed, and the packets `start..end` that it takes.
struct Request {
    work: Work,
    start: u64,
    end: u64,
}

/// A piece of a message that has been sent and not yet acknowledged.
struct SentPiece {
    end: u64,
    charge: usize,
    fetches: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Timer {
    Off,
    Ack(Instant),
    /// The peer had no receive. Nothing is sent until this time.
    NotReady(Instant),
}

/// Why a turn at sending ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    /// Nothing can be sent until a post, a response or a timer.
    Idle,
    /// The requester has sent its share, and has more.
    More,
    /// The device's window is full.
    Blocked,
}

pub(super) struct Requester {
    queue: VecDeque<Request>,
    /// The request that `next` lies in.
    cursor: usize,
    first_psn: Psn,
    acked: u64,
    next: u64,
    /// The highest that `next` has been.
    sent: u64,
    tail: u64,
    /// How many requests have ever completed, and how many of their slots a poll has freed.
    completed: u64,
    freed: u64,
    in_flight_pieces: VecDeque<SentPiece>,
    fetching: usize,
    timer: Timer,
    retries_used: u8,
    rnr_retries_used: u8,
    /// Set from a retransmission until the next progress, so that the same gap is not acted on twice.
    recovering: bool,
    depth: u64,
    max_inline: usize,
    /// `max_inline` bytes for each slot.
    inline: Vec<u8>,
}

impl Requester {
    pub(super) fn new(depth: u32, max_inline: u32) -> Self {
        Self {
            queue: VecDeque::with_capacity(depth as usize),
            cursor: 0,
            first_psn: Psn::new(0),
            acked: 0,
            next: 0,
            sent: 0,
            tail: 0,
            completed: 0,
            freed: 0,
            in_flight_pieces: VecDeque::new(),
            fetching: 0,
            timer: Timer::Off,
            retries_used: 0,
            rnr_retries_used: 0,
            recovering: false,
            depth: depth.into(),
            max_inline: max_inline as usize,
            inline: vec![0; depth as usize * max_inline as usize],
        }
    }

    pub(super) fn start(&mut self, first_psn: Psn) {
        self.first_psn = first_psn;
    }

    pub(super) fn is_full(&self) -> bool {
        self.completed + self.queue.len() as u64 - self.freed >= self.depth
    }

    pub(super) fn free_up_to(&mut self, count: u64) {
        self.freed = count;
    }

    /// Queues a request. The queue must not be full. `inline` is the payload of an inline request.
    pub(super) fn post(&mut self, work: &Work, packets: u64, inline: &[u8]) {
        let at = self.inline_offset(self.queue.len());
        self.inline[at..][..inline.len()].copy_from_slice(inline);
        self.queue.push_back(Request { work: *work, start: self.tail, end: self.tail + packets });
        self.tail += packets;
    }

    fn inline_offset(&self, index: usize) -> usize {
        ((self.completed + index as u64) % self.depth) as usize * self.max_inline
    }

    pub(super) fn has_work(&self) -> bool {
        self.next < self.tail && !matches!(self.timer, Timer::NotReady(_))
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.timer {
            Timer::Off => None,
            Timer::Ack(at) | Timer::NotReady(at) => Some(at),
        }
    }

    /// Sends about one batch. An error is the status with which the oldest request fails.
    pub(super) fn transmit(
        &mut self,
        now: Instant,
        (id, params): (&QpIdentity, &QpParams),
        shared: &mut Shared,
        outbox: &mut Outbox,
    ) -> Result<Turn, Status> {
        let piece = window::piece(params.mtu);
        let (mut packets, mut bytes) = (0, 0);
        while self.has_work() {
            if packets >= 64 || bytes >= 64 << 10 {
                return Ok(Turn::More);
            }
            let request = &self.queue[self.cursor];
            let fetches = request.work.operation.fetches();
            let behind_fence = request.work.fenced && self.next == request.start && self.fetching > 0;
            if behind_fence || fetches && self.fetching >= params.initiator_depth {
                break;
            }
            // Pieces start at fixed places, so a repeated read lies within one that the peer has seen.
            let end = request.end.min(self.next + piece - (self.next - request.start) % piece);
            let per_packet = request.work.local.len.min(params.mtu);
            // With no time-out, a lost packet would keep its share of the window for ever, and a few would
            // stop the whole device. So such a queue pair may always have one packet out.
            let is_exempt =
                params.ack_timeout.is_none() && self.in_flight_pieces.is_empty() && end == self.next + 1;
            let charge = if is_exempt { 0 } else { (end - self.next) as usize * window::charge(per_packet) };
            if !is_exempt && shared.in_flight > 0 && shared.in_flight + charge > params.window {
                return Ok(Turn::Blocked);
            }
            if self.send_piece(end, (id, params), shared, outbox).is_none() {
                // Requests complete in order, so this one fails only once it is the oldest.
                return if self.cursor == 0 { Err(Status::LOCAL_PROTECTION) } else { Ok(Turn::Idle) };
            }
            self.cursor += usize::from(end == request.end);
            packets += end - self.next;
            bytes += (end - self.next) * u64::from(per_packet);
            self.next = end;
            self.sent = self.sent.max(end);
            self.in_flight_pieces.push_back(SentPiece { end, charge, fetches });
            self.fetching += usize::from(fetches);
            shared.in_flight += charge;
            if self.timer == Timer::Off {
                self.restart_timer(now, params);
            }
        }
        Ok(Turn::Idle)
    }

    /// Sends the packets from `next` to `end`, or gives `None` if the request's memory is out of reach.
    fn send_piece(
        &self,
        end: u64,
        (id, params): (&QpIdentity, &QpParams),
        shared: &mut Shared,
        outbox: &mut Outbox,
    ) -> Option<()> {
        let request = &self.queue[self.cursor];
        let Work { operation, local, immediate, .. } = request.work;
        let offset_of =
            |packet: u64| ((packet - request.start) * u64::from(params.mtu)).min(local.len.into()) as u32;
        let data = if request.work.inline {
            &self.inline[self.inline_offset(self.cursor)..][..local.len as usize]
        } else {
            let needed = if operation.fetches() { Access::LOCAL_WRITE } else { Access::NONE };
            shared.regions.bytes(id.domain, local, needed)?
        };
        let packets_end = if operation.fetches() { self.next + 1 } else { end };
        for packet in self.next..packets_end {
            let position = Position { first: packet == request.start, last: packet + 1 == request.end };
            let immediate = immediate.filter(|_| position.last);
            let offset = offset_of(packet);
            let payload = &data[offset as usize..offset_of(packet + 1) as usize];
            let (body, payload) = match operation {
                Operation::Send => (Body::Send { position, immediate }, payload),
                Operation::Write(start) => {
                    let range = position.first.then_some(Range { start, len: local.len });
                    (Body::Write { range, last: position.last, immediate }, payload)
                }
                Operation::Read(source) => (
                    Body::Read(Range { start: source.offset(offset.into()), len: offset_of(end) - offset }),
                    &[][..],
                ),
                Operation::Atomic(target, atomic) => (Body::Atomic(target, atomic), &[][..]),
            };
            let wakes = matches!(operation, Operation::Send) || immediate.is_some();
            let packet = Packet {
                solicited: request.work.solicited && position.last && wakes,
                ack_request: packet + 1 == packets_end,
                ..params.packet(self.first_psn.plus(packet), body, payload)
            };
            params.send(&packet, outbox, &mut shared.counters);
        }
        Some(())
    }

    /// Handles an acknowledgement or a response. An error is the status with which the oldest request fails.
    pub(super) fn handle(
        &mut self,
        now: Instant,
        packet: &Packet<'_>,
        (id, params): (&QpIdentity, &QpParams),
        shared: &mut Shared,
    ) -> Result<(), Status> {
        let ahead = u64::try_from(packet.psn.since(self.first_psn.plus(self.acked)));
        let Some(number) = ahead.ok().map(|ahead| self.acked + ahead).filter(|&number| number < self.sent)
        else {
            return Ok(());
        };
        // Every answer also acknowledges all that came before, but cannot stand in for missing data.
        let covered = number + u64::from(matches!(packet.body, Body::Ack { syndrome: Syndrome::Ack, .. }));
        while self.acked < covered {
            if self.queue[0].work.operation.fetches() {
                return self.note_gap(params, shared);
            }
            self.advance(now, covered.min(self.queue[0].end), (id, params), shared);
        }
        match packet.body {
            Body::Ack { syndrome: Syndrome::NotReady(code), .. } => {
                self.wait_for_receiver(now, code, params, shared)
            }
            Body::Ack { syndrome: Syndrome::Nak(Nak::Sequence), .. } => {
                shared.counters.rcvd_seq_err += 1;
                self.note_gap(params, shared)
            }
            Body::Ack { syndrome: Syndrome::Nak(Nak::InvalidRequest), .. } => {
                Err(Status::REMOTE_INVALID_REQUEST)
            }
            Body::Ack { syndrome: Syndrome::Nak(Nak::RemoteAccess), .. } => Err(Status::REMOTE_ACCESS),
            Body::Ack { syndrome: Syndrome::Nak(Nak::RemoteOperation), .. } => Err(Status::REMOTE_OPERATION),
            Body::Ack { syndrome: Syndrome::Ack, .. } => Ok(()),
            _ => {
                self.store_response(packet, (id, params), shared)?;
                self.advance(now, number + 1, (id, params), shared);
                Ok(())
            }
        }
    }

    /// Puts the data of the packet numbered `acked` in its place.
    fn store_response(
        &self,
        packet: &Packet<'_>,
        (id, params): (&QpIdentity, &QpParams),
        shared: &mut Shared,
    ) -> Result<(), Status> {
        let Request { work, start, .. } = &self.queue[0];
        let offset = (self.acked - start) as u32 * params.mtu;
        let len = (work.local.len - offset).min(params.mtu);
        let original;
        let data = match (packet.body, work.operation) {
            (Body::ReadResponse { .. }, Operation::Read(_)) => packet.payload,
            (Body::AtomicResponse { original: value, .. }, Operation::Atomic(..)) => {
                original = value.to_ne_bytes();
                &original
            }
            _ => return Err(Status::BAD_RESPONSE),
        };
        if data.len() != len as usize {
            return Err(Status::BAD_RESPONSE);
        }
        let place = Sge { address: work.local.address + u64::from(offset), len, key: work.local.key };
        shared
            .regions
            .bytes_mut(id.domain, place, Access::LOCAL_WRITE)
            .ok_or(Status::LOCAL_PROTECTION)?
            .copy_from_slice(data);
        Ok(())
    }

    /// Marks everything before `to` as done. `to` lies within the oldest request.
    fn advance(
        &mut self,
        now: Instant,
        to: u64,
        (id, params): (&QpIdentity, &QpParams),
        shared: &mut Shared,
    ) {
        self.acked = to;
        self.next = self.next.max(to);
        (self.retries_used, self.rnr_retries_used, self.recovering) = (0, 0, false);
        while self.in_flight_pieces.front().is_some_and(|piece| piece.end <= to) {
            self.retire_piece(shared);
        }
        if to == self.queue[0].end {
            self.complete(Status::SUCCESS, id, shared);
        }
        self.restart_timer(now, params);
    }

    fn retire_piece(&mut self, shared: &mut Shared) {
        if let Some(piece) = self.in_flight_pieces.pop_front() {
            shared.in_flight -= piece.charge;
            self.fetching -= usize::from(piece.fetches);
        }
    }

    fn restart_timer(&mut self, now: Instant, params: &QpParams) {
        self.timer = params
            .ack_timeout
            .filter(|_| self.acked < self.next)
            .map_or(Timer::Off, |wait| Timer::Ack(now + wait));
    }

    fn complete(&mut self, status: Status, id: &QpIdentity, shared: &mut Shared) {
        let Some(Request { work, .. }) = self.queue.pop_front() else { return };
        self.cursor = self.cursor.saturating_sub(1);
        self.completed += 1;
        let completion = match status.is_success() {
            true if !work.signalled => return,
            true => {
                Completion::new(work.id, id.number, work.operation.completion_kind(), work.local.len, None)
            }
            false => Completion::failed(work.id, id.number, status),
        };
        shared.cqs.push(
            id.send_cq,
            Entry { completion, frees: Frees::SendsUpTo(self.completed), solicited: false },
        );
    }

    fn note_gap(&mut self, params: &QpParams, shared: &mut Shared) -> Result<(), Status> {
        if self.recovering { Ok(()) } else { self.retry(params, shared) }
    }

    fn retry(&mut self, params: &QpParams, shared: &mut Shared) -> Result<(), Status> {
        if self.retries_used >= params.retries {
            shared.counters.retry_exceeded_err += 1;
            return Err(Status::RETRY_EXCEEDED);
        }
        self.retries_used += 1;
        shared.counters.completer_retry_err += 1;
        self.go_back(shared);
        Ok(())
    }

    fn wait_for_receiver(
        &mut self,
        now: Instant,
        code: u8,
        params: &QpParams,
        shared: &mut Shared,
    ) -> Result<(), Status> {
        if matches!(self.timer, Timer::NotReady(_)) {
            return Ok(());
        }
        shared.counters.rcvd_rnr_err += 1;
        if params.rnr_retries.is_some_and(|limit| self.rnr_retries_used >= limit) {
            return Err(Status::RNR_RETRY_EXCEEDED);
        }
        self.rnr_retries_used = self.rnr_retries_used.saturating_add(1);
        // The peer answered, so the path works.
        self.retries_used = 0;
        self.go_back(shared);
        self.timer = Timer::NotReady(now + Duration::from_micros(10) * RNR_DELAYS[usize::from(code & 31)]);
        Ok(())
    }

    fn go_back(&mut self, shared: &mut Shared) {
        while !self.in_flight_pieces.is_empty() {
            self.retire_piece(shared);
        }
        (self.next, self.cursor, self.timer, self.recovering) = (self.acked, 0, Timer::Off, true);
    }

    /// Acts on the timer if it is due. An error is the status with which the oldest request fails.
    pub(super) fn handle_timeout(
        &mut self,
        now: Instant,
        params: &QpParams,
        shared: &mut Shared,
    ) -> Result<(), Status> {
        match self.timer {
            Timer::Ack(at) if at <= now => {
                shared.counters.local_ack_timeout_err += 1;
                return self.retry(params, shared);
            }
            Timer::NotReady(at) if at <= now => self.timer = Timer::Off,
            _ => {}
        }
        Ok(())
    }

    /// Stops sending, and gives back its share of the device's window.
    pub(super) fn abandon(&mut self, shared: &mut Shared) {
        (self.acked, self.sent) = (self.tail, self.tail);
        self.go_back(shared);
    }

    /// Completes the oldest request with `status`, and the rest as flushed.
    pub(super) fn fail(&mut self, status: Status, id: &QpIdentity, shared: &mut Shared) {
        self.abandon(shared);
        self.complete(status, id, shared);
        while !self.queue.is_empty() {
            self.complete(Status::FLUSHED, id, shared);
        }
    }
}
