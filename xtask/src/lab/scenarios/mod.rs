//! Lists, selects and runs the lab's scenarios, which are grouped by theme into this folder's files.

use std::panic::{self, AssertUnwindSafe};
use std::time::Instant;

use anyhow::{Result, anyhow};

use super::node::Lab;
use crate::{filter, wait};

/// Makes a theme's table from the names of its functions.
macro_rules! scenarios {
    ($($function:ident),* $(,)?) => {
        pub const SCENARIOS: super::Table = &[$((stringify!($function), $function)),*];
    };
}

mod channel;
mod check;
mod cm;
mod compat;
mod doctor;
mod expect;
mod host_faults;
mod mesh;
mod path_faults;
mod rails;
mod stock;
mod ucx;
mod watch;

const THEMES: &[(&str, Table)] = &[
    ("stock", stock::SCENARIOS),
    ("doctor", doctor::SCENARIOS),
    ("check", check::SCENARIOS),
    ("host_faults", host_faults::SCENARIOS),
    ("path_faults", path_faults::SCENARIOS),
    ("ucx", ucx::SCENARIOS),
    ("watch", watch::SCENARIOS),
    ("rails", rails::SCENARIOS),
    ("mesh", mesh::SCENARIOS),
    ("compat", compat::SCENARIOS),
    ("cm", cm::SCENARIOS),
    ("channel", channel::SCENARIOS),
];

/// A scenario whose name starts with `full_` runs only with `--full`.
const ONLY_IN_FULL: &str = "::full_";

type Body = fn(&Lab) -> Result<()>;
type Table = &'static [(&'static str, Body)];

pub struct Scenario {
    name: String,
    body: Body,
}

/// The scenarios whose names match `filters`.
pub fn select(filters: &[String], full: bool) -> Result<Vec<Scenario>> {
    let mut all = Vec::new();
    for (theme, table) in THEMES {
        all.extend(table.iter().map(|&(name, body)| Scenario { name: format!("{theme}::{name}"), body }));
    }
    all.retain(|scenario| full || !scenario.name.contains(ONLY_IN_FULL));
    filter::check(filters, all.iter().map(|scenario| scenario.name.as_str()))?;
    all.retain(|scenario| filter::matches(filters, &scenario.name));
    Ok(all)
}

/// Runs the scenarios and prints a line for each. Returns whether all of them ran and passed.
pub fn run(lab: &Lab, scenarios: &[Scenario]) -> bool {
    let width = scenarios.iter().map(|scenario| scenario.name.len()).max().unwrap_or(0);
    let (mut passed, mut failed) = (0, 0);
    for Scenario { name, body } in scenarios {
        let start = Instant::now();
        let result = panic::catch_unwind(AssertUnwindSafe(|| body(lab)));
        let result = result.unwrap_or_else(|_| Err(anyhow!("panicked; the message is above")));
        let stuck = lab.stuck_faults();
        let mut problems: Vec<_> = result.err().iter().map(|error| format!("{error:#}")).collect();
        problems.extend(stuck.iter().map(|reason| format!("a fault is still in place: {reason}")));

        let (verdict, count) = if problems.is_empty() { ("ok", &mut passed) } else { ("FAIL", &mut failed) };
        *count += 1;
        println!("{verdict:4}  {name:width$}  {:5.1} s", start.elapsed().as_secs_f64());
        problems.iter().flat_map(|problem| problem.lines()).for_each(|line| println!("      {line}"));
        // With a fault left in place, later verdicts would mean nothing.
        if wait::interrupted() || !stuck.is_empty() {
            break;
        }
    }
    match scenarios.len() - passed - failed {
        0 => println!("{passed} passed, {failed} failed"),
        left => println!("{passed} passed, {failed} failed, {left} not run"),
    }
    passed == scenarios.len()
}
