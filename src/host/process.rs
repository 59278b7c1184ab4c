//! The limits that the kernel and the cgroup set on this process: locked memory, descriptors, memory and
//! RDMA objects.

use super::Quota;
use super::tree::Node;
use crate::name::Name;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

const CAP_IPC_LOCK: u32 = 14;

fn status(field: &str) -> Option<String> {
    status_in(&Node::this_machine().at("proc/self"), field)
}

/// The first word of a field of a process's status. `process` is its directory in /proc.
pub fn status_in(process: &Node, field: &str) -> Option<String> {
    let text = process.at("status").text()?;
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    value.split_whitespace().next().map(str::to_owned)
}

pub fn status_mask(field: &str) -> Option<u64> {
    u64::from_str_radix(&status(field)?, 16).ok()
}

/// Whether CAP_IPC_LOCK lifts the locked-memory limit. It does so only in the initial user namespace, which
/// is the one that maps every user id.
pub fn may_lock_any(process: &Node) -> bool {
    let first_namespace = process.at("uid_map").text().is_none_or(|map| map.ends_with("4294967295"));
    let capabilities = status_in(process, "CapEff").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    first_namespace && capabilities.is_some_and(|mask| mask >> CAP_IPC_LOCK & 1 == 1)
}

/// How many bytes adapters may pin for this process, or `None` if there is no limit.
pub fn memlock_limit() -> Option<u64> {
    let exempt = may_lock_any(&Node::this_machine().at("proc/self"));
    getrlimit(Resource::RLIMIT_MEMLOCK)
        .ok()
        .map(|(soft, _)| soft)
        .filter(|&limit| limit != RLIM_INFINITY && !exempt)
}

/// How many bytes adapters have pinned for this process.
pub fn pinned_bytes() -> u64 {
    status("VmPin").and_then(|kib| kib.parse::<u64>().ok()).unwrap_or(0) << 10
}

/// The usual soft limit of 1024 is there for programs that use `select`, and too low for a busy server.
pub fn raise_descriptor_limit() {
    // If this is refused, the server takes fewer clients and logs why.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
}

/// How many bytes this process can take before the host or its control group runs short.
pub fn available_memory() -> Option<u64> {
    let root = Node::this_machine();
    let field = |file: &str, name: &str| {
        Some(root.at(file).text()?.lines().find_map(|line| line.strip_prefix(name))?.trim().to_owned())
    };
    let host = field("proc/meminfo", "MemAvailable:")
        .and_then(|kib| kib.trim_end_matches(" kB").parse::<u64>().ok())
        .map(|kib| kib << 10);
    // What a cgroup uses now is mostly cache that can be dropped, so its limit is the better guide.
    let limits = control_groups(&root).into_iter().filter_map(|group| group.at("memory.max").number::<u64>());
    limits.chain(host).min()
}

/// The folders of this process's cgroup and of those above it.
pub(super) fn control_groups(root: &Node) -> Vec<Node> {
    let listing = root.at("proc/self/cgroup").text().unwrap_or_default();
    let group = listing.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    std::path::Path::new(group).ancestors().map(|group| root.at("sys/fs/cgroup").at(group)).collect()
}

/// The first limit on `device` that the cgroup of `process`, or one above it, has reached.
pub(super) fn exhausted_quota(root: &Node, process: &Node, device: &Name) -> Option<Quota> {
    let groups = process.at("cgroup").text()?;
    let cgroup_v1 =
        groups.lines().find_map(|line| Some(("sys/fs/cgroup/rdma", line.split_once(":rdma:/")?.1)));
    let (mount, group) = cgroup_v1
        .or_else(|| Some(("sys/fs/cgroup", groups.lines().find_map(|line| line.strip_prefix("0::/"))?)))?;
    std::path::Path::new(group).ancestors().take(32).filter(|group| group.is_relative()).find_map(|group| {
        let amount = |file: &str, resource: &str| {
            let text = root.at(mount).at(group).at(file).text()?;
            let line = text.lines().find(|line| line.split(' ').next() == Some(device.as_str()))?;
            line.split(' ')
                .find_map(|pair| pair.strip_prefix(resource)?.strip_prefix('=')?.parse::<u64>().ok())
        };
        ["hca_handle", "hca_object"].into_iter().find_map(|resource| {
            let limit = amount("rdma.max", resource)?;
            let quota =
                Quota { cgroup: format!("/{}", group.display()), resource: Name::new(resource), limit };
            (amount("rdma.current", resource).unwrap_or(0) >= limit).then_some(quota)
        })
    })
}
