//! Protection domains and memory registration.

use super::abi::{IBV_ACCESS_RELAXED_ORDERING, ibv_mr, ibv_pd};
use super::{Context, Raw};
use crate::{Access, RemoteKey, Result};
use std::ptr::NonNull;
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
    pub(crate) unsafe fn new(pd: &Arc<Pd>, start: NonNull<u8>, len: usize, access: Access) -> Result<Self> {
        let (library, address) = (pd.context.library(), start.as_ptr().cast());
        // SAFETY: the caller vouches for the memory, and a new region's keys do not change.
        unsafe {
            // Only the newer entry point knows optional flags. A device that refuses one is asked again without.
            let mut raw = match library.ibv_reg_mr_iova2 {
                Some(register) if access.allows(Access::RELAXED_ORDERING) => {
                    register(pd.raw(), address, len, start.addr().get() as u64, access.0)
                }
                _ => std::ptr::null_mut(),
            };
            if raw.is_null() {
                raw = (library.ibv_reg_mr)(pd.raw(), address, len, access.0 & !IBV_ACCESS_RELAXED_ORDERING);
            }
            let raw = Raw::new("ibv_reg_mr", raw)?;
            let (local_key, remote_key) = ((*raw.get()).lkey, RemoteKey((*raw.get()).rkey));
            Ok(Self { raw, local_key, remote_key, pd: Arc::clone(pd) })
        }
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
