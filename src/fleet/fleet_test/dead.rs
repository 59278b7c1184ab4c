//! Takes dead hosts and dead rails out of the schedule, once that is proven.

use super::FleetTest;
use crate::fleet::culprits::{self, Scope, Suspect, Symptom};
use crate::fleet::message::Purpose;
use crate::fleet::rail_test::RailTest;
use crate::fleet::schedule;

/// The most rounds in which the hosts in doubt meet each other. Hosts that are cut off together pair up in
/// the first few.
const MOST_MEETINGS: usize = 4;
/// A rail on which no pair has worked in this many rounds gets no more.
const DEAD_RAIL_ROUNDS: usize = 8;

impl FleetTest<'_> {
    fn in_doubt(&self, rail: usize) -> Vec<u32> {
        let (test, members) = (&self.rails[rail], self.tester.members());
        let is_in_doubt = |&&host: &&u32| {
            test.watch.is_in_doubt(host, test.hosts.len())
                && !self.matrices[rail].dead.contains(&host)
                && members[host as usize].is_present()
        };
        let hosts = test.hosts.iter().filter(|_| test.budget > self.reserve());
        hosts.filter(is_in_doubt).copied().collect()
    }

    pub(super) fn drop_dead_hosts(&mut self) {
        if (0..self.rails.len()).all(|rail| self.in_doubt(rail).is_empty()) {
            return;
        }
        // Hosts that fail with the majority may work with each other, as those of one rack would.
        self.bridge(Symptom::Broken, MOST_MEETINGS, &|test, rail| {
            let has_doubts = !test.in_doubt(rail).is_empty();
            test.present(rail).into_iter().map(|is| is && has_doubts).collect()
        });
        let in_doubt: Vec<_> = (0..self.rails.len()).map(|rail| self.in_doubt(rail)).collect();
        for (rail, hosts) in in_doubt.iter().enumerate() {
            hosts.iter().for_each(|&host| self.repeat_good_pairs(rail, host));
        }
        self.prove(self.reserve(), &|rail, suspect| {
            broken_host(suspect).is_some_and(|host| in_doubt[rail].contains(&host))
        });
        for (rail, hosts) in in_doubt.into_iter().enumerate().filter(|(_, hosts)| !hosts.is_empty()) {
            let (present, matrix) = (self.present(rail), &mut self.matrices[rail]);
            // A host has met only the largest few groups, and may belong to another.
            let groups = culprits::groups(matrix, &present, Symptom::Broken);
            if groups.get(schedule::HUBS).is_none_or(|group| group.len() == 1) {
                let mut proven = culprits::find(matrix, &present);
                proven.retain(|suspect| suspect.is_proven(matrix));
                matrix.dead.extend(proven.iter().filter_map(broken_host).filter(|host| hosts.contains(host)));
            }
            for host in hosts.into_iter().filter(|host| !matrix.dead.contains(host)) {
                self.rails[rail].watch.acquit(host);
            }
        }
        self.write_journal();
    }

    /// A host that has worked in this run is dead if its first and its latest good pair now fail too.
    fn repeat_good_pairs(&mut self, rail: usize, host: u32) {
        let (reserve, present) = (self.reserve(), self.present(rail));
        let (test, trials) = (&mut self.rails[rail], &self.matrices[rail].trials);
        if !test.watch.has_worked(host) || test.budget < reserve + 2 {
            return;
        }
        let is_sound = |end: u32| end == host || present[end as usize] && !test.watch.is_failing(end);
        let mut good = (0..trials.len()).filter(|&index| {
            let ends = trials[index].ends;
            ends.contains(&host) && !trials[index].is_broken() && ends.into_iter().all(is_sound)
        });
        let Some(first) = good.next() else { return };
        for retest in [(good.next_back().unwrap_or(first), Purpose::Explain), (first, Purpose::Measure)] {
            self.rails[rail].budget -= 1;
            self.retest_each(&[(rail, retest)]);
            if !self.matrices[rail].trials[retest.0].is_broken() {
                return;
            }
        }
        self.matrices[rail].dead.insert(host);
    }

    /// Ends the schedule of each rail on which every pair of `done` rounds has failed, even alone.
    pub(super) fn drop_dead_rails(&mut self, done: usize) {
        for (rail, matrix) in self.rails.iter_mut().zip(&self.matrices).filter(|_| done >= DEAD_RAIL_ROUNDS) {
            let trials = &matrix.trials;
            if trials.iter().all(|trial| trial.is_broken()) && trials.iter().any(|trial| trial.alone > 0) {
                rail.rounds.truncate(done);
            }
        }
    }

    /// Tests the pairs that were passed over for a host that has turned out not to be dead. Returns whether
    /// there were any.
    pub(super) fn make_up_skipped_pairs(&mut self) -> bool {
        let mut has_tested = false;
        while !self.tester.is_stopped() {
            let pairs = self.of_each_rail(&mut |test, rail| {
                let (present, dead) = (test.present(rail), &test.matrices[rail].dead);
                let RailTest { skipped, out_of_turn, .. } = &mut test.rails[rail];
                let is_due = |end: &u32| present[*end as usize] && !dead.contains(end);
                skipped.retain(|pair| {
                    pair.iter().all(is_due) && !out_of_turn.contains(&schedule::sorted(*pair))
                });
                schedule::take_round(skipped)
            });
            if pairs.is_empty() {
                break;
            }
            self.progress.step("the pairs of hosts that had seemed dead");
            self.extra_round(&pairs);
            has_tested = true;
        }
        has_tested
    }
}

fn broken_host(suspect: &Suspect) -> Option<u32> {
    match (&suspect.scope, suspect.symptom) {
        (&Scope::Host(host), Symptom::Broken) => Some(host),
        _ => None,
    }
}
