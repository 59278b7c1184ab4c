//! Audit rules for what would hinder RDMA from GPU memory. A host does not show whether any program does
//! that, so these findings are only notes.

use super::{Audit, list};
use crate::diagnose::kinds::*;
use crate::host::Function;
use crate::model::Finding;
use crate::model::gpu::Distance;

/// The working adapters' PCI functions, or `None` if the rules about GPUs do not apply.
fn adapters_beside_gpus<'a>(audit: &'a Audit) -> Option<Vec<&'a Function>> {
    let adapters: Vec<_> = audit.adapters().filter_map(|target| target.function()).collect();
    let has_gpu_memory = audit.snapshot.gpus.iter().any(|gpu| !gpu.has_unified_memory());
    (!audit.for_test && !adapters.is_empty() && has_gpu_memory).then_some(adapters)
}

pub(super) fn peer_memory(audit: &Audit) -> Option<Finding> {
    adapters_beside_gpus(audit)?;
    let system = &audit.snapshot.system;
    let driver = system.module("nvidia")?;
    // Data Direct works through dma-buf alone.
    if system.module("nvidia_peermem").is_some() || !audit.snapshot.data_direct.is_empty() {
        return None;
    } else if system.module("nv_peer_mem").is_some() {
        return outdated_peer_memory(audit, driver.version.as_ref()?);
    }
    let release = system.kernel.as_deref().unwrap_or_default();
    let mut numbers = release.split(['.', '-']).map_while(|part| part.parse::<u32>().ok());
    let old_kernel = numbers.next().zip(numbers.next()).is_some_and(|version| version < (5, 12));
    let dma_buf = match system.open_gpu_driver {
        Some(false) => "dma-buf needs the open GPU driver, and this is the closed one",
        _ if old_kernel => "dma-buf needs Linux 5.12",
        Some(true) => {
            "dma-buf works for programs that use it, but ibv_reg_mr on GPU memory gives Bad address"
        }
        None => "whether dma-buf can stand in could not be read",
    };
    let summary = format!("{} has no peer-memory module, so registering GPU memory may fail", audit.host);
    let finding = GPU_MEMORY_UNREGISTRABLE
        .note(audit.side, summary)
        .all_evidence(["nvidia is loaded, and nvidia_peermem is not".into(), dma_buf.into()]);
    Some(finding.fix(
        "if programs send from GPU memory: `modprobe nvidia_peermem`, which needs NVIDIA's RDMA stack; or \
         have them use dma-buf, with the open GPU driver",
    ))
}

/// From release 470 the GPU driver brings nvidia_peermem, which replaces nv_peer_mem.
fn outdated_peer_memory(audit: &Audit, driver_version: &str) -> Option<Finding> {
    let release = driver_version.split('.').next()?.parse::<u32>().ok().filter(|&release| release >= 470)?;
    let summary =
        format!("{} has the outdated peer-memory module, so registering GPU memory may fail", audit.host);
    let finding = GPU_MEMORY_UNREGISTRABLE.note(audit.side, summary).evidence(format!(
        "nv_peer_mem is loaded, and release {release} of the GPU driver has nvidia_peermem"
    ));
    Some(finding.fix(
        "only if it does fail: `modprobe -r nv_peer_mem && modprobe nvidia_peermem`, which interrupts \
         programs that send from GPU memory",
    ))
}

pub(super) fn redirection(audit: &Audit) -> Option<Finding> {
    // A virtual machine sees a made-up topology, and needs ACS. Data Direct needs ACS settings of its own.
    let needs_acs = audit.snapshot.system.virtual_machine || !audit.snapshot.data_direct.is_empty();
    let adapters = adapters_beside_gpus(audit).filter(|_| !needs_acs)?;
    let gpus = audit.snapshot.gpus.iter();
    let pairs =
        gpus.flat_map(|gpu| adapters.iter().flat_map(move |&adapter| [(gpu, adapter), (adapter, gpu)]));
    let between = pairs.filter_map(|(from, to)| from.hops.get(..from.hops_to_shared_bridge(to)?)).flatten();
    let bridges: std::collections::BTreeSet<_> =
        between.filter(|hop| hop.redirects == Some(true)).map(|hop| &hop.address).collect();
    let first = bridges.first()?;
    let translating =
        adapters.iter().flat_map(|adapter| &adapter.iommu).any(|mode| mode.as_str().starts_with("DMA"));
    let summary = format!(
        "ACS on {} sends traffic between GPUs and adapters round by the CPU, which slows or stops it",
        audit.host
    );
    let finding = ACS_IOMMU
        .note(audit.side, summary)
        .evidence(format!("redirection is on at {}", list(&bridges)))
        .all_evidence(
            translating
                .then(|| "the IOMMU translates the adapter's addresses; iommu=pt would stop that".into()),
        )
        .fix(format!(
            "if programs send from GPU memory, no virtual machine uses these devices, and the IOMMU is off \
             or in pass-through mode: `setpci -s {first} ECAP_ACS+6.w=0:c`, and so for each; it can \
             interrupt running jobs"
        ));
    Some(finding)
}

pub(super) fn distance(audit: &Audit) -> Option<Finding> {
    let mut adapters = adapters_beside_gpus(audit).filter(|_| !audit.snapshot.system.virtual_machine)?;
    adapters.extend(&audit.snapshot.data_direct);
    let placed = |function: &Function| function.hops.len() > 1;
    let apart = |gpu: &&Function| {
        let is_far = |adapter| placed(adapter) && gpu.distance_to(adapter).is_some_and(Distance::is_far);
        placed(gpu) && adapters.iter().copied().all(is_far)
    };
    let far: Vec<_> = audit.snapshot.gpus.iter().filter(apart).collect();
    let describe = |gpu: &&Function| {
        let across =
            adapters.iter().all(|adapter| gpu.numa_node.zip(adapter.numa_node).is_some_and(|(a, b)| a != b));
        format!("{} ({})", gpu.address, if across { "across NUMA nodes" } else { "through the CPU" })
    };
    (!far.is_empty()).then(|| {
        let summary = format!(
            "GPUs of {} share no PCIe switch with an active adapter, so their memory may be slower to send \
             than the host's",
            audit.host
        );
        GPU_NIC_DISTANCE.note(audit.side, summary).evidence(list(far.iter().map(describe))).fix(
            "if programs send from GPU memory, pair each GPU with an adapter under the same switch, or at \
             least on the same NUMA node",
        )
    })
}
