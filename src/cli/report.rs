use super::Usage;
use crate::report::saved::{Files, Run, STDOUT};
use clap::Args;
use std::path::{Path, PathBuf};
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
    formats: Formats,
}

#[derive(Args)]
pub struct Formats {
    /// Also write the report as one self-contained page
    #[arg(long, value_name = "FILE", value_parser = file, help_heading = "Report")]
    html: Option<PathBuf>,
    /// Write the figures as CSV, to FILE.csv or else in place of the report
    #[arg(long, value_name = "FILE.csv", num_args = 0..=1, default_missing_value = STDOUT, value_parser = csv_file, help_heading = "Report")]
    csv: Option<PathBuf>,
    /// Also write metrics for node_exporter's textfile collector
    #[arg(long, value_name = "FILE", value_parser = file, help_heading = "Report")]
    prometheus: Option<PathBuf>,
}

/// Catches a mistyped path now, rather than after a long run.
fn file(text: &str) -> Result<PathBuf, String> {
    let path = Path::new(text);
    match path.parent().filter(|folder| !folder.as_os_str().is_empty()) {
        _ if text.is_empty() || text == STDOUT || path.is_dir() => Err("expected the name of a file".into()),
        Some(folder) if !folder.is_dir() => Err(format!("there is no folder {}", folder.display())),
        _ => Ok(path.into()),
    }
}

/// The file is optional, so in `check --csv node2` the host must not pass for one.
fn csv_file(text: &str) -> Result<PathBuf, String> {
    match text {
        STDOUT if std::env::args_os().any(|word| word == "--json") => {
            Err("--json has standard output, so name a file".into())
        }
        STDOUT => Ok(text.into()),
        _ if text.to_ascii_lowercase().ends_with(".csv")
            || text.contains('/') && !text.ends_with(".json") =>
        {
            file(text)
        }
        _ => Err("expected a name that ends in .csv; for standard output, put --csv last".into()),
    }
}

impl Formats {
    pub fn files(&self) -> Files {
        Files { html: self.html.clone(), csv: self.csv.clone(), prometheus: self.prometheus.clone() }
    }
}

impl Report {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        Ok(Run::open(&self.run).map_err(Usage)?.show(&self.formats.files()))
    }
}
