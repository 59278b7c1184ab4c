//! Finds the few lines of a log that are worth parsing, at close to the speed of reading it.
//!
//! Whole blocks are searched for the shapes' anchors at once, and only the line around a hit is looked at.

use super::pattern::Pattern;
use super::shapes::{self, FREQUENT};
use aho_corasick::{AhoCorasick, MatchKind};
use memchr::{memchr_iter, memchr2, memrchr2};
use regex::bytes::Captures;
use std::io::{self, ErrorKind, Read};

/// Small enough to stay in the processor's cache between reading and searching.
const BLOCK: usize = 128 << 10;
/// How much of a very long line is taken on each side of a hit.
const BEFORE: usize = 2048;
const AFTER: usize = 4096;

/// Colour codes, also as syslog and JSON write them; JSON's other escapes; and whatever is not printable.
static NOISE: Pattern = Pattern::new(r"(?:\x1b|#033|\\u001b)\[[0-9;?]*[A-Za-z]|\\u003[ce]|\\[nr]\x22|[^ -~]");

/// Printable ASCII, as the program wrote it.
fn clean(line: &[u8]) -> String {
    let kept = NOISE.regex().replace_all(line, |noise: &Captures| match &noise[0] {
        br"\u003c" => "<",
        br"\u003e" => ">",
        b"\t" | [b'\\', _, b'"'] => " ",
        _ => "",
    });
    String::from_utf8_lossy(&kept).into_owned()
}

fn searcher(anchors: &[&str]) -> AhoCorasick {
    let built = AhoCorasick::builder().match_kind(MatchKind::LeftmostFirst).build(anchors);
    built.expect("a few short anchors are within every limit")
}

pub struct Scanner {
    anchors: Vec<&'static str>,
    /// How many more lines each anchor may find.
    allowances: Vec<u64>,
    searcher: AhoCorasick,
    buffer: Vec<u8>,
}

/// Turns the no-break spaces of a log that was copied from a web page into spaces, which the anchors have.
/// Returns the new length.
fn with_plain_spaces(text: &mut [u8]) -> usize {
    let (mut read, mut written) = (0, 0);
    loop {
        let found = memchr::memmem::find(&text[read..], "\u{a0}".as_bytes());
        let length = found.unwrap_or(text.len() - read);
        if written < read {
            text.copy_within(read..read + length, written);
        }
        (read, written) = (read + length + 2, written + length);
        if found.is_none() {
            return written;
        }
        text[written] = b' ';
        written += 1;
    }
}

impl Scanner {
    pub fn new() -> Self {
        let anchors = shapes::anchors();
        let allowance = |anchor| FREQUENT.iter().find(|row| row.0 == anchor).map_or(u64::MAX, |row| row.1);
        Self {
            allowances: anchors.iter().copied().map(allowance).collect(),
            searcher: searcher(&anchors),
            anchors,
            buffer: vec![0; BEFORE + AFTER + BLOCK],
        }
    }

    /// Calls `visit` with the number and the text of each line that has an anchor. `visit` returns how many
    /// of the next lines it wants too. Gives the number of lines, and the error if one ended the reading.
    pub fn scan(
        &mut self,
        from: &mut dyn Read,
        visit: &mut dyn FnMut(u64, &str) -> usize,
    ) -> (u64, Option<io::Error>) {
        // Positions in the buffer: the end of its data, of the search, and of the last line visited.
        let (mut filled, mut searched, mut visited) = (0, 0, 0);
        let (mut line, mut wanted) = (1, 0usize);
        loop {
            let (count, error) = match from.read(&mut self.buffer[filled..]) {
                Ok(count) => (count, None),
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => (0, Some(error)),
            };
            // A no-break space may be split between two reads.
            let fresh = filled.saturating_sub(1).max(searched);
            filled = fresh + with_plain_spaces(&mut self.buffer[fresh..filled + count]);
            // A hit before this position has all the text that belongs to it in the buffer.
            let complete = if count == 0 { filled } else { self.end_of_complete_lines(filled) };
            while let Some(hit) = self.next_hit(searched, complete, filled, wanted > 0) {
                let (data, earliest) = (&self.buffer[..filled], hit.saturating_sub(BEFORE).max(visited));
                let start =
                    memrchr2(b'\n', b'\r', &data[earliest..hit]).map_or(earliest, |at| earliest + at + 1);
                let latest = filled.min(hit + AFTER);
                let end = memchr2(b'\n', b'\r', &data[hit..latest]).map_or(latest, |at| hit + at);
                line += memchr_iter(b'\n', &data[searched..hit]).count() as u64;
                wanted = visit(line, &clean(&data[start..end])).max(wanted.saturating_sub(1));
                (searched, visited) = (end, end);
            }
            let done = complete.max(searched);
            line += memchr_iter(b'\n', &self.buffer[searched..done]).count() as u64;
            if count == 0 {
                let is_last_line_empty = self.buffer[..filled].last().is_none_or(|&byte| byte == b'\n');
                return (line - u64::from(is_last_line_empty), error);
            }
            let dropped = done.saturating_sub(BEFORE);
            self.buffer.copy_within(dropped..filled, 0);
            (filled, searched, visited) = (filled - dropped, done - dropped, visited.saturating_sub(dropped));
        }
    }

    fn end_of_complete_lines(&self, filled: usize) -> usize {
        let earliest = filled.saturating_sub(AFTER);
        memrchr2(b'\n', b'\r', &self.buffer[earliest..filled]).map_or(earliest, |at| earliest + at + 1)
    }

    /// The first position from `start` up to `limit` that has an anchor, or with `any_line` any text.
    fn next_hit(&mut self, start: usize, limit: usize, filled: usize, any_line: bool) -> Option<usize> {
        if any_line {
            return (start..limit).find(|&at| !matches!(self.buffer[at], b'\n' | b'\r'));
        }
        let hit =
            self.searcher.find(&self.buffer[start..filled]).filter(|hit| start + hit.start() < limit)?;
        let anchor = hit.pattern().as_usize();
        self.allowances[anchor] -= 1;
        if self.allowances[anchor] == 0 {
            self.allowances.remove(anchor);
            self.anchors.remove(anchor);
            self.searcher = searcher(&self.anchors);
        }
        Some(start + hit.start())
    }
}
