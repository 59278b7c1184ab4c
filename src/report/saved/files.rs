//! The files that a run writes, each whole or not at all.

use super::{Run, csv, html, prometheus};
use crate::host::output;
use crate::report::{escape, print, print_error};
use std::path::{Path, PathBuf};

#[derive(Clone, Default)]
pub struct Files {
    pub html: Option<PathBuf>,
    pub csv: Option<PathBuf>,
    pub prometheus: Option<PathBuf>,
    /// A document goes to standard output, so the report for people must not.
    pub stdout_is_taken: bool,
}

pub(super) type Format = fn(&Run) -> String;

impl Files {
    fn wanted(&self) -> impl Iterator<Item = (&Path, Format)> {
        let all: [(_, Format); 3] =
            [(&self.html, html::page), (&self.csv, csv::table), (&self.prometheus, prometheus::metrics)];
        all.into_iter().filter_map(|(path, format)| Some((path.as_deref()?, format)))
    }

    pub fn any(&self) -> bool {
        self.wanted().next().is_some()
    }

    /// Tries them all, says which failed, and returns whether none did.
    pub fn write(&self, run: &Run) -> bool {
        let mut all = true;
        for (path, format) in self.wanted() {
            if output::is_stdout(path) {
                print(&format(run));
            } else if let Err(error) = output::write(path, format(run).as_bytes(), output::PUBLIC) {
                print_error(&format!("error: cannot write {}: {error}\n", escape(&path.to_string_lossy())));
                all = false;
            }
        }
        all
    }
}
