//! The results of a run: what each initiating end counted, and the `Measurement` that combines them.

use super::{Pair, Plan, Role};
use rdmakit_verbs::QpNumber;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// Round-trip times over every sample, in microseconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Latency {
    pub min_us: f64,
    pub mean_us: f64,
    pub p50_us: f64,
    pub p99_us: f64,
    pub p999_us: f64,
    pub max_us: f64,
}

/// Messages that completed in a stretch of time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub messages: u64,
    pub elapsed: Duration,
}

impl Span {
    pub fn per_second(&self) -> f64 {
        if self.elapsed.is_zero() { 0.0 } else { self.messages as f64 / self.elapsed.as_secs_f64() }
    }
}

/// What one of an initiator's queue pairs carried in a whole run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct QpStats {
    pub number: QpNumber,
    /// `None` if its packets carry no flow label, or librdmacm chose one.
    pub flow_label: Option<u32>,
    pub completed: u64,
}

/// What an end that starts operations counted in one run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct InitiatorStats {
    /// From the first post to the last completion.
    pub whole: Span,
    /// The stretch over which the rate held, if the run looked for one and found it.
    pub steady: Option<Span>,
    pub latency: Option<Latency>,
    pub inline: bool,
    /// The longest that the link can have stood idle because the measuring thread was off the CPU.
    pub starved: Duration,
    /// Empty for the channel, and from a version that reports only totals.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub qps: Vec<QpStats>,
    /// The most reads or atomics that a queue pair had under way. `None` for other operations, and from
    /// version 0.1.0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outstanding_reads: Option<u32>,
}

/// The result of one plan, over both ends.
#[derive(Clone, Debug)]
pub struct Measurement {
    pub plan: Plan,
    pub span: Span,
    /// All messages that completed, including those outside `span`.
    pub completed: u64,
    /// The share of the run for which a measuring thread, rather than the link, may have set the pace.
    pub starved: f64,
    /// Whether the rate became steady. `None` unless the plan ran until it did.
    pub steady: Option<bool>,
    pub latency: Option<Latency>,
    pub inline: bool,
    /// As in [`InitiatorStats`]. If both ends initiated, the client's.
    pub outstanding_reads: Option<u32>,
    /// Whether the user stopped the run early.
    pub partial: bool,
    /// How many other clients loaded the server's port meanwhile.
    pub other_clients: u32,
    /// How many of the completed messages never arrived. `span` leaves their share out.
    pub lost: u64,
    /// The queue pairs of each host that initiated and reported them.
    pub qps: Pair<Vec<QpStats>>,
}

impl Measurement {
    /// Combines the statistics of the ends that initiated. If both did, the client's come `first`.
    pub fn new(plan: Plan, first: InitiatorStats, second: Option<InitiatorStats>) -> Self {
        let span = match &second {
            None => first.steady.unwrap_or(first.whole),
            // Adding two rates would overstate the link wherever the two did not overlap.
            Some(second) => Span {
                messages: first.whole.messages.saturating_add(second.whole.messages),
                elapsed: first.whole.elapsed.max(second.whole.elapsed),
            },
        };
        let steady = plan.limit.steady.map(|_| first.steady.is_some());
        let second = second.unwrap_or_default();
        let starved = |stats: &InitiatorStats| {
            (stats.starved.as_secs_f64() / stats.whole.elapsed.as_secs_f64().max(1e-9)).min(1.0)
        };
        let starved = starved(&first).max(starved(&second));
        let completed = first.whole.messages.saturating_add(second.whole.messages);
        let (local, remote) =
            if plan.initiates(Role::Client) { (first.qps, second.qps) } else { (second.qps, first.qps) };
        Self {
            plan,
            span,
            completed,
            starved,
            steady,
            latency: first.latency,
            inline: first.inline,
            outstanding_reads: first.outstanding_reads,
            partial: false,
            other_clients: 0,
            lost: 0,
            qps: Pair { local, remote },
        }
    }

    /// Takes the `lost` messages out of the rate. On UC and UD a completion says only that a message left.
    pub fn without_lost(self, lost: u64) -> Self {
        let (lost, sent) = (lost.min(self.completed), u128::from(self.completed.max(1)));
        let share = (u128::from(self.span.messages) * u128::from(lost)).div_ceil(sent) as u64;
        Self { lost, span: Span { messages: self.span.messages - share, ..self.span }, ..self }
    }

    /// The most messages that a queue pair had under way.
    pub fn effective_depth(&self) -> u32 {
        /// The limit of version 0.1.0, which does not report it.
        const UNREPORTED_READS: u32 = 16;
        let Plan { op, depth, .. } = self.plan;
        if op.fetches() { depth.min(self.outstanding_reads.unwrap_or(UNREPORTED_READS)) } else { depth }
    }

    /// Payload bits a second, in units of 10^9.
    pub fn gbps(&self) -> f64 {
        crate::units::gbps(self.span.per_second(), self.plan.size)
    }

    pub fn mpps(&self) -> f64 {
        self.span.per_second() * 1e-6
    }
}
