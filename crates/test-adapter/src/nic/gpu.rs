//! The test adapter's regions of GPU memory, which the program's own address does not reach. The adapter maps
//! such memory a second time for itself, from its dma-buf or as a peer-memory module would.

#![allow(unsafe_code)]

use super::{Handle, Nic, Request};
use crate::abi::*;
use crate::rule::Verb;
use nix::errno::Errno;
use rdmakit_verbs::internal_unstable_engine::Buffer;
use std::ffi::{c_int, c_void};
use std::ptr;

/// The bit by which a remote key tells a requester that the memory is a GPU's.
pub(super) const GPU_KEY: u32 = 1 << 29;
/// mlx5 puts a payload of up to this size into its completion.
const SCATTERED: u32 = 64;

/// How a host's adapter treats GPU memory.
#[derive(Clone, Debug, Default)]
pub(crate) struct GpuSettings {
    peer_memory: bool,
    pub(crate) dma_buf_errno: Option<c_int>,
    /// The PCI address of the Data Direct function.
    pub(crate) data_direct: Option<String>,
    pub(crate) data_direct_errno: Option<c_int>,
    /// The most GPU memory that can be registered at once.
    bar: Option<usize>,
    /// These take the place of `delivers` for data that leaves or enters the GPU, and for the peer's GPU.
    out_delivers: Option<f64>,
    in_delivers: Option<f64>,
    peer_delivers: Option<f64>,
    hangs: bool,
}

impl GpuSettings {
    pub(crate) fn set(&mut self, key: &str, value: &str) -> Option<()> {
        let percent = || value.parse().ok().filter(|percent| (0.1..=1000.0).contains(percent));
        match key {
            "peer-memory" => self.peer_memory = value.parse().ok()?,
            "dma-buf-errno" => self.dma_buf_errno = Some(value.parse().ok()?),
            "data-direct" => self.data_direct = Some(value.into()),
            "data-direct-errno" => self.data_direct_errno = Some(value.parse().ok()?),
            "gpu-bar" => self.bar = Some(value.parse().ok()?),
            "gpu-hangs" => self.hangs = value.parse().ok()?,
            "gpu-out-delivers" => self.out_delivers = Some(percent()?),
            "gpu-in-delivers" => self.in_delivers = Some(percent()?),
            "gpu-peer-delivers" => self.peer_delivers = Some(percent()?),
            _ => return None,
        }
        Some(())
    }
}

/// The adapter's own mapping of a region's pages.
pub(super) struct View {
    start: usize,
    len: usize,
}

impl View {
    fn of(start: *mut c_void, len: usize) -> Verb<Self> {
        if start == libc::MAP_FAILED {
            Err(Errno::last())
        } else {
            Ok(Self { start: start.expose_provenance(), len })
        }
    }

    fn bytes_from(&self, lead: usize) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(ptr::with_exposed_provenance_mut(self.start + lead), self.len - lead)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and its region has gone.
        unsafe { libc::munmap(self.bytes_from(0).cast(), self.len) };
    }
}

fn page_offset(address: u64) -> usize {
    // SAFETY: the call takes no pointer.
    (address % unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64) as usize
}

/// Whether `start` is mapped and may not be read, as a GPU's memory is.
pub(crate) fn is_gpu_memory(start: *mut c_void) -> bool {
    let mut byte = 0u8;
    let [here, there] = [(&raw mut byte).cast(), start].map(|iov_base| libc::iovec { iov_base, iov_len: 1 });
    // SAFETY: the kernel checks both addresses, and writes only `byte`.
    unsafe {
        libc::msync(start.wrapping_byte_sub(page_offset(start.addr() as u64)), 1, libc::MS_ASYNC) == 0
            && libc::process_vm_readv(libc::getpid(), &here, 1, &there, 1, 0) < 0
            && Errno::last() == Errno::EFAULT
    }
}

impl Nic {
    pub(crate) fn gpu_settings(&self) -> &'static GpuSettings {
        &self.settings.gpu
    }

    pub(crate) fn register_peer_memory(
        &mut self,
        domain: Handle,
        memory: *mut [u8],
        address: u64,
        access: u32,
    ) -> Verb<*mut ibv_mr> {
        if !self.settings.gpu.peer_memory {
            return Err(Errno::EFAULT);
        }
        let lead = page_offset(memory.addr() as u64);
        let (first_page, len) = (memory.cast::<c_void>().wrapping_byte_sub(lead), lead + memory.len());
        // SAFETY: an old size of 0 makes a second mapping of shared pages, and leaves the first as it is.
        let view = View::of(unsafe { libc::mremap(first_page, 0, len, libc::MREMAP_MAYMOVE) }, len)?;
        // SAFETY: the range is the mapping just made.
        Errno::result(unsafe {
            libc::mprotect(view.bytes_from(0).cast(), len, libc::PROT_READ | libc::PROT_WRITE)
        })?;
        self.register_view(domain, (view, lead), (address, memory.cast()), access)
    }

    pub(crate) fn register_dma_buf(
        &mut self,
        domain: Handle,
        (fd, offset): (c_int, u64),
        (address, len): (u64, usize),
        access: u32,
    ) -> Verb<*mut ibv_mr> {
        // SAFETY: the call takes no pointer, and the kernel checks the descriptor.
        let size = Errno::result(unsafe { libc::lseek(fd, 0, libc::SEEK_END) })? as u64;
        let lead = page_offset(offset);
        if len == 0 || offset.saturating_add(len as u64) > size || lead != page_offset(address) {
            return Err(Errno::EINVAL);
        }
        let (protection, first_page) =
            (libc::PROT_READ | libc::PROT_WRITE, (offset - lead as u64) as libc::off_t);
        // SAFETY: a new mapping, at an address of the kernel's choosing, aliases nothing.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), lead + len, protection, libc::MAP_SHARED, fd, first_page) };
        // libibverbs gives the offset as the region's address.
        let shown = ptr::without_provenance_mut(offset as usize);
        self.register_view(domain, (View::of(start, lead + len)?, lead), (address, shown), access)
    }

    fn register_view(
        &mut self,
        domain: Handle,
        (view, lead): (View, usize),
        (address, shown): (u64, *mut c_void),
        access: u32,
    ) -> Verb<*mut ibv_mr> {
        let used: usize = self.regions.iter().filter_map(|(_, region)| Some(region.gpu.as_ref()?.len)).sum();
        if self.settings.gpu.bar.is_some_and(|bar| used + view.len > bar) {
            return Err(Errno::ENOMEM);
        }
        // SAFETY: the region keeps the view, and has just been made.
        unsafe {
            let raw = self.register(domain, view.bytes_from(lead), address, access)?;
            ((*raw).addr, (*raw).rkey) = (shown, (*raw).rkey | GPU_KEY);
            self.regions.get(raw.into())?.gpu = Some(view);
            Ok(raw)
        }
    }

    fn is_on_gpu(&self, key: u32) -> bool {
        self.regions.find(|region| region.key == key && region.gpu.is_some()).is_some()
    }

    /// Ends the process if `buffer` is a small one in GPU memory and scatter to CQE is on. mlx5 would crash
    /// when it copied the payload out of the completion.
    pub(super) fn scatter_to_cqe(&self, (address, len, key): Buffer) {
        let is_on = || std::env::var_os("MLX5_SCATTER_TO_CQE").is_none_or(|value| value != "0");
        if (1..=SCATTERED).contains(&len) && self.is_on_gpu(key) && is_on() {
            eprintln!("test-adapter: scatter to CQE would write to GPU memory at {address:#x}");
            std::process::abort();
        }
    }

    /// How long a request whose buffer has the engine's `key` waits for its completion, with the link free.
    pub(super) fn gpu_hang(&self, key: u32) -> std::time::Duration {
        std::time::Duration::from_secs(if self.settings.gpu.hangs && self.is_on_gpu(key) { 3600 } else { 0 })
    }

    /// How many times longer than usual the link takes over `request`, whose buffer has the engine's `key`.
    pub(super) fn gpu_slowdown(&self, request: &Request, key: u32) -> f64 {
        let gpu = &self.settings.gpu;
        let own = if request.fetches() { gpu.in_delivers } else { gpu.out_delivers }
            .filter(|_| self.is_on_gpu(key));
        let peers = gpu.peer_delivers.filter(|_| request.key & GPU_KEY != 0);
        own.into_iter().chain(peers).map(|percent| self.settings.delivers / percent).fold(1.0, f64::max)
    }
}
