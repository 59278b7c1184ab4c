//! The shapes of the lines that `explain` knows. To add one, add its row here and a case in `cases.rs`.
//!
//! A row is tried if its anchor is in the line, and the first that matches decides. A line may be torn
//! anywhere, so a number is taken only with what follows it, and the fields at the end are optional.
//! `fields.rs` and `context.rs` say what each named group means.
//!
//! The search looks first at an anchor's first four bytes, so those should be rare in healthy logs. That is
//! why many anchors start within a word.

use super::pattern::Pattern;
use crate::explain::event::Library::{self, *};
use crate::explain::event::What::{self, *};
use Meaning::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Meaning {
    Is(What),
    FailedCompletion,
    FailedCall,
    AsyncEvent,
    CmEvent,
    /// UCX's second line about a completion, which has the path.
    PathOfCompletion,
    /// The line before the bytes of an mlx5 completion.
    StartOfDump,
    /// The kernel has found an adapter, as it does at boot.
    AdapterFound,
    CableUnplugged,
    Context,
    Harmless,
}

pub struct Shape {
    pub library: Library,
    pub anchor: &'static str,
    pub meaning: Meaning,
    pub pattern: Pattern,
}

macro_rules! shapes {
    ($($library:ident, $anchor:literal, $meaning:expr, $($part:expr),+;)*) => {
        pub static SHAPES: [Shape; [$($anchor),*].len()] = [$(Shape {
            library: $library,
            anchor: $anchor,
            meaning: $meaning,
            pattern: Pattern::new(concat!($($part),+)),
        }),*];
    };
}

/// The parts that several rows share.
#[rustfmt::skip]
macro_rules! part {
    (nccl_peer) => { r"Got completion from peer (?<peer>.*?)(?:<\d+>)? with " };
    (nccl_gids) => {
        r"(?:.*? localGid (?<local_gid>\S+) remoteGids? ?(?<remote_gid>\S*))?(?:.* hca (?<device>\S+))?"
    };
    (ucx_path) => {
        concat!(
            r"dlid=(?<lid>\d+) sl=(?<level>\d+) port=(?<port>\d+) ",
            r"(?:src_path_bits=\d+ dgid=(?<remote_gid>\S+) ",
            r"(?:flow_label=\w+ )?sgid_index=(?<gid_index>\d+) (?:traffic_class=(?<class>\d+)[\])])?)?",
        )
    };
    (mlx5) => { r"mlx5_core (?<function>[\da-f]+:[\da-f]+:[\da-f]+\.\d)" };
}

shapes! {
    // NCCL and RCCL: completions up to 2.9, up to 2.19, up to 2.28.3 and later, and a torn one
    Nccl, "Got completion ", FailedCompletion, r"Got completion with error (?<status>\d+),";
    Nccl, "Got completion ", FailedCompletion, part!(nccl_peer), r"error (?<status>\d+),", part!(nccl_gids);
    Nccl, "Got completion ", FailedCompletion, part!(nccl_peer), r"status=(?<status>\d+) ", part!(nccl_gids);
    Nccl, "Got completion ", FailedCompletion,
        part!(nccl_peer), r"status=\w+\((?<status>\d+)\)", part!(nccl_gids);
    Nccl, "Got completion ", FailedCompletion, r"NET/IB\S* ?:? Got completion (?:from peer (?<peer>\S+)<\d)?";
    Nccl, "Got CQE with", FailedCompletion, r"Got CQE with error";
    // Calls: a retry and a failure from 2.24, and the form of all others
    Nccl, "ibv_", Harmless, r"Call to ibv_modify_qp failed.*, retrying ";
    Nccl, "ibv_", FailedCall,
        r"Call to (?<verb>ibv_modify_qp) failed with (?<errno>\d+) (?:.*?, on dev (?<device>.*?):",
        r"(?<port>-?\d+),(?:.* local GID index (?<gid_index>-?\d+),(?: local GID (?<local_gid>\S+),",
        r"(?: remote GID (?<remote_gid>\S+))?)?)?)?";
    Nccl, "ibv_", FailedCall, r"Call to (?<verb>ibv_\w+) failed(?: with error (?<error>.*))?";
    Nccl, "sync e", AsyncEvent,
        r"NET/IB ?: (?:(?<device>\S+):(?<port>\d+) )?Got (?:non-fatal )?async event ?: (?<event>.*)";
    Nccl, "sync e", AsyncEvent,
        r"NET/IB ?: (?:(?<device>\S+):(?<port>\d+) )?Got async error event: (?<event>.*)";
    Nccl, "sync fatal event", AsyncEvent,
        r"NET/IB ?: (?:(?<device>\S+):(?<port>\d+) )?async fatal event.*?: (?<event>.*)";
    Nccl, "GID table changed", Is(GidChange), r"NET/IB ?: (?<device>\S+):(?<port>\d+) GID table changed";
    Nccl, "ncompatible ", Is(LinkLayersDiffer),
        r"(?:Remote \w+ device is incompatible with the local|to (?:connect|merge) incompatible devices:)",
        r"(?: \[\d+\](?<device>[^\s:]+):(?<port>\d+)/)?";
    Nccl, "g network ", Is(SocketsChosen), r"Using network Socket";
    Nccl, "/Socket/", Is(SocketChannel), r"via NET/Socket/";
    Nccl, "n libibverbs", Is(NoLibibverbs), r"Failed to open libibverbs";
    Nccl, "o open device", Is(DeviceWillNotOpen), r"NET/IB ?: Unable to open device (?<device>\S+)";
    Nccl, "Error: ", Is(NoNetwork), r"Error: network IB\w* not found";
    Nccl, "ny NET plugin", Is(NoNetwork), r"Failed to initialize any NET plugin";
    Nccl, ": Using", Context, r"NET/IB ?: Using(?<ports>.*?);(?: OOB [^\s:]+:(?<address>\S+)<\d)?";
    Nccl, ": Using", Context, r"(?:Bootstrap|NET/Socket) ?: Using ?(?:\[0\])?[^\s:]+:(?<address>[^\s<]+)<\d";
    Nccl, "CL_IB_", Context,
        r"(?<setting>NCCL_IB_(?:GID_INDEX|TC|SL|HCA|DISABLE)) set (?:by environment )?to ",
        r"(?<value>\S{1,200}?)\.?(?: |$)";
    Nccl, "L version ", Context, r"[NR]CCL version (?:: )?(?<version>\d{1,2}\.\d{1,3})\.";
    Nccl, "nRanks ", Context, r" rank (?<rank>\d+) nRanks (?<ranks>\d+) nNodes (?<nodes>\d+) ";
    Nccl, "nranks ", Context, r"comm \w+ rank (?<rank>\d+) nranks (?<ranks>\d+) ";
    Nccl, "a NET/IB", Context, r"via NET/IB\w*/(?<nic>\d{1,3})(?:(?<gpu_memory>/GDRDMA)|/| |$)";
    Nccl, "/GDRDMA", Context, r"via NET/\S+(?<gpu_memory>/GDRDMA)";
    Nccl, " mtu ", Context,
        r"NET/IB: .*Port \d+ qp\w+ \d+ mtu (?<mtu>[1-5]) ",
        r"(?:.*GID (?<gid_index>\d{1,3}) \((?<gid_prefix>\w+)/)?";

    // UCX
    Ucx, "(synd 0x", FailedCompletion,
        r" on (?<device>\S+):(?<port>\d+)(?:/(?<link>IB|RoCE))? \(synd 0x(?<syndrome>[\da-f]+) ";
    Ucx, "(synd 0x", FailedCompletion, r"\(synd 0x(?:(?<syndrome>[\da-f]+) )?";
    Ucx, " QP ", PathOfCompletion, r"QP 0x\w+ wqe\[.*\[rqpn \w+ ", part!(ucx_path);
    Ucx, " QP ", PathOfCompletion,
        r"QP 0x\w+ wqe\[.*\[rqpn \w+ (?:rlid (?<lid>\d+)[\] ]|rmac \S+ sgix (?<gid_index>\d+) ",
        r"dgid (?<remote_gid>\S+) tc (?<class>\d+)\])";
    Ucx, "n with error", FailedCompletion,
        r"(?:send|receive) completion(?:\[\d+\])? with error:? (?<words>.*)";
    Ucx, "ibv_", FailedCall,
        r"(?<verb>ibv_create_ah)\(", part!(ucx_path), r".*?(?: on (?<device>\S+))? failed: (?<error>.*)";
    Ucx, "ibv_", FailedCall, r"(?<verb>ibv_create_\w+)\(.*?\) failed: (?<error>.*)";
    Ucx, "ibv_", FailedCall, r"(?<verb>ibv_(?:exp_)?reg_\w+)\(.*?\) failed: (?<error>.*)";
    Ucx, "max locked memory", FailedCall,
        r"(?<verb>) failed: (?<error>Cannot allocate memory : Please set max locked memory.*)";
    Ucx, " QP ", FailedCall, r"failed to (?<verb>create) \w+ QP TX wr:.*(?:\d|failed): (?<error>[A-Z].*)";
    Ucx, " QP ", FailedCall, r"error (?<verb>modify)ing QP to RTR: (?<error>.*)";
    Ucx, "sync e", AsyncEvent,
        r"IB Async event on (?<device>\S+): (?<event>.*?)(?: on port (?<port>\d+)|$)";
    Ucx, "use one or more of", Is(UnknownDevice),
        r"network devices? '.* not available, please use one or more of: .*'[\w.-]+:\d+'";
    Ucx, "use one or more of", Is(Fallback),
        r"network devices? '.* not available, please use one or more of: .*\(tcp\)";
    Ucx, "use one or more of", Harmless, r"transports? '.* one or more of: .*\b(?:ib|rc|ud|dc|srd)\b";
    Ucx, "use one or more of", Is(Fallback),
        r"transports? \S*'(?:ib|rc|ud|dc)\w*'.* not available, please use one or more of: .*\btcp\b";

    // Mooncake, NVSHMEM, brpc, and libfabric on EFA
    Mooncake, "for slice", FailedCompletion,
        r"Process failed for slice (?:.*local_nic: (?<device>[^,]*), (?:peer_nic: (?<peer>[^,]*?)(?::\d+)?@",
        r"(?<peer_device>[^,)]*)[,)](?:.*: (?<words>.*))?)?)?";
    Mooncake, "sync e", AsyncEvent, r"context async event (?<event>.*) for context (?<device>\S+)";
    Mooncake, " QP ", FailedCall, r"Failed to (?<verb>modify) QP to RTR.*: (?<error>.*)";
    Mooncake, "o register memory", FailedCall, r"Failed to (?<verb>register) memory 0x\w+: (?<error>.*)";
    Nvshmem, "ibv_", FailedCompletion, r"ibv_poll_cq failed, status: (?<status>\d+)?";
    Nvshmem, "ibv_", FailedCall, r"non-zero status: (?<errno>\d+) (?<verb>ibv_modify_qp) failed";
    Brpc, "RDMA completion", FailedCompletion,
        r"Fail to handle RDMA completion(?:, error status\((?<status>\d+)\))?",
        r"(?:.*?(?:addr=|remote_side=)(?<peer>[\d.]+|\[[\da-f:]+\]):\d)?";
    Brpc, "k to tcp", Is(Fallback), r"(?:(?i:rdma)|\.cpp:\d+).*[Ff]all ?back to tcp";
    Efa, "Unre", FailedCompletion,
        r"(?<words>Unreachable remote|Unresponsive (?:remote|receiver))",
        r"(?:.*My EFA addr: \S*\[(?<own_address>[\da-f:]+)\].*Peer EFA addr: \S*\[(?<peer>[\da-f:]+)\])?";
    Efa, "d with error. RC", FailedCompletion,
        r"NET/OFI Request \S+ completed with error\. RC: (?<words>.*)";

    // The mlx5 provider and driver, NVMe over fabrics, and librdmacm
    Other, "n with error", StartOfDump, r"mlx5: (?<own_name>\S+): got completion with error";
    Kernel, "dump error cqe", StartOfDump, r"(?:(?<device>mlx5_\w+):.*)?dump error cqe";
    Kernel, "WC error: ", FailedCompletion, r"(?:(?<device>mlx5_\w+):.*)?WC error: (?<status>\d+), Message";
    Kernel, "5_core ", Is(LinkDown), part!(mlx5), r":? (?<interface>\S+): Link down";
    Kernel, "5_core ", Is(LinkUp), part!(mlx5), r":? (?<interface>\S+): Link up";
    Kernel, "5_core ", CableUnplugged, part!(mlx5), r".*Cable unplugged";
    Kernel, "5_core ", AdapterFound, part!(mlx5), r": firmware version: ";
    Kernel, "health compromised", Is(AdapterFault), r"(?:", part!(mlx5), r".*)?device's health compromised";
    Kernel, "nvme nvme", FailedCompletion,
        r"nvme (?<controller>nvme\d+): \w+ for CQE \S+ failed(?: with status .*\((?<status>\d+)\))?";
    Kernel, "nvme nvme", Is(CmRejected), r"nvme (?<controller>nvme\d+): Connect rejected";
    Kernel, "nvme nvme", Is(CmUnexplained),
        r"nvme (?<controller>nvme\d+): rdma connection establishment failed";
    Kernel, "nvme nvme", Context, r"nvme (?<controller>nvme\d+): new ctrl: .* addr (?<target>[^\s,]+):\d";
    Kernel, "nvme nvme", Is(Disconnect), r"nvme (?<controller>nvme\d+): Removing ctrl";
    Kernel, "nvme nvme", Is(Echo), r"nvme (?<controller>nvme\d+): starting error recovery";
    Other, "_CM_EVENT_", CmEvent,
        r"RDMA_CM_EVENT_(?<event>ADDR_ERROR|ROUTE_ERROR|UNREACHABLE|CONNECT_ERROR|REJECTED)",
        r"(?:.*?(?:error|status)[ :=]*-(?<errno>\d+))?";

    // Deaths that are not RDMA's. A program that retries or skips has caught the error, and lives.
    Other, "t of memory", Harmless, r"(?i)out of memory.*(?:retrying|skipping)|(?:retrying|skipping).*memory";
    Other, "t of memory", Is(OutOfMemory), r"(?:CUDA|HIP|Cuda)[^.]{0,16} '?out of memory";
    Kernel, "t of memory", Is(OutOfMemory), r"[Oo]ut of memory: Kill";
    Other, "run: error: ", Is(OutOfMemory), r"srun: error: (?<own_name>\S+): tasks? \S+: Out Of Memory";
    Other, "kill event", Is(OutOfMemory), r"Detected \d+ oom.kill event";
    Other, "OOMKilled", Is(OutOfMemory), r"(?i:reason)\W+OOMKilled";
    Other, "Cuda failure", Is(Crash), r"Cuda failure";
    Other, "CUDA error: ", Is(Crash), r"CUDA error: ";
    Other, "Segmentation fault", Is(Crash),
        r"(?:srun: error: (?<own_name>\S+): task.*)?Segmentation fault";
    Other, "run: error: ", Is(Exit), r"srun: error: (?<own_name>\S+): task (?<own_task>\d{1,6}): ";
    Other, "(exitcode: ", Is(Exit), r"failed \(exitcode: ";
    Other, "max locked memory", Context, r"max locked memory +\(kbytes, -l\) (?<memlock>unlimited|\d{1,15})";

    // Echoes. PyTorch puts the rank before an exception only if nothing caught it.
    Other, "Watchdog caught", Is(Echo), r"Watchdog caught collective operation timeout";
    Other, "by remote peer", Is(Echo), r"Connection (?:closed|reset) by remote peer";
    Other, "Endpoint timeout", Is(Echo), r"Endpoint timeout";
    Other, "Error: ", Is(Echo),
        r"nccl(?:Remote|System|Internal)Error|(?:Dist\w+|Timeout|Connection\w*|BrokenPipe)Error: ",
        r"|Error: .*(?:NCCL|RCCL|UCX|[Nn][Vv][Ss][Hh][Mm]|[Gg]loo|Connection|[Tt]imed? ?out|[Tt]ransfer)";
    Other, "Error: ", Is(Crash), r"\[rank\d+\]: ?[\w.]+Error: ";
}

/// Anchors that belong to no shape. They find the lines in which colour codes or stray bytes have split the
/// real anchor: NCCL's warnings, and whatever `grep --color` has marked.
const OF_DAMAGED_LINES: [&str; 2] = ["L WARN", "m\x1b[K"];

/// Anchors that a healthy log may have on most lines, and how many lines of each are looked at.
pub const FREQUENT: [(&str, u64); 7] = [
    ("a NET/IB", 20_000),
    ("/GDRDMA", 1000),
    ("/Socket/", 20_000),
    (" mtu ", 20_000),
    ("nRanks ", 50_000),
    ("nranks ", 50_000),
    ("m\x1b[K", 50_000),
];

/// Each anchor once.
pub fn anchors() -> Vec<&'static str> {
    let mut anchors: Vec<_> = SHAPES.iter().map(|shape| shape.anchor).chain(OF_DAMAGED_LINES).collect();
    anchors.sort_unstable();
    anchors.dedup();
    anchors
}

#[cfg(test)]
mod tests {
    /// With more, aho-corasick gives up its vector search, and reading becomes several times slower.
    #[test]
    fn there_are_at_most_64_anchors_and_none_is_short() {
        let anchors = super::anchors();
        assert!(anchors.len() <= 64 && anchors.iter().all(|anchor| anchor.len() >= 4), "{anchors:?}");
        assert!(super::FREQUENT.iter().all(|(anchor, _)| anchors.contains(anchor)));
    }
}
