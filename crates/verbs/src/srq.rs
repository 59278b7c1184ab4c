//! Shared receive queues: one queue of receives for several queue pairs.

#![allow(unsafe_code)]

use crate::error::require;
use crate::provider::Provider;
use crate::retained_regions::RetainedRegions;
use crate::{Error, ProtectionDomain, Result, Slice, system};
use parking_lot::Mutex;
use std::sync::Arc;

/// The provider's queue, which lives until its `SharedReceiveQueue` and all its queue pairs are dropped.
pub(crate) struct SrqInner {
    pub(crate) handle: system::Srq,
    pub(crate) pd: ProtectionDomain,
    /// The regions of the posted receives, moved here when the `SharedReceiveQueue` is dropped.
    regions: Mutex<RetainedRegions>,
}

impl Drop for SrqInner {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        if !unsafe { self.handle.destroy() } {
            self.regions.get_mut().leak();
        }
    }
}

/// Receives that any of several queue pairs may use up. Each completes where that queue pair's would.
///
/// The queue keeps every region that a receive has named until it and its queue pairs are dropped.
pub struct SharedReceiveQueue {
    pub(crate) shared: Arc<SrqInner>,
    /// Kept here rather than in `shared`, so that posting takes no lock.
    regions: RetainedRegions,
    chain: system::RecvChain,
}

impl SharedReceiveQueue {
    pub(crate) fn new(pd: &ProtectionDomain, depth: u32) -> Result<Self> {
        let Provider::System(system) = &*pd.0 else {
            return Err(Error::unsupported("a shared receive queue on soft"));
        };
        let handle = system::Srq::new(system, depth)?;
        Ok(Self {
            shared: Arc::new(SrqInner { handle, pd: pd.clone(), regions: Mutex::default() }),
            regions: RetainedRegions::default(),
            chain: system::RecvChain::default(),
        })
    }

    /// Posts a buffer for the next message that arrives on any of its queue pairs.
    #[inline]
    pub fn post_recv(&mut self, id: u64, buffer: Slice<'_>) -> Result<()> {
        self.check_and_retain(buffer)?;
        // SAFETY: the buffer lies in a region that is kept until the queue is destroyed.
        unsafe { self.shared.handle.post_recv(id, buffer.sge) }
    }

    /// Posts several buffers, each with its id, in one call to the device.
    #[cfg(feature = "internal-unstable")]
    #[doc(hidden)]
    pub fn post_recv_list(&mut self, receives: &[(u64, Slice<'_>)]) -> Result<()> {
        receives.iter().try_for_each(|&(_, buffer)| self.check_and_retain(buffer))?;
        let receives = receives.iter().map(|(id, buffer)| (*id, buffer.sge));
        // SAFETY: the buffers lie in regions that are kept until the queue is destroyed.
        unsafe { self.shared.handle.post_recv_list(&mut self.chain, receives) }
    }

    #[inline]
    fn check_and_retain(&mut self, buffer: Slice<'_>) -> Result<()> {
        // Any queue pair may use this receive, including one that scatters to its completions.
        require(buffer.is_cpu_reachable(), "a shared receive needs memory that the processor can reach")?;
        self.regions.retain(buffer, &self.shared.pd)
    }
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        *self.shared.regions.lock() = std::mem::take(&mut self.regions);
    }
}
