//! Queue pairs: making and connecting them, and checking each work request before it is posted.

#![allow(unsafe_code)]

use crate::error::require;
use crate::provider::{OTHER_CONTEXT, Provider, either};
use crate::request::Operation;
use crate::retained_regions::RetainedRegions;
use crate::srq::SrqInner;
use crate::{
    Access, CompletionQueue, Connection, Error, ProtectionDomain, QpNumber, Result, SendList, SendRequest,
    SharedReceiveQueue, Slice, soft, system,
};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// The sizes of a queue pair's queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpCapacity {
    /// Requests in the send queue.
    pub send_depth: u32,
    /// Requests in the receive queue.
    pub recv_depth: u32,
    /// Bytes in an inline request.
    pub max_inline: u32,
}

/// A queue pair's transport service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QpType {
    /// A reliable connection.
    Rc,
    /// An unreliable connection: sends and writes, which complete once they have left.
    Uc,
    /// Unreliable datagrams: sends of at most one packet, which complete once they have left.
    ///
    /// Datagrams go to the peer that [`QueuePair::connect`] names, but arrive from anyone who has the key.
    /// The first 40 bytes of each receive, and of its reported length, are kept for a routing header.
    Ud {
        /// The same on both ends.
        qkey: u32,
    },
    /// EFA's scalable reliable datagrams: sends, and the reads and writes that
    /// [`Context::query_srd`](crate::Context::query_srd) offers. Requests arrive and complete in any order.
    ///
    /// Every request must be signalled, none solicited, and only sends can be inline. A receive needs a
    /// buffer even for a write. As on UD, requests go to the peer that [`QueuePair::connect`] names.
    Srd {
        /// The same on both ends.
        qkey: u32,
    },
}

/// The settings of a new queue pair.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QpConfig<'a> {
    /// Where sends, writes, reads and atomics complete.
    pub send_cq: &'a CompletionQueue,
    /// Where receives complete. It may be the same queue.
    pub recv_cq: &'a CompletionQueue,
    /// The device's port.
    pub port: u8,
    /// The P_Key index of a partition that the peer's port belongs to as well.
    pub pkey_index: u16,
    /// The depths are a minimum. The inline size is lowered until the device accepts it.
    pub capacity: QpCapacity,
    /// The operations that the peer may start.
    pub remote_access: Access,
    pub(crate) posting: Posting,
    /// The transport service.
    pub kind: QpType,
    /// A shared receive queue to use in place of the queue pair's own.
    pub shared_receives: Option<&'a SharedReceiveQueue>,
}

impl<'a> QpConfig<'a> {
    /// RC on port 1 and its first partition, with depths of 1, nothing inline and no remote access.
    pub fn new(send_cq: &'a CompletionQueue, recv_cq: &'a CompletionQueue) -> Self {
        Self {
            send_cq,
            recv_cq,
            port: 1,
            pkey_index: 0,
            capacity: QpCapacity { send_depth: 1, recv_depth: 1, max_inline: 0 },
            remote_access: Access::NONE,
            posting: Posting::Classic,
            kind: QpType::Rc,
            shared_receives: None,
        }
    }

    /// Posts with the faster `ibv_wr_*` calls, rather than `ibv_post_send`, on the makers' devices where
    /// they are known to work.
    ///
    /// # Safety
    /// The caller counts the send queue's slots, and never posts to a full one: mlx5 reports that, but
    /// has by then spoilt the request posted before.
    #[cfg(feature = "internal-unstable")]
    #[doc(hidden)]
    pub unsafe fn allow_extended_posts(&mut self) {
        self.posting = Posting::ExtendedIfSound;
    }

    /// As [`allow_extended_posts`](Self::allow_extended_posts), on every device that offers the calls.
    ///
    /// # Safety
    /// As there, and the caller posts one request at a time.
    #[cfg(feature = "internal-unstable")]
    #[doc(hidden)]
    pub unsafe fn force_extended_posts(&mut self) {
        self.posting = Posting::ExtendedIfOffered;
    }
}

/// Whether a queue pair posts with `ibv_post_send` or with the `ibv_wr_*` calls.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Posting {
    Classic,
    #[cfg_attr(not(feature = "internal-channel"), allow(dead_code))]
    ExtendedIfSound,
    #[cfg(feature = "internal-unstable")]
    ExtendedIfOffered,
}

/// One end of a connection.
///
/// Both ends must be connected, with their receives posted, before either sends.
///
/// This keeps every [`MemoryRegion`](crate::MemoryRegion) that its requests have named until it is dropped,
/// even once they have completed. Until then such a region stays locked, and its key stays valid.
pub struct QueuePair {
    pub(crate) handle: Provider<system::Qp, soft::Qp>,
    kind: QpType,
    shared_receives: Option<Arc<SrqInner>>,
    pd: ProtectionDomain,
    capacity: QpCapacity,
    /// Ties a `SendList` to this queue pair. Unlike a number or an address, a serial is never reused.
    serial: u64,
    regions: RetainedRegions,
    recv_chain: system::RecvChain,
    /// Whether the provider may take a small message from its completion, and have the processor copy it to
    /// the buffer's address. mlx5 does so up to 64 bytes.
    scatters_to_cqe: bool,
}

impl QueuePair {
    pub(crate) fn new(pd: &ProtectionDomain, config: &QpConfig<'_>) -> Result<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        use Provider::{Soft, System};
        let shared_receives = config.shared_receives.map(|queue| Arc::clone(&queue.shared));
        let same_domain = shared_receives.as_ref().is_none_or(|shared| shared.pd.is(pd));
        require(same_domain, "the shared receive queue belongs to another protection domain")?;
        // mlx5's provider reads this variable as it makes each queue pair.
        let scatters_to_cqe = std::env::var_os("MLX5_SCATTER_TO_CQE").is_none_or(|value| value != "0");
        let handle = match (&*pd.0, &config.send_cq.handle, &config.recv_cq.handle) {
            (System(pd), System(send), System(recv)) => System(system::Qp::new(pd, send, recv, config)?),
            (Soft(_), ..) if config.kind != QpType::Rc => {
                return Err(Error::unsupported("UC, UD or SRD on soft"));
            }
            (Soft(pd), Soft(send), Soft(recv)) => Soft(soft::Qp::new(pd, send, recv, config)?),
            _ => return Err(OTHER_CONTEXT),
        };
        Ok(Self {
            capacity: either!(&handle, qp => qp.capacity()),
            handle,
            kind: config.kind,
            shared_receives,
            pd: pd.clone(),
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            regions: RetainedRegions::default(),
            recv_chain: system::RecvChain::default(),
            scatters_to_cqe,
        })
    }

    /// The number that the peer connects to.
    pub fn number(&self) -> QpNumber {
        either!(&self.handle, qp => qp.number())
    }

    /// What the device granted.
    pub fn capacity(&self) -> QpCapacity {
        self.capacity
    }

    /// Whether the queue pair posts with the `ibv_wr_*` calls.
    #[cfg(feature = "internal-unstable")]
    #[doc(hidden)]
    pub fn posts_extended(&self) -> bool {
        matches!(&self.handle, Provider::System(qp) if qp.is_extended())
    }

    /// The UDP port that a soft queue pair sends from. It is its flow label's, unless that could not be had.
    #[cfg(feature = "internal-unstable")]
    #[doc(hidden)]
    pub fn soft_source_port(&self) -> Option<u16> {
        if let Provider::Soft(qp) = &self.handle { Some(qp.source_port()) } else { None }
    }

    /// Moves the queue pair to RTS. On RoCE this resolves the peer's address, which can block for seconds.
    pub fn connect(&mut self, connection: &Connection) -> Result<()> {
        connection.check_ranges()?;
        either!(&mut self.handle, qp => qp.connect(connection))
    }

    /// Aims a UD queue pair that librdmacm has accepted at the sender of the datagram that completed with
    /// `arrival`. `header` is the first 40 bytes of that receive.
    #[cfg(feature = "internal-unstable")]
    #[doc(hidden)]
    pub fn aim_at_sender(&mut self, arrival: &crate::Completion, header: [u8; 40]) -> Result<()> {
        match (&mut self.handle, self.kind) {
            (Provider::System(qp), QpType::Ud { .. }) => qp.aim_at_sender(arrival.0, header),
            _ => Err(Error::Invalid("only a UD queue pair learns its peer from a datagram")),
        }
    }

    /// Moves the queue pair to the error state for good. Every request then completes as flushed.
    pub fn abort(&mut self) -> Result<()> {
        either!(&mut self.handle, qp => qp.flush())
    }

    /// Posts a buffer for the next message that arrives.
    #[inline]
    pub fn post_recv(&mut self, id: u64, buffer: Slice<'_>) -> Result<()> {
        self.check_and_retain_receive(buffer)?;
        match &mut self.handle {
            // SAFETY: the buffer lies in a region that is kept until the queue pair is destroyed.
            Provider::System(qp) => unsafe { qp.post_recv(id, buffer.sge) },
            Provider::Soft(qp) => qp.post_recv(id, buffer.sge),
        }
    }

    /// Posts several buffers, each with its id, in one call to the device.
    #[cfg(feature = "internal-unstable")]
    #[doc(hidden)]
    pub fn post_recv_list(&mut self, receives: &[(u64, Slice<'_>)]) -> Result<()> {
        receives.iter().try_for_each(|&(_, buffer)| self.check_and_retain_receive(buffer))?;
        let mut receives = receives.iter().map(|(id, buffer)| (*id, buffer.sge));
        match &mut self.handle {
            // SAFETY: the buffers lie in regions that are kept until the queue pair is destroyed.
            Provider::System(qp) => unsafe { qp.post_recv_list(&mut self.recv_chain, receives) },
            Provider::Soft(qp) => receives.try_for_each(|(id, buffer)| qp.post_recv(id, buffer)),
        }
    }

    #[inline]
    fn check_and_retain_receive(&mut self, buffer: Slice<'_>) -> Result<()> {
        require(self.shared_receives.is_none(), "its receives are posted to the shared queue")?;
        self.check_destination(buffer)?;
        self.regions.retain(buffer, &self.pd)
    }

    /// Posts one request.
    #[inline]
    pub fn post_send(&mut self, request: &SendRequest<'_>) -> Result<()> {
        self.check_and_retain(request)?;
        // SAFETY: the request was checked, and its region is kept until the queue pair is destroyed.
        unsafe {
            match &mut self.handle {
                Provider::System(qp) => qp.post_one(&request.work),
                Provider::Soft(qp) => qp.post(std::slice::from_ref(&request.work)),
            }
        }
    }

    /// Builds requests once, for [`post_list`](Self::post_list) to post many times.
    pub fn prepare(&mut self, requests: &[SendRequest<'_>]) -> Result<SendList> {
        requests.iter().try_for_each(|request| self.check_and_retain(request))?;
        let work = requests.iter().map(|request| request.work);
        let requests = match self.handle {
            Provider::System(_) => Provider::System(system::Chain::new(work)),
            Provider::Soft(_) => Provider::Soft(work.collect()),
        };
        Ok(SendList { owner: self.serial, requests })
    }

    /// Posts a run of prepared requests with one doorbell.
    #[inline(always)]
    pub fn post_list(&mut self, list: &mut SendList, range: Range<usize>) -> Result<()> {
        self.post_lists(list, range.clone(), range.len())
    }

    /// Posts a run of prepared requests with a doorbell after every `each`, and after the last. That is
    /// cheaper than a call to [`post_list`](Self::post_list) for each doorbell.
    #[inline(always)]
    pub fn post_lists(&mut self, list: &mut SendList, range: Range<usize>, each: usize) -> Result<()> {
        const BAD_RANGE: Error = Error::Invalid("the range is empty or lies outside the list");
        require(each > 0, "a doorbell needs at least one request")?;
        require(list.owner == self.serial, "the list was prepared for another queue pair")?;
        // SAFETY: `prepare` checked these requests for this queue pair, which keeps their regions.
        unsafe {
            match (&mut self.handle, &mut list.requests) {
                (Provider::System(qp), Provider::System(chain)) => match chain.run(range) {
                    Some(run) => qp.post(run, each),
                    None => Err(BAD_RANGE),
                },
                (Provider::Soft(qp), Provider::Soft(list)) => match list.get(range) {
                    Some(run) if !run.is_empty() => {
                        run.chunks(each).enumerate().try_for_each(|(index, part)| {
                            qp.post(part).map_err(|error| error.after(index * each))
                        })
                    }
                    _ => Err(BAD_RANGE),
                },
                _ => Err(OTHER_CONTEXT),
            }
        }
    }

    #[inline]
    fn check_and_retain(&mut self, request: &SendRequest<'_>) -> Result<()> {
        request.work.check(self.capacity.max_inline)?;
        let carried = match self.kind {
            QpType::Rc => true,
            QpType::Uc => !request.work.operation.fetches(),
            QpType::Ud { .. } => matches!(request.work.operation, Operation::Send),
            // The provider leaves the call for an operation that the device lacks null.
            QpType::Srd { .. } => match (request.work.operation, &self.handle) {
                (Operation::Send, _) => true,
                (Operation::Read(_), Provider::System(qp)) => qp.srd.is_some_and(|srd| srd.reads),
                (Operation::Write(_), Provider::System(qp)) => qp.srd.is_some_and(|srd| srd.writes),
                _ => false,
            },
        };
        require(carried, "this type of queue pair does not carry that operation")?;
        require(
            !request.work.inline || request.local.is_cpu_reachable(),
            "inline data needs memory that the processor can reach",
        )?;
        if request.work.operation.fetches() {
            self.check_destination(request.local)?;
        }
        self.regions.retain(request.local, &self.pd)
    }

    /// Checks the buffer of a receive, a read or an atomic. The peer chooses the length of what arrives, so
    /// no buffer is too large for the processor to write to it.
    #[inline]
    fn check_destination(&self, buffer: Slice<'_>) -> Result<()> {
        require(
            buffer.is_cpu_reachable() || !self.scatters_to_cqe,
            "data can arrive in memory that the processor cannot reach only with MLX5_SCATTER_TO_CQE=0",
        )
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        let destroyed = unsafe { either!(&mut self.handle, qp => qp.destroy()) };
        if !destroyed {
            self.regions.leak();
        }
    }
}
