//! The procedure of `paths`: probes many flows each way at length, times and measures each, and traces them
//! all.

use super::flow_probes::HOSTS;
use super::flows::{FlowRange, FlowTest, too_few};
use super::{Findings, Job};
use crate::bench::Settings;
use crate::diagnose;
use crate::diagnose::flows::{FlowState, OneWay, Sweep, direction, findings};
use crate::model::flows::{self, FLOWS_PER_ROUND, FlowLoad};
use crate::model::{Host, Limit, Mode, Op, Pair, Severity};
use crate::peer::RunError;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

/// Linux routers answer six probes at once and then one a second, which makes this enough for 15 flows each.
const TRACE_TIME: Duration = Duration::from_secs(10);
const ROUND_TRIPS: u32 = 5;
const BANDWIDTH_TIME: Duration = Duration::from_millis(50);
/// A flow is slow only if this many measurements are.
const SLOW_PROOFS: usize = 3;

impl Job {
    /// Tests the flows of `range`, or only the one that the user has fixed. `progress` gets a line for each
    /// step.
    pub fn test_paths(
        &mut self,
        range: FlowRange,
        bandwidth: bool,
        progress: &dyn Fn(&str),
    ) -> Result<FlowTest, Findings> {
        if let Some(why) = findings::no_flows(&self.path) {
            return Err(vec![why]);
        } else if !self.session.probes_flows() {
            return Err(vec![diagnose::connect::outdated(&self.path.ends.remote.host, "flows")]);
        }
        let labels: Vec<_> =
            self.path.flow_label.map_or_else(|| flows::labels(range.first).collect(), |only| vec![only]);
        let count = labels.len().min(range.count.into());
        progress("probing the flows");
        let mut sweep = self.sweep(labels.into_iter(), count, true).map_err(|error| {
            let error = self.probe_failure.take().unwrap_or(error);
            self.diagnose_failure(&error)
        })?;
        if sweep.any(OneWay::is_blocked) {
            return self.explain_blocked(sweep, progress);
        }
        self.probe_failure = None;
        self.avoid_bad_flows(&sweep);
        for from in HOSTS {
            self.time_round_trips(&mut sweep, from).map_err(|error| vec![self.describe(&error)])?;
            if bandwidth && !sweep[from].ignores_labels {
                self.measure_flows(&mut sweep, from, progress)?;
            }
        }
        let (of_headers, routers) = self.probe_headers()?;
        progress("tracing the flows");
        self.trace_all(&mut sweep, routers)?;
        let mut found = findings::of_some_flows(&self.path, &sweep, None);
        found.extend(findings::of_even_loss(&self.path, &sweep, Severity::Error));
        found.extend(of_headers.into_iter().chain(findings::labels_ignored(&self.path, &sweep)));
        found.extend(too_few(&sweep, count).into_iter().chain(self.flows.left_out.take()));
        Ok(FlowTest { sweep: Some(sweep), findings: found })
    }

    fn trace_all(&mut self, sweep: &mut Sweep, routers: Pair<Option<u8>>) -> Result<(), Findings> {
        self.trace(sweep, Pair { local: true, remote: true }, routers, TRACE_TIME)
            .map_err(|error| vec![self.describe(&error)])?;
        if crate::interrupt::requested() { Err(vec![diagnose::connect::interrupted()]) } else { Ok(()) }
    }

    /// Where all flows fail, a failed run gives the cause, and the traces show how far packets get.
    fn explain_blocked(&mut self, mut sweep: Sweep, progress: &dyn Fn(&str)) -> Result<FlowTest, Findings> {
        progress("no flow works; looking for the cause");
        let settings = Settings::new(Mode::Latency, Op::Send, self.path.mtu.bytes(), Limit::count(1));
        let mut found =
            self.measure(&settings, &AtomicU64::new(0)).err().unwrap_or_else(|| vec![findings::passes_now()]);
        self.trace_all(&mut sweep, Pair::default())?;
        if let Some(first) = found.first_mut() {
            first.evidence.extend(findings::furthest_hops(&self.path, &sweep));
        }
        Ok(FlowTest { sweep: Some(sweep), findings: found })
    }

    fn time_round_trips(&mut self, sweep: &mut Sweep, from: Host) -> Result<(), RunError> {
        let alive = sweep[from].flows.iter().filter(|flow| flow.state != FlowState::Dead);
        let labels: Vec<_> = alive.map(|flow| flow.label).collect();
        let load = |labels: &[u32]| FlowLoad {
            packets: ROUND_TRIPS,
            size: 0,
            one_by_one: true,
            ..self.flow_load(labels.into(), true)
        };
        let loads = labels.chunks(FLOWS_PER_ROUND).map(load).collect();
        let tries = self.send_one_way(sweep, from, loads)?;
        let alive = sweep[from].flows.iter_mut().filter(|flow| flow.state != FlowState::Dead);
        alive.zip(tries).for_each(|(flow, tried)| flow.round_trip_us = tried.round_trip_us);
        Ok(())
    }

    /// Measures each good flow alone, and again if it is slow. A run on a bad flow would only fail.
    fn measure_flows(
        &mut self,
        sweep: &mut Sweep,
        from: Host,
        progress: &dyn Fn(&str),
    ) -> Result<(), Findings> {
        let settings = Settings {
            direction: direction(from),
            ..Settings::new(Mode::Bandwidth, Op::Write, 64 << 10, Limit::time(BANDWIDTH_TIME))
        };
        let (usual, is_software) =
            ((self.path.flow_label, self.path.remote_flow_label), self.path.is_software());
        let (mut labels, way) = (sweep.map(OneWay::best_label), &mut sweep[from]);
        let (count, mut slow_below) = (way.flows.len(), f64::INFINITY);
        for _ in 0..SLOW_PROOFS {
            for (place, flow) in way.flows.iter_mut().enumerate() {
                if !flow.is_bad() && flow.gbps.is_none_or(|gbps| gbps < slow_below) {
                    progress(&format!(
                        "measuring flow {} of {count} from {}",
                        place + 1,
                        self.path.ends[from].host
                    ));
                    labels[from] = Some(flow.label);
                    (self.path.flow_label, self.path.remote_flow_label) = (labels.local, labels.remote);
                    let gbps = self.measure(&settings, &AtomicU64::new(0))?.measurement.gbps();
                    if crate::interrupt::requested() {
                        return Err(vec![diagnose::connect::interrupted()]);
                    }
                    flow.gbps = Some(flow.gbps.map_or(gbps, |best| best.max(gbps)));
                }
            }
            slow_below = way.slow_below(is_software).unwrap_or(0.0);
        }
        for flow in way.flows.iter_mut().filter(|flow| flow.gbps.is_some_and(|gbps| gbps < slow_below)) {
            flow.state = FlowState::Slow;
        }
        (self.path.flow_label, self.path.remote_flow_label) = usual;
        Ok(())
    }
}
