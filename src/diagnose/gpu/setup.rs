//! The findings about a GPU that cannot be opened, or whose memory cannot be registered.

use super::cause::{RDMA_TOPO, choose_nearer};
use crate::diagnose::kinds::*;
use crate::host::DeviceKind;
use crate::model::gpu::{GpuApi, GpuFault, Placement, Refusal, Registration, Unregistrable};
use crate::model::{Finding, Host};
use crate::path::{End, Path};
use crate::units::bytes;

/// CUDA's error codes. HIP shares those for no memory and no device.
pub mod codes {
    pub const OUT_OF_MEMORY: i32 = 2;
    pub const STUB_LIBRARY: i32 = 34;
    pub const DEVICE_UNAVAILABLE: i32 = 46;
    pub const NO_DEVICE: i32 = 100;
    pub const SYSTEM_NOT_READY: i32 = 802;
    pub const DRIVER_MISMATCH: i32 = 803;
}

/// The kernel's own `ENOTSUPP`, with which NVIDIA's driver rejects the way between a GPU and an adapter.
const TOPOLOGY_REJECTED: i32 = 524;

fn without_gpu(host: Host) -> &'static str {
    if host == Host::Local { "--gpu none" } else { "--remote-gpu none" }
}

fn each_refusal(refusals: &[Refusal]) -> impl Iterator<Item = String> {
    refusals.iter().map(|Refusal { registration, text, errno }| {
        let errno = errno.filter(|_| !text.contains("os error")).map(|errno| format!(" (os error {errno})"));
        format!("{registration}: {text}{}", errno.unwrap_or_default())
    })
}

fn is_rejected(refusals: &[Refusal], is_way: impl Fn(Registration) -> bool) -> bool {
    refusals.iter().any(|refusal| refusal.errno == Some(TOPOLOGY_REJECTED) && is_way(refusal.registration))
}

pub fn fault(end: &End, host: Host, fault: &GpuFault) -> Finding {
    let name = &end.host;
    let unusable = || GPU_DRIVER_UNUSABLE.error(host, format!("the GPUs of {name} cannot be used: {fault}"));
    let hidden = |by: &Option<String>| by.as_ref().map(|variable| format!("the process has {variable}"));
    match fault {
        GpuFault::NoLibrary { errors } => unusable().all_evidence(errors.iter().cloned()).fix(format!(
            "on {name}: install the GPU's driver, or put its library on LD_LIBRARY_PATH; in a container, \
             pass the GPUs in, as with `docker run --gpus all`. If {name} has no GPU, give {}",
            without_gpu(host)
        )),
        GpuFault::Driver { code: codes::OUT_OF_MEMORY, .. } => GPU_MEMORY_FULL
            .error(host, format!("the GPU of {name} has too little free memory for the test"))
            .evidence(fault.to_string())
            .fix("use a smaller -s or fewer queue pairs, or a GPU that no job has filled"),
        GpuFault::Driver { api, code, hidden_by, has_nodes, .. } => {
            let nodes = if *api == GpuApi::Cuda { "/dev/nvidiactl" } else { "/dev/kfd" };
            let missing = (!has_nodes && *code == codes::NO_DEVICE).then(|| format!("{nodes} is missing"));
            let fix = driver_fix(*api, *code, hidden_by.is_some());
            unusable()
                .all_evidence(hidden(hidden_by).into_iter().chain(missing))
                .fix(format!("on {name}: {fix}"))
        }
        GpuFault::Silent { .. } | GpuFault::Unknown => {
            unusable().fix(format!("on {name}: read the GPU driver's messages in `dmesg`"))
        }
        GpuFault::NoSuchGpu { choice, present, hidden_by } => {
            let present: Vec<_> = present.iter().take(32).map(ToString::to_string).collect();
            let flag = if host == Host::Local { "--gpu" } else { "--remote-gpu" };
            NO_SUCH_DEVICE
                .error(host, format!("{name} has no GPU {choice}"))
                .evidence(format!("its driver lists {}", present.join(", ")))
                .all_evidence(hidden(hidden_by))
                .fix(format!("name one of those, or give {flag} nearest"))
        }
        GpuFault::Unified { id } => super::unified(host.into(), &format!("{id} of {name}")),
        GpuFault::Incapable { id, refusals } => UNSUPPORTED
            .error(host, format!("unsupported: {id} of {name} has no GPUDirect RDMA"))
            .all_evidence(id.model.iter().map(|model| format!("it is a {model}")))
            .evidence("its driver offers neither GPUDirect RDMA (attribute 116) nor dma-buf (124)")
            .all_evidence(each_refusal(refusals))
            .fix(format!("use host memory, as programs must on this GPU: {}", without_gpu(host))),
        GpuFault::Unregistrable(evidence) => unregistrable(end, host, evidence),
        GpuFault::BarFull { wanted, largest, refusal, bar_bytes } => GPU_BAR_SMALL
            .error(
                host,
                format!(
                    "{name} can register only a little GPU memory, and the test needs {}",
                    bytes(*wanted)
                ),
            )
            .all_evidence(each_refusal(std::slice::from_ref(refusal)))
            .evidence(
                largest.map_or("one page registered before the run, and no more does".into(), |largest| {
                    format!("a buffer of {} registers", bytes(largest))
                }),
            )
            .all_evidence(bar_bytes.map(|size| format!("the GPU's PCIe window (BAR1) is {}", bytes(size))))
            .fix(format!("use a smaller -s or fewer queue pairs; {LARGER_BAR}")),
    }
}

pub(super) const LARGER_BAR: &str = "`nvidia-smi -q -d MEMORY` shows how much of BAR1 other programs hold. \
                                     For a larger one, turn on Resizable BAR and Above 4G Decoding in the \
                                     BIOS, which takes a reboot";

fn driver_fix(api: GpuApi, code: i32, is_hidden: bool) -> &'static str {
    match (api, code) {
        (_, codes::NO_DEVICE) if is_hidden => {
            "unset that variable or have it name a GPU; under Slurm, ask for GPUs, as with --gpus-per-node"
        }
        (GpuApi::Cuda, codes::NO_DEVICE) => {
            "see that `nvidia-smi` lists the GPUs; in a container, pass them in, as with `docker run --gpus \
             all`"
        }
        (GpuApi::Rocm, codes::NO_DEVICE) => {
            "see that `rocm-smi` lists the GPUs, and that this user may open /dev/kfd and /dev/dri; in a \
             container, pass both in"
        }
        (GpuApi::Cuda, codes::STUB_LIBRARY) => {
            "this libcuda.so.1 is the toolkit's stub, so take its `stubs` folder off LD_LIBRARY_PATH; in a \
             container, pass the GPUs in"
        }
        (GpuApi::Cuda, codes::DEVICE_UNAVAILABLE) => {
            "the GPU is in exclusive mode and in use, so wait for its job or choose another"
        }
        (GpuApi::Cuda, codes::SYSTEM_NOT_READY) => {
            "start the NVSwitch's fabric manager: `systemctl start nvidia-fabricmanager`"
        }
        (GpuApi::Cuda, codes::DRIVER_MISMATCH) => {
            "the library and the kernel's driver differ in version, so finish the upgrade and reboot, which \
             interrupts all work on the host"
        }
        _ => "read the GPU driver's messages in `dmesg`",
    }
}

fn groups(placement: &Placement) -> Option<String> {
    let [gpu, adapter] = placement.iommu_groups?;
    Some(format!("the GPU is in IOMMU group {gpu}, and the Data Direct function in group {adapter}"))
}

fn unregistrable(end: &End, host: Host, evidence: &Unregistrable) -> Finding {
    let Unregistrable { id, refusals, placement, working, .. } = evidence;
    let (name, port) = (&end.host, &end.port);
    let summary =
        format!("{port} on {name} cannot register the memory of {id}, although host memory registers");
    let finding =
        |kind: &'static crate::model::Kind| kind.error(host, &summary).all_evidence(each_refusal(refusals));
    if is_rejected(refusals, |way| way == Registration::DataDirect) {
        return finding(&ACS_IOMMU).all_evidence(groups(placement)).fix(format!("on {name}: {RDMA_TOPO}"));
    } else if is_rejected(refusals, |_| true) {
        let distance = placement.distance.map(|distance| format!("it is {distance}, {}", distance.meaning()));
        let rejected = "the GPU's driver rejects the way between the two";
        return match placement.distance.filter(|distance| !distance.is_far()) {
            None => finding(&GPU_NIC_DISTANCE)
                .evidence(rejected)
                .all_evidence(distance)
                .fix(choose_nearer(host, placement)),
            Some(_) => {
                finding(&GPU_MEMORY_UNREGISTRABLE).evidence(rejected).all_evidence(distance).fix(format!(
                    "on {name}: `dmesg` has the reason after `dma-buf attach failed`; as root, `rdmakit \
                     doctor` looks at ACS"
                ))
            }
        };
    }
    let fix = match working {
        _ if port.kind != DeviceKind::Adapter => {
            format!("{port} is a software device, which copies with the CPU; use an adapter")
        }
        Some(Registration::PeerMemory) => "peer memory works, so leave out the flags for dma-buf".into(),
        _ => {
            let works = working.map(|way| {
                let api = if id.api == GpuApi::Cuda { "cuda" } else { "rocm" };
                let direct = if way == Registration::DataDirect { " --use_data_direct" } else { "" };
                format!("{way} works, so give just --use_{api}_dmabuf{direct}; or ")
            });
            let repairs: Vec<_> = refusals.iter().filter_map(|refusal| repair(refusal, evidence)).collect();
            format!("{}on {name}: {}", works.unwrap_or_default(), repairs.join("; or "))
        }
    };
    finding(&GPU_MEMORY_UNREGISTRABLE).fix(fix)
}

/// What would make one way of registering work. `None` for a way that does not suit the host.
fn repair(refusal: &Refusal, evidence: &Unregistrable) -> Option<&'static str> {
    let Unregistrable { id, placement, peer_module_loaded, .. } = evidence;
    Some(match (refusal.registration, id.api, refusal.errno) {
        (Registration::PeerMemory, GpuApi::Rocm, _) => {
            "for peer memory, install AMD's amdgpu driver after the adapter's vendor stack"
        }
        (Registration::PeerMemory, ..) if placement.coherent || placement.data_direct_host => {
            return (evidence.refusals.len() == 1).then_some("use dma-buf, as this kind of host is meant to");
        }
        (Registration::PeerMemory, ..) if *peer_module_loaded => {
            "for peer memory, whose module is loaded, reinstall the GPU's driver after the RDMA stack, which \
             interrupts work on the GPUs"
        }
        (Registration::PeerMemory, ..) => {
            "for peer memory, `modprobe nvidia-peermem`, which needs NVIDIA's RDMA stack (DOCA or MLNX_OFED)"
        }
        (Registration::DataDirect, ..) => {
            "for Data Direct, use a ConnectX-8 that has it, with rdma-core 54 and CUDA 12.8 or later"
        }
        (_, _, Some(libc::EPROTONOSUPPORT)) => "for dma-buf, boot Linux 5.12 or later",
        (_, _, Some(libc::EOPNOTSUPP)) => {
            "for dma-buf, use Linux 5.12 and rdma-core 34 or later, and an adapter whose driver has it"
        }
        (_, _, Some(libc::ENOMEM)) => {
            "for dma-buf, see whether other programs fill the GPU's PCIe window (BAR1)"
        }
        (_, GpuApi::Rocm, _) => {
            "for dma-buf, use a recent ROCm, and a kernel with CONFIG_DMABUF_MOVE_NOTIFY and \
             CONFIG_PCI_P2PDMA"
        }
        (Registration::DmaBufPcie, _, None) => {
            "for the PCIe mapping, use CUDA 12.8 or later, on a GPU that has it"
        }
        (_, _, None) => {
            "for dma-buf, install NVIDIA's open GPU kernel modules (515 or later), which interrupts work on \
             the GPUs"
        }
        _ => "for dma-buf, read the drivers' messages in `dmesg`",
    })
}

/// What is worth saying about the path's GPUs before anything has been measured.
pub fn remarks(path: &Path) -> Vec<Finding> {
    let mut findings = Vec::new();
    for host in path.gpu_hosts() {
        let end = &path.ends[host];
        let (Some(gpu), name, port) = (&end.gpu, &end.host, &end.port) else { continue };
        if gpu.refusals.iter().any(|refusal| refusal.registration == Registration::DataDirect) {
            let summary = format!(
                "{port} on {name} cannot reach {} by Data Direct, so {} was used, which goes by the CPU",
                gpu.id, gpu.registration
            );
            let finding = if is_rejected(&gpu.refusals, |way| way == Registration::DataDirect) {
                ACS_IOMMU.warning(host, summary).fix(format!("on {name}: {RDMA_TOPO}"))
            } else {
                GPU_MEMORY_UNREGISTRABLE
                    .warning(host, summary)
                    .fix(format!("on {name}: use CUDA 12.8 or later"))
            };
            findings
                .push(finding.all_evidence(each_refusal(&gpu.refusals)).all_evidence(groups(&gpu.placement)));
        }
        if gpu.guessed {
            let summary =
                format!("sysfs on {name} does not show which GPU is nearest to {port}; {} was used", gpu.id);
            findings.push(
                GPU_NIC_DISTANCE.note(host, summary).fix("name the GPU that jobs use with this adapter"),
            );
        }
    }
    findings.into_iter().map(|finding| path.set_subject(finding)).collect()
}
