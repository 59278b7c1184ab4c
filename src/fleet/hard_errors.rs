//! Wrong bytes and failed adapters, which need no second test to count.

use super::matrix::{PairResult, RailResults};
use super::{Member, folded};
use crate::diagnose::kinds::{ADAPTER_FAULT, DATA_CORRUPTION};
use crate::model::fleet::Culprit;
use crate::model::{Finding, FindingRecord, Kind, Side};
use std::collections::BTreeSet;

/// Two pairs often share a host by chance.
const PAIRS_AGAINST_A_HOST: usize = 3;

/// `is_told` is for a trial and an id that a proven suspect's finding has already.
pub(super) fn findings(
    members: &[Member],
    sheet: &RailResults,
    rail: Option<&str>,
    is_told: impl Fn(usize, &str) -> bool,
) -> Vec<(Finding, Vec<Culprit>)> {
    let advice = [
        (
            &DATA_CORRUPTION,
            "delivered wrong data, and no device reported an error",
            "trust no RDMA traffic between them; run `rdmakit bw --verify` on each alone to see whether it \
             is a host's memory or adapter",
        ),
        (
            &ADAPTER_FAULT,
            "lost an adapter during a test",
            "read the driver's messages in `dmesg` there; if nobody unloaded it, power-cycle the host and \
             update the firmware",
        ),
    ];
    let accuse = |(kind, what, fix): (&'static Kind, &str, &str)| {
        let untold = sheet.causes.keys().filter(|&&index| !is_told(index, kind.id));
        let cases: Vec<_> = untold
            .filter_map(|&index| {
                Some((&sheet.trials[index], sheet.grave(index).filter(|cause| cause.id == kind.id)?))
            })
            .collect();
        let blamed = blamed(&cases);
        let hosts = folded(members, blamed.iter().flat_map(|&(host, peer)| peer.into_iter().chain([host])));
        let place = rail.map(|rail| format!(" on rail {rail}")).unwrap_or_default();
        let side = if blamed.iter().any(|(_, peer)| peer.is_some()) { Side::Path } else { Side::Remote };
        let quote = |(trial, cause): &(&PairResult, &FindingRecord)| {
            format!("{}: {}", trial.names(members), cause.summary)
        };
        let finding = kind
            .error(side, format!("RDMA with {hosts}{place} {what}"))
            .all_evidence(cases.iter().take(8).map(quote))
            .evidence(format!(
                "a later test that passes does not clear this; pairs that showed it: {}",
                cases.len()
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
        (!cases.is_empty()).then(|| (finding, blamed.iter().map(culprit).collect()))
    };
    advice.into_iter().filter_map(accuse).collect()
}

/// Hosts where the causes or several pairs point at them, and otherwise the pairs.
fn blamed(cases: &[(&PairResult, &FindingRecord)]) -> BTreeSet<(u32, Option<u32>)> {
    let in_all = |host: &u32| cases.iter().all(|(trial, _)| trial.ends.contains(host));
    let common =
        cases.get(PAIRS_AGAINST_A_HOST - 1).and_then(|(trial, _)| trial.ends.into_iter().find(in_all));
    let blame = |(trial, cause): &(&PairResult, &FindingRecord)| {
        let [a, b] = trial.ends;
        trial.seat(cause).or(common).map_or((a.min(b), Some(a.max(b))), |host| (host, None))
    };
    cases.iter().map(blame).collect()
}
