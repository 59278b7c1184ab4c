//! The results of all pairs on one rail of `mesh`, and the thresholds by which each figure is judged.

use super::Member;
use super::bad_flows::FlowFault;
use super::message::{DirectionResult, Load, PairOutcome};
use super::rails::Rail;
use crate::diagnose::kinds::{ADAPTER_FAULT, DATA_CORRUPTION};
use crate::diagnose::speed;
use crate::median::median;
use crate::model::gpu::MemoryName;
use crate::model::{FindingRecord, Severity, Side};
use rdmakit_verbs::Mtu;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

/// The shares of the fleet's median from which a figure passes or only warns: those that `check` uses.
pub(super) const PASS: f32 = speed::PASS as f32;
pub(super) const WARN: f32 = speed::WARN as f32;

/// Bounds the memory for the causes of failed pairs, of which there can be millions.
const MOST_CAUSES: usize = 10_000;

/// The result of one pair of hosts, in both directions. The code around calls it a trial.
#[derive(Clone, Copy)]
pub(super) struct PairResult {
    /// The member indexes of the client and the server.
    pub(super) ends: [u32; 2],
    /// Each direction's result, in the order of `ends`, by the end that sent.
    pub(super) results: [DirectionResult; 2],
    /// How often the pair has been retested with nothing else running.
    pub(super) alone: u8,
}

impl PairResult {
    pub(super) fn is_broken(&self) -> bool {
        self.results.iter().any(|result| result.figure().is_none())
    }

    /// The figure of the slower direction, unless the pair is broken.
    pub(super) fn lowest_gbps(&self) -> Option<f32> {
        Some(self.results[0].figure()?.min(self.results[1].figure()?))
    }

    pub(super) fn names(&self, members: &[Member]) -> String {
        self.ends.map(|end| members[end as usize].name.as_str()).join(" with ")
    }

    /// The member that `cause` blames, if it blames one end.
    pub(super) fn host_at_fault(&self, cause: &FindingRecord) -> Option<u32> {
        [Side::Local, Side::Remote].iter().position(|&side| side == cause.side).map(|end| self.ends[end])
    }
}

/// The result of `--many-to-one`, in which many hosts send to one at once.
pub(super) struct IncastResult {
    pub(super) target: u32,
    pub(super) senders: Vec<(u32, PairOutcome)>,
    pub(super) elapsed: Duration,
}

pub(super) struct RailResults {
    pub(super) rail: Rail,
    pub(super) load: Load,
    pub(super) trials: Vec<PairResult>,
    pub(super) thresholds: Thresholds,
    /// The outcomes of the retests that included a diagnosis, by trial index.
    pub(super) diagnoses: HashMap<usize, PairOutcome>,
    /// Why a pair failed, if its client said, by trial index.
    pub(super) causes: BTreeMap<usize, FindingRecord>,
    /// The trials that passed alone, each with its result before that.
    pub(super) cleared: Vec<(usize, PairResult)>,
    /// The hosts that are proven to fail with every partner, and have left the schedule.
    pub(super) dead: BTreeSet<u32>,
    /// Each member's active MTU as the tests found it. The soft device has none until it is opened.
    pub(super) mtus: Vec<Option<Mtu>>,
    /// The memory that each member used, if a GPU's was asked of it.
    pub(super) memory: Vec<Option<MemoryName>>,
    /// For each member, the most that a link to any partner could carry if PCIe were no limit.
    pub(super) link_gbps: Vec<f32>,
    /// The pairs on which only some flows fail, by trial index.
    pub(super) flow_faults: BTreeMap<usize, FlowFault>,
    /// The highest traffic class in which each member was tested. A pair falls back on class 0 if one of its
    /// hosts keeps none lossless, so only that host has no higher one.
    pub(super) traffic_classes: Vec<Option<u8>>,
    pub(super) incast: Option<IncastResult>,
}

/// Whether a cause is wrong data or a failed adapter. No load excuses those, so no retest clears them.
pub(super) fn is_hard_error(cause: &FindingRecord) -> bool {
    cause.severity == Severity::Error && [DATA_CORRUPTION.id, ADAPTER_FAULT.id].contains(&cause.id.as_str())
}

impl RailResults {
    /// For each member, whether it is still in the run and has a port on this rail.
    pub(super) fn present(&self, members: &[Member]) -> Vec<bool> {
        members
            .iter()
            .zip(&self.rail.picks)
            .map(|(member, pick)| pick.is_some() && member.is_present())
            .collect()
    }

    /// The traffic class in which the rail was tested, apart from hosts that lack it.
    pub(super) fn traffic_class(&self) -> Option<u8> {
        self.traffic_classes.iter().copied().max().flatten()
    }

    /// Records why a pair failed. The first cause is kept, unless a hard error follows.
    pub(super) fn keep_cause(&mut self, trial: usize, outcome: &PairOutcome) {
        let broken = outcome.results.iter().any(|result| result.figure().is_none());
        let Some(cause) = outcome.causes.first().filter(|_| broken && self.hard_error(trial).is_none())
        else {
            return;
        };
        if is_hard_error(cause) || !self.causes.contains_key(&trial) && self.causes.len() < MOST_CAUSES {
            self.causes.insert(trial, cause.clone());
        }
    }

    pub(super) fn hard_error(&self, trial: usize) -> Option<&FindingRecord> {
        self.causes.get(&trial).filter(|cause| is_hard_error(cause))
    }

    /// One line for each sort of cause that these trials had.
    pub(super) fn quote_causes(
        &self,
        members: &[Member],
        trials: impl IntoIterator<Item = usize>,
    ) -> Vec<String> {
        let mut seen = HashSet::new();
        let causes = trials.into_iter().filter_map(|index| Some((index, self.causes.get(&index)?)));
        let quote = |(index, cause): (usize, &FindingRecord)| {
            format!("{} failed with {}: {}", self.trials[index].names(members), cause.id, cause.summary)
        };
        causes.filter(|(_, cause)| seen.insert(&cause.id)).take(5).map(quote).collect()
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Thresholds {
    pub(super) median: Option<f32>,
    /// What a few hosts reach with each other, if that is far above the median. It then takes its place.
    pub(super) fastest: Option<f32>,
    pub(super) minimum: Option<f32>,
    /// The devices are software, or the messages too small to fill a link.
    cpu_bound: bool,
    /// Most figures are below their ceiling or --min-gbps, so a low figure does not single a host out.
    pub(super) all_low: bool,
}

impl Thresholds {
    /// The median is that of the hosts' medians: one slow host of three is in most pairs, but is still one
    /// host.
    pub(super) fn new(trials: &[PairResult], hosts: usize, cpu_bound: bool, minimum: Option<f32>) -> Self {
        let (mut by_host, mut low, mut all) = (vec![Vec::new(); hosts], 0, 0);
        let mut thresholds = Self { cpu_bound, ..Self::only_minimum(minimum) };
        for trial in trials {
            for result in trial.results.iter().filter(|result| result.figure().is_some()) {
                trial.ends.iter().for_each(|&end| by_host[end as usize].push(result.gbps));
                (low, all) = (low + usize::from(thresholds.absolute(result).is_some()), all + 1);
            }
        }
        thresholds.median =
            median(&mut by_host.iter_mut().filter_map(|figures| median(figures)).collect::<Vec<_>>());
        // Of three hosts, one that is slow both ways makes two figures in three low.
        thresholds.all_low = 4 * low > 3 * all;
        thresholds
    }

    pub(super) fn only_minimum(minimum: Option<f32>) -> Self {
        Self { minimum, ..Self::default() }
    }

    /// Whether only other pairs can show that this one is slow.
    pub(super) fn lacks_ceiling(&self, trial: &PairResult) -> bool {
        self.cpu_bound || trial.results.iter().any(|result| result.ceiling_gbps.is_none())
    }

    pub(super) fn absolute(&self, result: &DirectionResult) -> Option<Severity> {
        result.slowness.max(self.missed_minimum(result).map(|_| Severity::Error))
    }

    pub(super) fn missed_minimum(&self, result: &DirectionResult) -> Option<f32> {
        self.minimum.filter(|&minimum| result.gbps < minimum)
    }

    /// The rate to expect of a pair: the fleet's median, or its own ceiling if its link is a slower kind.
    pub(super) fn expected(&self, ceiling_gbps: Option<f32>) -> Option<f32> {
        self.fastest.or(self.median).map(|usual| ceiling_gbps.map_or(usual, |ceiling| ceiling.min(usual)))
    }

    pub(super) fn relative(&self, result: &DirectionResult) -> Option<Severity> {
        let expected = self.expected(result.ceiling_gbps)?;
        match result.gbps / expected {
            ..WARN if result.gbps < WARN * (expected - result.others_gbps) => Some(Severity::Error),
            ..WARN => Some(Severity::Warning),
            // CPUs differ by more than links do.
            ..PASS if !self.cpu_bound => Some(Severity::Warning),
            _ => None,
        }
    }

    /// Lowers the median of a two-host fleet after a retest. That median is only the faster direction's
    /// figure, which on a software device may have been luck.
    pub(super) fn revise(&mut self, results: &[DirectionResult; 2]) {
        let faster = results[0].figure().zip(results[1].figure()).map(|(one, other)| one.max(other));
        if let Some(faster) = faster.filter(|_| self.cpu_bound) {
            self.median = self.median.map(|median| median.min(faster));
        }
    }

    /// Whether a good part of the hosts run at full rate with each other, clearly above the low figures.
    /// What all hosts share cannot be the cause then.
    pub(super) fn has_healthy_part(&self, trials: &[PairResult]) -> bool {
        let (mut hosts, mut healthy, mut good, mut low) =
            (HashSet::new(), HashSet::new(), Vec::new(), Vec::new());
        for trial in trials.iter().filter(|trial| !trial.is_broken()) {
            let before = low.len();
            low.extend(
                trial
                    .results
                    .iter()
                    .filter(|result| self.absolute(result).is_some())
                    .map(|result| result.gbps),
            );
            hosts.extend(trial.ends);
            if low.len() == before {
                healthy.extend(trial.ends);
                good.extend(trial.results.map(|result| result.gbps));
            }
        }
        let bar = PASS * median(&mut good).unwrap_or(0.0);
        let clearly_low = low.iter().filter(|&&gbps| gbps < bar).count();
        // A few good pairs may only be those that share a switch, unless the other hosts have met their
        // neighbours too.
        let measured = trials.iter().filter(|trial| !trial.is_broken()).count();
        let have_all_met = 2 * measured >= hosts.len() * hosts.len().saturating_sub(1);
        let is_enough = 4 * healthy.len() >= hosts.len() || have_all_met;
        !healthy.is_empty() && is_enough && 10 * clearly_low >= 9 * low.len()
    }

    pub(super) fn grade(&self, result: &DirectionResult) -> Option<Severity> {
        result.figure().map_or(Some(Severity::Error), |_| self.absolute(result).max(self.relative(result)))
    }

    pub(super) fn worst(&self, trial: &PairResult) -> Option<Severity> {
        self.grade(&trial.results[0]).max(self.grade(&trial.results[1]))
    }

    /// Whether a figure is slow in a way that sets it apart from the fleet.
    pub(super) fn stands_out(&self, result: &DirectionResult) -> bool {
        result.figure().is_some()
            && (self.relative(result).is_some() || !self.all_low && self.absolute(result).is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fleet::State;

    fn result(gbps: f32) -> DirectionResult {
        DirectionResult { state: State::Measured, gbps, ..DirectionResult::default() }
    }

    fn of_two(results: [f32; 2], cpu_bound: bool) -> Thresholds {
        Thresholds::new(
            &[PairResult { ends: [0, 1], results: results.map(result), alone: 0 }],
            2,
            cpu_bound,
            None,
        )
    }

    #[test]
    fn one_lucky_sample_does_not_condemn_the_other_direction() {
        let after = |retest: [f32; 2]| {
            let mut thresholds = of_two([2.0, 1.0], true);
            thresholds.revise(&retest.map(result));
            thresholds.relative(&result(1.0))
        };
        assert_eq!([after([1.1, 1.0]), after([1.9, 1.0])], [None, Some(Severity::Error)]);
    }

    #[test]
    fn a_host_that_runs_a_job_only_warns() {
        let relative = |others_gbps| {
            of_two([90.0, 90.0], false).relative(&DirectionResult { others_gbps, ..result(45.0) })
        };
        assert_eq!([relative(0.0), relative(45.0)], [Some(Severity::Error), Some(Severity::Warning)]);
    }
}
