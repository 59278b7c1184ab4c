//! Keeps a measuring thread and its buffers on the adapter's NUMA node.

#![allow(unsafe_code)]

use super::tree::Node;
use crate::name::Name;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use std::sync::OnceLock;

const THIS_THREAD: Pid = Pid::from_raw(0);
const MPOL_DEFAULT: libc::c_int = 0;
const MPOL_PREFERRED: libc::c_int = 1;

/// The CPUs that the process started with, and whether its memory policy was the default.
fn at_start() -> &'static (Option<CpuSet>, bool) {
    static AT_START: OnceLock<(Option<CpuSet>, bool)> = OnceLock::new();
    AT_START.get_or_init(|| (sched_getaffinity(THIS_THREAD).ok(), policy_is_default()))
}

/// Moves the calling thread to those CPUs of the kernel's `list` that the process started with, if any.
fn move_to_cpus(list: &Node) -> bool {
    let (allowed, mut cpus) = (at_start().0, CpuSet::new());
    let near = list.text().map(|list| parse_cpu_list(&list)).unwrap_or_default();
    let usable =
        near.into_iter().filter(|&cpu| allowed.is_some_and(|allowed| allowed.is_set(cpu) == Ok(true)));
    usable.filter(|&cpu| cpus.set(cpu).is_ok()).count() > 0 && sched_setaffinity(THIS_THREAD, &cpus).is_ok()
}

/// Moves the calling thread to the device's NUMA node, within the CPUs that the process started with, and
/// takes its new pages from there. Failures are ignored, since they only cost speed.
pub fn bind_to_device_node(device: &Name) {
    let function = Node::this_machine().at("sys/class/infiniband").at(device.as_str()).at("device");
    // -1 means that the firmware did not say.
    let Some(node) = function.at("numa_node").number::<u16>() else { return };
    move_to_cpus(&function.at("local_cpulist"));
    // A policy from numactl is the user's experiment, and stays.
    if at_start().1 {
        prefer_node(node.into());
    }
}

/// Moves the calling thread and its new pages to the NUMA node that the user named.
pub fn bind_to_node(node: u16) -> Result<(), String> {
    let nodes = Node::this_machine().at("sys/devices/system/node");
    let folder = nodes.at(format!("node{node}"));
    if !folder.exists() {
        let online = nodes.at("online").first_line().unwrap_or_else(|| "none".into());
        return Err(format!("this host has no NUMA node {node}; its nodes are {online}"));
    } else if !move_to_cpus(&folder.at("cpulist")) {
        return Err(format!("this process may use no CPU of NUMA node {node}"));
    }
    prefer_node(node.into());
    Ok(())
}

fn policy_is_default() -> bool {
    let mut mode = MPOL_DEFAULT;
    // SAFETY: with no mask, address or flags, the call writes only `mode`.
    unsafe { libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, 0usize, 0usize, 0usize, 0usize) };
    mode == MPOL_DEFAULT
}

fn prefer_node(node: usize) {
    const BITS: usize = libc::c_ulong::BITS as usize;
    let mut mask: Vec<libc::c_ulong> = vec![0; node / BITS + 2];
    mask[node / BITS] = 1 << (node % BITS);
    // SAFETY: the kernel reads at most the number of bits that it is told, which the mask has.
    unsafe { libc::syscall(libc::SYS_set_mempolicy, MPOL_PREFERRED, mask.as_ptr(), mask.len() * BITS) };
}

/// Parses the kernel's list of CPUs, such as `0-15,32-47`.
pub fn parse_cpu_list(list: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(usize::from(first.trim().parse::<u16>().ok()?)..=last.trim().parse::<u16>().ok()?.into())
    };
    list.split(',').filter_map(range).flatten().take(1 << 16).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn cpu_lists() {
        assert_eq!(super::parse_cpu_list("0-2,8,10-11\n"), [0, 1, 2, 8, 10, 11]);
        assert_eq!(super::parse_cpu_list("x,3-1,"), [0usize; 0]);
    }
}
