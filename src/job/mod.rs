//! What every test of two ends goes through: reach the peer, settle on a path, measure, and turn
//! whatever goes wrong into findings.

mod route;

use crate::bench::Settings;
use crate::diagnose::speed::Rated;
use crate::diagnose::{self, Finding};
use crate::path::{Host, Pair, Path, Pick};
use crate::peer::{Reach, RunError, Session};
use rdmakit_verbs::Mtu;
use std::sync::atomic::AtomicU64;

/// Between whom to test, and what the user has fixed about the way.
pub struct Order {
    pub reach: Reach,
    pub picks: Pair<Pick>,
    pub mtu: Option<Mtu>,
    pub traffic_class: u8,
    pub service_level: u8,
}

/// Root cause first.
pub type Findings = Vec<Finding>;

pub struct Job {
    session: Session,
    pub path: Path,
    /// What is worth saying about the path before anything has been measured.
    pub remarks: Findings,
}

impl Job {
    pub fn start(order: &Order) -> Result<Self, Findings> {
        let session =
            Session::open(&order.reach).map_err(|error| vec![diagnose::reach::unreached(&error)])?;
        route::settle(session, order)
    }

    /// `progress` follows the number of messages completed.
    pub fn measure(&mut self, settings: &Settings, progress: &AtomicU64) -> Result<Rated, Findings> {
        let limits = self.path.ends.local.port.limits.common(self.path.ends.remote.port.limits);
        let plan = settings
            .plan(limits, self.path.is_software())
            .map_err(|fault| RunError::Fault(Host::Local, fault));
        match plan.and_then(|plan| self.session.run(&self.path, plan, progress)) {
            Ok(measurement) => Ok(Rated::new(&self.path, measurement)),
            Err(error) => Err(vec![explain(&self.path, &error)]),
        }
    }
}

fn explain(path: &Path, error: &RunError) -> Finding {
    match error {
        RunError::Link(error) => diagnose::reach::lost(error),
        RunError::Fault(host, fault) => diagnose::run::fault(path, *host, fault),
    }
}
