//! `QpRunner`: runs one end of a plan in one thread. It makes queue pairs and buffers, and picks the loop.

use super::adapter::Adapter;
use super::buffers::{self, Buffer, Layout, Outgoing};
use super::endpoint::{Endpoint, QueueSpec};
use super::latency::LatencyLoop;
use super::pacer::Pacer;
use super::periodic_checks::PeriodicChecks;
use super::receiver::Receiver;
use super::sender::Sender;
use super::verifier::{PayloadChecks, Verifier};
use super::{Address, ConnectionParams, RunControl, Runner, stream};
use crate::host::DeviceKind;
use crate::host::numa;
use crate::model::{Fault, InitiatorStats, Inline, Limit, Mode, Plan, Role, Service};
use rdmakit_verbs::{Access, Completion, QueuePair};
use std::time::Duration;

/// On UC and UD, a message that has not arrived after this long a silence counts as lost.
const LATE_DATA_WAIT: Duration = Duration::from_millis(500);

pub struct QpRunner {
    plan: Plan,
    role: Role,
    endpoint: Endpoint,
    outgoing: Option<Outgoing>,
    receiver: Option<Receiver>,
    /// The most reads or atomics under way on each queue pair, once connected for such an operation.
    outstanding_reads: Option<u32>,
}

pub(super) fn queue_spec(plan: &Plan, role: Role) -> QueueSpec {
    let (posts, is_target) = (plan.posts(role), plan.posts(role.peer()));
    // The target of one-sided requests needs no event channel or doorbell page, of which it may have too few
    // for a thousand senders.
    let has_completions = posts || plan.op.is_two_sided();
    QueueSpec {
        qps: plan.qps,
        is_measured: has_completions,
        send_depth: if posts { plan.send_slots() } else { 1 },
        recv_depth: if is_target && plan.op.is_two_sided() { plan.recv_depth } else { 1 },
        inline: if posts && plan.may_inline(role) { plan.size } else { 0 },
        remote_access: if is_target { buffers::remote_access(plan) } else { Access::NONE },
        events: plan.events && has_completions,
        features: plan.features,
    }
}

/// Runs the bandwidth loop whose payloads are not checked.
pub(super) fn send(
    (plan, limit): (&Plan, Limit),
    outgoing: &Outgoing,
    endpoint: &mut Endpoint,
    receiver: Option<&mut Receiver>,
    control: &mut dyn RunControl,
) -> Result<InitiatorStats, Fault> {
    let mut sender = Sender::new(plan, outgoing, &mut endpoint.qps, limit.count.unwrap_or(u64::MAX >> 1))?;
    let mut periodic = PeriodicChecks::new(plan, endpoint, control, true);
    match plan.features.rate {
        None => stream::send((plan, limit), &mut sender, endpoint, receiver, &mut periodic),
        Some(rate) => stream::send(
            (plan, limit),
            &mut Pacer::new(sender, plan, rate),
            endpoint,
            receiver,
            &mut periodic,
        ),
    }
}

/// Keeps receives posted, if the operation uses any, until the `RunControl` says stop.
pub(super) fn serve_passively(
    plan: &Plan,
    endpoint: &mut Endpoint,
    receiver: Option<&mut Receiver>,
    mut periodic: PeriodicChecks<'_>,
) -> Result<(), Fault> {
    // Soft runs inside whoever polls it. Its own thread would do, but must be woken for each batch.
    let drives_device = endpoint.adapter.kind == DeviceKind::Soft && !plan.events;
    if let Some(receiver) = receiver.filter(|_| plan.op.is_two_sided() || drives_device) {
        return stream::receive(endpoint, receiver, &mut periodic, |_, periodic| periodic.stopping);
    }
    while !periodic.stopping {
        periodic.run_checks(endpoint, Duration::from_millis(50))?;
    }
    Ok(())
}

impl QpRunner {
    /// About how many bytes `role` takes for a plan that has passed its check.
    pub fn memory(plan: &Plan, role: Role) -> u64 {
        let buffers = u64::from(plan.posts(role)) + u64::from(plan.posts(role.peer()));
        Layout::of(plan).len().saturating_mul(buffers).saturating_add(queue_spec(plan, role).memory())
    }

    /// Makes the queue pairs and posts the receives. Moves the calling thread to the adapter's NUMA node.
    pub fn new(adapter: Adapter, plan: &Plan, role: Role) -> Result<Self, Fault> {
        numa::bind_to_device_node(&adapter.at.device);
        Self::build(adapter.clone(), plan, role)
            .map_err(|fault| adapter.or_memlock(fault, Self::memory(plan, role)))
    }

    fn build(adapter: Adapter, plan: &Plan, role: Role) -> Result<Self, Fault> {
        let mut spec = queue_spec(plan, role);
        // An end that only posts receives times nothing, so it sleeps and leaves the CPU to rxe or siw.
        spec.events |= adapter.kind == DeviceKind::Kernel
            && !plan.posts(role)
            && plan.op.is_two_sided()
            && !plan.features.service.can_lose();
        let mut endpoint = Endpoint::new(adapter.clone(), &spec)?;
        let ordering = if plan.allows_relaxed_ordering() { Access::RELAXED_ORDERING } else { Access::NONE };
        let buffer = |access| Buffer::new(&adapter.pd, (plan, role), Layout::of(plan), access | ordering);
        let (mut outgoing, mut receiver) = (None, None);
        if plan.posts(role) {
            let granted = endpoint.qps.iter().map(|qp| qp.capacity().max_inline).min().unwrap_or(0);
            if plan.inline == Inline::Required && granted < plan.size {
                let device = &adapter.at.device;
                let what = format!("{device} grants {granted} bytes of inline data, not {}", plan.size);
                return Err(Fault::Unsupported { what });
            }
            let inline = plan.may_inline(role) && granted >= plan.size;
            outgoing = Some(Outgoing::new(buffer(adapter.sink_access(plan))?, plan, inline));
        }
        if plan.posts(role.peer()) {
            receiver = Some(Receiver::new(plan, role, buffer(spec.remote_access)?, &mut endpoint)?);
        }
        Ok(Self { plan: plan.clone(), role, endpoint, outgoing, receiver, outstanding_reads: None })
    }

    /// Whether the peer's messages complete here too, which gives a count to compare with the peer's.
    fn counts_receives(&self) -> bool {
        self.plan.op.is_two_sided() && self.plan.mode == Mode::Bandwidth
    }

    /// Handles what has arrived without waiting, and returns the total received, if this end counts receives.
    pub(super) fn collect_receives(&mut self) -> Result<Option<u64>, Fault> {
        let counts = self.counts_receives();
        let Some(receiver) = self.receiver.as_mut().filter(|_| counts) else { return Ok(None) };
        let mut room = [Completion::default(); 32];
        let found = self.endpoint.poll(&mut room)?;
        found.iter().try_for_each(|completion| receiver.complete(completion, &mut self.endpoint.qps))?;
        Ok(Some(receiver.total))
    }
}

impl Runner for QpRunner {
    fn address(&self) -> Address {
        self.endpoint.address(self.receiver.as_ref().map(|receiver| receiver.buffer.region.remote_address()))
    }

    fn connect(&mut self, peer: &Address, params: &ConnectionParams) -> Result<(), Fault> {
        if let Some(outgoing) = &mut self.outgoing {
            outgoing.target =
                peer.target.ok_or_else(|| Fault::Refused { why: "the peer named no buffer".into() })?;
        }
        // Adapters take a limit of 0 for 1. librdmacm arrives at the same number.
        let reads = u32::from(self.endpoint.initiator_depth(peer)).clamp(1, self.plan.depth);
        let is_limited = self.plan.op.fetches() && self.plan.features.service == Service::Rc;
        self.outstanding_reads = is_limited.then_some(reads);
        if self.plan.features.cm { Ok(()) } else { self.endpoint.connect(peer, params) }
    }

    fn unconnected(&mut self) -> &mut [QueuePair] {
        if self.plan.features.cm { &mut self.endpoint.qps } else { &mut [] }
    }

    fn initiate(&mut self, control: &mut dyn RunControl) -> Result<Option<InitiatorStats>, Fault> {
        let Self { plan, role, endpoint, outgoing, receiver, .. } = self;
        let Some(outgoing) = outgoing.as_mut().filter(|_| plan.initiates(*role)) else { return Ok(None) };
        let (checks, inline) = (plan.verify.map(|seed| PayloadChecks { seed, role: *role }), outgoing.inline);
        let limit = plan.limit_for(*role);
        let goal = limit.count.unwrap_or(u64::MAX >> 1);
        let stats = match (plan.mode, checks) {
            (Mode::Latency, _) => {
                let periodic = PeriodicChecks::new(plan, endpoint, control, true);
                LatencyLoop::new((plan, checks), endpoint, (outgoing, receiver.as_mut()), periodic).initiate()
            }
            (Mode::Bandwidth, Some(checks)) => {
                let mut periodic = PeriodicChecks::new(plan, endpoint, control, true);
                let fence =
                    endpoint.adapter.kind == DeviceKind::Adapter && plan.features.service == Service::Rc;
                let mut verifier = Verifier::new(plan, checks, outgoing, goal, fence);
                stream::send((plan, limit), &mut verifier, endpoint, receiver.as_mut(), &mut periodic)
            }
            (Mode::Bandwidth, None) => send((plan, limit), outgoing, endpoint, receiver.as_mut(), control),
        };
        stats.map(|stats| Some(InitiatorStats { inline, outstanding_reads: self.outstanding_reads, ..stats }))
    }

    fn serve(&mut self, control: &mut dyn RunControl) -> Result<(), Fault> {
        let Self { plan, role, endpoint, outgoing, receiver, .. } = self;
        let periodic = PeriodicChecks::new(plan, endpoint, control, false);
        let is_target = plan.initiates(role.peer());
        match (outgoing, receiver) {
            (Some(outgoing), receiver) if is_target && plan.mode == Mode::Latency => {
                let checks = plan.verify.map(|seed| PayloadChecks { seed, role: *role });
                LatencyLoop::new((plan, checks), endpoint, (outgoing, receiver.as_mut()), periodic).echo()
            }
            (_, receiver) => {
                serve_passively(plan, endpoint, receiver.as_mut().filter(|_| is_target), periodic)
            }
        }
    }

    fn verify_count(&mut self, sent: u64, control: &mut dyn RunControl) -> Result<(), Fault> {
        let counts = self.counts_receives();
        let Self { plan, endpoint, receiver, .. } = self;
        let Some(receiver) = receiver.as_mut().filter(|_| counts) else {
            return Ok(());
        };
        let mut periodic = PeriodicChecks::new(plan, endpoint, control, true);
        let can_lose = plan.features.service.can_lose();
        let done = |receiver: &Receiver, periodic: &PeriodicChecks<'_>| {
            receiver.total >= sent || can_lose && periodic.since_progress() > LATE_DATA_WAIT
        };
        match stream::receive(endpoint, receiver, &mut periodic, done) {
            Ok(()) if can_lose && receiver.total < sent => {
                Err(Fault::Lost { sent, received: receiver.total })
            }
            Ok(()) | Err(Fault::Stalled { .. }) if receiver.total != sent => {
                Err(Fault::WrongCount { sent, received: receiver.total })
            }
            outcome => outcome,
        }
    }
}
