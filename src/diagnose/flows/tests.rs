//! Tests of the rules for flows, on made-up probes across two leaves and several spines.

use super::*;
use crate::path::fixtures::{best, two_roce_hosts};
use std::net::IpAddr;

const PACKETS: u32 = 128;

/// 64 flows of five tries. `passes(flow, round, packet)` says whether a packet arrives.
fn judged(mut passes: impl FnMut(u32, u32, u32) -> bool) -> OneWay {
    let mut flow = |label| {
        let mut tried = |round| {
            let arrived = (0..PACKETS).take_while(|&packet| passes(label, round, packet)).count() as u32;
            FlowTry { sent: PACKETS.min(arrived + 1), arrived, acknowledged: arrived, round_trip_us: None }
        };
        Flow { label, tries: (0..5).map(&mut tried).collect(), ..Flow::default() }
    };
    let mut way = OneWay { flows: (1..=64).map(&mut flow).collect(), ..OneWay::default() };
    way.judge();
    way
}

/// Dice that give the same throws each time, and come up true in this share of them.
fn dice(mut state: u64) -> impl FnMut(f64) -> bool {
    move |share| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        ((state >> 32) as f64) < share * f64::from(u32::MAX)
    }
}

fn in_state(way: &OneWay, state: FlowState) -> Vec<u32> {
    way.flows.iter().filter(|flow| flow.state == state).map(|flow| flow.label).collect()
}

fn on_spine_5() -> Vec<u32> {
    (5..=64).step_by(8).collect()
}

fn router(last: u32) -> Option<IpAddr> {
    Some([10, 0, 0, last as u8].into())
}

fn traced(mut way: OneWay, hops: impl Fn(u32, bool) -> Vec<Option<IpAddr>>) -> OneWay {
    for flow in &mut way.flows {
        flow.route = Some(Route { hops: hops(flow.label, flow.is_bad()), assumed: Vec::new() });
    }
    way
}

fn suspects(way: &OneWay) -> Vec<(Option<IpAddr>, bool)> {
    hops::suspects(way).iter().map(|hop| (hop.address, hop.is_tied)).collect()
}

#[test]
fn a_spine_that_is_dead_narrow_or_lossy_shows_on_its_flows_alone() {
    assert_eq!(in_state(&judged(|flow, _, _| flow % 8 != 5), FlowState::Dead), on_spine_5());
    assert_eq!(
        in_state(&judged(|flow, _, packet| flow % 8 != 5 || packet == 0), FlowState::MtuLimited),
        on_spine_5()
    );
    for seed in 0..20 {
        let mut lost = dice(seed);
        let way = judged(|flow, _, _| flow % 8 != 5 || !lost(0.02));
        assert!(in_state(&way, FlowState::Lossy) == on_spine_5() && !way.loses_evenly && !way.ignores_labels);
    }
}

#[test]
fn loss_on_every_flow_singles_none_out_and_an_outage_is_no_finding() {
    for (seed, share) in (0..20).flat_map(|seed| [0.001, 0.02, 0.4].map(|share| (seed, share))) {
        let mut lost = dice(seed);
        let way = judged(|_, _, _| !lost(share));
        assert!(
            way.loses_evenly && !way.ignores_labels && in_state(&way, FlowState::Dead).is_empty(),
            "{share}"
        );
    }
    let way = judged(|_, round, _| round > 1);
    assert!(way.bad().count() == 0 && !way.loses_evenly && !way.ignores_labels);
}

#[test]
fn dead_flows_that_do_not_follow_the_label_get_no_ports() {
    let mut dead = dice(1);
    let local = judged(|_, _, packet| packet > 0 || !dead(0.125));
    let (path, sweep) = (best(&two_roce_hosts()), Sweep { local, remote: judged(|_, _, _| true) });
    let found = findings::of_some_flows(&path, &sweep, None);
    assert!(found.len() == 1 && found[0].kind.id == "some-flows-dropped", "{found:?}");
    assert!(found[0].evidence[0].contains("ports are unknown"), "{found:?}");
    assert_eq!(findings::labels_ignored(&path, &sweep).len(), 1);
}

#[test]
fn the_spine_is_named_and_not_the_leaf_that_all_flows_cross() {
    for dead in [&[5][..], &[2, 5], &[0, 1, 2, 3, 4, 5]] {
        let way = judged(|flow, _, _| !dead.contains(&(flow % 8)));
        let way = traced(way, |flow, bad| vec![router(100), router(flow % 8), router(200).filter(|_| !bad)]);
        assert_eq!(suspects(&way), dead.iter().map(|&spine| (router(spine), false)).collect::<Vec<_>>());
    }
}

#[test]
fn routers_that_limit_their_answers_change_nothing() {
    let way = traced(judged(|flow, _, _| flow % 8 != 5), |flow, bad| {
        vec![router(100).filter(|_| bad || flow < 3), router(flow % 8).filter(|_| flow < 25), None]
    });
    assert_eq!(suspects(&way), [(router(5), false)]);
}

#[test]
fn ties_are_ties_and_a_silent_hop_is_unknown() {
    let way = || judged(|flow, _, _| flow % 8 != 5);
    let tied = traced(way(), |flow, _| vec![router(100), router(flow % 8), router(50 + flow % 8)]);
    assert_eq!(suspects(&tied), [(router(5), true), (router(55), true)]);
    let limited =
        traced(way(), |flow, _| vec![router(flow % 8).filter(|_| flow < 40), router(50 + flow % 8)]);
    assert_eq!(suspects(&limited), [(router(5), true), (router(55), true)]);
    let silent = traced(way(), |flow, bad| vec![router(100), router(flow % 8).filter(|_| !bad), None]);
    assert_eq!(suspects(&silent), [(None, false)]);
    let sweep = Sweep { local: judged(|_, _, _| true), remote: silent };
    let found = &findings::of_some_flows(&best(&two_roce_hosts()), &sweep, None)[0];
    let summary = "8 of 64 flows from node2 to node1 never arrive; all of them, and no others, cross an \
                   unknown hop after 10.0.0.100";
    assert!(
        found.summary == summary && found.evidence[0].starts_with("UDP source ports 49157, 49165,"),
        "{found:?}"
    );
}

#[test]
fn no_spine_is_named_for_flows_that_fail_across_all_of_them() {
    let across = traced(judged(|flow, _, _| flow % 7 != 0), |flow, _| {
        vec![router(100), router(flow % 8), router(200)]
    });
    assert_eq!(suspects(&across), [(router(100), true), (router(200), true)]);
    let one_each = traced(judged(|flow, _, _| flow > 2), |flow, _| vec![router(100), router(flow)]);
    assert_eq!(suspects(&one_each), []);
}
