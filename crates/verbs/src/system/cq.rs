//! libibverbs' completion queues and completion channels.

use super::abi::{self, ibv_comp_channel, ibv_cq};
use super::thread_domain::ThreadDomain;
use super::{Context, Pd, Raw, check, set_nonblocking};
use crate::provider::OTHER_CONTEXT;
use crate::{Completion, Error, Notify, Result};
use std::ffi::c_int;
use std::io::ErrorKind;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

/// The makers whose provider has been tested without its locks: mlx5, under both its ids.
const LOCK_FREE_VENDORS: [u32; 2] = [0x02c9, 0x15b3];

/// What a completion queue is asked to be. Only the plain kind is no `ibv_cq_ex`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "internal-unstable"), allow(dead_code))]
pub(crate) enum CqKind {
    Plain,
    Timestamped,
    /// The provider locks neither the queue nor its RC queue pairs. Where it cannot, the queue is plain.
    SingleThreaded,
}

pub(crate) struct Channel {
    raw: Raw<ibv_comp_channel>,
    context: Arc<Context>,
}

impl Channel {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        // SAFETY: the context is open.
        let raw = unsafe { (context.library().ibv_create_comp_channel)(context.raw()) };
        let channel = Self { raw: Raw::new("ibv_create_comp_channel", raw)?, context: Arc::clone(context) };
        set_nonblocking(channel.as_fd())?;
        Ok(channel)
    }

    pub(crate) fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open for as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.raw.get()).fd) }
    }

    /// Takes all waiting events and returns whether there was any. Each is acknowledged at once, since
    /// destroying a queue waits for that.
    pub(crate) fn take_events(&self) -> Result<bool> {
        let library = self.context.library();
        let mut any = false;
        loop {
            let (mut cq, mut user) = (ptr::null_mut(), ptr::null_mut());
            // SAFETY: the call writes only the two pointers.
            match check("ibv_get_cq_event", unsafe {
                (library.ibv_get_cq_event)(self.raw.get(), &mut cq, &mut user)
            }) {
                Ok(()) => any = true,
                Err(Error::Verb { cause, .. }) if cause.kind() == ErrorKind::WouldBlock => return Ok(any),
                Err(error) => return Err(error),
            }
            // SAFETY: a queue with an unacknowledged event cannot have been destroyed.
            unsafe { (library.ibv_ack_cq_events)(cq, 1) };
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its queues each held an `Arc` of it, so none is in use.
        unsafe { (self.context.library().ibv_destroy_comp_channel)(self.raw.get()) };
    }
}

pub(crate) struct Cq {
    raw: Raw<ibv_cq>,
    poll: abi::PollCq,
    notify: Option<abi::ReqNotifyCq>,
    /// Set once the provider has refused to arm for solicited completions alone, as MANA's and EFA's do.
    arms_only_for_all: AtomicBool,
    kind: CqKind,
    /// The thread domain of a single-threaded queue's senders, made with the first of them.
    thread_domain: OnceLock<Option<ThreadDomain>>,
    _channel: Option<Arc<Channel>>,
    pub(super) context: Arc<Context>,
}

impl Cq {
    pub(crate) fn new(
        context: &Arc<Context>,
        entries: u32,
        channel: Option<&Arc<Channel>>,
        mut kind: CqKind,
    ) -> Result<Arc<Self>> {
        if channel.is_some_and(|channel| !Arc::ptr_eq(&channel.context, context)) {
            return Err(OTHER_CONTEXT);
        }
        let raw_channel = channel.map_or(ptr::null_mut(), |channel| channel.raw.get());
        let entries = c_int::try_from(entries).unwrap_or(c_int::MAX);
        // SAFETY: the context and the channel are open, and the queue holds on to both.
        unsafe {
            let poll = (*context.raw()).poll_cq.ok_or(Error::errno("ibv_poll_cq", libc::EOPNOTSUPP))?;
            let create = context.extended::<abi::CreateCqEx>(abi::before_context::CREATE_CQ_EX);
            let mut attr = abi::ibv_cq_init_attr_ex {
                cqe: entries.cast_unsigned(),
                channel: raw_channel,
                wc_flags: abi::IBV_WC_EX_WITH_BYTE_LEN | abi::IBV_WC_EX_WITH_IMM | abi::IBV_WC_EX_WITH_QP_NUM,
                ..Default::default()
            };
            let mut raw: *mut ibv_cq = match (kind, create) {
                (CqKind::Timestamped, _) => {
                    attr.wc_flags |= abi::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
                    create.ok_or(Error::unsupported("ibv_create_cq_ex"))?(context.raw(), &mut attr).cast()
                }
                (CqKind::SingleThreaded, Some(create))
                    if LOCK_FREE_VENDORS.contains(&context.attr().vendor_id) =>
                {
                    attr.comp_mask = abi::IBV_CQ_INIT_ATTR_MASK_FLAGS;
                    attr.flags = abi::IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
                    create(context.raw(), &mut attr).cast()
                }
                _ => ptr::null_mut(),
            };
            if raw.is_null() && kind != CqKind::Timestamped {
                kind = CqKind::Plain;
                raw = (context.library().ibv_create_cq)(
                    context.raw(),
                    entries,
                    ptr::null_mut(),
                    raw_channel,
                    0,
                );
            }
            Ok(Arc::new(Self {
                raw: Raw::new("ibv_create_cq", raw)?,
                poll,
                kind,
                thread_domain: OnceLock::new(),
                notify: (*context.raw()).req_notify_cq,
                arms_only_for_all: AtomicBool::new(false),
                _channel: channel.cloned(),
                context: Arc::clone(context),
            }))
        }
    }

    pub(super) fn raw(&self) -> *mut ibv_cq {
        self.raw.get()
    }

    /// The domain in which to make a queue pair of `pd` that sends on this queue.
    pub(super) fn domain_for(&self, pd: &Arc<Pd>) -> *mut abi::ibv_pd {
        let make = || (self.kind == CqKind::SingleThreaded).then(|| ThreadDomain::new(pd)).flatten();
        let domain = self.thread_domain.get_or_init(make).as_ref();
        domain.and_then(|domain| domain.parent_of(pd)).unwrap_or(pd.raw())
    }

    #[inline(always)]
    pub(crate) fn poll(&self, out: &mut [Completion]) -> Result<usize> {
        if self.kind == CqKind::SingleThreaded {
            return self
                .poll_extended(out)
                .map_err(|code| Error::errno("ibv_start_poll", code.saturating_abs()));
        }
        let room = c_int::try_from(out.len()).unwrap_or(c_int::MAX);
        // SAFETY: `Completion` is a transparent `ibv_wc`, and the call fills at most `room` of them.
        let count = unsafe { (self.poll)(self.raw(), room, out.as_mut_ptr().cast()) };
        usize::try_from(count).map_err(|_| Error::errno("ibv_poll_cq", libc::EIO))
    }

    /// `ibv_poll_cq` locks even a single-threaded queue, and these calls do not. The error is the provider's.
    // Not inlined, so that its loop is optimised as this crate is, whatever the caller's settings.
    #[inline(never)]
    fn poll_extended(&self, out: &mut [Completion]) -> std::result::Result<usize, c_int> {
        let (cq, mut count) = (self.raw().cast::<abi::ibv_cq_ex>(), 0);
        if out.is_empty() {
            return Ok(0);
        }
        // SAFETY: the queue is an `ibv_cq_ex`, and is read only after a poll that found a completion. A poll
        // is ended exactly if its start succeeded.
        let code = unsafe {
            let mut code = ((*cq).start_poll)(cq, &mut abi::ibv_poll_cq_attr { comp_mask: 0 });
            while code == 0 {
                out[count] = Completion(current_completion(cq));
                count += 1;
                code = if count < out.len() { ((*cq).next_poll)(cq) } else { libc::ENOENT };
            }
            if count > 0 {
                ((*cq).end_poll)(cq);
            }
            code
        };
        if code == libc::ENOENT { Ok(count) } else { Err(code) }
    }

    pub(crate) fn poll_timestamped(&self) -> Option<Result<Option<(Completion, u64)>>> {
        let cq = (self.kind == CqKind::Timestamped).then(|| self.raw().cast::<abi::ibv_cq_ex>())?;
        // SAFETY: the queue was made with timestamps, and is read between the start and the end of a poll.
        Some(unsafe {
            match ((*cq).start_poll)(cq, &mut abi::ibv_poll_cq_attr { comp_mask: 0 }) {
                0 => {
                    let wc = current_completion(cq);
                    let ticks = if wc.status == 0 { ((*cq).read_completion_ts)(cq) } else { 0 };
                    ((*cq).end_poll)(cq);
                    Ok(Some((Completion(wc), ticks)))
                }
                libc::ENOENT => Ok(None),
                code => Err(Error::errno("ibv_start_poll", code.saturating_abs())),
            }
        })
    }

    pub(crate) fn arm(&self, notify: Notify) -> Result<()> {
        let solicited = notify == Notify::Solicited && !self.arms_only_for_all.load(Ordering::Relaxed);
        // SAFETY: the queue is alive.
        let code = self.notify.map(|arm| unsafe { arm(self.raw(), solicited.into()) });
        match check("ibv_req_notify_cq", code.unwrap_or(libc::EOPNOTSUPP)) {
            Err(Error::Unsupported { .. }) if solicited => {
                self.arms_only_for_all.store(true, Ordering::Relaxed);
                self.arm(Notify::All)
            }
            outcome => outcome,
        }
    }
}

/// Reads only the members that are defined for this completion, since each costs a call.
///
/// # Safety
/// A poll of `cq` has just found a completion, and `cq` was made with lengths, immediates and QP numbers.
#[inline(always)]
unsafe fn current_completion(cq: *mut abi::ibv_cq_ex) -> abi::ibv_wc {
    // SAFETY: the caller vouches for the queue.
    unsafe {
        let mut wc = abi::ibv_wc { wr_id: (*cq).wr_id, status: (*cq).status, ..Default::default() };
        wc.qp_num = ((*cq).read_qp_num)(cq);
        if wc.status != 0 {
            wc.vendor_err = ((*cq).read_vendor_err)(cq);
            return wc;
        }
        wc.opcode = ((*cq).read_opcode)(cq);
        if wc.opcode & abi::IBV_WC_RECV != 0 {
            (wc.byte_len, wc.wc_flags) = (((*cq).read_byte_len)(cq), ((*cq).read_wc_flags)(cq));
            if wc.wc_flags & abi::IBV_WC_WITH_IMM != 0 {
                wc.imm_data = ((*cq).read_imm_data)(cq);
            }
        }
        wc
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        // SAFETY: its queue pairs each held an `Arc` of it, so none is in use.
        unsafe { (self.context.library().ibv_destroy_cq)(self.raw()) };
    }
}
