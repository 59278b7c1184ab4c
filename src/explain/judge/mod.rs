//! From the events of a log to findings: which are causes, which only echo them, and who is to blame.

mod cause;
mod common_factor;
mod deaths;
mod fallback;
mod finding;
mod ports;
mod resolve;
mod wording;

use super::event::{Entry, Library, What, status};
use super::log::{Log, MOST_EVENTS};
use super::time::Time;
use crate::diagnose::kinds::{LOG_INCONCLUSIVE, TRANSFER_FAILED};
use crate::model::run::CommonFactor;
use crate::model::{Finding, Severity, Side};
use cause::{Cause, Rank};
use finding::Group;
use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};

const SWITCH_ON: &str = "run the job again with NCCL_DEBUG=INFO (or UCX_LOG_LEVEL=diag, FI_LOG_LEVEL=warn), \
                         and give `rdmakit explain` the output of every rank and each host's `dmesg`";

pub struct Explanation {
    /// Root cause first.
    pub findings: Vec<Finding>,
    pub common_factor: Option<CommonFactor>,
    pub lines: u64,
}

/// An event that says something against RDMA.
#[derive(Clone, Copy)]
struct Suspect<'a> {
    entry: &'a Entry,
    cause: Cause,
    severity: Severity,
}

pub fn judge(mut log: Log) -> Explanation {
    resolve::resolve(&mut log);
    let log = &log;
    let (mut suspects, deaths) = (failures(log), deaths::all(log));
    ports::mark_drift(log, &mut suspects);
    sort(&mut suspects);
    // Flushes spread from host to host, so they count only where nothing else has failed.
    let mut telling =
        suspects.iter().filter(|one| one.cause.rank < Rank::Echo || suspects[0].cause.rank == Rank::Echo);
    let are_echoes = telling.all(|failure| deaths.iter().any(|death| death.explains(failure)));
    let echoes = if are_echoes { std::mem::take(&mut suspects) } else { Vec::new() };
    suspects.extend(ports::lost_links(log, &suspects));
    suspects.extend(fallback::warnings(log));
    sort(&mut suspects);

    let may_be_echo = suspects.first().is_some_and(|first| deaths.iter().any(|d| d.may_explain(log, first)));
    let gravest = &suspects[..suspects.partition_point(|one| one.severity == suspects[0].severity)];
    let factor = common_factor::find(log, gravest).filter(|_| !may_be_echo);
    let finding = |group: &Group| {
        let is_about = |factor: &&common_factor::CommonFactor| std::ptr::eq(factor.suspect, group.members[0]);
        group.finding(log, factor.as_ref().filter(is_about))
    };
    let mut findings: Vec<_> = group(log, &suspects).iter().map(finding).collect();
    if may_be_echo {
        findings[0]
            .evidence
            .push("a process died before this (see not-rdma), and this may be its echo".into());
    }
    findings.extend(deaths::note(log, &deaths, &echoes));
    findings.extend(inconclusive(log, suspects.first(), !deaths.is_empty()));
    let common_factor = factor.map(|factor| CommonFactor {
        host: factor.host.to_string(),
        finding: factor.suspect.cause.kind.id.into(),
    });
    Explanation { findings, common_factor, lines: log.lines }
}

fn failures(log: &Log) -> Vec<Suspect<'_>> {
    let controllers = |what| -> HashSet<_> {
        let having = log.entries.iter().filter(|entry| entry.event.what == what);
        having.map(|entry| (entry.host(), &entry.event.path.controller)).collect()
    };
    let (removed, recovering) = (controllers(What::Disconnect), controllers(What::Echo));
    let is_shutdown = |entry: &Entry| {
        let controller = (entry.host(), &entry.event.path.controller);
        entry.event.what == What::Completion(Some(status::FLUSHED))
            && removed.contains(&controller)
            && !recovering.contains(&controller)
    };
    let suspect = |entry| Some(Suspect { entry, cause: cause::of(log, entry)?, severity: Severity::Error });
    log.entries.iter().filter(|entry| !is_shutdown(entry)).filter_map(suspect).collect()
}

/// By severity and rank; then by time, among those that all have one; then by position.
fn sort(suspects: &mut [Suspect]) {
    let untimed = suspects.iter().filter(|one| !matches!(one.entry.first.time, Some(Time::OfYear(_))));
    let untimed: BTreeSet<_> = untimed.map(|one| one.cause.rank).collect();
    let origin =
        suspects.iter().find_map(|one| one.entry.first.time.filter(|t| matches!(t, Time::OfYear(_))));
    suspects.sort_by_cached_key(|Suspect { entry, cause, severity }| {
        let seconds = entry.first.time.zip(origin).and_then(|(time, origin)| time.since(origin));
        let micros = seconds.filter(|_| !untimed.contains(&cause.rank)).map(|seconds| (seconds * 1e6) as i64);
        // A driver's dump says less than the library's line about the same completion.
        let is_dump =
            entry.event.library == Library::Other && matches!(entry.event.what, What::Completion(_));
        (Reverse(*severity), cause.rank, is_dump, micros, entry.first.file, entry.first.line)
    });
}

/// Gathers the sorted `suspects` by cause. A mere symptom goes with the first error on one of its hosts.
fn group<'a>(log: &Log, suspects: &'a [Suspect<'a>]) -> Vec<Group<'a>> {
    let (mut groups, mut by_host) = (Vec::<Group>::new(), HashMap::new());
    for suspect in suspects {
        let Suspect { entry, cause, severity } = suspect;
        let is_alike = |group: &Group| {
            let lead = group.members[0];
            (lead.cause.kind, lead.severity) == (cause.kind, *severity) && lead.cause.rank == cause.rank
        };
        let is_symptom = *severity == Severity::Error
            && (cause.rank == Rank::Echo || cause.rank > Rank::Direct && *cause.kind == TRANSFER_FAILED);
        let ends = [entry.peer(), entry.host()];
        let is_vague = cause.rank == Rank::Echo || !entry.peer().is_some_and(|peer| log.is_host(peer));
        let near = ends.iter().flatten().find_map(|host| by_host.get(host).copied());
        let earlier = near.or((is_vague && !groups.is_empty()).then_some(0)).filter(|_| is_symptom);
        let same_kind = groups.iter().position(|group| {
            (group.members[0].cause.kind, group.members[0].severity) == (cause.kind, *severity)
        });
        let index = match (earlier, same_kind) {
            (Some(index), _) if !is_alike(&groups[index]) => {
                groups[index].echoes.push(suspect);
                continue;
            }
            (_, Some(index)) => index,
            (_, None) => {
                groups.push(Group { members: Vec::new(), echoes: Vec::new() });
                groups.len() - 1
            }
        };
        groups[index].members.push(suspect);
        for host in ends.into_iter().flatten() {
            by_host.entry(host).or_insert(index);
        }
    }
    groups
}

/// Says what to switch on, if the log shows too little.
fn inconclusive(log: &Log, first: Option<&Suspect>, has_death: bool) -> Option<Finding> {
    let note = |summary: &str| LOG_INCONCLUSIVE.note(Side::Local, summary);
    let example = |what| log.entries.iter().find(|entry| entry.event.what == what);
    let has_error = first.is_some_and(|first| first.severity == Severity::Error);
    if log.has_overflowed {
        let summary =
            format!("the log has over {MOST_EVENTS} distinct errors, so no common factor was sought");
        Some(note(&summary).fix("give `rdmakit explain` the part of the log in which the trouble began"))
    } else if let Some(Suspect { entry, cause, .. }) = first.filter(|_| has_error) {
        let is_quiet = entry.event.library == Library::Nccl && !log.has_nccl_info;
        let summary = "the log does not show which host has which address, nor the job's settings";
        (is_quiet && !cause.is_local).then(|| note(summary).fix(SWITCH_ON))
    } else if has_death {
        None
    } else if let Some(echo) = example(What::Echo) {
        let summary =
            "the job timed out or lost a peer, but no line shows a failure of RDMA or another cause";
        Some(note(summary).evidence(wording::quote(log, echo)).fix(SWITCH_ON))
    } else if let Some(sockets) =
        example(What::SocketsChosen).filter(|_| first.is_none() && log.nodes.is_none())
    {
        let summary = "NCCL chose TCP, which is a fault only if the job has other hosts than this one";
        Some(
            note(summary)
                .evidence(wording::quote(log, sockets))
                .fix("give `rdmakit explain` all hosts' logs"),
        )
    } else if log.lines == 0 {
        Some(note("the log is empty, so it shows nothing about RDMA").fix(SWITCH_ON))
    } else {
        let summary = format!("none of the log's {} lines is from an RDMA library or driver", log.lines);
        (log.known_lines == 0).then(|| note(&summary).fix(SWITCH_ON))
    }
}
