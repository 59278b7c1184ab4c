//! Sorts the fleet's ports into rails: which port of each host is tested against which port of the others.

use super::Member;
use crate::host::DeviceKind;
use crate::host::inventory::{SOFT, UsablePort};
use crate::host::net::same_subnet;
use crate::model::hostlist::natural;
use crate::name::Name;
use crate::path::PortFilter;
use crate::path::rails::{counterpart, pick};
use rdmakit_verbs::GidType;
use std::collections::BTreeMap;
use std::net::IpAddr;

/// A saved run numbers its rails with a byte.
const MOST_RAILS: usize = 255;

/// The ports that the user's options allow, on every host alike.
#[derive(Default)]
pub struct RailFilter {
    pub pick: PortFilter,
    /// The devices or interfaces, if the user has named several.
    pub devices: Vec<Name>,
    /// A rail for each of these networks, as an address and a prefix length.
    pub subnets: Vec<(IpAddr, u8)>,
}

impl RailFilter {
    pub(super) fn is_soft(&self) -> bool {
        self.pick.device.as_ref().is_some_and(|device| device.as_str() == SOFT)
    }

    fn named(&self) -> impl Iterator<Item = &Name> {
        self.pick.device.iter().chain(&self.devices)
    }

    /// A management device leads to no other host, so it is allowed only if it is named.
    pub(super) fn allows(&self, port: &UsablePort) -> bool {
        let mut named = self.named().peekable();
        let is_allowed = match named.peek() {
            Some(_) => named.any(|name| *name == port.device || port.has_interface(name)),
            None => !port.management,
        };
        is_allowed && self.pick.port.is_none_or(|number| number == port.number)
    }
}

pub(super) struct Rail {
    pub(super) name: String,
    /// Each member's port on this rail, or `None` if it has none.
    pub(super) picks: Vec<Option<PortFilter>>,
    /// The rail is the built-in soft device.
    pub(super) soft: bool,
    /// Some device on the rail is software, so CPUs set the pace rather than links.
    pub(super) software: bool,
}

impl Rail {
    pub(super) fn port<'a>(&self, members: &'a [Member], member: usize) -> Option<&'a UsablePort> {
        let pick = self.picks[member].as_ref()?;
        ports(&members[member])
            .iter()
            .find(|port| pick.device.as_ref() == Some(&port.device) && pick.port == Some(port.number))
    }
}

pub(super) fn ports(member: &Member) -> &[UsablePort] {
    member.host_ports.as_ref().map_or(&[], |host_ports| &host_ports.ports)
}

/// A member's ports that are in use and that `filter` allows, by name.
pub(super) fn in_use<'a>(member: &'a Member, filter: &RailFilter) -> Vec<&'a UsablePort> {
    let allowed = ports(member).iter().filter(|port| filter.allows(port));
    match filter.devices[..] {
        [] => crate::path::rails::in_use(allowed),
        _ => allowed.flat_map(|port| crate::path::rails::in_use([port])).collect(),
    }
}

pub(super) fn find(members: &[Member], filter: &RailFilter) -> Vec<Rail> {
    let mut found = match &filter.subnets[..] {
        [] => by_name(members, filter),
        subnets => subnets.iter().map(|&subnet| by_subnet(members, filter, subnet)).collect(),
    };
    // Where a named device is on no rail, or no port is in use, a test of it lets the diagnosis say why.
    for name in filter.devices.iter().filter(|_| filter.subnets.is_empty()) {
        let named = PortFilter { device: Some(name.clone()), ..filter.pick.clone() };
        let is_on_rail = |(member, pick): (&Member, &Option<PortFilter>)| {
            pick.as_ref().is_some_and(|pick| pick.device == named.clone().on(ports(member)).device)
        };
        if !found.iter().any(|(_, picks)| members.iter().zip(picks).any(is_on_rail)) {
            found.push((name.to_string(), vec![Some(named); members.len()]));
        }
    }
    if found.is_empty() {
        found.push((
            filter.pick.device.as_ref().map_or("any".into(), Name::to_string),
            vec![Some(filter.pick.clone()); members.len()],
        ));
    }
    let rail = |(name, picks)| {
        let rail = Rail { name, picks, soft: filter.is_soft(), software: false };
        let software = (0..members.len())
            .filter_map(|member| rail.port(members, member))
            .any(|port| port.kind != DeviceKind::Adapter);
        Rail { software, ..rail }
    };
    found.into_iter().take(MOST_RAILS).map(rail).collect()
}

fn by_subnet(
    members: &[Member],
    filter: &RailFilter,
    (network, len): (IpAddr, u8),
) -> (String, Vec<Option<PortFilter>>) {
    let inside = |ip| same_subnet(ip, network, len);
    let on_rail = |port: &UsablePort| {
        let slot = port.gids.iter().find(|slot| slot.gid_type == GidType::RoceV2 && inside(slot.gid.ip()));
        (slot.is_some() || port.addresses.iter().copied().any(inside))
            .then(|| pick(port, slot.map(|slot| slot.index)))
    };
    let picks = members
        .iter()
        .map(|member| ports(member).iter().filter(|port| filter.allows(port)).find_map(on_rail));
    (format!("{network}/{len}"), picks.collect())
}

/// A name that most hosts use is a rail, so a host that has lost an adapter does not shift its others.
/// Hosts that name their ports otherwise fill the rails by network, or else in order among ports of one kind.
fn by_name(members: &[Member], filter: &RailFilter) -> Vec<(String, Vec<Option<PortFilter>>)> {
    let mut spare: Vec<_> = members.iter().map(|member| in_use(member, filter)).collect();
    let mut counts: Vec<_> = spare.iter().map(Vec::len).filter(|&count| count > 0).collect();
    counts.sort_unstable();
    let mut uses: BTreeMap<String, usize> = BTreeMap::new();
    spare.iter().flatten().for_each(|port| *uses.entry(port.to_string()).or_default() += 1);
    let named = |member, name: &str| {
        ports(member).iter().find(|port| port.to_string() == name && filter.allows(port))
    };
    let is_rail = |name: &str, uses: usize| {
        let known = members.iter().filter(|member| named(member, name).is_some()).count();
        2 * uses > counts.len() || 2 * uses == counts.len() && known > uses
    };
    let mut names: Vec<_> =
        uses.into_iter().filter(|(name, uses)| is_rail(name, *uses)).map(|(name, _)| name).collect();
    names.sort_by_cached_key(|name| natural(name));
    spare.iter_mut().for_each(|ports| ports.retain(|port| !names.contains(&port.to_string())));
    // Where half of the hosts have more ports than the rest, as one of two hosts may, the rest have lost one.
    let usual = counts.get(counts.len() / 2).copied().unwrap_or(0);
    names.extend((names.len()..usual).map(|index| format!("#{}", index + 1)));
    let mut unfilled = names.len();
    let rail = |name: String| {
        let mut example = members.iter().find_map(|member| named(member, &name));
        unfilled -= 1;
        let picks = members.iter().zip(&mut spare).map(|(member, spare)| {
            let port = named(member, &name).or_else(|| take_like(example, spare, unfilled));
            example = example.or(port);
            // A host with no port at all is tested as it is, so that the diagnosis says what it lacks.
            let bare = member.host_ports.is_some() && ports(member).is_empty();
            port.map(|port| pick(port, filter.pick.gid_index)).or(bare.then(|| filter.pick.clone()))
        });
        let picks: Vec<_> = picks.collect();
        let mut ports = picks
            .iter()
            .flatten()
            .filter_map(|pick| Some(format!("{}/{}", pick.device.as_ref()?, pick.port?)));
        // A rail that was filled in order takes its ports' name, if they all have the same.
        let shared = ports.next().filter(|first| name.starts_with('#') && ports.all(|port| port == *first));
        let name = shared.unwrap_or(name);
        (if filter.is_soft() { SOFT.into() } else { name }, picks)
    };
    names.into_iter().map(rail).collect()
}

/// Takes the one of a host's `spare` ports that goes with another host's `example`. A port of another link
/// layer is taken only if the `later_rails` leave it over, so that its test says what is wrong.
fn take_like<'a>(
    example: Option<&UsablePort>,
    spare: &mut Vec<&'a UsablePort>,
    later_rails: usize,
) -> Option<&'a UsablePort> {
    let neighbour = example.and_then(|example| counterpart(example, spare));
    let fits = |port: &&UsablePort| match neighbour {
        Some(neighbour) => std::ptr::eq(*port, neighbour),
        None => example.is_none_or(|example| example.link_layer == port.link_layer),
    };
    let place = spare.iter().position(fits).or((spare.len() > later_rails).then_some(0))?;
    Some(spare.remove(place))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::tests::member;

    /// Each host is its devices, with `!` before one that is down.
    fn rails(hosts: &[&str], filter: &RailFilter) -> Vec<String> {
        let members: Vec<_> = (0..).zip(hosts).map(|(index, devices)| member(index, devices)).collect();
        let device = |pick: &Option<PortFilter>| {
            pick.as_ref().and_then(|pick| pick.device.as_ref()).map_or("-".into(), Name::to_string)
        };
        find(&members, filter)
            .iter()
            .map(|rail| rail.picks.iter().map(device).collect::<Vec<_>>().join(" "))
            .collect()
    }

    #[test]
    fn rails_follow_names_and_then_order() {
        let any = RailFilter::default();
        assert_eq!(rails(&["a b", "a b", "b", "!a b"], &any), ["a a - a", "b b b b"]);
        assert_eq!(rails(&["a b", "a b", "x2 x10"], &any), ["a a x2", "b b x10"]);
        assert_eq!(rails(&["a", "x"], &any), ["a x"]);
        assert_eq!(rails(&["x0 x1", "a c", "a d"], &any), ["x0 a a", "x1 c d"]);
        assert_eq!(rails(&["a b", "b"], &any), ["b b", "a -"]);
        assert_eq!(rails(&["a b", "a !b"], &any), ["a a", "b b"]);
        assert_eq!(rails(&["a !b", "a !b", "a b"], &any), ["a a a"]);
    }

    #[test]
    fn ports_of_other_names_join_the_rails_of_their_kind() {
        let mut members: Vec<_> =
            (0..).zip(["a b c", "a b c", "ib1 ib2 roce"]).map(|(n, devices)| member(n, devices)).collect();
        let ports = members.iter_mut().flat_map(|member| &mut member.host_ports.as_mut().unwrap().ports);
        ports
            .filter(|port| !["b", "roce"].contains(&port.device.as_str()))
            .for_each(|port| port.link_layer = rdmakit_verbs::LinkLayer::Infiniband);
        let of_odd_host = |rail: &Rail| rail.port(&members, 2).unwrap().device.to_string();
        let found: Vec<_> = find(&members, &RailFilter::default()).iter().map(of_odd_host).collect();
        assert_eq!(found, ["ib1", "roce", "ib2"]);
    }

    #[test]
    fn a_management_device_is_on_a_rail_only_if_it_is_named() {
        let mut members: Vec<_> = (0..3).map(|index| member(index, "a b")).collect();
        let mut rails_after_marking = |member: usize, filter: &RailFilter| {
            members[member].host_ports.as_mut().unwrap().ports[0].management = true;
            let on_rail = |rail: &Rail| format!("{} {}", rail.name, rail.picks.iter().flatten().count());
            find(&members, filter).iter().map(on_rail).collect::<Vec<_>>()
        };
        assert_eq!(rails_after_marking(0, &RailFilter::default()), ["a/1 2", "b/1 3"]);
        assert_eq!(rails_after_marking(1, &RailFilter::default()), ["b/1 3"]);
        let pick = PortFilter { device: Some(Name::new("a")), ..PortFilter::default() };
        assert_eq!(rails_after_marking(2, &RailFilter { pick, ..RailFilter::default() }), ["a/1 3"]);
    }

    #[test]
    fn a_subnet_is_a_rail_of_the_ports_that_are_in_it() {
        let filter = RailFilter { subnets: vec![("10.1.0.0".parse().unwrap(), 16)], ..RailFilter::default() };
        assert_eq!(rails(&["a b", "b", "a"], &filter), ["b b -"]);
    }
}
