//! Processes that died of something other than RDMA, and the RDMA errors that only echo that.

use super::Suspect;
use super::cause::Rank;
use super::wording::{list, quote};
use crate::diagnose::kinds::NOT_RDMA;
use crate::explain::event::{Entry, Library, Place, What, status};
use crate::explain::log::Log;
use crate::model::{Finding, Side, Subject};
use crate::name::Name;

/// A peer notices a death within its time-outs. What fails later than this has another cause.
const LONGEST_ECHO_SECONDS: f64 = 3600.0;
/// Far more than die of one cause before the rest is killed.
const MOST_DEATHS: usize = 256;

pub struct Death<'a> {
    entry: &'a Entry,
    /// When the launcher saw the process end. The last words of Python carry no time.
    noticed: Option<Place>,
}

pub fn all(log: &Log) -> Vec<Death<'_>> {
    let death = |entry| {
        let follows = |notice: &&Entry| {
            notice.event.what == What::Exit
                && notice.first.time.is_some()
                && notice.host() == Entry::host(entry)
        };
        let notice = log.entries.iter().find(follows).filter(|_| entry.host().is_some());
        Death { entry, noticed: notice.map(|notice| notice.first) }
    };
    let deaths =
        log.entries.iter().filter(|entry| matches!(entry.event.what, What::OutOfMemory | What::Crash));
    deaths.take(MOST_DEATHS).map(death).collect()
}

impl Death<'_> {
    /// Whether every line of `failure` comes soon after this death. `None` if the log does not show it.
    fn precedes(&self, failure: &Entry) -> Option<bool> {
        let since_noticed = |place: Place| place.seconds_since(self.noticed?);
        let is_late = |place: Place| {
            place.seconds_since(self.entry.last).or(since_noticed(place)) > Some(LONGEST_ECHO_SECONDS)
        };
        if is_late(failure.first) || is_late(failure.last) {
            return Some(false);
        }
        let is_timed = failure.first.seconds_since(self.entry.first).is_some();
        let follows_notice = !is_timed && since_noticed(failure.first) >= Some(0.0);
        follows_notice.then_some(true).or(self.entry.first.is_before(failure.first))
    }

    /// A failure of RDMA can crash a process, but does not use up its memory.
    fn cannot_be_an_effect(&self) -> bool {
        self.entry.event.what == What::OutOfMemory
    }

    /// Whether `failure` is what the peers of a dead process see, and points at this one's host.
    pub fn explains(&self, failure: &Suspect) -> bool {
        use status::{REMOTE_ACCESS, REMOTE_OPERATION, RETRY_EXCEEDED, RNR_RETRY_EXCEEDED};
        let (host, entry) = (self.entry.host(), failure.entry);
        let points_here = match entry.event.what {
            What::Completion(Some(
                RETRY_EXCEEDED | REMOTE_ACCESS | REMOTE_OPERATION | RNR_RETRY_EXCEEDED,
            ))
            | What::CmRejected => host.is_some() && entry.peer() == host,
            _ if failure.cause.rank == Rank::Echo => {
                entry.peer().is_none() || host.is_some_and(|host| entry.involves(host))
            }
            _ => false,
        };
        // The kernel's log goes back before the job, so a death in it may be another job's.
        let is_of_job = self.entry.event.library != Library::Kernel;
        points_here && self.precedes(entry).unwrap_or(is_of_job && self.cannot_be_an_effect())
    }

    /// Whether `failure` could be an echo of this death, although the log does not show it.
    pub fn may_explain(&self, log: &Log, failure: &Suspect) -> bool {
        let peer = failure.entry.peer().filter(|peer| log.is_host(peer));
        let is_elsewhere = peer.zip(self.entry.host()).is_some_and(|(peer, host)| peer != host);
        let may_precede = self.precedes(failure.entry).unwrap_or(self.cannot_be_an_effect());
        failure.cause.rank >= Rank::Unanswered && !is_elsewhere && may_precede
    }
}

/// `echoes` are the RDMA errors that the deaths explain.
pub fn note(log: &Log, deaths: &[Death], echoes: &[Suspect]) -> Option<Finding> {
    let is_cause = |death: &&Death| echoes.iter().take(1).any(|echo| death.explains(echo));
    let first = deaths.iter().find(is_cause).or(deaths.first())?.entry;
    let how = if first.event.what == What::OutOfMemory { "ran out of memory" } else { "crashed" };
    let on = first.host().map(|host| format!(" on {host}")).unwrap_or_default();
    let after = if echoes.is_empty() { "" } else { ", and the RDMA errors that follow are its echoes" };
    let hosts =
        list(deaths.iter().filter_map(|death| death.entry.host()).filter(|&h| Some(h) != first.host()));
    let finding = NOT_RDMA
        .note(Side::Local, format!("a process{on} {how}{after}"))
        .evidence(quote(log, first))
        .all_evidence(hosts.map(|hosts| format!("processes also died on {hosts}")))
        .all_evidence(echoes.iter().take(2).map(|echo| format!("echo: {}", quote(log, echo.entry))));
    Some(
        finding
            .about(Subject { host: first.host().map(|host| Name::new(host.as_str())), ..Subject::default() }),
    )
}
