//! `mesh`: tests every pair of a fleet, and reduces the results to culprits.
//!
//! One coordinator holds a connection to an agent on each host. It tells agents which pairs to test, and
//! relays the control sessions of those tests, so that hosts need no path to each other but the one under
//! test.
//!
//! - Who takes part: `launcher`, `startup`, `needs`, `members`, `rails`.
//! - Collecting: `agent_pool` and `self_check` on the coordinator; `agent` and `pair_test` on each host.
//! - Choosing what to test: `schedule`, `rail_test`.
//! - Judging, with no I/O: `matrix`, `culprits`, `blame`, `hard_errors`, `bad_flows`, `survey`, `summary`.

pub mod agent;
mod agent_pool;
mod bad_flows;
mod blame;
mod culprits;
#[cfg(test)]
mod fuzz;
mod hard_errors;
pub mod launcher;
mod matrix;
mod members;
mod message;
mod needs;
mod pair_test;
mod rail_test;
mod rails;
mod schedule;
mod self_check;
pub mod startup;
mod summary;
mod survey;
#[cfg(test)]
pub mod tests;

pub use message::Load;
pub use rails::RailFilter;

use crate::diagnose::connect::lost;
use crate::diagnose::kinds::BAD_USAGE;
use crate::host::inventory::Inventory;
use crate::model::fleet::Fleet;
use crate::model::{Finding, Side, Target, hostlist};
use crate::name::Name;
use agent_pool::AgentPool;
use std::time::{Duration, Instant};

/// How the hosts' agents are started.
pub enum Launch {
    /// The coordinator logs in to each host, and with `copy` brings this program along.
    Ssh { targets: Vec<Target>, copy: bool, timeout: Duration },
    /// A launcher has started every rank, and this is rank 0.
    Ranks(launcher::RankInfo, startup::Rendezvous),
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
    /// Why it never joined, or was lost.
    gone: Option<Finding>,
    /// The name leads to the machine of another member, which is tested in its place.
    is_alias: bool,
}

impl Member {
    fn new(name: Name) -> Self {
        Self { name, joined: false, host_ports: None, gone: None, is_alias: false }
    }

    fn is_present(&self) -> bool {
        self.gone.is_none() && !self.is_alias
    }
}

/// Coordinates a whole run. `progress` gets a line for each step.
pub fn run(launch: Launch, plan: &MeshPlan, progress: &dyn Fn(&str)) -> (Fleet, Vec<Finding>) {
    let listed: Vec<_> = match &launch {
        Launch::Ssh { targets, .. } => targets.iter().map(|target| Name::new(&target.host)).collect(),
        Launch::Ranks(rank_0, _) => rank_0.nodes.iter().map(|node| Name::new(node)).collect(),
    };
    coordinate(launch, &listed, plan, progress).unwrap_or_else(|why| {
        summary::aborted(&listed.into_iter().map(Member::new).collect::<Vec<_>>(), &[], why)
    })
}

fn coordinate(
    launch: Launch,
    listed: &[Name],
    plan: &MeshPlan,
    progress: &dyn Fn(&str),
) -> Result<(Fleet, Vec<Finding>), Finding> {
    let started = Instant::now();
    let stalls = self_check::StallDetector::start().map_err(|error| lost(&error.into()))?;
    let attempts = match launch {
        Launch::Ssh { targets, copy, timeout } => {
            // A typo is found before anybody is logged in to.
            plan.many_to_one.as_ref().map(|name| find_host(name, listed)).transpose()?;
            startup::over_ssh(&targets, copy, timeout)?
        }
        Launch::Ranks(rank_0, rendezvous) => startup::lead(rank_0, &rendezvous)?,
    };
    let mut pool = AgentPool::new(members::of(attempts, &agent::machine()), stalls, started);
    let names: Vec<_> = pool.members.iter().map(|member| member.name.clone()).collect();
    let target = plan.many_to_one.as_ref().filter(|_| pool.aborted.is_none());
    let target = target.map(|name| find_host(name, &names)).transpose()?;
    pool.list_ports(plan.rails.is_soft(), plan.job.as_ref(), target);
    let rails = rails::find(&pool.members, &plan.rails);
    let matrices: Vec<_> =
        rails.into_iter().map(|rail| rail_test::run(&mut pool, rail, plan, target, progress)).collect();
    pool.await_further_losses();
    if let Some(why) = pool.aborted.take() {
        return Ok(summary::aborted(&pool.members, &matrices, why));
    }
    let (members, warnings) = (std::mem::take(&mut pool.members), std::mem::take(&mut pool.warnings));
    drop(pool);
    let (fleet, mut findings) = summary::of(&members, &matrices, plan, crate::interrupt::requested());
    findings.extend(warnings);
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
