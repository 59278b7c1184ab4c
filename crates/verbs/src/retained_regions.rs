//! Keeps memory regions registered for as long as a work queue that has used them exists.

use crate::error::require;
use crate::memory::Registration;
use crate::{ProtectionDomain, Result, Slice};
use std::collections::HashMap;
use std::sync::Arc;

#[derive(Default)]
pub(crate) struct RetainedRegions {
    by_address: HashMap<usize, Arc<Registration>>,
    /// The addresses of the last two regions looked up, which saves a hash on most posts.
    recent: [usize; 2],
}

impl RetainedRegions {
    /// Holds on to the region of `slice`, after checking that it is in `pd`, the queue's protection domain.
    #[inline]
    pub(crate) fn retain(&mut self, slice: Slice<'_>, pd: &ProtectionDomain) -> Result<()> {
        let Some(region) = slice.region else { return Ok(()) };
        let key = Arc::as_ptr(region).addr();
        if !self.recent.contains(&key) {
            require(region.pd.is(pd), "the memory region belongs to another protection domain")?;
            self.by_address.entry(key).or_insert_with(|| Arc::clone(region));
            self.recent = [key, self.recent[0]];
        }
        Ok(())
    }

    /// Keeps the regions for ever, for a queue that the device would not destroy and may still run.
    pub(crate) fn leak(&mut self) {
        std::mem::forget(std::mem::take(self));
    }
}
