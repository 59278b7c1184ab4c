//! The latency loops: one message at a time, taking the queue pairs in turn.
//!
//! A read or an atomic is its own round trip. The peer answers any other operation with the same operation.
//! It learns of a plain write by watching the last byte of the slot.

use super::buffers::Outgoing;
use super::endpoint::{Endpoint, WrId};
use super::meter::Meter;
use super::pattern::Pattern;
use super::periodic_checks::PeriodicChecks;
use super::receiver::Receiver;
use super::verifier::PayloadChecks;
use crate::model::{Fault, InitiatorStats, Latency, Op, Plan, Span};
use hdrhistogram::Histogram;
use rdmakit_verbs::Completion;
use std::time::{Duration, Instant};

/// How long the rest of a write may follow its last byte, on an adapter that places packets out of order.
const LATE_DATA_WAIT: Duration = Duration::from_millis(200);

pub(super) struct LatencyLoop<'a, 'w> {
    plan: &'a Plan,
    checks: Option<PayloadChecks>,
    endpoint: &'a mut Endpoint,
    outgoing: &'a mut Outgoing,
    receiver: Option<&'a mut Receiver>,
    periodic: PeriodicChecks<'w>,
    /// Finished round trips.
    round: u64,
    /// The index of this round's queue pair, and the number of its message on that queue pair.
    qp_index: usize,
    message: u64,
    /// For each queue pair, how many of its requests are known to have completed.
    completed: Vec<u64>,
    /// This round's receive completion. It is handled only once the clock has stopped or the answer has
    /// left.
    arrival: Option<Completion>,
    /// Whether a write is marked with the low byte of its round, as perftest does.
    counts_rounds: bool,
}

impl<'a, 'w> LatencyLoop<'a, 'w> {
    pub(super) fn new(
        (plan, checks): (&'a Plan, Option<PayloadChecks>),
        endpoint: &'a mut Endpoint,
        (outgoing, receiver): (&'a mut Outgoing, Option<&'a mut Receiver>),
        periodic: PeriodicChecks<'w>,
    ) -> Self {
        let completed = vec![0; endpoint.qps.len()];
        Self {
            plan,
            checks,
            endpoint,
            outgoing,
            receiver,
            periodic,
            round: 0,
            qp_index: 0,
            message: 0,
            completed,
            arrival: None,
            counts_rounds: false,
        }
    }

    pub(super) fn initiate(mut self) -> Result<InitiatorStats, Fault> {
        let limit = self.plan.limit;
        let goal = limit.count.map_or(u64::MAX, |count| count * u64::from(self.plan.qps));
        let mut meter = limit.steady.map(|span| Meter::new(span, 200));
        let mut samples = Samples::new()?;
        let (started, mut steady) = (Instant::now(), false);
        let (mut whole, mut answered, mut unrecorded) = (Span::default(), started, None);
        let mut was_held_up = true;
        while self.round < goal
            && !steady
            && !self.periodic.stopping
            && limit.time.is_none_or(|time| whole.elapsed < time)
        {
            if was_held_up || self.checks.is_some() || !self.has_room()? {
                self.handle_arrival()?;
                self.prepare()?;
                self.wait(false, Self::has_room)?;
                self.mark()?;
                answered = Instant::now();
            } else {
                self.mark()?;
            }
            // A sample starts with the clock reading that ended the one before, so whatever can wait is done
            // while the message is in flight.
            let sent = answered;
            self.post()?;
            self.handle_arrival()?;
            if let Some(round_trip) = unrecorded {
                samples.record(round_trip);
                whole = Span { messages: self.round, elapsed: sent - started };
                steady = meter.as_mut().is_some_and(|meter| meter.sample(whole).is_some());
            }
            self.wait(false, Self::has_arrived).map_err(|fault| self.or_loss(fault))?;
            answered = Instant::now();
            unrecorded = Some(answered - sent);
            was_held_up = self.finish_round()?;
        }
        self.handle_arrival()?;
        unrecorded.into_iter().for_each(|round_trip| samples.record(round_trip));
        let whole = Span { messages: self.round, elapsed: answered - started };
        // Steadiness only decides when to stop. The figures cover every sample.
        Ok(InitiatorStats {
            whole,
            steady: steady.then_some(whole),
            latency: samples.summary(),
            qps: self.endpoint.qp_stats(&|qp_index| self.message + u64::from(qp_index < self.qp_index)),
            ..InitiatorStats::default()
        })
    }

    /// Answers the peer's messages until the `RunControl` says stop.
    pub(super) fn echo(mut self) -> Result<(), Fault> {
        loop {
            self.prepare()?;
            if !(self.wait(true, Self::has_room)? && self.wait(true, Self::has_arrived)?) {
                return Ok(());
            }
            self.mark()?;
            self.post()?;
            self.handle_arrival()?;
            self.finish_round()?;
        }
    }

    /// Either end of perftest's exchange, in which each end times itself from one post to the next. Every
    /// request is signalled, and the last is waited for.
    pub(super) fn ping_pong(mut self, first: bool, posts: &mut Vec<Instant>) -> Result<(), Fault> {
        self.counts_rounds = true;
        for _ in 0..self.plan.limit.count.unwrap_or(u64::MAX) {
            if !first {
                self.wait(false, Self::has_arrived).map_err(|fault| self.or_loss(fault))?;
            }
            self.wait(false, Self::has_room)?;
            self.mark()?;
            if posts.len() < posts.capacity() {
                posts.push(Instant::now());
            }
            self.post()?;
            if first {
                self.wait(false, Self::has_arrived).map_err(|fault| self.or_loss(fault))?;
            }
            self.handle_arrival()?;
            self.finish_round()?;
        }
        self.wait(false, |state| Ok(state.completed[0] == state.round)).map(drop)
    }

    #[cold]
    fn or_loss(&self, fault: Fault) -> Fault {
        match fault {
            Fault::Stalled { .. } if self.plan.features.service.can_lose() && self.round > 0 => {
                Fault::Lost { sent: self.round + 1, received: self.round }
            }
            other => other,
        }
    }

    fn prepare(&mut self) -> Result<(), Fault> {
        self.checks.map_or(Ok(()), |checks| checks.prepare(self.outgoing, self.qp_index, self.message))
    }

    /// The offset of the last byte of this round's slot, and a value to mark it. Unless `counts_rounds`, that
    /// is never 0, nor what the slot held before, since the number of slots is no multiple of 251.
    fn marker(&self) -> (usize, u8) {
        let layout = self.outgoing.buffer.layout;
        let value =
            if self.counts_rounds { (self.message + 1) as u8 } else { (self.message % 251) as u8 + 1 };
        (layout.offset(self.qp_index, self.message) + layout.size - 1, value)
    }

    fn mark(&mut self) -> Result<(), Fault> {
        if self.plan.op == Op::Write {
            let (offset, value) = self.marker();
            self.outgoing.buffer.region.write_at(offset, &[value])?;
        }
        Ok(())
    }

    fn post(&mut self) -> Result<(), Fault> {
        let request = match self.checks {
            Some(checks) => checks.request(self.outgoing, self.qp_index, self.message)?,
            None => self.outgoing.plain_request(self.qp_index, self.message)?,
        };
        let count = self.message + 1;
        let signalled = self.plan.op.fetches() || count.is_multiple_of(self.plan.signal_every.into());
        let request = if signalled { request.signalled(WrId::send(self.qp_index, count)) } else { request };
        Ok(self.endpoint.qps[self.qp_index].post_send(&request)?)
    }

    fn has_room(&self) -> Result<bool, Fault> {
        Ok(self.message - self.completed[self.qp_index] < self.plan.depth.into())
    }

    fn has_arrived(&self) -> Result<bool, Fault> {
        match &self.receiver {
            Some(receiver) if self.plan.op == Op::Write => {
                let ((offset, value), mut found) = (self.marker(), [0]);
                receiver.buffer.region.read_at(offset, &mut found)?;
                Ok(found == [value])
            }
            Some(_) => Ok(self.arrival.is_some()),
            None => Ok(self.completed[self.qp_index] > self.message),
        }
    }

    /// Polls until `ready`. Returns false if `stoppable` and the `RunControl` says stop first.
    fn wait(&mut self, stoppable: bool, ready: impl Fn(&Self) -> Result<bool, Fault>) -> Result<bool, Fault> {
        let mut room = [Completion::default(); 4];
        let mut polled = false;
        while !ready(self)? {
            if polled {
                self.periodic.after_poll(self.endpoint, self.round)?;
            }
            if stoppable && self.periodic.stopping {
                return Ok(false);
            }
            let found = match self.endpoint.ticks {
                None => self.endpoint.poll(&mut room),
                Some(_) => self.endpoint.poll_timestamped(&mut room),
            };
            for completion in self.periodic.count_poll(found?) {
                match WrId::of(completion) {
                    id if id.is_receive() => self.arrival = Some(*completion),
                    // On SRD, where every request is signalled, completions come in any order.
                    id if self.plan.signal_every == 1 => self.completed[id.qp_index()] += 1,
                    id => self.completed[id.qp_index()] = id.message(),
                }
            }
            polled = true;
        }
        Ok(true)
    }

    /// Checks the latest receive, if there is one, and posts it again.
    fn handle_arrival(&mut self) -> Result<(), Fault> {
        match (self.receiver.as_deref_mut(), self.arrival.take()) {
            (Some(receiver), Some(arrival)) => receiver.complete(&arrival, &mut self.endpoint.qps),
            _ => Ok(()),
        }
    }

    /// Checks what a write, a read or an atomic has brought. Returns whether the periodic checks ran too.
    fn finish_round(&mut self) -> Result<bool, Fault> {
        match (self.receiver.as_deref_mut(), self.checks) {
            (Some(receiver), Some(checks)) if self.plan.op == Op::Write => {
                let (slot, len) = ((self.qp_index, self.message), receiver.buffer.layout.size - 1);
                let pattern = Pattern::new(checks.seed, checks.role.peer(), self.qp_index, self.message);
                let check = || receiver.buffer.check(slot, len, pattern, self.message);
                check().or_else(|_| {
                    std::thread::sleep(LATE_DATA_WAIT);
                    check()
                })?;
            }
            (None, Some(checks)) => checks.check_answer(self.outgoing, self.qp_index, self.message)?,
            _ => {}
        }
        self.round += 1;
        self.qp_index += 1;
        if self.qp_index == self.completed.len() {
            (self.qp_index, self.message) = (0, self.message + 1);
        }
        self.periodic.after_poll(self.endpoint, self.round)
    }
}

/// Round-trip times in nanoseconds, kept in constant memory. Percentiles are good to 0.1%; the rest is exact.
pub(super) struct Samples {
    histogram: Histogram<u64>,
    min: u64,
    max: u64,
    sum: u128,
}

impl Samples {
    pub(super) fn new() -> Result<Self, Fault> {
        let an_hour = 3_600_000_000_000;
        let histogram = Histogram::new_with_max(an_hour, 3)
            .map_err(|error| Fault::Unsupported { what: error.to_string() })?;
        Ok(Self { histogram, min: u64::MAX, max: 0, sum: 0 })
    }

    pub(super) fn record(&mut self, round_trip: Duration) {
        let nanos = round_trip.as_nanos() as u64;
        self.histogram.saturating_record(nanos);
        (self.min, self.max, self.sum) =
            (self.min.min(nanos), self.max.max(nanos), self.sum + u128::from(nanos));
    }

    pub(super) fn summary(&self) -> Option<Latency> {
        let micros = |nanos: u64| nanos as f64 / 1e3;
        let percentile = |share| micros(self.histogram.value_at_quantile(share).clamp(self.min, self.max));
        (!self.histogram.is_empty()).then(|| Latency {
            min_us: micros(self.min),
            mean_us: self.sum as f64 / self.histogram.len() as f64 / 1e3,
            p50_us: percentile(0.5),
            p99_us: percentile(0.99),
            p999_us: percentile(0.999),
            max_us: micros(self.max),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_worst_sample_is_not_hidden() {
        let mut samples = Samples::new().unwrap();
        assert_eq!(samples.summary(), None);
        (1..=999).for_each(|nanos| samples.record(Duration::from_nanos(1000 + nanos)));
        samples.record(Duration::from_nanos(67_123_456));
        let latency = samples.summary().unwrap();
        assert_eq!(
            (latency.min_us, latency.p50_us, latency.p99_us, latency.p999_us),
            (1.001, 1.5, 1.99, 1.999)
        );
        assert_eq!((latency.max_us, latency.mean_us.round()), (67_123.456, 69.0));
    }
}
