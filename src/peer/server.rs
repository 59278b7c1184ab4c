//! The server's side of one session. Everything that it holds is freed when the session ends.

use super::client_usage::{ClientUsage, Reservation};
use super::control::ControlConnection;
use super::message::{self, MAX_PROBES, MAX_ROUTES, ProbeSpec, Reply, Request};
use super::pipe::{Deadline, Duplex};
use super::port_loads::PortLoads;
use super::progress::ProgressSampler;
use super::stream::{self, Sink};
use super::{Capabilities, handshake};
use crate::bench::cm::{CmAcceptor, CmEnds};
use crate::bench::{
    self, Adapter, Adapters, Address, ConnectionParams, Destination, Flow, PortSelection, Probe, RunControl,
    Runner,
};
use crate::host::Disclosure;
use crate::host::inventory::{Inventory, SOFT};
use crate::model::{ControlError, Fault, HandshakeError, Plan, ProcessLimit, Role};
use crate::name::Name;
use crate::path::PortFilter;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// The longest that a client may think between two requests, which includes setting up its own queue pairs.
pub(super) const IDLE: Duration = Duration::from_secs(120);
/// How long a client that is out of time has to hear so on each of its sessions.
const OVERTIME_GRACE: Duration = Duration::from_secs(10);
/// The most probes that a client may have sent to addresses that it has not shown to be its own.
const UNPROVEN_PROBES: usize = 128;

const ONLY_A_STREAM: &str = "this is `rdmakit pipe --listen`; tests need `rdmakit serve`";

/// The limits on one client's runs.
#[derive(Clone, Copy, Debug)]
pub struct Caps {
    pub memory: u64,
    pub qps: u32,
    pub time: Duration,
}

/// What is the same for all of a server's sessions.
#[derive(Default)]
pub(super) struct Policy {
    /// The limits on each client. There are none if the client is this very user, or can only send a stream.
    pub(super) caps: Option<Caps>,
    /// Anybody may connect, so a client must show that the RDMA address it names is its own.
    pub(super) needs_proof: bool,
    pub(super) pick: PortFilter,
    pub(super) loads: PortLoads,
    /// Set where sessions are too many for each to open an adapter for itself.
    pub(super) contexts: Option<bench::SharedContexts>,
    /// Set in `pipe --listen`, which takes a stream and no tests.
    pub(super) sink: Option<Arc<Sink>>,
}

/// The addresses of a control connection.
#[derive(Clone, Copy, Default)]
pub(super) struct ControlAddresses {
    pub(super) client: Option<IpAddr>,
    pub(super) server: Option<IpAddr>,
}

/// Serves one client on standard input and output, as started through ssh.
pub fn serve_stdio() -> Result<(), HandshakeError> {
    let ssh = std::env::var("SSH_CONNECTION").unwrap_or_default();
    let address = |field| {
        ssh.split(' ').nth(field)?.split('%').next()?.parse().ok().map(|ip: IpAddr| ip.to_canonical())
    };
    let duplex =
        || Duplex::new(io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?);
    let (duplex, ends) =
        (duplex().map_err(ControlError::from)?, ControlAddresses { client: address(0), server: address(2) });
    // On a thread, so that a signal ends the process wherever the session is.
    let (done, outcome) = mpsc::channel();
    std::thread::Builder::new()
        .spawn(move || done.send(serve_trusted(duplex, ends)).is_ok())
        .map_err(ControlError::from)?;
    loop {
        match outcome.recv_timeout(Duration::from_millis(200)) {
            Err(mpsc::RecvTimeoutError::Timeout) if !crate::interrupt::requested() => {}
            outcome => return outcome.unwrap_or(Err(ControlError::Interrupted.into())),
        }
    }
}

pub(super) fn serve_trusted(duplex: Duplex, ends: ControlAddresses) -> Result<(), HandshakeError> {
    let control = handshake::as_server(duplex, None, Deadline::of(IDLE))?;
    let hello = control.receive(Deadline::of(IDLE))?;
    Ok(serve(control, hello, &Policy::default(), ends).map(drop)?)
}

/// Answers `first` and whatever follows. Returns how many runs the client made before it left.
pub(super) fn serve(
    control: ControlConnection,
    first: Request,
    policy: &Policy,
    ends: ControlAddresses,
) -> Result<u64, ControlError> {
    let deadline = policy.caps.map(|caps| Instant::now() + caps.time);
    let disclosure = match policy.needs_proof {
        true => Disclosure::RdmaOnly { reached: ends.server, gid_index: policy.pick.gid_index },
        false => Disclosure::Everything,
    };
    let usage = &ClientUsage::new();
    let session = |control| ServerSession {
        control,
        policy,
        ends,
        deadline,
        disclosure,
        adapters: Adapters::limited_to(disclosure).sharing(policy.contexts.clone()),
        proven: Vec::new(),
        unproven_probes: 0,
        usage,
        reserved: None,
    };
    std::thread::scope(|scope| {
        let open = |control: &ControlConnection, count: u8| {
            let start = |_: &u8| {
                let Some(control) = control.next_session() else { return false };
                let serve = move || {
                    let further = session(control);
                    // Whatever ends it closes the connection, which the first session reports.
                    let _ = further.next().and_then(|first| further.answer_all(first, None));
                };
                std::thread::Builder::new().name("rail".into()).spawn_scoped(scope, serve).is_ok()
            };
            (0..count.min(message::MAX_MORE_SESSIONS)).take_while(start).count() as u8
        };
        session(control).answer_all(first, Some(&open))
    })?;
    Ok(usage.runs())
}

/// A server that has run out of descriptors is at its limit, and neither its device nor the path is at fault.
fn refusal(fault: Fault) -> Reply {
    let refused = |limit| Fault::Refused { why: format!("the server has reached its {limit}") };
    Reply::Failed { fault: ProcessLimit::behind_fault(&fault).map_or(fault, refused) }
}

fn overtime(policy: &Policy, deadline: Option<Instant>) -> Option<Fault> {
    let caps = policy.caps.filter(|_| deadline.is_some_and(|deadline| Instant::now() > deadline))?;
    Some(Fault::Refused {
        why: format!("the server gives a client {} s (its --max-time)", caps.time.as_secs_f64()),
    })
}

pub(super) fn out_of_turn() -> ControlError {
    ControlError::Protocol("a request out of turn".into())
}

pub(super) struct ServerSession<'a> {
    pub(super) control: ControlConnection,
    policy: &'a Policy,
    pub(super) ends: ControlAddresses,
    deadline: Option<Instant>,
    disclosure: Disclosure,
    pub(super) adapters: Adapters,
    /// The ports and destinations over which a probe's nonce has reached this client.
    proven: Vec<(PortSelection, Destination)>,
    unproven_probes: usize,
    usage: &'a ClientUsage,
    /// What the run that is set up or under way takes, and its number of queue pairs.
    reserved: Option<(Reservation<'a>, u32)>,
}

impl Drop for ServerSession<'_> {
    fn drop(&mut self) {
        self.control.close();
    }
}

/// Starts up to so many further sessions on a connection, and returns how many that was.
type OpenSessions<'a> = &'a dyn Fn(&ControlConnection, u8) -> u8;

/// The server's end of a run that is set up and has yet to start.
struct Ready {
    runner: Box<dyn Runner>,
    adapter: Adapter,
    awaiting: Option<CmAcceptor>,
}

/// The outer error ends the session, and the inner one is sent to the client.
pub(super) type Answer = Result<Result<Reply, Fault>, ControlError>;

impl ServerSession<'_> {
    /// The next request. A session may wait for as long as the client is busy on another.
    pub(super) fn next(&self) -> Result<Request, ControlError> {
        while self.usage.idle_time(self.reserved.as_ref().map_or(0, |(_, qps)| *qps)) < IDLE {
            if let Some(request) = self.control.poll(Duration::from_secs(1))? {
                self.usage.note_request();
                return Ok(request);
            } else if self.deadline.is_some_and(|end| end.elapsed() > IDLE) {
                break;
            }
        }
        Err(ControlError::Silent)
    }

    fn is_past_grace(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline.elapsed() > OVERTIME_GRACE)
    }

    /// Answers `request` and all that follow. Only a client's first session can `open` others.
    fn answer_all(
        mut self,
        mut request: Request,
        mut open: Option<OpenSessions<'_>>,
    ) -> Result<(), ControlError> {
        loop {
            let reply = match request {
                Request::OpenSessions { count } => Reply::SessionsOpen {
                    count: open.take().ok_or_else(out_of_turn)?(&self.control, count),
                    cores: crate::host::resources::cores(),
                },
                other => self.answer(other)?.unwrap_or_else(refusal),
            };
            self.reserved = None;
            self.control.send(&reply)?;
            let is_refused =
                overtime(self.policy, self.deadline).is_some() && matches!(reply, Reply::Failed { .. });
            if is_refused && (open.is_some() || self.is_past_grace()) {
                return Ok(());
            }
            request = match self.next() {
                Err(ControlError::Closed) => return Ok(()),
                next => next?,
            };
        }
    }

    fn answer(&mut self, request: Request) -> Answer {
        if let Some(fault) = overtime(self.policy, self.deadline) {
            return Ok(Err(fault));
        }
        Ok(match request {
            Request::Hello { .. } => Ok(Reply::Hello {
                program: message::program(),
                client_address: self.ends.client,
                server_address: self.ends.server,
                needs_proof: self.policy.needs_proof,
                capabilities: Capabilities::of_this_program(),
            }),
            Request::Survey { device, soft_if_none } => Ok(self.survey(device.as_ref(), soft_if_none)),
            Request::Routes { mut to, mut from } => {
                to.truncate(MAX_ROUTES);
                from.truncate(MAX_ROUTES);
                let by_gid = self.disclosure.routes_by_gid(from, &to);
                Ok(Reply::Routes { routes: self.disclosure.routes(to.into_iter()), by_gid })
            }
            Request::Snapshot => Ok(Reply::Snapshot { snapshot: Box::new(self.disclosure.snapshot()) }),
            Request::LibrarySettings { job } => {
                self.disclosure.library_settings(&job).map(|settings| Reply::LibrarySettings { settings })
            }
            Request::Attach { at } => self.adapters.attach(&at).map(|adapter| Reply::Attached {
                active_mtu: adapter.active_mtu(),
                priorities: adapter.priorities(),
            }),
            Request::Counters { at } => self
                .adapters
                .attach(&at)
                .map(|adapter| Reply::Counters { counters: adapter.counters(self.disclosure) }),
            Request::PortUsers { at } => {
                Ok(Reply::PortUsers { users: self.disclosure.port_users(&at.device, at.port) })
            }
            Request::OpenGpu { .. } if self.policy.sink.is_some() => {
                Err(Fault::Refused { why: ONLY_A_STREAM.into() })
            }
            Request::OpenGpu { at, choice } => {
                self.adapters.open_gpu(&at, choice).map(|gpu| Reply::GpuOpen { gpu: Box::new(gpu) })
            }
            Request::Probe { probes } => return self.probe(&probes),
            Request::CheckCabling { ends, token } => {
                self.unproven_probes += if self.policy.needs_proof { ends.len() } else { 0 };
                if self.unproven_probes <= UNPROVEN_PROBES {
                    return super::cabling::answer(&self.control, ends, token);
                }
                Err(Fault::Refused { why: "too many probes".into() })
            }
            Request::Setup { at, params, plan, client, cm, progress } => {
                match self.set_up(&at, &params, &plan, &client, cm) {
                    Ok(ready) => return self.run(ready, &at, &plan, progress),
                    Err(fault) => Err(fault),
                }
            }
            Request::Pipe { at, params, client } => {
                match (&self.policy.sink, self.proven_adapter(&at, &client)) {
                    (None, _) => Err(Fault::Refused {
                        why: "this is `rdmakit serve`; a stream needs `rdmakit pipe --listen`".into(),
                    }),
                    (Some(sink), Ok(adapter)) => {
                        return stream::receive(&self.control, sink, adapter, &params, &client);
                    }
                    (_, Err(fault)) => Err(fault),
                }
            }
            Request::Flows { at, params, load, client } => {
                return self.probe_flows(&at, &params, load, &client);
            }
            Request::Headers { at, params, client } => return self.probe_headers(&at, &params, client),
            Request::Trace { at, client, plan } => return self.trace(&at, &client, &plan),
            Request::JoinMesh => Err(Fault::Refused {
                why: "only an `rdmakit serve` that has a key takes part in `mesh`".into(),
            }),
            Request::Unknown => {
                Err(Fault::Unsupported { what: format!("{} does not know that request", message::program()) })
            }
            _ => return Err(out_of_turn()),
        })
    }

    fn survey(&self, device: Option<&Name>, soft_if_none: bool) -> Reply {
        let device = device.or(self.policy.pick.device.as_ref());
        let system = (device.map(Name::as_str) != Some(SOFT)).then(Inventory::system);
        let usable = system.filter(|system| !(soft_if_none && device.is_none() && system.ports.is_empty()));
        Reply::Inventory {
            inventory: usable.unwrap_or_else(|| self.disclosure.soft_inventory()),
            pick: self.policy.pick.clone(),
        }
    }

    fn is_proven(&self, at: &PortSelection, client: &Address) -> bool {
        !self.policy.needs_proof || self.has_reached(at, client)
    }

    /// Whether the client has returned a nonce that was sent from `at` to `client`.
    pub(super) fn has_reached(&self, at: &PortSelection, client: &Address) -> bool {
        self.proven.contains(&(at.clone(), client.destination()))
    }

    /// Counts a test against the client's limits, until it has been answered.
    pub(super) fn reserve(&mut self, memory: u64, qps: u32) -> Result<(), Fault> {
        if self.policy.sink.is_some() {
            return Err(Fault::Refused { why: ONLY_A_STREAM.into() });
        }
        self.reserved = Some((self.usage.reserve(self.policy.caps, memory, qps)?, qps));
        Ok(())
    }

    fn probe(&mut self, specs: &[ProbeSpec]) -> Answer {
        self.unproven_probes += specs.iter().filter(|spec| !self.is_proven(&spec.at, &spec.client)).count();
        if specs.len() > MAX_PROBES || self.unproven_probes > UNPROVEN_PROBES {
            return Ok(Err(Fault::Refused { why: "too many probes".into() }));
        }
        let mut probes: Vec<_> =
            specs.iter().map(|spec| Probe::new(self.adapters.attach(&spec.at)?, spec.size)).collect();
        Probe::connect_all(
            probes.iter_mut().zip(specs).map(|(probe, spec)| (probe, &spec.client, spec.params)),
        );
        let servers =
            probes.iter().map(|probe| probe.as_ref().map(Probe::address).map_err(Clone::clone)).collect();
        self.control.send(&Reply::ProbesReady { servers })?;

        let Request::SendProbes = self.next()? else { return Err(out_of_turn()) };
        self.control.send(&Reply::ProbesSent {
            fates: Probe::send_all(&mut probes).into_iter().map(Result::err).collect(),
        })?;

        let Request::EndProbes { seen } = self.next()? else { return Err(out_of_turn()) };
        for ((probe, spec), seen) in probes.iter().zip(specs).zip(seen) {
            if probe.as_ref().is_ok_and(|probe| Some(probe.nonce()) == seen)
                && !self.has_reached(&spec.at, &spec.client)
            {
                self.proven.push((spec.at.clone(), spec.client.destination()));
            }
        }
        Ok(Ok(Reply::ProbesEnded { seen: probes.iter().map(|probe| probe.as_ref().ok()?.seen()).collect() }))
    }

    /// Opens the port `at`, unless an open server has yet to see a probe reach `client` through it.
    pub(super) fn proven_adapter(&mut self, at: &PortSelection, client: &Address) -> Result<Adapter, Fault> {
        if !self.is_proven(at, client) {
            return Err(Fault::Refused {
                why: "the server is open, and its nonce has not reached the client over this path".into(),
            });
        }
        self.adapters.attach(at)
    }

    fn set_up(
        &mut self,
        at: &PortSelection,
        params: &ConnectionParams,
        plan: &Plan,
        client: &Address,
        cm: Option<CmEnds>,
    ) -> Result<Ready, Fault> {
        let refuse = |why| Err(Fault::Refused { why });
        plan.check().map_err(|why| Fault::Refused { why })?;
        if plan.features.cm != cm.is_some() {
            return refuse("a run through librdmacm needs both ends' addresses".into());
        } else if let Some(cm) = cm.filter(|cm| !self.disclosure.offers_cm_on(cm.server)) {
            return refuse(format!("{} is no address of the open server's RDMA ports", cm.server));
        }
        self.reserve(bench::memory_needed(plan, Role::Server), plan.qps)?;
        if let Some(caps) = self.policy.caps
            && plan.limit.steady.is_none()
            && plan.limit.count.is_none()
            && plan.limit.time > Some(caps.time)
        {
            return refuse(format!(
                "the server gives a client {} s (its --max-time)",
                caps.time.as_secs_f64()
            ));
        }
        // Through librdmacm, traffic goes only to whoever has asked for the connection.
        let adapter = if cm.is_some() { self.adapters.attach(at) } else { self.proven_adapter(at, client) }?;
        let mut runner = bench::new_runner(adapter.clone(), plan, params, Some(client))?;
        runner.connect(client, params)?;
        Ok(Ready { runner, adapter, awaiting: cm.as_ref().map(CmAcceptor::new).transpose()? })
    }

    fn run(
        &mut self,
        Ready { mut runner, adapter, awaiting }: Ready,
        at: &PortSelection,
        plan: &Plan,
        reports_progress: bool,
    ) -> Answer {
        let cm_port = awaiting.as_ref().map(CmAcceptor::port);
        self.control.send(&Reply::Ready { server: runner.address(), cm_port })?;
        // A client speaks before all its queue pairs are connected only if it has given up.
        let mut early = None;
        let given_up = || {
            early = self.control.poll(Duration::ZERO).transpose();
            early.is_some()
        };
        let routes =
            awaiting.map(|awaiting| awaiting.accept(runner.unconnected(), &adapter, given_up)).transpose();
        match early.unwrap_or_else(|| self.next())? {
            Request::Start => self.usage.note_run(),
            Request::Finish { .. } => {
                return Ok(Ok(Reply::Finished { fault: routes.err(), other_clients: 0 }));
            }
            _ => return Err(out_of_turn()),
        }
        let registration = self.policy.loads.add(at, plan.mode);
        let sampler = reports_progress.then(ProgressSampler::start);
        let mut control_state = ServerRunControl {
            session: self,
            sampler,
            stop: false,
            initiating: true,
            finish: None,
            end: None,
        };
        self.control.send(&Reply::Started)?;
        let outcome = routes.as_ref().map_err(Clone::clone).and_then(|_| control_state.follow(&mut *runner));
        let other_clients = registration.other_clients();
        drop(registration);
        let ServerRunControl { finish, end, .. } = control_state;
        let fault = match (end, outcome) {
            (Some(Err(error)), _) => return Err(error),
            (Some(Ok(fault)), _) => Some(fault),
            (None, Ok(())) => None,
            // The client's requests failed, and the reason may lie here.
            (None, Err(Fault::Abandoned)) => adapter.fault(),
            (None, Err(fault)) => Some(fault),
        };
        drop(runner);
        if let (None, Some(fault)) = (finish, fault.clone()) {
            self.control.send(&Reply::Failed { fault })?;
            if !matches!(
                self.next().and_then(|next| if let Request::Stop = next { self.next() } else { Ok(next) })?,
                Request::Finish { .. }
            ) {
                return Err(out_of_turn());
            }
        }
        Ok(Ok(Reply::Finished { fault, other_clients }))
    }
}

/// Steers the server's measuring loop by the client's messages and the server's time limit.
struct ServerRunControl<'a> {
    session: &'a ServerSession<'a>,
    /// Set while the server initiates, if the client has asked for its progress.
    sampler: Option<ProgressSampler>,
    stop: bool,
    initiating: bool,
    finish: Option<Option<u64>>,
    /// Why the run is being abandoned, unless the client asked for that.
    end: Option<Result<Fault, ControlError>>,
}

impl ServerRunControl<'_> {
    fn follow(&mut self, runner: &mut dyn Runner) -> Result<(), Fault> {
        let (outcome, sampler) = (runner.initiate(self), self.sampler.take());
        // If one of these sends fails, the next poll of the connection ends the run.
        let completed = outcome.iter().flatten().map(|stats| stats.whole.messages).sum();
        for sample in sampler.into_iter().flat_map(|mut sampler| sampler.finish(completed)) {
            let _ = self.session.control.send(&Reply::Progress { sample });
        }
        if let Some(stats) = outcome? {
            let _ = self.session.control.send(&Reply::Sent { stats });
        }
        self.initiating = false;
        runner.serve(self)?;
        runner.verify_count(self.finish.flatten().unwrap_or(0), self)
    }
}

impl RunControl for ServerRunControl<'_> {
    fn check(&mut self, messages: u64, idle: Duration) -> Flow {
        let ServerSession { control, policy, deadline, .. } = self.session;
        if let Some(sample) = self.sampler.as_mut().and_then(|sampler| sampler.observe(messages)) {
            let _ = control.send(&Reply::Progress { sample });
        }
        match control.poll(if self.finish.is_some() { Duration::ZERO } else { idle }) {
            Ok(None) => self.end = overtime(policy, *deadline).map(Ok),
            Ok(Some(Request::Stop)) => self.stop = true,
            Ok(Some(Request::Finish { sent })) => self.finish = Some(sent),
            Ok(Some(_)) => self.end = Some(Err(out_of_turn())),
            Err(error) => self.end = Some(Err(error)),
        }
        match (&self.end, self.finish) {
            (Some(_), _) | (_, Some(None)) => Flow::Abandon,
            (_, Some(Some(_))) => Flow::Stop,
            _ if self.stop && self.initiating => Flow::Stop,
            _ => Flow::Continue,
        }
    }
}
