//! The JSON document. Its fields are a released interface: add, but never rename or remove.

use crate::diagnose::speed::JudgedMeasurement;
use crate::model::{Direction, Finding, Latency, Verdict};
use crate::name::Name;
use crate::path::{End, Path};
use rdmakit_verbs::{Gid, GidType, Lid, Mtu};
use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Document {
    schema: u32,
    command: &'static str,
    /// When the run ended, in seconds since 1970.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) time: Option<u32>,
    /// The HOST argument.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) target: Option<String>,
    pub(super) verdict: Verdict,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) path: Option<PathRecord>,
    #[serde(flatten)]
    pub(super) host: Option<super::host::HostRecord>,
    pub(super) results: Vec<Row>,
    #[serde(flatten)]
    pub(super) tuning: super::tuning::Tuning,
    pub(super) findings: Vec<Finding>,
    #[serde(flatten)]
    pub(super) fleet: Option<crate::model::fleet::Fleet>,
}

impl Document {
    pub(super) fn new(command: &'static str) -> Self {
        Self {
            schema: 1,
            command,
            time: None,
            target: None,
            verdict: Verdict::Fail,
            path: None,
            host: None,
            results: Vec::new(),
            tuning: Default::default(),
            findings: Vec::new(),
            fleet: None,
        }
    }

    pub(super) fn to_text(&self) -> String {
        // Only a map with keys that are not strings can fail, and there is none.
        serde_json::to_string_pretty(self).unwrap_or_default() + "\n"
    }
}

#[derive(Serialize)]
pub(super) struct PathRecord {
    mtu: Mtu,
    protocol: Protocol,
    rdma_cm: bool,
    data_gbps: Option<f64>,
    /// The figures then describe CPUs, and not an adapter.
    software: bool,
    traffic_class: u8,
    service_level: u8,
    local: EndRecord,
    remote: EndRecord,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Protocol {
    Iwarp,
    #[serde(untagged)]
    Of(GidType),
}

#[derive(Serialize)]
struct EndRecord {
    host: Name,
    device: Name,
    port: u8,
    gid_index: u8,
    gid: Gid,
    lid: Lid,
    netdev: Option<Name>,
}

impl From<&Path> for PathRecord {
    fn from(path: &Path) -> Self {
        let end = |End { host, port, gid, .. }: &End| EndRecord {
            host: host.clone(),
            device: port.device.clone(),
            port: port.number,
            gid_index: gid.index,
            gid: gid.gid,
            lid: port.lid,
            netdev: gid.netdev.clone(),
        };
        Self {
            mtu: path.mtu,
            protocol: if path.is_iwarp() {
                Protocol::Iwarp
            } else {
                Protocol::Of(path.ends.local.gid.gid_type)
            },
            rdma_cm: path.cm,
            data_gbps: path.rate_gbps(),
            software: path.is_software(),
            traffic_class: path.traffic_class,
            service_level: path.service_level,
            local: end(&path.ends.local),
            remote: end(&path.ends.remote),
        }
    }
}

#[derive(Serialize)]
pub(super) struct Row {
    op: String,
    size: u32,
    messages: u64,
    seconds: f64,
    #[serde(flatten)]
    figures: Figures,
    direction: Direction,
    qps: u32,
    inline: bool,
    events: bool,
    verified: bool,
    steady: Option<bool>,
    partial: bool,
    /// On UC and UD.
    #[serde(skip_serializing_if = "Option::is_none")]
    lost: Option<u64>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Figures {
    Bandwidth {
        gbps: f64,
        mpps: f64,
        ceiling_gbps: Option<f64>,
        depth: u32,
        post_list: u32,
        signal_every: u32,
    },
    Latency(Latency),
}

impl Row {
    pub(super) fn new(op: &str, rated: &JudgedMeasurement) -> Self {
        let (measurement, plan) = (&rated.measurement, &rated.measurement.plan);
        let bandwidth = Figures::Bandwidth {
            gbps: measurement.gbps(),
            mpps: measurement.mpps(),
            ceiling_gbps: rated.ceiling_gbps,
            depth: plan.depth,
            post_list: plan.post_list,
            signal_every: plan.signal_every,
        };
        Self {
            op: op.into(),
            size: plan.size,
            messages: measurement.span.messages,
            seconds: measurement.span.elapsed.as_secs_f64(),
            figures: measurement.latency.map_or(bandwidth, Figures::Latency),
            direction: plan.direction,
            qps: plan.qps,
            inline: measurement.inline,
            events: plan.events,
            verified: plan.verify.is_some(),
            steady: measurement.steady,
            partial: measurement.partial,
            lost: measurement.plan.features.service.can_lose().then_some(measurement.lost),
        }
    }
}
