//! Makes glibc's allocator return freed memory to the system, so that `serve` does not stay at its peak size.

#![allow(unsafe_code)]

/// Fixes the size from which blocks get a mapping of their own. glibc would otherwise raise it on the first
/// large free, and keep such blocks in each thread's arena. Call this before other threads start.
pub fn unmap_large_blocks() {
    // SAFETY: mallopt only sets a parameter of the allocator.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10)
    };
}

/// Returns free pages to the system. This holds the allocator's locks, so call it only between measurements.
pub fn trim() {
    // SAFETY: malloc_trim touches only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}
