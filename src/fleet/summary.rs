//! Turns the results of all rails into `mesh`'s record, its culprits and its findings, root cause first.

use super::blame::{self, Evidence};
use super::culprits::{self, Scope, Suspect, Symptom};
use super::matrix::{IncastResult, RailResults, WARN};
use super::{Member, MeshPlan, folded, hard_errors, survey};
use crate::diagnose;
use crate::diagnose::congestion::Incast;
use crate::diagnose::kinds::*;
use crate::diagnose::speed::LINK_FILLING_SIZE;
use crate::model::fleet::{Cell, Culprit, Fleet, HostRecord, ManyToOne, RailRecord, State};
use crate::model::{Finding, Severity, Side, Subject, Verdict};
use crate::units::figure;
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// In an incast, a sender starves if it gets less than this part of an equal share.
const LEAST_SHARE: f32 = 0.1;

struct Summary<'a> {
    members: &'a [Member],
    matrices: &'a [RailResults],
    present: Vec<bool>,
    fleet: Fleet,
    findings: Vec<Finding>,
}

/// The result of a run that was aborted for `why`, which is no host's fault. Only what was proven before is
/// reported.
pub(super) fn aborted(members: &[Member], matrices: Vec<RailResults>, why: Finding) -> (Fleet, Vec<Finding>) {
    let mut summary = Summary::new(members, &matrices);
    let _doubts = summary.suspects();
    matrices.iter().for_each(|matrix| summary.bad_flows(matrix));
    let Summary { mut fleet, mut findings, .. } = summary;
    findings.push(why);
    // With no host counted as present, pairs that failed unconfirmed are left out.
    fleet.pairs.cells = all_cells(matrices, &vec![false; members.len()]);
    (fleet, findings)
}

pub(super) fn of(
    members: &[Member],
    matrices: Vec<RailResults>,
    plan: &MeshPlan,
    stopped: bool,
) -> (Fleet, Vec<Finding>) {
    let Summary { mut fleet, mut findings, present, .. } = judge(members, &matrices, plan);
    fleet.pairs.cells = all_cells(matrices, &present);
    if stopped {
        findings.push(diagnose::connect::interrupted());
    } else if plan.many_to_one.is_some() && fleet.many_to_one.len() < fleet.rails.len() {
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

/// What a run that still goes on has found, without its pairs.
pub(super) fn so_far(members: &[Member], matrices: &[RailResults], plan: &MeshPlan) -> (Fleet, Vec<Finding>) {
    let Summary { fleet, findings, .. } = judge(members, matrices, plan);
    (fleet, findings)
}

/// Each rail's results are freed as they are taken, since they are most of a large run's memory.
fn all_cells(matrices: Vec<RailResults>, present: &[bool]) -> Vec<Cell> {
    let mut all = Vec::with_capacity(matrices.iter().map(|matrix| 2 * matrix.trials.len()).sum());
    for (rail, matrix) in (0..=u8::MAX).zip(matrices) {
        all.extend(
            (0..matrix.trials.len()).filter_map(|index| cells(&matrix, rail, index, present)).flatten(),
        );
    }
    all
}

/// The two directions of the trial at `index`. A test that broke as its host was dying has none, since it
/// says nothing about the path.
pub(super) fn cells(matrix: &RailResults, rail: u8, index: usize, present: &[bool]) -> Option<[Cell; 2]> {
    let (trial, hard_error) = (&matrix.trials[index], matrix.hard_error(index).is_some());
    let has_lost_host = trial.ends.iter().any(|&end| !present[end as usize]);
    if trial.is_broken() && !hard_error && trial.alone == 0 && has_lost_host {
        return None;
    }
    let results = if hard_error && !trial.is_broken() { Default::default() } else { trial.results };
    let flow_fault = matrix.flow_faults.get(&index);
    Some([0, 1].map(|sender| {
        let result = &results[sender];
        let has_bad_flows = flow_fault.is_some_and(|fault| fault.directions[sender].is_some());
        Cell {
            from: trial.ends[sender],
            to: trial.ends[1 - sender],
            rail,
            state: if has_bad_flows { State::SomeFlowsFail } else { result.state },
            verdict: match matrix.thresholds.grade(result) {
                _ if has_bad_flows => Verdict::Fail,
                None if result.unjudged => Verdict::Warn,
                None => Verdict::Pass,
                Some(Severity::Error) => Verdict::Fail,
                Some(_) => Verdict::Warn,
            },
            alone: trial.alone > 0,
            gbps: result.figure(),
            ceiling_gbps: result.ceiling_gbps,
        }
    }))
}

fn judge<'a>(members: &'a [Member], matrices: &'a [RailResults], plan: &MeshPlan) -> Summary<'a> {
    let mut summary = Summary::new(members, matrices);
    let doubts = summary.suspects();
    summary.findings.extend(doubts);
    for matrix in matrices {
        summary.missing_ports(matrix);
        summary.bad_flows(matrix);
        summary.whole_fleet(matrix);
        summary.cleared(matrix);
        summary.unjudged(matrix);
        matrix.incast.iter().for_each(|incast| summary.incast(matrix, incast));
        summary.findings.extend(survey::differences(members, matrix));
    }
    summary.absent();
    let findings = &mut summary.findings;
    findings.extend(plan.load.library.iter().flat_map(|&library| survey::library_settings(members, library)));
    findings.extend(survey::narrow_pcie(members, matrices));
    findings.extend(survey::unified_memory(members, matrices));
    findings.extend(survey::untested_ports(members, matrices, &plan.rails));
    if plan.load.size < LINK_FILLING_SIZE && matrices.iter().any(|matrix| !matrix.rail.software) {
        let summary = format!(
            "messages of {} bytes do not fill a link, so the figures are not held to their ceilings",
            plan.load.size
        );
        findings.push(TEST_TOO_LIGHT.note(Side::Local, summary).fix("leave out -s to test the links"));
    }
    summary
}

impl<'a> Summary<'a> {
    fn new(members: &'a [Member], matrices: &'a [RailResults]) -> Self {
        let present = members.iter().map(Member::has_valid_results).collect();
        let mut summary = Self { members, matrices, present, fleet: Fleet::default(), findings: Vec::new() };
        summary.record();
        summary
    }

    fn bad_flows(&mut self, matrix: &'a RailResults) {
        for (finding, culprits) in super::bad_flows::findings(self.members, matrix, self.rail_name(matrix)) {
            self.fleet.culprits.extend(culprits);
            self.findings.push(finding);
        }
    }

    fn name(&self, member: u32) -> String {
        self.members[member as usize].name.to_string()
    }

    fn rail_name(&self, matrix: &'a RailResults) -> Option<&'a str> {
        (self.matrices.len() > 1).then_some(&matrix.rail.name)
    }

    fn record(&mut self) {
        let (members, matrices, fleet) = (self.members, self.matrices, &mut self.fleet);
        for (index, member) in members.iter().enumerate() {
            let ports = matrices.iter().filter_map(|matrix| {
                Some((matrix.rail.name.clone(), survey::facts(members, matrix, index)?))
            });
            fleet.hosts.push(HostRecord {
                name: member.name.to_string(),
                lost: member.gone.is_some(),
                ports: ports.collect(),
            });
            fleet.pairs.hosts.push(member.name.to_string());
        }
        for matrix in matrices {
            let name = matrix.rail.name.clone();
            fleet.pairs.rails.push(name.clone());
            fleet.rails.push(RailRecord {
                name,
                median_gbps: matrix.thresholds.median,
                software: matrix.rail.software,
                traffic_class: matrix.traffic_class().filter(|&class| class != 0),
            });
        }
    }

    /// Reports figures that had no ceiling. The fleet's median cannot show that all of them are slow.
    fn unjudged(&mut self, matrix: &RailResults) {
        let pairs = matrix.trials.iter().filter(|trial| trial.results.iter().any(|result| result.unjudged));
        let hosts: BTreeSet<_> = pairs.clone().flat_map(|trial| trial.ends).collect();
        if !hosts.is_empty() {
            let summary = format!(
                "on rail {}, the speed of {} of {} pairs was compared only with the other pairs",
                matrix.rail.name,
                pairs.count(),
                matrix.trials.len()
            );
            let evidence = format!(
                "among {}, a port reports no rate, or one below the figure",
                folded(self.members, hosts)
            );
            let finding = SPEED_NOT_JUDGED.warning(Side::Path, summary).evidence(evidence);
            self.findings.push(finding.fix(diagnose::speed::GIVE_MINIMUM));
        }
    }

    fn add_culprit(&mut self, evidence: &Evidence<'_>, finding: Finding) {
        self.fleet.culprits.extend(evidence.culprit(&finding));
        self.findings.push(finding);
    }

    /// Reports the confirmed suspects, and returns the findings for the rest. One that is the same on every
    /// rail is one culprit, and not one for each port.
    fn suspects(&mut self) -> Vec<Finding> {
        let (mut proven, mut doubts) = (Vec::new(), Vec::new());
        for matrix in self.matrices {
            let (sure, unsure): (Vec<_>, Vec<_>) = culprits::find(matrix, &self.present)
                .into_iter()
                .partition(|suspect| suspect.is_proven(matrix));
            self.hard_error(matrix, &sure);
            proven.extend(sure.into_iter().map(|suspect| (matrix, suspect.fault_direction(matrix), suspect)));
            doubts.extend(self.unproven(matrix, &unsure));
        }
        let members = self.members;
        for (index, (matrix, fault_direction, suspect)) in proven.iter().enumerate() {
            let same = |(_, other_direction, other): &(_, _, Suspect)| {
                (&other.scope, other.symptom, other_direction)
                    == (&suspect.scope, suspect.symptom, fault_direction)
            };
            let alike = proven.iter().filter(|other| same(other));
            let evidence_by_rail: Vec<_> =
                alike.map(|(matrix, _, suspect)| Evidence { members, matrix, suspect, rail: None }).collect();
            if evidence_by_rail.len() < self.matrices.len() {
                let evidence = Evidence { members, matrix, suspect, rail: self.rail_name(matrix) };
                self.add_culprit(&evidence, evidence.finding());
            } else if let Some((evidence, finding)) = (proven.iter().position(same) == Some(index))
                .then(|| blame::worst(&evidence_by_rail))
                .flatten()
            {
                self.add_culprit(evidence, finding);
            }
        }
        // The first error sets the exit status, and an untested host must not hide another's dead link.
        self.findings.sort_by_key(|finding| finding.kind.outcome as u8);
        doubts
    }

    fn hard_error(&mut self, matrix: &'a RailResults, proven: &[Suspect]) {
        let mut reported = HashMap::new();
        for suspect in proven {
            let trials: Vec<_> =
                suspect.trials.iter().filter(|&&index| matrix.hard_error(index).is_some()).collect();
            if !trials.is_empty() {
                let id = Evidence { members: self.members, matrix, suspect, rail: None }.finding().kind.id;
                reported.extend(trials.into_iter().map(|&index| (index, id)));
            }
        }
        let already_reported =
            |index: usize, id: &str| reported.get(&index).is_some_and(|reported| *reported == id);
        for (finding, culprits) in
            hard_errors::findings(self.members, matrix, self.rail_name(matrix), already_reported)
        {
            self.fleet.culprits.extend(culprits);
            self.findings.push(finding);
        }
    }

    fn examples(&self, matrix: &RailResults, trials: impl Iterator<Item = usize>) -> String {
        let pair = |index: usize| matrix.trials[index].names(self.members);
        format!("such as {}", trials.take(5).map(pair).collect::<Vec<_>>().join(", "))
    }

    /// The finding for suspects that retests did not confirm. It names no culprit, but a pair that is broken
    /// or below `--min-gbps` fails the run.
    fn unproven(&self, matrix: &RailResults, suspects: &[Suspect]) -> Option<Finding> {
        let trials = || suspects.iter().flat_map(|suspect| suspect.trials.iter().copied());
        let mut results = trials().flat_map(|index| matrix.trials[index].results);
        let fails = suspects.iter().any(|suspect| suspect.symptom == Symptom::Broken)
            || results.any(|result| matrix.thresholds.missed_minimum(&result).is_some());
        let summary = format!(
            "{} on rail {} ran slowly or failed, with too few tests alone to blame anybody",
            crate::units::counted(trials().count(), "pair"),
            matrix.rail.name
        );
        let finding = SUSPECTS_UNCONFIRMED.at(
            if fails { Severity::Error } else { Severity::Warning },
            Side::Path,
            summary,
        );
        (!suspects.is_empty()).then(|| {
            finding
                .evidence(self.examples(matrix, trials()))
                .all_evidence(matrix.quote_causes(self.members, trials()))
                .fix("let it finish, or raise --retests")
        })
    }

    fn cleared(&mut self, matrix: &RailResults) {
        if matrix.cleared.is_empty() {
            return;
        }
        let trials = || matrix.cleared.iter().map(|&(index, _)| index);
        let broken = matrix.cleared.iter().any(|(_, before)| before.is_broken());
        let (severity, what) = match (broken, matrix.thresholds.all_low) {
            (true, _) => (Severity::Warning, "failed or ran slowly"),
            (_, true) => (Severity::Warning, "ran slowly, like most,"),
            _ => (Severity::Note, "ran slowly"),
        };
        let pairs = crate::units::counted(matrix.cleared.len(), "pair");
        let summary = format!("{pairs} on rail {} {what} beside others, and passed alone", matrix.rail.name);
        let gbps = |gbps: Option<f32>| {
            gbps.map_or("failed".into(), |gbps| format!("{} Gb/s", crate::units::figure(gbps.into())))
        };
        let figures = matrix.cleared.iter().take(5).map(|(index, before)| {
            let [together, alone] = [before, &matrix.trials[*index]].map(|trial| gbps(trial.lowest_gbps()));
            format!("{}: {together} beside others, {alone} alone", before.names(self.members))
        });
        self.findings.push(
            PASSES_ALONE
                .at(severity, Side::Path, summary)
                .all_evidence(figures)
                .all_evidence(matrix.quote_causes(self.members, trials()))
                .fix(
                    "pairs may share a link between switches, or processors, or the fault may come and go; \
                     --parallel 1 runs one at a time",
                ),
        );
    }

    /// Reports a rail on which nearly all figures are low, even alone. No host is blamed for that.
    fn whole_fleet(&mut self, matrix: &'a RailResults) {
        let thresholds = &matrix.thresholds;
        let low = |&index: &usize| {
            let trial = &matrix.trials[index];
            !trial.is_broken()
                && !trial.results.iter().any(|result| thresholds.stands_out(result))
                && trial.results.iter().any(|result| thresholds.grade(result).is_some())
        };
        let trials = (0..matrix.trials.len()).filter(|index| thresholds.all_low && low(index)).collect();
        let suspect = Suspect { scope: Scope::Everyone, symptom: Symptom::Slow, trials };
        if suspect.trials.iter().any(|&index| matrix.trials[index].alone > 0) {
            let evidence =
                Evidence { members: self.members, matrix, suspect: &suspect, rail: self.rail_name(matrix) };
            self.add_culprit(&evidence, evidence.finding());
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

    fn missing_ports(&mut self, matrix: &'a RailResults) {
        let counted = |&member: &u32| self.members[member as usize].host_ports.is_some();
        let (without, with): (Vec<_>, Vec<_>) = (0..self.members.len() as u32)
            .filter(counted)
            .partition(|&member| matrix.rail.picks[member as usize].is_none());
        let rail = &matrix.rail.name;
        if with.is_empty() && !without.is_empty() {
            let finding = NO_SUCH_DEVICE.error(Side::Both, format!("no host has an RDMA port on {rail}"));
            self.findings.push(finding.fix("`rdmakit devices` lists a host's ports and their addresses"));
        } else if !without.is_empty() {
            let finding = RAIL_MISSING.error(
                Side::Remote,
                format!("no port for rail {rail} on {}", folded(self.members, without.clone())),
            );
            self.blame_hosts(&without, self.rail_name(matrix), finding.fix("run `rdmakit doctor` there"));
        }
    }

    /// Reports the hosts that never joined or were lost. Those with the same reason share a finding.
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
            let is_their_fault = has_met && !diagnose::connect::is_about_setup(why);
            self.blame_hosts(
                if is_their_fault { &hosts } else { &[] },
                None,
                Finding { summary, ..why.clone() },
            );
        }
    }

    fn incast(&mut self, matrix: &RailResults, IncastResult { target, senders, elapsed }: &IncastResult) {
        let bits: f64 = senders.iter().map(|(_, outcome)| 8.0 * outcome.bytes as f64).sum();
        let (to, rail) = (self.name(*target), matrix.rail.name.clone());
        let total = (bits / 1e9 / elapsed.as_secs_f64().max(1e-3)) as f32;
        let starves =
            |figure: Option<f32>| figure.is_none_or(|gbps| gbps < LEAST_SHARE * total / senders.len() as f32);
        let victims: Vec<_> =
            senders.iter().filter(|(_, outcome)| starves(outcome.results[0].figure())).collect();
        // The total counts setting up and reporting as time, so only the senders' own rates can show a
        // collapse.
        let results = || senders.iter().map(|(_, outcome)| outcome.results[0]);
        let sum = total.max(results().filter_map(|result| result.figure()).sum());
        let ceiling = results().filter_map(|result| result.ceiling_gbps).reduce(f32::max);
        let alone = matrix.thresholds.expected(ceiling).filter(|&alone| sum < WARN * alone);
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
            let failed = victims.iter().any(|(_, outcome)| outcome.results[0].figure().is_none());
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
        let name = |member: u32| &self.members[member as usize].name;
        let counted: Vec<_> = senders
            .iter()
            .filter_map(|(sender, outcome)| Some((name(*sender), outcome.congestion?)))
            .collect();
        let judged =
            (!counted.is_empty()).then(|| Incast { receiver: name(*target), senders: counted }.judge());
        let (mechanisms, findings) = judged.map(|([pfc, ecn], findings)| ((pfc, ecn), findings)).unzip();
        let (pfc, ecn) = mechanisms.unzip();
        let subject = Subject { rail: Some(rail.clone()), ..Subject::default() };
        self.findings.extend(findings.into_iter().flatten().map(|finding| finding.about(subject.clone())));
        let senders = senders
            .iter()
            .map(|(sender, outcome)| (self.name(*sender), outcome.results[0].figure()))
            .collect();
        self.fleet.many_to_one.push(ManyToOne { to, rail, total_gbps: total, senders, pfc, ecn });
    }
}

/// The words of `why` without the host's name, addresses and numbers, so that two hosts' reasons can be
/// compared.
fn reason<'a>(why: &'a Finding, member: &Member) -> Vec<&'a str> {
    let lines = [&why.summary].into_iter().chain(&why.evidence);
    let words = lines.flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && !"._-".contains(c)));
    let is_general = |word: &&str| {
        !word.eq_ignore_ascii_case(member.name.as_str()) && !word.contains(|c: char| c.is_ascii_digit())
    };
    words.map(|word| word.trim_end_matches('.')).filter(|word| !word.is_empty()).filter(is_general).collect()
}
