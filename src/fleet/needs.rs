//! How many file descriptors and threads the coordinator and an agent of `mesh` need.

use crate::model::Resources;

/// For the report, the device and its driver, and whatever the C library opens.
const BASE: Resources = Resources { descriptors: 16, threads: 4 };
/// A rank's socket twice and a pipe to stop its reader; the connection's thread, and two in the pool.
const RANK: Resources = Resources { descriptors: 4, threads: 3 };
/// As for a rank, and ssh with its standard error and the thread that reads it.
const SSH_HOST: Resources = Resources { descriptors: 5, threads: 5 };
/// The pipes of an ssh that is being started, and the thread that starts it.
const LOGIN: Resources = Resources { descriptors: 4, threads: 1 };
/// A tunnel, the control session in it, and the test's own queues.
const PARTNER: Resources = Resources { descriptors: 12, threads: 4 };

pub(super) fn of_agent(partners: usize) -> Resources {
    BASE.plus(partners, PARTNER)
}

/// Rank 0 is an agent too, and holds both ends of its own connection.
pub(super) fn of_rank_0(ranks: usize) -> Resources {
    of_agent(1).plus(ranks + 1, RANK)
}

pub(super) fn over_ssh(hosts: usize, logins_at_once: usize) -> Resources {
    BASE.plus(hosts, SSH_HOST).plus(logins_at_once, LOGIN)
}
