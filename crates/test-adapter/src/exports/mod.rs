//! The C functions that programs call, by name or through a struct. Each turns C's arguments into the
//! adapter's, and the result into that function's own error convention.
//!
//! # Safety
//! Each function's contract is that of its manual page in rdma-core.

#![allow(unsafe_code, clippy::missing_safety_doc)]

mod completions;
mod device;
mod dma_buf;
mod efa;
mod memory;
mod queue_pairs;
mod unsupported;
mod work;

pub use completions::*;
pub use device::*;
pub use efa::*;
pub use memory::*;
pub use queue_pairs::*;

use crate::nic::{Locked, Nic};
use crate::rule::Verb;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::EventFd;
use std::ffi::c_int;
use std::os::fd::AsFd;
use std::sync::Arc;

/// Runs a verb under the lock. On failure `errno` is set last, when nothing can change it any more.
fn call<T>(verb: impl FnOnce(&mut Locked) -> Verb<T>) -> Verb<T> {
    Locked::acquire().and_then(|mut nic| verb(&mut nic)).inspect_err(|errno| errno.set())
}

/// For the functions that return 0 or an error number.
fn code(verb: impl FnOnce(&mut Locked) -> Verb) -> c_int {
    call(verb).map_or_else(|errno| errno as c_int, |()| 0)
}

/// For the functions that return 0 or -1.
fn status(verb: impl FnOnce(&mut Locked) -> Verb) -> c_int {
    call(verb).map_or(-1, |()| 0)
}

/// For the functions that return an object or null.
fn object<T>(verb: impl FnOnce(&mut Locked) -> Verb<*mut T>) -> *mut T {
    call(verb).unwrap_or(std::ptr::null_mut())
}

/// Reads an event as a `read` of its descriptor would: blocking, unless the program has turned that off.
fn await_event<T>(next: impl Fn(&mut Nic) -> Verb<Result<T, Arc<EventFd>>>) -> Verb<T> {
    loop {
        let fd = match call(|nic| next(nic))? {
            Ok(event) => return Ok(event),
            Err(fd) => fd,
        };
        if OFlag::from_bits_retain(fcntl(&fd, FcntlArg::F_GETFL)?).contains(OFlag::O_NONBLOCK) {
            Errno::EAGAIN.set();
            return Err(Errno::EAGAIN);
        }
        poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)?;
    }
}

/// Copies as much of `value` as fits in `room` bytes, and zeroes the rest of them.
///
/// # Safety
/// `out` has `room` writable bytes.
unsafe fn fill<T>(out: *mut T, room: usize, value: T) {
    // SAFETY: the caller vouches for `out`, and no more than `value`'s size is read.
    unsafe {
        out.cast::<u8>().write_bytes(0, room);
        out.cast::<u8>().copy_from_nonoverlapping((&raw const value).cast(), room.min(size_of::<T>()));
    }
}

/// # Safety
/// Unless `count` is 0, `first` points to that many values, which outlive the slice.
unsafe fn list<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller vouches for the values.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
}
