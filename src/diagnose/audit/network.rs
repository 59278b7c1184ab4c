//! Audit rules for the network interfaces under the ports: ARP, MTU and flow control.

use super::{Audit, DevicePort, list};
use crate::diagnose::kinds::*;
use crate::diagnose::wording;
use crate::host::net::{is_link_local, same_subnet};
use crate::host::snapshot::Interface;
use crate::model::Finding;
use rdmakit_verbs::Mtu;

pub(super) fn members<'a>(audit: &Audit<'a>, interface: &'a Interface) -> Vec<&'a Interface> {
    let names = interface.bond.iter().flat_map(|bond| &bond.members);
    names.filter_map(|name| audit.snapshot.interface(name)).collect()
}

/// By default Linux answers ARP for any of its addresses on every interface, so a peer may learn the wrong
/// port.
pub(super) fn arp(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let own = audit.snapshot.interface_of(target.port)?;
    let &(ip, len) =
        own.addresses.iter().find(|(ip, len)| ip.is_ipv4() && *len < 32 && !is_link_local(*ip))?;
    let answers_in_its_place = |other: &&Interface| {
        // An interface with GIDs on this port leads to the same adapter. One with another master is in
        // another VRF.
        other.answers_any_arp == Some(true)
            && (other.physical || other.bond.is_some())
            && other.name != own.name
            && other.master == own.master
            && other.carrier != Some(false)
            && other.addresses.iter().any(|(theirs, _)| same_subnet(ip, *theirs, len))
            && !target.port.gids.iter().any(|slot| slot.netdev.as_ref() == Some(&other.name))
    };
    let mut names: Vec<_> =
        audit.snapshot.interfaces.iter().filter(answers_in_its_place).map(|other| &other.name).collect();
    names.first()?;
    names.push(&own.name);
    names.sort();
    let summary = format!(
        "{} on {} share a subnet and answer ARP for one another, so RDMA packets can reach the wrong port",
        list(names),
        audit.host
    );
    let finding = SAME_SUBNET_ARP
        .warning(audit.side, summary)
        .evidence(format!("{} has {ip}/{len}; arp_ignore and arp_filter are 0", own.name))
        .fix(
            "give each its own subnet; or `sysctl -w net.ipv4.conf.all.arp_ignore=1 \
             net.ipv4.conf.all.arp_announce=2`, with a routing rule for each source address",
        );
    Some(finding)
}

pub(super) fn mtu(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let interface_mtu = audit.snapshot.interface_of(target.port).and_then(|interface| interface.mtu);
    let (active, most) = (target.port.active_mtu?, target.port.max_mtu.unwrap_or(Mtu::B4096));
    let netdev = target.port.netdev.as_ref().filter(|_| target.is_roce() && active < most)?;
    let summary =
        format!("RoCE packets of {target} on {} carry {active} bytes, and could carry {most}", audit.host);
    let finding = MTU_SMALL
        .note(audit.side, summary)
        .all_evidence(interface_mtu.map(|mtu| format!("{netdev} has MTU {mtu}")))
        .fix(wording::raise_mtu(netdev, most, "every peer"));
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
