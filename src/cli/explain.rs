//! `rdmakit explain`: names the first real RDMA fault in a job's logs, or describes a finding.

use super::Usage;
use super::output_options::OutputOptions;
use crate::diagnose::kinds::{self, LOG_UNREADABLE};
use crate::diagnose::{connect, remedy};
use crate::explain::{Reader, decode, judge};
use crate::host::input::Input;
use crate::interrupt;
use crate::model::{Severity, Side, Subject};
use clap::Args;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

const STDIN: &str = "-";

/// Find the first real RDMA fault in a job's logs, and the command that tests its path
#[derive(Args)]
#[command(after_help = "\
Examples:
  rdmakit explain slurm-4711.out           NCCL, UCX, Mooncake, NVSHMEM, EFA, brpc or NVMe
  rdmakit explain rank0.log rank1.log.gz   all of a job's logs together
  dmesg | rdmakit explain
  rdmakit explain gid-wrong-kind           what a finding means")]
pub struct Explain {
    /// The logs, plain or gzipped, or one finding's id [default: standard input]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    output: OutputOptions,
}

fn name(file: &Path) -> String {
    if file.as_os_str() == STDIN { "standard input".into() } else { file.display().to_string() }
}

fn refuse(file: &Path, error: io::Error) -> Usage {
    let could_be_id = file.to_str().is_some_and(|text| text.contains('-') && !text.contains(['.', '/']));
    let hint = match error.kind() {
        io::ErrorKind::NotFound if could_be_id => "; nor is it the id of a finding",
        _ if file.is_dir() => "; name the files in it, as with DIRECTORY/*",
        _ => "",
    };
    Usage(format!("cannot read {}: {error}{hint}", name(file)))
}

impl Explain {
    pub(super) fn run(mut self) -> Result<ExitCode, Usage> {
        let inputs: Vec<_> = self.files.iter().filter(|file| file.as_os_str() != STDIN).collect();
        let arguments: Vec<_> = inputs.iter().map(|file| ("a log", file.as_path())).collect();
        let mut report = self.output.report("explain", &arguments, None)?;
        if let [word] = &self.files[..]
            && let Some((kind, meaning)) =
                word.to_str().filter(|_| !word.is_file()).and_then(kinds::described)
        {
            let fix =
                remedy::setup_fix(kind.id).map(Into::into).or(remedy::fix_for(kind, &Subject::default()));
            return Ok(report.describe(kind.note(Side::Local, meaning).fix(fix.unwrap_or_default())));
        }
        // A wrong name is refused before hours go into the files ahead of it.
        inputs.iter().try_for_each(|file| file.metadata().map(drop).map_err(|error| refuse(file, error)))?;
        if self.files.is_empty() {
            if io::stdin().is_terminal() {
                return Err(Usage("name the job's logs, or pipe one in; `-` reads what you paste".into()));
            }
            self.files.push(STDIN.into());
        }
        let (mut reader, mut unread) = (Reader::new(), Vec::new());
        for file in self.files.iter().take_while(|_| !interrupt::requested()) {
            let input = if file.as_os_str() == STDIN { Input::stdin() } else { Input::open(file) };
            let mut text = input.and_then(decode).map_err(|error| refuse(file, error))?;
            let error = reader.read(&name(file), &mut text).err();
            unread.extend(error.map(|error| format!("{}: {error}", name(file))));
        }
        let explanation = judge(reader.finish());
        report.logs(self.files.len(), explanation.lines, explanation.common_factor);
        report.add(explanation.findings);
        let severity = if report.says_broken() { Severity::Warning } else { Severity::Error };
        if interrupt::requested() {
            report.add([connect::interrupted()]);
        } else if !unread.is_empty() {
            let finding =
                LOG_UNREADABLE.at(severity, Side::Local, "a log breaks off, so a fault may be missed");
            report.add([finding.all_evidence(unread.into_iter().take(16)).fix("copy it again, whole")]);
        }
        Ok(report.finish())
    }
}
