//! A port's counters. A [`Sampler`] takes [`Sample`]s, and two samples give a [`Growth`].

mod catalogue;
mod history;
mod sampler;
mod sources;

pub use catalogue::{Counter, Meaning};
pub use history::{History, Total};
pub use sampler::{SampledPort, Sampler};
pub(super) use sources::{Files, Sockets};

use crate::name::Name;
use catalogue::Unit;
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
    /// An Ethernet statistic's key is `NAME@INTERFACE`, since a bond has several interfaces.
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
        let count = |(key, &now): (&String, &u64)| {
            let count = Count::of(key, Change::Reset)?;
            let change = match now.checked_sub(*earlier.counts.get(key)?) {
                None => Change::Reset,
                Some(by) if count.counter.is_saturated(now) => Change::Saturated(by),
                Some(by) => Change::Grew(by),
            };
            Some(Count { change, ..count })
        };
        Growth {
            elapsed: self.taken.saturating_duration_since(earlier.taken),
            bond_member_changed: self.bond_active_member.zip(earlier.bond_active_member).map(|(a, b)| a != b),
            counts: self.counts.iter().filter_map(count).collect(),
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
    /// The counter grew by this much since it was last read soundly, which was before the previous sample.
    Resumed(u64),
}

/// One counter, and its change between two samples.
#[derive(Clone, Debug)]
pub struct Count {
    counter: &'static Counter,
    /// The priority or queue that an Ethernet statistic covers, unless it covers all.
    pub priority: Option<u8>,
    /// The interface that an Ethernet statistic belongs to.
    pub interface: Option<Name>,
    pub change: Change,
}

impl Count {
    /// The counter that a sample keeps under `key`.
    fn of(key: &str, change: Change) -> Option<Self> {
        let ((counter, priority), interface) = match key.split_once('@') {
            Some((name, interface)) => (Counter::of_ethernet(name)?, Some(Name::new(interface))),
            None => ((Counter::named(key)?, None), None),
        };
        Some(Self { counter, priority, interface, change })
    }

    pub fn meaning(&self) -> Meaning {
        self.counter.meaning
    }

    /// Whether the counter is too wide to fill up, so that all ones is a failed read.
    pub fn is_wide(&self) -> bool {
        self.counter.is_wide()
    }

    fn scale(&self) -> u64 {
        if self.counter.unit == Unit::Words { 4 } else { 1 }
    }
    /// The counter's name, as its driver spells it.
    pub fn name(&self) -> String {
        self.counter.name.replace('#', &self.priority.unwrap_or(0).to_string())
    }

    /// How much the counter is known to have grown, with data in bytes.
    pub fn at_least(&self) -> u64 {
        let (Change::Grew(by) | Change::Saturated(by) | Change::Resumed(by)) = self.change else { return 0 };
        by.saturating_mul(self.scale())
    }
}

/// What happened to one port's counters between two samples.
#[derive(Clone, Debug, Default)]
pub struct Growth {
    pub elapsed: Duration,
    /// Whether another member of the bond has become the active one. `None` without an active member.
    pub bond_member_changed: Option<bool>,
    counts: Vec<Count>,
}

impl Growth {
    pub fn counts<'a>(&'a self, meanings: &[Meaning]) -> impl Iterator<Item = &'a Count> + use<'a> {
        let meanings = meanings.to_vec();
        self.counts.iter().filter(move |count| meanings.contains(&count.counter.meaning))
    }

    /// The largest growth of one counter with these meanings, for events that several counters count.
    pub fn most(&self, meanings: &[Meaning]) -> u64 {
        self.counts(meanings).map(Count::at_least).max().unwrap_or(0)
    }

    /// Whether there are counters with these meanings, and each one's growth in the elapsed time is known.
    pub fn is_exact(&self, meanings: &[Meaning]) -> bool {
        self.counts(meanings).map(|count| matches!(count.change, Change::Grew(_))).reduce(|a, b| a && b)
            == Some(true)
    }

    /// The growth of all counters with these meanings, with data in bytes. `None` if none of them tells.
    pub fn total(&self, meanings: &[Meaning]) -> Option<u64> {
        let known = self.counts(meanings).filter(|count| count.change != Change::Reset);
        known.map(Count::at_least).reduce(u64::saturating_add)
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
