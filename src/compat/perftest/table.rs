//! Writes perftest's standard output and JSON file, in the form of the peer's release.

use super::figures::{Latencies, Throughput, six_digits};
use super::options::{CmUse, Listing, Only, Options};
use super::port_counters::PortCounters;
use super::session::PerftestSession;
use super::wire::{QpInfo, Version};
use crate::compat::failure::{Failure, Result};
use crate::compat::print_note;
use crate::host::{clock, tree::Node};
use crate::model::gpu::GpuApi;
use crate::model::{Direction, Memory, Mode, Op, Role, Span};
use crate::report::print;
use rdmakit_verbs::{LinkLayer, Transport};
use std::cell::Cell;

const RULE: &str =
    "---------------------------------------------------------------------------------------\n";

/// A member of the JSON file, with its value already formatted.
type Member = (&'static str, String);

fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn switch(on: bool) -> &'static str {
    if on { "ON" } else { "OFF" }
}

pub(super) fn announce_waiting(options: &Options) {
    if options.role() == Role::Server && options.style.only.is_none() {
        let stars = "*".repeat(36);
        print(&format!("\n{stars}\n* Waiting for client to connect... *\n{stars}\n"));
    }
}

fn title(options: &Options, post_list: u32) -> String {
    let verb = match options.test.op {
        Op::Send | Op::Channel => "Send",
        Op::Write => "RDMA_Write",
        Op::WriteImm => "RDMA_Write_imm",
        Op::Read => "RDMA_Read",
        Op::FetchAdd => "Atomic FETCH_AND_ADD",
        Op::CompareSwap => "Atomic CMP_AND_SWAP",
    };
    let both = if options.test.direction == Direction::Both { " Bidirectional" } else { "" };
    let list = if post_list > 1 { " Post List" } else { "" };
    format!("{verb}{both}{list} {} Test", if options.test.mode == Mode::Bandwidth { "BW" } else { "Latency" })
}

/// The settings, as the header's text and as the JSON file's `test_info`.
fn settings(options: &Options, session: &PerftestSession<'_>) -> (String, Vec<Member>) {
    let (plan, end, peer) =
        (&session.plans[session.plans.len() - 1], &session.opened.path.ends.local, session.agreed.peer);
    let (role, title) = (options.role(), title(options, plan.post_list));
    let mut text = format!("{RULE}{:20}{title}\n", "");
    if plan.events {
        text += &format!(" Test with events. Using {}_comp0\n", end.port.device);
    }
    let mut members = vec![("test", quoted(&title.replace(' ', "_")))];
    let mut field = |shown: bool, label: &str, name: &'static str, value: &dyn ToString, after: &str| {
        let value = value.to_string();
        if shown {
            text += &format!("{label}: {value}{after}");
            let is_number = name != "Device" && value.parse::<u64>().is_ok();
            members.push((name, if is_number { value } else { quoted(&value) }));
        }
    };
    let bandwidth = plan.mode == Mode::Bandwidth;
    let link = if end.port.link_layer == LinkLayer::Ethernet { "Ethernet" } else { "IB" };
    let since = |version, text| if peer >= Version(version) { text } else { "\n" };
    field(true, " Dual-port       ", "Dual_port", &"OFF", "\t\t");
    field(true, "Device         ", "Device", &end.port.device, "\n");
    field(true, " Number of qps   ", "Number_of_qps", &plan.qps, "\t\t");
    let transport = match end.port.transport {
        Transport::Infiniband => "IB",
        Transport::Iwarp => "IW",
        _ => "Unknown",
    };
    field(true, "Transport type ", "Transport_type", &transport, "\n");
    field(true, " Connection type ", "Connection_type", &plan.features.service.name(), "\t\t");
    field(true, "Using SRQ      ", "Using_SRQ", &switch(plan.features.shared_receives), "\n");
    let (lock_free, ddp) =
        (since(623, "\t\tLock-free      : OFF\n"), since(624, "\t\tUsing DDP      : OFF\n"));
    field(true, " PCIe relax order", "PCIe_relax_order", &switch(!plan.features.strict_ordering), lock_free);
    field(true, " ibv_wr* API     ", "ibv_wr_API", &switch(session.runner.posts_extended()), ddp);
    field(plan.initiates(role), " TX depth        ", "TX_depth", &plan.depth, "\n");
    field(plan.post_list > 1, " Post List       ", "Post_List", &plan.post_list, "\n");
    let recv_list = plan.features.recv_list;
    field(recv_list.is_some(), " Recv Post List  ", "Recv_Post_List", &recv_list.unwrap_or(1), "\n");
    let receives = plan.op.is_two_sided() && plan.initiates(role.peer());
    field(receives, " RX depth        ", "RX_depth", &plan.recv_depth, "\n");
    field(bandwidth, " CQ Moderation   ", "CQ_Moderation", &plan.signal_every, "\n");
    field(true, " Mtu             ", "Mtu", &session.agreed.mtu, "[B]\n");
    field(true, " Link type       ", "Link_type", &link, "\n");
    field(session.opened.path.global, " GID index       ", "GID_index", &end.gid.index, "\n");
    field(!plan.op.fetches(), " Max inline data ", "Max_inline_data", &session.runner.inline(), "[B]\n");
    field(plan.op.fetches(), " Outstand reads  ", "Outstand_reads", &session.ours[0].reads, "\n");
    field(true, " rdma_cm QPs\t ", "rdma_cm_QPs", &switch(options.path.cm == CmUse::Everything), "\n");
    let (method, tos) =
        (if options.path.cm == CmUse::None { "Ethernet" } else { "rdma_cm" }, options.path.tos);
    field(true, " Data ex. method ", "Data_ex_method", &method, if tos.is_some() { " \t" } else { "\n" });
    field(tos.is_some(), "TOS    ", "TOS", &tos.unwrap_or(0), "\n");
    let gpu = if let Memory::Gpu(gpu) = plan.features.memory.of(role) { Some(gpu) } else { None };
    let cuda = gpu.filter(|gpu| gpu.api == GpuApi::Cuda).map(|gpu| ("cuda_device", gpu.ordinal.to_string()));
    let rocm = ("Use_ROCm_memory", quoted(switch(gpu.is_some_and(|gpu| gpu.api == GpuApi::Rocm))));
    let at = members.len() - 1 - usize::from(tos.is_some());
    members.splice(at..at, cuda.into_iter().chain([rocm]));
    if options.path.cm == CmUse::Everything && role == Role::Server {
        text += &format!(
            "{RULE} Waiting for client rdma_cm QP to connect\n Please run the same command with the IB/RoCE \
             interface IP\n"
        );
    }
    (text, members)
}

/// Formats as C's `%#0*x`, which gives 0 no prefix.
fn hex(value: impl Into<u64>, width: usize) -> String {
    match value.into() {
        0 => "0".repeat(width),
        value => format!("{value:#0width$x}"),
    }
}

fn address(options: &Options, whose: &str, key: &QpInfo, with_gid: bool) -> String {
    let mut line = format!(
        " {whose} address: LID {} QPN {} PSN {}",
        hex(key.lid.0, 4),
        hex(key.qp.get(), 6),
        hex(key.psn.get(), 6)
    );
    let op = Some(options.test.op).filter(|_| options.path.cm == CmUse::None);
    if op == Some(Op::Read) {
        line += &format!(" OUT {}", hex(key.reads, 4));
    }
    if matches!(op, Some(Op::Read | Op::Write)) {
        line += &format!(" RKey {} VAddr {}", hex(key.target.key.0, 8), hex(key.target.address, 16));
    }
    if with_gid {
        line += &format!("\n GID: {}", key.gid.octets().map(|byte| format!("{byte:02}")).join(":"));
    }
    line + "\n"
}

pub(super) struct Table<'a> {
    options: &'a Options,
    peer: Version,
    test_info: Vec<Member>,
    counters: PortCounters,
    /// What a latency in microseconds is multiplied by, to give it in cycles.
    cycles_per_us: Option<f64>,
    /// The best average bandwidth and the best message rate of the rows so far.
    best: Cell<(f64, f64)>,
}

impl<'a> Table<'a> {
    /// Prints everything above the first row.
    pub(super) fn start(options: &'a Options, session: &PerftestSession<'_>) -> Result<Self> {
        let (mut text, test_info) = settings(options, session);
        let port = &session.opened.path.ends.local.port;
        let counters = PortCounters::open(&Node::this_machine(), port, &options.style.counters)?;
        let no_counter = || Failure::Refused("-C is not supported on this processor; leave it out".into());
        let cycles_per_us = options.style.cycles.then(|| clock::cycle_counter_mhz().ok_or_else(no_counter));
        let (peer, cycles_per_us) = (session.agreed.peer, cycles_per_us.transpose()?);
        if let Some(mhz) = cycles_per_us {
            print_note(&format!("the figures are in cycles of {mhz:.0} MHz, under perftest's headings"));
        }
        let table = Self { options, peer, test_info, counters, cycles_per_us, best: Cell::default() };
        text += RULE;
        for (whose, keys) in [("local", &session.ours), ("remote", &session.theirs)] {
            text.extend(keys.iter().map(|key| address(options, whose, key, session.opened.path.global)));
        }
        let plan = &session.plans[0];
        if plan.mode == Mode::Bandwidth || !plan.op.fetches() || plan.initiates(options.role()) {
            text += &format!("{RULE}{}", table.heading());
        }
        table.decorate(&text);
        Ok(table)
    }

    /// Fails if no row has reached the limit of `-w`, or none that of `-y`.
    pub(super) fn check_limits(&self) -> Result<()> {
        let (style, (bandwidth, mpps)) = (&self.options.style, self.best.get());
        let unit = if style.gbits { "Gb/sec" } else { "MiB/sec" };
        let below = |what: &str, best: f64, least: Option<f64>, unit: &str, flag: &str| match least {
            Some(least) if best < least => Err(Failure::BelowLimit(format!(
                "the {what} of {best:.6} {unit} is below the {least} of {flag}"
            ))),
            _ => Ok(()),
        };
        below("average bandwidth", bandwidth, style.least_bandwidth, unit, "-w (--limit_bw)")?;
        below("message rate", mpps, style.least_mpps, "Mpps", "-y (--limit_msgrate)")
    }

    /// Prints `text` unless `--output` asks for a single figure.
    fn decorate(&self, text: &str) {
        if self.options.style.only.is_none() {
            print(text);
        }
    }

    pub(super) fn finish(&self) {
        self.decorate(RULE);
    }

    fn heading(&self) -> String {
        let Options { test, style, .. } = self.options;
        let unit = match (style.gbits, self.peer >= Version(622)) {
            (true, _) => "Gb",
            (false, true) => "MiB",
            (false, false) => "MB",
        };
        let columns = match (test.mode, test.count()) {
            (Mode::Bandwidth, _) => &format!(
                " #bytes     #iterations    BW peak[{unit}/sec]    BW average[{unit}/sec]   MsgRate[Mpps]"
            ),
            (Mode::Latency, None) => " #bytes        #iterations       t_avg[usec]    tps average",
            (Mode::Latency, Some(_)) => {
                " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    \
                 t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec] "
            }
        };
        format!("{columns}{}\n", if style.cpu { "    CPU_Util[%]" } else { "" })
    }

    /// Prints a row and writes the JSON file. `single` is the one figure that `--output` asks for.
    fn emit(
        &self,
        mut row: String,
        mut results: Vec<Member>,
        single: (&'static str, f64),
        cpu: Option<f64>,
    ) -> Result<()> {
        let style = &self.options.style;
        if style.cpu {
            row += &format!("\t    {:<3.2}", cpu.unwrap_or(0.0));
            results.push(("CPU_util", format!("{:.2}", cpu.unwrap_or(0.0))));
        }
        if style.only.is_some() {
            row = format!("{:.6}", single.1);
            results = vec![(single.0, row.clone())];
        }
        print(&(row + "\n" + &self.counters.growth()));
        let Some(path) = &style.json else { return Ok(()) };
        let object = |members: &[Member]| {
            members.iter().map(|(name, value)| format!("\"{name}\": {value}")).collect::<Vec<_>>().join(",\n")
        };
        let text = format!(
            "{{\n\"test_info\": {{\n{}\n}},\n\"results\": {{\n{}\n}}\n}}\n",
            object(&self.test_info),
            object(&results)
        );
        crate::host::output::write(path, text.as_bytes(), 0o600)
            .map_err(|error| Failure::Usage(format!("cannot write {}: {error}", path.display())))
    }

    fn throughput_row(&self, row: Throughput) -> String {
        let (Throughput { size, messages, .. }, gbits) = (row, self.options.style.gbits);
        let (peak, average, mpps) =
            (row.bandwidth(row.peak, gbits), row.bandwidth(row.rate, gbits), row.rate / 1e6);
        if gbits && average < 0.1 {
            return format!(
                " {size:<7}    {messages}           {peak:<7.6}            {average:<7.6}            \
                 {mpps:<7.6}"
            );
        }
        let gap = if self.peer >= Version(622) { "     " } else { "   " };
        format!(
            " {size:<7}    {messages:<10}       {peak:<7.2}            {average:<7.2}\t\t{gap}{mpps:<7.6}"
        )
    }

    pub(super) fn throughput(&self, row: Throughput, cpu: Option<f64>) -> Result<()> {
        let style = &self.options.style;
        let (average, mpps) = (row.bandwidth(row.rate, style.gbits), row.rate / 1e6);
        self.best.update(|best| (best.0.max(average), best.1.max(mpps)));
        let results = vec![
            ("MsgSize", row.size.to_string()),
            ("n_iterations", row.messages.to_string()),
            ("BW_peak", format!("{:.2}", row.bandwidth(row.peak, style.gbits))),
            ("BW_average", format!("{average:.2}")),
            ("MsgRate", format!("{mpps:.6}")),
        ];
        let single =
            if style.only == Some(Only::MessageRate) { ("msgRate_avg", mpps) } else { ("bw_avg", average) };
        self.emit(self.throughput_row(row), results, single, cpu)
    }

    /// Prints a row of an endless run. A file that cannot be written does not end the run.
    pub(super) fn period(&self, row: Throughput) {
        if let Err(Failure::Usage(why)) = self.throughput(row, None) {
            print_note(&why);
        }
    }

    pub(super) fn both_ways(&self, ours: Throughput, theirs: Throughput, cpu: Option<f64>) -> Result<()> {
        self.throughput(ours.plus(theirs), cpu)?;
        for (whose, row) in
            [("Local", ours), ("Remote", theirs)].into_iter().filter(|_| self.options.style.each_direction)
        {
            self.decorate(&format!(
                "{RULE}\n {whose} results: \n{RULE}{}{}\n",
                self.heading(),
                self.throughput_row(row)
            ));
        }
        Ok(())
    }

    fn list(&self, which: Listing, samples: &[f64]) {
        if self.options.style.samples == Some(which) {
            let lines: String = (1..)
                .zip(samples)
                .map(|(number, sample): (u64, _)| format!("{number}, {}\n", six_digits(*sample)))
                .collect();
            print(&format!("#, {}\n{lines}", if self.cycles_per_us.is_some() { "cycles" } else { "usec" }));
            self.decorate(&format!("{RULE}{}", self.heading()));
        }
    }

    pub(super) fn latencies(&self, size: u32, count: u64, mut samples: Vec<f64>) -> Result<()> {
        samples.iter_mut().for_each(|sample| *sample *= self.cycles_per_us.unwrap_or(1.0));
        self.list(Listing::InOrder, &samples);
        samples.sort_unstable_by(f64::total_cmp);
        self.list(Listing::Sorted, &samples);
        let Some(Latencies { min, max, median, mean, deviation, p99, p999 }) = Latencies::of(&samples) else {
            return Ok(());
        };
        let row = format!(
            " {size:<7} {count}          {min:<7.2}        {max:<7.2}      {median:<7.2}  \t       \
             {mean:<7.2}     \t{deviation:<7.2}\t\t{p99:<7.2} \t\t{p999:<7.2}"
        );
        let names = ["t_min", "t_max", "t_typical", "t_avg", "t_stdev", "percentile_99", "percentile_99.9"];
        let mut results = vec![("MsgSize", size.to_string()), ("n_iterations", count.to_string())];
        results.extend(
            names
                .into_iter()
                .zip([min, max, median, mean, deviation, p99, p999].map(|value| format!("{value:.2}"))),
        );
        self.emit(row, results, ("avg_lat", mean), None)
    }

    pub(super) fn timed_latency(&self, size: u32, window: Span, mean: f64, cpu: Option<f64>) -> Result<()> {
        let (count, rate) = (window.messages, window.per_second());
        let results = vec![
            ("MsgSize", size.to_string()),
            ("n_iterations", count.to_string()),
            ("t_avg", format!("{mean:.2}")),
            ("tps_average", format!("{rate:.2}")),
        ];
        self.emit(
            format!(" {size:<7}       {count}            {mean:<7.2}        {rate:<7.2}"),
            results,
            ("t_avg", mean),
            cpu,
        )
    }
}
