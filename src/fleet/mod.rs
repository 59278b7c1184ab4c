//! Every pair of a fleet, down to the culprits.
//!
//! One coordinator holds a link to an agent on each host. It tells agents which pairs to test, and relays
//! the control sessions of those tests, so that hosts need no way to each other but the one under test.
//!
//! - Who takes part: `hostlist`, `launcher`, `startup`, `rails`.
//! - Collecting: `crew` on the coordinator; `agent` and `trial` on each host.
//! - Choosing what to test: `schedule`, `campaign`.
//! - Judging, with no I/O: `matrix`, `culprits`, `blame`, `grave`, `survey`, `summary`.
//! - The result, for `report` to show: `record`.

pub mod agent;
mod agent_pool;
mod blame;
mod culprits;
#[cfg(test)]
mod fuzz;
mod hard_errors;
pub mod launcher;
mod matrix;
mod message;
mod pair_test;
mod rail_test;
mod rails;
mod schedule;
pub mod startup;
mod summary;
mod survey;
#[cfg(test)]
pub mod tests;

pub use agent_pool::AgentPool;
pub use message::Load;
pub use rails::RailFilter;

use crate::diagnose::kinds::BAD_USAGE;
use crate::model::fleet::Fleet;
use crate::model::{Finding, Side, hostlist};
use crate::name::Name;

/// What the user asked for.
pub struct MeshPlan {
    pub rails: RailFilter,
    pub load: Load,
    /// A few rounds, and not all pairs.
    pub quick: bool,
    pub many_to_one: Option<Name>,
    /// The most pairs at once.
    pub parallel: Option<usize>,
    pub retests: usize,
}

/// A host as the fleet knows it.
struct Member {
    name: Name,
    /// Whether it ever answered, as a host of its own.
    joined: bool,
    census: Option<message::HostPorts>,
    /// Why it is not taking part, or no longer.
    gone: Option<Finding>,
}

/// `progress` gets a line for each step.
pub fn run(
    mut crew: AgentPool,
    plan: &MeshPlan,
    progress: &dyn Fn(&str),
) -> Result<(Fleet, Vec<Finding>), Finding> {
    let target = plan.many_to_one.as_ref().map(|name| {
        crew.members.iter().position(|member| member.name == *name).ok_or_else(|| {
            let names = hostlist::fold(crew.members.iter().map(|member| member.name.as_str()));
            BAD_USAGE
                .error(Side::Local, format!("{name} is not in the fleet"))
                .fix(format!("name one of {names}"))
        })
    });
    let target = target.transpose()?.map(|index| index as u32);
    crew.take_census(plan);
    let rails = rails::find(&crew.members, &plan.rails);
    let sheets: Vec<_> =
        rails.into_iter().map(|rail| rail_test::run(&mut crew, rail, plan, target, progress)).collect();
    Ok(summary::of(&crew.dismiss(), &sheets, plan, crate::interrupt::requested()))
}

fn folded(members: &[Member], which: impl IntoIterator<Item = u32>) -> String {
    hostlist::fold(which.into_iter().map(|index| members[index as usize].name.as_str()))
}
