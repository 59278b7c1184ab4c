//! What a pair of a fleet needs beyond a test of two ends.

use super::route::{SMALL, without_picks};
use super::{Findings, Job};
use crate::model::ProbeResult;
use crate::path::HostView;

impl Job {
    /// The ports were picked to test them all, so a failure must not be put down to a wrong pick. And
    /// the session is relayed, so it does not show that TCP passes between the two hosts.
    pub fn join_fleet(&mut self) {
        self.views = without_picks(&self.views).map(|view| HostView { control: None, ..view.clone() });
    }

    /// A few bytes each way, which tells soon whether a direction is dead, though not why.
    pub fn probe(&mut self) -> Result<Option<ProbeResult>, Findings> {
        let probed = self.session.probe(&[(&self.path, SMALL)]);
        probed.map(|mut results| results.pop()).map_err(|error| vec![self.describe(&error)])
    }
}
