//! Completion queues and channels.

use super::abi::{self, ibv_comp_channel, ibv_cq};
use super::{Context, Raw, check, set_nonblocking};
use crate::provider::OTHER_CONTEXT;
use crate::{Completion, Error, Notify, Result};
use std::ffi::c_int;
use std::io::ErrorKind;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;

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

    /// Each event is acknowledged at once, since destroying a queue waits for that.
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
                Err(Error::Verb { source, .. }) if source.kind() == ErrorKind::WouldBlock => return Ok(any),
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
    _channel: Option<Arc<Channel>>,
    pub(super) context: Arc<Context>,
}

impl Cq {
    pub(crate) fn new(
        context: &Arc<Context>,
        entries: u32,
        channel: Option<&Arc<Channel>>,
    ) -> Result<Arc<Self>> {
        if channel.is_some_and(|channel| !Arc::ptr_eq(&channel.context, context)) {
            return Err(OTHER_CONTEXT);
        }
        let raw_channel = channel.map_or(ptr::null_mut(), |channel| channel.raw.get());
        let entries = c_int::try_from(entries).unwrap_or(c_int::MAX);
        // SAFETY: the context and the channel are open, and the queue holds on to both.
        unsafe {
            let poll = (*context.raw()).poll_cq.ok_or(Error::errno("ibv_poll_cq", libc::EOPNOTSUPP))?;
            let raw =
                (context.library().ibv_create_cq)(context.raw(), entries, ptr::null_mut(), raw_channel, 0);
            Ok(Arc::new(Self {
                raw: Raw::new("ibv_create_cq", raw)?,
                poll,
                notify: (*context.raw()).req_notify_cq,
                _channel: channel.cloned(),
                context: Arc::clone(context),
            }))
        }
    }

    pub(super) fn raw(&self) -> *mut ibv_cq {
        self.raw.get()
    }

    #[inline]
    pub(crate) fn poll(&self, out: &mut [Completion]) -> Result<usize> {
        let room = c_int::try_from(out.len()).unwrap_or(c_int::MAX);
        // SAFETY: `Completion` is a transparent `ibv_wc`, and the call fills at most `room` of them.
        let count = unsafe { (self.poll)(self.raw(), room, out.as_mut_ptr().cast()) };
        usize::try_from(count).map_err(|_| Error::errno("ibv_poll_cq", libc::EIO))
    }

    pub(crate) fn arm(&self, notify: Notify) -> Result<()> {
        // SAFETY: the queue is alive.
        let code =
            self.notify.map(|arm| unsafe { arm(self.raw(), c_int::from(notify == Notify::Solicited)) });
        check("ibv_req_notify_cq", code.unwrap_or(libc::EOPNOTSUPP))
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        // SAFETY: its queue pairs each held an `Arc` of it, so none is in use.
        unsafe { (self.context.library().ibv_destroy_cq)(self.raw()) };
    }
}
