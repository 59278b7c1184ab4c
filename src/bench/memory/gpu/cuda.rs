//! NVIDIA's GPUs, through the CUDA driver API of `libcuda.so.1`. No toolkit is needed.
//!
//! The functions without `_v2` that the library also exports take 32-bit sizes and pointers.

#![allow(non_camel_case_types)]

use super::driver::{self, Abilities, Context, Driver, Result, functions};
use crate::model::gpu::{BusId, GpuApi, GpuId};
use std::ffi::{c_char, c_int, c_uchar, c_uint, c_ulonglong, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{Arc, OnceLock};

super::declarations! {
    types {
        CUresult = c_int, CUdevice = c_int, CUcontext = *mut c_void, CUdeviceptr = u64,
        CUdevice_attribute = c_int, CUpointer_attribute = c_int, CUmemRangeHandleType = c_int,
        CUflushGPUDirectRDMAWritesTarget = c_int, CUflushGPUDirectRDMAWritesScope = c_int,
    }
    constants {
        CUDA_ERROR_NO_DEVICE = 100,
        CU_DEVICE_ATTRIBUTE_INTEGRATED = 18,
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED = 116,
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS = 117,
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING = 118,
        CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124,
        CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST = 1,
        CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER = 100,
        CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX = 0,
        CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER = 100,
        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS = 6,
        CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1,
        CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE = 1,
    }
}

functions! {
    Cuda;
    required {
        fn cuInit(c_uint) -> CUresult;
        fn cuDeviceGetCount(*mut c_int) -> CUresult;
        fn cuDeviceGet(*mut CUdevice, c_int) -> CUresult;
        fn cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice) -> CUresult;
        fn cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice) -> CUresult;
        fn cuDevicePrimaryCtxRelease_v2(CUdevice) -> CUresult;
        fn cuCtxSetCurrent(CUcontext) -> CUresult;
        fn cuCtxSynchronize() -> CUresult;
        fn cuMemAlloc_v2(*mut CUdeviceptr, usize) -> CUresult;
        fn cuMemFree_v2(CUdeviceptr) -> CUresult;
        fn cuMemsetD8_v2(CUdeviceptr, c_uchar, usize) -> CUresult;
        fn cuMemcpyHtoD_v2(CUdeviceptr, *const c_void, usize) -> CUresult;
        fn cuMemcpyDtoH_v2(*mut c_void, CUdeviceptr, usize) -> CUresult;
    }
    optional {
        fn cuDeviceGetName(*mut c_char, c_int, CUdevice) -> CUresult;
        fn cuDeviceGetPCIBusId(*mut c_char, c_int, CUdevice) -> CUresult;
        fn cuGetErrorName(CUresult, *mut *const c_char) -> CUresult;
        fn cuPointerSetAttribute(*const c_void, CUpointer_attribute, CUdeviceptr) -> CUresult;
        fn cuMemGetHandleForAddressRange(*mut c_void, CUdeviceptr, usize, CUmemRangeHandleType, c_ulonglong)
            -> CUresult;
        fn cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget, CUflushGPUDirectRDMAWritesScope)
            -> CUresult;
    }
}

/// Loads and initialises the driver. A failure is not kept, so `serve` picks up a later repair.
pub(super) fn load() -> Result<&'static dyn Driver> {
    static LOADED: OnceLock<Cuda> = OnceLock::new();
    if let Some(cuda) = LOADED.get() {
        return Ok(cuda);
    }
    // `libcuda.so` may be the toolkit's stub for linking.
    let cuda = driver::load(&["libcuda.so.1"], Cuda::resolve)?;
    // SAFETY: the call takes no pointer.
    cuda.check("cuInit", unsafe { (cuda.cuInit)(0) })?;
    Ok(LOADED.get_or_init(|| cuda))
}

impl Cuda {
    fn check(&self, call: &str, code: CUresult) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut name = std::ptr::null();
        // SAFETY: the call leaves null or a static string in `name`.
        unsafe {
            self.cuGetErrorName.inspect(|get| _ = get(code, &mut name));
            Err(driver::failure(GpuApi::Cuda, call, code, name))
        }
    }

    fn device(&self, ordinal: u16) -> Result<CUdevice> {
        let mut device = 0;
        // SAFETY: the call writes only `device`.
        self.check("cuDeviceGet", unsafe { (self.cuDeviceGet)(&mut device, ordinal.into()) })?;
        Ok(device)
    }

    /// `None` for an attribute that is newer than the driver.
    fn attribute(&self, device: CUdevice, attribute: CUdevice_attribute) -> Option<c_int> {
        let mut value = 0;
        // SAFETY: the call writes only `value`.
        (unsafe { (self.cuDeviceGetAttribute)(&mut value, attribute, device) } == 0).then_some(value)
    }
}

impl Driver for Cuda {
    fn list(&self) -> Result<Vec<GpuId>> {
        let mut count = 0;
        // SAFETY: the call writes only `count`.
        let code = unsafe { (self.cuDeviceGetCount)(&mut count) };
        self.check("cuDeviceGetCount", if code == 0 && count < 1 { CUDA_ERROR_NO_DEVICE } else { code })?;
        let describe = |ordinal| {
            let device = self.device(ordinal)?;
            let [bus_id, model] = [self.cuDeviceGetPCIBusId, self.cuDeviceGetName].map(|get| {
                // SAFETY: the call writes at most `len` bytes.
                get.and_then(|get| driver::text_from(|room, len| unsafe { get(room, len, device) }))
            });
            Ok(GpuId { api: GpuApi::Cuda, ordinal, bus_id: bus_id.and_then(|id| BusId::parse(&id)), model })
        };
        (0..count as u16).map(describe).collect()
    }

    fn open(&'static self, ordinal: u16) -> Result<Arc<dyn Context>> {
        let (device, mut handle) = (self.device(ordinal)?, std::ptr::null_mut());
        // SAFETY: the call writes only `handle`.
        self.check("cuDevicePrimaryCtxRetain", unsafe {
            (self.cuDevicePrimaryCtxRetain)(&mut handle, device)
        })?;
        let value = |attribute| self.attribute(device, attribute).unwrap_or(0);
        let is_ordered = value(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)
            >= CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
        let can_flush = value(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)
            & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST
            != 0;
        Ok(Arc::new(PrimaryContext { cuda: self, device, handle, flushes: can_flush && !is_ordered }))
    }
}

/// One reference to a GPU's primary context, which the whole process shares.
struct PrimaryContext {
    cuda: &'static Cuda,
    device: CUdevice,
    handle: CUcontext,
    /// Whether an adapter's writes must be flushed before the GPU is sure to see them.
    flushes: bool,
}

// SAFETY: the driver lets any number of threads have one context current.
unsafe impl Send for PrimaryContext {}
// SAFETY: as above.
unsafe impl Sync for PrimaryContext {}

impl PrimaryContext {
    /// Makes a call with this context current. That is for each thread to do, and one may serve many GPUs.
    fn call(&self, name: &str, call: impl FnOnce(&Cuda) -> CUresult) -> Result<()> {
        // SAFETY: the context is retained.
        self.cuda.check("cuCtxSetCurrent", unsafe { (self.cuda.cuCtxSetCurrent)(self.handle) })?;
        self.cuda.check(name, call(self.cuda))
    }

    /// Fills and copies to the GPU may return before the bytes are there for an adapter to read.
    fn synchronise(&self) -> Result<()> {
        // SAFETY: the call takes no pointer.
        self.call("cuCtxSynchronize", |cuda| unsafe { (cuda.cuCtxSynchronize)() })
    }
}

impl Context for PrimaryContext {
    fn abilities(&self) -> Abilities {
        let has = |attribute| self.cuda.attribute(self.device, attribute).map(|value| value != 0);
        Abilities {
            integrated: has(CU_DEVICE_ATTRIBUTE_INTEGRATED),
            peer_memory: has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED),
            dma_buf: has(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED),
        }
    }

    fn allocate(&self, len: usize) -> Result<u64> {
        let (mut address, on): (_, c_uint) = (0, 1);
        // SAFETY: the call writes only `address`.
        self.call("cuMemAlloc", |cuda| unsafe { (cuda.cuMemAlloc_v2)(&mut address, len) })?;
        if let Some(set) = self.cuda.cuPointerSetAttribute {
            // NVIDIA asks this of memory that an adapter reaches. A refusal is covered by `synchronise`.
            // SAFETY: the attribute's value is an `unsigned`, and the address has just been allocated.
            unsafe { set((&raw const on).cast(), CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address) };
        }
        Ok(address)
    }

    unsafe fn free(&self, address: u64) {
        // SAFETY: the caller vouches for the allocation. If the driver refuses, the memory leaks.
        let _ = self.call("cuMemFree", |cuda| unsafe { (cuda.cuMemFree_v2)(address) });
    }

    unsafe fn zero(&self, address: u64, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.call("cuMemsetD8", |cuda| unsafe { (cuda.cuMemsetD8_v2)(address, 0, len) })?;
        self.synchronise()
    }

    unsafe fn write(&self, address: u64, data: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the range, and the call reads only `data`.
        self.call("cuMemcpyHtoD", |cuda| unsafe {
            (cuda.cuMemcpyHtoD_v2)(address, data.as_ptr().cast(), data.len())
        })?;
        self.synchronise()
    }

    unsafe fn read(&self, address: u64, out: &mut [u8]) -> Result<()> {
        if let Some(flush) = self.cuda.cuFlushGPUDirectRDMAWrites.filter(|_| self.flushes) {
            // SAFETY: the call takes no pointer.
            self.call("cuFlushGPUDirectRDMAWrites", |_| unsafe {
                flush(
                    CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                    CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER,
                )
            })?;
        }
        // SAFETY: the caller vouches for the range, and the call writes only `out`.
        self.call("cuMemcpyDtoH", |cuda| unsafe {
            (cuda.cuMemcpyDtoH_v2)(out.as_mut_ptr().cast(), address, out.len())
        })
    }

    unsafe fn export(
        &self,
        address: u64,
        len: usize,
        over_pcie: bool,
    ) -> std::result::Result<(OwnedFd, u64), String> {
        let export = self.cuda.cuMemGetHandleForAddressRange.ok_or("the driver is older than CUDA 11.7")?;
        if self.abilities().dma_buf != Some(true) {
            return Err("the GPU's driver does not offer it (attribute 124)".into());
        }
        let ((start, len), mut fd): (_, c_int) = (driver::whole_pages(address, len), -1);
        let flags = if over_pcie { CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE as c_ulonglong } else { 0 };
        // SAFETY: for this type of handle the call writes one `int`, a new descriptor that is then ours.
        unsafe {
            let kind = CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
            self.call("cuMemGetHandleForAddressRange", |_| {
                export((&raw mut fd).cast(), start, len, kind, flags)
            })
            .map_err(|fault| fault.to_string())?;
            Ok((OwnedFd::from_raw_fd(fd), address - start))
        }
    }
}

impl Drop for PrimaryContext {
    fn drop(&mut self) {
        // SAFETY: this gives back the one reference, and each allocation has kept it alive until now.
        unsafe { (self.cuda.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}
