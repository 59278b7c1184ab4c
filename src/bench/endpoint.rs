//! One end's queue pairs and their completion queue: making, connecting and polling them.

use super::adapter::Adapter;
use super::memory::ScatterOff;
use crate::model::{Fault, Features, QpStats};
use crate::path::Path;
use rdmakit_verbs::{
    Access, Completion, CompletionChannel, CompletionQueue, Connection, Gid, GlobalRoute, Lid, Mtu, Psn,
    QpConfig, QpNumber, QpType, QueuePair, RemoteAddress, SharedReceiveQueue, SoftEndpoint, Status,
};
use serde::{Deserialize, Serialize};

/// The settings of a connection that both ends share.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ConnectionParams {
    /// The largest path MTU allowed. Each end lowers it to both ports' active MTUs.
    pub mtu: Mtu,
    pub traffic_class: u8,
    pub service_level: u8,
    pub global: bool,
    pub ack_timeout: u8,
    /// One flow label for all queue pairs. Without it, each gets its own.
    pub flow_label: Option<u32>,
}

impl ConnectionParams {
    pub fn of(path: &Path) -> Self {
        Self {
            mtu: path.mtu,
            traffic_class: path.traffic_class,
            service_level: path.service_level,
            global: path.global,
            // The usual 67 ms is shorter than a busy CPU's pauses and a slow link's queue, and each
            // needless time-out sends a whole window again.
            ack_timeout: path
                .chosen
                .as_ref()
                .map_or(if path.is_software() { 16 } else { 14 }, |chosen| chosen.timeout),
            flow_label: path.flow_label,
        }
    }

    /// The same for the server's end of `path`, which may have a flow label of its own.
    pub fn for_server(self, path: &Path) -> Self {
        Self { flow_label: path.remote_flow_label.or(self.flow_label), ..self }
    }
}

/// What one end must tell the other before they can connect.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Address {
    pub lid: Lid,
    pub gid: Gid,
    pub soft: Option<SoftEndpoint>,
    pub active_mtu: Mtu,
    pub responder_resources: u8,
    /// Each queue pair's number and first PSN.
    pub qps: Vec<(QpNumber, Psn)>,
    /// The buffer that the peer's writes, reads and atomics use.
    pub target: Option<RemoteAddress>,
    /// The addresses of the measuring threads after the first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub threads: Vec<Address>,
    /// A message channel's hello, which takes the place of `qps`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hello: Option<Vec<u8>>,
}

/// All that decides where packets go: LID, GID and a soft device's UDP port.
pub type Destination = (Lid, Gid, Option<u16>);

impl Address {
    /// The address of the port alone, with no queue pairs yet.
    pub fn of(adapter: &Adapter) -> Self {
        Self {
            lid: adapter.attr.lid,
            gid: adapter.at.gid,
            soft: adapter.context.soft_endpoint(),
            active_mtu: adapter.attr.active_mtu,
            responder_resources: adapter.context.attr().max_responder_resources,
            qps: Vec::new(),
            target: None,
            threads: Vec::new(),
            hello: None,
        }
    }

    pub fn destination(&self) -> Destination {
        (self.lid, self.gid, self.soft.map(|soft| soft.udp_port))
    }
}

pub(super) struct QueueSpec {
    pub(super) qps: u32,
    pub(super) send_depth: u32,
    pub(super) recv_depth: u32,
    pub(super) inline: u32,
    pub(super) remote_access: Access,
    pub(super) events: bool,
    /// Whether the queues are timed, and so worth a doorbell page of their own.
    pub(super) is_measured: bool,
    pub(super) features: Features,
}

impl QueueSpec {
    /// A generous estimate of the bytes that the queues take, which adapters pin too.
    pub(super) fn memory(&self) -> u64 {
        let each = u64::from(self.send_depth) * u64::from(320 + self.inline.min(1024))
            + u64::from(self.recv_depth) * 128;
        u64::from(self.qps) * (each + (8 << 10)) + (8 << 10)
    }
}

/// A work request's id: whether it is a receive, the index of its queue pair, and a message number.
#[derive(Clone, Copy)]
pub(super) struct WrId(u64);

impl WrId {
    const RECEIVE: u64 = 1 << 63;
    const QP_INDEX_SHIFT: u32 = 48;

    #[inline(always)]
    pub(super) fn send(qp_index: usize, message: u64) -> u64 {
        (qp_index as u64) << Self::QP_INDEX_SHIFT | message
    }

    #[inline(always)]
    pub(super) fn receive(qp_index: usize, number: u64) -> u64 {
        Self::RECEIVE | Self::send(qp_index, number)
    }

    #[inline(always)]
    pub(super) fn of(completion: &Completion) -> Self {
        Self(completion.id())
    }

    #[inline(always)]
    pub(super) fn is_receive(self) -> bool {
        self.0 & Self::RECEIVE != 0
    }

    #[inline(always)]
    pub(super) fn qp_index(self) -> usize {
        ((self.0 & !Self::RECEIVE) >> Self::QP_INDEX_SHIFT) as usize
    }

    #[inline(always)]
    pub(super) fn shares_queue_with(self, other: Self) -> bool {
        (self.0 ^ other.0) >> Self::QP_INDEX_SHIFT == 0
    }

    #[inline(always)]
    pub(super) fn message(self) -> u64 {
        self.0 & ((1 << Self::QP_INDEX_SHIFT) - 1)
    }
}

/// The gaps between one receive and the next, by the device's own clock.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ticks {
    pub gaps: u64,
    pub min: u64,
    pub max: u64,
    pub sum: u128,
    latest: Option<u64>,
}

impl Ticks {
    fn record(&mut self, now: u64) {
        // The clock's width depends on the device, so a gap in which it wrapped is left out.
        if let Some(gap) = self.latest.replace(now).and_then(|latest| now.checked_sub(latest)) {
            self.min = if self.gaps == 0 { gap } else { self.min.min(gap) };
            (self.gaps, self.max, self.sum) = (self.gaps + 1, self.max.max(gap), self.sum + u128::from(gap));
        }
    }
}

pub(super) struct Endpoint {
    pub(super) qps: Vec<QueuePair>,
    pub(super) cq: CompletionQueue,
    pub(super) channel: Option<CompletionChannel>,
    pub(super) adapter: Adapter,
    /// The shared receive queue, until the `Receiver` takes it.
    pub(super) shared_receives: Option<SharedReceiveQueue>,
    pub(super) ticks: Option<Ticks>,
    most_reads: u8,
    retries: u8,
    first_psns: Vec<Psn>,
    /// The flow label that `connect` gave each queue pair. Empty if their packets carry none.
    flow_labels: Vec<u32>,
    _scatter_off: Option<ScatterOff>,
}

impl Endpoint {
    pub(super) fn new(adapter: Adapter, spec: &QueueSpec) -> Result<Self, Fault> {
        let channel = spec.events.then(|| adapter.context.create_completion_channel()).transpose()?;
        // When a queue pair fails, every request on both its queues completes.
        let entries = spec.qps.saturating_mul(spec.send_depth + spec.recv_depth);
        let features = spec.features;
        let _scatter_off = features.memory.any(|kind| !kind.is_cpu_reachable()).then(ScatterOff::hold);
        let (context, kind) = (&adapter.context, features.service.qp_type());
        let cq = if features.timestamps {
            context.create_timestamped_cq(entries, channel.as_ref())
        } else if spec.is_measured && kind == QpType::Rc && !features.classic_post {
            // SAFETY: this `Endpoint` owns the queue and its queue pairs, and they go to a thread together.
            #[allow(unsafe_code)]
            unsafe {
                context.create_single_threaded_cq(entries, channel.as_ref())
            }
        } else {
            context.create_cq(entries, channel.as_ref())
        }?;
        let shared_receives =
            features.shared_receives.then(|| adapter.pd.create_srq(spec.recv_depth)).transpose()?;
        let mut config = QpConfig::new(&cq, &cq);
        config.kind = kind;
        if !features.classic_post {
            // SAFETY: every loop keeps what it has posted and not seen complete within `spec.send_depth`.
            // Only `ibv_rc_pingpong` forces the calls, and it posts no lists.
            #[allow(unsafe_code)]
            unsafe {
                match features.force_extended_post {
                    true => config.force_extended_posts(),
                    false => config.allow_extended_posts(),
                }
            };
        }
        config.shared_receives = shared_receives.as_ref();
        (config.port, config.pkey_index) = (adapter.at.port, adapter.at.pkey_index);
        (config.capacity.send_depth, config.capacity.recv_depth) = (spec.send_depth, spec.recv_depth);
        (config.capacity.max_inline, config.remote_access) = (spec.inline, spec.remote_access);
        let qps = (0..spec.qps).map(|_| adapter.pd.create_qp(&config)).collect::<Result<_, _>>();
        // The advertised depth holds only for the smallest requests, and no query gives the real one.
        let qps = qps.map_err(|error| match error.raw_os_error() {
            Some(libc::EINVAL) => Fault::Unsupported {
                what: format!(
                    "{} refuses queues of {} sends and {} receives: {error}",
                    adapter.at.device, spec.send_depth, spec.recv_depth
                ),
            },
            _ => error.into(),
        })?;
        let first_psns = (0..spec.qps).map(|_| Psn::new(crate::random::word() as u32)).collect();
        let most_reads = features.reads.unwrap_or(u8::MAX);
        // Kernel Soft-RoCE takes 7 retries for no limit, which leaves the limit to our own deadline. With
        // fewer, slight loss ends a run: it counts a long message's NAKs although each shows progress.
        let retries = features.retries.unwrap_or(7);
        let (ticks, flow_labels) = (features.timestamps.then(Ticks::default), Vec::new());
        Ok(Self {
            qps,
            cq,
            channel,
            adapter,
            shared_receives,
            ticks,
            most_reads,
            retries,
            first_psns,
            flow_labels,
            _scatter_off,
        })
    }

    /// Each queue pair's result, given how many messages have `completed` on it.
    #[cold]
    pub(super) fn qp_stats(&self, completed: &dyn Fn(usize) -> u64) -> Vec<QpStats> {
        let stats = |(qp_index, qp): (usize, &QueuePair)| QpStats {
            number: qp.number(),
            flow_label: self.flow_labels.get(qp_index).copied(),
            completed: completed(qp_index),
        };
        self.qps.iter().enumerate().map(stats).collect()
    }

    fn responder_resources(&self) -> u8 {
        self.adapter.context.attr().max_responder_resources.min(self.most_reads)
    }

    /// How many reads and atomics each queue pair may have outstanding at `peer`.
    pub(super) fn initiator_depth(&self, peer: &Address) -> u8 {
        self.adapter.context.attr().max_initiator_depth.min(peer.responder_resources).min(self.most_reads)
    }

    pub(super) fn address(&self, target: Option<RemoteAddress>) -> Address {
        let qps = self.qps.iter().map(QueuePair::number).zip(self.first_psns.iter().copied()).collect();
        Address { qps, target, responder_resources: self.responder_resources(), ..Address::of(&self.adapter) }
    }

    pub(super) fn connect(&mut self, peer: &Address, params: &ConnectionParams) -> Result<(), Fault> {
        self.connect_with_labels(peer, params, &[])
    }

    /// Gives the queue pairs these flow labels in order, in place of the one in `params`.
    pub(super) fn connect_with_labels(
        &mut self,
        peer: &Address,
        params: &ConnectionParams,
        labels: &[u32],
    ) -> Result<(), Fault> {
        if peer.qps.len() != self.qps.len() {
            return Err(Fault::Refused { why: "the two ends have different numbers of queue pairs".into() });
        }
        let mtu = params.mtu.min(peer.active_mtu).min(self.adapter.attr.active_mtu);
        let initiator_depth = self.initiator_depth(peer);
        let responder_resources = self.responder_resources();
        for (qp_index, (qp, &(remote_qp, remote_psn))) in self.qps.iter_mut().zip(&peer.qps).enumerate() {
            let mut route = GlobalRoute::new(self.adapter.at.gid_index, peer.gid);
            route.traffic_class = params.traffic_class;
            // Bonds and equal-cost routes hash on the label. The random PSN keeps runs from always taking
            // the same path. Only an older client leaves the label of several queue pairs open.
            let label = labels.get(qp_index).copied().or(params.flow_label);
            route.flow_label = label.unwrap_or((self.first_psns[0].get() & 0x3_ffff) + 1 + qp_index as u32);
            self.flow_labels.extend(params.global.then_some(route.flow_label));
            let mut path = rdmakit_verbs::Path::lid(peer.lid);
            (path.global, path.service_level, path.soft_peer) =
                (params.global.then_some(route), params.service_level, peer.soft);
            let mut connection = Connection::new(path, mtu, remote_qp, self.first_psns[qp_index], remote_psn);
            (connection.initiator_depth, connection.responder_resources) =
                (initiator_depth, responder_resources);
            (connection.ack_timeout, connection.retries) = (params.ack_timeout, self.retries);
            qp.connect(&connection)
                .map_err(|error| Fault::Connect { errno: error.raw_os_error(), text: error.to_string() })?;
        }
        Ok(())
    }

    /// Polls once, and fails if any completion is an error.
    #[inline(always)]
    pub(super) fn poll<'c>(&mut self, room: &'c mut [Completion]) -> Result<&'c [Completion], Fault> {
        let count = self.cq.poll(room)?;
        let found = &room[..count];
        if found.iter().all(|completion| completion.status().is_success()) {
            Ok(found)
        } else {
            Err(self.explain(found))
        }
    }

    /// As `poll`, for an endpoint that has `ticks`.
    pub(super) fn poll_timestamped<'c>(
        &mut self,
        room: &'c mut [Completion],
    ) -> Result<&'c [Completion], Fault> {
        let Some((completion, now)) = self.cq.poll_timestamped()? else { return Ok(&[]) };
        if !completion.status().is_success() {
            return Err(self.explain(&[completion]));
        }
        if let Some(ticks) = self.ticks.as_mut().filter(|_| WrId::of(&completion).is_receive()) {
            ticks.record(now);
        }
        room[0] = completion;
        Ok(&room[..1])
    }

    /// The fault behind `found`, of which at least one failed. A flush only follows from another failure,
    /// which may be further down the queue or have come as an event.
    #[cold]
    fn explain(&mut self, found: &[Completion]) -> Fault {
        let is_cause =
            |completion: &Completion| ![Status::SUCCESS, Status::FLUSHED].contains(&completion.status());
        let mut cause = found.iter().copied().find(is_cause);
        let mut more = [Completion::default(); 64];
        while let (None, Ok(count @ 1..)) = (cause, self.cq.poll(&mut more)) {
            cause = more[..count].iter().copied().find(is_cause);
        }
        let (status, vendor) =
            cause.map_or((Status::FLUSHED, 0), |cause| (cause.status(), cause.vendor_error()));
        self.adapter.check_health().err().unwrap_or(Fault::Completion { status, vendor })
    }
}
