//! Audit rules for the bond under a port: members that carry nothing, and bonds that RDMA cannot use whole.

use super::network::members;
use super::{Audit, DevicePort, list};
use crate::diagnose::kinds::*;
use crate::diagnose::wording;
use crate::host::snapshot::{Bond, Interface};
use crate::model::Finding;
use std::collections::BTreeSet;

/// The bond under the port. An older snapshot shows one only if it is the port's own interface.
pub(super) fn under<'a>(audit: &Audit<'a>, target: DevicePort) -> Option<(&'a Interface, &'a Bond)> {
    let interface = audit.snapshot.interface(target.port.bond.as_ref().or(target.port.netdev.as_ref())?)?;
    Some((interface, interface.bond.as_ref()?))
}

/// A member that has no link, that LACP leaves out, or that is slower than another.
pub(super) fn weak_member(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let (interface, bond) = under(audit, target)?;
    let (host, name, members) = (audit.host, &interface.name, members(audit, interface));
    if let Some(lost) =
        members.iter().find(|member| member.carrier == Some(false) || member.up == Some(false))
    {
        let finding = BOND_DEGRADED
            .warning(audit.side, format!("{name} under {target} on {host} has lost its member {}", lost.name))
            .evidence(format!("its members are {}", list(members.iter().map(|member| &member.name))))
            .fix(format!("`ip link set {} up`; if it is up already, {}", lost.name, wording::CHECK_CABLING));
        return Some(finding);
    }
    let speeds = || members.iter().filter_map(|member| Some((&member.name, member.speed_gbps?)));
    let extremes =
        speeds().min_by(|a, b| a.1.total_cmp(&b.1)).zip(speeds().max_by(|a, b| a.1.total_cmp(&b.1)));
    // LACP aggregates only members of one speed, so a slow member is the cause of being left out.
    if let Some((slow, fast)) = extremes.filter(|(slow, fast)| target.device.is_adapter() && slow.1 < fast.1)
    {
        let summary =
            format!("in {name} on {host}, {} runs at {} Gb/s and {} at {}", slow.0, slow.1, fast.0, fast.1);
        let fix = format!(
            "compare `ethtool {}` with its switch port, and reseat or replace its cable, which interrupts \
             the flows on that member",
            slow.0
        );
        return Some(LINK_RATE_LOW.warning(audit.side, summary).fix(fix));
    }
    (!bond.unaggregated.is_empty()).then(|| {
        let left_out = list(&bond.unaggregated);
        let summary = format!("{name} under {target} on {host} sends nothing through {left_out}");
        let silent = (!bond.unanswered.is_empty())
            .then(|| format!("the switch has not answered LACP on {}", list(&bond.unanswered)));
        BOND_DEGRADED
            .warning(audit.side, summary)
            .evidence(format!("{left_out}: the link is up, but not in use by LACP's active aggregator"))
            .all_evidence(silent)
            .fix(format!(
                "`cat /proc/net/bonding/{name}` shows each member's aggregator; have the switch ports of \
                 all members put in one LACP group (an MLAG, if on two switches), which can interrupt the \
                 bond's traffic"
            ))
    })
}

/// Each RDMA device under a bond has the bond's GIDs, but only one of them knows a given queue pair.
pub(super) fn not_offloaded(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let (interface, bond) = under(audit, target)?;
    let name = &interface.name;
    let mode = bond.mode.as_ref().filter(|mode| mode.as_str() != "active-backup")?;
    let is_under_it = |other: &DevicePort| {
        other.device.is_adapter()
            && other.port.is_ethernet()
            && other.port.bond.as_ref().or(other.port.netdev.as_ref()) == Some(name)
    };
    let devices: BTreeSet<_> =
        DevicePort::all(audit.snapshot).filter(is_under_it).map(|other| &other.device.name).collect();
    (target.port.is_ethernet() && devices.len() > 1).then(|| {
        let summary = format!(
            "{name} on {} spreads traffic over the separate RDMA devices {}, so the switch may deliver a \
             queue pair's packets to the wrong one",
            audit.host,
            list(devices)
        );
        BOND_NOT_OFFLOADED
            .warning(audit.side, summary)
            .evidence(format!("its mode is {mode}, and its members are {}", list(&bond.members)))
            .fix(
                "bond all the ports of one card and no other, in mode 802.3ad or balance-xor, with no \
                 virtual functions outside switchdev mode; or use active-backup; or give each port its own \
                 address. Each change interrupts the bond's traffic, and the switch ports must be changed \
                 to match",
            )
    })
}
