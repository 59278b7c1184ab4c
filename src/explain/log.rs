//! All that is kept of a job's logs. Its size is bounded, however long they are.

use super::event::{Entry, Event, HostName, Place, What, status};
use super::facts::{ANY_HOST, Facts, Topic};
use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};

/// The most distinct events that are kept: two for each rail of a thousand hosts, and some more.
pub const MOST_EVENTS: usize = 20_000;
/// How many events of each sort are kept beyond that, so that a flood of one cannot hide another.
const RESERVED: usize = 8;
/// The most that are kept of a sort which is only ever quoted.
const MOST_ECHOES: usize = 1000;
const MOST_WRITERS: usize = 64;

#[derive(Default)]
pub struct Log {
    pub files: Vec<String>,
    pub entries: Vec<Entry>,
    pub facts: Facts,
    /// Some of the hosts that wrote lines, by whatever names the lines give.
    pub writers: BTreeSet<HostName>,
    /// The most hosts and ranks that any NCCL communicator has.
    pub nodes: Option<u32>,
    pub ranks: u32,
    pub uses_gpu_memory: bool,
    /// Some line is at NCCL's level INFO, at which it prints its settings.
    pub has_nccl_info: bool,
    /// Ray has shown one host's line in place of several hosts' like ones.
    pub is_folded: bool,
    /// The lines that were read, and how many of them have a known shape or header.
    pub lines: u64,
    pub known_lines: u64,
    /// Events that could have changed who is blamed were not kept.
    pub has_overflowed: bool,
    /// Positions in `entries`, by the hash of the event.
    positions: HashMap<u64, usize>,
    hasher: RandomState,
    counts: HashMap<What, usize>,
}

impl Log {
    /// Counts the lines of `new`, and keeps it if its event is new and there is room.
    pub fn add(&mut self, new: Entry) {
        let hash = self.hasher.hash_one(&new.event);
        let known = self.positions.get(&hash).map(|&position| &mut self.entries[position]);
        if let Some(known) = known.filter(|known| known.event == new.event) {
            known.lines += 1;
            known.lines_of_process += u64::from((known.pid, known.first.file) == (new.pid, new.first.file));
            known.last = new.first;
            return;
        }
        let Event { what, .. } = new.event;
        let is_echo =
            matches!(what, What::Echo | What::Exit | What::Completion(None | Some(status::FLUSHED)));
        let count = self.counts.entry(what).or_default();
        let has_room = self.entries.len() < MOST_EVENTS && !(is_echo && *count >= MOST_ECHOES);
        if has_room || *count < RESERVED {
            *count += 1;
            self.positions.insert(hash, self.entries.len());
            self.entries.push(new);
        } else {
            self.has_overflowed |= !is_echo;
        }
    }

    pub fn add_writer(&mut self, host: &HostName) {
        if self.writers.len() < MOST_WRITERS && !self.writers.contains(host) {
            self.writers.insert(host.clone());
        }
    }

    /// Whether `name` is a host's own, and not just an address that some host has.
    pub fn is_host(&self, name: &HostName) -> bool {
        name.ip().is_none() || self.writers.contains(name)
    }

    /// A fact about `host`, or else what all hosts that tell it agree on.
    pub fn about(&self, topic: Topic, host: Option<&HostName>, detail: &str) -> Option<&str> {
        let own = host.and_then(|host| self.facts.get(topic, format_args!("{host} {detail}")));
        own.or_else(|| self.facts.get(topic, format_args!("{ANY_HOST} {detail}")))
    }

    /// The value of one of NCCL's settings on `host`. NCCL prints each that is set, so other hosts' lines
    /// count only for a host whose own are missing.
    pub fn setting(&self, host: Option<&HostName>, name: &str) -> Option<&str> {
        match host.filter(|_| self.told_by(Topic::Ports, host).is_some() && !self.is_folded) {
            Some(host) => self.facts.get(Topic::Setting, format_args!("{host} {name}")),
            None => self.about(Topic::Setting, host, name),
        }
    }

    /// A fact that `host` itself has told.
    pub fn told_by(&self, topic: Topic, host: Option<&HostName>) -> Option<&str> {
        self.facts.get(topic, format_args!("{} ", host?))
    }

    /// Records a fact for [`Self::about`] and [`Self::told_by`].
    pub fn learn_about(&mut self, topic: Topic, host: Option<&HostName>, detail: &str, value: &str) {
        for host in host.map(HostName::as_str).into_iter().chain([ANY_HOST]) {
            self.facts.learn(topic, format_args!("{host} {detail}"), value);
        }
    }

    /// `FILE:LINE`.
    pub fn cite(&self, place: Place) -> String {
        format!("{}:{}", self.files[place.file], place.line)
    }
}
