//! How many more file descriptors and threads this process may have, and how many cores.

use super::process::status_in;
use super::tree::Node;
use crate::model::{ProcessLimit, Resources, Shortage};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use std::os::unix::fs::MetadataExt;

/// Compares what a task needs with what the limits leave, before the task starts. Running out halfway
/// shows as failures that look like other hosts' faults.
pub fn check(needed: Resources) -> Result<(), Shortage> {
    let free = free();
    let compare =
        |limit, needed, free| if needed > free { Err(Shortage { limit, needed, free }) } else { Ok(()) };
    compare(ProcessLimit::OpenFiles, needed.descriptors, free.descriptors)?;
    compare(ProcessLimit::Threads, needed.threads, free.threads)
}

/// `u64::MAX` stands for no known limit.
pub fn free() -> Resources {
    let left = |resource, used: fn() -> u64| match getrlimit(resource) {
        Ok((limit, _)) if limit != RLIM_INFINITY => limit.saturating_sub(used()),
        _ => u64::MAX,
    };
    let open = || std::fs::read_dir("/proc/self/fd").map_or(0, |entries| entries.count() as u64);
    let root = Node::this_machine();
    // The kernel does not hold root to RLIMIT_NPROC.
    let of_user = match status_in(&root.at("proc/self"), "Uid").as_deref() {
        Some("0") => u64::MAX,
        _ => left(Resource::RLIMIT_NPROC, threads_of_this_user),
    };
    let of_groups = super::process::control_groups(&root).into_iter().filter_map(|group| {
        Some(group.at("pids.max").number::<u64>()?.saturating_sub(group.at("pids.current").number()?))
    });
    Resources { descriptors: left(Resource::RLIMIT_NOFILE, open), threads: of_groups.fold(of_user, u64::min) }
}

/// How many threads can run at once, within the process's affinity and its cgroup's quota.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, Into::into)
}

fn threads_of_this_user() -> u64 {
    let user = std::fs::metadata("/proc/self").map(|ours| ours.uid()).ok();
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let processes = entries.filter(|entry| entry.file_name().to_string_lossy().parse::<u32>().is_ok());
    let task_folders = processes.filter_map(|process| std::fs::metadata(process.path().join("task")).ok());
    // A folder has two links of its own, and one for each folder in it.
    task_folders.filter(|tasks| Some(tasks.uid()) == user).map(|tasks| tasks.nlink().saturating_sub(2)).sum()
}
