//! A run as its JSON document holds it, and the formats that are made from that. Live runs take the same
//! way, so `rdmakit report` cannot show anything else than the run did.

mod csv;
mod files;
#[cfg(test)]
mod fuzz;
mod grid;
mod heat_map;
mod html;
mod plot;
mod prometheus;
mod reading;
#[cfg(test)]
mod tests;
mod text;

pub use files::Files;
#[cfg(test)]
pub use fuzz::check_formats;
pub(super) use heat_map::draw as heat_map;

use super::out;
use crate::host::input::Input;
use crate::model::fleet::Fleet;
use crate::model::{FindingRecord, Outcome, Verdict};
use serde_json::{Map, Value};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::ExitCode;

type Object = Map<String, Value>;

/// The fields of a result. Scripts count CSV columns, so a new one goes at the end.
const COLUMNS: &str = "op,size,messages,seconds,gbps,mpps,ceiling_gbps,min_us,p50_us,p99_us,max_us,mean_us,\
                       p999_us,direction,qps,depth,post_list,signal_every,inline,events,verified,steady,\
                       partial,lost";
/// A table takes their product, however few of its cells the file fills.
const MOST_RESULTS: usize = 4096;
const MOST_COLUMNS: usize = 128;

pub struct Run {
    command: String,
    verdict: Verdict,
    /// Seconds since 1970.
    time: Option<u32>,
    results: Vec<Object>,
    findings: Vec<FindingRecord>,
    pub fleet: Option<Fleet>,
    /// Whatever else the command wrote, which is shown as it is.
    rest: Object,
}

impl Run {
    /// `-` is standard input.
    pub fn open(path: &Path) -> Result<Self, String> {
        let (input, name) = match path.to_str() {
            Some("-") => (Input::stdin(), "standard input".into()),
            _ => (Input::open(path), path.to_string_lossy()),
        };
        let run =
            input.map_err(|error| error.to_string()).and_then(|input| Self::read(BufReader::new(input)));
        run.map_err(|why| format!("{name}: {why}"))
    }

    /// Only `schema` and `verdict` are required, and that must stay so for old files to open.
    pub fn read(from: impl BufRead) -> Result<Self, String> {
        use reading::{optional, required};
        let (mut rest, pairs) = reading::fields(from)?;
        let fields = &mut rest;
        let schema: u32 = required(fields, "schema")?;
        if schema != 1 {
            return Err(format!("the run has schema {schema}, which needs a later rdmakit"));
        }
        let has_pairs = pairs.is_some();
        let fleet = Fleet {
            hosts: optional(fields, "hosts")?,
            rails: optional(fields, "rails")?,
            culprits: optional(fields, "culprits")?,
            many_to_one: optional(fields, "many_to_one")?,
            pairs: pairs.unwrap_or_default(),
        };
        let run = Self {
            command: optional::<Option<_>>(fields, "command")?.unwrap_or_else(|| "run".into()),
            verdict: required(fields, "verdict")?,
            time: optional(fields, "time")?,
            results: optional(fields, "results")?,
            findings: optional(fields, "findings")?,
            fleet: Some(fleet).filter(|fleet| has_pairs || !fleet.culprits.is_empty()),
            rest,
        };
        if run.results.len() > MOST_RESULTS || run.columns().len() > MOST_COLUMNS {
            return Err(format!("a run has at most {MOST_RESULTS} results, of {MOST_COLUMNS} fields in all"));
        }
        Ok(run)
    }

    /// The status tells whether showing it worked, and not how the run went.
    pub fn show(&self, files: &Files) -> ExitCode {
        if !files.stdout_is_taken {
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
    // It is repeated for all that lies below it.
    let place = clip(&place);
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

/// For a name that is shown many times over.
fn clip(name: &str) -> String {
    name.chars().take(255).collect()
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
