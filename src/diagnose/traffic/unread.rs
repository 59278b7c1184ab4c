//! Says which counters could not be read, so that a slow or failed test with no finding of loss is not taken
//! for one without loss.

use super::Traffic;
use crate::diagnose::kinds::*;
use crate::host::DeviceKind;
use crate::host::counters::Meaning::{self, *};
use crate::model::{Finding, Host, Pair, Side};
use rdmakit_verbs::LinkLayer;

/// A topic in the user's words, and the counters of which any one covers it.
type Topic = (&'static str, &'static [Meaning]);

const OF_EVERY_PORT: &[Topic] = &[("packet loss", &[GapsSeen, GapsReported]), ("time-outs", &[Retries])];
const OF_INFINIBAND: &[Topic] = &[("congestion", &[CreditWaits]), ("bit errors", &[BitErrors])];
const OF_ETHERNET: &[Topic] = &[
    ("congestion", Meaning::CONGESTION_SIGNALS),
    ("pauses", &[PausesReceived, PauseTimeReceived]),
    ("CRC errors", &[CrcErrors]),
    ("discards", &[Discards]),
];

impl Traffic<'_> {
    fn unread_topics(&self, host: Host) -> Vec<&'static str> {
        let port = &self.path.ends[host].port;
        let of_link = match port.link_layer {
            _ if port.kind != DeviceKind::Adapter || self.path.is_one_port() || port.is_efa() => &[],
            LinkLayer::Infiniband => OF_INFINIBAND,
            _ => OF_ETHERNET,
        };
        let topics = OF_EVERY_PORT.iter().chain(of_link);
        topics
            .filter(|(_, meanings)| self.growth[host].total(meanings).is_none())
            .map(|topic| topic.0)
            .collect()
    }

    /// The note for a slow or failed test whose counters leave causes open.
    pub fn unread(&self) -> Option<Finding> {
        let unread =
            Pair { local: self.unread_topics(Host::Local), remote: self.unread_topics(Host::Remote) };
        let side = Side::of(unread.map(|topics| !topics.is_empty()))?;
        let hosts = || unread.each().into_iter().filter(|(_, topics)| !topics.is_empty());
        let place = |host: Host| format!("{} on {}", self.path.ends[host].port, self.name(host));
        let parts: Vec<_> = match unread.local == unread.remote {
            true if self.path.is_one_port() => {
                vec![format!("{} of {}", unread.local.join(", "), place(Host::Local))]
            }
            true => vec![format!("{} of either port", unread.local.join(", "))],
            false => {
                hosts().map(|(host, topics)| format!("{} of {}", topics.join(", "), place(host))).collect()
            }
        };
        // These counts may be all that the driver has. They name no cause, so they are only shown.
        let hints =
            hosts().filter_map(|(host, _)| self.grown(host, &[Retries, Resent, AdapterDrops, Discards]));
        let finding = COUNTERS_UNREAD
            .note(side, format!("not read, and so not ruled out: {}", parts.join("; ")))
            .all_evidence(hints)
            .fix(
                "compare the switch ports' counters before and after a test; a virtual function, a \
                 container, some drivers and an older rdmakit on the peer show fewer counters",
            );
        Some(self.path.set_subject(finding))
    }
}
