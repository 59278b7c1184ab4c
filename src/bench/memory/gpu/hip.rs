//! AMD's GPUs, through HIP in `libamdhip64.so`, and through the HSA runtime beneath it for dma-buf.

#![allow(non_camel_case_types, non_upper_case_globals)]

use super::driver::{self, Abilities, Context, Driver, Result, functions};
use crate::model::gpu::{BusId, GpuApi, GpuId};
use std::ffi::{c_char, c_int, c_ulonglong, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{Arc, OnceLock};

/// ROCm's packages often leave their folder out of the loader's path.
const HIP_FILES: [&str; 5] = [
    "libamdhip64.so",
    "libamdhip64.so.7",
    "libamdhip64.so.6",
    "libamdhip64.so.5",
    "/opt/rocm/lib/libamdhip64.so",
];

super::declarations! {
    types {
        hipError_t = c_int, hipMemcpyKind = c_int, hipMemRangeHandleType = c_int, hsa_status_t = c_int,
    }
    constants {
        hipErrorNoDevice = 100,
        hipMemcpyHostToDevice = 1,
        hipMemcpyDeviceToHost = 2,
        hipMemRangeHandleTypeDmaBufFd = 1,
    }
}

functions! {
    Hip;
    required {
        fn hipGetDeviceCount(*mut c_int) -> hipError_t;
        fn hipSetDevice(c_int) -> hipError_t;
        fn hipDeviceSynchronize() -> hipError_t;
        fn hipMalloc(*mut *mut c_void, usize) -> hipError_t;
        fn hipFree(*mut c_void) -> hipError_t;
        fn hipMemset(*mut c_void, c_int, usize) -> hipError_t;
        fn hipMemcpy(*mut c_void, *const c_void, usize, hipMemcpyKind) -> hipError_t;
    }
    optional {
        fn hipDeviceGetName(*mut c_char, c_int, c_int) -> hipError_t;
        fn hipDeviceGetPCIBusId(*mut c_char, c_int, c_int) -> hipError_t;
        fn hipGetErrorString(hipError_t) -> *const c_char;
        fn hipMemGetHandleForAddressRange(*mut c_void, *mut c_void, usize, hipMemRangeHandleType, c_ulonglong)
            -> hipError_t;
    }
}

functions! {
    Hsa;
    required {
        fn hsa_amd_portable_export_dmabuf(*const c_void, usize, *mut c_int, *mut u64) -> hsa_status_t;
    }
    optional {}
}

struct Rocm {
    hip: Hip,
    hsa: Option<Hsa>,
}

/// Loads the libraries. A failure is not kept, so `serve` picks up a later repair.
pub(super) fn load() -> Result<&'static dyn Driver> {
    static LOADED: OnceLock<Rocm> = OnceLock::new();
    if let Some(rocm) = LOADED.get() {
        return Ok(rocm);
    }
    // Looking through HIP finds the very runtime that it uses, where several releases are installed.
    let (hip, hsa) =
        driver::load(&HIP_FILES, |library| Ok((Hip::resolve(library)?, Hsa::resolve(library).ok())))?;
    let hsa = hsa.or_else(|| driver::load(&["libhsa-runtime64.so.1"], Hsa::resolve).ok());
    Ok(LOADED.get_or_init(|| Rocm { hip, hsa }))
}

fn pointer(address: u64) -> *mut c_void {
    std::ptr::without_provenance_mut(address as usize)
}

impl Hip {
    fn check(&self, call: &str, code: hipError_t) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: the call returns a static string for any code.
        unsafe {
            let words = self.hipGetErrorString.map_or(std::ptr::null(), |get| get(code));
            Err(driver::failure(GpuApi::Rocm, call, code, words))
        }
    }
}

impl Driver for Rocm {
    fn list(&self) -> Result<Vec<GpuId>> {
        let (hip, mut count) = (&self.hip, 0);
        // SAFETY: the call writes only `count`.
        let code = unsafe { (hip.hipGetDeviceCount)(&mut count) };
        hip.check("hipGetDeviceCount", if code == 0 && count < 1 { hipErrorNoDevice } else { code })?;
        let describe = |ordinal: u16| {
            let [bus_id, model] = [hip.hipDeviceGetPCIBusId, hip.hipDeviceGetName].map(|get| {
                // SAFETY: the call writes at most `len` bytes.
                get.and_then(|get| driver::text_from(|room, len| unsafe { get(room, len, ordinal.into()) }))
            });
            GpuId { api: GpuApi::Rocm, ordinal, bus_id: bus_id.and_then(|id| BusId::parse(&id)), model }
        };
        Ok((0..count as u16).map(describe).collect())
    }

    fn open(&'static self, ordinal: u16) -> Result<Arc<dyn Context>> {
        Ok(Arc::new(Device { rocm: self, ordinal }))
    }
}

struct Device {
    rocm: &'static Rocm,
    ordinal: u16,
}

impl Device {
    /// Makes a call with this GPU selected. That is for each thread to do, and one may serve many GPUs.
    fn call(&self, name: &str, call: impl FnOnce(&Hip) -> hipError_t) -> Result<()> {
        let hip = &self.rocm.hip;
        // SAFETY: the call takes no pointer.
        hip.check("hipSetDevice", unsafe { (hip.hipSetDevice)(self.ordinal.into()) })?;
        hip.check(name, call(hip))
    }

    /// Fills and copies to the GPU may return before the bytes are there for an adapter to read.
    fn synchronise(&self) -> Result<()> {
        // SAFETY: the call takes no pointer.
        self.call("hipDeviceSynchronize", |hip| unsafe { (hip.hipDeviceSynchronize)() })
    }
}

impl Context for Device {
    /// HIP has renumbered its attributes between releases, so only a trial tells.
    fn abilities(&self) -> Abilities {
        Abilities::default()
    }

    fn allocate(&self, len: usize) -> Result<u64> {
        let mut start = std::ptr::null_mut();
        // SAFETY: the call writes only `start`.
        self.call("hipMalloc", |hip| unsafe { (hip.hipMalloc)(&mut start, len) })?;
        Ok(start.addr() as u64)
    }

    unsafe fn free(&self, address: u64) {
        // SAFETY: the caller vouches for the allocation. If the driver refuses, the memory leaks.
        let _ = self.call("hipFree", |hip| unsafe { (hip.hipFree)(pointer(address)) });
    }

    unsafe fn zero(&self, address: u64, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.call("hipMemset", |hip| unsafe { (hip.hipMemset)(pointer(address), 0, len) })?;
        self.synchronise()
    }

    unsafe fn write(&self, address: u64, data: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the range, and the call reads only `data`.
        self.call("hipMemcpy", |hip| unsafe {
            (hip.hipMemcpy)(pointer(address), data.as_ptr().cast(), data.len(), hipMemcpyHostToDevice)
        })?;
        self.synchronise()
    }

    unsafe fn read(&self, address: u64, out: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the range, and the call writes only `out`.
        self.call("hipMemcpy", |hip| unsafe {
            (hip.hipMemcpy)(out.as_mut_ptr().cast(), pointer(address), out.len(), hipMemcpyDeviceToHost)
        })
    }

    unsafe fn export(
        &self,
        address: u64,
        len: usize,
        _: bool,
    ) -> std::result::Result<(OwnedFd, u64), String> {
        let ((start, len), mut fd, mut offset) = (driver::whole_pages(address, len), -1, 0);
        if let Some(hsa) = &self.rocm.hsa {
            // The dma-buf may cover more than was asked for, so the range lies at the offset that comes back.
            // SAFETY: the call writes only `fd` and `offset`.
            let status =
                unsafe { (hsa.hsa_amd_portable_export_dmabuf)(pointer(start), len, &mut fd, &mut offset) };
            if status != 0 {
                return Err(format!("hsa_amd_portable_export_dmabuf failed with status {status:#x}"));
            }
        } else {
            let export = self.rocm.hip.hipMemGetHandleForAddressRange;
            let export = export.ok_or("this release of ROCm exports no dma-buf")?;
            // SAFETY: for this type of handle the call writes one `int`.
            self.call("hipMemGetHandleForAddressRange", |_| unsafe {
                export((&raw mut fd).cast(), pointer(start), len, hipMemRangeHandleTypeDmaBufFd, 0)
            })
            .map_err(|fault| fault.to_string())?;
        }
        // SAFETY: either call has made a new descriptor, which is now ours.
        Ok((unsafe { OwnedFd::from_raw_fd(fd) }, offset + (address - start)))
    }
}
