//! What is observed about RoCE v2 flows: the packets of a probe, the routers on the way, and the IP headers
//! as they arrive. A flow is the packets that one host sends under one flow label.

use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

/// The most flows that one round probes at once.
pub const FLOWS_PER_ROUND: usize = 64;
/// The most flows that one end traces at once. Each takes a socket.
pub const MOST_TRACED: usize = 256;
/// The longest route that is traced.
pub const MOST_HOPS: u8 = 16;

/// Flow labels from the `start`th on, each with a UDP source port of its own.
///
/// The stride is odd, and divides the 16384 ports in the golden ratio. So any run of labels is spread evenly
/// in its low bits and in its high bits, whichever of them a switch's hash favours.
pub fn labels(start: u32) -> impl Iterator<Item = u32> {
    (0..1 << 14).map(move |step| start.wrapping_add(step).wrapping_mul(10_125) & 0x3fff).filter(|&n| n != 0)
}

/// What one end sends in a round of probes. Each flow's first packet is small, and the rest have `size`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FlowLoad {
    /// This end's label on each queue pair.
    pub labels: Vec<u32>,
    /// The most packets on each flow. With 0 the end only acknowledges.
    pub packets: u32,
    pub size: u32,
    /// After this long, a flow that has sent two packets sends no more.
    pub time: Duration,
    /// How long a silence shows that what is outstanding has been lost.
    pub patience: Duration,
    /// Send one packet at a time, so that no round trip includes a wait behind another flow.
    pub one_by_one: bool,
}

/// One try of one flow. Nothing is sent twice, so a try ends with its first loss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FlowTry {
    /// 0 if the flow could not be tried, as when the soft device finds its UDP port taken.
    pub sent: u32,
    /// As the receiver's memory shows, so a lost acknowledgement does not count against the flow.
    pub arrived: u32,
    pub acknowledged: u32,
    /// The shortest time from a packet to its acknowledgement.
    pub round_trip_us: Option<f32>,
}

impl FlowTry {
    pub fn lost_one(&self) -> bool {
        self.arrived < self.sent
    }
}

/// The IP header of a probe, as it arrived.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArrivedHeader {
    pub traffic_class: u8,
    /// How many routers lowered its time to live.
    pub routers: u8,
    /// Whether the probe was a RoCE datagram, and not plain UDP to another port.
    pub is_roce: bool,
}

/// A flow to trace.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TracedFlow {
    pub label: u32,
    pub is_bad: bool,
    /// Whether any of its packets arrive, and so pass every router.
    pub arrives: bool,
}

/// What one end is to trace. Routers answer only a few probes a second, so the flows come by priority.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TracePlan {
    pub flows: Vec<TracedFlow>,
    pub traffic_class: u8,
    /// How many routers there are, if that is known. No probe then reaches the peer's adapter.
    pub routers: Option<u8>,
    pub time: Duration,
}

/// The routers that a flow crosses, nearest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Route {
    /// `None` for a router that did not answer.
    pub hops: Vec<Option<IpAddr>>,
    /// The distances, from 1, whose hop is taken from other flows. See [`assume_only_router`].
    pub assumed: Vec<u8>,
}

/// Fills in the hop at `index` of the routes that lack it, if only one router has answered there.
///
/// A leaf switch is on every flow's route, and limits its answers, so asking it for each flow would take a
/// minute. Good and bad flows may part at that very distance, so each kind needs witnesses of its own.
pub fn assume_only_router(routes: &mut [(TracedFlow, Route)], index: usize) {
    let answered = |route: &Route| route.hops.get(index).copied().flatten();
    let routers: BTreeSet<_> = routes.iter().filter_map(|(_, route)| answered(route)).collect();
    let witnesses = [false, true].map(|is_bad| {
        routes.iter().filter(|(flow, route)| flow.is_bad == is_bad && answered(route).is_some()).count()
    });
    for (flow, route) in routes.iter_mut().filter(|_| routers.len() == 1) {
        let Some((hop @ None, further)) = route.hops.get_mut(index..).and_then(<[_]>::split_first_mut) else {
            continue;
        };
        let gets_there = flow.arrives || index == 0 || further.iter().any(Option::is_some);
        if gets_there && witnesses[usize::from(flow.is_bad)] >= 2 {
            *hop = routers.first().copied();
            route.assumed.push(index as u8 + 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rdmakit_verbs::udp_source_port;

    #[test]
    fn any_64_labels_cover_the_low_and_the_high_bits_of_the_port() {
        assert_eq!([5, 74_565].map(udp_source_port), [0xc005, 0xe341]);
        for start in [0, 1, 16_380, 77_777, u32::MAX - 9] {
            let ports = || labels(start).take(64).map(udp_source_port);
            assert_eq!(ports().map(|port| port % 8).collect::<BTreeSet<_>>().len(), 8);
            assert_eq!(ports().map(|port| port >> 10).collect::<BTreeSet<_>>().len(), 16);
            assert_eq!(labels(start).map(udp_source_port).collect::<BTreeSet<_>>().len(), 16_383);
        }
    }

    #[test]
    fn a_router_that_only_good_flows_cross_is_not_assumed_for_bad_ones() {
        let router = Some(IpAddr::from([10, 0, 0, 1]));
        let mut routes =
            [(false, router), (false, router), (false, None), (true, None)].map(|(is_bad, hop)| {
                (
                    TracedFlow { label: 1, is_bad, arrives: true },
                    Route { hops: vec![hop], assumed: Vec::new() },
                )
            });
        assume_only_router(&mut routes, 0);
        assert_eq!(routes[2].1, Route { hops: vec![router], assumed: vec![1] });
        assert_eq!(routes[3].1.hops, [None]);
    }
}
