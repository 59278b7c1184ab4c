//! An interval as one line of JSON. The fields are a released interface (docs/monitoring.md).

use super::Changes;
use crate::diagnose::live::{Episode, Interval, PeerStatus, PortStatus};
use crate::host::port_users::PortUser;
use crate::model::run::SCHEMA;
use crate::model::{FindingRecord, Verdict};
use crate::name::Name;
use crate::report::Ignored;
use rdmakit_verbs::PortState;
use serde::Serialize;
use std::time::{SystemTime, UNIX_EPOCH};

#[derive(Serialize)]
struct Document<'a> {
    schema: u32,
    time: f64,
    host: &'a Name,
    ports: Vec<PortRecord<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    peers: Vec<serde_json::Value>,
    findings: Vec<FindingRecord>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ended: Vec<EndedRecord>,
}

#[derive(Serialize)]
struct PortRecord<'a> {
    device: &'a Name,
    port: u8,
    state: PortState,
    rx_gbps: Option<f64>,
    tx_gbps: Option<f64>,
    ceiling_gbps: Option<f64>,
    losses_per_second: Option<f64>,
    paused: Option<f64>,
    pauses_per_second: Option<f64>,
    cnps_per_second: Option<f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    saturated: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    processes: Option<&'a Option<Vec<PortUser>>>,
}

#[derive(Serialize)]
struct EndedRecord {
    #[serde(flatten)]
    finding: FindingRecord,
    since: f64,
    seconds: f64,
}

/// Seconds since 1970, to the microsecond.
pub(super) fn seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as f64 / 1e6
}

/// `users`, if given, has an item for each port.
pub fn document(
    interval: &Interval,
    changes: Changes,
    ignored: &Ignored,
    users: Option<&[Option<Vec<PortUser>>]>,
) -> String {
    let ended = |episode: Episode| EndedRecord {
        since: seconds(episode.since),
        seconds: episode.duration().as_millis() as f64 / 1e3,
        finding: ignored.record(episode.finding),
    };
    let ports = interval.ports.iter().enumerate().map(|(index, port)| PortRecord {
        processes: users.and_then(|users| users.get(index)),
        ..PortRecord::new(port)
    });
    let document = Document {
        schema: SCHEMA,
        time: seconds(interval.time),
        host: &interval.host,
        ports: ports.collect(),
        peers: interval.peers.iter().map(peer).collect(),
        findings: changes.started.into_iter().map(|finding| ignored.record(finding)).collect(),
        ended: changes.ended.into_iter().map(ended).collect(),
    };
    // Serialising fails only for a map whose keys are not strings, and there is none.
    serde_json::to_string(&document).unwrap_or_default() + "\n"
}

fn peer(peer: &PeerStatus) -> serde_json::Value {
    let verdict = |works| if works { Verdict::Pass } else { Verdict::Fail };
    let rail = |(name, works)| serde_json::json!({ "name": name, "verdict": verdict(works) });
    let rails: Vec<_> = peer.verdicts().map(rail).collect();
    serde_json::json!({ "host": peer.name, "probed": peer.failure.is_none(), "rails": rails })
}

impl<'a> PortRecord<'a> {
    fn new(port: &'a PortStatus) -> Self {
        Self {
            device: &port.facts.device,
            port: port.facts.number,
            state: port.state,
            rx_gbps: port.rx_gbps,
            tx_gbps: port.tx_gbps,
            ceiling_gbps: port.facts.ceiling_gbps,
            losses_per_second: port.losses_per_second,
            paused: port.paused,
            pauses_per_second: port.pauses_per_second,
            cnps_per_second: port.cnps_per_second,
            saturated: port.saturated(),
            processes: None,
        }
    }
}
