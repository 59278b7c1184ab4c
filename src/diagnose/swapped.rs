//! Tells from the evidence about several dead rails whether their cables are swapped.

use super::kinds::RAILS_SWAPPED;
use super::rails::are_of_one_kind;
use crate::host::inventory::UsablePort;
use crate::host::net::same_subnet;
use crate::model::{Finding, Host, Pair, Severity, Side};
use crate::path::rails::{Pairing, Rail};
use crate::path::{End, Path};

/// What is known of how the rails that pass nothing are wired. Rails are given by their places in `dead`.
#[derive(Default)]
pub struct Wiring {
    pub dead: Vec<Path>,
    /// For each host and rail: the rail on whose interface that rail's network was found.
    pub leads_to: Pair<Vec<Option<usize>>>,
    /// For each rail's port here and each rail's port on the peer: whether they reach each other without a
    /// router.
    pub reaches: Vec<Vec<bool>>,
}

/// The rails that `next` leads through, from `start` back to it. A fault on one rail makes no such ring.
fn ring(start: usize, next: impl Fn(usize) -> Option<usize>) -> Option<Vec<usize>> {
    let mut ring = vec![start];
    loop {
        match next(ring[ring.len() - 1])? {
            place if place == start => return (ring.len() > 1).then_some(ring),
            place if ring.contains(&place) => return None,
            place => ring.push(place),
        }
    }
}

fn ports_of(wiring: &Wiring, ring: &[usize], host: Host) -> String {
    let mut names: Vec<_> =
        ring.iter().map(|&place| wiring.dead[place].ends[host].port.to_string()).collect();
    names.sort();
    names.join(" and ")
}

/// The finding for the rail of `path`, if its cable is one of several that are swapped.
pub fn cables(wiring: &Wiring, path: &Path) -> Option<Finding> {
    let is_own = |dead: &Path| dead.ends.local.port.to_string() == path.ends.local.port.to_string();
    let own = wiring.dead.iter().position(is_own)?;
    let on_one_host = [Host::Remote, Host::Local].into_iter().find_map(|host| on_host(wiring, own, host));
    Some(path.set_subject(on_one_host.or_else(|| on_either_host(wiring, own))?))
}

fn on_host(wiring: &Wiring, own: usize, host: Host) -> Option<Finding> {
    let end = |place: usize| wiring.dead.get(place).map(|path| &path.ends[host]);
    // Within one subnet any port may answer ARP for another, however it is cabled.
    let is_apart = |a: &End, b: &End| {
        a.gid.prefix_len.is_some_and(|len| !same_subnet(a.gid.gid.ip(), b.gid.gid.ip(), len))
    };
    let next = |place: usize| {
        let other = (*wiring.leads_to[host].get(place)?)?;
        is_apart(end(place)?, end(other)?).then_some(other)
    };
    let ring = ring(own, next)?;
    let (name, ports) = (&end(own)?.host, ports_of(wiring, &ring, host));
    let line = |&place: &usize| {
        let (meant, found) = (end(place)?, end(next(place)?)?);
        let (address, interface) = (meant.gid.gid.ip(), meant.interface());
        Some(format!("the network of {address} on {interface} answers on {}", found.interface()))
    };
    let finding = RAILS_SWAPPED
        .error(
            host,
            format!("{} on {name} is cabled to another rail's network: {ports} are swapped", end(own)?.port),
        )
        .all_evidence(ring.iter().filter_map(line))
        .fix(format!(
            "on {name}: exchange the cables of {ports}, which interrupts any traffic on them; if the cables \
             are right, the two interfaces' addresses or their switch ports' VLANs are swapped"
        ));
    Some(finding)
}

/// On a plain segment, cables that are crossed at either host look the same.
fn on_either_host(wiring: &Wiring, own: usize) -> Option<Finding> {
    let next = |place: usize| {
        let mut reached = wiring.reaches.get(place)?.iter().enumerate().filter(|(_, reaches)| **reaches);
        reached.next().filter(|_| reached.next().is_none()).map(|(other, _)| other)
    };
    let ring = ring(own, next)?;
    let Pair { local, remote } = wiring.dead[own].ends.map(|end| &end.host);
    let line = |&place: &usize| {
        let (from, to) = (&wiring.dead[place].ends.local, &wiring.dead.get(next(place)?)?.ends.remote);
        Some(format!("{local} {} reaches {remote} {}, and not its counterpart", from.port, to.port))
    };
    let (port, ports) = (&wiring.dead[own].ends.local.port, ports_of(wiring, &ring, Host::Local));
    let summary = format!("{port} is cabled to another rail: {ports} are swapped on {local} or on {remote}");
    let finding =
        RAILS_SWAPPED.error(Side::Both, summary).all_evidence(ring.iter().filter_map(line)).fix(format!(
            "check {local} and {remote} each against a third host; on the one that fails, exchange the \
             cables of {ports}, which interrupts any traffic on them"
        ));
    Some(finding)
}

/// The peer's port that has the name of `rail`'s port here, if both hosts give like ports the same names, but
/// on different networks.
pub fn namesake<'a>(rail: &Rail, all: &'a [Rail]) -> Option<&'a UsablePort> {
    let own = all.iter().position(|other| other.is(rail))?;
    let ends = |place: usize| all[place].ends().filter(|_| all[place].pairing == Pairing::Network);
    let next = |place: usize| {
        let from = ends(place)?;
        let has_name = |to: Pair<&UsablePort>| {
            to.remote.to_string() == from.local.to_string() && are_of_one_kind(&from, &to)
        };
        (0..all.len()).find(|&other| ends(other).is_some_and(has_name))
    };
    Some(ends(ring(own, next)?[1])?.remote)
}

/// The finding for such a rail, on `path`. `namesakes_pass` says that the two ports of one name reach each
/// other all the same.
pub fn names(path: &Path, namesakes_pass: bool) -> Finding {
    let Pair { local, remote } = &path.ends;
    let (severity, outcome) = match namesakes_pass {
        true => (Severity::Warning, "sends across rails"),
        false => (Severity::Error, "fails"),
    };
    let summary = format!(
        "{} on {} is on the network of {} on {}, so a job that pairs ports by name or order {outcome}",
        local.port, local.host, remote.port, remote.host
    );
    RAILS_SWAPPED.at(severity, Side::Both, summary).evidence(path.to_string()).fix(
        "compare `rdmakit devices` on both hosts with a third; on the one that differs, exchange the cables \
         and their addresses, or rename the devices, either of which interrupts their traffic",
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::path::fixtures::{best, roce, view};
    use crate::path::rails::between;

    fn path(rail: u8, subnet: u8) -> Path {
        let host = |name, own: u8| {
            let address = format!("10.{subnet}.{own}.{}", rail + 1);
            view(name, "192.0.2.1", vec![roce(&format!("r{rail}"), own, &[&address])])
        };
        best(&Pair { local: host("a", 1), remote: host("b", 2) })
    }

    fn blamed(wiring: &Wiring) -> Vec<Option<Side>> {
        wiring.dead.iter().map(|path| cables(wiring, path).map(|finding| finding.side)).collect()
    }

    #[test]
    fn only_networks_that_have_changed_places_are_a_swap() {
        let wiring = |subnets: [u8; 3], remote: [Option<usize>; 3]| Wiring {
            dead: (0..).zip(subnets).map(|(rail, subnet)| path(rail, subnet)).collect(),
            leads_to: Pair { local: Vec::new(), remote: remote.into() },
            ..Wiring::default()
        };
        let on_b = Some(Side::Remote);
        assert_eq!(blamed(&wiring([0, 1, 2], [Some(2), Some(1), Some(0)])), [on_b, None, on_b]);
        assert_eq!(blamed(&wiring([0, 1, 2], [Some(1), Some(2), Some(0)])), [on_b; 3]);
        assert_eq!(blamed(&wiring([0, 1, 2], [Some(1), Some(1), Some(99)])), [None; 3]);
        assert_eq!(blamed(&wiring([0, 0, 0], [Some(1), Some(0), None])), [None; 3]);
    }

    #[test]
    fn ports_that_reach_several_others_are_not_swapped() {
        let wiring = |reaches: [[bool; 2]; 2]| Wiring {
            dead: vec![path(0, 0), path(1, 1)],
            reaches: reaches.map(Vec::from).into(),
            ..Wiring::default()
        };
        assert_eq!(blamed(&wiring([[false, true], [true, false]])), [Some(Side::Both); 2]);
        assert_eq!(blamed(&wiring([[true, true], [true, true]])), [None; 2]);
        assert_eq!(blamed(&wiring([[false, true], [false, false]])), [None; 2]);
    }

    #[test]
    fn names_are_crossed_only_if_both_hosts_have_the_same_ones() {
        let crossed = |theirs: [&str; 3]| {
            let ports = Pair { local: ["a", "b", "c"], remote: theirs }.map(|names| {
                let port = |(subnet, name): (u8, &&str)| roce(name, 1, &[&format!("10.0.{subnet}.1")]);
                (0..).zip(names).map(port).collect::<Vec<_>>()
            });
            let all = between(&ports.map(|ports| ports.iter().collect()));
            all.iter().filter(|rail| namesake(rail, &all).is_some()).map(Rail::name).collect::<String>()
        };
        assert_eq!([["c", "b", "a"], ["b", "c", "d"], ["a", "b", "c"]].map(crossed), ["ac", "", ""]);
    }
}
