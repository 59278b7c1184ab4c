//! Moves the test adapter's packets between the engine and the fabric, and its completions to the program.

use super::cq::Frees;
use super::lock::announce_progress;
use super::qp::{Qp, Queues};
use super::{Entry, Handle, Nic};
use crate::abi::*;
use crate::port::Port;
use crate::rule::{Rule, Verb};
use crate::wire::Envelope;
use nix::errno::Errno;
use rdmakit_verbs::internal_unstable_engine::Finished;
use rdmakit_verbs::{AsyncEvent, Completion, CompletionKind};
use std::borrow::Cow;
use std::time::Instant;

/// How many batches one queue pair takes in before the others, and the program, get a turn.
const BATCHES_PER_TURN: usize = 8;

/// A packet that is longer than this has payload at its middle.
const DATA_PACKET: usize = 128;

impl Queues {
    /// When the oldest finished request may complete. Only a signalled one is worth waking for.
    fn next_release(&self) -> Option<Instant> {
        let next = self.sends.iter().take(self.finished).find(|posted| posted.signalled);
        next?.booking.as_ref().map(|booking| booking.due)
    }

    fn release(&mut self, now: Instant) -> Option<super::post::Posted> {
        let held = self.sends.front()?.booking.as_ref().is_some_and(|booking| booking.due > now);
        if self.finished == 0 || held && self.attr.qp_state != IBV_QPS_ERR {
            return None;
        }
        self.finished -= 1;
        self.sends.pop_front()
    }
}

impl Qp {
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.endpoint
            .deadline()
            .into_iter()
            .chain(self.queues.next_release())
            .chain(self.queues.held.due)
            .min()
    }

    fn admit(&self, envelope: &Envelope, port: &Port) -> Verb {
        envelope.reaches(port)?;
        let attr = &self.queues.attr;
        let route = match &self.queues.route {
            _ if attr.qp_state == IBV_QPS_ERR => return Err(Errno::EINVAL),
            Some(route) => route,
            None => {
                return Err(Rule::Start.refuse(Errno::EINVAL, "a packet arrived before RTR"));
            }
        };
        let from_peer = envelope.source_qp == attr.dest_qp_num;
        Rule::Unreachable.require(from_peer, "a queue pair is connected to another than its sender")?;
        envelope.matches_peer(&route.envelope)?;
        if envelope.read_depth > attr.max_dest_rd_atomic.max(1) {
            // Only reported: the engine refuses if that many really are outstanding, as an adapter does.
            let (theirs, ours) = (envelope.read_depth, attr.max_dest_rd_atomic);
            Rule::ReadDepth
                .report(format_args!("the peer's max_rd_atomic is {theirs}, and we answer {ours}"));
        }
        Ok(())
    }
}

fn report_failure(status: u32) {
    let (rule, detail) = match status {
        IBV_WC_LOC_LEN_ERR => (Rule::ReceiveLength, "a message was longer than its receive"),
        IBV_WC_LOC_PROT_ERR => (Rule::LocalKey, "the local key, range or rights do not fit the region"),
        IBV_WC_WR_FLUSH_ERR => (Rule::Flush, "in the error state every request completes, signalled or not"),
        IBV_WC_REM_INV_REQ_ERR => {
            (Rule::RemoteRequest, "the peer's queue pair does not allow or cannot take it")
        }
        IBV_WC_REM_ACCESS_ERR => (Rule::RemoteKey, "the remote key, range or rights do not fit the region"),
        IBV_WC_RETRY_EXC_ERR => (Rule::Retries, "the retries ran out, and the queue pair is dead"),
        IBV_WC_RNR_RETRY_EXC_ERR => (Rule::NotReady, "the peer had no receive posted"),
        _ => return,
    };
    rule.report(format_args!("{detail} (status {status})"));
}

/// A failed completion. Its undefined members hold nonsense, to catch a program that reads them.
fn failure(wr_id: u64, status: u32) -> ibv_wc {
    const JUNK: u32 = 0xdead_beef;
    report_failure(status);
    ibv_wc {
        wr_id,
        status,
        opcode: JUNK,
        byte_len: JUNK,
        imm_data: JUNK,
        wc_flags: JUNK,
        ..Default::default()
    }
}

fn received(done: &Completion) -> ibv_wc {
    let Some(byte_len) = done.received_bytes() else { return failure(done.id(), done.status().code()) };
    let written = done.kind() == Some(CompletionKind::ReceiveWrite);
    ibv_wc {
        wr_id: done.id(),
        opcode: if written { IBV_WC_RECV_RDMA_WITH_IMM } else { IBV_WC_RECV },
        byte_len,
        imm_data: done.immediate().unwrap_or(0).to_be(),
        wc_flags: if done.immediate().is_some() { IBV_WC_WITH_IMM } else { 0 },
        ..Default::default()
    }
}

impl Nic {
    /// Handles waiting packets and then the timer: after a stall, the acknowledgement may have arrived.
    pub(super) fn receive(&mut self, handle: Handle, now: Instant, buffer: &mut [u8]) -> Verb {
        let knows_peer = self.knows_peer(handle)?;
        let qp = self.qps.get(handle)?;
        let port = &mut self.ports[qp.device];
        for _ in 0..BATCHES_PER_TURN {
            let Some((envelope, packets)) = qp.socket.receive(buffer) else { break };
            let passes = port.carry(now, packets.len())
                && (!qp.is_srd || qp.admit_srd(port, &envelope, knows_peer).is_ok());
            if passes && qp.admit(&envelope, port).is_ok() {
                let packets = packets.chunks(envelope.packet_len.max(1) as usize);
                for packet in packets.filter(|packet| envelope.fits(port, packet.len()).is_ok()) {
                    let mut packet = Cow::Borrowed(packet);
                    if let Some(every) = self.settings.corrupt.filter(|_| packet.len() > DATA_PACKET) {
                        self.data_packets += 1;
                        let middle = packet.len() / 2;
                        packet.to_mut()[middle] ^= u8::from(self.data_packets.is_multiple_of(every));
                    }
                    qp.endpoint.handle_packet(&mut self.core, now, &packet);
                }
                // A program with nothing outstanding may be watching its memory between polls.
                if qp.queues.finished == qp.queues.sends.len() {
                    announce_progress();
                }
            }
        }
        qp.endpoint.handle_timeout(&mut self.core, now);
        Ok(())
    }

    /// Sends what the engine has ready, and shows the program what has completed.
    pub(super) fn advance(&mut self, handle: Handle, now: Instant) -> Verb {
        self.release_held(handle, now)?;
        let qp = self.qps.get(handle)?;
        if let Some(route) = &qp.queues.route {
            let port = &mut self.ports[qp.device];
            qp.queues.congested = qp.endpoint.transmit(&mut self.core, now, |packet_len, packets| {
                let envelope = Envelope { packet_len: packet_len as u32, ..route.envelope };
                let taken =
                    !port.carry(now, 0) || route.is_dead || qp.socket.send(&route.peer, &envelope, packets);
                if taken {
                    port.carry(now, packets.len());
                }
                taken
            });
        }
        // A port's event must precede any failed completion that it explains.
        self.raise_port_down_events(now);
        self.collect(handle, now)?;
        self.release(handle, now)?;
        let qp = self.qps.get(handle)?;
        self.driver.schedule(qp.deadline(), qp.queues.congested);
        Ok(())
    }

    fn collect(&mut self, handle: Handle, now: Instant) -> Verb {
        loop {
            let qp = self.qps.get(handle)?;
            let Some(finished) = qp.endpoint.poll(&mut self.core) else { break };
            let (Finished::Send(done) | Finished::Receive(done, _)) = &finished;
            if !done.status().is_success() {
                qp.queues.attr.qp_state = IBV_QPS_ERR;
            }
            if let Finished::Receive(_, solicited) = finished {
                let (cq, wc) = (qp.cqs[1], ibv_wc { qp_num: qp.number, ..received(done) });
                let entry = Entry {
                    wc,
                    timestamp: self.ticks(now),
                    qp: handle,
                    frees: Frees::Receive,
                    booking: None,
                };
                self.complete(cq, entry, solicited)?;
            } else if let Some(posted) = qp.queues.sends.get_mut(qp.queues.finished) {
                qp.queues.finished += 1;
                if let Some(sink) = posted.stale_sink {
                    Rule::StaleRead.report("a read overtook a write, and got zeros for the old bytes");
                    self.core.clear(qp.domain.0 as u64, sink);
                }
                if !done.status().is_success() {
                    (posted.wc, posted.signalled) = (failure(posted.wc.wr_id, done.status().code()), true);
                    if qp.is_srd && posted.wc.status == IBV_WC_RETRY_EXC_ERR {
                        posted.wc.status = IBV_WC_RESP_TIMEOUT_ERR;
                    }
                    posted.booking = None;
                }
            }
        }
        let qp = self.qps.get(handle)?;
        let Some(event) = qp.endpoint.poll_event() else { return Ok(()) };
        qp.queues.attr.qp_state = IBV_QPS_ERR;
        let forbidden = matches!(event, AsyncEvent::QpAccessError(_));
        let context = qp.context;
        self.raise(context, if forbidden { IBV_EVENT_QP_ACCESS_ERR } else { IBV_EVENT_QP_REQ_ERR }, handle);
        Ok(())
    }

    /// Completes the finished requests that the modelled link has had time for.
    fn release(&mut self, handle: Handle, now: Instant) -> Verb {
        loop {
            let qp = self.qps.get(handle)?;
            let Some(posted) = qp.queues.release(now) else { return Ok(()) };
            qp.queues.unsignalled += 1;
            if posted.signalled {
                let frees = Frees::Sends(std::mem::take(&mut qp.queues.unsignalled));
                let (cq, wc) = (qp.cqs[0], ibv_wc { qp_num: qp.number, ..posted.wc });
                let entry =
                    Entry { wc, timestamp: self.ticks(now), qp: handle, frees, booking: posted.booking };
                self.complete(cq, entry, false)?;
            }
        }
    }
}
