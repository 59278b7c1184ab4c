//! One queue of receives for several queue pairs.

#![allow(unsafe_code)]

use crate::error::require;
use crate::memory::Registration;
use crate::provider::Provider;
use crate::{Error, ProtectionDomain, Result, Slice, system};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::sync::Arc;

/// The queue itself, which its queue pairs keep alive.
pub(crate) struct Shared {
    pub(crate) handle: system::Srq,
    pub(crate) pd: ProtectionDomain,
    /// Every region that a receive has named, by address, kept until the queue is destroyed.
    regions: Mutex<HashMap<usize, Arc<Registration>>>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        if !unsafe { self.handle.destroy() } {
            // The device may still fill its receives.
            std::mem::forget(std::mem::take(self.regions.get_mut()));
        }
    }
}

/// Receives that any of several queue pairs may use up. Each completes where that queue pair's would.
pub struct SharedReceiveQueue {
    pub(crate) shared: Arc<Shared>,
    /// The last key looked up in `regions`.
    recent: usize,
}

impl SharedReceiveQueue {
    pub(crate) fn new(pd: &ProtectionDomain, depth: u32) -> Result<Self> {
        let Provider::System(system) = &*pd.0 else {
            return Err(Error::unsupported("a shared receive queue on soft"));
        };
        let handle = system::Srq::new(system, depth)?;
        Ok(Self { shared: Arc::new(Shared { handle, pd: pd.clone(), regions: Mutex::default() }), recent: 0 })
    }

    /// Posts a buffer for the next message that arrives on any of its queue pairs.
    #[inline]
    pub fn post_recv(&mut self, id: u64, buffer: Slice<'_>) -> Result<()> {
        if let Some(region) = buffer.region.filter(|region| Arc::as_ptr(region).addr() != self.recent) {
            require(region.pd.is(&self.shared.pd), "the memory region belongs to another protection domain")?;
            self.recent = Arc::as_ptr(region).addr();
            self.shared.regions.lock().entry(self.recent).or_insert_with(|| Arc::clone(region));
        }
        // SAFETY: the buffer lies in a region that is kept until the queue is destroyed.
        unsafe { self.shared.handle.post_recv(id, buffer.sge) }
    }
}
