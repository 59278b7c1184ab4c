//! Defines the symbol versions that programs linked against rdma-core ask for.
//!
//! The loader lets a symbol with no version satisfy any, so the versions can stay empty. It even does
//! without them, at the price of a warning for each. That is the fallback under GNU ld, which refuses
//! a version script beside rustc's own.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, io};

/// Each library's prefix and its highest minor version, with room for releases to come.
const FAMILIES: [(&str, u32); 4] = [("IBVERBS", 20), ("RDMACM", 8), ("MLX5", 32), ("EFA", 8)];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let variable = |name| env::var_os(name).ok_or_else(|| io::Error::other(format!("{name} is not set")));
    let out = PathBuf::from(variable("OUT_DIR")?);
    let public = FAMILIES.iter().flat_map(|&(name, last)| (0..=last).map(move |n| format!("{name}_1.{n}")));
    let private = (25..=70).map(|release| format!("IBVERBS_PRIVATE_{release}"));
    let script = out.join("versions.map");
    fs::write(&script, public.chain(private).map(|name| name + " {};\n").collect::<String>())?;
    let argument = format!("-Wl,--version-script={}", script.display());

    fs::write(out.join("probe.rs"), "")?;
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    let probe = Command::new(variable("RUSTC")?)
        .current_dir(&out)
        .args(["probe.rs", "--crate-type=cdylib", &format!("-Clink-arg={argument}"), "--target"])
        .arg(variable("TARGET")?)
        .args(flags.split('\x1f').filter(|flag| !flag.is_empty()))
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .output()?;
    if probe.status.success() {
        println!("cargo::rustc-link-arg-cdylib={argument}");
    }
    Ok(())
}
