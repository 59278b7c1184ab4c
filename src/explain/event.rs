//! What one line of a log reports, in terms that hold for every library. All of its names are validated.

use super::time::Time;
use crate::model::Target;
use crate::name::Name;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

/// The statuses of `ibv_wc_status` that the rules tell apart.
pub mod status {
    pub const LOCAL_LENGTH: u8 = 1;
    pub const LOCAL_PROTECTION: u8 = 4;
    pub const FLUSHED: u8 = 5;
    pub const REMOTE_INVALID_REQUEST: u8 = 9;
    pub const REMOTE_ACCESS: u8 = 10;
    pub const REMOTE_OPERATION: u8 = 11;
    pub const RETRY_EXCEEDED: u8 = 12;
    pub const RNR_RETRY_EXCEEDED: u8 = 13;
    pub const GENERAL: u8 = 21;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Library {
    Nccl,
    Ucx,
    Mooncake,
    Nvshmem,
    Efa,
    Brpc,
    Kernel,
    Other,
}

/// Why a call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Errno {
    NoMemory,
    BadAddress,
    NoDevice,
    Invalid,
    NoData,
    NetworkUnreachable,
    TimedOut,
    Other,
    NotShown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum What {
    /// A work request failed, with this status if the line shows it.
    Completion(Option<u8>),
    /// A queue pair could not be connected, or an address handle made.
    Connect(Errno),
    Register(Errno),
    /// A queue or a protection domain could not be made.
    Create(Errno),
    /// librdmacm could not resolve an address or a route.
    CmAddress(Errno),
    CmRejected,
    CmUnreachable,
    /// NVMe's line for any error of the connection manager.
    CmUnexplained,
    LinkLayersDiffer,
    LinkDown,
    LinkUp,
    AdapterFault,
    GidChange,
    /// An asynchronous error of a queue pair or a completion queue.
    QueueError,
    /// Traffic between hosts goes over TCP.
    Fallback,
    /// NCCL has chosen sockets, which matters only in a job on several hosts.
    SocketsChosen,
    /// NCCL has connected two ranks by a socket.
    SocketChannel,
    /// NCCL may not fall back, and has no network.
    NoNetwork,
    NoLibibverbs,
    DeviceWillNotOpen,
    UnknownDevice,
    OutOfMemory,
    /// A process died of something else that is not RDMA's.
    Crash,
    /// A launcher's notice that a process has ended.
    Exit,
    /// A line that follows any failure, and shows no cause.
    Echo,
    /// An NVMe controller was removed, which flushes its queues.
    Disconnect,
}

/// A host's name or address, which is safe as an argument of a command.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostName(String);

impl HostName {
    const LONGEST: usize = 128;

    pub fn parse(text: &str) -> Option<Self> {
        let target: Target = text.parse().ok().filter(|_| text.len() <= Self::LONGEST)?;
        let ip = target.host.parse().ok().map(|ip: IpAddr| ip.to_canonical().to_string());
        target.user.is_none().then(|| Self(ip.unwrap_or(target.host)))
    }

    pub fn of_gid(gid: Ipv6Addr) -> Self {
        Self(gid.to_canonical().to_string())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The address without its interface, which has another name on each host.
    pub fn unscoped(&self) -> &str {
        self.0.split('%').next().unwrap_or_default()
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.unscoped().parse().ok()
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What a line tells of who wrote it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Writer {
    pub host: Option<HostName>,
    /// The host comes from a library's header, and not from a launcher's prefix.
    pub has_header: bool,
    /// The launcher's label of a task, which is unique in the job.
    pub task: Option<String>,
    /// PyTorch's rank.
    pub rank: Option<u32>,
    /// torchrun's label, which counts from 0 on each host.
    pub local_rank: Option<u32>,
    pub file: usize,
}

/// The path that a line names, as far as it does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Path {
    pub device: Option<Name>,
    pub port: Option<u8>,
    pub interface: Option<Name>,
    /// The PCI address, by which the kernel names an adapter.
    pub function: Option<Name>,
    /// An NVMe controller.
    pub controller: Option<Name>,
    pub is_roce: Option<bool>,
    pub local_gid: Option<Ipv6Addr>,
    pub gid_index: Option<u8>,
    pub peer: Option<HostName>,
    pub peer_device: Option<Name>,
    pub remote_gid: Option<Ipv6Addr>,
    pub remote_lid: Option<u16>,
    pub traffic_class: Option<u8>,
    pub service_level: Option<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Event {
    pub what: What,
    pub library: Library,
    pub writer: Writer,
    pub path: Path,
    /// The line gives a locked-memory limit too large to be the cause.
    pub has_ample_memlock: bool,
    /// Ray printed this line in place of similar ones, which may be other hosts'.
    pub hides_others: bool,
}

/// Where and when a line was written.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub file: usize,
    pub line: u64,
    pub time: Option<Time>,
}

impl Place {
    pub fn seconds_since(self, other: Self) -> Option<f64> {
        self.time?.since(other.time?)
    }

    /// Goes by the time stamps, or else by the lines of one file. The order of two files tells nothing.
    pub fn is_before(self, other: Self) -> Option<bool> {
        let by_time =
            self.seconds_since(other).filter(|seconds| *seconds != 0.0).map(|seconds| seconds < 0.0);
        by_time.or((self.file == other.file).then_some(self.line < other.line))
    }
}

/// All the lines that report one event.
#[derive(Clone, Debug)]
pub struct Entry {
    pub event: Event,
    pub first: Place,
    pub last: Place,
    /// The process and the text of the first line.
    pub pid: Option<u32>,
    pub quote: String,
    pub lines: u64,
    /// How many of the lines that process wrote. Every process on a host reports an event of its ports.
    pub lines_of_process: u64,
}

impl Entry {
    pub fn host(&self) -> Option<&HostName> {
        self.event.writer.host.as_ref()
    }

    pub fn peer(&self) -> Option<&HostName> {
        self.event.path.peer.as_ref()
    }

    pub fn involves(&self, host: &HostName) -> bool {
        [self.host(), self.peer()].contains(&Some(host))
    }
}
