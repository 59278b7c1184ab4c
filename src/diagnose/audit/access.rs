//! Audit rules for the steps from an RDMA device to a program: the uverbs module, the device node, libibverbs
//! and the provider.

use super::{Audit, Gap, adapter, process};
use crate::diagnose::kinds::*;
use crate::host::snapshot::Library;
use crate::host::{Device, DriverFamily, NodeAccess, Uverbs, VerbsAccess};
use crate::model::{Finding, Severity};

/// The first reason why this process cannot open `device`.
pub(super) fn gap(audit: &Audit, device: &Device) -> Option<Gap> {
    if let Some(finding) = adapter::dead(audit, device) {
        return Some(Gap { finding, if_another_works: Some(Severity::Warning) });
    } else if device.verbs == Some(VerbsAccess::Opens) {
        return None;
    }
    let finding = module(audit, device).or_else(|| node(audit, device, device.uverbs.as_ref()?));
    let finding = finding.or_else(|| library(audit, device, audit.snapshot.library.as_ref()?))?;
    // A container is often given one device of many, and a host may not need every provider.
    Some(Gap { finding, if_another_works: Some(Severity::Note) })
}

fn module(audit: &Audit, device: &Device) -> Option<Finding> {
    (device.in_sysfs && device.uverbs.is_none() && audit.snapshot.system.uverbs == Some(false)).then(|| {
        let summary =
            format!("ib_uverbs is not loaded on {}, so no program can open an RDMA device", audit.host);
        ACCESS_MODULES_MISSING
            .error(audit.side, summary)
            .evidence(format!("the kernel has {}, but no /sys/class/infiniband_verbs", device.name))
            .fix("`modprobe -a ib_uverbs rdma_ucm`, and name them in a file in /etc/modules-load.d")
    })
}

fn node(audit: &Audit, device: &Device, uverbs: &Uverbs) -> Option<Finding> {
    let (host, name, path) = (audit.host, &device.name, format!("/dev/infiniband/{}", uverbs.name));
    let denied = || {
        UVERBS_PERMISSION
            .error(audit.side, format!("this process may not open {path}, the node of {name} on {host}"))
    };
    Some(match uverbs.node? {
        NodeAccess::Missing => UVERBS_NODE_MISSING
            .error(audit.side, format!("the kernel of {host} has {name}, but its node {path} is missing"))
            .evidence("libibverbs leaves out a device that has no node, so programs report none")
            .fix(
                "start the container with `--device /dev/infiniband`, or request the RDMA resource in the \
                 pod; outside a container, `udevadm trigger -c add -s infiniband_verbs`",
            ),
        NodeAccess::Refused { errno: libc::EACCES, mode, owner } if mode & 0o006 != 0o006 => denied()
            .evidence(format!(
                "its mode is {mode:04o} and its owner is user {owner}; rdma-core's udev rule gives it 0666"
            ))
            .fix(format!(
                "unless access is restricted on purpose: `chmod 666 {path}`, and restore that rule so that \
                 it lasts"
            )),
        NodeAccess::Refused { errno: errno @ (libc::EACCES | libc::EPERM), mode, .. } => denied()
            .evidence(format!(
                "its mode is {mode:04o}, and opening it gives: {}",
                std::io::Error::from_raw_os_error(errno)
            ))
            .evidence("that is the work of a device cgroup, a security module or a `nodev` mount")
            .fix(format!(
                "allow the device: `--device {path}` for a container, `DeviceAllow={path} rw` for a service"
            )),
        NodeAccess::Refused { errno: libc::ENXIO | libc::ENODEV, .. } => UVERBS_NODE_MISSING
            .error(audit.side, format!("{path} on {host} leads to no device, although the kernel has {name}"))
            .fix("restart the container, whose node is from before the driver was reloaded"),
        NodeAccess::Opens | NodeAccess::Refused { .. } => return None,
    })
}

fn library(audit: &Audit, device: &Device, library: &Library) -> Option<Finding> {
    let (host, name) = (audit.host, &device.name);
    if let Some(error) = &library.load_error {
        let summary = format!("libibverbs does not load on {host}, so programs fail or fall back on TCP");
        let finding = LIBIBVERBS_MISSING.error(audit.side, summary).evidence(error).fix(
            "`apt install libibverbs1 ibverbs-providers` or `dnf install libibverbs`, inside the container \
             if this is one",
        );
        return Some(finding);
    }
    let unopened = |error: &str| {
        DEVICE_OPEN_FAILED
            .error(audit.side, format!("libibverbs cannot open {name} on {host}"))
            .evidence(error)
            .fix(
                "read the driver's messages in `dmesg`; the adapter may have failed, or the provider may be \
                 from another stack than the driver",
            )
    };
    Some(match &device.verbs {
        None => unopened(library.list_error.as_ref()?),
        Some(VerbsAccess::Opens) => return None,
        Some(VerbsAccess::Fails { error, .. }) => match &device.exhausted {
            Some(quota) => process::exhausted(audit, device, quota, Severity::Error).evidence(error),
            None => unopened(error),
        },
        Some(VerbsAccess::Unlisted) if device.uverbs.is_none() => {
            unopened("the kernel offers no uverbs entry for it")
        }
        Some(VerbsAccess::Unlisted) => provider(audit, device, library),
    })
}

fn provider(audit: &Audit, device: &Device, library: &Library) -> Finding {
    let (host, name) = (audit.host, &device.name);
    let provider = DriverFamily::of(device).map(|family| family.provider);
    let among = |names: &[crate::name::Name]| names.iter().any(|name| Some(name.as_str()) == provider);
    let omitted = format!("the kernel has {name} and its node, but libibverbs does not list it");
    let why = match provider {
        Some(provider) if among(&library.configured) && among(&library.installed) => {
            let abi = device.uverbs.as_ref().and_then(|uverbs| uverbs.abi);
            let summary = format!(
                "the {provider} provider is installed on {host} but does not take {name}: it does not fit \
                 the driver or the library"
            );
            return PROVIDER_ABI_MISMATCH
                .error(audit.side, summary)
                .evidence(omitted)
                .all_evidence(abi.map(|abi| format!("the driver's ABI version is {abi}")))
                .all_evidence(library.path.as_ref().map(|path| format!("the library is {path}")))
                .fix(
                    "install libibverbs and its providers from the same stack as the host's driver; \
                     `IBV_SHOW_WARNINGS=1 ibv_devices` says which part is refused",
                );
        }
        Some(provider) if among(&library.configured) => {
            format!("no lib{provider}-rdmav*.so lies beside libibverbs")
        }
        Some(provider) => format!("/etc/libibverbs.d has no {provider}.driver"),
        None => "its maker's provider may not be part of rdma-core".into(),
    };
    PROVIDER_MISSING
        .error(audit.side, format!("libibverbs on {host} has no provider for {name}"))
        .all_evidence([omitted, why])
        .fix(
            "install or reinstall ibverbs-providers (Debian, Ubuntu) or libibverbs (RHEL), from the \
             vendor's stack if libibverbs is from there, and inside the container if this is one",
        )
}
