//! Gathers the reports of several rails into one run: a record for each rail, and their findings together.

use super::{Ignored, Report, Style, judge, terminal};
use crate::diagnose::dead_path::ProbedPath;
use crate::diagnose::kinds::{HOST_BUSY, INTERRUPTED};
use crate::model::run::{CrossRailRecord, Fields, FlowRecord, RailRun, SuspectRecord};
use crate::model::{Finding, Outcome, Pair, Severity, Subject, Verdict, hostlist, rail_name};
use crate::path::HostView;
use crate::path::rails::Rail;

/// What a procedure reports about one of several rails. None of it is shown until all have ended.
pub struct RailReport {
    name: String,
    pub report: Report,
    /// The rail was measured again with no other running, and this is that second report.
    pub alone: bool,
}

impl RailReport {
    pub fn new(rail: &Rail) -> Self {
        let report = Report { quiet: true, ..Report::new("", Style::default()) };
        Self { name: rail.name(), report, alone: false }
    }

    pub fn findings(&self) -> &[Finding] {
        &self.report.findings
    }

    pub fn carried_data(&self) -> bool {
        !self.report.run.results.is_empty()
    }

    /// Drops the note about other work on the CPUs, where that work was the test of the other rails.
    pub fn forget_busy_host(&mut self) {
        self.report.findings.retain(|finding| *finding.kind != HOST_BUSY);
    }
}

impl Report {
    /// The record of the one rail that this report is about.
    fn rail_record(&self, name: String, style: Style, ignored: &Ignored) -> RailRun {
        let mut findings = self.findings.clone();
        // Whatever is ignored, a rail that carried nothing has not passed.
        let ignored = if self.run.results.is_empty() { &Ignored::default() } else { ignored };
        let (verdict, _) = judge(&mut findings, style, ignored);
        let cause =
            findings.first().filter(|first| first.severity > Severity::Note && !ignored.covers(first));
        let (flows_passed, flows_probed) = super::flows::passing(&self.run.flows).unzip();
        RailRun {
            name: Some(name),
            flows_probed,
            flows_passed,
            verdict: Some(verdict),
            finding: cause.map(|cause| cause.kind.id.into()),
            path: self.run.path.clone(),
            results: Some(self.run.results.clone()),
            ..RailRun::default()
        }
    }

    /// Records the one path that has been tested as the run's only rail.
    pub fn only_rail(&mut self) {
        let local = self.ends.as_ref().and_then(|ends| ends.local.device.as_ref().zip(ends.local.port));
        let record =
            local.map(|(device, port)| self.rail_record(rail_name(device, port), self.style, &self.ignored));
        self.run.rails.extend(record);
    }

    pub fn rails_start(&mut self, views: &Pair<HostView>, rails: &[Rail], at_once: usize) {
        self.show(|| terminal::rails::start(views.map(|view| &view.inventory.host), rails.len(), at_once));
    }

    pub fn rails(&mut self, rails: Vec<RailReport>) {
        let mut found = Vec::new();
        for RailReport { name, report, alone } in rails {
            let record = report.rail_record(name.clone(), self.style, &self.ignored);
            self.run.rails.push(RailRun { alone: alone.then_some(true), ..record });
            let rail = Some(name.clone());
            self.run
                .flows
                .extend(report.run.flows.into_iter().map(|flow| FlowRecord { rail: rail.clone(), ..flow }));
            for suspect in report.run.suspects.into_iter().flatten() {
                self.run
                    .suspects
                    .get_or_insert_default()
                    .push(SuspectRecord { rail: rail.clone(), ..suspect });
            }
            found.extend(report.findings.into_iter().map(|finding| (name.clone(), finding)));
        }
        let best = self
            .run
            .rails
            .iter()
            .rev()
            .max_by(|a, b| merit(a).partial_cmp(&merit(b)).unwrap_or(std::cmp::Ordering::Equal));
        if let Some(best) = best {
            (self.run.path, self.run.results) = (best.path.clone(), best.results.clone().unwrap_or_default());
        }
        self.findings.extend(merge(found));
        let table = terminal::rails::table(&self.run.rails);
        self.show(|| table);
    }

    pub fn cross_rail(&mut self, probed: &[ProbedPath]) {
        let record = |tried: &ProbedPath| {
            let Pair { local, remote } =
                tried.path.ends.map(|end| rail_name(&end.port.device, end.port.number));
            let verdict = if tried.passed() { Verdict::Pass } else { Verdict::Fail };
            CrossRailRecord {
                local: Some(local),
                remote: Some(remote),
                verdict: Some(verdict),
                unknown: Fields::new(),
            }
        };
        self.run.cross_rail = probed.iter().map(record).collect();
        let line = terminal::rails::across(&self.run.cross_rail);
        self.show(|| line);
    }
}

/// Higher for a better rail: by how much it measured, its verdict, and then its speed.
fn merit(rail: &RailRun) -> (bool, u8, f64, bool) {
    let results = rail.results.as_deref().unwrap_or_default();
    let verdict = rail.verdict.map_or(0, |verdict| Verdict::Fail as u8 - verdict as u8);
    let gbps = results.iter().filter_map(|result| result.gbps).reduce(f64::max);
    let speed = gbps.or_else(|| Some(-results.first()?.p50_us?)).unwrap_or(f64::MIN);
    (!results.is_empty(), verdict, speed, rail.path.is_some())
}

/// Joins the findings of several rails, each given with its rail's name. What concerns a whole host is said
/// once, and so is a note that several rails have.
fn merge(mut found: Vec<(String, Finding)>) -> Vec<Finding> {
    // The first error sets the exit status, and a broken rail counts for more than one that was not tested.
    let first_errors: Vec<_> = found.iter().filter(|(_, found)| found.severity == Severity::Error).collect();
    let is_broken = |rail: &String| {
        let first = first_errors.iter().find(|(name, _)| name == rail);
        first.is_some_and(|(_, first)| first.kind.outcome == Outcome::Broken)
    };
    let broken: Vec<_> = found.iter().map(|(rail, _)| rail.clone()).filter(is_broken).collect();
    found.sort_by_key(|(rail, _)| !broken.contains(rail));
    let mut merged: Vec<(Finding, Vec<String>)> = Vec::new();
    for (rail, mut finding) in found {
        if *finding.kind == INTERRUPTED || *finding.kind == crate::diagnose::kinds::PEER_LOST {
            finding.subject =
                finding.subject.map(|old| Subject { host: old.host, ..Subject::default() }.into());
        }
        let is_same = |known: &Finding| match (known.severity, finding.severity) {
            (Severity::Note, Severity::Note) => (known.kind, known.side) == (finding.kind, finding.side),
            _ if *finding.kind == INTERRUPTED => {
                (known.kind, known.severity) == (finding.kind, finding.severity)
            }
            _ => *known == finding,
        };
        match merged.iter_mut().find(|(known, rails)| is_same(known) && !rails.contains(&rail)) {
            Some((_, rails)) => rails.push(rail),
            None => merged.push((finding, vec![rail])),
        }
    }
    let finish = |(mut finding, rails): (Finding, Vec<String>)| {
        let subject = finding.subject.get_or_insert_default();
        if rails.len() == 1 || subject.device.is_some() {
            subject.rail.get_or_insert_with(|| rails[0].clone());
        }
        let others = hostlist::fold(rails[1..].iter().map(String::as_str));
        let is_of_ports = rails.len() > 1 && subject.device.is_some();
        finding.subject.take_if(|subject| **subject == Subject::default());
        finding.all_evidence(is_of_ports.then(|| format!("likewise on {others}")))
    };
    merged.into_iter().map(finish).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnose::kinds::{MEMLOCK_LIMIT, MTU_SMALL, PORT_DOWN, SERVER_LIMIT};
    use crate::model::Side;
    use crate::name::Name;

    #[test]
    fn each_rail_keeps_its_errors_and_what_they_share_is_said_once() {
        let on = |rail: &str, finding: Finding| {
            (rail.to_owned(), finding.about(Subject { device: Some(Name::new(rail)), ..Subject::default() }))
        };
        let of_host = |rail: &str| (rail.to_owned(), MEMLOCK_LIMIT.warning(Side::Local, "low"));
        let mut found = vec![on("r0", SERVER_LIMIT.error(Side::Remote, "")), of_host("r0"), of_host("r1")];
        found.extend(["r1", "r2"].map(|rail| on(rail, PORT_DOWN.error(Side::Remote, ""))));
        found.extend(["r3", "r4", "r5"].map(|rail| on(rail, MTU_SMALL.note(Side::Both, rail))));
        let mut merged = merge(found);
        assert_eq!(judge(&mut merged, Style::default(), &Ignored::default()).1, Some(Outcome::Broken));
        let ids: Vec<_> = merged.iter().map(|finding| finding.kind.id).collect();
        assert_eq!(ids, ["port-down", "port-down", "server-limit", "memlock-limit", "mtu-small"]);
        assert_eq!(merged[4].evidence, ["likewise on r[4-5]"]);
    }
}
