//! Buffers in the adapter's own memory, for `ibv_rc_pingpong -j`.

use super::MemorySource;
use crate::model::Fault;
use rdmakit_verbs::{Access, Backing, MemoryRegion, ProtectionDomain};

pub(super) struct DeviceMemory;

impl MemorySource for DeviceMemory {
    fn allocate(&self, pd: &ProtectionDomain, len: usize, access: Access) -> Result<MemoryRegion, Fault> {
        pd.register_backed(len, access, Backing::Device).map_err(|error| Fault::Unsupported {
            what: format!("the device gives no {len} bytes of device memory: {error}"),
        })
    }
}
