//! The stand-in for rdma-core's `ibv_rc_pingpong`: its flags, its handshake and its output.

use super::DEFAULT_PORT;
use super::control::{Control, Rendezvous};
use super::failure::{Failure, FailureContext, Result};
use super::getopt::{self, Args, Flag};
use super::opened_port::{OpenedPort, PortCandidates};
use super::run_monitor::{Length, RunMonitor};
use crate::bench::{Alignment, CompatRunner, ConnectionParams};
use crate::model::{
    Direction, Fault, Features, Inline, Limit, MAX_SIZE, Memory, MemoryKinds, Mode, Op, Plan, Role, Span,
};
use crate::name::Name;
use crate::path::PortFilter;
use crate::report::print;
use rdmakit_verbs::{Gid, Lid, Mtu, Psn, QpNumber};
use std::ffi::OsString;
use std::time::{Duration, Instant};

pub(super) const NAME: &str = "ibv_rc_pingpong";
const FLAGS: &[Flag] = &[
    Flag("-p --port PORT", "the TCP port (18515)"),
    Flag("-d --ib-dev DEVICE", "the device, or `soft` (by the route to the peer)"),
    Flag("-i --ib-port N", "the device's port"),
    Flag("-s --size BYTES", "the message size (4096)"),
    Flag("-m --mtu BYTES", "the path MTU (1024)"),
    Flag("-r --rx-depth N", "receives kept posted (500)"),
    Flag("-n --iters N", "round trips (1000)"),
    Flag("-l --sl N", "the service level"),
    Flag("-e --events", "sleep on completion events"),
    Flag("-g --gid-idx N", "the GID index (on Ethernet, by the route to the peer)"),
    Flag("-o --odp", "use on-demand paging"),
    Flag("-O --iodp", "use implicit on-demand paging"),
    Flag("-P --prefetch", "fault the on-demand pages in first"),
    Flag("-t --ts", "time receives by the device's clock"),
    Flag("-c --chk", "on the server, check what arrived"),
    Flag("-j --dm", "use device memory"),
    Flag("-N --new_send", "post with the ibv_wr_* calls"),
    Flag("-h --help", "print this"),
];
const PAGE: usize = 4096;
const FILLER: u8 = 0x7b;
/// How long an end stays after its run, since the peer may need its last message acknowledged again.
pub(super) const LINGER: Duration = Duration::from_millis(200);

/// What each end tells the other about its queue pair.
#[derive(Clone, Copy, Debug, PartialEq)]
struct QpAddress {
    lid: Lid,
    qp: QpNumber,
    psn: Psn,
    gid: Gid,
}

impl QpAddress {
    const LEN: usize = 52;

    fn encode(self) -> Vec<u8> {
        let gid = u128::from_be_bytes(self.gid.octets());
        format!("{:04x}:{:06x}:{:06x}:{gid:032x}\0", self.lid.0, self.qp.get(), self.psn.get()).into_bytes()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = str::from_utf8(bytes)
            .ok()?
            .strip_suffix('\0')?
            .split(':')
            .map(|field| u128::from_str_radix(field, 16).ok());
        let mut next = || fields.next().flatten();
        Some(Self {
            lid: Lid(next()?.try_into().ok()?),
            qp: QpNumber::new(next()?.try_into().ok()?),
            psn: Psn::new(next()?.try_into().ok()?),
            gid: next()?.to_be_bytes().into(),
        })
    }

    fn print(self, label: &str) {
        let Self { lid, qp, psn, gid } = self;
        print(&format!(
            "  {label:<15} LID {:#06x}, QPN {:#08x}, PSN {:#08x}, GID {gid}\n",
            lid.0,
            qp.get(),
            psn.get()
        ));
    }
}

fn plan(args: &Args) -> Result<Plan> {
    let paged = args.has("odp") || args.has("iodp");
    args.only(&["prefetch"], paged, "with -o or -O")?;
    args.only(&["dm"], !paged, "without on-demand paging")?;
    let size = args.number("size", 1..=MAX_SIZE)?.unwrap_or(4096);
    let small = "with more than 64 bytes (-s): mlx5 copies a shorter message with the processor, which \
                 crashes on device memory";
    args.only(&["dm"], size > 64, small)?;
    let kinds = [("iodp", Memory::ImplicitOnDemand), ("odp", Memory::OnDemand), ("dm", Memory::Device)];
    Ok(Plan {
        mode: Mode::Latency,
        op: Op::Send,
        size,
        direction: Direction::Forward,
        limit: Limit::count(args.number("iters", 1..=u32::MAX.into())?.unwrap_or(1000)),
        qps: 1,
        threads: 1,
        depth: 1,
        recv_depth: args.number("rx-depth", 1..=1 << 17)?.unwrap_or(500),
        post_list: 1,
        signal_every: 1,
        inline: Inline::No,
        events: args.has("events"),
        verify: None,
        features: Features {
            memory: MemoryKinds::both(args.first_of(&kinds).unwrap_or_default()),
            classic_post: !args.has("new_send"),
            force_extended_post: args.has("new_send"),
            timestamps: args.has("ts"),
            reads: Some(1),
            ..Features::default()
        },
    })
}

#[cfg(test)]
pub(super) fn parse(arguments: &[OsString]) -> Result<()> {
    plan(&Args::parse(arguments, FLAGS, &[])?).map(drop)
}

pub(super) fn run(arguments: &[OsString], context: &mut FailureContext) -> Result<()> {
    let args = Args::parse(
        arguments,
        FLAGS,
        &[getopt::Refusal(
            &["-U --allow-cc-unprotected"],
            "outside a confidential VM it changes nothing, so leave it out",
        )],
    )?;
    if args.has("help") {
        print(&getopt::help(NAME, FLAGS));
        return Err(Failure::Shown);
    }
    let mut plan = plan(&args)?;
    let mtu = super::perftest::mtu(&args)?.unwrap_or(Mtu::B1024);
    let service_level = args.number("sl", 0..=15)?.unwrap_or(0);
    let pick = PortFilter {
        device: args.text("ib-dev").map(Name::new),
        port: args.number("ib-port", 1..=u8::MAX)?,
        gid_index: args.number("gid-idx", 0..=u8::MAX)?,
    };
    let port = args.number("port", 1..=u16::MAX)?.unwrap_or(DEFAULT_PORT);
    // The original's server accepts both address families.
    let rendezvous = Rendezvous { ipv6: args.host.is_none(), host: args.host.clone(), port, source: None };
    let candidates = PortCandidates::take(&pick, false, false, context)?;
    let (mut control, ours, theirs) = Control::over_tcp(&rendezvous)?;
    let opened = candidates.open(ours, Some(theirs), context)?;
    let active = opened.adapter.active_mtu();
    if mtu > active {
        let why = format!("the path MTU of {mtu} is above the port's; give both sides -m {active}");
        return Err(Failure::Usage(why));
    }
    if !args.has("rx-depth") {
        plan.recv_depth = plan.recv_depth.min(opened.adapter.deepest_queue());
    }
    let mut runner = make_runner(&opened, &plan, &args)?;
    let params =
        ConnectionParams { mtu, service_level, flow_label: Some(0), ..ConnectionParams::of(&opened.path) };
    exchange_addresses(&mut control, &opened, &mut runner, params)?;
    let first = control.is_client;
    drop(control);

    let rounds = plan.limit.count.unwrap_or(1);
    let (mut monitor, started) = (RunMonitor::new(None, Length::Count(rounds)), Instant::now());
    let outcome = runner.ping_pong(&plan, first, &mut Vec::new(), &mut monitor);
    let outcome = outcome.map(|()| Span { messages: rounds, elapsed: started.elapsed() });
    print_results(&plan, monitor.finish(outcome)?, &runner);
    if args.has("chk") && !first {
        for page in 0..(plan.size as usize).div_ceil(PAGE) {
            let mut word = [0; 4];
            runner.read_arrived(page * PAGE, &mut word)?;
            if word[0] != 0 {
                print(&format!("invalid data in page {page}\n"));
            }
        }
    }
    std::thread::sleep(LINGER);
    Ok(())
}

fn make_runner(opened: &OpenedPort, plan: &Plan, args: &Args) -> Result<CompatRunner> {
    let lacks = |what: &str| Fault::Unsupported {
        what: format!("{} offers no {what}", opened.path.ends.local.port.device),
    };
    let is_lack = |fault: &Fault| matches!(fault, Fault::Verb { errno: Some(libc::EOPNOTSUPP), .. });
    let pinned = plan.features.memory.of(Role::Client) == Memory::Pinned;
    let inline = if pinned && plan.size <= 220 { plan.size } else { 0 };
    let (adapter, alignment) = (opened.adapter.clone(), Alignment { page: PAGE, line: 64 });
    crate::host::numa::bind_to_device_node(&opened.path.ends.local.port.device);
    let mut runner = CompatRunner::new(adapter, plan, Role::Client, alignment, inline).map_err(|fault| {
        if plan.features.timestamps && is_lack(&fault) { lacks("completion timestamps (-t)") } else { fault }
    })?;
    if args.has("new_send") && !runner.posts_extended() {
        return Err(lacks("ibv_wr_* calls (-N)").into());
    }
    // The original sends back what it has received, so both ends here send what its `-c` check expects.
    let mut page = [FILLER; PAGE];
    page[0] = 0;
    runner.fill(&page, FILLER)?;
    // Prefetching is only a hint, so a failure does not stop the test, as in the original.
    if let Some(Err(fault)) = args.has("prefetch").then(|| runner.prefetch()) {
        super::print_note(&format!("-P (--prefetch) had no effect: {fault}"));
    }
    Ok(runner)
}

/// Connects the queue pairs. The server answers once it can receive, and the client then says `done`.
fn exchange_addresses(
    control: &mut Control,
    opened: &OpenedPort,
    runner: &mut CompatRunner,
    params: ConnectionParams,
) -> Result<()> {
    let address = runner.address();
    let (qp, psn) = address.qps[0];
    let no_gid = Gid::from([0; 16]);
    let ours = QpAddress {
        lid: OpenedPort::advertised_lid(&address),
        qp,
        psn,
        gid: if params.global { address.gid } else { no_gid },
    };
    ours.print("local address:");
    control.send_as(Role::Client, &ours.encode())?;
    let wrong_peer = || Failure::Peer(format!("the peer is not {NAME}"));
    if control.peek(5)?[4] != b':' {
        return Err(wrong_peer());
    }
    let theirs = QpAddress::decode(&control.receive(QpAddress::LEN)?).ok_or_else(wrong_peer)?;
    if (theirs.gid == no_gid) == params.global {
        return Err(Failure::Peer(
            "only one side has a GID; give both sides -g, which the original needs on RoCE".into(),
        ));
    }
    let peer = opened.peer(&address, (theirs.lid, theirs.gid), vec![(theirs.qp, theirs.psn)], 1)?;
    runner.connect(&peer, &params)?;
    if control.is_client {
        control.send(b"done\0")?;
    } else {
        control.send(&ours.encode())?;
        control.receive(5)?;
    }
    theirs.print("remote address:");
    Ok(())
}

fn print_results(plan: &Plan, span: Span, runner: &CompatRunner) {
    let (bytes, seconds) = (2 * u64::from(plan.size) * span.messages, span.elapsed.as_secs_f64());
    let (mbps, usec) = (bytes as f64 * 8e-6 / seconds, seconds * 1e6 / span.messages as f64);
    print(&format!("{bytes} bytes in {seconds:.2} seconds = {mbps:.2} Mbit/sec\n"));
    print(&format!("{} iters in {seconds:.2} seconds = {usec:.2} usec/iter\n", span.messages));
    if let Some(ticks) = runner.receive_ticks().filter(|ticks| ticks.gaps > 0) {
        let mean = format!("{:.6}", ticks.sum as f64 / ticks.gaps as f64);
        for (which, value) in
            [("Max", ticks.max.to_string()), ("Min", ticks.min.to_string()), ("Average", mean)]
        {
            print(&format!("{which} receive completion clock cycles = {value}\n"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn device_memory_takes_no_message_that_fits_a_completion() {
        let plan = |line: &str| {
            let arguments: Vec<_> = line.split(' ').map(OsString::from).collect();
            Args::parse(&arguments, FLAGS, &[]).and_then(|args| plan(&args))
        };
        assert!(matches!(plan("-j -s 64"), Err(Failure::Usage(why)) if why.contains("more than 64 bytes")));
        assert!(plan("-j -s 65").is_ok() && plan("-s 64").is_ok());
    }

    #[test]
    fn an_address_has_the_originals_form() {
        let text = b"0001:000012:abcdef:00000000000000000000ffffc6120001\0";
        let card = QpAddress::decode(text).unwrap();
        assert_eq!((card.lid.0, card.qp.get(), card.gid.to_string()), (1, 0x12, "::ffff:198.18.0.1".into()));
        assert_eq!((card.encode(), text.len()), (text.to_vec(), QpAddress::LEN));
        assert_eq!(QpAddress::decode(&[0xff; QpAddress::LEN]), None);
    }
}
