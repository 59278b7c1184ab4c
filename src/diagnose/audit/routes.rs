//! The audit rule for a port whose address has a routing table of its own. The kernel deletes an interface's
//! routes when it goes down and keeps the rules, so a rail can come back active and reach nothing.

use super::{Audit, DevicePort};
use crate::diagnose::kinds::*;
use crate::diagnose::wording;
use crate::host::Port;
use crate::host::routing::OwnTable;
use crate::host::snapshot::{Interface, Snapshot};
use crate::model::{Finding, Severity};

/// The tables of the port's addresses, each with the address's interface.
fn tables<'a>(snapshot: &'a Snapshot, port: &'a Port) -> impl Iterator<Item = (&'a Interface, &'a OwnTable)> {
    port.gids.iter().filter_map(|slot| {
        let interface = snapshot.interface(slot.netdev.as_ref()?)?;
        Some((interface, interface.tables.iter().find(|own| own.address == slot.gid.ip())?))
    })
}

/// A test knows its peer, and judges the route to that instead.
pub(super) fn emptied_table(audit: &Audit, target: DevicePort) -> Option<Finding> {
    let snapshot = audit.snapshot;
    let own = tables(snapshot, target.port).filter(|_| !audit.for_test);
    let findings = own.filter_map(|(interface, own)| judge(audit, target, interface, own));
    findings.min_by_key(|finding| std::cmp::Reverse(finding.severity))
}

fn judge(audit: &Audit, target: DevicePort, interface: &Interface, own: &OwnTable) -> Option<Finding> {
    let (snapshot, host, name) = (audit.snapshot, audit.host, &interface.name);
    let OwnTable { address, table, routes } = own;
    if own.has_gateway() {
        return None;
    }
    let alike = |other: &&OwnTable| other.address.is_ipv4() == address.is_ipv4() && other.address != *address;
    let others = snapshot.interfaces.iter().flat_map(|other| &other.tables).filter(alike);
    let (routed, unrouted): (Vec<_>, Vec<_>) = others.partition(|other| other.has_gateway());
    // A lookup that a rule's table cannot answer goes on to the main table. One in a VRF does not.
    let mut main = snapshot.routes.iter().filter(|route| route.interface == *name && table.vrf.is_none());
    let main_serves =
        main.any(|route| route.gateway.is_some() && route.network.is_ipv4() == address.is_ipv4());
    let severity = match (routes.is_empty(), routed.len()) {
        (false, 0) => return None,
        _ if main_serves => Severity::Note,
        (true, 0) => Severity::Warning,
        (true, _) => Severity::Error,
        // A VRF gets the route to its own subnet back. But a flat network beside routed ones looks the same.
        (false, count) if count >= 3 * (unrouted.len() + 1) => Severity::Warning,
        (false, _) => Severity::Note,
    };
    let lacks = if routes.is_empty() { "no route" } else { "no gateway" };
    let so = if main_serves { "only the main table serves" } else { "nothing beyond its subnet is reached" };
    let summary =
        format!("{target} on {host} sends from {address} by {table}, which has {lacks} on {name}, so {so}");
    let model = routed.first().and_then(|other| {
        let route = other.routes.first()?;
        Some((other, format!("{}/{}", route.network, route.prefix_len), route.gateway?))
    });
    let example = model.as_ref().map(|(other, network, gateway)| {
        format!("for {}, {} has {network} via {gateway}", other.address, other.table)
    });
    let network = model.map_or("NETWORK/PREFIX".into(), |(_, network, _)| network);
    let finding = ROUTE_MISSING.at(severity, audit.side, summary).all_evidence(example).fix(format!(
        "on {host}, restore the routes of the network configuration, as with {}; the kernel deletes them \
         whenever {name} is switched off",
        wording::add_route(network, name, Some(table))
    ));
    Some(finding)
}
