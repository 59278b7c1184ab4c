//! One table: a fleet's pairs, a test's results, or the findings of a run that has neither.

use super::{Run, word};
use crate::report::escape;
use serde_json::Value;
use std::fmt::Write;

/// A spreadsheet runs a cell that starts like a formula, even in quotes.
fn text(value: &str) -> String {
    let value = escape(value);
    let value =
        if value.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{value}") } else { value };
    if value.contains([',', '"', ';']) { format!("\"{}\"", value.replace('"', "\"\"")) } else { value }
}

fn line(cells: impl IntoIterator<Item = String>) -> String {
    cells.into_iter().collect::<Vec<_>>().join(",") + "\n"
}

pub(super) fn table(run: &Run) -> String {
    if let Some(pairs) = run.fleet.as_ref().map(|fleet| &fleet.pairs) {
        let [hosts, rails] =
            [&pairs.hosts, &pairs.rails].map(|names| names.iter().map(|name| text(name)).collect::<Vec<_>>());
        let number = |value: Option<f32>| value.map(|value| value.to_string()).unwrap_or_default();
        let mut table = String::from("from,to,rail,verdict,state,gbps,ceiling_gbps,alone\n");
        for cell in &pairs.cells {
            let (from, to, rail) =
                (&hosts[cell.from as usize], &hosts[cell.to as usize], &rails[usize::from(cell.rail)]);
            let (verdict, state) = (word(cell.verdict), cell.state.word());
            let [gbps, ceiling] = [cell.gbps, cell.ceiling_gbps].map(number);
            let _ = writeln!(table, "{from},{to},{rail},{verdict},{state},{gbps},{ceiling},{}", cell.alone);
        }
        return table;
    }
    if run.results.is_empty() {
        let rows = run.findings.iter().map(|finding| {
            let (severity, side, evidence) =
                (word(finding.severity), word(finding.side), finding.evidence.join("; "));
            line(
                [&finding.id, &severity, &side, &finding.summary, &evidence, &finding.fix]
                    .map(|cell| text(cell)),
            )
        });
        return rows.fold("id,severity,side,summary,evidence,fix\n".into(), |table, row| table + &row);
    }
    let columns = run.columns();
    let cell = |value: Option<&Value>| match value {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(value)) => text(value),
        Some(Value::Number(number)) => number.to_string(),
        Some(other) => text(&other.to_string()),
    };
    let rows = run.results.iter().map(|row| line(columns.iter().map(|&name| cell(row.get(name)))));
    rows.fold(line(columns.iter().map(|name| text(name))), |table, row| table + &row)
}
