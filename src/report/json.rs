//! A run as one JSON document, for `--json`, written piece by piece. That of `mesh` starts with its journal,
//! one entry a line, while the run goes on.

use crate::diagnose::kinds::INTERRUPTED;
use crate::model::Side;
use crate::model::journal::{Entry, Replay};
use crate::model::run::Run;
use std::cell::Cell;
use std::io::{self, BufRead, Read, Write};

/// How the document of `mesh` starts without a journal.
const HEAD: &str = "{\n  \"schema\": 1,\n  \"command\": \"mesh\",\n";
/// How it starts with one. This is a single line, so that no line of a log can come between its parts.
const JOURNAL_START: &str = "{ \"schema\": 1, \"command\": \"mesh\", \"journal\": [\n";
const JOURNAL_END: &str = "  ],\n";
const LONGEST_LINE: u64 = 64 << 20;

#[derive(Default)]
pub struct Journal {
    has_started: Cell<bool>,
}

impl Journal {
    pub fn write(&self, entries: &mut dyn Iterator<Item = Entry>, out: &mut dyn Write) -> io::Result<()> {
        let mut line = Vec::new();
        for entry in entries {
            line.clear();
            let start = if self.has_started.replace(true) { "   ," } else { JOURNAL_START };
            line.extend(start.bytes());
            serde_json::to_writer(&mut line, &entry)?;
            line.push(b'\n');
            out.write_all(&line)?;
        }
        Ok(())
    }

    /// Writes the document of `run`, or the rest of it if this journal has started it.
    pub fn finish(&self, run: &Run, out: &mut dyn Write) -> io::Result<()> {
        let mut rest = Skipping { out, count: 0 };
        if self.has_started.get() {
            rest.out.write_all(JOURNAL_END.as_bytes())?;
            rest.count = HEAD.len();
        }
        let mut rest = io::BufWriter::with_capacity(1 << 16, rest);
        serde_json::to_writer_pretty(&mut rest, run)?;
        rest.write_all(b"\n").and_then(|()| rest.flush())
    }
}

/// Leaves out the first `count` bytes.
struct Skipping<'a> {
    out: &'a mut dyn Write,
    count: usize,
}

impl Write for Skipping<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let skipped = self.count.min(bytes.len());
        self.count -= skipped;
        self.out.write_all(&bytes[skipped..]).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// Reads the journal, if the document starts with one. Returns it, and what has been read of the rest. Up to
/// `most_other_text` bytes within the journal may be no entries.
pub(super) fn read_journal(
    from: &mut impl BufRead,
    mut most_other_text: u64,
) -> io::Result<(Option<Replay>, Vec<u8>)> {
    let mut line = Vec::new();
    from.by_ref().take(100).read_until(b'\n', &mut line)?;
    if line.trim_ascii() != JOURNAL_START.trim().as_bytes() {
        return Ok((None, line));
    }
    let mut replay = Replay::default();
    loop {
        line.clear();
        from.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)?;
        let text = line.trim_ascii();
        if line.is_empty() || text == JOURNAL_END.trim().as_bytes() {
            return Ok((Some(replay), HEAD.into()));
        }
        match serde_json::from_slice(text.strip_prefix(b",").unwrap_or(text)) {
            Ok(entry) => replay.add(entry).map_err(io::Error::other)?,
            // Other lines are progress or a launcher's words, or the one that was being written at the end.
            Err(_) => {
                let left = most_other_text.checked_sub(line.len() as u64);
                most_other_text = left.ok_or(io::Error::other("its journal holds too much other text"))?;
            }
        }
    }
}

/// The run of which only the journal is left.
pub(super) fn cut_short(journal: Replay) -> Run {
    let (mut run, (fleet, findings)) = (Run::new("mesh"), journal.finish());
    let ending = INTERRUPTED
        .error(Side::Local, "the run was cut short, or still goes on; this is what it had recorded")
        .fix("run it again with more time, or with --quick");
    (run.fleet, run.findings) = (Some(fleet), findings);
    run.findings.push(ending.into());
    run.findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
    run
}
