//! Names the one host that a job's failures have in common, or nobody: a wrong name costs more than none.

use super::Suspect;
use super::cause::Rank;
use crate::explain::event::HostName;
use crate::explain::log::Log;
use std::collections::BTreeSet;

pub struct CommonFactor<'a> {
    pub host: &'a HostName,
    /// The first of the suspects that point at it.
    pub suspect: &'a Suspect<'a>,
    /// The hosts with which it failed, if that is why it is named.
    pub partners: BTreeSet<&'a HostName>,
}

/// `suspects` are those of the gravest severity, root cause first.
pub fn find<'a>(log: &Log, suspects: &'a [Suspect<'a>]) -> Option<CommonFactor<'a>> {
    if log.writers.len() < 2 || log.has_overflowed {
        return None;
    }
    let local: Vec<_> = suspects.iter().filter(|suspect| suspect.cause.is_local).collect();
    let Some(&first) = local.first() else { return at_one_end_of_every_pair(log, suspects) };
    let host = first.entry.host()?;
    let is_alone =
        local.iter().all(|other| other.entry.host() == Some(host) && !other.entry.event.hides_others);
    is_alone.then(|| CommonFactor { host, suspect: first, partners: BTreeSet::new() })
}

fn at_one_end_of_every_pair<'a>(log: &Log, suspects: &'a [Suspect<'a>]) -> Option<CommonFactor<'a>> {
    let failed: Vec<_> = suspects.iter().filter(|suspect| suspect.cause.rank != Rank::Echo).collect();
    let pairs: Vec<_> = failed.iter().filter(|suspect| suspect.entry.peer().is_some()).collect();
    let &&first = pairs.first().filter(|_| failed.iter().all(|one| !one.entry.event.hides_others))?;
    let factor = |host: &'a HostName| {
        pairs.iter().all(|pair| pair.entry.involves(host)).then_some(())?;
        let (mut partners, mut by_address) = (BTreeSet::new(), BTreeSet::new());
        for entry in pairs.iter().map(|pair| pair.entry) {
            let is_rail_address = entry.event.path.remote_gid.map(HostName::of_gid).as_ref() == entry.peer();
            match (entry.host(), entry.peer()) {
                (Some(reporter), _) if reporter != host => partners.insert(reporter),
                (_, Some(peer)) if peer == host => false,
                (_, Some(peer)) if log.is_host(peer) => partners.insert(peer),
                // One host has many RDMA addresses, and only one by which it is set up.
                (_, Some(peer)) => (by_address.is_empty() || !is_rail_address) && by_address.insert(peer),
                _ => false,
            };
        }
        // An address may be that of a host which is already counted by its name.
        let is_enough = partners.len().max(by_address.len()) >= 2;
        partners.extend(by_address);
        is_enough.then_some(CommonFactor { host, suspect: first, partners })
    };
    [first.entry.peer(), first.entry.host()].into_iter().flatten().find_map(factor)
}
