//! `PeriodicChecks`: the work that a measuring loop does now and then rather than for each message. That is
//! reading the clock and the asynchronous events, noticing a stall, sleeping, and asking whether to go on.

use super::endpoint::Endpoint;
use crate::host::DeviceKind;
use crate::model::{Fault, Mode, Plan};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::{TimeSpec, TimeValLike};
use nix::time::{ClockId, clock_gettime};
use rdmakit_verbs::{Completion, Notify};
use std::time::{Duration, Instant};

/// The work between two checks, counted in empty polls. That is about 100 us on an adapter.
const BUDGET: i64 = 4096;
/// A longer gap between two checks means that the thread may have been off the CPU.
const LONGEST_CHECK_GAP: Duration = Duration::from_millis(1);
const EVENT_INTERVAL: Duration = Duration::from_millis(50);
const LONGEST_SLEEP: Duration = Duration::from_millis(20);
/// The loop yields this often on a software device, which may be waiting for this CPU.
const POLLS_BEFORE_YIELD: u32 = 32;
/// A run fails after this long with no completion. Adapters give up in about 4 s, but some devices never do.
const STALL_TIMEOUT: Duration = Duration::from_secs(6);
/// The slowest link that is still given time to complete a request, in bytes a second.
const SLOWEST_LINK: u64 = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Continue,
    /// Finish what is in flight, and return the result so far.
    Stop,
    /// Return [`Fault::Abandoned`] at once.
    Abandon,
}

/// Tells a run whether to go on, on behalf of the user and the control connection.
pub trait RunControl {
    /// Called often, with the messages completed. It may block for up to `idle` while nothing changes.
    fn check(&mut self, messages: u64, idle: Duration) -> Flow;
}

pub(super) struct PeriodicChecks<'a> {
    control: &'a mut dyn RunControl,
    pub(super) started: Instant,
    /// The time of the latest check.
    pub(super) now: Instant,
    /// Whether the `RunControl` has asked for a stop.
    pub(super) stopping: bool,
    /// Estimated time that the link stood idle because this thread was off the CPU and its queues ran empty.
    pub(super) starved: Duration,
    /// How long full queues keep the link busy. `None` on software, with events, or at a limited rate.
    queued_time: Option<Duration>,
    /// The thread's CPU usage as of the latest pause.
    usage: Usage,
    budget: i64,
    /// What one message takes from `budget`, in sixteenths of an empty poll.
    message_cost: i64,
    messages: u64,
    idle_polls: u32,
    yields: bool,
    /// Spaces the checks of a latency run out, since there a read of the fine clock adds to a sample.
    coarse_clock: Option<CoarseClock>,
    armed: bool,
    moved_at: (u64, Instant),
    events_read: Instant,
    stall: Option<Duration>,
}

/// The coarse clock, which is cheap even where the fine one is a timer that a hypervisor emulates.
#[derive(Default)]
struct CoarseClock(Option<TimeSpec>);

impl CoarseClock {
    fn has_advanced(&mut self) -> bool {
        let now = clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).ok();
        std::mem::replace(&mut self.0, now) != now || now.is_none()
    }
}

/// This thread's CPU time and context switches. They cost a system call, so are read only after a pause.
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
    /// Only an end that `expects` progress can stall. The other end waits until the peer has finished.
    pub(super) fn new(
        plan: &Plan,
        endpoint: &Endpoint,
        control: &'a mut dyn RunControl,
        expects: bool,
    ) -> Self {
        let now = Instant::now();
        let batch =
            u64::from(plan.size) * u64::from(plan.signal_every.max(plan.post_list)) * u64::from(plan.qps);
        let paced = plan.features.rate.map_or(0.0, |rate| batch as f64 / f64::from(plan.size) / rate);
        let queued_bits = 8.0 * f64::from(plan.size) * f64::from(plan.depth) * f64::from(plan.qps);
        // Several queue pairs drain through all the members of a bond.
        let total = endpoint.adapter.attr.total_gbps.filter(|_| plan.qps > 1);
        let rate = total.or(endpoint.adapter.attr.rate_gbps).filter(|_| {
            endpoint.adapter.kind == DeviceKind::Adapter && !plan.events && plan.features.rate.is_none()
        });
        Self {
            starved: Duration::ZERO,
            usage: Usage::now(now),
            queued_time: rate.map(|gbps| Duration::from_secs_f64(queued_bits / gbps / 1e9)),
            control,
            started: now,
            now,
            stopping: false,
            budget: BUDGET,
            message_cost: i64::from(4 + plan.size / 128),
            messages: 0,
            idle_polls: 0,
            yields: endpoint.adapter.kind != DeviceKind::Adapter,
            coarse_clock: (plan.mode == Mode::Latency).then(CoarseClock::default),
            armed: false,
            moved_at: (0, now),
            events_read: now,
            stall: expects
                .then(|| STALL_TIMEOUT + Duration::from_secs((batch / SLOWEST_LINK).min(600) + paced as u64)),
        }
    }

    #[inline(always)]
    pub(super) fn poll<'c>(
        &mut self,
        endpoint: &mut Endpoint,
        room: &'c mut [Completion],
    ) -> Result<&'c [Completion], Fault> {
        Ok(self.count_poll(endpoint.poll(room)?))
    }

    /// Counts a poll as empty or not, and passes its completions on.
    #[inline(always)]
    pub(super) fn count_poll<'c>(&mut self, found: &'c [Completion]) -> &'c [Completion] {
        self.idle_polls = if found.is_empty() { self.idle_polls.wrapping_add(1) } else { 0 };
        found
    }

    /// Call after each poll that did not end the wait, with the total of messages completed. Runs the checks
    /// if they are due, and returns whether it did.
    #[inline(always)]
    pub(super) fn after_poll(&mut self, endpoint: &mut Endpoint, messages: u64) -> Result<bool, Fault> {
        let moved = (messages - self.messages) as i64;
        self.messages = messages;
        self.budget -= if moved > 0 { 8 + moved * self.message_cost / 16 } else { 1 };
        if moved == 0 && self.idle_polls > 0 && (self.yields || endpoint.channel.is_some()) {
            self.wait_idle(endpoint)?;
        }
        if self.budget > 0 {
            return Ok(false);
        }
        self.run_checks(endpoint, Duration::ZERO).map(|()| true)
    }

    fn wait_idle(&mut self, endpoint: &mut Endpoint) -> Result<(), Fault> {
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
                // On a crowded machine a yield can take a whole time slice, so it uses up more of the budget.
                self.budget -= match &mut self.coarse_clock {
                    None => BUDGET / 16,
                    Some(coarse_clock) => BUDGET * i64::from(coarse_clock.has_advanced()),
                };
            }
            None => {}
        }
        Ok(())
    }

    /// Runs the checks now. An end with nothing to poll calls this directly, and may block for `idle`.
    #[cold]
    pub(super) fn run_checks(&mut self, endpoint: &Endpoint, idle: Duration) -> Result<(), Fault> {
        self.budget = BUDGET;
        match self.control.check(self.messages, idle) {
            Flow::Continue => {}
            Flow::Stop => self.stopping = true,
            Flow::Abandon => return Err(Fault::Abandoned),
        }
        let pause = self.now.elapsed();
        self.now += pause;
        if let Some(queued_time) = self.queued_time.filter(|_| pause > LONGEST_CHECK_GAP) {
            // Only time off the CPU counts, and full queues cover the start of each absence.
            let (before, now) = (self.usage, Usage::now(self.now));
            let absent = (now.at - before.at).saturating_sub(now.cpu.saturating_sub(before.cpu)).min(pause);
            self.starved += absent.saturating_sub(
                queued_time.saturating_mul(now.switches.wrapping_sub(before.switches).max(1)),
            );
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

    /// How long nothing has completed, as of the latest check.
    pub(super) fn since_progress(&self) -> Duration {
        self.now - self.moved_at.1
    }

    /// Whether the `RunControl` or the `time` limit says that the run should end.
    pub(super) fn is_over(&self, time: Option<Duration>) -> bool {
        self.stopping || time.is_some_and(|time| self.now - self.started >= time)
    }
}
