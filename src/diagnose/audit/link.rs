//! Audit rules for a port's link: its state, its rate and its error counters.

use super::{Audit, DevicePort, Gap, list};
use crate::diagnose::kinds::*;
use crate::diagnose::wording::{self, CHECK_CABLING};
use crate::host::counters::Counter;
use crate::host::net::is_link_local;
use crate::model::{Finding, Severity};
use crate::name::Name;
use rdmakit_verbs::PortState;

/// Two of InfiniBand's physical port states.
const DISABLED: u8 = 3;
const LINK_UP: u8 = 5;

pub(super) fn gap(audit: &Audit, target: DevicePort) -> Option<Gap> {
    let (host, port) = (audit.host, target.port);
    let state = port.state.filter(|state| ![PortState::Active, PortState::Unknown].contains(state))?;
    let interface = audit.snapshot.interface_of(port);
    // An address shows that somebody means to use the port.
    let of_gids = port.gids.iter().filter(|_| port.is_ethernet()).map(|slot| slot.gid.ip());
    let mut addresses =
        interface.iter().flat_map(|interface| &interface.addresses).map(|(ip, _)| *ip).chain(of_gids);
    let if_another_works = addresses.any(|ip| !is_link_local(ip)).then_some(Severity::Warning);
    let infiniband = port.is_infiniband();
    let switched_off = interface.filter(|interface| !infiniband && interface.up == Some(false));

    if let Some(finding) = unprovisioned(audit, target).filter(|_| infiniband) {
        return Some(Gap { finding, if_another_works });
    } else if infiniband && state == PortState::Init {
        let finding = wording::no_subnet_manager(audit.side, host, target, port.sm_lid);
        return Some(Gap { finding, if_another_works: Some(Severity::Warning) });
    }
    let mut finding =
        wording::port_down(audit.side, host, target, state, port.netdev.as_ref().filter(|_| !infiniband))
            .all_evidence(port.physical_state_name().map(|name| format!("its physical state is {name}")));
    if let Some(interface) = switched_off {
        let name = &interface.name;
        finding = finding
            .evidence(format!("{name} is switched off"))
            .fix(format!("on {host}: `ip link set {name} up`"));
    } else if infiniband && port.physical_state == Some(LINK_UP) {
        finding = finding
            .fix("the cable works; read the subnet manager's log for why it has not made the port active");
    } else if infiniband && port.physical_state == Some(DISABLED) {
        let (device, number) = (&target.device.name, port.number);
        finding = finding
            .fix(format!("if it has a cable: `ibportstate -C {device} -P {number} -D 0 {number} enable`"));
    } else if let Some(interface) = interface
        .filter(|interface| !infiniband && interface.up == Some(true) && interface.carrier == Some(false))
    {
        finding = finding
            .evidence(format!("{} is switched on, and has no carrier", interface.name))
            .fix(CHECK_CABLING);
    }
    Some(Gap { finding, if_another_works })
}

/// A virtual function that was given no GUID.
fn unprovisioned(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let function = target.function().filter(|_| target.device.node_guid == Some(0))?;
    let parent = function.parent.as_ref()?;
    let is_parent = |other: &DevicePort| other.function().is_some_and(|function| function.address == *parent);
    let physical = DevicePort::all(audit.snapshot).find(is_parent);
    // If the physical function is down too, the cable is the cause, and a GUID would not help.
    if physical.is_some_and(|physical| physical.port.state == Some(PortState::Down)) {
        return None;
    }
    let netdev =
        physical.and_then(|physical| physical.port.netdev.as_ref()).map_or("INTERFACE", |name| name.as_str());
    let assign = match target.port.is_ethernet() {
        true => format!("`ip link set {netdev} vf N mac ADDRESS`"),
        false => format!(
            "enable virtualization in the subnet manager; `ip link set {netdev} vf N node_guid GUID` and \
             the same with port_guid"
        ),
    };
    let finding = VF_NOT_PROVISIONED
        .error(audit.side, format!("{target} on {} is a virtual function that was given no GUID", audit.host))
        .evidence(format!("{} is a function of {parent}, and its node GUID is 0", function.address))
        .fix(format!("{assign}; then unbind {} from its driver and bind it again", function.address));
    Some(finding)
}

pub(super) fn active_without_guid(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let finding = Finding { severity: Severity::Note, ..unprovisioned(audit, target)? };
    Some(finding.evidence("the port is active, but connections through librdmacm may fail"))
}

pub(super) fn low_rate(audit: &Audit, target: DevicePort) -> Option<Finding> {
    one_lane(audit, target).or_else(|| slower_than_siblings(audit, target))
}

/// InfiniBand links have four lanes, or two when split, and fall back to one when another fails to train.
fn one_lane(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let lanes = target.port.lanes.as_ref().filter(|lanes| lanes.as_str().starts_with("1X"))?;
    // Hypervisors make up a virtual function's width.
    let physical = target.function().is_some_and(|function| function.parent.is_none());
    (target.port.is_infiniband() && physical).then(|| {
        LINK_RATE_LOW
            .warning(audit.side, format!("{target} on {} runs on one lane ({lanes})", audit.host))
            .fix(
                "unless it is meant to, reseat or replace its cable, and check the switch port's width with \
                 `ibportstate`",
            )
    })
}

/// Nothing on a host says what rate was ordered, but like cards on one fabric are usually cabled alike.
fn slower_than_siblings(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let bonded = |target: DevicePort| {
        target.device.name.as_str().contains("bond")
            || audit.snapshot.interface_of(target.port).is_some_and(|netdev| netdev.bond.is_some())
    };
    let rate = target.port.rate_gbps.filter(|_| target.device.board.is_some() && !bonded(target))?;
    let alike = |other: &DevicePort| {
        other.is_active()
            && other.function().is_none_or(|function| function.parent.is_none())
            && (&other.device.board, other.port.link_layer, other.port.sm_lid)
                == (&target.device.board, target.port.link_layer, target.port.sm_lid)
    };
    let rates: Vec<_> = DevicePort::all(audit.snapshot)
        .filter(alike)
        .filter_map(|other| Some((other, other.port.rate_gbps?)))
        .collect();
    let best = rates
        .iter()
        .filter(|(other, _)| !bonded(*other))
        .map(|(_, rate)| *rate)
        .max_by(f64::total_cmp)
        .filter(|&best| best > rate)?;
    let faster: Vec<_> = rates.iter().filter(|(_, rate)| *rate == best).map(|(other, _)| other).collect();
    // One of a pair may well lead to a slower network. The odd one out of many rarely does.
    let odd = faster.len() >= 3 * (rates.len() - faster.len()).max(1);
    let lanes = target.port.lanes.as_ref().map(|lanes| format!(" ({lanes})")).unwrap_or_default();
    let summary = format!(
        "{target} on {} runs at {rate} Gb/s{lanes}, and ports of the same model at {best}",
        audit.host
    );
    let finding = LINK_RATE_LOW
        .at(if odd { Severity::Warning } else { Severity::Note }, audit.side, summary)
        .evidence(format!("at {best} Gb/s: {}", list(faster)))
        .fix(
            "unless it is meant to be slower, reseat or replace its cable, and check the switch port's \
             speed and split",
        );
    Some(finding)
}

/// An error count may be years old, so it is reported only when it is saturated and would hide new errors.
pub(super) fn saturated_counter(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let is_full = |(name, count): &(&Name, &u64)| {
        Counter::named(name.as_str()).is_some_and(|counter| counter.is_saturated(**count))
    };
    let full: Vec<_> = target.port.errors.iter().filter(is_full).collect();
    let (device, number) = (&target.device.name, target.port.number);
    (!full.is_empty() && !target.port.is_ethernet()).then(|| {
        let summary = format!(
            "an error counter of {target} on {} is saturated: the link has had trouble, and more would not \
             show",
            audit.host
        );
        LINK_FLAP_ERRORS
            .note(audit.side, summary)
            .evidence(list(full.iter().map(|(name, count)| format!("{name} is {count}"))))
            .fix(format!(
                "reset the counters with `perfquery -R -C {device} -P {number}`; if they grow again, clean, \
                 reseat or replace the cable"
            ))
    })
}
