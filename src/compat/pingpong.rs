//! `ibv_rc_pingpong`.

use super::DEFAULT_PORT;
use super::control::{Control, Rendezvous};
use super::failure::{Failure, FailureContext, Result};
use super::getopt::{self, Flag, Words};
use super::opened_port::{OpenedPort, Survey};
use super::run_monitor::{Length, RunMonitor};
use crate::bench::{CompatRunner, ConnectionParams, Grid};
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
/// The peer may still need this end to acknowledge its last message again.
pub(super) const LINGER: Duration = Duration::from_millis(200);

/// What each end tells the other.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Card {
    lid: Lid,
    qp: QpNumber,
    psn: Psn,
    gid: Gid,
}

impl Card {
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

fn plan(words: &Words) -> Result<Plan> {
    let paged = words.has("odp") || words.has("iodp");
    words.only(&["prefetch"], paged, "with -o or -O")?;
    words.only(&["dm"], !paged, "without on-demand paging")?;
    let size = words.number("size", 1..=MAX_SIZE)?.unwrap_or(4096);
    let small = "with more than 64 bytes (-s): mlx5 copies a shorter message with the processor, which \
                 crashes on device memory";
    words.only(&["dm"], size > 64, small)?;
    let kinds = [("iodp", Memory::ImplicitOnDemand), ("odp", Memory::OnDemand), ("dm", Memory::Device)];
    Ok(Plan {
        mode: Mode::Latency,
        op: Op::Send,
        size,
        direction: Direction::Forward,
        limit: Limit::count(words.number("iters", 1..=u32::MAX.into())?.unwrap_or(1000)),
        qps: 1,
        threads: 1,
        depth: 1,
        recv_depth: words.number("rx-depth", 1..=1 << 17)?.unwrap_or(500),
        post_list: 1,
        signal_every: 1,
        inline: Inline::No,
        events: words.has("events"),
        verify: None,
        features: Features {
            memory: MemoryKinds::both(words.first_of(&kinds).unwrap_or_default()),
            classic_post: !words.has("new_send"),
            timestamps: words.has("ts"),
            reads: Some(1),
            ..Features::default()
        },
    })
}

#[cfg(test)]
pub(super) fn parse(arguments: &[OsString]) -> Result<()> {
    plan(&Words::parse(arguments, FLAGS, &[])?).map(drop)
}

pub(super) fn run(arguments: &[OsString], trail: &mut FailureContext) -> Result<()> {
    let words = Words::parse(arguments, FLAGS, &["-U --allow-cc-unprotected"])?;
    if words.has("help") {
        print(&getopt::help(NAME, FLAGS));
        return Err(Failure::Shown);
    }
    let mut plan = plan(&words)?;
    if words.has("dm") {
        // The peer chooses the length of what arrives, and with scatter to CQE a short message would crash
        // this end. The library refuses receives into device memory unless that is off.
        // SAFETY: the program has started no other thread yet.
        #[allow(unsafe_code)]
        unsafe {
            std::env::set_var("MLX5_SCATTER_TO_CQE", "0")
        };
    }
    let mtu = super::perftest::mtu(&words)?.unwrap_or(Mtu::B1024);
    let service_level = words.number("sl", 0..=15)?.unwrap_or(0);
    let pick = PortFilter {
        device: words.text("ib-dev").map(Name::new),
        port: words.number("ib-port", 1..=u8::MAX)?,
        gid_index: words.number("gid-idx", 0..=u8::MAX)?,
    };
    let port = words.number("port", 1..=u16::MAX)?.unwrap_or(DEFAULT_PORT);
    // The original's server takes both families.
    let rendezvous = Rendezvous { ipv6: words.host.is_none(), host: words.host.clone(), port, source: None };
    let survey = Survey::take(&pick, false, false, trail)?;
    let (mut control, ours, theirs) = Control::over_tcp(&rendezvous)?;
    let site = survey.open(ours, Some(theirs), trail)?;
    if mtu > site.adapter.active_mtu() {
        return Err(Failure::Usage(format!(
            "the path MTU of {mtu} is above the port's; give both sides -m {}",
            site.adapter.active_mtu()
        )));
    }
    if !words.has("rx-depth") {
        plan.recv_depth = plan.recv_depth.min(site.adapter.deepest_queue());
    }
    let mut station = equip(&site, &plan, &words)?;
    let wiring =
        ConnectionParams { mtu, service_level, flow_label: Some(0), ..ConnectionParams::of(&site.path) };
    introduce(&mut control, &site, &mut station, wiring)?;
    let first = control.leads;
    drop(control);

    let rounds = plan.limit.count.unwrap_or(1);
    let (mut gauge, started) = (RunMonitor::new(None, Length::Count(rounds)), Instant::now());
    let outcome = station.volley(&plan, first, &mut Vec::new(), &mut gauge);
    let outcome = outcome.map(|()| Span { messages: rounds, elapsed: started.elapsed() });
    print_results(&plan, gauge.conclude(outcome)?, &station);
    if words.has("chk") && !first {
        for page in 0..(plan.size as usize).div_ceil(PAGE) {
            let mut word = [0; 4];
            station.read_arrived(page * PAGE, &mut word)?;
            if word[0] != 0 {
                print(&format!("invalid data in page {page}\n"));
            }
        }
    }
    std::thread::sleep(LINGER);
    Ok(())
}

fn equip(site: &OpenedPort, plan: &Plan, words: &Words) -> Result<CompatRunner> {
    let lacks = |what: &str| Fault::Unsupported {
        what: format!("{} offers no {what}", site.path.ends.local.port.device),
    };
    let is_lack = |fault: &Fault| matches!(fault, Fault::Verb { errno: Some(libc::EOPNOTSUPP), .. });
    let pinned = plan.features.memory.of(Role::Client) == Memory::Pinned;
    let inline = if pinned && plan.size <= 220 { plan.size } else { 0 };
    let mut station =
        CompatRunner::new(site.adapter.clone(), plan, Role::Client, Grid { page: PAGE, line: 64 }, inline)
            .map_err(|fault| {
                if plan.features.timestamps && is_lack(&fault) {
                    lacks("completion timestamps (-t)")
                } else {
                    fault
                }
            })?;
    if words.has("new_send") && !station.posts_extended() {
        return Err(lacks("ibv_wr_* calls (-N)").into());
    }
    // The original sends back what it has received, so both of our ends send what its check expects.
    let mut page = [FILLER; PAGE];
    page[0] = 0;
    station.fill(&page, FILLER)?;
    // Only a hint, so like the original this goes on without.
    if let Some(Err(fault)) = words.has("prefetch").then(|| station.prefetch()) {
        super::remark(&format!("-P (--prefetch) had no effect: {fault}"));
    }
    Ok(station)
}

/// The server is ready to receive before it answers, and the client then says `done`.
fn introduce(
    control: &mut Control,
    site: &OpenedPort,
    station: &mut CompatRunner,
    wiring: ConnectionParams,
) -> Result<()> {
    let address = station.address();
    let (qp, psn) = address.qps[0];
    let no_gid = Gid::from([0; 16]);
    let ours = Card {
        lid: OpenedPort::advertised_lid(&address),
        qp,
        psn,
        gid: if wiring.global { address.gid } else { no_gid },
    };
    ours.print("local address:");
    if control.leads {
        control.send(&ours.encode())?;
    }
    let stranger = || Failure::Peer(format!("the peer is not {NAME}"));
    if control.peek(5)?[4] != b':' {
        return Err(stranger());
    }
    let theirs = Card::decode(&control.receive(Card::LEN)?).ok_or_else(stranger)?;
    if (theirs.gid == no_gid) == wiring.global {
        return Err(Failure::Peer(
            "only one side has a GID; give both sides -g, which the original needs on RoCE".into(),
        ));
    }
    station.connect(
        &site.peer(&address, (theirs.lid, theirs.gid), vec![(theirs.qp, theirs.psn)], 1)?,
        &wiring,
    )?;
    if control.leads {
        control.send(b"done\0")?;
    } else {
        control.send(&ours.encode())?;
        control.receive(5)?;
    }
    theirs.print("remote address:");
    Ok(())
}

fn print_results(plan: &Plan, span: Span, station: &CompatRunner) {
    let (bytes, seconds) = (2 * u64::from(plan.size) * span.messages, span.elapsed.as_secs_f64());
    print(&format!(
        "{bytes} bytes in {seconds:.2} seconds = {:.2} Mbit/sec\n",
        bytes as f64 * 8e-6 / seconds
    ));
    print(&format!(
        "{} iters in {seconds:.2} seconds = {:.2} usec/iter\n",
        span.messages,
        seconds * 1e6 / span.messages as f64
    ));
    if let Some(ticks) = station.receive_ticks().filter(|ticks| ticks.gaps > 0) {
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
            Words::parse(&arguments, FLAGS, &[]).and_then(|words| plan(&words))
        };
        assert!(matches!(plan("-j -s 64"), Err(Failure::Usage(why)) if why.contains("more than 64 bytes")));
        assert!(plan("-j -s 65").is_ok() && plan("-s 64").is_ok());
    }

    #[test]
    fn a_card_has_the_originals_form() {
        let text = b"0001:000012:abcdef:00000000000000000000ffffc6120001\0";
        let card = Card::decode(text).unwrap();
        assert_eq!((card.lid.0, card.qp.get(), card.gid.to_string()), (1, 0x12, "::ffff:198.18.0.1".into()));
        assert_eq!((card.encode(), text.len()), (text.to_vec(), Card::LEN));
        assert_eq!(Card::decode(&[0xff; Card::LEN]), None);
    }
}
