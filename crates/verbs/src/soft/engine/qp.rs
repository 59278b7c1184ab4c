//! A queue pair: its two halves, and the states that they go through together.

use super::link::{Link, Shared};
use super::regions::Domain;
use super::requester::{Requester, Turn};
use super::responder::{Refusal, Responder};
use crate::request::{Sge, Work};
use crate::soft::outbox::Outbox;
use crate::soft::wire::{Nak, Packet};
use crate::{Access, AsyncEvent, Connection, Error, QpCapacity, QpNumber, Result, Status};
use std::time::Instant;

/// What is fixed when a queue pair is made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Identity {
    pub(crate) number: QpNumber,
    pub(crate) domain: Domain,
    pub(crate) send_cq: u32,
    pub(crate) recv_cq: u32,
    pub(crate) remote_access: Access,
}

pub(super) struct Qp {
    pub(super) id: Identity,
    /// `None` until it is connected.
    pub(super) link: Option<Link>,
    failed: bool,
    pub(super) requester: Requester,
    pub(super) responder: Responder,
    /// A failure that no completion tells of.
    pub(super) event: Option<AsyncEvent>,
    /// Whether each half is in the engine's queue for a turn at sending.
    pub(super) requester_queued: bool,
    pub(super) responder_queued: bool,
}

impl Qp {
    pub(super) fn new(id: Identity, capacity: QpCapacity) -> Self {
        Self {
            id,
            link: None,
            failed: false,
            requester: Requester::new(capacity.send_depth, capacity.max_inline),
            responder: Responder::new(capacity.recv_depth),
            event: None,
            requester_queued: false,
            responder_queued: false,
        }
    }

    pub(super) fn connect(&mut self, link: Link, connection: &Connection) -> Result<()> {
        if self.link.is_some() || self.failed {
            return Err(Error::errno("moving the queue pair to RTR", libc::EINVAL));
        }
        self.requester.start(connection.local_psn);
        self.responder.start(connection.remote_psn);
        self.link = Some(link);
        Ok(())
    }

    /// Requests are taken in the error state too, and complete as flushed.
    pub(super) fn post_send(&mut self, work: &Work, inline: &[u8], shared: &mut Shared) -> Result<()> {
        if self.link.is_none() && !self.failed {
            return Err(Error::errno("posting before RTS", libc::EINVAL));
        }
        if self.requester.is_full() {
            return Err(Error::QueueFull { posted: 0 });
        }
        self.requester.post(work, self.link.as_ref().map_or(1, |link| link.packets(work.local.len)), inline);
        if self.failed {
            self.flush(shared);
        }
        Ok(())
    }

    pub(super) fn post_recv(&mut self, id: u64, buffer: Sge, shared: &mut Shared) -> Result<()> {
        if !self.responder.post(id, buffer) {
            return Err(Error::QueueFull { posted: 0 });
        }
        if self.failed {
            self.flush(shared);
        }
        Ok(())
    }

    pub(super) fn handle(&mut self, now: Instant, packet: &Packet<'_>, shared: &mut Shared) {
        let (Some(link), false) = (&self.link, self.failed) else { return };
        if packet.body.is_request() {
            if let Err(refusal) = self.responder.handle(packet, (&self.id, link), shared) {
                self.responder_failed(refusal, shared);
            }
        } else if let Err(status) = self.requester.handle(now, packet, (&self.id, link), shared) {
            self.requester_failed(status, shared);
        }
    }

    pub(super) fn handle_timeout(&mut self, now: Instant, shared: &mut Shared) {
        if let Some(Err(status)) =
            self.link.as_ref().map(|link| self.requester.handle_timeout(now, link, shared))
        {
            self.requester_failed(status, shared);
        }
    }

    pub(super) fn send_requests(&mut self, now: Instant, shared: &mut Shared, outbox: &mut Outbox) -> Turn {
        let Some(link) = &self.link else { return Turn::Idle };
        self.requester.transmit(now, (&self.id, link), shared, outbox).unwrap_or_else(|status| {
            self.requester_failed(status, shared);
            Turn::Idle
        })
    }

    /// Goes on in the error state, so that the NAK which explains it still leaves.
    pub(super) fn send_replies(&mut self, shared: &mut Shared, outbox: &mut Outbox) {
        if let Some(Err(refusal)) =
            self.link.as_ref().map(|link| self.responder.transmit((&self.id, link), shared, outbox))
        {
            self.responder_failed(refusal, shared);
        }
    }

    fn requester_failed(&mut self, status: Status, shared: &mut Shared) {
        self.requester.fail(status, &self.id, shared);
        self.flush(shared);
    }

    fn responder_failed(&mut self, refusal: Refusal, shared: &mut Shared) {
        match refusal {
            Refusal::Receive(status) => self.responder.fail(status, &self.id, shared),
            Refusal::Request(Nak::RemoteAccess) => {
                self.event = Some(AsyncEvent::QpAccessError(self.id.number))
            }
            _ => self.event = Some(AsyncEvent::QpRequestError(self.id.number)),
        }
        self.flush(shared);
    }

    /// Enters the error state.
    pub(super) fn flush(&mut self, shared: &mut Shared) {
        self.failed = true;
        self.requester.fail(Status::FLUSHED, &self.id, shared);
        self.responder.fail(Status::FLUSHED, &self.id, shared);
    }
}
