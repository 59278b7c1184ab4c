//! From nothing to connected queue pairs, and the barriers and reports that follow.

use super::figures::Throughput;
use super::negotiation;
use super::options::{CmUse, Options};
use super::wire::{Form, Key, Version};
use crate::bench::{CompatRunner, ConnectionParams, Grid};
use crate::compat::cm::{CmConnector, CmLink};
use crate::compat::control::{Control, News, go_on};
use crate::compat::failure::{Failure, FailureContext, Result, require};
use crate::compat::opened_port::{OpenedPort, Survey};
use crate::compat::pingpong::LINGER;
use crate::compat::remark;
use crate::compat::run_monitor::PeerWaiter;
use crate::model::{Fault, Mode, Op, Plan};
use nix::unistd::{SysconfVar, sysconf};
use rdmakit_verbs::{CmConnection, Mtu};
use std::time::Duration;

/// What the preamble settles.
pub(super) struct Terms {
    pub(super) peer: Version,
    pub(super) mtu: Mtu,
    grid: Grid,
}

pub(super) struct PerftestSession<'a> {
    /// Dropped first: the peer waits for these to be disconnected.
    routes: Vec<CmConnection>,
    pub(super) options: &'a Options,
    pub(super) control: Control,
    pub(super) station: CompatRunner,
    pub(super) site: OpenedPort,
    pub(super) terms: Terms,
    /// One for each size, smallest first.
    pub(super) plans: Vec<Plan>,
    pub(super) ours: Vec<Key>,
    pub(super) theirs: Vec<Key>,
    form: Form,
}

fn out_of_step() -> Failure {
    Failure::Peer(
        "the peer is at another step of the test; both sides need the same command, and the same -q, -a, \
         -b, -D and -R"
            .into(),
    )
}

/// Meets the peer, and opens the port that leads to it.
fn meet(options: &Options, trail: &mut FailureContext) -> Result<(Control, OpenedPort, Option<CmConnector>)> {
    let way = &options.way;
    let survey = Survey::take(&way.pick, way.ipv6_gid, way.cm == CmUse::Everything, trail)?;
    let switchboard =
        (way.cm != CmUse::None).then(|| CmConnector::new(&way.rendezvous, way.tos)).transpose()?;
    super::table::announce_waiting(options);
    let Some(mut switchboard) = switchboard else {
        let (control, ours, theirs) = Control::over_tcp(&way.rendezvous)?;
        return Ok((control, survey.open(ours, Some(theirs), trail)?, None));
    };
    let link = CmLink::open(switchboard.route(None)?)?;
    let site = if way.cm == CmUse::Everything {
        if let Some(named) = way.pick.device.as_ref().filter(|named| named.as_str() != link.route.device()) {
            remark(&format!("with -R, librdmacm chose {} in place of -d {named}", link.route.device()));
        }
        survey.open_for(&link.route, trail)?
    } else {
        survey.open(link.route.gid().ip(), None, trail)?
    };
    Ok((
        Control::over_cm(link, &way.rendezvous),
        site,
        Some(switchboard).filter(|_| way.cm == CmUse::Everything),
    ))
}

fn preamble(control: &mut Control, options: &Options, site: &OpenedPort) -> Result<Terms> {
    let stranger = || Failure::Peer("the peer is not perftest 5.70 or later".into());
    if control.leads {
        control.send(&Version::OURS.encode())?;
    }
    let peer = Version::decode(&control.receive(Version::LEN)?)
        .filter(|peer| *peer >= Version::OLDEST)
        .ok_or_else(stranger)?;
    if !control.leads {
        control.send(&if peer >= Version::NEGOTIATES { peer } else { Version::OURS }.encode())?;
    }
    let mut larger = |ours: u32, most: u32| {
        let theirs = control
            .exchange(&ours.to_be_bytes())?
            .first_chunk()
            .map_or(0, |bytes| u32::from_be_bytes(*bytes));
        Some(ours.max(theirs))
            .filter(|size| size.is_power_of_two() && *size <= most)
            .map(|size| size as usize)
            .ok_or_else(stranger)
    };
    let page = sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |size| size as u32);
    let grid = Grid { page: larger(page, 1 << 21)?, line: larger(64, 4096)? };
    let ours = options.way.mtu.unwrap_or(Mtu::B4096).min(site.adapter.active_mtu());
    // As `ibv_mtu` numbers them: 1 is 256 bytes.
    let digit_of = |mtu: Mtu| b'0' + (mtu.bytes() / 128).ilog2() as u8;
    let digit = control.exchange(&[digit_of(ours), 0])?[0];
    let mtu = Mtu::ALL.iter().find(|&&mtu| digit_of(mtu) == digit).map_or(ours, |&theirs| ours.min(theirs));
    if let Some(asked) = options.way.mtu.filter(|&asked| asked > mtu) {
        remark(&format!("the MTU is {mtu}, since one of the two sides does not allow -m {asked}"));
    }
    // Later versions negotiate only with a peer that claims 6.28 or more, which we do only in answer.
    if peer == Version::NEGOTIATES || peer > Version::NEGOTIATES && !control.leads {
        negotiate(control, options, mtu, site.adapter.most_reads())?;
    }
    Ok(Terms { peer, mtu, grid })
}

fn negotiate(control: &mut Control, options: &Options, mtu: Mtu, reads: u8) -> Result<()> {
    let ([short, long], largest) = (negotiation::LENGTHS, options.test.sizes(mtu)?.pop().unwrap_or_default());
    if control.leads {
        control.send(&negotiation::encode(options, largest, reads, long))?;
    }
    control.peek(short)?;
    let theirs = control.receive(if control.waiting() >= long { long } else { short })?;
    if !control.leads {
        control.send(&negotiation::encode(options, largest, reads, theirs.len()))?;
    }
    match &negotiation::differences(options, largest, &theirs)[..] {
        [] => Ok(()),
        differences => Err(Failure::Peer(format!("the two sides differ in {}", differences.join(", ")))),
    }
}

impl<'a> PerftestSession<'a> {
    pub(super) fn open(options: &'a Options, trail: &mut FailureContext) -> Result<Self> {
        let (mut control, site, switchboard) = meet(options, trail)?;
        let (test, port) = (&options.test, &site.path.ends.local.port);
        let lacks = |what: String| Err(Fault::Unsupported { what }.into());
        let most_reads = site.adapter.most_reads();
        let reads =
            if test.op.fetches() { options.queues.reads.unwrap_or(most_reads) } else { most_reads.min(1) };
        if test.op.is_atomic() && !port.limits.atomics {
            return lacks(format!("{} has no atomics", port.device));
        } else if reads > most_reads {
            return lacks(format!("-o {reads} is more than the {most_reads} of {}", port.device));
        }
        let terms = preamble(&mut control, options, &site)?;
        require(
            test.op != Op::WriteImm || terms.peer >= Version(620),
            "--write_with_imm needs perftest 6.20 or later on the other side",
        )?;
        let deepest = port.limits.queue_depth.min(port.limits.cq_entries / test.qps / 2).max(1);
        let plans: Vec<_> =
            test.sizes(terms.mtu)?.into_iter().map(|size| options.plan(size, deepest, reads)).collect();
        plans.iter().try_for_each(Plan::check).map_err(Failure::Usage)?;
        let largest = &plans[plans.len() - 1];
        if let Some(why) = largest.beyond_iwarp().filter(|_| site.path.is_iwarp()) {
            return lacks(why.into());
        }
        let station =
            CompatRunner::new(site.adapter.clone(), largest, options.role(), terms.grid, options.inline())?;
        if options.queues.inline.is_some_and(|asked| station.inline() < asked.min(largest.size)) {
            return lacks(format!(
                "-I is more than the {} bytes that {} grants",
                station.inline(),
                port.device
            ));
        }
        let address = station.address();
        let lid = OpenedPort::advertised_lid(&address);
        let key =
            |(lane, &(qp, psn))| Key { lid, reads, qp, psn, target: station.target(lane), gid: address.gid };
        let ours = address.qps.iter().enumerate().map(key).collect();
        let form = match (control.is_tcp(), site.path.global) {
            (true, false) => Form::Text,
            (true, true) => Form::TextWithGid,
            (false, _) => Form::Binary { gap: if terms.peer > Version::NEGOTIATES { 8 } else { 0 } },
        };
        let (routes, theirs) = (Vec::new(), Vec::new());
        let mut session = Self { routes, options, control, station, site, terms, plans, ours, theirs, form };
        session.connect(switchboard)?;
        Ok(session)
    }

    fn connect(&mut self, switchboard: Option<CmConnector>) -> Result<()> {
        let (test, way, lanes) = (&self.options.test, &self.options.way, self.ours.len());
        if let Some(mut switchboard) = switchboard {
            self.swap(0, false)?;
            let reads = if test.op.fetches() { self.ours[0].reads } else { 0 };
            self.routes = self
                .station
                .queue_pairs()
                .iter_mut()
                .map(|qp| switchboard.connect(qp, reads))
                .collect::<Result<_>>()?;
            self.swap(0, false)?;
        }
        if test.mode == Mode::Latency && test.op != Op::Send {
            self.swap(0, false)?;
        }
        let theirs: Vec<_> = (0..lanes).map(|lane| self.swap(lane, false)).collect::<Result<_>>()?;
        // A peer with fewer queue pairs has started its next round.
        if let Some(again) = theirs[1..].iter().position(|key| key.qp == theirs[0].qp) {
            return Err(Failure::Peer(format!(
                "the two sides differ in -q (here {lanes}, there {})",
                again + 1
            )));
        }
        if self.routes.is_empty() {
            let qps = theirs.iter().map(|key| (key.qp, key.psn)).collect();
            let peer = self.site.peer(
                &self.station.address(),
                (theirs[0].lid, theirs[0].gid),
                qps,
                theirs[0].reads,
            )?;
            let usual = ConnectionParams::of(&self.site.path);
            let wiring = ConnectionParams {
                mtu: self.terms.mtu,
                traffic_class: way.traffic_class,
                service_level: way.service_level,
                ack_timeout: way.ack_timeout.unwrap_or(usual.ack_timeout),

                flow_label: Some(way.flow_label),
                ..usual
            };
            if !wiring.global && (way.traffic_class != 0 || way.flow_label != 0) {
                remark("--tclass and --flow_label need a global route header, which -x on both sides adds");
            }
            self.station.connect(&peer, &wiring)?;
        }
        self.station.aim(theirs.iter().map(|key| key.target).collect());
        self.theirs = theirs;
        // A send test has its single barrier before the second round, and the others after it.
        let order: Vec<_> = if test.op == Op::Send {
            [0].into_iter().chain(0..lanes).collect()
        } else {
            (0..lanes).chain([0]).collect()
        };
        for lane in order {
            if self.swap(lane, false)?.qp != self.theirs[lane].qp {
                return Err(Failure::Peer(format!(
                    "the two sides differ in their command, or in -q (here {lanes}, there more)"
                )));
            }
        }
        Ok(())
    }

    /// Exchanges the keys of queue pair `lane`. With `serving`, the peer may still be running, for any time.
    fn swap(&mut self, lane: usize, serving: bool) -> Result<Key> {
        let index = Some(self.site.path.ends.local.gid.index).filter(|_| self.site.path.global);
        let ours = self.ours[lane].encode(self.form, index);
        if self.control.leads {
            self.control.send(&ours)?;
        }
        if serving {
            self.serve()?;
        }
        if self.control.is_tcp() {
            let head = self.control.peek(5)?;
            if head[4] != b':' {
                return Err(out_of_step());
            } else if (self.control.peek(Form::Text.len())?[Form::TELLING_BYTE] == b':')
                != (self.form == Form::TextWithGid)
            {
                return Err(Failure::Peer(
                    "only one side uses a GID; give -x to both or to neither, on ports of one link type"
                        .into(),
                ));
            }
        }
        let theirs = Key::decode(&self.control.receive(ours.len())?, self.form).ok_or_else(out_of_step)?;
        if !self.control.leads {
            self.control.send(&ours)?;
        }
        Ok(theirs)
    }

    /// Serves the peer's operations until it speaks or leaves.
    pub(super) fn serve(&mut self) -> Result<()> {
        match self.station.serve(&mut PeerWaiter(&mut self.control)) {
            // What we had in flight fails once the peer has finished and torn down.
            _ if self.control.news(Duration::ZERO) != News::Nothing => Ok(()),
            // After Ctrl-C, the step that follows gives the peer a moment to answer.
            outcome => Ok(outcome?),
        }
    }

    /// For the start of a run.
    pub(super) fn barrier(&mut self) -> Result<()> {
        go_on()?;
        self.swap(0, false).map(drop)
    }

    /// For the end of a run, which may be later for the peer.
    pub(super) fn await_peer(&mut self) -> Result<()> {
        self.swap(0, true).map(drop)
    }

    /// Swaps results. The peer may still be running.
    pub(super) fn report(&mut self, ours: Throughput) -> Result<Throughput> {
        let gbits = self.options.style.gbits;
        let mut fields = ours.encode(gbits);
        for (index, field) in fields.iter_mut().enumerate() {
            let ours = field.to_be_bytes();
            if self.control.leads {
                self.control.send(&ours)?;
            }
            if index == 0 {
                self.serve()?;
                // No size starts with text, as every key does.
                if self.control.is_tcp()
                    && self.control.peek(1)?[0] != 0
                    && self.control.waiting() > ours.len()
                {
                    return Err(out_of_step());
                }
            }
            *field =
                self.control.receive(ours.len())?.first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes));
            if !self.control.leads {
                self.control.send(&ours)?;
            }
        }
        Ok(Throughput::decode(fields))
    }

    pub(super) fn close(&mut self) -> Result<()> {
        self.await_peer()?;
        // Up to 6.16 the peer now writes a word that nobody reads, and fails if the socket has closed.
        if self.control.is_tcp() && self.terms.peer <= Version(616) {
            self.control.news(Duration::from_secs(5));
        } else if self.site.path.is_iwarp() {
            // Disconnecting fails the peer's last send if that has not completed yet.
            self.control.news(LINGER);
        }
        Ok(())
    }
}
