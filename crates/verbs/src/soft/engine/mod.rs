//! The reliable-connection protocol for a whole device, with no I/O.
//!
//! The owner feeds it datagrams and the time (`handle_datagram`, `handle_timeout`), has it fill an
//! [`Outbox`] (`transmit`), and calls again by [`Engine::deadline`]. Time never runs backwards.

mod completions;
mod counters;
#[cfg(feature = "internal-unstable")]
pub mod embedded;
mod qp;
mod qp_params;
mod regions;
mod replies;
mod requester;
mod responder;
mod table;
#[cfg(test)]
mod tests;
mod window;

pub(crate) use qp::QpIdentity;
pub(crate) use regions::Domain;
pub(crate) use table::CAPACITY as MAX_OBJECTS;

use super::outbox::{MAX_SEGMENTS, Outbox};
use super::wire::Packet;
use super::wire::icrc::{self, Flow};
use crate::connection::FIRST_SOURCE_PORT;
use crate::request::{Sge, Work};
use crate::{AsyncEvent, Completion, Connection, Error, QpCapacity, QpNumber, Result};
use completions::{Cqs, Frees};
use qp::Qp;
use qp_params::{QpParams, Shared};
use requester::Turn;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Instant;
use table::Table;

/// The most reads and atomics outstanding on one queue pair, in either role.
pub(crate) const MAX_READS: u8 = 16;
/// At the smallest MTU this takes a quarter of all PSNs, so a retransmission is distinct from a new request.
pub(crate) const MAX_MESSAGE: u32 = 1 << 30;

pub(crate) struct Engine {
    local: SocketAddr,
    receive_buffer: u32,
    pub(crate) shared: Shared,
    qps: Table<Qp>,
    schedule: Schedule,
}

/// Which queue pairs need attention, so that nothing has to look at all of them for each packet.
#[derive(Default)]
struct Schedule {
    requesters: VecDeque<u32>,
    responders: VecDeque<u32>,
    /// The first requester in line found the window full.
    blocked: bool,
    /// No timer is due before this. It may be too early, since it is not updated when a timer is postponed.
    earliest: Option<Instant>,
}

impl Schedule {
    fn update(&mut self, qp: &mut Qp) {
        if qp.requester.has_work() && !std::mem::replace(&mut qp.requester_queued, true) {
            self.requesters.push_back(qp.id.number.get());
        }
        if qp.responder.has_replies() && !std::mem::replace(&mut qp.responder_queued, true) {
            self.responders.push_back(qp.id.number.get());
        }
        self.note_deadline(qp);
        self.blocked = false;
    }

    fn note_deadline(&mut self, qp: &Qp) {
        if let Some(deadline) = qp.requester.deadline() {
            self.earliest = Some(self.earliest.map_or(deadline, |earliest| earliest.min(deadline)));
        }
    }
}

impl Engine {
    pub(crate) fn new(local: SocketAddr, receive_buffer: u32) -> Self {
        Self {
            local,
            receive_buffer,
            shared: Shared::default(),
            qps: Table::default(),
            schedule: Schedule::default(),
        }
    }

    /// The engine chooses the number; the one in `id` is ignored.
    pub(crate) fn create_qp(&mut self, id: QpIdentity, capacity: QpCapacity) -> Option<QpNumber> {
        self.qps
            .insert(|number| Qp::new(QpIdentity { number: QpNumber::new(number), ..id }, capacity))
            .map(QpNumber::new)
    }

    /// Also removes the queue pair's waiting completions, since its number may be used again.
    pub(crate) fn destroy_qp(&mut self, number: QpNumber) {
        let Some(mut qp) = self.qps.remove(number.get()) else { return };
        qp.requester.abandon(&mut self.shared);
        self.schedule.blocked = false;
        for cq in [qp.id.send_cq, qp.id.recv_cq] {
            if let Some(cq) = self.shared.cqs.get_mut(cq) {
                cq.entries.retain(|entry| entry.completion.qp() != number);
            }
        }
    }

    fn with_qp(
        &mut self,
        number: QpNumber,
        act: impl FnOnce(&mut Qp, &mut Shared) -> Result<()>,
    ) -> Result<()> {
        let qp = self.qps.get_mut(number.get()).ok_or(Error::Invalid("no such queue pair"))?;
        let outcome = act(qp, &mut self.shared);
        self.schedule.update(qp);
        outcome
    }

    pub(crate) fn connect(&mut self, number: QpNumber, connection: &Connection) -> Result<()> {
        let params = QpParams::new(self.local, self.receive_buffer, connection)?;
        self.with_qp(number, |qp, _| qp.connect(params, connection))
    }

    /// Has a connected queue pair send from another UDP port than the device's own.
    pub(crate) fn set_source_port(&mut self, number: QpNumber, port: Option<u16>) {
        if let Some(params) = self.qps.get_mut(number.get()).and_then(|qp| qp.params.as_mut()) {
            params.to.source_port = port;
        }
    }

    pub(crate) fn flush(&mut self, number: QpNumber) -> Result<()> {
        self.with_qp(number, |qp, shared| {
            qp.flush(shared);
            Ok(())
        })
    }

    /// `work` has passed its `check`, and `inline` is its payload if it is an inline request.
    pub(crate) fn post_send(&mut self, number: QpNumber, work: &Work, inline: &[u8]) -> Result<()> {
        crate::error::require(work.local.len <= MAX_MESSAGE, "a longer message than the port allows")?;
        self.with_qp(number, |qp, shared| qp.post_send(work, inline, shared))
    }

    pub(crate) fn post_recv(&mut self, number: QpNumber, id: u64, buffer: Sge) -> Result<()> {
        self.with_qp(number, |qp, shared| qp.post_recv(id, buffer, shared))
    }

    pub(crate) fn poll_cq(&mut self, id: u32, out: &mut [Completion]) -> Result<usize> {
        let cq = self.shared.cqs.get_mut(id).filter(|cq| !cq.overrun);
        let cq = cq.ok_or_else(|| Error::errno("polling the completion queue", libc::EOVERFLOW))?;
        let count = out.len().min(cq.entries.len());
        for (place, entry) in out.iter_mut().zip(cq.entries.drain(..count)) {
            *place = entry.completion;
            match (self.qps.get_mut(entry.completion.qp().get()), entry.frees) {
                (Some(qp), Frees::SendsUpTo(count)) => qp.requester.free_up_to(count),
                (Some(qp), Frees::Receive) => qp.responder.free_slot(),
                (None, _) => {}
            }
        }
        Ok(count)
    }

    pub(crate) fn poll_event(&mut self) -> Option<AsyncEvent> {
        if self.shared.cqs.overruns > 0 {
            self.shared.cqs.overruns -= 1;
            return Some(AsyncEvent::CqError);
        }
        self.qps.values_mut().find_map(|qp| qp.event.take())
    }

    /// `id_guess` is the IPv4 identification that the datagram most likely had.
    pub(crate) fn handle_datagram(&mut self, now: Instant, from: SocketAddr, id_guess: u16, datagram: &[u8]) {
        let counters = &mut self.shared.counters;
        let Some(id) = icrc::verify(&Flow { from, to: self.local }, id_guess, datagram) else {
            return counters.icrc_errors += 1;
        };
        let Ok(packet) = Packet::parse(datagram) else { return counters.malformed_pkts += 1 };
        // A soft peer sends from the port that it listens on, or from one that a flow label gives.
        let is_peer = |params: &QpParams| {
            let is_soft_port = from.port() >= FIRST_SOURCE_PORT || params.to.address.port() == from.port();
            params.to.address.ip() == from.ip() && (!params.peer_is_soft || is_soft_port)
        };
        let Some(qp) =
            self.qps.get_mut(packet.dest_qp.get()).filter(|qp| qp.params.as_ref().is_some_and(is_peer))
        else {
            return counters.stray_pkts += 1;
        };
        // Solving for any identification would leave only 16 bits of the check.
        if id >= MAX_SEGMENTS && qp.params.as_ref().is_some_and(|params| params.peer_is_soft) {
            return counters.icrc_errors += 1;
        }
        counters.rcvd_pkts += 1;
        qp.handle(now, &packet, &mut self.shared);
        self.schedule.update(qp);
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.schedule.earliest
    }

    pub(crate) fn handle_timeout(&mut self, now: Instant) {
        if self.schedule.earliest.take_if(|earliest| *earliest <= now).is_some() {
            for qp in self.qps.values_mut() {
                qp.handle_timeout(now, &mut self.shared);
                self.schedule.update(qp);
            }
        }
    }

    pub(crate) fn wants_to_transmit(&self) -> bool {
        !self.schedule.responders.is_empty() || !self.schedule.requesters.is_empty() && !self.schedule.blocked
    }

    /// Lets the waiting requesters and responders send in turn, until none has more or the outbox is full.
    ///
    /// Requests go before replies, so that an acknowledgement can be the short last segment of their batch.
    pub(crate) fn transmit(&mut self, now: Instant, outbox: &mut Outbox) {
        while self.wants_to_transmit() && !outbox.is_full() {
            self.requester_turn(now, outbox);
            let Some(qp) = self.schedule.responders.pop_front().and_then(|number| self.qps.get_mut(number))
            else {
                continue;
            };
            qp.responder_queued = false;
            qp.send_replies(&mut self.shared, outbox);
            self.schedule.update(qp);
        }
    }

    fn requester_turn(&mut self, now: Instant, outbox: &mut Outbox) {
        let schedule = &mut self.schedule;
        let Some(number) = schedule.requesters.pop_front() else { return };
        let Some(qp) = self.qps.get_mut(number) else { return };
        let before = self.shared.in_flight;
        match qp.send_requests(now, &mut self.shared, outbox) {
            Turn::Idle => qp.requester_queued = false,
            // A requester that sent nothing keeps its place, or small messages could starve large ones.
            Turn::Blocked if self.shared.in_flight == before => {
                schedule.requesters.push_front(number);
                schedule.blocked = true;
            }
            Turn::Blocked | Turn::More => schedule.requesters.push_back(number),
        }
        schedule.note_deadline(qp);
    }
}
