//! The coordinator's connections to its agents: starting tests, relaying their control sessions, and noticing
//! which hosts are lost.

use super::members::{Hosts, JoinedHost};
use super::message::{Load, Message, PairOutcome, Purpose, Task};
use super::rail_test::PairTester;
use super::rails::Rail;
use super::self_check::{self, AFTERMATH, QUIET, StallDetector};
use super::{Member, folded, needs};
use crate::diagnose::connect::{lost, over_limit};
use crate::diagnose::kinds::{PEER_LOST, PROCESS_LIMIT, SERVER_LIMIT};
use crate::interrupt;
use crate::job::FlowRange;
use crate::model::library::JobEnvironment;
use crate::model::{ControlError, Finding, Side};
use crate::peer::{AgentConnection, ControlSender};
use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(100);
/// How long an agent may take to list its ports.
const PORT_LISTING: Duration = Duration::from_secs(20);
/// How long a test may take beyond its measuring time. It covers a run that stalls and the probes after it.
const SLACK: Duration = Duration::from_secs(60);

/// A message from the member with this index, or the end of its connection.
type Event = (u32, Result<Message, ControlError>);

/// The coordinator's end of one agent. Writing has a thread of its own, so that a host that stops reading
/// delays no other.
struct AgentHandle {
    /// `None` once the agent is lost. Dropping it ends both threads.
    outbox: Option<Sender<Message>>,
    control: ControlSender,
    reader: JoinHandle<()>,
    address: Option<IpAddr>,
    /// Whether the agent's heartbeats show that the coordinator's network works.
    remote: bool,
    /// When the connection was last seen quiet, or ended without a reason.
    interrupted: Option<Instant>,
}

impl AgentHandle {
    fn start(host: JoinedHost, member: u32, events: Sender<Event>) -> std::io::Result<Self> {
        let JoinedHost { connection, address, remote } = host;
        let (control, sender, (outbox, queue)) = (connection.sender(), connection.sender(), mpsc::channel());
        let writer = std::thread::Builder::new()
            .spawn(move || queue.iter().try_for_each(|message| sender.send(&message)))?;
        let reader = std::thread::Builder::new().spawn(move || {
            let end = loop {
                match connection.poll(TICK) {
                    Ok(Some(message)) => drop(events.send((member, Ok(message)))),
                    Ok(None) if writer.is_finished() => break ControlError::Closed,
                    Ok(None) => {}
                    Err(error) => break error,
                }
            };
            let _ = events.send((member, Err(end)));
        })?;
        Ok(Self { outbox: Some(outbox), control, reader, address, remote, interrupted: None })
    }

    fn was_just_interrupted(&self) -> bool {
        self.interrupted.is_some_and(|time| time.elapsed() < AFTERMATH)
    }
}

pub(super) struct AgentPool {
    pub(super) members: Vec<Member>,
    /// Why the run cannot go on, if that is no host's fault.
    pub(super) aborted: Option<Finding>,
    /// What there is to say about who joined.
    pub(super) warnings: Vec<Finding>,
    /// By member index. A host that never joined has none.
    agents: Vec<Option<AgentHandle>>,
    /// Ranks that take no part. They wait until the end, since a launcher may end a job that loses a rank.
    idle: Vec<AgentConnection>,
    events: Receiver<Event>,
    one_machine: bool,
    stalls: StallDetector,
    heartbeats_checked: Instant,
    next_tunnel: u64,
    /// The tests under way, by tunnel: the client and the server, and the pair's index in its round.
    running: HashMap<u64, ([u32; 2], usize)>,
}

impl AgentPool {
    /// `stalls` has run since `started`, which was before the first host joined.
    pub(super) fn new(hosts: Hosts, stalls: StallDetector, started: Instant) -> Self {
        let (report, events) = mpsc::channel();
        let (mut members, mut agents) = (Vec::new(), Vec::new());
        for (index, (mut member, joined)) in (0..).zip(hosts.members) {
            let agent = joined.map(|joined| AgentHandle::start(joined, index, report.clone())).transpose();
            agents.push(agent.map_err(|error| member.gone = Some(lost(&error.into()))).ok().flatten());
            members.push(member);
        }
        let mut failures = members.iter().flat_map(|member| &member.gone);
        let our_limit = failures.clone().find(|why| *why.kind == PROCESS_LIMIT && why.side == Side::Local);
        // A stall makes logins time out, which cannot be told from real faults.
        let aborted = our_limit.cloned().or_else(|| failures.next().and(stalls.stalled_around(started)));
        Self {
            members,
            aborted,
            warnings: hosts.warnings,
            agents,
            idle: hosts.idle,
            events,
            one_machine: hosts.one_machine,
            stalls,
            heartbeats_checked: started,
            next_tunnel: 0,
            running: HashMap::new(),
        }
    }

    fn send(&self, to: u32, message: Message) {
        if let Some(Some(AgentHandle { outbox: Some(outbox), .. })) = self.agents.get(to as usize) {
            let _ = outbox.send(message);
        }
    }

    /// Drops a host from the run. Its partners are told at once, so that they need not time out too.
    fn lose(&mut self, member: u32, why: Finding) {
        self.members[member as usize].gone.get_or_insert(why);
        self.agents[member as usize].iter_mut().for_each(|agent| agent.outbox = None);
        for (&tunnel, &(ends, _)) in self.running.iter().filter(|(_, (ends, _))| ends.contains(&member)) {
            self.close(tunnel, ends);
        }
        self.running.retain(|_, (ends, _)| ends[0] != member);
    }

    /// A host's connection ended unannounced. That aborts the run if the cause may lie with the coordinator.
    fn connection_ended(&mut self, member: u32, error: &ControlError) {
        let Some(agent) = &mut self.agents[member as usize] else { return };
        let went_quiet = agent.was_just_interrupted() || matches!(error, ControlError::Silent);
        agent.interrupted = Some(Instant::now());
        self.lose(member, lost(error));
        let agents = (0..).zip(&self.agents).filter_map(|(index, agent)| Some((index, agent.as_ref()?)));
        let (quiet, heard): (Vec<_>, Vec<_>) = agents
            .filter(|(_, agent)| agent.remote && (agent.outbox.is_some() || agent.was_just_interrupted()))
            .partition(|(_, agent)| agent.was_just_interrupted());
        let quiet: Vec<u32> = quiet.into_iter().map(|(index, _)| index).collect();
        // One host that hangs up, or falls silent with no network in between, has itself shown the fault.
        let ambiguous = quiet.len() > 1 || quiet == [member] && went_quiet && !self.one_machine;
        let cut_off = (ambiguous && self_check::is_cut_off(quiet.len(), quiet.len() + heard.len()))
            .then(|| self_check::cut_off(&folded(&self.members, quiet.iter().copied())));
        let stalled = self.stalls.stalled_around(Instant::now());
        if let Some(why) = stalled.or(cut_off).filter(|_| !interrupt::requested()) {
            quiet.into_iter().chain([member]).for_each(|index| self.members[index as usize].gone = None);
            self.aborted = Some(why);
        }
    }

    /// A host that is short of descriptors or threads leaves the run, and the rest go on without it.
    fn lose_to_limit(&mut self, member: u32, what: &str) {
        self.send(member, Message::Finish);
        self.lose(member, over_limit(Side::Remote, what));
    }

    /// Waits a moment after a host was lost. If the coordinator is the cause, the other hosts follow, and
    /// with no pair left to test nothing else would notice.
    pub(super) fn await_further_losses(&mut self) {
        let lost = self.agents.iter().flatten().filter(|agent| agent.outbox.is_none());
        let Some(latest) = lost.filter_map(|agent| agent.interrupted).max() else { return };
        while latest.elapsed() < QUIET && !self.is_stopped() {
            self.step();
        }
    }

    fn close(&self, tunnel: u64, ends: [u32; 2]) {
        for end in ends {
            self.send(end, Message::Relay { tunnel, peer: end, hex: String::new() });
        }
    }

    /// Waits a moment for one event. Relayed bytes and lost hosts are dealt with here, and any other message
    /// is returned with its sender.
    fn step(&mut self) -> Option<(u32, Message)> {
        let event = self.events.recv_timeout(TICK).ok();
        if self.heartbeats_checked.elapsed() >= TICK {
            self.heartbeats_checked = Instant::now();
            for agent in self.agents.iter_mut().flatten().filter(|agent| agent.outbox.is_some()) {
                if agent.control.silence().is_some_and(|silence| silence > QUIET) {
                    agent.interrupted = Some(self.heartbeats_checked);
                }
            }
        }
        let (from, event) = event.filter(|(from, _)| self.is_present(*from))?;
        match event {
            Ok(Message::Relay { tunnel, peer, hex }) => {
                self.send(peer, Message::Relay { tunnel, peer: from, hex })
            }
            Ok(Message::Leaving) => {
                // A launcher that ends a job signals every rank, and this one may get the signal a moment
                // later.
                std::thread::sleep(TICK);
                if !interrupt::requested() {
                    self.lose(from, lost(&ControlError::Closed).evidence("a signal stopped it"));
                }
            }
            Ok(Message::OverLimit { what }) => self.lose_to_limit(from, &what),
            Ok(message) => return Some((from, message)),
            Err(error) => self.connection_ended(from, &error),
        }
        None
    }

    /// Asks every host for its ports. `incast_target` is to receive from all of the others at once.
    pub(super) fn list_ports(
        &mut self,
        soft: bool,
        job: Option<&JobEnvironment>,
        incast_target: Option<u32>,
    ) {
        let everyone = 0..self.members.len() as u32;
        for member in everyone.clone() {
            let partners = if incast_target == Some(member) { self.members.len() - 1 } else { 1 };
            self.send(
                member,
                Message::ListPorts { soft, needs: needs::of_agent(partners), job: job.cloned() },
            );
        }
        self.await_ports(everyone.collect());
    }

    /// A host whose driver hangs still has a heartbeat, but cannot list its ports.
    fn await_ports(&mut self, mut awaited: HashSet<u32>) {
        let deadline = Instant::now() + PORT_LISTING;
        while awaited.iter().any(|&member| self.is_present(member)) && !self.is_stopped() {
            if let Some((from, Message::HostPorts(ports))) = self.step() {
                self.members[from as usize].host_ports.get_or_insert(ports);
                awaited.remove(&from);
            }
            if Instant::now() > deadline && !self.is_stopped() {
                self.aborted = self.stalls.stalled_around(Instant::now());
                let why = PEER_LOST
                    .error(Side::Remote, "it answers, but hangs when it opens its RDMA devices")
                    .fix("read the driver's messages in its `dmesg`");
                if self.aborted.is_none() {
                    awaited.drain().for_each(|member| self.lose(member, why.clone()));
                }
            }
        }
    }

    /// Ends the tests that are overdue, and drops those of their hosts that hang.
    fn end_overdue_tests(&mut self, rail: &Rail, outcomes: &mut [Option<PairOutcome>]) {
        let mut suspects = HashSet::new();
        for (tunnel, (ends, index)) in std::mem::take(&mut self.running) {
            self.close(tunnel, ends);
            suspects.extend(ends);
            let why = PEER_LOST
                .error(Side::Both, format!("the test had not ended {} s after its time", SLACK.as_secs()));
            outcomes[index] = Some(PairOutcome { causes: vec![why.into()], ..PairOutcome::default() });
        }
        for &member in &suspects {
            self.send(member, Message::ListPorts { soft: rail.soft, needs: needs::of_agent(0), job: None });
        }
        self.await_ports(suspects);
    }
}

impl PairTester for AgentPool {
    fn is_present(&self, member: u32) -> bool {
        self.members[member as usize].is_present()
    }

    fn is_stopped(&self) -> bool {
        interrupt::requested() || self.aborted.is_some()
    }

    fn is_one_machine(&self) -> bool {
        self.one_machine
    }

    fn test(
        &mut self,
        rail: &Rail,
        pairs: &[[u32; 2]],
        purpose: Purpose,
        load: Load,
    ) -> (Vec<Option<PairOutcome>>, Duration) {
        for (index, &ends) in pairs.iter().enumerate() {
            let ([client, server], tunnel) = (ends, self.next_tunnel);
            if self.is_present(client) && self.is_present(server) && !self.is_stopped() {
                let picks = ends.map(|end| rail.picks[end as usize].clone().unwrap_or_default());
                let addresses = ends.map(|end| self.agents[end as usize].as_ref()?.address);
                // Pairs take different flows, so that between them they meet every path of a large fabric.
                let pair = client.wrapping_mul(97).wrapping_add(server);
                let first = load.flows.first.wrapping_add(pair.wrapping_mul(load.flows.count.into()));
                let load = Load { flows: FlowRange { first, ..load.flows }, ..load };
                // The server speaks first, so the client must know of the tunnel by then.
                self.send(
                    client,
                    Message::Test { tunnel, peer: server, task: Task { purpose, picks, load } },
                );
                self.send(server, Message::Answer { tunnel, peer: client, addresses });
                self.running.insert(tunnel, (ends, index));
                self.next_tunnel += 1;
            }
        }
        let (mut outcomes, mut ready) = (vec![None; pairs.len()], HashSet::new());
        let (mut started, mut waiting) = (Instant::now(), purpose == Purpose::Incast);
        while !self.running.is_empty() && !self.is_stopped() && started.elapsed() < SLACK + 4 * load.time {
            match self.step() {
                Some((_, Message::Ready { tunnel })) => drop(ready.insert(tunnel)),
                Some((from, Message::Done { tunnel, outcome })) => {
                    if let Some(&(ends, index)) =
                        self.running.get(&tunnel).filter(|(ends, _)| ends[0] == from)
                    {
                        let limits = [PROCESS_LIMIT.id, SERVER_LIMIT.id];
                        if let Some(cause) = outcome.causes.iter().find(|cause| limits.contains(&&*cause.id))
                        {
                            self.lose_to_limit(ends[usize::from(cause.side == Side::Remote)], &cause.summary);
                        }
                        outcomes[index] = ends.iter().all(|&end| self.is_present(end)).then_some(outcome);
                        self.running.remove(&tunnel);
                    }
                }
                _ => {}
            }
            if waiting
                && (started.elapsed() > SLACK / 2 || self.running.keys().all(|tunnel| ready.contains(tunnel)))
            {
                (started, waiting) = (Instant::now(), false);
                self.running.values().for_each(|(ends, _)| self.send(ends[0], Message::Go));
            }
        }
        let elapsed = started.elapsed();
        if !self.is_stopped() {
            self.end_overdue_tests(rail, &mut outcomes);
        }
        // Whatever aborted the run may have spoilt any figure of this round.
        if self.aborted.is_some() {
            outcomes.fill(None);
        }
        (outcomes, elapsed)
    }
}

impl Drop for AgentPool {
    fn drop(&mut self) {
        self.idle.iter().for_each(|rank| drop(rank.sender().send(&Message::Finish)));
        (0..self.agents.len() as u32).for_each(|member| self.send(member, Message::Finish));
        // Each agent hangs up on `Finish`, and its reader thread then waits for its ssh to exit.
        let deadline =
            Instant::now() + Duration::from_secs(if interrupt::requested() { 0 } else { 3 }) + 3 * TICK;
        while self.agents.iter().flatten().any(|agent| !agent.reader.is_finished())
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
