//! Traces flows hop by hop. A UDP packet with a flow's addresses and ports hashes as the flow does, and with
//! a short time to live it makes a router on the flow's route answer.
//!
//! Routers limit those answers: Linux gives six at once, and then one a second. So silence is asked again in
//! later rounds, and proves nothing.

use super::Address;
use super::adapter::Adapter;
use super::udp::ProbeSocket;
use crate::interrupt;
use crate::model::flows::{MOST_HOPS, MOST_TRACED, Route, TracePlan, TracedFlow, assume_only_router};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{ControlMessageOwned, MsgFlags};
use rdmakit_verbs::ROCE_V2_PORT;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

/// How long the routers at one distance have to answer. A switch answers from its control processor.
const ANSWER_TIME: Duration = Duration::from_millis(150);
const ROUND: Duration = Duration::from_millis(1050);
/// Tracing ends after this many rounds in a row with no new answer.
const QUIET_ROUNDS: u32 = 2;
const LONGEST: Duration = Duration::from_secs(30);

struct Tracer {
    to: SocketAddr,
    /// For each route, its socket, unless another program has the port.
    sockets: Vec<Option<ProbeSocket>>,
    routes: Vec<(TracedFlow, Route)>,
    /// How many routers there are at most.
    depth: usize,
}

/// The route of each of the plan's flows from `adapter` to `peer`, or `None` for one that cannot be traced.
pub fn trace(adapter: &Adapter, peer: &Address, plan: &TracePlan) -> Vec<Option<Route>> {
    let flows = || plan.flows.iter().take(MOST_TRACED);
    let depth = plan.routers.unwrap_or(MOST_HOPS).min(MOST_HOPS).into();
    let mut tracer = Tracer {
        to: SocketAddr::new(peer.gid.ip(), peer.soft.map_or(ROCE_V2_PORT, |soft| soft.udp_port)),
        sockets: flows()
            .map(|flow| ProbeSocket::open(adapter, Some(flow.label), plan.traffic_class).ok())
            .collect(),
        routes: flows().map(|&flow| (flow, Route { hops: vec![None; depth], assumed: Vec::new() })).collect(),
        depth,
    };
    let deadline = Instant::now() + plan.time.min(LONGEST);
    let mut quiet_rounds = 0;
    for round in 0.. {
        let next_round = Instant::now() + ROUND;
        let answers =
            if round == 0 { tracer.first_round(plan.routers.is_none()) } else { tracer.later_round() };
        quiet_rounds = if answers == 0 { quiet_rounds + 1 } else { 0 };
        let is_whole = (0..tracer.depth).all(|index| tracer.unanswered(index).is_empty());
        if is_whole || quiet_rounds == QUIET_ROUNDS || next_round > deadline || interrupt::requested() {
            break;
        }
        std::thread::sleep(next_round.saturating_duration_since(Instant::now()));
    }
    let Tracer { sockets, routes, depth, .. } = tracer;
    let finish = |(socket, (_, mut route)): (Option<_>, (_, Route))| {
        route.hops.truncate(depth);
        socket.map(|_| route)
    };
    sockets.into_iter().zip(routes).map(finish).collect()
}

impl Tracer {
    /// With `find_depth`, the route is taken to end where two distances in a row are silent.
    fn first_round(&mut self, find_depth: bool) -> usize {
        let (mut answers, mut furthest) = (0, 0);
        for index in 0..self.depth {
            if index >= self.depth || find_depth && index >= furthest + 2 {
                break;
            }
            let new = self.ask(index);
            (answers, furthest) = (answers + new, if new > 0 { index + 1 } else { furthest });
        }
        if find_depth {
            self.depth = self.depth.min(furthest);
        }
        answers
    }

    fn later_round(&mut self) -> usize {
        let ask = |index| {
            let new = self.ask(index);
            // A router that answers only when it is asked again is limiting its answers.
            if new > 0 {
                assume_only_router(&mut self.routes, index);
            }
            new
        };
        (0..MOST_HOPS.into()).map(ask).sum()
    }

    fn unanswered(&self, index: usize) -> Vec<usize> {
        let is_open =
            |&flow: &usize| self.sockets[flow].is_some() && self.routes[flow].1.hops[index].is_none();
        (0..self.routes.len()).filter(|_| index < self.depth).filter(is_open).collect()
    }

    /// Probes the flows whose hop at `index` is unknown, and returns how many were answered.
    fn ask(&mut self, index: usize) -> usize {
        let asked = self.unanswered(index);
        for socket in asked.iter().filter_map(|&flow| self.sockets[flow].as_ref()) {
            // A late answer to another distance may not say which that was, so it must go first.
            while socket.receive(MsgFlags::MSG_ERRQUEUE).is_some() {}
            // A probe that cannot be sent leaves its hop unknown.
            let _ = socket.send(self.to, index as u8 + 1, &[index as u8; 4]);
        }
        let (deadline, mut waiting) = (Instant::now() + ANSWER_TIME, asked.clone());
        while !waiting.is_empty() && Instant::now() < deadline {
            let sockets = waiting.iter().filter_map(|&flow| self.sockets[flow].as_ref());
            let mut fds: Vec<_> =
                sockets.map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLERR)).collect();
            // The result is not needed, since the reads below do not block.
            let _ = poll(&mut fds, 10u8);
            waiting.retain(|&flow| {
                let Some(router) = self.sockets[flow].as_ref().and_then(|socket| answer(socket, index))
                else {
                    return true;
                };
                match router == self.to.ip() {
                    true => self.depth = self.depth.min(index),
                    false => self.routes[flow].1.hops[index] = Some(router),
                }
                false
            });
        }
        asked.len() - waiting.len()
    }
}

/// Who has reported that the probe for the hop at `index` ran out of time to live, or reached a closed port.
fn answer(socket: &ProbeSocket, index: usize) -> Option<IpAddr> {
    let error = socket.receive(MsgFlags::MSG_ERRQUEUE)?;
    // A router need not quote the payload.
    if error.payload.first().is_some_and(|&quoted| usize::from(quoted) != index) {
        return None;
    }
    error.control.iter().find_map(|message| match message {
        ControlMessageOwned::Ipv4RecvErr(error, Some(from))
            if error.ee_origin == libc::SO_EE_ORIGIN_ICMP
                && matches!((error.ee_type, error.ee_code), (11, 0) | (3, 3)) =>
        {
            Some(Ipv4Addr::from(from.sin_addr.s_addr.to_ne_bytes()).into())
        }
        ControlMessageOwned::Ipv6RecvErr(error, Some(from))
            if error.ee_origin == libc::SO_EE_ORIGIN_ICMP6
                && matches!((error.ee_type, error.ee_code), (3, 0) | (1, 4)) =>
        {
            Some(from.sin6_addr.s6_addr.into())
        }
        _ => None,
    })
}
