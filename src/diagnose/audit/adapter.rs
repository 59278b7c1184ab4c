//! Audit rules for the adapter card and its PCIe link: a dead card, and too little bandwidth.

use super::{Audit, DevicePort, health, list};
use crate::diagnose::kinds::*;
use crate::diagnose::pcie;
use crate::diagnose::wording::RESET_ADAPTER;
use crate::host::{Device, Function};
use crate::model::{Finding, PcieCause, PcieLink, Severity};
use crate::units::figure;
use rdmakit_verbs::{Mtu, PortState};

pub(super) fn off_the_bus(audit: &Audit, function: &Function) -> Finding {
    let summary =
        format!("the adapter at {} on {} no longer answers on the PCI bus", function.address, audit.host);
    ADAPTER_FAULT
        .error(audit.side, summary)
        .evidence("its configuration space reads as all ones")
        .fix(RESET_ADAPTER)
}

pub(super) fn dead(audit: &Audit, device: &Device) -> Option<Finding> {
    if device.timed_out {
        let summary = format!(
            "{} on {} did not answer a query in time: its driver or firmware is stuck, or the host is \
             overloaded",
            device.name, audit.host
        );
        return Some(
            ADAPTER_FAULT.error(audit.side, summary).fix(format!("if it does so again, {RESET_ADAPTER}")),
        );
    }
    let function = device.function.as_ref()?;
    if function.off_the_bus {
        return Some(off_the_bus(audit, function));
    }
    // A reporter can stay in the error state after a reload has brought the ports back.
    let is_up = device.ports.iter().any(|port| port.state == Some(PortState::Active));
    health::firmware_stopped(audit, function).filter(|_| !is_up)
}

pub(super) fn pcie_bandwidth(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let (function, link) =
        (target.function()?, target.device.pcie_link(audit.snapshot.system.virtual_machine)?);
    narrow(audit, target, function, link).or_else(|| shared(audit, target, function, link))
}

/// The payload rate that the port's cables could carry, after packet headers.
fn cable_gbps(target: DevicePort) -> Option<f64> {
    let payload = f64::from(target.port.active_mtu.unwrap_or(Mtu::B4096).bytes());
    let overhead = if target.port.is_ethernet() { 82.0 } else { 26.0 };
    Some(target.port.data_gbps?.max(target.port.total_gbps.unwrap_or(0.0)) * payload / (payload + overhead))
}

/// The PCI address without the function's number. Functions that share a PCIe link have it in common.
pub(super) fn slot(function: &Function) -> &str {
    let address = function.parent.as_ref().unwrap_or(&function.address).as_str();
    address.rsplit_once('.').map_or(address, |(slot, _)| slot)
}

fn physical_ports<'a>(audit: &Audit<'a>) -> impl Iterator<Item = (DevicePort<'a>, &'a Function)> {
    let all =
        DevicePort::all(audit.snapshot).filter(|target| target.is_active() && !target.device.management);
    all.filter_map(|target| Some((target, target.function().filter(|function| function.parent.is_none())?)))
}

/// A PCIe link that is slower than the port. One that runs below its best is no fault while it keeps up.
fn narrow(audit: &Audit, target: DevicePort, function: &Function, link: &PcieLink) -> Option<Finding> {
    let cable = cable_gbps(target).filter(|&cable| link.payload_gbps() < cable)?;
    let (cause, halves) = (function.pcie_cause(), other_halves(audit, target, function));
    let best = function.hops.first().and_then(|card| card.best_link.as_ref());
    if !halves.is_empty() && (cause == PcieCause::Design || best.is_none()) {
        let summary = format!(
            "the card of {target} on {} is split over several PCIe links, so this device alone carries {} \
             of the port's {} Gb/s",
            audit.host,
            figure(link.payload_gbps()),
            figure(cable)
        );
        // A test takes one device, and is judged against what that can carry.
        let severity = if audit.for_test { Severity::Note } else { Severity::Warning };
        let describe =
            |other: &DevicePort| format!("{other}{}", if other.is_active() { "" } else { " (now down)" });
        let finding = PCIE_SHARED_OR_SPLIT
            .at(severity, audit.side, summary)
            .evidence(format!("{} runs at {link}", link.function));
        return Some(
            finding.fix(format!("to fill the port, also use {}", list(halves.iter().map(describe)))),
        );
    }
    let abilities = function
        .hops
        .iter()
        .filter_map(|hop| Some(format!("{} can do {}", hop.address, hop.best_link.as_ref()?)));
    let data_direct = (cause == PcieCause::Design && !audit.snapshot.data_direct.is_empty())
        .then(|| "GPU memory can go by the host's Data Direct functions, which bypass this link".into());
    let finding = pcie::limited((audit.side, audit.host), target, (link, cause), cable);
    Some(finding.all_evidence(abilities).all_evidence(data_direct))
}

/// The devices by which the same port is reached over the card's other PCIe links, as on a Socket Direct card
/// or a DGX Spark. They have the same function number in another slot.
fn other_halves<'a>(audit: &Audit<'a>, target: DevicePort, function: &Function) -> Vec<DevicePort<'a>> {
    let number = |function: &Function| function.address.as_str().chars().last();
    let is_half = |theirs: &Function| {
        !theirs.is_virtual()
            && slot(theirs) != slot(function)
            && (function.is_virtual() || number(theirs) == number(function))
    };
    let same_card = |other: &DevicePort| {
        other.device.card_guid.is_some() && other.device.card_guid == target.device.card_guid
    };
    DevicePort::all(audit.snapshot)
        .filter(same_card)
        .filter(|other| other.function().is_some_and(is_half))
        .collect()
}

/// Several ports on one PCIe link that cannot carry them all at once.
fn shared(audit: &Audit, target: DevicePort, function: &Function, link: &PcieLink) -> Option<Finding> {
    let ports: Vec<_> = physical_ports(audit)
        .filter(|(_, theirs)| slot(theirs) == slot(function))
        .map(|(other, _)| other)
        .collect();
    let together: f64 = ports.iter().copied().filter_map(cable_gbps).sum();
    (ports.len() > 1 && together > link.payload_gbps() && cable_gbps(target).is_some()).then(|| {
        let (room, wanted) = (figure(link.payload_gbps()), figure(together));
        let summary = format!(
            "{} on {} share a PCIe link that carries {room} of their {wanted} Gb/s",
            list(&ports),
            audit.host
        );
        PCIE_SHARED_OR_SPLIT
            .note(audit.side, summary)
            .evidence(format!("the link runs at {link}"))
            .fix("expect that much from them together; for more, use ports of different cards")
    })
}

pub(super) fn relaxed_ordering(audit: &Audit, target: DevicePort) -> Option<Finding> {
    // A hypervisor makes up what its guests read of PCIe.
    let function = target.function().filter(|_| !audit.snapshot.system.virtual_machine)?;
    let address = &function.address;
    (function.relaxed_ordering == Some(false)).then(|| {
        let summary = format!(
            "the adapter at {address} on {} may not relax the order of PCIe writes, which costs bandwidth \
             on some CPUs",
            audit.host
        );
        RELAXED_ORDERING_OFF
            .note(audit.side, summary)
            .evidence("Enable Relaxed Ordering is clear in its Device Control register")
            .fix(
                "only if bandwidth is low: allow it in the BIOS, unless `dmesg` says that the kernel \
                 disabled it for this CPU; the reboot interrupts all work on the host",
            )
    })
}
