//! What stands between GPUs and adapters. A host does not show whether anybody sends from GPU memory,
//! so these are notes.

use super::{Audit, list};
use crate::diagnose::kinds::*;
use crate::host::Function;
use crate::model::Finding;

pub(super) fn rules(audit: &Audit) -> Vec<Finding> {
    let adapters: Vec<_> = audit.adapters().filter_map(|place| place.function()).collect();
    if audit.for_test || adapters.is_empty() || audit.snapshot.gpus.is_empty() {
        return Vec::new();
    }
    // A guest sees a made-up topology, and needs ACS.
    let topology = (!audit.snapshot.system.virtual_machine)
        .then(|| [redirection(audit, &adapters), distance(audit, &adapters)]);
    [peer_memory(audit)].into_iter().chain(topology.into_iter().flatten()).flatten().collect()
}

fn peer_memory(audit: &Audit) -> Option<Finding> {
    let system = &audit.snapshot.system;
    system.module("nvidia")?;
    let has_module = ["nvidia_peermem", "nv_peer_mem"].iter().any(|name| system.module(name).is_some());
    let mut release = system
        .kernel
        .iter()
        .flat_map(|release| release.split(['.', '-']))
        .map(|part| part.parse::<u32>().ok());
    let old_kernel =
        release.next().flatten().zip(release.next().flatten()).is_some_and(|version| version < (5, 12));
    let dma_buf = match system.open_gpu_driver {
        Some(false) => "dma-buf needs the open GPU driver, and this is the closed one",
        _ if old_kernel => "dma-buf needs Linux 5.12",
        Some(true) => return None,
        None => "whether dma-buf can stand in could not be read",
    };
    (!has_module).then(|| {
        GPU_MEMORY_UNREGISTRABLE
            .note(
                audit.side,
                format!("{} has no peer-memory module, so registering GPU memory may fail", audit.host),
            )
            .all_evidence(["nvidia is loaded, and nvidia_peermem is not".into(), dma_buf.into()])
            .fix(
                "if programs send from GPU memory: `modprobe nvidia_peermem`, or use dma-buf with the open \
                 GPU driver",
            )
    })
}

/// How many of `from`'s hops lie below the first bridge that it shares with `to`.
fn meeting(from: &Function, to: &Function) -> Option<usize> {
    from.hops.iter().position(|hop| to.hops.iter().any(|other| other.address == hop.address))
}

fn redirection(audit: &Audit, adapters: &[&Function]) -> Option<Finding> {
    let pairs = audit
        .snapshot
        .gpus
        .iter()
        .flat_map(|gpu| adapters.iter().flat_map(move |&adapter| [(gpu, adapter), (adapter, gpu)]));
    let between = pairs.filter_map(|(from, to)| from.hops.get(..meeting(from, to)?)).flatten();
    let bridges: std::collections::BTreeSet<_> =
        between.filter(|hop| hop.redirects == Some(true)).map(|hop| &hop.address).collect();
    let first = bridges.first()?;
    let translating = adapters
        .iter()
        .filter_map(|adapter| adapter.iommu.as_ref())
        .any(|mode| mode.as_str().starts_with("DMA"));
    let finding = ACS_IOMMU
        .note(
            audit.side,
            format!(
                "ACS on {} sends traffic between GPUs and adapters round by the CPU, which slows or stops it",
                audit.host
            ),
        )
        .evidence(format!("redirection is on at {}", list(&bridges)))
        .all_evidence(
            translating
                .then(|| "the IOMMU translates the adapter's addresses; iommu=pt would stop that".into()),
        )
        .fix(format!(
            "if programs send from GPU memory and no virtual machine uses these devices: `setpci -s {first} \
             ECAP_ACS+6.w=0:c`, and so for each"
        ));
    Some(finding)
}

fn distance(audit: &Audit, adapters: &[&Function]) -> Option<Finding> {
    let placed = |function: &Function| function.hops.len() > 1;
    let apart = |gpu: &&Function| {
        placed(gpu) && adapters.iter().all(|adapter| placed(adapter) && meeting(gpu, adapter).is_none())
    };
    let far: Vec<_> = audit.snapshot.gpus.iter().filter(apart).collect();
    let way = |gpu: &&Function| {
        let across =
            adapters.iter().all(|adapter| gpu.numa_node.zip(adapter.numa_node).is_some_and(|(a, b)| a != b));
        format!("{} ({})", gpu.address, if across { "across NUMA nodes" } else { "through the CPU" })
    };
    (!far.is_empty()).then(|| {
        GPU_NIC_DISTANCE
            .note(
                audit.side,
                format!(
                    "GPUs of {} share no PCIe switch with an active adapter, so their memory may be slower \
                     to send than the host's",
                    audit.host
                ),
            )
            .evidence(list(far.iter().map(way)))
            .fix(
                "if programs send from GPU memory, pair each GPU with an adapter under the same switch, or \
                 at least on the same NUMA node",
            )
    })
}
