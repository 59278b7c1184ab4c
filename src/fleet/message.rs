//! What a coordinator and its agents tell each other.
//!
//! All ranks of a run are one version, so these may change, with a new `Capabilities::for_mesh`. Only `Join`
//! and `Finish` must stay readable, so that a rank of another version can be refused by name.

use super::bad_flows::BadFlows;
use crate::diagnose::congestion::Signals;
use crate::host::inventory::Inventory;
use crate::job::FlowRange;
use crate::model::fleet::State;
use crate::model::gpu::{GpuChoice, MemoryName};
use crate::model::{FindingRecord, Resources, Severity};
use crate::name::Name;
use crate::path::PortFilter;
use crate::peer::Capabilities;
use rdmakit_verbs::Mtu;
use serde::{Deserialize, Serialize};
use std::net::IpAddr;
use std::time::Duration;

/// A `tunnel` is one test's relayed control session, and `peer` is the member at its other end.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub(super) enum Message {
    /// The first message of an agent.
    Join(Join),
    /// Answered by `HostPorts`, or by `OverLimit` if the agent's limits do not leave what it `needs`.
    ListPorts {
        soft: bool,
        needs: Resources,
        /// With `--as`. It holds for this list and for all later tests.
        job: Option<crate::model::library::JobEnvironment>,
    },
    /// The agent is short of descriptors or threads.
    OverLimit {
        what: String,
    },
    HostPorts(Inventory),
    /// Tells an agent to be the client of a test.
    Test {
        tunnel: u64,
        peer: u32,
        task: Task,
    },
    /// Tells an agent to be the server of a test. `addresses` are the client's and the server's.
    Answer {
        tunnel: u64,
        peer: u32,
        addresses: [Option<IpAddr>; 2],
    },
    /// Bytes of a tunnel, in hexadecimal. An empty string closes the tunnel.
    Relay {
        tunnel: u64,
        peer: u32,
        hex: String,
    },
    /// A sender of an incast has set up, and waits for `Go`.
    Ready {
        tunnel: u64,
    },
    Go,
    Done {
        tunnel: u64,
        outcome: PairOutcome,
    },
    /// A signal has told the agent to stop.
    Leaving,
    Finish,
    /// A message of another version.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Join {
    pub(super) rank: u32,
    pub(super) size: u32,
    pub(super) job: String,
    pub(super) name: Name,
    /// An id that is equal for ranks that see the same ports.
    pub(super) machine: String,
    pub(super) address: Option<IpAddr>,
    #[serde(default)]
    pub(super) capabilities: Capabilities,
}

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

pub(super) fn to_hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .filter_map(|digit| char::from_digit(digit.into(), 16))
        .collect()
}

pub(super) fn from_hex(hex: &str) -> Option<Vec<u8>> {
    let digit = |byte: u8| char::from(byte).to_digit(16).map(|digit| digit as u8);
    hex.as_bytes().chunks(2).map(|pair| Some(digit(pair[0])? << 4 | digit(*pair.get(1)?)?)).collect()
}
