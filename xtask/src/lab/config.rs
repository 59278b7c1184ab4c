//! A lab's fixed settings: its QEMU and kernel, its nodes' addresses, and where it keeps its files.

use std::fs::{self, DirBuilder};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::{env, fmt};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

/// The settings for one architecture. Guests have this machine's, since they run its programs.
pub struct Arch {
    name: &'static str,
    pub qemu: &'static str,
    pub qemu_package: &'static str,
    pub machine: &'static str,
    pub kernel_package: &'static str,
    pub console: &'static str,
}

const ARCHES: &[Arch] = &[
    Arch {
        name: "x86_64",
        qemu: "qemu-system-x86_64",
        qemu_package: "qemu-system-x86",
        machine: "pc",
        kernel_package: "linux-image-amd64",
        console: "ttyS0",
    },
    Arch {
        name: "aarch64",
        qemu: "qemu-system-aarch64",
        qemu_package: "qemu-system-arm",
        machine: "virt",
        kernel_package: "linux-image-arm64",
        console: "ttyAMA0",
    },
];

impl Arch {
    pub fn native() -> Result<&'static Self> {
        let name = env::consts::ARCH;
        ARCHES.iter().find(|arch| arch.name == name).with_context(|| format!("the lab cannot emulate {name}"))
    }
}

#[derive(Clone)]
pub struct Config {
    /// The lab's name, which its network namespace has too.
    pub name: String,
    pub arch: &'static Arch,
    /// The guests' root filesystem.
    pub root: PathBuf,
    /// An unpacked `linux-image` package.
    pub kernel: PathBuf,
    /// The folder for logs, process ids and the boot image. It exists only while the lab does.
    pub state: PathBuf,
    pub lock: PathBuf,
    /// Further arguments for the guests' kernel.
    pub kernel_arguments: &'static str,
}

impl Config {
    pub fn new(name: &str) -> Result<Self> {
        ensure!(
            name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)),
            "a lab's name is a letter or digit, then letters, digits, `-` and `_`"
        );
        ensure!(geteuid().is_root(), "the lab needs root, to make its network namespace");
        let arch = Arch::native()?;
        let home = home()?;
        Ok(Self {
            name: name.to_owned(),
            arch,
            root: "/".into(),
            kernel: home.join(format!("{}.kernel", arch.kernel_package)),
            state: home.join(name),
            lock: home.join(format!("{name}.lock")),
            kernel_arguments: "",
        })
    }

    /// Makes the guests keep time by the cycle counter, as real hosts do, and not by an emulated timer that
    /// is slow to read. They calibrate it as they boot, which takes an idle machine.
    pub fn with_tsc(self) -> Self {
        Self { kernel_arguments: "tsc=reliable clocksource=tsc", ..self }
    }

    /// Makes the guests boot Debian `release`, cached beside the labs, rather than this machine's system.
    pub fn on(self, release: &str) -> Self {
        let cached = |what: &str| self.state.with_file_name(format!("{release}.{what}"));
        Self { root: cached("root"), kernel: cached("kernel"), ..self }
    }

    /// Where programs for the lab's host go, so that nothing is installed on this machine.
    pub fn host_bin(&self) -> PathBuf {
        self.state.join("bin")
    }
}

fn home() -> Result<PathBuf> {
    let home = env::temp_dir().join("rdmakit-labs");
    DirBuilder::new().recursive(true).mode(0o755).create(&home)?;
    // Root runs what it finds here, and anyone could have made a folder of this name first.
    let found = fs::symlink_metadata(&home)?;
    ensure!(
        found.is_dir() && found.uid() == 0 && found.mode() & 0o022 == 0,
        "{} must be a folder that only root can write to",
        home.display()
    );
    Ok(home)
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Role {
    A,
    B,
    Host,
}

impl Role {
    pub const GUESTS: [Self; 2] = [Self::A, Self::B];
    const AGENT_PORT: u16 = 7070;

    /// The last byte of the node's addresses.
    pub fn number(self) -> u8 {
        match self {
            Self::A => 1,
            Self::B => 2,
            Self::Host => 254,
        }
    }

    pub fn address(self, net: Net) -> Ipv4Addr {
        Ipv4Addr::new(198, 18 + net as u8, 0, self.number())
    }

    pub fn agent(self) -> SocketAddr {
        // The host's agent can change this machine's files, so the guests must not reach it.
        let address = if self == Self::Host { Ipv4Addr::LOCALHOST } else { self.address(Net::Management) };
        (address, Self::AGENT_PORT).into()
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::A => "a",
            Self::B => "b",
            Self::Host => "host",
        })
    }
}

/// One of the lab's two networks. The value is the digit in `eth0`, `br0` and `a0`.
#[derive(Clone, Copy)]
pub enum Net {
    Rdma = 0,
    Management = 1,
}

impl Net {
    pub const ALL: [Self; 2] = [Self::Rdma, Self::Management];

    pub fn bridge(self) -> String {
        format!("br{}", self as u8)
    }

    pub fn port(self, guest: Role) -> String {
        format!("{guest}{}", self as u8)
    }
}
