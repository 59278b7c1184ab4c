//! Gauges for node_exporter's textfile collector, in base units. Their names are a released interface.

use super::{Run, clip, scalar, word};
use crate::model::Verdict;
use crate::model::fleet::Fleet;
use crate::report::escape;
use std::collections::BTreeMap;

const BYTES_PER_GIGABIT: f64 = 1e9 / 8.0;

/// A name after `rdmakit_`, and its help.
type Gauge = (&'static str, &'static str);

const VERDICT: Gauge = ("verdict", "1 for the verdict of the run, and 0 for the others.");
const TIME: Gauge = ("run_timestamp_seconds", "When the run ended.");
const FINDINGS: Gauge = ("findings", "How many findings of this kind the run had.");
const BANDWIDTH: Gauge = ("bandwidth_bytes_per_second", "Payload bandwidth.");
const CEILING: Gauge = ("ceiling_bytes_per_second", "The most payload that the path can carry.");
const ROUND_TRIP: Gauge = ("round_trip_seconds", "A full round trip.");
const HOST_UP: Gauge = ("mesh_host_up", "Whether the host took part to the end.");
const PAIRS: Gauge = ("mesh_pairs", "Directed pairs with this verdict.");
const MEDIAN: Gauge = ("mesh_median_bytes_per_second", "The fleet's median bandwidth.");
const HOST_MEDIAN: Gauge = ("mesh_host_bytes_per_second", "The median bandwidth of the host's pairs.");
const CULPRITS: Gauge = ("mesh_culprits", "How many culprits the run named.");
const CULPRIT: Gauge = ("mesh_culprit", "1 for each culprit.");
const MANY_TO_ONE: Gauge = ("mesh_many_to_one_bytes_per_second", "What all senders together delivered.");

/// A series that came twice would be an error in the collector, so they are kept by their labels.
struct Metrics {
    /// The labels that tell this file's series from those of the files beside it.
    common: String,
    series: BTreeMap<Gauge, BTreeMap<String, f64>>,
}

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", escape(value).replace('\\', r"\\").replace('"', "\\\""))
}

impl Metrics {
    fn at(&mut self, gauge: Gauge, labels: &[(&str, &str)]) -> &mut f64 {
        let given = labels.iter().filter(|(_, value)| !value.is_empty());
        let labels = given.fold(self.common.clone(), |all, (name, value)| all + "," + &label(name, value));
        self.series.entry(gauge).or_default().entry(labels).or_default()
    }

    /// By host, since a series for each pair would swamp the server.
    fn fleet(&mut self, fleet: &Fleet) {
        let bytes = |gbps: f32| (f64::from(gbps) * BYTES_PER_GIGABIT).round();
        let software = |name: &str| {
            let rail = fleet.rails.iter().find(|rail| rail.name == name);
            ("software", rail.map_or("", |rail| if rail.software { "true" } else { "false" }))
        };
        for host in &fleet.hosts {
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
        for (index, rail) in pairs.rails.iter().enumerate() {
            let (mut figures, mut verdicts) = (vec![[Vec::new(), Vec::new()]; pairs.hosts.len()], [0; 3]);
            for cell in pairs.cells.iter().filter(|cell| usize::from(cell.rail) == index) {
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

/// `target` tells checks of different hosts apart, also when they were never reached, and the port those of
/// two rails.
pub(super) fn metrics(run: &Run) -> String {
    let path = run.rest.get("path").unwrap_or(&serde_json::Value::Null);
    let places = [
        ("target", run.rest.get("target")),
        ("device", path.pointer("/local/device")),
        ("port", path.pointer("/local/port")),
    ];
    let places = places.into_iter().filter_map(|(name, value)| Some(label(name, &clip(&scalar(value?)))));
    let common = places.fold(label("command", &clip(&run.command)), |all, place| all + "," + &place);
    let software = path["software"].as_bool().map(|software| software.to_string()).unwrap_or_default();
    let mut metrics = Metrics { common, series: BTreeMap::new() };
    for verdict in [Verdict::Pass, Verdict::Warn, Verdict::Fail] {
        *metrics.at(VERDICT, &[("verdict", &word(verdict))]) = f64::from(verdict == run.verdict);
    }
    if let Some(time) = run.time {
        *metrics.at(TIME, &[]) = time.into();
    }
    for finding in &run.findings {
        let (severity, side) = (word(finding.severity), word(finding.side));
        *metrics.at(FINDINGS, &[("id", &finding.id), ("severity", &severity), ("side", &side)]) += 1.0;
    }
    for row in run.results.iter().filter(|row| row.get("partial").is_none_or(|partial| *partial != true)) {
        let [op, size, direction] =
            ["op", "size", "direction"].map(|name| row.get(name).map(scalar).unwrap_or_default());
        for (field, gauge, scale, statistic) in [
            ("gbps", BANDWIDTH, BYTES_PER_GIGABIT, ""),
            ("ceiling_gbps", CEILING, BYTES_PER_GIGABIT, ""),
            ("min_us", ROUND_TRIP, 1e-6, "min"),
            ("p50_us", ROUND_TRIP, 1e-6, "p50"),
            ("p99_us", ROUND_TRIP, 1e-6, "p99"),
            ("max_us", ROUND_TRIP, 1e-6, "max"),
        ] {
            if let Some(value) = row.get(field).and_then(serde_json::Value::as_f64) {
                let labels = [
                    ("op", &*op),
                    ("size", &size),
                    ("direction", &direction),
                    ("statistic", statistic),
                    ("software", &software),
                ];
                *metrics.at(gauge, &labels) = value * scale;
            }
        }
    }
    run.fleet.iter().for_each(|fleet| metrics.fleet(fleet));
    let mut text = String::new();
    for ((name, help), series) in metrics.series {
        text += &format!("# HELP rdmakit_{name} {help}\n# TYPE rdmakit_{name} gauge\n");
        text.extend(series.iter().map(|(labels, value)| format!("rdmakit_{name}{{{labels}}} {value}\n")));
    }
    text
}
