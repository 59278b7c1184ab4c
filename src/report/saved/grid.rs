//! One rail's pairs as a square of bounded size. In a large fleet a square stands for a block of hosts
//! and shows the worst pair in it, so that no fault is averaged away.

use super::gbps;
use crate::model::Verdict;
use crate::model::fleet::{Cell, Fleet, RailRecord, State};
use crate::model::hostlist::natural;
use std::collections::HashMap;

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Shade {
    Good,
    Slow,
    VerySlow,
    Unanswered,
    Broken,
}

impl Shade {
    pub(super) const ALL: [Self; 5] =
        [Self::Good, Self::Slow, Self::VerySlow, Self::Unanswered, Self::Broken];

    pub(super) fn of(cell: &Cell) -> Self {
        match (cell.verdict, cell.state) {
            (Verdict::Pass, _) => Self::Good,
            (Verdict::Warn, _) => Self::Slow,
            (_, State::Measured) => Self::VerySlow,
            (_, State::Unanswered) => Self::Unanswered,
            _ => Self::Broken,
        }
    }

    /// Colour is never the only sign.
    pub(super) fn mark(self) -> char {
        ['.', 's', 'S', '?', 'X'][self as usize]
    }

    pub(super) fn meaning(self) -> &'static str {
        ["ok", "slow", "too slow", "arrives, but no answer returns", "fails"][self as usize]
    }
}

/// Less is worse.
pub(super) fn badness(a: &Cell, b: &Cell) -> std::cmp::Ordering {
    Shade::of(b).cmp(&Shade::of(a)).then(a.gbps.unwrap_or(0.0).total_cmp(&b.gbps.unwrap_or(0.0)))
}

pub(super) struct Grid<'a> {
    pub(super) name: &'a str,
    pub(super) rail: Option<&'a RailRecord>,
    /// The first host of each row and column, and whether all of its hosts were lost.
    pub(super) labels: Vec<(&'a str, bool)>,
    pub(super) hosts_per_square: usize,
    squares: Vec<Option<&'a Cell>>,
    hosts: usize,
    pairs: usize,
}

impl<'a> Grid<'a> {
    /// One for each rail, with at most `side` squares a side.
    pub(super) fn all(fleet: &'a Fleet, side: usize) -> Vec<Self> {
        let mut lost: HashMap<&str, bool> = fleet.pairs.hosts.iter().map(|name| (&**name, false)).collect();
        lost.extend(fleet.hosts.iter().map(|host| (&*host.name, host.lost)));
        let mut hosts: Vec<_> = lost.into_iter().collect();
        hosts.sort_by_cached_key(|(name, _)| natural(name));
        let per = hosts.len().div_ceil(side).max(1);
        let labels: Vec<_> =
            hosts.chunks(per).map(|block| (block[0].0, block.iter().all(|host| host.1))).collect();
        let place: HashMap<_, _> =
            hosts.iter().enumerate().map(|(index, host)| (host.0, index / per)).collect();
        let place: Vec<_> = fleet.pairs.hosts.iter().map(|name| place[&**name]).collect();
        let empty = |name: &'a String| Self {
            name,
            rail: fleet.rails.iter().find(|rail| rail.name == *name),
            labels: labels.clone(),
            hosts_per_square: per,
            squares: vec![None; labels.len() * labels.len()],
            hosts: hosts.len(),
            pairs: 0,
        };
        let mut grids: Vec<_> = fleet.pairs.rails.iter().map(empty).collect();
        for cell in &fleet.pairs.cells {
            let grid = &mut grids[usize::from(cell.rail)];
            let square =
                &mut grid.squares[place[cell.from as usize] * labels.len() + place[cell.to as usize]];
            if square.is_none_or(|worst| badness(cell, worst).is_lt()) {
                *square = Some(cell);
            }
            grid.pairs += 1;
        }
        grids.retain(|grid| grid.pairs > 0);
        grids
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = (&(&'a str, bool), &[Option<&'a Cell>])> {
        self.labels.iter().zip(self.squares.chunks(self.labels.len()))
    }

    pub(super) fn shades(&self) -> impl Iterator<Item = Shade> {
        Shade::ALL
            .into_iter()
            .filter(|&shade| self.squares.iter().flatten().any(|cell| Shade::of(cell) == shade))
    }

    pub(super) fn caption(&self) -> Vec<String> {
        let median = self
            .rail
            .and_then(|rail| rail.median_gbps)
            .map(|median| format!(", median {} Gb/s", gbps(median)));
        let (hosts, all) = (self.hosts, self.hosts * self.hosts.saturating_sub(1));
        let mut lines = vec![format!(
            "{hosts} hosts, {} of {all} directed pairs tested{}",
            self.pairs,
            median.unwrap_or_default()
        )];
        if self.rail.is_some_and(|rail| rail.software) {
            lines.push("a software device, so the figures describe CPUs and not an adapter".into());
        }
        lines.push(match self.hosts_per_square {
            1 => "rows send to columns; figures are Gb/s".into(),
            per => format!(
                "rows send to columns; each stands for {per} hosts from the one named, and shows the worst \
                 pair"
            ),
        });
        lines
    }
}
