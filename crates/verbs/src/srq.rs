//! One queue of receives for several queue pairs.

#![allow(unsafe_code)]

use crate::kept::Kept;
use crate::provider::Provider;
use crate::{Error, ProtectionDomain, Result, Slice, system};
use parking_lot::Mutex;
use std::sync::Arc;

/// The queue itself, which its queue pairs keep alive.
pub(crate) struct Shared {
    pub(crate) handle: system::Srq,
    pub(crate) pd: ProtectionDomain,
    /// The handle's, once that has been dropped.
    regions: Mutex<Kept>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        if !unsafe { self.handle.destroy() } {
            self.regions.get_mut().leak();
        }
    }
}

/// Receives that any of several queue pairs may use up. Each completes where that queue pair's would.
///
/// It keeps every region that a receive has named until it and its queue pairs are dropped.
pub struct SharedReceiveQueue {
    pub(crate) shared: Arc<Shared>,
    /// Here rather than in `shared`, so that posting takes no lock.
    regions: Kept,
}

impl SharedReceiveQueue {
    pub(crate) fn new(pd: &ProtectionDomain, depth: u32) -> Result<Self> {
        let Provider::System(system) = &*pd.0 else {
            return Err(Error::unsupported("a shared receive queue on soft"));
        };
        let handle = system::Srq::new(system, depth)?;
        Ok(Self {
            shared: Arc::new(Shared { handle, pd: pd.clone(), regions: Mutex::default() }),
            regions: Kept::default(),
        })
    }

    /// Posts a buffer for the next message that arrives on any of its queue pairs.
    #[inline]
    pub fn post_recv(&mut self, id: u64, buffer: Slice<'_>) -> Result<()> {
        self.regions.keep(buffer, &self.shared.pd)?;
        // SAFETY: the buffer lies in a region that is kept until the queue is destroyed.
        unsafe { self.shared.handle.post_recv(id, buffer.sge) }
    }
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        *self.shared.regions.lock() = std::mem::take(&mut self.regions);
    }
}
