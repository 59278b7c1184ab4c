//! The parts of a run as rows of plain text, for the terminal, the HTML page and CSV to lay out. The rows go
//! by the JSON fields' names, so that a field from a later release is shown too.

use crate::model::Verdict;
use crate::model::run::{IntervalRecord, RailRun, ResultRecord, Run};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::time::{Duration, UNIX_EPOCH};

/// The fields of a result. Scripts count CSV columns, so a new one goes at the end.
pub(super) const COLUMNS: &str = "op,size,messages,seconds,gbps,mpps,ceiling_gbps,min_us,p50_us,p99_us,\
                                  max_us,mean_us,p999_us,direction,qps,depth,post_list,signal_every,inline,\
                                  events,verified,steady,partial,lost";

/// The known columns in their fixed order, and then those of a later release.
pub(super) fn columns(results: &[ResultRecord]) -> Vec<&str> {
    let unknown: BTreeSet<_> = results.iter().flat_map(|result| result.unknown.keys()).collect();
    let memory = results.iter().any(|result| result.gpu_memory().is_some()).then_some("memory");
    COLUMNS.split(',').chain(memory).chain(unknown.into_iter().map(String::as_str)).collect()
}

/// A result's cells, by the names of their columns.
pub(super) fn row(result: &ResultRecord) -> Value {
    let mut row = json!(result);
    row["memory"] = result.gpu_memory().unwrap_or("host-host".into()).into();
    row
}

/// A heading and a row for each result, rounded for people, without the columns that are empty or all false.
pub(super) fn results(results: &[ResultRecord]) -> Vec<Vec<String>> {
    let rows: Vec<Value> = results.iter().map(row).collect();
    let mut columns = columns(results);
    columns.retain(|name| rows.iter().any(|row| !row[name].is_null() && row[name] != false));
    let cells = |row: &Value| columns.iter().map(|name| plain_text(&row[name])).collect();
    let heading = columns.iter().map(ToString::to_string).collect();
    [heading].into_iter().chain(rows.iter().map(cells)).collect()
}

/// All that has no layout of its own, as a line for each JSON object: where it is, such as `path.local`, and
/// its plain fields.
pub(super) fn details(run: &Run) -> Vec<(String, String)> {
    // The table of rails shows the rest. `path` is one of theirs.
    let rail = |rail: &RailRun| json!(RailRun { results: None, verdict: None, ..rail.clone() });
    let has_news = |rail: &RailRun| !rail.unknown.is_empty();
    let rails = (run.rails.len() > 1 || run.rails.iter().any(has_news))
        .then(|| run.rails.iter().map(rail).collect::<Vec<_>>());
    let failed: Vec<_> = run.cross_rail.iter().filter(|probe| probe.verdict != Some(Verdict::Pass)).collect();
    let parts = json!([
        run.host,
        { "path": run.path.as_ref().filter(|_| run.rails.len() < 2), "rails": rails, "target": run.target },
        { "cross_rail": (!failed.is_empty()).then_some(failed) },
        { "best": run.best, "steps": run.steps },
    ]);
    let known = parts.as_array().into_iter().flatten().filter_map(Value::as_object).flatten();
    let mut lines: Vec<_> = run.results.iter().flat_map(worst_stretches).collect();
    for (name, value) in known.chain(&run.unknown).filter(|(_, value)| !value.is_null()) {
        flatten(name, value, &mut lines);
    }
    lines
}

/// When a result was at its worst, and when its run failed.
fn worst_stretches(result: &ResultRecord) -> Vec<(String, String)> {
    let worst = [("worst interval", &result.worst_interval), ("worst second", &result.worst_second)];
    let line = |(what, stretch): (&str, &Option<IntervalRecord>)| {
        let &IntervalRecord { time, gbps, mean_us, .. } = stretch.as_ref()?;
        let (amount, unit) = gbps.map(|gbps| (gbps, "Gb/s")).or(mean_us.map(|mean| (mean, "us")))?;
        Some((what.to_owned(), format!("{} {unit} at {}", crate::units::figure(amount), moment(time?))))
    };
    worst
        .into_iter()
        .filter_map(line)
        .chain(result.failed_at.map(|time| ("failed".into(), moment(time))))
        .collect()
}

fn flatten(place: &str, value: &Value, lines: &mut Vec<(String, String)>) {
    let place = clip(place);
    let nested = |value: &Value| {
        value.is_object() || value.as_array().is_some_and(|all| all.iter().any(Value::is_object))
    };
    match value {
        Value::Object(fields) => {
            let plain = fields.iter().filter(|(_, value)| !nested(value) && !plain_text(value).is_empty());
            let plain: Vec<_> = plain.map(|(name, value)| format!("{name} {}", plain_text(value))).collect();
            lines.push((place.clone(), plain.join(", ")));
            for (name, value) in fields.iter().filter(|(_, value)| nested(value)) {
                flatten(&format!("{place}.{name}"), value, lines);
            }
        }
        Value::Array(all) if nested(value) => {
            for (index, value) in all.iter().enumerate() {
                flatten(&format!("{place}[{index}]"), value, lines);
            }
        }
        _ => lines.push((place, plain_text(value))),
    }
}

/// The command line that made the run, or just the command if that is all that it records.
pub(super) fn command_line(run: &Run) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "-_.,:/=@%+".contains(c);
    let quote = |word: &String| match !word.is_empty() && word.chars().all(is_plain) {
        true => word.clone(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    };
    let words: Vec<_> = run.arguments.iter().map(quote).collect();
    format!("rdmakit {}", if words.is_empty() { run.command.clone() } else { words.join(" ") })
}

/// The program's version and the date, as far as the run has them, each after a comma.
pub(super) fn origin(run: &Run) -> String {
    let version = run.version.as_ref().map(|version| format!("version {version}"));
    version.into_iter().chain(date(run)).map(|fact| format!(", {fact}")).collect()
}

/// Splits off the label of a fix. One that starts with `next: ` tells how to find the cause, and mends
/// nothing.
pub(super) fn label_of_fix(fix: &str) -> (&'static str, &str) {
    fix.strip_prefix("next: ").map_or(("fix", fix), |step| ("next", step))
}

/// A path's traffic class in words, unless it is plain class 0.
pub(super) fn traffic_class(class: u8, is_lossless: bool) -> Option<String> {
    let lossless = if is_lossless { ", lossless on both hosts" } else { "" };
    (class != 0 || is_lossless).then(|| format!("traffic class {class} (DSCP {}{lossless})", class >> 2))
}

pub(super) fn date(run: &Run) -> Option<String> {
    let time = humantime::format_rfc3339(UNIX_EPOCH + Duration::from_secs(run.time?.into()));
    Some(format!("{:.16} UTC", time.to_string().replace('T', " ")))
}

/// Shortens a name that is repeated on many lines, where a huge one would multiply.
pub(super) fn clip(name: &str) -> String {
    name.chars().take(255).collect()
}

/// The time of day of a moment in seconds since 1970. A file may hold any number.
pub(super) fn moment(seconds: f64) -> String {
    crate::units::time_of_day(UNIX_EPOCH + Duration::from_secs((seconds as u32).into()))
}

pub(super) fn plain_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::Bool(yes) => if *yes { "yes" } else { "no" }.into(),
        Value::String(text) => text.clone(),
        Value::Array(all) => all.iter().map(plain_text).collect::<Vec<_>>().join(" "),
        _ => value
            .as_f64()
            .filter(|&number| value.is_f64() && number > 0.0)
            .map_or_else(|| value.to_string(), crate::units::figure),
    }
}

/// How JSON spells a value such as a verdict or a severity, without quotes. `None` gives no text.
pub(super) fn json_name(value: impl serde::Serialize) -> String {
    plain_text(&json!(value))
}

pub(super) fn gbps(value: f32) -> String {
    crate::units::figure(value.into())
}
