//! Audit rules for the network interfaces under the ports: MTU and flow control.

use super::{Audit, DevicePort};
use crate::diagnose::kinds::*;
use crate::diagnose::wording;
use crate::host::snapshot::{Interface, ROCE_HEADERS};
use crate::model::Finding;
use rdmakit_verbs::Mtu;

pub(super) fn members<'a>(audit: &Audit<'a>, interface: &'a Interface) -> Vec<&'a Interface> {
    let names = interface.bond.iter().flat_map(|bond| &bond.members);
    names.filter_map(|name| audit.snapshot.interface(name)).collect()
}

/// Verbs take a port's MTU from its own interface, and librdmacm from the one with the address, such as a
/// VLAN.
pub(super) fn mtu(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let (snapshot, port) = (audit.snapshot, target.port);
    let (active, most) = (port.active_mtu.filter(|_| target.is_roce())?, port.max_mtu.unwrap_or(Mtu::B4096));
    let addressed = super::preferred(port).and_then(|slot| snapshot.interface(slot.netdev.as_ref()?));
    let parent = |upper: &&Interface| snapshot.interface(upper.parent.as_ref()?);
    let mut small: Vec<_> = std::iter::successors(addressed, parent).take(8).collect();
    small.retain(|interface| interface.mtu.is_some_and(|mtu| mtu < most.bytes() + ROCE_HEADERS));
    small.reverse();
    let mut names: Vec<_> = small.iter().map(|interface| &interface.name).collect();
    let what = if active < most {
        names.splice(..0, port.netdev.as_ref().filter(|own| !names.contains(own)));
        format!("carry {active} bytes")
    } else {
        "are smaller when librdmacm connects".into()
    };
    names.first()?;
    let finding = MTU_SMALL
        .note(
            audit.side,
            format!("RoCE packets of {target} on {} {what}, and could carry {most}", audit.host),
        )
        .all_evidence(
            names
                .iter()
                .filter_map(|name| Some(format!("{name} has MTU {}", snapshot.interface(name)?.mtu?))),
        )
        .fix(wording::raise_mtu(&names, most, "every peer"));
    Some(finding)
}

/// Many fabrics run well with ECN alone or with pause frames, so this is never more than a note.
pub(super) fn flow_control(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let interface = audit.snapshot.interface_of(target.port).filter(|_| target.is_roce())?;
    let mut wires = members(audit, interface);
    wires.push(interface);
    let unprotected = |wire: &&Interface| wire.pfc.max(wire.ecn) == Some(0);
    let wire = wires.into_iter().find(unprotected)?;
    let off =
        [(wire.pfc, "PFC"), (wire.ecn, "ECN")].into_iter().filter_map(|(mask, what)| mask.map(|_| what));
    let summary = format!(
        "{} on {} has no priority with {}, so congestion may cost packets",
        wire.name,
        audit.host,
        off.collect::<Vec<_>>().join(" or ")
    );
    let fix = format!(
        "only if the switches keep a lossless priority N: `dcb pfc set dev {} prio-pfc N:on`, with ECN on \
         the same priority; changing PFC can take the link down and up, which interrupts all traffic on the \
         port",
        wire.name
    );
    Some(FLOW_CONTROL_OFF.note(audit.side, summary).fix(fix))
}
