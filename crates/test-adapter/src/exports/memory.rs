//! The C entry points for protection domains, memory regions and device memory.

use super::{code, object};
use crate::abi::*;
use std::ffi::{c_int, c_void};
use std::ptr;

#[unsafe(no_mangle)]
pub extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    object(|nic| nic.alloc_pd(context.into()))
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    code(|nic| nic.dealloc_pd(pd.into()))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_reg_mr(
    pd: *mut ibv_pd,
    start: *mut c_void,
    len: usize,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: the contract is the same.
    unsafe { ibv_reg_mr_iova2(pd, start, len, start.addr() as u64, access) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    start: *mut c_void,
    len: usize,
    address: u64,
    access: u32,
) -> *mut ibv_mr {
    let memory = ptr::slice_from_raw_parts_mut(start.cast(), len);
    if crate::nic::is_gpu_memory(start) {
        return object(|nic| nic.register_peer_memory(pd.into(), memory, address, access));
    }
    // SAFETY: a program keeps its memory for as long as it is registered.
    object(|nic| unsafe { nic.register(pd.into(), memory, address, access) })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    code(|nic| nic.deregister(mr.into()))
}

pub(super) unsafe extern "C" fn alloc_dm(
    context: *mut ibv_context,
    attr: *mut ibv_alloc_dm_attr,
) -> *mut ibv_dm {
    let raw =
        ibv_dm { context, memcpy_to_dm: Some(copy_in), memcpy_from_dm: Some(copy_out), ..Default::default() };
    // SAFETY: `attr` is readable.
    object(|nic| nic.alloc_dm(raw, unsafe { (*attr).length }))
}

pub(super) extern "C" fn free_dm(dm: *mut ibv_dm) -> c_int {
    code(|nic| nic.free_dm(dm.into()))
}

pub(super) extern "C" fn reg_dm_mr(
    pd: *mut ibv_pd,
    dm: *mut ibv_dm,
    offset: u64,
    len: usize,
    access: u32,
) -> *mut ibv_mr {
    object(|nic| nic.register_dm(pd.into(), dm.into(), (offset, len), access))
}

unsafe extern "C" fn copy_in(dm: *mut ibv_dm, offset: u64, from: *const c_void, len: usize) -> c_int {
    // SAFETY: both ranges have `len` bytes, and the lock keeps the engine away.
    code(|nic| nic.dm_bytes(dm.into(), offset, len).map(|to| unsafe { ptr::copy(from, to.cast(), len) }))
}

unsafe extern "C" fn copy_out(to: *mut c_void, dm: *mut ibv_dm, offset: u64, len: usize) -> c_int {
    // SAFETY: as for `copy_in`.
    code(|nic| nic.dm_bytes(dm.into(), offset, len).map(|from| unsafe { ptr::copy(from.cast(), to, len) }))
}
