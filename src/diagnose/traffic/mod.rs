//! What the growth of both ports' counters says about a test.
//!
//! Counters belong to a device, so other programs' traffic is in them too. A single retry proves nothing.

mod loss;

use super::kinds::*;
use crate::host::counters::{self, Counters};
use crate::model::{Finding, Host, Pair, Severity, Side};
use crate::path::Path;

const BIT_ERRORS: &[&str] =
    &["symbol_error", "port_rcv_errors", "link_error_recovery", "rx_icrc_encapsulated"];
const FLAPS: &[&str] = &["link_downed", counters::CARRIER_CHANGES];
const FAILOVERS: &[&str] = &[counters::BOND_LINK_FAILURES, counters::BOND_ACTIVE_MEMBER];
const CONGESTION: &[&str] = &["rp_cnp_handled", "np_ecn_marked_roce_packets", "port_xmit_wait"];

/// Fewer events than this can happen on a healthy link.
const SEVERAL: u64 = 3;

pub struct Traffic<'a> {
    pub path: &'a Path,
    pub growth: Pair<Counters>,
    /// About how many data packets the test itself sent, in both directions together.
    pub packets: u64,
    /// Whether other clients are known to have been counted too.
    pub shared: bool,
}

impl Traffic<'_> {
    fn sum(&self, host: Host, names: &[&str]) -> u64 {
        names.iter().filter_map(|name| self.growth[host].get(name)).fold(0, u64::saturating_add)
    }

    /// Those of `names` that grew, as lines of evidence.
    fn grown(&self, host: Host, names: &[&str]) -> Option<String> {
        let grown = names.iter().filter_map(|name| {
            Some(format!("{name} +{}", self.growth[host].get(name).filter(|&by| by > 0)?))
        });
        Some(grown.collect::<Vec<_>>())
            .filter(|list| !list.is_empty())
            .map(|list| format!("on {}: {}", self.name(host), list.join(", ")))
    }

    fn name(&self, host: Host) -> &crate::name::Name {
        &self.path.ends[host].host
    }

    /// How many packets `from` sent and how many the other received, where the devices count that.
    pub fn packet_counts(&self, from: Host) -> Option<(u64, u64)> {
        // A repeat that arrives when its queue pair has gone was not lost on the way.
        let late = self.sum(from.other(), &["stray_pkts"]);
        let received = self.growth[from.other()].get("rcvd_pkts").map(|count| count.saturating_add(late));
        self.growth[from].get("sent_pkts").zip(received)
    }

    pub fn describe_packet_counts(&self, from: Host) -> Option<String> {
        let (sent, received) = self.packet_counts(from)?;
        Some(format!(
            "{} sent {sent} packets and {} received {received}",
            self.name(from),
            self.name(from.other())
        ))
    }

    /// A change of a link under the test. It is an error if the test `failed`.
    pub fn link_change(&self, failed: bool) -> Option<Finding> {
        let severity = if failed { Severity::Error } else { Severity::Warning };
        [Host::Local, Host::Remote].into_iter().find_map(|host| {
            let (end, name) = (&self.path.ends[host], self.name(host));
            let interface = end.gid.netdev.as_ref().unwrap_or(&end.port.device);
            if let Some(evidence) = self.grown(host, FAILOVERS).filter(|_| !self.kept_its_member(host)) {
                let ending = if failed { ", which ended the run" } else { "" };
                let finding = BOND_FAILOVER.at(
                    severity,
                    host,
                    format!("the bond under {} on {name} failed over{ending}", end.port),
                );
                return Some(finding.evidence(evidence).fix(format!(
                    "find the member that lost its link in /proc/net/bonding (for {interface}), and check \
                     its cable and switch port"
                )));
            }
            let finding = LINK_FLAP_ERRORS.at(
                severity,
                host,
                format!("the link of {} on {name} went down and came back", end.port),
            );
            Some(
                finding.evidence(self.grown(host, FLAPS)?).fix(
                    "reseat or replace the cable and its modules; see the switch's log for the same moment",
                ),
            )
        })
    }

    fn kept_its_member(&self, host: Host) -> bool {
        self.growth[host].get(counters::BOND_ACTIVE_MEMBER) == Some(0)
            && self.sum(host, &[counters::BOND_ACTIVE_FAILURES]) == 0
    }

    /// A bond that lost a link which the test was not using.
    pub fn member_flap(&self) -> Option<Finding> {
        [Host::Local, Host::Remote].into_iter().filter(|&host| self.kept_its_member(host)).find_map(|host| {
            let evidence = self.grown(host, &[counters::BOND_LINK_FAILURES])?;
            let summary = format!(
                "a standby member of the bond under {} on {} lost its link during the test",
                self.path.ends[host].port,
                self.name(host)
            );
            let fix =
                "find it by its link failure count in /proc/net/bonding, and check its cable and switch port";
            Some(BOND_DEGRADED.warning(host, summary).evidence(evidence).fix(fix))
        })
    }

    /// Loss and its likes, root cause first. They are errors if the test `failed`.
    pub fn impairments(&self, failed: bool) -> Vec<Finding> {
        let severity = if failed { Severity::Error } else { Severity::Warning };
        let hosts = [Host::Local, Host::Remote];
        let bit_errors =
            hosts.into_iter().filter(|&host| self.sum(host, BIT_ERRORS) >= SEVERAL).map(|host| {
                LINK_FLAP_ERRORS
                    .at(
                        severity,
                        host,
                        format!(
                            "{} on {} received damaged bits during the test",
                            self.path.ends[host].port,
                            self.name(host)
                        ),
                    )
                    .all_evidence(self.grown(host, BIT_ERRORS))
                    .fix(
                        "clean, reseat or replace that port's cable and modules; if other ports show it \
                         too, look further up the fabric",
                    )
            });
        // With one port, both hosts' counters are the same ones.
        let directions = if self.path.is_one_port() { &hosts[..1] } else { &hosts };
        bit_errors.chain(directions.iter().filter_map(|&from| self.loss(from, severity))).collect()
    }

    /// For a test that was too slow.
    pub fn congestion(&self) -> Option<Finding> {
        // A sender at line rate always waits a little for credits, so the count must be of the order of its
        // packets.
        let busy = |host| {
            self.sum(host, &CONGESTION[..2]) >= 100
                || self.sum(host, &CONGESTION[2..]) > self.packets.max(1 << 20)
        };
        let evidence: Vec<_> = [Host::Local, Host::Remote]
            .into_iter()
            .filter(|&host| busy(host))
            .filter_map(|host| self.grown(host, CONGESTION))
            .collect();
        (!evidence.is_empty()).then(|| {
            FABRIC_PATH_COLLISION
                .warning(
                    Side::Path,
                    "the fabric told the sender to slow down: other traffic shares a link, a link between \
                     switches is slower, or the receiver cannot keep up",
                )
                .all_evidence(evidence)
                .fix(
                    "to tell: `rdmakit check` on the receiver alone shows its own limit, and one against a \
                     host on the same switch leaves out the uplinks",
                )
        })
    }
}

#[cfg(test)]
mod tests;
