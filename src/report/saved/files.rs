//! The files that a run writes, each whole or not at all.

use super::{Run, csv, html, prometheus};
use crate::host::whole_file;
use crate::report::{escape, print, print_error};
use std::path::{Path, PathBuf};

/// In place of a file's name.
pub const STDOUT: &str = "-";

#[derive(Clone, Default)]
pub struct Files {
    pub html: Option<PathBuf>,
    pub csv: Option<PathBuf>,
    pub prometheus: Option<PathBuf>,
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

    pub fn takes_stdout(&self) -> bool {
        self.wanted().any(|(path, _)| path == Path::new(STDOUT))
    }

    /// Tries them all, says which failed, and returns whether none did.
    pub fn write(&self, run: &Run) -> bool {
        let mut all = true;
        for (path, format) in self.wanted() {
            if path == Path::new(STDOUT) {
                print(&format(run));
            } else if let Err(error) = whole_file::write(path, format(run).as_bytes()) {
                print_error(&format!("error: cannot write {}: {error}\n", escape(&path.to_string_lossy())));
                all = false;
            }
        }
        all
    }
}
