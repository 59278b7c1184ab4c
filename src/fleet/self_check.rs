//! The coordinator's check on itself before it blames a host that it has lost.
//!
//! Agents give up on a coordinator that is frozen or cut off, and from its side that looks as if they had
//! died. Losing a host counts against that host only if the coordinator ran, and heard the others, meanwhile.

use super::network::Network;
use crate::diagnose::kinds::COORDINATOR_LOST;
use crate::model::{Finding, Side, Subject};
use std::time::{Duration, Instant};

/// A connection without a heartbeat for this long is interrupted, though not yet lost.
pub(super) const QUIET: Duration = Duration::from_millis(1500);
/// A connection that ends this soon after a stall or an outage may have ended because of it.
pub(super) const AFTERMATH: Duration = Duration::from_secs(10);

/// The coordinator's finding against itself, if a stall ended less than [`AFTERMATH`] before `time`.
pub(super) fn stalled_around(network: &dyn Network, time: Instant) -> Option<Finding> {
    let (_, length) = network.last_stall().filter(|&(ended, _)| ended + AFTERMATH > time)?;
    Some(coordinator_lost(
        &format!("did not run for {:.0} s, so hosts gave up on it", length.as_secs_f64()),
        "run it again, and do not suspend it; if nobody did, look for swapping or a paused virtual machine \
         there",
    ))
}

/// Whether `quiet` hosts going quiet at once, out of the `remote` ones on other machines, points at the
/// coordinator's own network. Two hosts can fail together by chance.
pub(super) fn is_cut_off(quiet: usize, remote: usize) -> bool {
    quiet == remote || quiet >= 3 && 2 * quiet > remote
}

pub(super) fn cut_off(quiet_hosts: &str) -> Finding {
    coordinator_lost(
        &format!("lost contact with {quiet_hosts} at one time, which does not show which side failed"),
        "look at that machine's own link and its switch (`ip link`, `dmesg`), then run it again; if the \
         same hosts are lost from another coordinator, look at what they share",
    )
}

fn coordinator_lost(what_happened: &str, fix: &str) -> Finding {
    let host = crate::host::name();
    COORDINATOR_LOST
        .error(Side::Local, format!("the coordinator on {host} {what_happened}; no host is blamed for that"))
        .about(Subject { host: Some(host), ..Subject::default() })
        .fix(fix)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_all_hosts_or_a_clear_majority_point_at_the_coordinator() {
        let evidence_by_rail = [(1, 1), (2, 2), (3, 5), (600, 1000), (1, 2), (2, 3), (3, 7), (500, 1000)];
        let verdicts = evidence_by_rail.map(|(quiet, remote)| super::is_cut_off(quiet, remote));
        assert_eq!(verdicts, [true, true, true, true, false, false, false, false]);
    }
}
