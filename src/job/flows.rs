//! The sweep of a path's flows, as `check` and `mesh` run it: probe many flows each way, repeat what fails,
//! trace it, and keep the measurements that follow off it.

use super::{Findings, Job};
use crate::diagnose::flows::{FlowState, OneWay, Sweep, findings};
use crate::model::{Fault, Finding, Pair, Severity, flows};
use crate::peer::RunError;
use rdmakit_verbs::GidType;
use serde::{Deserialize, Serialize};
use std::sync::LazyLock;
use std::time::Duration;

/// How long the tracing of bad flows may take in a test that is about something else.
const SHORT_TRACE: Duration = Duration::from_millis(2500);

/// A rail that is tested again meets the same flows.
static FLOWS_OF_THIS_RUN: LazyLock<FlowRange> = LazyLock::new(|| FlowRange::random(FlowRange::USUAL_COUNT));

/// Which flows to probe: `count` of [`flows::labels`], from the `first`th on.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct FlowRange {
    pub first: u32,
    pub count: u16,
}

impl FlowRange {
    /// Enough to meet one bad path of eight in all but 1 of 5,000 runs, in each direction.
    pub const USUAL_COUNT: u16 = 64;

    /// Each run starts somewhere else, so that runs add up on a fabric with very many paths.
    pub fn random(count: u16) -> Self {
        Self { first: crate::random::word() as u32, count }
    }
}

/// What a job knows of its path's flows.
#[derive(Default)]
pub(super) struct FlowNotes {
    /// The arguments that reach the peer, for a command in a fix.
    host_arguments: String,
    pub(super) was_swept: bool,
    /// The label for measurements that choose one, so that a second test meets the same flow.
    pub(super) label: Option<u32>,
    /// Why flows were left out. It matters only if the rest of the test passes.
    pub(super) left_out: Option<Finding>,
    /// Loss on all flows alike, for devices whose counters do not show it.
    pub(super) even_loss: Findings,
}

impl FlowNotes {
    pub(super) fn new(host_arguments: String) -> Self {
        Self { host_arguments, ..Self::default() }
    }
}

/// The outcome of a test of flows. There is no sweep where flows could not be probed.
#[derive(Default)]
pub struct FlowTest {
    pub sweep: Option<Sweep>,
    pub findings: Findings,
}

impl Job {
    /// `check`'s step: sweeps the flows, unless the user has fixed one, and looks at the headers that arrive.
    pub fn check_flows(&mut self) -> Result<FlowTest, Findings> {
        let is_fixed = self.path.flow_label.is_some();
        let mut sweep = if is_fixed { None } else { self.sweep_flows(*FLOWS_OF_THIS_RUN)? };
        if sweep.is_none() && !(is_fixed && self.has_flows() && self.probe_failure.is_none()) {
            return Ok(FlowTest::default());
        }
        let (of_headers, routers) = self.probe_headers()?;
        let mut findings = match &mut sweep {
            Some(sweep) => self.explain_flows(sweep, routers)?,
            None => Vec::new(),
        };
        findings.extend(of_headers);
        self.forget_counters()?;
        Ok(FlowTest { sweep, findings })
    }

    /// Whether the path has flows, and the peer can probe them.
    fn has_flows(&self) -> bool {
        self.path.ends.local.gid.gid_type == GidType::RoceV2
            && !self.path.is_iwarp()
            && self.session.probes_flows()
    }

    /// Probes the flows of `range`, and steers later measurements to good ones. There is no sweep if the path
    /// has no flows, or fails as a whole, which the next measurement then explains.
    pub fn sweep_flows(&mut self, range: FlowRange) -> Result<Option<Sweep>, Findings> {
        if self.path.ends.local.gid.gid_type != GidType::RoceV2 || self.path.is_iwarp() || range.count == 0 {
            return Ok(None);
        } else if !self.has_flows() {
            let host = &self.path.ends.remote.host;
            let fix =
                format!("upgrade rdmakit on {host}, or use --ssh --copy, which brings this version along");
            self.flows.left_out = Some(findings::not_probed(
                &format!("rdmakit on {host} is too old to probe flows, DSCP and ECN"),
                fix,
            ));
            return Ok(None);
        } else if matches!(self.probe_failure, Some(RunError::Fault(_, Fault::Connect { .. }))) {
            return Ok(None);
        }
        let labels = flows::labels(range.first);
        let sweep = match self.sweep(labels, range.count.into(), false) {
            Ok(sweep) if !sweep.any(OneWay::is_blocked) => sweep,
            Ok(_) => {
                self.forget_counters()?;
                let note = findings::not_probed(
                    "no flow carried its probes at the start of the test",
                    "run it again",
                );
                self.flows.left_out = Some(Finding { severity: Severity::Warning, ..note });
                return Ok(None);
            }
            Err(RunError::Fault(host, fault)) if fault.distance() > 0 => {
                // The other rails may have used up the limit, and this one then gets a turn alone.
                let found = vec![self.describe(&RunError::Fault(host, fault.clone()))];
                if self.runs_beside_others() && crate::diagnose::rails::needs_test_alone(&found) {
                    return Err(found);
                }
                let why =
                    format!("the flows were not probed, since on {}: {fault}", self.path.ends[host].host);
                self.flows.left_out = Some(findings::not_probed(&why, "lift that limit, and run it again"));
                return Ok(None);
            }
            Err(error) => return Err(self.diagnose_failure(&error)),
        };
        (self.probe_failure, self.flows.was_swept) = (None, true);
        self.flows.label = sweep.local.flows.iter().map(|flow| flow.label).find(|&label| label > 0xff);
        self.flows.even_loss = findings::of_even_loss(&self.path, &sweep, Severity::Warning);
        self.flows.left_out = too_few(&sweep, range.count.into());
        self.avoid_bad_flows(&sweep);
        if sweep.any(OneWay::has_lost_any) {
            self.forget_counters()?;
        }
        Ok(Some(sweep))
    }

    /// The findings about a sweep, after a short trace of the directions that have bad flows.
    pub fn explain_flows(
        &mut self,
        sweep: &mut Sweep,
        routers: Pair<Option<u8>>,
    ) -> Result<Findings, Findings> {
        let wanted =
            sweep.map(|way| way.bad().any(|flow| flow.state != FlowState::Lossy || !way.loses_evenly));
        if wanted.any(|&wanted| wanted) {
            self.trace(sweep, wanted, routers, SHORT_TRACE).map_err(|error| vec![self.describe(&error)])?;
        }
        let command = findings::paths_command(&self.path, &self.flows.host_arguments);
        let command = Some(command.as_str()).filter(|_| !self.flows.host_arguments.is_empty());
        let mut found = findings::of_some_flows(&self.path, sweep, command);
        found.extend(findings::labels_ignored(&self.path, sweep));
        Ok(found)
    }

    /// After a run has failed on a path that carries some probes: the findings about the flows that fail.
    pub(super) fn find_bad_flows(&mut self) -> Findings {
        let usual = (self.path.flow_label, self.path.remote_flow_label);
        let mut find = || {
            let mut sweep = self.sweep_flows(FlowRange::random(FlowRange::USUAL_COUNT)).ok()??;
            let (_, routers) = self.probe_headers().ok()?;
            self.explain_flows(&mut sweep, routers).ok()
        };
        let found = find().filter(|found| found.iter().any(|found| found.severity == Severity::Error));
        (self.path.flow_label, self.path.remote_flow_label) = usual;
        found.unwrap_or_default()
    }

    /// Has the counters start again. The probes' losses would count against the measurements, and on
    /// Soft-RoCE their plain UDP would pass for packets that failed their checksum.
    pub(super) fn forget_counters(&mut self) -> Result<(), Findings> {
        self.baseline = self.session.counters(&self.path).map_err(|error| vec![self.describe(&error)])?;
        Ok(())
    }

    pub(super) fn avoid_bad_flows(&mut self, sweep: &Sweep) {
        if sweep.any(|way| way.bad().next().is_some() && !way.loses_evenly && !way.ignores_labels)
            && !self.path.cm
        {
            (self.path.flow_label, self.path.remote_flow_label) =
                (sweep.local.best_label(), sweep.remote.best_label());
        }
    }
}

/// The note for a sweep that has fewer flows than were `wanted`.
pub(super) fn too_few(sweep: &Sweep, wanted: usize) -> Option<Finding> {
    let count = sweep.local.flows.len();
    let why = format!(
        "only {count} of {wanted} flows were probed, since the soft device could not open more UDP ports"
    );
    (count < wanted).then(|| findings::not_probed(&why, "raise `ulimit -n` on both hosts"))
}
