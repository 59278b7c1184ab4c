//! `mesh`'s findings for wrong data and failed adapters, which count the first time and need no retest.

use super::matrix::{PairResult, RailResults};
use super::{Member, folded};
use crate::diagnose::kinds::{ADAPTER_FAULT, DATA_CORRUPTION};
use crate::diagnose::wording::RESET_ADAPTER;
use crate::model::fleet::Culprit;
use crate::model::{Finding, FindingRecord, Kind, Side};
use std::collections::BTreeSet;

/// How many bad pairs must share a host before it is blamed. Two often share one by chance.
const PAIRS_AGAINST_A_HOST: usize = 3;

/// `already_reported(trial, id)` is true if a culprit's finding covers that error, so it is not listed twice.
pub(super) fn findings(
    members: &[Member],
    matrix: &RailResults,
    rail: Option<&str>,
    already_reported: impl Fn(usize, &str) -> bool,
) -> Vec<(Finding, Vec<Culprit>)> {
    let advice = [
        (
            &DATA_CORRUPTION,
            "delivered wrong data, and no device reported an error",
            "trust no RDMA traffic between them; run `rdmakit bw --verify` on each alone to see whether it \
             is a host's memory or adapter",
        ),
        (&ADAPTER_FAULT, "lost an adapter during a test", RESET_ADAPTER),
    ];
    let add_culprit = |(kind, what, fix): (&'static Kind, &str, &str)| {
        let unreported = matrix.causes.keys().filter(|&&index| !already_reported(index, kind.id));
        let occurrences: Vec<_> = unreported
            .filter_map(|&index| {
                Some((&matrix.trials[index], matrix.hard_error(index).filter(|cause| cause.id == kind.id)?))
            })
            .collect();
        let blamed = blamed(&occurrences);
        let hosts = folded(members, blamed.iter().flat_map(|&(host, peer)| peer.into_iter().chain([host])));
        let place = rail.map(|rail| format!(" on rail {rail}")).unwrap_or_default();
        let side = if blamed.iter().any(|(_, peer)| peer.is_some()) { Side::Path } else { Side::Remote };
        let quote = |(trial, cause): &(&PairResult, &FindingRecord)| {
            format!("{}: {}", trial.names(members), cause.summary)
        };
        let finding = kind
            .error(side, format!("RDMA with {hosts}{place} {what}"))
            .all_evidence(occurrences.iter().take(8).map(quote))
            .evidence(format!(
                "a later test that passes does not clear this; pairs that showed it: {}",
                occurrences.len()
            ))
            .fix(fix);
        let name = |member: u32| members[member as usize].name.to_string();
        let culprit = |&(host, peer): &(u32, Option<u32>)| Culprit {
            host: name(host),
            finding: kind.id.into(),
            scope: peer.map_or(if rail.is_some() { "port" } else { "host" }, |_| "pair").into(),
            peer: peer.map(name),
            direction: None,
            rail: rail.map(Into::into),
        };
        (!occurrences.is_empty()).then(|| (finding, blamed.iter().map(culprit).collect()))
    };
    advice.into_iter().filter_map(add_culprit).collect()
}

/// Whom to blame: a host where the cause or several pairs point at it, and otherwise the pair, as host and
/// peer.
fn blamed(occurrences: &[(&PairResult, &FindingRecord)]) -> BTreeSet<(u32, Option<u32>)> {
    let in_all = |host: &u32| occurrences.iter().all(|(trial, _)| trial.ends.contains(host));
    let common =
        occurrences.get(PAIRS_AGAINST_A_HOST - 1).and_then(|(trial, _)| trial.ends.into_iter().find(in_all));
    let blame = |(trial, cause): &(&PairResult, &FindingRecord)| {
        let [a, b] = trial.ends;
        trial.host_at_fault(cause).or(common).map_or((a.min(b), Some(a.max(b))), |host| (host, None))
    };
    occurrences.iter().map(blame).collect()
}
