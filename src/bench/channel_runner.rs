//! Measuring the message channel, through the API that an application would use.

use super::adapter::Adapter;
use super::channel_endpoint::ChannelEndpoint;
use super::latency::Samples;
use super::meter::Meter;
use super::pattern::Pattern;
use super::{Address, ConnectionParams, Flow, RunControl, Runner};
use crate::model::{Fault, InitiatorStats, Mode, Plan, Role, Span};
use nix::poll::{PollFd, PollFlags, poll};
use rdmakit_channel::{Config, Error};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

/// The entries of each queue that the channel keeps for its own messages.
const CONTROL_SLOTS: u32 = 3;
/// Turns between two looks at the clock and the watcher.
const TURNS: u32 = 32;
const STALL: Duration = Duration::from_secs(15);

pub(super) struct ChannelRunner {
    conduit: ChannelEndpoint,
    plan: Plan,
    role: Role,
    sent: u64,
    received: u64,
    /// The peer has finished sending.
    ended: bool,
    expected: Vec<u8>,
}

/// Every message fits one buffer, so none is copied.
fn config(plan: &Plan, deepest: u32) -> Config {
    let mut config = Config::default();
    config.depth = (plan.depth + CONTROL_SLOTS).min(deepest);
    (config.buffer_size, config.max_message) = ((plan.size as usize).max(64), plan.size as usize);
    config.mode = if plan.events { rdmakit_channel::Mode::Event } else { rdmakit_channel::Mode::BusyPoll };
    config
}

/// `None` where the call would have had to wait.
fn ready<T>(outcome: rdmakit_channel::Result<T>) -> Result<Option<T>, Fault> {
    match outcome {
        Err(Error::WouldBlock) => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

/// The pace of a loop: its deadline, and its looks at the watcher.
struct Pace<'a> {
    watch: &'a mut dyn RunControl,
    turns: u32,
    stopping: bool,
    now: Instant,
    /// When the count last changed, for an end that expects it to.
    moved: Option<(u64, Instant)>,
}

impl<'a> Pace<'a> {
    fn new(watch: &'a mut dyn RunControl, expects: bool) -> Self {
        let now = Instant::now();
        Self { watch, turns: 0, stopping: false, now, moved: expects.then_some((0, now)) }
    }

    /// Returns whether it read the clock.
    fn turn(&mut self, messages: u64, slept: bool) -> Result<bool, Fault> {
        self.turns += 1;
        if self.turns < TURNS && !slept {
            return Ok(false);
        }
        match self.watch.check(messages, Duration::ZERO) {
            Flow::Continue => {}
            Flow::Stop => self.stopping = true,
            Flow::Abandon => return Err(Fault::Abandoned),
        }
        (self.turns, self.now) = (0, Instant::now());
        match self.moved {
            Some((before, _)) if before != messages => self.moved = Some((messages, self.now)),
            Some((_, since)) if self.now - since > STALL => {
                return Err(Fault::Stalled { seconds: STALL.as_secs() });
            }
            _ => {}
        }
        Ok(true)
    }
}

impl ChannelRunner {
    pub(super) fn memory(plan: &Plan) -> u64 {
        config(plan, u32::MAX).locked_memory().saturating_add(plan.size.into())
    }

    pub(super) fn new(
        adapter: Adapter,
        plan: &Plan,
        role: Role,
        wiring: &ConnectionParams,
        peer: Option<&Address>,
    ) -> Result<Self, Fault> {
        let config = config(plan, adapter.context.attr().max_queue_depth);
        let expected = vec![0; if plan.verify.is_some() { plan.size as usize } else { 0 }];
        Ok(Self {
            conduit: ChannelEndpoint::new(adapter, config, wiring, peer)?,
            plan: plan.clone(),
            role,
            sent: 0,
            received: 0,
            ended: false,
            expected,
        })
    }

    /// Returns whether there was room.
    fn try_send(&mut self) -> Result<bool, Fault> {
        let (sender, size) = (self.conduit.channel()?.halves().0, self.plan.size as usize);
        let Some(buffer) = ready(sender.reserve())? else { return Ok(false) };
        if let Some(seed) = self.plan.verify {
            let place = buffer
                .get_mut(..size)
                .ok_or_else(|| Fault::Refused { why: "the peer's buffers are too small".into() })?;
            Pattern::new(seed, self.role, 0, self.sent).fill(place);
        }
        sender.commit(size)?;
        self.sent += 1;
        Ok(true)
    }

    /// Returns whether a message had come.
    fn try_receive(&mut self) -> Result<bool, Fault> {
        let Some(outcome) = ready(self.conduit.channel()?.recv())? else { return Ok(false) };
        self.ended = outcome.is_none();
        let Some(message) = outcome else { return Ok(false) };
        if let Some(seed) = self.plan.verify {
            Pattern::new(seed, self.role.peer(), 0, self.received).fill(&mut self.expected);
            if message != self.expected {
                let offset = message
                    .iter()
                    .zip(&self.expected)
                    .take_while(|(found, expected)| found == expected)
                    .count();
                return Err(Fault::WrongData { message: self.received, offset: offset as u64 });
            }
        }
        self.received += 1;
        Ok(true)
    }

    /// Waits a little for the halves that could not go on. Returns whether it may have slept.
    fn rest(&mut self, pace: &Pace<'_>, (sending, receiving): (bool, bool)) -> Result<bool, Fault> {
        if !self.plan.events {
            // Soft's other end may need this very CPU.
            if pace.turns + 1 == TURNS && self.conduit.is_software() {
                std::thread::yield_now();
            }
            return Ok(false);
        }
        let (sender, receiver) = self.conduit.channel()?.halves();
        let wanted = |wanted: bool| if wanted { PollFlags::POLLIN } else { PollFlags::empty() };
        let mut fds = [
            PollFd::new(sender.as_fd(), wanted(sending)),
            PollFd::new(receiver.as_fd(), wanted(receiving && !self.ended)),
        ];
        // Whatever the outcome, the next call tells what it means.
        let _ = poll(&mut fds, 5u8);
        Ok(true)
    }

    fn stream(&mut self, pace: &mut Pace<'_>) -> Result<InitiatorStats, Fault> {
        let (limit, both) = (self.plan.limit_for(self.role), self.plan.initiates(self.role.peer()));
        let mut meter = limit.steady.map(|span| Meter::new(span, 4 * u64::from(self.plan.depth)));
        let (started, mut steady, mut ending) = (Instant::now(), None, false);
        loop {
            ending |= limit.count == Some(self.sent);
            if ending && ready(self.conduit.channel()?.halves().0.finish())?.is_some() {
                return Ok(InitiatorStats {
                    whole: Span { messages: self.sent, elapsed: started.elapsed() },
                    steady,
                    ..InitiatorStats::default()
                });
            }
            let moved = (!ending && self.try_send()?) | (both && self.try_receive()?);
            let slept = !moved && self.rest(pace, (true, both))?;
            if pace.turn(self.sent + self.received, slept)? && !ending {
                let total = Span { messages: self.sent, elapsed: pace.now - started };
                steady = meter.as_mut().and_then(|meter| meter.sample(total));
                ending =
                    steady.is_some() || pace.stopping || limit.time.is_some_and(|time| total.elapsed >= time);
            }
        }
    }

    /// Tries `step` until it succeeds. Gives up with false if `stoppable` and the watcher says stop.
    fn until(
        &mut self,
        pace: &mut Pace<'_>,
        stoppable: bool,
        step: fn(&mut Self) -> Result<bool, Fault>,
        sending: bool,
    ) -> Result<bool, Fault> {
        while !step(self)? {
            if stoppable && pace.stopping {
                return Ok(false);
            }
            let slept = self.rest(pace, (sending, !sending))?;
            pace.turn(self.received, slept)?;
        }
        Ok(true)
    }

    fn rally(&mut self, pace: &mut Pace<'_>) -> Result<InitiatorStats, Fault> {
        let (limit, mut samples) = (self.plan.limit, Samples::new()?);
        let mut meter = limit.steady.map(|span| Meter::new(span, 200));
        let (started, mut whole, mut steady) = (Instant::now(), Span::default(), false);
        while limit.count != Some(self.received)
            && !steady
            && !pace.stopping
            && limit.time.is_none_or(|time| whole.elapsed < time)
        {
            let sent = Instant::now();
            self.until(pace, false, Self::try_send, true)?;
            self.until(pace, false, Self::try_receive, false)?;
            let answered = Instant::now();
            samples.record(answered - sent);
            whole = Span { messages: self.received, elapsed: answered - started };
            steady = meter.as_mut().is_some_and(|meter| meter.sample(whole).is_some());
            pace.turn(self.received, false)?;
        }
        Ok(InitiatorStats {
            whole,
            steady: steady.then_some(whole),
            latency: samples.summary(),
            ..InitiatorStats::default()
        })
    }
}

impl Runner for ChannelRunner {
    fn address(&self) -> Address {
        self.conduit.address()
    }

    fn connect(&mut self, peer: &Address, _: &ConnectionParams) -> Result<(), Fault> {
        let (sender, receiver) = self.conduit.connect(peer)?.halves();
        sender.set_nonblocking(true);
        receiver.set_nonblocking(true);
        Ok(())
    }

    fn initiate(&mut self, watch: &mut dyn RunControl) -> Result<Option<InitiatorStats>, Fault> {
        let mut pace = Pace::new(watch, true);
        match self.plan.mode {
            _ if !self.plan.initiates(self.role) => Ok(None),
            Mode::Bandwidth => self.stream(&mut pace).map(Some),
            Mode::Latency => self.rally(&mut pace).map(Some),
        }
    }

    fn serve(&mut self, watch: &mut dyn RunControl) -> Result<(), Fault> {
        let mut pace = Pace::new(watch, false);
        let echoes = self.plan.mode == Mode::Latency && !self.plan.initiates(self.role);
        while self.until(&mut pace, true, Self::try_receive, false)?
            && (!echoes || self.until(&mut pace, true, Self::try_send, true)?)
        {
            pace.turn(self.received, false)?;
        }
        Ok(())
    }

    /// The sender has had the channel's receipt, so everything has been read by now.
    fn verify_count(&mut self, sent: u64, _: &mut dyn RunControl) -> Result<(), Fault> {
        let right = self.plan.mode == Mode::Latency || self.received == sent;
        if right { Ok(()) } else { Err(Fault::WrongCount { sent, received: self.received }) }
    }
}
