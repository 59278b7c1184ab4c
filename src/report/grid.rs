//! One rail's pairs as a matrix of bounded size, for the terminal and the HTML page to draw. In a large fleet
//! a square stands for a block of hosts and shows the worst pair in it, so that no fault is averaged away.

use super::escape;
use super::tables::gbps;
use crate::model::Verdict;
use crate::model::fleet::{Cell, Fleet, RailRecord, State};
use crate::model::hostlist::natural;
use std::collections::HashMap;

/// How a square is coloured and marked, from best to worst.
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

    /// A character for the shade, so that colour is never the only sign.
    pub(super) fn mark(self) -> char {
        ['.', 's', 'S', '?', 'X'][self as usize]
    }

    pub(super) fn meaning(self) -> &'static str {
        ["ok", "slow", "too slow", "arrives, but no answer returns", "fails"][self as usize]
    }
}

/// Orders pairs from the worst shade to the best, and within a shade from the slowest.
pub(super) fn worst_first(a: &Cell, b: &Cell) -> std::cmp::Ordering {
    Shade::of(b).cmp(&Shade::of(a)).then(a.gbps.unwrap_or(0.0).total_cmp(&b.gbps.unwrap_or(0.0)))
}

pub(super) struct Grid<'a> {
    pub(super) name: &'a str,
    rail: Option<&'a RailRecord>,
    /// For each row and column, its first host's escaped name, marked if all of its hosts were lost.
    pub(super) labels: Vec<String>,
    hosts_per_square: usize,
    /// The worst pair of each square, row after row.
    squares: Vec<Option<&'a Cell>>,
    host_count: usize,
    pair_count: usize,
}

impl<'a> Grid<'a> {
    /// A grid for each rail that has pairs, with at most `side` squares along a side.
    pub(super) fn all(fleet: &'a Fleet, side: usize) -> Vec<Self> {
        let mut lost: HashMap<&str, bool> = fleet.pairs.hosts.iter().map(|name| (&**name, false)).collect();
        lost.extend(fleet.hosts.iter().map(|host| (&*host.name, host.lost)));
        let mut hosts: Vec<_> = lost.into_iter().collect();
        hosts.sort_by_cached_key(|(name, _)| natural(name));
        let hosts_per_square = hosts.len().div_ceil(side).max(1);
        let label = |block: &[(&str, bool)]| {
            escape(block[0].0) + if block.iter().all(|&(_, lost)| lost) { " (lost)" } else { "" }
        };
        let labels: Vec<_> = hosts.chunks(hosts_per_square).map(label).collect();
        let row_of: HashMap<_, _> =
            hosts.iter().enumerate().map(|(index, &(name, _))| (name, index / hosts_per_square)).collect();
        let row_of: Vec<_> = fleet.pairs.hosts.iter().map(|name| row_of[&**name]).collect();
        let empty = |name: &'a String| Self {
            name,
            rail: fleet.rails.iter().find(|rail| rail.name == *name),
            labels: labels.clone(),
            hosts_per_square,
            squares: vec![None; labels.len() * labels.len()],
            host_count: hosts.len(),
            pair_count: 0,
        };
        let mut grids: Vec<_> = fleet.pairs.rails.iter().map(empty).collect();
        for cell in &fleet.pairs.cells {
            let grid = &mut grids[usize::from(cell.rail)];
            let square =
                &mut grid.squares[row_of[cell.from as usize] * labels.len() + row_of[cell.to as usize]];
            if square.is_none_or(|worst| worst_first(cell, worst).is_lt()) {
                *square = Some(cell);
            }
            grid.pair_count += 1;
        }
        grids.retain(|grid| grid.pair_count > 0);
        grids
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = (&String, &[Option<&'a Cell>])> {
        self.labels.iter().zip(self.squares.chunks(self.labels.len()))
    }

    /// The shades that occur, for the legend.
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
        let (hosts, all) = (self.host_count, self.host_count * self.host_count.saturating_sub(1));
        let mut lines = vec![format!(
            "{hosts} hosts, {} of {all} directed pairs tested{}",
            self.pair_count,
            median.unwrap_or_default()
        )];
        lines.extend(self.rail.and_then(|rail| super::tables::traffic_class(rail.traffic_class?, false)));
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
