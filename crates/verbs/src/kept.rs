//! The regions that a work queue's requests have named, which must outlive the queue.

use crate::error::require;
use crate::memory::Registration;
use crate::{ProtectionDomain, Result, Slice};
use std::collections::HashMap;
use std::sync::Arc;

#[derive(Default)]
pub(crate) struct Kept {
    by_address: HashMap<usize, Arc<Registration>>,
    /// The last two keys looked up: one for sends and one for receives, typically.
    recent: [usize; 2],
}

impl Kept {
    /// `pd` is the queue's own.
    #[inline]
    pub(crate) fn keep(&mut self, slice: Slice<'_>, pd: &ProtectionDomain) -> Result<()> {
        let Some(region) = slice.region else { return Ok(()) };
        let key = Arc::as_ptr(region).addr();
        if !self.recent.contains(&key) {
            require(region.pd.is(pd), "the memory region belongs to another protection domain")?;
            self.by_address.entry(key).or_insert_with(|| Arc::clone(region));
            self.recent = [key, self.recent[0]];
        }
        Ok(())
    }

    /// For a queue that the device would not destroy, and whose requests it may still run.
    pub(crate) fn leak(&mut self) {
        std::mem::forget(std::mem::take(self));
    }
}
