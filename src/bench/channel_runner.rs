//! `ChannelRunner`: measures the message channel, through the API that an application would use.

use super::adapter::Adapter;
use super::channel_endpoint::ChannelEndpoint;
use super::latency::Samples;
use super::meter::Meter;
use super::pattern::{Pattern, first_difference};
use super::{Address, ConnectionParams, Flow, RunControl, Runner};
use crate::model::{Fault, InitiatorStats, Mode, Plan, Role, Span};
use nix::poll::{PollFd, PollFlags, poll};
use rdmakit_channel::{Config, Error};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

/// The entries of each queue that the channel keeps for its own messages.
const CONTROL_SLOTS: u32 = 3;
/// Loop iterations between two checks of the clock and the `RunControl`.
const ITERATIONS_PER_CHECK: u32 = 32;
const STALL_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) struct ChannelRunner {
    endpoint: ChannelEndpoint,
    plan: Plan,
    role: Role,
    sent: u64,
    received: u64,
    /// Whether the peer has finished sending.
    ended: bool,
    expected: Vec<u8>,
}

/// The channel's settings for `plan`. Every message fits one buffer, so none is copied.
fn config(plan: &Plan, deepest: u32) -> Config {
    let mut config = Config::default();
    config.depth = (plan.depth + CONTROL_SLOTS).min(deepest);
    (config.buffer_size, config.max_message) = ((plan.size as usize).max(64), plan.size as usize);
    config.mode = if plan.events { rdmakit_channel::Mode::Event } else { rdmakit_channel::Mode::BusyPoll };
    config
}

/// Turns `WouldBlock` into `None`.
fn ready<T>(outcome: rdmakit_channel::Result<T>) -> Result<Option<T>, Fault> {
    match outcome {
        Err(Error::WouldBlock) => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

/// The periodic work of the channel's loops: asking the `RunControl`, and noticing a stall.
struct LoopChecks<'a> {
    control: &'a mut dyn RunControl,
    iterations: u32,
    stopping: bool,
    now: Instant,
    /// The message count and when it last changed. `None` for an end that expects no progress.
    moved: Option<(u64, Instant)>,
}

impl<'a> LoopChecks<'a> {
    fn new(control: &'a mut dyn RunControl, expects: bool) -> Self {
        let now = Instant::now();
        Self { control, iterations: 0, stopping: false, now, moved: expects.then_some((0, now)) }
    }

    /// Call once an iteration. Returns whether it read the clock.
    fn iterate(&mut self, messages: u64, slept: bool) -> Result<bool, Fault> {
        self.iterations += 1;
        if self.iterations < ITERATIONS_PER_CHECK && !slept {
            return Ok(false);
        }
        match self.control.check(messages, Duration::ZERO) {
            Flow::Continue => {}
            Flow::Stop => self.stopping = true,
            Flow::Abandon => return Err(Fault::Abandoned),
        }
        (self.iterations, self.now) = (0, Instant::now());
        match self.moved {
            Some((before, _)) if before != messages => self.moved = Some((messages, self.now)),
            Some((_, since)) if self.now - since > STALL_TIMEOUT => {
                return Err(Fault::Stalled { seconds: STALL_TIMEOUT.as_secs() });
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
        params: &ConnectionParams,
        peer: Option<&Address>,
    ) -> Result<Self, Fault> {
        let config = config(plan, adapter.context.attr().max_queue_depth);
        let expected = vec![0; if plan.verify.is_some() { plan.size as usize } else { 0 }];
        Ok(Self {
            endpoint: ChannelEndpoint::new(adapter, config, params, peer)?,
            plan: plan.clone(),
            role,
            sent: 0,
            received: 0,
            ended: false,
            expected,
        })
    }

    /// Sends one message if there is room, and returns whether there was.
    fn try_send(&mut self) -> Result<bool, Fault> {
        let (sender, size) = (self.endpoint.channel()?.halves().0, self.plan.size as usize);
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

    /// Receives one message if one has come, and returns whether one had.
    fn try_receive(&mut self) -> Result<bool, Fault> {
        let Some(outcome) = ready(self.endpoint.channel()?.recv())? else { return Ok(false) };
        self.ended = outcome.is_none();
        let Some(message) = outcome else { return Ok(false) };
        if let Some(seed) = self.plan.verify {
            Pattern::new(seed, self.role.peer(), 0, self.received).fill(&mut self.expected);
            if message != self.expected {
                let offset = first_difference(message, &self.expected);
                return Err(Fault::WrongData { message: self.received, offset: offset as u64 });
            }
        }
        self.received += 1;
        Ok(true)
    }

    /// Waits briefly for the halves that could not go on. Returns whether it may have slept.
    fn wait_idle(
        &mut self,
        checks: &LoopChecks<'_>,
        (sending, receiving): (bool, bool),
    ) -> Result<bool, Fault> {
        if !self.plan.events {
            // On a software device, the other end may need this very CPU.
            if checks.iterations + 1 == ITERATIONS_PER_CHECK && self.endpoint.is_software() {
                std::thread::yield_now();
            }
            return Ok(false);
        }
        let (sender, receiver) = self.endpoint.channel()?.halves();
        let wanted = |wanted: bool| if wanted { PollFlags::POLLIN } else { PollFlags::empty() };
        let mut fds = [
            PollFd::new(sender.as_fd(), wanted(sending)),
            PollFd::new(receiver.as_fd(), wanted(receiving && !self.ended)),
        ];
        // The outcome is ignored, since the next call on the channel reports any error.
        let _ = poll(&mut fds, 5u8);
        Ok(true)
    }

    fn stream(&mut self, checks: &mut LoopChecks<'_>) -> Result<InitiatorStats, Fault> {
        let (limit, both) = (self.plan.limit_for(self.role), self.plan.initiates(self.role.peer()));
        let mut meter = limit.steady.map(|span| Meter::new(span, 4 * u64::from(self.plan.depth)));
        let (started, mut steady, mut ending) = (Instant::now(), None, false);
        loop {
            ending |= limit.count == Some(self.sent);
            if ending && ready(self.endpoint.channel()?.halves().0.finish())?.is_some() {
                return Ok(InitiatorStats {
                    whole: Span { messages: self.sent, elapsed: started.elapsed() },
                    steady,
                    ..InitiatorStats::default()
                });
            }
            let moved = (!ending && self.try_send()?) | (both && self.try_receive()?);
            let slept = !moved && self.wait_idle(checks, (true, both))?;
            if checks.iterate(self.sent + self.received, slept)? && !ending {
                let total = Span { messages: self.sent, elapsed: checks.now - started };
                steady = meter.as_mut().and_then(|meter| meter.sample(total));
                ending = steady.is_some()
                    || checks.stopping
                    || limit.time.is_some_and(|time| total.elapsed >= time);
            }
        }
    }

    /// Repeats `step` until it succeeds. Returns false if `stoppable` and the `RunControl` says stop first.
    fn until(
        &mut self,
        checks: &mut LoopChecks<'_>,
        stoppable: bool,
        step: fn(&mut Self) -> Result<bool, Fault>,
        sending: bool,
    ) -> Result<bool, Fault> {
        while !step(self)? {
            if stoppable && checks.stopping {
                return Ok(false);
            }
            let slept = self.wait_idle(checks, (sending, !sending))?;
            checks.iterate(self.received, slept)?;
        }
        Ok(true)
    }

    fn round_trips(&mut self, checks: &mut LoopChecks<'_>) -> Result<InitiatorStats, Fault> {
        let (limit, mut samples) = (self.plan.limit, Samples::new()?);
        let mut meter = limit.steady.map(|span| Meter::new(span, 200));
        let (started, mut whole, mut steady) = (Instant::now(), Span::default(), false);
        while limit.count != Some(self.received)
            && !steady
            && !checks.stopping
            && limit.time.is_none_or(|time| whole.elapsed < time)
        {
            let sent = Instant::now();
            self.until(checks, false, Self::try_send, true)?;
            self.until(checks, false, Self::try_receive, false)?;
            let answered = Instant::now();
            samples.record(answered - sent);
            whole = Span { messages: self.received, elapsed: answered - started };
            steady = meter.as_mut().is_some_and(|meter| meter.sample(whole).is_some());
            checks.iterate(self.received, false)?;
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
        self.endpoint.address()
    }

    fn connect(&mut self, peer: &Address, _: &ConnectionParams) -> Result<(), Fault> {
        let (sender, receiver) = self.endpoint.connect(peer)?.halves();
        sender.set_nonblocking(true);
        receiver.set_nonblocking(true);
        Ok(())
    }

    fn initiate(&mut self, control: &mut dyn RunControl) -> Result<Option<InitiatorStats>, Fault> {
        let mut checks = LoopChecks::new(control, true);
        match self.plan.mode {
            _ if !self.plan.initiates(self.role) => Ok(None),
            Mode::Bandwidth => self.stream(&mut checks).map(Some),
            Mode::Latency => self.round_trips(&mut checks).map(Some),
        }
    }

    fn serve(&mut self, control: &mut dyn RunControl) -> Result<(), Fault> {
        let mut checks = LoopChecks::new(control, false);
        let echoes = self.plan.mode == Mode::Latency && !self.plan.initiates(self.role);
        while self.until(&mut checks, true, Self::try_receive, false)?
            && (!echoes || self.until(&mut checks, true, Self::try_send, true)?)
        {
            checks.iterate(self.received, false)?;
        }
        Ok(())
    }

    /// The sender has had the channel's receipt by now, so everything has been read.
    fn verify_count(&mut self, sent: u64, _: &mut dyn RunControl) -> Result<(), Fault> {
        let right = self.plan.mode == Mode::Latency || self.received == sent;
        if right { Ok(()) } else { Err(Fault::WrongCount { sent, received: self.received }) }
    }
}
