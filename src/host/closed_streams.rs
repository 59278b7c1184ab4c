//! Whether standard input or output was closed when the program started, as by `<&-` or `>&-`.
//!
//! Rust's runtime opens /dev/null on a closed standard descriptor before `main`, after which it cannot be
//! told from a deliberate `>/dev/null`. So the descriptors are looked at earlier, by an ELF constructor.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};

/// Indexed by descriptor.
static CLOSED: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];

#[used]
// SAFETY: the section holds pointers to C functions, and this one needs nothing of Rust's runtime.
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = record;

extern "C" fn record() {
    for (number, closed) in CLOSED.iter().enumerate() {
        // SAFETY: F_GETFD touches no memory, and merely fails on a descriptor that is not open.
        closed.store(unsafe { libc::fcntl(number as RawFd, libc::F_GETFD) } < 0, Ordering::Relaxed);
    }
}

pub fn was_closed(stream: &impl AsRawFd) -> bool {
    CLOSED.get(stream.as_raw_fd() as usize).is_some_and(|closed| closed.load(Ordering::Relaxed))
}
