//! The facts of a saved run: its verdict and findings, and each rail's path and figures.

use super::{Facts, Scale};
use crate::diagnose::speed::LINK_FILLING_SIZE;
use crate::model::change::Effect;
use crate::model::run::{PathRecord, ResultRecord, Run};
use crate::model::{Direction, Verdict, rail_name};
use crate::units::bytes;

/// The shares by which two runs on a healthy path may differ, in bandwidth and in the median round trip.
struct Noise {
    gbps: f64,
    latency: f64,
}

impl Noise {
    /// A link's rate is steady, and a CPU's is not. Each size of a sweep gets only a moment.
    fn of(software: bool, is_sweep: bool, size: u64) -> Self {
        match (software, is_sweep || size < LINK_FILLING_SIZE.into()) {
            (true, _) if is_sweep => Self { gbps: 0.6, latency: 0.75 },
            (true, _) => Self { gbps: 0.35, latency: 0.6 },
            (false, true) => Self { gbps: 0.15, latency: 0.2 },
            (false, false) => Self { gbps: 0.05, latency: 0.2 },
        }
    }
}

/// Less than this is a matter of which core ran the test.
const LATENCY_SLACK_US: f64 = 0.5;
/// The 99th percentile follows interrupts, so it counts only once it has tripled and grown by this much.
const TAIL_SLACK_US: f64 = 20.0;

/// `is_one_path` says that neither file has several rails, so that their paths are compared whatever their
/// devices are.
pub(super) fn facts(run: &Run, is_one_path: bool) -> Facts {
    let mut facts = Facts::default();
    facts.verdict("verdict", Some(run.verdict));
    if let Some(fleet) = &run.fleet {
        facts.fleet(fleet);
    }
    facts.findings(&run.findings, run.host.is_none());
    if let Some(host) = &run.host {
        facts.host(host);
    }
    if is_one_path {
        facts.path("", run.path.as_ref(), &run.results);
    } else if run.rails.is_empty() {
        let local = run.path.as_ref().and_then(|path| path.local.as_ref());
        let name = local.and_then(|end| Some(rail_name(end.device.as_ref()?, end.port?)));
        facts.rail(&name.unwrap_or_default(), None, run.path.as_ref(), &run.results);
    }
    for rail in run.rails.iter().filter(|_| !is_one_path) {
        let (name, results) = (rail.name.as_deref().unwrap_or_default(), rail.results.as_deref());
        facts.rail(name, rail.verdict, rail.path.as_ref(), results.unwrap_or_default());
    }
    facts
}

impl Facts {
    fn verdict(&mut self, what: &str, verdict: Option<Verdict>) {
        self.ranked(what, verdict, verdict.map_or(0, |verdict| -(verdict as i8)));
    }

    fn rail(
        &mut self,
        name: &str,
        verdict: Option<Verdict>,
        path: Option<&PathRecord>,
        results: &[ResultRecord],
    ) {
        self.presence(format!("rail {name}"), ["tested", "missing"], Effect::Worse);
        self.verdict(&format!("{name} verdict"), verdict);
        self.path(&format!("{name} "), path, results);
    }

    fn path(&mut self, rail: &str, path: Option<&PathRecord>, results: &[ResultRecord]) {
        let software = path.is_some_and(|path| path.software == Some(true));
        let is_sweep = results.windows(3).any(|three| three.iter().all(|result| result.op == three[0].op));
        for result in results {
            self.result(rail, result, Noise::of(software, is_sweep, result.size.unwrap_or(0)), software);
        }
        let Some(path) = path else { return };
        self.figure(format!("{rail}link rate, Gb/s"), path.data_gbps.flatten(), 0.01);
        self.figure(format!("{rail}MTU"), path.mtu.map(|mtu| mtu.bytes()), 0.0);
        self.setting(format!("{rail}protocol"), &path.protocol);
        self.setting(format!("{rail}traffic class"), path.traffic_class);
        self.setting(format!("{rail}service level"), path.service_level);
        for (whose, end) in [("local", &path.local), ("remote", &path.remote)] {
            self.setting(format!("{rail}{whose} device"), end.as_ref().map(|end| &end.device));
        }
    }

    fn result(&mut self, rail: &str, result: &ResultRecord, noise: Noise, software: bool) {
        let direction = match result.direction {
            Some(Direction::Reverse) => " reversed",
            Some(Direction::Both) => " both ways",
            _ => "",
        };
        let (op, size) = (result.op.as_deref().unwrap_or_default(), bytes(result.size.unwrap_or(0)));
        let memory = serde_json::json!(result.memory);
        let memory = match ["local", "remote"].map(|end| memory[end].as_str().unwrap_or("host")) {
            ["host", "host"] => String::new(),
            [local, remote] => format!(" {local} to {remote}"),
        };
        let name = format!("{rail}{op} {size}{direction}{memory}");
        self.figure(format!("{name}, Gb/s"), result.gbps, noise.gbps);
        let worst = result.worst_second.as_ref().and_then(|worst| worst.gbps);
        self.figure(format!("{name}, worst second, Gb/s"), worst, (2.0 * noise.gbps).clamp(0.3, 0.75));
        let mut delay = |what: &str, figure: Option<f64>, noise, slack| {
            figure.map(|figure| {
                self.add(format!("{name}, {what} us"), figure, Scale::Delay { figure, noise, slack })
                    .is_some()
            })
        };
        delay("p50", result.p50_us, noise.latency, LATENCY_SLACK_US);
        delay("p99", result.p99_us.filter(|_| !software), 2.0 / 3.0, TAIL_SLACK_US);
        self.presence(&name, ["measured", "not measured"], Effect::Different);
        // These settings decide what the figures mean.
        self.setting(format!("{name}, queue pairs"), result.qps);
        self.setting(format!("{name}, verified"), result.verified);
        self.setting(format!("{name}, sleeping on events"), result.events);
    }
}
