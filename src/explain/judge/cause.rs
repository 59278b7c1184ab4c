//! From a failed call or transfer to its likely cause. Where a line fits several, the advice lists them.

use super::wording::{peer, port};
use crate::diagnose::kinds::*;
use crate::diagnose::wording::{RAISE_MEMLOCK, RESET_ADAPTER};
use crate::explain::event::{Entry, Errno, Library, What, status};
use crate::explain::facts::Topic;
use crate::explain::log::Log;
use crate::explain::read::AMPLE_MEMLOCK_KIB;
use crate::model::{Kind, Outcome};
use std::net::Ipv6Addr;

/// In a test, a receiver that falls behind is the test's own. In a job, it has made a transfer fail.
static RECEIVER_FAILED: Kind = Kind { id: RECEIVER_NOT_READY.id, outcome: Outcome::Broken };

/// How close to the root of a failure an event is. Hosts buffer their output, so this counts before order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    PortOrAdapter,
    Direct,
    /// It shows that something is wrong at the other end.
    Indirect,
    Unanswered,
    Echo,
}

/// The command that looks further.
#[derive(Clone, Copy, PartialEq)]
pub enum Next {
    Check,
    CheckGpu,
    CheckCm,
    /// `doctor`, under the job's launcher.
    Doctor,
}

#[derive(Clone, Copy)]
pub struct Cause {
    pub kind: &'static Kind,
    pub rank: Rank,
    /// The fault is on the host that reports it.
    pub is_local: bool,
    /// What happened. `PORT` stands for the reporting port and host, and `PEER` for the other end.
    pub happened: &'static str,
    pub advice: &'static str,
    pub next: Next,
}

impl Cause {
    pub fn new(kind: &'static Kind, happened: &'static str, advice: &'static str) -> Self {
        Self { kind, rank: Rank::Direct, is_local: false, happened, advice, next: Next::Check }
    }

    pub fn local(self) -> Self {
        Self { is_local: true, ..self }
    }

    pub fn rank(self, rank: Rank) -> Self {
        Self { rank, ..self }
    }

    pub fn next(self, next: Next) -> Self {
        Self { next, ..self }
    }

    pub fn summary(&self, entry: &Entry) -> String {
        let parts: Vec<_> =
            self.happened.split("PORT").map(|part| part.replace("PEER", &peer(entry))).collect();
        parts.join(&port(entry))
    }
}

const ROUTABLE_GID: &str = "give the job the RoCE v2 GID of the port's routed address, which `rdmakit \
                            devices` shows: NCCL finds it by itself from 2.21, and needs NCCL_IB_GID_INDEX \
                            before that";
const UNSET_INDEX: &str = "a slot's GID differs between hosts and moves when a link flaps, so unset the \
                           fixed index (NCCL_IB_GID_INDEX from NCCL 2.21, UCX_IB_GID_INDEX, MC_GID_INDEX); \
                           if the port has no address, give it one";
const NEIGHBOUR: &str =
    "the peer or its gateway does not answer ARP: check both ports' VLAN, cabling and address";

/// The cause, if `entry` is a failure of RDMA.
pub fn of(log: &Log, entry: &Entry) -> Option<Cause> {
    let cm = |kind, happened, advice| Cause::new(kind, happened, advice).next(Next::CheckCm);
    Some(match entry.event.what {
        What::Completion(status) => completion(log, entry, status),
        What::Connect(errno) => connection(log, entry, errno),
        What::Register(errno) | What::Create(errno) => registration(log, entry, errno).local(),
        What::CmAddress(Errno::TimedOut) => {
            cm(&NEIGHBOUR_UNRESOLVED, "librdmacm on PORT timed out resolving the address of PEER", NEIGHBOUR)
        }
        What::CmAddress(Errno::NoDevice) => cm(
            &CM_ADDRESS_NOT_RDMA,
            "librdmacm on PORT reaches the address of PEER through no RDMA port",
            "give the program the address of the peer's RDMA interface, and not its management address",
        ),
        What::CmRejected => cm(
            &CM_CONNECT_FAILED,
            "PEER rejected a connection from PORT",
            "packets do pass, so see that the server runs, and listens on that address and port",
        ),
        What::CmAddress(_) | What::CmUnreachable | What::CmUnexplained => {
            let advice = "see that the server runs, and that its address is that of an RDMA port";
            let rank = if entry.event.what == What::CmUnexplained { Rank::Echo } else { Rank::Direct };
            cm(&CM_CONNECT_FAILED, "PORT could make no RDMA connection to PEER", advice).rank(rank)
        }
        What::LinkLayersDiffer => Cause::new(
            &LINK_LAYER_MISMATCH,
            "the job paired an InfiniBand port with a RoCE one, at PORT",
            "list ports of one kind in NCCL_IB_HCA, on every host",
        )
        .next(Next::Doctor),
        What::NoNetwork => Cause::new(
            &NO_RDMA_DEVICE,
            "NCCL on PORT found no RDMA port, and may not fall back to TCP",
            "the job's container or NCCL_IB_HCA may hide the devices",
        )
        .next(Next::Doctor),
        What::AdapterFault => {
            let cause =
                Cause::new(&ADAPTER_FAULT, "the adapter of PORT reported a fatal error", RESET_ADAPTER);
            cause.local().rank(Rank::PortOrAdapter).next(Next::Doctor)
        }
        What::QueueError => Cause::new(
            &TRANSFER_FAILED,
            "a queue of PORT failed, as it does when a peer's request is refused or the queue overflows",
            "the peer's log has the request's status: 9 points at the MTU, and 10 at a stale key",
        )
        .rank(Rank::Echo),
        _ => return None,
    })
}

/// Whether the connection is on RoCE between link-local GIDs, which cross no router.
fn is_link_local(log: &Log, entry: &Entry) -> bool {
    let path = &entry.event.path;
    let mut gids = path.local_gid.iter().chain(&path.remote_gid).peekable();
    let by_context = gids.peek().is_none() && log.told_by(Topic::LinkLocal, entry.host()) == Some("yes");
    path.is_roce != Some(false) && (by_context || gids.any(Ipv6Addr::is_unicast_link_local))
}

fn completion(log: &Log, entry: &Entry, status: Option<u8>) -> Cause {
    let failed = |happened, advice| Cause::new(&TRANSFER_FAILED, happened, advice);
    let mtus = log.told_by(Topic::Mtu, entry.host()).zip(log.told_by(Topic::Mtu, entry.peer()));
    let library = entry.event.library;
    match status {
        Some(status::RETRY_EXCEEDED) if library == Library::Efa => failed(
            "PORT got no answer from PEER over EFA",
            "if the peer never answered, the security group must allow all traffic to and from itself, and \
             both hosts must be in one zone; if it did before, see whether its process or its instance died",
        )
        .rank(Rank::Unanswered),
        Some(status::RETRY_EXCEEDED) if is_link_local(log, entry) => Cause::new(
            &GID_WRONG_KIND,
            "PORT got no answer from PEER (status 12) on a link-local GID, which crosses no router",
            ROUTABLE_GID,
        )
        .rank(Rank::Unanswered),
        Some(status::RETRY_EXCEEDED) => failed(
            "PORT got no answer from PEER (status 12, transport retries exceeded)",
            "if that passes, the peer's process died or its link flapped (see its log and `dmesg`), or the \
             fabric drops packets under load; if it fails, it tells a wrong GID, route, partition, filter \
             and MTU apart",
        )
        .rank(Rank::Unanswered),
        Some(status::LOCAL_PROTECTION) if log.uses_gpu_memory || library == Library::Nvshmem => Cause::new(
            &ACS_IOMMU,
            "PORT could not reach GPU memory (status 4), which PCIe ACS or an IOMMU usually causes",
            "`rdmakit doctor`, as root, names the bridges that redirect",
        )
        .local()
        .next(Next::CheckGpu),
        Some(status::LOCAL_PROTECTION) => failed(
            "PORT could not reach the program's memory (status 4, local protection error)",
            "if that passes, the program used a wrong key or freed a buffer; with GPU memory, PCIe ACS or \
             an IOMMU does the same, which `rdmakit doctor` shows as root",
        )
        .local(),
        Some(status::REMOTE_INVALID_REQUEST | status::LOCAL_LENGTH) if mtus.is_some_and(|(a, b)| a == b) => {
            failed(
                "a message between PORT and PEER had a wrong length, although their MTUs agree",
                "if that passes, see whether all ranks run one version, and agree on their buffers' sizes",
            )
        }
        Some(status::REMOTE_INVALID_REQUEST | status::LOCAL_LENGTH) => Cause::new(
            &MTU_MISMATCH,
            "a packet between PORT and PEER had a wrong length, as when their MTUs differ",
            "give both ports one MTU, which interrupts traffic; if they agree, a receive buffer was too \
             short",
        ),
        Some(status::REMOTE_ACCESS) => failed(
            "PEER refused a request from PORT (status 10, remote access error)",
            "if that passes, the key was stale or wrong: the peer had freed the buffer, restarted or exited",
        ),
        Some(status::REMOTE_OPERATION) => failed(
            "PEER could not carry out a request from PORT (status 11, remote operation error)",
            "the cause is in the peer's log, often as status 4",
        )
        .rank(Rank::Indirect),
        Some(status::RNR_RETRY_EXCEEDED) => Cause::new(
            &RECEIVER_FAILED,
            "PEER had no receive posted for a message from PORT (status 13)",
            "packets do pass, so see why the peer's program stalled, or raise the sender's RNR retry count",
        ),
        Some(status::FLUSHED) => failed(
            "requests from PORT to PEER were flushed (status 5) after an error that is not in this log",
            "look for the first error in the other ranks' logs and in `dmesg`; if there is none, suspect \
             PCIe ACS, which `rdmakit doctor` shows as root",
        )
        .rank(Rank::Echo),
        Some(_) => {
            failed("a request from PORT to PEER failed", "see `dmesg` on that host for the driver's report")
        }
        None => failed("a request from PORT to PEER failed", "the line shows no status that tells more")
            .rank(Rank::Echo),
    }
}

/// A log gives no prefix lengths, so this takes the usual ones.
fn share_subnet(a: Ipv6Addr, b: Ipv6Addr) -> bool {
    let host_bits = if a.to_ipv4_mapped().is_some() { 8 } else { 64 };
    a.to_bits() >> host_bits == b.to_bits() >> host_bits
}

fn connection(log: &Log, entry: &Entry, errno: Errno) -> Cause {
    let path = &entry.event.path;
    let is_empty = |gid: Option<Ipv6Addr>| gid.is_some_and(|gid| gid.is_unspecified());
    let gids = path.local_gid.zip(path.remote_gid).filter(|_| path.is_roce != Some(false));
    let gids = gids.filter(|_| !is_empty(path.remote_gid));
    let is_ipv4 = |gid: Ipv6Addr| gid.to_ipv4_mapped().is_some();
    match errno {
        _ if errno == Errno::NoData || is_empty(path.local_gid) => {
            Cause::new(&GID_INDEX_EMPTY, "the job uses an empty slot of the GID table of PORT", UNSET_INDEX)
                .local()
        }
        _ if errno != Errno::TimedOut && is_empty(path.remote_gid) => {
            let happened =
                "a peer gave PORT an empty GID, so the job uses an empty slot of that peer's table";
            Cause::new(&GID_INDEX_EMPTY, happened, UNSET_INDEX).rank(Rank::Indirect)
        }
        Errno::TimedOut if is_link_local(log, entry) => Cause::new(
            &GID_WRONG_KIND,
            "PORT could not resolve PEER on a link-local GID, which crosses no router",
            ROUTABLE_GID,
        ),
        Errno::TimedOut if gids.is_some_and(|(local, remote)| !share_subnet(local, remote)) => Cause::new(
            &RAILS_NOT_CONNECTED,
            "PORT could not resolve PEER, whose address seems to be on another rail",
            "route between the rails, or keep the job on like ports, as with NCCL_CROSS_NIC=0; if the two \
             addresses do share a subnet, check the VLAN and the cabling",
        ),
        Errno::TimedOut => Cause::new(&NEIGHBOUR_UNRESOLVED, "PORT timed out resolving PEER", NEIGHBOUR),
        Errno::NetworkUnreachable => Cause::new(
            &ROUTE_MISSING,
            "PORT has no route to PEER",
            "add a route to the peer's RDMA address that leaves by that port's interface",
        ),
        Errno::Invalid if gids.is_some_and(|(local, remote)| is_ipv4(local) != is_ipv4(remote)) => {
            Cause::new(
                &GID_INDEX_DIFFERS,
                "PORT and PEER use an IPv4 GID at one end and an IPv6 GID at the other",
                UNSET_INDEX,
            )
        }
        _ => Cause::new(
            &TRANSFER_FAILED,
            "PORT could not connect a queue pair to PEER",
            "the usual causes are a wrong GID index, an InfiniBand port paired with a RoCE one, and a \
             container that lacks the port's interface",
        ),
    }
}

fn registration(log: &Log, entry: &Entry, errno: Errno) -> Cause {
    let is_ample = |limit: &str| limit.parse::<u64>().ok().is_none_or(|kib| kib >= AMPLE_MEMLOCK_KIB);
    // A limit on the error's own line is the process's. One elsewhere may be that of a login shell.
    let is_on_line = entry.quote.contains("(current: ");
    let has_ample_limit = entry.event.has_ample_memlock
        || !is_on_line && log.about(Topic::Memlock, entry.host(), "").is_some_and(is_ample);
    match errno {
        Errno::BadAddress if matches!(entry.event.what, What::Register(_)) => Cause::new(
            &GPU_MEMORY_UNREGISTRABLE,
            "PORT refused to register a buffer, as it does with GPU memory that its driver cannot reach",
            "load nvidia_peermem, or use dma-buf with the open GPU driver",
        )
        .next(Next::CheckGpu),
        Errno::NoMemory | Errno::NotShown if !has_ample_limit => Cause::new(
            &MEMLOCK_LIMIT,
            "PORT could not pin memory, which the locked-memory limit usually causes",
            RAISE_MEMLOCK,
        )
        .next(Next::Doctor),
        _ => Cause::new(
            &REGISTRATION_RESOURCES,
            "PORT could not register memory or create a queue",
            "look for a leak of regions or queues (`rdma resource show`), a cgroup's rdma.max, \
             vm.max_map_count, and the driver's reason in `dmesg`",
        )
        .next(Next::Doctor),
    }
}
