//! What to test on one rail, and in which order: the rounds, then each suspect alone.

use super::culprits::{self, Scope, Symptom};
use super::matrix::{IncastResult, PairResult, RailResults, Thresholds};
use super::message::{Load, PairOutcome, Purpose};
use super::rails::Rail;
use super::{MeshPlan, schedule};
use crate::diagnose::speed::LINK_FILLING_SIZE;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

const MOST_BRIDGING_ROUNDS: usize = 16;
/// How many pairs are tested alone when the whole fleet is slow.
const SAMPLES: usize = 2;
/// Many senders take longer to settle than one.
const CONVERGENCE_FACTOR: u32 = 8;

/// The hosts, as a campaign needs them.
pub(super) trait PairTester {
    fn is_present(&self, member: u32) -> bool;
    fn is_stopped(&self) -> bool;
    fn is_one_machine(&self) -> bool;
    /// Tests the pairs side by side, and gives the time that the load took. A pair that loses a host has no
    /// outcome.
    fn test(
        &mut self,
        rail: &Rail,
        pairs: &[[u32; 2]],
        purpose: Purpose,
        load: Load,
    ) -> (Vec<Option<PairOutcome>>, Duration);
}

struct RailTest<'a, F> {
    field: &'a mut F,
    plan: &'a MeshPlan,
    progress: &'a dyn Fn(&str),
    sheet: RailResults,
}

pub(super) fn run(
    field: &mut impl PairTester,
    rail: Rail,
    plan: &MeshPlan,
    target: Option<u32>,
    progress: &dyn Fn(&str),
) -> RailResults {
    let sheet = RailResults {
        mtus: vec![None; rail.picks.len()],
        link_gbps: vec![0.0; rail.picks.len()],
        rail,
        load: plan.load,
        trials: Vec::new(),
        yardstick: Thresholds::default(),
        diagnoses: HashMap::new(),
        causes: BTreeMap::new(),
        cleared: Vec::new(),
        convergence: None,
    };
    let mut campaign = RailTest { field, plan, progress, sheet };
    campaign.rounds(plan.quick || target.is_some());
    campaign.prove_suspects();
    campaign.sheet.convergence = target.and_then(|target| campaign.converge(target));
    campaign.sheet
}

impl<F: PairTester> RailTest<'_, F> {
    fn say(&self, what: &str) {
        (self.progress)(&format!("rail {}: {what}", self.sheet.rail.name));
    }

    /// By member: whether it is there, with a port on this rail.
    fn present(&self) -> Vec<bool> {
        (0..)
            .zip(&self.sheet.rail.picks)
            .map(|(member, pick)| pick.is_some() && self.field.is_present(member))
            .collect()
    }

    fn hosts(&self) -> Vec<u32> {
        (0..).zip(self.present()).filter_map(|(member, present)| present.then_some(member)).collect()
    }

    fn rounds(&mut self, quick: bool) {
        let (hosts, members) = (self.hosts(), self.sheet.rail.picks.len());
        let rounds = schedule::rounds(hosts.len(), quick);
        for (index, &round) in rounds.iter().enumerate() {
            if self.field.is_stopped() {
                break;
            }
            self.say(&format!("round {} of {}", index + 1, rounds.len()));
            self.round(&schedule::pairs(&hosts, round));
        }
        // Figures taken alone are higher wherever pairs share something, and must not raise the bar for the
        // rest.
        let cpu_bound = self.sheet.rail.software || self.plan.load.size < LINK_FILLING_SIZE;
        self.sheet.yardstick =
            Thresholds::new(&self.sheet.trials, members, cpu_bound, self.plan.load.min_gbps);
        self.sample_if_all_low();
        for trouble in [Symptom::Broken, Symptom::Slow].into_iter().filter(|_| quick) {
            for _ in 0..MOST_BRIDGING_ROUNDS {
                let groups = culprits::groups(&self.sheet, &self.present(), trouble);
                let pairs =
                    schedule::bridges(&groups, self.sheet.trials.iter().map(|trial| trial.ends), members);
                if pairs.is_empty() || self.field.is_stopped() {
                    break;
                }
                self.say("more partners for the hosts in doubt");
                self.round(&pairs);
            }
        }
    }

    fn round(&mut self, pairs: &[[u32; 2]]) {
        // Pairs on one machine would compete for its processors or its port.
        let width = self.plan.parallel.unwrap_or(if self.field.is_one_machine() { 1 } else { usize::MAX });
        for pairs in pairs.chunks(width) {
            let (outcomes, _) = self.field.test(&self.sheet.rail, pairs, Purpose::Measure, self.plan.load);
            for (&ends, outcome) in pairs.iter().zip(outcomes) {
                let Some(outcome) = outcome else { continue };
                self.sheet.keep_cause(self.sheet.trials.len(), &outcome);
                self.sheet.trials.push(PairResult { ends, legs: outcome.legs, alone: 0 });
                for (side, end) in ends.map(|end| end as usize).into_iter().enumerate() {
                    let RailResults { mtus, link_gbps, .. } = &mut self.sheet;
                    mtus[end] = outcome.mtus.map(|mtus| mtus[side]).or(mtus[end]);
                    link_gbps[end] = link_gbps[end].max(outcome.link_gbps.unwrap_or(0.0));
                }
            }
        }
    }

    /// A few pairs stand for each suspect, as a split of 500 hosts has 62,500. Each result can change who is
    /// suspect.
    fn prove_suspects(&mut self) {
        let mut budget = self.plan.retests;
        while budget > 0 && !self.field.is_stopped() {
            let mut suspects = culprits::find(&self.sheet, &self.present());
            suspects.retain(|suspect| !suspect.is_proven(&self.sheet));
            suspects.sort_by_key(|suspect| matches!(suspect.who, Scope::Pair(_)));
            // Each of them takes two, and half a proof is worth nothing.
            suspects.truncate(budget.div_ceil(2));
            if suspects.is_empty() {
                return;
            }
            for suspect in suspects {
                let explained = suspect.trials.iter().any(|index| self.sheet.diagnoses.contains_key(index));
                // From both ends of the list, so that the two seldom share a host.
                let mut trials = suspect.trials;
                if explained {
                    trials.reverse();
                }
                // The worst first, since a figure that was never taken alone does not set the severity.
                let urgency = |&&index: &&usize| {
                    let PairResult { legs, alone, .. } = &self.sheet.trials[index];
                    (*alone, Reverse(legs.iter().map(|leg| self.sheet.yardstick.grade(leg)).max()))
                };
                if let Some(&index) = trials.iter().min_by_key(urgency) {
                    self.retest(index, if explained { Purpose::Measure } else { Purpose::Explain });
                }
                budget -= 1;
            }
        }
    }

    fn sample_if_all_low(&mut self) {
        let RailResults { trials, yardstick, .. } = &self.sheet;
        let typical = |trial: &PairResult| {
            !trial.is_broken()
                && trial.legs.iter().any(|leg| yardstick.absolute(leg).is_some())
                && !trial.legs.iter().any(|leg| yardstick.stands_out(leg))
        };
        let samples: Vec<_> = (0..trials.len())
            .filter(|&index| yardstick.all_low && typical(&trials[index]))
            .take(SAMPLES)
            .collect();
        samples.into_iter().for_each(|index| self.retest(index, Purpose::Explain));
        // Where a sample recovers, the fabric cannot carry a whole round, and the good pairs are only
        // neighbours.
        let RailResults { trials, yardstick, cleared, .. } = &mut self.sheet;
        yardstick.all_low = yardstick.all_low && !(cleared.is_empty() && yardstick.has_healthy_part(trials));
    }

    fn retest(&mut self, index: usize, purpose: Purpose) {
        self.say("testing a suspect pair alone");
        let before = self.sheet.trials[index];
        let (mut outcomes, _) = self.field.test(&self.sheet.rail, &[before.ends], purpose, self.plan.load);
        let Some(outcome) = outcomes.pop().flatten() else { return };
        self.sheet.keep_cause(index, &outcome);
        if self.sheet.trials.len() == 1 {
            self.sheet.yardstick.revise(&outcome.legs);
        }
        let trial = &mut self.sheet.trials[index];
        // Noise only ever lowers a figure, so the best one is the link's.
        for (old, new) in trial.legs.iter_mut().zip(outcome.legs) {
            if old.figure().zip(new.figure()).is_none_or(|(old, new)| new > old) {
                *old = new;
            }
        }
        // Proof of one kind of trouble is no proof of the other.
        trial.alone = if trial.is_broken() == before.is_broken() { trial.alone.saturating_add(1) } else { 1 };
        if trial.legs.iter().all(|leg| self.sheet.yardstick.grade(leg).is_none()) {
            if self.sheet.grave(index).is_none() {
                self.sheet.cleared.push((index, before.is_broken()));
            }
        } else if purpose == Purpose::Explain {
            self.sheet.diagnoses.insert(index, outcome);
        }
    }

    /// Senders that are at fault by themselves are left out, as they would pass for victims of the load.
    fn converge(&mut self, target: u32) -> Option<IncastResult> {
        let mut senders = self.hosts();
        for suspect in culprits::find(&self.sheet, &self.present()) {
            senders.retain(|sender| match &suspect.who {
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
        let load = Load { time: self.plan.load.time * CONVERGENCE_FACTOR, ..self.plan.load };
        let (outcomes, elapsed) = self.field.test(&self.sheet.rail, &pairs, Purpose::Converge, load);
        let senders: Vec<_> = senders
            .into_iter()
            .zip(outcomes)
            .filter_map(|(sender, outcome)| Some((sender, outcome?)))
            .collect();
        (!senders.is_empty() && !self.field.is_stopped()).then_some(IncastResult { target, senders, elapsed })
    }
}
