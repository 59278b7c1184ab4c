//! Has a C compiler compare the functions, types and constants that rdmakit declares for CUDA and HIP with
//! the makers' own headers. Those may not be committed, so `.ci/gpu-headers` fetches them and runs these
//! tests.

use super::{cuda, hip};
use std::fmt::Write;
use std::process::Command;

/// A function's name, its arguments' types and its result's type, as Rust spells them.
pub(super) type Signature = (&'static str, &'static [&'static str], &'static str);

fn in_c(rust: &str) -> String {
    let rust = rust.trim();
    match (rust.strip_prefix("*mut"), rust.strip_prefix("*const"), rust) {
        (Some(pointee), ..) => format!("{} *", in_c(pointee)),
        (_, Some(pointee), _) => format!("{} const *", in_c(pointee)),
        (.., "c_uint") => "unsigned".into(),
        (.., "c_uchar") => "unsigned char".into(),
        (.., "c_ulonglong") => "unsigned long long".into(),
        (.., "usize") => "size_t".into(),
        (.., "u64") => "uint64_t".into(),
        _ => rust.trim_start_matches("c_").into(),
    }
}

fn compare(head: &str, functions: &[Signature], sizes: &[(&str, usize)], constants: &[(&str, i32)]) {
    let folder =
        std::env::var("RDMAKIT_GPU_HEADERS").expect("RDMAKIT_GPU_HEADERS names the headers' folders");
    let mut source = head.to_owned();
    let mut assert = |holds: String| {
        // HIP has had its own export only since release 7.
        let guard =
            if holds.contains("hipMem") && holds.contains("Range") { "HIP_VERSION_MAJOR >= 7" } else { "1" };
        writeln!(source, "#if {guard}\n_Static_assert({holds}, \"{holds}\");\n#endif").unwrap();
    };
    for (name, arguments, result) in functions {
        let arguments: Vec<_> = arguments.iter().map(|argument| in_c(argument)).collect();
        let arguments = if arguments.is_empty() { "void".into() } else { arguments.join(", ") };
        assert(format!("__builtin_types_compatible_p(__typeof__({name}), {} ({arguments}))", in_c(result)));
    }
    sizes.iter().for_each(|(name, size)| assert(format!("sizeof({name}) == {size}")));
    constants.iter().for_each(|(name, value)| assert(format!("{name} == {value}")));
    // A header makes a macro of each name whose symbol has a version suffix.
    for (name, ..) in functions {
        writeln!(source, "#ifdef {name}\n#error {name} is not the current symbol\n#endif").unwrap();
    }
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let includes = folder.split(':').map(|folder| format!("-I{folder}"));
    let compiled = Command::new("cc").arg("-fsyntax-only").args(includes).arg(file.path()).output().unwrap();
    assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
}

#[test]
#[ignore = "needs NVIDIA's header; run .ci/gpu-headers"]
fn cuda_matches_its_header() {
    use crate::diagnose::gpu::codes::*;
    let codes = [
        ("CUDA_ERROR_OUT_OF_MEMORY", OUT_OF_MEMORY),
        ("CUDA_ERROR_STUB_LIBRARY", STUB_LIBRARY),
        ("CUDA_ERROR_DEVICE_UNAVAILABLE", DEVICE_UNAVAILABLE),
        ("CUDA_ERROR_NO_DEVICE", NO_DEVICE),
        ("CUDA_ERROR_SYSTEM_NOT_READY", SYSTEM_NOT_READY),
        ("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", DRIVER_MISMATCH),
    ];
    compare("#include <cuda.h>\n", cuda::Cuda::SIGNATURES, cuda::SIZES, &[cuda::CONSTANTS, &codes].concat());
}

#[test]
#[ignore = "needs AMD's headers; run .ci/gpu-headers"]
fn hip_matches_its_headers() {
    use crate::diagnose::gpu::codes::*;
    let head =
        "#define __HIP_PLATFORM_AMD__\n#include <hip/hip_runtime_api.h>\n#include <hsa/hsa_ext_amd.h>\n";
    let codes = [("hipErrorOutOfMemory", OUT_OF_MEMORY), ("hipErrorNoDevice", NO_DEVICE)];
    let functions = [hip::Hip::SIGNATURES, hip::Hsa::SIGNATURES].concat();
    compare(head, &functions, hip::SIZES, &[hip::CONSTANTS, &codes].concat());
}
