//! A proven suspect as a culprit and its finding.

use super::culprits::{FaultDirection, Scope, Suspect, Symptom};
use super::matrix::{PASS, PairResult, RailResults};
use super::message::{DirectionResult, Load, PairOutcome};
use super::{Member, folded};
use crate::diagnose::kinds::{BANDWIDTH_LOW, BELOW_MIN_GBPS, SLOWER_THAN_FLEET, TRANSFER_FAILED};
use crate::diagnose::setup_fix;
use crate::median::median;
use crate::model::fleet::Culprit;
use crate::model::{Finding, FindingRecord, Severity, Side};
use crate::units::figure;
use std::cmp::Reverse;

pub(super) struct Evidence<'a> {
    pub(super) members: &'a [Member],
    pub(super) sheet: &'a RailResults,
    pub(super) suspect: &'a Suspect,
    /// Named only where there are several, and this is not the same on all.
    pub(super) rail: Option<&'a str>,
}

/// Of one suspect's cases on all rails, the one that speaks for them.
pub(super) fn worst<'a, 'b>(cases: &'a [Evidence<'b>]) -> Option<(&'a Evidence<'b>, Finding)> {
    let judge =
        |case: &'a Evidence<'b>| (case, case.finding(), case.typical().first().map_or(0.0, |leg| leg.gbps));
    let mut judged: Vec<_> = cases.iter().map(judge).collect();
    let weight = |finding: &Finding| (Reverse(finding.severity), finding.kind.outcome as u8);
    judged.sort_by(|a, b| weight(&a.1).cmp(&weight(&b.1)).then(a.2.total_cmp(&b.2)));
    let (case, worst, _) = judged.first()?;
    let differ =
        judged.iter().any(|(_, other, _)| (other.kind, &other.summary) != (worst.kind, &worst.summary));
    let rails = judged.iter().filter(|_| differ).take(16).map(|(case, finding, _)| {
        format!("on rail {}, {}: {}", case.sheet.rail.name, finding.kind.id, finding.summary)
    });
    Some((case, worst.clone().all_evidence(rails)))
}

impl Evidence<'_> {
    fn name(&self, member: u32) -> &str {
        self.members[member as usize].name.as_str()
    }

    fn trials(&self) -> impl Iterator<Item = &PairResult> {
        self.suspect.trials.iter().map(|&index| &self.sheet.trials[index])
    }

    fn diagnosis(&self) -> Option<(&PairResult, &PairOutcome)> {
        self.suspect
            .trials
            .iter()
            .find_map(|&index| Some((&self.sheet.trials[index], self.sheet.diagnoses.get(&index)?)))
    }

    /// The diagnosis's root cause, with the host that it lies in, if it lies in one. A cause in a host's
    /// healthy partner is not why that host is bad with everybody.
    fn cause(&self) -> Option<(&FindingRecord, Option<u32>)> {
        let (trial, outcome) = self.diagnosis()?;
        // A failure comes with the hosts' audits, whose warnings did not stop anything.
        let counts = |cause: &&FindingRecord| {
            self.suspect.trouble == Symptom::Slow || cause.severity == Severity::Error
        };
        let mut causes = outcome.causes.iter().filter(counts).map(|cause| (cause, trial.seat(cause)));
        causes.find(
            |&(_, seat)| !matches!((&self.suspect.who, seat), (Scope::Host(host), Some(seat)) if *host != seat),
        )
    }

    /// Nobody, where the whole fleet is at fault.
    pub(super) fn culprit(&self, finding: &Finding) -> Option<Culprit> {
        let one_host = if self.rail.is_some() { "port" } else { "host" };
        let mut way = self.suspect.way(self.sheet);
        let (host, peer, scope) = match &self.suspect.who {
            Scope::Everyone => return None,
            Scope::Host(host) => (self.name(*host).into(), None, one_host),
            Scope::Groups(groups) => (
                folded(self.members, groups[0].clone()),
                Some(folded(self.members, groups[1..].concat())),
                "groups",
            ),
            // Two hosts have no third to tell them apart, but the diagnosis may.
            &Scope::Pair([a, b]) => {
                match self.cause().and_then(|(_, seat)| seat).filter(|_| self.sheet.trials.len() == 1) {
                    Some(host) => {
                        way = None;
                        (self.name(host).into(), None, one_host)
                    }
                    None => (self.name(a).into(), Some(self.name(b).into()), "pair"),
                }
            }
        };
        let direction = way.map(|way| ["out", "in", "both"][way as usize].into());
        Some(Culprit {
            host,
            peer,
            scope: scope.into(),
            direction,
            rail: self.rail.map(Into::into),
            finding: finding.kind.id.into(),
        })
    }

    /// What is wrong, up to the verb: "traffic from a to its partners".
    fn subject(&self) -> String {
        let (ours, theirs) = match &self.suspect.who {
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
        match self.suspect.way(self.sheet) {
            Some(FaultDirection::Out) => format!("RDMA from {ours} to {theirs}"),
            Some(FaultDirection::In) => format!("RDMA from {theirs} to {ours}"),
            _ => format!("RDMA between {ours} and {theirs}"),
        }
    }

    pub(super) fn finding(&self) -> Finding {
        let side = if matches!(self.suspect.who, Scope::Host(_)) { Side::Remote } else { Side::Path };
        let subject = self.subject() + &self.rail.map(|rail| format!(" on rail {rail}")).unwrap_or_default();
        let mut finding = match self.suspect.trouble {
            Symptom::Broken => TRANSFER_FAILED.error(side, format!("{subject} fails")),
            Symptom::Slow => self.slowness(side, &subject),
        };
        let alone: usize = self.trials().map(|trial| usize::from(trial.alone)).sum();
        finding.evidence.push(format!("{alone} more tests with nothing else running gave the same"));
        match self.cause() {
            Some((cause, _)) => finding.kind = cause.kind(),
            None => finding
                .evidence
                .extend(self.sheet.quote_causes(self.members, self.suspect.trials.iter().copied())),
        }
        let fix = setup_fix(finding.kind.id).map_or_else(|| self.fix(), Into::into);
        finding.all_evidence(self.testimony()).fix(fix)
    }

    /// The figures that speak against it, as their trials and senders.
    fn low_legs(&self) -> impl Iterator<Item = (&PairResult, usize)> {
        let yardstick = &self.sheet.yardstick;
        let legs = self.trials().flat_map(|trial| [(trial, 0), (trial, 1)]);
        legs.filter(move |&(trial, sender)| {
            let leg = &trial.legs[sender];
            self.suspect.who == Scope::Everyone && leg.figure().and(yardstick.grade(leg)).is_some()
                || yardstick.stands_out(leg)
        })
    }

    /// The median leg of each direction that is slow, the worse first.
    fn typical(&self) -> Vec<DirectionResult> {
        let directions: &[_] = match self.suspect.way(self.sheet) {
            Some(FaultDirection::Out) => &[Some(true)],
            Some(FaultDirection::In) => &[Some(false)],
            Some(FaultDirection::Both) => &[Some(true), Some(false)],
            None => &[None],
        };
        let middle = |outwards: &Option<bool>| {
            let legs = self
                .low_legs()
                .filter(|&(trial, sender)| self.suspect.end_in(trial).map(|end| end == sender) == *outwards);
            let legs: Vec<_> = legs.map(|(trial, sender)| trial.legs[sender]).collect();
            let gbps = median(&mut legs.iter().map(|leg| leg.gbps).collect::<Vec<_>>())?;
            legs.into_iter().find(|leg| leg.gbps == gbps)
        };
        let mut legs: Vec<_> = directions.iter().filter_map(middle).collect();
        let grade = |leg: &DirectionResult| Reverse(self.sheet.yardstick.grade(leg));
        legs.sort_by(|a, b| grade(a).cmp(&grade(b)).then(a.gbps.total_cmp(&b.gbps)));
        legs
    }

    /// A figure, and what it falls short of.
    fn measures(&self, leg: &DirectionResult) -> String {
        let yardstick = &self.sheet.yardstick;
        let share = |what: &str, of: f32| {
            format!("{:.0}% of {what} of {}", (100.0 * leg.gbps / of).floor(), figure(of.into()))
        };
        let measures = [
            Some(format!("{} Gb/s", figure(leg.gbps.into()))),
            yardstick.relative(leg).and(yardstick.median).map(|median| share("the fleet's median", median)),
            leg.ceiling_gbps.map(|ceiling| share("the ceiling", ceiling)),
            yardstick.missed_minimum(leg).map(|minimum| format!("below the {minimum} of --min-gbps")),
        ];
        measures.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    fn slowness(&self, side: Side, subject: &str) -> Finding {
        let (yardstick, typical) = (&self.sheet.yardstick, self.typical());
        let leg = typical.first().copied().unwrap_or_default();
        let kind = match (leg.slowness, yardstick.relative(&leg)) {
            (Some(_), _) => &BANDWIDTH_LOW,
            (_, Some(_)) => &SLOWER_THAN_FLEET,
            _ => &BELOW_MIN_GBPS,
        };
        let mut severity = yardstick.grade(&leg).unwrap_or(Severity::Warning);
        let mut summary = format!("{subject} reaches {}", self.measures(&leg));
        if let Some(other) = typical.get(1).filter(|other| other.gbps * PASS > leg.gbps) {
            summary += &format!("; the other direction reaches {} Gb/s", figure(other.gbps.into()));
        }
        // One figure from a round may be noise, but --min-gbps is a floor for every pair.
        let worse = self.low_legs().filter(|&(trial, sender)| {
            let leg = &trial.legs[sender];
            yardstick.grade(leg) > Some(severity)
                && (trial.alone > 0 || yardstick.missed_minimum(leg).is_some())
        });
        if let Some((trial, sender)) = worse.min_by(|a, b| a.0.legs[a.1].gbps.total_cmp(&b.0.legs[b.1].gbps))
        {
            let [from, to] = [sender, 1 - sender].map(|end| self.name(trial.ends[end]));
            summary += &format!("; from {from} to {to} only {}", self.measures(&trial.legs[sender]));
            severity = Severity::Error;
        }
        kind.at(severity, side, summary)
    }

    /// What the pair's client made of it. Its advice is another host's text, so it is quoted and is not the
    /// fix.
    fn testimony(&self) -> Vec<String> {
        let Some((trial, outcome)) = self.diagnosis() else { return Vec::new() };
        let ([client, server], cause) =
            (trial.ends.map(|end| self.name(end)), self.cause().map(|(cause, _)| cause));
        let mut lines = Vec::new();
        if let Some(cause) = cause {
            lines.push(format!("{client} with {server}: {}", cause.summary));
            lines.extend(cause.evidence.iter().take(8).cloned());
            lines.extend((!cause.fix.is_empty()).then(|| format!("{client} advises: {}", cause.fix)));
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

    fn fix(&self) -> String {
        let first = match &self.suspect.who {
            Scope::Host(host) => format!(
                "take {} out of service, and look at its port, cable, switch port and filters",
                self.name(*host)
            ),
            Scope::Groups(_) => "look at the links, routes and filters between the groups' switches".into(),
            Scope::Pair(_) => "look at the route and the filters between these two".into(),
            Scope::Everyone => {
                "look at what all the hosts share: these options, their settings, and the switches".into()
            }
        };
        let example = self.diagnosis().map(|(trial, _)| trial).or(self.trials().next());
        let again = example.map(|trial| {
            let [ours, theirs] =
                trial.ends.map(|end| self.sheet.rail.picks[end as usize].clone().unwrap_or_default());
            let Load { mtu, traffic_class, service_level, .. } = self.sheet.load;
            let flags = [
                ours.device.map(|device| format!(" -d {device}")),
                ours.port.filter(|&port| port != 1).map(|port| format!(" -i {port}")),
                ours.gid_index.map(|index| format!(" -x {index}")),
                theirs.device.map(|device| format!(" --remote-device {device}")),
                theirs.gid_index.map(|index| format!(" --remote-gid-index {index}")),
                mtu.map(|mtu| format!(" -m {mtu}")),
                (traffic_class != 0).then(|| format!(" --tclass {traffic_class}")),
                (service_level != 0).then(|| format!(" --sl {service_level}")),
            ];
            // To `check`, the rank in HOST:RANK would be a port.
            let [client, server] = trial.ends.map(|end| self.name(end)).map(|name| {
                name.split_once(':').filter(|(_, rank)| !rank.contains(':')).map_or(name, |(host, _)| host)
            });
            format!(
                "; to test one pair again, on {client}: `rdmakit check {server} --ssh{}`",
                flags.into_iter().flatten().collect::<String>()
            )
        });
        first + &again.unwrap_or_default()
    }
}
