//! A run's flows in the terminal: one line for `check`, and tables of flows and hops for `paths`.

use super::{BAD, BOLD, DIM, DOUBTFUL, GOOD, step_line};
use crate::model::Verdict;
use crate::model::run::Run;
use crate::report::{escape, flows};

/// A longer cell sticks out of its column, and does not widen every row.
const MAX_COLUMN_WIDTH: usize = 40;

/// The line that says how many flows pass, if any were probed.
pub fn step(run: &Run) -> String {
    let Some((passed, probed)) = flows::passing(&run.flows) else { return String::new() };
    let has = |verdict| run.flows.iter().any(|flow| flow.verdict == Some(verdict));
    let grade = if has(Verdict::Fail) {
        (BAD, "FAIL")
    } else if has(Verdict::Warn) {
        (DOUBTFUL, "?")
    } else {
        (GOOD, "ok")
    };
    let count = |group: &flows::Group<'_>| {
        let passed = group.flows.iter().filter(|flow| flows::passes(flow)).count();
        format!("{passed} of {} pass {}", group.flows.len(), escape(&group.title))
    };
    let text = match passed == probed {
        true => format!("{passed} of {probed} pass each way"),
        false => flows::groups(run).iter().map(count).collect::<Vec<_>>().join(", "),
    };
    step_line("flows", grade, &text)
}

/// Every flow, and then the hops, which so end up next to the findings.
pub fn tables(run: &Run) -> String {
    let (groups, mut text) = (flows::groups(run), String::new());
    for group in &groups {
        text += &table(&format!("flows {}", group.title), &group.flow_rows(|_| true));
    }
    let routes = || run.flows.iter().map(flows::route);
    if routes().flatten().any(Option::is_none) || run.flows.iter().any(|flow| flow.assumed_hops.is_some()) {
        text += &format!(
            "{DIM}* did not answer. A router in brackets limits its answers, and was the only one at that \
             distance.{DIM:#}\n"
        );
    }
    for group in &groups {
        text += &table(&format!("hops {}", group.title), &group.hop_rows());
    }
    if routes().all(<[_]>::is_empty) {
        text += "\nNo hop was traced. Switches that only bridge do not show in a trace.\n";
    }
    text + "\n" + &step(run)
}

/// A table with only its heading is left out.
fn table(title: &str, rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(|column| width(column).min(MAX_COLUMN_WIDTH)).collect();
    let line = |row: &Vec<String>| {
        let cells: Vec<_> =
            row.iter().zip(&widths).map(|(cell, &width)| format!("{:width$}", escape(cell))).collect();
        format!("  {}\n", cells.join("   ").trim_end())
    };
    match rows.len() {
        ..=1 => String::new(),
        _ => format!("\n{BOLD}{}{BOLD:#}\n{}", escape(title), rows.iter().map(line).collect::<String>()),
    }
}
