//! The coordinator's side of its agents: sending them messages, relaying for their tunnels, and noticing
//! which hosts are lost. All input, output and time come through a [`Network`].

use super::members::{Hosts, JoinedHost};
use super::network::Network;
use super::self_check::{self, AFTERMATH, QUIET};
use super::wire::{self, Capacity, FINISH, FromAgent, Limit, ToAgent};
use super::{Member, Progress, folded, needs};
use crate::diagnose::connect::{lost, over_limit};
use crate::diagnose::kinds::{PEER_LOST, PROCESS_LIMIT, SERVER_LIMIT};
use crate::interrupt;
use crate::model::library::JobEnvironment;
use crate::model::{ControlError, Finding, HandshakeError, Side};
use crate::peer::{LinkEvent, LinkId};
use std::collections::HashSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

mod batch;
#[cfg(test)]
mod tests;

const MOST_SETTINGS_FINDINGS: usize = 16;
const TICK: Duration = Duration::from_millis(100);
/// How long an agent may take to list its ports.
const PORT_LISTING: Duration = Duration::from_secs(20);

/// The coordinator's end of one agent.
struct AgentHandle {
    link: LinkId,
    address: Option<IpAddr>,
    /// Whether the agent's heartbeats show that the coordinator's network works.
    remote: bool,
    capacity: Capacity,
    /// The messages for the agent's next frame.
    outbox: Vec<u8>,
    /// When the connection was last seen quiet, or ended without a reason.
    interrupted: Option<Instant>,
    /// When the agent said that a signal has stopped it.
    leaving: Option<Instant>,
}

pub(super) struct AgentPool<'a> {
    pub(super) members: Vec<Member>,
    /// Why the run cannot go on, if that is no host's fault.
    pub(super) aborted: Option<Finding>,
    /// What there is to say about who joined.
    pub(super) warnings: Vec<Finding>,
    network: &'a dyn Network,
    progress: &'a dyn Progress,
    /// By member index. A host that never joined has none.
    agents: Vec<Option<AgentHandle>>,
    member_of_link: Vec<Option<u32>>,
    /// The members whose outboxes are to be sent before the next wait.
    due: Vec<u32>,
    one_machine: bool,
    checked: Instant,
    batch: batch::Batch,
    /// For each rail and member, the port as JSON, which is much the longest part of an order.
    ports: Vec<Vec<Vec<u8>>>,
}

impl<'a> AgentPool<'a> {
    /// `started` was before the first host joined.
    pub(super) fn new(
        hosts: Hosts,
        network: &'a dyn Network,
        progress: &'a dyn Progress,
        started: Instant,
    ) -> Self {
        let (mut members, mut agents, mut member_of_link) = (Vec::new(), Vec::new(), Vec::new());
        for (index, (member, joined)) in (0..).zip(hosts.members) {
            agents.push(joined.map(|JoinedHost { link, address, remote }| {
                member_of_link.resize(member_of_link.len().max(link + 1), None);
                member_of_link[link] = Some(index);
                let (capacity, outbox) = (Capacity { cores: 1, tests: 1 }, Vec::new());
                AgentHandle { link, address, remote, capacity, outbox, interrupted: None, leaving: None }
            }));
            members.push(member);
        }
        let mut failures = members.iter().flat_map(|member| &member.gone);
        let our_limit = failures.clone().find(|why| *why.kind == PROCESS_LIMIT && why.side == Side::Local);
        // A stall makes logins time out, which cannot be told from real faults.
        let stalled = || failures.next().and(self_check::stalled_around(network, started));
        Self {
            aborted: our_limit.cloned().or_else(stalled),
            members,
            warnings: hosts.warnings,
            network,
            progress,
            agents,
            member_of_link,
            due: Vec::new(),
            one_machine: hosts.one_machine,
            checked: started,
            batch: Default::default(),
            ports: Vec::new(),
        }
    }

    fn is_present(&self, member: u32) -> bool {
        self.members[member as usize].is_present()
    }

    fn is_stopped(&self) -> bool {
        interrupt::requested() || self.aborted.is_some()
    }

    /// Adds a message to the agent's next frame, whenever that goes.
    fn send_later(&mut self, to: u32, message: &ToAgent, body: &[u8]) {
        let is_present = self.is_present(to);
        if let Some(agent) = self.agents[to as usize].as_mut().filter(|_| is_present) {
            wire::append(&mut agent.outbox, message, body);
        }
    }

    fn send(&mut self, to: u32, message: &ToAgent, body: &[u8]) {
        self.send_later(to, message, body);
        self.due.push(to);
    }

    /// Drops a host from the run. Its partners are told at once, so that they need not time out too.
    fn lose(&mut self, member: u32, why: Finding) {
        self.members[member as usize].gone.get_or_insert(why);
        if let Some(agent) = &mut self.agents[member as usize] {
            agent.outbox.clear();
            self.network.send(agent.link, FINISH);
        }
        self.end_tests_of(member);
    }

    /// A host's connection ended unannounced. That aborts the run if the cause may lie with the coordinator.
    fn connection_ended(&mut self, member: u32, error: &ControlError) {
        let now = self.network.now();
        let is_recent = |agent: &AgentHandle| agent.interrupted.is_some_and(|time| now < time + AFTERMATH);
        let Some(agent) = self.agents[member as usize].as_mut().filter(|agent| agent.leaving.is_none())
        else {
            return;
        };
        let went_quiet = is_recent(agent) || matches!(error, ControlError::Silent);
        agent.interrupted = Some(now);
        self.network.close(agent.link);
        self.lose(member, lost(error));
        let agents = (0..).zip(&self.agents).filter_map(|(index, agent)| Some((index, agent.as_ref()?)));
        let (quiet, heard): (Vec<_>, Vec<_>) = agents
            .filter(|&(index, agent)| agent.remote && (self.is_present(index) || is_recent(agent)))
            .partition(|(_, agent)| is_recent(agent));
        let quiet: Vec<u32> = quiet.into_iter().map(|(index, _)| index).collect();
        // One host that hangs up, or falls silent with no network in between, has itself shown the fault.
        let ambiguous = quiet.len() > 1 || quiet == [member] && went_quiet && !self.one_machine;
        let cut_off = (ambiguous && self_check::is_cut_off(quiet.len(), quiet.len() + heard.len()))
            .then(|| self_check::cut_off(&folded(&self.members, quiet.iter().copied())));
        let stalled = self_check::stalled_around(self.network, now);
        if let Some(why) = stalled.or(cut_off).filter(|_| !interrupt::requested()) {
            quiet.into_iter().chain([member]).for_each(|index| self.members[index as usize].gone = None);
            self.aborted = Some(why);
        }
    }

    /// A host that is at a limit leaves the run, and the rest go on without it.
    fn lose_to_limit(&mut self, member: u32, limit: &Limit) {
        let why = match limit {
            Limit::Process(what) => over_limit(Side::Remote, what),
            Limit::Server(what) => {
                SERVER_LIMIT.error(Side::Remote, what).fix("raise that limit and start `serve` again")
            }
        };
        self.lose(member, why);
    }

    /// Waits a moment after a host was lost. If the coordinator is the cause, the other hosts follow, and
    /// with no pair left to test nothing else would notice.
    pub(super) fn await_further_losses(&mut self) {
        let lost = self.agents.iter().zip(&self.members).filter(|(_, member)| member.gone.is_some());
        let lost = lost.filter_map(|(agent, _)| agent.as_ref());
        let Some(latest) = lost.filter_map(|agent| agent.interrupted.max(agent.leaving)).max() else {
            return;
        };
        while self.network.now() < latest + QUIET && !self.is_stopped() {
            self.step();
        }
    }

    /// Returns whether a signal has ended the whole job. A launcher takes seconds to signal thousands of
    /// ranks, and those that got it before the coordinator are then not lost.
    pub(super) fn excuse_signalled_hosts(&mut self) -> bool {
        let now = self.network.now();
        let has_just_left = |agent: &AgentHandle| agent.leaving.is_some_and(|left| now < left + AFTERMATH);
        let signalled = || self.agents.iter().map(|agent| agent.as_ref().is_some_and(has_just_left));
        let (count, joined) = (signalled().filter(|&is| is).count(), self.agents.iter().flatten().count());
        let is_whole_job = interrupt::requested() || count >= 3 && 2 * count > joined;
        for (member, _) in self.members.iter_mut().zip(signalled()).filter(|&(_, is)| is && is_whole_job) {
            member.gone = None;
        }
        is_whole_job
    }

    fn check_agents(&mut self, now: Instant) {
        self.checked = now;
        self.progress.tick();
        let member_of = |link: LinkId| *self.member_of_link.get(link)?;
        for member in self.network.quiet_links(QUIET).into_iter().filter_map(member_of) {
            self.agents[member as usize].iter_mut().for_each(|agent| agent.interrupted = Some(now));
        }
        for member in 0..self.agents.len() as u32 {
            // A launcher that ends a job signals every rank, and this one may get the signal a moment later.
            let left = self.agents[member as usize].as_ref().and_then(|agent| agent.leaving);
            if left.is_some_and(|left| now >= left + TICK) && self.is_present(member) && !self.is_stopped() {
                self.lose(member, lost(&ControlError::Closed).evidence("a signal stopped it"));
            }
        }
    }

    /// Sends what is due, and waits a moment for events. Relaying and lost hosts are dealt with here, and any
    /// other message is returned with its sender.
    fn step(&mut self) -> Vec<(u32, FromAgent)> {
        for member in self.due.drain(..) {
            if let Some(agent) = self.agents[member as usize].as_mut().filter(|to| !to.outbox.is_empty()) {
                self.network.send(agent.link, &agent.outbox);
                agent.outbox.clear();
            }
        }
        let (events, mut others) = (self.network.wait(TICK), Vec::new());
        let now = self.network.now();
        if now >= self.checked + TICK {
            self.check_agents(now);
        }
        for (link, event) in events {
            let Some(&Some(from)) = self.member_of_link.get(link) else { continue };
            let handled = match event {
                _ if !self.is_present(from) || self.aborted.is_some() => Ok(()),
                // A signal to the process group ends every ssh too.
                LinkEvent::Ended(_) if interrupt::requested() => Ok(()),
                LinkEvent::Opened => Ok(()),
                LinkEvent::Message(frame) => wire::messages(&frame).try_for_each(|message| {
                    let (message, body) = message?;
                    others.extend(self.handle(from, message, body).map(|other| (from, other)));
                    Ok(())
                }),
                LinkEvent::Ended(why) => Err(control_error(why)),
            };
            handled.unwrap_or_else(|error| self.connection_ended(from, &error));
        }
        others
    }

    fn handle(&mut self, from: u32, message: FromAgent, body: &[u8]) -> Option<FromAgent> {
        match message {
            FromAgent::Relay(tunnel, part) => {
                let to = self.batch.other_end(tunnel, from)?;
                self.send(to, &ToAgent::Relay(tunnel, part), body);
            }
            FromAgent::Leaving => self.agents[from as usize].as_mut()?.leaving = Some(self.network.now()),
            FromAgent::OverLimit(limit) => self.lose_to_limit(from, &limit),
            other => return Some(other),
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
        let count = self.members.len();
        let needs = |member| match incast_target == Some(member) {
            true => needs::of_receiver(count - 1, soft),
            false => needs::of_agent(1),
        };
        let request = |member| ToAgent::ListPorts { soft, needs: needs(member), job: job.cloned() };
        self.ask_for_ports((0..count as u32).collect(), &request);
    }

    /// A host whose driver hangs still has a heartbeat, but cannot list its ports.
    fn ask_for_ports(&mut self, mut awaited: HashSet<u32>, request: &dyn Fn(u32) -> ToAgent) {
        for &member in &awaited {
            self.send(member, &request(member), &[]);
        }
        let deadline = self.network.now() + PORT_LISTING;
        while awaited.iter().any(|&member| self.is_present(member)) && !self.is_stopped() {
            for (from, message) in self.step() {
                if let FromAgent::SettingsFindings(mut found) = message {
                    found.truncate(MOST_SETTINGS_FINDINGS);
                    self.members[from as usize].settings_findings = found;
                    continue;
                }
                let FromAgent::HostPorts(ports, capacity) = message else { continue };
                if self.members[from as usize].host_ports.is_none() {
                    self.members[from as usize].host_ports = Some(ports);
                    self.agents[from as usize].iter_mut().for_each(|agent| agent.capacity = capacity);
                }
                awaited.remove(&from);
            }
            if self.network.now() > deadline && !self.is_stopped() {
                self.aborted = self_check::stalled_around(self.network, self.network.now());
                let why = PEER_LOST
                    .error(Side::Remote, "it answers, but hangs when it opens its RDMA devices")
                    .fix("read the driver's messages in its `dmesg`");
                if self.aborted.is_none() {
                    awaited.drain().for_each(|member| self.lose(member, why.clone()));
                }
            }
        }
    }
}

/// Why a link ended that had finished its handshake.
pub(super) fn control_error(why: HandshakeError) -> ControlError {
    match why {
        HandshakeError::Control(error) => error,
        other => ControlError::Protocol(other.to_string()),
    }
}
