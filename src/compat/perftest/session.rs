//! perftest's handshake up to connected queue pairs, and the barriers and reports that follow it.

use super::figures::Throughput;
use super::negotiation;
use super::options::{CmUse, Options, Placement};
use super::wire::{Form, QpInfo, Version};
use crate::bench::{Alignment, CompatRunner, ConnectionParams, OpenGpus};
use crate::compat::cm::{CmConnector, CmSideChannel};
use crate::compat::control::{Control, PeerActivity, check_interrupt};
use crate::compat::failure::{Failure, FailureContext, Result, require};
use crate::compat::opened_port::{OpenedPort, PortCandidates};
use crate::compat::pingpong::LINGER;
use crate::compat::print_note;
use crate::compat::run_monitor::PeerWaiter;
use crate::host::numa;
use crate::model::{Fault, MAX_SIZE, Memory, MemoryKinds, Mode, Op, Plan, Role, Service};
use nix::unistd::{SysconfVar, sysconf};
use rdmakit_verbs::{CmConnection, Mtu};
use std::time::Duration;

/// What the two ends agree on before they make queue pairs.
pub(super) struct Agreed {
    pub(super) peer: Version,
    pub(super) mtu: Mtu,
    alignment: Alignment,
}

pub(super) struct PerftestSession<'a> {
    /// The first field, so that it is dropped first: the peer waits for these to be disconnected.
    routes: Vec<CmConnection>,
    pub(super) options: &'a Options,
    pub(super) control: Control,
    pub(super) runner: CompatRunner,
    pub(super) opened: OpenedPort,
    pub(super) agreed: Agreed,
    /// One plan for each size, smallest first.
    pub(super) plans: Vec<Plan>,
    pub(super) ours: Vec<QpInfo>,
    pub(super) theirs: Vec<QpInfo>,
    form: Form,
}

fn out_of_step() -> Failure {
    Failure::Peer(
        "the peer is at another step of the test; both sides need the same command, and the same -q, -a, \
         -b, -D and -R"
            .into(),
    )
}

/// Connects the side channel, and opens the port that leads to the peer.
fn connect_and_open(
    options: &Options,
    context: &mut FailureContext,
) -> Result<(Control, OpenedPort, Option<CmConnector>)> {
    let path = &options.path;
    let mut candidates =
        PortCandidates::take(&path.pick, path.ipv6_gid, path.cm == CmUse::Everything, context)?;
    candidates.pkey_index = path.pkey_index;
    let connector =
        (path.cm != CmUse::None).then(|| CmConnector::new(&path.rendezvous, path.tos, false)).transpose()?;
    super::table::announce_waiting(options);
    let Some(mut connector) = connector else {
        let (control, ours, theirs) = Control::over_tcp(&path.rendezvous)?;
        return Ok((control, candidates.open(ours, Some(theirs), context)?, None));
    };
    let link = CmSideChannel::open(connector.route(None)?)?;
    let opened = if path.cm == CmUse::Everything {
        if let Some(named) = path.pick.device.as_ref().filter(|named| named.as_str() != link.route.device()) {
            print_note(&format!("with -R, librdmacm chose {} in place of -d {named}", link.route.device()));
        }
        candidates.open_for(&link.route, context)?
    } else {
        candidates.open(link.route.gid().ip(), None, context)?
    };
    let connector = match (path.cm, options.test.service) {
        (CmUse::Everything, Service::Ud) => Some(CmConnector::new(&path.rendezvous, path.tos, true)?),
        (CmUse::Everything, _) => Some(connector),
        _ => None,
    };
    Ok((Control::over_cm(link, &path.rendezvous), opened, connector))
}

fn preamble(control: &mut Control, options: &Options, opened: &OpenedPort) -> Result<Agreed> {
    let wrong_peer = || Failure::Peer("the peer is not perftest 5.70 or later".into());
    control.send_as(Role::Client, &Version::OURS.encode())?;
    let peer = Version::decode(&control.receive(Version::LEN)?)
        .filter(|peer| *peer >= Version::OLDEST)
        .ok_or_else(wrong_peer)?;
    let answer = if peer >= Version::NEGOTIATES { peer } else { Version::OURS };
    control.send_as(Role::Server, &answer.encode())?;
    let mut larger = |ours: u32, most: u32| {
        let theirs = control
            .exchange(&ours.to_be_bytes())?
            .first_chunk()
            .map_or(0, |bytes| u32::from_be_bytes(*bytes));
        Some(ours.max(theirs))
            .filter(|size| size.is_power_of_two() && *size <= most)
            .map(|size| size as usize)
            .ok_or_else(wrong_peer)
    };
    let page = sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |size| size as u32);
    let alignment = Alignment { page: larger(page, 1 << 21)?, line: larger(64, 4096)? };
    let ours = options.path.mtu.unwrap_or(Mtu::B4096).min(opened.adapter.active_mtu());
    // The MTU is sent as its `ibv_mtu` number: 1 is 256 bytes.
    let digit_of = |mtu: Mtu| b'0' + (mtu.bytes() / 128).ilog2() as u8;
    let digit = control.exchange(&[digit_of(ours), 0])?[0];
    let mtu = Mtu::ALL.iter().find(|&&mtu| digit_of(mtu) == digit).map_or(ours, |&theirs| ours.min(theirs));
    if let Some(asked) = options.path.mtu.filter(|&asked| asked > mtu) {
        print_note(&format!("the MTU is {mtu}, since one of the two sides does not allow -m {asked}"));
    }
    if negotiation::takes_place(peer, control.is_client) {
        let largest = options.test.largest_size(largest_message(options, opened, mtu)?)?;
        negotiate(control, options, largest, opened.adapter.most_reads())?;
    }
    Ok(Agreed { peer, mtu, alignment })
}

/// The largest message of the test's operation that the port carries, or why it carries none.
fn largest_message(options: &Options, opened: &OpenedPort, mtu: Mtu) -> Result<u32> {
    let (test, port) = (&options.test, &opened.path.ends.local.port);
    let what = match (test.service, port.is_efa(), port.limits.largest(test.op)) {
        (Service::Srd, true, Some(largest)) => return Ok(largest),
        (Service::Srd, true, None) => format!("this EFA device, {}, has no {}s", port.device, test.op),
        (Service::Srd, false, _) => format!("-c SRD needs an EFA device, which {} is not", port.device),
        (_, true, _) => format!("{} is an EFA device; give -c SRD to both sides", port.device),
        (Service::Ud, ..) => return Ok(mtu.bytes()),
        _ => return Ok(MAX_SIZE),
    };
    Err(Fault::Unsupported { what }.into())
}

fn negotiate(control: &mut Control, options: &Options, largest: u32, reads: u8) -> Result<()> {
    let [short, long] = negotiation::LENGTHS;
    control.send_as(Role::Client, &negotiation::encode(options, largest, reads, long))?;
    control.peek(short)?;
    let theirs = control.receive(if control.waiting() >= long { long } else { short })?;
    control.send_as(Role::Server, &negotiation::encode(options, largest, reads, theirs.len()))?;
    match &negotiation::differences(options, largest, &theirs)[..] {
        [] => Ok(()),
        differences => Err(Failure::Peer(format!("the two sides differ in {}", differences.join(", ")))),
    }
}

impl<'a> PerftestSession<'a> {
    pub(super) fn open(options: &'a Options, context: &mut FailureContext) -> Result<Self> {
        if let Placement::Node(node) = options.queues.placement {
            numa::bind_to_node(node).map_err(|why| Failure::Usage(format!("--numa_node: {why}")))?;
        }
        let (mut control, opened, connector) = connect_and_open(options, context)?;
        let (test, port) = (&options.test, &opened.path.ends.local.port);
        let lacks = |what: String| Err(Fault::Unsupported { what }.into());
        let most_reads = opened.adapter.most_reads();
        let reads =
            if test.op.fetches() { options.queues.reads.unwrap_or(most_reads) } else { most_reads.min(1) };
        if test.op.is_atomic() && !port.limits.atomics {
            return lacks(format!("{} has no atomics", port.device));
        } else if reads > most_reads && test.service != Service::Srd {
            return lacks(format!("-o {reads} is more than the {most_reads} of {}", port.device));
        }
        let mut gpus = OpenGpus::default();
        let gpu =
            options.gpu.map(|request| super::gpu::open(&mut gpus, &opened, request)).transpose()?.flatten();
        let agreed = preamble(&mut control, options, &opened)?;
        require(
            test.op != Op::WriteImm || agreed.peer >= Version(620),
            "--write_with_imm needs perftest 6.20 or later on the other side",
        )?;
        let deepest = port.limits.queue_depth.min(port.limits.cq_entries / test.qps / 2).max(1);
        let sizes = test.sizes(largest_message(options, &opened, agreed.mtu)?)?;
        let mut plans: Vec<_> = sizes.into_iter().map(|size| options.plan(size, deepest, reads)).collect();
        if let Some(gpu) = gpu {
            plans.iter_mut().for_each(|plan| plan.features.memory = MemoryKinds::both(Memory::Gpu(gpu)));
        }
        plans.iter().try_for_each(Plan::check).map_err(Failure::Usage)?;
        let largest = &plans[plans.len() - 1];
        if let Some(why) = largest.beyond_iwarp().filter(|_| opened.path.is_iwarp()) {
            return lacks(why.into());
        }
        if options.queues.placement == Placement::NearDevice {
            numa::bind_to_device_node(&port.device);
        }
        let (adapter, inline) = (opened.adapter.clone(), options.inline());
        let runner = CompatRunner::new(adapter, largest, options.role(), agreed.alignment, inline)?;
        let granted = runner.inline();
        if options.queues.inline.is_some_and(|asked| granted < asked.min(largest.size)) {
            return lacks(format!("-I is more than the {granted} bytes that {} grants", port.device));
        }
        let address = runner.address();
        let (lid, gid) = (OpenedPort::advertised_lid(&address), address.gid);
        let info = |(index, &(qp, psn))| QpInfo { lid, reads, qp, psn, target: runner.target(index), gid };
        let ours = address.qps.iter().enumerate().map(info).collect();
        let form = match (control.is_tcp(), opened.path.global) {
            (true, false) => Form::Text,
            (true, true) => Form::TextWithGid,
            (false, _) => Form::Binary { gap: if agreed.peer > Version::NEGOTIATES { 8 } else { 0 } },
        };
        let (routes, theirs) = (Vec::new(), Vec::new());
        let mut session =
            Self { routes, options, control, runner, opened, agreed, plans, ours, theirs, form };
        session.connect(connector)?;
        context.reorder_flag = negotiation::reorder_flag(session.agreed.peer, session.control.is_client)
            .filter(|_| session.opened.adapter.is_connectx() && test.service == Service::Rc);
        Ok(session)
    }

    fn connect(&mut self, connector: Option<CmConnector>) -> Result<()> {
        let (test, path, qp_count) = (&self.options.test, &self.options.path, self.ours.len());
        if let Some(mut connector) = connector {
            self.exchange_qp_info(0, false)?;
            let reads = if test.op.fetches() { self.ours[0].reads } else { 0 };
            let retries = self.plans[0].features.retries.unwrap_or(7);
            let greets = test.service == Service::Ud && self.plans[0].posts(Role::Server);
            for qp_index in 0..qp_count {
                self.routes.push(connector.connect(
                    &mut self.runner.queue_pairs()[qp_index],
                    reads,
                    retries,
                )?);
                if greets {
                    self.runner.greet(qp_index, self.options.role())?;
                }
            }
            self.exchange_qp_info(0, false)?;
        }
        if test.mode == Mode::Latency && test.op != Op::Send {
            self.exchange_qp_info(0, false)?;
        }
        let theirs: Vec<_> =
            (0..qp_count).map(|qp_index| self.exchange_qp_info(qp_index, false)).collect::<Result<_>>()?;
        // A repeated number means that the peer has fewer queue pairs, and has started its next round.
        if let Some(again) = theirs[1..].iter().position(|key| key.qp == theirs[0].qp) {
            return Err(Failure::Peer(format!(
                "the two sides differ in -q (here {qp_count}, there {})",
                again + 1
            )));
        }
        if self.routes.is_empty() {
            let qps = theirs.iter().map(|key| (key.qp, key.psn)).collect();
            let QpInfo { lid, gid, reads, .. } = theirs[0];
            let peer = self.opened.peer(&self.runner.address(), (lid, gid), qps, reads)?;
            let usual = ConnectionParams::of(&self.opened.path);
            let params = ConnectionParams {
                mtu: self.agreed.mtu,
                traffic_class: path.traffic_class,
                service_level: path.service_level,
                ack_timeout: path.ack_timeout.unwrap_or(usual.ack_timeout),
                flow_label: Some(path.flow_label),
                ..usual
            };
            if !params.global && (path.traffic_class != 0 || path.flow_label != 0) {
                print_note(
                    "--tclass and --flow_label need a global route header, which -x on both sides adds",
                );
            }
            self.runner.connect(&peer, &params)?;
        }
        self.runner.set_targets(theirs.iter().map(|key| key.target).collect());
        self.theirs = theirs;
        // A send test has its single barrier before the second round, and the others after it.
        let order: Vec<_> = if test.op == Op::Send {
            [0].into_iter().chain(0..qp_count).collect()
        } else {
            (0..qp_count).chain([0]).collect()
        };
        for qp_index in order {
            if self.exchange_qp_info(qp_index, false)?.qp != self.theirs[qp_index].qp {
                return Err(Failure::Peer(format!(
                    "the two sides differ in their command, or in -q (here {qp_count}, there more)"
                )));
            }
        }
        Ok(())
    }

    /// Exchanges the details of one queue pair. With `serving`, the peer may still be running, for any time.
    fn exchange_qp_info(&mut self, qp_index: usize, serving: bool) -> Result<QpInfo> {
        let index = Some(self.opened.path.ends.local.gid.index).filter(|_| self.opened.path.global);
        let ours = self.ours[qp_index].encode(self.form, index);
        self.control.send_as(Role::Client, &ours)?;
        if serving {
            self.serve()?;
        }
        if self.control.is_tcp() {
            let head = self.control.peek(5)?;
            if head[4] != b':' {
                return Err(out_of_step());
            } else if (self.control.peek(Form::Text.len())?[Form::GID_COLON_OFFSET] == b':')
                != (self.form == Form::TextWithGid)
            {
                return Err(Failure::Peer(
                    "only one side uses a GID; give -x to both or to neither, on ports of one link type"
                        .into(),
                ));
            }
        }
        let theirs = QpInfo::decode(&self.control.receive(ours.len())?, self.form).ok_or_else(out_of_step)?;
        self.control.send_as(Role::Server, &ours)?;
        Ok(theirs)
    }

    /// Serves the peer's operations until it sends on the side channel or closes it.
    pub(super) fn serve(&mut self) -> Result<()> {
        match self.runner.serve(&mut PeerWaiter(&mut self.control)) {
            // A fault is expected then: what was in flight fails once the peer has finished and torn down.
            _ if self.control.activity(Duration::ZERO) != PeerActivity::Nothing => Ok(()),
            // After Ctrl-C this succeeds, so that the next step gives the peer a moment to answer.
            outcome => Ok(outcome?),
        }
    }

    /// Waits for the peer at the start of a run.
    pub(super) fn barrier(&mut self) -> Result<()> {
        check_interrupt()?;
        self.exchange_qp_info(0, false).map(drop)
    }

    /// Waits for the peer at the end of a run, and serves its operations meanwhile.
    pub(super) fn await_peer(&mut self) -> Result<()> {
        self.exchange_qp_info(0, true).map(drop)
    }

    /// Exchanges results with the peer, which may still be running.
    pub(super) fn report(&mut self, ours: Throughput) -> Result<Throughput> {
        let gbits = self.options.style.gbits;
        let mut fields = ours.encode(gbits);
        for (index, field) in fields.iter_mut().enumerate() {
            let ours = field.to_be_bytes();
            self.control.send_as(Role::Client, &ours)?;
            if index == 0 {
                self.serve()?;
                // A size starts with a zero byte, and a queue pair's details start with text.
                if self.control.is_tcp()
                    && self.control.peek(1)?[0] != 0
                    && self.control.waiting() > ours.len()
                {
                    return Err(out_of_step());
                }
            }
            *field =
                self.control.receive(ours.len())?.first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes));
            self.control.send_as(Role::Server, &ours)?;
        }
        Ok(Throughput::decode(fields))
    }

    pub(super) fn close(&mut self) -> Result<()> {
        self.await_peer()?;
        // Up to 6.16 the peer now writes a word that nobody reads, and fails if the socket has closed.
        if self.control.is_tcp() && self.agreed.peer <= Version(616) {
            self.control.activity(Duration::from_secs(5));
        } else if self.opened.path.is_iwarp() {
            // Disconnecting fails the peer's last send if that has not completed yet.
            self.control.activity(LINGER);
        }
        Ok(())
    }
}
