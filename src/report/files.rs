//! Writes a run to the files that `--html`, `--csv` and `--prometheus` name.

use super::{csv, escape, html, print_error, prometheus, stdio};
use crate::host::output;
use crate::model::run::Run;
use std::io::{self, Write};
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

type Format = fn(&Run, &mut dyn Write) -> io::Result<()>;

impl Files {
    /// Tries every file, prints an error for each that fails, and returns whether all were written.
    pub(super) fn write(&self, run: &Run) -> bool {
        let formats: [(_, Format); 3] = [
            (&self.html, |run, out| out.write_all(html::page(run).as_bytes())),
            (&self.csv, csv::write),
            (&self.prometheus, |run, out| out.write_all(prometheus::metrics(run).as_bytes())),
        ];
        let mut all_written = true;
        for (path, format) in formats {
            let Some(path) = path else { continue };
            if output::is_stdout(path) {
                stdio::print_with(|out| format(run, out));
            } else if let Err(error) = output::write_with(path, &|out| format(run, out), output::PUBLIC) {
                print_error(&format!("error: cannot write {}: {error}\n", escape(&path.to_string_lossy())));
                all_written = false;
            }
        }
        all_written
    }
}
