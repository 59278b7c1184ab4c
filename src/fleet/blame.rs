//! Words the finding against a suspect of `mesh` that retests have confirmed, and makes its culprit record.

use super::culprits::{FaultDirection, Scope, Suspect, Symptom};
use super::matrix::{PASS, PairResult, RailResults};
use super::message::{DirectionResult, Load, PairOutcome};
use super::{Member, folded};
use crate::diagnose::kinds::{
    self, BANDWIDTH_LOW, BELOW_MIN_GBPS, NO_SUCH_DEVICE, SLOWER_THAN_FLEET, TRANSFER_FAILED,
};
use crate::diagnose::remedy::{fix_for, setup_fix};
use crate::median::median;
use crate::model::fleet::Culprit;
use crate::model::gpu::GpuChoice;
use crate::model::{Finding, FindingRecord, Pair, Severity, Side, Subject};
use crate::units::figure;
use std::cmp::Reverse;

pub(super) struct Evidence<'a> {
    pub(super) members: &'a [Member],
    pub(super) matrix: &'a RailResults,
    pub(super) suspect: &'a Suspect,
    /// The rail to name. It is `None` if there is only one, or the fault is the same on all.
    pub(super) rail: Option<&'a str>,
}

/// Picks the rail on which a suspect does worst, and adds the other rails' findings as evidence.
pub(super) fn worst<'a, 'b>(evidence_by_rail: &'a [Evidence<'b>]) -> Option<(&'a Evidence<'b>, Finding)> {
    let judge = |evidence: &'a Evidence<'b>| {
        (evidence, evidence.finding(), evidence.typical().first().map_or(0.0, |result| result.gbps))
    };
    let mut judged: Vec<_> = evidence_by_rail.iter().map(judge).collect();
    let weight = |finding: &Finding| (Reverse(finding.severity), finding.kind.outcome as u8);
    judged.sort_by(|a, b| weight(&a.1).cmp(&weight(&b.1)).then(a.2.total_cmp(&b.2)));
    let (evidence, worst, _) = judged.first()?;
    let differ =
        judged.iter().any(|(_, other, _)| (other.kind, &other.summary) != (worst.kind, &worst.summary));
    let rails = judged.iter().filter(|_| differ).take(16).map(|(evidence, finding, _)| {
        format!("on rail {}, {}: {}", evidence.matrix.rail.name, finding.kind.id, finding.summary)
    });
    Some((evidence, worst.clone().all_evidence(rails)))
}

impl Evidence<'_> {
    fn name(&self, member: u32) -> &str {
        self.members[member as usize].name.as_str()
    }

    fn trials(&self) -> impl Iterator<Item = &PairResult> {
        self.suspect.trials.iter().map(|&index| &self.matrix.trials[index])
    }

    fn diagnosis(&self) -> Option<(&PairResult, &PairOutcome)> {
        self.suspect
            .trials
            .iter()
            .find_map(|&index| Some((&self.matrix.trials[index], self.matrix.diagnoses.get(&index)?)))
    }

    /// The root cause that a retest diagnosed, and the host at fault if it names one. A cause found on a
    /// suspect host's partner is skipped, since it cannot explain why the suspect fails with everybody.
    fn cause(&self) -> Option<(&FindingRecord, Option<u32>)> {
        let (trial, outcome) = self.diagnosis()?;
        // A failed test also reports the hosts' audits, whose warnings are not why it failed.
        let counts = |cause: &&FindingRecord| {
            self.suspect.symptom == Symptom::Slow || cause.severity == Severity::Error
        };
        let mut causes =
            outcome.causes.iter().filter(counts).map(|cause| (cause, trial.host_at_fault(cause)));
        causes.find(|&(_, at_fault)| match self.suspect.scope {
            Scope::Host(host) => at_fault.is_none_or(|at_fault| at_fault == host),
            _ => true,
        })
    }

    /// The culprit record for `finding`, or `None` if the whole fleet is at fault.
    pub(super) fn culprit(&self, finding: &Finding) -> Option<Culprit> {
        let one_host = if self.rail.is_some() { "port" } else { "host" };
        let mut fault_direction = self.suspect.fault_direction(self.matrix);
        let (host, peer, scope) = match &self.suspect.scope {
            Scope::Everyone => return None,
            Scope::Host(host) => (self.name(*host).into(), None, one_host),
            Scope::Groups(groups) => (
                folded(self.members, groups[0].clone()),
                Some(folded(self.members, groups[1..].concat())),
                "groups",
            ),
            // Two hosts have no third to tell them apart, but the diagnosis may.
            &Scope::Pair([a, b]) => {
                match self
                    .cause()
                    .and_then(|(_, host_at_fault)| host_at_fault)
                    .filter(|_| self.matrix.trials.len() == 1)
                {
                    Some(host) => {
                        fault_direction = None;
                        (self.name(host).into(), None, one_host)
                    }
                    None => (self.name(a).into(), Some(self.name(b).into()), "pair"),
                }
            }
        };
        let direction =
            fault_direction.map(|fault_direction| ["out", "in", "both"][fault_direction as usize].into());
        Some(Culprit {
            host,
            peer,
            scope: scope.into(),
            direction,
            rail: self.rail.map(Into::into),
            finding: finding.kind.id.into(),
        })
    }

    /// The start of the summary, such as "RDMA from a to 7 other hosts".
    fn traffic(&self) -> String {
        let (ours, theirs) = match &self.suspect.scope {
            Scope::Everyone => return "RDMA between all of the hosts".into(),
            Scope::Host(host) => {
                (self.name(*host).into(), format!("{} other hosts", self.suspect.trials.len()))
            }
            Scope::Pair([a, b]) => (self.name(*a).into(), self.name(*b).into()),
            Scope::Groups(groups) => {
                let others: Vec<_> =
                    groups[1..].iter().map(|group| folded(self.members, group.clone())).collect();
                (folded(self.members, groups[0].clone()), others.join(" and "))
            }
        };
        match self.suspect.fault_direction(self.matrix) {
            Some(FaultDirection::Out) => format!("RDMA from {ours} to {theirs}"),
            Some(FaultDirection::In) => format!("RDMA from {theirs} to {ours}"),
            _ => format!("RDMA between {ours} and {theirs}"),
        }
    }

    pub(super) fn finding(&self) -> Finding {
        let side = if matches!(self.suspect.scope, Scope::Host(_)) { Side::Remote } else { Side::Path };
        let subject = self.traffic() + &self.rail.map(|rail| format!(" on rail {rail}")).unwrap_or_default();
        let mut finding = match self.suspect.symptom {
            Symptom::Broken => TRANSFER_FAILED.error(side, format!("{subject} fails")),
            Symptom::Slow => self.slowness(side, &subject),
        };
        let alone: usize = self.trials().map(|trial| usize::from(trial.alone)).sum();
        let all = alone + self.trials().count();
        let verb = if matches!(self.suspect.symptom, Symptom::Broken) { "failed" } else { "was slow" };
        finding
            .evidence
            .push(format!("{verb} {all} of {all} times, {alone} of them with nothing else running"));
        match self.cause() {
            Some((cause, _)) => finding.kind = kinds::by_id(&cause.id).unwrap_or(finding.kind),
            None => finding
                .evidence
                .extend(self.matrix.quote_causes(self.members, self.suspect.trials.iter().copied())),
        }
        let subject = self.subject();
        let fix = match setup_fix(finding.kind.id) {
            Some(fix) => fix.into(),
            // The same command would only fail on the same name.
            None if *finding.kind == NO_SUCH_DEVICE => fix_for(finding.kind, &subject).unwrap_or_default(),
            None => fix_for(finding.kind, &subject).unwrap_or_else(|| self.where_to_look()) + &self.retest(),
        };
        finding.all_evidence(self.quoted_diagnosis()).about(subject).fix(fix)
    }

    /// The host at fault and its port on this rail, if the matrix or the diagnosis singles one out.
    fn subject(&self) -> Subject {
        let cause = self.cause();
        let host = match self.suspect.scope {
            Scope::Host(host) => Some(host),
            Scope::Pair(_) => cause.and_then(|(_, host_at_fault)| host_at_fault),
            Scope::Groups(_) | Scope::Everyone => None,
        };
        let port = host.and_then(|host| self.matrix.rail.port(self.members, host as usize));
        let diagnosed = cause
            .filter(|(_, host_at_fault)| host_at_fault.is_some())
            .and_then(|(cause, _)| cause.subject.as_ref());
        let of_gids = || port?.gids.iter().find_map(|slot| slot.netdev.clone());
        Subject {
            host: host.map(|host| self.members[host as usize].name.clone()),
            device: port.map(|port| port.device.clone()),
            port: port.map(|port| port.number),
            interface: diagnosed.and_then(|subject| subject.interface.clone()).or_else(of_gids),
            rail: Some(self.matrix.rail.name.clone()),
        }
    }

    /// The suspect's slow figures, each as its pair and the index of the sending end.
    fn slow_results(&self) -> impl Iterator<Item = (&PairResult, usize)> {
        let thresholds = &self.matrix.thresholds;
        let results = self.trials().flat_map(|trial| [(trial, 0), (trial, 1)]);
        results.filter(move |&(trial, sender)| {
            let result = &trial.results[sender];
            self.suspect.scope == Scope::Everyone && result.figure().and(thresholds.grade(result)).is_some()
                || thresholds.stands_out(result)
        })
    }

    /// The median result of each direction in which the suspect is slow, the worse direction first.
    fn typical(&self) -> Vec<DirectionResult> {
        let directions: &[_] = match self.suspect.fault_direction(self.matrix) {
            Some(FaultDirection::Out) => &[Some(true)],
            Some(FaultDirection::In) => &[Some(false)],
            Some(FaultDirection::Both) => &[Some(true), Some(false)],
            None => &[None],
        };
        let middle = |outwards: &Option<bool>| {
            let results = self
                .slow_results()
                .filter(|&(trial, sender)| self.suspect.end_in(trial).map(|end| end == sender) == *outwards);
            let results: Vec<_> = results.map(|(trial, sender)| trial.results[sender]).collect();
            let gbps = median(&mut results.iter().map(|result| result.gbps).collect::<Vec<_>>())?;
            results.into_iter().find(|result| result.gbps == gbps)
        };
        let mut results: Vec<_> = directions.iter().filter_map(middle).collect();
        let grade = |result: &DirectionResult| Reverse(self.matrix.thresholds.grade(result));
        results.sort_by(|a, b| grade(a).cmp(&grade(b)).then(a.gbps.total_cmp(&b.gbps)));
        results
    }

    /// A figure as text, with each threshold that it falls short of.
    fn measures(&self, result: &DirectionResult) -> String {
        let thresholds = &self.matrix.thresholds;
        let share = |what: &str, of: f32| {
            format!("{:.0}% of {what} of {}", (100.0 * result.gbps / of).floor(), figure(of.into()))
        };
        let measures = [
            Some(format!("{} Gb/s", figure(result.gbps.into()))),
            thresholds.relative(result).and(match thresholds.fastest {
                Some(fastest) => Some(share("the fast hosts' rate", fastest)),
                None => thresholds.median.map(|median| share("the fleet's median", median)),
            }),
            result.ceiling_gbps.map(|ceiling| share("the ceiling", ceiling)),
            thresholds.missed_minimum(result).map(|minimum| format!("below the {minimum} of --min-gbps")),
        ];
        measures.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    fn slowness(&self, side: Side, subject: &str) -> Finding {
        let (thresholds, typical) = (&self.matrix.thresholds, self.typical());
        let result = typical.first().copied().unwrap_or_default();
        let kind = match (result.slowness, thresholds.relative(&result)) {
            (Some(_), _) => &BANDWIDTH_LOW,
            (_, Some(_)) => &SLOWER_THAN_FLEET,
            _ => &BELOW_MIN_GBPS,
        };
        let mut severity = thresholds.grade(&result).unwrap_or(Severity::Warning);
        let mut summary = format!("{subject} reaches {}", self.measures(&result));
        if let Some(other) = typical.get(1).filter(|other| other.gbps * PASS > result.gbps) {
            summary += &format!("; the other direction reaches {} Gb/s", figure(other.gbps.into()));
        }
        // One figure from a round may be noise, but --min-gbps is a floor for every pair.
        let worse = self.slow_results().filter(|&(trial, sender)| {
            let result = &trial.results[sender];
            thresholds.grade(result) > Some(severity)
                && (trial.alone > 0 || thresholds.missed_minimum(result).is_some())
        });
        if let Some((trial, sender)) =
            worse.min_by(|a, b| a.0.results[a.1].gbps.total_cmp(&b.0.results[b.1].gbps))
        {
            let [from, to] = [sender, 1 - sender].map(|end| self.name(trial.ends[end]));
            summary += &format!("; from {from} to {to} only {}", self.measures(&trial.results[sender]));
            severity = Severity::Error;
        }
        kind.at(severity, side, summary)
    }

    /// The diagnosis that a pair's client made, as lines of evidence. Its fix is another host's text, so it
    /// is only quoted.
    fn quoted_diagnosis(&self) -> Vec<String> {
        let Some((trial, outcome)) = self.diagnosis() else { return Vec::new() };
        let ([client, server], cause) =
            (trial.ends.map(|end| self.name(end)), self.cause().map(|(cause, _)| cause));
        let mut lines = Vec::new();
        if let Some(cause) = cause {
            lines.push(format!("{client} with {server}: {}", cause.summary));
            lines.extend(cause.evidence.iter().take(8).cloned());
            let step = cause.fix.trim_start_matches("next: ");
            lines.extend((!step.is_empty()).then(|| format!("next, as {client} reports: {step}")));
        }
        let others = outcome
            .causes
            .iter()
            .chain(&outcome.remarks)
            .filter(|other| cause.is_none_or(|cause| cause.id != other.id));
        let others = others.filter(|other| other.severity > Severity::Note).take(4);
        lines.extend(
            others.map(|other| format!("{client} with {server} also shows {}: {}", other.id, other.summary)),
        );
        lines
    }

    /// The fix where no diagnosis has named a cause.
    fn where_to_look(&self) -> String {
        match &self.suspect.scope {
            Scope::Host(host) => format!(
                "take {} out of service, and look at its port, cable, switch port and filters",
                self.name(*host)
            ),
            Scope::Groups(_) => "look at the links, routes and filters between the groups' switches".into(),
            Scope::Pair(_) => "look at the route and the filters between these two".into(),
            Scope::Everyone => {
                "look at what all the hosts share: these options, their settings, and the switches".into()
            }
        }
    }

    /// The end of a fix: the `check` command that repeats one of the bad pairs.
    fn retest(&self) -> String {
        let example = self.diagnosis().map(|(trial, _)| trial).or(self.trials().next());
        let again = example.map(|trial| {
            // In `check` only the client makes requests, so it is the end whose sending was bad.
            let is_reversed = self.suspect.symptom.in_directions(self.matrix, trial) == [false, true];
            let ends = if is_reversed { [trial.ends[1], trial.ends[0]] } else { trial.ends };
            let (client, command) = pair_command(self.members, self.matrix, ends, "check");
            format!("; to test one pair again, on {client}: `{command}`")
        });
        again.unwrap_or_default()
    }
}

/// The client of the pair `ends`, and the line with which it runs `command` on the same ports and class.
pub(super) fn pair_command<'a>(
    members: &'a [Member],
    matrix: &RailResults,
    ends: [u32; 2],
    command: &str,
) -> (&'a str, String) {
    let [ours, theirs] = ends.map(|end| matrix.rail.picks[end as usize].clone().unwrap_or_default());
    let Load { mtu, traffic_class, service_level, library, gpus: [local, remote], .. } = matrix.load;
    // `paths` has no `--as`, and its probes use host memory.
    let is_check = command == "check";
    let traffic_class = traffic_class.or(matrix.traffic_class().filter(|_| library.is_some() && !is_check));
    let flags = [
        ours.device.map(|device| format!(" -d {device}")),
        ours.port.filter(|&port| port != 1).map(|port| format!(" -i {port}")),
        ours.gid_index.map(|index| format!(" -x {index}")),
        theirs.device.map(|device| format!(" --remote-device {device}")),
        theirs.gid_index.map(|index| format!(" --remote-gid-index {index}")),
        mtu.map(|mtu| format!(" -m {mtu}")),
        traffic_class.map(|class| format!(" --tclass {class}")),
        (service_level != 0).then(|| format!(" --sl {service_level}")),
        library.filter(|_| is_check).map(|library| format!(" --as {}", library.argument())),
        is_check.then(|| GpuChoice::arguments(Pair { local, remote })),
    ];
    // The command would read the rank in HOST:RANK as a port.
    let [client, server] = ends.map(|end| members[end as usize].name.as_str()).map(|name| {
        name.split_once(':').filter(|(_, rank)| !rank.contains(':')).map_or(name, |(host, _)| host)
    });
    (client, format!("rdmakit {command} {server} --ssh{}", flags.into_iter().flatten().collect::<String>()))
}
