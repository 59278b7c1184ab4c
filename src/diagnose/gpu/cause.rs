//! Names the cause when one host's GPU memory fails or is slow, and host memory on the same path is not.

use super::setup::LARGER_BAR;
use crate::diagnose::kinds::*;
use crate::diagnose::speed::{JudgedMeasurement, PASS, WARN};
use crate::model::gpu::{Gpu, Placement};
use crate::model::{Fault, Finding, Host, Kind, PcieCause, PcieLink, Plan, Severity};
use crate::path::{Ceiling, End, Path};
use crate::units::{bytes, figure};
use rdmakit_verbs::Status;

pub(super) const RDMA_TOPO: &str = "run `rdma_topo check`; `rdma_topo write-grub-acs` and a reboot set ACS \
                                    as Data Direct needs it, which interrupts all work on the host";
/// A window of this size or less is too small for a job's buffers.
const SMALL_BAR: u64 = 512 << 20;
/// A figure that is within these shares of a PCIe link's rate is held back by that link.
const AT_LINK_RATE: std::ops::Range<f64> = 0.6..1.1;

/// One operation with only one host's buffers in GPU memory, beside the same in host memory.
pub struct Comparison {
    pub on_gpu: JudgedMeasurement,
    pub on_host: JudgedMeasurement,
}

impl Comparison {
    /// What the GPU should reach. Its way through the host may have another ceiling than host memory's.
    fn expected_gbps(&self) -> f64 {
        let scaled =
            self.on_host.share().zip(self.on_gpu.ceiling_gbps).map(|(share, ceiling)| share * ceiling);
        scaled.unwrap_or(self.on_host.measurement.gbps())
    }

    /// How bad the GPU's figure is, if it is slow and the network is not the reason.
    pub fn slowness(&self) -> Option<Severity> {
        let share = self.on_gpu.measurement.gbps() / self.expected_gbps();
        let worst =
            if self.on_gpu.ceiling_gbps.is_some() { self.on_gpu.slowness()? } else { Severity::Error };
        (share < PASS).then_some(if share < WARN { worst } else { Severity::Warning })
    }

    fn describe(&self, host: Host) -> String {
        let [gpu, plain] = [&self.on_gpu, &self.on_host].map(|judged| figure(judged.measurement.gbps()));
        let way = if self.on_gpu.sends_data_from(host) { "out of" } else { "into" };
        format!(
            "{way} the GPU: {gpu} Gb/s, against {plain} with host memory ({})",
            self.on_gpu.measurement.plan.op
        )
    }
}

struct Cause {
    kind: &'static Kind,
    /// Ends the finding's summary.
    why: String,
    evidence: Vec<String>,
    fix: String,
}

impl Cause {
    fn finding(
        self,
        severity: Severity,
        (host, end): (Host, &End),
        symptom: &str,
        seen: Vec<String>,
    ) -> Finding {
        let finding = self.kind.at(severity, host, format!("{symptom}: {}", self.why));
        finding.all_evidence(seen).all_evidence(self.evidence).fix(self.fix).about(end.subject())
    }
}

pub(super) fn choose_nearer(host: Host, placement: &Placement) -> String {
    let (device, gpu) =
        if host == Host::Local { ("-d", "--gpu") } else { ("--remote-device", "--remote-gpu") };
    let options = [
        placement.nearer_adapter.as_ref().map(|name| format!("with this GPU use {name} ({device} {name})")),
        placement.nearer_gpu.map(|id| format!("with this adapter use the GPU at {id} ({gpu} {id})")),
    ];
    let options: Vec<_> = options.into_iter().flatten().collect();
    if options.is_empty() {
        "have programs send from host memory, or move the adapter under the GPU's PCIe switch, which \
         interrupts all work on the host"
            .into()
    } else {
        options.join(", or ")
    }
}

fn isolation_evidence(placement: &Placement) -> Vec<String> {
    let bridges: Vec<_> = placement.redirecting.iter().take(16).map(ToString::to_string).collect();
    let lines = [
        (!bridges.is_empty()).then(|| format!("ACS redirection is on at {}", bridges.join(", "))),
        placement.acs_unread.then(|| "the ACS settings are unknown, since only root may read them".into()),
        placement.iommu_translates.then(|| "the IOMMU translates the adapter's addresses".into()),
    ];
    lines.into_iter().flatten().collect()
}

fn isolation_fix(end: &End, placement: &Placement) -> String {
    let pass_through = "boot with iommu=pt, which interrupts all work on the host";
    let commands =
        placement.redirecting.iter().take(16).map(|bridge| format!("setpci -s {bridge} ECAP_ACS+6.w=0:c"));
    let commands = commands.collect::<Vec<_>>().join("; ");
    let fix = if placement.data_direct_host {
        RDMA_TOPO.into()
    } else if placement.virtual_machine {
        "a virtual machine cannot see its host's ACS, so ask the host's administrator whether ATS is on for \
         the adapter (ATS_ENABLED in mlxconfig); if it is not, switching it on takes a reboot of the host"
            .into()
    } else if commands.is_empty() && placement.iommu_translates {
        format!("{pass_through}; as root, `rdmakit doctor` also shows whether ACS redirects")
    } else if commands.is_empty() {
        "as root, `rdmakit doctor` shows whether ACS redirects; look for IOMMU faults in `dmesg` too".into()
    } else {
        format!(
            "{}`{commands}`, which lasts until a reboot, weakens the isolation between devices and can \
             interrupt running jobs; to last, turn ACS off in the BIOS",
            if placement.iommu_translates { format!("{pass_through}; then ") } else { String::new() }
        )
    };
    format!("on {}: {fix}", end.host)
}

fn isolation(end: &End, placement: &Placement, why: &str) -> Cause {
    Cause {
        kind: &ACS_IOMMU,
        why: why.into(),
        evidence: isolation_evidence(placement),
        fix: isolation_fix(end, placement),
    }
}

/// ACS, where it is known to be on and the host has no need of it.
fn redirection(end: &End, placement: &Placement) -> Option<Cause> {
    let is_needed = placement.virtual_machine || placement.data_direct_host;
    (!placement.redirecting.is_empty() && !is_needed)
        .then(|| isolation(end, placement, "ACS sends its traffic round by the CPU"))
}

fn translation(end: &End, placement: &Placement) -> Option<Cause> {
    placement.iommu_translates.then(|| isolation(end, placement, "the IOMMU is the likely cause"))
}

/// A virtual machine's tree may be made up.
fn distance((host, end): (Host, &End), placement: &Placement) -> Option<Cause> {
    let distance = placement.distance.filter(|distance| distance.is_far() && !placement.virtual_machine)?;
    Some(Cause {
        kind: &GPU_NIC_DISTANCE,
        why: format!("it reaches {} only {} ({distance})", end.port, distance.meaning()),
        evidence: isolation_evidence(placement),
        fix: choose_nearer(host, placement),
    })
}

fn gpu_link(end: &End, placement: &Placement, link: &PcieLink, cause: PcieCause) -> Cause {
    let best = placement.best_gpu_link.as_ref().filter(|_| cause == PcieCause::Degraded);
    let best = best.map(|best| format!(", and both ends of that link can do {best}"));
    let fix = match cause {
        PcieCause::Design => "none needed; that link can do no better",
        PcieCause::Slot => "move the GPU to a faster or wider slot, which interrupts all work on the host",
        _ => {
            "reseat the GPU and its riser, or correct the slot's BIOS setting; either interrupts all work on \
             the host"
        }
    };
    Cause {
        kind: &PCIE_LINK_LIMITED,
        why: format!("its PCIe link carries {} Gb/s", figure(link.payload_gbps())),
        evidence: vec![format!("{} runs at {link}{}", link.function, best.unwrap_or_default())],
        fix: format!("on {}: {fix}", end.host),
    }
}

/// The GPU's link as it would run under load: as wide as now, and as fast as its ends allow. A link that is
/// slow and has all its lanes may only be idle, and is then at its best.
fn loaded_link(placement: &Placement) -> Option<(PcieLink, PcieCause)> {
    let ((now, cause), best) = placement.gpu_link.as_ref().zip(placement.best_gpu_link.as_ref())?;
    let was_idle = *cause == PcieCause::Degraded && now.lanes >= best.lanes;
    Some((PcieLink { speed: best.speed, ..now.clone() }, if was_idle { PcieCause::Design } else { *cause }))
}

/// The GPU's link, if the best of the slow figures stops at its rate.
fn link_at_its_rate(placement: &Placement, best: &Comparison) -> Option<(PcieLink, PcieCause)> {
    let holds_back = |(link, _): &(PcieLink, _)| {
        link.payload_gbps() < PASS * best.expected_gbps()
            && AT_LINK_RATE.contains(&(best.on_gpu.measurement.gbps() / link.payload_gbps()))
    };
    [placement.gpu_link.clone(), loaded_link(placement)].into_iter().flatten().find(holds_back)
}

fn unknown(kind: &'static Kind, end: &End, placement: &Placement) -> Cause {
    let why = "the cause lies within that host, between the GPU and the adapter";
    Cause { kind, ..isolation(end, placement, why) }
}

/// The finding for the GPU of `host`, if it is slow in any of the `comparisons`.
pub fn slowness(end: &End, host: Host, gpu: &Gpu, comparisons: &[Comparison]) -> Option<Finding> {
    let (severity, placement) = (comparisons.iter().filter_map(Comparison::slowness).max()?, &gpu.placement);
    let gbps = |comparison: &&Comparison| comparison.on_gpu.measurement.gbps();
    let best = comparisons.iter().max_by(|a, b| gbps(a).total_cmp(&gbps(b)))?;
    let link = link_at_its_rate(placement, best);
    // A ceiling would have allowed for such a link, but EFA has none.
    let severity = if matches!(link, Some((_, PcieCause::Design))) { Severity::Warning } else { severity };
    let cause = link
        .map(|(link, cause)| gpu_link(end, placement, &link, cause))
        .or_else(|| redirection(end, placement))
        .or_else(|| distance((host, end), placement))
        .or_else(|| translation(end, placement))
        .unwrap_or_else(|| unknown(&BANDWIDTH_LOW, end, placement));
    let symptom = format!("{} of {} is slower than host memory", gpu.id, end.host);
    let seen = comparisons.iter().map(|comparison| comparison.describe(host)).collect();
    Some(cause.finding(severity, (host, end), &symptom, seen))
}

/// The finding for the GPU of `host`, with whose memory `plan` ends in `fault`, while host memory passes.
pub fn failure(end: &End, host: Host, gpu: &Gpu, plan: &Plan, fault: &Fault) -> Finding {
    let placement = &gpu.placement;
    let is_corruption = matches!(fault, Fault::WrongData { .. });
    // The key is known to be good, so this status says that the adapter's access failed on PCIe.
    let is_refused = matches!(fault, Fault::Completion { status: Status::LOCAL_PROTECTION, .. });
    let cause = redirection(end, placement)
        .or_else(|| distance((host, end), placement))
        .or_else(|| translation(end, placement))
        .or_else(|| is_refused.then(|| isolation(end, placement, "ACS or the IOMMU is the likely cause")))
        .unwrap_or_else(|| unknown(&TRANSFER_FAILED, end, placement));
    // Wrong data keeps its own id, whatever the cause, since nothing may excuse it.
    let cause = Cause { kind: if is_corruption { &DATA_CORRUPTION } else { cause.kind }, ..cause };
    let symptom = format!("{} of {} fails where host memory works", gpu.id, end.host);
    let seen = [
        Some(format!("{} with that GPU's memory: {fault}", plan.op)),
        crate::diagnose::run::vendor_code(fault),
    ];
    cause.finding(Severity::Error, (host, end), &symptom, seen.into_iter().flatten().collect())
}

/// What sysfs shows to be in the way of the path's GPUs, without a comparison to prove that it matters.
pub fn hindrances(path: &Path, size: u32) -> Vec<Finding> {
    let link_gbps = Ceiling::of(path, size).map(|ceiling| ceiling.link_gbps);
    let mut findings = Vec::new();
    for host in path.gpu_hosts() {
        let end = &path.ends[host];
        let Some(Gpu { id, placement, .. }) = &end.gpu else { continue };
        let symptom = format!("{id} of {} may be held back", end.host);
        let mut add = |severity, cause: Cause| {
            findings.push(cause.finding(severity, (host, end), &symptom, Vec::new()))
        };
        for cause in [redirection(end, placement), distance((host, end), placement)].into_iter().flatten() {
            add(Severity::Note, cause);
        }
        if let Some((link, cause)) = loaded_link(placement) {
            let has_lost_lanes = placement.best_gpu_link.as_ref().is_some_and(|best| link.lanes < best.lanes);
            let binds = Some(link.payload_gbps()) < link_gbps;
            if has_lost_lanes || binds {
                let severity = if binds { crate::diagnose::pcie::severity(cause) } else { Severity::Note };
                add(severity, gpu_link(end, placement, &link, cause));
            }
        }
        if let Some(size) = placement.bar_bytes.filter(|&size| size <= SMALL_BAR && !placement.coherent) {
            let why = format!(
                "its PCIe window (BAR1) lets all programs together register less than {}",
                bytes(size)
            );
            let fix = format!("if jobs fail to register their buffers: {LARGER_BAR}");
            add(Severity::Note, Cause { kind: &GPU_BAR_SMALL, why, evidence: Vec::new(), fix });
        }
    }
    findings
}
