//! Reduces one rail's matrix of pair results to the fewest suspects that explain it.
//!
//! Good pairs join hosts into groups. A host that stands alone, and is bad with two hosts that work with
//! others, is the culprit. Bad pairs between groups are a split. What remains is blamed pair by pair. This is
//! done first for what is broken, and then among the rest for what is slow.

use super::matrix::{PairResult, RailResults};
use super::message::DirectionResult;
use crate::model::fleet::State;
use std::collections::BTreeMap;

/// A suspect is a culprit once its pairs have been bad this often with nothing else running.
const PROOFS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Symptom {
    Broken,
    Slow,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    Host(u32),
    /// Groups of hosts that work among themselves and not with each other, the smallest first.
    Groups(Vec<Vec<u32>>),
    Pair([u32; 2]),
    Everyone,
}

/// The direction that fails, seen from the suspect host. For groups or a pair, seen from the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FaultDirection {
    Out,
    In,
    Both,
}

pub(super) struct Suspect {
    pub(super) scope: Scope,
    pub(super) symptom: Symptom,
    /// The indexes, in the rail's matrix, of the bad pairs that this suspect explains.
    pub(super) trials: Vec<usize>,
}

impl Symptom {
    fn in_trial(self, matrix: &RailResults, trial: &PairResult) -> bool {
        match self {
            Self::Broken => trial.is_broken(),
            Self::Slow => trial.results.iter().any(|result| matrix.thresholds.stands_out(result)),
        }
    }

    /// Whether each direction shows the symptom, by sending end. A test that failed outright shows it in
    /// neither.
    pub(super) fn in_directions(self, matrix: &RailResults, trial: &PairResult) -> [bool; 2] {
        let vague = trial.results.iter().all(|result| result.state == State::Failed);
        trial.results.map(|result: DirectionResult| match self {
            Self::Broken => !vague && matches!(result.state, State::Blocked | State::Failed),
            Self::Slow => matrix.thresholds.stands_out(&result),
        })
    }
}

impl Suspect {
    pub(super) fn is_proven(&self, matrix: &RailResults) -> bool {
        self.trials.iter().map(|&index| usize::from(matrix.trials[index].alone)).sum::<usize>() >= PROOFS
    }

    /// The index of the suspect's end in `trial`, if it is one of the two.
    pub(super) fn end_in(&self, trial: &PairResult) -> Option<usize> {
        trial.ends.iter().position(|end| match &self.scope {
            Scope::Host(host) | Scope::Pair([host, _]) => end == host,
            Scope::Groups(groups) => groups[0].binary_search(end).is_ok(),
            Scope::Everyone => false,
        })
    }

    pub(super) fn fault_direction(&self, matrix: &RailResults) -> Option<FaultDirection> {
        let (mut out, mut back, mut both) = (0, 0, 0);
        for trial in self.trials.iter().map(|&index| &matrix.trials[index]) {
            if let Some(end) = self.end_in(trial) {
                let bad = self.symptom.in_directions(matrix, trial);
                (out, back) = (out + usize::from(bad[end]), back + usize::from(bad[1 - end]));
                both += usize::from(bad == [true; 2]);
            }
        }
        // If a host's packets reach anybody, that direction works, and a split explains the rest.
        if self.symptom == Symptom::Broken && matches!(self.scope, Scope::Host(_)) && out.max(back) > both {
            (out, back) = (out - both, back - both);
        }
        // A stray bad figure the other way does not change the picture.
        match (out, back) {
            (0, 0) => None,
            _ if out > 2 * back => Some(FaultDirection::Out),
            _ if back > 2 * out => Some(FaultDirection::In),
            _ => Some(FaultDirection::Both),
        }
    }
}

/// Groups the hosts marked in `counts` by the good pairs that connect them: largest group first, each sorted.
pub(super) fn groups(matrix: &RailResults, counts: &[bool], symptom: Symptom) -> Vec<Vec<u32>> {
    let mut leader: Vec<u32> = (0..counts.len() as u32).collect();
    let root = |leader: &mut [u32], mut host: u32| {
        while leader[host as usize] != host {
            leader[host as usize] = leader[leader[host as usize] as usize];
            host = leader[host as usize];
        }
        host
    };
    for trial in matrix.trials.iter().filter(|trial| trial.ends.iter().all(|&end| counts[end as usize])) {
        if !trial.is_broken() && !symptom.in_trial(matrix, trial) {
            let [a, b] = trial.ends.map(|end| root(&mut leader, end));
            leader[a.max(b) as usize] = a.min(b);
        }
    }
    let mut groups = vec![Vec::new(); counts.len()];
    for host in (0..counts.len() as u32).filter(|&host| counts[host as usize]) {
        groups[root(&mut leader, host) as usize].push(host);
    }
    groups.retain(|group| !group.is_empty());
    groups.sort_by_key(|group| std::cmp::Reverse(group.len()));
    groups
}

/// The suspects of a rail. Pairs with a host that is not `present` are ignored, as they say nothing of its
/// partner.
pub(super) fn find(matrix: &RailResults, present: &[bool]) -> Vec<Suspect> {
    let mut counts = present.to_vec();
    let mut suspects = dead_hosts(matrix, &mut counts);
    for symptom in [Symptom::Broken, Symptom::Slow] {
        suspects.extend(explain(matrix, &mut counts, symptom));
    }
    suspects
}

/// The hosts that have left the schedule as dead, which are cleared from `counts`. Their proof stands even if
/// they worked earlier, or if their partners in it have since been lost.
fn dead_hosts(matrix: &RailResults, counts: &mut [bool]) -> Vec<Suspect> {
    let present = matrix.dead.iter().filter(|&&host| std::mem::take(&mut counts[host as usize]));
    let mut against: BTreeMap<_, _> = present.map(|&host| (host, Vec::new())).collect();
    for (index, trial) in matrix.trials.iter().enumerate().filter(|(_, trial)| trial.is_broken()) {
        for (host, partner) in [(0, 1), (1, 0)].map(|(host, partner)| (trial.ends[host], trial.ends[partner]))
        {
            let is_telling = trial.alone > 0 || counts[partner as usize];
            against.get_mut(&host).into_iter().for_each(|trials| trials.extend(is_telling.then_some(index)));
        }
    }
    let suspect = |(host, trials)| Suspect { scope: Scope::Host(host), symptom: Symptom::Broken, trials };
    against.into_iter().map(suspect).collect()
}

/// The suspects for one symptom. Each host that is blamed is cleared from `counts`.
fn explain(matrix: &RailResults, counts: &mut [bool], symptom: Symptom) -> Vec<Suspect> {
    let ends = |index: usize| matrix.trials[index].ends.map(|end| end as usize);
    let (mut bad, mut good) = (Vec::new(), vec![0; counts.len()]);
    for (index, trial) in matrix.trials.iter().enumerate() {
        if ends(index).iter().any(|&end| !counts[end]) || symptom == Symptom::Slow && trial.is_broken() {
            continue;
        }
        match symptom.in_trial(matrix, trial) {
            true => bad.push(index),
            false => ends(index).into_iter().for_each(|end| good[end] += 1),
        }
    }
    let suspect = |scope, trials| Suspect { scope, symptom, trials };
    if bad.len() >= 3 && good.iter().all(|&count| count == 0) {
        return vec![suspect(Scope::Everyone, bad)];
    }

    let mut against = vec![Vec::new(); counts.len()];
    for &index in &bad {
        let [a, b] = ends(index);
        for (host, _) in [(a, b), (b, a)].into_iter().filter(|&(_, witness)| good[witness] > 0) {
            against[host].push(index);
        }
    }
    let mut suspects = Vec::new();
    let mut blame = |counts: &mut [bool], host: usize, trials| {
        counts[host] = false;
        suspects.push(suspect(Scope::Host(host as u32), trials));
    };
    for host in (0..counts.len()).filter(|&host| good[host] == 0 && against[host].len() >= 2) {
        blame(counts, host, against[host].clone());
    }

    let mut groups = groups(matrix, counts, symptom);
    groups.retain(|group| group.len() > 1);
    let mut group_of = vec![None; counts.len()];
    for (index, group) in groups.iter().enumerate() {
        group.iter().for_each(|&host| group_of[host as usize] = Some(index));
    }
    let is_across =
        |index: usize| matches!(ends(index).map(|end| group_of[end]), [Some(a), Some(b)] if a != b);

    // A host that is bad with most of its own group is a culprit too, although a few pairs got by.
    for (host, mut trials) in against.into_iter().enumerate() {
        trials.retain(|&index| !is_across(index) && ends(index).iter().all(|&end| counts[end]));
        if trials.len() >= 3 && trials.len() >= 4 * good[host] {
            blame(counts, host, trials);
        }
    }
    bad.retain(|&index| ends(index).iter().all(|&end| counts[end]));
    let (across, mut rest): (Vec<_>, Vec<_>) = bad.into_iter().partition(|&index| is_across(index));
    if across.len() >= 2 {
        let mut involved = vec![false; groups.len()];
        across
            .iter()
            .flat_map(|&index| ends(index))
            .filter_map(|end| group_of[end])
            .for_each(|group| involved[group] = true);
        let sides =
            groups.into_iter().zip(involved).filter_map(|(group, involved)| involved.then_some(group));
        suspects.push(suspect(Scope::Groups(sides.rev().collect()), across));
    } else {
        rest.extend(across);
    }
    suspects.extend(rest.into_iter().map(|index| {
        let (trial, [a, b]) = (&matrix.trials[index], matrix.trials[index].ends);
        let pair = match symptom.in_directions(matrix, trial) {
            [true, false] => [a, b],
            [false, true] => [b, a],
            _ => [a.min(b), a.max(b)],
        };
        suspect(Scope::Pair(pair), vec![index])
    }));
    suspects
}
