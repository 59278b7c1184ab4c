//! `rdmakit report`: shows a saved run, or writes it in another format.

use super::Usage;
use super::output_options::FileOptions;
use crate::report::{saved, show_saved};
use clap::Args;
use std::path::PathBuf;
use std::process::ExitCode;

/// Show a run that was saved with --json, or turn it into another format
#[derive(Args)]
#[command(after_help = "\
Examples:
  rdmakit report run.json
  rdmakit report run.json --html run.html --csv run.csv")]
pub struct Report {
    /// What a command printed with --json, or - for standard input
    #[arg(value_name = "RUN.json")]
    run: PathBuf,
    #[command(flatten)]
    files: FileOptions,
}

impl Report {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        let input = (self.run.as_os_str() != "-").then_some(("the saved run", &*self.run));
        let files = self.files.check(input.as_slice(), Vec::new())?;
        Ok(show_saved(&saved::open(&self.run).map_err(Usage)?, &files))
    }
}
