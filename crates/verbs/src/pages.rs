//! `Pages`: an anonymous mapping, with copies in and out that are safe while a device is using it.

#![allow(unsafe_code)]

use crate::{Error, Result};
use std::ptr::{self, NonNull};
use std::sync::atomic::{Ordering, fence};

const WORD: usize = size_of::<u64>();

/// A zeroed, page-aligned mapping that is reached only through raw pointers.
pub(crate) struct Pages {
    start: NonNull<u8>,
    len: usize,
    /// `len`, rounded up for huge pages, which are unmapped only whole.
    mapped: usize,
}

// SAFETY: the mapping belongs to no thread, and every access is an `unsafe fn` that states its rule.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    pub(crate) fn new(len: usize) -> Result<Self> {
        Self::map("mmap", len, len, 0)
    }

    pub(crate) fn huge(len: usize) -> Result<Self> {
        const VERB: &str = "mmap of 2 MiB huge pages";
        let mapped = len.checked_next_multiple_of(2 << 20).ok_or(Error::errno(VERB, libc::ENOMEM))?;
        Self::map(VERB, len, mapped, libc::MAP_HUGETLB | libc::MAP_HUGE_2MB)
    }

    fn map(verb: &'static str, len: usize, mapped: usize, kind: libc::c_int) -> Result<Self> {
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | kind);
        // SAFETY: a new anonymous mapping, at an address of the kernel's choosing, aliases nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), mapped, protection, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(Error::last(verb));
        }
        // After a fork, copy-on-write could leave the device with the child's copy of a pinned page.
        // Only older kernels do that, so a refusal is no reason to stop.
        // SAFETY: the range is the mapping just made.
        unsafe { libc::madvise(start, mapped, libc::MADV_DONTFORK) };
        let start = NonNull::new(start.cast()).ok_or(Error::errno("mmap", libc::ENOMEM))?;
        Ok(Self { start, len, mapped })
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Copies out with volatile reads, since a device, or a driver on another thread, may be writing.
    ///
    /// # Safety
    /// The range lies within the mapping, and no reference to it exists: every access is raw or volatile.
    pub(crate) unsafe fn read(&self, offset: usize, out: &mut [u8]) {
        let (head, rest) = out.split_at_mut(bytes_before_word(offset, out.len()));
        let (words, tail) = rest.as_chunks_mut::<WORD>();
        // SAFETY: `from` walks the caller's range once, and is aligned while it reads words.
        unsafe {
            let mut from = self.start.add(offset);
            for byte in head {
                *byte = from.read_volatile();
                from = from.add(1);
            }
            for word in words {
                *word = from.cast::<u64>().read_volatile().to_ne_bytes();
                from = from.add(WORD);
            }
            for byte in tail {
                *byte = from.read_volatile();
                from = from.add(1);
            }
        }
        // A caller that has seen a flag byte goes on to read the data that the flag announces.
        fence(Ordering::Acquire);
    }

    /// Copies in with volatile writes, since a device, or a driver on another thread, may be reading.
    ///
    /// # Safety
    /// The range lies within the mapping, and no reference to it exists: every access is raw or volatile.
    pub(crate) unsafe fn write(&self, offset: usize, data: &[u8]) {
        fence(Ordering::Release);
        let (head, rest) = data.split_at(bytes_before_word(offset, data.len()));
        let (words, tail) = rest.as_chunks::<WORD>();
        // SAFETY: `to` walks the caller's range once, and is aligned while it writes words.
        unsafe {
            let mut to = self.start.add(offset);
            for &byte in head {
                to.write_volatile(byte);
                to = to.add(1);
            }
            for &word in words {
                to.cast::<u64>().write_volatile(u64::from_ne_bytes(word));
                to = to.add(WORD);
            }
            for &byte in tail {
                to.write_volatile(byte);
                to = to.add(1);
            }
        }
    }
}

fn bytes_before_word(offset: usize, len: usize) -> usize {
    (offset.next_multiple_of(WORD) - offset).min(len)
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and its owner drops it only once no device can reach it.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.mapped) };
    }
}
