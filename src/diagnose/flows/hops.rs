//! Ranks the routers of one direction by the share of their flows that fail, and picks those that explain the
//! bad flows.
//!
//! A host's own leaf is on every route, so a count of bad flows would always name it. A router that does not
//! answer takes part too, as "the unknown hop after this one", so that its neighbour is not blamed for it.

use super::{FlowState, OneWay};
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

/// A hop is at fault by itself if this share of its flows fail. Slight loss can miss a few of them.
const NEARLY_ALL: f64 = 0.75;

#[derive(Clone, Debug, PartialEq)]
pub struct Hop {
    /// From 1, for the sender's first router.
    pub distance: usize,
    /// `None` if the router does not answer.
    pub address: Option<IpAddr>,
    /// For a router that does not answer, the one before it.
    pub after: Option<IpAddr>,
    /// The bad flows that cross it, by their places in the sweep.
    pub failed: BTreeSet<usize>,
    /// All the flows that cross it.
    pub flows: BTreeSet<usize>,
    /// The share by which it ranks. Hops that are tied have the same, whichever of their answers were
    /// missed.
    pub rank: f64,
    /// Another hop explains the same flows equally well.
    pub is_tied: bool,
}

impl Hop {
    pub fn share(&self) -> f64 {
        self.failed.len() as f64 / self.flows.len() as f64
    }
}

/// Every hop of the traced flows, nearest first.
fn all(way: &OneWay) -> Vec<Hop> {
    let routes =
        || way.flows.iter().enumerate().filter_map(|(place, flow)| Some((place, flow, flow.route.as_ref()?)));
    // For each distance, the routers that answered, and whether for good flows and for bad ones.
    let mut answered = BTreeMap::<usize, BTreeMap<IpAddr, [bool; 2]>>::new();
    for (_, flow, route) in routes() {
        for (distance, address) in
            (1..).zip(&route.hops).filter_map(|(distance, hop)| Some((distance, (*hop)?)))
        {
            answered.entry(distance).or_default().entry(address).or_default()[usize::from(flow.is_bad())] =
                true;
        }
    }
    // Bad flows are traced first, so a router that limits its answers would seem to carry mostly those.
    let only_router = |distance| {
        let routers = answered.get(&distance).filter(|routers| routers.len() == 1)?;
        routers.iter().find(|(_, kinds)| **kinds == [true; 2]).map(|(address, _)| *address)
    };
    let mut hops = BTreeMap::new();
    for (place, flow, route) in routes() {
        let mut before = None;
        for (distance, hop) in (1..).zip(&route.hops) {
            let address = hop.or_else(|| only_router(distance));
            let after = before.filter(|_| address.is_none());
            if address.is_some() || after.is_some() || distance == 1 {
                let new = Hop {
                    distance,
                    address,
                    after,
                    failed: BTreeSet::new(),
                    flows: BTreeSet::new(),
                    rank: 0.0,
                    is_tied: false,
                };
                let hop = hops.entry((distance, address, after)).or_insert(new);
                hop.flows.insert(place);
                hop.failed.extend(flow.is_bad().then_some(place));
            }
            before = address;
        }
    }
    hops.into_values().collect()
}

/// `best` and the hops that the same flows cross, nearest first. The silence behind one of them is only where
/// the flows end.
fn with_ties(best: &Hop, hops: &[Hop]) -> Vec<Hop> {
    // Two routers need not have answered for the same flows, so they are compared on those that both could.
    let also_traced = |hop: &Hop, other: &Hop| {
        let known = hops.iter().filter(|known| known.distance == other.distance && known.address.is_some());
        known.flat_map(|known| known.flows.intersection(&hop.flows)).copied().collect::<BTreeSet<_>>()
    };
    let is_alike = |hop: &&Hop| match hop.address.and(best.address) {
        Some(_) if !hop.failed.is_disjoint(&best.failed) && hop.share() >= NEARLY_ALL * best.share() => {
            also_traced(hop, best) == also_traced(best, hop)
        }
        _ => hop.flows == best.flows,
    };
    let mut alike: Vec<_> = hops.iter().filter(is_alike).cloned().collect();
    let addresses: Vec<_> = alike.iter().filter_map(|hop| hop.address).collect();
    alike.retain(|hop| hop.after.is_none_or(|after| !addresses.contains(&after)));
    let is_tied = alike.len() > 1;
    alike.into_iter().map(|hop| Hop { is_tied, rank: best.share(), ..hop }).collect()
}

/// The hops that explain the bad flows, best first. There are none if the traces do not single any out.
pub fn suspects(way: &OneWay) -> Vec<Hop> {
    // Under a slight loss on all flows, it is chance which few of them count as bad.
    let is_chance = way.loses_evenly
        && way.bad().all(|flow| flow.state == FlowState::Lossy)
        && 2 * way.bad().count() < way.flows.len();
    let hops = if way.is_blocked() || is_chance { Vec::new() } else { all(way) };
    let traced = way.flows.iter().filter(|flow| flow.route.is_some()).count();
    let bad: BTreeSet<_> = hops.iter().flat_map(|hop| hop.failed.iter().copied()).collect();
    let enough = bad.len().clamp(1, 2);
    let known_at = |distance| {
        let known = hops.iter().filter(move |hop| hop.distance == distance && hop.address.is_some());
        known.flat_map(|hop| hop.failed.iter().copied())
    };
    let is_at_fault = |hop: &&Hop| hop.share() >= NEARLY_ALL && hop.flows.len() < traced;
    let (mut found, mut unexplained) = (Vec::<Hop>::new(), bad.clone());
    loop {
        let explains = |hop: &Hop| hop.failed.intersection(&unexplained).count();
        let candidates = hops.iter().filter(is_at_fault).filter(|hop| explains(hop) >= enough);
        // Once a router has been named, silence is as likely to be its limit on answers.
        let candidates = candidates.filter(|hop| hop.address.is_some() || found.is_empty());
        let Some(best) = candidates.rev().max_by_key(|hop| (hop.address.is_some(), explains(hop))) else {
            break;
        };
        unexplained.retain(|place| !best.failed.contains(place));
        found.extend(with_ties(best, &hops));
    }
    // With many routers, a few carry only bad flows by chance. Most bad flows then cross the others.
    let elsewhere = found
        .first()
        .map_or(0, |best| known_at(best.distance).filter(|place| unexplained.contains(place)).count());
    if !found.is_empty() && 3 * elsewhere <= bad.len() - unexplained.len() {
        found.sort_by(|a, b| b.rank.total_cmp(&a.rank));
        return found;
    }
    // If each bad flow has a router to itself, those are as likely as the one that they share.
    let alone = hops
        .iter()
        .filter(|hop| hop.address.is_some() && hop.failed == hop.flows && hop.flows.len() < traced);
    let alone: BTreeSet<_> = alone.flat_map(|hop| &hop.failed).collect();
    let is_shared = |hop: &&Hop| {
        let told = if hop.address.is_some() { known_at(hop.distance).count() } else { bad.len() };
        hop.failed.len() >= enough && 10 * hop.failed.len() >= 9 * told && 2 * alone.len() < bad.len()
    };
    let best = hops.iter().filter(is_shared).rev().max_by(|a, b| a.share().total_cmp(&b.share()));
    best.map_or_else(Vec::new, |best| with_ties(best, &hops))
}
