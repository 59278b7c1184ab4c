//! libibverbs' shared receive queues.

use super::abi::{self, ibv_recv_wr, ibv_srq, ibv_srq_init_attr};
use super::{Pd, Raw, RecvChain, post};
use crate::request::Sge;
use crate::{Error, Result};
use std::ptr;
use std::sync::Arc;

pub(crate) struct Srq {
    raw: Raw<ibv_srq>,
    post: abi::PostSrqRecv,
    pd: Arc<Pd>,
}

impl Srq {
    pub(crate) fn new(pd: &Arc<Pd>, depth: u32) -> Result<Self> {
        let mut attr = ibv_srq_init_attr { max_wr: depth, max_sge: 1, ..Default::default() };
        // SAFETY: the domain and its context are alive.
        unsafe {
            let post = (*pd.context.raw()).post_srq_recv.ok_or(Error::unsupported("ibv_create_srq"))?;
            let raw = Raw::new("ibv_create_srq", (pd.context.library().ibv_create_srq)(pd.raw(), &mut attr))?;
            Ok(Self { raw, post, pd: Arc::clone(pd) })
        }
    }

    pub(super) fn raw(&self) -> *mut ibv_srq {
        self.raw.get()
    }

    /// # Safety
    /// The buffer is registered, and stays so until the queue is destroyed.
    #[inline]
    pub(crate) unsafe fn post_recv(&self, id: u64, buffer: Sge) -> Result<()> {
        let (mut sge, num_sge) = (post::sge(buffer), post::entries(buffer));
        let mut wr = ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list: &mut sge, num_sge };
        // SAFETY: the caller vouches for the buffer, and the request is copied during the call.
        match unsafe { (self.post)(self.raw(), &mut wr, &mut ptr::null_mut()) } {
            0 => Ok(()),
            code => post::refusal("ibv_post_srq_recv", code, 0),
        }
    }

    /// # Safety
    /// As for [`Srq::post_recv`], for each buffer.
    pub(crate) unsafe fn post_recv_list(
        &self,
        chain: &mut RecvChain,
        receives: impl Iterator<Item = (u64, Sge)>,
    ) -> Result<()> {
        let Some(first) = chain.link(receives) else { return Ok(()) };
        let mut refused = ptr::null_mut();
        // SAFETY: the caller vouches for the buffers, and the requests are copied during the call.
        match unsafe { (self.post)(self.raw(), first, &mut refused) } {
            0 => Ok(()),
            code => post::refusal("ibv_post_srq_recv", code, chain.position(refused)),
        }
    }

    /// Returns whether the device has let go of its requests.
    ///
    /// # Safety
    /// The handle is not used again.
    pub(crate) unsafe fn destroy(&mut self) -> bool {
        // SAFETY: the queue has not been destroyed yet.
        unsafe { (self.pd.context.library().ibv_destroy_srq)(self.raw()) == 0 }
    }
}
