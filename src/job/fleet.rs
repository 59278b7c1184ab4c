//! The steps of a `Job` that only `mesh`'s pair tests use.

use super::path_choice::{SMALL_PROBE, without_picks};
use super::{Findings, Job};
use crate::diagnose::congestion::Signals;
use crate::diagnose::flows::Sweep;
use crate::model::ProbeResult;
use crate::path::HostView;

impl Job {
    /// Forgets two things that would mislead the diagnosis. The coordinator chose the ports, so a failure is
    /// not a wrong -d. And the session is relayed, so it does not show that TCP passes between the two hosts.
    pub fn join_fleet(&mut self) {
        self.views = without_picks(&self.views).map(|view| HostView { control: None, ..view.clone() });
    }

    /// The findings about a pair's bad flows, with the hop that they share.
    pub fn trace_bad_flows(&mut self, sweep: &mut Sweep) -> Result<Findings, Findings> {
        let (_, routers) = self.probe_headers()?;
        let findings = self.explain_flows(sweep, routers)?;
        self.forget_counters().map(|()| findings)
    }

    /// How the counters of congestion have grown since the path was chosen, if they can be read.
    pub fn congestion_signals(&mut self) -> Option<Signals> {
        let growth = self.growth().ok()?;
        Signals::of(&self.traffic(growth))
    }

    /// Writes a few bytes each way, which quickly tells whether a direction is dead, though not why.
    pub fn probe(&mut self) -> Result<Option<ProbeResult>, Findings> {
        let probed = self.session.probe(&[(&self.path, SMALL_PROBE)]);
        probed.map(|mut results| results.pop()).map_err(|error| vec![self.describe(&error)])
    }
}
