//! `Meter`: decides when a run's rate has become steady. The caller supplies the time.
//!
//! The run is cut into windows that start and end on a completion. The figure is the rate over the latest
//! few, once they agree. Those windows are consecutive, so a stall among them is never left out.

use crate::model::Span;
use std::collections::VecDeque;
use std::time::Duration;

const WINDOWS: usize = 5;
/// How far the windows' rates may differ at first, as a share of their mean.
const MIN_TOLERANCE: f64 = 0.005;
/// How far they may differ in a long run. A CPU-bound rate always varies by a few percent.
const MAX_TOLERANCE: f64 = 0.05;

pub(super) struct Meter {
    span: Duration,
    /// The fewest messages in a window. A completion covers several, so a small window is noisy.
    least_messages: u64,
    /// The totals at the end of each of the latest windows. The first window of all, in which the
    /// queues fill, has no start here and so never counts.
    edges: VecDeque<Span>,
}

impl Meter {
    pub(super) fn new(span: Duration, least_messages: u64) -> Self {
        Self { span, least_messages, edges: VecDeque::with_capacity(WINDOWS + 2) }
    }

    /// Takes the totals at a completion, and returns the steady stretch once there is one.
    pub(super) fn sample(&mut self, total: Span) -> Option<Span> {
        let window = between(self.edges.back().copied().unwrap_or_default(), total);
        if window.elapsed < self.span / WINDOWS as u32 || window.messages < self.least_messages {
            return None;
        }
        self.edges.push_back(total);
        if self.edges.len() > WINDOWS + 1 {
            self.edges.pop_front();
        }
        let stretch = between(self.edges[0], *self.edges.get(WINDOWS)?);
        let rates = (0..WINDOWS).map(|index| between(self.edges[index], self.edges[index + 1]).per_second());
        let (low, high) = rates.fold((f64::MAX, 0.0), |(low, high), rate| (rate.min(low), rate.max(high)));
        let run_length = total.elapsed.as_secs_f64() / stretch.elapsed.as_secs_f64();
        (high - low <= stretch.per_second() * (MIN_TOLERANCE * run_length.powf(1.5)).min(MAX_TOLERANCE))
            .then_some(stretch)
    }
}

fn between(from: Span, to: Span) -> Span {
    Span { messages: to.messages - from.messages, elapsed: to.elapsed - from.elapsed }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds a sample each millisecond for 800 ms, and returns when the meter stopped and its rate.
    fn run(per_millisecond: impl Fn(u64) -> u64) -> Option<(u64, f64)> {
        let mut meter = Meter::new(Duration::from_millis(100), 10);
        let mut messages = 0;
        (1..=800).find_map(|now| {
            messages += per_millisecond(now);
            let stretch = meter.sample(Span { messages, elapsed: Duration::from_millis(now) })?;
            Some((now, stretch.per_second().round()))
        })
    }

    #[test]
    fn the_start_is_left_out() {
        assert_eq!(run(|now| if now < 15 { 10 } else { 1000 }), Some((120, 1e6)));
    }

    #[test]
    fn one_pause_only_delays_the_figure() {
        assert_eq!(run(|now| if now == 70 { 0 } else { 1000 }), Some((180, 1e6)));
    }

    #[test]
    fn stalls_that_keep_coming_are_never_steady() {
        assert_eq!(run(|now| if now % 90 < 10 { 0 } else { 1000 }), None);
    }

    #[test]
    fn mild_noise_is_accepted_after_a_while() {
        let (when, rate) = run(|now| 1000 + now / 20 % 2 * 30).unwrap();
        assert!((300..=400).contains(&when) && (1.01e6..1.02e6).contains(&rate), "{when} {rate}");
    }
}
