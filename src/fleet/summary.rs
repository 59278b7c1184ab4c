//! From the sheets of all rails to the record and the findings, root cause first.

use super::blame::{self, Evidence};
use super::culprits::{self, Scope, Suspect, Symptom};
use super::matrix::{IncastResult, RailResults, WARN};
use super::{Member, MeshPlan, folded, hard_errors, survey};
use crate::diagnose;
use crate::diagnose::kinds::*;
use crate::diagnose::speed::LINK_FILLING_SIZE;
use crate::model::fleet::{Cell, Culprit, Fleet, HostRecord, ManyToOne, RailRecord};
use crate::model::{Finding, Severity, Side, Subject, Verdict};
use crate::units::figure;
use std::collections::{BTreeMap, HashMap};

/// Of an equal share, the least that each of many senders must get.
const LEAST_SHARE: f32 = 0.1;

struct Summary<'a> {
    members: &'a [Member],
    sheets: &'a [RailResults],
    present: Vec<bool>,
    fleet: Fleet,
    findings: Vec<Finding>,
}

pub(super) fn of(
    members: &[Member],
    sheets: &[RailResults],
    plan: &MeshPlan,
    stopped: bool,
) -> (Fleet, Vec<Finding>) {
    let present = members.iter().map(|member| member.gone.is_none()).collect();
    let mut summary = Summary { members, sheets, present, fleet: Fleet::default(), findings: Vec::new() };
    summary.record();
    summary.suspects();
    for sheet in sheets {
        summary.missing_ports(sheet);
        summary.whole_fleet(sheet);
        summary.cleared(sheet);
        sheet.convergence.iter().for_each(|convergence| summary.convergence(sheet, convergence));
        summary.findings.extend(survey::differences(members, sheet));
    }
    summary.absent();
    let Summary { fleet, mut findings, .. } = summary;
    findings.extend(survey::narrow_pcie(members, sheets));
    findings.extend(survey::untested_ports(members, sheets, &plan.rails));
    if plan.load.size < LINK_FILLING_SIZE && sheets.iter().any(|sheet| !sheet.rail.software) {
        let summary = format!(
            "messages of {} bytes do not fill a link, so the figures are not held to their ceilings",
            plan.load.size
        );
        findings.push(TEST_TOO_LIGHT.note(Side::Local, summary).fix("leave out -s to test the links"));
    }
    if stopped {
        findings.push(diagnose::connect::interrupted());
    } else if plan.many_to_one.is_some() && fleet.many_to_one.len() < sheets.len() {
        let summary =
            "the many-to-one load was left out where its receiver, or every sender, was missing or at fault";
        findings.push(
            HOST_MISSING
                .warning(Side::Remote, summary)
                .fix("deal with the other findings, or name another receiver"),
        );
    }
    (fleet, findings)
}

impl<'a> Summary<'a> {
    fn name(&self, member: u32) -> String {
        self.members[member as usize].name.to_string()
    }

    fn rail_name(&self, sheet: &'a RailResults) -> Option<&'a str> {
        (self.sheets.len() > 1).then_some(&sheet.rail.name)
    }

    fn record(&mut self) {
        let (members, sheets, fleet) = (self.members, self.sheets, &mut self.fleet);
        for (index, member) in members.iter().enumerate() {
            let ports = sheets
                .iter()
                .filter_map(|sheet| Some((sheet.rail.name.clone(), survey::facts(members, sheet, index)?)));
            fleet.hosts.push(HostRecord {
                name: member.name.to_string(),
                lost: member.gone.is_some(),
                ports: ports.collect(),
            });
            fleet.pairs.hosts.push(member.name.to_string());
        }
        for (rail, sheet) in (0..=u8::MAX).zip(sheets) {
            let name = sheet.rail.name.clone();
            fleet.pairs.rails.push(name.clone());
            fleet.rails.push(RailRecord {
                name,
                median_gbps: sheet.yardstick.median,
                software: sheet.rail.software,
            });
            fleet.pairs.cells.reserve_exact(2 * sheet.trials.len());
            for (index, trial) in sheet.trials.iter().enumerate() {
                let grave = sheet.grave(index).is_some();
                // A test that broke as its host was dying says nothing about the path.
                if trial.is_broken()
                    && !grave
                    && trial.alone == 0
                    && trial.ends.iter().any(|&end| !self.present[end as usize])
                {
                    continue;
                }
                let legs = if grave && !trial.is_broken() { Default::default() } else { trial.legs };
                fleet.pairs.cells.extend(legs.iter().enumerate().map(|(sender, leg)| Cell {
                    from: trial.ends[sender],
                    to: trial.ends[1 - sender],
                    rail,
                    state: leg.state,
                    verdict: match sheet.yardstick.grade(leg) {
                        None => Verdict::Pass,
                        Some(Severity::Error) => Verdict::Fail,
                        Some(_) => Verdict::Warn,
                    },
                    alone: trial.alone > 0,
                    gbps: leg.figure(),
                    ceiling_gbps: leg.ceiling_gbps,
                }));
            }
        }
    }

    fn accuse(&mut self, case: &Evidence<'_>, finding: Finding) {
        self.fleet.culprits.extend(case.culprit(&finding));
        self.findings.push(finding);
    }

    /// The same suspect on every rail is one culprit, and not one for each port.
    fn suspects(&mut self) {
        let (mut proven, mut doubts) = (Vec::new(), Vec::new());
        for sheet in self.sheets {
            let (sure, unsure): (Vec<_>, Vec<_>) = culprits::find(sheet, &self.present)
                .into_iter()
                .partition(|suspect| suspect.is_proven(sheet));
            self.grave(sheet, &sure);
            proven.extend(sure.into_iter().map(|suspect| (sheet, suspect.way(sheet), suspect)));
            doubts.extend(self.unproven(sheet, &unsure));
        }
        let members = self.members;
        for (index, (sheet, way, suspect)) in proven.iter().enumerate() {
            let same = |(_, other_way, other): &(_, _, Suspect)| {
                (&other.who, other.trouble, other_way) == (&suspect.who, suspect.trouble, way)
            };
            let alike = proven.iter().filter(|other| same(other));
            let cases: Vec<_> =
                alike.map(|(sheet, _, suspect)| Evidence { members, sheet, suspect, rail: None }).collect();
            if cases.len() < self.sheets.len() {
                let case = Evidence { members, sheet, suspect, rail: self.rail_name(sheet) };
                self.accuse(&case, case.finding());
            } else if let Some((case, finding)) =
                (proven.iter().position(same) == Some(index)).then(|| blame::worst(&cases)).flatten()
            {
                self.accuse(case, finding);
            }
        }
        // The first error sets the exit status, and an untested host must not hide another's dead link.
        self.findings.sort_by_key(|finding| finding.kind.outcome as u8);
        self.findings.extend(doubts);
    }

    fn grave(&mut self, sheet: &'a RailResults, proven: &[Suspect]) {
        let mut told = HashMap::new();
        for suspect in proven {
            let trials: Vec<_> =
                suspect.trials.iter().filter(|&&index| sheet.grave(index).is_some()).collect();
            if !trials.is_empty() {
                let id = Evidence { members: self.members, sheet, suspect, rail: None }.finding().kind.id;
                told.extend(trials.into_iter().map(|&index| (index, id)));
            }
        }
        let is_told = |index: usize, id: &str| told.get(&index).is_some_and(|told| *told == id);
        for (finding, culprits) in hard_errors::findings(self.members, sheet, self.rail_name(sheet), is_told)
        {
            self.fleet.culprits.extend(culprits);
            self.findings.push(finding);
        }
    }

    fn examples(&self, sheet: &RailResults, trials: impl Iterator<Item = usize>) -> String {
        let pair = |index: usize| sheet.trials[index].names(self.members);
        format!("such as {}", trials.take(5).map(pair).collect::<Vec<_>>().join(", "))
    }

    /// A pair that does not work at all fails the run, proven or not; it only names nobody.
    fn unproven(&self, sheet: &RailResults, suspects: &[Suspect]) -> Option<Finding> {
        let broken = suspects.iter().any(|suspect| suspect.trouble == Symptom::Broken);
        let trials = || suspects.iter().flat_map(|suspect| suspect.trials.iter().copied());
        let summary = format!(
            "{} pairs on rail {} were slow or failed, and were not tested alone often enough to blame \
             anybody",
            trials().count(),
            sheet.rail.name
        );
        let finding = SUSPECTS_UNCONFIRMED.at(
            if broken { Severity::Error } else { Severity::Warning },
            Side::Path,
            summary,
        );
        (!suspects.is_empty()).then(|| {
            finding
                .evidence(self.examples(sheet, trials()))
                .all_evidence(sheet.quote_causes(self.members, trials()))
                .fix("let it finish, or raise --retests")
        })
    }

    fn cleared(&mut self, sheet: &RailResults) {
        if sheet.cleared.is_empty() {
            return;
        }
        let trials = || sheet.cleared.iter().map(|&(index, _)| index);
        let broken = sheet.cleared.iter().any(|&(_, broken)| broken);
        let (severity, what) = match (broken, sheet.yardstick.all_low) {
            (true, _) => (Severity::Warning, "failed or were slow"),
            (_, true) => (Severity::Warning, "were slow, like most,"),
            _ => (Severity::Note, "were slow"),
        };
        let summary = format!(
            "{} pairs on rail {} {what} in their round, and passed alone",
            sheet.cleared.len(),
            sheet.rail.name
        );
        self.findings.push(
            PASSES_ALONE
                .at(severity, Side::Path, summary)
                .evidence(self.examples(sheet, trials()))
                .all_evidence(sheet.quote_causes(self.members, trials()))
                .fix(
                    "pairs may share a link between switches, or processors, or the fault may come and go; \
                     --parallel 1 runs one at a time",
                ),
        );
    }

    /// Where nearly all figures are low, and stayed so alone, no host is to blame.
    fn whole_fleet(&mut self, sheet: &'a RailResults) {
        let yardstick = &sheet.yardstick;
        let low = |&index: &usize| {
            let trial = &sheet.trials[index];
            !trial.is_broken()
                && !trial.legs.iter().any(|leg| yardstick.stands_out(leg))
                && trial.legs.iter().any(|leg| yardstick.grade(leg).is_some())
        };
        let trials = (0..sheet.trials.len()).filter(|index| yardstick.all_low && low(index)).collect();
        let suspect = Suspect { who: Scope::Everyone, trouble: Symptom::Slow, trials };
        if suspect.trials.iter().any(|&index| sheet.trials[index].alone > 0) {
            let case =
                Evidence { members: self.members, sheet, suspect: &suspect, rail: self.rail_name(sheet) };
            self.accuse(&case, case.finding());
        }
    }

    fn blame_hosts(&mut self, hosts: &[u32], rail: Option<&str>, finding: Finding) {
        let host = (hosts.len() == 1).then(|| self.members[hosts[0] as usize].name.clone());
        let finding = finding.about(Subject { host, rail: rail.map(Into::into), ..Subject::default() });
        for &host in hosts {
            let (scope, rail) = (if rail.is_some() { "port" } else { "host" }.into(), rail.map(Into::into));
            self.fleet.culprits.push(Culprit {
                host: self.name(host),
                finding: finding.kind.id.into(),
                scope,
                rail,
                ..Culprit::default()
            });
        }
        self.findings.push(finding);
    }

    fn missing_ports(&mut self, sheet: &'a RailResults) {
        let counted = |&member: &u32| self.members[member as usize].census.is_some();
        let (without, with): (Vec<_>, Vec<_>) = (0..self.members.len() as u32)
            .filter(counted)
            .partition(|&member| sheet.rail.picks[member as usize].is_none());
        let rail = &sheet.rail.name;
        if with.is_empty() && !without.is_empty() {
            let finding = NO_SUCH_DEVICE.error(Side::Both, format!("no host has an RDMA port on {rail}"));
            self.findings.push(finding.fix("`rdmakit devices` lists a host's ports and their addresses"));
        } else if !without.is_empty() {
            let finding = RAIL_MISSING.error(
                Side::Remote,
                format!("no port for rail {rail} on {}", folded(self.members, without.clone())),
            );
            self.blame_hosts(&without, self.rail_name(sheet), finding.fix("run `rdmakit doctor` there"));
        }
    }

    /// Hosts that are gone for the same reason share a finding.
    fn absent(&mut self) {
        let mut alike = BTreeMap::new();
        for (index, member) in (0..).zip(self.members) {
            if let Some(why) = member.gone.as_ref().filter(|why| *why.kind != INTERRUPTED) {
                alike
                    .entry((why.kind.id, reason(why, member)))
                    .or_insert((why, Vec::<u32>::new()))
                    .1
                    .push(index);
            }
        }
        // Unless two hosts have met, the fault is more likely in how the run was started.
        let has_met = self.members.iter().filter(|member| member.joined).count() >= 2;
        for (why, hosts) in alike.into_values() {
            let summary = format!("{}: {}", folded(self.members, hosts.clone()), why.summary);
            self.blame_hosts(if has_met { &hosts } else { &[] }, None, Finding { summary, ..why.clone() });
        }
    }

    fn convergence(&mut self, sheet: &RailResults, IncastResult { target, senders, elapsed }: &IncastResult) {
        let bits: f64 = senders.iter().map(|(_, outcome)| 8.0 * outcome.bytes as f64).sum();
        let (to, rail) = (self.name(*target), sheet.rail.name.clone());
        let total = (bits / 1e9 / elapsed.as_secs_f64().max(1e-3)) as f32;
        let starves =
            |figure: Option<f32>| figure.is_none_or(|gbps| gbps < LEAST_SHARE * total / senders.len() as f32);
        let victims: Vec<_> =
            senders.iter().filter(|(_, outcome)| starves(outcome.legs[0].figure())).collect();
        // The total counts setting up and reporting as time, so only the senders' own rates can show a
        // collapse.
        let legs = || senders.iter().map(|(_, outcome)| outcome.legs[0]);
        let sum = total.max(legs().filter_map(|leg| leg.figure()).sum());
        let ceiling = legs().filter_map(|leg| leg.ceiling_gbps).reduce(f32::max);
        let alone = sheet.yardstick.expected(ceiling).filter(|&alone| sum < WARN * alone);
        let symptoms = [
            alone.map(|alone| {
                format!(
                    "together they deliver {} Gb/s, where one pair alone reaches {}",
                    figure(sum.into()),
                    figure(alone.into())
                )
            }),
            (!victims.is_empty()).then(|| {
                format!(
                    "failed, or got under a tenth of an equal share: {}",
                    folded(self.members, victims.iter().map(|(sender, _)| *sender))
                )
            }),
            victims
                .iter()
                .find_map(|(_, outcome)| outcome.causes.first())
                .map(|cause| format!("{}: {}", cause.id, cause.summary)),
        ];
        if symptoms.iter().any(Option::is_some) {
            let failed = victims.iter().any(|(_, outcome)| outcome.legs[0].figure().is_none());
            let summary = format!("{} senders at once do badly towards {to} on rail {rail}", senders.len());
            self.findings.push(
                INCAST_COLLAPSE
                    .at(if failed { Severity::Error } else { Severity::Warning }, Side::Path, summary)
                    .all_evidence(symptoms.into_iter().flatten())
                    .fix(format!(
                        "look for drops on the switch port of {to}, and at flow and congestion control for \
                         this traffic class"
                    )),
            );
        }
        let senders =
            senders.iter().map(|(sender, outcome)| (self.name(*sender), outcome.legs[0].figure())).collect();
        self.fleet.many_to_one.push(ManyToOne { to, rail, total_gbps: total, senders });
    }
}

/// The words of a finding, less the host's name and the addresses and numbers that differ with it.
fn reason<'a>(why: &'a Finding, member: &Member) -> Vec<&'a str> {
    let lines = [&why.summary].into_iter().chain(&why.evidence);
    let words = lines.flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && !"._-".contains(c)));
    let is_general = |word: &&str| {
        !word.eq_ignore_ascii_case(member.name.as_str()) && !word.contains(|c: char| c.is_ascii_digit())
    };
    words.map(|word| word.trim_end_matches('.')).filter(|word| !word.is_empty()).filter(is_general).collect()
}
