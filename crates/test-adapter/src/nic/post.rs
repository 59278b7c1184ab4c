//! The test adapter's checks on work requests as they are posted, and the batches of the `ibv_wr_*` calls.

use super::memory::LOCAL_KEY;
use super::qp::Qp;
use super::{Destination, Handle, Nic};
use crate::abi::*;
use crate::link::{Booking, Direction};
use crate::profile::Profile;
use crate::rule::{Rule, Verb};
use nix::errno::Errno;
use rdmakit_verbs::internal_unstable_engine::Buffer;
use rdmakit_verbs::{RemoteAddress, RemoteKey, SendRequest, Slice};
use std::time::Instant;

/// A request's local data.
#[derive(Default)]
pub(crate) enum Payload {
    /// An `ibv_wr_*` request whose data has not been set.
    #[default]
    Missing,
    Registered(Buffer),
    Inline(Vec<u8>),
}

impl Payload {
    pub(crate) fn gather(entries: &[ibv_sge]) -> Verb<Self> {
        buffer(entries).map(Self::Registered)
    }

    fn len(&self) -> u32 {
        match self {
            Self::Missing => 0,
            Self::Registered((_, len, _)) => *len,
            Self::Inline(bytes) => bytes.len() as u32,
        }
    }
}

fn buffer(entries: &[ibv_sge]) -> Verb<Buffer> {
    Rule::Capacity
        .require(entries.len() <= 1, format_args!("{} scatter entries; 1 was granted", entries.len()))?;
    let Some(entry) = entries.first() else { return Ok((0, 0, 0)) };
    Rule::EmptyEntry.require(entry.length > 0, "a scatter entry of length 0 means 2 GiB to mlx5")?;
    Ok((entry.addr, entry.length, entry.lkey ^ LOCAL_KEY))
}

/// A request for the send queue, however it was posted.
#[derive(Default)]
pub(crate) struct Request {
    pub(crate) id: u64,
    pub(crate) opcode: u32,
    pub(crate) flags: u32,
    /// In network order.
    pub(crate) immediate: u32,
    pub(crate) address: u64,
    pub(crate) key: u32,
    pub(crate) compare_add: u64,
    pub(crate) swap: u64,
    pub(crate) payload: Payload,
    pub(crate) destination: Option<Destination>,
}

impl Request {
    pub(super) fn fetches(&self) -> bool {
        self.opcode >= IBV_WR_RDMA_READ
    }

    /// Checks the request on a device that takes messages of at most `most` bytes of its kind.
    pub(super) fn check(&self, profile: &Profile, most: u32) -> Verb {
        let modelled = self.opcode <= IBV_WR_ATOMIC_FETCH_AND_ADD
            && self.flags & !(IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_INLINE) == 0;
        let detail = format_args!("opcode {} with flags {:#x} is not modelled", self.opcode, self.flags);
        Rule::Unsupported.require_or(Errno::EOPNOTSUPP, modelled, detail)?;
        let len = self.payload.len();
        Rule::WorkRequest.require(!matches!(self.payload, Payload::Missing), "its data was never set")?;
        let inline = matches!(self.payload, Payload::Inline(_));
        Rule::WorkRequest.require(!inline || !self.fetches(), "only sends and writes can be inline")?;
        Rule::MessageSize.require(len <= most, format_args!("{len} bytes; max_msg_sz is {most}"))?;
        if self.opcode >= IBV_WR_ATOMIC_CMP_AND_SWP {
            Rule::AtomicCap.require(profile.atomics, "atomic_cap says that there are no atomics")?;
            Rule::AtomicAlignment.require(
                len == 8 && self.address.is_multiple_of(8),
                format_args!("{len} bytes at {:#x}, not 8 at a multiple of 8", self.address),
            )?;
        }
        Ok(())
    }

    /// The request in the engine's form, and its completion's opcode.
    fn translate(&self) -> (SendRequest<'static>, u32) {
        let (none, remote) = (
            Slice::EMPTY,
            RemoteAddress { address: self.address, key: RemoteKey(self.key & !super::gpu::GPU_KEY) },
        );
        let (mut request, opcode) = match self.opcode {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => (SendRequest::send(none), IBV_WC_SEND),
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => {
                (SendRequest::write(none, remote), IBV_WC_RDMA_WRITE)
            }
            IBV_WR_RDMA_READ => (SendRequest::read(none, remote), IBV_WC_RDMA_READ),
            IBV_WR_ATOMIC_CMP_AND_SWP => {
                (SendRequest::compare_swap(none, remote, self.compare_add, self.swap), IBV_WC_COMP_SWAP)
            }
            _ => (SendRequest::fetch_add(none, remote, self.compare_add), IBV_WC_FETCH_ADD),
        };
        if matches!(self.opcode, IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM) {
            request = request.immediate(u32::from_be(self.immediate));
        }
        if self.flags & IBV_SEND_FENCE != 0 {
            request = request.fenced();
        }
        (if self.flags & IBV_SEND_SOLICITED != 0 { request.solicited() } else { request }, opcode)
    }
}

/// A request that the engine has, or has finished ahead of the modelled link.
pub(super) struct Posted {
    pub(super) wc: ibv_wc,
    pub(super) signalled: bool,
    pub(super) booking: Option<Booking>,
    /// The sink of a read that has overtaken a write.
    pub(super) stale_sink: Option<Buffer>,
}

/// The requests since `ibv_wr_start`, or the first thing that was wrong with them.
pub(super) type Batch = Verb<Vec<Request>>;

impl Qp {
    pub(super) fn require_send_slots(&self, count: usize) -> Verb {
        let ready = matches!(self.queues.attr.qp_state, IBV_QPS_RTS | IBV_QPS_ERR);
        Rule::Start.require(ready, "a request was posted before RTS")?;
        let depth = self.cap.max_send_wr;
        let detail = format_args!("all {depth} send slots are in use until a completion is polled");
        Rule::QueueFull.require_or(Errno::ENOMEM, count <= (depth - self.queues.send_slots) as usize, detail)
    }
}

impl Nic {
    /// Checks an inline length. Call this before reading the bytes.
    pub(crate) fn check_inline(&mut self, qp: Handle, len: usize) -> Verb {
        let granted = self.qps.get(qp)?.cap.max_inline_data;
        Rule::Capacity
            .require(len <= granted as usize, format_args!("{len} bytes inline; {granted} were granted"))
    }

    /// Queues a request, which leaves at the next [`ring_doorbell`](Self::ring_doorbell).
    pub(crate) fn post_send(&mut self, handle: Handle, request: &Request, now: Instant) -> Verb {
        request.check(self.profile(), self.profile().max_message)?;
        let qp = self.qps.get(handle)?;
        let detail = "SRD is modelled only through the ibv_wr_* calls";
        Rule::Unsupported.require_or(Errno::EOPNOTSUPP, !qp.is_srd, detail)?;
        qp.require_send_slots(1)?;
        self.enqueue(handle, request, now)
    }

    /// Gives the engine a request that has passed its checks.
    pub(super) fn enqueue(&mut self, handle: Handle, request: &Request, now: Instant) -> Verb {
        let ((translated, opcode), len) = (request.translate(), request.payload.len());
        let (buffer, inline) = match &request.payload {
            Payload::Registered(buffer) => (*buffer, None),
            Payload::Inline(bytes) => ((0, 0, 0), Some(&bytes[..])),
            Payload::Missing => return Err(Errno::EINVAL),
        };
        if request.fetches() {
            self.scatter_to_cqe(buffer);
        }
        let slowdown = self.ordering_slowdown(buffer.2) * self.gpu_slowdown(request, buffer.2);
        let hang = self.gpu_hang(buffer.2);
        let qp = self.qps.get(handle)?;
        qp.endpoint.post_send(&mut self.core, &translated, buffer, inline).or(Err(Errno::EINVAL))?;
        let queues = &mut qp.queues;
        let booking = queues.route.as_mut().filter(|_| queues.attr.qp_state == IBV_QPS_RTS).map(|route| {
            if request.fetches() {
                route.envelope.read_depth = queues.attr.max_rd_atomic;
                if queues.attr.max_rd_atomic > 16 {
                    Rule::DeepReads.report(format_args!("max_rd_atomic is {}", queues.attr.max_rd_atomic));
                }
            }
            let direction = if opcode == IBV_WC_RDMA_READ { Direction::In } else { Direction::Out };
            let bytes = (route.envelope.wire_bytes(len) as f64 * slowdown) as u64;
            let port = if self.settings.rails.share_one_link { 0 } else { qp.device };
            let mut booking = self.ports[port].link.book(now, &route.flow, direction, bytes);
            booking.due += hang;
            booking
        });
        // An adapter gives a length only for what it has fetched.
        let byte_len = if request.fetches() { len } else { 0 };
        let wc = ibv_wc { wr_id: request.id, opcode, byte_len, ..Default::default() };
        let signalled = qp.signal_all || request.flags & IBV_SEND_SIGNALED != 0;
        let overtakes = queues.unread_writes.record(request, self.settings.reorder, queues.send_slots);
        queues.sends.push_back(Posted { wc, signalled, booking, stale_sink: overtakes.then_some(buffer) });
        queues.send_slots += 1;
        Ok(())
    }

    pub(crate) fn post_recv(&mut self, handle: Handle, id: u64, entries: &[ibv_sge]) -> Verb {
        entries
            .iter()
            .for_each(|entry| self.scatter_to_cqe((entry.addr, entry.length, entry.lkey ^ LOCAL_KEY)));
        let qp = self.qps.get(handle)?;
        let (state, depth) = (qp.queues.attr.qp_state, qp.cap.max_recv_wr);
        Rule::Start.require(state != IBV_QPS_RESET, "a receive was posted before INIT")?;
        let detail = format_args!("all {depth} receive slots are in use until a completion is polled");
        Rule::QueueFull.require_or(Errno::ENOMEM, qp.queues.recv_slots < depth, detail)?;
        Rule::Srd.require(!qp.is_srd || !entries.is_empty(), "EFA ignores a receive that has no buffer")?;
        qp.endpoint.post_recv(&mut self.core, id, buffer(entries)?).or(Err(Errno::EINVAL))?;
        qp.queues.recv_slots += 1;
        if state == IBV_QPS_ERR { self.advance(handle, Instant::now()) } else { Ok(()) }
    }

    pub(crate) fn start_batch(&mut self, qp: Handle) -> Verb {
        let batch = &mut self.qps.get(qp)?.queues.batch;
        let fresh = Rule::WorkRequest.require(batch.is_none(), "ibv_wr_start was called twice");
        *batch = Some(fresh.map(|()| Vec::new()));
        Ok(())
    }

    /// Changes the batch. A failure is kept for `ibv_wr_complete` to return.
    fn edit_batch(&mut self, qp: Handle, edit: impl FnOnce(&mut Vec<Request>) -> Verb) -> Verb {
        let batch = self.qps.get(qp)?.queues.batch.as_mut().ok_or_else(no_batch)?;
        if let Ok(Err(errno)) = batch.as_mut().map(edit) {
            *batch = Err(errno);
        }
        Ok(())
    }

    pub(crate) fn add_to_batch(&mut self, qp: Handle, request: Request) -> Verb {
        let declared = self.qps.get(qp)?.operations.unwrap_or(0) & 1 << request.opcode != 0;
        self.edit_batch(qp, |requests| {
            Rule::WorkRequest
                .require(declared, format_args!("opcode {} is not in send_ops_flags", request.opcode))?;
            requests.push(request);
            Ok(())
        })
    }

    pub(crate) fn set_batch_payload(&mut self, qp: Handle, payload: Verb<Payload>) -> Verb {
        self.edit_batch(qp, |requests| {
            let open = requests.last_mut().filter(|request| matches!(request.payload, Payload::Missing));
            let detail = "data was set with no request to take it";
            open.ok_or_else(|| Rule::WorkRequest.refuse(Errno::EINVAL, detail))?.payload = payload?;
            Ok(())
        })
    }

    pub(crate) fn set_batch_destination(&mut self, qp: Handle, destination: Destination) -> Verb {
        self.edit_batch(qp, |requests| {
            let refused =
                || Rule::WorkRequest.refuse(Errno::EINVAL, "an address was set with no request to take it");
            requests.last_mut().ok_or_else(refused)?.destination = Some(destination);
            Ok(())
        })
    }

    pub(crate) fn take_batch(&mut self, qp: Handle) -> Batch {
        self.qps.get(qp)?.queues.batch.take().ok_or_else(no_batch)?
    }

    /// Posts all of the batch or none.
    pub(crate) fn complete_batch(&mut self, qp: Handle) -> Verb {
        let (requests, now) = (self.take_batch(qp)?, Instant::now());
        if self.qps.get(qp)?.is_srd {
            return self.post_srd(qp, requests, now);
        }
        requests.iter().try_for_each(|request| request.check(self.profile(), self.profile().max_message))?;
        let detail = "this provider writes a header for only the last request before ibv_wr_complete";
        Rule::ExtendedList.require(requests.len() < 2 || self.profile().extended_lists, detail)?;
        self.qps.get(qp)?.require_send_slots(requests.len())?;
        requests.iter().try_for_each(|request| self.post_send(qp, request, now))?;
        self.ring_doorbell(qp, now)
    }

    /// Starts the posted requests. A lone request leaves at once. More are left to the background thread,
    /// since the program's own thread could be pre-empted in the middle of that work while it holds the lock.
    pub(crate) fn ring_doorbell(&mut self, handle: Handle, now: Instant) -> Verb {
        let queues = &mut self.qps.get(handle)?.queues;
        if queues.sends.len() <= 1 || queues.attr.qp_state != IBV_QPS_RTS {
            return self.advance(handle, now);
        }
        queues.congested = true;
        self.driver.wake();
        Ok(())
    }
}

fn no_batch() -> Errno {
    Rule::WorkRequest.refuse(Errno::EINVAL, "ibv_wr_start was not called")
}
