//! The probes behind a test of flows: rounds on many queue pairs, the headers as they arrive, and traces.

use super::path_choice::SMALL_PROBE;
use super::{Findings, Job};
use crate::diagnose::flows::{Flow, FlowState, OneWay, Sweep, headers};
use crate::model::flows::{self, FLOWS_PER_ROUND, FlowLoad, MOST_TRACED, TracePlan, TracedFlow};
use crate::model::{Fault, Host, Pair};
use crate::peer::RunError;
use std::time::Duration;

pub(super) const HOSTS: [Host; 2] = [Host::Local, Host::Remote];
/// How often a direction that has lost a packet is probed again.
const REPEATS: usize = 4;

impl Job {
    /// What one end sends on `labels`. A `long` load can show a loss of a few in a thousand.
    pub(super) fn flow_load(&self, labels: Vec<u32>, long: bool) -> FlowLoad {
        let slower = if self.path.is_software() { 2 } else { 1 };
        FlowLoad {
            labels,
            packets: if long { 128 } else { 32 },
            size: self.path.mtu.bytes(),
            time: Duration::from_millis(if long { 250 * slower } else { 100 }),
            patience: Duration::from_millis(100 * slower),
            one_by_one: false,
        }
    }

    /// Probes `count` of `labels` each way, and judges them. A direction that is in doubt is probed again,
    /// with the other end on one good label. With `thorough`, every direction is.
    pub(super) fn sweep(
        &mut self,
        mut labels: impl Iterator<Item = u32>,
        count: usize,
        thorough: bool,
    ) -> Result<Sweep, RunError> {
        let mut sweep = Sweep::default();
        // The soft device finds a few UDP ports taken, and other labels then stand in.
        for _ in 0..count.div_ceil(FLOWS_PER_ROUND) + 2 {
            let batch: Vec<_> =
                labels.by_ref().take(FLOWS_PER_ROUND.min(count - sweep.local.flows.len())).collect();
            if batch.is_empty() {
                break;
            }
            let load = self.flow_load(batch.clone(), false);
            let sent = self.session.probe_flows(&self.path, Pair { local: load.clone(), remote: load })?;
            (sweep.local.ignores_labels, sweep.remote.ignores_labels) =
                (sent.local.ignores_labels, sent.remote.ignores_labels);
            for (place, label) in batch.into_iter().enumerate() {
                if !sent.any(|sent| sent.tries[place].sent == 0) {
                    for from in HOSTS {
                        sweep[from].flows.push(Flow {
                            label,
                            tries: vec![sent[from].tries[place]],
                            ..Flow::default()
                        });
                    }
                }
            }
            if sweep.any(|way| !way.flows.is_empty() && way.is_blocked()) {
                break;
            }
        }
        if sweep.local.flows.is_empty() {
            let what = "the soft device could not open the flows' UDP source ports".into();
            return Err(RunError::Fault(Host::Local, Fault::Unsupported { what }));
        }
        for repeat in 0..if sweep.any(OneWay::is_blocked) { 0 } else { REPEATS } {
            for from in HOSTS {
                let way = &sweep[from];
                if thorough || way.has_lost_any() || repeat == 0 && way.has_unanswered() {
                    let load = |flows: &[Flow]| {
                        let load = self.flow_load(flows.iter().map(|flow| flow.label).collect(), true);
                        FlowLoad { time: load.time * if thorough { 4 } else { 1 }, ..load }
                    };
                    let loads = way.flows.chunks(FLOWS_PER_ROUND).map(load).collect();
                    let tries = self.send_one_way(&sweep, from, loads)?;
                    sweep[from].flows.iter_mut().zip(tries).for_each(|(flow, tried)| flow.tries.push(tried));
                }
            }
        }
        for from in HOSTS {
            self.probe_lossy_flows(&mut sweep, from)?;
            sweep[from].judge();
        }
        Ok(sweep)
    }

    /// A slow device or link gets few packets out in a round. So where a minority of the flows have lost
    /// some, they get further rounds to themselves, beside as many that have not.
    fn probe_lossy_flows(&mut self, sweep: &mut Sweep, from: Host) -> Result<(), RunError> {
        let flows = &sweep[from].flows;
        let is_in_doubt = |flow: &Flow| flow.lost() > 0 && flow.tries.iter().any(|tried| tried.arrived > 1);
        let mut places: Vec<_> = (0..flows.len()).filter(|&place| is_in_doubt(&flows[place])).collect();
        if places.is_empty()
            || 2 * places.len() > flows.len().min(FLOWS_PER_ROUND)
            || sweep.any(OneWay::is_blocked)
        {
            return Ok(());
        }
        places.extend((0..flows.len()).filter(|&place| flows[place].lost() == 0).take(places.len()));
        let load = self.flow_load(places.iter().map(|&place| flows[place].label).collect(), true);
        for _ in 0..REPEATS {
            for (&place, tried) in places.iter().zip(self.send_one_way(sweep, from, vec![load.clone()])?) {
                sweep[from].flows[place].tries.push(tried);
            }
        }
        Ok(())
    }

    /// Has `from` send each of `loads` in turn. The other end acknowledges under its best label.
    pub(super) fn send_one_way(
        &mut self,
        sweep: &Sweep,
        from: Host,
        loads: Vec<FlowLoad>,
    ) -> Result<Vec<flows::FlowTry>, RunError> {
        let (back, mut tries) = (sweep[from.other()].best_label().unwrap_or(0), Vec::new());
        for load in loads {
            let idle = FlowLoad { labels: vec![back; load.labels.len()], packets: 0, ..load.clone() };
            let mut both = Pair { local: idle.clone(), remote: idle };
            both[from] = load;
            tries.extend(&self.session.probe_flows(&self.path, both)?[from].tries);
        }
        Ok(tries)
    }

    /// The findings about DSCP and ECN, and how many routers each host's packets cross, if any probe arrived.
    pub(super) fn probe_headers(&mut self) -> Result<(Findings, Pair<Option<u8>>), Findings> {
        let class = headers::probe_class(&self.path);
        // The server sends plain UDP only to an address from which its nonce has come back.
        let proof = self.session.probe(&[(&self.path, SMALL_PROBE)]);
        let arrived = match proof.and_then(|_| self.session.probe_headers(&self.path, class)) {
            Ok(arrived) => arrived,
            Err(RunError::Fault(..)) => Pair::default(),
            Err(error) => return Err(vec![self.describe(&error)]),
        };
        if arrived.any(Vec::is_empty) && !self.path.is_one_port() && self.path.traffic_class != 0 {
            self.flows.left_out.get_or_insert_with(headers::not_seen);
        }
        let findings =
            HOSTS.into_iter().flat_map(|from| headers::judge(&self.path, from, &arrived[from])).collect();
        Ok((findings, arrived.map(|headers| headers.iter().map(|header| header.routers).max())))
    }

    /// Traces the flows of the `wanted` directions, for at most `time`.
    pub(super) fn trace(
        &mut self,
        sweep: &mut Sweep,
        wanted: Pair<bool>,
        routers: Pair<Option<u8>>,
        time: Duration,
    ) -> Result<(), RunError> {
        let order = |from: Host| match wanted[from] && !sweep[from].ignores_labels {
            true => tracing_order(&sweep[from]),
            false => Vec::new(),
        };
        let order = Pair { local: order(Host::Local), remote: order(Host::Remote) };
        let plan = |from: Host| {
            let traced = |&place: &usize| {
                let flow = &sweep[from].flows[place];
                TracedFlow {
                    label: flow.label,
                    is_bad: flow.is_bad(),
                    arrives: flow.state != FlowState::Dead,
                }
            };
            TracePlan {
                flows: order[from].iter().map(traced).collect(),
                traffic_class: self.path.traffic_class,
                routers: routers[from],
                time,
            }
        };
        let plans = Pair { local: plan(Host::Local), remote: plan(Host::Remote) };
        let routes = self.session.trace(&self.path, plans)?;
        for from in HOSTS {
            for (&place, route) in order[from].iter().zip(&routes[from]) {
                sweep[from].flows[place].route = route.clone();
            }
        }
        Ok(())
    }
}

/// The places of the flows to trace. A router that limits its answers gives them to the first: two good
/// flows, which show whether it carries those too, and then the bad ones.
fn tracing_order(way: &OneWay) -> Vec<usize> {
    let (bad, good): (Vec<_>, Vec<_>) = (0..way.flows.len()).partition(|&place| way.flows[place].is_bad());
    let (first, rest) = good.split_at(good.len().min(2));
    let bad = &bad[..bad.len().min(MOST_TRACED - good.len().min(MOST_TRACED / 2))];
    [first, bad, rest].concat().into_iter().take(MOST_TRACED).collect()
}
