//! The control protocol's messages. The client asks and the server answers.
//!
//! This is a released interface: later versions may add messages and optional fields, and change
//! nothing. An unknown request gets `Failed`. Unknown fields are ignored, so a field that changes what is
//! measured needs a capability.

use super::Capabilities;
use crate::bench::cm::CmEnds;
use crate::bench::{Address, ConnectionParams, HeaderAddress, Nonce, PortSelection};
use crate::host::cabling::{RailEnd, Token};
use crate::host::counters::Sample;
use crate::host::inventory::Inventory;
use crate::host::port_users::PortUser;
use crate::host::priorities::Priorities;
use crate::host::routing::{Source, SourceRoutes};
use crate::host::snapshot::Snapshot;
use crate::model::flows::{ArrivedHeader, FlowLoad, FlowTry, Route, TracePlan};
use crate::model::gpu::{Gpu, GpuChoice};
use crate::model::library::{JobEnvironment, Settings};
use crate::model::{Fault, InitiatorStats, Plan};
use crate::name::Name;
use crate::path::PortFilter;
use rdmakit_verbs::Mtu;
use serde::{Deserialize, Serialize};
use std::net::IpAddr;

/// The most probes in one request.
pub(super) const MAX_PROBES: usize = 32;
/// The most sessions that a client may open beside its first.
pub(super) const MAX_MORE_SESSIONS: u8 = 31;
/// The most addresses in one request for routes.
pub(super) const MAX_ROUTES: usize = 1024;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "kebab-case")]
pub(super) enum Request {
    Hello {
        program: String,
        #[serde(default, skip_serializing_if = "Capabilities::is_empty")]
        capabilities: Capabilities,
    },
    /// With `soft_if_none`, a server that has no device offers the soft one.
    Survey {
        device: Option<Name>,
        soft_if_none: bool,
    },
    Routes {
        to: Vec<IpAddr>,
        /// The server's GIDs whose own routes are wanted too.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        from: Vec<Source>,
    },
    /// Answered by `CablingReady`, and a few seconds later by `Cabling`.
    CheckCabling {
        ends: Vec<RailEnd>,
        token: Token,
    },
    /// Opens up to `count` more sessions on this connection, numbered from 1. Only the first session may ask,
    /// and only once.
    OpenSessions {
        count: u8,
    },
    /// As the first request, makes the server an agent of `mesh`, whose messages follow.
    JoinMesh,
    Snapshot,
    LibrarySettings {
        job: JobEnvironment,
    },
    Attach {
        at: PortSelection,
    },
    Counters {
        at: PortSelection,
    },
    PortUsers {
        at: PortSelection,
    },
    /// Opens a GPU for the rest of the session, and tries how the port `at` can register its memory.
    OpenGpu {
        at: PortSelection,
        choice: GpuChoice,
    },
    /// Answered by `ProbesReady`. `SendProbes` and `EndProbes` follow.
    Probe {
        probes: Vec<ProbeSpec>,
    },
    SendProbes,
    /// For each probe, the server's nonce if it arrived.
    EndProbes {
        seen: Vec<Option<Nonce>>,
    },
    /// Answered by `Ready`. `Start`, perhaps `Stop`, and `Finish` follow.
    Setup {
        at: PortSelection,
        #[serde(rename = "wiring")]
        params: ConnectionParams,
        plan: Plan,
        client: Address,
        /// For a plan that connects through librdmacm, which happens between `Ready` and `Start`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        cm: Option<CmEnds>,
        /// Asks for `Progress` while the server initiates.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        progress: bool,
    },
    /// Answered by `Ready`. The stream follows at once, and then `Finish` with its length.
    Pipe {
        at: PortSelection,
        #[serde(rename = "wiring")]
        params: ConnectionParams,
        client: Address,
    },
    /// A round of probes. Answered by `Ready`. `Start` and `Finish` follow, which `FlowsEnded` answers.
    Flows {
        at: PortSelection,
        params: ConnectionParams,
        load: FlowLoad,
        client: Address,
    },
    /// Answered by `HeadersReady`. The client sends its probes and then `Start`, which `HeadersSeen` answers.
    Headers {
        at: PortSelection,
        params: ConnectionParams,
        client: HeaderAddress,
    },
    /// Answered by `Ready`, and then by `Traced`.
    Trace {
        at: PortSelection,
        client: Address,
        plan: TracePlan,
    },
    Start,
    /// The server is to start no more operations. Not answered, except by the `Sent` that is due anyway.
    Stop,
    /// With how many messages the client completed, unless the run failed.
    Finish {
        sent: Option<u64>,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ProbeSpec {
    pub(super) at: PortSelection,
    #[serde(rename = "wiring")]
    pub(super) params: ConnectionParams,
    pub(super) size: u32,
    pub(super) client: Address,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "reply", rename_all = "kebab-case")]
pub(super) enum Reply {
    /// The addresses are those of the control connection, as the server sees them.
    Hello {
        program: String,
        client_address: Option<IpAddr>,
        server_address: Option<IpAddr>,
        needs_proof: bool,
        #[serde(default, skip_serializing_if = "Capabilities::is_empty")]
        capabilities: Capabilities,
    },
    /// The server's ports, and the -d, -i and -x that it was started with.
    Inventory {
        inventory: Inventory,
        pick: PortFilter,
    },
    /// For each address that was asked about and has a route: that address, and the route's source.
    Routes {
        routes: Vec<(IpAddr, IpAddr)>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        by_gid: Vec<SourceRoutes>,
    },
    CablingReady {
        udp_ports: Vec<Option<u16>>,
    },
    /// For each end that was asked about, the place of the end whose interface its network leads to.
    Cabling {
        leads_to: Vec<Option<usize>>,
    },
    /// How many sessions the server has opened, and how many cores it has for them.
    SessionsOpen {
        count: u8,
        cores: usize,
    },
    Snapshot {
        snapshot: Box<Snapshot>,
    },
    LibrarySettings {
        settings: Settings,
    },
    Attached {
        active_mtu: Mtu,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        priorities: Option<Priorities>,
    },
    Counters {
        counters: Sample,
    },
    PortUsers {
        users: Option<Vec<PortUser>>,
    },
    GpuOpen {
        gpu: Box<Gpu>,
    },
    ProbesReady {
        servers: Vec<Result<Address, Fault>>,
    },
    ProbesSent {
        fates: Vec<Option<Fault>>,
    },
    ProbesEnded {
        seen: Vec<Option<Nonce>>,
    },
    Ready {
        server: Address,
        /// Where the server's librdmacm listens.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        cm_port: Option<u16>,
    },
    /// What the server sent on each flow, and how many of the client's packets `arrived` on it.
    FlowsEnded {
        tries: Vec<FlowTry>,
        ignores_labels: bool,
        arrived: Vec<u32>,
    },
    HeadersReady {
        server: HeaderAddress,
    },
    HeadersSeen {
        headers: Vec<ArrivedHeader>,
    },
    Traced {
        routes: Vec<Option<Route>>,
    },
    Started,
    Progress {
        sample: crate::model::timeline::ProgressSample,
    },
    /// The server's figures, sent unasked once it has finished initiating.
    Sent {
        #[serde(rename = "tally")]
        stats: InitiatorStats,
    },
    /// Sent in place of any answer, or unasked during a run. A run still ends with `Finish`.
    Failed {
        fault: Fault,
    },
    /// `other_clients` counts the other clients that loaded the port meanwhile.
    Finished {
        fault: Option<Fault>,
        #[serde(rename = "rivals")]
        other_clients: u32,
    },
}

pub(super) fn program() -> String {
    format!("rdmakit {}", env!("CARGO_PKG_VERSION"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde::de::DeserializeOwned;
    use serde_json::Value;
    use std::collections::BTreeSet;

    /// Checks that each line is encoded again with every field as it was, and counts the variants.
    fn variants_that_survive<T: Serialize + DeserializeOwned>(lines: &str, tag: &str) -> usize {
        let variant = |line: &str| {
            let recorded: Value = serde_json::from_str(line).unwrap();
            let again = serde_json::to_string(&serde_json::from_str::<T>(line).unwrap()).unwrap();
            assert_eq!(again, line);
            recorded[tag].to_string()
        };
        lines.lines().map(variant).collect::<BTreeSet<_>>().len()
    }

    /// Both ends share these types, so no test between them would notice a renamed field.
    #[test]
    fn released_messages_keep_their_bytes() {
        let requests = include_str!("../../tests/released/0.1.0/requests.jsonl");
        let replies = include_str!("../../tests/released/0.1.0/replies.jsonl");
        assert_eq!(variants_that_survive::<Request>(requests, "request"), 14);
        assert_eq!(variants_that_survive::<Reply>(replies, "reply"), 14);
    }
}
