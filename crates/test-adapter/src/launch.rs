//! `Adapter`: describes a simulated host, and starts programs with the test adapter as their libibverbs.

use crate::Profile;
use crate::settings::{Settings, VARIABLE};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrIn, bind, setsockopt, socket, sockopt};
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::UNIX_EPOCH;
use std::{env, fs};

const LIBRARY: &str = "librdmakit_test_adapter.so";
/// The libraries that the adapter replaces. The real last three need libibverbs' private symbols.
const NAMES: [&str; 4] = ["libibverbs.so.1", "librdmacm.so.1", "libmlx5.so.1", "libefa.so.1"];

/// One host on a modelled fabric. Clone it and call [`host`](Self::host) to get another on the same fabric.
///
/// Any number of processes may be the same host. The methods panic on a setting that makes no sense.
#[derive(Clone, Debug)]
#[must_use]
pub struct Adapter {
    words: String,
    settings: Settings,
}

impl Adapter {
    /// Host 1 on a new fabric, which no other test can reach.
    pub fn new(profile: &Profile) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        // Containers may share a network namespace and repeat process ids, so the time is added.
        let salt = UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos();
        let serial = NEXT.fetch_add(1, Ordering::Relaxed);
        Self::valid(format!("{} fabric={}-{serial}-{salt}", profile.name, process::id()))
    }

    /// Takes a profile's name and then `KEY=VALUE` words.
    pub fn parse(words: &str) -> Result<Self, String> {
        Ok(Self { settings: words.parse()?, words: words.into() })
    }

    fn valid(words: String) -> Self {
        Self::parse(&words).unwrap_or_else(|error| panic!("{error}"))
    }

    /// Any setting of `docs/test-adapter.md`.
    pub fn set(self, key: &str, value: impl Display) -> Self {
        Self::valid(format!("{} {key}={value}", self.words))
    }

    /// Uses the GUIDs, LIDs and address of host `number`, from 1 to 254.
    pub fn host(self, number: u8) -> Self {
        self.set("host", number)
    }

    /// The percentage of the port's ceiling that requests posted on this host get.
    pub fn delivers(self, percent: u32) -> Self {
        self.set("delivers", percent)
    }

    /// Makes the port a bond of `members` links, each of the port's rate. A queue pair rides one.
    pub fn bond(self, members: u8) -> Self {
        self.set("bond", members)
    }

    /// The port starts without a link.
    pub fn port_down(self) -> Self {
        self.set("state", "down")
    }

    /// The port stays in INIT, with no LID.
    pub fn no_subnet_manager(self) -> Self {
        self.set("state", "init")
    }

    /// The port goes down once a process has sent and received this much through it.
    pub fn down_after_bytes(self, bytes: u64) -> Self {
        self.set("down-after-bytes", bytes)
    }

    /// The port's active MTU.
    pub fn mtu(self, bytes: u32) -> Self {
        self.set("mtu", bytes)
    }

    /// Drops packets to or from this host that are larger than a path MTU of `bytes` would make them.
    pub fn black_hole_above(self, bytes: u32) -> Self {
        self.set("black-hole-above", bytes)
    }

    /// The port's P_Key table.
    pub fn pkeys(self, pkeys: &[u16]) -> Self {
        self.set("pkeys", pkeys.iter().map(|pkey| format!("{pkey:#x}")).collect::<Vec<_>>().join(","))
    }

    /// Leaves only the GIDs of RoCE `version`, 1 or 2.
    pub fn only_roce(self, version: u8) -> Self {
        self.set("roce", format_args!("v{version}"))
    }

    /// The loopback address in this host's IPv4 GIDs.
    pub fn address(&self) -> Ipv4Addr {
        Ipv4Addr::new(127, 0, 0, self.settings.host)
    }

    /// The variables that put a process, and its children, on this host.
    pub fn env(&self) -> io::Result<[(&'static str, OsString); 2]> {
        let mut path = library_folder()?.into_os_string();
        if let Some(inherited) = env::var_os("LD_LIBRARY_PATH").filter(|inherited| !inherited.is_empty()) {
            path.extend([OsStr::new(":"), &inherited]);
        }
        Ok([("LD_LIBRARY_PATH", path), (VARIABLE, self.words.as_str().into())])
    }

    /// A command that runs `program` on this host.
    ///
    /// # Panics
    /// If the shared library is not where Cargo puts it.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.envs(self.env().unwrap_or_else(|error| panic!("cannot set up the test adapter: {error}")));
        command
    }
}

/// A folder of symbolic links to the shared library, under the names that programs look for.
fn library_folder() -> io::Result<PathBuf> {
    let program = env::current_exe()?;
    // Tests lie in `deps`, programs one level above it, and examples beside it.
    let mut candidates = program.ancestors().skip(1).take(2).map(|folder| folder.join("deps"));
    let deps = candidates.find(|deps| deps.join(LIBRARY).exists()).ok_or_else(|| {
        io::Error::new(ErrorKind::NotFound, format!("no deps/{LIBRARY} near {}", program.display()))
    })?;
    let folder = deps.join("test-adapter");
    fs::create_dir_all(&folder)?;
    for name in NAMES {
        match std::os::unix::fs::symlink(Path::new("..").join(LIBRARY), folder.join(name)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    Ok(folder)
}

/// A TCP port for a server that cannot pick its own. It is free now, this process never gives it out
/// twice, and it lies below the range from which the kernel takes ports for connections.
pub fn free_port() -> io::Result<u16> {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    const PORTS: u32 = 12_000;
    let start = process::id() % PORTS * 97;
    (0..PORTS)
        .map(|_| (20_000 + (start + NEXT.fetch_add(1, Ordering::Relaxed)) % PORTS) as u16)
        .find(|&port| can_bind(port).is_ok())
        .ok_or(ErrorKind::AddrInUse.into())
}

/// Binds without listening: a child forked meanwhile would keep a listener, and so the port, until its exec.
fn can_bind(port: u16) -> nix::Result<()> {
    let probe = socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    setsockopt(&probe, sockopt::ReuseAddr, &true)?;
    bind(probe.as_raw_fd(), &SockaddrIn::new(0, 0, 0, 0, port))
}
