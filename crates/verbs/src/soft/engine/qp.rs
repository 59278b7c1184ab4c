//! A soft queue pair: its requester and its responder, and the states that they go through together.

use super::qp_params::{QpParams, Shared};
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
pub(crate) struct QpIdentity {
    pub(crate) number: QpNumber,
    pub(crate) domain: Domain,
    pub(crate) send_cq: u32,
    pub(crate) recv_cq: u32,
    pub(crate) remote_access: Access,
}

pub(super) struct Qp {
    pub(super) id: QpIdentity,
    /// `None` until the queue pair is connected.
    pub(super) params: Option<QpParams>,
    failed: bool,
    pub(super) requester: Requester,
    pub(super) responder: Responder,
    /// A failure that no completion reports.
    pub(super) event: Option<AsyncEvent>,
    /// Whether the requester, and the responder, are in the engine's queues for a turn at sending.
    pub(super) requester_queued: bool,
    pub(super) responder_queued: bool,
}

impl Qp {
    pub(super) fn new(id: QpIdentity, capacity: QpCapacity) -> Self {
        Self {
            id,
            params: None,
            failed: false,
            requester: Requester::new(capacity.send_depth, capacity.max_inline),
            responder: Responder::new(capacity.recv_depth),
            event: None,
            requester_queued: false,
            responder_queued: false,
        }
    }

    pub(super) fn connect(&mut self, params: QpParams, connection: &Connection) -> Result<()> {
        if self.params.is_some() || self.failed {
            return Err(Error::errno("moving the queue pair to RTR", libc::EINVAL));
        }
        self.requester.start(connection.local_psn);
        self.responder.start(connection.remote_psn);
        self.params = Some(params);
        Ok(())
    }

    /// Requests are taken in the error state too, and complete as flushed.
    pub(super) fn post_send(&mut self, work: &Work, inline: &[u8], shared: &mut Shared) -> Result<()> {
        if self.params.is_none() && !self.failed {
            return Err(Error::errno("posting before RTS", libc::EINVAL));
        }
        if self.requester.is_full() {
            return Err(Error::QueueFull { posted: 0 });
        }
        self.requester.post(
            work,
            self.params.as_ref().map_or(1, |params| params.packets(work.local.len)),
            inline,
        );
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
        let (Some(params), false) = (&self.params, self.failed) else { return };
        if packet.body.is_request() {
            if let Err(refusal) = self.responder.handle(packet, (&self.id, params), shared) {
                self.responder_failed(refusal, shared);
            }
        } else if let Err(status) = self.requester.handle(now, packet, (&self.id, params), shared) {
            self.requester_failed(status, shared);
        }
    }

    pub(super) fn handle_timeout(&mut self, now: Instant, shared: &mut Shared) {
        if let Some(Err(status)) =
            self.params.as_ref().map(|params| self.requester.handle_timeout(now, params, shared))
        {
            self.requester_failed(status, shared);
        }
    }

    pub(super) fn send_requests(&mut self, now: Instant, shared: &mut Shared, outbox: &mut Outbox) -> Turn {
        let Some(params) = &self.params else { return Turn::Idle };
        self.requester.transmit(now, (&self.id, params), shared, outbox).unwrap_or_else(|status| {
            self.requester_failed(status, shared);
            Turn::Idle
        })
    }

    /// Also runs in the error state, so that the NAK which explains the error is still sent.
    pub(super) fn send_replies(&mut self, shared: &mut Shared, outbox: &mut Outbox) {
        if let Some(Err(refusal)) =
            self.params.as_ref().map(|params| self.responder.transmit((&self.id, params), shared, outbox))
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
