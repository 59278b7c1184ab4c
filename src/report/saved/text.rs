//! A saved run in the terminal.

use super::{Run, heat_map};
use crate::model::FindingRecord;
use crate::report::escape;
use crate::report::terminal::{self, BOLD};

/// A longer cell sticks out, and does not widen every row.
const WIDEST: usize = 40;

pub(super) fn whole(run: &Run) -> String {
    let date = run.date().map(|date| format!(", {date}")).unwrap_or_default();
    let mut text = format!("{BOLD}run{BOLD:#}     rdmakit {}{date}\n", escape(&run.command));
    for (place, facts) in run.details() {
        text += &format!("{BOLD}{:<7}{BOLD:#} {}\n", escape(&place), escape(&facts));
    }
    if !run.results.is_empty() {
        text += &format!("\n{}", aligned(&run.table()));
    }
    text.extend(run.fleet.as_ref().map(heat_map::draw));
    let findings: Vec<_> = run.findings.iter().map(FindingRecord::finding).collect();
    text + &terminal::ending(&findings, run.verdict, true)
}

fn aligned(rows: &[Vec<String>]) -> String {
    let width =
        |column: usize| rows.iter().map(|row| escape(&row[column]).len()).max().unwrap_or(0).min(WIDEST);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells: Vec<_> =
            row.iter().zip(&widths).map(|(cell, &width)| format!("{:>width$}", escape(cell))).collect();
        cells.join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
