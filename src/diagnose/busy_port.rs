//! The note that a port already carries traffic, and whose, for a test that is about to load it.

use super::kinds::PORT_SHARED;
use super::speed::TRICKLE;
use super::wording::WHEN_IDLE;
use crate::host::counters::{Growth, Meaning};
use crate::host::port_users::PortUser;
use crate::model::{Finding, Host};
use crate::path::End;
use crate::units::{counted, figure};

/// A port that counts no bytes is busy from this many packets a second.
const BUSY_PACKETS: f64 = 200.0;
const MOST_USERS_NAMED: usize = 4;

/// How much the port carried in its busier direction while we sent nothing, unless that was a trickle.
pub fn load(rate_gbps: Option<f64>, growth: &Growth) -> Option<String> {
    let per_second = |meanings: [Meaning; 2]| {
        let most = meanings.into_iter().filter_map(|meaning| growth.total(&[meaning])).max()?;
        Some(most as f64 / growth.elapsed.as_secs_f64().max(1e-9))
    };
    match per_second([Meaning::DataSent, Meaning::DataReceived]).zip(rate_gbps) {
        Some((bytes, rate)) => {
            (bytes * 8e-9 >= TRICKLE * rate).then(|| format!("{} Gb/s", figure(bytes * 8e-9)))
        }
        None => per_second([Meaning::PacketsSent, Meaning::PacketsReceived])
            .filter(|&packets| packets >= BUSY_PACKETS)
            .map(|packets| format!("{packets:.0} packets a second")),
    }
}

/// `users` is `None` where the host does not tell.
pub fn note(host: Host, end: &End, load: &str, users: Option<&[PortUser]>) -> Finding {
    let describe = |user: &PortUser| {
        let pid = user.pid.map(|pid| format!(", pid {pid}")).unwrap_or_default();
        let workload = user.workload.as_ref().map(|workload| format!(", {workload}")).unwrap_or_default();
        format!("{}{pid}{workload}: {}", user.command, counted(user.queue_pairs as usize, "queue pair"))
    };
    let users = users.unwrap_or_default();
    let more = users.len().saturating_sub(MOST_USERS_NAMED);
    let summary = format!(
        "{} on {} already carries {load}; the test competes with that traffic, and slows it",
        end.port.device, end.host
    );
    PORT_SHARED
        .note(host, summary)
        .all_evidence(users.iter().take(MOST_USERS_NAMED).map(describe))
        .all_evidence((more > 0).then(|| format!("and {more} more")))
        .all_evidence(users.is_empty().then(|| format!("`rdmakit top` on {} may show whose it is", end.host)))
        .fix(WHEN_IDLE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trickle_is_no_load() {
        let load = |rate, counter, count| load(rate, &Growth::from_iter([(counter, count)]));
        assert_eq!(load(Some(400.0), "port_rcv_data", 10_000_000_000).as_deref(), Some("320 Gb/s"));
        assert_eq!(load(Some(400.0), "port_rcv_data", 10_000_000), None);
        assert_eq!(load(None, "sent_pkts", 900).as_deref(), Some("900 packets a second"));
        assert_eq!(load(None, "sent_pkts", 9), None);
    }
}
