//! The options that say where a report goes: `--json`, `--html`, `--csv` and `--prometheus`.

use super::Usage;
use crate::host::output::{self, FileArgument, STDOUT};
use crate::model::Target;
use crate::report::{Files, Report, Style};
use clap::Args;
use std::path::{Path, PathBuf};

/// A name that ends in one of these is taken for a file's, though it could be a host's.
const FILE_ENDINGS: [&str; 6] = [".csv", ".htm", ".html", ".prom", ".tmp", ".txt"];

#[derive(Args)]
#[command(next_help_heading = "Report")]
pub struct OutputOptions {
    /// Print one JSON document, on failure too
    #[arg(long)]
    json: bool,
    /// Fail on warnings
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    pub files: FileOptions,
}

impl OutputOptions {
    /// Starts the report, once it is sure that its files and the command's `other_output` can be written,
    /// and that none of them is one of the `inputs`.
    pub fn report(
        &self,
        command: &'static str,
        inputs: &[FileArgument],
        other_output: Option<FileArgument>,
    ) -> Result<Report, Usage> {
        let json = self.json.then_some(("--json", Path::new(STDOUT)));
        let files = self.files.check(inputs, json.into_iter().chain(other_output).collect())?;
        Ok(Report::new(command, Style { json: self.json, strict: self.strict }).with_files(files))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Report")]
pub struct FileOptions {
    /// Also write the report as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the figures as CSV, to FILE.csv or else in place of the report
    #[arg(long, value_name = "FILE.csv", num_args = 0..=1, default_missing_value = STDOUT)]
    #[arg(value_parser = csv_file)]
    csv: Option<PathBuf>,
    /// Also write metrics for node_exporter's textfile collector
    #[arg(long, value_name = "FILE")]
    prometheus: Option<PathBuf>,
}

/// The file of `--csv` is optional, so the host or the saved run that follows must not pass for one.
fn csv_file(text: &str) -> Result<PathBuf, &'static str> {
    let is_path = text.contains('/') && !text.ends_with(".json");
    if text == STDOUT || is_path || text.to_ascii_lowercase().ends_with(".csv") {
        return Ok(text.into());
    }
    Err("expected a name that ends in .csv; for standard output, put --csv last")
}

impl FileOptions {
    fn given(&self) -> impl Iterator<Item = FileArgument<'_>> {
        [("--html", &self.html), ("--csv", &self.csv), ("--prometheus", &self.prometheus)]
            .into_iter()
            .filter_map(|(option, path)| Some((option, path.as_deref()?)))
    }

    /// For a test that was given no HOST: `check --html node2` must not pass on loopback.
    pub fn refuse_host_as_file(&self) -> Result<(), Usage> {
        for (option, path) in self.given() {
            let name = path.to_string_lossy();
            let has_ending = FILE_ENDINGS.iter().any(|ending| name.to_ascii_lowercase().ends_with(ending));
            if !has_ending && name.parse::<Target>().is_ok() {
                return Err(Usage(format!(
                    "{option} needs a file's name, and `{name}` looks like the HOST; write `{name} {option} \
                     FILE`, or `{option} ./{name}` for a file of that name"
                )));
            }
        }
        Ok(())
    }

    /// `outputs` are those that the command has beside these files.
    pub fn check<'a>(
        &'a self,
        inputs: &[FileArgument],
        mut outputs: Vec<FileArgument<'a>>,
    ) -> Result<Files, Usage> {
        outputs.extend(self.given());
        output::check(&outputs, inputs).map_err(Usage)?;
        Ok(Files {
            html: self.html.clone(),
            csv: self.csv.clone(),
            prometheus: self.prometheus.clone(),
            stdout_is_taken: outputs.iter().any(|(_, path)| output::is_stdout(path)),
        })
    }
}
