//! Measures rdmakit beside its peers, in turns. See docs/performance.md.

mod child;
mod figures;
mod rig;
mod rows;
mod table;

use std::path::{self, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Instant;

use anyhow::{Result, ensure};

pub use self::child::Child;
use self::rig::{Link, Nic, Rig};
use self::rows::{Place, Row};
use self::table::Sample;
use crate::tool::Tool;
use crate::{cargo, lab, wait};

const USUAL_RUNS: u32 = 7;

#[derive(clap::Args)]
pub struct Args {
    /// Run only the rows whose names contain one of these
    filter: Vec<String>,
    /// Runs of each program for each row
    #[arg(long, value_name = "N", default_value_t = USUAL_RUNS, value_parser = clap::value_parser!(u32).range(1..=99))]
    runs: u32,
    /// Measure this rdmakit instead of building one
    #[arg(long, value_name = "PATH")]
    program: Option<PathBuf>,
    /// Use this test-adapter launcher instead of building one
    #[arg(long, value_name = "PATH", conflicts_with = "nic_wrapper")]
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

fn select(filters: &[String]) -> Result<Vec<Row>> {
    let mut rows = rows::all();
    let names: Vec<_> = rows.iter().map(|row| row.name).collect();
    for filter in filters {
        let known = names.iter().any(|name| name.contains(filter));
        ensure!(known, "no row matches {filter:?}; there are {}", names.join(", "));
    }
    rows.retain(|row| filters.is_empty() || filters.iter().any(|filter| row.name.contains(filter)));
    Ok(rows)
}

fn prepare(args: &Args, rows: &[Row]) -> Result<Rig> {
    let needs = |place| rows.iter().any(|row| row.place == place);
    if needs(Place::Soft) {
        lab::debian::install_packages(vec!["time", "ucx-utils"], &["time", "ucx_perftest"])?;
    }
    let mut nic = None;
    if needs(Place::Model) {
        lab::debian::install_packages(vec!["perftest"], &["ib_write_bw"])?;
        nic = Some(match &args.nic_wrapper {
            Some(wrapper) => Nic::Wrapper(wrapper.clone()),
            None => Nic::Adapter(args.adapter.clone().map_or_else(cargo::build_fast_test_adapter, Ok)?),
        });
    }
    let rdmakit = path::absolute(args.program.clone().map_or_else(cargo::build_rdmakit, Ok)?)?;
    ensure!(rdmakit.is_file(), "there is no program {}", rdmakit.display());
    let key = Command::new(&rdmakit).arg("key").quick()?.trim().to_owned();
    let rig =
        Rig { rdmakit, key, nic, udp_limit: args.udp_limit.clone(), lab: None, udp_output: None.into() };
    if rig.nic.is_some() {
        // Whatever a wrapper sets up on first use must not be timed.
        Child::start(&mut rig.on_model(Link::Infinite, "true")?)?.wait()?;
    }
    Ok(rig)
}

/// Runs each side of a row once: ours is the first in `samples`, and the peers follow.
fn take_turn(rig: &Rig, row: &Row, round: u32, samples: &mut [Vec<Sample>]) -> Result<()> {
    let probes = [&row.ours].into_iter().chain(row.peers.iter().map(|peer| &peer.probe));
    let mut sides: Vec<_> = probes.zip(samples).collect();
    // So that no side always runs in another's wake.
    if round.is_multiple_of(2) {
        sides.reverse();
    }
    for (probe, samples) in sides {
        let sample = probe(rig)?;
        ensure!(sample.value.is_finite() && sample.value > 0.0, "{} is no measurement", sample.value);
        samples.push(sample);
    }
    Ok(())
}

/// Adds the rows to `lines`, and says whether all could be measured. One that cannot spares the others.
fn measure(rig: &Rig, rows: &[&Row], runs: u32, lines: &mut Vec<String>) -> Result<bool> {
    let empty = |row: &&Row| Some((0..=row.peers.len()).map(|_| Vec::new()).collect::<Vec<_>>());
    let mut taken: Vec<_> = rows.iter().map(empty).collect();
    for round in 1..=runs {
        rig.udp_output.take();
        for (row, slot) in rows.iter().zip(&mut taken) {
            let Some(samples) = slot else { continue };
            let (began, outcome) = (Instant::now(), take_turn(rig, row, round, samples));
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

/// The guests take processor time, so they run only while their own rows do.
fn measure_in_lab(mut rig: Rig, args: &Args, rows: &[&Row], lines: &mut Vec<String>) -> Result<bool> {
    let (_instance, lab) = lab::start(&args.name, || Ok(rig.rdmakit.clone()))?;
    let _server = lab.b.serve(format!("rdmakit serve --open -d rxe0 --bind {}", lab.b.address), 18520)?;
    rig.lab = Some(lab);
    measure(&rig, rows, args.runs, lines)
}

pub fn main(args: Args) -> Result<ExitCode> {
    let rows = select(&args.filter)?;
    let rig = prepare(&args, &rows)?;
    let (began, mut lines) = (Instant::now(), Vec::new());
    let (in_lab, here): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.place == Place::Lab);
    let mut whole = measure(&rig, &here, args.runs, &mut lines)?;
    // A lab that does not boot must not cost the figures already taken.
    let rest = if in_lab.is_empty() { Ok(true) } else { measure_in_lab(rig, &args, &in_lab, &mut lines) };
    println!("{}\n{}\n", table::HEADING, lines.join("\n"));
    println!("Medians, with the lowest and highest run. Runs of each: {}.", args.runs);
    if args.runs < USUAL_RUNS {
        println!("Fewer than {USUAL_RUNS} runs are too few to judge by.");
    }
    println!("No figure here is a physical adapter's.");
    eprintln!("took {:.0} s", began.elapsed().as_secs_f64());
    whole &= rest?;
    Ok(if whole { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
