//! Pairs the ports of two hosts into rails: by their networks, then by their names, and last by their order.

use super::{Pairing, Rail, in_use, is_configured, with_cables_of_their_own};
use crate::host::inventory::UsablePort;
use crate::host::net::{common_prefix, is_link_local};
use crate::model::hostlist::natural;
use crate::model::{Host, Pair};
use rdmakit_verbs::LinkLayer;
use std::net::IpAddr;

/// More than a host has. Every port is compared with every other, and the peer's list may be of any length.
const MOST_PORTS: usize = 256;
/// The prefix length that is assumed where a port does not tell its own, as for IPoIB.
const USUAL_PREFIX: [u8; 2] = [24, 64];
const ONE_NETWORK: u32 = u32::MAX;

type Ports<'a> = Vec<&'a UsablePort>;

/// The rails of two hosts that have these ports, by name. A port is on a rail if it is configured, even if it
/// is down, or if the other host's port of its name is.
pub fn between(all: &Pair<Ports<'_>>) -> Vec<Rail> {
    let data = all.map(|ports| ports.iter().copied().filter(|port| !port.management).collect::<Ports>());
    let mut spare = data.map(|ports| {
        with_cables_of_their_own(
            ports.iter().copied().filter(|p| is_configured(p)).take(MOST_PORTS).collect(),
        )
    });
    if !spare.any(|ports| !ports.is_empty()) {
        spare = data.map(|ports| in_use(ports.iter().copied().take(MOST_PORTS)));
    }
    let mut found = Found { rails: Vec::new(), spare };
    found.by_network();
    found.join(Pairing::Name, |local, remote| same_name(local, remote) && same_kind(local, remote));
    // On hosts that are built alike, two ports that are left over are two faults, and not one rail.
    let alike = found.rails.iter().filter_map(Rail::ends).any(|ends| same_name(ends.local, ends.remote));
    if alike {
        found.with_idle_namesakes(&data);
    }
    found.join(Pairing::Order, |local, remote| {
        same_kind(local, remote) && local.full_gbps() == remote.full_gbps()
    });
    found.join(Pairing::Order, same_kind);
    found.join(Pairing::Name, same_name);
    found.with_idle_namesakes(&data);
    let Found { mut rails, spare } = found;
    for (host, ports) in spare.each() {
        // The first release of `serve` does not mark its management devices.
        let manages = |port| all[host.other()].iter().any(|other| other.management && same_name(port, other));
        let lone = ports.iter().filter(|port| !manages(port));
        rails.extend(lone.map(|port| Rail::new(sides(host, Some(*port), None), Pairing::Name)));
    }
    let own: Vec<_> = rails.iter().filter(|rail| rail.ports.local.is_some()).map(Rail::name).collect();
    for rail in rails.iter_mut().filter(|rail| rail.ports.local.is_none()) {
        rail.name_is_taken = own.contains(&rail.name());
    }
    rails.sort_by_cached_key(|rail| (rail.ports.local.is_none(), natural(&rail.name())));
    rails
}

/// The one of another host's `ports` that goes with `port`, for a port that is on no rail.
pub fn counterpart<'a>(port: &UsablePort, ports: &[&'a UsablePort]) -> Option<&'a UsablePort> {
    let neighbour = nearest(port, ports).filter(|other| closeness(port, other) == ONE_NETWORK);
    neighbour.or_else(|| ports.iter().copied().find(|other| same_name(port, other)))
}

/// The rails so far, and the configured ports that are on none yet.
struct Found<'a> {
    rails: Vec<Rail>,
    spare: Pair<Ports<'a>>,
}

impl Found<'_> {
    /// Takes each spare local port that `fits` a spare remote one, with the first such.
    fn join(&mut self, pairing: Pairing, fits: impl Fn(&UsablePort, &UsablePort) -> bool) {
        let Pair { local, remote } = &mut self.spare;
        local.retain(|port| {
            let Some(place) = remote.iter().position(|other| fits(port, other)) else { return true };
            self.rails
                .push(Rail::new(Pair { local: Some(port), remote: Some(remote.remove(place)) }, pairing));
            false
        });
    }

    /// Joins ports that are each other's nearest. Routed networks may be near by chance, so they count only
    /// if the addresses give every port of one host a partner.
    fn by_network(&mut self) {
        let Pair { local, remote } = self.spare.clone();
        let mutual = |port: &UsablePort| {
            nearest(port, &remote).filter(|other| nearest(other, &local).is_some_and(|p| same_name(p, port)))
        };
        let pairs: Vec<_> = local.iter().filter_map(|port| Some((*port, mutual(port)?))).collect();
        let routable = |ports: &Ports| ports.iter().filter(|port| networks(port).next().is_some()).count();
        let is_a_plan = pairs.len() >= routable(&local).min(routable(&remote)).max(2);
        self.join(Pairing::Network, |ours, theirs| {
            pairs.iter().any(|pair| same_name(pair.0, ours) && same_name(pair.1, theirs))
                && (is_a_plan || closeness(ours, theirs) == ONE_NETWORK)
        });
    }

    /// Gives each spare port the other host's port of its name, which has lost its link or its address. A
    /// virtual function's name says nothing, since each container is handed any that is free.
    fn with_idle_namesakes(&mut self, all: &Pair<Ports<'_>>) {
        let Pair { local, remote } = &mut self.spare;
        for (host, spare) in [(Host::Local, local), (Host::Remote, remote)] {
            spare.retain(|port| {
                let is_idle = |other: &&&UsablePort| {
                    same_name(port, other) && !is_configured(other) && other.physical_function.is_none()
                };
                let Some(idle) = all[host.other()].iter().find(is_idle) else { return true };
                let has_it =
                    |rail: &Rail| rail.ports[host.other()].as_ref().is_some_and(|p| same_name(p, idle));
                if self.rails.iter().any(has_it) {
                    return true;
                }
                self.rails.push(Rail::new(sides(host, Some(port), Some(idle)), Pairing::Name));
                false
            });
        }
    }
}

fn sides<T>(host: Host, own: T, other: T) -> Pair<T> {
    match host {
        Host::Local => Pair { local: own, remote: other },
        Host::Remote => Pair { local: other, remote: own },
    }
}

fn same_name(a: &UsablePort, b: &UsablePort) -> bool {
    (&a.device, a.number) == (&b.device, b.number)
}

fn same_kind(a: &UsablePort, b: &UsablePort) -> bool {
    (a.link_layer, a.transport) == (b.link_layer, b.transport)
}

/// The port's routable addresses, each with its prefix length.
fn networks(port: &UsablePort) -> impl Iterator<Item = (IpAddr, u8)> {
    let of_gids = port.gids.iter().filter(|_| port.is_roce()).map(|slot| (slot.gid.ip(), slot.prefix_len));
    let all = of_gids.chain(port.addresses.iter().map(|&ip| (ip, None)));
    let routable = all.filter(|(ip, _)| !is_link_local(*ip)).take(16);
    routable.map(|(ip, len)| (ip, len.unwrap_or(USUAL_PREFIX[usize::from(ip.is_ipv6())])))
}

/// How many leading bits the ports' networks share, or [`ONE_NETWORK`].
fn closeness(a: &UsablePort, b: &UsablePort) -> u32 {
    if !same_kind(a, b) {
        return 0;
    } else if a.link_layer == LinkLayer::Infiniband {
        // IPoIB's prefix lengths are not known, and one flat subnet would pass for several.
        return if a.has_subnet_manager() && a.sm_lid == b.sm_lid { ONE_NETWORK } else { 0 };
    }
    let shared = |(ours, our_len): (IpAddr, u8), (theirs, their_len): (IpAddr, u8)| {
        let bits = common_prefix(ours, theirs).unwrap_or(0);
        if bits >= our_len.max(their_len).into() { ONE_NETWORK } else { bits }
    };
    networks(a).flat_map(|ours| networks(b).map(move |theirs| shared(ours, theirs))).max().unwrap_or(0)
}

/// The one of `others` that is nearer to `port` than all the rest.
fn nearest<'a>(port: &UsablePort, others: &[&'a UsablePort]) -> Option<&'a UsablePort> {
    let scores: Vec<_> = others.iter().map(|other| closeness(port, other)).collect();
    let best = scores.iter().copied().max().filter(|&best| best > 0)?;
    let mut closest = others.iter().zip(scores).filter(|(_, score)| *score == best);
    closest.next().filter(|_| closest.next().is_none()).map(|(other, _)| *other)
}
