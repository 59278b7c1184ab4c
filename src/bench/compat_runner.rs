//! `CompatRunner`: one end of a test whose peer may be perftest or `ibv_rc_pingpong`. It runs the usual
//! loops, but keeps its queue pairs and buffers between sizes, and lays messages out as perftest expects.

use super::adapter::Adapter;
use super::buffers::{Buffer, Layout, Outgoing};
use super::endpoint::{Endpoint, QueueSpec, Ticks};
use super::latency::LatencyLoop;
use super::periodic_checks::PeriodicChecks;
use super::receiver::Receiver;
use super::{Address, ConnectionParams, RunControl, greeting, qp_runner, stream};
use crate::model::{Fault, Mode, Op, Plan, Role, Span};
use rdmakit_verbs::{Access, QueuePair, RemoteAddress};
use std::cell::Cell;
use std::time::Instant;

/// The page size and the cache line size by which both ends lay messages out.
#[derive(Clone, Copy, Debug)]
pub struct Alignment {
    pub page: usize,
    pub line: usize,
}

pub struct CompatRunner {
    /// The plan of the largest size, which the buffers are made for.
    largest: Plan,
    alignment: Alignment,
    endpoint: Endpoint,
    outgoing: Outgoing,
    receiver: Receiver,
    inline: u32,
}

impl CompatRunner {
    /// Makes the queue pairs, asking for `inline` bytes of inline data, and posts the receives.
    pub fn new(
        adapter: Adapter,
        largest: &Plan,
        role: Role,
        alignment: Alignment,
        inline: u32,
    ) -> Result<Self, Fault> {
        let spec = QueueSpec { inline, ..qp_runner::queue_spec(largest, role) };
        let layout = Layout::aligned(largest, largest.size, alignment);
        let build = || {
            let mut endpoint = Endpoint::new(adapter.clone(), &spec)?;
            // perftest relaxes ordering in every test, even where it polls a write's last byte.
            let ordering =
                if largest.features.strict_ordering { Access::NONE } else { Access::RELAXED_ORDERING };
            let register = |access| Buffer::new(&adapter.pd, (largest, role), layout, access | ordering);
            let outgoing = Outgoing::new(register(adapter.sink_access(largest))?, largest, false);
            let idle = Plan { recv_depth: 0, ..largest.clone() };
            let plan = if largest.posts(role.peer()) { largest } else { &idle };
            let receiver = Receiver::new(plan, role, register(spec.remote_access)?, &mut endpoint)?;
            let inline = endpoint.qps.iter().map(|qp| qp.capacity().max_inline).fold(inline, u32::min);
            Ok(Self { largest: largest.clone(), alignment, endpoint, outgoing, receiver, inline })
        };
        let regions = if largest.features.region_per_qp { 2 * u64::from(largest.qps) } else { 2 };
        build().map_err(|fault| adapter.or_memlock(fault, regions * layout.len() + spec.memory()))
    }

    /// The largest message that goes inline.
    pub fn inline(&self) -> u32 {
        self.inline
    }

    pub fn posts_extended(&self) -> bool {
        self.endpoint.qps.iter().all(QueuePair::posts_extended)
    }

    pub fn address(&self) -> Address {
        self.endpoint.address(None)
    }

    /// The address that the peer's operations on one queue pair are to use.
    pub fn target(&self, qp_index: usize) -> RemoteAddress {
        let buffer = &self.receiver.buffer;
        buffer.region_of(qp_index).remote_address().offset(buffer.layout.offset(qp_index, 0) as u64)
    }

    /// Sets the address in the peer's memory for each queue pair.
    pub fn set_targets(&mut self, targets: Vec<RemoteAddress>) {
        self.outgoing.qp_targets = targets;
    }

    pub fn connect(&mut self, peer: &Address, params: &ConnectionParams) -> Result<(), Fault> {
        self.endpoint.connect(peer, params)
    }

    /// The queue pairs, for librdmacm to connect in place of `connect`.
    pub fn queue_pairs(&mut self) -> &mut [QueuePair] {
        &mut self.endpoint.qps
    }

    /// Sends or awaits the greeting of a UD queue pair that librdmacm has just set up.
    pub fn greet(&mut self, qp_index: usize, role: Role) -> Result<(), Fault> {
        match role {
            Role::Client => greeting::send(&mut self.endpoint, &self.outgoing, qp_index),
            Role::Server => greeting::receive(&mut self.endpoint, &mut self.receiver, qp_index),
        }
    }

    /// Fills the send buffer with copies of `sent`, and the receive buffer with `blank`.
    pub fn fill(&mut self, sent: &[u8], blank: u8) -> Result<(), Fault> {
        self.outgoing.buffer.fill_repeating(sent)?;
        self.receiver.buffer.fill_repeating(&vec![blank; sent.len()])
    }

    pub fn read_arrived(&self, offset: usize, out: &mut [u8]) -> Result<(), Fault> {
        self.receiver.buffer.read(offset, out)
    }

    pub fn prefetch(&self) -> Result<(), Fault> {
        Ok(self.outgoing.buffer.region.prefetch().and_then(|()| self.receiver.buffer.region.prefetch())?)
    }

    /// Receives completed since the start, over all sizes.
    pub fn received(&self) -> u64 {
        self.receiver.total
    }

    pub fn receive_ticks(&self) -> Option<Ticks> {
        self.endpoint.ticks
    }

    pub fn port_fault(&self) -> Option<Fault> {
        self.endpoint.adapter.fault()
    }

    /// Lays the buffers out for `plan`. Receives keep the largest size, since posted ones outlive a run.
    fn resize(&mut self, plan: &Plan) {
        let layout = Layout::aligned(&self.largest, plan.size, self.alignment);
        (self.outgoing.buffer.layout, self.outgoing.inline) = (layout, plan.size <= self.inline);
        if plan.op == Op::Write {
            self.receiver.buffer.layout = layout;
        }
    }

    /// Keeps the send queues full until the plan's count, or until `control` ends the run.
    pub fn send(&mut self, plan: &Plan, control: &mut dyn RunControl) -> Result<Span, Fault> {
        self.resize(plan);
        let Self { endpoint, outgoing, receiver, .. } = self;
        Ok(qp_runner::send((plan, plan.limit), outgoing, endpoint, Some(receiver), control)?.whole)
    }

    /// Receives until there are `total` in all or `control` says stop. Returns a stretch of time with the
    /// messages that are known to have arrived within it.
    pub fn receive(&mut self, plan: &Plan, total: u64, control: &mut dyn RunControl) -> Result<Span, Fault> {
        let (before, started) = (self.receiver.total, Instant::now());
        let (first, latest) = (Cell::new(None), Cell::new((before, started)));
        let done = |receiver: &Receiver, periodic: &PeriodicChecks<'_>| {
            if receiver.total > latest.get().0 {
                // `periodic.now` is stale but free, so the clock is read only where the span may end.
                let is_edge =
                    first.get().is_none() || receiver.total >= total || plan.features.service.can_lose();
                latest.set((receiver.total, if is_edge { Instant::now() } else { periodic.now }));
                first.set(first.get().or(Some(latest.get())));
            }
            receiver.total >= total || periodic.stopping
        };
        let mut periodic = PeriodicChecks::new(plan, &self.endpoint, control, true);
        match stream::receive(&mut self.endpoint, &mut self.receiver, &mut periodic, done) {
            Err(Fault::Stalled { .. }) if self.receiver.total > before && total != u64::MAX => {}
            outcome => outcome?,
        }
        // A full first poll means a backlog, which would drain faster than it can have arrived.
        let is_start = |&(count, _): &(u64, Instant)| {
            count - before < stream::POLL_BATCH as u64 && count < latest.get().0
        };
        let (from, to) = (first.get().filter(is_start).unwrap_or((before, started)), latest.get());
        Ok(Span { messages: to.0 - from.0, elapsed: to.1.saturating_duration_since(from.1) })
    }

    /// Does round trips until the plan's count, and adds the time of each post to `posts` while it has room.
    pub fn ping_pong(
        &mut self,
        plan: &Plan,
        first: bool,
        posts: &mut Vec<Instant>,
        control: &mut dyn RunControl,
    ) -> Result<(), Fault> {
        debug_assert_eq!(plan.mode, Mode::Latency);
        self.resize(plan);
        let Self { endpoint, outgoing, receiver, .. } = self;
        let periodic = PeriodicChecks::new(plan, endpoint, control, true);
        let receiver = (!plan.op.fetches()).then_some(receiver);
        LatencyLoop::new((plan, None), endpoint, (outgoing, receiver), periodic).ping_pong(first, posts)
    }

    /// Serves the peer's operations until `control` says stop.
    pub fn serve(&mut self, control: &mut dyn RunControl) -> Result<(), Fault> {
        let periodic = PeriodicChecks::new(&self.largest, &self.endpoint, control, false);
        qp_runner::serve_passively(&self.largest, &mut self.endpoint, Some(&mut self.receiver), periodic)
    }
}
