//! Follows one port's counters through many samples, in which a counter may be unreadable for a while, be
//! reset, or read low by mistake and come back.

use super::{Change, Count, Growth, Meaning, Sample};
use std::collections::BTreeMap;
use std::time::Instant;

/// A count that returns from a fall of less than this may just as well have been reset and grown again.
const TELLING_FALL: u64 = 3;

#[derive(Default)]
pub struct History {
    counters: BTreeMap<String, Last>,
    taken: Option<Instant>,
    bond_active_member: Option<u64>,
}

struct Last {
    count: Count,
    value: u64,
    read_at: Instant,
    /// What the counter held before it fell, until it moves again.
    fell_from: Option<u64>,
}

/// A counter as it stands.
#[derive(Clone, Debug)]
pub struct Total {
    pub count: Count,
    /// With data in bytes.
    pub value: u64,
    pub saturated: bool,
}

impl History {
    /// The growth since the last sample. A counter that is seen for the first time has none, so old counts
    /// never show as growth.
    pub fn advance(&mut self, sample: Sample) -> Growth {
        let previous = self.taken.replace(sample.taken);
        let earlier_member = std::mem::replace(&mut self.bond_active_member, sample.bond_active_member);
        let mut counts = Vec::with_capacity(sample.counts.len());
        for (key, now) in sample.counts {
            if let Some(last) = self.counters.get_mut(&key) {
                last.count.change = last.change_to(now, Some(last.read_at) == previous);
                last.read_at = sample.taken;
                counts.push(last.count.clone());
            } else if let Some(count) = Count::of(&key, Change::Grew(0)) {
                self.counters.insert(key, Last { count, value: now, read_at: sample.taken, fell_from: None });
            }
        }
        Growth {
            elapsed: previous.map(|then| sample.taken.saturating_duration_since(then)).unwrap_or_default(),
            bond_member_changed: sample.bond_active_member.zip(earlier_member).map(|(a, b)| a != b),
            counts,
        }
    }

    /// The counters of the last sample. A fall shows only once a second sample has borne it out.
    pub fn totals(&self) -> Vec<Total> {
        let total = |last: &Last| {
            let value = last.fell_from.filter(|_| last.count.change == Change::Reset).unwrap_or(last.value);
            let (count, saturated) = (last.count.clone(), last.count.counter.is_saturated(value));
            Total { value: value.saturating_mul(count.scale()), count, saturated }
        };
        self.counters.values().filter(|last| Some(last.read_at) == self.taken).map(total).collect()
    }

    /// Whether any sample has had a counter with this meaning.
    pub fn has(&self, meaning: Meaning) -> bool {
        self.counters.values().any(|last| last.count.meaning() == meaning)
    }
}

impl Last {
    fn change_to(&mut self, now: u64, was_just_read: bool) -> Change {
        let then = std::mem::replace(&mut self.value, now);
        let counter = self.count.counter;
        if now < then {
            // A reading of all ones is no count to come back to.
            self.fell_from = self
                .fell_from
                .max(Some(then).filter(|&then| !counter.is_saturated(then) || !counter.is_wide()));
            return Change::Reset;
        }
        let high = self.fell_from.take_if(|_| now != then);
        let returned_to = high.filter(|&high| now >= high && high - then >= TELLING_FALL);
        let by = now - returned_to.unwrap_or(then);
        if counter.is_saturated(now) {
            // A wide counter gives all ones when its device has failed, and does not get there by counting.
            Change::Saturated(if counter.is_wide() { 0 } else { by })
        } else if returned_to.is_some() || !was_just_read {
            Change::Resumed(by)
        } else {
            Change::Grew(by)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Change::*;
    use std::time::Duration;

    fn changes(name: &str, values: &[Option<u64>]) -> Vec<Change> {
        let (mut history, start) = (History::default(), Instant::now());
        let advance = |(second, value): (u64, &Option<u64>)| {
            let counts = value.iter().map(|&value| (name.to_owned(), value)).collect();
            let sample =
                Sample { taken: start + Duration::from_secs(second), bond_active_member: None, counts };
            Some(history.advance(sample).counts.first()?.change)
        };
        (0..).zip(values).filter_map(advance).collect()
    }

    #[test]
    fn only_what_was_really_counted_is_growth() {
        let read =
            |name, values: &[u64]| changes(name, &values.iter().copied().map(Some).collect::<Vec<_>>());
        assert_eq!(read("symbol_error", &[500, 500, 0, 4]), [Grew(0), Reset, Grew(4)]);
        assert_eq!(read("symbol_error", &[512, 5, 5, 513, 515]), [Reset, Grew(0), Resumed(1), Grew(2)]);
        assert_eq!(read("symbol_error", &[65_530, 65_535, 65_535]), [Saturated(5), Saturated(0)]);
        assert_eq!(read("link_downed", &[1, 0, 1]), [Reset, Grew(1)]);
        assert_eq!(read("packet_seq_err", &[7, u32::MAX.into(), 7, 9]), [Saturated(0), Reset, Grew(2)]);
        assert_eq!(read("port_xmit_data", &[u32::MAX.into(), u32::MAX.into()]), [Saturated(0)]);
        assert_eq!(changes("link_downed", &[None, Some(9), None, Some(10), Some(10)]), [Resumed(1), Grew(0)]);
    }
}
