//! Reads the kernel's version, modules and settings, and this process's limits, for a snapshot.

use super::{Memlock, Module, Snapshot, System};
use crate::host::bounded::FEW;
use crate::host::drivers::FAMILIES;
use crate::host::tree::Node;
use crate::host::{clock, process, reader};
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

pub(super) fn read(root: &Node) -> System {
    let (live, own) = (root.is_this_machine(), root.at("proc/self"));
    // A recorded tree may hold only part of /sys/module, but it has this file whole or not at all.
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
        kernel: root.at("proc/sys/kernel/osrelease").first_line(),
        virtual_machine: reader::is_virtual_machine(root),
        all_modules_seen: listing.is_some() || live && root.at("sys/module").exists(),
        vendor_stack_kernels: vendor_stack_kernels(root),
        uverbs: offers("infiniband_verbs", "ib_uverbs"),
        rdma_cm: offers("misc/rdma_cm", "rdma_ucm"),
        exclusive_netns: root
            .at("sys/module/ib_core/parameters/netns_mode")
            .first_line()
            .map(|shared| shared == "N" || shared == "0"),
        open_gpu_driver: root
            .at("proc/driver/nvidia/version")
            .first_line()
            .map(|version| version.contains("Open Kernel")),
        governors,
        clock_source: clock::source(root),
        memlock: if live {
            Some(process::memlock_limit().map_or(Memlock::Unlimited, Memlock::Bytes))
        } else {
            memlock_of(&own)
        },
        slurm_job: is_in_slurm_job(&own),
        allowed_cpus: process::status_in(&own, "Cpus_allowed_list"),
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
        let module = Module { version: node.at("version").first_line(), out_of_tree: taint.or(listed_taint) };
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

impl Snapshot {
    /// Takes the limits of the process whose directory in `root`'s /proc is `other`.
    pub fn take_limits_of(&mut self, root: &Node, other: &Node) {
        self.system.memlock = memlock_of(other);
        self.system.slurm_job = is_in_slurm_job(other);
        self.system.allowed_cpus = process::status_in(other, "Cpus_allowed_list");
        for device in &mut self.devices {
            device.exhausted = process::exhausted_quota(root, other, &device.name);
        }
    }
}

fn is_in_slurm_job(process: &Node) -> bool {
    process.at("cgroup").text().is_some_and(|groups| groups.contains("slurm"))
}

fn memlock_of(process: &Node) -> Option<Memlock> {
    let limits = process.at("limits").text()?;
    let soft =
        limits.lines().find_map(|line| line.strip_prefix("Max locked memory"))?.split_whitespace().next()?;
    if soft == "unlimited" || process::may_lock_any(process) {
        Some(Memlock::Unlimited)
    } else {
        soft.parse().ok().map(Memlock::Bytes)
    }
}
