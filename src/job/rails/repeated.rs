//! Probes a peer's rails again and again, for `watch`. A probe is one small write each way, and a rail is
//! diagnosed only when it starts to fail.

use super::super::path_choice::SMALL_PROBE;
use super::{Findings, Hosts, Job, JobSpec};
use crate::diagnose::live::RailStatus;
use crate::model::{Outcome, rail_name};
use crate::path::Path;
use crate::peer::{ClientSession, RunError};

/// How many probes go in one request, which the control protocol limits.
const BATCH: usize = 32;

/// A connection to a peer, and how each rail fared when it was last probed.
pub struct RailProbes<'a> {
    peer: Peer<'a>,
    pub rails: Vec<RailStatus>,
    /// For each rail, its path if it has one.
    paths: Vec<Option<Path>>,
}

enum Peer<'a> {
    Several(Box<Hosts<'a>>),
    One(Box<Job>),
}

/// Probes each path, and returns why it failed if it did.
fn probe(session: &mut ClientSession, paths: &[&Path]) -> Result<Vec<Option<RunError>>, RunError> {
    let mut failures = Vec::new();
    for batch in paths.chunks(BATCH) {
        let results = session.probe(&batch.iter().map(|&path| (path, SMALL_PROBE)).collect::<Vec<_>>())?;
        failures.extend(results.iter().map(|result| RunError::closest(result.map(|end| end.fault.clone()))));
    }
    Ok(failures)
}

/// Probes one rail. If it fails as it did among the `known`, its finding stays.
fn examine(
    name: String,
    job: Result<&mut Job, Findings>,
    known: &[RailStatus],
) -> (RailStatus, Option<Path>) {
    let job = match job {
        Ok(job) => job,
        Err(findings) => {
            return (RailStatus { name, was_probed: false, finding: findings.into_iter().next() }, None);
        }
    };
    let failure = job.probe_failure.take().or_else(|| {
        probe(&mut job.session, &[&job.path])
            .map_or_else(Some, |failures| failures.into_iter().next().flatten())
    });
    let earlier = known.iter().find(|rail| rail.name == name && rail.was_probed);
    let earlier =
        earlier.and_then(|rail| rail.finding.clone()).filter(|it| it.kind.outcome == Outcome::Broken);
    let finding =
        failure.and_then(|failure| earlier.or_else(|| job.diagnose_failure(&failure).into_iter().next()));
    (RailStatus { name, was_probed: true, finding }, Some(job.path.clone()))
}

impl<'a> RailProbes<'a> {
    /// Connects, finds the rails and probes them.
    pub fn open(spec: &'a JobSpec, known: &[RailStatus]) -> Result<Self, Findings> {
        let mut hosts = Hosts::connect(spec)?;
        let (examined, peer) = match hosts.several(true)? {
            Some(rails) => {
                let at_once = hosts.most_at_once(&rails);
                let examined =
                    hosts.test_each(&rails, at_once, &|rail, job| examine(rail.name(), job, known));
                (examined, Peer::Several(hosts.into()))
            }
            None => {
                let mut job = hosts.one_path()?;
                let port = &job.path.ends.local.port;
                (
                    vec![examine(rail_name(&port.device, port.number), Ok(&mut job), known)],
                    Peer::One(job.into()),
                )
            }
        };
        let (rails, paths) = examined.into_iter().unzip();
        Ok(Self { peer, rails, paths })
    }

    /// Whether a rail's recovery could show only in a new list of the hosts' ports.
    pub fn is_any_failing(&self) -> bool {
        self.rails.iter().any(|rail| rail.finding.is_some())
    }

    /// Probes again. Returns false if the connection has failed or another rail has, which [`Self::open`]
    /// must then confirm and explain.
    pub fn repeat(&mut self) -> bool {
        let session = match &mut self.peer {
            Peer::Several(hosts) => &mut hosts.sessions[0],
            Peer::One(job) => &mut job.session,
        };
        let Ok(failures) = probe(session, &self.paths.iter().flatten().collect::<Vec<_>>()) else {
            return false;
        };
        let mut is_explained = true;
        for (rail, failure) in self.rails.iter_mut().filter(|rail| rail.was_probed).zip(failures) {
            rail.finding.take_if(|_| failure.is_none());
            is_explained &= failure.is_none() || rail.finding.is_some();
        }
        is_explained
    }
}
