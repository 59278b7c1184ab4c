//! Turns a run's results into entries of its journal as they come.

use super::matrix::RailResults;
use super::self_check::QUIET;
use super::tester::PairTester;
use super::{Member, MeshPlan, Progress, summary};
use crate::model::journal::{Entry, Standing};
use std::time::Instant;

/// Launchers pass output on line by line, and cut long lines.
const CELLS_PER_ENTRY: usize = 24;

#[derive(Default)]
pub(super) struct JournalWriter {
    /// For each rail, how many trials have been written.
    written: Vec<usize>,
    /// How many hosts are lost, and when the latest loss was seen.
    losses: (usize, Option<Instant>),
    /// How many hosts were lost, and how many hard errors seen, at the latest standing. It is `None` if a
    /// new one is due.
    faults: Option<[usize; 2]>,
}

impl JournalWriter {
    /// `retested` has, for each rail, the trials that have changed since the last update.
    pub(super) fn update(
        &mut self,
        tester: &dyn PairTester,
        matrices: &[RailResults],
        retested: &[Vec<usize>],
        plan: &MeshPlan,
        progress: &dyn Progress,
    ) {
        let (members, now) = (tester.members(), tester.now());
        if self.written.is_empty() {
            self.written = vec![0; matrices.len()];
            let hosts = members.iter().map(|member| member.name.to_string()).collect();
            let rails = matrices.iter().map(|matrix| matrix.rail.name.clone()).collect();
            progress.record(&mut [Entry::Fleet { hosts, rails }].into_iter());
        }
        let present: Vec<_> = members.iter().map(Member::is_present).collect();
        for (rail, matrix) in (0..=u8::MAX).zip(matrices) {
            let written = std::mem::replace(&mut self.written[usize::from(rail)], matrix.trials.len());
            let write = |trials: &mut dyn Iterator<Item = usize>, entry: fn(_) -> Entry| {
                let mut cells =
                    trials.filter_map(|index| summary::cells(matrix, rail, index, &present)).flatten();
                progress.record(&mut std::iter::from_fn(|| {
                    let cells: Vec<_> = cells.by_ref().take(CELLS_PER_ENTRY).map(Into::into).collect();
                    (!cells.is_empty()).then(|| entry(cells))
                }));
            };
            write(&mut (written..matrix.trials.len()), Entry::Pairs);
            write(&mut retested[usize::from(rail)].iter().copied(), Entry::Retests);
        }
        let hard_errors = |matrix: &RailResults| {
            matrix.causes.keys().filter(|&&index| matrix.hard_error(index).is_some()).count()
        };
        let faults = [present.iter().filter(|&&is| !is).count(), matrices.iter().map(hard_errors).sum()];
        if faults[0] != self.losses.0 {
            self.losses = (faults[0], Some(now));
        }
        self.faults.take_if(|_| retested.iter().any(|trials| !trials.is_empty()));
        // A launcher that kills a job may reach other ranks first, and they are no culprits for that.
        let is_settled = self.losses.1.is_none_or(|seen| now >= seen + QUIET);
        if is_settled && self.faults.replace(faults) != Some(faults) {
            let (fleet, findings) = summary::so_far(members, matrices, plan);
            let standing = Standing {
                lost: (0..)
                    .zip(members)
                    .filter(|(_, member)| member.gone.is_some())
                    .map(|(at, _)| at)
                    .collect(),
                rails: fleet.rails,
                culprits: fleet.culprits,
                findings: findings.into_iter().map(Into::into).collect(),
            };
            progress.record(&mut [Entry::Standing(standing)].into_iter());
        }
    }
}
