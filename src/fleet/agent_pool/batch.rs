//! Runs a batch of pair tests on the agents. A client gets all of its orders in one frame, and a healthy pair
//! then costs three messages each way: an order, an offer and its answer, and a result.

use super::AgentPool;
use crate::diagnose::kinds::{PEER_LOST, PROCESS_LIMIT, SERVER_LIMIT};
use crate::fleet::message::{Load, PairOutcome, Purpose, Task};
use crate::fleet::tester::{PairTester, Test};
use crate::fleet::wire::{FromAgent, Limit, ToAgent};
use crate::fleet::{Member, needs};
use crate::job::FlowRange;
use crate::model::Side;
use std::collections::HashSet;
use std::time::{Duration, Instant};

/// How long a test may take beyond its measuring time. It covers a run that stalls and the probes after it.
const SLACK: Duration = Duration::from_secs(60);

/// The tests of the latest batch, whose tunnels are numbered in order from `first`.
#[derive(Default)]
pub(super) struct Batch {
    first: u64,
    /// The client and the server of each test that has been ordered, until it is over.
    ends: Vec<Option<[u32; 2]>>,
    running: usize,
}

impl Batch {
    fn find(&self, tunnel: u64) -> Option<(usize, [u32; 2])> {
        let index = usize::try_from(tunnel.checked_sub(self.first)?).ok()?;
        Some((index, (*self.ends.get(index)?)?))
    }

    pub(super) fn other_end(&self, tunnel: u64, from: u32) -> Option<u32> {
        let (_, ends) = self.find(tunnel)?;
        Some(ends[1 - ends.iter().position(|&end| end == from)?])
    }

    fn running(&self) -> impl Iterator<Item = (usize, [u32; 2])> {
        self.ends.iter().enumerate().filter_map(|(index, ends)| Some((index, (*ends)?)))
    }
}

impl AgentPool<'_> {
    /// Orders the next test of the batch. `tests_of` has how many each member is in.
    fn order(&mut self, test: &Test<'_>, tests_of: &[usize]) {
        let (tunnel, [client, server]) = (self.batch.first + self.batch.ends.len() as u64, test.ends);
        let can_run = self.is_present(client) && self.is_present(server) && !self.is_stopped();
        self.batch.ends.push(can_run.then_some(test.ends));
        if !can_run {
            return;
        }
        self.batch.running += 1;
        let (rail_index, rail) = test.rail;
        let agents = test.ends.map(|end| self.agents[end as usize].as_ref());
        let lacks_cores = |end: usize| {
            agents[end].is_some_and(|agent| tests_of[test.ends[end] as usize] > agent.capacity.cores)
        };
        // Pairs take different flows, so that between them they meet every path of a large fabric.
        let (pair, flows) = (client.wrapping_mul(97).wrapping_add(server), test.load.flows);
        let first = flows.first.wrapping_add(pair.wrapping_mul(flows.count.into()));
        let task = Task {
            purpose: test.purpose,
            picks: test.ends.map(|end| rail.picks[end as usize].clone().unwrap_or_default()),
            load: Load {
                flows: FlowRange { first, ..flows },
                events: lacks_cores(0) || lacks_cores(1),
                ..test.load
            },
        };
        let order = ToAgent::Test { tunnel, task, addresses: agents.map(|agent| agent?.address) };
        let mut ports = std::mem::take(&mut self.ports);
        ports.resize(ports.len().max(rail_index + 1), Vec::new());
        if ports[rail_index].is_empty() {
            let json = |member| serde_json::to_vec(rail.port(&self.members, member)?).ok();
            ports[rail_index].extend((0..self.members.len()).map(|member| json(member).unwrap_or_default()));
        }
        self.send(client, &order, if test.relayed { &[] } else { &ports[rail_index][server as usize] });
        self.ports = ports;
    }

    /// Ends a test. If it `is_done`, nothing waits for its tunnel to close, and that needs no frame of its
    /// own.
    fn end_test(&mut self, index: usize, is_done: bool) {
        let Some(ends) = self.batch.ends[index].take() else { return };
        self.batch.running -= 1;
        for end in ends {
            self.send_later(end, &ToAgent::Close(self.batch.first + index as u64), &[]);
            self.due.extend((!is_done).then_some(end));
        }
    }

    pub(super) fn end_tests_of(&mut self, member: u32) {
        let theirs: Vec<_> = self.batch.running().filter(|(_, ends)| ends.contains(&member)).collect();
        theirs.into_iter().for_each(|(index, _)| self.end_test(index, false));
    }

    /// The index of the test that `from` has reported on, and its outcome unless a limit spoilt it.
    fn done(&mut self, from: u32, tunnel: u64, outcome: PairOutcome) -> Option<(usize, PairOutcome)> {
        let (index, ends) = self.batch.find(tunnel).filter(|(_, ends)| ends[0] == from)?;
        self.end_test(index, true);
        let limits = [PROCESS_LIMIT.id, SERVER_LIMIT.id];
        let Some(cause) = outcome.causes.iter().find(|cause| limits.contains(&&*cause.id)) else {
            return Some((index, outcome));
        };
        let limit = if cause.id == SERVER_LIMIT.id { Limit::Server } else { Limit::Process };
        self.lose_to_limit(ends[usize::from(cause.side == Side::Remote)], &limit(cause.summary.clone()));
        None
    }

    /// Ends the tests that are overdue, and drops those of their hosts that hang.
    fn end_overdue_tests(&mut self, soft: bool, outcomes: &mut [Option<PairOutcome>]) {
        let mut suspects = HashSet::new();
        for (index, ends) in self.batch.running().collect::<Vec<_>>() {
            self.end_test(index, false);
            suspects.extend(ends);
            let why = PEER_LOST
                .error(Side::Both, format!("the test had not ended {} s after its time", SLACK.as_secs()));
            outcomes[index] = Some(PairOutcome { causes: vec![why.into()], ..PairOutcome::default() });
        }
        self.ask_for_ports(suspects, &|_| ToAgent::ListPorts { soft, needs: needs::of_agent(0), job: None });
    }
}

impl PairTester for AgentPool<'_> {
    fn members(&self) -> &[Member] {
        &self.members
    }

    fn is_stopped(&self) -> bool {
        AgentPool::is_stopped(self)
    }

    fn is_one_machine(&self) -> bool {
        self.one_machine
    }

    fn tests_for_each_host(&self) -> usize {
        let present = self.agents.iter().zip(&self.members).filter(|(_, member)| member.is_present());
        present.filter_map(|(agent, _)| Some(agent.as_ref()?.capacity.tests)).min().unwrap_or(1)
    }

    fn now(&self) -> Instant {
        self.network.now()
    }

    fn test(&mut self, tests: &[Test<'_>]) -> (Vec<Option<PairOutcome>>, Duration) {
        let Some(first) = tests.first() else { return Default::default() };
        self.batch = Batch { first: self.batch.first + self.batch.ends.len() as u64, ..Batch::default() };
        let mut tests_of = vec![0; self.members.len()];
        tests.iter().flat_map(|test| test.ends).for_each(|end| tests_of[end as usize] += 1);
        let (mut outcomes, mut unordered) = (vec![None; tests.len()], tests.iter());
        let (mut started, mut waiting) = (self.now(), first.purpose == Purpose::Incast);
        let (mut ready, longest) =
            (HashSet::new(), tests.iter().map(|test| test.load.time).max().unwrap_or_default());
        loop {
            let setting_up =
                |batch: &Batch| batch.running().filter(|(index, _)| !ready.contains(index)).count();
            while (!waiting || setting_up(&self.batch) < needs::SENDERS_SETTING_UP)
                && let Some(test) = unordered.next()
            {
                self.order(test, &tests_of);
            }
            if waiting && (setting_up(&self.batch) == 0 || self.now() > started + SLACK) {
                (started, waiting, unordered) = (self.now(), false, [].iter());
                let senders: Vec<_> = self.batch.running().map(|(_, [sender, _])| sender).collect();
                senders.into_iter().for_each(|sender| self.send(sender, &ToAgent::Go, &[]));
            }
            let is_overdue = self.now() > started + SLACK + 4 * longest;
            if self.batch.running == 0 || self.is_stopped() || is_overdue {
                break;
            }
            for (from, message) in self.step() {
                match message {
                    FromAgent::Ready(tunnel) => ready.extend(self.batch.find(tunnel).map(|(index, _)| index)),
                    FromAgent::Done(tunnel, outcome) => {
                        let Some((index, outcome)) = self.done(from, tunnel, *outcome) else { continue };
                        outcomes[index] = Some(outcome);
                    }
                    _ => {}
                }
            }
        }
        let elapsed = self.now() - started;
        if !self.is_stopped() {
            self.end_overdue_tests(first.rail.1.soft, &mut outcomes);
        }
        let is_leaving =
            |&end: &u32| self.agents[end as usize].as_ref().is_some_and(|it| it.leaving.is_some());
        for (test, outcome) in tests.iter().zip(&mut outcomes) {
            // Whatever aborted the run may have spoilt any figure of this batch.
            let is_in_doubt = self.aborted.is_some() || test.ends.iter().any(is_leaving);
            outcome.take_if(|outcome| is_in_doubt && !outcome.has_hard_error());
        }
        (outcomes, elapsed)
    }
}
