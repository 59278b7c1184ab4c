//! A port's counters. A [`Sampler`] takes [`Sample`]s, and two samples give a [`Growth`].

mod catalogue;
mod sampler;

pub use catalogue::{Counter, Meaning};
pub use sampler::{SampledPort, Sampler};

use catalogue::{CATALOGUE, Unit};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// One port's counters at one moment. `serve` sends this as one object of names and numbers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    /// For a peer's sample, this is when it arrived.
    #[serde(skip, default = "Instant::now")]
    taken: Instant,
    /// The interface index of the active member of the bond under the port.
    #[serde(skip_serializing_if = "Option::is_none")]
    bond_active_member: Option<u64>,
    #[serde(flatten)]
    counts: BTreeMap<String, u64>,
}

impl Sample {
    pub fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    pub(super) fn remove(&mut self, meaning: Meaning) {
        self.counts.retain(|name, _| Counter::named(name).is_none_or(|counter| counter.meaning != meaning));
    }

    pub fn since(&self, earlier: &Self) -> Growth {
        let change = |counter: &'static Counter| {
            let (now, then) = (*self.counts.get(counter.name)?, *earlier.counts.get(counter.name)?);
            Some(match now.checked_sub(then) {
                None => (counter, Change::Reset),
                Some(by) if counter.is_saturated(now) => (counter, Change::Saturated(by)),
                Some(by) => (counter, Change::Grew(by)),
            })
        };
        Growth {
            elapsed: self.taken.saturating_duration_since(earlier.taken),
            bond_member_changed: self.bond_active_member.zip(earlier.bond_active_member).map(|(a, b)| a != b),
            changes: CATALOGUE.iter().filter_map(change).collect(),
        }
    }
}

/// What happened to one counter between two samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Grew(u64),
    /// The count fell, because somebody cleared it or it wrapped. How much it grew is unknown.
    Reset,
    /// The counter grew by this much and can hold no more, so the true growth may be larger.
    Saturated(u64),
}

impl Change {
    pub fn at_least(self) -> Option<u64> {
        match self {
            Self::Grew(by) | Self::Saturated(by) => Some(by),
            Self::Reset => None,
        }
    }
}

/// What happened to one port's counters between two samples.
#[derive(Clone, Debug, Default)]
pub struct Growth {
    pub elapsed: Duration,
    /// Whether another member of the bond has become the active one. `None` without an active member.
    pub bond_member_changed: Option<bool>,
    changes: Vec<(&'static Counter, Change)>,
}

impl Growth {
    pub fn changes(&self, meanings: &[Meaning]) -> impl Iterator<Item = (&'static Counter, Change)> {
        self.changes.iter().copied().filter(|(counter, _)| meanings.contains(&counter.meaning))
    }

    /// The growth of all counters with these meanings, with data in bytes. `None` if none of them tells.
    pub fn total(&self, meanings: &[Meaning]) -> Option<u64> {
        let amount = |(counter, change): (&Counter, Change)| {
            Some(change.at_least()?.saturating_mul(if counter.unit == Unit::Words { 4 } else { 1 }))
        };
        self.changes(meanings).filter_map(amount).reduce(u64::saturating_add)
    }
}

/// The growth in one second of counters that started at 0, from the names and numbers that `serve` sends.
#[cfg(test)]
impl<'a> FromIterator<(&'a str, u64)> for Growth {
    fn from_iter<I: IntoIterator<Item = (&'a str, u64)>>(pairs: I) -> Self {
        let now: BTreeMap<_, _> = pairs.into_iter().collect();
        let then = now.keys().map(|&name| (name, 0)).collect();
        let [now, then] =
            [now, then].map(|counts| serde_json::from_value::<Sample>(serde_json::json!(counts)));
        Self { elapsed: Duration::from_secs(1), ..now.unwrap().since(&then.unwrap()) }
    }
}
