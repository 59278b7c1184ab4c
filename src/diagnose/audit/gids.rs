//! Audit rules for a port's GIDs: whether it has any, which one is best, and what is wrong with a forced one.

use super::{Audit, DevicePort, Gap, list};
use crate::diagnose::kinds::*;
use crate::diagnose::wording::{V1_DRAWBACKS, describe};
use crate::host::net::is_link_local;
use crate::host::{GidSlot, Port, VerbsAccess};
use crate::model::{Finding, Severity};
use rdmakit_verbs::GidType;

const JOIN_NETWORK: &str = "use the host's network (`--network host`, `hostNetwork: true`), or give the \
                            container a macvlan, ipvlan or virtual function of that interface, with an \
                            address";

/// The order in which a test ranks GIDs before it knows the peer. Lower is better.
pub(super) fn rank(slot: &GidSlot) -> impl Ord + use<> {
    (slot.rank().class, slot.is_foreign(), slot.rank().ipv6, slot.index)
}

/// The GID that a test takes unless the route to its peer asks for another.
pub fn preferred(port: &Port) -> Option<&GidSlot> {
    if port.is_ethernet() { port.gids.iter().min_by_key(|slot| rank(slot)) } else { port.gids.first() }
}

fn is_routable(port: &Port) -> bool {
    port.gids.iter().any(|slot| !slot.is_link_local())
}

fn add_address(audit: &Audit, port: &Port) -> String {
    let interface = audit.snapshot.interface_of(port);
    // A VRF's member keeps its own address, unlike that of a bond or a bridge.
    let enslaved = interface.filter(|interface| audit.snapshot.vrf_of(interface).is_none());
    match (&port.netdev, enslaved.and_then(|interface| interface.master.as_ref())) {
        (Some(netdev), Some(master)) => format!(
            "{netdev} is part of {master}: give {master} an address, and if no GID appears, take {netdev} \
             out of it, which interrupts its traffic"
        ),
        (Some(netdev), None) => format!("on {}: `ip addr add ADDRESS/PREFIX dev {netdev}`", audit.host),
        (None, _) => "give its interface an address; in a container, use the host's network or a macvlan of \
                      the interface"
            .into(),
    }
}

pub(super) fn gap(audit: &Audit, target: DevicePort) -> Option<Gap> {
    let (host, port, interfaces) = (audit.host, target.port, &audit.snapshot.interfaces);
    if !target.is_roce() || !port.gids_read || !port.gids.is_empty() {
        return None;
    }
    let withheld = audit.snapshot.interfaces_withheld;
    let elsewhere = target.device.in_sysfs
        && (withheld || !interfaces.is_empty())
        && audit.snapshot.interface_of(port).is_none();
    let finding = if elsewhere {
        let summary =
            format!("{target} on {host} has no GID, because its interface is not in this network namespace");
        CONTAINER_NO_ROCE_NETDEV
            .error(audit.side, summary)
            .all_evidence((!withheld).then(|| {
                format!(
                    "the interfaces here are {}",
                    list(interfaces.iter().map(|interface| &interface.name))
                )
            }))
            .fix(JOIN_NETWORK)
    } else {
        NO_IP_ADDRESS
            .error(audit.side, format!("{target} on {host} has no GID at all"))
            .fix(add_address(audit, port))
    };
    Some(Gap { finding, if_another_works: None })
}

pub(super) fn only_link_local(audit: &Audit, target: DevicePort) -> Option<Finding> {
    // A port also gets GIDs for the addresses of its VRF's own interface, from which no packet leaves.
    let of_vrf = |slot: &GidSlot| {
        slot.netdev.as_ref().and_then(|name| audit.snapshot.interface(name)).is_some_and(|own| own.is_vrf)
    };
    let has_only = |target: &DevicePort, kind: fn(&GidSlot) -> bool| {
        target.is_roce()
            && target.port.gids_read
            && target.port.gids.iter().all(|slot| kind(slot) || of_vrf(slot))
    };
    // Addresses in 169.254/16 join two hosts well. Beside a routable address, they suggest that DHCP failed.
    let none_routable = audit.usable.iter().all(|other| has_only(other, GidSlot::is_link_local));
    let lacking = if none_routable { GidSlot::is_ipv6_link_local } else { GidSlot::is_link_local };
    let bare = |target: &DevicePort| has_only(target, lacking);
    bare(&target).then(|| {
        // Beside a port that has an address, one that is only cabled is probably a spare.
        let severity = if audit.usable.iter().all(bare) { Severity::Warning } else { Severity::Note };
        let summary =
            format!("{target} on {} has only link-local GIDs, which applications do not use", audit.host);
        let on_vrf = target.port.gids.iter().find(|slot| of_vrf(slot) && !slot.is_link_local());
        NO_IP_ADDRESS
            .at(severity, audit.side, summary)
            .all_evidence(target.port.gids.iter().take(4).map(describe))
            .all_evidence(
                on_vrf.map(|slot| format!("{}, a VRF, from which no packet leaves", describe(slot))),
            )
            .fix(add_address(audit, target.port))
    })
}

pub(super) fn no_ipoib(audit: &Audit) -> Option<Finding> {
    let (host, snapshot) = (audit.host, audit.snapshot);
    let infiniband = || audit.adapters().filter(|target| target.port.lid.is_some() && target.device.in_sysfs);
    let addressed = |target: DevicePort| {
        // A bond's address may be on a further interface above it.
        let bonded = snapshot.interface_of(target.port).is_some_and(|own| own.master.is_some());
        let mut addresses = snapshot.interfaces_of(target.port).flat_map(|interface| &interface.addresses);
        bonded || addresses.any(|(ip, _)| !is_link_local(*ip))
    };
    let target =
        infiniband().next().filter(|_| snapshot.live && !audit.for_test && !infiniband().any(addressed))?;
    let summary = format!(
        "no InfiniBand port of {host} has an IP address, and programs that connect through librdmacm need \
         one"
    );
    let fix = match &target.port.netdev {
        Some(netdev) => format!("`ip addr add ADDRESS/PREFIX dev {netdev}; ip link set {netdev} up`"),
        None => "`modprobe ib_ipoib`, and give the new interface an address".into(),
    };
    Some(CM_ADDRESS_NOT_RDMA.note(audit.side, summary).fix(format!("if you run such programs: {fix}")))
}

/// Some kernels show a container the host's GIDs. Interfaces' names and indexes repeat between namespaces, so
/// only addresses tell: a GID has a prefix length only if an interface of this namespace has its address.
pub(super) fn foreign_gids(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let (snapshot, device) = (audit.snapshot, target.device);
    let best = preferred(target.port).filter(|_| target.is_roce() && is_routable(target.port))?;
    let listed = snapshot.interfaces_withheld
        || snapshot.interfaces.iter().any(|interface| !interface.addresses.is_empty());
    let unnamed = target.port.gids.iter().all(|slot| slot.netdev.is_none());
    let foreign = (listed || unnamed) && best.is_foreign();
    (foreign && device.in_sysfs && device.verbs == Some(VerbsAccess::Opens)).then(|| {
        let summary = format!(
            "the GIDs of {target} on {} belong to another network namespace, so librdmacm cannot use them, \
             and other programs may not",
            audit.host
        );
        CONTAINER_NO_ROCE_NETDEV
            .warning(audit.side, summary)
            .evidence(format!("GID {} is {}, which no interface here has", best.index, best.gid.ip()))
            .fix(JOIN_NETWORK)
    })
}

/// What is wrong with the GID that `-x index` selects.
pub(super) fn forced(audit: &Audit, target: DevicePort, index: u8) -> Option<Finding> {
    let (host, port) = (audit.host, target.port);
    let best = preferred(port)?;
    let fix = format!("leave out -x, or use -x {}", best.index);
    let Some(slot) = port.gids.iter().find(|slot| slot.index == index) else {
        let finding = GID_INDEX_EMPTY
            .error(audit.side, format!("slot {index} of the GID table of {target} on {host} is empty"));
        return port
            .gids_read
            .then(|| finding.all_evidence(port.gids.iter().take(16).map(describe)).fix(fix));
    };
    let v1 = slot.gid_type == GidType::RoceV1 && best.gid_type == GidType::RoceV2;
    let local = target.is_roce() && slot.is_link_local() && !best.is_link_local();
    let what = match (v1, local) {
        (true, true) => format!("link-local and RoCE v1, which {V1_DRAWBACKS}"),
        (true, false) => format!("RoCE v1, which {V1_DRAWBACKS}"),
        (false, true) => "link-local, so it works only within one Ethernet segment".into(),
        (false, false) => return None,
    };
    let finding = GID_WRONG_KIND
        .warning(audit.side, format!("GID {index} of {target} on {host} is {what}"))
        .all_evidence([describe(slot), describe(best)])
        .evidence(format!("packets to a peer that uses a GID like {} are dropped or crawl", best.index));
    Some(finding.fix(fix))
}
