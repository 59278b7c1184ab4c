//! Audit rules for the steps from a PCI function to an RDMA device: drivers, kernel modules and network
//! namespaces.

use super::adapter::slot;
use super::{Audit, Gap, health, list, roce_switch};
use crate::diagnose::kinds::*;
use crate::host::snapshot::System;
use crate::host::{DriverFamily, Function};
use crate::model::{Finding, Severity};

/// Drivers that hold a function for a virtual machine or for DPDK.
const PASS_THROUGH: [&str; 4] = ["vfio-pci", "mlx5_vfio_pci", "pci-stub", "uio_pci_generic"];

/// Drivers whose cards often serve as plain Ethernet, and of which some have no RDMA.
const OFTEN_PLAIN: [&str; 5] = ["ice", "i40e", "bnxt_en", "qede", "cxgb4"];

/// Why each adapter that has no RDMA device lacks one.
pub(super) fn gaps(audit: &Audit) -> Vec<Gap> {
    let working = || audit.snapshot.devices.iter().filter_map(|device| device.function.as_ref());
    let gap = |function: &Function| {
        let driver = function.driver.as_ref().map(|driver| driver.as_str());
        // A function may rightly have no device: a card's bonded functions share one, spare virtual functions
        // have none, and exclusive mode hides those of other namespaces.
        let hidden = audit.snapshot.system.exclusive_netns == Some(true);
        let excuses = |other: &Function| {
            other.driver.is_some()
                && other.driver == function.driver
                && (hidden || slot(other) == slot(function))
        };
        let expected = function.parent.is_some()
            || driver.is_some_and(|driver| OFTEN_PLAIN.contains(&driver))
            || driver.is_some_and(|driver| PASS_THROUGH.contains(&driver))
            || working().any(excuses);
        let if_another_works = match function.off_the_bus {
            true => Some(Severity::Warning),
            false => (!expected).then_some(Severity::Note),
        };
        (!expected || working().next().is_none() || function.off_the_bus)
            .then(|| Gap { finding: bare(audit, function), if_another_works })
    };
    audit.snapshot.bare_adapters.iter().filter_map(gap).collect()
}

fn bare(audit: &Audit, function: &Function) -> Finding {
    let (host, address, system) = (audit.host, &function.address, &audit.snapshot.system);
    if function.off_the_bus {
        return super::adapter::off_the_bus(audit, function);
    }
    if let Some(finding) =
        health::firmware_stopped(audit, function).or_else(|| roce_switch::without_device(audit, function))
    {
        return finding;
    }
    let missing = |why: String| {
        RDMA_DRIVER_NOT_LOADED
            .error(audit.side, format!("the adapter at {address} on {host} has no RDMA device: {why}"))
    };
    let Some(driver) = &function.driver else {
        let why = if audit.snapshot.live {
            "no driver is bound to it"
        } else {
            "the tree shows no driver bound to it"
        };
        return missing(why.into()).all_evidence(built_for_others(system)).fix(format!(
            "look for a failed probe in `dmesg | grep {address}`; otherwise `modprobe $(cat \
             /sys/bus/pci/devices/{address}/modalias)`"
        ));
    };
    if PASS_THROUGH.contains(&driver.as_str()) {
        return missing(format!("{driver} holds it for a virtual machine or a user-space driver")).fix(
            format!(
                "test from inside that machine; only if nothing uses it, `driverctl unset-override \
                 {address}`, which interrupts whatever does"
            ),
        );
    }
    let Some(module) = DriverFamily::of_driver(driver.as_str()).map(|family| family.module) else {
        return missing(format!("its driver {driver} has made none"))
            .fix(format!("read `dmesg | grep {address}`, and load the maker's RDMA module"));
    };
    if system.module(module).is_none() {
        if let Some(mix) = mixed_stacks(system, driver.as_str()) {
            let summary = format!(
                "{module} is not loaded on {host}, whose RDMA modules come from two stacks that do not fit \
                 together"
            );
            return VENDOR_STACK_KERNEL_MISMATCH
                .error(audit.side, summary)
                .evidence(mix)
                .all_evidence(built_for_others(system))
                .fix(format!("if `modprobe {module}` fails and `dmesg` speaks of symbols, {REBUILD}"));
        }
        let state = if system.all_modules_seen { "is not loaded" } else { "is not in the tree" };
        return missing(format!("{driver} drives it, but {module} {state}"))
            .all_evidence(built_for_others(system))
            .fix(format!(
                "`modprobe {module}`; if that finds none, install this kernel's extra modules \
                 (linux-modules-extra on Ubuntu)"
            ));
    }
    if system.exclusive_netns == Some(true) {
        let summary =
            format!("{host} shows each RDMA device in one network namespace only, and this one has none");
        return NETNS_MODE
            .error(audit.side, summary)
            .evidence(format!(
                "ib_core's netns_mode is exclusive; {module} is loaded for the adapter at {address}"
            ))
            .fix(
                "where `rdma dev` lists the device: `rdma dev set DEVICE netns NAMESPACE`, which interrupts \
                 its users there and takes it from them; or request a device for the container",
            );
    }
    missing(format!("{module} is loaded, so RDMA is switched off on the adapter or failed to start")).fix(
        format!(
            "see whether `devlink dev param show pci/{address}` has enable_roce or enable_rdma off, and \
             read `dmesg | grep {address}`"
        ),
    )
}

const REBUILD: &str = "rebuild the vendor stack for this kernel (`dkms autoinstall`) or remove it, and \
                       reboot, which interrupts all work on the host";

/// Evidence that `driver` and ib_core come from different stacks. NVIDIA's stack replaces ib_core, and then
/// only its own drivers fit. Other makers' drivers are built to fit the kernel's ib_core.
fn mixed_stacks(system: &System, driver: &str) -> Option<String> {
    let foreign = |name| system.module(name)?.out_of_tree;
    let origin = |foreign| if foreign { "from outside the kernel" } else { "the kernel's own" };
    let (core, own) = (foreign("ib_core")?, foreign(driver)?);
    (core != own && (core || driver.starts_with("mlx")))
        .then(|| format!("ib_core is {}, and {driver} is {}", origin(core), origin(own)))
}

fn built_for_others(system: &System) -> Option<String> {
    let (running, built) = (system.kernel.as_ref()?, &system.vendor_stack_kernels);
    (!built.is_empty() && !built.contains(&crate::name::Name::new(running)))
        .then(|| format!("a vendor stack is built for {}, but the kernel is {running}", list(built)))
}

pub(super) fn no_device(audit: &Audit) -> Finding {
    let snapshot = audit.snapshot;
    let system = &snapshot.system;
    let rxe = system.module("rdma_rxe").is_some();
    let portless = || snapshot.devices.iter().filter(|device| !device.management).map(|device| &device.name);
    let managers = || snapshot.devices.iter().filter(|device| device.management).map(|device| &device.name);
    let maybe = OFTEN_PLAIN.into_iter().filter(|driver| system.module(driver).is_some());
    let maybe = maybe.filter_map(|driver| Some((driver, DriverFamily::of_driver(driver)?.module)));
    let nothing = match snapshot.live {
        true => "no RDMA adapter was recognised on the PCI bus",
        false => "the tree holds no RDMA port and no adapter",
    };
    let evidence = [
        Some(nothing.into()),
        portless().next().map(|_| format!("no port could be read of {}", list(portless()))),
        managers().next().map(|_| format!("only for management: {}", list(managers()))),
        rxe.then(|| "rdma_rxe is loaded, but has no link".into()),
        (system.all_modules_seen && system.module("ib_core").is_none())
            .then(|| "ib_core is not loaded".into()),
        (system.exclusive_netns == Some(true))
            .then(|| "netns_mode is exclusive, so another network namespace may hold a device".into()),
    ];
    let load = if rxe { "" } else { "modprobe rdma_rxe; " };
    NO_RDMA_DEVICE
        .error(audit.side, format!("{} has no RDMA device", audit.host))
        .all_evidence(evidence.into_iter().flatten())
        .all_evidence(maybe.map(|(driver, module)| {
            format!("{driver} is loaded; if its card can do RDMA, that needs {module}")
        }))
        .fix(format!(
            "if it should have an adapter, look for it in `lspci` and `dmesg`; for Soft-RoCE, `{load}rdma \
             link add rxe0 type rxe netdev INTERFACE`"
        ))
}

/// Whether to report what concerns only other programs, which is pointless without a working kernel device.
fn advises_other_programs(audit: &Audit) -> bool {
    !audit.for_test && audit.usable.iter().any(|target| target.device.in_sysfs)
}

pub(super) fn cm_module(audit: &Audit) -> Option<Finding> {
    let host = audit.host;
    let summary =
        format!("rdma_ucm is not loaded on {host}, and programs that connect through librdmacm need it");
    let fix = "`modprobe rdma_ucm`, and name it in a file in /etc/modules-load.d";
    (audit.snapshot.system.rdma_cm == Some(false) && advises_other_programs(audit))
        .then(|| ACCESS_MODULES_MISSING.note(audit.side, summary).fix(fix))
}

pub(super) fn vendor_stack(audit: &Audit) -> Option<Finding> {
    let (host, system) = (audit.host, &audit.snapshot.system);
    let in_use = |driver: &&str| {
        audit.adapters().any(|target| {
            DriverFamily::of(target.device).is_some_and(|family| family.pci_drivers.contains(driver))
        })
    };
    let mix =
        ["mlx5_core", "mlx4_core"].into_iter().filter(in_use).find_map(|driver| mixed_stacks(system, driver));
    let unbuilt = built_for_others(system).filter(|_| system.module("mlx_compat").is_none());
    let evidence = mix.or(unbuilt).filter(|_| advises_other_programs(audit))?;
    let summary = format!("{host} runs RDMA modules that are not, or not all, those of its vendor stack");
    let finding = VENDOR_STACK_KERNEL_MISMATCH.note(audit.side, summary).evidence(evidence);
    Some(finding.fix(format!("if a module or a feature is missing, {REBUILD}")))
}
