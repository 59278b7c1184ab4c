//! What CUDA and HIP have in common: the calls that a test needs, and loading them at run time.

use crate::host::tree::Node;
use crate::model::gpu::{GpuApi, GpuFault, GpuId};
use libloading::Library;
use std::ffi::{CStr, c_char, c_int};
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub(super) type Result<T> = std::result::Result<T, GpuFault>;

/// A GPU maker's library, loaded and initialised.
pub(super) trait Driver: Sync {
    /// The GPUs that this process may use. There is at least one.
    fn list(&self) -> Result<Vec<GpuId>>;
    fn open(&'static self, ordinal: u16) -> Result<Arc<dyn Context>>;
}

/// What a GPU says of itself. `None` if its driver cannot be asked.
#[derive(Clone, Copy, Default)]
pub(super) struct Abilities {
    pub(super) integrated: Option<bool>,
    pub(super) peer_memory: Option<bool>,
    pub(super) dma_buf: Option<bool>,
}

/// An open GPU, for use from any thread. Each call has finished its work on the GPU when it returns.
///
/// The unsafe methods demand that `address` and the length lie within one live allocation of this context.
pub(super) trait Context: Send + Sync {
    fn abilities(&self) -> Abilities;
    fn allocate(&self, len: usize) -> Result<u64>;
    unsafe fn free(&self, address: u64);
    unsafe fn zero(&self, address: u64, len: usize) -> Result<()>;
    unsafe fn write(&self, address: u64, data: &[u8]) -> Result<()>;
    /// Sees all that an adapter has written and completed.
    unsafe fn read(&self, address: u64, out: &mut [u8]) -> Result<()>;
    /// A dma-buf of the range, and the offset of `address` in it. The error is in words.
    unsafe fn export(
        &self,
        address: u64,
        len: usize,
        over_pcie: bool,
    ) -> std::result::Result<(OwnedFd, u64), String>;
}

/// Declares a library's functions, with the types named as in its header.
macro_rules! functions {
    (
        $name:ident;
        required { $(fn $required:ident($($r_argument:ty),*) -> $r_result:ty;)* }
        optional { $(fn $optional:ident($($o_argument:ty),*) -> $o_result:ty;)* }
    ) => {
        #[allow(non_snake_case)]
        pub(super) struct $name {
            $($required: unsafe extern "C" fn($($r_argument),*) -> $r_result,)*
            $($optional: Option<unsafe extern "C" fn($($o_argument),*) -> $o_result>,)*
        }

        impl $name {
            #[cfg(test)]
            pub(super) const SIGNATURES: &[super::tests::Signature] = &[
                $((stringify!($required), &[$(stringify!($r_argument)),*], stringify!($r_result)),)*
                $((stringify!($optional), &[$(stringify!($o_argument)),*], stringify!($o_result)),)*
            ];

            fn resolve(
                library: &'static libloading::Library,
            ) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the signatures are those of the maker's header, and the library is never unloaded.
                unsafe {
                    Ok(Self {
                        $($required: *library.get(stringify!($required))?,)*
                        $($optional: library.get(stringify!($optional)).ok().map(|symbol| *symbol),)*
                    })
                }
            }
        }
    };
}
pub(super) use functions;

/// Loads the first of `files` that is there. It is never unloaded, since GPU drivers start threads.
pub(super) fn load<T>(
    files: &[&str],
    resolve: impl Fn(&'static Library) -> std::result::Result<T, libloading::Error>,
) -> Result<T> {
    let mut errors = Vec::new();
    for file in files {
        // SAFETY: the library's initialisers have no preconditions.
        match unsafe { Library::new(*file) }.and_then(|library| resolve(Box::leak(Box::new(library)))) {
            Ok(functions) => return Ok(functions),
            Err(error) => errors.push(std::error::Error::source(&error).unwrap_or(&error).to_string()),
        }
    }
    // A library that is there and broken says more than the names that are absent.
    errors.sort_by_key(|error| error.contains("No such file"));
    errors.truncate(1);
    Err(GpuFault::NoLibrary { errors })
}

/// The text that `fill` writes into the room that it is given, if it returns 0.
pub(super) fn text_from(fill: impl FnOnce(*mut c_char, c_int) -> c_int) -> Option<String> {
    let mut room = [0u8; 128];
    let code = fill(room.as_mut_ptr().cast(), room.len() as c_int - 1);
    let text = CStr::from_bytes_until_nul(&room).ok().filter(|_| code == 0)?;
    Some(text.to_string_lossy().into_owned()).filter(|text| !text.is_empty())
}

/// The variable, with its value, that hides some of the host's GPUs from this process.
pub(super) fn hidden_by(api: GpuApi) -> Option<String> {
    let names: &[_] = match api {
        GpuApi::Cuda => &["CUDA_VISIBLE_DEVICES"],
        GpuApi::Rocm => &["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"],
    };
    names.iter().find_map(|name| Some(format!("{name}={:.200}", std::env::var(name).ok()?)))
}

/// The fault for a `call` that returned `code`.
///
/// # Safety
/// `words` is null, or the driver's C string for the code.
pub(super) unsafe fn failure(api: GpuApi, call: &str, code: c_int, words: *const c_char) -> GpuFault {
    // SAFETY: the caller vouches for the string.
    let words = (!words.is_null()).then(|| unsafe { CStr::from_ptr(words) });
    let words = words.map(|words| format!(" ({})", words.to_string_lossy()));
    let nodes: &[_] = if api == GpuApi::Cuda { &["dev/nvidiactl", "dev/dxg"] } else { &["dev/kfd"] };
    GpuFault::Driver {
        api,
        code,
        text: format!("{call} failed with error {code}{}", words.unwrap_or_default()),
        hidden_by: hidden_by(api),
        has_nodes: nodes.iter().any(|node| Node::this_machine().at(node).exists()),
    }
}

/// Widens a range to whole pages of the host, as an export demands. Returns its start and its length.
pub(super) fn whole_pages(address: u64, len: usize) -> (u64, usize) {
    let page = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(4096) as u64;
    let lead = address % page;
    (address - lead, (lead + len as u64).next_multiple_of(page) as usize)
}
