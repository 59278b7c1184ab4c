//! Completes the events that take several lines, between which other processes may have written: UCX's
//! failed completions, and the dumps of the mlx5 driver.

use super::fields::status_of_syndrome;
use super::pattern::Pattern;
use crate::explain::event::{Entry, HostName, What, Writer};
use std::collections::VecDeque;

const MOST_WAITING: usize = 256;
/// How many lines after the start of a dump are searched for its rows.
pub const DUMP_LINES: usize = 32;

/// A row of 16 bytes, as four words or byte by byte. In the fourth, the eighth byte is the syndrome.
static ROW: Pattern = Pattern::new(concat!(
    r"(?:^|[ :>\]])(?:[\da-f]{8} [\da-f]{6}(?<word>[\da-f]{2}) [\da-f]{8} [\da-f]{8}",
    r"|(?:[\da-f]{2} ){7}(?<byte>[\da-f]{2})(?: [\da-f]{2}){8}) *$",
));

/// The first line of a dump, with the prefixes that its rows will have.
struct Dump {
    entry: Entry,
    prefixes: Writer,
    rows: u8,
}

/// Each method returns the entries that wait no longer.
#[derive(Default)]
pub struct Sequels {
    completions: VecDeque<Entry>,
    dumps: VecDeque<Dump>,
}

impl Sequels {
    pub fn await_path(&mut self, entry: Entry) -> Option<Entry> {
        self.completions.push_back(entry);
        if self.completions.len() > MOST_WAITING { self.completions.pop_front() } else { None }
    }

    /// The last completion of this process. Old versions of UCX give the second line no header.
    pub fn take_completion(&mut self, host: Option<&HostName>, pid: Option<u32>) -> Option<Entry> {
        let is_own = |entry: &Entry| pid.is_none() || (entry.host(), entry.pid) == (host, pid);
        self.completions.remove(self.completions.iter().rposition(is_own)?)
    }

    pub fn await_rows(&mut self, entry: Entry, prefixes: Writer) -> Option<Entry> {
        self.dumps.push_back(Dump { entry, prefixes, rows: 0 });
        if self.dumps.len() > MOST_WAITING { self.dumps.pop_front().map(|dump| dump.entry) } else { None }
    }

    /// Takes `line` as the next row of the oldest dump with the same prefixes, if it is a row.
    pub fn add_row(&mut self, line: &str, prefixes: &Writer) -> Option<Entry> {
        let position = self.dumps.iter().position(|dump| dump.prefixes == *prefixes)?;
        let row = ROW.find(line)?;
        self.dumps[position].rows += 1;
        let mut entry = self.dumps.remove(Some(position).filter(|&at| self.dumps[at].rows == 4)?)?.entry;
        entry.event.what =
            What::Completion(row.text("word").or(row.text("byte")).and_then(status_of_syndrome));
        entry.quote =
            format!("{} ... {}", entry.quote, line[row.range()].trim_start_matches([' ', ':', '>', ']']));
        Some(entry)
    }

    pub fn finish(&mut self) -> impl Iterator<Item = Entry> {
        self.completions.drain(..).chain(self.dumps.drain(..).map(|dump| dump.entry))
    }
}
