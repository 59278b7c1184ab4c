//! A run as one CSV table, for `--csv`: a fleet's pairs, a test's results or flows, or else the findings.

use super::escape;
use super::tables::{self, json_name};
use crate::model::FindingRecord;
use crate::model::fleet::Pairs;
use crate::model::run::{FlowRecord, RailRun, ResultRecord, Run};
use serde_json::{Value, json};
use std::io::{self, Write};

#[cfg(test)]
pub(super) fn table(run: &Run) -> String {
    let mut table = Vec::new();
    write(run, &mut table).unwrap();
    String::from_utf8(table).unwrap()
}

pub(super) fn write(run: &Run, out: &mut dyn Write) -> io::Result<()> {
    let table = match &run.fleet {
        Some(fleet) => return pairs(&fleet.pairs, out),
        None if run.rails.len() > 1 => rails(&run.rails),
        None if run.command == "paths" && !run.flows.is_empty() => flows(&run.flows),
        None if run.results.iter().any(|result| result.intervals.is_some()) => intervals(&run.results),
        None if run.results.is_empty() => findings(&run.findings),
        None => results(&run.results),
    };
    out.write_all(table.as_bytes())
}

/// A spreadsheet runs a cell that starts like a formula, even in quotes, so such a cell gets a `'` first.
fn text(value: &str) -> String {
    let value = escape(value);
    let value =
        if value.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{value}") } else { value };
    if value.contains([',', '"', ';']) { format!("\"{}\"", value.replace('"', "\"\"")) } else { value }
}

fn line(cells: impl IntoIterator<Item = String>) -> String {
    cells.into_iter().collect::<Vec<_>>().join(",") + "\n"
}

fn pairs(pairs: &Pairs, out: &mut dyn Write) -> io::Result<()> {
    let [hosts, rails] =
        [&pairs.hosts, &pairs.rails].map(|names| names.iter().map(|name| text(name)).collect::<Vec<_>>());
    let number = |value: Option<f32>| value.map(|value| value.to_string()).unwrap_or_default();
    writeln!(out, "from,to,rail,verdict,state,gbps,ceiling_gbps,alone")?;
    for cell in &pairs.cells {
        let (from, to, rail) =
            (&hosts[cell.from as usize], &hosts[cell.to as usize], &rails[usize::from(cell.rail)]);
        let (verdict, state) = (json_name(cell.verdict), cell.state.word());
        let [gbps, ceiling] = [cell.gbps, cell.ceiling_gbps].map(number);
        writeln!(out, "{from},{to},{rail},{verdict},{state},{gbps},{ceiling},{}", cell.alone)?;
    }
    Ok(())
}

fn intervals(results: &[ResultRecord]) -> String {
    let all = results.iter().flat_map(|result| result.intervals.iter().flatten());
    let number = |value: Option<f64>| value.map(|value| value.to_string()).unwrap_or_default();
    let rows = all.map(|interval| line([interval.time, interval.seconds, interval.gbps].map(number)));
    rows.fold("time,seconds,gbps\n".into(), |table, row| table + &row)
}

fn findings(findings: &[FindingRecord]) -> String {
    let rows = findings.iter().map(|FindingRecord { id, severity, side, summary, evidence, fix, .. }| {
        line(
            [id, &json_name(severity), &json_name(side), summary, &evidence.join("; "), fix].map(|t| text(t)),
        )
    });
    rows.fold("id,severity,side,summary,evidence,fix\n".into(), |table, row| table + &row)
}

/// The results of every rail, each followed by its rail's name and outcome. A rail that has none gets one row
/// with only those.
fn rails(rails: &[RailRun]) -> String {
    let rows = rails.iter().flat_map(|rail| {
        let own = rail.results.clone().filter(|own| !own.is_empty()).unwrap_or(vec![ResultRecord::default()]);
        own.into_iter().map(move |result| (result, rail))
    });
    let (all, rails): (Vec<_>, Vec<_>) = rows.unzip();
    let outcome = |rail: &RailRun| {
        line(
            [json_name(&rail.name), json_name(rail.verdict), json_name(&rail.finding)]
                .map(|cell| text(&cell)),
        )
    };
    let endings = ["rail,verdict,finding\n".into()].into_iter().chain(rails.into_iter().map(outcome));
    results(&all).lines().zip(endings).map(|(row, ending)| format!("{row},{ending}")).collect()
}

fn flows(flows: &[FlowRecord]) -> String {
    const COLUMNS: &str = "direction,label,udp_port,verdict,state,sent,lost,loss,round_trip_us,gbps";
    let row = |flow: &FlowRecord| {
        let (fields, hops) = (json!(flow), super::flows::route_text(flow));
        line(COLUMNS.split(',').map(|name| cell(&fields[name])).chain([text(&hops)]))
    };
    flows.iter().map(row).fold(format!("{COLUMNS},hops\n"), |table, row| table + &row)
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(value) => text(value),
        Value::Number(number) => number.to_string(),
        other => text(&other.to_string()),
    }
}

fn results(results: &[ResultRecord]) -> String {
    let columns = tables::columns(results);
    let rows = results.iter().map(tables::row);
    let rows = rows.map(|row| line(columns.iter().map(|name| cell(&row[name]))));
    rows.fold(line(columns.iter().map(|name| text(name))), |table, row| table + &row)
}
