//! The rows of the benchmark table: each one's rdmakit command, the programs compared with it, and targets.

use anyhow::{Result, ensure};

use super::connectx::Reads;
use super::figures::{self, gbps, named, perftest_mpps, rdmakit, ucx_mpps};
use super::runner::{LINK_GBPS, Link, Runner};
use super::table::{Sample, Target};
use Environment::{Lab, LargeHost, Mlx5, Model, Rails, Soft};

const LARGE: u32 = 64 << 10;
/// The number of sizes in a sweep: the powers of two from 2 bytes to 8 MiB.
const SWEEP_SIZES: usize = 23;

#[derive(Clone, Copy, PartialEq)]
pub enum Environment {
    Mlx5,
    Model,
    Rails,
    LargeHost,
    Soft,
    Lab,
    Logs,
}

pub type Probe = Box<dyn Fn(&Runner) -> Result<Sample>>;

pub struct Peer {
    pub name: &'static str,
    /// The target for rdmakit's figure divided by the peer's.
    pub target: Target,
    pub probe: Probe,
}

pub struct Row {
    pub name: &'static str,
    pub work: String,
    pub unit: &'static str,
    pub environment: Environment,
    pub ours: Probe,
    pub peers: Vec<Peer>,
}

fn probe<S: Into<Sample>>(run: impl Fn(&Runner) -> Result<S> + 'static) -> Probe {
    Box::new(move |runner| run(runner).map(Into::into))
}

impl Row {
    fn new(
        environment: Environment,
        name: &'static str,
        work: &str,
        unit: &'static str,
        ours: Probe,
    ) -> Self {
        Self { name, work: work.into(), unit, environment, ours, peers: Vec::new() }
    }

    fn versus(
        mut self,
        name: &'static str,
        target: Target,
        run: impl Fn(&Runner) -> Result<f64> + 'static,
    ) -> Self {
        self.peers.push(Peer { name, target, probe: probe(run) });
        self
    }
}

#[rustfmt::skip] // Keeps each row and each peer on a line of its own.
pub fn all() -> Vec<Row> {
    let send = |words, key| move |runner: &Runner| on_soft(runner, words, key);
    vec![
        mlx5_message_rate("mlx5-rate-single", Reads::All, "-l 1 -Q 100", 1.8),
        mlx5_message_rate("mlx5-rate-list", Reads::All, "-l 32 -Q 32", 1.1),
        mlx5_message_rate("mlx5-skim-single", Reads::Signalled, "-l 1 -Q 100", 1.8),
        mlx5_message_rate("mlx5-skim-list", Reads::Signalled, "-l 32 -Q 32", 1.1),
        Row::new(Mlx5, "mlx5-lat", "real provider: 8-byte read, median round trip", "us",
                 probe(|runner| rdmakit(&runner.mlx5(Reads::All, "lat --op read -s 8 -n 50000")?, "p50_us")))
            .versus("ib_read_lat", Target::LevelOrLess, |runner| {
                let output = runner.mlx5_perftest(Reads::All, "ib_read_lat", "-s 8 -n 50000")?;
                figures::perftest_read_us(&output, 8)
            }),
        message_rate("model-rate-single", "-l 1 -Q 100", 10_000_000, 2.0),
        message_rate("model-rate-list", "-l 32 -Q 32", 64_000_000, 1.0),
        time_to_answer("model-sweep", "time for a sweep of 23 sizes", "-a", SWEEP_SIZES, 5.0),
        time_to_answer("model-figure", "time for one 64 KiB figure", "-s 65536", 1, 4.0),
        Row::new(Rails, "rails-check", "modelled 0.3 Gb/s links: time for `check` on eight rails", "s",
                 probe(|runner| check_rails(runner, 8, "")))
            .versus("one rail", Target::AtMost(2.0), |runner| check_rails(runner, 1, ""))
            .versus("one flow", Target::AddsAtMost(0.5), |runner| check_rails(runner, 8, "--flow-label 1")),
        Row::new(Rails, "rails-routine", "the same", "s", probe(|runner| check_rails(runner, 8, "")))
            .versus("the stock routine", Target::Sooner(20.0), |runner| stock_routine(runner, 8)),
        Row::new(LargeHost, "doctor-time", "`doctor` on a tree of 8 rails and 128 virtual functions", "s",
                 probe(|runner| runner.large_host()?.doctor(std::process::Command::new(&runner.rdmakit))))
            .versus("`cat`", Target::AtMost(10.0), |runner| runner.large_host()?.cat()),
        soft("soft-bw", "64 KiB writes", "Gb/s", "bw -s 64K", "gbps")
            .versus("bare UDP", Target::AtLeast(0.65), |runner| named(&runner.udp()?, "gbps"))
            .versus("UCX", Target::AtLeast(1.25), |runner| {
                Ok(gbps(ucx_mpps(&runner.ucx("-t ucp_put_bw -s 65536 -n 8000 -w 500")?)?, LARGE))
            }),
        soft("soft-lat", "8-byte send, mean round trip", "us", "lat --op send -s 8", "mean_us")
            .versus("bare UDP", Target::AtMost(1.5), |runner| named(&runner.udp()?, "round_trip_us"))
            .versus("UCX", Target::Below, |runner| {
                figures::ucx_round_trip_us(&runner.ucx("-t tag_lat -s 8 -n 8000 -w 500")?)
            }),
        soft("soft-rate", "8-byte writes, `-l 32`", "M/s", "bw -s 8 -l 32", "mpps")
            .versus("UCX", Target::AtLeast(10.0), |runner| {
                ucx_mpps(&runner.ucx("-t ucp_put_bw -s 8 -n 30000 -w 1000")?)
            }),
        soft("channel-bw", "64 KiB through the channel", "Gb/s", "bw --op channel -s 64K", "gbps")
            .versus("`--op send`", Target::AtLeast(0.9), send("bw --op send -s 64K", "gbps")),
        soft("channel-lat", "8 bytes through the channel, median round trip", "us",
             "lat --op channel -s 8", "p50_us")
            .versus("`--op send`", Target::AtMost(1.2), send("lat --op send -s 8", "p50_us")),
        memory("memory-bw", "bw -s 8 -l 32", 32_000),
        memory("memory-lat", "lat", 4000),
        Row::new(Environment::Logs, "explain-speed", "`explain` on a 1 GB log with few errors", "s",
                 probe(|runner| runner.log()?.explain_seconds(&runner.rdmakit)))
            .versus("`grep -c`", Target::AtMost(3.0), |runner| runner.log()?.grep_seconds()),
        log_memory("explain-pipe", "10 GB through a pipe", "for _ in {1..10}; do cat job.log; done"),
        log_memory("explain-copies", "a million copies of one error", r#"yes "$ERROR" | head -n 1000000"#),
        log_memory("explain-hosts", "an error of each of a million hosts",
                   r#"seq -f "${ERROR/N/%.0f}" 1000000"#),
        log_memory("explain-line", "one line of 1 GB", r"tr -d '\n' < job.log"),
        kernel_bandwidth("kernel-write", "write"),
        kernel_bandwidth("kernel-read", "read"),
        kernel_bandwidth("kernel-send", "send"),
        kernel_latency(),
    ]
}

fn mlx5_message_rate(name: &'static str, reads: Reads, flags: &'static str, factor: f64) -> Row {
    let words = move || format!("-s 8 -t 1024 -I 0 {flags} -n 16000000");
    let ours = probe(move |runner| rdmakit(&runner.mlx5(reads, &format!("bw {}", words()))?, "mpps"));
    let peer =
        move |runner: &Runner| perftest_mpps(&runner.mlx5_perftest(reads, "ib_write_bw", &words())?, 8);
    let adapter = if reads == Reads::All { "" } else { ", adapter skims" };
    let work = format!("real provider{adapter}: 8-byte writes, `{flags}`");
    Row::new(Mlx5, name, &work, "M/s", ours).versus("ib_write_bw", Target::AtLeast(factor), peer)
}

fn message_rate(name: &'static str, flags: &'static str, count: u32, factor: f64) -> Row {
    let words = move || format!("-s 8 -t 128 -I 0 {flags} -n {count}");
    let ours = probe(move |runner| {
        rdmakit(&runner.model(Link::Infinite, &format!("bw {}", words()))?.stdout, "mpps")
    });
    let peer =
        move |runner: &Runner| perftest_mpps(&runner.model_perftest(Link::Infinite, &words())?.stdout, 8);
    let work = format!("infinitely fast model: 8-byte writes, `{flags}`");
    Row::new(Model, name, &work, "M/s", ours).versus("ib_write_bw", Target::AtLeast(factor), peer)
}

/// A row that times how long a result takes to arrive. The row also misses if the result is over 1% off.
fn time_to_answer(name: &'static str, work: &str, flags: &'static str, sizes: usize, factor: f64) -> Row {
    let ours = probe(move |runner| {
        let ended = runner.model(Link::Modelled, &format!("bw {flags}"))?;
        let results = figures::results(&ended.stdout)?;
        ensure!(results.len() == sizes, "{} sizes instead of {sizes}", results.len());
        let mut inaccuracy = None;
        for result in &results {
            let (size, gbps) = (figures::member(result, "size")?, figures::member(result, "gbps")?);
            if size >= 4096.0 && (gbps / LINK_GBPS - 1.0).abs() > 0.01 {
                inaccuracy.get_or_insert(format!("over 1% off, such as {gbps:.1} Gb/s at {size} bytes"));
            }
        }
        Ok(Sample { value: ended.elapsed.as_secs_f64(), inaccuracy })
    });
    let work = format!("modelled {LINK_GBPS} Gb/s link: {work}");
    Row::new(Model, name, &work, "s", ours).versus("ib_write_bw", Target::Sooner(factor), move |runner| {
        let ended = runner.model_perftest(Link::Modelled, flags)?;
        perftest_mpps(&ended.stdout, LARGE).map(|_| ended.elapsed.as_secs_f64())
    })
}

/// The seconds that `check` takes on so many healthy rails, all of which must pass.
fn check_rails(runner: &Runner, rails: usize, flags: &str) -> Result<f64> {
    let ended = runner.on_rails(rails, &format!("check --all-rails {flags}"))?;
    let report: serde_json::Value = serde_json::from_str(&ended.stdout)?;
    let tested = report["rails"].as_array().map_or(0, Vec::len);
    ensure!(report["verdict"] == "pass" && tested == rails, "not {rails} rails that pass: {report:#}");
    Ok(ended.elapsed.as_secs_f64())
}

/// The seconds that `ibv_rc_pingpong` and perftest's three tests take on each rail in turn. They move so
/// little that the slow links hardly count against them.
fn stock_routine(runner: &Runner, rails: usize) -> Result<f64> {
    let tests = [
        ("ibv_rc_pingpong", "-g 5"),
        ("ib_write_bw", "-x 5 -F"),
        ("ib_read_bw", "-x 5 -F"),
        ("ib_send_bw", "-x 5 -F"),
    ];
    let all = (0..rails).flat_map(|rail| tests.map(|test| (rail, test)));
    all.map(|(rail, (program, flags))| {
        runner.stock_on_rails(rails, program, &format!("-d mlx5_{rail} -n 5 {flags}"))
    })
    .sum()
}

fn on_soft(runner: &Runner, words: &str, key: &str) -> Result<f64> {
    rdmakit(&runner.soft(&format!("{words} -D 300ms"))?, key)
}

fn soft(name: &'static str, work: &str, unit: &'static str, words: &'static str, key: &'static str) -> Row {
    Row::new(Soft, name, &format!("soft: {work}"), unit, probe(move |runner| on_soft(runner, words, key)))
}

/// A row that checks that memory does not grow with iterations. Identical runs differ by a few pages.
fn memory(name: &'static str, words: &'static str, count: u32) -> Row {
    let peak = move |runner: &Runner, count: u32| runner.memory(&format!("{words} -n {count}"));
    let work = format!("soft: peak memory of `{words} -n {}`", 10 * count);
    let ours = probe(move |runner| peak(runner, 10 * count));
    let peer = move |runner: &Runner| peak(runner, count);
    Row::new(Soft, name, &work, "MiB", ours).versus("a tenth of the iterations", Target::AtMost(1.02), peer)
}

/// A row that checks that `explain` reads what the shell command `source` prints in bounded memory.
fn log_memory(name: &'static str, work: &str, source: &'static str) -> Row {
    let ours = probe(move |runner| runner.log()?.peak_mb(&runner.rdmakit, source));
    let work = format!("peak memory of `explain` on {work}");
    Row::new(Environment::Logs, name, &work, "MB", ours).versus("the limit", Target::Below, |_| Ok(100.0))
}

fn kernel_bandwidth(name: &'static str, op: &'static str) -> Row {
    const FLAGS: &str = "-s 65536 -t 32 -n 128 -m 1024";
    let ours = probe(move |runner| rdmakit(&runner.kernel(&format!("bw --op {op} {FLAGS}"))?, "gbps"));
    let work = format!("emulated Soft-RoCE: 64 KiB {op}s");
    Row::new(Lab, name, &work, "Gb/s", ours).versus("perftest", Target::LevelOrMore, move |runner| {
        Ok(gbps(perftest_mpps(&runner.kernel_perftest(&format!("ib_{op}_bw {FLAGS}"))?, LARGE)?, LARGE))
    })
}

fn kernel_latency() -> Row {
    let ours = probe(|runner| rdmakit(&runner.kernel("lat --op write -s 8 -n 200")?, "p50_us"));
    let work = "emulated Soft-RoCE: 8-byte write, median round trip";
    Row::new(Lab, "kernel-lat", work, "us", ours).versus("perftest", Target::LevelOrLess, |runner| {
        figures::perftest_round_trip_us(&runner.kernel_perftest("ib_write_lat -s 8 -n 200")?, 8)
    })
}
