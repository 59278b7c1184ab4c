//! `Buffer`: registered memory usable as a `[u8]`, because the program and the device never own it at once.

#![allow(unsafe_code)]

use crate::error::require;
use crate::memory::LONGEST_SLICE;
use crate::{Access, Error, MemoryRegion, ProtectionDomain, Result, Slice};
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

/// Registered memory that is read and written in place, as a `[u8]`.
///
/// Posting it moves it into a [`MessageQueuePair`](crate::MessageQueuePair), which gives it back
/// once the device has finished with it. No peer has a key to it.
pub struct Buffer {
    /// Shared with the other buffers of one allocation, which cover other parts of it. The region never
    /// leaves this module, so nothing else can name these bytes.
    region: Arc<MemoryRegion>,
    offset: usize,
    len: usize,
}

impl Buffer {
    /// Each buffer takes a multiple of this many bytes, so that no two share a cache line.
    pub const ALIGNMENT: usize = 128;

    pub(crate) fn allocate(pd: &ProtectionDomain, count: usize, len: usize) -> Result<Vec<Self>> {
        require((1..=LONGEST_SLICE).contains(&len), "a buffer holds at least 1 byte and less than 2 GiB")?;
        let stride = len.next_multiple_of(Self::ALIGNMENT);
        let total = stride.checked_mul(count).ok_or(Error::Invalid("more buffers than memory can hold"))?;
        // Ordering may be relaxed, since a buffer is read only after its completion.
        let region = Arc::new(pd.register(total, Access::LOCAL_WRITE | Access::RELAXED_ORDERING)?);
        Ok((0..count)
            .map(|index| Self { region: Arc::clone(&region), offset: index * stride, len })
            .collect())
    }

    /// The first `len` bytes, for a work request. The buffer must stay untouched until that completes.
    #[inline]
    pub(crate) fn prefix(&self, len: usize) -> Result<Slice<'_>> {
        require(len <= self.len, "the message is longer than its buffer")?;
        self.region.slice(self.offset..self.offset + len)
    }

    #[inline]
    fn bytes(&self) -> NonNull<[u8]> {
        // SAFETY: `allocate` placed the buffer within the region.
        NonNull::slice_from_raw_parts(unsafe { self.region.start().add(self.offset) }, self.len)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped and initialised, and no other buffer covers them. The device
        // touches them only for a request, and a request owns its buffer, so there is none.
        unsafe { self.bytes().as_ref() }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `&mut self` excludes every other reference.
        unsafe { self.bytes().as_mut() }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).finish_non_exhaustive()
    }
}
