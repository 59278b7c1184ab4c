//! The card and its way to memory.

use super::{Audit, DevicePort, list};
use crate::diagnose::kinds::*;
use crate::diagnose::wording;
use crate::host::{Device, Function};
use crate::model::Finding;
use crate::units::figure;
use rdmakit_verbs::Mtu;

const REVIVE: &str = "read the driver's messages in `dmesg`; power-cycle the host, and if it recurs, reseat \
                      the card and update its firmware";

pub(super) fn off_the_bus(audit: &Audit, function: &Function) -> Finding {
    ADAPTER_FAULT
        .error(
            audit.side,
            format!("the adapter at {} on {} no longer answers on the PCI bus", function.address, audit.host),
        )
        .evidence("its configuration space reads as all ones")
        .fix(REVIVE)
}

pub(super) fn dead(audit: &Audit, device: &Device) -> Option<Finding> {
    if device.timed_out {
        let summary = format!(
            "{} on {} did not answer a query in time: its driver or firmware is stuck, or the host is \
             overloaded",
            device.name, audit.host
        );
        return Some(ADAPTER_FAULT.error(audit.side, summary).fix(format!("if it does so again, {REVIVE}")));
    }
    device
        .function
        .as_ref()
        .filter(|function| function.off_the_bus)
        .map(|function| off_the_bus(audit, function))
}

pub(super) fn rules(audit: &Audit) -> Vec<Finding> {
    let each = |place: DevicePort| {
        let function = place.function()?;
        // A hypervisor makes up what its guests read of PCIe.
        let real = !audit.snapshot.system.virtual_machine;
        let speed = real.then(|| {
            [
                narrow(audit, place, function).or_else(|| shared(audit, place, function)),
                ordering(audit, function),
            ]
        });
        Some([fatal_errors(audit, function)].into_iter().chain(speed.into_iter().flatten()).flatten())
    };
    audit.adapters().filter_map(each).flatten().collect()
}

/// Correctable errors are left alone: a count of those is normal, and says nothing of when it grew.
fn fatal_errors(audit: &Audit, function: &Function) -> Option<Finding> {
    let count = function.fatal_errors.filter(|&count| count > 0)?;
    let summary =
        format!("the adapter at {} on {} has had fatal PCIe errors since boot", function.address, audit.host);
    Some(
        ADAPTER_FAULT
            .warning(audit.side, summary)
            .evidence(format!("aer_dev_fatal counts {count}"))
            .fix(REVIVE),
    )
}

/// The payload that the cable could carry.
fn cable_gbps(place: DevicePort) -> Option<f64> {
    let payload = f64::from(place.port.active_mtu.unwrap_or(Mtu::B4096).bytes());
    let overhead = if place.port.is_ethernet() { 82.0 } else { 26.0 };
    Some(place.port.data_gbps? * payload / (payload + overhead))
}

/// The address without the function's number, which all that share a link have in common.
pub(super) fn slot(function: &Function) -> &str {
    let address = function.parent.as_ref().unwrap_or(&function.address).as_str();
    address.rsplit_once('.').map_or(address, |(slot, _)| slot)
}

fn physical_ports<'a>(audit: &Audit<'a>) -> impl Iterator<Item = (DevicePort<'a>, &'a Function)> {
    let all = DevicePort::all(audit.snapshot).filter(|place| place.is_active() && !place.device.management);
    all.filter_map(|place| Some((place, place.function().filter(|function| function.parent.is_none())?)))
}

/// A link below its best is no fault while it carries the port.
fn narrow(audit: &Audit, place: DevicePort, function: &Function) -> Option<Finding> {
    let cable = cable_gbps(place)?;
    let link = function.narrowest_link().filter(|link| link.payload_gbps() < cable)?;
    let best = function.hops.first().and_then(|card| card.best_link.as_ref());
    let same_card = |(other, theirs): &(DevicePort, &Function)| {
        place.device.card_guid.is_some()
            && other.device.card_guid == place.device.card_guid
            && slot(theirs) != slot(function)
    };
    let halves: Vec<_> = physical_ports(audit).filter(same_card).map(|(other, _)| other).collect();
    if !halves.is_empty() && best.is_none_or(|best| best.payload_gbps() <= link.payload_gbps()) {
        let summary = format!(
            "the card of {place} on {} is split over several PCIe links, so this device alone carries {} of \
             the port's {} Gb/s",
            audit.host,
            figure(link.payload_gbps()),
            figure(cable)
        );
        let finding = PCIE_SHARED_OR_SPLIT
            .warning(audit.side, summary)
            .evidence(format!("{} runs at {link}", link.function));
        return Some(
            finding.fix(format!("to fill the port, also use its other device, among {}", list(halves))),
        );
    }
    let abilities = function
        .hops
        .iter()
        .filter_map(|hop| Some(format!("{} can do {}", hop.address, hop.best_link.as_ref()?)));
    Some(wording::pcie_limited(audit.side, audit.host, place, link, cable).all_evidence(abilities))
}

fn shared(audit: &Audit, place: DevicePort, function: &Function) -> Option<Finding> {
    let link = function.narrowest_link()?;
    let ports: Vec<_> = physical_ports(audit)
        .filter(|(_, theirs)| slot(theirs) == slot(function))
        .map(|(other, _)| other)
        .collect();
    let together: f64 = ports.iter().copied().filter_map(cable_gbps).sum();
    (ports.len() > 1 && together > link.payload_gbps() && cable_gbps(place).is_some()).then(|| {
        let (room, wanted) = (figure(link.payload_gbps()), figure(together));
        PCIE_SHARED_OR_SPLIT
            .note(
                audit.side,
                format!(
                    "{} on {} share a PCIe link that carries {room} of their {wanted} Gb/s",
                    list(&ports),
                    audit.host
                ),
            )
            .evidence(format!("the link runs at {link}"))
            .fix("expect that much from them together; for more, use ports of different cards")
    })
}

fn ordering(audit: &Audit, function: &Function) -> Option<Finding> {
    let address = &function.address;
    (function.relaxed_ordering == Some(false)).then(|| {
        RELAXED_ORDERING_OFF
            .note(
                audit.side,
                format!(
                    "the adapter at {address} on {} may not relax the order of PCIe writes, which costs \
                     bandwidth on some CPUs",
                    audit.host
                ),
            )
            .evidence("Enable Relaxed Ordering is clear in its Device Control register")
            .fix(
                "only if bandwidth is low: allow it in the BIOS, unless `dmesg` says that the kernel \
                 disabled it for this CPU",
            )
    })
}
