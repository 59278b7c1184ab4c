//! What is measured, beside what, and what it must reach.

use anyhow::{Result, ensure};

use super::figures::{self, gbps, named, perftest_mpps, rdmakit, ucx_mpps};
use super::rig::{LINK_GBPS, Link, Rig};
use super::table::{Sample, Target};

const LARGE: u32 = 64 << 10;
/// From 2 bytes to 8 MiB.
const SWEEP_SIZES: usize = 23;

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Model,
    Soft,
    Lab,
}

pub type Probe = Box<dyn Fn(&Rig) -> Result<Sample>>;

pub struct Peer {
    pub name: &'static str,
    /// For our figure divided by the peer's.
    pub target: Target,
    pub probe: Probe,
}

pub struct Row {
    pub name: &'static str,
    pub work: String,
    pub unit: &'static str,
    pub place: Place,
    pub ours: Probe,
    pub peers: Vec<Peer>,
}

fn probe<S: Into<Sample>>(run: impl Fn(&Rig) -> Result<S> + 'static) -> Probe {
    Box::new(move |rig| run(rig).map(Into::into))
}

impl Row {
    fn new(place: Place, name: &'static str, work: &str, unit: &'static str, ours: Probe) -> Self {
        Self { name, work: work.into(), unit, place, ours, peers: Vec::new() }
    }

    fn beside(
        mut self,
        name: &'static str,
        target: Target,
        run: impl Fn(&Rig) -> Result<f64> + 'static,
    ) -> Self {
        self.peers.push(Peer { name, target, probe: probe(run) });
        self
    }
}

pub fn all() -> Vec<Row> {
    vec![
        message_rate("model-rate-single", "-l 1 -Q 100", 10_000_000, 2.0),
        message_rate("model-rate-list", "-l 32 -Q 32", 64_000_000, 1.0),
        time_to_answer("model-sweep", "time for a sweep of 23 sizes", "-a", SWEEP_SIZES, 5.0),
        time_to_answer("model-figure", "time for one 64 KiB figure", "-s 65536", 1, 4.0),
        soft("soft-bw", "64 KiB writes", "Gb/s", "bw -s 64K", "gbps")
            .beside("bare UDP", Target::AtLeast(0.65), |rig| named(&rig.udp()?, "gbps"))
            .beside("UCX", Target::AtLeast(1.25), |rig| {
                Ok(gbps(ucx_mpps(&rig.ucx("-t ucp_put_bw -s 65536 -n 8000 -w 500")?)?, LARGE))
            }),
        soft("soft-lat", "8-byte send, mean round trip", "us", "lat --op send -s 8", "mean_us")
            .beside("bare UDP", Target::AtMost(1.5), |rig| named(&rig.udp()?, "round_trip_us"))
            .beside("UCX", Target::Below, |rig| {
                figures::ucx_round_trip_us(&rig.ucx("-t tag_lat -s 8 -n 8000 -w 500")?)
            }),
        soft("soft-rate", "8-byte writes, `-l 32`", "M/s", "bw -s 8 -l 32", "mpps").beside(
            "UCX",
            Target::AtLeast(10.0),
            |rig| ucx_mpps(&rig.ucx("-t ucp_put_bw -s 8 -n 30000 -w 1000")?),
        ),
        soft("channel-bw", "64 KiB through the channel", "Gb/s", "bw --op channel -s 64K", "gbps").beside(
            "`--op send`",
            Target::AtLeast(0.9),
            |rig| on_soft(rig, "bw --op send -s 64K", "gbps"),
        ),
        soft(
            "channel-lat",
            "8 bytes through the channel, median round trip",
            "us",
            "lat --op channel -s 8",
            "p50_us",
        )
        .beside("`--op send`", Target::AtMost(1.2), |rig| on_soft(rig, "lat --op send -s 8", "p50_us")),
        memory("memory-bw", "bw -s 8 -l 32", 32_000),
        memory("memory-lat", "lat", 4000),
        kernel_bandwidth("kernel-write", "write"),
        kernel_bandwidth("kernel-read", "read"),
        kernel_bandwidth("kernel-send", "send"),
        kernel_latency(),
    ]
}

fn message_rate(name: &'static str, flags: &'static str, count: u32, factor: f64) -> Row {
    let words = move || format!("-s 8 -t 128 -I 0 {flags} -n {count}");
    let ours =
        probe(move |rig| rdmakit(&rig.model(Link::Infinite, &format!("bw {}", words()))?.stdout, "mpps"));
    Row::new(Place::Model, name, &format!("infinitely fast model: 8-byte writes, `{flags}`"), "M/s", ours)
        .beside("ib_write_bw", Target::AtLeast(factor), move |rig| {
            perftest_mpps(&rig.model_perftest(Link::Infinite, &words())?.stdout, 8)
        })
}

/// Being sooner counts only if the figures are right.
fn time_to_answer(name: &'static str, work: &str, flags: &'static str, sizes: usize, factor: f64) -> Row {
    let ours = probe(move |rig| {
        let ended = rig.model(Link::Modelled, &format!("bw {flags}"))?;
        let results = figures::results(&ended.stdout)?;
        ensure!(results.len() == sizes, "{} sizes instead of {sizes}", results.len());
        let mut flaw = None;
        for result in &results {
            let (size, gbps) = (figures::member(result, "size")?, figures::member(result, "gbps")?);
            if size >= 4096.0 && (gbps / LINK_GBPS - 1.0).abs() > 0.01 {
                flaw.get_or_insert(format!("over 1% off, such as {gbps:.1} Gb/s at {size} bytes"));
            }
        }
        Ok(Sample { value: ended.elapsed.as_secs_f64(), flaw })
    });
    Row::new(Place::Model, name, &format!("modelled {LINK_GBPS} Gb/s link: {work}"), "s", ours).beside(
        "ib_write_bw",
        Target::Sooner(factor),
        move |rig| {
            let ended = rig.model_perftest(Link::Modelled, flags)?;
            perftest_mpps(&ended.stdout, LARGE).map(|_| ended.elapsed.as_secs_f64())
        },
    )
}

fn on_soft(rig: &Rig, words: &str, key: &str) -> Result<f64> {
    rdmakit(&rig.soft(&format!("{words} -D 300ms"))?, key)
}

fn soft(name: &'static str, work: &str, unit: &'static str, words: &'static str, key: &'static str) -> Row {
    Row::new(Place::Soft, name, &format!("soft: {work}"), unit, probe(move |rig| on_soft(rig, words, key)))
}

/// Identical runs differ by some pages, hence the margin.
fn memory(name: &'static str, words: &'static str, count: u32) -> Row {
    let peak = move |rig: &Rig, count: u32| rig.memory(&format!("{words} -n {count}"));
    let work = format!("soft: peak memory of `{words} -n {}`", 10 * count);
    Row::new(Place::Soft, name, &work, "MiB", probe(move |rig| peak(rig, 10 * count))).beside(
        "a tenth of the iterations",
        Target::AtMost(1.02),
        move |rig| peak(rig, count),
    )
}

fn kernel_bandwidth(name: &'static str, op: &'static str) -> Row {
    const FLAGS: &str = "-s 65536 -t 32 -n 128 -m 1024";
    let ours = probe(move |rig| rdmakit(&rig.kernel(&format!("bw --op {op} {FLAGS}"))?, "gbps"));
    Row::new(Place::Lab, name, &format!("emulated Soft-RoCE: 64 KiB {op}s"), "Gb/s", ours).beside(
        "perftest",
        Target::LevelOrMore,
        move |rig| {
            Ok(gbps(perftest_mpps(&rig.kernel_perftest(&format!("ib_{op}_bw {FLAGS}"))?, LARGE)?, LARGE))
        },
    )
}

fn kernel_latency() -> Row {
    let ours = probe(|rig| rdmakit(&rig.kernel("lat --op write -s 8 -n 200")?, "p50_us"));
    Row::new(Place::Lab, "kernel-lat", "emulated Soft-RoCE: 8-byte write, median round trip", "us", ours)
        .beside("perftest", Target::LevelOrLess, |rig| {
            figures::perftest_round_trip_us(&rig.kernel_perftest("ib_write_lat -s 8 -n 200")?, 8)
        })
}
