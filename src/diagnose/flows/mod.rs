//! Judges the flows of a path from their probes: which never arrive, which lose packets, and whether that
//! sets them apart from the rest. `hops` finds the router that they share, and `findings` words the result.

pub mod findings;
pub mod headers;
pub mod hops;
#[cfg(test)]
mod tests;

use crate::model::flows::{FlowTry, Route};
use crate::model::{Host, Pair};
use serde::{Deserialize, Serialize};

/// A flow is dead only if it has failed this many tries, each on a fresh queue pair, and passed none.
const PROOFS: usize = 3;
/// Fewer lost packets than this can be a hiccup.
const SEVERAL: usize = 4;
/// Flows stand out by their loss if its rate is this many times that of the rest.
const STANDS_OUT: f64 = 20.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FlowState {
    #[default]
    Good,
    /// Nothing arrives.
    Dead,
    /// Small packets arrive, and full ones never do.
    MtuLimited,
    Lossy,
    Slow,
}

#[derive(Clone, Debug, Default)]
pub struct Flow {
    pub label: u32,
    /// One for each round, in order.
    pub tries: Vec<FlowTry>,
    pub state: FlowState,
    /// Measured with no other flow sending.
    pub round_trip_us: Option<f32>,
    pub gbps: Option<f64>,
    pub route: Option<Route>,
}

impl Flow {
    pub fn is_bad(&self) -> bool {
        self.state != FlowState::Good
    }

    pub fn sent(&self) -> u64 {
        self.tries.iter().map(|tried| u64::from(tried.sent)).sum()
    }

    pub fn lost(&self) -> usize {
        self.tries.iter().filter(|tried| tried.lost_one()).count()
    }

    /// Whether each of several tries that came to the packet after `arrived` lost it.
    fn always_stops_after(&self, arrived: u32) -> bool {
        let mut tries = self.tries.iter().filter(|tried| tried.sent > arrived);
        tries.clone().count() >= PROOFS && tries.all(|tried| tried.arrived == arrived)
    }
}

/// The share of these flows' packets that were lost.
pub fn loss<'a>(flows: impl IntoIterator<Item = &'a Flow>) -> f64 {
    let (lost, sent) = flows.into_iter().fold((0, 0), |sum, flow| (sum.0 + flow.lost(), sum.1 + flow.sent()));
    lost as f64 / sent.max(1) as f64
}

/// The flows that one host sends.
#[derive(Clone, Debug, Default)]
pub struct OneWay {
    pub flows: Vec<Flow>,
    /// The labels do not choose the UDP source port, so each try took a path of its own.
    pub ignores_labels: bool,
    /// Packets are lost, and no more on some flows than on the rest.
    pub loses_evenly: bool,
}

/// The flows of a path, by the host that sends them.
pub type Sweep = Pair<OneWay>;

impl OneWay {
    fn tries(&self) -> impl Iterator<Item = &FlowTry> + Clone {
        self.flows.iter().flat_map(|flow| &flow.tries)
    }

    pub fn bad(&self) -> impl Iterator<Item = &Flow> + Clone {
        self.flows.iter().filter(|flow| flow.is_bad())
    }

    pub fn has_lost_any(&self) -> bool {
        self.tries().any(FlowTry::lost_one)
    }

    /// Whether a lost acknowledgement has cut a try short.
    pub fn has_unanswered(&self) -> bool {
        self.tries().any(|tried| tried.acknowledged < tried.arrived)
    }

    /// Whether no packet arrived on any flow, or no full one. That is no matter of flows.
    pub fn is_blocked(&self) -> bool {
        let tried_full = self.tries().filter(|tried| tried.sent > 1).count() > self.flows.len() / 2;
        self.tries().all(|tried| tried.arrived <= u32::from(tried_full))
    }

    /// The label of the flow that has carried the most packets for each that it lost.
    pub fn best_label(&self) -> Option<u32> {
        let merit = |flow: &&Flow| {
            (!flow.is_bad(), (flow.sent() - flow.lost() as u64) / (4 * flow.lost() as u64 + 1))
        };
        self.flows.iter().max_by_key(merit).map(|flow| flow.label)
    }

    /// Sets each flow's state from its tries.
    pub fn judge(&mut self) {
        if self.is_blocked() {
            let state = if self.tries().any(|tried| tried.arrived > 0) {
                FlowState::MtuLimited
            } else {
                FlowState::Dead
            };
            return self.flows.iter_mut().for_each(|flow| flow.state = state);
        } else if self.dead_flows_wander() {
            self.ignores_labels = true;
            for flow in self.flows.iter_mut().filter(|flow| flow.tries.iter().any(is_dead)) {
                flow.state = FlowState::Dead;
            }
            return;
        }
        for flow in &mut self.flows {
            flow.state = match flow.lost() {
                _ if flow.always_stops_after(0) => FlowState::Dead,
                _ if flow.always_stops_after(1) => FlowState::MtuLimited,
                2.. => FlowState::Lossy,
                _ => FlowState::Good,
            };
        }
        let in_states =
            |states: &'static [FlowState]| self.flows.iter().filter(|flow| states.contains(&flow.state));
        let (lossy, good) = (in_states(&[FlowState::Lossy]), in_states(&[FlowState::Good]));
        let carrying = in_states(&[FlowState::Lossy, FlowState::Good]);
        let lost = |flows: &mut dyn Iterator<Item = &Flow>| flows.map(Flow::lost).sum::<usize>();
        // One more loss than the good flows had stands for what so few packets cannot show.
        let background =
            (lost(&mut good.clone()) + 1) as f64 / good.map(Flow::sent).sum::<u64>().max(1) as f64;
        let stands_out =
            lost(&mut lossy.clone()) >= SEVERAL && loss(lossy.clone()) >= STANDS_OUT * background;
        let is_lasting = lost(&mut carrying.clone()) >= SEVERAL
            && rounds_with(carrying.clone(), FlowTry::lost_one) >= PROOFS;
        // Where many packets are lost on every flow, some flow loses its first one each time by chance.
        let by_chance = loss(carrying).powi(PROOFS as i32) * self.flows.len() as f64 > 0.01;
        self.loses_evenly = is_lasting && !stands_out;
        // Beside dead flows, those that only share in an even loss must not blur which hop the dead ones
        // cross.
        let has_dead = !by_chance && self.bad().any(|flow| flow.state != FlowState::Lossy);
        for flow in &mut self.flows {
            match flow.state {
                FlowState::Lossy if !is_lasting || has_dead && !stands_out => flow.state = FlowState::Good,
                FlowState::Dead | FlowState::MtuLimited if by_chance && self.loses_evenly => {
                    flow.state = FlowState::Lossy
                }
                _ => {}
            }
        }
    }

    /// Whether fresh queue pairs are dead round after round, under other labels each time, while those that
    /// work lose next to nothing.
    fn dead_flows_wander(&self) -> bool {
        let alive = self.flows.iter().filter(|flow| self.ignores_labels || !flow.always_stops_after(0));
        let tries = || alive.clone().flat_map(|flow| &flow.tries);
        let dead = tries().filter(|tried| is_dead(tried)).count();
        let lost_later = tries().filter(|tried| tried.lost_one()).count() - dead;
        let sent_later: u64 = tries().map(|tried| u64::from(tried.sent.saturating_sub(1))).sum();
        let expected = (lost_later + 1) as f64 / sent_later.max(1) as f64 * tries().count() as f64;
        rounds_with(alive.clone(), is_dead) >= PROOFS && dead as f64 > STANDS_OUT * expected
    }

    /// The figure below which a flow is slow: well under that of the better flows. CPUs vary more than links.
    pub fn slow_below(&self, is_software: bool) -> Option<f64> {
        let mut figures: Vec<_> = self.flows.iter().filter_map(|flow| flow.gbps).collect();
        figures.sort_by(f64::total_cmp);
        Some(figures.get(figures.len() * 3 / 4)? * if is_software { 0.4 } else { 0.7 })
    }
}

fn is_dead(tried: &FlowTry) -> bool {
    tried.sent > 0 && tried.arrived == 0
}

/// In how many rounds a try of one of `flows` had this outcome.
fn rounds_with<'a>(flows: impl Iterator<Item = &'a Flow>, outcome: fn(&FlowTry) -> bool) -> usize {
    let rounds = flows.flat_map(|flow| flow.tries.iter().enumerate()).filter(|(_, tried)| outcome(tried));
    rounds.map(|(round, _)| round).collect::<std::collections::BTreeSet<_>>().len()
}

/// How JSON names the direction of the flows that `from` sends.
pub fn direction(from: Host) -> crate::model::Direction {
    match from {
        Host::Local => crate::model::Direction::Forward,
        Host::Remote => crate::model::Direction::Reverse,
    }
}
