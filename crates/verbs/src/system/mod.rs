//! The provider for real adapters: libibverbs, loaded at run time.
//!
//! Each handle owns one C object and holds an `Arc` of whatever must outlive it. libibverbs' several
//! error conventions end here.

#![allow(unsafe_code)]

pub(crate) mod abi;
#[cfg(test)]
mod abi_check;
mod cm;
mod context;
mod cq;
mod device;
mod device_memory;
mod dma_buf;
mod ece;
mod efa;
mod library;
mod memory;
mod port;
mod post;
mod qp;
mod receives;
mod srq;
mod thread_domain;

pub(crate) use cm::Id as CmId;
pub(crate) use context::Context;
pub(crate) use cq::{Channel, Cq, CqKind};
pub(crate) use device::Device;
pub(crate) use device_memory::DeviceMemory;
pub(crate) use memory::{Mr, Pd};
pub(crate) use post::Chain;
pub(crate) use qp::Qp;
pub(crate) use receives::RecvChain;
pub(crate) use srq::Srq;

use crate::{Error, Result};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use std::ffi::{c_char, c_int};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

/// A pointer to a libibverbs object.
struct Raw<T>(NonNull<T>);

// SAFETY: libibverbs' objects may be used from any thread. They lock themselves, except where the caller of
// `create_single_threaded_cq` has promised to use them from one at a time.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Raw<T> {
    /// Takes the result of a call that returns null and sets `errno`.
    fn new(verb: &'static str, pointer: *mut T) -> Result<Self> {
        NonNull::new(pointer).map(Self).ok_or_else(|| Error::last(verb))
    }

    #[inline]
    fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// Takes the result of a call that returns 0, an error number of either sign, or -1 with `errno` set.
fn check(verb: &'static str, code: c_int) -> Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(Error::last(verb)),
        _ => Err(Error::errno(verb, code.saturating_abs())),
    }
}

fn text(field: &[c_char]) -> String {
    let bytes: Vec<u8> = field.iter().map(|c| c.to_ne_bytes()[0]).take_while(|&byte| byte != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<()> {
    fcntl(fd, FcntlArg::F_GETFL)
        .and_then(|flags| fcntl(fd, FcntlArg::F_SETFL(OFlag::from_bits_retain(flags) | OFlag::O_NONBLOCK)))
        .map(drop)
        .map_err(|errno| Error::os("fcntl", errno))
}
