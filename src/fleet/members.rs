//! Turns the logins or ranks that joined, or failed to, into the hosts of a fleet: one member for each
//! machine.

use super::Member;
use super::wire::Join;
use crate::diagnose::kinds::{SAME_MACHINE, UNSUPPORTED, WRONG_KEY};
use crate::model::{Finding, Side, hostlist};
use crate::name::Name;
use crate::peer::{Capabilities, LinkId};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

/// One login over ssh, one server, or one rank of a launcher.
pub(super) struct JoinAttempt {
    pub(super) name: Name,
    pub(super) joined: Result<(LinkId, Join), Finding>,
}

pub(super) struct JoinedHost {
    pub(super) link: LinkId,
    pub(super) address: Option<IpAddr>,
    /// False for the agents beside the coordinator, which it hears even when its network is down.
    pub(super) remote: bool,
}

#[derive(Default)]
pub(super) struct Hosts {
    pub(super) members: Vec<(Member, Option<JoinedHost>)>,
    pub(super) one_machine: bool,
    pub(super) warnings: Vec<Finding>,
}

/// A host's first rank speaks for it, as its ranks would only compete for its ports. If there is only one
/// machine, each rank stands for a host, which is a way to try `mesh` out.
pub(super) fn of(mut attempts: Vec<JoinAttempt>, our_machine: &str) -> Hosts {
    let mut hosts = Hosts::default();
    for attempt in &mut attempts {
        let Ok((_, join)) = &attempt.joined else { continue };
        if !join.capabilities.includes(&Capabilities::for_mesh()) {
            attempt.joined = Err(another_version());
        }
    }
    let mut names_by_machine: BTreeMap<String, BTreeSet<Name>> = BTreeMap::new();
    let (mut joined_ranks, mut all_ranks) = (0, 0);
    for JoinAttempt { name, joined } in &attempts {
        let Ok((_, join)) = joined else { continue };
        names_by_machine.entry(join.machine.clone()).or_default().insert(name.clone());
        (joined_ranks, all_ranks) = (joined_ranks + 1, join.size);
    }
    hosts.one_machine = names_by_machine.len() == 1;
    // If most ranks are missing, those on the one machine are rank 0's neighbours, and not hosts that met.
    let only_neighbours = hosts.one_machine && 2 * joined_ranks <= all_ranks;

    let (mut machines_seen, mut listed) = (BTreeSet::new(), BTreeSet::new());
    let mut kept = Vec::new();
    for JoinAttempt { name, joined } in attempts {
        let is_new_name = listed.insert(name.clone());
        match joined {
            Ok((_, join)) if !hosts.one_machine && !machines_seen.insert(join.machine.clone()) => {
                kept.extend(is_new_name.then_some((name, None)));
            }
            Err(_) if !is_new_name => {}
            joined => kept.push((name, Some(joined))),
        }
    }
    let mut uses_of_name: HashMap<Name, usize> = HashMap::new();
    kept.iter().for_each(|(name, _)| *uses_of_name.entry(name.clone()).or_default() += 1);
    for (name, joined) in kept {
        let mut member = Member::new(name);
        let mut host = None;
        match joined {
            None => member.is_alias = true,
            Some(Err(why)) => member.gone = Some(why),
            Some(Ok((link, join))) => {
                if uses_of_name[&member.name] > 1 {
                    member.name = Name::new(&format!("{}:{}", member.name, join.rank));
                }
                let is_rank_0 = join.rank == 0 && join.size > 0;
                member.joined = is_rank_0 || !only_neighbours;
                let remote = if hosts.one_machine { !is_rank_0 } else { join.machine != our_machine };
                host = Some(JoinedHost { link, address: join.address, remote });
            }
        }
        hosts.members.push((member, host));
    }
    hosts.warnings = names_by_machine.values().filter(|names| names.len() > 1).map(same_machine).collect();
    hosts
}

pub(super) fn another_version() -> Finding {
    UNSUPPORTED
        .error(Side::Remote, "rdmakit there is another version, which cannot take part in this `mesh`")
        .fix("upgrade rdmakit so that all hosts and the coordinator run one version, or use --ssh --copy")
}

pub(super) fn open_server() -> Finding {
    WRONG_KEY
        .error(
            Side::Remote,
            "the server was started with --open, and only one with a key takes part in `mesh`",
        )
        .fix("start `rdmakit serve` there with the key, or use --ssh")
}

fn same_machine(names: &BTreeSet<Name>) -> Finding {
    // A folded list would hide the very names that the reader has to compare.
    let listed = match names.len() {
        ..=4 => names.iter().map(Name::as_str).collect::<Vec<_>>().join(" and "),
        _ => hostlist::fold(names.iter().map(Name::as_str)),
    };
    SAME_MACHINE
        .warning(Side::Remote, format!("{listed} lead to one machine, so no network was tested between them"))
        .fix(
            "if they are meant to be different hosts, correct the list, DNS or ~/.ssh/config; if not, list \
             one",
        )
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    /// Each rank is a name and a machine.
    fn join(size: u32, ranks: &[(&str, &str)], capabilities: Capabilities) -> (Vec<Member>, Vec<Finding>) {
        let attempt = |(rank, &(name, machine)): (u32, &(&str, &str))| {
            let join = json!({
                "rank": rank, "size": size, "job": "", "name": name, "machine": machine, "address": null,
                "capabilities": capabilities,
            });
            JoinAttempt { name: Name::new(name), joined: Ok((0, serde_json::from_value(join).unwrap())) }
        };
        let hosts = of((0..).zip(ranks).map(attempt).collect(), "");
        (hosts.members.into_iter().map(|(member, _)| member).collect(), hosts.warnings)
    }

    #[test]
    fn the_ranks_beside_rank_0_are_one_host_when_nobody_else_reaches_it() {
        let hosts_joined = |size| {
            let (members, _) = join(size, &[("n0", "m"); 3], Capabilities::for_mesh());
            members.iter().filter(|member| member.joined).count()
        };
        assert_eq!([4, 6].map(hosts_joined), [3, 1]);
    }

    #[test]
    fn a_second_name_of_a_machine_is_listed_and_a_second_rank_is_not() {
        let ranks = [("n003", "a"), ("n003", "a"), ("n03", "a"), ("n4", "b")];
        let (members, warnings) = join(4, &ranks, Capabilities::for_mesh());
        let listed: Vec<_> = members.iter().map(|member| (member.name.as_str(), member.is_alias)).collect();
        assert_eq!(listed, [("n003", false), ("n03", true), ("n4", false)]);
        assert!(warnings.len() == 1 && warnings[0].summary.starts_with("n003 and n03 "), "{warnings:?}");
    }

    #[test]
    fn a_rank_of_another_version_is_refused() {
        let (members, _) = join(2, &[("n0", "a"), ("n1", "b")], Capabilities::default());
        assert!(members.iter().all(|member| member.gone.as_ref().unwrap().fix.contains("upgrade")));
    }
}
