//! Reading a run's JSON within bounds. A fleet's pairs can be gigabytes of text and are kept in a few bytes
//! each; all else takes many times its text, so there may be far less of it.

use super::Object;
use crate::host::input;
use crate::model::fleet::{PairList, Pairs};
use serde::Deserializer;
use serde::de::{DeserializeOwned, MapAccess, Visitor};
use std::cell::Cell;
use std::io::{self, BufRead, Read};

const MOST_BYTES: u64 = 64 << 20;
const MOST_VALUES: u64 = 2_000_000;
/// A pair that is longer than this has more in it than a pair does.
const LONGEST_PAIR: u64 = 2048;

/// What has been read, apart from pairs.
#[derive(Clone, Copy, Default)]
struct Used {
    bytes: u64,
    values: u64,
}

struct Meter<'a, R>(R, &'a Cell<Used>);

impl<R: Read> Read for Meter<'_, R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let (count, mut used) = (self.0.read(out)?, self.1.get());
        used.bytes += count as u64;
        used.values += out[..count].iter().filter(|byte| matches!(byte, b'{' | b'[' | b',')).count() as u64;
        self.1.set(used);
        if used.bytes > MOST_BYTES || used.values > MOST_VALUES {
            let limit = format!("{} MiB and {MOST_VALUES} values", MOST_BYTES >> 20);
            return Err(io::Error::other(format!("beside its pairs, a run has at most {limit}")));
        }
        Ok(count)
    }
}

struct Fields<'a>(&'a Cell<Used>, &'a mut Object);

impl<'de> Visitor<'de> for Fields<'_> {
    type Value = Option<Pairs>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let (fields, mut pairs) = (self.1, None);
        while let Some(name) = map.next_key::<String>()? {
            if name != "pairs" || pairs.is_some() {
                fields.insert(name, map.next_value()?);
                continue;
            }
            let mut before = self.0.get();
            pairs = map.next_value_seed(PairList(|| {
                if self.0.get().bytes - before.bytes > LONGEST_PAIR {
                    before = self.0.get();
                }
                self.0.set(before);
            }))?;
        }
        Ok(pairs)
    }
}

/// How much text may come before or after the document.
const MOST_OTHER_TEXT: u64 = 16 << 20;

fn malformed(why: impl std::fmt::Display) -> String {
    format!("not a whole run as `--json` prints it: {why}")
}

fn not_a_run(why: &str) -> String {
    format!("it is not a saved run, as {why}; save one with `rdmakit COMMAND --json > run.json`")
}

/// Takes a field out of `fields`.
pub(super) fn required<T: DeserializeOwned>(fields: &mut Object, name: &str) -> Result<T, String> {
    let value = fields.remove(name).ok_or_else(|| malformed(format!("it has no `{name}`")))?;
    serde_json::from_value(value).map_err(|error| malformed(format!("in `{name}`, {error}")))
}

pub(super) fn optional<T: DeserializeOwned + Default>(fields: &mut Object, name: &str) -> Result<T, String> {
    if fields.contains_key(name) { required(fields, name) } else { Ok(T::default()) }
}

/// The document's fields, and apart from them its pairs.
pub(super) fn fields(mut from: impl BufRead) -> Result<(Object, Option<Pairs>), String> {
    let start = from.fill_buf().map_err(|error| error.to_string())?;
    // PowerShell saves a command's output so.
    if input::utf16(start).is_some() {
        return parse(input::text(from, MOST_BYTES).map_err(|error| error.to_string())?.as_bytes());
    } else if start.starts_with("\u{feff}".as_bytes()) {
        from.consume(3);
    }
    parse(from)
}

/// Other lines may surround the document, since `2>&1` puts progress and warnings in the same file.
fn parse(mut from: impl BufRead) -> Result<(Object, Option<Pairs>), String> {
    let next_document =
        |from: &mut _| input::skip_to_json(from, MOST_OTHER_TEXT).map_err(|error| error.to_string());
    if !next_document(&mut from)? {
        return Err(not_a_run("no line starts a JSON document"));
    }
    let (used, mut fields) = (Cell::default(), Object::new());
    let mut json = serde_json::Deserializer::from_reader(Meter(&mut from, &used));
    match json.deserialize_map(Fields(&used, &mut fields)) {
        Err(error) if error.is_io() => Err(io::Error::from(error).to_string()),
        Err(error) if fields.contains_key("schema") || error.is_eof() => Err(malformed(error)),
        Ok(pairs) if fields.contains_key("schema") => match next_document(&mut from)? {
            // Showing only the first could hide a later failure.
            true => Err("it holds more than one JSON document; save each run in a file of its own".into()),
            false => Ok((fields, pairs)),
        },
        _ => Err(not_a_run("it has no `schema` field")),
    }
}
