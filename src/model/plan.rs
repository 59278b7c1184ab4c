//! `Plan`: every setting of one measurement. Both ends work from the same plan, so they cannot disagree.

use super::{Features, Service};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::time::Duration;

pub const MAX_SIZE: u32 = 1 << 30;
pub const MAX_QPS: u32 = 16_384;
const MAX_THREADS: u32 = 256;
const MAX_DEPTH: u32 = 1 << 16;
/// A work request's 64-bit id must hold a message's number beside its queue pair's index.
const MAX_COUNT: u64 = 1 << 44;
const MAX_TIME: Duration = Duration::from_secs(366 * 86_400);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Op {
    Write,
    Read,
    Send,
    WriteImm,
    FetchAdd,
    CompareSwap,
    /// Messages through the flow-controlled channel
    Channel,
}

impl Op {
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::FetchAdd | Self::CompareSwap)
    }

    /// Whether the data comes back in the answer, rather than going out in the request.
    pub fn fetches(self) -> bool {
        self == Self::Read || self.is_atomic()
    }

    /// Whether each message uses up a receive at the target.
    pub fn is_two_sided(self) -> bool {
        matches!(self, Self::Send | Self::WriteImm)
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(clap::ValueEnum::to_possible_value(self).as_ref().map_or("", |value| value.get_name()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// Keep the queues full.
    Bandwidth,
    /// One message at a time, each timed.
    Latency,
}

/// Which end starts the operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Direction {
    /// The client.
    Forward,
    /// The server.
    Reverse,
    Both,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Client,
    Server,
}

impl Role {
    pub fn peer(self) -> Self {
        if self == Self::Client { Self::Server } else { Self::Client }
    }
}

/// When a run ends: at the first of these limits that is reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    /// Messages on each queue pair.
    pub count: Option<u64>,
    pub time: Option<Duration>,
    /// How long the rate must have held steady.
    pub steady: Option<Duration>,
}

impl Limit {
    pub fn count(count: u64) -> Self {
        Self { count: Some(count), ..Self::default() }
    }

    pub fn time(time: Duration) -> Self {
        Self { time: Some(time), ..Self::default() }
    }

    /// Until the rate has held for `span`, or for eight times as long if it never does.
    pub fn steady(span: Duration) -> Self {
        Self { steady: Some(span), ..Self::time(8 * span) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub mode: Mode,
    pub op: Op,
    pub size: u32,
    pub direction: Direction,
    pub limit: Limit,
    pub qps: u32,
    /// Measuring threads. Each takes an equal share of the queue pairs.
    pub threads: u32,
    /// Messages in flight on each queue pair.
    pub depth: u32,
    /// Receives kept posted on each queue pair, for the operations that use them.
    pub recv_depth: u32,
    /// Messages handed over with one doorbell.
    pub post_list: u32,
    /// One message in this many asks for a completion.
    pub signal_every: u32,
    pub inline: Inline,
    /// Sleep on a completion channel rather than spin.
    pub events: bool,
    /// The seed of the payloads, if they are to be checked.
    pub verify: Option<u64>,
    #[serde(default)]
    pub features: Features,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Inline {
    No,
    IfGranted,
    /// The user asked for inline data, so a run without it would measure something else.
    Required,
}

impl Plan {
    /// Whether `role` starts operations, and so has a figure to report.
    pub fn initiates(&self, role: Role) -> bool {
        self.direction == Direction::Both || (self.direction == Direction::Forward) == (role == Role::Client)
    }

    /// The limit for `role`. With both ends sending, the client judges steadiness and stops the server.
    pub fn limit_for(&self, role: Role) -> Limit {
        let follows =
            self.direction == Direction::Both && role == Role::Server && self.limit.steady.is_some();
        if follows { Limit::default() } else { self.limit }
    }

    /// Whether `role` posts to its send queue, if only to answer.
    pub fn posts(&self, role: Role) -> bool {
        self.initiates(role) || self.mode == Mode::Latency && !self.op.fetches()
    }

    /// How many of one end's messages may complete together in a healthy run, with none for a while before.
    pub fn completion_batch(&self) -> u64 {
        let of_one = match self.op {
            // The channel's sender waits for credits, which come back many at a time.
            Op::Channel => self.depth.max(self.recv_depth),
            _ => self.signal_every.max(self.post_list),
        };
        u64::from(of_one) * u64::from(self.qps)
    }

    /// Whether `role` sends inline where the device grants it. The CPU copies inline data.
    pub fn may_inline(&self, role: Role) -> bool {
        self.inline != Inline::No && self.features.memory.of(role).is_cpu_reachable()
    }

    /// Whether a checked write is followed by a read of the same bytes, as its target gets no completion.
    pub fn reads_back(&self) -> bool {
        self.verify.is_some() && self.mode == Mode::Bandwidth && self.op == Op::Write
    }

    /// Whether each message carries its number as an immediate value, because it is checked and may overtake.
    pub fn numbers_messages(&self) -> bool {
        self.verify.is_some() && self.op.is_two_sided() && self.features.service == Service::Srd
    }

    /// Whether the buffers may use relaxed ordering on PCIe. A completion still proves that data has arrived,
    /// but a write's last byte may overtake the rest, and a read or an atomic the write before it.
    pub fn allows_relaxed_ordering(&self) -> bool {
        let polls_memory = self.mode == Mode::Latency && self.op == Op::Write;
        let checks_atomics = self.verify.is_some() && self.op.is_atomic();
        !(polls_memory || self.reads_back() || checks_atomics)
    }

    /// Why iWARP cannot run this plan, if it cannot.
    pub fn beyond_iwarp(&self) -> Option<&'static str> {
        match (self.op, self.mode) {
            (Op::WriteImm, _) => Some("iWARP has no immediate data"),
            (Op::Send, Mode::Bandwidth) => Some(
                "iWARP ends the connection when a send finds no receive, so sends are timed only one at a \
                 time",
            ),
            _ => None,
        }
    }

    pub fn send_slots(&self) -> u32 {
        if self.reads_back() { 2 * self.depth } else { self.depth }
    }

    /// Checks what the measuring loops rely on. A server checks again, since its plan comes from outside.
    pub fn check(&self) -> Result<(), String> {
        let rule = |holds: bool, text: String| if holds { Ok(()) } else { Err(text) };
        let within = |what: &str, value: u64, most: u64| {
            rule((1..=most).contains(&value), format!("{what} must be from 1 to {most}, not {value}"))
        };
        within("the message size", self.size.into(), MAX_SIZE.into())?;
        within("the number of queue pairs", self.qps.into(), MAX_QPS.into())?;
        within("the depth", self.depth.into(), MAX_DEPTH.into())?;
        within("the receive depth", self.recv_depth.into(), (2 * MAX_DEPTH).into())?;
        within("the post list (at most the depth)", self.post_list.into(), self.depth.into())?;
        within("the signalling interval (at most the depth)", self.signal_every.into(), self.depth.into())?;
        within("the count", self.limit.count.unwrap_or(1), MAX_COUNT)?;
        let times = [self.limit.time, self.limit.steady];
        rule(
            self.limit.count.or(self.limit.time.map(|_| 1)).is_some(),
            "a run needs a count or a time".into(),
        )?;
        rule(times.iter().flatten().all(|time| *time <= MAX_TIME), "a run takes at most a year".into())?;
        rule(!self.op.is_atomic() || self.size == 8, format!("{} works on 8 bytes only", self.op))?;
        rule(
            !self.op.fetches() || self.inline == Inline::No,
            format!("{} sends no payload to put inline", self.op),
        )?;
        rule(
            self.verify.is_none() || self.recv_depth < 2 * self.depth,
            "checked receives need a slot each".into(),
        )?;
        within("the number of threads", self.threads.into(), MAX_THREADS.into())?;
        rule(
            self.qps.is_multiple_of(self.threads),
            "the queue pairs must divide evenly among the threads".into(),
        )?;
        let plain = self.qps == 1 && self.post_list == 1 && self.inline != Inline::Required;
        rule(
            self.op != Op::Channel || plain,
            "the channel is one queue pair, and chooses its own lists and inline data".into(),
        )?;
        self.features.check(self)?;
        if self.mode == Mode::Latency {
            rule(self.threads == 1, "latency is measured by one thread".into())?;
            rule(self.direction != Direction::Both, "latency is measured one direction at a time".into())?;
            let wakeless =
                "a plain write raises no event at its target; use --op write-imm or --op send with --events";
            rule(!(self.events && self.op == Op::Write), wakeless.into())?;
        }
        Ok(())
    }
}
