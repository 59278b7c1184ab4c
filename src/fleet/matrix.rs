//! What is known of one rail, and how a figure on it is judged.

use super::Member;
use super::message::{Leg, Load, Outcome};
use super::rails::Rail;
use crate::diagnose::kinds::{ADAPTER_FAULT, DATA_CORRUPTION};
use crate::diagnose::{Severity, Side, Told, speed};
use crate::median::median;
use rdmakit_verbs::Mtu;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

/// Shares of the median, as `check` has them of the ceiling.
pub(super) const PASS: f32 = speed::PASS as f32;
pub(super) const WARN: f32 = speed::WARN as f32;

/// Where millions of pairs fail, more of their causes would only fill the memory.
const MOST_CAUSES: usize = 10_000;

/// One pair, both ways.
#[derive(Clone, Copy)]
pub(super) struct Trial {
    /// The client first.
    pub(super) ends: [u32; 2],
    /// By sender.
    pub(super) legs: [Leg; 2],
    /// How often it has been tested with nothing else running.
    pub(super) alone: u8,
}

impl Trial {
    pub(super) fn is_broken(&self) -> bool {
        self.legs.iter().any(|leg| leg.figure().is_none())
    }

    pub(super) fn names(&self, members: &[Member]) -> String {
        self.ends.map(|end| members[end as usize].name.as_str()).join(" with ")
    }

    /// The host that a cause lies in, if it lies in one.
    pub(super) fn seat(&self, cause: &Told) -> Option<u32> {
        [Side::Local, Side::Remote].iter().position(|&side| side == cause.side).map(|end| self.ends[end])
    }
}

/// Many senders to one host.
pub(super) struct Convergence {
    pub(super) target: u32,
    pub(super) senders: Vec<(u32, Outcome)>,
    pub(super) elapsed: Duration,
}

pub(super) struct Sheet {
    pub(super) rail: Rail,
    pub(super) load: Load,
    pub(super) trials: Vec<Trial>,
    pub(super) yardstick: Yardstick,
    /// By trial, for those that were explained.
    pub(super) diagnoses: HashMap<usize, Outcome>,
    /// By trial: why it broke, where its client said.
    pub(super) causes: BTreeMap<usize, Told>,
    /// The trials that passed alone, and whether they had been broken rather than slow.
    pub(super) cleared: Vec<(usize, bool)>,
    /// By member, as the tests found it. The soft device has none until it is opened.
    pub(super) mtus: Vec<Option<Mtu>>,
    pub(super) convergence: Option<Convergence>,
}

/// No load excuses these, so once is enough and no retest clears them.
fn is_grave(cause: &Told) -> bool {
    cause.severity == Severity::Error && [DATA_CORRUPTION.id, ADAPTER_FAULT.id].contains(&cause.id.as_str())
}

impl Sheet {
    /// A trial keeps its first cause, unless a grave one follows.
    pub(super) fn keep_cause(&mut self, trial: usize, outcome: &Outcome) {
        let broken = outcome.legs.iter().any(|leg| leg.figure().is_none());
        let Some(cause) = outcome.causes.first().filter(|_| broken && self.grave(trial).is_none()) else {
            return;
        };
        if is_grave(cause) || !self.causes.contains_key(&trial) && self.causes.len() < MOST_CAUSES {
            self.causes.insert(trial, cause.clone());
        }
    }

    pub(super) fn grave(&self, trial: usize) -> Option<&Told> {
        self.causes.get(&trial).filter(|cause| is_grave(cause))
    }

    /// One line for each sort of cause that these trials had.
    pub(super) fn quote_causes(
        &self,
        members: &[Member],
        trials: impl IntoIterator<Item = usize>,
    ) -> Vec<String> {
        let mut seen = HashSet::new();
        let causes = trials.into_iter().filter_map(|index| Some((index, self.causes.get(&index)?)));
        let quote = |(index, cause): (usize, &Told)| {
            format!("{} failed with {}: {}", self.trials[index].names(members), cause.id, cause.summary)
        };
        causes.filter(|(_, cause)| seen.insert(&cause.id)).take(5).map(quote).collect()
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Yardstick {
    pub(super) median: Option<f32>,
    pub(super) minimum: Option<f32>,
    software: bool,
    /// Most figures are below their ceiling or the minimum, so being so singles nobody out.
    pub(super) all_low: bool,
}

impl Yardstick {
    /// The median is that of the hosts' medians: one slow host of three is in most pairs, but is still one host.
    pub(super) fn new(trials: &[Trial], hosts: usize, software: bool, minimum: Option<f32>) -> Self {
        let (mut by_host, mut low, mut all) = (vec![Vec::new(); hosts], 0, 0);
        let mut yardstick = Self { median: None, minimum, software, all_low: false };
        for trial in trials {
            for leg in trial.legs.iter().filter(|leg| leg.figure().is_some()) {
                trial.ends.iter().for_each(|&end| by_host[end as usize].push(leg.gbps));
                (low, all) = (low + usize::from(yardstick.absolute(leg).is_some()), all + 1);
            }
        }
        yardstick.median =
            median(&mut by_host.iter_mut().filter_map(|figures| median(figures)).collect::<Vec<_>>());
        // Of three hosts, one that is slow both ways makes two figures in three low.
        yardstick.all_low = 4 * low > 3 * all;
        yardstick
    }

    pub(super) fn absolute(&self, leg: &Leg) -> Option<Severity> {
        leg.slowness.max(self.missed_minimum(leg).map(|_| Severity::Error))
    }

    pub(super) fn missed_minimum(&self, leg: &Leg) -> Option<f32> {
        self.minimum.filter(|&minimum| leg.gbps < minimum)
    }

    pub(super) fn relative(&self, leg: &Leg) -> Option<Severity> {
        let share = leg.gbps / self.median?;
        // A link that does all that it can is only of another kind than the rest.
        let at_its_ceiling = leg.ceiling_gbps.is_some() && leg.slowness.is_none();
        match share {
            ..WARN if !at_its_ceiling => Some(Severity::Error),
            // CPUs differ by more than links do.
            ..PASS if !self.software => Some(Severity::Warning),
            _ => None,
        }
    }

    pub(super) fn grade(&self, leg: &Leg) -> Option<Severity> {
        leg.figure().map_or(Some(Severity::Error), |_| self.absolute(leg).max(self.relative(leg)))
    }

    /// Whether a figure is slow in a way that sets it apart from the fleet.
    pub(super) fn stands_out(&self, leg: &Leg) -> bool {
        leg.figure().is_some()
            && (self.relative(leg).is_some() || !self.all_low && self.absolute(leg).is_some())
    }
}
