//! The agent that `mesh` runs on each host. It carries out the coordinator's messages until the run ends.

use super::launcher::RankInfo;
use super::message::{PairOutcome, Purpose, Task};
use super::wire::{self, Capacity, FINISH, FromAgent, Greeting, Join, Limit, ToAgent};
use super::{needs, pair_test};
use crate::bench::SharedContexts;
use crate::diagnose::speed::SEVERAL_QPS;
use crate::host::inventory::{Inventory, UsablePort};
use crate::host::{self, tree::Node};
use crate::interrupt;
use crate::job::selection;
use crate::model::library::JobEnvironment;
use crate::model::{ControlError, Pair, ProcessLimit, Resources};
use crate::name::Name;
use crate::path::{self, HostView, Path};
use crate::peer::{self, AgentConnection, Capabilities, Caps, ControlSender, PeerSpec};
use crate::peer::{Offer, Part, RelayEnds, Tunnel, TunnelDevices};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(100);
/// How long a sender of an incast waits for `Go`. The coordinator sends it sooner, even if some are not
/// ready.
const AWAIT_OTHERS: Duration = Duration::from_secs(90);

/// The body of `Part::Open`.
#[derive(Serialize, Deserialize)]
struct Opening {
    /// The client's and the server's.
    addresses: [Option<IpAddr>; 2],
    is_incast: bool,
    offer: Option<Offer>,
}

/// Joins the fleet and serves the coordinator. Only an agent that a launcher started has `rank_info`, and
/// only one within `serve` has `caps`.
pub fn serve(
    connection: &AgentConnection,
    rank_info: Option<&RankInfo>,
    caps: Option<Caps>,
) -> Result<(), ControlError> {
    host::process::raise_descriptor_limit();
    let _gpus = crate::bench::KeepGpusOpen::start();
    let shared = Arc::new(Shared {
        job: OnceLock::new(),
        sender: connection.sender(),
        caps,
        ports: Mutex::default(),
        devices: TunnelDevices::default(),
        contexts: SharedContexts::default(),
    });
    let mut agent = Agent { shared, tunnels: HashMap::new(), go: Vec::new(), threads: Vec::new() };
    let greeting = Greeting::Join(Join {
        rank: rank_info.map_or(0, |rank_info| rank_info.rank),
        size: rank_info.map_or(0, |rank_info| rank_info.size),
        job: rank_info.map(|rank_info| rank_info.job.clone()).unwrap_or_default(),
        name: rank_info.and_then(|rank_info| rank_info.node.as_deref()).map_or_else(host::name, Name::new),
        machine: machine(),
        address: connection.address(),
        capabilities: Capabilities::of_this_program(),
    });
    agent.shared.sender.send(&serde_json::to_vec(&greeting).unwrap_or_default())?;
    let started = Instant::now();
    // The connection's heartbeat ends this wait if the coordinator is gone.
    while !interrupt::requested() {
        if let Some(caps) = caps.filter(|caps| started.elapsed() > caps.time) {
            let why = format!("the server gives a client {} s (its --max-time)", caps.time.as_secs_f64());
            agent.shared.send(&FromAgent::OverLimit(Limit::Server(why)))?;
            // Hanging up with frames unread could lose that message.
            return connection.poll(TICK).map(drop);
        }
        match connection.poll(TICK)? {
            Some(frame) if frame == FINISH => return Ok(()),
            Some(frame) => agent.handle_frame(&frame)?,
            None => {}
        }
    }
    agent.shared.send(&FromAgent::Leaving).and(Err(ControlError::Interrupted))
}

/// An id that is equal for processes that see the same RDMA ports: same kernel, same network namespace.
pub(super) fn machine() -> String {
    let boot = Node::this_machine().at("proc/sys/kernel/random/boot_id").text().unwrap_or_default();
    let network = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    format!("{} {boot} {}", host::name(), network.display())
}

/// What the agent's threads share.
struct Shared {
    sender: ControlSender,
    caps: Option<Caps>,
    /// With `--as`, what this host chooses its ports by.
    job: OnceLock<JobEnvironment>,
    /// The ports that were last listed for the coordinator.
    ports: Mutex<Option<Inventory>>,
    devices: TunnelDevices,
    contexts: SharedContexts,
}

struct Agent {
    shared: Arc<Shared>,
    tunnels: HashMap<u64, mpsc::Sender<(Part, Vec<u8>)>>,
    /// Starts the incasts that have set up.
    go: Vec<mpsc::Sender<()>>,
    threads: Vec<JoinHandle<()>>,
}

impl Agent {
    fn handle_frame(&mut self, frame: &[u8]) -> Result<(), ControlError> {
        const MISMATCH: &str = "the coordinator runs another version of rdmakit; install one on all hosts";
        for message in wire::messages(frame) {
            let (message, body) = message.map_err(|_| io::Error::other(MISMATCH))?;
            if let Err(error) = self.handle(message, body) {
                let limit = ProcessLimit::behind(&error).ok_or(error)?;
                self.shared.send(&FromAgent::OverLimit(Limit::Process(limit.reached())))?;
            }
        }
        Ok(())
    }

    /// Carries out one message. Work that touches a device runs on a thread, so that relaying goes on
    /// meanwhile.
    fn handle(&mut self, message: ToAgent, body: &[u8]) -> io::Result<()> {
        match message {
            ToAgent::ListPorts { soft, needs, job } => {
                job.into_iter().for_each(|job| drop(self.shared.job.set(job)));
                self.spawn(move |shared| shared.list_ports(soft, needs))?;
            }
            ToAgent::Test { tunnel, task, addresses } => {
                let (relay, (go, started)) = (self.open(tunnel), mpsc::channel());
                let theirs = serde_json::from_slice(body).ok();
                self.go.extend((task.purpose == Purpose::Incast).then_some(go));
                self.spawn(move |shared| {
                    if let Some(refusal) = shared.beyond_caps(&task) {
                        return Some(FromAgent::OverLimit(refusal));
                    }
                    let outcome = shared.test(relay, &task, addresses, theirs, || {
                        let _ = shared.send(&FromAgent::Ready(tunnel));
                        let _ = started.recv_timeout(AWAIT_OTHERS);
                    })?;
                    // A figure that was cut short is not one to judge a host by.
                    (!interrupt::requested()).then(|| FromAgent::Done(tunnel, outcome.into()))
                })?;
            }
            ToAgent::Relay(tunnel, Part::Open) => {
                let (relay, opening) = (self.open(tunnel), serde_json::from_slice(body)?);
                self.spawn(move |shared| {
                    // The pair's client sees and reports whatever ends this session.
                    let _ = shared.answer(relay, opening);
                    None
                })?;
            }
            ToAgent::Relay(tunnel, part) => {
                let _ = self.tunnels.get(&tunnel).map(|inbox| inbox.send((part, body.into())));
            }
            ToAgent::Close(tunnel) => drop(self.tunnels.remove(&tunnel)),
            ToAgent::Go => self.go.drain(..).for_each(|go| _ = go.send(())),
        }
        Ok(())
    }

    /// Runs `work` on a thread and sends its answer. A failed send is ignored, since the main loop sees the
    /// same failure.
    fn spawn(&mut self, work: impl FnOnce(&Shared) -> Option<FromAgent> + Send + 'static) -> io::Result<()> {
        let shared = Arc::clone(&self.shared);
        let work = move || drop(work(&shared).map(|answer| shared.send(&answer)));
        self.threads.retain(|thread| !thread.is_finished());
        self.threads.push(std::thread::Builder::new().name("agent".into()).spawn(work)?);
        Ok(())
    }

    fn open(&mut self, tunnel: u64) -> RelayEnds {
        let ((deliver, inbox), sender) = (mpsc::channel(), self.shared.sender.clone());
        self.tunnels.insert(tunnel, deliver);
        let send = move |part, body: &[u8]| sender.send(&wire::frame(&FromAgent::Relay(tunnel, part), body));
        RelayEnds { send: Box::new(send), inbox }
    }
}

impl Shared {
    fn send(&self, message: &FromAgent) -> Result<(), ControlError> {
        self.sender.send(&wire::frame(message, &[]))
    }

    fn list_ports(&self, soft: bool, needed: Resources) -> Option<FromAgent> {
        if let Err(shortage) = host::resources::check(needed) {
            return Some(FromAgent::OverLimit(Limit::Process(format!(
                "rdmakit cannot take part: {shortage}"
            ))));
        }
        let tests = needs::tests_within(host::resources::free());
        let (ports, wrong) =
            if soft { (Inventory::soft(), Vec::new()) } else { selection::ports_here(self.job.get()) };
        if !wrong.is_empty() {
            self.send(&FromAgent::SettingsFindings(wrong.into_iter().map(Into::into).collect())).ok()?;
        }
        *self.ports.lock() = Some(ports.clone());
        Some(FromAgent::HostPorts(ports, Capacity { cores: host::resources::cores(), tests }))
    }

    /// A server's session checks each plan, so this covers only the tests of which `serve` is the client.
    fn beyond_caps(&self, task: &Task) -> Option<Limit> {
        let needed = 2 * u64::from(SEVERAL_QPS) * u64::from(task.load.size);
        let allowed = crate::units::bytes(self.caps.filter(|caps| needed > caps.memory)?.memory);
        Some(Limit::Server(format!("the server gives a client {allowed} (its --max-memory)")))
    }

    /// The likeliest path to the port `theirs`, for a tunnel's channel. The test chooses its own, with
    /// routes.
    fn path_to(&self, theirs: UsablePort, task: &Task, addresses: [Option<IpAddr>; 2]) -> Option<Path> {
        let ours = self.ports.lock().clone()?;
        let theirs = Inventory { ports: vec![theirs], ..ours.clone() };
        let view = |inventory, end: usize| HostView {
            inventory,
            pick: task.picks[end].clone(),
            control: addresses[end],
            routes: Default::default(),
            selection: None,
        };
        let found = path::candidates(&Pair { local: view(ours, 0), remote: view(theirs, 1) }).ok()?;
        let (traffic_class, service_level) = (task.load.traffic_class.unwrap_or(0), task.load.service_level);
        Some(Path { traffic_class, service_level, ..found.paths.into_iter().next()? })
    }

    /// Gives `None` if the coordinator is gone.
    fn test(
        &self,
        relay: RelayEnds,
        task: &Task,
        addresses: [Option<IpAddr>; 2],
        theirs: Option<UsablePort>,
        await_others: impl FnOnce(),
    ) -> Option<PairOutcome> {
        let path = theirs.and_then(|theirs| self.path_to(theirs, task, addresses));
        let is_incast = task.purpose == Purpose::Incast;
        let opening =
            |offer| serde_json::to_vec(&Opening { addresses, is_incast, offer }).unwrap_or_default();
        let tunnel = Tunnel::client(relay, path.as_ref().zip(Some(&self.devices)), task.load.time, &opening);
        let tunnel = Arc::new(tunnel.ok()?);
        let outcome =
            pair_test::run(PeerSpec::Relayed(tunnel.clone()), task, self.job.get().cloned(), await_others);
        tunnel.finish();
        Some(outcome)
    }

    fn answer(&self, relay: RelayEnds, opening: Opening) -> Result<u64, ControlError> {
        let Opening { addresses: [local, remote], is_incast, offer } = opening;
        let tunnel = Arc::new(Tunnel::server(relay, offer, &self.devices)?);
        peer::serve_relayed(
            tunnel,
            Pair { local, remote },
            self.caps,
            is_incast.then(|| self.contexts.clone()),
        )
    }
}

impl Drop for Agent {
    /// Sessions get a moment to free what they hold, so that exit handlers do not race them.
    fn drop(&mut self) {
        self.go.clear();
        self.tunnels.clear();
        let deadline = Instant::now() + Duration::from_millis(500);
        while self.threads.iter().any(|thread| !thread.is_finished()) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::agent_pool::AgentPool;
    use crate::fleet::members::{self, JoinAttempt};
    use crate::fleet::tester::{PairTester, Test};
    use crate::fleet::tests::{Silence, plan};
    use crate::fleet::{Load, RailFilter, rails, startup};
    use crate::path::PortFilter;
    use crate::peer::{Hub, Link, LinkEvent};
    use std::os::unix::net::UnixStream;

    #[test]
    fn a_coordinator_of_another_version_is_refused_at_once() {
        let (hub, (near, far)) = (Hub::start().unwrap(), UnixStream::pair().unwrap());
        let link = hub.add(Link::client(near, None).unwrap()).unwrap();
        let connection = AgentConnection::in_process(far).unwrap();
        while hub.wait(TICK).is_empty() {}
        hub.send(link, br#"{"type":"take-census","soft":true}"#);
        assert!(serve(&connection, None, None).unwrap_err().to_string().contains("another version"));
    }

    /// Starts an agent on a thread, and waits for it to join.
    fn join(hub: &Hub, name: &str) -> JoinAttempt {
        let ((near, far), deadline) = (UnixStream::pair().unwrap(), Instant::now() + Duration::from_secs(60));
        let link = hub.add(Link::client(near, None).unwrap()).unwrap();
        std::thread::spawn(move || serve(&AgentConnection::in_process(far).unwrap(), None, None));
        while Instant::now() < deadline {
            if let Some((_, LinkEvent::Message(frame))) = hub.wait(TICK).pop() {
                let join = Join { address: Some([127, 0, 0, 1].into()), ..startup::join_in(&frame).unwrap() };
                return JoinAttempt { name: Name::new(name), joined: Ok((link, join)) };
            }
        }
        panic!("{name} did not join");
    }

    /// One agent stands for all senders, each of which has its own session and its own soft device. All
    /// are open at once, but the load is short, since a few cores cannot carry 1,000 soft senders.
    #[test]
    #[ignore = "takes thousands of threads and files; `cargo xtask mesh full_1000_sessions` runs it"]
    fn a_receiver_takes_1000_senders() {
        let hub = Hub::start().unwrap();
        let hosts = members::of(vec![join(&hub, "senders"), join(&hub, "receiver")], "");
        let mut pool = AgentPool::new(hosts, &hub, &Silence, Instant::now());
        pool.list_ports(true, None, None);
        let pick = PortFilter { device: Some(Name::new("soft")), ..PortFilter::default() };
        let rails = rails::find(&pool.members, &RailFilter { pick, ..RailFilter::default() });
        let load = Load { size: 4096, time: Duration::from_millis(1), ..plan().load };
        let test =
            |_| Test { rail: (0, &rails[0]), ends: [0, 1], purpose: Purpose::Incast, load, relayed: true };
        let (outcomes, _) = pool.test(&(0..1000).map(test).collect::<Vec<_>>());
        let (working, failed): (Vec<_>, Vec<_>) = outcomes.iter().flatten().partition(|it| it.bytes > 0);
        assert_eq!(working.len(), 1000, "{:?} {:?}", failed.first(), pool.aborted);
    }
}
