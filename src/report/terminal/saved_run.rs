//! A saved run as `rdmakit report` shows it in the terminal.

use super::{BOLD, ending, heat_map, rails};
use crate::model::FindingRecord;
use crate::model::run::Run;
use crate::report::{escape, tables};

/// A longer cell sticks out of its column, and does not widen every row.
const MAX_COLUMN_WIDTH: usize = 40;

pub fn text(run: &Run) -> String {
    let mut text =
        format!("{BOLD}run{BOLD:#}     {}\n", escape(&(tables::command_line(run) + &tables::origin(run))));
    for (place, facts) in tables::details(run) {
        text += &format!("{BOLD}{:<7}{BOLD:#} {}\n", escape(&place), escape(&facts));
    }
    if !run.rails.is_empty() {
        text += &(rails::table(&run.rails) + &rails::across(&run.cross_rail));
    }
    if !run.results.is_empty() && run.rails.len() < 2 {
        text += &format!("\n{}", aligned(&tables::results(&run.results)));
    }
    match run.command.as_str() {
        "paths" if !run.flows.is_empty() => text += &super::flows::tables(run),
        _ if run.rails.len() <= 1 => text += &super::flows::step(run),
        _ => {}
    }
    text.extend(run.changes.as_deref().map(crate::report::changes::text));
    text.extend(run.fleet.as_ref().map(heat_map::draw));
    text.extend(run.culprits.iter().flatten().map(crate::report::explanation::culprit));
    let findings: Vec<_> = run.findings.iter().cloned().map(quote_fix).collect();
    text + &ending(run, &findings, true)
}

/// Anybody may have written a file, so a fix from one is shown as evidence and not recommended.
fn quote_fix(mut finding: FindingRecord) -> FindingRecord {
    let fix = std::mem::take(&mut finding.fix);
    let (label, fix) = tables::label_of_fix(&fix);
    finding.evidence.extend((!fix.is_empty()).then(|| format!("recorded {label}: {fix}")));
    finding
}

fn aligned(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| escape(&row[column]).len()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(|column| width(column).min(MAX_COLUMN_WIDTH)).collect();
    let line = |row: &Vec<String>| {
        let cells: Vec<_> =
            row.iter().zip(&widths).map(|(cell, &width)| format!("{:>width$}", escape(cell))).collect();
        cells.join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
