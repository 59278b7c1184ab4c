//! The events of ports: whether a link was lost once or flaps, and whether that is why a job failed.

use super::Suspect;
use super::cause::{Cause, Rank};
use crate::diagnose::kinds::*;
use crate::diagnose::wording::CHECK_CABLING;
use crate::explain::event::{Entry, HostName, Place, What};
use crate::explain::log::Log;
use crate::model::Severity;
use crate::name::Name;
use std::collections::{HashMap, HashSet};

/// How long after a link has returned a transfer may still fail because of it.
const AFTERMATH_SECONDS: f64 = 900.0;
/// How far the clocks of two hosts, or the reports of one moment, may be apart.
const SKEW_SECONDS: f64 = 120.0;

fn port_of(entry: &Entry) -> (Option<&HostName>, Option<&Name>, Option<u8>) {
    let path = &entry.event.path;
    (entry.host(), path.device.as_ref().or(path.function.as_ref()), path.port)
}

/// Each link that was lost. It is an error if it can explain one of the `failures`.
pub fn lost_links<'a>(log: &'a Log, failures: &[Suspect<'a>]) -> Vec<Suspect<'a>> {
    let having = |what| log.entries.iter().filter(move |entry| entry.event.what == what);
    let last_up: HashMap<_, _> = having(What::LinkUp).map(|entry| (port_of(entry), entry.last)).collect();
    let (mut by_host, mut of_anyone) = (HashMap::<_, Vec<_>>::new(), Vec::new());
    for Suspect { entry, .. } in failures {
        // A peer that is known only by an address could be any host.
        let ends = entry.host().zip(entry.peer().filter(|peer| log.is_host(peer)));
        match ends {
            Some(ends) => {
                [ends.0, ends.1].into_iter().for_each(|host| by_host.entry(host).or_default().push(*entry))
            }
            None => of_anyone.push(*entry),
        }
    }
    let suspect = |entry: &'a Entry| {
        let up = last_up.get(&port_of(entry)).filter(|up| entry.first.is_before(**up) == Some(true));
        let returned = up.copied().filter(|&up| entry.last.is_before(up) == Some(true));
        let explains = |failure: &Entry| overlaps(entry.first, returned, failure);
        let is_cause = match entry.host() {
            Some(host) => by_host.get(host).into_iter().flatten().chain(&of_anyone).any(|one| explains(one)),
            None => failures.iter().any(|failure| explains(failure.entry)),
        };
        let (kind, happened) = match (returned, up.is_some() || entry.lines_of_process > 1) {
            (Some(_), _) => (&LINK_FLAP_ERRORS, "the link of PORT went down and came back"),
            (None, true) => (&LINK_FLAP_ERRORS, "the link of PORT flapped, and is down where the log ends"),
            (None, false) => (&PORT_DOWN, "the link of PORT went down"),
        };
        let cause = Cause::new(kind, happened, CHECK_CABLING);
        let severity = if is_cause { Severity::Error } else { Severity::Warning };
        Suspect { entry, cause: cause.local().rank(Rank::PortOrAdapter), severity }
    };
    having(What::LinkDown).map(suspect).collect()
}

/// False only if the time stamps show that `failure` was over before the link went, or began long after.
fn overlaps(lost: Place, returned: Option<Place>, failure: &Entry) -> bool {
    let was_over = lost.seconds_since(failure.last).is_some_and(|seconds| seconds > SKEW_SECONDS);
    let pause = returned.and_then(|returned| failure.first.seconds_since(returned));
    !was_over && pause.is_none_or(|seconds| seconds < AFTERMATH_SECONDS)
}

/// An empty slot on a host whose GID table has changed was not always empty.
pub fn mark_drift(log: &Log, failures: &mut [Suspect]) {
    let changes = log.entries.iter().filter(|entry| entry.event.what == What::GidChange);
    let changed: HashSet<_> = changes.map(Entry::host).collect();
    for Suspect { entry, cause, .. } in failures {
        if *cause.kind == GID_INDEX_EMPTY && cause.is_local && changed.contains(&entry.host()) {
            cause.kind = &GID_INDEX_DRIFT;
            cause.happened = "the GID table of PORT changed, and the slot that the job uses is now empty";
        }
    }
}
