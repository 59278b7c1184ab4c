//! The kernel, its modules, and the limits of this process.

use super::drivers::FAMILIES;
use super::{FEW, Memlock, Module, Quota, System, label};
use crate::host::tree::Node;
use crate::host::{clock, pcie, process};
use crate::name::Name;
use std::collections::BTreeMap;

const MODULES: [&str; 9] = [
    "ib_core",
    "ib_uverbs",
    "ib_umad",
    "ib_ipoib",
    "rdma_ucm",
    "mlx_compat",
    "nvidia",
    "nvidia_peermem",
    "nv_peer_mem",
];

pub(super) fn read(root: &Node, live: bool) -> System {
    // Unlike a directory, this file is in a tree whole or not at all.
    let listing = root.at("proc/modules").text();
    let modules = modules(root, listing.as_deref().unwrap_or_default());
    let loaded = |name| modules.contains_key(&Name::new(name));
    let offers = |entry: &str, module| {
        let there = root.at("sys/class").at(entry).exists() || loaded(module);
        (there || live && root.at("sys/class").exists() || listing.is_some() && loaded("ib_core"))
            .then_some(there)
    };
    let mut governors = BTreeMap::new();
    for governor in crate::host::governor::current(root).into_values() {
        *governors.entry(governor).or_default() += 1;
    }
    System {
        kernel: label(&root.at("proc/sys/kernel/osrelease")),
        virtual_machine: pcie::is_virtual_machine(root),
        all_modules_seen: listing.is_some() || live && root.at("sys/module").exists(),
        vendor_stack_kernels: vendor_stack_kernels(root),
        uverbs: offers("infiniband_verbs", "ib_uverbs"),
        rdma_cm: offers("misc/rdma_cm", "rdma_ucm"),
        exclusive_netns: label(&root.at("sys/module/ib_core/parameters/netns_mode"))
            .map(|shared| shared == "N" || shared == "0"),
        open_gpu_driver: label(&root.at("proc/driver/nvidia/version"))
            .map(|version| version.contains("Open Kernel")),
        governors,
        clock_source: clock::source(root),
        memlock: if live {
            Some(process::memlock_limit().map_or(Memlock::Unlimited, Memlock::Bytes))
        } else {
            recorded_memlock(root)
        },
        allowed_cpus: process::status_in(root, "Cpus_allowed_list"),
        modules,
    }
}

fn modules(root: &Node, listing: &str) -> BTreeMap<Name, Module> {
    let of_adapters = FAMILIES.iter().flat_map(|family| family.pci_drivers.iter().chain([&family.module]));
    let describe = |name: &&str| {
        let node = root.at("sys/module").at(name);
        let line = listing.lines().find(|line| line.split(' ').next() == Some(*name));
        let taint = node.at("taint").bytes(64).map(|flags| flags.contains(&b'O'));
        let listed_taint =
            line.map(|line| line.split_once('(').is_some_and(|(_, flags)| flags.contains('O')));
        let module = Module { version: label(&node.at("version")), out_of_tree: taint.or(listed_taint) };
        (node.exists() || line.is_some()).then(|| (Name::new(name), module))
    };
    MODULES.iter().chain(of_adapters).filter_map(describe).collect()
}

fn vendor_stack_kernels(root: &Node) -> Vec<Name> {
    let places = ["updates/dkms", "updates/compat", "extra/mlnx-ofa_kernel/compat"];
    let built = |kernel: &Node| {
        places
            .iter()
            .flat_map(|place| kernel.at(place).children())
            .any(|file| file.name().starts_with("mlx_compat.ko"))
    };
    root.at("lib/modules")
        .children()
        .into_iter()
        .filter(built)
        .take(FEW)
        .map(|kernel| Name::new(kernel.name()))
        .collect()
}

fn recorded_memlock(root: &Node) -> Option<Memlock> {
    let limits = root.at("proc/self/limits").text()?;
    let soft =
        limits.lines().find_map(|line| line.strip_prefix("Max locked memory"))?.split_whitespace().next()?;
    if soft == "unlimited" || process::may_lock_any(root) {
        Some(Memlock::Unlimited)
    } else {
        soft.parse().ok().map(Memlock::Bytes)
    }
}

/// The first limit on `device` that this process's cgroup, or one above it, has reached.
pub(super) fn exhausted_quota(root: &Node, device: &Name) -> Option<Quota> {
    let groups = root.at("proc/self/cgroup").text()?;
    let first_version =
        groups.lines().find_map(|line| Some(("sys/fs/cgroup/rdma", line.split_once(":rdma:/")?.1)));
    let (mount, group) = first_version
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
