//! `cargo xtask dist`: makes the tarball and the Debian package. See docs/install.md.

mod archive;
mod elf;
mod notices;
mod tree;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use nix::sys::stat::{Mode, umask};
use serde_json::Value;

use crate::cargo;
use crate::tool::Tool;

/// The oldest glibc that the packages run on. It is RHEL 8's, the oldest that clusters use.
const GLIBC: &str = "2.28";
/// rdmakit's version, which xtask shares with the whole workspace.
const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
pub struct Args {
    /// The Rust target, such as aarch64-unknown-linux-gnu [default: this machine's]
    #[arg(long, value_name = "TRIPLE")]
    target: Option<String>,
    /// Pack this build of the checkout, instead of building one with cargo-zigbuild
    #[arg(long, value_name = "FILE", conflicts_with = "target")]
    program: Option<PathBuf>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let program = args.program.map_or_else(|| build(args.target), Ok)?;
    let image = fs::read(&program).with_context(|| format!("reading {}", program.display()))?;
    let architecture = elf::check(&image, GLIBC).with_context(|| program.display().to_string())?;

    let metadata = cargo::command().args(["metadata", "--locked", "--format-version=1"]).slow()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let out =
        PathBuf::from(metadata["target_directory"].as_str().context("no target directory")?).join("dist");
    let notices = notices::gather(&metadata, architecture.target)?;
    let runs_here = architecture.target.starts_with(std::env::consts::ARCH);
    let generator = if runs_here { program.canonicalize()? } else { cargo::build_debug_rdmakit()? };

    // The modes in a package must not depend on who made it.
    umask(Mode::from_bits_truncate(0o022));
    let stage = out.join("stage");
    if stage.exists() {
        fs::remove_dir_all(&stage)?;
    }
    tree::lay_out(&stage.join("usr"), &image, &generator, &notices)?;
    println!("{}", archive::tarball(&stage, architecture, &out)?.display());
    println!("{}", archive::deb(&stage, architecture, &out)?.display());
    fs::remove_dir_all(&stage)?;
    Ok(ExitCode::SUCCESS)
}

fn build(target: Option<String>) -> Result<PathBuf> {
    cargo::command().args(["zigbuild", "--help"]).quick().context(
        "linking for an old glibc needs cargo-zigbuild and Zig: `pip install cargo-zigbuild` brings both",
    )?;
    let host = || std::process::Command::new("rustc").args(["--print", "host-tuple"]).quick();
    cargo::build_rdmakit_for(target.map_or_else(host, Ok)?.trim(), GLIBC)
}
