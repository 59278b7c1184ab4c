//! Where one end's buffers come from. Each kind of memory is a [`MemorySource`], in a file of its own.

mod device;
mod gpu;
mod host;
mod scatter;

pub use gpu::{KeepGpusOpen, OpenGpus};
pub(super) use scatter::ScatterOff;
pub use scatter::install_scatter_switch;

use crate::model::{Fault, Memory};
use rdmakit_verbs::{Access, Backing, MemoryRegion, ProtectionDomain};

/// Allocates, registers, fills and reads back one kind of memory. The measuring loops see only the regions.
pub(super) trait MemorySource: Send {
    /// Allocates `len` zeroed bytes and registers them.
    fn allocate(&self, pd: &ProtectionDomain, len: usize, access: Access) -> Result<MemoryRegion, Fault>;

    fn write(&self, region: &mut MemoryRegion, offset: usize, data: &[u8]) -> Result<(), Fault> {
        Ok(region.write_at(offset, data)?)
    }

    fn read(&self, region: &MemoryRegion, offset: usize, out: &mut [u8]) -> Result<(), Fault> {
        Ok(region.read_at(offset, out)?)
    }

    /// How long data may take to show in this memory after its completion, if it can come late at all.
    fn late_data_wait(&self) -> Option<std::time::Duration> {
        None
    }
}

pub(super) fn source(kind: Memory) -> Box<dyn MemorySource> {
    match kind {
        Memory::Pinned => Box::new(host::HostMemory(Backing::Pinned)),
        Memory::HugePages => Box::new(host::HostMemory(Backing::HugePages)),
        Memory::OnDemand => Box::new(host::HostMemory(Backing::OnDemand)),
        Memory::ImplicitOnDemand => Box::new(host::HostMemory(Backing::ImplicitOnDemand)),
        Memory::Device => Box::new(device::DeviceMemory),
        Memory::Gpu(memory) => Box::new(gpu::GpuSource(memory)),
    }
}
