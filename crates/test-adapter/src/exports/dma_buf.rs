//! The C entry points that register a dma-buf: libibverbs' own, and mlx5's for Data Direct.

use super::{call, object};
use crate::abi::*;
use nix::errno::Errno;
use std::ffi::{c_char, c_int};
use std::ptr;

/// Fails with any number, since the kernel has some that the C library does not name.
fn refuse(errno: c_int) -> *mut ibv_mr {
    Errno::set_raw(errno);
    ptr::null_mut()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    len: usize,
    address: u64,
    fd: c_int,
    access: c_int,
) -> *mut ibv_mr {
    match call(|nic| Ok(nic.gpu_settings().dma_buf_errno)) {
        Ok(Some(errno)) => refuse(errno),
        _ => object(|nic| nic.register_dma_buf(pd.into(), (fd, offset), (address, len), access as u32)),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn mlx5dv_reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    len: usize,
    address: u64,
    fd: c_int,
    access: c_int,
    mlx5_access: c_int,
) -> *mut ibv_mr {
    const DATA_DIRECT: c_int = 1;
    let Ok(gpu) = call(|nic| Ok(nic.gpu_settings())) else { return ptr::null_mut() };
    match (mlx5_access, &gpu.data_direct, gpu.data_direct_errno) {
        (0, ..) => ibv_reg_dmabuf_mr(pd, offset, len, address, fd, access),
        (DATA_DIRECT, Some(_), Some(errno)) => refuse(errno),
        (DATA_DIRECT, Some(_), None) => {
            object(|nic| nic.register_dma_buf(pd.into(), (fd, offset), (address, len), access as u32))
        }
        _ => refuse(libc::EINVAL),
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5dv_get_data_direct_sysfs_path(
    _: *mut ibv_context,
    out: *mut c_char,
    room: usize,
) -> c_int {
    let Ok(Some(address)) = call(|nic| Ok(nic.gpu_settings().data_direct.as_ref())) else {
        return libc::ENODEV;
    };
    let path = format!("/devices/pci0000:00/{address}\0");
    if path.len() > room {
        return libc::ENOSPC;
    }
    // SAFETY: `out` has `room` writable bytes.
    unsafe { out.copy_from_nonoverlapping(path.as_ptr().cast(), path.len()) };
    0
}
