//! Gathers the evidence for swapped cables: which dead rails' ports are on each other's networks.

use super::super::path_choice::{self, SMALL_PROBE};
use super::{Findings, Job};
use crate::diagnose::kinds::{DATA_PATH_FILTERED, NEIGHBOUR_UNRESOLVED, RAILS_NOT_CONNECTED};
use crate::diagnose::swapped::{self, Wiring};
use crate::host::inventory::UsablePort;
use crate::host::net::same_subnet;
use crate::model::{Finding, Pair};
use crate::path::Path;
use crate::path::rails::{Pairing, Rail};
use crate::peer::RunError;

/// The most dead rails that are probed against each other, which takes the square of their number.
const MOST_CROSSED: usize = 8;

fn in_one_subnet(path: &Path) -> bool {
    let Pair { local, remote } = path.ends.map(|end| &end.gid);
    // A GID of another network namespace does not tell its prefix.
    let usual = if local.gid.ip().is_ipv4() { 24 } else { 64 };
    same_subnet(local.gid.ip(), remote.gid.ip(), local.prefix_len.unwrap_or(usual))
}

impl Job {
    /// The paths between two ports, best first, in this job's class.
    fn paths_between(&self, local: &UsablePort, remote: &UsablePort) -> Vec<Path> {
        let rail = Rail::new(Pair { local: Some(local), remote: Some(remote) }, Pairing::Order);
        let views = path_choice::on_rail(&path_choice::without_picks(&self.views), &rail);
        let found = path_choice::candidates(&views, (self.path.traffic_class, self.path.service_level));
        found.map(|found| found.paths).unwrap_or_default()
    }

    /// Whether a probe passes on each of `paths`. None does on a path that is missing.
    fn passes(&mut self, paths: &[Option<Path>]) -> Result<Vec<bool>, RunError> {
        let (wanted, mut results): (Vec<_>, _) =
            (paths.iter().flatten().map(|path| (path, SMALL_PROBE)).collect(), Vec::new());
        for batch in wanted.chunks(super::cross::BATCH) {
            results.extend(self.session.probe(batch)?);
        }
        let mut passed = results.into_iter().map(|result| !result.any(|fate| fate.fault.is_some()));
        Ok(paths.iter().map(|path| path.is_some() && passed.next() == Some(true)).collect())
    }

    /// Puts swapped cables in the place of a cause that says only that the rail passes nothing, if they are
    /// to blame.
    pub(in crate::job) fn look_for_swap(&mut self, findings: &mut Findings) {
        let symptoms = [&RAILS_NOT_CONNECTED, &NEIGHBOUR_UNRESOLVED, &DATA_PATH_FILTERED];
        let Some(first) = findings.first_mut().filter(|first| symptoms.contains(&first.kind)) else { return };
        let Some(rail) = self.rail.clone().filter(|_| !self.has_worked) else { return };
        let group = std::sync::Arc::clone(&self.group);
        // If the search itself fails, the symptom stands.
        let wiring = group.wiring.get_or_init(|| self.find_wiring(&rail).unwrap_or_default());
        if let Some(swap) = swapped::cables(wiring, &self.path) {
            *first = swap.evidence(first.summary.clone());
        }
    }

    fn find_wiring(&mut self, own: &Rail) -> Result<Wiring, RunError> {
        let others = self.rails.iter().filter(|rail| !rail.is(own)).filter_map(Rail::ends);
        let others: Vec<_> =
            others.map(|ends| self.paths_between(ends.local, ends.remote).into_iter().next()).collect();
        let failed = self.passes(&others)?.into_iter().zip(others).filter(|(passed, _)| !passed);
        let mut dead: Vec<_> = failed.filter_map(|(_, path)| path).collect();
        dead.insert(0, self.path.clone());
        let mut wiring = Wiring { dead, ..Wiring::default() };
        if wiring.dead.len() < 2 {
            return Ok(wiring);
        }
        let is_routed = |path: &Path| path.ends.local.port.is_roce() && !in_one_subnet(path);
        if wiring.dead.iter().any(is_routed) {
            let sources = |path: &Path| {
                Some(Pair { local: path.ends.local.gid.source()?, remote: path.ends.remote.gid.source()? })
            };
            wiring.dead.sort_by_key(|path| sources(path).is_none());
            let sources: Vec<_> = wiring.dead.iter().filter_map(sources).collect();
            wiring.leads_to = self.session.check_cabling(&sources)?;
        }
        if !wiring.dead.iter().all(is_routed) {
            // A probe that a router carries would not show that two ports are on one segment.
            let on_link = |from: &Path, to: &Path| {
                let is_on_link =
                    |path: &Path| !is_routed(path) || !path.ends.any(|end| !end.gid.is_link_local());
                self.paths_between(&from.ends.local.port, &to.ends.remote.port).into_iter().find(is_on_link)
            };
            let dead = &wiring.dead[..wiring.dead.len().min(MOST_CROSSED)];
            let paths: Vec<_> =
                dead.iter().flat_map(|from| dead.iter().map(|to| on_link(from, to))).collect();
            wiring.reaches = self.passes(&paths)?.chunks(dead.len()).map(Vec::from).collect();
        }
        Ok(wiring)
    }

    /// The finding for a rail whose two ports have each other's names on the other host.
    pub(super) fn crossed_names(&mut self) -> Option<Finding> {
        let namesake = swapped::namesake(self.rail.as_ref()?, &self.rails)
            .filter(|_| self.probe_failure.is_none())?
            .clone();
        let path = self.paths_between(&self.path.ends.local.port, &namesake).into_iter().next();
        let passes = self.passes(&[path]).ok()?.contains(&true);
        Some(swapped::names(&self.path, passes))
    }
}
