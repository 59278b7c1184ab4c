//! The coordinator's links to its agents: starting tests, relaying their sessions, and noticing who is gone.

use super::message::{Load, Message, PairOutcome, Purpose, Task};
use super::rail_test::PairTester;
use super::rails::Rail;
use super::startup::JoinAttempt;
use super::{Member, MeshPlan};
use crate::diagnose::connect::lost;
use crate::diagnose::kinds::PEER_LOST;
use crate::interrupt;
use crate::model::{ControlError, Finding, Side};
use crate::name::Name;
use crate::peer::AgentConnection;
use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(100);
const CENSUS: Duration = Duration::from_secs(20);
/// For a test beyond its measuring: more than a run that stalls and the probes after it take.
const SLACK: Duration = Duration::from_secs(60);

type Event = (u32, Result<Message, ControlError>);

/// A link's two threads. Writing has its own, so that a host that stops reading holds nobody else up.
struct AgentThreads {
    outbox: Sender<Message>,
    reader: JoinHandle<()>,
}

impl AgentThreads {
    fn start(trunk: AgentConnection, member: u32, events: Sender<Event>) -> std::io::Result<Self> {
        let (outlet, (outbox, queue)) = (trunk.outlet(), mpsc::channel());
        // A link that cannot be written to ends for its reader too.
        let writer = std::thread::Builder::new()
            .spawn(move || queue.iter().try_for_each(|message| outlet.send(&message)))?;
        let reader = std::thread::Builder::new().spawn(move || {
            let end = loop {
                match trunk.poll(TICK) {
                    Ok(Some(message)) => drop(events.send((member, Ok(message)))),
                    Ok(None) if writer.is_finished() => break ControlError::Closed,
                    Ok(None) => {}
                    Err(error) => break error,
                }
            };
            let _ = events.send((member, Err(end)));
        })?;
        Ok(Self { outbox, reader })
    }
}

pub struct AgentPool {
    pub(super) members: Vec<Member>,
    addresses: Vec<Option<IpAddr>>,
    wires: Vec<Option<AgentThreads>>,
    /// Further ranks of hosts that have a member. They wait, since a launcher may end a job that loses one.
    spares: Vec<AgentConnection>,
    events: Receiver<Event>,
    one_machine: bool,
    tunnels: u64,
    /// The tests under way, by tunnel: the client, the server, and where the outcome goes.
    running: HashMap<u64, ([u32; 2], usize)>,
}

impl AgentPool {
    /// A host's first rank speaks for it, as its ranks would only compete for its ports. If there is
    /// only one host, each rank stands for a host, which is a way to try it out.
    pub(super) fn new(mut recruits: Vec<JoinAttempt>) -> Self {
        let machine =
            |recruit: &JoinAttempt| recruit.joined.as_ref().ok().map(|(_, join)| join.machine.clone());
        let one_machine = recruits.iter().filter_map(machine).collect::<HashSet<_>>().len() == 1;
        // If most ranks are missing, those on the one machine are rank 0's neighbours, and no try-out.
        let joins: Vec<_> =
            recruits.iter().filter_map(|recruit| Some(&recruit.joined.as_ref().ok()?.1)).collect();
        let cut_off = one_machine && joins.iter().any(|join| 2 * joins.len() <= join.size as usize);
        let mut seen = HashSet::new();
        let spares = recruits
            .extract_if(.., |recruit| !one_machine && machine(recruit).is_some_and(|id| !seen.insert(id)));
        let spares = spares.filter_map(|recruit| Some(recruit.joined.ok()?.0)).collect();
        let mut namesakes: HashMap<Name, usize> = HashMap::new();
        recruits.iter().for_each(|recruit| *namesakes.entry(recruit.name.clone()).or_default() += 1);

        let (report, events) = mpsc::channel();
        let (mut members, mut addresses, mut wires) = (Vec::new(), Vec::new(), Vec::new());
        for (index, JoinAttempt { name, joined }) in (0..).zip(recruits) {
            let join = joined.as_ref().ok().map(|(_, join)| join);
            let shared = join.filter(|_| namesakes[&name] > 1);
            let name = shared.map_or(name.clone(), |join| Name::new(&format!("{name}:{}", join.rank)));
            addresses.push(join.and_then(|join| join.address));
            let wire = joined.and_then(|(trunk, _)| {
                AgentThreads::start(trunk, index, report.clone()).map_err(|error| lost(&error.into()))
            });
            let joined = wire.is_ok() && (index == 0 || !cut_off);
            members.push(Member { name, joined, census: None, gone: wire.as_ref().err().cloned() });
            wires.push(wire.ok());
        }
        Self { members, addresses, wires, spares, events, one_machine, tunnels: 0, running: HashMap::new() }
    }

    fn send(&self, to: u32, message: Message) {
        if let Some(Some(wire)) = self.wires.get(to as usize) {
            let _ = wire.outbox.send(message);
        }
    }

    /// Its partners learn of it at once, so that the loss costs only the one time-out.
    fn lose(&mut self, member: u32, why: Finding) {
        self.members[member as usize].gone.get_or_insert(why);
        self.wires[member as usize] = None;
        for (&tunnel, &(ends, _)) in self.running.iter().filter(|(_, (ends, _))| ends.contains(&member)) {
            self.close(tunnel, ends);
        }
        self.running.retain(|_, (ends, _)| ends[0] != member);
    }

    fn close(&self, tunnel: u64, ends: [u32; 2]) {
        for end in ends {
            self.send(end, Message::Relay { tunnel, peer: end, hex: String::new() });
        }
    }

    /// Relays and notes losses, and gives any other message. Call it until what is awaited has come.
    fn step(&mut self) -> Option<(u32, Message)> {
        let (from, event) = self.events.recv_timeout(TICK).ok().filter(|(from, _)| self.is_present(*from))?;
        match event {
            Ok(Message::Relay { tunnel, peer, hex }) => {
                self.send(peer, Message::Relay { tunnel, peer: from, hex })
            }
            Ok(Message::Leaving) => {
                // A launcher that ends a job signals every rank, and ours may be a moment behind.
                std::thread::sleep(TICK);
                if !interrupt::requested() {
                    self.lose(from, lost(&ControlError::Closed).evidence("a signal stopped it"));
                }
            }
            Ok(message) => return Some((from, message)),
            Err(error) => self.lose(from, lost(&error)),
        }
        None
    }

    pub(super) fn take_census(&mut self, plan: &MeshPlan) {
        let everyone = 0..self.members.len() as u32;
        everyone
            .clone()
            .for_each(|member| self.send(member, Message::TakeCensus { soft: plan.rails.is_soft() }));
        self.await_census(everyone.collect());
    }

    /// A host whose driver hangs still has a heartbeat, but cannot list its ports.
    fn await_census(&mut self, mut awaited: HashSet<u32>) {
        let deadline = Instant::now() + CENSUS;
        while awaited.iter().any(|&member| self.is_present(member)) && !self.is_stopped() {
            if let Some((from, Message::HostPorts(census))) = self.step() {
                self.members[from as usize].census.get_or_insert(census);
                awaited.remove(&from);
            }
            for member in awaited.extract_if(|_| Instant::now() > deadline).collect::<Vec<_>>() {
                let why =
                    PEER_LOST.error(Side::Remote, "it answers, but hangs when it opens its RDMA devices");
                self.lose(member, why.fix("read the driver's messages in its `dmesg`"));
            }
        }
    }

    /// Ends the tests that are overdue, and drops those of their hosts that hang.
    fn give_up(&mut self, rail: &Rail, outcomes: &mut [Option<PairOutcome>]) {
        let mut suspects = HashSet::new();
        for (tunnel, (ends, place)) in std::mem::take(&mut self.running) {
            self.close(tunnel, ends);
            suspects.extend(ends);
            let why = PEER_LOST
                .error(Side::Both, format!("the test had not ended {} s after its time", SLACK.as_secs()));
            outcomes[place] = Some(PairOutcome { causes: vec![why.into()], ..PairOutcome::default() });
        }
        suspects.iter().for_each(|&member| self.send(member, Message::TakeCensus { soft: rail.soft }));
        self.await_census(suspects);
    }

    pub(super) fn dismiss(mut self) -> Vec<Member> {
        std::mem::take(&mut self.members)
    }
}

impl PairTester for AgentPool {
    fn is_present(&self, member: u32) -> bool {
        self.members[member as usize].gone.is_none()
    }

    fn is_stopped(&self) -> bool {
        interrupt::requested()
    }

    fn is_one_machine(&self) -> bool {
        self.one_machine
    }

    /// The time is that from `Go` to the last outcome.
    fn test(
        &mut self,
        rail: &Rail,
        pairs: &[[u32; 2]],
        purpose: Purpose,
        load: Load,
    ) -> (Vec<Option<PairOutcome>>, Duration) {
        for (place, &ends) in pairs.iter().enumerate() {
            let ([client, server], tunnel) = (ends, self.tunnels);
            if self.is_present(client) && self.is_present(server) && !self.is_stopped() {
                let picks = ends.map(|end| rail.picks[end as usize].clone().unwrap_or_default());
                // The server speaks first, so the client must know of the tunnel by then.
                self.send(
                    client,
                    Message::Test { tunnel, peer: server, task: Task { purpose, picks, load } },
                );
                self.send(
                    server,
                    Message::Answer {
                        tunnel,
                        peer: client,
                        addresses: ends.map(|end| self.addresses[end as usize]),
                    },
                );
                self.running.insert(tunnel, (ends, place));
                self.tunnels += 1;
            }
        }
        let (mut outcomes, mut ready) = (vec![None; pairs.len()], HashSet::new());
        let (mut started, mut waiting) = (Instant::now(), purpose == Purpose::Converge);
        while !self.running.is_empty() && !self.is_stopped() && started.elapsed() < SLACK + 4 * load.time {
            match self.step() {
                Some((_, Message::Ready { tunnel })) => drop(ready.insert(tunnel)),
                Some((from, Message::Done { tunnel, outcome })) => {
                    if let Some(&(ends, place)) =
                        self.running.get(&tunnel).filter(|(ends, _)| ends[0] == from)
                    {
                        outcomes[place] = self.is_present(ends[1]).then_some(outcome);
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
            self.give_up(rail, &mut outcomes);
        }
        (outcomes, elapsed)
    }
}

impl Drop for AgentPool {
    fn drop(&mut self) {
        self.spares.iter().for_each(|spare| drop(spare.outlet().send(&Message::Finish)));
        (0..self.wires.len() as u32).for_each(|member| self.send(member, Message::Finish));
        // Each agent hangs up, and its reader then sees ssh out.
        let deadline =
            Instant::now() + Duration::from_secs(if interrupt::requested() { 0 } else { 3 }) + 3 * TICK;
        while self.wires.iter().flatten().any(|wire| !wire.reader.is_finished()) && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::message::Join;

    #[test]
    fn the_ranks_beside_rank_0_are_one_host_when_nobody_else_reaches_it() {
        let hosts_joined = |size| {
            let recruit = |rank| {
                let (name, [trunk, _]) = (Name::new("n0"), AgentConnection::pair().unwrap());
                let join = Join {
                    rank,
                    size,
                    job: String::new(),
                    name: name.clone(),
                    machine: "m".into(),
                    address: None,
                };
                JoinAttempt { name, joined: Ok((trunk, join)) }
            };
            AgentPool::new((0..3).map(recruit).collect())
                .dismiss()
                .iter()
                .filter(|member| member.joined)
                .count()
        };
        assert_eq!([4, 6].map(hosts_joined), [3, 1]);
    }
}
