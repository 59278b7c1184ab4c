//! Reads logs into a [`Log`]: finds the lines worth parsing, splits them into messages, and matches each
//! message against the known shapes.

mod context;
mod decode;
mod fields;
mod links;
mod pattern;
mod prefixes;
mod scanner;
mod sequels;
pub(super) mod shapes;

pub use decode::decode;
pub(super) use fields::AMPLE_MEMLOCK_KIB;

use super::event::{Entry, Event, Library, Path, Place, What, Writer};
use super::facts::Topic;
use super::log::Log;
use aho_corasick::AhoCorasick;
use links::{Links, State};
use pattern::{Fields, Pattern};
use scanner::Scanner;
use sequels::{DUMP_LINES, Sequels};
use shapes::{Meaning, SHAPES, Shape};
use std::io::{self, Read};
use std::ops::Range;
use std::sync::LazyLock;

/// The most of a line that is quoted, and how much of that may come before the matched text.
const QUOTE: usize = 700;
const QUOTE_BEFORE: usize = 260;

/// The levels at which libraries tell of calls that they can do without, and of routine completions.
static LOW_LEVEL: Pattern = Pattern::new(r"NCCL (?:INFO|TRACE) |UCX +(?:INFO|DEBUG|TRACE|REQ|DATA|ASYNC) ");
static REPEATED: Pattern = Pattern::new(r"\[repeated \d+x across cluster\]");

/// Has a pattern for each row of `SHAPES`.
static ANCHORS: LazyLock<AhoCorasick> = LazyLock::new(|| {
    AhoCorasick::new(SHAPES.iter().map(|shape| shape.anchor)).expect("short anchors are within every limit")
});

pub(super) fn shape_of(text: &str) -> Option<(&'static Shape, Fields<'_>)> {
    let mut is_anchored = [false; SHAPES.len()];
    ANCHORS.find_overlapping_iter(text).for_each(|hit| is_anchored[hit.pattern()] = true);
    let mut candidates = SHAPES.iter().zip(is_anchored).filter(|(_, is_anchored)| *is_anchored);
    candidates.find_map(|(shape, _)| Some((shape, shape.pattern.find(text)?)))
}

pub struct Reader {
    scanner: Scanner,
    parser: Parser,
}

impl Reader {
    pub fn new() -> Self {
        Self { scanner: Scanner::new(), parser: Parser::default() }
    }

    /// Adds one log. What was read before an error is kept.
    pub fn read(&mut self, name: &str, from: &mut dyn Read) -> io::Result<()> {
        let parser = &mut self.parser;
        parser.log.files.push(name.into());
        let (lines, error) = self.scanner.scan(from, &mut |number, line| parser.line(number, line));
        parser.log.lines += lines;
        parser.sequels.finish().for_each(|entry| parser.log.add(entry));
        error.map_or(Ok(()), Err)
    }

    pub fn finish(self) -> Log {
        self.parser.log
    }
}

/// What one process wrote of a line.
struct Message<'a> {
    line: &'a str,
    number: u64,
    /// From its header, if it has one, to the next header.
    range: Range<usize>,
    /// Where its time stamp may start.
    stamp_from: usize,
    writer: Writer,
    pid: Option<u32>,
}

#[derive(Default)]
struct Parser {
    log: Log,
    links: Links,
    sequels: Sequels,
}

impl Parser {
    /// Returns how many of the following lines are needed, whatever they hold.
    fn line(&mut self, number: u64, line: &str) -> usize {
        let (prefixes, rest) = prefixes::writer(line, self.log.files.len() - 1);
        if let Some(entry) = self.sequels.add_row(line, &prefixes) {
            self.log.add(entry);
        }
        let headers = prefixes::headers(line);
        let end = |index: usize| headers.get(index).map_or(line.len(), |next| next.range.start);
        let writer = prefixes.clone();
        let mut messages = vec![Message { line, number, range: 0..end(0), stamp_from: 0, writer, pid: None }];
        for (index, header) in headers.iter().enumerate() {
            let follows_text = header.range.start > line.len() - rest.len();
            let host = header.host.as_ref();
            let host = host.map(|host| context::host_of(&mut self.log, host, header.pid, follows_text));
            if let Some(host) = &host {
                self.log.facts.learn(Topic::File, prefixes.file, host.as_str());
                self.log.add_writer(host);
                if index == 0 {
                    context::learn_labels(&mut self.log, &prefixes, host);
                }
            }
            let writer = Writer { host, has_header: true, file: prefixes.file, ..Writer::default() };
            let range = header.range.start..end(index + 1);
            let stamp_from = if index == 0 { 0 } else { range.start.saturating_sub(32) };
            messages.push(Message { line, number, range, stamp_from, writer, pid: header.pid });
        }
        let meanings: Vec<_> = messages.into_iter().filter_map(|one| self.message(one, &prefixes)).collect();
        self.log.known_lines += u64::from(!headers.is_empty() || !meanings.is_empty());
        if meanings.contains(&Meaning::StartOfDump) { DUMP_LINES } else { 0 }
    }

    fn message(&mut self, mut message: Message, prefixes: &Writer) -> Option<Meaning> {
        let text = &message.line[message.range.clone()];
        let (shape, fields) = shape_of(text)?;
        if let Some(own) = fields.host("own_name") {
            message.writer.host = Some(own);
        }
        message.writer.host.iter().for_each(|host| self.log.add_writer(host));
        self.log.has_nccl_info |= text.contains("NCCL INFO");
        self.log.is_folded |= REPEATED.find(text).is_some();
        context::learn(&mut self.log, &fields, message.writer.host.as_ref(), message.pid);
        let unless_low_level = |what: Option<What>| what.filter(|_| LOW_LEVEL.find(text).is_none());
        let what = match shape.meaning {
            Meaning::Is(what @ (What::Crash | What::OutOfMemory | What::Echo)) => {
                unless_low_level(Some(what))
            }
            Meaning::Is(what) => Some(what),
            Meaning::FailedCompletion => unless_low_level(fields::completion(&fields)),
            Meaning::FailedCall => unless_low_level(fields::call(&fields)),
            Meaning::AsyncEvent => fields::async_event(&fields),
            Meaning::CmEvent => fields::cm_event(&fields),
            Meaning::StartOfDump => Some(What::Completion(None)),
            Meaning::CableUnplugged | Meaning::AdapterFound => Some(What::LinkDown),
            Meaning::PathOfCompletion => {
                let mut entry = self.sequels.take_completion(message.writer.host.as_ref(), message.pid)?;
                fields::add_path(&mut entry.event.path, &fields);
                let second = &text[fields.range().start..];
                entry.quote = format!("{} ... {}", entry.quote, &second[..second.len().min(QUOTE_BEFORE)]);
                self.log.add(entry);
                None
            }
            Meaning::Context | Meaning::Harmless => None,
        };
        let entry = what.map(|what| message.entry(what, shape.library, &fields));
        if let Some(entry) = entry.and_then(|entry| self.complete(entry, shape.meaning, text, prefixes)) {
            self.log.add(entry);
        }
        Some(shape.meaning)
    }

    /// Returns the entry that is ready to be kept, if any. Some wait for further lines, and some are routine.
    fn complete(&mut self, entry: Entry, meaning: Meaning, text: &str, prefixes: &Writer) -> Option<Entry> {
        let function = || (entry.host().cloned(), entry.event.path.function.clone());
        let (is_real, state) = match (entry.event.library, meaning) {
            (_, Meaning::StartOfDump) => return self.sequels.await_rows(entry, prefixes.clone()),
            (Library::Ucx, Meaning::FailedCompletion) => return self.sequels.await_path(entry),
            (_, Meaning::AdapterFound) => {
                self.links.set(function(), State::Found(entry.first.time));
                return None;
            }
            (_, Meaning::CableUnplugged) => {
                (self.links.was_cabled(&function(), prefixes::uptime(text)), State::Down)
            }
            (Library::Kernel, Meaning::Is(What::LinkDown)) => {
                (self.links.is_loss(&function(), entry.first.time, prefixes::uptime(text)), State::Down)
            }
            (Library::Kernel, Meaning::Is(What::LinkUp)) => (true, State::Up),
            _ => return Some(entry),
        };
        is_real.then(|| self.links.set(function(), state)).map(|()| entry)
    }
}

impl Message<'_> {
    fn entry(self, what: What, library: Library, fields: &Fields) -> Entry {
        let (Self { line, range, .. }, mut path) = (&self, Path::default());
        let text = &line[range.clone()];
        fields::add_path(&mut path, fields);
        // NCCL prints GIDs with a completion only on RoCE.
        if library == Library::Nccl && matches!(what, What::Completion(_)) && path.local_gid.is_some() {
            path.is_roce = Some(true);
        }
        let matched = range.start + fields.range().start;
        let time = prefixes::time(&line[self.stamp_from..matched]);
        let place = Place { file: self.writer.file, line: self.number, time };
        let start = matched.saturating_sub(QUOTE_BEFORE).max(self.stamp_from);
        let quote = line[start..range.end.min(start + QUOTE)].trim().into();
        let (has_ample_memlock, hides_others) =
            (fields::has_ample_memlock(text), REPEATED.find(text).is_some());
        Entry {
            event: Event { what, library, writer: self.writer, path, has_ample_memlock, hides_others },
            first: place,
            last: place,
            pid: self.pid,
            quote,
            lines: 1,
            lines_of_process: 1,
        }
    }
}
