//! `RunMonitor`: the `RunControl` of the perftest and `ibv_rc_pingpong` commands. It watches the peer and
//! Ctrl-C, ends timed runs, and records the windows that figures are taken over.

use super::control::{self, Control, PeerActivity};
use super::failure::{Failure, Result};
use crate::bench::{Flow, RunControl};
use crate::interrupt;
use crate::model::{Fault, Span};
use std::time::{Duration, Instant};

/// How long messages may still be on their way after the peer has finished or left.
const GRACE: Duration = Duration::from_secs(2);
/// How often the side channel is checked. Each check is a system call, which would show in a latency figure.
const PEER_CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// How long a run lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Length {
    /// Messages on each queue pair.
    Count(u64),
    /// A fixed time, of which `margin` at each end is left out of the figure.
    Timed { time: Duration, margin: Duration },
    /// Until stopped, with a figure after each period.
    Endless(Duration),
}

/// The stretch that a figure is taken over. It is widened to start and end on a completion, so that it
/// neither leaves a stall out nor counts a batch that was sent before it.
#[derive(Clone, Copy, Debug, Default)]
struct Window {
    from: Span,
    to: Option<Span>,
}

impl Window {
    /// Takes the totals at a completion.
    fn sample(&mut self, total: Span, opens: Duration, closes: Duration) {
        if total.elapsed <= opens {
            self.from = total;
        } else if total.elapsed >= closes {
            self.to.get_or_insert(total);
        }
    }

    fn until(&self, end: Span) -> Span {
        let to = self.to.unwrap_or(end);
        Span {
            messages: to.messages - self.from.messages,
            elapsed: to.elapsed.saturating_sub(self.from.elapsed),
        }
    }
}

pub(super) struct RunMonitor<'a> {
    control: Option<&'a mut Control>,
    length: Length,
    /// When the timing started. For an end that only receives, that is at the first message.
    started: Option<Instant>,
    /// The loop's count when the timing started.
    base: u64,
    /// The totals at the latest completion.
    latest: Span,
    window: Window,
    peak: f64,
    expired: bool,
    peer_checked: Instant,
    /// What the peer did on the side channel, and when that or a later completion was seen.
    activity: (PeerActivity, Instant),
    /// Whether this end only receives, and so stops once the sender has finished and nothing more comes.
    only_receives: bool,
    cpu: [Option<CpuTimes>; 2],
    each_period: Option<&'a mut dyn FnMut(Span)>,
}

impl<'a> RunMonitor<'a> {
    pub(super) fn new(control: Option<&'a mut Control>, length: Length) -> Self {
        let now = Instant::now();
        Self {
            control,
            length,
            started: Some(now),
            base: 0,
            latest: Span::default(),
            window: Window::default(),
            peak: 0.0,
            expired: false,
            peer_checked: now,
            activity: (PeerActivity::Nothing, now),
            only_receives: false,
            cpu: [None; 2],
            each_period: None,
        }
    }

    /// The monitor for a loop that only receives, and has counted `base` messages already.
    pub(super) fn receiving_only(self, base: u64) -> Self {
        Self { started: None, base, only_receives: true, ..self }
    }

    pub(super) fn with_periods(self, each_period: &'a mut dyn FnMut(Span)) -> Self {
        Self { each_period: Some(each_period), ..self }
    }

    /// The best rate from the start to any completion, in messages a second.
    pub(super) fn peak(&self) -> f64 {
        self.peak
    }

    /// The whole machine's user time over a timed run's window, in percent of user and idle time.
    pub(super) fn cpu_percent(&self) -> Option<f64> {
        let (from, to) = (self.cpu[0]?, self.cpu[1]?);
        let (user, idle) = (to.user.saturating_sub(from.user), to.idle.saturating_sub(from.idle));
        (user + idle > 0).then(|| 100.0 * user as f64 / (user + idle) as f64)
    }

    /// The run's span, from what its loop returned. A timed or endless run ends by being abandoned.
    pub(super) fn finish(&self, outcome: std::result::Result<Span, Fault>) -> Result<Span> {
        match (outcome, self.length) {
            (Err(Fault::Abandoned), Length::Timed { time, margin }) if self.expired => {
                let span = self.window.until(Span { elapsed: time - margin, ..self.latest });
                if span.messages == 0 {
                    Err(Fault::Stalled { seconds: time.as_secs() }.into())
                } else {
                    Ok(span)
                }
            }
            (Err(Fault::Abandoned), Length::Endless(_)) => Ok(self.latest),
            (Err(Fault::Abandoned), _) if interrupt::requested() => Err(Failure::Interrupted),
            (Err(Fault::Abandoned), _) => Err(control::peer_closed()),
            (outcome, _) => Ok(outcome?),
        }
    }

    fn count(&mut self, messages: u64, now: Instant) {
        if messages <= self.base + self.latest.messages {
            return;
        }
        self.activity.1 = now;
        let Some(started) = self.started else {
            (self.started, self.base) = (Some(now), messages);
            return;
        };
        self.latest = Span { messages: messages - self.base, elapsed: now - started };
        self.peak = self.peak.max(self.latest.per_second());
        match self.length {
            Length::Count(_) => {}
            Length::Timed { time, margin } => self.window.sample(self.latest, margin, time - margin),
            Length::Endless(period) => {
                let span = self.window.until(self.latest);
                if let Some(report) = self.each_period.as_mut().filter(|_| span.elapsed >= period) {
                    report(span);
                    self.window.from = self.latest;
                }
            }
        }
    }
}

impl RunControl for RunMonitor<'_> {
    fn check(&mut self, messages: u64, _: Duration) -> Flow {
        let now = Instant::now();
        self.count(messages, now);
        if let (Length::Timed { time, margin }, Some(started)) = (self.length, self.started) {
            for (times, due) in self.cpu.iter_mut().zip([margin, time - margin]) {
                if times.is_none() && now - started >= due {
                    *times = Some(CpuTimes::now().unwrap_or_default());
                }
            }
            self.expired = now - started >= time;
        }
        if let Some(control) = self.control.as_mut().filter(|_| {
            self.activity.0 == PeerActivity::Nothing && now - self.peer_checked >= PEER_CHECK_INTERVAL
        }) {
            (self.peer_checked, self.activity) = (now, (control.activity(Duration::ZERO), now));
        }
        let (quiet, endless) = (now - self.activity.1 > GRACE, matches!(self.length, Length::Endless(_)));
        match self.activity.0 {
            _ if self.expired || interrupt::requested() => Flow::Abandon,
            PeerActivity::Closed if quiet || endless => Flow::Abandon,
            PeerActivity::Sent if quiet && self.only_receives && matches!(self.length, Length::Count(_)) => {
                Flow::Stop
            }
            _ => Flow::Continue,
        }
    }
}

/// The `RunControl` of an end with nothing to measure. It says stop as soon as the peer sends or closes.
pub(super) struct PeerWaiter<'a>(pub(super) &'a mut Control);

impl RunControl for PeerWaiter<'_> {
    fn check(&mut self, _: u64, idle: Duration) -> Flow {
        if self.0.activity(idle) != PeerActivity::Nothing || interrupt::requested() {
            Flow::Stop
        } else {
            Flow::Continue
        }
    }
}

#[derive(Clone, Copy, Default)]
struct CpuTimes {
    user: u64,
    idle: u64,
}

impl CpuTimes {
    fn now() -> Option<Self> {
        let text = std::fs::read_to_string("/proc/stat").ok()?;
        let field = |index| text.split_whitespace().nth(index)?.parse().ok();
        Some(Self { user: field(1)?, idle: field(4)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The window from 2 s to 6 s over completions of 100 messages at these seconds.
    fn window(seconds: &[u64]) -> (u64, u64) {
        let (mut window, mut total) = (Window::default(), Span::default());
        for &second in seconds {
            total = Span { messages: total.messages + 100, elapsed: Duration::from_secs(second) };
            window.sample(total, Duration::from_secs(2), Duration::from_secs(6));
        }
        let span = window.until(Span { elapsed: Duration::from_secs(6), ..total });
        (span.messages, span.elapsed.as_secs())
    }

    #[test]
    fn a_window_ends_on_completions_and_hides_no_stall() {
        assert_eq!(window(&[1, 2, 3, 4, 5, 6, 7, 8]), (400, 4));
        assert_eq!(window(&[1, 4, 7]), (200, 6));
        assert_eq!(window(&[1, 2, 3]), (100, 4));
    }
}
