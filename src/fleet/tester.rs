//! What the schedule of `mesh` asks of whatever runs its tests.

use super::Member;
use super::message::{Load, PairOutcome, Purpose};
use super::rails::Rail;
use std::time::{Duration, Instant};

pub(super) struct Test<'a> {
    /// The rail, after its index.
    pub(super) rail: (usize, &'a Rail),
    /// The member indexes of the client and the server.
    pub(super) ends: [u32; 2],
    pub(super) purpose: Purpose,
    pub(super) load: Load,
    /// The path is in doubt, so the coordinator carries all of the control session.
    pub(super) relayed: bool,
}

/// Runs the tests of pairs. `AgentPool` does so on agents, and tests put a simulation in its place.
pub(super) trait PairTester {
    fn members(&self) -> &[Member];
    fn is_stopped(&self) -> bool;
    fn is_one_machine(&self) -> bool;
    /// How many tests at once the limits of every host allow.
    fn tests_for_each_host(&self) -> usize;
    fn now(&self) -> Instant;
    /// Runs the tests at the same time, and returns their outcomes and how long the load took. A test that
    /// loses a host has no outcome.
    fn test(&mut self, tests: &[Test<'_>]) -> (Vec<Option<PairOutcome>>, Duration);
}
