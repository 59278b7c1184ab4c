//! `mesh`'s record and findings for pairs on which only some flows fail.
//!
//! Such a pair is still measured, on a good flow, and no host is blamed for it: a dead spine hits many pairs
//! by chance, which would make the hosts with the worst luck look like culprits.

use super::matrix::RailResults;
use super::{Member, folded};
use crate::diagnose::flows::{FlowState, OneWay, findings::source_ports};
use crate::diagnose::kinds::{LOSSY_FABRIC, PATH_MTU_BLACKHOLE, SOME_FLOWS_DROPPED};
use crate::model::fleet::Culprit;
use crate::model::{Finding, FindingRecord, Severity, Side, Subject};
use crate::units::counted;
use serde::{Deserialize, Serialize};

/// How many pairs a finding lists.
const EXAMPLES: usize = 6;

/// The flows of one direction of a pair that are worse than the rest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct BadFlows {
    /// That of the first bad flow of the gravest kind.
    pub(super) state: FlowState,
    pub(super) labels: Vec<u32>,
    pub(super) probed: usize,
    pub(super) ignores_labels: bool,
}

impl BadFlows {
    pub(super) fn of(way: &OneWay) -> Option<Self> {
        let states = [FlowState::Dead, FlowState::MtuLimited, FlowState::Lossy];
        let state = states.into_iter().find(|&state| way.bad().any(|flow| flow.state == state))?;
        let labels = way.bad().filter(|flow| flow.state == state).map(|flow| flow.label).collect();
        let bad = Self { state, labels, probed: way.flows.len(), ignores_labels: way.ignores_labels };
        (state != FlowState::Lossy || !way.loses_evenly).then_some(bad)
    }
}

/// A pair that has bad flows.
pub(super) struct FlowFault {
    /// By the end that sends, the client first.
    pub(super) directions: [Option<BadFlows>; 2],
    /// What the pair's client found when it probed and traced the same flows again, with nothing else
    /// running.
    pub(super) retest: Option<Vec<FindingRecord>>,
}

/// A finding for each way in which flows of the rail fail, and the pairs that a retest confirmed as culprits.
pub(super) fn findings(
    members: &[Member],
    matrix: &RailResults,
    rail: Option<&str>,
) -> Vec<(Finding, Vec<Culprit>)> {
    let name = |member: u32| members[member as usize].name.as_str();
    let kinds = [
        (FlowState::Dead, &SOME_FLOWS_DROPPED, "never arrive"),
        (FlowState::MtuLimited, &PATH_MTU_BLACKHOLE, "drop full packets"),
        (FlowState::Lossy, &LOSSY_FABRIC, "lose packets"),
    ];
    let finding = |(state, kind, what): (FlowState, &'static crate::model::Kind, &str)| {
        let is_hit = |bad: &Option<BadFlows>| bad.as_ref().is_some_and(|bad| bad.state == state);
        let pairs = matrix.flow_faults.iter().filter(|(_, fault)| fault.directions.iter().any(is_hit));
        let mut pairs: Vec<_> = pairs.map(|(&index, fault)| (matrix.trials[index].ends, fault)).collect();
        pairs.sort_by_key(|(_, fault)| fault.retest.is_none());
        let &(example, _) = pairs.first()?;
        let place = rail.map(|rail| format!(" on rail {rail}")).unwrap_or_default();
        let summary = format!(
            "some flows {what} in {} of {}{place}: one of several parallel paths is at fault",
            pairs.len(),
            counted(matrix.trials.len(), "pair")
        );
        // The other pairs' load can cause loss, so that counts in full only once it has shown alone.
        let is_sure = state != FlowState::Lossy || pairs[0].1.retest.is_some();
        let mut finding =
            kind.at(if is_sure { Severity::Error } else { Severity::Warning }, Side::Path, summary);
        let mut culprits = Vec::new();
        for (ends, fault) in pairs.iter().take(EXAMPLES) {
            for (sender, bad) in fault.directions.iter().enumerate().filter(|(_, bad)| is_hit(bad)) {
                let Some(BadFlows { labels, probed, ignores_labels, .. }) = bad else { continue };
                let ports = if *ignores_labels {
                    "the adapter ignores flow labels".into()
                } else {
                    source_ports(labels.iter().copied())
                };
                let again = if fault.retest.is_some() { ", and again alone" } else { "" };
                finding.evidence.push(format!(
                    "from {} to {}, {} of {probed} flows{again}: {ports}",
                    name(ends[sender]),
                    name(ends[1 - sender]),
                    labels.len()
                ));
            }
            let Some(retest) = &fault.retest else { continue };
            let traced = retest.iter().filter(|cause| cause.id == kind.id).take(2);
            finding
                .evidence
                .extend(traced.map(|cause| format!("{} traced them: {}", name(ends[0]), cause.summary)));
            let direction = match fault.directions.each_ref().map(is_hit) {
                [true, true] => "both",
                [true, false] => "out",
                _ => "in",
            };
            culprits.push(Culprit {
                host: name(ends[0]).into(),
                peer: Some(name(ends[1]).into()),
                scope: "pair".into(),
                direction: Some(direction.into()),
                rail: rail.map(Into::into),
                finding: kind.id.into(),
            });
        }
        let shared = example
            .into_iter()
            .filter(|host| pairs.len() >= 3 && pairs.iter().all(|(ends, _)| ends.contains(host)));
        finding.evidence.extend(shared.map(|host| {
            format!(
                "all these pairs include {}, so look first at its bond and its leaf's uplinks",
                folded(members, [host])
            )
        }));
        let (client, command) = super::blame::pair_command(members, matrix, example, "paths");
        let finding = finding.about(Subject { rail: Some(matrix.rail.name.clone()), ..Subject::default() });
        Some((
            finding.fix(format!("next: on {client}, `{command}` names the switch that these flows share")),
            culprits,
        ))
    };
    kinds.into_iter().filter_map(finding).collect()
}
