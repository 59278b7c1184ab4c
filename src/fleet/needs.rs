//! How many file descriptors and threads the coordinator and an agent of `mesh` need.

use crate::model::Resources;

/// For the report, the device and its driver, and whatever the C library opens.
const BASE: Resources = Resources { descriptors: 16, threads: 4 };
/// The socket of a rank or of a server.
const CONNECTION: Resources = Resources { descriptors: 1, threads: 0 };
/// A socket, and the ssh behind it.
const SSH_HOST: Resources = Resources { descriptors: 1, threads: 1 };
/// The standard error of an ssh that is logging in, and what starting it takes.
const LOGIN: Resources = Resources { descriptors: 1, threads: 1 };
/// A thread that resolves a server's name and connects.
const DIALLER: Resources = Resources { descriptors: 2, threads: 1 };
/// A test's device and queues, and those of its tunnel.
const TEST: Resources = Resources { descriptors: 24, threads: 5 };
/// On the receiver of an incast, a sender's session. Those on the soft device each open their own.
const SENDER: Resources = Resources { descriptors: 0, threads: 1 };
const SOFT_SENDER: Resources = Resources { descriptors: 5, threads: 2 };

/// The callers that rank 0 greets beyond the ranks that it still awaits, so that strangers keep nobody out.
pub(super) const SPARE_CALLERS: usize = 16;
/// How many senders of an incast set up at a time. Each lists the receiver's ports, which opens its devices.
pub(super) const SENDERS_SETTING_UP: usize = 16;

pub(super) fn of_agent(tests: usize) -> Resources {
    BASE.plus(tests, TEST)
}

/// How many tests an agent can run at once.
pub(super) fn tests_within(free: Resources) -> usize {
    let by_files = free.descriptors.saturating_sub(BASE.descriptors) / TEST.descriptors;
    by_files.min(free.threads.saturating_sub(BASE.threads) / TEST.threads).min(u16::MAX.into()) as usize
}

pub(super) fn of_receiver(senders: usize, soft: bool) -> Resources {
    of_agent(1).plus(senders, if soft { SOFT_SENDER } else { SENDER })
}

/// Rank 0 is an agent too.
pub(super) fn of_rank_0(ranks: usize) -> Resources {
    of_agent(1).plus(ranks + SPARE_CALLERS, CONNECTION)
}

pub(super) fn over_ssh(hosts: usize, logins_at_once: usize) -> Resources {
    BASE.plus(hosts, SSH_HOST).plus(logins_at_once, LOGIN)
}

pub(super) fn for_servers(hosts: usize, diallers: usize) -> Resources {
    BASE.plus(hosts, CONNECTION).plus(diallers, DIALLER)
}
