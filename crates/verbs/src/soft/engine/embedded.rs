//! The soft engine's queue pairs without its socket, for the test adapter, which brings its own memory and
//! its own lossless wire. Not part of the API.

#![allow(unsafe_code)]

use super::completions::Frees;
use super::qp::Qp;
use super::qp_params::{QpParams, Shared};
use super::{Domain, QpIdentity};
use crate::request::{Sge, Work};
use crate::soft::outbox::Outbox;
use crate::soft::wire::{MAX_OVERHEAD, Packet};
use crate::{
    Access, AsyncEvent, Completion, Connection, GlobalRoute, Path, Psn, QpCapacity, QpNumber, Result,
    SendRequest,
};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ptr::NonNull;
use std::time::Instant;

/// The most that a packet's headers and trailer add to its payload.
pub const PACKET_OVERHEAD: usize = MAX_OVERHEAD;
/// The owner routes packets, so every end has this address, which is never sent to.
const ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);
/// How many rounds of batches one `transmit` sends before it lets the owner read acknowledgements.
const TURNS: usize = 8;

/// Registered memory as a request names it: address, length and key.
pub type Buffer = (u64, u32, u32);

/// The memory regions and completion queues that all queue pairs share.
#[derive(Default)]
pub struct Core(Shared);

impl Core {
    /// Registers memory that requests will know by `address`, with `ibv_access_flags`. Gives its key.
    ///
    /// # Safety
    /// Until it is deregistered the memory stays mapped, and writable if `access` says so. Nothing
    /// else touches the bytes of a transfer while a method that takes this core runs.
    pub unsafe fn register(
        &mut self,
        domain: u64,
        memory: NonNull<[u8]>,
        address: u64,
        access: u32,
    ) -> Option<u32> {
        // SAFETY: the caller's promise is the one that this needs.
        let key =
            unsafe { self.0.regions.insert(Domain(domain), memory.cast(), memory.len(), Access(access)) }?;
        self.0.regions.set_address(key, address);
        Some(key)
    }

    /// Fills a writable range of a region with zeros.
    pub fn clear(&mut self, domain: u64, (address, len, key): Buffer) {
        let range = Sge { address, len, key };
        if let Some(bytes) = self.0.regions.bytes_mut(Domain(domain), range, Access::NONE) {
            bytes.fill(0);
        }
    }

    /// Takes a region out of reach.
    pub fn deregister(&mut self, key: u32) {
        self.0.regions.remove(key);
    }
}

/// A request that has ended. Those of one work queue come in the order of posting.
pub enum Finished {
    /// A request of the send queue, signalled or not.
    Send(Completion),
    /// A receive, and whether its sender marked it solicited.
    Receive(Completion, bool),
}

/// One queue pair and the packets that it has waiting.
pub struct Endpoint {
    qp: Qp,
    outbox: Outbox,
}

impl Endpoint {
    /// Gives `None` when the core is full.
    pub fn new(
        core: &mut Core,
        domain: u64,
        send_depth: u32,
        recv_depth: u32,
        max_inline: u32,
    ) -> Option<Self> {
        let cq = core.0.cqs.create(send_depth as usize + recv_depth as usize)?;
        let id = QpIdentity {
            number: QpNumber::new(0),
            domain: Domain(domain),
            send_cq: cq,
            recv_cq: cq,
            remote_access: Access::NONE,
        };
        let qp = Qp::new(id, QpCapacity { send_depth, recv_depth, max_inline });
        Some(Self { qp, outbox: Outbox::new(ADDRESS, true) })
    }

    /// Frees the queue pair's completion queue and its share of the window.
    pub fn destroy(mut self, core: &mut Core) {
        self.qp.requester.abandon(&mut core.0);
        core.0.cqs.destroy(self.qp.id.send_cq);
    }

    /// Sets what the peer may start, as `ibv_access_flags`.
    pub fn allow(&mut self, access: u32) {
        self.qp.id.remote_access = Access(access);
    }

    /// Sets, or changes, everything but the path and the PSNs.
    pub fn configure(&mut self, connection: &Connection) -> Result<()> {
        let path = Path::global(GlobalRoute::new(0, ADDRESS.ip().into()));
        connection.check_ranges()?;
        let shallow = Connection { path, initiator_depth: 1, responder_resources: 1, ..*connection };
        let mut params = QpParams::new(ADDRESS, 0, &shallow)?;
        // The owner has its own limit on outstanding reads, which may be above the soft device's.
        params.initiator_depth = connection.initiator_depth.max(1).into();
        params.responder_resources = connection.responder_resources.max(1).into();
        // A lossless wire applies its own back-pressure, so no window is needed.
        params.window = usize::MAX;
        self.qp.params = Some(params);
        Ok(())
    }

    /// Sets the number of the peer's first packet.
    pub fn start_responder(&mut self, psn: Psn) {
        self.qp.responder.start(psn);
    }

    /// Sets the number of our first packet.
    pub fn start_requester(&mut self, psn: Psn) {
        self.qp.requester.start(psn);
    }

    /// Posts `request` with `buffer` in place of its slice, or with `inline` as its payload.
    pub fn post_send(
        &mut self,
        core: &mut Core,
        request: &SendRequest<'_>,
        (address, len, key): Buffer,
        inline: Option<&[u8]>,
    ) -> Result<()> {
        let local = Sge { address, len: inline.map_or(len, |bytes| bytes.len() as u32), key };
        let work = Work { local, signalled: true, inline: inline.is_some(), ..request.work };
        self.qp.post_send(&work, inline.unwrap_or_default(), &mut core.0)
    }

    /// Posts a receive.
    pub fn post_recv(&mut self, core: &mut Core, id: u64, (address, len, key): Buffer) -> Result<()> {
        self.qp.post_recv(id, Sge { address, len, key }, &mut core.0)
    }

    /// Enters the error state.
    pub fn flush(&mut self, core: &mut Core) {
        self.qp.flush(&mut core.0);
    }

    /// Takes one packet. Its ICRC goes unchecked, since the owner's wire corrupts nothing.
    pub fn handle_packet(&mut self, core: &mut Core, now: Instant, bytes: &[u8]) {
        if let Ok(packet) = Packet::parse(bytes) {
            self.qp.handle(now, &packet, &mut core.0);
        }
    }

    /// Acts on the timer, if it is due.
    pub fn handle_timeout(&mut self, core: &mut Core, now: Instant) {
        self.qp.handle_timeout(now, &mut core.0);
    }

    /// When the timer is due.
    pub fn deadline(&self) -> Option<Instant> {
        self.qp.requester.deadline()
    }

    /// Offers `wire` batches of packets, each with the length of all its packets but the last, until
    /// it declines one. Returns whether there is more to send.
    pub fn transmit(
        &mut self,
        core: &mut Core,
        now: Instant,
        mut wire: impl FnMut(usize, &[u8]) -> bool,
    ) -> bool {
        for _ in 0..TURNS {
            if self.outbox.is_empty() {
                self.qp.send_requests(now, &mut core.0, &mut self.outbox);
                self.qp.send_replies(&mut core.0, &mut self.outbox);
                if self.outbox.is_empty() {
                    return false;
                }
            }
            let taken =
                self.outbox.batches().take_while(|(batch, bytes)| wire(batch.segment_len, bytes)).count();
            self.outbox.discard(taken);
            if !self.outbox.is_empty() {
                break;
            }
        }
        true
    }

    /// The next request that has ended, whose slot is free from now on.
    pub fn poll(&mut self, core: &mut Core) -> Option<Finished> {
        let entry = core.0.cqs.get_mut(self.qp.id.send_cq)?.entries.pop_front()?;
        Some(match entry.frees {
            Frees::SendsUpTo(count) => {
                self.qp.requester.free_up_to(count);
                Finished::Send(entry.completion)
            }
            Frees::Receive => {
                self.qp.responder.free_slot();
                Finished::Receive(entry.completion, entry.solicited)
            }
        })
    }

    /// Takes a failure that no completion reports.
    pub fn poll_event(&mut self) -> Option<AsyncEvent> {
        self.qp.event.take()
    }
}
