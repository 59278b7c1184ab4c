//! The test adapter's protection domains, memory regions and device memory.

#![allow(unsafe_code)]

use super::device::DEVICE_MEMORY;
use super::{Handle, Nic, Owned};
use crate::abi::*;
use crate::rule::{Rule, Verb};
use crate::settings::EfaOperations;
use nix::errno::Errno;
use std::ptr::NonNull;

/// The bit in which a local key differs from the remote one, so that neither works in the other's place.
pub(super) const LOCAL_KEY: u32 = 1 << 30;

pub(super) struct Domain {
    _raw: Owned<ibv_pd>,
    pub(super) context: Handle,
}

pub(super) struct Region {
    _raw: Owned<ibv_mr>,
    pub(super) context: Handle,
    domain: Handle,
    pub(super) key: u32,
    /// The adapter's mapping of the memory, if it is a GPU's.
    pub(super) gpu: Option<super::gpu::View>,
    relaxed: bool,
    device_memory: Option<Handle>,
}

pub(super) struct DeviceMemory {
    _raw: Owned<ibv_dm>,
    bytes: Owned<[u8]>,
}

impl Nic {
    pub(crate) fn alloc_pd(&mut self, context: Handle) -> Verb<*mut ibv_pd> {
        self.contexts.get(context)?;
        let raw = Owned::new(ibv_pd { context: context.pointer(), handle: 0 });
        Ok(self.domains.insert(raw.get(), Domain { _raw: raw, context }))
    }

    pub(crate) fn dealloc_pd(&mut self, domain: Handle) -> Verb {
        self.qps.require_none(|qp| qp.domain == domain)?;
        self.regions.require_none(|region| region.domain == domain)?;
        self.address_handles.require_none(|ah| ah.domain == domain)?;
        self.domains.remove(domain).map(drop)
    }

    /// Registers `memory`, which requests will know by `address`.
    ///
    /// # Safety
    /// Until it is deregistered, the memory stays mapped, with the rights that `access` names.
    pub(crate) unsafe fn register(
        &mut self,
        domain: Handle,
        memory: *mut [u8],
        address: u64,
        access: u32,
    ) -> Verb<*mut ibv_mr> {
        const KNOWN: u32 = (IBV_ACCESS_HUGETLB << 1) - 1;
        let context = self.domains.get(domain)?.context;
        let relaxed = access & IBV_ACCESS_RELAXED_ORDERING != 0;
        if !relaxed && self.settings.strict_delivers.is_some() {
            Rule::StrictOrdering.report("a region was registered without IBV_ACCESS_RELAXED_ORDERING");
        }
        // A device may ignore the optional flags.
        let access = access & !IBV_ACCESS_OPTIONAL_RANGE;
        Rule::Registration
            .require(access & !KNOWN == 0, format_args!("unknown access flags in {access:#x}"))?;
        Rule::Registration.require(
            access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) == 0
                || access & IBV_ACCESS_LOCAL_WRITE != 0,
            "remote write and atomics need local write access too",
        )?;
        let pageable = access & IBV_ACCESS_ON_DEMAND == 0 || self.profile().extended;
        Rule::Unsupported.require_or(Errno::EOPNOTSUPP, pageable, "on-demand paging")?;
        let lacking = match self.settings.efa_operations {
            EfaOperations::Sends => IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
            EfaOperations::Reads => IBV_ACCESS_REMOTE_WRITE,
            EfaOperations::Writes => 0,
        };
        Rule::Unsupported.require_or(
            Errno::EOPNOTSUPP,
            access & lacking == 0,
            "rights that this EFA lacks",
        )?;
        let mapped = NonNull::new(memory).filter(|&memory| is_mapped(memory)).ok_or_else(|| {
            Rule::Registration.refuse(Errno::EFAULT, "the range is empty or not all mapped")
        })?;
        let address = if access & IBV_ACCESS_ZERO_BASED != 0 { 0 } else { address };
        // SAFETY: the caller vouches for the memory. A program that touches the bytes of a transfer
        // in progress races with the engine, just as it would with an adapter's DMA.
        let key =
            unsafe { self.core.register(domain.0 as u64, mapped, address, access) }.ok_or(Errno::ENOMEM)?;
        let raw = Owned::new(ibv_mr {
            context: context.pointer(),
            pd: domain.pointer(),
            addr: memory.cast(),
            length: memory.len(),
            handle: key,
            lkey: key ^ LOCAL_KEY,
            rkey: key,
        });
        Ok(self.regions.insert(
            raw.get(),
            Region { _raw: raw, context, domain, key, gpu: None, relaxed, device_memory: None },
        ))
    }

    /// How many times longer than usual the link takes over a request whose buffer has the engine's `key`.
    pub(super) fn ordering_slowdown(&self, key: u32) -> f64 {
        let is_strict = |_: &f64| self.regions.find(|region| region.key == key && !region.relaxed).is_some();
        self.settings
            .strict_delivers
            .filter(is_strict)
            .map_or(1.0, |percent| self.settings.delivers / percent)
    }

    pub(crate) fn deregister(&mut self, region: Handle) -> Verb {
        self.core.deregister(self.regions.remove(region)?.key);
        Ok(())
    }

    /// Allocates device memory. `raw` holds the context and the functions.
    pub(crate) fn alloc_dm(&mut self, raw: ibv_dm, len: usize) -> Verb<*mut ibv_dm> {
        self.contexts.get(raw.context.into())?;
        let free =
            DEVICE_MEMORY - self.device_memory.iter().map(|(_, used)| used.bytes.get().len()).sum::<usize>();
        let detail = format_args!("{len} bytes of device memory, with {free} free");
        Rule::DeviceLimit.require_or(Errno::ENOMEM, (1..=free).contains(&len), detail)?;
        let (raw, bytes) = (Owned::new(raw), vec![0; len].into_boxed_slice().into());
        Ok(self.device_memory.insert(raw.get(), DeviceMemory { _raw: raw, bytes }))
    }

    pub(crate) fn free_dm(&mut self, memory: Handle) -> Verb {
        self.regions.require_none(|region| region.device_memory == Some(memory))?;
        self.device_memory.remove(memory).map(drop)
    }

    /// A range of device memory, valid for as long as the lock is held.
    pub(crate) fn dm_bytes(&mut self, memory: Handle, offset: u64, len: usize) -> Verb<*mut [u8]> {
        let bytes = self.device_memory.get(memory)?.bytes.get();
        let inside = offset.checked_add(len as u64).is_some_and(|end| end <= bytes.len() as u64);
        Rule::Registration.require_or(Errno::EFAULT, inside, "outside the device memory")?;
        Ok(std::ptr::slice_from_raw_parts_mut(bytes.cast::<u8>().wrapping_add(offset as usize), len))
    }

    pub(crate) fn register_dm(
        &mut self,
        domain: Handle,
        memory: Handle,
        (offset, len): (u64, usize),
        access: u32,
    ) -> Verb<*mut ibv_mr> {
        let zero_based = access & IBV_ACCESS_ZERO_BASED != 0;
        Rule::Registration.require(zero_based, "a region of device memory must be zero-based")?;
        let bytes = self.dm_bytes(memory, offset, len)?;
        // SAFETY: device memory is not freed while a region names it.
        let region = unsafe { self.register(domain, bytes, 0, access) }?;
        self.regions.get(region.into())?.device_memory = Some(memory);
        Ok(region)
    }
}

fn is_mapped(memory: NonNull<[u8]>) -> bool {
    // SAFETY: neither call touches memory; an asynchronous `msync` only looks the range up.
    unsafe {
        let lead = memory.addr().get() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let first_page = memory.cast::<u8>().as_ptr().wrapping_sub(lead);
        (1..isize::MAX as usize).contains(&memory.len())
            && libc::msync(first_page.cast(), memory.len() + lead, libc::MS_ASYNC) == 0
    }
}
