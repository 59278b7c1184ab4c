//! Records a sweep of flows in a run, and gives its flows and hops as rows of plain text for the terminal,
//! the HTML page and CSV to lay out.

use super::tables::json_name;
use super::{Report, terminal};
use crate::diagnose::flows::{Flow, FlowState, OneWay, Sweep, direction, hops, loss};
use crate::model::run::{FlowRecord, Run, SuspectRecord};
use crate::model::{Direction, Host, Verdict};
use crate::units::figure;
use rdmakit_verbs::udp_source_port;
use std::collections::BTreeMap;
use std::net::IpAddr;

impl Report {
    /// Reports `check`'s sweep, in one line.
    pub fn flows(&mut self, sweep: &Sweep) {
        self.record_flows(sweep);
        let line = terminal::flows::step(&self.run);
        self.show(|| line);
    }

    /// Reports the sweep of `paths`, with every flow and hop.
    pub fn paths(&mut self, sweep: &Sweep) {
        self.record_flows(sweep);
        self.run.suspects.get_or_insert_default();
        let tables = terminal::flows::tables(&self.run);
        self.show(|| tables);
    }

    fn record_flows(&mut self, sweep: &Sweep) {
        let mut suspects = Vec::new();
        for (from, way) in sweep.each() {
            let mut flows: Vec<_> = way.flows.iter().collect();
            flows.sort_by_key(|flow| udp_source_port(flow.label));
            self.run.flows.extend(flows.into_iter().map(|flow| record(from, way, flow)));
            suspects.extend(hops::suspects(way).into_iter().map(|hop| (from, hop)));
        }
        suspects.sort_by(|a, b| b.1.rank.total_cmp(&a.1.rank));
        for (from, hop) in suspects.into_iter().filter(|(_, hop)| hop.address.is_some()) {
            self.run.suspects.get_or_insert_default().push(SuspectRecord {
                hop: hop.address,
                direction: Some(direction(from)),
                distance: Some(hop.distance),
                failed: Some(hop.failed.len()),
                flows: Some(hop.flows.len()),
                tied: Some(hop.is_tied),
                ..SuspectRecord::default()
            });
        }
    }
}

fn record(from: Host, way: &OneWay, flow: &Flow) -> FlowRecord {
    let route = flow.route.clone().unwrap_or_default();
    FlowRecord {
        label: Some(flow.label),
        udp_port: Some((!way.ignores_labels).then(|| udp_source_port(flow.label))),
        direction: Some(direction(from)),
        verdict: Some(match flow.state {
            FlowState::Good => Verdict::Pass,
            FlowState::Slow => Verdict::Warn,
            FlowState::Lossy if way.loses_evenly => Verdict::Warn,
            _ => Verdict::Fail,
        }),
        state: Some(json_name(flow.state)),
        sent: Some(flow.sent()),
        lost: Some(flow.lost() as u64),
        loss: Some(loss([flow])),
        round_trip_us: flow.round_trip_us.map(|us| (f64::from(us) * 1e3).round() / 1e3),
        gbps: flow.gbps,
        hops: Some(route.hops),
        assumed_hops: Some(route.assumed).filter(|assumed| !assumed.is_empty()),
        ..FlowRecord::default()
    }
}

pub(super) fn passes(flow: &FlowRecord) -> bool {
    flow.verdict == Some(Verdict::Pass)
}

/// How many flows pass in the direction that does worse, and how many were probed in it.
pub(super) fn passing(flows: &[FlowRecord]) -> Option<(usize, usize)> {
    let count = |direction| {
        let flows = flows.iter().filter(|flow| flow.direction == Some(direction));
        (flows.clone().filter(|flow| passes(flow)).count(), flows.count())
    };
    [Direction::Forward, Direction::Reverse].map(count).into_iter().filter(|&(_, all)| all > 0).min()
}

/// The flows of one direction of one rail.
pub(super) struct Group<'a> {
    /// Such as `node1 -> node2`.
    pub(super) title: String,
    pub(super) flows: Vec<&'a FlowRecord>,
    suspects: Vec<&'a SuspectRecord>,
}

/// A router at some distance, or with no address all those there that did not answer.
pub(super) struct HopCount {
    pub(super) distance: usize,
    pub(super) address: Option<IpAddr>,
    pub(super) failed: usize,
    pub(super) flows: usize,
    /// `suspect`, `suspect, tied` or nothing.
    pub(super) remark: &'static str,
}

pub(super) fn groups(run: &Run) -> Vec<Group<'_>> {
    let ends = run.path.as_ref().map(|path| [&path.local, &path.remote]);
    let name = |end: usize| {
        ends.and_then(|ends| ends[end].as_ref()?.host.as_ref())
            .map_or(["here", "peer"][end], |name| name.as_str())
    };
    let mut groups = BTreeMap::new();
    for flow in &run.flows {
        let from = usize::from(flow.direction == Some(Direction::Reverse));
        let new = || {
            let rail = flow
                .rail
                .as_deref()
                .map(|rail| format!(" on {}", super::tables::clip(rail)))
                .unwrap_or_default();
            let is_ours =
                |suspect: &&SuspectRecord| (&suspect.rail, suspect.direction) == (&flow.rail, flow.direction);
            let suspects = run.suspects.iter().flatten().take(1024).filter(is_ours).collect();
            Group {
                title: format!("{} -> {}{rail}", name(from), name(1 - from)),
                flows: Vec::new(),
                suspects,
            }
        };
        groups.entry((&flow.rail, from)).or_insert_with(new).flows.push(flow);
    }
    groups.into_values().collect()
}

pub(super) fn route(flow: &FlowRecord) -> &[Option<IpAddr>] {
    let hops = flow.hops.as_deref().unwrap_or_default();
    &hops[..hops.len().min(crate::model::flows::MOST_HOPS.into())]
}

pub(super) fn hop_name(address: Option<IpAddr>) -> String {
    address.map_or("unknown".into(), |address| address.to_string())
}

/// A flow's route. `*` is a hop that did not answer, and one in brackets is taken from other flows.
pub(super) fn route_text(flow: &FlowRecord) -> String {
    let is_assumed = |distance| flow.assumed_hops.iter().flatten().any(|&assumed| assumed == distance);
    let hop = |(distance, hop): (u8, &Option<IpAddr>)| match hop {
        Some(address) if is_assumed(distance) => format!("({address})"),
        Some(address) => address.to_string(),
        None => "*".into(),
    };
    (1..).zip(route(flow)).map(hop).collect::<Vec<_>>().join(" ")
}

impl Group<'_> {
    /// The heading, and a row for each flow that is `wanted`.
    pub(super) fn flow_rows(&self, wanted: fn(&FlowRecord) -> bool) -> Vec<Vec<String>> {
        let row = |flow: &&FlowRecord| {
            let percent =
                |loss: f64| if loss == 0.0 { "0".into() } else { format!("{}%", figure(100.0 * loss)) };
            vec![
                json_name(flow.label),
                json_name(flow.udp_port.flatten()),
                json_name(&flow.state),
                flow.loss.map(percent).unwrap_or_default(),
                flow.round_trip_us.map(|us| format!("{} us", figure(us))).unwrap_or_default(),
                flow.gbps.map(figure).unwrap_or_default(),
                route_text(flow),
            ]
        };
        let heading =
            ["label", "UDP port", "state", "loss", "round trip", "Gb/s", "hops"].map(String::from).into();
        let mut rows: Vec<Vec<_>> =
            [heading].into_iter().chain(self.flows.iter().filter(|flow| wanted(flow)).map(row)).collect();
        for column in (0..rows[0].len()).rev() {
            if rows[1..].iter().all(|row| row[column].is_empty()) {
                rows.iter_mut().for_each(|row| drop(row.remove(column)));
            }
        }
        rows
    }

    /// Every hop, nearest first.
    pub(super) fn hops(&self) -> Vec<HopCount> {
        let mut counts = BTreeMap::<_, (usize, usize)>::new();
        for flow in &self.flows {
            for (distance, &address) in (1..).zip(reached(flow)) {
                let (failed, flows) = counts.entry((distance, address)).or_default();
                (*failed, *flows) = (*failed + usize::from(!passes(flow)), *flows + 1);
            }
        }
        let count = |((distance, address), (failed, flows))| {
            let suspect = self
                .suspects
                .iter()
                .find(|suspect| (suspect.distance, suspect.hop) == (Some(distance), address));
            let remark = suspect
                .map_or("", |suspect| if suspect.tied == Some(true) { "suspect, tied" } else { "suspect" });
            HopCount { distance, address, failed, flows, remark }
        };
        counts.into_iter().map(count).collect()
    }

    /// The heading, and the hops by the share of their flows that fail. Those that did not answer come last.
    pub(super) fn hop_rows(&self) -> Vec<Vec<String>> {
        let mut hops = self.hops();
        let rank = |hop: &HopCount| {
            (hop.remark.is_empty(), hop.address.is_none(), std::cmp::Reverse(1000 * hop.failed / hop.flows))
        };
        hops.sort_by_key(rank);
        let row = |hop: &HopCount| {
            vec![
                hop.distance.to_string(),
                hop_name(hop.address),
                format!("{} of {}", hop.failed, hop.flows),
                hop.remark.into(),
            ]
        };
        [["hop", "router", "flows that fail", ""].map(String::from).into()]
            .into_iter()
            .chain(hops.iter().map(row))
            .collect()
    }
}

/// The hops that a flow is known to reach: all for one that arrives, and else those up to its last answer.
pub(super) fn reached(flow: &FlowRecord) -> &[Option<IpAddr>] {
    let hops = route(flow);
    if arrives(flow) {
        hops
    } else {
        &hops[..hops.iter().rposition(Option::is_some).map_or(0, |last| last + 1)]
    }
}

pub(super) fn arrives(flow: &FlowRecord) -> bool {
    flow.state.as_deref() != Some("dead")
}
