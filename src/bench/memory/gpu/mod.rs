//! Buffers in GPU memory. The maker's driver is loaded only when a test asks for a GPU.

#![allow(unsafe_code)]

mod allocation;
mod cuda;
mod driver;
mod hip;
mod open;
#[cfg(test)]
mod tests;

pub use open::{KeepGpusOpen, OpenGpus};

use super::MemorySource;
use crate::host::tree::Node;
use crate::model::Fault;
use crate::model::gpu::{GpuApi, GpuFault, GpuMemory, Refusal, Registration};
use allocation::{Allocation, GPU_PAGE};
use driver::{Context, Driver};
use rdmakit_verbs::{Access, MemoryRegion, ProtectionDomain};
use std::sync::Arc;
use std::time::Duration;

/// Declares a header's types and constants under its own names, and lists them for the test of the headers.
macro_rules! declarations {
    (types { $($type:ident = $rust:ty,)* } constants { $($constant:ident = $value:literal,)* }) => {
        $(type $type = $rust;)*
        $(const $constant: std::ffi::c_int = $value;)*
        #[cfg(test)]
        pub(super) const SIZES: &[(&str, usize)] = &[$((stringify!($type), size_of::<$type>())),*];
        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, i32)] = &[$((stringify!($constant), $constant)),*];
    };
}
use declarations;

fn load(api: GpuApi) -> driver::Result<&'static dyn Driver> {
    match api {
        GpuApi::Cuda => cuda::load(),
        GpuApi::Rocm => hip::load(),
    }
}

pub(super) struct GpuSource(pub(super) GpuMemory);

impl MemorySource for GpuSource {
    fn allocate(&self, pd: &ProtectionDomain, len: usize, access: Access) -> Result<MemoryRegion, Fault> {
        let context = load(self.0.api)?.open(self.0.ordinal)?;
        match Allocation::registered(&context, pd, self.0.registration, (len, access))? {
            Ok(region) => Ok(region),
            Err(refusal) => Err(self.explain(&context, pd, (len, access), refusal)),
        }
    }

    fn write(&self, region: &mut MemoryRegion, offset: usize, data: &[u8]) -> Result<(), Fault> {
        allocation_of(region)?.write(offset, data)
    }

    fn read(&self, region: &MemoryRegion, offset: usize, out: &mut [u8]) -> Result<(), Fault> {
        allocation_of(region)?.read(offset, out)
    }

    /// A completion goes to host memory and its data to the GPU, by ways that PCIe does not keep in order.
    fn late_data_wait(&self) -> Option<Duration> {
        Some(Duration::from_millis(20))
    }
}

fn allocation_of(region: &MemoryRegion) -> Result<&Allocation, Fault> {
    let allocation = region.foreign_owner().and_then(|owner| owner.downcast_ref());
    Ok(allocation.ok_or(rdmakit_verbs::Error::Invalid("the region is not in GPU memory"))?)
}

impl GpuSource {
    /// Finds out why a way of registering, which a small trial has proved, fails for `len` bytes.
    fn explain(
        &self,
        context: &Arc<dyn Context>,
        pd: &ProtectionDomain,
        (len, access): (usize, Access),
        refusal: Refusal,
    ) -> Fault {
        let GpuMemory { api, ordinal, registration } = self.0;
        // Only peer memory counts against the locked-memory limit, and then host memory fails as well.
        if registration == Registration::PeerMemory
            && matches!(refusal.errno, Some(libc::ENOMEM | libc::EPERM))
            && let Err(error) = pd.register(len, access)
        {
            return error.into();
        }
        let halves = std::iter::successors(Some(len / 2), |len| Some(len / 2));
        let registers = |&len: &usize| {
            matches!(Allocation::registered(context, pd, registration, (len, access)), Ok(Ok(_)))
        };
        let largest = halves.take_while(|&len| len >= GPU_PAGE).find(registers).map(|len| len as u64);
        if largest.is_none() && !matches!(refusal.errno, Some(libc::ENOMEM | libc::EFAULT)) {
            return Fault::Verb { text: refusal.text, errno: refusal.errno };
        }
        let bus_id = || load(api).ok()?.list().ok()?.get(usize::from(ordinal))?.bus_id;
        let bar_bytes = bus_id().and_then(|id| crate::host::gpu::bar_bytes(&Node::this_machine(), id));
        GpuFault::BarFull { wanted: len as u64, largest, refusal, bar_bytes }.into()
    }
}
