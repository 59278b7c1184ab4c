//! Everything that a measuring loop must do now and then, kept off the path of each message: reading
//! the clock, the deadline, asynchronous events, sleeping, and asking whether to go on.

use super::endpoint::Endpoint;
use crate::host::DeviceKind;
use crate::model::{Fault, Mode, Plan};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::{TimeSpec, TimeValLike};
use nix::time::{ClockId, clock_gettime};
use rdmakit_verbs::{Completion, Notify};
use std::time::{Duration, Instant};

/// The work between two looks at the clock, in empty polls. About 100 us on an adapter.
const BUDGET: i64 = 4096;
/// A thread that is running beats more often than this.
const LONGEST_BEAT: Duration = Duration::from_millis(1);
const EVENT_INTERVAL: Duration = Duration::from_millis(50);
const LONGEST_SLEEP: Duration = Duration::from_millis(20);
/// A software device needs a CPU too, and may be waiting for this one.
const POLLS_BEFORE_YIELD: u32 = 32;
/// An adapter uses up its retries in about 4 s. The deadline is for devices that never do.
const STALL: Duration = Duration::from_secs(6);
/// Bytes a second of the slowest link that is still given time to complete a request.
const SLOWEST_LINK: u64 = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Continue,
    /// Finish what is in flight, and give the result so far.
    Stop,
    /// Return [`Fault::Abandoned`] at once.
    Abandon,
}

/// The world outside a run: the user and the control connection.
pub trait RunControl {
    /// Called often, with the number of messages completed. It may block for up to `idle`, but
    /// returns as soon as it has news.
    fn check(&mut self, messages: u64, idle: Duration) -> Flow;
}

pub(super) struct PeriodicChecks<'a> {
    watch: &'a mut dyn RunControl,
    pub(super) started: Instant,
    /// The time of the latest beat.
    pub(super) now: Instant,
    /// The watcher has asked for a stop.
    pub(super) stopping: bool,
    /// How long the pauses between beats have outlasted the work that was queued.
    pub(super) starved: Duration,
    /// How long full queues keep the link busy. `None` where a pause is no fault: on software, or asleep.
    cover: Option<Duration>,
    /// As of the latest pause.
    usage: Usage,
    budget: i64,
    /// In sixteenths of an empty poll.
    message_cost: i64,
    messages: u64,
    idle_polls: u32,
    yields: bool,
    /// Paces the waits of a latency run, where a look at the clock is part of a sample.
    tick: Option<Tick>,
    armed: bool,
    moved_at: (u64, Instant),
    events_read: Instant,
    stall: Option<Duration>,
}

/// The coarse clock, which is cheap even where the fine one is a timer that a hypervisor emulates.
#[derive(Default)]
struct Tick(Option<TimeSpec>);

impl Tick {
    fn has_passed(&mut self) -> bool {
        let now = clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).ok();
        std::mem::replace(&mut self.0, now) != now || now.is_none()
    }
}

/// What the kernel has counted for this thread. Asking takes a system call, so it is done only after a pause.
#[derive(Clone, Copy)]
struct Usage {
    at: Instant,
    cpu: Duration,
    switches: u32,
}

impl Usage {
    fn now(at: Instant) -> Self {
        let Ok(usage) = getrusage(UsageWho::RUSAGE_THREAD) else {
            return Self { at, cpu: Duration::ZERO, switches: 0 };
        };
        let cpu = Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds() as u64);
        Self {
            at,
            cpu,
            switches: (usage.voluntary_context_switches() + usage.involuntary_context_switches()) as u32,
        }
    }
}

impl<'a> PeriodicChecks<'a> {
    /// Only an end that `expects` progress has a deadline. The other's wait ends with the peer's.
    pub(super) fn new(
        plan: &Plan,
        endpoint: &Endpoint,
        watch: &'a mut dyn RunControl,
        expects: bool,
    ) -> Self {
        let now = Instant::now();
        let batch =
            u64::from(plan.size) * u64::from(plan.signal_every.max(plan.post_list)) * u64::from(plan.qps);
        let paced = plan.features.rate.map_or(0.0, |rate| batch as f64 / f64::from(plan.size) / rate);
        let queued_bits = 8.0 * f64::from(plan.size) * f64::from(plan.depth) * f64::from(plan.qps);
        let rate = endpoint.adapter.attr.rate_gbps.filter(|_| {
            endpoint.adapter.kind == DeviceKind::Adapter && !plan.events && plan.features.rate.is_none()
        });
        Self {
            starved: Duration::ZERO,
            usage: Usage::now(now),
            cover: rate.map(|gbps| Duration::from_secs_f64(queued_bits / gbps / 1e9)),
            watch,
            started: now,
            now,
            stopping: false,
            budget: BUDGET,
            message_cost: i64::from(4 + plan.size / 128),
            messages: 0,
            idle_polls: 0,
            yields: endpoint.adapter.kind != DeviceKind::Adapter,
            tick: (plan.mode == Mode::Latency).then(Tick::default),
            armed: false,
            moved_at: (0, now),
            events_read: now,
            stall: expects
                .then(|| STALL + Duration::from_secs((batch / SLOWEST_LINK).min(600) + paced as u64)),
        }
    }

    #[inline]
    pub(super) fn poll<'c>(
        &mut self,
        endpoint: &mut Endpoint,
        room: &'c mut [Completion],
    ) -> Result<&'c [Completion], Fault> {
        Ok(self.note(endpoint.poll(room)?))
    }

    /// Takes the result of a poll.
    #[inline]
    pub(super) fn note<'c>(&mut self, found: &'c [Completion]) -> &'c [Completion] {
        self.idle_polls = if found.is_empty() { self.idle_polls.wrapping_add(1) } else { 0 };
        found
    }

    /// Call after each poll that did not end the wait, with the total of messages completed. Returns
    /// whether it read the clock.
    #[inline]
    pub(super) fn beat(&mut self, endpoint: &mut Endpoint, messages: u64) -> Result<bool, Fault> {
        let moved = (messages - self.messages) as i64;
        self.messages = messages;
        self.budget -= if moved > 0 { 8 + moved * self.message_cost / 16 } else { 1 };
        if moved == 0 && self.idle_polls > 0 && (self.yields || endpoint.channel.is_some()) {
            self.rest(endpoint)?;
        }
        if self.budget > 0 {
            return Ok(false);
        }
        self.look_around(endpoint, Duration::ZERO).map(|()| true)
    }

    fn rest(&mut self, endpoint: &mut Endpoint) -> Result<(), Fault> {
        match &endpoint.channel {
            // A completion from just before the arming raises no event, so one more poll comes first.
            Some(_) if !self.armed => {
                endpoint.cq.arm(Notify::All)?;
                self.armed = true;
            }
            Some(channel) => {
                self.armed = !channel.wait(LONGEST_SLEEP)?;
                self.budget = 0;
            }
            None if self.idle_polls.is_multiple_of(POLLS_BEFORE_YIELD) => {
                std::thread::yield_now();
                // On a crowded machine each of these can take a whole time slice.
                self.budget -= match &mut self.tick {
                    None => BUDGET / 16,
                    Some(tick) => BUDGET * i64::from(tick.has_passed()),
                };
            }
            None => {}
        }
        Ok(())
    }

    /// The slow part of a beat. An end with nothing to poll calls it directly, with time to `idle`.
    #[cold]
    pub(super) fn look_around(&mut self, endpoint: &Endpoint, idle: Duration) -> Result<(), Fault> {
        self.budget = BUDGET;
        match self.watch.check(self.messages, idle) {
            Flow::Continue => {}
            Flow::Stop => self.stopping = true,
            Flow::Abandon => return Err(Fault::Abandoned),
        }
        let pause = self.now.elapsed();
        self.now += pause;
        if let Some(cover) = self.cover.filter(|_| pause > LONGEST_BEAT) {
            // The thread's own work is no pause, and the queues ride out each absence for a while.
            let (before, now) = (self.usage, Usage::now(self.now));
            let absent = (now.at - before.at).saturating_sub(now.cpu.saturating_sub(before.cpu)).min(pause);
            self.starved += absent
                .saturating_sub(cover.saturating_mul(now.switches.wrapping_sub(before.switches).max(1)));
            self.usage = now;
        }
        if self.now - self.events_read >= EVENT_INTERVAL {
            self.events_read = self.now;
            endpoint.adapter.check_events()?;
        }
        if self.messages != self.moved_at.0 {
            self.moved_at = (self.messages, self.now);
        }
        match self.stall.filter(|&stall| self.now - self.moved_at.1 > stall) {
            Some(stall) => {
                endpoint.adapter.check_health().and(Err(Fault::Stalled { seconds: stall.as_secs() }))
            }
            None => Ok(()),
        }
    }

    /// How long nothing has completed, as of the latest beat.
    pub(super) fn quiet(&self) -> Duration {
        self.now - self.moved_at.1
    }

    /// Whether the watcher or the clock says that the run should end.
    pub(super) fn is_over(&self, time: Option<Duration>) -> bool {
        self.stopping || time.is_some_and(|time| self.now - self.started >= time)
    }
}
