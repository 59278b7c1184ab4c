//! From an IP address to the port and GID that reach it.

use super::{DevicePort, gids, list};
use crate::diagnose::kinds::*;
use crate::host::net::{is_link_local, same_subnet};
use crate::host::snapshot::Snapshot;
use crate::host::{Device, GidSlot, Port};
use crate::model::{Finding, Side};
use crate::name::Name;
use std::cmp::Reverse;
use std::net::IpAddr;

pub struct Egress<'a> {
    pub device: &'a Device,
    pub port: &'a Port,
    pub gid: &'a GidSlot,
    pub netdev: Option<&'a Name>,
    /// No route was recorded, but no other address of the host's ports could serve.
    pub assumed: bool,
}

impl Egress<'_> {
    /// The IP addresses that it sends from. On InfiniBand they are those of IPoIB.
    fn addresses(&self, snapshot: &Snapshot) -> Vec<IpAddr> {
        match self.netdev.and_then(|netdev| snapshot.interface(netdev)) {
            _ if self.port.is_ethernet() => vec![self.gid.gid.ip()],
            interface => {
                interface.iter().flat_map(|interface| &interface.addresses).map(|(ip, _)| *ip).collect()
            }
        }
    }
}

/// Every way out of the host, best first.
fn ways(snapshot: &Snapshot) -> Vec<Egress<'_>> {
    let mut ways = Vec::new();
    for DevicePort { device, port } in DevicePort::all(snapshot) {
        let way = |gid, netdev| Egress { device, port, gid, netdev, assumed: false };
        if port.is_ethernet() {
            ways.extend(port.gids.iter().map(|gid| way(gid, gid.netdev.as_ref().or(port.netdev.as_ref()))));
        } else if let Some((gid, own)) = port.gids.first().zip(port.netdev.as_ref()) {
            let (partition, master) =
                (format!("{own}."), snapshot.interface(own).and_then(|own| own.master.as_ref()));
            let names = snapshot.interfaces.iter().map(|interface| &interface.name);
            let above = names.filter(|name| name.as_str().starts_with(&partition)).chain([own]).chain(master);
            ways.extend(above.map(|netdev| way(gid, Some(netdev))));
        }
    }
    ways.sort_by_key(|way| {
        (!DevicePort { device: way.device, port: way.port }.is_active(), gids::rank(way.gid))
    });
    ways
}

/// `asked` is the kernel's answer, if it could be asked: the address that it would send from, or none
/// without a route. Otherwise the snapshot's main table has to tell.
pub fn egress_to(
    snapshot: &Snapshot,
    address: IpAddr,
    asked: Option<Option<IpAddr>>,
) -> Result<Egress<'_>, Box<Finding>> {
    let (host, mut ways) = (&snapshot.host, ways(snapshot));
    let holder = |ip| ways.iter().position(|way| way.addresses(snapshot).contains(&ip));
    if let Some(index) = holder(address).or_else(|| holder(asked??)) {
        return Ok(ways.swap_remove(index));
    }
    let alike = |ip: IpAddr| ip.is_ipv4() == address.is_ipv4() && is_link_local(ip) == is_link_local(address);
    ways.retain(|way| !way.port.is_ethernet() || alike(way.gid.gid.ip()));
    let mut known: Vec<_> =
        ways.iter().flat_map(|way| way.addresses(snapshot)).filter(|&ip| alike(ip)).collect();
    known.sort();
    known.dedup();
    let choices = match &known[..] {
        [] => "no RDMA port has an address of that kind".into(),
        known => format!("the RDMA ports have {}", list(known)),
    };

    // A link-local address is on every link, so no route can choose for it.
    let unrouted =
        asked.is_none() && snapshot.routes.is_empty() || address.is_ipv6() && is_link_local(address);
    if unrouted {
        let only = ways.into_iter().find(|way| known.len() == 1 && way.addresses(snapshot) == known);
        return only.map(|way| Egress { assumed: true, ..way }).ok_or_else(|| {
            let finding = UNSUPPORTED.error(
                Side::Local,
                format!("no route is known that tells which port of {host} reaches {address}"),
            );
            finding
                .evidence(choices)
                .fix("give a routable address; for a recorded tree, copy /proc/net/route into it")
                .into()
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
            let far = |way: &Egress| {
                !way.gid.prefix_len.is_some_and(|len| same_subnet(way.gid.gid.ip(), next_hop, len))
            };
            match ways.into_iter().filter(|way| way.netdev == Some(&route.interface)).min_by_key(far) {
                Some(way) => return Ok(way),
                None => route.interface.to_string(),
            }
        }
        _ => {
            let finding = ROUTE_MISSING
                .error(Side::Local, format!("{host} has no route to {address}"))
                .evidence(choices);
            return Err(finding
                .fix(format!(
                    "`ip route add {address} via GATEWAY dev INTERFACE`, with the RDMA port's interface"
                ))
                .into());
        }
    };
    let finding = CM_ADDRESS_NOT_RDMA
        .error(
            Side::Local,
            format!("{host} reaches {address} from {exit}, which has no GID on any RDMA port"),
        )
        .evidence(choices)
        .fix(
            "use the peer's address on the RDMA network, or route this one through the RDMA port's interface",
        );
    Err(finding.into())
}
