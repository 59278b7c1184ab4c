//! `cargo xtask mesh`: tests `rdmakit mesh` under real launchers, in network namespaces. See docs/fleets.md.

mod cluster;
mod large;
mod monitoring;
mod scenarios;
mod simulated;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

use self::cluster::Cluster;
use crate::lab::debian;
use crate::{cargo, filter, wait::Timeout};

/// The Debian packages that the scenarios need. `prometheus` brings promtool.
const PACKAGES: &[&str] = &[
    "curl",
    "iproute2",
    "jq",
    "munge",
    "nftables",
    "openmpi-bin",
    "openssh-client",
    "openssh-server",
    "prometheus",
    "slurm-client",
    "slurmctld",
    "slurmd",
];
const WHOLE_RUN: Timeout = Timeout::new(Duration::from_secs(3600));
const SCALE: &str = "scale";

#[derive(clap::Args)]
pub struct Args {
    /// Run only the scenarios whose names contain one of these; `bench_*` need their whole names
    filter: Vec<String>,
    /// Run the few that cover each launcher and each fault once
    #[arg(long, conflicts_with = "filter")]
    compact: bool,
    /// Test this rdmakit, and build none
    #[arg(long, value_name = "FILE")]
    program: Option<PathBuf>,
    /// Keep each scenario's reports in this folder
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    #[arg(long, hide = true, requires = "program")]
    inside: bool,
    /// With --inside, the large scenario that these namespaces are for
    #[arg(long, hide = true, requires = "inside")]
    large: Option<String>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let wanted = |name: &str| filter::matches(&args.filter, name);
    let mut selected = scenarios::all();
    let slow =
        large::ALL.map(|scenario| scenario.name).into_iter().chain([simulated::SESSIONS, simulated::NAME]);
    let slow_wanted = |name: &&str| match name.starts_with("bench_") {
        true => args.filter.iter().any(|filter| filter == name),
        false => wanted(name) && !args.compact,
    };
    filter::check(
        &args.filter,
        selected
            .iter()
            .map(|scenario| scenario.name.as_str())
            .chain([SCALE])
            .chain(monitoring::NAMES)
            .chain(slow.clone()),
    )?;
    let of_monitoring: Vec<_> =
        monitoring::NAMES.into_iter().filter(|name| wanted(name) && !args.compact).collect();
    selected.retain(|scenario| wanted(&scenario.name) && (scenario.compact || !args.compact));
    if let Some(program) = args.program.as_deref().filter(|_| args.inside) {
        if let Some(scenario) = large::ALL.iter().find(|one| Some(one.name) == args.large.as_deref()) {
            return status(scenario.report(&Cluster::start(program, "large.sh", scenario.hosts)?));
        }
        let cluster = Cluster::start(program, "cluster.sh", cluster::HOSTS)?;
        let mut passed = selected.is_empty() || scenarios::run(&cluster, &selected, args.keep.as_deref());
        of_monitoring.iter().for_each(|name| passed &= monitoring::run(&cluster, name));
        return status(passed);
    }
    let slow: Vec<_> = slow.filter(slow_wanted).collect();
    let has_usual = !selected.is_empty() || !of_monitoring.is_empty();
    ensure!(wanted(SCALE) || has_usual || !slow.is_empty(), "give a benchmark's whole name");
    if wanted(SCALE) {
        scale()?;
    }
    let mut passed = !has_usual || enter(&args, None)?;
    for name in slow {
        passed &= match name {
            simulated::NAME => simulated::run()?,
            simulated::SESSIONS => simulated::many_sessions()?,
            _ => enter(&args, Some(name))?,
        };
    }
    status(passed)
}

fn status(passed: bool) -> Result<ExitCode> {
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Runs this task again as the first process of new namespaces. When it ends, however that happens,
/// the kernel ends every daemon and drops every mount and link.
fn enter(args: &Args, large: Option<&str>) -> Result<bool> {
    ensure!(geteuid().is_root(), "namespaces need root");
    debian::install_packages(PACKAGES.into(), &["munged", "slurmd", "mpirun", "sshd", "nft", "promtool"])?;
    let program = args.program.clone().map_or_else(cargo::build_rdmakit, Ok)?;
    let mut command = Command::new("unshare");
    command.args(["--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    command.arg(env::current_exe()?).args(["mesh", "--inside", "--program"]).arg(fs::canonicalize(program)?);
    command.args(large.into_iter().flat_map(|name| ["--large", name]));
    if let Some(folder) = &args.keep {
        fs::create_dir_all(folder)?;
        command.arg("--keep").arg(fs::canonicalize(folder)?);
    }
    let mut child =
        command.args(args.compact.then_some("--compact")).args(&args.filter).stdin(Stdio::null()).spawn()?;
    let status =
        WHOLE_RUN.poll(|| Ok(child.try_wait()?)).inspect_err(|_| drop((child.kill(), child.wait())))?;
    Ok(status.success())
}

/// Runs the unit test of a simulated 2,048-host fleet, which must stay under 1 GiB. Its time depends on the
/// machine, so that is only shown.
fn scale() -> Result<()> {
    const TEST: &str = "report::tests::all_pairs_of_2048_hosts";
    let program = cargo::build_unit_tests()?;
    let began = Instant::now();
    let mut child = Command::new(program).args(["--exact", TEST]).stdout(Stdio::piped()).spawn()?;
    let (status, mut peak_kib) = (Path::new("/proc").join(child.id().to_string()).join("status"), 0);
    let watched = Timeout::new(Duration::from_secs(120)).poll(|| {
        let text = fs::read_to_string(&status).unwrap_or_default();
        let peak = text
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok());
        peak_kib = peak.unwrap_or(peak_kib);
        Ok(child.try_wait()?)
    });
    watched.inspect_err(|_| drop((child.kill(), child.wait())))?;
    let said = std::io::read_to_string(child.stdout.take().context("no standard output")?)?;
    ensure!(said.contains("ok. 1 passed") && (1..1 << 20).contains(&peak_kib), "{peak_kib} KiB\n{said}");
    println!(
        "ok    {SCALE}: 2,048 hosts in {:.1} s and {} MiB",
        began.elapsed().as_secs_f64(),
        peak_kib >> 10
    );
    Ok(())
}
