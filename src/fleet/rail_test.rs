//! Decides which pairs of one rail `mesh` tests, and in which order: the rounds, then each suspect alone.

use super::bad_flows::FlowFault;
use super::culprits::{self, Scope, Symptom};
use super::matrix::{IncastResult, PairResult, RailResults, Thresholds};
use super::message::{Load, PairOutcome, Purpose};
use super::rails::Rail;
use super::{MeshPlan, schedule};
use crate::diagnose::speed::LINK_FILLING_SIZE;
use crate::job::FlowRange;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

const MOST_BRIDGING_ROUNDS: usize = 16;
/// How many pairs are tested alone when the whole fleet is slow.
const SAMPLES: usize = 2;
/// In a larger fleet, each pair probes only `FEW_FLOWS`. Every host still meets 64 in four rounds.
const SMALL_FLEET: usize = 16;
const FEW_FLOWS: u16 = 16;
/// Pairs with bad flows are retested until this many are confirmed.
const FLOW_PROOFS: usize = 2;
/// An incast runs this many times longer than a pair, since many senders take longer to settle.
const INCAST_TIME_FACTOR: u32 = 8;

/// Runs the tests of pairs. `AgentPool` does so on real hosts, and tests put a simulation in its place.
pub(super) trait PairTester {
    fn is_present(&self, member: u32) -> bool;
    fn is_stopped(&self) -> bool;
    fn is_one_machine(&self) -> bool;
    /// Tests the pairs at the same time, and returns their outcomes and how long the load took. A pair that
    /// loses a host has no outcome.
    fn test(
        &mut self,
        rail: &Rail,
        pairs: &[[u32; 2]],
        purpose: Purpose,
        load: Load,
    ) -> (Vec<Option<PairOutcome>>, Duration);
}

struct RailTest<'a, F> {
    tester: &'a mut F,
    plan: &'a MeshPlan,
    progress: &'a dyn Fn(&str),
    matrix: RailResults,
}

pub(super) fn run(
    tester: &mut impl PairTester,
    rail: Rail,
    plan: &MeshPlan,
    target: Option<u32>,
    progress: &dyn Fn(&str),
) -> RailResults {
    let count = if rail.picks.len() > SMALL_FLEET { FEW_FLOWS } else { plan.load.flows.count };
    let matrix = RailResults {
        mtus: vec![None; rail.picks.len()],
        memory: vec![None; rail.picks.len()],
        link_gbps: vec![0.0; rail.picks.len()],
        rail,
        load: Load { flows: FlowRange { count, ..plan.load.flows }, ..plan.load },
        flow_faults: BTreeMap::new(),
        traffic_class: None,
        trials: Vec::new(),
        thresholds: Thresholds::default(),
        diagnoses: HashMap::new(),
        causes: BTreeMap::new(),
        cleared: Vec::new(),
        incast: None,
    };
    let mut test = RailTest { tester, plan, progress, matrix };
    test.rounds(plan.quick || target.is_some());
    test.prove_suspects();
    test.prove_bad_flows();
    test.matrix.incast = target.and_then(|target| test.run_incast(target));
    test.matrix
}

impl<F: PairTester> RailTest<'_, F> {
    fn say(&self, what: &str) {
        (self.progress)(&format!("rail {}: {what}", self.matrix.rail.name));
    }

    /// For each member, whether it is still in the run and has a port on this rail.
    fn present(&self) -> Vec<bool> {
        (0..)
            .zip(&self.matrix.rail.picks)
            .map(|(member, pick)| pick.is_some() && self.tester.is_present(member))
            .collect()
    }

    fn hosts(&self) -> Vec<u32> {
        (0..).zip(self.present()).filter_map(|(member, present)| present.then_some(member)).collect()
    }

    fn rounds(&mut self, quick: bool) {
        let (hosts, members) = (self.hosts(), self.matrix.rail.picks.len());
        let rounds = schedule::rounds(hosts.len(), quick);
        for (index, &round) in rounds.iter().enumerate() {
            if self.tester.is_stopped() {
                break;
            }
            self.say(&format!("round {} of {}", index + 1, rounds.len()));
            self.round(&schedule::pairs(&hosts, round));
        }
        // Figures taken alone are higher wherever pairs share something, and must not raise the bar for the
        // rest.
        let cpu_bound = self.matrix.rail.software || self.plan.load.size < LINK_FILLING_SIZE;
        self.matrix.thresholds =
            Thresholds::new(&self.matrix.trials, members, cpu_bound, self.plan.load.min_gbps);
        self.sample_if_all_low();
        for symptom in [Symptom::Broken, Symptom::Slow].into_iter().filter(|_| quick) {
            for _ in 0..MOST_BRIDGING_ROUNDS {
                let groups = culprits::groups(&self.matrix, &self.present(), symptom);
                let pairs =
                    schedule::bridges(&groups, self.matrix.trials.iter().map(|trial| trial.ends), members);
                if pairs.is_empty() || self.tester.is_stopped() {
                    break;
                }
                self.say("more partners for the hosts in doubt");
                self.round(&pairs);
            }
        }
    }

    fn round(&mut self, pairs: &[[u32; 2]]) {
        // Pairs on one machine would compete for its processors or its port.
        let width = self.plan.parallel.unwrap_or(if self.tester.is_one_machine() { 1 } else { usize::MAX });
        for pairs in pairs.chunks(width) {
            let (outcomes, _) =
                self.tester.test(&self.matrix.rail, pairs, Purpose::Measure, self.matrix.load);
            for (&ends, outcome) in pairs.iter().zip(outcomes) {
                let Some(outcome) = outcome else { continue };
                self.matrix.keep_cause(self.matrix.trials.len(), &outcome);
                self.note_bad_flows(self.matrix.trials.len(), &outcome);
                self.matrix.traffic_class = self.matrix.traffic_class.or(outcome.traffic_class);
                self.matrix.trials.push(PairResult { ends, results: outcome.results, alone: 0 });
                for (side, end) in ends.map(|end| end as usize).into_iter().enumerate() {
                    let RailResults { mtus, memory, link_gbps, .. } = &mut self.matrix;
                    memory[end] = outcome.memory[side].or(memory[end]);
                    mtus[end] = outcome.mtus.map(|mtus| mtus[side]).or(mtus[end]);
                    link_gbps[end] = link_gbps[end].max(outcome.link_gbps.unwrap_or(0.0));
                }
            }
        }
    }

    /// Retests suspects alone until each is confirmed or cleared. A few pairs stand for each suspect, as a
    /// split of 500 hosts has 62,500. Each result can change who is suspect.
    fn prove_suspects(&mut self) {
        let mut budget = self.plan.retests;
        while budget > 0 && !self.tester.is_stopped() {
            let mut suspects = culprits::find(&self.matrix, &self.present());
            suspects.retain(|suspect| !suspect.is_proven(&self.matrix));
            suspects.sort_by_key(|suspect| matches!(suspect.scope, Scope::Pair(_)));
            // A suspect takes two retests, and one alone confirms nothing.
            suspects.truncate(budget.div_ceil(2));
            if suspects.is_empty() {
                return;
            }
            for suspect in suspects {
                let explained = suspect.trials.iter().any(|index| self.matrix.diagnoses.contains_key(index));
                // The two retests come from opposite ends of the list, so that they seldom share a host.
                let mut trials = suspect.trials;
                if explained {
                    trials.reverse();
                }
                // The worst first, since a figure that was never taken alone does not set the severity.
                let urgency = |&&index: &&usize| {
                    let PairResult { results, alone, .. } = &self.matrix.trials[index];
                    (*alone, Reverse(results.iter().map(|result| self.matrix.thresholds.grade(result)).max()))
                };
                if let Some(&index) = trials.iter().min_by_key(urgency) {
                    self.retest(index, if explained { Purpose::Measure } else { Purpose::Explain });
                }
                budget -= 1;
            }
        }
    }

    fn note_bad_flows(&mut self, trial: usize, outcome: &PairOutcome) {
        if outcome.bad_flows.iter().any(Option::is_some) {
            self.matrix
                .flow_faults
                .insert(trial, FlowFault { directions: outcome.bad_flows.clone(), retest: None });
        }
    }

    /// Tests pairs that had bad flows again, alone and on the same flows, and has those traced.
    fn prove_bad_flows(&mut self) {
        let (trials, mut proofs): (Vec<_>, _) = (self.matrix.flow_faults.keys().copied().collect(), 0);
        for index in trials.into_iter().take(self.plan.retests) {
            if proofs == FLOW_PROOFS || self.tester.is_stopped() {
                break;
            }
            self.say("testing a pair's bad flows alone");
            let ends = self.matrix.trials[index].ends;
            let (mut outcomes, _) =
                self.tester.test(&self.matrix.rail, &[ends], Purpose::Explain, self.matrix.load);
            let Some(PairOutcome { bad_flows, remarks, results, .. }) = outcomes.pop().flatten() else {
                continue;
            };
            if bad_flows.iter().any(Option::is_some) {
                self.matrix
                    .flow_faults
                    .insert(index, FlowFault { directions: bad_flows, retest: Some(remarks) });
                proofs += 1;
            } else if results.iter().all(|result| result.figure().is_some()) {
                self.matrix.flow_faults.remove(&index);
                // Its figures came from the good flows, and would not show that others were lost.
                let before = PairResult { results: Default::default(), ..self.matrix.trials[index] };
                self.matrix.cleared.push((index, before));
            }
        }
    }

    fn sample_if_all_low(&mut self) {
        let RailResults { trials, thresholds, .. } = &self.matrix;
        let typical = |trial: &PairResult| {
            !trial.is_broken()
                && trial.results.iter().any(|result| thresholds.absolute(result).is_some())
                && !trial.results.iter().any(|result| thresholds.stands_out(result))
        };
        let samples: Vec<_> = (0..trials.len())
            .filter(|&index| thresholds.all_low && typical(&trials[index]))
            .take(SAMPLES)
            .collect();
        samples.into_iter().for_each(|index| self.retest(index, Purpose::Explain));
        // If a sample recovers alone, the fabric cannot carry a whole round, and the good pairs only share a
        // switch.
        let RailResults { trials, thresholds, cleared, .. } = &mut self.matrix;
        thresholds.all_low =
            thresholds.all_low && !(cleared.is_empty() && thresholds.has_healthy_part(trials));
    }

    fn retest(&mut self, index: usize, purpose: Purpose) {
        self.say("testing a suspect pair alone");
        let before = self.matrix.trials[index];
        let (mut outcomes, _) =
            self.tester.test(&self.matrix.rail, &[before.ends], purpose, self.matrix.load);
        let Some(outcome) = outcomes.pop().flatten() else { return };
        self.matrix.keep_cause(index, &outcome);
        self.note_bad_flows(index, &outcome);
        if self.matrix.trials.len() == 1 {
            self.matrix.thresholds.revise(&outcome.results);
        }
        let trial = &mut self.matrix.trials[index];
        // Noise only ever lowers a figure, so the best one is the link's.
        for (old, new) in trial.results.iter_mut().zip(outcome.results) {
            if old.figure().zip(new.figure()).is_none_or(|(old, new)| new > old) {
                *old = new;
            }
        }
        // Retests that found a pair slow do not confirm that it is broken, nor the reverse.
        trial.alone = if trial.is_broken() == before.is_broken() { trial.alone.saturating_add(1) } else { 1 };
        if trial.results.iter().all(|result| self.matrix.thresholds.grade(result).is_none()) {
            if self.matrix.hard_error(index).is_none() {
                self.matrix.cleared.push((index, before));
            }
        } else if purpose == Purpose::Explain {
            self.matrix.diagnoses.insert(index, outcome);
        }
    }

    /// Has all sound hosts send to `target` at once. Suspects are left out, as they would pass for victims of
    /// the load.
    fn run_incast(&mut self, target: u32) -> Option<IncastResult> {
        let mut senders = self.hosts();
        for suspect in culprits::find(&self.matrix, &self.present()) {
            senders.retain(|sender| match &suspect.scope {
                Scope::Host(host) => sender != host,
                Scope::Pair(pair) => {
                    !pair.contains(&target) || pair.iter().all(|end| end != sender || *end == target)
                }
                Scope::Groups(groups) => {
                    groups.iter().all(|group| group.contains(sender) == group.contains(&target))
                }
                Scope::Everyone => false,
            });
        }
        senders.remove(senders.iter().position(|&sender| sender == target)?);
        self.say("many senders to one");
        let pairs: Vec<_> = senders.iter().map(|&sender| [sender, target]).collect();
        // Where some flows are dead, each sender first finds a good one.
        let count = if self.matrix.flow_faults.is_empty() { 0 } else { FEW_FLOWS / 2 };
        let flows = FlowRange { count, ..self.plan.load.flows };
        let load = Load { time: self.plan.load.time * INCAST_TIME_FACTOR, flows, ..self.plan.load };
        let (outcomes, elapsed) = self.tester.test(&self.matrix.rail, &pairs, Purpose::Incast, load);
        let senders: Vec<_> = senders
            .into_iter()
            .zip(outcomes)
            .filter_map(|(sender, outcome)| Some((sender, outcome?)))
            .collect();
        (!senders.is_empty() && !self.tester.is_stopped()).then_some(IncastResult {
            target,
            senders,
            elapsed,
        })
    }
}
