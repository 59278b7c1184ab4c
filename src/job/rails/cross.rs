//! Probes between ports of different rails: for `--cross-rail`, and to pair ports that only their order has
//! joined.

use super::super::describe;
use super::super::path_choice::{self, SMALL_PROBE};
use super::{Findings, Hosts, Job};
use crate::diagnose;
use crate::diagnose::dead_path::ProbedPath;
use crate::host::inventory::UsablePort;
use crate::interrupt;
use crate::model::Pair;
use crate::path::Path;
use crate::path::rails::{Pairing, Rail};

/// How many probes go in one request, which the control protocol limits.
pub(super) const BATCH: usize = 32;
/// How many pairs of unlike rails have their flows swept. They all cross the same spines.
const SWEPT_PAIRS: usize = 2;

impl Hosts<'_> {
    /// The best path from one host's port to the other's, unless they cannot talk.
    fn path_between(&self, local: &UsablePort, remote: &UsablePort) -> Option<Path> {
        let rail = Rail::new(Pair { local: Some(local), remote: Some(remote) }, Pairing::Order);
        let class = (0, self.spec.service_level);
        let found = path_choice::candidates(&path_choice::on_rail(&self.views, &rail), class);
        found.ok()?.paths.into_iter().next()
    }

    fn probe_all(&mut self, mut paths: Vec<Path>) -> Result<Vec<ProbedPath>, Findings> {
        for path in &mut paths {
            path.traffic_class = path_choice::class_of(self.spec, &mut self.sessions[0], path);
        }
        let mut results = Vec::new();
        for batch in paths.chunks(BATCH) {
            if interrupt::requested() {
                return Err(vec![diagnose::connect::interrupted()]);
            }
            // An open server allows each session only so many probes to new addresses.
            self.sessions.rotate_left(1);
            let wanted: Vec<_> = batch.iter().map(|path| (path, SMALL_PROBE)).collect();
            results
                .extend(self.sessions[0].probe(&wanted).map_err(|error| vec![describe(&batch[0], &error)])?);
        }
        Ok(paths.into_iter().zip(results).map(|(path, result)| ProbedPath { path, result }).collect())
    }

    /// Probes from this host's port of each of `tested` to the peer's ports of the other rails of its kind.
    /// Rails that are `dead` have their own findings, and are left out.
    pub fn probe_across(&mut self, tested: &[Rail], dead: &[&Rail]) -> Result<Vec<ProbedPath>, Findings> {
        let works = |rail: &&Rail| !dead.iter().any(|dead| dead.is(rail));
        let others = if tested.len() > 1 { tested } else { &self.rails };
        let mut paths = Vec::new();
        for from in tested.iter().filter(works) {
            for to in others.iter().filter(works).filter(|to| !to.is(from)) {
                let ends = from.ends().zip(to.ends());
                let ends = ends.filter(|(from, to)| diagnose::rails::are_of_one_kind(from, to));
                paths.extend(ends.and_then(|(from, to)| self.path_between(from.local, to.remote)));
            }
        }
        let (mut probed, mut failed): (Vec<_>, Vec<_>) =
            self.probe_all(paths)?.into_iter().partition(ProbedPath::passed);
        // A failure may be a passing loss or one dead flow. Each round draws new flows, and once a round
        // clears no pair, the rest have none that works.
        loop {
            let again = self.probe_all(failed.into_iter().map(|tried| tried.path).collect())?;
            let cleared: Vec<_>;
            (cleared, failed) = again.into_iter().partition(ProbedPath::passed);
            if cleared.is_empty() {
                return Ok(probed.into_iter().chain(failed).collect());
            }
            probed.extend(cleared);
        }
    }

    /// Sweeps the flows of a few `probed` pairs that work. In a rail-optimised fabric only such pairs cross
    /// the spines. The last are taken, since a pair that passed only on a later flow comes last.
    pub fn find_bad_flows_across(&mut self, probed: &[ProbedPath]) -> Findings {
        let sweep =
            |_: &Rail, job: Result<&mut Job, Findings>| job.map(Job::find_bad_flows).unwrap_or_default();
        let is_fixed = self.spec.flow_label.is_some();
        let working = probed.iter().rev().filter(|tried| tried.passed() && !is_fixed);
        let mut found = working.take(SWEPT_PAIRS).flat_map(|ProbedPath { path, .. }| {
            let pair = Rail::new(path.ends.map(|end| Some(&end.port)), Pairing::Order);
            let found = self.test_each(&[pair], 1, &sweep).concat().into_iter();
            let found: Findings = found.map(|one| one.evidence(format!("across rails: {path}"))).collect();
            (!found.is_empty()).then_some(found)
        });
        found.next().unwrap_or_default()
    }

    /// Pairs again the ports that only their order has joined, where probes show which reaches which, and
    /// brings `chosen` up to date. Hosts of different makes need not list their ports in the same order.
    pub(super) fn pair_by_probes(&mut self, chosen: &mut [Rail]) {
        let is_guess = |rail: &Rail| rail.pairing == Pairing::Order;
        let guessed: Vec<_> = self.rails.iter().filter(|rail| is_guess(rail)).cloned().collect();
        if guessed.len() < 2 || !chosen.iter().any(is_guess) {
            return;
        }
        let ends: Vec<_> = guessed.iter().filter_map(Rail::ends).collect();
        let all = ends.iter().flat_map(|from| ends.iter().map(|to| (from.local, to.remote)));
        let paths =
            all.filter_map(|(local, remote)| self.path_between(local, remote)).take(2 * BATCH).collect();
        // A failure to probe is left for the test itself to report.
        let probed = self.probe_all(paths).unwrap_or_default();
        let passes = |local: &UsablePort, remote: &UsablePort| {
            let names = [local, remote].map(ToString::to_string);
            let mut passed = probed.iter().filter(|tried| tried.passed());
            passed.any(|tried| tried.path.ends.each().map(|(_, end)| end.port.to_string()) == names)
        };
        let mut remotes: Vec<_> = ends.iter().map(|ends| ends.remote).collect();
        for (place, Pair { local, .. }) in ends.iter().enumerate() {
            let is_better = |&other: &usize| {
                !passes(local, remotes[place])
                    && passes(local, remotes[other])
                    && !passes(ends[other].local, remotes[other])
            };
            if let Some(other) = (0..ends.len()).find(is_better) {
                remotes.swap(place, other);
            }
        }
        for rail in self.rails.iter_mut().chain(chosen) {
            if let Some(place) = guessed.iter().position(|guess| guess.is(rail)) {
                rail.ports.remote = Some(remotes[place].clone());
            }
        }
    }
}
