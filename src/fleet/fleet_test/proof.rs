//! Settles what the pairs so far leave in doubt: more partners for some hosts, and each suspect alone.

use super::FleetTest;
use crate::fleet::bad_flows::FlowFault;
use crate::fleet::culprits::{self, Suspect, Symptom};
use crate::fleet::matrix::{PairResult, RailResults};
use crate::fleet::message::{DirectionResult, PairOutcome, Purpose};
use crate::fleet::schedule;
use crate::fleet::tester::Test;
use crate::model::fleet::State;
use std::collections::HashSet;

const MOST_BRIDGING_ROUNDS: usize = 16;
/// How many pairs are tested alone when the whole fleet is slow.
const SAMPLES: usize = 2;
/// Pairs with bad flows are retested until this many are confirmed.
const FLOW_PROOFS: usize = 2;
/// Where no ceiling applies, a pair that is always this many times faster than most shows them to be slow.
const FAR_FASTER: f32 = 2.0;

/// A rail's index, and the index of one of its trials with the purpose of testing that again.
pub(super) type Retest = (usize, (usize, Purpose));

fn is_blocked(results: &[DirectionResult; 2]) -> bool {
    results.iter().any(|result| result.state == State::Blocked)
}

impl FleetTest<'_> {
    /// Confirms or clears every suspect, leaving `reserve` of each rail's retests.
    pub(super) fn judge(&mut self, reserve: usize) {
        for rail in 0..self.rails.len() {
            // Figures taken alone are higher wherever pairs share something, and must not raise the bar for
            // the rest.
            self.rails[rail].set_thresholds(&mut self.matrices[rail]);
            self.sample_if_all_low(rail);
            self.sample_fastest_pair(rail);
            self.rails[rail].apply_samples(&mut self.matrices[rail]);
        }
        if reserve > 0 || self.plan.quick || self.plan.many_to_one.is_some() {
            for symptom in [Symptom::Broken, Symptom::Slow] {
                self.bridge(symptom, MOST_BRIDGING_ROUNDS, &|test, rail| {
                    let mut counts = test.present(rail);
                    test.matrices[rail].dead.iter().for_each(|&host| counts[host as usize] = false);
                    counts
                });
            }
        }
        self.prove(reserve, &|_, _| true);
        for rail in 0..self.rails.len() {
            self.prove_bad_flows(rail, reserve);
            let present = self.present(rail);
            self.rails[rail].note_slow_hosts(&self.matrices[rail], &present);
        }
        self.write_journal();
    }

    /// Has the groups that `symptom` leaves meet each other. `counts` marks the hosts of a rail that take
    /// part.
    pub(super) fn bridge(
        &mut self,
        symptom: Symptom,
        rounds: usize,
        counts: &dyn Fn(&Self, usize) -> Vec<bool>,
    ) {
        for _ in 0..rounds {
            let pairs = self.of_each_rail(&mut |test, rail| {
                let (matrix, counts) = (&test.matrices[rail], counts(test, rail));
                let tested = matrix.trials.iter().map(|trial| trial.ends);
                schedule::bridges(&culprits::groups(matrix, &counts, symptom), tested, counts.len())
            });
            if pairs.is_empty() || self.tester.is_stopped() {
                return;
            }
            self.progress.step("more partners for the hosts in doubt");
            self.extra_round(&pairs);
        }
    }

    /// Retests the `wanted` suspects until each is confirmed or cleared. Each result can change who is
    /// suspect.
    pub(super) fn prove(&mut self, reserve: usize, wanted: &dyn Fn(usize, &Suspect) -> bool) {
        while !self.tester.is_stopped() {
            let retests = self.of_each_rail(&mut |test, rail| {
                let (matrix, present) = (&test.matrices[rail], test.present(rail));
                test.rails[rail].next_retests(matrix, &present, reserve, &|suspect| wanted(rail, suspect))
            });
            if retests.is_empty() {
                return;
            }
            self.retest_each(&retests);
            self.write_journal();
        }
    }

    /// Runs retests, which come rail by rail. A pair that is blocked sends only probes, so such pairs go side
    /// by side where they share no port. Any other pair has the whole fleet to itself.
    pub(super) fn retest_each(&mut self, retests: &[Retest]) {
        let (mut blocked, others): (Vec<Retest>, Vec<_>) = retests
            .iter()
            .partition(|&&(rail, (index, _))| is_blocked(&self.matrices[rail].trials[index].results));
        while !blocked.is_empty() {
            let mut busy = HashSet::new();
            let is_free = |&mut (rail, (index, _)): &mut Retest| {
                let [a, b] = self.matrices[rail].trials[index].ends.map(|end| (rail, end));
                !busy.contains(&b) && busy.insert(a) && busy.insert(b)
            };
            let side_by_side: Vec<_> = blocked.extract_if(.., is_free).collect();
            self.batches(&side_by_side).into_iter().for_each(|batch| self.retest(batch));
        }
        others.chunks(1).for_each(|alone| self.retest(alone));
    }

    fn test_again(&mut self, retests: &[Retest]) -> Vec<Option<PairOutcome>> {
        let test = |&(rail, (index, purpose)): &Retest| {
            let RailResults { trials, load, .. } = &self.matrices[rail];
            let rail = (rail, &self.matrices[rail].rail);
            Test { rail, ends: trials[index].ends, purpose, load: *load, relayed: true }
        };
        if let Some(&(rail, (index, _))) = retests.first() {
            let names = self.matrices[rail].trials[index].names(self.tester.members());
            self.progress.step(&format!("testing {names} alone"));
        }
        self.tester.test(&retests.iter().map(test).collect::<Vec<_>>()).0
    }

    fn retest(&mut self, retests: &[Retest]) {
        let outcomes = self.test_again(retests);
        // A pair that has come back puts a load on the fabric, so the others were not alone.
        let was_quiet = retests.len() == 1 || outcomes.iter().flatten().all(|it| is_blocked(&it.results));
        for (&(rail, retest), outcome) in retests.iter().zip(outcomes) {
            match outcome {
                Some(outcome) if was_quiet => {
                    self.rails[rail].record_retest(&mut self.matrices[rail], retest, outcome);
                }
                Some(outcome) => {
                    self.matrices[rail].keep_cause(retest.0, &outcome);
                    self.retest(&[(rail, retest)]);
                }
                None => {}
            }
        }
    }

    fn sample_if_all_low(&mut self, rail: usize) {
        let (RailResults { trials, thresholds, cleared, .. }, present) =
            (&self.matrices[rail], self.present(rail));
        if !thresholds.all_low || self.rails[rail].is_low_alone.is_some() {
            return;
        }
        let typical = |trial: &PairResult| {
            !trial.is_broken()
                && trial.ends.iter().all(|&end| present[end as usize])
                && trial.results.iter().any(|result| thresholds.absolute(result).is_some())
                && !trial.results.iter().any(|result| thresholds.stands_out(result))
        };
        let samples = (0..trials.len()).filter(|&index| typical(&trials[index])).take(SAMPLES);
        let samples: Vec<_> = samples.map(|index| (rail, (index, Purpose::Explain))).collect();
        let cleared_before = cleared.len();
        self.retest_each(&samples);
        let has_recovered = self.matrices[rail].cleared.len() > cleared_before;
        self.rails[rail].is_low_alone = (!self.tester.is_stopped()).then_some(!has_recovered);
    }

    /// Where no ceiling applies and most hosts are slow, the median is slow too, and only the fast pairs
    /// show it. The least of them and a typical one take turns alone, so that neither luck nor load decides.
    fn sample_fastest_pair(&mut self, rail: usize) -> Option<()> {
        let (matrix, present) = (&self.matrices[rail], self.present(rail));
        let median = matrix.thresholds.median.filter(|_| self.rails[rail].fastest_gbps.is_none())?;
        let trials = matrix.trials.iter().enumerate().filter(|(_, trial)| {
            trial.ends.iter().all(|&end| present[end as usize]) && matrix.thresholds.lacks_ceiling(trial)
        });
        let figures = trials.filter_map(|(index, trial)| Some((index, trial.lowest_gbps()?)));
        let by_figure = |a: &(usize, f32), b: &(usize, f32)| a.1.total_cmp(&b.1);
        let far_faster = figures.clone().filter(|&(_, gbps)| gbps > FAR_FASTER * median);
        // A few fast pairs in a large fleet may only be those that share a switch.
        let hosts: HashSet<_> = far_faster.clone().flat_map(|(index, _)| matrix.trials[index].ends).collect();
        let is_enough = 4 * hosts.len() >= self.rails[rail].hosts.len();
        let (fastest, mut fast) = far_faster.min_by(by_figure).filter(|_| is_enough)?;
        let (typical, mut slow) = figures.filter(|&(_, gbps)| gbps <= median).max_by(by_figure)?;
        for index in [typical, fastest, typical, fastest] {
            self.rails[rail].budget = self.rails[rail].budget.checked_sub(1)?;
            let outcome = self.test_again(&[(rail, (index, Purpose::Measure))]).pop()??;
            self.matrices[rail].keep_cause(index, &outcome);
            let gbps = outcome.results[0].figure()?.min(outcome.results[1].figure()?);
            (fast, slow) = if index == fastest { (fast.min(gbps), slow) } else { (fast, slow.max(gbps)) };
            if fast <= FAR_FASTER * slow {
                return None;
            }
        }
        self.rails[rail].fastest_gbps = Some(fast);
        Some(())
    }

    /// Tests pairs that had bad flows again, alone and on the same flows, and has those traced.
    fn prove_bad_flows(&mut self, rail: usize, reserve: usize) {
        let (proven, unproven): (Vec<_>, Vec<_>) =
            self.matrices[rail].flow_faults.iter().partition(|(_, fault)| fault.retest.is_some());
        let (mut proofs, trials): (_, Vec<_>) =
            (proven.len(), unproven.iter().map(|(index, _)| **index).collect());
        for index in trials.into_iter().take(self.plan.retests - reserve) {
            if proofs >= FLOW_PROOFS || self.tester.is_stopped() {
                break;
            }
            let outcome = self.test_again(&[(rail, (index, Purpose::Explain))]).pop().flatten();
            let (Some(outcome), matrix) = (outcome, &mut self.matrices[rail]) else { continue };
            matrix.keep_cause(index, &outcome);
            let PairOutcome { bad_flows, remarks, results, .. } = outcome;
            if bad_flows.iter().any(Option::is_some) {
                matrix.flow_faults.insert(index, FlowFault { directions: bad_flows, retest: Some(remarks) });
                proofs += 1;
            } else if results.iter().all(|result| result.figure().is_some()) {
                matrix.flow_faults.remove(&index);
                matrix
                    .cleared
                    .push((index, PairResult { results: Default::default(), ..matrix.trials[index] }));
            }
            self.rails[rail].retested.push(index);
        }
    }
}
