//! Device memory (`ibv_dm`): memory on the adapter itself.

use super::abi::{self, before_context, ibv_dm};
use super::{Mr, Pd, Raw, check};
use crate::{Access, Error, Result};
use std::sync::Arc;

pub(crate) struct DeviceMemory {
    raw: Raw<ibv_dm>,
    free: abi::FreeDm,
    register: abi::RegDmMr,
    pd: Arc<Pd>,
}

impl DeviceMemory {
    pub(crate) fn zeroed(pd: &Arc<Pd>, len: usize) -> Result<Self> {
        let context = &pd.context;
        // SAFETY: each type is that member's.
        let (Some(allocate), Some(free), Some(register)) = (unsafe {
            (
                context.extended::<abi::AllocDm>(before_context::ALLOC_DM),
                context.extended::<abi::FreeDm>(before_context::FREE_DM),
                context.extended::<abi::RegDmMr>(before_context::REG_DM_MR),
            )
        }) else {
            return Err(Error::unsupported("ibv_alloc_dm"));
        };
        let length = len.checked_next_multiple_of(4).ok_or(Error::errno("ibv_alloc_dm", libc::ENOMEM))?;
        let mut attr = abi::ibv_alloc_dm_attr { length, log_align_req: 0, comp_mask: 0 };
        // SAFETY: the context is open.
        let raw = Raw::new("ibv_alloc_dm", unsafe { allocate(context.raw(), &mut attr) })?;
        let memory = Self { raw, free, register, pd: Arc::clone(pd) };
        memory.write(0, &vec![0; length])?;
        Ok(memory)
    }

    /// # Safety
    /// This memory outlives the registration.
    pub(crate) unsafe fn register(&self, len: usize, access: Access) -> Result<Mr> {
        let access = access.0 & !abi::IBV_ACCESS_RELAXED_ORDERING | abi::IBV_ACCESS_ZERO_BASED;
        // SAFETY: the domain and the memory are alive, and of one context.
        unsafe {
            let raw = (self.register)(self.pd.raw(), self.raw.get(), 0, len, access);
            Ok(Mr::adopt(&self.pd, Raw::new("ibv_reg_dm_mr", raw)?))
        }
    }

    pub(crate) fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let dm = self.raw.get();
        // SAFETY: the call writes only `out`, and checks the range on the device itself.
        let code = unsafe { ((*dm).memcpy_from_dm)(out.as_mut_ptr().cast(), dm, offset as u64, out.len()) };
        check("ibv_memcpy_from_dm", code)
    }

    pub(crate) fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        let dm = self.raw.get();
        // SAFETY: the call reads only `data`, and checks the range on the device itself.
        let code = unsafe { ((*dm).memcpy_to_dm)(dm, offset as u64, data.as_ptr().cast(), data.len()) };
        check("ibv_memcpy_to_dm", code)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: it is no longer registered, and is not used again.
        unsafe { (self.free)(self.raw.get()) };
    }
}
