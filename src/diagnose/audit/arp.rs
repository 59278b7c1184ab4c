//! The audit rule for ports that share an IPv4 subnet. An adapter takes only the RDMA packets that are sent
//! to its own MAC address, so a peer has to learn that one.

use super::{Audit, DevicePort, list};
use crate::diagnose::kinds::*;
use crate::host::net::{is_link_local, network_of, same_subnet};
use crate::host::snapshot::Interface;
use crate::model::Finding;

const STRICT: u8 = 1;
const ANNOUNCE_OWN: u8 = 2;

/// What goes wrong when a peer asks for the address of `own`, and the setting that causes it.
fn fault(own: &Interface, other: &Interface) -> Option<(&'static str, String)> {
    const WRONG_PORT: &str = "answer ARP for one another, so RDMA packets can reach the wrong port";
    let (name, detoured) = (&own.name, own.replies_by_itself == Some(false));
    let because = |setting: &str| format!("no routing rule sends its replies out of {name}, and {setting}");
    // Where replies leave by `own`, a strict reverse-path filter drops the request on the other interface.
    let filtered =
        own.replies_by_itself == Some(true) && other.arp.is_some_and(|arp| arp.rp_filter == STRICT);
    if other.answers_any_arp == Some(true) && !filtered {
        let ignore = other.arp.map_or(0, |arp| arp.arp_ignore);
        return Some((WRONG_PORT, format!("on {}, arp_ignore is {ignore} and arp_filter is 0", other.name)));
    }
    let (ours, theirs) = own.arp.zip(other.arp).filter(|_| detoured)?;
    if ours.rp_filter == STRICT || ours.arp_filter != 0 {
        let setting = if ours.rp_filter == STRICT { "rp_filter is 1" } else { "arp_filter is 1" };
        return Some(("not all of them answer ARP, so peers cannot reach every port", because(setting)));
    }
    let setting = format!("arp_announce is {} on {}", theirs.arp_announce, other.name);
    let consequence = "announce one another's addresses, so RDMA packets can reach the wrong port";
    (theirs.arp_announce != ANNOUNCE_OWN).then(|| (consequence, because(&setting)))
}

pub(super) fn shared_subnet(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let own = audit.snapshot.interface_of(target.port)?;
    let &(ip, len) =
        own.addresses.iter().find(|(ip, len)| ip.is_ipv4() && *len < 32 && !is_link_local(*ip))?;
    let shares_subnet = |other: &&Interface| {
        // An interface with GIDs on this port leads to the same adapter. One with another master is in
        // another VRF.
        (other.physical || other.bond.is_some())
            && other.name != own.name
            && other.master == own.master
            && other.carrier != Some(false)
            && other.addresses.iter().any(|(theirs, _)| same_subnet(ip, *theirs, len))
            && !target.port.gids.iter().any(|slot| slot.netdev.as_ref() == Some(&other.name))
    };
    let others = audit.snapshot.interfaces.iter().filter(shares_subnet);
    let faults: Vec<_> = others.filter_map(|other| Some((&other.name, fault(own, other)?))).collect();
    let (_, (consequence, cause)) = faults.first()?;
    let mut names: Vec<_> = faults.iter().map(|(name, _)| *name).chain([&own.name]).collect();
    names.sort();

    let (name, subnet) = (&own.name, network_of(ip, len));
    let sysctl = format!("`sysctl -w net/ipv4/conf/{name}/arp_ignore=1 net/ipv4/conf/{name}/arp_announce=2`");
    // The filters come last, since without the rule they can silence a port that worked.
    let steps = match (own.replies_by_itself, audit.snapshot.vrf_of(own)) {
        (Some(true), _) => sysctl,
        (_, Some(_)) => "a VRF of its own, which interrupts its traffic".into(),
        _ => format!(
            "a rule with an unused table N, `ip route add {subnet}/{len} dev {name} table N; ip rule add \
             from {ip} table N`, and only then {sysctl}"
        ),
    };
    let finding = SAME_SUBNET_ARP
        .warning(audit.side, format!("{} on {} share a subnet and {consequence}", list(names), audit.host))
        .evidence(format!("{name} has {ip}/{len}; {cause}"))
        .fix(format!("give each its own subnet; or, for each of them as for {name}: {steps}"));
    Some(finding)
}
