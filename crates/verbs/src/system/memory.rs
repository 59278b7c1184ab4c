//! libibverbs' protection domains and memory registration.

use super::abi::{self, IBV_ACCESS_RELAXED_ORDERING, ibv_mr, ibv_pd};
use super::{Context, Raw, check};
use crate::request::Sge;
use crate::{Access, Error, RemoteKey, Result};
use std::sync::Arc;

pub(crate) struct Pd {
    raw: Raw<ibv_pd>,
    pub(super) context: Arc<Context>,
}

impl Pd {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        // SAFETY: the context is open.
        let raw = Raw::new("ibv_alloc_pd", unsafe { (context.library().ibv_alloc_pd)(context.raw()) })?;
        Ok(Self { raw, context: Arc::clone(context) })
    }

    pub(super) fn raw(&self) -> *mut ibv_pd {
        self.raw.get()
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        // SAFETY: its regions and queue pairs each held an `Arc` of it, so none is in use.
        unsafe { (self.context.library().ibv_dealloc_pd)(self.raw()) };
    }
}

pub(crate) struct Mr {
    raw: Raw<ibv_mr>,
    local_key: u32,
    remote_key: RemoteKey,
    pd: Arc<Pd>,
}

impl Mr {
    /// # Safety
    /// The memory stays mapped, with no Rust reference to it, until [`Mr::deregister`] succeeds.
    pub(crate) unsafe fn new(pd: &Arc<Pd>, start: *mut u8, len: usize, access: Access) -> Result<Self> {
        let (library, address) = (pd.context.library(), start.cast());
        // SAFETY: the caller vouches for the memory.
        unsafe {
            // Only the newer entry point knows optional flags. If it refuses, the older one is tried.
            let mut raw = match library.ibv_reg_mr_iova2 {
                Some(register) if access.allows(Access::RELAXED_ORDERING) => {
                    register(pd.raw(), address, len, start.addr() as u64, access.0)
                }
                _ => std::ptr::null_mut(),
            };
            if raw.is_null() {
                raw = (library.ibv_reg_mr)(pd.raw(), address, len, access.0 & !IBV_ACCESS_RELAXED_ORDERING);
            }
            // Older kernels call on-demand paging invalid on a device that lacks it.
            let paged = access.0 & abi::IBV_ACCESS_ON_DEMAND != 0;
            match Raw::new("ibv_reg_mr", raw) {
                Err(error) if paged && error.raw_os_error() == Some(libc::EINVAL) => {
                    Err(Error::unsupported("ibv_reg_mr"))
                }
                raw => Ok(Self::adopt(pd, raw?)),
            }
        }
    }

    /// # Safety
    /// `raw` has just been registered in `pd`.
    pub(super) unsafe fn adopt(pd: &Arc<Pd>, raw: Raw<ibv_mr>) -> Self {
        // SAFETY: the region is alive, and its keys do not change.
        let (local_key, remote_key) = unsafe { ((*raw.get()).lkey, RemoteKey((*raw.get()).rkey)) };
        Self { raw, local_key, remote_key, pd: Arc::clone(pd) }
    }

    pub(crate) fn prefetch(&self, range: Sge) -> Result<()> {
        let (advice, flags) = (abi::IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, abi::IBV_ADVISE_MR_FLAG_FLUSH);
        // SAFETY: the type is that member's, and the call only reads the one entry.
        check("ibv_advise_mr", unsafe {
            let advise = self.pd.context.extended::<abi::AdviseMr>(abi::before_context::ADVISE_MR);
            advise.ok_or(Error::unsupported("ibv_advise_mr"))?(
                self.pd.raw(),
                advice,
                flags,
                &mut super::post::sge(range),
                1,
            )
        })
    }

    #[inline]
    pub(crate) fn local_key(&self) -> u32 {
        self.local_key
    }

    pub(crate) fn remote_key(&self) -> RemoteKey {
        self.remote_key
    }

    /// Returns whether the device has let go of the memory.
    ///
    /// # Safety
    /// Called at most once.
    pub(crate) unsafe fn deregister(&self) -> bool {
        // SAFETY: the region has not been deregistered yet.
        unsafe { (self.pd.context.library().ibv_dereg_mr)(self.raw.get()) == 0 }
    }
}
