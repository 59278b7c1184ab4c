//! One rail's part in a run of `mesh`: it takes the outcomes of tests, and says which pairs need another.

use super::bad_flows::FlowFault;
use super::culprits::{self, Scope, Suspect, Symptom};
use super::dead_hosts::DeadHostWatch;
use super::matrix::{PairResult, RailResults, Thresholds};
use super::message::{Load, PairOutcome, Purpose};
use super::rails::Rail;
use super::{Member, MeshPlan, schedule};
use crate::diagnose::speed::LINK_FILLING_SIZE;
use crate::job::FlowRange;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

/// In a larger fleet, each pair probes only `FEW_FLOWS`. Every host still meets 64 in four rounds.
const SMALL_FLEET: usize = 16;
pub(super) const FEW_FLOWS: u16 = 16;
/// The most retests of a suspect, where later rounds show worse figures than those that proved it.
const MOST_PROOFS: usize = 4;

/// What a rail's schedule holds beside its results.
pub(super) struct RailTest {
    /// The members that were on the rail at the start, and the rounds among them.
    pub(super) hosts: Vec<u32>,
    pub(super) rounds: Vec<usize>,
    /// The pairs that were tested outside their round, lower index first.
    pub(super) out_of_turn: HashSet<[u32; 2]>,
    /// The pairs that were passed over for a dead host.
    pub(super) skipped: Vec<[u32; 2]>,
    pub(super) watch: DeadHostWatch,
    /// The hosts that are proven to be slow.
    slow: HashSet<u32>,
    /// How many more tests of suspects `--retests` allows.
    pub(super) budget: usize,
    /// If most figures were low, whether those that were sampled stayed so alone.
    pub(super) is_low_alone: Option<bool>,
    /// The rate that a few hosts have shown, far above the median.
    pub(super) fastest_gbps: Option<f32>,
    /// The trials that were retested since the journal was last written.
    pub(super) retested: Vec<usize>,
}

pub(super) fn start(rail: Rail, members: &[Member], plan: &MeshPlan) -> (RailTest, RailResults) {
    let count = if rail.picks.len() > SMALL_FLEET { FEW_FLOWS } else { plan.load.flows.count };
    let matrix = RailResults {
        mtus: vec![None; members.len()],
        memory: vec![None; members.len()],
        link_gbps: vec![0.0; members.len()],
        rail,
        load: Load { flows: FlowRange { count, ..plan.load.flows }, ..plan.load },
        flow_faults: BTreeMap::new(),
        traffic_classes: vec![None; members.len()],
        trials: Vec::new(),
        thresholds: Thresholds::default(),
        diagnoses: HashMap::new(),
        causes: BTreeMap::new(),
        cleared: Vec::new(),
        dead: BTreeSet::new(),
        incast: None,
    };
    let hosts: Vec<_> =
        (0..).zip(matrix.present(members)).filter_map(|(host, is)| is.then_some(host)).collect();
    let test = RailTest {
        rounds: schedule::rounds(hosts.len(), plan.quick || plan.many_to_one.is_some()),
        hosts,
        out_of_turn: HashSet::new(),
        skipped: Vec::new(),
        slow: HashSet::new(),
        watch: DeadHostWatch::new(members.len()),
        budget: plan.retests,
        is_low_alone: None,
        fastest_gbps: None,
        retested: Vec::new(),
    };
    (test, matrix)
}

impl RailTest {
    /// The pairs of the round at `index` that are still to be tested.
    pub(super) fn pairs(&mut self, matrix: &RailResults, index: usize) -> Vec<[u32; 2]> {
        let Some(&round) = self.rounds.get(index) else { return Vec::new() };
        let mut pairs = schedule::pairs(&self.hosts, round);
        pairs.retain(|&pair| {
            self.out_of_turn.is_empty() || !self.out_of_turn.contains(&schedule::sorted(pair))
        });
        self.skipped.extend(pairs.extract_if(.., |pair| pair.iter().any(|end| matrix.dead.contains(end))));
        pairs
    }

    pub(super) fn note_slow_hosts(&mut self, matrix: &RailResults, present: &[bool]) {
        let slow = culprits::find(matrix, present).into_iter().filter_map(|suspect| match suspect.scope {
            Scope::Host(host) if suspect.symptom == Symptom::Slow && suspect.is_proven(matrix) => Some(host),
            _ => None,
        });
        self.slow = slow.collect();
    }

    /// An adapter's slow pair is measured again on more queue pairs. Those of a host that is proven slow get
    /// half of the time, or they would double the length of every round.
    pub(super) fn load(&self, matrix: &RailResults, ends: [u32; 2]) -> Load {
        let is_slow = !matrix.rail.software && ends.iter().any(|end| self.slow.contains(end));
        Load { time: matrix.load.time / if is_slow { 2 } else { 1 }, ..matrix.load }
    }

    /// Takes the first test of a pair.
    pub(super) fn record(&mut self, matrix: &mut RailResults, ends: [u32; 2], outcome: &PairOutcome) {
        let (index, trial) = (matrix.trials.len(), PairResult { ends, results: outcome.results, alone: 0 });
        matrix.keep_cause(index, outcome);
        note_bad_flows(matrix, index, outcome);
        matrix.trials.push(trial);
        self.watch.record(ends, trial.is_broken());
        if !trial.is_broken() {
            ends.iter().for_each(|end| _ = matrix.dead.remove(end));
        }
        for (side, end) in ends.map(|end| end as usize).into_iter().enumerate() {
            let RailResults { mtus, memory, link_gbps, traffic_classes, .. } = matrix;
            traffic_classes[end] = traffic_classes[end].max(outcome.traffic_class);
            memory[end] = outcome.memory[side].or(memory[end]);
            mtus[end] = outcome.mtus.map(|mtus| mtus[side]).or(mtus[end]);
            link_gbps[end] = link_gbps[end].max(outcome.link_gbps.unwrap_or(0.0));
        }
    }

    /// Takes a further test of the trial at `index`, made with nothing else running.
    pub(super) fn record_retest(
        &mut self,
        matrix: &mut RailResults,
        (index, purpose): (usize, Purpose),
        outcome: PairOutcome,
    ) {
        let before = matrix.trials[index];
        matrix.keep_cause(index, &outcome);
        note_bad_flows(matrix, index, &outcome);
        if matrix.trials.len() == 1 {
            matrix.thresholds.revise(&outcome.results);
        }
        let trial = &mut matrix.trials[index];
        // Noise only ever lowers a figure, so the best one is the link's.
        for (old, new) in trial.results.iter_mut().zip(outcome.results) {
            if old.figure().zip(new.figure()).is_none_or(|(old, new)| new > old) {
                *old = new;
            }
        }
        // Retests that found a pair slow do not confirm that it is broken, nor the reverse.
        trial.alone = if trial.is_broken() == before.is_broken() { trial.alone.saturating_add(1) } else { 1 };
        if !trial.is_broken() {
            self.watch.record(trial.ends, false);
        }
        self.retested.push(index);
        if matrix.thresholds.worst(trial).is_some() {
            matrix.diagnoses.extend((purpose == Purpose::Explain).then_some((index, outcome)));
        } else if matrix.thresholds.worst(&before).is_some() && matrix.hard_error(index).is_none() {
            matrix.cleared.push((index, before));
        }
    }

    /// Sets the thresholds from the figures so far, and from what the samples taken alone have shown.
    pub(super) fn set_thresholds(&self, matrix: &mut RailResults) {
        let cpu_bound = matrix.rail.software || matrix.load.size < LINK_FILLING_SIZE;
        matrix.thresholds =
            Thresholds::new(&matrix.trials, matrix.rail.picks.len(), cpu_bound, matrix.load.min_gbps);
        self.apply_samples(matrix);
    }

    /// Where most figures are low, the few sound hosts show only when they meet, so a small fleet gets all of
    /// its rounds.
    pub(super) fn widen_if_all_low(&mut self, matrix: &RailResults) {
        if matrix.thresholds.all_low && self.hosts.len() <= SMALL_FLEET {
            self.rounds = schedule::rounds(self.hosts.len(), false);
        }
    }

    pub(super) fn apply_samples(&self, RailResults { thresholds, trials, .. }: &mut RailResults) {
        thresholds.fastest = self.fastest_gbps;
        // If a sample recovers alone, the fabric cannot carry a whole round, and the good pairs only share a
        // switch.
        thresholds.all_low =
            thresholds.all_low && !(self.is_low_alone == Some(true) && thresholds.has_healthy_part(trials));
    }

    /// One retest for each `wanted` suspect that lacks proof, leaving `reserve` of the budget. A few pairs
    /// stand for each suspect, as a split of 500 hosts has 62,500.
    pub(super) fn next_retests(
        &mut self,
        matrix: &RailResults,
        present: &[bool],
        reserve: usize,
        wanted: &dyn Fn(&Suspect) -> bool,
    ) -> Vec<(usize, Purpose)> {
        let budget = self.budget.saturating_sub(reserve);
        let mut suspects = if budget > 0 { culprits::find(matrix, present) } else { Vec::new() };
        let grade = |index: usize| matrix.thresholds.worst(&matrix.trials[index]);
        // A figure that was never taken alone does not set the severity.
        let has_worse_pair = |suspect: &Suspect| {
            let (alone, rest): (Vec<usize>, _) =
                suspect.trials.iter().partition(|&&index| matrix.trials[index].alone > 0);
            alone.len() < MOST_PROOFS
                && rest.into_iter().map(grade).max() > alone.into_iter().map(grade).max()
        };
        suspects.retain(|suspect| wanted(suspect) && (!suspect.is_proven(matrix) || has_worse_pair(suspect)));
        suspects.sort_by_key(|suspect| matches!(suspect.scope, Scope::Pair(_)));
        // A suspect takes two retests, and one alone confirms nothing.
        suspects.truncate(budget.div_ceil(2));
        self.budget -= suspects.len();
        let retest = |Suspect { mut trials, .. }: Suspect| {
            let explained = trials.iter().any(|index| matrix.diagnoses.contains_key(index));
            // The two retests come from opposite ends of the list, so that they seldom share a host.
            if explained {
                trials.reverse();
            }
            let index =
                trials.into_iter().min_by_key(|&index| (matrix.trials[index].alone, Reverse(grade(index))));
            Some((index?, if explained { Purpose::Measure } else { Purpose::Explain }))
        };
        suspects.into_iter().filter_map(retest).collect()
    }
}

fn note_bad_flows(matrix: &mut RailResults, trial: usize, outcome: &PairOutcome) {
    if outcome.bad_flows.iter().any(Option::is_some) {
        matrix.flow_faults.insert(trial, FlowFault { directions: outcome.bad_flows.clone(), retest: None });
    }
}
