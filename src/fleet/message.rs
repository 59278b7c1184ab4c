//! The order for one pair's test, and what its client reports.

use super::bad_flows::BadFlows;
use super::matrix::is_hard_error;
use crate::diagnose::congestion::Signals;
use crate::job::FlowRange;
use crate::model::fleet::State;
use crate::model::gpu::{GpuChoice, MemoryName};
use crate::model::{FindingRecord, Severity};
use crate::path::PortFilter;
use rdmakit_verbs::Mtu;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The traffic that every pair is tested with.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Load {
    pub size: u32,
    /// How long each direction is measured.
    pub time: Duration,
    pub mtu: Option<Mtu>,
    /// With none, each pair takes a class that both its hosts keep lossless.
    pub traffic_class: Option<u8>,
    /// The flows to probe. Each pair has a range of its own, and the same in every test of it.
    pub flows: FlowRange,
    pub service_level: u8,
    pub library: Option<crate::model::library::Library>,
    pub min_gbps: Option<f32>,
    /// The GPU of each pair's client, and of its server.
    #[serde(default)]
    pub gpus: [GpuChoice; 2],
    /// A host of the pair has more tests than cores, so both ends sleep on events and do not spin.
    pub events: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Purpose {
    Measure,
    /// Measure, and diagnose a broken or slow pair, which takes longer.
    Explain,
    /// Send only towards the server, at the same time as other clients.
    Incast,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Task {
    pub(super) purpose: Purpose,
    pub(super) picks: [PortFilter; 2],
    pub(super) load: Load,
}

/// The result of one direction of a pair.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct DirectionResult {
    pub(super) state: State,
    pub(super) gbps: f32,
    pub(super) ceiling_gbps: Option<f32>,
    /// How bad the figure is against `ceiling_gbps`, if it is slow.
    pub(super) slowness: Option<Severity>,
    /// What other programs put on either port in this direction, if the figure was slow.
    #[serde(default)]
    pub(super) others_gbps: f32,
    /// The figure should have had a ceiling, and has none.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) unjudged: bool,
}

impl DirectionResult {
    pub(super) fn figure(&self) -> Option<f32> {
        (self.state == State::Measured).then_some(self.gbps)
    }
}

/// What a pair's client reports. Each array has the client's entry first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct PairOutcome {
    /// Each direction's result, by the end that sent.
    pub(super) results: [DirectionResult; 2],
    pub(super) mtus: Option<[Mtu; 2]>,
    /// The memory that each end used, if a GPU's was asked for there.
    #[serde(default)]
    pub(super) memory: [Option<MemoryName>; 2],
    /// The payload that the ports and cables alone would allow, in large messages.
    pub(super) link_gbps: Option<f32>,
    pub(super) traffic_class: Option<u8>,
    /// The flows that fail while others work, by the end that sent.
    #[serde(default)]
    pub(super) bad_flows: [Option<BadFlows>; 2],
    /// The payload that the client delivered in an incast.
    pub(super) bytes: u64,
    /// What the counters showed during an incast on Ethernet.
    pub(super) congestion: Option<Signals>,
    /// Why the pair failed or was slow, root cause first.
    pub(super) causes: Vec<FindingRecord>,
    /// What else is amiss, with nothing to show that it is the cause.
    pub(super) remarks: Vec<FindingRecord>,
}

impl PairOutcome {
    pub(super) fn has_hard_error(&self) -> bool {
        self.causes.first().is_some_and(is_hard_error)
    }
}
