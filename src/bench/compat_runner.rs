//! One end of a test whose other end may be another program. It runs the usual loops, but keeps its
//! queue pairs and buffers from one size to the next, and lays its messages out as perftest expects.

use super::adapter::Adapter;
use super::buffers::{Buffer, Layout, Outgoing};
use super::endpoint::{Endpoint, Shape, Ticks};
use super::latency::LatencyLoop;
use super::periodic_checks::PeriodicChecks;
use super::receiver::Receiver;
use super::{Address, ConnectionParams, RunControl, qp_runner, stream};
use crate::host::numa;
use crate::model::{Fault, Mode, Op, Plan, Role, Span};
use rdmakit_verbs::{QueuePair, RemoteAddress};
use std::cell::Cell;
use std::time::Instant;

/// The page and the cache line that both ends lay small messages out by.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub page: usize,
    pub line: usize,
}

pub struct CompatRunner {
    /// That of the largest size, which the buffers are made for.
    largest: Plan,
    grid: Grid,
    endpoint: Endpoint,
    outgoing: Outgoing,
    receiver: Receiver,
    inline: u32,
}

impl CompatRunner {
    /// Asks for `inline` bytes of inline data, and posts the receives.
    pub fn new(adapter: Adapter, largest: &Plan, role: Role, grid: Grid, inline: u32) -> Result<Self, Fault> {
        numa::bind_to_device_node(&adapter.at.device);
        let shape = Shape { inline, ..qp_runner::shape(largest, role) };
        let layout = Layout::on_grid(largest, largest.size, grid);
        let build = || {
            let mut endpoint = Endpoint::new(adapter.clone(), &shape)?;
            let register = |access| Buffer::new(&adapter.pd, (largest, role), layout, access);
            let outgoing = Outgoing::new(register(adapter.sink_access(largest))?, largest.op, false);
            let idle = Plan { recv_depth: 0, ..largest.clone() };
            let plan = if largest.posts(role.peer()) { largest } else { &idle };
            let receiver = Receiver::new(plan, role, register(shape.remote_access)?, &mut endpoint)?;
            let inline = endpoint.qps.iter().map(|qp| qp.capacity().max_inline).fold(inline, u32::min);
            Ok(Self { largest: largest.clone(), grid, endpoint, outgoing, receiver, inline })
        };
        build().map_err(|fault| adapter.or_memlock(fault, 2 * layout.len() + shape.memory()))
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

    /// Where the peer's operations on queue pair `lane` are to go.
    pub fn target(&self, lane: usize) -> RemoteAddress {
        let buffer = &self.receiver.buffer;
        buffer.region.remote_address().offset(buffer.layout.offset(lane, 0) as u64)
    }

    /// The peer's target for each queue pair.
    pub fn aim(&mut self, targets: Vec<RemoteAddress>) {
        self.outgoing.lane_targets = targets;
    }

    pub fn connect(&mut self, peer: &Address, wiring: &ConnectionParams) -> Result<(), Fault> {
        self.endpoint.connect(peer, wiring)
    }

    /// For librdmacm to connect instead.
    pub fn queue_pairs(&mut self) -> &mut [QueuePair] {
        &mut self.endpoint.qps
    }

    /// Fills what is sent with `sent` over and over, and the place of what arrives with `blank`.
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

    /// Receives stay as large as the largest size, since those that are posted outlive a run.
    fn resize(&mut self, plan: &Plan) {
        let layout = Layout::on_grid(&self.largest, plan.size, self.grid);
        (self.outgoing.buffer.layout, self.outgoing.inline) = (layout, plan.size <= self.inline);
        if plan.op == Op::Write {
            self.receiver.buffer.layout = layout;
        }
    }

    /// Keeps the send queues full until the plan's count, or until the watcher ends the run.
    pub fn send(&mut self, plan: &Plan, watch: &mut dyn RunControl) -> Result<Span, Fault> {
        self.resize(plan);
        let Self { endpoint, outgoing, receiver, .. } = self;
        Ok(qp_runner::send((plan, plan.limit), outgoing, endpoint, Some(receiver), watch)?.whole)
    }

    /// Receives until there are `total` in all or the watcher says stop, and gives a stretch of time
    /// with the messages that are known to have arrived within it.
    pub fn receive(&mut self, plan: &Plan, total: u64, watch: &mut dyn RunControl) -> Result<Span, Fault> {
        let (before, started) = (self.receiver.total, Instant::now());
        let (first, latest) = (Cell::new(None), Cell::new((before, started)));
        let done = |receiver: &Receiver, pulse: &PeriodicChecks<'_>| {
            if receiver.total > latest.get().0 {
                // The pulse's time is a little behind, and costs nothing.
                let is_edge =
                    first.get().is_none() || receiver.total >= total || plan.features.service.can_lose();
                latest.set((receiver.total, if is_edge { Instant::now() } else { pulse.now }));
                first.set(first.get().or(Some(latest.get())));
            }
            receiver.total >= total || pulse.stopping
        };
        let mut pulse = PeriodicChecks::new(plan, &self.endpoint, watch, true);
        match stream::receive(&mut self.endpoint, &mut self.receiver, &mut pulse, done) {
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

    /// Round trips until the plan's count, with the time of each post added to `posts` while it has room.
    pub fn volley(
        &mut self,
        plan: &Plan,
        first: bool,
        posts: &mut Vec<Instant>,
        watch: &mut dyn RunControl,
    ) -> Result<(), Fault> {
        debug_assert_eq!(plan.mode, Mode::Latency);
        self.resize(plan);
        let Self { endpoint, outgoing, receiver, .. } = self;
        let pulse = PeriodicChecks::new(plan, endpoint, watch, true);
        let receiver = (!plan.op.fetches()).then_some(receiver);
        LatencyLoop::new((plan, None), endpoint, (outgoing, receiver), pulse).volley(first, posts)
    }

    /// Serves the peer's operations until the watcher says stop.
    pub fn serve(&mut self, watch: &mut dyn RunControl) -> Result<(), Fault> {
        let pulse = PeriodicChecks::new(&self.largest, &self.endpoint, watch, false);
        qp_runner::stand_by(&self.largest, &mut self.endpoint, Some(&mut self.receiver), pulse)
    }
}
