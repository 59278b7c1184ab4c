//! Memory regions: allocating and registering memory, copying in and out, and naming slices of it.

#![allow(unsafe_code)]

use crate::error::require;
use crate::pages::Pages;
use crate::provider::{Provider, either};
use crate::request::Sge;
use crate::system::abi;
use crate::{Error, ProtectionDomain, RemoteKey, Result, soft, system};
use std::any::Any;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{BitOr, Range};
use std::ptr::NonNull;
use std::sync::Arc;

/// What a device and its peers may do with memory. Combine with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access(pub(crate) u32);

impl Access {
    /// The device may only read the memory, as the source of sends and writes.
    pub const NONE: Self = Self(0);
    /// The device may put received messages and the results of reads and atomics there.
    pub const LOCAL_WRITE: Self = Self(abi::IBV_ACCESS_LOCAL_WRITE);
    /// Peers may write the memory. Includes [`Access::LOCAL_WRITE`], as adapters demand.
    pub const REMOTE_WRITE: Self = Self(abi::IBV_ACCESS_REMOTE_WRITE | abi::IBV_ACCESS_LOCAL_WRITE);
    /// Peers may read the memory.
    pub const REMOTE_READ: Self = Self(abi::IBV_ACCESS_REMOTE_READ);
    /// Peers may use atomics on the memory. Includes [`Access::LOCAL_WRITE`], as adapters demand.
    pub const REMOTE_ATOMIC: Self = Self(abi::IBV_ACCESS_REMOTE_ATOMIC | abi::IBV_ACCESS_LOCAL_WRITE);
    /// Lets the adapter reorder its writes on PCIe, which some hosts need for full speed. Ignored where
    /// it is not offered. Only a completion then proves that data has arrived; a last byte does not.
    pub const RELAXED_ORDERING: Self = Self(abi::IBV_ACCESS_RELAXED_ORDERING);

    pub(crate) const fn allows(self, wanted: Self) -> bool {
        self.0 & wanted.0 == wanted.0
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A place in a peer's memory, and the key to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct RemoteAddress {
    /// The address, as the peer registered it.
    pub address: u64,
    /// The region's key.
    pub key: RemoteKey,
}

impl RemoteAddress {
    /// The place `bytes` further on. The peer's device checks the bounds.
    #[must_use]
    pub const fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), key: self.key }
    }
}

/// The kind of memory that a region is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// Ordinary pages, which an adapter pins.
    Pinned,
    /// Pinned pages of 2 MiB, from the pool that the administrator has reserved.
    HugePages,
    /// Pages that the adapter faults in as it needs them.
    OnDemand,
    /// On-demand pages under one key for the whole address space. For that reason it allows no remote access.
    #[cfg(feature = "internal-unstable")]
    #[doc(hidden)]
    ImplicitOnDemand,
    /// The adapter's own memory. Adapters may demand that copies in and out are aligned to 4 bytes.
    ///
    /// The processor cannot reach it, so it cannot be sent inline. It takes receives and the results of reads
    /// and atomics only on a queue pair that was made while `MLX5_SCATTER_TO_CQE` was `0`, and never from a
    /// shared receive queue.
    #[cfg(feature = "internal-unstable")]
    #[doc(hidden)]
    Device,
}

enum Storage {
    Host(Pages),
    Device(system::DeviceMemory),
    /// Another driver's memory, which this owner keeps allocated.
    Foreign(Arc<dyn Any + Send + Sync>),
}

/// Memory and its registration, shared by a [`MemoryRegion`] and the queues that have used it.
pub(crate) struct Registration {
    handle: Provider<system::Mr, soft::Mr>,
    storage: ManuallyDrop<Storage>,
    /// The address that work requests use for the first byte. Device memory starts at 0.
    address: u64,
    len: usize,
    pub(crate) pd: ProtectionDomain,
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        let released = unsafe { either!(&self.handle, mr => mr.deregister()) };
        if released {
            // SAFETY: no device can reach the memory now, and it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.storage) };
        }
    }
}

fn register_pages(
    pd: &ProtectionDomain,
    pages: &Pages,
    access: Access,
    backing: Backing,
) -> Result<Provider<system::Mr, soft::Mr>> {
    let (start, len, paged) = (pages.start(), pages.len(), Access(access.0 | abi::IBV_ACCESS_ON_DEMAND));
    // SAFETY: `Registration` unmaps the pages only after deregistering them. They are touched under
    // the soft device's lock, or through a `Buffer` that no request names. The key to the whole address
    // space is of no use to a peer, and our own requests name only slices of the pages.
    unsafe {
        Ok(match (&*pd.0, backing) {
            (Provider::System(pd), Backing::OnDemand) => {
                Provider::System(system::Mr::new(pd, start.as_ptr(), len, paged)?)
            }
            #[cfg(feature = "internal-unstable")]
            (Provider::System(pd), Backing::ImplicitOnDemand) => {
                require(Access::LOCAL_WRITE.allows(access), "an implicit region allows only local access")?;
                Provider::System(system::Mr::new(pd, std::ptr::null_mut(), usize::MAX, paged)?)
            }
            (Provider::System(pd), _) => Provider::System(system::Mr::new(pd, start.as_ptr(), len, access)?),
            (Provider::Soft(pd), Backing::Pinned | Backing::HugePages) => {
                Provider::Soft(soft::Mr::new(pd, start, len, access)?)
            }
            (Provider::Soft(_), _) => return Err(Error::unsupported("this kind of memory on soft")),
        })
    }
}

/// Memory that a device can reach.
///
/// A region stays registered until it, and every queue pair that has had a request for it, is dropped, so
/// dropping it alone may not revoke its key. A copy that overlaps a transfer in progress sees some mix
/// of the old and new bytes.
pub struct MemoryRegion(Arc<Registration>);

impl MemoryRegion {
    pub(crate) fn new(pd: &ProtectionDomain, len: usize, access: Access, backing: Backing) -> Result<Self> {
        require(len > 0, "a memory region cannot be empty")?;
        let (handle, address, storage) = match (&*pd.0, backing) {
            #[cfg(feature = "internal-unstable")]
            (Provider::System(pd), Backing::Device) => {
                let memory = system::DeviceMemory::zeroed(pd, len)?;
                // SAFETY: `Registration` frees the memory only after deregistering it.
                (Provider::System(unsafe { memory.register(len, access)? }), 0, Storage::Device(memory))
            }
            _ => {
                let pages = if backing == Backing::HugePages { Pages::huge(len)? } else { Pages::new(len)? };
                let address = pages.start().as_ptr().expose_provenance() as u64;
                (register_pages(pd, &pages, access, backing)?, address, Storage::Host(pages))
            }
        };
        Ok(Self(Arc::new(Registration {
            handle,
            storage: ManuallyDrop::new(storage),
            address,
            len,
            pd: pd.clone(),
        })))
    }

    pub(crate) fn foreign(
        pd: &ProtectionDomain,
        mr: system::Mr,
        owner: Arc<dyn Any + Send + Sync>,
        (address, len): (u64, usize),
    ) -> Self {
        let (handle, storage) = (Provider::System(mr), ManuallyDrop::new(Storage::Foreign(owner)));
        Self(Arc::new(Registration { handle, storage, address, len, pd: pd.clone() }))
    }

    /// The owner that was given to `register_foreign`, which alone can copy in and out.
    #[cfg(feature = "internal-unstable")]
    #[doc(hidden)]
    pub fn foreign_owner(&self) -> Option<&(dyn Any + Send + Sync)> {
        if let Storage::Foreign(owner) = &*self.0.storage { Some(&**owner) } else { None }
    }

    /// Has the adapter fault in the pages of an on-demand region now, and waits for that.
    #[cfg(feature = "internal-unstable")]
    #[doc(hidden)]
    pub fn prefetch(&self) -> Result<()> {
        const STEP: usize = 1 << 30;
        let Provider::System(mr) = &self.0.handle else {
            return Err(Error::unsupported("prefetching on soft"));
        };
        let len = self.size();
        (0..len).step_by(STEP).try_for_each(|at| mr.prefetch(self.slice(at..len.min(at + STEP))?.sge))
    }

    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.0.len
    }

    /// The address of the first byte, and the key that a peer needs to reach it.
    pub fn remote_address(&self) -> RemoteAddress {
        RemoteAddress { address: self.address(), key: either!(&self.0.handle, mr => mr.remote_key()) }
    }

    /// Names a part of the region, shorter than 2 GiB, for a work request.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Result<Slice<'_>> {
        let len = range.end.checked_sub(range.start).ok_or(OUT_OF_BOUNDS)?;
        self.check(range.start, len)?;
        require(len <= LONGEST_SLICE, "a message is shorter than 2 GiB")?;
        let key = either!(&self.0.handle, mr => mr.local_key());
        let sge = Sge { address: self.address() + range.start as u64, len: len as u32, key };
        Ok(Slice { sge, region: Some(&self.0) })
    }

    /// Copies `out.len()` bytes out, starting at `offset`.
    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.check(offset, out.len())?;
        let _paused = self.pause_soft();
        match &*self.0.storage {
            // SAFETY: in bounds. No reference to the bytes exists, since a `Buffer` never lends its region.
            Storage::Host(pages) => unsafe { pages.read(offset, out) },
            Storage::Device(memory) => memory.read(offset, out)?,
            Storage::Foreign(_) => return Err(FOREIGN),
        }
        Ok(())
    }

    /// Copies `data` in, starting at `offset`.
    pub fn write_at(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        self.check(offset, data.len())?;
        let _paused = self.pause_soft();
        match &*self.0.storage {
            // SAFETY: in bounds. No reference to the bytes exists, since a `Buffer` never lends its region.
            Storage::Host(pages) => unsafe { pages.write(offset, data) },
            Storage::Device(memory) => memory.write(offset, data)?,
            Storage::Foreign(_) => return Err(FOREIGN),
        }
        Ok(())
    }

    /// The first byte. Panics unless the region is in host memory.
    pub(crate) fn start(&self) -> NonNull<u8> {
        match &*self.0.storage {
            Storage::Host(pages) => pages.start(),
            _ => unreachable!("buffers are always in host memory"),
        }
    }

    fn address(&self) -> u64 {
        self.0.address
    }

    fn check(&self, offset: usize, len: usize) -> Result<()> {
        if offset.checked_add(len).is_some_and(|end| end <= self.size()) {
            Ok(())
        } else {
            Err(OUT_OF_BOUNDS)
        }
    }

    fn pause_soft(&self) -> Option<impl Sized> {
        match &self.0.handle {
            Provider::System(_) => None,
            Provider::Soft(mr) => Some(mr.pause_device()),
        }
    }
}

/// mlx5 uses the top bit of a 32-bit length to mark inline data.
pub(crate) const LONGEST_SLICE: usize = (1 << 31) - 1;
const FOREIGN: Error = Error::Invalid("only its own driver can copy this memory");
const OUT_OF_BOUNDS: Error = Error::Invalid("the range lies outside the memory region");

/// A part of a [`MemoryRegion`], named for a work request.
#[derive(Clone, Copy)]
pub struct Slice<'a> {
    pub(crate) sge: Sge,
    pub(crate) region: Option<&'a Arc<Registration>>,
}

impl Slice<'_> {
    /// No bytes at all, for a message that carries only an immediate value or nothing.
    pub const EMPTY: Self = Self { sge: Sge { address: 0, len: 0, key: 0 }, region: None };

    /// Whether the processor can use the slice's address as a pointer. A provider does that to copy inline
    /// data, and to deliver a small message that came inside its completion (scatter to CQE).
    #[inline]
    pub(crate) fn is_cpu_reachable(&self) -> bool {
        self.region.is_none_or(|region| match *region.storage {
            Storage::Host(_) => true,
            Storage::Device(_) | Storage::Foreign(_) => false,
        })
    }
}

impl fmt::Debug for Slice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slice").field("len", &self.sge.len).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use crate::{Access, Context, Error, SoftConfig};

    /// Runs on soft, which pins nothing, so the 2 GiB are never touched.
    #[test]
    fn a_slice_is_shorter_than_2_gib() {
        let context = Context::open_soft(&SoftConfig::new("127.0.0.1:0".parse().unwrap())).unwrap();
        let region = context.alloc_pd().unwrap().register(1 << 31, Access::NONE).unwrap();
        assert!(region.slice(1..1 << 31).is_ok());
        assert!(matches!(region.slice(0..1 << 31), Err(Error::Invalid(_))));
    }
}
