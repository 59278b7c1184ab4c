use super::options::{Test, message_size};
use super::{Usage, series};
use crate::bench::Settings;
use crate::diagnose;
use crate::diagnose::kinds::{MEMLOCK_LIMIT, SERVER_LIMIT, UNSUPPORTED};
use crate::diagnose::speed::JudgedMeasurement;
use crate::host::DeviceKind;
use crate::job::{Findings, Job};
use crate::model::tuning::{Best, Bottleneck, Knob, Point};
use crate::model::{Limit, MAX_QPS, Mode, Op};
use crate::path::{Ceiling, Path};
use crate::report::Report;
use crate::tune::{Bench, Bounds, Search};
use clap::{Args, value_parser};
use std::process::ExitCode;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

const TRIAL: Duration = Duration::from_millis(20);
const STEADY: Duration = Duration::from_millis(100);
/// From this share of the ceiling, the ceiling is the limit.
const FULL: f64 = diagnose::speed::PASS;

/// Go from the given settings to the best ones, one change at a time, and show each gain
#[derive(Args)]
#[command(after_help = "\
Examples:
  rdmakit tune node2 --ssh -s 16 -t 1 -Q 1       from a program that waits for each small message
  rdmakit tune node2 --ssh -s 512 --keep size    when the size is not yours to change")]
#[command(next_help_heading = "Settings to start from")]
pub struct Tune {
    /// The operation
    #[arg(long, value_enum, default_value_t = Op::Write)]
    op: Op,
    /// The message size [default: 64K, or 8 for atomics]
    #[arg(short, long, value_name = "BYTES", value_parser = message_size)]
    size: Option<u32>,
    /// Messages in flight on each queue pair [default: as for bw]
    #[arg(short = 't', long, value_name = "N", alias = "depth")]
    tx_depth: Option<u32>,
    /// Messages posted with one doorbell
    #[arg(short = 'l', long, value_name = "N", default_value_t = 1)]
    post_list: u32,
    /// Ask for a completion once in this many messages [default: as for bw]
    #[arg(short = 'Q', long, value_name = "N")]
    cq_mod: Option<u32>,
    /// Send messages of up to this size inline
    #[arg(short = 'I', long, value_name = "BYTES", value_parser = crate::units::parse_inline)]
    inline: Option<u32>,
    /// The number of queue pairs
    #[arg(short, long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=i64::from(MAX_QPS)))]
    qp: u32,
    /// What the application cannot change; separate several with commas
    #[arg(long, value_enum, value_name = "SETTING", value_delimiter = ',')]
    keep: Vec<Knob>,
    #[command(flatten)]
    test: Test,
}

struct Trials<'a> {
    job: &'a mut Job,
    op: Op,
    started: Instant,
}

fn settings(op: Op, point: &Point, limit: Limit) -> Settings {
    Settings {
        qps: point.qps,
        depth: Some(point.depth),
        post_list: point.post_list,
        signal_every: Some(point.signal_every),
        inline: point.inline.then_some(point.size),
        ..Settings::new(Mode::Bandwidth, op, point.size, limit)
    }
}

impl Trials<'_> {
    fn measure(&mut self, point: &Point, limit: Limit) -> Result<JudgedMeasurement, Findings> {
        self.job.path.mtu = point.mtu;
        let rated = self.job.measure(&settings(self.op, point, limit), &AtomicU64::default())?;
        if rated.measurement.partial { Err(vec![diagnose::connect::interrupted()]) } else { Ok(rated) }
    }
}

impl Bench for Trials<'_> {
    type Error = Findings;

    fn trial(&mut self, point: &Point) -> Result<Option<f64>, Findings> {
        match self.measure(point, Limit::time(TRIAL)) {
            Ok(rated) => Ok(Some(rated.measurement.gbps())),
            Err(findings)
                if findings
                    .iter()
                    .all(|finding| [&UNSUPPORTED, &MEMLOCK_LIMIT, &SERVER_LIMIT].contains(&finding.kind)) =>
            {
                Ok(None)
            }
            Err(findings) => Err(findings),
        }
    }

    fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }
}

impl Tune {
    pub(super) fn run(self) -> Result<ExitCode, Usage> {
        if self.op == Op::Channel {
            return Err(Usage(
                "the channel chooses its own settings; tune --op send shows what they are worth".into(),
            ));
        }
        let size = self.size.unwrap_or(if self.op.is_atomic() { 8 } else { 64 << 10 });
        let given = Settings {
            qps: self.qp,
            depth: self.tx_depth,
            post_list: self.post_list,
            signal_every: self.cq_mod,
            inline: self.inline,
            ..Settings::new(Mode::Bandwidth, self.op, size, Limit::steady(STEADY))
        };
        given.check().map_err(Usage)?;
        self.test.run("tune", |job, report| {
            self.search(job, report, &given).unwrap_or_else(|findings| report.add(findings))
        })
    }

    fn search(&self, job: &mut Job, report: &mut Report, given: &Settings) -> Result<(), Findings> {
        let started = Instant::now();
        let first = series::measure(job, report, given)?;
        let (plan, ends) = (&first.measurement.plan, &job.path.ends);
        let (size, qps, depth, post_list, signal_every) =
            (plan.size, plan.qps, plan.depth, plan.post_list, plan.signal_every);
        let start = Point {
            size,
            qps,
            depth,
            post_list,
            signal_every,
            inline: first.measurement.inline,
            mtu: job.path.mtu,
        };
        let room = Bounds {
            sizes: !self.op.is_atomic(),
            inline: !self.op.fetches(),
            mtu: ends.local.port.active_mtu.min(ends.remote.port.active_mtu),
            depth: ends.local.port.limits.common(ends.remote.port.limits).queue_depth,
            in_flight: if job.path.is_software() { 2 << 20 } else { 64 << 20 },
        };
        report.tuning_start(&start, &first);

        // librdmacm chooses the MTU.
        let keep: Vec<_> = self.keep.iter().copied().chain(job.path.cm.then_some(Knob::Mtu)).collect();
        let mut trials = Trials { job, op: self.op, started };
        let mut search = Search::new(&mut trials, room, &keep, start, first.measurement.gbps());
        while let Some(step) = search.step()? {
            report.tuning_step(&step);
        }
        let (point, out_of_time) = (search.point, search.out_of_time);
        let best = trials.measure(&point, Limit::steady(STEADY))?;
        let (path, gbps) = (trials.job.path.clone(), best.measurement.gbps());
        let mut search = Search::new(&mut trials, room, &keep, point, gbps);
        let bottleneck = match apparent_limit(&path, &best) {
            full @ (Bottleneck::Link | Bottleneck::Pcie) => full,
            otherwise => search.bottleneck(otherwise)?,
        };
        let smallest = search.smallest_good_size(gbps)?;
        let out_of_time = out_of_time || search.out_of_time;
        let (bw_command, perftest_command) =
            (self.bw_command(&point), perftest_command(self.op, &point, &path));
        report.tuning_best(
            Best {
                point,
                gbps,
                bottleneck,
                smallest,
                out_of_time,
                bw_command,
                perftest_command,
                unknown: Default::default(),
            },
            &best,
        );
        job.path = path;
        report.add(job.review(&[best], false));
        Ok(())
    }

    fn bw_command(&self, point: &Point) -> String {
        format!(
            "rdmakit bw{} --op {} {}",
            self.test.words(),
            self.op,
            shared_flags(point, point.signal_every, self.test.rdma_cm)
        )
    }
}

/// The limit as far as the figure alone shows it.
fn apparent_limit(path: &Path, best: &JudgedMeasurement) -> Bottleneck {
    let gbps = best.measurement.gbps();
    match Ceiling::of(path, best.measurement.plan.size) {
        Some(ceiling)
            if gbps >= FULL * ceiling.gbps && ceiling.pcie.is_some() && !best.disproves_ceiling() =>
        {
            Bottleneck::Pcie
        }
        _ if path.rate_gbps().is_some_and(|rate| gbps >= FULL * rate) => Bottleneck::Link,
        Some(ceiling) if gbps >= FULL * ceiling.gbps && best.shows_the_link() => Bottleneck::Link,
        _ if path.is_software() => Bottleneck::Cpu,
        _ => Bottleneck::Unknown,
    }
}

fn shared_flags(point: &Point, signal_every: u32, cm: bool) -> String {
    let Point { size, qps, depth, post_list, mtu, .. } = point;
    let inline = if point.inline { format!(" -I {size}") } else { String::new() };
    let mtu = if cm { String::new() } else { format!(" -m {mtu}") };
    format!("-s {size} -t {depth} -Q {signal_every} -l {post_list} -q {qps}{mtu}{inline}")
}

/// For this host's port. The other host runs the same with its own, and the client adds the server's name.
fn perftest_command(op: Op, point: &Point, path: &Path) -> String {
    let program = match op {
        Op::Write => "ib_write_bw",
        Op::WriteImm => "ib_write_bw --write_with_imm",
        Op::Read => "ib_read_bw",
        Op::Send | Op::Channel => "ib_send_bw",
        Op::FetchAdd => "ib_atomic_bw -A FETCH_AND_ADD",
        Op::CompareSwap => "ib_atomic_bw -A CMP_AND_SWAP",
    };
    let end = &path.ends.local;
    let gid = if path.cm {
        " -R".into()
    } else if path.global && end.port.kind != DeviceKind::Soft {
        format!(" -x {}", end.gid.index)
    } else {
        String::new()
    };
    let class = [(if path.cm { "-T" } else { "--tclass" }, path.traffic_class), ("-S", path.service_level)];
    let class: String = class
        .iter()
        .filter(|(_, value)| *value != 0)
        .map(|(flag, value)| format!(" {flag} {value}"))
        .collect();
    // perftest's signalling interval must divide its list.
    let uneven = point.post_list > 1 && !point.post_list.is_multiple_of(point.signal_every);
    let flags = shared_flags(point, if uneven { point.post_list } else { point.signal_every }, path.cm);
    let flags = if op.is_atomic() { flags.replace("-s 8 ", "") } else { flags };
    format!("{program} -d {} -i {}{gid}{class} {flags} -D 5 --report_gbits", end.port.device, end.port.number)
}
