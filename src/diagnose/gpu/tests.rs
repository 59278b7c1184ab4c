//! Tests of the rules about slow GPU memory, on made-up figures for a link of 100 Gb/s.

use super::*;
use crate::bench::Settings;
use crate::diagnose::speed::JudgedMeasurement;
use crate::model::gpu::{Distance, Gpu, GpuApi, GpuId, Placement, Registration};
use crate::model::{Host, InitiatorStats, Limit, Measurement, Mode, Op, PcieCause, PcieLink, Severity, Span};
use crate::name::Name;
use crate::path::fixtures::{best, two_roce_hosts};
use std::time::Duration;

fn link(lanes: u8, speed: f64) -> PcieLink {
    PcieLink { function: Name::new("0000:1a:00.0"), lanes, speed }
}

fn under_one_switch() -> Placement {
    Placement { distance: Some(Distance::Pix), ..Placement::default() }
}

/// A GPU whose link runs as `now`, and could have 16 lanes of generation 4.
fn on_link(now: PcieLink) -> Placement {
    Placement {
        gpu_link: Some((now, PcieCause::Degraded)),
        best_gpu_link: Some(link(16, 16.0)),
        ..under_one_switch()
    }
}

fn path_with(placement: Placement) -> Path {
    let mut path = best(&two_roce_hosts());
    let id = GpuId { api: GpuApi::Cuda, ordinal: 0, bus_id: None, model: None };
    let registration = Registration::DmaBuf;
    path.ends.remote.gpu = Some(Gpu { id, registration, refusals: Vec::new(), placement, guessed: false });
    path
}

fn judged(path: &Path, gbps: u64) -> JudgedMeasurement {
    let plan = Settings::new(Mode::Bandwidth, Op::Write, 62_500, Limit::count(1))
        .plan(path.ends.local.port.limits, false);
    let whole = Span { messages: gbps * 2000, elapsed: Duration::from_secs(1) };
    JudgedMeasurement::new(
        path,
        Measurement::new(plan.unwrap(), InitiatorStats { whole, ..Default::default() }, None),
    )
}

fn verdict(placement: Placement, on_host: u64, on_gpu: u64) -> Option<Finding> {
    let path = path_with(placement);
    let comparison =
        Comparison { on_gpu: judged(&path, on_gpu), on_host: judged(&best(&two_roce_hosts()), on_host) };
    slowness(&path.ends.remote, Host::Remote, path.ends.remote.gpu.as_ref()?, &[comparison])
}

fn id(finding: Option<Finding>) -> Option<(&'static str, Severity)> {
    finding.map(|finding| (finding.kind.id, finding.severity))
}

#[test]
fn a_gpu_is_not_blamed_for_a_slow_network_or_for_a_cause_that_does_no_harm() {
    let far = || Placement { distance: Some(Distance::Sys), ..Placement::default() };
    assert_eq!([verdict(far(), 40, 38), verdict(far(), 90, 88)], [None, None]);
    assert_eq!(id(verdict(far(), 90, 70)), Some(("gpu-nic-distance", Severity::Warning)));
    assert_eq!(id(verdict(far(), 40, 10)), Some(("gpu-nic-distance", Severity::Error)));
}

#[test]
fn a_flat_ceiling_under_one_switch_is_the_gpus_narrow_link() {
    // Four lanes of generation 4 carry 58 Gb/s, and an idle GPU shows them at generation 1.
    for now in [link(4, 16.0), link(4, 2.5)] {
        let finding = verdict(on_link(now.clone()), 90, 52).unwrap();
        assert_eq!(
            (finding.kind.id, finding.severity, finding.side),
            ("pcie-link-limited", Severity::Error, Side::Remote)
        );
        assert!(
            finding.evidence.join(" ").contains("x4 at 16 GT/s") && finding.fix.contains("reseat"),
            "{finding:?}"
        );
        assert_eq!(
            id(hindrances(&path_with(on_link(now)), 65_536).pop()),
            Some(("pcie-link-limited", Severity::Warning))
        );
    }
}

#[test]
fn an_idle_link_is_no_cause_unless_the_figure_stops_at_its_rate() {
    let idle = || on_link(link(16, 2.5));
    assert_eq!(hindrances(&path_with(idle()), 65_536), []);
    assert_eq!(id(verdict(idle(), 90, 50)), Some(("bandwidth-low", Severity::Error)));
    assert_eq!(id(verdict(idle(), 90, 27)), Some(("pcie-link-limited", Severity::Error)));
}

#[test]
fn a_gpu_that_can_do_no_better_lowers_the_ceiling() {
    let older = Placement {
        gpu_link: Some((link(8, 8.0), PcieCause::Design)),
        best_gpu_link: Some(link(8, 8.0)),
        ..under_one_switch()
    };
    let idle = Placement { gpu_link: Some((link(8, 2.5), PcieCause::Degraded)), ..older.clone() };
    for placement in [older, idle] {
        assert_eq!(verdict(placement.clone(), 90, 54), None);
        let found = hindrances(&path_with(placement), 65_536).pop();
        assert_eq!(id(found), Some(("pcie-link-limited", Severity::Note)));
    }
}

#[test]
fn the_adapters_link_to_the_cpu_does_not_cap_a_gpu_under_its_switch() {
    let mut path = path_with(Placement {
        adapter_link: Some((link(16, 32.0), PcieCause::Design)),
        ..under_one_switch()
    });
    path.ends.remote.port.pcie = Some(link(4, 16.0));
    assert_eq!(judged(&path, 50).slowness(), Some(Severity::Error));
    path.ends.remote.gpu = None;
    assert_eq!(judged(&path, 50).slowness(), None);
}

#[test]
fn hosts_that_need_acs_are_never_told_to_switch_it_off() {
    let redirected = || Placement {
        redirecting: vec![Name::new("0000:11:02.0")],
        iommu_translates: true,
        ..under_one_switch()
    };
    for (placement, words, offers_setpci) in [
        (redirected(), "iommu=pt", true),
        (Placement { virtual_machine: true, ..redirected() }, "ATS", false),
        (Placement { data_direct_host: true, ..redirected() }, "rdma_topo check", false),
    ] {
        let Finding { kind, fix, .. } = verdict(placement, 90, 20).unwrap();
        assert!(
            kind.id == "acs-iommu" && fix.contains(words) && fix.contains("setpci") == offers_setpci,
            "{fix}"
        );
    }
}

#[test]
fn a_small_window_is_noted() {
    let with_bar =
        |bytes| hindrances(&path_with(Placement { bar_bytes: Some(bytes), ..under_one_switch() }), 65_536);
    assert_eq!(
        [id(with_bar(256 << 20).pop()), id(with_bar(128 << 30).pop())],
        [Some(("gpu-bar-small", Severity::Note)), None]
    );
}
