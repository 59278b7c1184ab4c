//! Checks perftest's flags, groups them as `Options`, and turns those into a plan.

use super::{Command, port_counters};
use crate::compat::control::Rendezvous;
use crate::compat::failure::{Failure, Result, require};
use crate::compat::getopt::{Args, integer};
use crate::compat::run_monitor::Length;
use crate::compat::{DEFAULT_PORT, print_note};
use crate::model::{
    Direction, Features, Inline, Limit, MAX_QPS, MAX_SIZE, Memory, MemoryKinds, Mode, Op, Plan, Role, Service,
};
use crate::name::Name;
use crate::path::PortFilter;
use rdmakit_verbs::Mtu;
use std::path::PathBuf;
use std::time::Duration;

pub(super) struct Options {
    pub(super) test: Test,
    pub(super) path: PathOptions,
    pub(super) queues: Queues,
    pub(super) style: Style,
    pub(super) gpu: Option<crate::model::gpu::GpuRequest>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Size {
    Usual,
    Given(u32),
    All,
}

/// The options that both ends must agree on.
pub(super) struct Test {
    pub(super) mode: Mode,
    pub(super) op: Op,
    pub(super) size: Size,
    pub(super) length: Length,
    pub(super) direction: Direction,
    pub(super) qps: u32,
    pub(super) service: Service,
    /// Changes nothing here, but a peer that negotiates demands the same on both sides.
    pub(super) no_enhanced_reorder: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CmUse {
    None,
    SideChannel,
    Everything,
}

pub(super) struct PathOptions {
    pub(super) rendezvous: Rendezvous,
    pub(super) pick: PortFilter,
    pub(super) ipv6_gid: bool,
    pub(super) cm: CmUse,
    pub(super) mtu: Option<Mtu>,
    pub(super) service_level: u8,
    pub(super) traffic_class: u8,
    pub(super) tos: Option<u8>,
    pub(super) flow_label: u32,
    pub(super) ack_timeout: Option<u8>,
    pub(super) pkey_index: Option<u16>,
}

/// The NUMA node of the measuring thread and its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Placement {
    NearDevice,
    Node(u16),
    Anywhere,
}

#[derive(Clone, Copy)]
enum Rate {
    Bytes(f64),
    Messages(f64),
}

/// The options for how this end drives its queues.
pub(super) struct Queues {
    depth: Option<u32>,
    recv_depth: Option<u32>,
    post_list: u32,
    signal_every: Option<u32>,
    pub(super) inline: Option<u32>,
    pub(super) reads: Option<u8>,
    pub(super) warm_up: bool,
    pub(super) placement: Placement,
    events: bool,
    rate: Option<Rate>,
    features: Features,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Only {
    Bandwidth,
    MessageRate,
    Latency,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Listing {
    Sorted,
    InOrder,
}

pub(super) struct Style {
    pub(super) gbits: bool,
    pub(super) peak: bool,
    pub(super) each_direction: bool,
    pub(super) cpu: bool,
    pub(super) samples: Option<Listing>,
    pub(super) only: Option<Only>,
    pub(super) json: Option<PathBuf>,
    /// Whether latencies are given in cycles.
    pub(super) cycles: bool,
    /// The files of the port's counters whose growth follows each row.
    pub(super) counters: Vec<String>,
    /// The least average bandwidth that passes, in the unit that is shown.
    pub(super) least_bandwidth: Option<f64>,
    pub(super) least_mpps: Option<f64>,
}

pub(in crate::compat) fn mtu(args: &Args) -> Result<Option<Mtu>> {
    args.value("mtu", "256, 512, 1024, 2048 or 4096", |text| {
        u32::try_from(integer(text)?).ok()?.try_into().ok()
    })
}

fn size(text: &str) -> Option<u32> {
    let scaled = [("K", 1 << 10), ("M", 1 << 20), ("", 1)]
        .into_iter()
        .find_map(|(suffix, scale)| integer(text.strip_suffix(suffix)?)?.checked_mul(scale));
    u32::try_from(scaled.or_else(|| crate::units::parse_bytes(text).ok())?)
        .ok()
        .filter(|size| (1..=MAX_SIZE).contains(size))
}

impl Test {
    fn read(command: &Command, args: &Args) -> Result<Self> {
        let bandwidth = command.mode == Mode::Bandwidth;
        args.only(&["atomic_type"], command.op.is_atomic(), "in atomic tests")?;
        args.only(&["write_with_imm"], command.op == Op::Write, "in write tests")?;
        args.only(&["all"], !command.op.is_atomic(), "outside atomic tests, which have one size")?;
        args.only(&["bidirectional", "run_infinitely"], bandwidth, "in bandwidth tests")?;
        args.only(&["duration", "run_infinitely"], !args.has("all"), "without -a")?;
        let atomic = args
            .choice("atomic_type", &[("FETCH_AND_ADD", Op::FetchAdd), ("CMP_AND_SWAP", Op::CompareSwap)])?;
        let op = if args.has("write_with_imm") { Op::WriteImm } else { atomic.unwrap_or(command.op) };
        let given = args.value("size", "a size from 1 to 1024M", size)?;
        require(
            !op.is_atomic() || given.is_none_or(|size| size == 8),
            "-s (--size) must be 8 in atomic tests",
        )?;
        let qps = args.number("qp", 1..=MAX_QPS)?.unwrap_or(1);
        args.only(&["qp"], bandwidth || qps == 1, "in bandwidth tests")?;
        if let Some(kind @ ("XRC" | "DC")) = args.text("connection") {
            let advice = "leave out -c to test the same path over RC";
            return Err(Failure::Refused(format!("-c {kind} is not supported; {advice}")));
        }
        let directions = [("bidirectional", Direction::Both), ("reversed", Direction::Reverse)];
        let services = [("RC", Service::Rc), ("UC", Service::Uc), ("UD", Service::Ud), ("SRD", Service::Srd)];
        Ok(Self {
            mode: command.mode,
            op,
            size: if args.has("all") { Size::All } else { given.map_or(Size::Usual, Size::Given) },
            length: Self::length(command, args)?,
            direction: args.first_of(&directions).unwrap_or(Direction::Forward),
            qps,
            service: args.choice("connection", &services)?.unwrap_or_default(),
            no_enhanced_reorder: args.has("no_enhanced_reorder") || args.has("no_ddp"),
        })
    }

    fn length(command: &Command, args: &Args) -> Result<Length> {
        let (count, seconds) = (args.number("iters", 5..=1 << 32)?, args.number("duration", 1..=1 << 24)?);
        let timed = seconds.is_some() && !args.has("run_infinitely");
        args.only(&["margin"], timed, "with -D, in a run that ends")?;
        Ok(match seconds {
            _ if args.has("run_infinitely") => Length::Endless(Duration::from_secs(seconds.unwrap_or(5))),
            Some(seconds) => {
                let margin = args.number("margin", 0..=(seconds - 1) / 2)?.unwrap_or(seconds / 4);
                Length::Timed { time: Duration::from_secs(seconds), margin: Duration::from_secs(margin) }
            }
            None if (command.mode, command.op) == (Mode::Bandwidth, Op::Write) => {
                Length::Count(count.unwrap_or(5000))
            }
            None => Length::Count(count.unwrap_or(1000)),
        })
    }

    pub(super) fn count(&self) -> Option<u64> {
        if let Length::Count(count) = self.length { Some(count) } else { None }
    }

    /// The size that perftest makes its buffers for, where the port carries messages of at most `most` bytes.
    pub(super) fn largest_size(&self, most: u32) -> Result<u32> {
        let last = self.sizes(most)?.pop().unwrap_or_default();
        Ok(if self.size == Size::All { most.min(8 << 20) } else { last })
    }

    /// The message sizes to run, smallest first, where the port carries messages of at most `most` bytes.
    pub(super) fn sizes(&self, most: u32) -> Result<Vec<u32>> {
        Ok(match self.size {
            Size::All => (1..=23).map(|power| 1 << power).filter(|&size| size <= most).collect(),
            Size::Given(size) if size > most => {
                let service = self.service.name();
                return Err(Failure::Usage(format!(
                    "-s {size} is more than the {most} bytes that {service} carries here"
                )));
            }
            Size::Given(size) => vec![size],
            Size::Usual if self.op.is_atomic() => vec![8],
            Size::Usual => vec![if self.mode == Mode::Latency { 2 } else { most.min(65_536) }],
        })
    }
}

impl PathOptions {
    fn read(args: &Args, test: &Test) -> Result<Self> {
        let cm = [("rdma_cm", CmUse::Everything), ("comm_rdma_cm", CmUse::SideChannel)];
        let cm = args.first_of(&cm).unwrap_or(CmUse::None);
        args.only(&["tos"], cm == CmUse::Everything, "with -R")?;
        let connectable = matches!(test.service, Service::Rc | Service::Ud);
        args.only(&["rdma_cm"], connectable, "with -c RC and -c UD; -z works with UC")?;
        args.only(&["retry_count"], test.service == Service::Rc, "with -c RC")?;
        if args.text("flow_label").is_some_and(|labels| labels.contains(',')) {
            let text = "a list for --flow_label is not supported; `rdmakit paths HOST` tests many flows";
            return Err(Failure::Refused(text.into()));
        }
        let soft = args.text("ib-dev") == Some("soft");
        args.only(&["rdma_cm", "comm_rdma_cm"], !soft, "on a device other than soft")?;
        let overruled = args.named(&[
            "gid-index",
            "ipv6",
            "mtu",
            "sl",
            "tclass",
            "flow_label",
            "qp-timeout",
            "pkey_index",
        ]);
        if cm == CmUse::Everything && !overruled.is_empty() {
            print_note(&format!("with -R, librdmacm chooses the path in place of {}", overruled.join(", ")));
        }
        let address = |flag| args.value(flag, "an IP address", |text| text.parse().ok());
        Ok(Self {
            rendezvous: Rendezvous {
                host: args.host.clone(),
                port: args.number("port", 1..=u16::MAX)?.unwrap_or(DEFAULT_PORT),
                source: address("bind_source_ip")?.or(address("source_ip")?),
                ipv6: args.has("ipv6-addr"),
            },
            pick: PortFilter {
                device: args.text("ib-dev").map(Name::new),
                port: args.number("ib-port", 1..=u8::MAX)?,
                gid_index: args.number("gid-index", 0..=u8::MAX)?.filter(|_| cm != CmUse::Everything),
            },
            ipv6_gid: args.has("ipv6"),
            cm,
            mtu: mtu(args)?.filter(|_| cm != CmUse::Everything),
            service_level: args.number("sl", 0..=15)?.unwrap_or(0),
            traffic_class: args.number("tclass", 0..=u8::MAX)?.unwrap_or(0),
            tos: args.number("tos", 0..=u8::MAX)?,
            flow_label: args.number("flow_label", 0..=0xf_ffff)?.unwrap_or(0),
            ack_timeout: args.number("qp-timeout", 0..=31)?,
            pkey_index: args.number("pkey_index", 0..=u16::MAX)?.filter(|_| cm != CmUse::Everything),
        })
    }
}

impl Queues {
    fn read(args: &Args, test: &Test) -> Result<Self> {
        let bandwidth = test.mode == Mode::Bandwidth;
        let (post_list, signal_every) =
            (args.number("post_list", 1..=15_000)?.unwrap_or(1), args.number("cq-mod", 1..=1024)?);
        let (inline, recv_depth) =
            (args.number("inline_size", 0..=1024)?, args.number("rx-depth", 1..=16_384)?);
        args.only(&["post_list"], bandwidth || post_list == 1, "in bandwidth tests")?;
        args.only(&["cq-mod"], bandwidth || signal_every == Some(1), "in bandwidth tests")?;
        args.only(&["rate_limit"], bandwidth, "in bandwidth tests")?;
        args.only(&["rate_units", "rate_limit_type"], args.has("rate_limit"), "with --rate_limit")?;
        let receives = test.op.is_two_sided();
        args.only(&["perform_warm_up"], bandwidth && !receives, "in bandwidth tests that use no receives")?;
        args.only(&["inline_size"], !test.op.fetches() || inline == Some(0), "in write and send tests")?;
        let srd = test.service == Service::Srd;
        args.only(
            &["inline_size"],
            !srd || test.op == Op::Send || inline == Some(0),
            "in send tests on SRD",
        )?;
        args.only(&["use_old_post_send"], !srd, "outside SRD")?;
        args.only(&["outs"], test.op.fetches(), "in read and atomic tests")?;
        args.only(&["rx-depth"], receives || recv_depth == Some(1), "in tests that use receives")?;
        let raises_events = bandwidth || test.op != Op::Write;
        args.only(&["events"], raises_events, "where a write raises one, as with --write_with_imm")?;
        args.only(&["odp"], !args.has("use_hugepages"), "without --use_hugepages")?;
        if args.choice("rate_limit_type", &[("SW", false), ("HW", true), ("PP", true)])? == Some(true) {
            let text = "a rate limit in hardware is not supported; give --rate_limit_type=SW";
            return Err(Failure::Refused(text.into()));
        }
        let recv_list = args.number("recv_post_list", 1..=16_384)?.filter(|&list| list > 1);
        let lists_receives = bandwidth && receives || recv_list.is_none();
        args.only(&["recv_post_list"], lists_receives, "in bandwidth tests that use receives")?;
        args.only(&["disable_numa"], !args.has("numa_node"), "without --numa_node")?;
        let usual_placement =
            if args.has("disable_numa") { Placement::Anywhere } else { Placement::NearDevice };
        let retries = args.number("retry_count", 0..=u32::MAX)?;
        if retries.is_some_and(|retries| retries > 7) {
            print_note("--retry_count is 7, which is the most that its field holds");
        }
        let amount = args.value("rate_limit", "a number above 0", |text| {
            text.parse().ok().filter(|&rate: &f64| rate > 0.0)
        })?;
        let units =
            [("g", Rate::Bytes(1e9 / 8.0)), ("M", Rate::Bytes(1_048_576.0)), ("p", Rate::Messages(1.0))];
        let unit = args.choice("rate_units", &units)?.unwrap_or(units[0].1);
        let memory = [("use_hugepages", Memory::HugePages), ("odp", Memory::OnDemand)];
        Ok(Self {
            depth: args.number("tx-depth", 1..=15_000)?,
            recv_depth,
            post_list,
            signal_every,
            inline,
            reads: args.number("outs", 1..=u8::MAX)?,
            warm_up: args.has("perform_warm_up"),
            placement: args.number("numa_node", 0..=u16::MAX)?.map_or(usual_placement, Placement::Node),
            events: args.has("events"),
            rate: amount.map(|amount| match unit {
                Rate::Bytes(unit) => Rate::Bytes(amount * unit),
                Rate::Messages(_) => Rate::Messages(amount),
            }),
            features: Features {
                service: test.service,
                shared_receives: args.has("use-srq"),
                memory: MemoryKinds::both(args.first_of(&memory).unwrap_or_default()),
                classic_post: args.has("use_old_post_send"),
                retries: retries.map(|retries| retries.min(7) as u8),
                recv_list,
                region_per_qp: args.has("mr_per_qp"),
                strict_ordering: args.has("disable_pcie_relaxed"),
                ..Features::default()
            },
        })
    }
}

impl Style {
    fn read(args: &Args, test: &Test) -> Result<Self> {
        let bandwidth = test.mode == Mode::Bandwidth;
        let listings = ["report-histogram", "report-histogrm", "report-unsorted"];
        args.only(&listings, !bandwidth && test.count().is_some(), "in latency tests without -D")?;
        args.only(&["cpu_util"], matches!(test.length, Length::Timed { .. }), "with -D")?;
        let both_at_one_size = test.direction == Direction::Both && test.size != Size::All;
        args.only(&["report-both"], both_at_one_size, "with -b, at one size")?;
        args.only(&["out_json_file"], args.has("out_json"), "with --out_json")?;
        args.only(&["report-cycles"], !bandwidth && test.count().is_some(), "in latency tests without -D")?;
        let ends = !matches!(test.length, Length::Endless(_));
        args.only(&["limit_bw", "limit_msgrate"], bandwidth && ends, "in bandwidth tests that end")?;
        let least = |flag| {
            args.value(flag, "a number of 0 or more", |text| {
                text.parse().ok().filter(|least: &f64| least.is_finite() && *least >= 0.0)
            })
        };
        let counters = args.value(
            "report-counters",
            "files below the port's folder in sysfs",
            port_counters::parse_names,
        )?;
        let outputs: &[_] = if bandwidth {
            &[("bandwidth", Only::Bandwidth), ("message_rate", Only::MessageRate)]
        } else {
            &[("latency", Only::Latency)]
        };
        let listing = if args.has("report-unsorted") { Listing::InOrder } else { Listing::Sorted };
        Ok(Self {
            cycles: args.has("report-cycles"),
            counters: counters.unwrap_or_default(),
            least_bandwidth: least("limit_bw")?,
            least_mpps: least("limit_msgrate")?,
            gbits: args.has("report_gbits"),
            peak: !args.has("noPeak") && test.count().is_some_and(|count| count <= 20_000),
            each_direction: args.has("report-both"),
            cpu: args.has("cpu_util"),
            samples: (!args.named(&listings).is_empty()).then_some(listing),
            only: args.choice("output", outputs)?,
            json: args
                .has("out_json")
                .then(|| args.text("out_json_file").unwrap_or("perftest_out.json").into()),
        })
    }
}

impl Options {
    pub(super) fn read(command: &Command, args: &Args) -> Result<Self> {
        let test = Test::read(command, args)?;
        let options = Self {
            path: PathOptions::read(args, &test)?,
            queues: Queues::read(args, &test)?,
            style: Style::read(args, &test)?,
            gpu: super::gpu::read(args, &test)?,
            test,
        };
        let most = if options.test.service == Service::Ud { Mtu::B4096.bytes() } else { MAX_SIZE };
        for size in options.test.sizes(most)? {
            options.plan(size, u32::MAX, 1).check().map_err(Failure::Usage)?;
        }
        Ok(options)
    }

    /// Whether this end is the client or the server of the side channel.
    pub(super) fn role(&self) -> Role {
        if self.path.rendezvous.host.is_some() { Role::Client } else { Role::Server }
    }

    /// The largest message to send inline, if the device agrees.
    pub(super) fn inline(&self) -> u32 {
        self.queues.inline.unwrap_or(match (self.test.mode, self.test.op, self.test.service) {
            _ if self.gpu.is_some() => 0,
            (Mode::Latency, Op::Send, Service::Srd) => 32,
            (_, _, Service::Srd) => 0,
            (Mode::Latency, Op::Send, Service::Ud) => 188,
            (Mode::Latency, Op::Send, _) => 236,
            (Mode::Latency, Op::Write | Op::WriteImm, _) => 220,
            _ => 0,
        })
    }

    /// The plan for one size, with perftest's defaults as far as queues of `deepest` allow them.
    pub(super) fn plan(&self, size: u32, deepest: u32, reads: u8) -> Plan {
        let Self { test, queues, .. } = self;
        let count = test.count().and_then(|count| u32::try_from(count).ok()).unwrap_or(u32::MAX);
        let usual_depth = if test.mode == Mode::Latency { 1 } else { 128.max(queues.post_list) };
        let depth = queues.depth.unwrap_or(usual_depth.min(deepest)).min(count.max(queues.post_list));
        let total = count.saturating_mul(if queues.features.shared_receives { test.qps } else { 1 });
        let recv_list = queues.features.recv_list.unwrap_or(1);
        let usual_recv_depth = recv_list.max(if test.service.can_lose() { 16_000 } else { 512 });
        let each_alone =
            size > 8192 && test.size != Size::All && test.service != Service::Ud && !queues.events;
        let usual_signal = match queues.post_list {
            _ if test.service == Service::Srd => 1,
            1 if test.mode == Mode::Latency || each_alone || queues.rate.is_some() => 1,
            1 => 100,
            list => list,
        };
        let rate = queues.rate.map(|rate| match rate {
            Rate::Bytes(bytes) => bytes / f64::from(size),
            Rate::Messages(messages) => messages,
        });
        Plan {
            mode: test.mode,
            op: test.op,
            size,
            direction: test.direction,
            // The `RunMonitor` ends a run that has no count.
            limit: test.count().map_or(Limit::time(Duration::from_secs(366 * 86_400)), Limit::count),
            qps: test.qps,
            threads: 1,
            depth,
            recv_depth: queues.recv_depth.unwrap_or(usual_recv_depth.min(deepest)).min(total.max(recv_list)),
            post_list: queues.post_list,
            signal_every: queues.signal_every.unwrap_or(usual_signal).min(depth),
            inline: Inline::No,
            events: queues.events,
            verify: None,
            features: Features { rate, reads: Some(reads), ..queues.features },
        }
    }
}

#[cfg(test)]
impl Options {
    pub(super) fn of(line: &str) -> Result<Self> {
        let args: Vec<_> = line.split(' ').map(std::ffi::OsString::from).collect();
        let command = super::COMMANDS.iter().find(|command| args[0] == command.name).unwrap();
        Self::read(command, &Args::parse(&args[1..], super::flags::TAKEN, super::flags::REFUSED)?)
    }
}
