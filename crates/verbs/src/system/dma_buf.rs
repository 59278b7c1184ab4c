//! Registering a dma-buf, through libibverbs or through mlx5's Data Direct.
//!
//! Such a region's `addr` is its offset in the dma-buf, and never an address for a request.

use super::library::Mlx5Library;
use super::{Context, Mr, Pd, Raw, text};
use crate::{Access, Error, Result};
use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

const MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT: c_int = 1;

impl Context {
    /// mlx5's own functions, which must not be given another maker's device.
    fn mlx5(&self) -> Option<&'static Mlx5Library> {
        [0x02c9, 0x15b3].contains(&self.attr().vendor_id).then(Mlx5Library::get)?.ok()
    }

    pub(crate) fn data_direct_path(&self) -> Option<String> {
        let (query, mut path) = (self.mlx5()?.mlx5dv_get_data_direct_sysfs_path?, [0; 512]);
        // SAFETY: the context is open, and the call writes at most the length that it is given.
        (unsafe { query(self.raw(), path.as_mut_ptr(), path.len()) } == 0).then(|| text(&path))
    }
}

impl Mr {
    /// # Safety
    /// No Rust reference to the memory exists until [`Mr::deregister`] succeeds.
    pub(crate) unsafe fn of_dma_buf(
        pd: &Arc<Pd>,
        (fd, offset): (BorrowedFd<'_>, u64),
        (address, len): (u64, usize),
        access: Access,
    ) -> Result<Self> {
        const VERB: &str = "ibv_reg_dmabuf_mr";
        let register = pd.context.library().ibv_reg_dmabuf_mr.ok_or(Error::unsupported(VERB))?;
        // SAFETY: the domain and the descriptor are alive, and the kernel checks the range.
        unsafe {
            let raw = register(pd.raw(), offset, len, address, fd.as_raw_fd(), access.0 as c_int);
            Ok(Self::adopt(pd, Raw::new(VERB, raw)?))
        }
    }

    /// # Safety
    /// As for [`Mr::of_dma_buf`].
    pub(crate) unsafe fn of_data_direct(
        pd: &Arc<Pd>,
        (fd, offset): (BorrowedFd<'_>, u64),
        (address, len): (u64, usize),
        access: Access,
    ) -> Result<Self> {
        const VERB: &str = "mlx5dv_reg_dmabuf_mr";
        let register = pd.context.mlx5().and_then(|mlx5| mlx5.mlx5dv_reg_dmabuf_mr);
        let (register, direct) =
            (register.ok_or(Error::unsupported(VERB))?, MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT);
        // SAFETY: the domain and the descriptor are alive, and the kernel checks the range.
        unsafe {
            let raw = register(pd.raw(), offset, len, address, fd.as_raw_fd(), access.0 as c_int, direct);
            Ok(Self::adopt(pd, Raw::new(VERB, raw)?))
        }
    }
}
