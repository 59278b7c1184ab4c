//! libibverbs' completion queues and completion channels.

use super::abi::{self, ibv_comp_channel, ibv_cq};
use super::{Context, Raw, check, set_nonblocking};
use crate::provider::OTHER_CONTEXT;
use crate::{Completion, Error, Notify, Result};
use std::ffi::c_int;
use std::io::ErrorKind;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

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
    /// Whether `raw` points to an `ibv_cq_ex` that records timestamps.
    timestamps: bool,
    _channel: Option<Arc<Channel>>,
    pub(super) context: Arc<Context>,
}

impl Cq {
    pub(crate) fn new(
        context: &Arc<Context>,
        entries: u32,
        channel: Option<&Arc<Channel>>,
        timestamps: bool,
    ) -> Result<Arc<Self>> {
        if channel.is_some_and(|channel| !Arc::ptr_eq(&channel.context, context)) {
            return Err(OTHER_CONTEXT);
        }
        let raw_channel = channel.map_or(ptr::null_mut(), |channel| channel.raw.get());
        let entries = c_int::try_from(entries).unwrap_or(c_int::MAX);
        // SAFETY: the context and the channel are open, and the queue holds on to both.
        unsafe {
            let poll = (*context.raw()).poll_cq.ok_or(Error::errno("ibv_poll_cq", libc::EOPNOTSUPP))?;
            let raw = if timestamps {
                let create = context.extended::<abi::CreateCqEx>(abi::before_context::CREATE_CQ_EX);
                let mut attr = abi::ibv_cq_init_attr_ex {
                    cqe: entries.cast_unsigned(),
                    channel: raw_channel,
                    wc_flags: abi::IBV_WC_EX_WITH_BYTE_LEN
                        | abi::IBV_WC_EX_WITH_IMM
                        | abi::IBV_WC_EX_WITH_QP_NUM
                        | abi::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP,
                    ..Default::default()
                };
                create.ok_or(Error::unsupported("ibv_create_cq_ex"))?(context.raw(), &mut attr).cast()
            } else {
                (context.library().ibv_create_cq)(context.raw(), entries, ptr::null_mut(), raw_channel, 0)
            };
            Ok(Arc::new(Self {
                raw: Raw::new("ibv_create_cq", raw)?,
                poll,
                timestamps,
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

    #[inline(always)]
    pub(crate) fn poll(&self, out: &mut [Completion]) -> Result<usize> {
        let room = c_int::try_from(out.len()).unwrap_or(c_int::MAX);
        // SAFETY: `Completion` is a transparent `ibv_wc`, and the call fills at most `room` of them.
        let count = unsafe { (self.poll)(self.raw(), room, out.as_mut_ptr().cast()) };
        usize::try_from(count).map_err(|_| Error::errno("ibv_poll_cq", libc::EIO))
    }

    pub(crate) fn poll_timestamped(&self) -> Option<Result<Option<(Completion, u64)>>> {
        let cq = self.timestamps.then(|| self.raw().cast::<abi::ibv_cq_ex>())?;
        // SAFETY: the queue was made with each member that is read, and they are read between the
        // start and the end of a poll. Of a failed completion, only those that are defined are.
        Some(unsafe {
            match ((*cq).start_poll)(cq, &mut abi::ibv_poll_cq_attr { comp_mask: 0 }) {
                0 => {
                    let mut wc =
                        abi::ibv_wc { wr_id: (*cq).wr_id, status: (*cq).status, ..Default::default() };
                    (wc.qp_num, wc.vendor_err) = (((*cq).read_qp_num)(cq), ((*cq).read_vendor_err)(cq));
                    let mut ticks = 0;
                    if wc.status == 0 {
                        (wc.opcode, wc.wc_flags) = (((*cq).read_opcode)(cq), ((*cq).read_wc_flags)(cq));
                        (wc.byte_len, wc.imm_data) = (((*cq).read_byte_len)(cq), ((*cq).read_imm_data)(cq));
                        ticks = ((*cq).read_completion_ts)(cq);
                    }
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

impl Drop for Cq {
    fn drop(&mut self) {
        // SAFETY: its queue pairs each held an `Arc` of it, so none is in use.
        unsafe { (self.context.library().ibv_destroy_cq)(self.raw()) };
    }
}
