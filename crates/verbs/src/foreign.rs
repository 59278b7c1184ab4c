//! Registering memory that another driver owns and that the processor cannot reach, such as a GPU's.

#![allow(unsafe_code)]

use crate::provider::Provider;
use crate::{Access, Context, Error, MemoryRegion, ProtectionDomain, Result, system};
use std::any::Any;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

/// How the adapter's driver finds the pages of foreign memory.
#[derive(Clone, Copy, Debug)]
pub enum ForeignMapping<'a> {
    /// By their address, which a peer-memory module in the kernel claims.
    PeerMemory,
    /// Through a dma-buf, and the offset of the memory in it.
    DmaBuf(BorrowedFd<'a>, u64),
    /// As `DmaBuf`, but reached by the second PCI function of an mlx5 adapter.
    DataDirect(BorrowedFd<'a>, u64),
}

impl ProtectionDomain {
    /// Registers the `len` bytes at `address`, by which requests will know them. The region keeps `owner`
    /// until no device can reach the memory, and refuses to copy in or out.
    ///
    /// # Safety
    /// The range stays allocated for as long as `owner` lives, and no Rust reference to it exists.
    #[doc(hidden)]
    pub unsafe fn register_foreign(
        &self,
        owner: Arc<dyn Any + Send + Sync>,
        (address, len): (u64, usize),
        mapping: ForeignMapping<'_>,
        access: Access,
    ) -> Result<MemoryRegion> {
        let Provider::System(pd) = &*self.0 else {
            return Err(Error::unsupported("this kind of memory on soft"));
        };
        // SAFETY: the caller vouches for the range, and the region drops `owner` only after deregistering it.
        let mr = unsafe {
            match mapping {
                ForeignMapping::PeerMemory => {
                    system::Mr::new(pd, std::ptr::without_provenance_mut(address as usize), len, access)
                }
                ForeignMapping::DmaBuf(fd, offset) => {
                    system::Mr::of_dma_buf(pd, (fd, offset), (address, len), access)
                }
                ForeignMapping::DataDirect(fd, offset) => {
                    system::Mr::of_data_direct(pd, (fd, offset), (address, len), access)
                }
            }
        }?;
        Ok(MemoryRegion::foreign(self, mr, owner, (address, len)))
    }
}

impl Context {
    /// The sysfs path of the adapter's Data Direct function, without `/sys`, if it has one.
    #[doc(hidden)]
    pub fn data_direct_path(&self) -> Option<String> {
        match &self.0 {
            Provider::System(context) => context.data_direct_path(),
            Provider::Soft(_) => None,
        }
    }
}
