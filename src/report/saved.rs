//! Reads a run that was saved with `--json`, within limits on its size.
//!
//! A fleet's pairs can be gigabytes of text, and take a few bytes each in memory. Everything else takes many
//! times its text, so far less of that is allowed.

use super::tables;
use crate::host::input::{self, Input};
use crate::host::snapshot::Snapshot;
use crate::model::fleet::{Pairs, PairsReader};
use crate::model::run::{Fields, Run, SCHEMA};
use serde::Deserializer;
use serde::de::{MapAccess, Visitor};
use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

/// The field that tells a snapshot from a run.
const SNAPSHOT_MARK: &str = "rdmakit_snapshot";
const MAX_BYTES: u64 = 64 << 20;
const MAX_VALUES: u64 = 2_000_000;
/// A pair with more text than this holds something else too, and counts against the limits above.
const MAX_PAIR_BYTES: u64 = 2048;
/// A table has results times columns cells, however few of them the file fills.
const MAX_RESULTS: usize = 4096;
const MAX_RAILS: usize = 1024;
const MAX_COLUMNS: usize = 128;
/// How much other text may come before or after the document.
const MAX_OTHER_TEXT: u64 = 16 << 20;

/// Either kind of file that the program saves.
pub enum Saved {
    Run(Box<Run>),
    Snapshot(Box<Snapshot>),
}

/// `-` is standard input. The error names the file.
pub fn open(path: &Path) -> Result<Run, String> {
    open_with(path, read)
}

/// As [`open`], for a file that may be a snapshot instead.
pub fn open_any(path: &Path) -> Result<Saved, String> {
    open_with(path, |from| match read_document(from)? {
        (fields, _) if fields.contains_key(SNAPSHOT_MARK) => {
            let json = serde_json::to_vec(&fields)?;
            Ok(Saved::Snapshot(Snapshot::parse(&json).map_err(io::Error::other)?.into()))
        }
        (fields, pairs) => Ok(Saved::Run(run_of(fields, pairs)?.into())),
    })
}

fn open_with<T>(path: &Path, read: impl FnOnce(BufReader<Input>) -> io::Result<T>) -> Result<T, String> {
    let (input, name) = match path.to_str() {
        Some("-") => (Input::stdin(), "standard input".into()),
        _ => (Input::open(path), path.to_string_lossy()),
    };
    input.and_then(|input| read(BufReader::new(input))).map_err(|why| format!("{name}: {why}"))
}

pub fn read(from: impl BufRead) -> io::Result<Run> {
    read_document(from).and_then(|(fields, pairs)| run_of(fields, pairs))
}

fn read_document(mut from: impl BufRead) -> io::Result<(Fields, Option<Pairs>)> {
    let start = from.fill_buf()?;
    // PowerShell saves a command's output as UTF-16.
    if input::utf16(start).is_some() {
        parse(input::text(from, MAX_BYTES)?.as_bytes())
    } else {
        let byte_order_mark = if start.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 };
        from.consume(byte_order_mark);
        parse(from)
    }
}

fn run_of(fields: Fields, pairs: Option<Pairs>) -> io::Result<Run> {
    if !fields.contains_key("schema") {
        return Err(io::Error::other(
            "it is a snapshot and not a saved run; `rdmakit doctor --replay` reads it",
        ));
    } else if fields["schema"] != SCHEMA {
        let schema = &fields["schema"];
        return Err(io::Error::other(format!("the run has schema {schema}, which needs a later rdmakit")));
    }
    let run = Run::from_fields(fields, pairs).map_err(malformed)?;
    let of_rails: Vec<_> =
        run.rails.iter().flat_map(|rail| rail.results.clone().unwrap_or_default()).collect();
    let is_too_large = |results| tables::columns(results).len() > MAX_COLUMNS || results.len() > MAX_RESULTS;
    if is_too_large(&run.results) || is_too_large(&of_rails) || run.rails.len() > MAX_RAILS {
        let limit = format!(
            "a run has at most {MAX_RAILS} rails and {MAX_RESULTS} results, of {MAX_COLUMNS} fields in all"
        );
        return Err(io::Error::other(limit));
    }
    Ok(run)
}

/// The document's fields, which include `schema` or a snapshot's mark, and apart from them its pairs. Other
/// lines may surround the document, since `2>&1` puts progress and warnings in the same file.
fn parse(mut from: impl BufRead) -> io::Result<(Fields, Option<Pairs>)> {
    if !input::skip_to_json(&mut from, MAX_OTHER_TEXT)? {
        return Err(not_a_run("no line starts a JSON document"));
    }
    let (used, mut fields) = (Cell::default(), Fields::new());
    let mut json = serde_json::Deserializer::from_reader(LimitedReader { from: &mut from, used: &used });
    let pairs = match json.deserialize_map(DocumentVisitor { fields: &mut fields, used: &used }) {
        Err(error) if error.is_io() => return Err(error.into()),
        Err(error) if fields.contains_key("schema") || error.is_eof() => return Err(malformed(error)),
        Ok(pairs) if fields.contains_key("schema") || fields.contains_key(SNAPSHOT_MARK) => pairs,
        _ => return Err(not_a_run("it has no `schema` field")),
    };
    // Showing only the first run could hide a later failure.
    if input::skip_to_json(&mut from, MAX_OTHER_TEXT)? {
        return Err(io::Error::other("it holds more than one JSON document; save each run in its own file"));
    }
    Ok((fields, pairs))
}

fn malformed(why: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("not a whole run as `--json` prints it: {why}"))
}

fn not_a_run(why: &str) -> io::Error {
    io::Error::other(format!("it is not a saved run, as {why}; save one with `--json > run.json`"))
}

/// How much has been read, apart from pairs.
#[derive(Clone, Copy, Default)]
struct Used {
    bytes: u64,
    values: u64,
}

/// Counts what passes through, and fails once that is beyond the limits.
struct LimitedReader<'a, R> {
    from: R,
    used: &'a Cell<Used>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let (count, mut used) = (self.from.read(out)?, self.used.get());
        used.bytes += count as u64;
        used.values += out[..count].iter().filter(|byte| matches!(byte, b'{' | b'[' | b',')).count() as u64;
        self.used.set(used);
        if used.bytes > MAX_BYTES || used.values > MAX_VALUES {
            let limit = format!("{} MiB and {MAX_VALUES} values", MAX_BYTES >> 20);
            return Err(io::Error::other(format!("beside its pairs, a run has at most {limit}")));
        }
        Ok(count)
    }
}

/// Collects the top-level fields, and returns the pairs, whose text it takes off the count in `used`.
struct DocumentVisitor<'a> {
    fields: &'a mut Fields,
    used: &'a Cell<Used>,
}

impl<'de> Visitor<'de> for DocumentVisitor<'_> {
    type Value = Option<Pairs>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut pairs = None;
        while let Some(name) = map.next_key::<String>()? {
            if name != "pairs" || pairs.is_some() {
                self.fields.insert(name, map.next_value()?);
                continue;
            }
            let mut before = self.used.get();
            pairs = map.next_value_seed(PairsReader(|| {
                if self.used.get().bytes - before.bytes > MAX_PAIR_BYTES {
                    before = self.used.get();
                }
                self.used.set(before);
            }))?;
        }
        Ok(pairs)
    }
}
