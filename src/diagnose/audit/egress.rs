//! Finds the port and GID by which a host reaches an IP address, for `devices --for`.

use super::{DevicePort, gids, list};
use crate::diagnose::kinds::*;
use crate::diagnose::wording::add_route;
use crate::host::net::{common_prefix, is_link_local, same_subnet};
use crate::host::routing::{MatchedRoute, OwnTable, Source, SourceRoutes, Table, UnboundRoute};
use crate::host::snapshot::{Route, Snapshot};
use crate::host::{Device, GidSlot, Port};
use crate::model::{Finding, Kind, Side, Subject};
use crate::name::Name;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::IpAddr;

/// What the kernel says about the routes to one address.
pub struct KernelRoutes {
    pub unbound: Option<UnboundRoute>,
    pub by_gid: Vec<SourceRoutes>,
}

/// A port, GID and interface by which traffic can leave the host.
#[derive(Clone)]
pub struct Egress<'a> {
    pub device: &'a Device,
    pub port: &'a Port,
    pub gid: &'a GidSlot,
    pub netdev: Option<&'a Name>,
    /// No route was recorded, but no other address of the host's ports could serve.
    pub assumed: bool,
    pub route: Option<MatchedRoute>,
    /// A program that names no source address would not get this route.
    pub needs_source: bool,
}

impl Egress<'_> {
    /// The IP addresses that this egress sends from. On InfiniBand they are those of IPoIB.
    fn addresses(&self, snapshot: &Snapshot) -> Vec<IpAddr> {
        match self.netdev.and_then(|netdev| snapshot.interface(netdev)) {
            _ if self.port.is_ethernet() => vec![self.gid.gid.ip()],
            interface => {
                interface.iter().flat_map(|interface| &interface.addresses).map(|(ip, _)| *ip).collect()
            }
        }
    }

    fn sources(&self, snapshot: &Snapshot) -> Vec<Source> {
        let source = |ip| Some(Source { ip, interface: self.netdev?.clone() });
        self.addresses(snapshot).into_iter().filter_map(source).collect()
    }
}

/// The sources whose routes `egress_to` needs from the kernel.
pub fn egress_sources(snapshot: &Snapshot) -> Vec<Source> {
    let sources: BTreeSet<_> =
        egresses(snapshot).iter().flat_map(|egress| egress.sources(snapshot)).collect();
    sources.into_iter().collect()
}

fn best_route(routes: &[Route], to: IpAddr) -> Option<&Route> {
    let matching = routes.iter().filter(|route| same_subnet(route.network, to, route.prefix_len));
    matching.min_by_key(|route| (Reverse(route.prefix_len), route.metric))
}

fn matched(route: &Route, table: Table) -> MatchedRoute {
    MatchedRoute { table, prefix_len: route.prefix_len, gateway: route.gateway }
}

fn own_table<'a>(snapshot: &'a Snapshot, source: &Source) -> Option<&'a OwnTable> {
    snapshot.interface(&source.interface)?.tables.iter().find(|own| own.address == source.ip)
}

/// The egress whose own route is the most specific. Where every rail has the same route, the nearest address
/// marks the peer's rail. `None` leaves the choice to the route of an unbound socket.
fn by_source<'a>(
    snapshot: &Snapshot,
    egresses: &[Egress<'a>],
    address: IpAddr,
    asked: Option<&KernelRoutes>,
) -> Result<Option<Egress<'a>>, Box<Finding>> {
    let route_of = |source: &Source| match asked {
        Some(asked) => asked.by_gid.iter().find(|routes| routes.source == *source)?.to.get(&address)?.clone(),
        None => own_table(snapshot, source)
            .and_then(|own| Some(matched(best_route(&own.routes, address)?, own.table.clone()))),
    };
    let (unbound_source, unbound_len) = match asked {
        Some(asked) => asked.unbound.map(|unbound| (unbound.source, unbound.prefix_len)).unzip(),
        None => (None, best_route(&snapshot.routes, address).map(|route| route.prefix_len)),
    };
    let nearness = |source: &Source| common_prefix(source.ip, address);
    let all: Vec<_> = egresses
        .iter()
        .flat_map(|egress| egress.sources(snapshot).into_iter().map(move |source| (egress, source)))
        .filter(|(_, source)| nearness(source).is_some())
        .map(|(egress, source)| (egress, route_of(&source), source))
        .collect();
    let routed = all.iter().filter_map(|(egress, route, source)| Some((egress, route.as_ref()?, source)));
    let best = routed.filter(|(_, route, _)| Some(route.prefix_len) >= unbound_len).min_by_key(
        |(_, route, source)| {
            let (main, unbound) = (route.table.is_main(), Some(source.ip) == unbound_source);
            (Reverse(route.prefix_len), main, !(main && unbound), Reverse(nearness(source)))
        },
    );

    // If the peer's own rail has lost its routes, the answer must not quietly be another rail.
    let is_likelier = |source: &Source| match best {
        Some((_, route, other)) => route.gateway.is_some() && nearness(source) > nearness(other),
        None => unbound_len.is_none(),
    };
    let unrouted = all.iter().filter(|(_, route, source)| route.is_none() && is_likelier(source));
    let lost = unrouted
        .filter_map(|(egress, _, source)| Some((egress, source, own_table(snapshot, source)?)))
        .filter(|(.., own)| best.is_none() || !own.has_gateway())
        .min_by_key(|(_, source, _)| Reverse(nearness(source)));
    if let Some((egress, Source { ip, interface }, OwnTable { table, .. })) = lost {
        let (host, target) = (&snapshot.host, DevicePort { device: egress.device, port: egress.port });
        let summary = format!(
            "{target} on {host} has the address nearest to {address}, but its {table} has no route there"
        );
        let other =
            best.map(|(_, route, from)| format!("{} has a route, in {}", from.interface, route.table));
        let finding = ROUTE_MISSING
            .error(Side::Local, summary)
            .evidence(format!("{interface} has {ip}"))
            .all_evidence(other)
            .fix(format!("on {host}: {}", add_route(address, interface, Some(table))))
            .about(Subject { host: Some(host.clone()), ..target.subject() });
        return Err(finding.into());
    }
    Ok(best.map(|(&egress, route, source)| Egress {
        route: Some(route.clone()),
        needs_source: asked.is_some() && Some(source.ip) != unbound_source,
        ..egress.clone()
    }))
}

/// Every egress of the host, best first.
fn egresses(snapshot: &Snapshot) -> Vec<Egress<'_>> {
    let mut egresses = Vec::new();
    for DevicePort { device, port } in DevicePort::all(snapshot) {
        let egress = |gid, netdev| Egress {
            device,
            port,
            gid,
            netdev,
            assumed: false,
            route: None,
            needs_source: false,
        };
        if port.is_ethernet() {
            egresses.extend(
                port.gids.iter().map(|gid| egress(gid, gid.netdev.as_ref().or(port.netdev.as_ref()))),
            );
        } else if let Some((gid, own)) = port.gids.first().zip(port.netdev.as_ref()) {
            let names = snapshot.interfaces_of(port).map(|interface| &interface.name);
            let above = names.filter(|&name| name != own).chain([own]);
            egresses.extend(above.map(|netdev| egress(gid, Some(netdev))));
        }
    }
    egresses.sort_by_key(|egress| {
        (!DevicePort { device: egress.device, port: egress.port }.is_active(), gids::rank(egress.gid))
    });
    egresses
}

/// The egress towards `address`, by the kernel's answers if it could be `asked`, and else by the snapshot's
/// routing tables.
pub fn egress_to<'a>(
    snapshot: &'a Snapshot,
    address: IpAddr,
    asked: Option<&KernelRoutes>,
) -> Result<Egress<'a>, Box<Finding>> {
    let (host, mut egresses) = (&snapshot.host, egresses(snapshot));
    let holder = |ip| egresses.iter().position(|egress| egress.addresses(snapshot).contains(&ip));
    if let Some(index) = holder(address) {
        return Ok(egresses.swap_remove(index));
    } else if !(address.is_ipv6() && is_link_local(address))
        && let Some(egress) = by_source(snapshot, &egresses, address, asked)?
    {
        return Ok(egress);
    }
    let asked = asked.map(|asked| asked.unbound.map(|unbound| unbound.source));
    if let Some(index) = asked.flatten().and_then(holder) {
        return Ok(egresses.swap_remove(index));
    }
    let alike = |ip: IpAddr| ip.is_ipv4() == address.is_ipv4() && is_link_local(ip) == is_link_local(address);
    egresses.retain(|egress| !egress.port.is_ethernet() || alike(egress.gid.gid.ip()));
    let mut known: Vec<_> =
        egresses.iter().flat_map(|egress| egress.addresses(snapshot)).filter(|&ip| alike(ip)).collect();
    known.sort();
    known.dedup();
    let choices: String = match &known[..] {
        [] => "no RDMA port has an address of that kind".into(),
        known => format!("the RDMA ports have {}", list(known)),
    };

    let failure = |kind: &'static Kind, summary: String, fix: &str| {
        let subject = Subject { host: Some(host.clone()), ..Subject::default() };
        Box::new(kind.error(Side::Local, summary).evidence(&choices).fix(fix).about(subject))
    };

    // A link-local address is on every link, so no route can choose for it.
    let unrouted =
        asked.is_none() && snapshot.routes.is_empty() || address.is_ipv6() && is_link_local(address);
    if unrouted {
        let only =
            egresses.into_iter().find(|egress| known.len() == 1 && egress.addresses(snapshot) == known);
        return only.map(|egress| Egress { assumed: true, ..egress }).ok_or_else(|| {
            let summary = format!("no route is known that tells which port of {host} reaches {address}");
            let fix = "give a routable address; for a recorded tree, copy /proc/net/route into it";
            failure(&UNSUPPORTED, summary, fix)
        });
    }
    let exit = match (asked, best_route(&snapshot.routes, address)) {
        (Some(Some(source)), _) => {
            let owner = snapshot
                .interfaces
                .iter()
                .find(|interface| interface.addresses.iter().any(|(ip, _)| *ip == source));
            owner.map_or_else(|| source.to_string(), |interface| format!("{} ({source})", interface.name))
        }
        (None, Some(route)) => {
            let next_hop = route.gateway.unwrap_or(address);
            let far = |egress: &Egress| {
                !egress.gid.prefix_len.is_some_and(|len| same_subnet(egress.gid.gid.ip(), next_hop, len))
            };
            match egresses
                .into_iter()
                .filter(|egress| egress.netdev == Some(&route.interface))
                .min_by_key(far)
            {
                Some(egress) => return Ok(Egress { route: Some(matched(route, Table::MAIN)), ..egress }),
                None => route.interface.to_string(),
            }
        }
        _ => {
            let fix =
                format!("`ip route add {address} via GATEWAY dev INTERFACE`, with the RDMA port's interface");
            return Err(failure(&ROUTE_MISSING, format!("{host} has no route to {address}"), &fix));
        }
    };
    let summary = format!("{host} reaches {address} from {exit}, which has no GID on any RDMA port");
    let fix =
        "use the peer's address on the RDMA network, or route this one through the RDMA port's interface";
    Err(failure(&CM_ADDRESS_NOT_RDMA, summary, fix))
}
