//! A run as gauges for node_exporter's textfile collector, for `--prometheus`. The values are in base units,
//! and the names and labels are a released interface.

use super::escape;
use super::tables::{clip, json_name};
use crate::model::fleet::Fleet;
use crate::model::host_record::HostRecord;
use crate::model::run::{PathRecord, ResultRecord, Run};
use crate::model::{Verdict, hostlist};
use rdmakit_verbs::PortState;
use std::collections::BTreeMap;

pub(super) const BYTES_PER_GIGABIT: f64 = 1e9 / 8.0;

/// A metric's name after `rdmakit_`, and its help text.
type Gauge = (&'static str, &'static str);

const VERDICT: Gauge = ("verdict", "1 for the verdict of the run, and 0 for the others.");
const TIME: Gauge = ("run_timestamp_seconds", "When the run ended.");
const FINDINGS: Gauge = ("findings", "How many findings of this kind the run had.");
const BANDWIDTH: Gauge = ("bandwidth_bytes_per_second", "Payload bandwidth.");
const CEILING: Gauge = ("ceiling_bytes_per_second", "The most payload that the path can carry.");
const ROUND_TRIP: Gauge = ("round_trip_seconds", "A full round trip.");
const RAIL_VERDICT: Gauge = ("rail_verdict", "1 for the verdict of the rail, and 0 for the others.");
const CROSS_RAIL: Gauge = ("cross_rail_pairs", "Pairs of unlike rails with this verdict.");
pub(super) const PORT_UP: Gauge = ("port_up", "Whether the port is active.");
pub(super) const PORT_RATE: Gauge = ("port_rate_bytes_per_second", "The link's rate after line coding.");
const PORT_MTU: Gauge = ("port_mtu_bytes", "The port's active MTU.");
pub(super) const PORTS_ACTIVE: Gauge = ("ports_active", "How many ports for data are active.");
const HOST_UP: Gauge = ("mesh_host_up", "Whether the host took part to the end.");
const PAIRS: Gauge = ("mesh_pairs", "Directed pairs with this verdict.");
const MEDIAN: Gauge = ("mesh_median_bytes_per_second", "The fleet's median bandwidth.");
const HOST_MEDIAN: Gauge = ("mesh_host_bytes_per_second", "The median bandwidth of the host's pairs.");
const CULPRITS: Gauge = ("mesh_culprits", "How many culprits the run named.");
const CULPRIT: Gauge = ("mesh_culprit", "1 for each culprit.");
const MANY_TO_ONE: Gauge = ("mesh_many_to_one_bytes_per_second", "What all senders together delivered.");

/// The series of one file, by gauge and labels, since the collector rejects a series that comes twice.
struct Metrics {
    /// The labels that tell this file's series from those of the files beside it.
    common: String,
    series: BTreeMap<Gauge, BTreeMap<String, f64>>,
}

pub(super) fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", escape(value).replace('\\', r"\\").replace('"', "\\\""))
}

impl Metrics {
    /// The value of a series, which starts at 0. Labels that are empty are left out.
    fn at(&mut self, gauge: Gauge, labels: &[(&str, &str)]) -> &mut f64 {
        let given = labels.iter().filter(|(_, value)| !value.is_empty());
        let labels = given.fold(self.common.clone(), |all, (name, value)| all + "," + &label(name, value));
        self.series.entry(gauge).or_default().entry(labels).or_default()
    }

    /// Adds the figures of one path, each with the labels of its `rail`.
    fn results(&mut self, results: &[ResultRecord], path: Option<&PathRecord>, rail: &[(&str, &str)]) {
        let software = path.and_then(|path| path.software).map(|is| is.to_string()).unwrap_or_default();
        for result in results.iter().filter(|result| result.partial != Some(true)) {
            let (op, size, direction) =
                (json_name(&result.op), json_name(result.size), json_name(result.direction));
            let memory = result.gpu_memory().unwrap_or_default();
            for (value, gauge, scale, statistic) in [
                (result.gbps, BANDWIDTH, BYTES_PER_GIGABIT, ""),
                (result.ceiling_gbps.flatten(), CEILING, BYTES_PER_GIGABIT, ""),
                (result.min_us, ROUND_TRIP, 1e-6, "min"),
                (result.p50_us, ROUND_TRIP, 1e-6, "p50"),
                (result.p99_us, ROUND_TRIP, 1e-6, "p99"),
                (result.max_us, ROUND_TRIP, 1e-6, "max"),
            ] {
                if let Some(value) = value {
                    let labels = [
                        ("op", &*op),
                        ("size", &size),
                        ("direction", &direction),
                        ("statistic", statistic),
                        ("software", &software),
                        ("memory", &memory),
                    ];
                    *self.at(gauge, &[rail, &labels].concat()) = value * scale;
                }
            }
        }
    }

    /// Adds each rail's verdict and figures. A rail's `device` and `port` come from its name, since one that
    /// is down has no path.
    fn rails(&mut self, run: &Run) {
        for rail in &run.rails {
            let name = clip(rail.name.as_deref().unwrap_or_default());
            let (device, port) = name.split_once('/').unwrap_or((&name, "1"));
            let labels = [("device", device), ("port", port)];
            // With one rail, all the series have these labels already.
            let labels = if run.rails.len() > 1 { &labels[..] } else { &[] };
            for verdict in [Verdict::Pass, Verdict::Warn, Verdict::Fail] {
                let own = [("rail", &*name), ("verdict", &json_name(verdict))];
                *self.at(RAIL_VERDICT, &[labels, &own].concat()) = f64::from(rail.verdict == Some(verdict));
            }
            if run.rails.len() > 1 {
                self.results(rail.results.as_deref().unwrap_or_default(), rail.path.as_ref(), labels);
            }
        }
        for verdict in [Verdict::Pass, Verdict::Fail].into_iter().filter(|_| !run.cross_rail.is_empty()) {
            let count = run.cross_rail.iter().filter(|probe| probe.verdict == Some(verdict)).count();
            *self.at(CROSS_RAIL, &[("verdict", &json_name(verdict))]) = count as f64;
        }
    }

    /// Adds the series of an audited host's ports for data.
    fn host(&mut self, host: &HostRecord) {
        *self.at(PORTS_ACTIVE, &[]) = 0.0;
        for device in host.devices.iter().filter(|device| !device.management) {
            for port in &device.ports {
                let labels = [("device", device.name.as_str()), ("port", &port.port.to_string())];
                let up = f64::from(port.state == PortState::Active);
                *self.at(PORTS_ACTIVE, &[]) += up;
                let rate = port.total_gbps.or(port.data_gbps).map(|gbps| (gbps * BYTES_PER_GIGABIT).round());
                for (gauge, value) in [
                    (PORT_UP, (port.state != PortState::Unknown).then_some(up)),
                    (PORT_RATE, rate),
                    (PORT_MTU, port.active_mtu.map(|mtu| mtu.bytes().into())),
                ] {
                    value.into_iter().for_each(|value| *self.at(gauge, &labels) = value);
                }
            }
        }
    }

    /// Adds a fleet's series. They go by host, since a series for each pair would swamp the server.
    fn fleet(&mut self, fleet: &Fleet) {
        let bytes = |gbps: f32| (f64::from(gbps) * BYTES_PER_GIGABIT).round();
        let software = |name: &str| {
            let rail = fleet.rails.iter().find(|rail| rail.name == name);
            ("software", rail.map_or("", |rail| if rail.software { "true" } else { "false" }))
        };
        // A run with no rails ended before it tried any host.
        for host in fleet.hosts.iter().filter(|_| !fleet.rails.is_empty()) {
            *self.at(HOST_UP, &[("host", &host.name)]) = f64::from(!host.lost);
        }
        for (rail, median) in fleet.rails.iter().filter_map(|rail| Some((&rail.name, rail.median_gbps?))) {
            *self.at(MEDIAN, &[("rail", rail), software(rail)]) = bytes(median);
        }
        *self.at(CULPRITS, &[]) = fleet.culprits.len() as f64;
        for culprit in &fleet.culprits {
            let [peer, direction, rail] = [&culprit.peer, &culprit.direction, &culprit.rail]
                .map(|text| text.as_deref().unwrap_or_default());
            let labels = [("host", &*culprit.host), ("peer", peer), ("direction", direction), ("rail", rail)];
            *self.at(
                CULPRIT,
                &[&labels[..], &[("scope", &culprit.scope), ("finding", &culprit.finding)]].concat(),
            ) = 1.0;
        }
        for load in &fleet.many_to_one {
            *self.at(MANY_TO_ONE, &[("host", &load.to), ("rail", &load.rail), software(&load.rail)]) =
                bytes(load.total_gbps);
        }
        let pairs = &fleet.pairs;
        let mut by_rail = vec![Vec::new(); pairs.rails.len()];
        for cells in pairs.cells.chunk_by(|a, b| a.rail == b.rail) {
            by_rail[usize::from(cells[0].rail)].push(cells);
        }
        for (rail, cells) in pairs.rails.iter().zip(by_rail) {
            let (mut figures, mut verdicts) = (vec![[Vec::new(), Vec::new()]; pairs.hosts.len()], [0; 3]);
            for cell in cells.into_iter().flatten() {
                verdicts[cell.verdict as usize] += 1;
                figures[cell.from as usize][0].extend(cell.gbps);
                figures[cell.to as usize][1].extend(cell.gbps);
            }
            for (verdict, count) in ["pass", "warn", "fail"].into_iter().zip(verdicts) {
                *self.at(PAIRS, &[("rail", rail), ("verdict", verdict)]) = count.into();
            }
            for (host, figures) in pairs.hosts.iter().zip(figures) {
                for (direction, mut figures) in ["out", "in"].into_iter().zip(figures) {
                    if let Some(median) = crate::median::median(&mut figures) {
                        *self.at(
                            HOST_MEDIAN,
                            &[("host", host), ("rail", rail), ("direction", direction), software(rail)],
                        ) = bytes(median);
                    }
                }
            }
        }
    }
}

pub(super) fn metrics(run: &Run) -> String {
    // `target` tells checks of different hosts apart, even if they were never reached. The device and the
    // port tell those of two rails apart, and `rails` those of two lists of rails.
    let several = run.rails.len() > 1;
    let local = run.path.as_ref().and_then(|path| path.local.as_ref()).filter(|_| !several);
    let common = [
        ("command", Some(run.command.clone())),
        ("target", run.target.clone()),
        ("rails", several.then(|| hostlist::fold(run.rails.iter().filter_map(|rail| rail.name.as_deref())))),
        ("device", local.and_then(|end| Some(end.device.as_ref()?.to_string()))),
        ("port", local.and_then(|end| Some(end.port?.to_string()))),
    ];
    let common: Vec<_> =
        common.into_iter().filter_map(|(name, text)| Some(label(name, &clip(&text?)))).collect();
    let mut metrics = Metrics { common: common.join(","), series: BTreeMap::new() };
    for verdict in [Verdict::Pass, Verdict::Warn, Verdict::Fail] {
        *metrics.at(VERDICT, &[("verdict", &json_name(verdict))]) = f64::from(verdict == run.verdict);
    }
    if let Some(time) = run.time {
        *metrics.at(TIME, &[]) = time.into();
    }
    for finding in &run.findings {
        let (severity, side) = (json_name(finding.severity), json_name(finding.side));
        let rail = finding.subject.as_ref().and_then(|subject| subject.rail.as_deref()).filter(|_| several);
        let ignored = ("ignored", if finding.ignored { "true" } else { "" });
        let labels = [
            ("id", &*finding.id),
            ("severity", &severity),
            ("side", &side),
            ("rail", rail.unwrap_or("")),
            ignored,
        ];
        *metrics.at(FINDINGS, &labels) += 1.0;
    }
    if !several {
        metrics.results(&run.results, run.path.as_ref(), &[]);
    }
    metrics.rails(run);
    // A run with a path has that path's device and port as labels of every series.
    run.host.iter().filter(|_| local.is_none()).for_each(|host| metrics.host(host));
    run.fleet.iter().for_each(|fleet| metrics.fleet(fleet));
    let mut text = String::new();
    for ((name, help), series) in metrics.series {
        text += &format!("# HELP rdmakit_{name} {help}\n# TYPE rdmakit_{name} gauge\n");
        text.extend(series.iter().map(|(labels, value)| format!("rdmakit_{name}{{{labels}}} {value}\n")));
    }
    text
}
