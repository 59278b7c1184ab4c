//! Gets the lab's tools and its kernel from Debian's packages.

use std::io::{ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::Path;
use std::process::{self, Command};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

use super::config::Arch;
use super::image;
use crate::tool::Tool;

const PACKAGES: &[&str] = &[
    "busybox-static",
    "debootstrap",
    "ethtool",
    "gcc",
    "ibverbs-providers",
    "ibverbs-utils",
    "iproute2",
    "kmod",
    "libc6-dev",
    "libibverbs-dev",
    "librdmacm-dev",
    "nftables",
    "openssh-client",
    "openssh-server",
    "perftest",
    "procps",
    "rdmacm-utils",
    "tmux",
    "tshark",
    "ucx-utils",
    "xz-utils",
];

pub(super) const TRIXIE: &str = "trixie";
/// What a guest needs to boot and to run the stock tools.
const GUEST_PACKAGES: &str =
    "ca-certificates,ibverbs-providers,ibverbs-utils,iproute2,kmod,nftables,perftest,procps";

pub(super) fn install(arch: &Arch) -> Result<()> {
    install_packages([PACKAGES, &[arch.qemu_package]].concat(), &[arch.qemu])
}

/// Installs packages without starting their services. Without `apt-get`, checks that `programs` exist.
pub fn install_packages(mut missing: Vec<&str>, programs: &[&str]) -> Result<()> {
    if !on_path("apt-get") {
        let names = missing.join(" ");
        ensure!(
            programs.iter().all(|program| on_path(program)),
            "install what this system calls these Debian packages: {names}"
        );
        return Ok(());
    }
    let known = Command::new("dpkg-query").args(["-W", "-f", "${db:Status-Status} ${Package}\n"]).quick()?;
    missing.retain(|&package| !known.lines().any(|line| line.strip_prefix("installed ") == Some(package)));
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    ensure!(geteuid().is_root(), "packages are missing; as root, run: apt-get install {names}");
    eprintln!("installing {names}");
    apt_get().arg("update").slow()?;
    let _quiet = NoServices::hold()?;
    apt_get().args(["install", "--no-install-recommends"]).args(missing).slow()?;
    Ok(())
}

/// Keeps Debian from starting services until dropped, through `policy-rc.d`. An existing one is left alone.
struct NoServices;

impl NoServices {
    const POLICY: &str = "/usr/sbin/policy-rc.d";

    fn hold() -> Result<Option<Self>> {
        let mut file = match fs::File::options().write(true).create_new(true).mode(0o755).open(Self::POLICY) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
            file => file?,
        };
        let held = Self;
        file.write_all(b"#!/bin/sh\nexit 101\n")?;
        Ok(Some(held))
    }
}

impl Drop for NoServices {
    fn drop(&mut self) {
        let _ = fs::remove_file(Self::POLICY);
    }
}

/// Installs a minimal `release` as `root`, unless that exists, from the mirror that this machine's apt uses.
pub(super) fn bootstrap(release: &str, root: &Path) -> Result<()> {
    if root.exists() {
        return Ok(());
    }
    apt_get().arg("update").slow()?;
    let mirrors =
        Command::new("apt-get").args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"]).quick()?;
    let mirror = mirrors.lines().next().context("apt knows no Debian mirror")?;
    eprintln!("installing Debian {release} as {}", root.display());
    let staging = root.with_extension(format!("partial{}", process::id()));
    // A mount namespace of its own keeps debootstrap from leaving mounts behind after a failure.
    let installed = Command::new("unshare")
        .args(["--mount", "debootstrap", "--variant=minbase"])
        .args([&format!("--include={GUEST_PACKAGES}"), release])
        .arg(&staging)
        .arg(mirror)
        .slow()
        .and_then(|_| Ok(fs::rename(&staging, root)?));
    if installed.is_err() {
        let _ = fs::remove_dir_all(&staging);
    }
    installed
}

/// Unpacks, without installing, the kernel of the system in `root` as `kernel`, unless that exists.
pub(super) fn fetch_kernel(arch: &Arch, root: &Path, kernel: &Path) -> Result<()> {
    if kernel.exists() {
        return Ok(());
    }
    ensure!(
        on_path("apt-get"),
        "unpack the kernel that Debian's {} depends on as {}, and run `depmod -b` on it",
        arch.kernel_package,
        kernel.display()
    );
    let staging = kernel.with_extension(format!("partial{}", process::id()));
    fs::create_dir_all(&staging)?;
    let fetched = unpack_kernel(arch, root, &staging).and_then(|()| {
        // Another lab may have finished the same download meanwhile.
        fs::rename(staging.join("tree"), kernel)
            .or_else(|e| if kernel.exists() { Ok(()) } else { Err(e.into()) })
    });
    fs::remove_dir_all(&staging)?;
    fetched
}

fn unpack_kernel(arch: &Arch, root: &Path, staging: &Path) -> Result<()> {
    // Use this machine's apt and its settings, with the sources of the system in `root`.
    let within = [format!("-oDir={}", root.display())];
    apt_get().args(&within).arg("update").slow()?;
    let depends = Command::new("apt-cache")
        .env("LC_ALL", "C")
        .args(&within)
        .args(["depends", arch.kernel_package])
        .quick()?;
    let package = depends
        .lines()
        .filter_map(|line| line.trim().strip_prefix("Depends: "))
        .find(|package| package.starts_with("linux-image-"))
        .with_context(|| format!("{} depends on no kernel", arch.kernel_package))?;
    eprintln!("downloading {package}");
    // apt downloads as its own user.
    let _ = Command::new("chown").arg("_apt").arg(staging).quick();
    apt_get().args(&within).current_dir(staging).args(["download", package]).slow()?;
    let archive = fs::read_dir(staging)?.next().context("apt-get downloaded nothing")??.path();
    let tree = staging.join("tree");
    Command::new("dpkg-deb").arg("--extract").arg(archive).arg(&tree).slow()?;
    // Newer packages keep modules under usr/, where depmod and modprobe do not look.
    if !tree.join("lib").exists() {
        symlink("usr/lib", tree.join("lib"))?;
    }
    Command::new("depmod").arg("-b").arg(&tree).arg(image::kernel_version(&tree)?).slow()?;
    Ok(())
}

fn apt_get() -> Command {
    let mut command = Command::new("apt-get");
    command.env("DEBIAN_FRONTEND", "noninteractive").args(["-qq", "-o", "DPkg::Lock::Timeout=300"]);
    command
}

fn on_path(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(program).is_file())
}
