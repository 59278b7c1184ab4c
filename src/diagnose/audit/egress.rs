//! Finds the port and GID by which a host reaches an IP address, for `devices --for`.

use super::{DevicePort, gids, list};
use crate::diagnose::kinds::*;
use crate::host::net::{is_link_local, same_subnet};
use crate::host::snapshot::Snapshot;
use crate::host::{Device, GidSlot, Port};
use crate::model::{Finding, Kind, Side, Subject};
use crate::name::Name;
use std::cmp::Reverse;
use std::net::IpAddr;

/// A port, GID and interface by which traffic can leave the host.
pub struct Egress<'a> {
    pub device: &'a Device,
    pub port: &'a Port,
    pub gid: &'a GidSlot,
    pub netdev: Option<&'a Name>,
    /// No route was recorded, but no other address of the host's ports could serve.
    pub assumed: bool,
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
}

/// Every egress of the host, best first.
fn egresses(snapshot: &Snapshot) -> Vec<Egress<'_>> {
    let mut egresses = Vec::new();
    for DevicePort { device, port } in DevicePort::all(snapshot) {
        let egress = |gid, netdev| Egress { device, port, gid, netdev, assumed: false };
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

/// The egress towards `address`. If the kernel could be asked, `asked` holds its answer: the address that it
/// would send from, or `None` without a route. Otherwise the snapshot's main routing table decides.
pub fn egress_to(
    snapshot: &Snapshot,
    address: IpAddr,
    asked: Option<Option<IpAddr>>,
) -> Result<Egress<'_>, Box<Finding>> {
    let (host, mut egresses) = (&snapshot.host, egresses(snapshot));
    let holder = |ip| egresses.iter().position(|egress| egress.addresses(snapshot).contains(&ip));
    if let Some(index) = holder(address).or_else(|| holder(asked??)) {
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
    let matching =
        snapshot.routes.iter().filter(|route| same_subnet(route.network, address, route.prefix_len));
    let route = matching.min_by_key(|route| (Reverse(route.prefix_len), route.metric));
    let exit = match (asked, route) {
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
                Some(egress) => return Ok(egress),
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
