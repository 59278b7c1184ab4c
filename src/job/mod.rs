//! A `Job` is one test between two hosts. It connects to the peer, chooses a path, measures, and turns
//! whatever goes wrong into findings.

mod bandwidth;
mod evidence;
mod fleet;
mod flow_probes;
mod flows;
mod gpu;
mod history;
mod path_choice;
mod paths;
mod rails;
pub mod selection;

pub use bandwidth::BandwidthTest;
pub use flows::FlowRange;
pub use rails::{Hosts, RailOptions, RailProbes};

use crate::bench::Settings;
use crate::diagnose;
use crate::diagnose::speed::{self, JudgedMeasurement};
use crate::host::counters::Sample;
use crate::host::{clock, tree::Node};
use crate::model::gpu::GpuChoice;
use crate::model::{Features, Finding, Host, Pair, ProcessLimit, Role, Severity, Side};
use crate::path::rails::Rail;
use crate::path::{HostView, Path, PortFilter};
use crate::peer::{ClientSession, PeerSpec, RunError};
use rdmakit_verbs::Mtu;
use std::cell::OnceCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// The peer to test with, and the user's options for the path.
pub struct JobSpec {
    pub peer: PeerSpec,
    pub picks: Pair<PortFilter>,
    pub rails: RailOptions,
    pub mtu: Option<Mtu>,
    /// With none, the test runs in a class that both hosts keep lossless, or else in class 0.
    pub traffic_class: Option<u8>,
    pub service_level: u8,
    pub flow_label: Option<u32>,
    /// With `--as`, the library whose choices the test follows.
    pub library: Option<crate::model::library::JobEnvironment>,
    /// Connect through librdmacm.
    pub cm: bool,
    /// Takes effect with [`Job::open_gpus`].
    pub gpus: Pair<GpuChoice>,
    /// The arguments that reach the peer, each after a space, for a command in a fix.
    pub host_arguments: String,
}

/// Findings in order, the root cause first.
pub type Findings = Vec<Finding>;

pub struct Job {
    session: ClientSession,
    views: Pair<HostView>,
    pub path: Path,
    /// The rail that the path is on, unless its ports are not each other's counterparts.
    pub rail: Option<Rail>,
    /// All the rails of the two hosts, if the path is on one.
    rails: Vec<Rail>,
    group: Arc<rails::Group>,
    /// What is worth saying about the path before anything has been measured.
    pub remarks: Findings,
    /// The note about unread counters, if the review found no slow figure to give it with. A figure may yet
    /// miss a threshold of the user's.
    pub unread_counters: Option<Finding>,
    /// The failure of the probe that was sent while choosing the path. The first measurement reports it.
    probe_failure: Option<RunError>,
    gpu_choices: Pair<GpuChoice>,
    flows: flows::FlowNotes,
    baseline: Pair<Sample>,
    /// About how many data packets the runs have sent.
    packets: u64,
    /// Whether any message has completed on the path.
    has_worked: bool,
    /// Whether another client's load has overlapped a run.
    shared: bool,
    /// What each host's audit says about the path's port, once that has been asked.
    audits: OnceCell<Findings>,
}

impl Job {
    /// Tests the best path that `spec`'s picks allow. [`Hosts`] is for tests that go by rails.
    pub fn start(spec: &JobSpec) -> Result<Self, Findings> {
        let path_choice::Survey { mut session, views, fallback } = path_choice::connect(spec)?;
        selection::check(spec, &views)?;
        let mut job = path_choice::choose(spec, &mut session, views, None, false)?(session);
        job.remarks.splice(..0, fallback);
        Ok(job)
    }

    /// Runs one measurement, or diagnoses why it failed. `progress` follows the number of messages completed.
    pub fn measure(
        &mut self,
        settings: &Settings,
        progress: &AtomicU64,
    ) -> Result<JudgedMeasurement, Findings> {
        // Three milliseconds' worth in flight fills the link. On a slow port, more would only take long to
        // drain.
        let enough = self.path.rate_gbps().map_or(u32::MAX, |gbps| ((gbps * 3e6 / 8.0) as u32).max(8 << 20));
        let features = Features { cm: self.path.cm, ..settings.features };
        let settings = Settings { in_flight: settings.in_flight.min(enough), features, ..settings.clone() };
        let plan = self
            .on_gpus(&settings)
            .plan(self.path.limits(), self.path.is_software())
            .map_err(|fault| RunError::Fault(Host::Local, fault));
        if let Some(missing) = plan.as_ref().ok().and_then(|plan| self.session.missing_capability(plan)) {
            return Err(vec![diagnose::connect::outdated(&self.path.ends.remote.host, &missing)]);
        }
        let plan = self.probe_failure.take().map_or(plan, Err);
        let plan = plan.map_err(|error| self.diagnose_failure(&error))?;
        let measurement = self.session.run(&self.path, plan.clone(), progress).map_err(|error| {
            // A run that fails half-way has still shown that the path can work.
            self.has_worked |= progress.load(Ordering::Relaxed) > 0;
            self.blame_gpus(&plan, &error).unwrap_or_else(|| self.diagnose_failure(&error))
        })?;
        self.has_worked = true;
        let per_message = measurement.plan.size.div_ceil(self.path.mtu.bytes());
        self.packets = self.packets.saturating_add(measurement.completed.saturating_mul(per_message.into()));
        self.shared |= measurement.other_clients > 0;
        let judged = JudgedMeasurement::new(&self.path, measurement);
        crate::path::raise_disproved_rates(&mut self.path, settings.size, judged.one_way_gbps());
        Ok(judged)
    }

    /// Sends all of `input` to a listener, and returns how many bytes that was.
    pub fn pipe(&mut self, input: &mut std::fs::File) -> Result<u64, Findings> {
        self.probe_failure
            .take()
            .map_or_else(|| self.session.pipe(&self.path, input), Err)
            .map_err(|error| self.diagnose_failure(&error))
    }

    /// The findings about runs that all completed, root cause first. The hosts are audited if a figure is
    /// slow, or if `thorough`.
    pub fn review(&mut self, results: &[JudgedMeasurement], thorough: bool) -> Findings {
        let growth = match self.growth() {
            Ok(growth) => growth,
            Err(error) => return vec![self.describe(&error)],
        };
        let telling = || results.iter().filter(|judged| judged.shows_the_link());
        // Of a sweep, only the best size says what the link can do.
        let slowness = if thorough {
            telling().map(JudgedMeasurement::slowness).max()
        } else {
            telling().map(JudgedMeasurement::slowness).min()
        }
        .flatten();
        let traffic = self.traffic(growth);
        let congestion = traffic.congestion().filter(|_| slowness.is_some());
        let slow_receiver = traffic
            .slow_receiver()
            .filter(|_| results.iter().any(|judged| judged.measurement.plan.op.is_two_sided()));
        let mut findings: Findings = traffic
            .link_change(false)
            .into_iter()
            .chain(traffic.impairments(false))
            .chain(traffic.pauses(results).into_iter().filter(|_| slowness.is_some()))
            .chain(congestion)
            .collect();
        if findings.is_empty() {
            let round_trips = results.iter().filter_map(|judged| Some(judged.measurement.latency?.max_us));
            findings.extend(round_trips.reduce(f64::max).and_then(|longest| traffic.time_outs(longest)));
        }
        if findings.iter().all(|finding| finding.severity == Severity::Note) {
            findings.extend(self.flows.even_loss.clone());
        }
        // A warning that explains a failed figure becomes an error, so that it sorts ahead of that figure.
        let explains =
            |finding: &Finding| finding.severity == Severity::Warning && traffic.could_slow_the_test(finding);
        if let Some(cause) = findings.iter_mut().find(|finding| thorough && explains(finding)) {
            cause.severity = cause.severity.max(slowness.unwrap_or(Severity::Note));
        }
        findings.extend(traffic.member_flap());
        findings.extend(traffic.pcie_errors());
        self.unread_counters = traffic.unread();
        findings.extend(self.unread_counters.take_if(|_| slowness.is_some()));
        let timed_here = |judged: &JudgedMeasurement| {
            judged.measurement.latency.is_some() && judged.measurement.plan.initiates(Role::Client)
        };
        // A thorough review audits both hosts, which covers their clocks.
        if !thorough && results.iter().any(timed_here) {
            findings
                .extend(diagnose::clock::caveat(&self.path.ends.local, clock::source(&Node::this_machine())));
        }
        if thorough || slowness.is_some() {
            let size = telling().map(|judged| judged.measurement.plan.size).max();
            let ceiling_holds = !results.iter().any(JudgedMeasurement::disproves_ceiling);
            findings.extend(
                size.filter(|_| ceiling_holds)
                    .map(|size| diagnose::choice::limits(&self.path, size))
                    .unwrap_or_default(),
            );
            self.add_audits(&mut findings);
        }
        findings.extend(self.flows.left_out.clone());
        findings.into_iter().chain(slow_receiver).chain(speed::caveats(results)).collect()
    }
}

fn describe(path: &Path, error: &RunError) -> Finding {
    match error {
        RunError::Control(error) => diagnose::connect::lost(error),
        RunError::Fault(host, fault) => match ProcessLimit::behind_fault(fault) {
            Some(limit) => diagnose::connect::over_limit(Side::from(*host), &limit.reached()),
            None => diagnose::run::fault(path, *host, fault),
        },
    }
}
