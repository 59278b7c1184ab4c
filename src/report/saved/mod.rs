//! A run as its JSON document holds it, and the formats that are made from that. Live runs take the same
//! way, so `rdmakit report` cannot show anything else than the run did.

mod csv;
mod files;
mod grid;
mod heat_map;
mod html;
mod plot;
mod prometheus;
#[cfg(test)]
mod tests;
mod text;

pub use files::{Files, STDOUT};
pub(super) use heat_map::draw as heat_map;

use super::{Verdict, out};
use crate::diagnose::{Outcome, Told};
use crate::fleet::record::{self, Fleet};
use serde::Deserialize;
use serde_json::{Map, Value};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::ExitCode;

type Object = Map<String, Value>;

/// The fields of a result. Scripts count CSV columns, so a new one goes at the end.
const COLUMNS: &str = "op,size,messages,seconds,gbps,mpps,ceiling_gbps,min_us,p50_us,p99_us,max_us,mean_us,p999_us,\
    direction,qps,depth,post_list,signal_every,inline,events,verified,steady,partial,lost";

pub struct Run {
    command: String,
    verdict: Verdict,
    /// Seconds since 1970.
    time: Option<u32>,
    results: Vec<Object>,
    findings: Vec<Told>,
    pub fleet: Option<Fleet>,
    /// Whatever else the command wrote, which is shown as it is.
    rest: Object,
}

/// Only `schema` and `verdict` are required, and that must stay so for old files to open.
#[derive(Deserialize)]
struct Written {
    schema: u32,
    verdict: Verdict,
    command: Option<String>,
    time: Option<u32>,
    #[serde(default)]
    results: Vec<Object>,
    #[serde(default)]
    findings: Vec<Told>,
    pairs: Option<record::Pairs>,
    #[serde(default)]
    hosts: Vec<record::Host>,
    #[serde(default)]
    rails: Vec<record::Rail>,
    #[serde(default)]
    culprits: Vec<record::Culprit>,
    #[serde(default)]
    many_to_one: Vec<record::ManyToOne>,
    #[serde(flatten)]
    rest: Object,
}

impl Run {
    pub fn open(path: &Path) -> Result<Self, String> {
        let file = std::fs::File::open(path).map_err(|error| error.to_string());
        file.and_then(|file| Self::read(BufReader::new(file)))
            .map_err(|why| format!("{}: {why}", path.display()))
    }

    pub fn read(mut from: impl BufRead) -> Result<Self, String> {
        if from.fill_buf().map_err(|error| error.to_string())?.starts_with("\u{feff}".as_bytes()) {
            from.consume(3);
        }
        let written: Written = serde_json::from_reader(from)
            .map_err(|error| format!("not a whole run as `--json` prints it, in UTF-8: {error}"))?;
        let Written {
            schema,
            verdict,
            time,
            results,
            findings,
            hosts,
            rails,
            culprits,
            many_to_one,
            rest,
            ..
        } = written;
        if schema != 1 {
            return Err(format!("the run has schema {schema}, which needs a later rdmakit"));
        }
        let pairs = written.pairs.or_else(|| (!culprits.is_empty()).then(Default::default));
        let fleet = pairs.map(|pairs| Fleet { hosts, rails, culprits, many_to_one, pairs });
        let command = written.command.unwrap_or_else(|| "run".into());
        Ok(Self { command, verdict, time, results, findings, fleet, rest })
    }

    /// The status tells whether showing it worked, and not how the run went.
    pub fn show(&self, files: &Files) -> ExitCode {
        if !files.takes_stdout() {
            out::print(&text::whole(self));
        }
        out::exit_code((!files.write(self)).then_some(Outcome::Untested))
    }

    /// Every known field in its place, and then those of a later release.
    fn columns(&self) -> Vec<&str> {
        let all: std::collections::BTreeSet<_> = self.results.iter().flat_map(Map::keys).collect();
        let known = COLUMNS.split(',');
        let later =
            all.into_iter().map(String::as_str).filter(|name| known.clone().all(|column| column != *name));
        known.clone().chain(later).collect()
    }

    /// The results under their heading, as people read them, without the columns that say nothing.
    fn table(&self) -> Vec<Vec<String>> {
        let says = |value: &Value| !value.is_null() && *value != false;
        let mut columns = self.columns();
        columns.retain(|&name| self.results.iter().any(|row| row.get(name).is_some_and(says)));
        let row = |row: &Object| {
            columns.iter().map(|&name| row.get(name).map(scalar).unwrap_or_default()).collect()
        };
        let heading = columns.iter().map(ToString::to_string).collect();
        [heading].into_iter().chain(self.results.iter().map(row)).collect()
    }

    /// The rest of the document, an object a line, each under its place in the document.
    fn details(&self) -> Vec<(String, String)> {
        let mut lines = Vec::new();
        self.rest.iter().for_each(|(name, value)| flatten(name.clone(), value, &mut lines));
        lines
    }

    fn date(&self) -> Option<String> {
        let time = self.time?;
        let (mut year, mut month, mut day) = (1970, 1, time / 86_400);
        loop {
            let leap = year % 4 == 0 && year != 2100;
            let length = [31, 28 + u32::from(leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month - 1];
            if day < length {
                return Some(format!(
                    "{year}-{month:02}-{:02} {:02}:{:02} UTC",
                    day + 1,
                    time / 3600 % 24,
                    time / 60 % 60
                ));
            }
            (year, month, day) = (year + month / 12, month % 12 + 1, day - length);
        }
    }
}

/// Writes the files of a run that has just ended, and returns whether that worked.
pub(super) fn write(mut document: super::json::Document, files: &Files) -> bool {
    // Millions of pairs are not worth a trip through text.
    let fleet = document.fleet.take();
    Run::read(document.to_text().as_bytes())
        .inspect_err(|why| out::print_error(&format!("error: cannot write the report's files: {why}\n")))
        .is_ok_and(|run| files.write(&Run { fleet, ..run }))
}

fn flatten(place: String, value: &Value, lines: &mut Vec<(String, String)>) {
    let nested = |value: &Value| {
        value.is_object() || value.as_array().is_some_and(|all| all.iter().any(Value::is_object))
    };
    match value {
        Value::Object(fields) => {
            let plain = fields.iter().filter(|(_, value)| !nested(value) && !scalar(value).is_empty());
            let plain: Vec<_> = plain.map(|(name, value)| format!("{name} {}", scalar(value))).collect();
            lines.push((place.clone(), plain.join(", ")));
            for (name, value) in fields.iter().filter(|(_, value)| nested(value)) {
                flatten(format!("{place}.{name}"), value, lines);
            }
        }
        Value::Array(all) if nested(value) => {
            all.iter()
                .enumerate()
                .for_each(|(index, value)| flatten(format!("{place}[{index}]"), value, lines));
        }
        _ => lines.push((place, scalar(value))),
    }
}

fn scalar(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::Bool(yes) => if *yes { "yes" } else { "no" }.into(),
        Value::String(text) => text.clone(),
        Value::Array(all) => all.iter().map(scalar).collect::<Vec<_>>().join(" "),
        _ => value
            .as_f64()
            .filter(|&n| value.is_f64() && n > 0.0)
            .map_or_else(|| value.to_string(), crate::units::figure),
    }
}

/// The JSON name of a verdict, a severity or a side.
fn word(value: impl serde::Serialize) -> String {
    serde_json::to_value(value).as_ref().map(scalar).unwrap_or_default()
}

fn gbps(value: f32) -> String {
    crate::units::figure(value.into())
}
