//! The terminal's table of rails, with a row for each.

use super::{BAD, BOLD, DOUBTFUL, GOOD, step_line};
use crate::model::run::{CrossRailRecord, RailRun};
use crate::model::{Pair, Verdict};
use crate::name::Name;
use crate::report::{escape, rail_table};
use crate::units::counted;
use anstyle::Style;

/// A longer cell sticks out of its column, and does not widen every row.
const MAX_COLUMN_WIDTH: usize = 40;

/// The line that is shown while the rails are tested.
pub fn start(hosts: Pair<&Name>, rails: usize, at_once: usize) -> String {
    let manner = match (rails, at_once) {
        (1, _) => String::new(),
        (_, 1) => ", one at a time".into(),
        _ => ", at once".into(),
    };
    format!(
        "{BOLD}path{BOLD:#}    {}  ->  {}: {}{manner}\n",
        hosts.local,
        hosts.remote,
        counted(rails, "rail")
    )
}

pub fn table(rails: &[RailRun]) -> String {
    let rows = rail_table::rows(rails);
    let rows: Vec<Vec<_>> = rows.iter().map(|row| row.iter().map(|cell| escape(cell)).collect()).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(|column| width(column).min(MAX_COLUMN_WIDTH)).collect();
    let mut text: String =
        rail_table::settings(rails).iter().map(|line| format!("{:8}{}\n", "", escape(line))).collect();
    text.push('\n');
    for (row, rail) in rows.iter().zip([None].into_iter().chain(rails.iter().map(Some))) {
        let filled = row.iter().rposition(|cell| !cell.is_empty()).unwrap_or(0);
        for (column, cell) in row.iter().enumerate().take(filled + 1) {
            let style = match rail.map(|rail| rail.verdict) {
                None => BOLD,
                Some(_) if column != rail_table::VERDICT => Style::new(),
                Some(Some(Verdict::Pass)) => GOOD,
                Some(Some(Verdict::Warn)) => DOUBTFUL,
                Some(_) => BAD,
            };
            let gap = if column == filled { 0 } else { widths[column].saturating_sub(cell.len()) + 3 };
            text += &format!("{style}{cell}{style:#}{:gap$}", "");
        }
        text.push('\n');
    }
    text
}

/// The line for `--cross-rail`, if anything was probed.
pub fn across(probes: &[CrossRailRecord]) -> String {
    let passed = probes.iter().filter(|probe| probe.verdict == Some(Verdict::Pass)).count();
    let grade = if passed == probes.len() { (GOOD, "ok") } else { (BAD, "FAIL") };
    let text = format!("{passed} of {} pairs of unlike rails pass a probe", probes.len());
    if probes.is_empty() { String::new() } else { format!("\n{}", step_line("across", grade, &text)) }
}
