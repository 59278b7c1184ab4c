//! Writes a run to the files that `--html`, `--csv` and `--prometheus` name.

use super::{csv, escape, html, print, print_error, prometheus};
use crate::host::output;
use crate::model::run::Run;
use std::path::PathBuf;

/// Files that [`output::check`] has accepted.
#[derive(Default)]
pub struct Files {
    pub html: Option<PathBuf>,
    pub csv: Option<PathBuf>,
    pub prometheus: Option<PathBuf>,
    /// A document goes to standard output, so the report for people must not.
    pub stdout_is_taken: bool,
}

pub(super) type Format = fn(&Run) -> String;

impl Files {
    /// Tries every file, prints an error for each that fails, and returns whether all were written.
    pub(super) fn write(&self, run: &Run) -> bool {
        let formats: [(_, Format); 3] =
            [(&self.html, html::page), (&self.csv, csv::table), (&self.prometheus, prometheus::metrics)];
        let mut all_written = true;
        for (path, format) in formats {
            let Some(path) = path else { continue };
            if output::is_stdout(path) {
                print(&format(run));
            } else if let Err(error) = output::write(path, format(run).as_bytes(), output::PUBLIC) {
                print_error(&format!("error: cannot write {}: {error}\n", escape(&path.to_string_lossy())));
                all_written = false;
            }
        }
        all_written
    }
}
