//! Reads a run that was saved with `--json`, within limits on its size.
//!
//! A fleet's pairs can be gigabytes of text, and take a few bytes each in memory. Everything else takes many
//! times its text, so far less of that is allowed.

use super::{json, tables};
use crate::host::input::{self, Input};
use crate::host::snapshot::Snapshot;
use crate::model::fleet::{MAX_PAIRS, Pairs, PairsReader};
use crate::model::journal::Replay;
use crate::model::run::{Fields, Run, SCHEMA};
use serde::Deserializer;
use serde::de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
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
        Document::Whole(fields, _) if fields.contains_key(SNAPSHOT_MARK) => {
            let json = serde_json::to_vec(&fields)?;
            Ok(Saved::Snapshot(Snapshot::parse(&json).map_err(io::Error::other)?.into()))
        }
        document => Ok(Saved::Run(run_of(document)?.into())),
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
    read_document(from).and_then(run_of)
}

enum Document {
    /// The fields, which include `schema` or a snapshot's mark, and apart from them the pairs.
    Whole(Fields, Option<Pairs>),
    /// The journal of a `mesh` whose document has no end.
    CutShort(Replay),
}

fn read_document(mut from: impl BufRead) -> io::Result<Document> {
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

fn run_of(document: Document) -> io::Result<Run> {
    let (fields, pairs) = match document {
        Document::Whole(fields, pairs) => (fields, pairs),
        Document::CutShort(journal) => return Ok(json::cut_short(journal)),
    };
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

/// Other lines may surround the document, since `2>&1` puts progress and warnings in the same file.
fn parse(mut from: impl BufRead) -> io::Result<Document> {
    if !input::skip_to_json(&mut from, MAX_OTHER_TEXT)? {
        return Err(not_a_run("no line starts a JSON document"));
    }
    let (journal, start) = json::read_journal(&mut from, MAX_BYTES)?;
    let mut from = start.as_slice().chain(from);
    let (used, mut fields) = (Cell::default(), Fields::new());
    let mut json = serde_json::Deserializer::from_reader(LimitedReader { from: &mut from, used: &used });
    let pairs = match (json.deserialize_map(DocumentVisitor { fields: &mut fields, used: &used }), journal) {
        (Err(error), _) if error.is_io() => return Err(error.into()),
        (Err(_), Some(journal)) => return Ok(Document::CutShort(journal)),
        (Err(error), _) if fields.contains_key("schema") || error.is_eof() => return Err(malformed(error)),
        (Ok(pairs), _) if fields.contains_key("schema") || fields.contains_key(SNAPSHOT_MARK) => pairs,
        _ => return Err(not_a_run("it has no `schema` field")),
    };
    // Showing only the first run could hide a later failure.
    if input::skip_to_json(&mut from, MAX_OTHER_TEXT)? {
        return Err(io::Error::other("it holds more than one JSON document; save each run in its own file"));
    }
    Ok(Document::Whole(fields, pairs))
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

/// Passes over the journal of a document that another program has laid out anew. Such a document is whole, so
/// the rest of it holds all that the journal does. Only one entry at a time counts against the limits.
struct SkipJournal<'a>(&'a Cell<Used>);

impl<'de> DeserializeSeed<'de> for SkipJournal<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for SkipJournal<'_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a list of entries")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let before = self.0.get();
        for _ in 0..MAX_PAIRS {
            if list.next_element::<IgnoredAny>()?.is_none() {
                return Ok(());
            }
            self.0.set(before);
        }
        Err(A::Error::custom(format!("its journal has more than {MAX_PAIRS} entries")))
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
            if name == "journal" {
                map.next_value_seed(SkipJournal(self.used))?;
                continue;
            } else if name != "pairs" || pairs.is_some() {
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
