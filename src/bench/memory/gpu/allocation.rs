//! `Allocation`: a piece of GPU memory. It gives out no pointer, so only the driver's copies reach its bytes.

use super::driver::Context;
use crate::model::Fault;
use crate::model::gpu::{Refusal, Registration};
use rdmakit_verbs::{Access, ForeignMapping, MemoryRegion, ProtectionDomain};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

/// Smaller allocations share a page of the GPU, and need not start on a page of the host.
const ALLOCATION_UNIT: usize = 2 << 20;
/// The GPU's page as an adapter maps it, which is a multiple of every host's.
pub(super) const GPU_PAGE: usize = 64 << 10;

pub(super) struct Allocation {
    context: Arc<dyn Context>,
    address: u64,
    len: usize,
    /// The dma-buf, and the offset of `address` in it.
    export: Option<(OwnedFd, u64)>,
}

impl Allocation {
    /// Allocates `len` zeroed bytes and registers them. The inner error says why `registration` does not
    /// work.
    pub(super) fn registered(
        context: &Arc<dyn Context>,
        pd: &ProtectionDomain,
        registration: Registration,
        (len, access): (usize, Access),
    ) -> Result<Result<MemoryRegion, Refusal>, Fault> {
        let address =
            context.allocate(len.checked_next_multiple_of(ALLOCATION_UNIT).unwrap_or(usize::MAX))?;
        let mut memory = Self { context: Arc::clone(context), address, len, export: None };
        // SAFETY: the range has just been allocated.
        unsafe { context.zero(address, len) }?;
        if registration != Registration::PeerMemory {
            let over_pcie = registration != Registration::DmaBuf;
            // SAFETY: whole pages of the GPU lie within the whole units that were allocated.
            match unsafe { context.export(address, len.next_multiple_of(GPU_PAGE), over_pcie) } {
                Ok(export) => memory.export = Some(export),
                Err(text) => return Ok(Err(Refusal { registration, text, errno: None })),
            }
        }
        let memory = Arc::new(memory);
        let mapping = match (&memory.export, registration) {
            (None, _) => ForeignMapping::PeerMemory,
            (Some((fd, offset)), Registration::DataDirect) => ForeignMapping::DataDirect(fd.as_fd(), *offset),
            (Some((fd, offset)), _) => ForeignMapping::DmaBuf(fd.as_fd(), *offset),
        };
        // SAFETY: the range is freed only when `memory` is dropped, and no reference to it is ever made.
        let region = unsafe { pd.register_foreign(memory.clone(), (address, len), mapping, access) };
        Ok(region.map_err(|error| Refusal {
            registration,
            errno: error.raw_os_error(),
            text: error.to_string(),
        }))
    }

    fn address_of(&self, offset: usize, len: usize) -> Result<u64, Fault> {
        let is_inside = offset.checked_add(len).is_some_and(|end| end <= self.len);
        let outside = rdmakit_verbs::Error::Invalid("the range lies outside the GPU's buffer");
        if is_inside { Ok(self.address + offset as u64) } else { Err(outside.into()) }
    }

    pub(super) fn write(&self, offset: usize, data: &[u8]) -> Result<(), Fault> {
        // SAFETY: `address_of` has checked the range.
        Ok(unsafe { self.context.write(self.address_of(offset, data.len())?, data) }?)
    }

    pub(super) fn read(&self, offset: usize, out: &mut [u8]) -> Result<(), Fault> {
        // SAFETY: `address_of` has checked the range.
        Ok(unsafe { self.context.read(self.address_of(offset, out.len())?, out) }?)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // An open dma-buf would keep the memory in use.
        self.export = None;
        // SAFETY: a region drops its owner only once no device can reach the memory.
        unsafe { self.context.free(self.address) };
    }
}
