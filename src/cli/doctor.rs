//! `rdmakit doctor`: audits this host, or a recording of another.

use super::Usage;
use super::as_library::{self, AsLibrary};
use super::options::LocalPort;
use super::output_options::OutputOptions;
use crate::diagnose::audit::audit_devices;
use crate::diagnose::expectation::{Expectation, Figures};
use crate::host::inventory::SOFT;
use crate::host::snapshot::Snapshot;
use crate::host::tree::Node;
use crate::model::{Finding, Outcome, Severity};
use clap::Args;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// Audit this host, from the PCI bus to the GID table; it needs no root and changes nothing
#[derive(Args)]
#[command(mut_arg("device", super::device_list::take_several))]
#[command(after_help = "\
Examples:
  rdmakit doctor                        the first gap, or what limits speed
  rdmakit doctor -d mlx5_0 -x 2         is this the right GID index?
  rdmakit doctor --as nccl --pid 4711   what is wrong with that running job's settings and limits
  rdmakit doctor --record node1.json    to send to somebody
  rdmakit doctor --replay node1.json    the same findings, on their machine
  rdmakit doctor --expect ports=8,rate=400,mtu=4096,pfc=3 --brief    a node check
  rdmakit doctor --expect good.json     no less than the host recorded there")]
pub struct Doctor {
    /// Fail on less than this: a good host's snapshot, or any of ports=N, rate=GBPS, mtu=BYTES, pfc=PRIORITY
    /// and firmware=VERSION
    #[arg(long, value_name = "FIGURES|SNAPSHOT")]
    expect: Option<PathBuf>,
    /// Also save what was read
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    #[command(flatten)]
    source: HostSource,
    #[command(flatten)]
    only: LocalPort,
    #[command(flatten)]
    job: AsLibrary,
    /// Take the limits of this running process, and its settings of NCCL and UCX
    #[arg(long, value_name = "N", conflicts_with = "replay", help_heading = "A job's path")]
    pid: Option<u32>,
    #[command(flatten)]
    output: OutputOptions,
}

/// Which host to look at.
#[derive(Args)]
#[command(next_help_heading = "Another host")]
pub struct HostSource {
    /// Read a recorded tree (DIR/sys, DIR/proc), and nothing of this machine
    #[arg(long, value_name = "DIR")]
    sysroot: Option<PathBuf>,
    /// Read a file from `doctor --record`, and nothing of this machine
    #[arg(long, value_name = "FILE", conflicts_with = "sysroot")]
    replay: Option<PathBuf>,
}

impl HostSource {
    pub fn is_this_machine(&self) -> bool {
        self.sysroot.is_none() && self.replay.is_none()
    }

    /// The top of the host's files. A replayed snapshot has none.
    pub fn root(&self) -> Option<Node> {
        self.replay.is_none().then(|| self.sysroot.as_ref().map_or_else(Node::this_machine, Node::root))
    }

    pub fn snapshot(&self) -> Result<Snapshot, Usage> {
        if let Some(file) = &self.replay {
            return Snapshot::load(file)
                .map_err(|error| Usage(format!("cannot replay {}: {error}", file.display())));
        }
        Ok(Snapshot::of_tree(&tree(self.sysroot.as_deref())?))
    }
}

/// The tree that `--sysroot` names, or else this machine's.
pub(super) fn tree(sysroot: Option<&Path>) -> Result<Node, Usage> {
    let Some(directory) = sysroot else { return Ok(Node::this_machine()) };
    let root = Node::root(directory);
    // A mistyped path must not be diagnosed as a host with no device.
    if !root.at("sys").exists() || root.at("sys").path().read_dir().is_err() {
        return Err(Usage(format!(
            "{} holds no readable directory sys, so it is not a recorded tree",
            directory.display()
        )));
    }
    Ok(root)
}

fn expectation(argument: &Path) -> Result<Expectation, Usage> {
    let text = argument.to_string_lossy();
    let read = if !argument.exists() && !text.contains('/') && !text.ends_with(".json") {
        text.parse::<Figures>().map(Expectation::Figures)
    } else {
        Snapshot::load(argument).map_err(|error| error.to_string()).and_then(Expectation::like)
    };
    read.map_err(|why| Usage(format!("cannot use --expect {text}: {why}")))
}

impl Doctor {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        let pick = self.only.filter();
        if pick.device.as_ref().is_some_and(|device| device.as_str() == SOFT) {
            return Err(Usage(
                "the soft device needs nothing that doctor audits; try `rdmakit check -d soft`".into(),
            ));
        }
        let tree = self.source.sysroot.iter().flat_map(|root| [root.join("sys"), root.join("proc")]);
        let tree: Vec<_> = tree.collect();
        let mut inputs: Vec<_> = tree.iter().map(|folder| ("part of --sysroot", &**folder)).collect();
        inputs.extend(self.source.replay.as_deref().map(|file| ("--replay", file)));
        inputs.extend(self.expect.as_deref().filter(|file| file.exists()).map(|file| ("--expect", file)));
        let expected = self.expect.as_deref().map(expectation).transpose()?;
        let record = self.record.as_deref().map(|file| ("--record", file));
        let mut report = self.output.report("doctor", &inputs, record)?;
        let mut snapshot = self.source.snapshot()?;
        let surroundings = as_library::surroundings(self.source.root(), self.pid, &mut snapshot)?;
        let findings = audit_devices(&snapshot, &pick, &self.only.several());
        if let Some(file) = self.record.as_ref().filter(|_| !findings.iter().any(Finding::is_bad_usage)) {
            snapshot
                .save(file)
                .map_err(|error| Usage(format!("cannot record to {}: {error}", file.display())))?;
        }
        report.host(&snapshot);
        let several = self.only.several();
        let mut short: Vec<_> =
            expected.iter().flat_map(|it| it.compare(&snapshot, &pick, &several)).collect();
        // A shortfall outweighs what could not be tested, such as a device of -d that has vanished.
        if findings.first().is_some_and(|first| first.kind.outcome == Outcome::Untested) {
            report.add(short.drain(..));
        }
        // `--brief` shows the first warning, and a script must not resume a host that was not fully compared.
        report.add(short.extract_if(.., |finding| finding.severity == Severity::Warning));
        self.job.audit(&mut report, &surroundings, (&snapshot, &pick), findings);
        report.add(short);
        Ok(report.finish())
    }
}
