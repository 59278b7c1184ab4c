//! Audit rules for an adapter on which RoCE is switched off, or belongs to its virtual functions.

use super::{Audit, DevicePort, Gap};
use crate::diagnose::kinds::*;
use crate::host::{ConfigMode, Function, Switch};
use crate::model::{Finding, Severity};
use crate::name::Name;

/// Without RoCE, mlx5 still makes a device with an active port, which serves raw Ethernet alone.
pub(super) fn gap(audit: &Audit, target: DevicePort) -> Option<Gap> {
    if !target.port.no_gid_slots {
        return None;
    }
    let (host, function) = (audit.host, target.function());
    let no_slots = "its GID table has no slots, so no IP address can give it a GID";
    if function.is_some_and(|function| function.switchdev) {
        let summary = format!("{target} on {host} has no RoCE, because its adapter is in switchdev mode");
        let finding = ROCE_DISABLED.error(audit.side, summary).evidence(no_slots).fix(
            "use the device of one of its virtual functions or subfunctions, which have the RoCE; `devlink \
             port show` lists them",
        );
        return Some(Gap { finding, if_another_works: None });
    }
    let switch = function.and_then(|function| function.devlink.as_ref()?.switch("enable_roce"));
    let fix = match function {
        Some(function) if function.is_virtual() && switch.is_none_or(|switch| switch.on) => {
            "on the host that has its physical function, allow RoCE for this virtual function (`devlink port \
             function set PORT roce enable`) and bind it again, which interrupts its traffic"
                .into()
        }
        Some(function) => {
            let mode = switch.map_or(ConfigMode::Driverinit, |switch| switch.mode);
            switch_on(&function.address, "enable_roce", mode)
        }
        None => "switch RoCE on in the adapter's settings; that interrupts all traffic on the port".into(),
    };
    let finding = ROCE_DISABLED
        .error(audit.side, format!("RoCE is switched off on {target} on {host}"))
        .evidence(no_slots)
        .all_evidence(switch.map(describe))
        .fix(fix);
    // A port that carries only TCP often has RoCE off on purpose.
    Some(Gap { finding, if_another_works: Some(Severity::Note) })
}

/// Explains an adapter that has no RDMA device, if devlink shows that it is switched off.
pub(super) fn without_device(audit: &Audit, function: &Function) -> Option<Finding> {
    let devlink = function.devlink.as_ref()?;
    let off = |name| devlink.switch(name).filter(|switch| !switch.on);
    // An Intel adapter runs RoCE or iWARP, and has no device only if both are off. mlx5 keeps its device
    // without RoCE, so there only enable_rdma explains a missing one.
    let roce_explains = devlink.switch("enable_iwarp").is_none_or(|iwarp| !iwarp.on)
        && devlink.switch("enable_rdma").is_none();
    let switch = off("enable_rdma").or(off("enable_roce").filter(|_| roce_explains))?;
    let summary = format!(
        "the adapter at {} on {} has no RDMA device: RDMA is switched off on it",
        function.address, audit.host
    );
    let finding = RDMA_DRIVER_NOT_LOADED.error(audit.side, summary).evidence(describe(switch));
    Some(finding.fix(switch_on(&function.address, switch.name.as_str(), switch.mode)))
}

fn describe(switch: &Switch) -> String {
    match switch.on {
        true => format!("devlink has {} on, which has not taken effect", switch.name),
        false => format!("devlink has {} off", switch.name),
    }
}

fn switch_on(address: &Name, parameter: &str, mode: ConfigMode) -> String {
    let set = format!(
        "if it is not off on purpose: `devlink dev param set pci/{address} name {parameter} value true"
    );
    match mode {
        ConfigMode::Runtime => format!("{set} cmode runtime`"),
        ConfigMode::Driverinit => format!(
            "{set} cmode driverinit`, then `devlink dev reload pci/{address}`; the reload interrupts all \
             traffic on the port and drops its addresses, so log in by another way"
        ),
        ConfigMode::Permanent => {
            format!("{set} cmode permanent`, then a reboot, which interrupts all work on the host")
        }
    }
}
