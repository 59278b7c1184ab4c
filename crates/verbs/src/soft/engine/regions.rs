//! The soft device's table of registered memory. Every access by key and address is checked here.

#![allow(unsafe_code)]

use super::table::Table;
use crate::Access;
use crate::request::Sge;
use std::ptr::NonNull;

/// Names a protection domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Domain(pub(crate) u64);

struct Region {
    domain: Domain,
    start: NonNull<u8>,
    /// The address that requests use for the first byte.
    address: u64,
    len: usize,
    access: Access,
}

// SAFETY: whoever registers a region promises that its memory is the engine's to use, from any thread.
unsafe impl Send for Region {}

#[derive(Default)]
pub(crate) struct Regions(Table<Region>);

impl Regions {
    /// Gives the region's key, which serves as both its local and its remote one.
    ///
    /// # Safety
    /// Until the key is removed, the memory stays mapped (and writable, if `access` has local write),
    /// and while a method of the engine runs, nothing else touches bytes that a request or a peer can reach.
    pub(crate) unsafe fn insert(
        &mut self,
        domain: Domain,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Option<u32> {
        self.0.insert(|_| Region { domain, start, address: start.addr().get() as u64, len, access })
    }

    #[cfg(feature = "internal-unstable")]
    pub(super) fn set_address(&mut self, key: u32, address: u64) {
        if let Some(region) = self.0.get_mut(key) {
            region.address = address;
        }
    }

    pub(crate) fn remove(&mut self, key: u32) {
        self.0.remove(key);
    }

    fn find(&self, domain: Domain, range: Sge, needed: Access) -> Option<NonNull<[u8]>> {
        if range.len == 0 {
            // The specification has an empty transfer's key go unchecked.
            return Some(NonNull::slice_from_raw_parts(NonNull::dangling(), 0));
        }
        let region =
            self.0.get(range.key).filter(|region| region.domain == domain && region.access.allows(needed))?;
        let offset = usize::try_from(range.address.checked_sub(region.address)?).ok()?;
        let len = range.len as usize;
        // SAFETY: the offset lies within the region.
        (offset.checked_add(len)? <= region.len)
            .then(|| NonNull::slice_from_raw_parts(unsafe { region.start.add(offset) }, len))
    }

    pub(crate) fn bytes(&self, domain: Domain, range: Sge, needed: Access) -> Option<&[u8]> {
        // SAFETY: the range lies in a registered region, and the borrow of `self` keeps out writers.
        self.find(domain, range, needed).map(|bytes| unsafe { bytes.as_ref() })
    }

    pub(crate) fn bytes_mut(&mut self, domain: Domain, range: Sge, needed: Access) -> Option<&mut [u8]> {
        // SAFETY: the range lies in a writable registered region, and `self` is borrowed exclusively.
        self.find(domain, range, needed | Access::LOCAL_WRITE).map(|mut bytes| unsafe { bytes.as_mut() })
    }
}
