//! Audit rules for a port's link: its state, its rate and its error counters.

use super::{Audit, DevicePort, Gap, list, virtual_function};
use crate::diagnose::kinds::*;
use crate::diagnose::wording::{self, CHECK_CABLING};
use crate::host::counters::Counter;
use crate::host::net::is_link_local;
use crate::model::{Finding, Severity};
use crate::name::Name;
use rdmakit_verbs::PortState;

/// Two of InfiniBand's physical port states.
const DISABLED: u8 = 3;
pub(super) const LINK_UP: u8 = 5;

pub(super) fn gap(audit: &Audit, target: DevicePort) -> Option<Gap> {
    let (host, port) = (audit.host, target.port);
    let state = port.state.filter(|state| ![PortState::Active, PortState::Unknown].contains(state))?;
    let interface = audit.snapshot.interface_of(port);
    // An address shows that somebody means to use the port.
    let of_gids = port.gids.iter().filter(|_| port.is_ethernet()).map(|slot| slot.gid.ip());
    let mut addresses =
        interface.iter().flat_map(|interface| &interface.addresses).map(|(ip, _)| *ip).chain(of_gids);
    let infiniband = port.is_infiniband();
    let if_another_works = match addresses.any(|ip| !is_link_local(ip)) {
        true => Some(Severity::Error),
        false => (infiniband && is_odd_one_down(audit, target)).then_some(Severity::Warning),
    };
    let switched_off = interface.filter(|interface| !infiniband && interface.up == Some(false));

    if let Some(finding) = virtual_function::inactive(audit, target).filter(|_| infiniband) {
        return Some(Gap { finding, if_another_works });
    } else if infiniband && state == PortState::Init {
        let is_managed =
            |other: DevicePort| other.is_active() && other.port.is_infiniband() && !other.device.management;
        let others_managed = DevicePort::all(audit.snapshot).any(is_managed);
        let finding = wording::no_subnet_manager(audit.side, host, target, port.sm_lid, others_managed);
        return Some(Gap { finding, if_another_works: if_another_works.or(Some(Severity::Warning)) });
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

/// Whether nearly all like ports are active. InfiniBand needs no address, so nothing else shows that a port
/// is a rail. Where the second ports of cards have no cable, half are down.
fn is_odd_one_down(audit: &Audit, target: DevicePort) -> bool {
    let is_alike = |other: &DevicePort| {
        (&other.device.board, other.port.link_layer) == (&target.device.board, target.port.link_layer)
            && !other.device.management
            && other.function().is_none_or(|function| function.parent.is_none())
    };
    let (active, down): (Vec<_>, Vec<_>) =
        DevicePort::all(audit.snapshot).filter(is_alike).partition(|other| other.is_active());
    target.device.board.is_some() && is_alike(&target) && active.len() >= 3 * down.len()
}

pub(super) fn low_rate(audit: &Audit, target: DevicePort) -> Option<Finding> {
    one_lane(audit, target).or_else(|| slower_than_siblings(audit, target))
}

/// InfiniBand links have four lanes, or two when split, and fall back to one when another fails to train.
fn one_lane(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let lanes = target.port.lanes.as_ref().filter(|lanes| lanes.as_str().starts_with("1X"))?;
    // Hypervisors make up a virtual function's width.
    let physical = target.function().is_some_and(|function| !function.is_virtual());
    (target.port.is_infiniband() && physical).then(|| {
        LINK_RATE_LOW
            .warning(audit.side, format!("{target} on {} runs on one lane ({lanes})", audit.host))
            .fix(
                "unless it is meant to, check the switch port's width with `ibportstate`; then reseat or \
                 replace its cable, which interrupts its traffic",
            )
    })
}

/// Nothing on a host says what rate was ordered, but like cards on one fabric are usually cabled alike.
fn slower_than_siblings(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let bonded = |target: DevicePort| super::bond::under(audit, target).is_some();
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
            "unless it is meant to be slower, check the switch port's speed and split; then reseat or \
             replace its cable, which interrupts its traffic",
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
                "note the counts, and reset them with `perfquery -R -C {device} -P {number}`; if they grow \
                 again, clean, reseat or replace the cable, which interrupts its traffic"
            ))
    })
}
