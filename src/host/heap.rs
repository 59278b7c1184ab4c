//! Has glibc's allocator give freed memory back, so that a server does not stay at the size of its busiest
//! hour.

#![allow(unsafe_code)]

/// glibc would raise this threshold on the first large free, and from then on keep such blocks in each
/// thread's arena. Call it before other threads start.
pub fn unmap_large_blocks() {
    // SAFETY: it only sets a parameter of the allocator.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10)
    };
}

/// It holds the allocator's locks, so it is for when nothing is being measured.
pub fn trim() {
    // SAFETY: it touches only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}
