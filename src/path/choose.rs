//! Lists the possible paths between two hosts, best first. It ranks every pair of GIDs that could talk, by
//! their kind and by the hosts' routes. A GID's index says nothing by itself.

use super::selection::Selection;
use super::{End, Path, Routes};
use crate::host::GidSlot;
use crate::host::inventory::{Inventory, UsablePort};
use crate::host::net::{is_link_local, same_subnet};
use crate::model::{Host, Pair};
use crate::name::Name;
use rdmakit_verbs::ranking::{FULL_MEMBER, GidClass, pkey_indexes};
use rdmakit_verbs::{LinkLayer, PortState, Transport};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::net::IpAddr;
use std::sync::Arc;

/// More paths than this are never tried, so they are not built.
const MOST_PATHS: usize = 64;

/// The device, port and GID index that the user has named on one host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PortFilter {
    pub device: Option<Name>,
    pub port: Option<u8>,
    pub gid_index: Option<u8>,
}

impl PortFilter {
    /// The filter for a host that has these `ports`, with an interface's name or an address replaced by its
    /// port. An interface that is not the port's own, such as a VLAN, also stands for its GID.
    pub fn on(mut self, ports: &[UsablePort]) -> Self {
        let Some(name) = self.device.clone().filter(|name| ports.iter().all(|port| port.device != *name))
        else {
            return self;
        };
        let address = name.as_str().parse().ok();
        let is_it = |port: &&UsablePort| {
            port.has_interface(&name) || address.is_some_and(|address| port.has_address(address))
        };
        if let Some(port) = ports.iter().find(is_it) {
            let own = port.gids.iter().filter(|slot| slot.netdev.as_ref() == Some(&name));
            let slot = own.min_by_key(|slot| slot.rank()).filter(|_| port.netdev() != Some(&name));
            self.device = Some(port.device.clone());
            self.port = self.port.or(Some(port.number));
            self.gid_index = self.gid_index.or(slot.map(|slot| slot.index));
        }
        self
    }

    pub fn allows(&self, port: &UsablePort, slot: &GidSlot) -> bool {
        self.device.as_ref().is_none_or(|device| *device == port.device)
            && self.port.is_none_or(|number| number == port.number)
            && self.gid_index.is_none_or(|index| index == slot.index)
    }
}

/// What the choice of a path needs to know about one host.
#[derive(Clone, Debug)]
pub struct HostView {
    pub inventory: Inventory,
    pub pick: PortFilter,
    /// The host's address on the control connection.
    pub control: Option<IpAddr>,
    pub routes: Routes,
    /// With `--as`, what the library would use of this host.
    pub selection: Option<Arc<Selection>>,
}

/// Why no path exists.
#[derive(Clone, Debug)]
pub enum NoPath {
    NoDevice(Host),
    NoSuchDevice(Host, Name),
    NoSuchPort(Host, u8),
    /// Every port is of a transport that has no reliable connections that we can set up.
    Transport(Host, Box<UsablePort>),
    /// No port is active. This is the one that the user most likely meant.
    Inactive(Host, Box<UsablePort>),
    NoGid(Host, Box<UsablePort>),
    GidIndexEmpty(Host, Box<UsablePort>, u8),
    /// The hosts have no kind of link in common, as when one has only InfiniBand and the other only Ethernet.
    LinkLayers,
    /// The InfiniBand ports share no partition.
    Partitions,
    /// The GIDs left to choose from differ in type or address family; these are the first of each host.
    GidKinds(Box<Pair<GidSlot>>),
}

/// Possible paths, best first.
#[derive(Debug)]
pub struct Candidates {
    pub paths: Vec<Path>,
    /// How many of the first paths may be tried in turn. Falling back on the rest, which are RoCE v1 or
    /// link-local or not at the address that the user named, would hide a fault.
    pub eligible: usize,
}

/// How good a pair of GIDs is. Lower is better, field by field.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    class: GidClass,
    /// The control connection does not run between these very addresses.
    unnamed: bool,
    /// A GID belongs to another network namespace.
    foreign: bool,
    /// Nothing suggests that the two GIDs are on one network.
    unrelated: bool,
    mbps: Reverse<u32>,
    /// In how many directions no route is known to leave by the GID's interface.
    detours: u8,
    other_subnet: bool,
    ipv6: bool,
    /// The user named the peer by an address of another port.
    other_peer_port: bool,
    /// Rails usually join ports of the same name.
    other_name: bool,
    /// In how many directions an unbound socket would send from another address.
    other_default_source: u8,
}

type Choice<'a> = (&'a UsablePort, &'a GidSlot);

/// The paths over InfiniBand, RoCE and EFA.
pub fn candidates(views: &Pair<HostView>) -> Result<Candidates, NoPath> {
    candidates_over(Transport::Infiniband, views)
}

/// The paths for librdmacm to connect. They are over iWARP if a host has nothing else, or if the addresses
/// that the user named are both on iWARP ports.
pub fn candidates_through_cm(views: &Pair<HostView>) -> Result<Candidates, NoPath> {
    let is_named =
        |path: &Path| path.ends.each().iter().all(|(host, end)| has_address(&end.port, views[*host].control));
    let mut found = match (candidates(views), candidates_over(Transport::Iwarp, views)) {
        (Err(why), Err(NoPath::Transport(..))) => Err(why),
        (Err(NoPath::Transport(..)), iwarp) => iwarp,
        (_, Ok(iwarp)) if is_named(&iwarp.paths[0]) => Ok(iwarp),
        (usual, _) => usual,
    }?;
    let addressed = |path: &Path| !path.ends.any(|end| end.address.is_none());
    if let usable @ 1.. = found.paths[..found.eligible].iter().filter(|path| addressed(path)).count() {
        found.paths.retain(addressed);
        found.eligible = usable;
    }
    found.paths.iter_mut().for_each(|path| path.cm = true);
    Ok(found)
}

fn candidates_over(transport: Transport, views: &Pair<HostView>) -> Result<Candidates, NoPath> {
    let of = |host| options(host, &views[host], transport);
    let options = Pair { local: of(Host::Local)?, remote: of(Host::Remote)? };
    let mut closest = NoPath::LinkLayers;
    let mut ranked = Vec::new();
    for &local in &options.local {
        for &remote in options.remote.iter().filter(|(port, _)| port.link_layer == local.0.link_layer) {
            let pair = Pair { local, remote };
            let kind = pair.map(|(_, slot)| (slot.gid_type, slot.gid.ip().is_ipv4()));
            // A link-local address can reach a routable one on the same wire, so scopes need not agree.
            if kind.local != kind.remote {
                if matches!(closest, NoPath::LinkLayers) {
                    closest = NoPath::GidKinds(Box::new(pair.map(|(_, slot)| (*slot).clone())));
                }
            } else if let Some(pkeys) = shared_partition(views, local.0, remote.0) {
                ranked.push((rank(views, &pair), pair, pkeys));
            } else {
                closest = NoPath::Partitions;
            }
        }
    }
    ranked.sort_by_key(|(rank, ..)| *rank);
    ranked.truncate(MOST_PATHS);
    let class = |rank: &Rank| (rank.class, rank.unnamed, rank.foreign);
    let best = class(&ranked.first().ok_or(closest)?.0);
    let of_best_class = ranked.iter().take_while(|(rank, ..)| class(rank) == best).count();
    Ok(Candidates {
        eligible: if ranked[0].0.unnamed { of_best_class } else { 1 },
        paths: ranked.iter().map(|(_, pair, pkeys)| path(views, pair, pkeys)).collect(),
    })
}

/// The GIDs of active ports that match the user's filter, or the first reason why there are none.
fn options(host: Host, view: &HostView, transport: Transport) -> Result<Vec<Choice<'_>>, NoPath> {
    let pick = &view.pick;
    let mut ports: Vec<&UsablePort> = view.inventory.ports.iter().collect();
    // A management device leads to no other host, so it is tested only if it is named.
    ports.retain(|port| !port.management || pick.device.is_some());
    // The likeliest port comes first, so that an error names the one that the user has in mind.
    ports.sort_by_key(|port| {
        let unaddressed = port.gids.iter().all(|slot| is_link_local(slot.gid.ip()));
        (!has_address(port, view.control), port.state != PortState::Init, unaddressed)
    });
    let mut narrow = |keep: &dyn Fn(&UsablePort) -> bool, why: &dyn Fn(Box<UsablePort>) -> NoPath| {
        let first = *ports.first().ok_or(NoPath::NoDevice(host))?;
        ports.retain(|port| keep(port));
        if ports.is_empty() { Err(why(Box::new(first.clone()))) } else { Ok(()) }
    };
    if let Some(name) = &pick.device {
        narrow(&|port| port.device == *name, &|_| NoPath::NoSuchDevice(host, name.clone()))?;
    }
    if let Some(number) = pick.port {
        narrow(&|port| port.number == number, &|_| NoPath::NoSuchPort(host, number))?;
    }
    let connectable = |port: &UsablePort| match port.is_efa() {
        true => transport == Transport::Infiniband,
        false => port.transport == transport && port.link_layer != LinkLayer::Unknown,
    };
    narrow(&connectable, &|port| NoPath::Transport(host, port))?;
    narrow(&|port| port.state == PortState::Active, &|port| NoPath::Inactive(host, port))?;
    narrow(&|port| !port.gids.is_empty(), &|port| NoPath::NoGid(host, port))?;
    if let Some(index) = pick.gid_index {
        narrow(&|port| port.gids.iter().any(|slot| slot.index == index), &|port| {
            NoPath::GidIndexEmpty(host, port, index)
        })?;
    }
    let slots = ports.into_iter().flat_map(|port| port.gids.iter().map(move |slot| (port, slot)));
    let wanted = |(port, slot): &Choice<'_>| match pick.gid_index {
        Some(index) => slot.index == index,
        // An InfiniBand port's further GIDs are aliases of its first.
        None => port.is_roce() || Some(*slot) == port.gids.first(),
    };
    Ok(slots.filter(wanted).take(1024).collect())
}

fn has_address(port: &UsablePort, ip: Option<IpAddr>) -> bool {
    ip.is_some_and(|ip| port.has_address(ip))
}

/// Each port's P_Key index for the partition of the IPoIB address that the user named, or else for the one
/// that the channel would use between them.
fn shared_partition(views: &Pair<HostView>, local: &UsablePort, remote: &UsablePort) -> Option<Pair<u16>> {
    if local.link_layer != LinkLayer::Infiniband {
        return Some(Pair::default());
    }
    let in_partition_of = |port: &UsablePort, view: &HostView| {
        let (_, named) = port.partitions.iter().find(|(ip, _)| Some(*ip) == view.control)?;
        let mut ours = local.pkeys.clone();
        ours.retain(|(_, pkey)| (pkey ^ named) & !FULL_MEMBER == 0);
        pkey_indexes(&ours, &remote.pkeys)
    };
    let named = in_partition_of(remote, &views.remote).or_else(|| in_partition_of(local, &views.local));
    named.or_else(|| pkey_indexes(&local.pkeys, &remote.pkeys)).map(|(local, remote)| Pair { local, remote })
}

fn subnet_prefix(slot: &GidSlot) -> u64 {
    (u128::from_be_bytes(slot.gid.octets()) >> 64) as u64
}

fn rank(views: &Pair<HostView>, pair: &Pair<Choice<'_>>) -> Rank {
    let (ports, slots) = (pair.map(|(port, _)| *port), pair.map(|(_, slot)| *slot));
    let ips = slots.map(|slot| slot.gid.ip());
    let roce = ports.local.is_roce();
    let named = |host| {
        if roce {
            views[host].control == Some(ips[host])
        } else {
            has_address(ports[host], views[host].control)
        }
    };
    let count = |holds: &dyn Fn(Host) -> bool| u8::from(holds(Host::Local)) + u8::from(holds(Host::Remote));
    // A server that tells only an unbound socket's routes is taken to route by source if this host does.
    let by_source = views.local.routes.own_table(slots.local).is_some();
    let detours = count(&|from| {
        let (routes, to) = (&views[from].routes, ips[from.other()]);
        let assumed = from == Host::Remote && by_source && routes.answer(slots[from], to).is_none();
        // A rail whose table has lost its routes keeps its rank, so that it is probed and its failure is
        // seen.
        let own_rail = ports.local.device == ports.remote.device && routes.own_table(slots[from]).is_some();
        !assumed && !own_rail && !routes.leaves_from(slots[from], to)
    });
    let one_subnet = match roce {
        true => slots.local.prefix_len.is_some_and(|len| same_subnet(ips.local, ips.remote, len)),
        // Most fabrics keep the default prefix, so this is a hint and no proof.
        false => {
            ports.local.sm_lid == ports.remote.sm_lid
                && subnet_prefix(slots.local) == subnet_prefix(slots.remote)
        }
    };
    let rate = ports
        .local
        .full_gbps()
        .zip(ports.remote.full_gbps())
        .map_or(0.0, |(local, remote)| local.min(remote));
    let gid_rank = slots.local.rank().max(slots.remote.rank());
    Rank {
        class: gid_rank.class,
        unnamed: !(named(Host::Local) && named(Host::Remote)),
        foreign: roce && slots.any(|slot| slot.is_foreign()),
        unrelated: !one_subnet && detours > 0,
        mbps: Reverse((rate * 1e3) as u32),
        detours,
        other_subnet: !one_subnet,
        ipv6: gid_rank.ipv6,
        other_peer_port: !named(Host::Remote),
        other_name: (&ports.local.device, ports.local.number) != (&ports.remote.device, ports.remote.number),
        other_default_source: count(&|from| {
            !views[from].routes.is_default_source(slots[from], ips[from.other()])
        }),
    }
}

/// The IP address by which librdmacm can find the port, which is `named` if the port has that.
fn address((port, slot): Choice<'_>, named: Option<IpAddr>) -> Option<IpAddr> {
    if port.is_roce() {
        return Some(slot.gid.ip()).filter(|&ip| ip.is_ipv4() || !is_link_local(ip));
    }
    let usable = port.addresses.iter().copied().filter(|&ip| ip.is_ipv4() || !is_link_local(ip));
    usable.min_by_key(|&ip| (Some(ip) != named, ip.is_ipv6()))
}

fn path(views: &Pair<HostView>, pair: &Pair<Choice<'_>>, pkeys: &Pair<u16>) -> Path {
    let end = |host| End {
        host: views[host].inventory.host.clone(),
        port: pair[host].0.clone(),
        gid: pair[host].1.clone(),
        pkey_index: pkeys[host],
        address: address(pair[host], views[host].control),
        gpu: None,
    };
    Path {
        ends: Pair { local: end(Host::Local), remote: end(Host::Remote) },
        mtu: pair.local.0.active_mtu.min(pair.remote.0.active_mtu),
        traffic_class: 0,
        service_level: 0,
        priorities: Pair::default(),
        flow_label: None,
        remote_flow_label: None,
        chosen: views
            .local
            .selection
            .as_ref()
            .and_then(|all| all.choice(&pair.local.0.device, pair.local.0.number))
            .cloned(),
        cm: false,
        global: pair.any(|(port, _)| port.global_route_required || port.is_efa())
            || views.any(|view| view.pick.gid_index.is_some())
            || subnet_prefix(pair.local.1) != subnet_prefix(pair.remote.1),
    }
}
