//! Asks the kernel how this host reaches an address. No packet is sent.
//!
//! RDMA looks a peer up with its GID's address as the source and out of that GID's interface, so rules and
//! VRFs can give each GID other routes than an unbound socket gets. These types are also sent by `serve` and
//! saved in snapshots.

use super::bounded::{FEW, at_most};
use super::net::{self, same_subnet};
use super::netlink::route::{self, Entry, Rule};
use super::snapshot::Route;
use crate::name::Name;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::{fmt, io};

const MAIN: u32 = libc::RT_TABLE_MAIN as u32;
/// The most pairs of source and destination that are looked up at once. The rest stay unknown.
const MOST_LOOKUPS: usize = 2048;

/// The address and the interface of a GID.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Source {
    pub ip: IpAddr,
    pub interface: Name,
}

/// A routing table, and the VRF that it belongs to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub id: u32,
    pub vrf: Option<Name>,
}

impl Table {
    pub const MAIN: Self = Self { id: MAIN, vrf: None };

    pub fn is_main(&self) -> bool {
        self.id == MAIN
    }
}

/// The words by which `ip route` selects the table.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.vrf {
            Some(vrf) => write!(f, "vrf {vrf}"),
            None if self.is_main() => write!(f, "table main"),
            None => write!(f, "table {}", self.id),
        }
    }
}

/// The route that a lookup has found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MatchedRoute {
    pub table: Table,
    pub prefix_len: u8,
    pub gateway: Option<IpAddr>,
}

/// A source's routes to some destinations.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SourceRoutes {
    pub source: Source,
    /// The table that a rule or a VRF gives this source, where a missing route belongs.
    pub own_table: Option<Table>,
    /// `None` if no route leaves by the source's interface. A destination that is left out is unknown.
    pub to: BTreeMap<IpAddr, Option<MatchedRoute>>,
}

/// The routing table of one address of an interface, as a snapshot holds it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OwnTable {
    pub address: IpAddr,
    pub table: Table,
    /// The routes that leave by the interface, those through a gateway first.
    #[serde(deserialize_with = "at_most::<FEW, _, _>")]
    pub routes: Vec<Route>,
}

impl OwnTable {
    pub fn has_gateway(&self) -> bool {
        self.routes.iter().any(|route| route.gateway.is_some())
    }
}

/// The route of a socket that is bound to nothing.
#[derive(Clone, Copy)]
pub struct UnboundRoute {
    pub source: IpAddr,
    pub prefix_len: u8,
}

impl UnboundRoute {
    pub fn towards(to: IpAddr) -> Option<Self> {
        let matched = route::lookup(to, None, None).ok().flatten();
        let prefix_len = matched.map_or(0, |entry| entry.prefix_len);
        Some(Self { source: net::source_towards(to)?, prefix_len })
    }
}

fn index_of(interface: &Name) -> Option<u32> {
    nix::net::if_::if_nametoindex(interface.as_str()).ok()
}

fn vrf_table(interface: u32) -> Option<Table> {
    route::vrf_of(interface).map(|(vrf, id)| Table { id, vrf: net::interface_name(vrf) })
}

/// The tables that are meant for `source`. A rule for a range wider than its subnet is for something else,
/// such as a VPN or a container network.
fn own_tables(source: &Source, subnet_len: u8, rules: &[Rule]) -> Vec<Table> {
    if let Some(table) = index_of(&source.interface).and_then(vrf_table) {
        return vec![table];
    }
    let selects = |rule: &&Rule| {
        rule.ipv4 == source.ip.is_ipv4()
            && (rule.source.is_some() || rule.interface.is_some())
            && rule.source.is_none_or(|(from, len)| len >= subnet_len && same_subnet(from, source.ip, len))
            && rule.interface.as_ref().is_none_or(|name| name == source.interface.as_str())
            && !(libc::RT_TABLE_DEFAULT.into()..=libc::RT_TABLE_LOCAL.into()).contains(&rule.table)
    };
    rules.iter().filter(selects).map(|rule| Table { id: rule.table, vrf: None }).collect()
}

/// Each source's route to each destination, as RDMA would find it. Sources that this host does not have are
/// left out, and so are destinations that it does have, which need no route.
pub fn look_up(sources: &[Source], destinations: &[IpAddr]) -> Vec<SourceRoutes> {
    let is_own =
        |to: IpAddr| matches!(route::lookup(to, None, None), Ok(Some(Entry { kind: libc::RTN_LOCAL, .. })));
    let destinations: Vec<_> = destinations.iter().copied().filter(|&to| !is_own(to)).collect();
    if destinations.is_empty() {
        return Vec::new();
    }
    let (addresses, rules) = (net::addresses(), route::rules().unwrap_or_default());
    let of_source = |source: &Source| {
        let address =
            addresses.iter().find(|own| (own.ip, &own.interface) == (source.ip, &source.interface))?;
        let index = index_of(&source.interface)?;
        let tables = own_tables(source, address.prefix_len, &rules);
        // An IPv6 lookup may give a route out of another interface, which RDMA cannot use.
        let matched = |entry: Entry| {
            let &(_, gateway) = entry.next_hops.iter().find(|(exit, _)| *exit == index)?;
            let own = tables.iter().find(|table| table.id == entry.table).cloned();
            let table = own.unwrap_or(Table { id: entry.table, vrf: None });
            Some(MatchedRoute { table, prefix_len: entry.prefix_len, gateway })
        };
        let ask = |&to: &IpAddr| {
            Some((to, route::lookup(to, Some(source.ip), Some(index)).ok()?.and_then(matched)))
        };
        let to =
            destinations.iter().filter(|to| to.is_ipv4() == source.ip.is_ipv4()).filter_map(ask).collect();
        Some(SourceRoutes { source: source.clone(), own_table: tables.first().cloned(), to })
    };
    sources.iter().filter_map(of_source).take(MOST_LOOKUPS / destinations.len()).collect()
}

/// The table of each of `addresses` that has one, with the address's interface.
pub(super) fn tables_of(addresses: &[net::Address]) -> io::Result<Vec<(Name, OwnTable)>> {
    let rules = route::rules()?;
    let with_tables = addresses.iter().filter_map(|address| {
        let source = Source { ip: address.ip, interface: address.interface.clone() };
        let tables = own_tables(&source, address.prefix_len, &rules);
        Some((tables.first()?.clone(), tables, index_of(&source.interface)?, source))
    });
    let with_tables: Vec<_> = with_tables.collect();
    let entries = if with_tables.is_empty() { Vec::new() } else { route::all()? };
    let fill = |(table, tables, index, source): (Table, Vec<Table>, u32, Source)| {
        let is_own = |entry: &&Entry| {
            entry.kind == libc::RTN_UNICAST
                && entry.network.is_ipv4() == source.ip.is_ipv4()
                && tables.iter().any(|table| table.id == entry.table)
        };
        let leaving = |entry: &Entry| {
            let &(_, gateway) = entry.next_hops.iter().find(|(exit, _)| *exit == index)?;
            let Entry { network, prefix_len, metric, .. } = *entry;
            Some(Route { network, prefix_len, gateway, metric, interface: source.interface.clone() })
        };
        let mut routes: Vec<_> = entries.iter().filter(is_own).filter_map(leaving).collect();
        routes.sort_by_key(|route| route.gateway.is_none());
        routes.truncate(FEW);
        (source.interface, OwnTable { address: source.ip, table, routes })
    };
    Ok(with_tables.into_iter().map(fill).collect())
}

/// Whether what the host sends from an IPv4 `address` to its own subnet leaves by that address's interface.
/// ARP and the reverse-path filter ask this with no interface given.
pub(super) fn replies_by_own_interface(address: &net::Address, all: &[net::Address]) -> Option<bool> {
    let IpAddr::V4(own) = address.ip else { return None };
    let index = index_of(&address.interface)?;
    let near = (1..=64).map(|flip| IpAddr::from((own.to_bits() ^ flip).to_be_bytes()));
    let mut neighbours = near.filter(|&ip| {
        same_subnet(ip, address.ip, address.prefix_len) && all.iter().all(|other| other.ip != ip)
    });
    let vrf = route::vrf_of(index).map(|(vrf, _)| vrf);
    // The subnet's last address gives a broadcast route, which says nothing.
    let entry = neighbours.find_map(|to| {
        route::lookup(to, Some(address.ip), vrf).ok()?.filter(|entry| entry.kind == libc::RTN_UNICAST)
    })?;
    Some(entry.next_hops.iter().any(|(exit, _)| *exit == index))
}
