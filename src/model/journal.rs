//! The journal of a `mesh` run: its results in the order in which they came. `--json` prints it ahead of
//! everything else, so that a run that was killed can still be shown.

use super::fleet::{Cell, Culprit, Fleet, HostRecord, MAX_PAIRS, Pairs, RailRecord, State};
use super::{FindingRecord, Verdict};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Entry {
    /// Comes first. Other entries give hosts and rails by their indexes here.
    Fleet {
        hosts: Vec<String>,
        rails: Vec<String>,
    },
    Pairs(Vec<ShortCell>),
    /// Takes the place of what was recorded of these pairs.
    Retests(Vec<ShortCell>),
    /// Takes the place of the one before.
    Standing(Standing),
}

/// What the run would report if it ended now.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Standing {
    pub lost: Vec<u32>,
    pub rails: Vec<RailRecord>,
    pub culprits: Vec<Culprit>,
    pub findings: Vec<FindingRecord>,
}

/// A [`Cell`] as a list: rail, from, to, verdict, state, Gb/s, ceiling, and whether it was tested alone.
#[derive(Serialize, Deserialize)]
pub struct ShortCell(u8, u32, u32, Verdict, State, Option<f32>, Option<f32>, bool);

impl From<Cell> for ShortCell {
    fn from(cell: Cell) -> Self {
        Self(
            cell.rail,
            cell.from,
            cell.to,
            cell.verdict,
            cell.state,
            cell.gbps,
            cell.ceiling_gbps,
            cell.alone,
        )
    }
}

/// Builds a fleet from the entries of a journal, which anybody may have written.
#[derive(Default)]
pub struct Replay {
    pairs: Pairs,
    retests: HashMap<(u8, u32, u32), Cell>,
    standing: Standing,
}

impl Replay {
    pub fn add(&mut self, entry: Entry) -> Result<(), String> {
        let (hosts, rails) = (self.pairs.hosts.len(), self.pairs.rails.len());
        let known = |ShortCell(rail, from, to, verdict, state, gbps, ceiling_gbps, alone)| {
            let is_known = usize::from(rail) < rails && (from.max(to) as usize) < hosts;
            is_known.then_some(Cell { from, to, rail, state, verdict, alone, gbps, ceiling_gbps })
        };
        match entry {
            Entry::Fleet { .. } if hosts + rails > 0 => {
                return Err("it holds more than one run; save each in its own file".into());
            }
            Entry::Fleet { hosts, rails }
                if hosts.len() > super::hostlist::MOST_HOSTS || rails.len() > 256 =>
            {
                return Err("its journal has too many hosts or rails".into());
            }
            Entry::Fleet { hosts, rails } => (self.pairs.hosts, self.pairs.rails) = (hosts, rails),
            Entry::Pairs(cells) => self.pairs.cells.extend(cells.into_iter().filter_map(known)),
            Entry::Retests(cells) => {
                let cells = cells.into_iter().filter_map(known);
                self.retests.extend(cells.map(|cell| ((cell.rail, cell.from, cell.to), cell)));
            }
            Entry::Standing(standing) => self.standing = standing,
        }
        let fits = self.pairs.cells.len() + self.retests.len() <= MAX_PAIRS;
        if fits { Ok(()) } else { Err(format!("its journal has more than {MAX_PAIRS} pairs")) }
    }

    pub fn finish(self) -> (Fleet, Vec<FindingRecord>) {
        let Self { mut pairs, mut retests, standing: Standing { lost, rails, culprits, findings } } = self;
        for cell in &mut pairs.cells {
            *cell = retests.remove(&(cell.rail, cell.from, cell.to)).unwrap_or(*cell);
        }
        let record = |name: &String| HostRecord { name: name.clone(), ..HostRecord::default() };
        let mut hosts: Vec<_> = pairs.hosts.iter().map(record).collect();
        for index in lost {
            hosts.get_mut(index as usize).into_iter().for_each(|host| host.lost = true);
        }
        (Fleet { hosts, rails, culprits, many_to_one: Vec::new(), pairs }, findings)
    }
}
