//! Buffers in the host's own memory: ordinary pages, huge pages, or pages that the adapter faults in.

use super::MemorySource;
use crate::model::Fault;
use rdmakit_verbs::{Access, Backing, Error, MemoryRegion, ProtectionDomain};

pub(super) struct HostMemory(pub(super) Backing);

impl MemorySource for HostMemory {
    fn allocate(&self, pd: &ProtectionDomain, len: usize, access: Access) -> Result<MemoryRegion, Fault> {
        let refused = |error: Error| {
            let what = match (self.0, error.raw_os_error()) {
                (Backing::HugePages, Some(libc::ENOMEM)) if error.to_string().starts_with("mmap") => {
                    let pages = 2 * len.div_ceil(2 << 20);
                    format!("too few huge pages are free; raise vm.nr_hugepages by {pages}")
                }
                (Backing::OnDemand, _) => format!("the device refuses on-demand paging: {error}"),
                (Backing::ImplicitOnDemand, _) => {
                    format!("the device refuses implicit on-demand paging: {error}")
                }
                _ => return error.into(),
            };
            Fault::Unsupported { what }
        };
        let mut region = pd.register_backed(len, access, self.0).map_err(refused)?;
        // Touch every page: a software device pins nothing, and would read them all from one page of zeros.
        (0..len).step_by(4096).try_for_each(|offset| region.write_at(offset, &[0]))?;
        Ok(region)
    }
}
