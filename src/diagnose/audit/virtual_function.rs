//! Audit rules for a virtual function that its hypervisor or the subnet manager has not made ready.

use super::link::LINK_UP;
use super::{Audit, DevicePort};
use crate::diagnose::kinds::VF_NOT_PROVISIONED;
use crate::model::{Finding, Severity};
use rdmakit_verbs::PortState;

/// Why the InfiniBand port of a virtual function is not active, if the cause is not its cable.
pub(super) fn inactive(audit: &Audit, target: DevicePort) -> Option<Finding> {
    without_guid(audit, target).or_else(|| without_lid(audit, target))
}

pub(super) fn active_without_guid(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let finding = Finding { severity: Severity::Note, ..without_guid(audit, target)? };
    Some(finding.evidence("the port is active, but connections through librdmacm may fail"))
}

/// The port of the physical function, which a guest does not see.
fn physical_port<'a>(audit: &Audit<'a>, target: DevicePort) -> Option<DevicePort<'a>> {
    let parent = target.function()?.parent.as_ref()?;
    let is_parent = |other: &DevicePort| other.function().is_some_and(|function| function.address == *parent);
    DevicePort::all(audit.snapshot).find(is_parent)
}

fn without_guid(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let function =
        target.function().filter(|function| function.is_virtual() && target.device.node_guid == Some(0))?;
    let (address, physical) = (&function.address, physical_port(audit, target));
    // If the physical function is down too, the cable is the cause, and a GUID would not help.
    if physical.is_some_and(|physical| physical.port.state == Some(PortState::Down)) {
        return None;
    }
    let netdev =
        physical.and_then(|physical| physical.port.netdev.as_ref()).map_or("INTERFACE", |name| name.as_str());
    let assign = match target.port.is_ethernet() {
        true => format!("`ip link set {netdev} vf N mac ADDRESS`"),
        false => format!(
            "`ip link set {netdev} vf N node_guid GUID` and the same with port_guid, with virtualization \
             enabled in the subnet manager"
        ),
    };
    let (whose, fix) = match &function.parent {
        Some(parent) => {
            (parent.as_str(), format!("{assign}; then unbind {address} from its driver and bind it again"))
        }
        None => ("the hypervisor's adapter", format!("on the hypervisor: {assign}; then restart this guest")),
    };
    let finding = VF_NOT_PROVISIONED
        .error(audit.side, format!("{target} on {} is a virtual function that was given no GUID", audit.host))
        .evidence(format!("{address} is a function of {whose}, and its node GUID is 0"))
        .fix(format!("{fix}, which interrupts its traffic"));
    Some(finding)
}

/// A virtual port stays down, on a link that is up, until the subnet manager takes it in.
fn without_lid(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let physical = physical_port(audit, target);
    let ignored = target.function()?.is_virtual()
        && (target.port.state, target.port.physical_state) == (Some(PortState::Down), Some(LINK_UP))
        && physical.is_none_or(DevicePort::is_active);
    ignored.then(|| {
        let summary = format!(
            "{target} on {} is a virtual function with a link, but no subnet manager has made it active",
            audit.host
        );
        VF_NOT_PROVISIONED
            .error(audit.side, summary)
            .all_evidence(physical.map(|physical| format!("its physical function, {physical}, is active")))
            .fix(
                "see that `ip link show` of its physical function gives it a port GUID and the link state \
                 auto; then ask whether the subnet manager has virtualization enabled (opensm's \
                 virt_enabled 2), since restarting the manager interrupts new connections on the whole \
                 fabric",
            )
    })
}
