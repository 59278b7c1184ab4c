//! Explains a test by how both ports' counters grew during it: link flaps, failovers, bit errors and
//! congestion here, packet loss in `loss.rs`, and cables, pauses and discards in `ethernet.rs`.
//!
//! Counters belong to a device, so they include other programs' traffic. A single retry proves nothing.

mod ethernet;
mod loss;
mod pcie;
mod unread;

pub(super) use ethernet::LONGEST_PAUSE_BITS;
pub(super) use loss::{CPU_REORDERING, HARMLESS, MANY};
pub(super) use pcie::MANY_CORRECTED;

use super::kinds::*;
use crate::host::counters::Meaning::{self, *};
use crate::host::counters::{Change, Count, Growth};
use crate::model::{Finding, Host, Pair, Severity, Side};
use crate::name::Name;
use crate::path::Path;

const HOSTS: [Host; 2] = [Host::Local, Host::Remote];

/// Fewer events than this can happen on a healthy link.
pub(super) const SEVERAL: u64 = 3;

/// The counters' growth at both ends of a path, and what is needed to judge it.
pub struct Traffic<'a> {
    pub path: &'a Path,
    pub growth: Pair<Growth>,
    /// About how many data packets the test itself sent, in both directions together.
    pub packets: u64,
    /// Whether the server had other clients meanwhile, whose packets were counted too.
    pub shared: bool,
}

impl Traffic<'_> {
    fn sum(&self, host: Host, meanings: &[Meaning]) -> u64 {
        self.growth[host].total(meanings).unwrap_or(0)
    }

    /// A line of evidence that lists the counters with these meanings that grew, if any did.
    fn grown(&self, host: Host, meanings: &[Meaning]) -> Option<String> {
        const MOST_SHOWN: usize = 16;
        let describe = |count: &Count| {
            let of = count.interface.as_ref().map_or(String::new(), |interface| format!("{interface} "));
            match count.change {
                Change::Grew(by @ 1..) => Some(format!("{of}{} +{by}", count.name())),
                Change::Saturated(by @ 1..) => {
                    Some(format!("{of}{} +{by} or more (saturated)", count.name()))
                }
                _ => None,
            }
        };
        let grown: Vec<_> =
            self.growth[host].counts(meanings).filter_map(describe).take(MOST_SHOWN).collect();
        (!grown.is_empty()).then(|| format!("on {}: {}", self.name(host), grown.join(", ")))
    }

    fn name(&self, host: Host) -> &Name {
        &self.path.ends[host].host
    }

    /// How many packets `from` sent and how many the other host received, where the devices count that.
    pub fn packet_counts(&self, from: Host) -> Option<(u64, u64)> {
        let received = self.growth[from.other()].total(&[PacketsReceived])?;
        // A resent packet that arrives after its queue pair has gone was not lost on the way.
        let late = self.sum(from.other(), &[StrayPackets]);
        Some((self.growth[from].total(&[PacketsSent])?, received.saturating_add(late)))
    }

    pub fn describe_packet_counts(&self, from: Host) -> Option<String> {
        let (sent, received) = self.packet_counts(from)?;
        let (from, to) = (self.name(from), self.name(from.other()));
        Some(format!("{from} sent {sent} packets and {to} received {received}"))
    }

    /// A bond's failover or a link's flap during the test, which is an error if the test `failed`.
    pub fn link_change(&self, failed: bool) -> Option<Finding> {
        let finding =
            HOSTS.into_iter().find_map(|host| self.failover(host, failed).or_else(|| self.flap(host)))?;
        let severity = if failed { Severity::Error } else { Severity::Warning };
        Some(self.path.set_subject(Finding { severity, ..finding }))
    }

    fn failover(&self, host: Host, failed: bool) -> Option<Finding> {
        let (end, name) = (&self.path.ends[host], self.name(host));
        let changed = self.growth[host].bond_member_changed == Some(true);
        let changed = changed.then(|| format!("on {name}: another member is active now"));
        let evidence: Vec<_> = self.grown(host, &[BondFailures]).into_iter().chain(changed).collect();
        let ending = if failed { ", which ended the run" } else { "" };
        let summary = format!("the bond under {} on {name} failed over{ending}", end.port);
        let fix = format!(
            "find the member that lost its link in /proc/net/bonding (for {}), and check its cable and \
             switch port",
            end.interface()
        );
        (!evidence.is_empty() && !self.kept_its_member(host))
            .then(|| BOND_FAILOVER.warning(host, summary).all_evidence(evidence).fix(fix))
    }

    fn flap(&self, host: Host) -> Option<Finding> {
        let (port, name) = (&self.path.ends[host].port, self.name(host));
        let finding = LINK_FLAP_ERRORS
            .warning(host, format!("the link of {port} on {name} went down and came back"))
            .evidence(self.grown(host, &[LinkFlaps])?)
            .fix(
                "see the switch's log for the same moment; then reseat or replace the cable and its \
                 modules, which interrupts its traffic",
            );
        Some(finding)
    }

    /// Whether the bond's active member is the same as before, and never lost its link in between.
    fn kept_its_member(&self, host: Host) -> bool {
        self.growth[host].bond_member_changed == Some(false) && self.sum(host, &[ActiveMemberFailures]) == 0
    }

    /// A bond that lost a link which the test was not using.
    pub fn member_flap(&self) -> Option<Finding> {
        HOSTS.into_iter().filter(|&host| self.kept_its_member(host)).find_map(|host| {
            let (port, name) = (&self.path.ends[host].port, self.name(host));
            let summary =
                format!("a standby member of the bond under {port} on {name} lost its link during the test");
            let finding =
                BOND_DEGRADED.warning(host, summary).evidence(self.grown(host, &[BondFailures])?).fix(
                    "find it by its link failure count in /proc/net/bonding, and check its cable and switch \
                     port",
                );
            Some(self.path.set_subject(finding))
        })
    }

    /// Bit errors, loss, corruption and reordering, root cause first. They are errors if the test `failed`.
    pub fn impairments(&self, failed: bool) -> Vec<Finding> {
        let severity = if failed { Severity::Error } else { Severity::Warning };
        let bit_errors =
            HOSTS.into_iter().filter(|&host| self.sum(host, &[BitErrors]) >= SEVERAL).map(|host| {
                let (port, name) = (&self.path.ends[host].port, self.name(host));
                LINK_FLAP_ERRORS
                    .at(severity, host, format!("{port} on {name} received damaged bits during the test"))
                    .all_evidence(self.grown(host, &[BitErrors]))
                    .fix(
                        "clean, reseat or replace that port's cable and modules, which interrupts its \
                         traffic; if other ports show it too, look further up the fabric",
                    )
            });
        // With one port, both hosts' counters are the same ones.
        let senders = if self.path.is_one_port() { &HOSTS[..1] } else { &HOSTS };
        let cables = senders.iter().filter_map(|&host| self.bad_cable(host, severity));
        let losses =
            senders.iter().filter_map(|&from| self.locate_loss(from.other(), self.loss(from, severity)?));
        bit_errors.chain(cables).chain(losses).map(|finding| self.path.set_subject(finding)).collect()
    }

    /// Whether one of these rules' findings is grave enough to be the cause of a figure that fails.
    pub fn could_slow_the_test(&self, finding: &Finding) -> bool {
        let has_link_errors = HOSTS.into_iter().any(|host| self.sum(host, &[BitErrors, LinkFlaps]) > 0);
        if [&LOSSY_FABRIC, &RECEIVER_DISCARDING].contains(&finding.kind) {
            self.loss_is_costly()
        } else {
            *finding.kind != LINK_FLAP_ERRORS || has_link_errors || self.damage_is_costly()
        }
    }

    /// Signs that the fabric held the sender back, which would explain a slow figure.
    pub fn congestion(&self) -> Option<Finding> {
        // A sender at line rate always waits a little for credits, so waits must outnumber its packets.
        let busy = |&host: &Host| {
            self.growth[host].most(Meaning::CONGESTION_SIGNALS) >= 100
                || self.sum(host, &[CreditWaits]) > self.packets.max(1 << 20)
        };
        let evidence = |host| self.grown(host, &[EcnMarks, CnpsSent, CnpsHandled, CreditWaits]);
        let evidence: Vec<_> = HOSTS.into_iter().filter(busy).filter_map(evidence).collect();
        let summary = "the fabric told the sender to slow down: other traffic shares a link, a link between \
                       switches is slower, or the receiver cannot keep up";
        let fix = "next: `rdmakit check` on the receiver alone shows its own limit, and one against a host \
                   on the same switch leaves out the uplinks";
        (!evidence.is_empty())
            .then(|| FABRIC_PATH_COLLISION.warning(Side::Path, summary).all_evidence(evidence).fix(fix))
    }
}

#[cfg(test)]
mod ethernet_tests;
#[cfg(test)]
mod tests;
