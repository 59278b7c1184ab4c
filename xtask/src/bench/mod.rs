//! `cargo xtask bench`: compares rdmakit with perftest, UCX and bare UDP. See docs/performance.md.

mod child;
mod connectx;
mod figures;
mod large_host;
mod logs;
mod rows;
mod runner;
mod table;

use std::path::{self, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Instant;

use anyhow::{Result, ensure};

pub use self::child::Child;
use self::rows::{Environment, Row};
use self::runner::{Link, Nic, Runner};
use self::table::Sample;
use crate::tool::Tool;
use crate::{cargo, filter, lab, wait};

const DEFAULT_RUNS: u32 = 7;

#[derive(clap::Args)]
pub struct Args {
    /// Run only the rows whose names contain one of these
    filter: Vec<String>,
    /// Runs of each program for each row
    #[arg(long, value_name = "N", default_value_t = DEFAULT_RUNS)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=99))]
    runs: u32,
    /// Measure this rdmakit instead of building one
    #[arg(long, value_name = "PATH")]
    program: Option<PathBuf>,
    /// Use this test-adapter launcher instead of building one
    #[arg(long, value_name = "PATH")]
    adapter: Option<PathBuf>,
    /// Run the modelled rows under this program, which reads MODEL_GBPS and MODEL_LATENCY_NS and offers
    /// model0
    #[arg(long, value_name = "PROGRAM")]
    nic_wrapper: Option<PathBuf>,
    /// Take the bare UDP figures from this program, which prints `round_trip_us X` and `gbps Y`
    #[arg(long, value_name = "PROGRAM")]
    udp_limit: Option<PathBuf>,
    /// The lab for the kernel rows
    #[arg(long, default_value = "rdmakit-lab")]
    name: String,
}

fn prepare(args: &Args, rows: &[Row]) -> Result<Runner> {
    let needs = |environment| rows.iter().any(|row| row.environment == environment);
    if needs(Environment::Soft) {
        lab::debian::install_packages(vec!["time", "ucx-utils"], &["time", "ucx_perftest"])?;
    }
    if [Environment::Mlx5, Environment::Model, Environment::Rails].into_iter().any(needs) {
        let packages = vec!["ibverbs-providers", "ibverbs-utils", "libibverbs-dev", "perftest"];
        lab::debian::install_packages(packages, &["ib_write_bw", "ibv_rc_pingpong"])?;
    }
    let launcher = || args.adapter.clone().map_or_else(cargo::build_fast_test_adapter, Ok);
    let nic =
        || args.nic_wrapper.clone().map_or_else(|| launcher().map(Nic::Adapter), |it| Ok(Nic::Wrapper(it)));
    let nic = needs(Environment::Model).then(nic).transpose()?;
    let test_adapter = needs(Environment::Rails).then(launcher).transpose()?;
    let connectx = needs(Environment::Mlx5).then(connectx::Connectx::build).transpose()?;
    let rdmakit = path::absolute(args.program.clone().map_or_else(cargo::build_rdmakit, Ok)?)?;
    ensure!(rdmakit.is_file(), "there is no program {}", rdmakit.display());
    let key = Command::new(&rdmakit).arg("key").quick()?.trim().to_owned();
    let mut log = None;
    if needs(Environment::Logs) {
        lab::debian::install_packages(vec!["time"], &["time"])?;
        log = Some(logs::Log::write(logs::GB)?);
    }
    let mut large_host = None;
    if needs(Environment::LargeHost) {
        lab::debian::install_packages(vec!["strace"], &["strace"])?;
        large_host = Some(large_host::LargeHost::build(&rdmakit)?);
    }
    let runner = Runner {
        test_adapter,
        connectx,
        large_host,
        rdmakit,
        key,
        nic,
        log,
        udp_limit: args.udp_limit.clone(),
        lab: None,
        udp_output: None.into(),
    };
    if runner.nic.is_some() {
        // Run the wrapper once now, so that whatever it sets up on first use is not timed.
        Child::start(&mut runner.on_model(Link::Infinite, "true")?)?.wait()?;
    }
    Ok(runner)
}

/// Runs rdmakit and each peer of a row once. `samples[0]` is rdmakit's, and the peers' follow.
fn run_round(runner: &Runner, row: &Row, round: u32, samples: &mut [Vec<Sample>]) -> Result<()> {
    let probes = [&row.ours].into_iter().chain(row.peers.iter().map(|peer| &peer.probe));
    let mut sides: Vec<_> = probes.zip(samples).collect();
    // Alternate the order, so that no program always runs straight after the same other one.
    if round.is_multiple_of(2) {
        sides.reverse();
    }
    for (probe, samples) in sides {
        let sample = probe(runner)?;
        ensure!(sample.value.is_finite() && sample.value > 0.0, "{} is no measurement", sample.value);
        samples.push(sample);
    }
    Ok(())
}

/// Measures `rows` and appends them to `lines`. Returns false if any failed; the others still run.
fn measure(runner: &Runner, rows: &[&Row], runs: u32, lines: &mut Vec<String>) -> Result<bool> {
    let empty = |row: &&Row| Some((0..=row.peers.len()).map(|_| Vec::new()).collect::<Vec<_>>());
    let mut taken: Vec<_> = rows.iter().map(empty).collect();
    for round in 1..=runs {
        runner.udp_output.take();
        for (row, slot) in rows.iter().zip(&mut taken) {
            let Some(samples) = slot else { continue };
            let (began, outcome) = (Instant::now(), run_round(runner, row, round, samples));
            ensure!(!wait::interrupted(), "interrupted");
            eprintln!("{} {round}/{runs}: {:.1} s", row.name, began.elapsed().as_secs_f64());
            if let Err(error) = outcome {
                eprintln!("error: {}: {error:#}", row.name);
                *slot = None;
            }
        }
    }
    for (row, samples) in rows.iter().zip(&taken) {
        for (index, peer) in row.peers.iter().enumerate() {
            let cells = match samples {
                Some(sides) => table::cells(row.unit, &sides[0], peer.name, &sides[index + 1], peer.target),
                None => format!("| {} | | | {} | not measured", peer.name, peer.target),
            };
            lines.push(format!("| `{}` | {} | {cells} |", row.name, row.work));
        }
    }
    Ok(taken.iter().all(Option::is_some))
}

/// Measures the kernel rows. The lab's guests use processor time, so they are booted only for these.
fn measure_in_lab(mut runner: Runner, args: &Args, rows: &[&Row], lines: &mut Vec<String>) -> Result<bool> {
    let (_instance, lab) =
        lab::start(lab::Config::new(&args.name)?.with_tsc(), false, || Ok(runner.rdmakit.clone()))?;
    let _server = lab.b.serve(format!("rdmakit serve --open -d rxe0 --bind {}", lab.b.address), 18520)?;
    runner.lab = Some(lab);
    measure(&runner, rows, args.runs, lines)
}

pub fn main(args: Args) -> Result<ExitCode> {
    let mut rows = rows::all();
    filter::check(&args.filter, rows.iter().map(|row| row.name))?;
    rows.retain(|row| filter::matches(&args.filter, row.name));
    let runner = prepare(&args, &rows)?;
    let (began, mut lines) = (Instant::now(), Vec::new());
    let (in_lab, here): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.environment == Environment::Lab);
    let mut all_measured = measure(&runner, &here, args.runs, &mut lines)?;
    // Print the figures already taken even if the lab does not boot.
    let rest = if in_lab.is_empty() { Ok(true) } else { measure_in_lab(runner, &args, &in_lab, &mut lines) };
    println!("{}\n{}\n", table::HEADING, lines.join("\n"));
    println!("Medians, with the lowest and highest run. Runs of each: {}.", args.runs);
    if args.runs < DEFAULT_RUNS {
        println!("Fewer than {DEFAULT_RUNS} runs are too few to judge by.");
    }
    println!("No figure here is a physical adapter's.");
    eprintln!("took {:.0} s", began.elapsed().as_secs_f64());
    all_measured &= rest?;
    Ok(if all_measured { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
