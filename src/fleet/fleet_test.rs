//! Decides which pairs `mesh` tests, and in which order.
//!
//! The rails go through their rounds together. A run of all pairs starts as a quick one, and stops to prove
//! its suspects each time that its rounds have doubled, so that one that ends early has its culprits.

use super::journal::JournalWriter;
use super::matrix::{IncastResult, RailResults, Thresholds};
use super::message::{Load, PairOutcome, Purpose};
use super::rail_test::{self, FEW_FLOWS, RailTest};
use super::rails::Rail;
use super::tester::{PairTester, Test};
use super::{MeshPlan, Progress, culprits, schedule};
use crate::diagnose::kinds::{HOST_MISSING, PASSES_ALONE};
use crate::job::FlowRange;
use crate::model::fleet::State;
use crate::model::{Finding, Side};
use crate::units::counted;
use culprits::Scope;
use std::time::Duration;

mod dead;
mod proof;

/// An incast runs this many times longer than a pair, since many senders take longer to settle.
const INCAST_TIME_FACTOR: u32 = 8;
/// The receiver starts its senders one after another, and all of them are to overlap.
const TIME_FOR_EACH_SENDER: Duration = Duration::from_millis(10);
/// About what a pair takes beyond its two measurements.
const PAIR_OVERHEAD: Duration = Duration::from_millis(200);
/// For a run that is longer than this, `--quick` is suggested.
const LONG_RUN: Duration = Duration::from_secs(120);

/// A pair on the rail with this index.
type RailPair = (usize, [u32; 2]);

struct FleetTest<'a> {
    tester: &'a mut dyn PairTester,
    plan: &'a MeshPlan,
    progress: &'a dyn Progress,
    journal: JournalWriter,
    rails: Vec<RailTest>,
    matrices: Vec<RailResults>,
    /// The rails take turns within each round.
    in_turn: bool,
    notes: Vec<Finding>,
}

/// Tests the rails, and returns their results and what there is to say about the schedule.
pub(super) fn run(
    tester: &mut dyn PairTester,
    rails: Vec<Rail>,
    plan: &MeshPlan,
    target: Option<u32>,
    progress: &dyn Progress,
) -> (Vec<RailResults>, Vec<Finding>) {
    let in_turn = rails.len() > tester.tests_for_each_host();
    let (rails, matrices) =
        rails.into_iter().map(|rail| rail_test::start(rail, tester.members(), plan)).unzip();
    let (journal, notes) = Default::default();
    let mut test = FleetTest { tester, plan, progress, journal, rails, matrices, in_turn, notes };
    test.rounds();
    test.judge(0);
    if test.make_up_skipped_pairs() {
        test.judge(0);
    }
    for rail in 0..test.rails.len() {
        test.matrices[rail].incast = target.and_then(|target| test.incast(rail, target));
    }
    (test.matrices, test.notes)
}

/// A time as people would say it, such as `12 min`.
fn roughly(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds @ ..120.0 => format!("{:.0} s", seconds.max(1.0)),
        seconds @ ..7200.0 => format!("{:.0} min", seconds / 60.0),
        seconds => format!("{:.1} h", seconds / 3600.0),
    }
}

impl FleetTest<'_> {
    fn present(&self, rail: usize) -> Vec<bool> {
        self.matrices[rail].present(self.tester.members())
    }

    /// The most pairs at once. Those on one machine would compete for its processors or its port.
    fn width(&self) -> usize {
        self.plan.parallel.unwrap_or(if self.tester.is_one_machine() { 1 } else { usize::MAX })
    }

    /// Splits pairs, which come rail by rail, into those that may run at the same time.
    fn batches<'p, T>(&self, pairs: &'p [(usize, T)]) -> Vec<&'p [(usize, T)]> {
        let turns = pairs.chunk_by(|a, b| a.0 == b.0 || !self.in_turn);
        turns.flat_map(|turn| turn.chunks(self.width())).collect()
    }

    fn round_count(&self) -> usize {
        self.rails.iter().map(|rail| rail.rounds.len()).max().unwrap_or(0)
    }

    /// How long a round of healthy pairs takes.
    fn round_time(&self) -> Duration {
        let pairs =
            self.rails.iter().enumerate().flat_map(|(index, rail)| vec![(index, ()); rail.hosts.len() / 2]);
        let batches = self.batches(&pairs.collect::<Vec<_>>()).len();
        (2 * self.plan.load.time + PAIR_OVERHEAD).saturating_mul(batches as u32)
    }

    fn announce(&self) {
        let (rounds, each) = (self.round_count(), self.round_time());
        let hosts = self.tester.members().iter().filter(|member| member.is_present()).count();
        let [all, quick] = [rounds, schedule::QUICK_ROUNDS].map(|count| each.saturating_mul(count as u32));
        let mut text = format!(
            "testing {} on {}{}: {}, which take about {} if all is well",
            counted(hosts, "host"),
            counted(self.rails.len(), "rail"),
            if self.in_turn { " in turn" } else { "" },
            counted(rounds, "round"),
            roughly(all)
        );
        if all > LONG_RUN && all > quick {
            text += &format!("; --quick finds bad hosts and splits in about {}", roughly(quick));
        }
        if rounds > 0 && !self.tester.is_stopped() {
            self.progress.announce(&text);
        }
    }

    fn rounds(&mut self) {
        self.announce();
        self.write_journal();
        let mut spent = Duration::ZERO;
        for index in 0.. {
            let count = self.round_count();
            if index >= count || self.tester.is_stopped() {
                break;
            }
            let each = if index == 0 { self.round_time() } else { spent / index as u32 };
            let left = roughly(each.saturating_mul((count - index) as u32));
            self.progress.step(&format!("round {} of {count}, about {left} left", index + 1));
            let (began, done) = (self.tester.now(), index + 1);
            let pairs =
                self.of_each_rail(&mut |test, rail| test.rails[rail].pairs(&test.matrices[rail], index));
            if index == 0 {
                self.first_round(&pairs)
            } else {
                self.round(&pairs)
            }
            spent += self.tester.now() - began;
            if done.is_power_of_two() {
                for (rail, matrix) in self.rails.iter_mut().zip(&mut self.matrices) {
                    rail.set_thresholds(matrix);
                    rail.widen_if_all_low(matrix);
                }
            }
            self.write_journal();
            if done < count {
                self.drop_dead_hosts();
            }
            if done.is_power_of_two() && done >= schedule::QUICK_ROUNDS && done + 1 < count {
                self.judge(self.reserve());
                self.drop_dead_rails(done);
            }
        }
    }

    /// The part of `--retests` that is kept for after the last round.
    fn reserve(&self) -> usize {
        self.plan.retests / 2
    }

    fn of_each_rail<T>(&mut self, of: &mut dyn FnMut(&mut Self, usize) -> Vec<T>) -> Vec<(usize, T)> {
        (0..self.rails.len())
            .flat_map(|rail| of(self, rail).into_iter().map(move |one| (rail, one)))
            .collect()
    }

    fn measure(&mut self, pairs: &[RailPair]) -> Vec<Option<PairOutcome>> {
        let test = |&(rail, ends): &RailPair| Test {
            rail: (rail, &self.matrices[rail].rail),
            ends,
            purpose: Purpose::Measure,
            load: self.rails[rail].load(&self.matrices[rail], ends),
            relayed: ends.iter().any(|&end| self.rails[rail].watch.expects_failure(end)),
        };
        self.tester.test(&pairs.iter().map(test).collect::<Vec<_>>()).0
    }

    fn record(&mut self, pairs: &[RailPair], outcomes: &[Option<PairOutcome>]) {
        for (&(rail, ends), outcome) in pairs.iter().zip(outcomes) {
            outcome
                .iter()
                .for_each(|outcome| self.rails[rail].record(&mut self.matrices[rail], ends, outcome));
        }
    }

    fn round(&mut self, pairs: &[RailPair]) {
        for (index, batch) in self.batches(pairs).into_iter().enumerate() {
            if index > 0 {
                self.write_journal();
            }
            let outcomes = self.measure(batch);
            self.record(batch, &outcomes);
        }
    }

    /// Tests pairs ahead of their rounds.
    fn extra_round(&mut self, pairs: &[RailPair]) {
        for &(rail, pair) in pairs {
            self.rails[rail].out_of_turn.insert(schedule::sorted(pair));
        }
        self.round(pairs);
        self.write_journal();
    }

    /// The first round also shows whether rails slow each other, as the ports of one card do. If many pairs
    /// of a rail fall short, they are measured again without the other rails.
    fn first_round(&mut self, pairs: &[RailPair]) {
        if self.rails.len() < 2 || self.batches(pairs).len() > 1 {
            return self.round(pairs);
        }
        let (outcomes, minimum) = (self.measure(pairs), Thresholds::only_minimum(self.plan.load.min_gbps));
        let falls_short = |outcome: &Option<PairOutcome>| {
            outcome.iter().flat_map(|outcome| outcome.results).any(|result| {
                result.state == State::Failed || result.figure().and(minimum.absolute(&result)).is_some()
            })
        };
        let short: Vec<_> =
            pairs.iter().zip(&outcomes).filter(|(_, it)| falls_short(it)).map(|(pair, _)| *pair).collect();
        let worst = short.chunk_by(|a, b| a.0 == b.0).max_by_key(|pairs| pairs.len()).unwrap_or_default();
        // Wrong data counts the first time, so a round that has shown any is never repeated.
        let has_hard_error = outcomes.iter().flatten().any(PairOutcome::has_hard_error);
        if 10 * worst.len() * self.rails.len() < pairs.len() || has_hard_error {
            return self.record(pairs, &outcomes);
        }
        let alone = self.measure(worst);
        let recovered = alone.iter().filter(|outcome| outcome.is_some() && !falls_short(outcome)).count();
        if 2 * recovered <= worst.len() || alone.iter().flatten().any(PairOutcome::has_hard_error) {
            let mut outcomes = outcomes;
            let again = worst.iter().zip(alone).filter_map(|(pair, outcome)| Some((pair, outcome?)));
            for (pair, outcome) in again.filter(|(_, outcome)| outcome.has_hard_error()) {
                let place = pairs.iter().position(|other| other == pair);
                place.into_iter().for_each(|place| outcomes[place] = Some(outcome.clone()));
            }
            return self.record(pairs, &outcomes);
        }
        let summary = format!(
            "{} on rail {} fell short beside the other rails, and passed without them, so the rails \
             took turns",
            counted(recovered, "pair"),
            self.matrices[worst[0].0].rail.name
        );
        let fix = "none needed if the ports share a card or a PCIe switch by design; `rdmakit check HOST \
                   --ssh` shows what they carry together";
        self.notes.push(PASSES_ALONE.note(Side::Path, summary).fix(fix));
        self.in_turn = true;
        self.announce();
        self.round(pairs);
    }

    fn write_journal(&mut self) {
        let retested: Vec<_> = self.rails.iter_mut().map(|rail| std::mem::take(&mut rail.retested)).collect();
        // A run that is stopping writes its report next.
        if self.progress.keeps_journal() && !self.tester.is_stopped() {
            self.journal.update(self.tester, &self.matrices, &retested, self.plan, self.progress);
        }
    }

    /// Has all sound hosts send to `target` at once. Suspects are left out, as they would pass for victims of
    /// the load.
    fn incast(&mut self, rail: usize, target: u32) -> Option<IncastResult> {
        let (matrix, present) = (&self.matrices[rail], self.present(rail));
        let mut senders: Vec<_> = (0..).zip(&present).filter_map(|(host, &is)| is.then_some(host)).collect();
        for suspect in culprits::find(matrix, &present) {
            senders.retain(|sender| match &suspect.scope {
                Scope::Host(host) => sender != host,
                Scope::Pair(pair) => {
                    !pair.contains(&target) || pair.iter().all(|end| end != sender || *end == target)
                }
                Scope::Groups(groups) => {
                    groups.iter().all(|group| group.contains(sender) == group.contains(&target))
                }
                Scope::Everyone => false,
            });
        }
        senders.remove(senders.iter().position(|&sender| sender == target)?);
        self.progress.step(&format!("rail {}: many senders to one", matrix.rail.name));
        // Where some flows are dead, each sender first finds a good one.
        let count = if matrix.flow_faults.is_empty() { 0 } else { FEW_FLOWS / 2 };
        let flows = FlowRange { count, ..self.plan.load.flows };
        let time =
            (self.plan.load.time * INCAST_TIME_FACTOR).max(TIME_FOR_EACH_SENDER * senders.len() as u32);
        let load = Load { time, flows, ..self.plan.load };
        let test = |&sender: &u32| Test {
            rail: (rail, &matrix.rail),
            ends: [sender, target],
            purpose: Purpose::Incast,
            load,
            relayed: true,
        };
        let (outcomes, elapsed) = self.tester.test(&senders.iter().map(test).collect::<Vec<_>>());
        let is_left_out = |(sender, outcome): &(&u32, &Option<PairOutcome>)| {
            outcome.is_none()
                && [**sender, target].iter().all(|&end| self.tester.members()[end as usize].is_present())
        };
        let left_out = senders.iter().zip(&outcomes).filter(is_left_out).count();
        if left_out > 0 && !self.tester.is_stopped() {
            let summary = format!(
                "{left_out} of {} senders on rail {} had not set up in time, and were left out of the load",
                senders.len(),
                matrix.rail.name
            );
            self.notes.push(HOST_MISSING.warning(Side::Remote, summary).fix("run it again with fewer hosts"));
        }
        let senders: Vec<_> = senders
            .into_iter()
            .zip(outcomes)
            .filter_map(|(sender, outcome)| Some((sender, outcome?)))
            .collect();
        (!senders.is_empty() && !self.tester.is_stopped()).then_some(IncastResult {
            target,
            senders,
            elapsed,
        })
    }
}
