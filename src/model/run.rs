//! [`Run`], the record of one command: what `--json` prints, what `report` reads, and what every other
//! format is made from. Its fields are a released interface (docs/json.md): add, but never rename or remove.

use super::change::Change;
use super::fleet::{Fleet, Pairs};
use super::host_record::HostRecord;
use super::selection_record::SelectionRecord;
use super::tuning::{Best, StepRecord};
use super::{Direction, FindingRecord, Verdict};
use crate::name::Name;
use rdmakit_verbs::{Gid, Lid, Mtu};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const SCHEMA: u32 = 1;

/// A JSON object's fields by name.
pub type Fields = serde_json::Map<String, serde_json::Value>;

/// Any text in a run may come from a peer or a file, so whoever shows it escapes it.
#[derive(Serialize)]
pub struct Run {
    schema: u32,
    pub command: String,
    /// The version of the program that made the run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The command line after the program's name, with any key hidden.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub arguments: Vec<String>,
    /// When the run ended, in seconds since 1970.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<u32>,
    /// The HOST argument.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    pub verdict: Verdict,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<PathRecord>,
    /// From `doctor` and `devices`.
    #[serde(flatten)]
    pub host: Option<HostRecord>,
    /// With `--as`.
    #[serde(flatten)]
    pub selection: Option<SelectionRecord>,
    pub results: Vec<ResultRecord>,
    /// From `check` and `ping`: each rail that was tested. `path` and `results` are those of the best.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rails: Vec<RailRun>,
    /// From `--cross-rail`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cross_rail: Vec<CrossRailRecord>,
    /// From `check` and `paths`, on RoCE v2.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub flows: Vec<FlowRecord>,
    /// The hops that the bad flows share, best first. `paths` always has the list.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub suspects: Option<Vec<SuspectRecord>>,
    /// From `tune`, as is `best`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steps: Option<Vec<StepRecord>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best: Option<Best>,
    /// From `diff`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<Vec<Change>>,
    pub findings: Vec<FindingRecord>,
    /// From `explain`. Those of `mesh` are in `fleet`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub culprits: Option<Vec<CommonFactor>>,
    /// From `mesh`, which has `rails` of its own.
    #[serde(flatten)]
    pub fleet: Option<Fleet>,
    /// The fields that a later release added.
    #[serde(flatten)]
    pub unknown: Fields,
}

/// The host that the failures in a job's log have in common, and the id of the finding that says so.
#[derive(Serialize, Deserialize)]
pub struct CommonFactor {
    pub host: String,
    pub finding: String,
}

/// Declares a JSON object whose fields may each be absent, and which keeps the fields it does not know.
/// `None` is left out when written, and `Some(None)` is written as `null`.
macro_rules! sparse_record {
    ($(#[$doc:meta])* pub struct $name:ident { $($(#[$field_doc:meta])* pub $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Default, Serialize, Deserialize)]
        pub struct $name {
            $($(#[$field_doc])* #[serde(skip_serializing_if = "Option::is_none")] pub $field: $type,)*
            #[serde(flatten)]
            pub unknown: Fields,
        }
    };
}

sparse_record! {
    /// One rail of a run, with its own outcome.
    pub struct RailRun {
        pub name: Option<String>,
        pub verdict: Option<Verdict>,
        /// The id of the rail's first finding, unless that is a note.
        pub finding: Option<String>,
        /// True if the rail fell short beside the others, and was measured again by itself.
        pub alone: Option<bool>,
        /// How many flows were probed each way, and how many pass in the direction that does worse.
        pub flows_probed: Option<usize>,
        pub flows_passed: Option<usize>,
        pub path: Option<PathRecord>,
        pub results: Option<Vec<ResultRecord>>,
    }
}

sparse_record! {
    /// A probe each way between ports of different rails, which are given by name.
    pub struct CrossRailRecord {
        pub local: Option<String>,
        pub remote: Option<String>,
        pub verdict: Option<Verdict>,
    }
}

sparse_record! {
    /// The packets that one host sends under one flow label.
    pub struct FlowRecord {
        /// Only in a run of several rails.
        pub rail: Option<String>,
        pub label: Option<u32>,
        /// `null` if the adapter ignores the label.
        pub udp_port: Option<Option<u16>>,
        pub direction: Option<Direction>,
        pub verdict: Option<Verdict>,
        pub state: Option<String>,
        pub sent: Option<u64>,
        pub lost: Option<u64>,
        pub loss: Option<f64>,
        pub round_trip_us: Option<f64>,
        pub gbps: Option<f64>,
        /// Nearest first, with `null` for a router that did not answer.
        pub hops: Option<Vec<Option<std::net::IpAddr>>>,
        /// The distances, from 1, whose hop is taken from other flows.
        pub assumed_hops: Option<Vec<u8>>,
    }
}

sparse_record! {
    /// A router that bad flows share.
    pub struct SuspectRecord {
        pub hop: Option<std::net::IpAddr>,
        pub rail: Option<String>,
        pub direction: Option<Direction>,
        pub distance: Option<usize>,
        /// How many of the `flows` that cross it are bad.
        pub failed: Option<usize>,
        pub flows: Option<usize>,
        /// True if another hop explains the same flows equally well.
        pub tied: Option<bool>,
    }
}

sparse_record! {
    /// The two ports of a test, and the settings between them. `devices --for` gives only the local end.
    pub struct PathRecord {
        pub mtu: Option<Mtu>,
        pub protocol: Option<String>,
        pub rdma_cm: Option<bool>,
        pub data_gbps: Option<Option<f64>>,
        /// True if either device is software, so that the figures describe CPUs and not an adapter.
        pub software: Option<bool>,
        pub traffic_class: Option<u8>,
        /// True if both hosts keep that class lossless.
        pub lossless: Option<bool>,
        pub service_level: Option<u8>,
        pub local: Option<EndRecord>,
        pub remote: Option<EndRecord>,
        /// From `devices --for`: true if the port is a guess, and no route says so.
        pub assumed: Option<bool>,
        /// From `devices --for`: the number of the routing table that has the route.
        pub table: Option<u32>,
        pub vrf: Option<Name>,
        pub gateway: Option<std::net::IpAddr>,
    }
}

sparse_record! {
    /// The port and GID at one end of a path.
    pub struct EndRecord {
        pub host: Option<Name>,
        pub device: Option<Name>,
        pub port: Option<u8>,
        pub gid_index: Option<u8>,
        pub gid: Option<Gid>,
        pub lid: Option<Lid>,
        pub netdev: Option<Option<Name>>,
        pub gpu: Option<GpuRecord>,
    }
}

sparse_record! {
    /// The GPU whose memory one end used.
    pub struct GpuRecord {
        pub api: Option<String>,
        pub ordinal: Option<u16>,
        pub bus_id: Option<String>,
        pub model: Option<String>,
        pub registration: Option<String>,
        pub distance: Option<String>,
    }
}

sparse_record! {
    /// Where each end's buffers were: `host`, `cuda` or `rocm`.
    pub struct MemoryRecord {
        pub local: Option<String>,
        pub remote: Option<String>,
    }
}

impl ResultRecord {
    /// Both ends' memory as `LOCAL-REMOTE`, unless it is all the hosts'.
    pub fn gpu_memory(&self) -> Option<String> {
        let MemoryRecord { local, remote, .. } = self.memory.as_ref()?;
        let [local, remote] = [local, remote].map(|name| name.as_deref().unwrap_or("host"));
        ([local, remote] != ["host"; 2]).then(|| format!("{local}-{remote}"))
    }
}

sparse_record! {
    /// One measurement, with the figures either of bandwidth or of latency.
    pub struct ResultRecord {
        pub op: Option<String>,
        pub size: Option<u64>,
        pub messages: Option<u64>,
        pub seconds: Option<f64>,
        pub gbps: Option<f64>,
        pub mpps: Option<f64>,
        pub ceiling_gbps: Option<Option<f64>>,
        pub depth: Option<u32>,
        pub outstanding_reads: Option<u32>,
        pub post_list: Option<u32>,
        pub signal_every: Option<u32>,
        pub min_us: Option<f64>,
        pub mean_us: Option<f64>,
        pub p50_us: Option<f64>,
        pub p99_us: Option<f64>,
        pub p999_us: Option<f64>,
        pub max_us: Option<f64>,
        pub direction: Option<Direction>,
        pub qps: Option<u32>,
        pub inline: Option<bool>,
        pub events: Option<bool>,
        pub verified: Option<bool>,
        pub steady: Option<Option<bool>>,
        pub partial: Option<bool>,
        /// Messages that never arrived, on UC and UD.
        pub lost: Option<u64>,
        pub memory: Option<MemoryRecord>,
        pub intervals: Option<Vec<IntervalRecord>>,
        pub worst_interval: Option<IntervalRecord>,
        pub worst_second: Option<IntervalRecord>,
        pub stalls: Option<Vec<IntervalRecord>>,
        /// When the last message of a run that failed had completed, in seconds since 1970.
        pub failed_at: Option<f64>,
    }
}

sparse_record! {
    /// A stretch of a run, with its bandwidth or its mean round trip.
    pub struct IntervalRecord {
        /// When it began, in seconds since 1970.
        pub time: Option<f64>,
        pub seconds: Option<f64>,
        pub gbps: Option<f64>,
        pub mean_us: Option<f64>,
    }
}

impl Run {
    /// A run that has failed until it is given another verdict.
    pub fn new(command: &str) -> Self {
        Self {
            schema: SCHEMA,
            command: command.into(),
            version: None,
            arguments: Vec::new(),
            time: None,
            target: None,
            verdict: Verdict::Fail,
            path: None,
            host: None,
            selection: None,
            results: Vec::new(),
            rails: Vec::new(),
            cross_rail: Vec::new(),
            flows: Vec::new(),
            suspects: None,
            steps: None,
            best: None,
            changes: None,
            findings: Vec::new(),
            culprits: None,
            fleet: None,
            unknown: Fields::new(),
        }
    }

    /// The run in a saved document. A fleet's `pairs` come apart from the other `fields`, being too many to
    /// hold as JSON values. Only `schema` and `verdict` are required, and old files need that to stay so.
    pub fn from_fields(mut unknown: Fields, pairs: Option<Pairs>) -> Result<Self, String> {
        let fields = &mut unknown;
        let is_of_logs = fields.get("command").is_some_and(|command| command == "explain");
        let culprits = if is_of_logs { take(fields, "culprits")? } else { None };
        let has_culprits = fields.get("culprits").is_some_and(|culprits| culprits.get(0).is_some());
        let fleet = (pairs.is_some() || has_culprits).then(|| -> Result<_, String> {
            Ok(Fleet {
                hosts: take(fields, "hosts")?,
                rails: take(fields, "rails")?,
                culprits: take(fields, "culprits")?,
                many_to_one: take(fields, "many_to_one")?,
                pairs: pairs.unwrap_or_default(),
            })
        });
        let host = fields.contains_key("devices").then(|| -> Result<_, String> {
            Ok(HostRecord {
                host: take(fields, "host")?,
                kernel: take(fields, "kernel")?,
                vendor_stack: take(fields, "vendor_stack")?,
                devices: take(fields, "devices")?,
                gpus: take(fields, "gpus")?,
                unread: take(fields, "unread")?,
            })
        });
        let selection = fields.contains_key("selection").then(|| -> Result<_, String> {
            Ok(SelectionRecord {
                library: take(fields, "library")?,
                selection: take(fields, "selection")?,
                remote_selection: take(fields, "remote_selection")?,
            })
        });
        Ok(Self {
            selection: selection.transpose()?,
            schema: take(fields, "schema")?,
            command: take::<Option<_>>(fields, "command")?.unwrap_or_else(|| "run".into()),
            version: take(fields, "version")?,
            arguments: take(fields, "arguments")?,
            time: take(fields, "time")?,
            target: take(fields, "target")?,
            verdict: take::<Option<_>>(fields, "verdict")?.ok_or("it has no `verdict`")?,
            path: take(fields, "path")?,
            host: host.transpose()?,
            results: take(fields, "results")?,
            rails: take(fields, "rails")?,
            cross_rail: take(fields, "cross_rail")?,
            flows: take(fields, "flows")?,
            suspects: take(fields, "suspects")?,
            steps: take(fields, "steps")?,
            best: take(fields, "best")?,
            changes: take(fields, "changes")?,
            findings: take(fields, "findings")?,
            culprits,
            fleet: fleet.transpose()?,
            unknown,
        })
    }

    /// Whether the path has a software device, if the run has a path.
    pub fn is_software(&self) -> Option<bool> {
        self.path.as_ref()?.software
    }
}

/// Takes the field `name` out of `fields`. One that is absent gives the default.
fn take<T: DeserializeOwned + Default>(fields: &mut Fields, name: &str) -> Result<T, String> {
    let value = fields.remove(name).map_or_else(|| Ok(T::default()), serde_json::from_value);
    value.map_err(|error| format!("in `{name}`, {error}"))
}
