//! The hot path: posting work requests through libibverbs, with `ibv_post_send` or the `ibv_wr_*` calls.

use super::abi::*;
use super::{Qp, RecvChain, check};
use crate::error::require;
use crate::request::{Atomic, Operation, Sge, Work};
use crate::{Error, QpType, Result};
use std::ffi::c_int;
use std::ops::Range;
use std::ptr::{self, NonNull};

const NOT_CONNECTED: Error = Error::Invalid("the queue pair is not connected");

/// An `ibv_send_wr` together with its one scatter entry.
#[repr(C)]
pub(crate) struct SendWr {
    wr: ibv_send_wr,
    sge: ibv_sge,
}

#[derive(Clone, Copy, PartialEq)]
enum Payload {
    Empty,
    Inline,
    InMemory,
}

/// All that decides which `ibv_wr_*` calls post a request.
#[derive(Clone, Copy, PartialEq)]
struct Shape {
    opcode: u32,
    payload: Payload,
}

/// The shapes with which message rates are measured.
const WRITE: Option<Shape> = Some(Shape { opcode: IBV_WR_RDMA_WRITE, payload: Payload::InMemory });
const INLINE_WRITE: Option<Shape> = Some(Shape { opcode: IBV_WR_RDMA_WRITE, payload: Payload::Inline });

impl SendWr {
    #[inline(always)]
    fn shape(&self) -> Shape {
        let payload = match self.wr.num_sge {
            0 => Payload::Empty,
            _ if self.wr.send_flags & IBV_SEND_INLINE != 0 => Payload::Inline,
            _ => Payload::InMemory,
        };
        Shape { opcode: self.wr.opcode, payload }
    }

    /// `next` and `sg_list` are left null. The caller sets them once the request is at its final address.
    #[inline(always)]
    fn new(work: &Work) -> Self {
        let with_immediate = work.immediate.is_some();
        let mut wr = ibv_send_target { atomic: Default::default() };
        if let Operation::Write(remote) | Operation::Read(remote) = work.operation {
            wr.rdma = rdma_operands { remote_addr: remote.address, rkey: remote.key.0 };
        }
        let opcode = match work.operation {
            Operation::Send if with_immediate => IBV_WR_SEND_WITH_IMM,
            Operation::Send => IBV_WR_SEND,
            Operation::Write(_) if with_immediate => IBV_WR_RDMA_WRITE_WITH_IMM,
            Operation::Write(_) => IBV_WR_RDMA_WRITE,
            Operation::Read(_) => IBV_WR_RDMA_READ,
            Operation::Atomic(remote, atomic) => {
                let (opcode, compare_add, swap) = match atomic {
                    Atomic::FetchAdd { add } => (IBV_WR_ATOMIC_FETCH_AND_ADD, add, 0),
                    Atomic::CompareSwap { compare, swap } => (IBV_WR_ATOMIC_CMP_AND_SWP, compare, swap),
                };
                wr.atomic =
                    atomic_operands { remote_addr: remote.address, compare_add, swap, rkey: remote.key.0 };
                opcode
            }
        };
        let flag = |set: bool, flag: u32| if set { flag } else { 0 };
        let wr = ibv_send_wr {
            wr_id: work.id,
            next: ptr::null_mut(),
            sg_list: ptr::null_mut(),
            num_sge: entries(work.local),
            opcode,
            send_flags: flag(work.signalled, IBV_SEND_SIGNALED)
                | flag(work.solicited, IBV_SEND_SOLICITED)
                | flag(work.fenced, IBV_SEND_FENCE)
                | flag(work.inline && work.local.len > 0, IBV_SEND_INLINE),
            imm_data: work.immediate.unwrap_or(0).to_be(),
            wr,
            _other_transports: [0; 7],
        };
        Self { wr, sge: sge(work.local) }
    }
}

/// The number of scatter entries. An empty message has none, since to mlx5 a length of 0 means 2 GiB.
pub(super) fn entries(local: Sge) -> c_int {
    (local.len > 0).into()
}

pub(super) fn sge(local: Sge) -> ibv_sge {
    ibv_sge { addr: local.address, length: local.len, lkey: local.key }
}

/// Requests in libibverbs' form, each linked to the next. The requests point into their own allocation, so
/// that is held by a raw pointer, which stays valid when the chain moves.
pub(crate) struct Chain {
    requests: NonNull<[SendWr]>,
    /// The shape of all requests, if they have the same.
    shape: Option<Shape>,
}

// SAFETY: the chain owns its allocation, and every access takes `&mut self`.
unsafe impl Send for Chain {}
// SAFETY: as above.
unsafe impl Sync for Chain {}

/// The first and last of some consecutive requests of a chain.
pub(crate) struct Run {
    first: *mut SendWr,
    last: *mut SendWr,
    shape: Option<Shape>,
}

impl Chain {
    pub(crate) fn new(work: impl Iterator<Item = Work>) -> Self {
        let requests: Box<[_]> = work.map(|work| SendWr::new(&work)).collect();
        let shape = requests
            .first()
            .map(SendWr::shape)
            .filter(|&first| requests.iter().all(|one| one.shape() == first));
        let requests = NonNull::from(Box::leak(requests));
        for index in 0..requests.len() {
            // SAFETY: within the allocation. The last `next` points just past it, and is never followed,
            // because the `next` of a run's last request is null while the run is posted.
            unsafe {
                let request = requests.cast::<SendWr>().as_ptr().add(index);
                (*request).wr.sg_list = &raw mut (*request).sge;
                (*request).wr.next = request.add(1).cast();
            }
        }
        Self { requests, shape }
    }

    #[inline(always)]
    pub(crate) fn set_signal(&mut self, index: usize, id: Option<u64>) {
        assert!(index < self.requests.len(), "no request {index} in a list of {}", self.requests.len());
        // SAFETY: within the allocation, and the device reads a request only while it is being posted.
        let wr = unsafe { &mut (*self.requests.cast::<SendWr>().as_ptr().add(index)).wr };
        wr.wr_id = id.unwrap_or(0);
        wr.send_flags = wr.send_flags & !IBV_SEND_SIGNALED | if id.is_some() { IBV_SEND_SIGNALED } else { 0 };
    }

    #[inline(always)]
    pub(crate) fn run(&mut self, range: Range<usize>) -> Option<Run> {
        let requests = self.requests.cast::<SendWr>().as_ptr();
        (range.start < range.end && range.end <= self.requests.len()).then(|| Run {
            first: requests.wrapping_add(range.start),
            last: requests.wrapping_add(range.end - 1),
            shape: self.shape,
        })
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        // SAFETY: this is the box that `new` leaked.
        drop(unsafe { Box::from_raw(self.requests.as_ptr()) });
    }
}

impl Qp {
    /// # Safety
    /// The buffer is registered, and stays so until the queue pair is destroyed.
    #[inline(always)]
    pub(crate) unsafe fn post_recv(&mut self, id: u64, buffer: Sge) -> Result<()> {
        let mut sge = sge(buffer);
        let mut wr =
            ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list: &mut sge, num_sge: entries(buffer) };
        // SAFETY: the caller vouches for the buffer, and the request is copied during the call.
        match unsafe { (self.post_recv)(self.raw.get(), &mut wr, &mut ptr::null_mut()) } {
            0 => Ok(()),
            code => refusal("ibv_post_recv", code, 0),
        }
    }

    /// # Safety
    /// As for [`Qp::post_recv`], for each buffer.
    pub(crate) unsafe fn post_recv_list(
        &mut self,
        chain: &mut RecvChain,
        receives: impl Iterator<Item = (u64, Sge)>,
    ) -> Result<()> {
        let Some(first) = chain.link(receives) else { return Ok(()) };
        let mut refused = ptr::null_mut();
        // SAFETY: the caller vouches for the buffers, and the requests are copied during the call.
        match unsafe { (self.post_recv)(self.raw.get(), first, &mut refused) } {
            0 => Ok(()),
            code => refusal("ibv_post_recv", code, chain.position(refused)),
        }
    }

    /// # Safety
    /// As for [`Qp::post`].
    #[inline(always)]
    pub(crate) unsafe fn post_one(&mut self, work: &Work) -> Result<()> {
        let mut request = SendWr::new(work);
        let request = &raw mut request;
        // SAFETY: the request outlives the call; the caller vouches for the rest.
        unsafe {
            (*request).wr.sg_list = &raw mut (*request).sge;
            self.post(Run { first: request, last: request, shape: None }, 1)
        }
    }

    /// Rings the doorbell after every `each` requests, which is at least 1, and after the last.
    ///
    /// # Safety
    /// The run's chain is alive. Its requests passed `Work::check` for this queue pair, and their
    /// memory stays registered until the queue pair is destroyed.
    // Not inlined, so that its loop is optimised as this crate is, whatever the caller's settings.
    #[inline(never)]
    pub(crate) unsafe fn post(&mut self, run: Run, each: usize) -> Result<()> {
        // SAFETY: the caller vouches for the run, and each part is cut off from the rest for its call.
        unsafe {
            if let Some(extended) = &self.extended {
                return match (self.kind, run.shape) {
                    (QpType::Srd { qkey }, _) => {
                        let (ah, qp) = self.destination.as_ref().ok_or(NOT_CONNECTED)?;
                        let address =
                            |ex: *mut ibv_qp_ex| ((*ex).wr_set_ud_addr)(ex, ah.get(), qp.get(), qkey);
                        self.post_extended(extended.get(), (run, None), each, address)
                    }
                    (_, WRITE) => self.post_extended(extended.get(), (run, WRITE), each, |_| {}),
                    (_, INLINE_WRITE) => {
                        self.post_extended(extended.get(), (run, INLINE_WRITE), each, |_| {})
                    }
                    _ => self.post_extended(extended.get(), (run, None), each, |_| {}),
                };
            }
            if let QpType::Ud { qkey } = self.kind {
                self.address_datagrams(&run, qkey)?;
            }
            // Copied to locals, or the compiler would have to load them again after each call.
            let (post_send, qp) = (self.post_send, self.raw.get());
            let (mut first, end) = (run.first, run.last.add(1));
            let step = each.min(end.offset_from_unsigned(first)) * size_of::<SendWr>();
            let mut refused = ptr::null_mut();
            while first < end {
                let after = first.wrapping_byte_add(step).min(end);
                (*after.sub(1)).wr.next = ptr::null_mut();
                let code = post_send(qp, first.cast(), &mut refused);
                (*after.sub(1)).wr.next = after.cast();
                if code != 0 {
                    let posted = refused.addr().max(first.addr()) - run.first.addr();
                    return refusal("ibv_post_send", code, posted / size_of::<SendWr>());
                }
                first = after;
            }
            Ok(())
        }
    }

    /// # Safety
    /// The run's chain is alive.
    #[inline(never)]
    unsafe fn address_datagrams(&self, run: &Run, qkey: u32) -> Result<()> {
        let (ah, qp) = self.destination.as_ref().ok_or(NOT_CONNECTED)?;
        // SAFETY: the requests lie within the run, and the device reads them only while they are posted.
        unsafe {
            for index in 0..=run.last.offset_from_unsigned(run.first) {
                (*run.first.add(index)).wr.wr.ud =
                    ud_operands { ah: ah.get(), remote_qpn: qp.get(), remote_qkey: qkey };
            }
        }
        Ok(())
    }

    /// `address` finishes each request, on a queue pair whose requests each name their peer. It is inlined
    /// for each `shape`, so that the loop of a run of like requests has no branch on what they are.
    ///
    /// # Safety
    /// As for [`Qp::post`], and `qp` is this queue pair's extended form. All requests have `shape`, if given.
    #[inline(always)]
    unsafe fn post_extended(
        &self,
        qp: *mut ibv_qp_ex,
        (run, shape): (Run, Option<Shape>),
        each: usize,
        address: impl Fn(*mut ibv_qp_ex),
    ) -> Result<()> {
        // SAFETY: the queue pair was made with every operation used here, so those calls are set.
        // Each opcode reads the member of the union that `SendWr::new` wrote for it.
        unsafe {
            let mut rest =
                std::slice::from_raw_parts(run.first, run.last.offset_from_unsigned(run.first) + 1);
            let is_atomic = |request: &SendWr| request.wr.opcode >= IBV_WR_ATOMIC_CMP_AND_SWP;
            require(
                shape.is_some() || self.atomics || !rest.iter().any(is_atomic),
                "the device has no atomics",
            )?;
            while !rest.is_empty() {
                let (part, after) = rest.split_at(each.min(rest.len()));
                ((*qp).wr_start)(qp);
                for request @ SendWr { wr, sge } in part {
                    let Shape { opcode, payload } = shape.unwrap_or_else(|| request.shape());
                    (*qp).wr_id = wr.wr_id;
                    (*qp).wr_flags = wr.send_flags;
                    match opcode {
                        IBV_WR_RDMA_WRITE => {
                            ((*qp).wr_rdma_write)(qp, wr.wr.rdma.rkey, wr.wr.rdma.remote_addr)
                        }
                        IBV_WR_RDMA_WRITE_WITH_IMM => {
                            ((*qp).wr_rdma_write_imm)(
                                qp,
                                wr.wr.rdma.rkey,
                                wr.wr.rdma.remote_addr,
                                wr.imm_data,
                            );
                        }
                        IBV_WR_SEND => ((*qp).wr_send)(qp),
                        IBV_WR_SEND_WITH_IMM => ((*qp).wr_send_imm)(qp, wr.imm_data),
                        IBV_WR_RDMA_READ => ((*qp).wr_rdma_read)(qp, wr.wr.rdma.rkey, wr.wr.rdma.remote_addr),
                        IBV_WR_ATOMIC_CMP_AND_SWP => {
                            let atomic_operands { remote_addr, compare_add, swap, rkey } = wr.wr.atomic;
                            ((*qp).wr_atomic_cmp_swp)(qp, rkey, remote_addr, compare_add, swap);
                        }
                        _ => {
                            let atomic_operands { remote_addr, compare_add, rkey, .. } = wr.wr.atomic;
                            ((*qp).wr_atomic_fetch_add)(qp, rkey, remote_addr, compare_add);
                        }
                    }
                    match payload {
                        Payload::Inline => {
                            let data = ptr::with_exposed_provenance_mut(sge.addr as usize);
                            ((*qp).wr_set_inline_data)(qp, data, sge.length as usize);
                        }
                        Payload::Empty => ((*qp).wr_set_sge_list)(qp, 0, sge),
                        Payload::InMemory => ((*qp).wr_set_sge)(qp, sge.lkey, sge.addr, sge.length),
                    }
                    address(qp);
                }
                // On failure none of this part has been posted.
                match ((*qp).wr_complete)(qp) {
                    0 => rest = after,
                    code => {
                        return refusal(
                            "ibv_wr_complete",
                            code,
                            rest.as_ptr().offset_from_unsigned(run.first),
                        );
                    }
                }
            }
            Ok(())
        }
    }
}

#[cold]
pub(super) fn refusal(verb: &'static str, code: c_int, posted: usize) -> Result<()> {
    check(verb, code).map_err(|error| match error.raw_os_error() {
        Some(libc::ENOMEM | libc::ENOSPC) => Error::QueueFull { posted },
        _ => error,
    })
}
