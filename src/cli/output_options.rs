//! The options that say where a report goes: `--json`, `--html`, `--csv` and `--prometheus`.

use super::Usage;
use crate::diagnose::kinds;
use crate::host::output::{self, FileArgument, STDOUT};
use crate::model::{Kind, Outcome, Target};
use crate::report::{Files, Ignored, Report, Style};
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
    ignore: IgnoreOption,
    /// Print one line of at most 80 bytes: PASS, or the verdict with the first finding's id and subject
    #[arg(long, conflicts_with = "json")]
    brief: bool,
    #[command(flatten)]
    pub files: FileOptions,
}

#[derive(Args)]
pub struct IgnoreOption {
    /// Show the findings with these ids, but let them decide nothing
    #[arg(long, value_name = "ID[,ID...]", value_parser = finding_ids, help_heading = "Report")]
    ignore: Vec<std::vec::Vec<&'static Kind>>,
}

impl IgnoreOption {
    pub fn kinds(&self) -> Ignored {
        Ignored(self.ignore.concat())
    }
}

fn finding_ids(text: &str) -> Result<Vec<&'static Kind>, String> {
    let kind = |id: &str| match kinds::by_id(&id.to_ascii_lowercase().replace('_', "-")) {
        Some(kind) if kind.outcome == Outcome::Usage || *kind == kinds::TEST_INCOMPLETE => {
            Err(format!("{} cannot be ignored", kind.id))
        }
        Some(kind) => Ok(kind),
        None => Err(format!("no finding has the id `{}`; ids are like port-down", id.escape_debug())),
    };
    text.split(|c: char| c == ',' || c.is_whitespace()).filter(|id| !id.is_empty()).map(kind).collect()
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
        let on_stdout =
            [("--json", self.json), ("--brief", self.brief)].into_iter().filter(|(_, given)| *given);
        let on_stdout = on_stdout.map(|(option, _)| (option, Path::new(STDOUT)));
        let files = self.files.check(inputs, on_stdout.chain(other_output).collect())?;
        let report = Report::new(command, Style { json: self.json, strict: self.strict });
        Ok(report.with_files(files).ignoring(self.ignore.kinds()).in_brief(self.brief))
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
