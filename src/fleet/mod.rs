//! `mesh`: tests every pair of a fleet, and reduces the results to culprits.
//!
//! One coordinator holds a connection to an agent on each host, and tells the agents which pairs to test. A
//! pair's control session runs over the path under test, and through the coordinator if that fails, so hosts
//! need no other path to each other.
//!
//! - Who takes part: `launcher`, `startup`, `host_list`, `needs`, `members`, `rails`.
//! - Collecting: `agent_pool`, `network` and `self_check` on the coordinator; `agent` and `pair_test` on each
//!   host; `wire` and `message` between them.
//! - Choosing what to test, through a `tester`: `schedule`, `fleet_test`, `rail_test`, `dead_hosts`.
//! - Judging, with no I/O: `matrix`, `culprits`, `blame`, `hard_errors`, `bad_flows`, `survey`, `summary`,
//!   `journal`.

pub mod agent;
mod agent_pool;
mod bad_flows;
mod blame;
mod culprits;
mod dead_hosts;
mod fleet_test;
#[cfg(test)]
mod fuzz;
mod hard_errors;
mod host_list;
mod journal;
pub mod launcher;
mod matrix;
mod members;
mod message;
mod needs;
mod network;
mod pair_test;
mod rail_test;
mod rails;
mod schedule;
mod self_check;
pub mod startup;
mod summary;
mod survey;
mod tester;
#[cfg(test)]
pub mod tests;
mod wire;

pub use message::Load;
pub use rails::RailFilter;

use crate::diagnose::kinds::{BAD_USAGE, PROCESS_LIMIT, SERVER_LIMIT};
use crate::host::inventory::Inventory;
use crate::interrupt;
use crate::model::fleet::Fleet;
use crate::model::journal::Entry;
use crate::model::{Finding, FindingRecord, Side, Target, hostlist};
use crate::name::Name;
use crate::peer::key::Key;
use crate::peer::{Hub, Logins};
use agent_pool::AgentPool;
use network::Network;
use std::time::{Duration, Instant};

/// How the hosts' agents are started.
pub enum Launch {
    /// The coordinator logs in to each host, and with `copy` brings this program along.
    Ssh { targets: Vec<Target>, copy: bool, timeout: Duration },
    /// The coordinator calls the `serve` of each host.
    Servers { targets: Vec<Target>, port: u16, key: Key, timeout: Duration },
    /// A launcher has started every rank, and this is rank 0.
    Ranks(launcher::RankInfo, startup::Rendezvous),
}

/// What a run tells while it goes on.
pub trait Progress {
    /// A line that stays.
    fn announce(&self, _text: &str) {}
    /// What the run does now.
    fn step(&self, _text: &str) {}
    /// Called several times a second during a step.
    fn tick(&self) {}
    fn keeps_journal(&self) -> bool {
        false
    }
    fn record(&self, _entries: &mut dyn Iterator<Item = Entry>) {}
}

/// The options of one `mesh` run.
pub struct MeshPlan {
    pub rails: RailFilter,
    pub load: Load,
    /// With `--as`, what each host chooses its ports by.
    pub job: Option<crate::model::library::JobEnvironment>,
    /// A few rounds, and not all pairs.
    pub quick: bool,
    pub many_to_one: Option<Name>,
    /// The most pairs at once.
    pub parallel: Option<usize>,
    pub retests: usize,
}

/// One host of the fleet. Its index among the members stands for it everywhere else.
struct Member {
    name: Name,
    /// Whether it answered the coordinator. Ranks on rank 0's own machine do not count if no other did.
    joined: bool,
    host_ports: Option<Inventory>,
    /// With `--as`, what the host says is wrong with its settings.
    settings_findings: Vec<FindingRecord>,
    /// Why it never joined, or was lost.
    gone: Option<Finding>,
    /// The name leads to the machine of another member, which is tested in its place.
    is_alias: bool,
}

impl Member {
    fn new(name: Name) -> Self {
        Self {
            name,
            joined: false,
            host_ports: None,
            settings_findings: Vec::new(),
            gone: None,
            is_alias: false,
        }
    }

    fn is_present(&self) -> bool {
        self.gone.is_none() && !self.is_alias
    }

    /// Whether its pairs count as evidence. A host that died may have spoilt its last ones, and one that only
    /// reached a limit has not.
    fn has_valid_results(&self) -> bool {
        let is_limit = |why: &Finding| [&SERVER_LIMIT, &PROCESS_LIMIT].contains(&why.kind);
        self.gone.as_ref().is_none_or(is_limit) && !self.is_alias
    }
}

/// Coordinates a whole run.
pub fn run(launch: Launch, plan: &MeshPlan, progress: &dyn Progress) -> (Fleet, Vec<Finding>) {
    let listed: Vec<_> = match &launch {
        Launch::Ssh { targets, .. } | Launch::Servers { targets, .. } => {
            targets.iter().map(|target| Name::new(&target.host)).collect()
        }
        Launch::Ranks(rank_0, _) => rank_0.nodes.iter().map(|node| Name::new(node)).collect(),
    };
    coordinate(launch, &listed, plan, progress).unwrap_or_else(|why| {
        summary::aborted(&listed.into_iter().map(Member::new).collect::<Vec<_>>(), Vec::new(), why)
    })
}

fn coordinate(
    launch: Launch,
    listed: &[Name],
    plan: &MeshPlan,
    progress: &dyn Progress,
) -> Result<(Fleet, Vec<Finding>), Finding> {
    if !matches!(launch, Launch::Ranks(..)) {
        // A typo is found before any host is called.
        plan.many_to_one.as_ref().map(|name| find_host(name, listed)).transpose()?;
    }
    // The hub is dropped first, since closing its links is what ends the logins.
    let mut logins = None;
    let (started, hub) = (Instant::now(), Hub::start().map_err(startup::failed)?);
    let attempts = match launch {
        Launch::Ssh { targets, copy, timeout } => {
            let logins = logins.insert(Logins::new(copy).map_err(startup::failed)?);
            host_list::over_ssh(&hub, logins, &targets, timeout, progress)?
        }
        Launch::Servers { targets, port, key, timeout } => {
            host_list::through_servers(&hub, &targets, (port, &key), timeout, progress)?
        }
        Launch::Ranks(rank_0, rendezvous) => startup::lead(&hub, &rank_0, &rendezvous, progress)?,
    };
    let outcome = test_hosts(members::of(attempts, &agent::machine()), &hub, started, plan, progress);
    // Ranks that took no part have waited until now, since a launcher may end a job that loses a rank.
    hub.send_to_all(wire::FINISH);
    let deadline = Instant::now() + Duration::from_millis(if interrupt::requested() { 300 } else { 3000 });
    while !hub.is_empty() && Instant::now() < deadline {
        hub.wait(startup::TICK);
    }
    outcome
}

/// `started` was before the first host joined.
fn test_hosts(
    hosts: members::Hosts,
    network: &dyn Network,
    started: Instant,
    plan: &MeshPlan,
    progress: &dyn Progress,
) -> Result<(Fleet, Vec<Finding>), Finding> {
    let mut pool = AgentPool::new(hosts, network, progress, started);
    let names: Vec<_> = pool.members.iter().map(|member| member.name.clone()).collect();
    let target = plan.many_to_one.as_ref().filter(|_| pool.aborted.is_none());
    let target = target.map(|name| find_host(name, &names)).transpose()?;
    progress.step("listing the hosts' ports");
    pool.list_ports(plan.rails.is_soft(), plan.job.as_ref(), target);
    let rails = rails::find(&pool.members, &plan.rails);
    let (matrices, notes) = fleet_test::run(&mut pool, rails, plan, target, progress);
    pool.await_further_losses();
    let was_signalled = pool.excuse_signalled_hosts();
    progress.step("making the report");
    if let Some(why) = pool.aborted.take() {
        return Ok(summary::aborted(&pool.members, matrices, why));
    }
    let (fleet, mut findings) = summary::of(&pool.members, matrices, plan, was_signalled);
    findings.extend(pool.warnings.into_iter().chain(notes));
    Ok((fleet, findings))
}

/// The index of the host that `--many-to-one` names: in any case, and with or without a domain.
fn find_host(filter: &Name, names: &[Name]) -> Result<u32, Finding> {
    let is_in_domain = |long: &Name, short: &Name| {
        let is_address = long.as_str().parse::<std::net::IpAddr>().is_ok();
        !is_address
            && long.as_str().split('.').next().is_some_and(|host| host.eq_ignore_ascii_case(short.as_str()))
    };
    let matching = |matches: &dyn Fn(&Name) -> bool| {
        let found: Vec<_> = (0..).zip(names).filter(|(_, name)| matches(name)).collect();
        if let [(index, _)] = found[..] { Some(index) } else { None }
    };
    matching(&|name| name.as_str().eq_ignore_ascii_case(filter.as_str()))
        .or_else(|| matching(&|name| is_in_domain(name, filter) || is_in_domain(filter, name)))
        .ok_or_else(|| {
            BAD_USAGE
                .error(Side::Local, format!("--many-to-one: {filter} is not in the fleet"))
                .fix(format!("name one of {}", hostlist::fold(names.iter().map(Name::as_str))))
        })
}

fn folded(members: &[Member], which: impl IntoIterator<Item = u32>) -> String {
    hostlist::fold(which.into_iter().map(|index| members[index as usize].name.as_str()))
}
