//! Explains from the counters why packets were sent again: loss, damage, reordering, or a slow receiver.

use super::{HOSTS, SEVERAL, Traffic};
use crate::diagnose::kinds::*;
use crate::host::counters::Meaning::{self, *};
use crate::model::{Finding, Host, Severity, Side};
use crate::units::figure;
use rdmakit_verbs::LinkLayer;

const NOT_READY_SEEN: &[Meaning] = &[NotReadySeen, NotReadySeenInSoftware];

/// Fewer events than this can happen on a healthy software device.
pub(in crate::diagnose) const MANY: u64 = 20;
/// Loss below this share costs no bandwidth that can be measured.
pub(in crate::diagnose) const HARMLESS: f64 = 1e-6;
/// Loss below this share cannot slow a link enough to fail a test, unless it causes time-outs.
pub(super) const COSTLY: f64 = 1e-4;
/// The most packets that one drop from a socket stands for, with GRO.
const BATCH: u64 = 64;
/// The share of a software device's packets that the kernel's per-CPU queues may reorder.
pub(in crate::diagnose) const CPU_REORDERING: f64 = 5e-3;

pub(super) const NOT_ONLY_OURS: &str = "the counters include other programs' traffic on these devices";

impl Traffic<'_> {
    /// How many of `from`'s messages found no receive. What only one end counted is another program's.
    fn refusals(&self, from: Host) -> u64 {
        self.sum(from.other(), NOT_READY_SEEN).min(self.sum(from, &[NotReadyReported]))
    }

    /// A receiver that ran out of receives. Only a test of sends, which has no flow control, can cause that.
    pub fn slow_receiver(&self) -> Option<Finding> {
        let from = [Host::Remote, Host::Local].into_iter().max_by_key(|&from| self.refusals(from))?;
        let (to, name) = (from.other(), self.name(from.other()));
        let side = if self.path.is_one_port() { Side::Both } else { to.into() };
        let summary =
            format!("the receiver on {name} ran out of receives, so messages waited and were sent again");
        let finding = RECEIVER_NOT_READY
            .note(side, summary)
            .all_evidence(self.grown(to, NOT_READY_SEEN))
            .all_evidence(self.grown(from, &[NotReadyReported]))
            .fix(
                "give the receiver an idle core, or more receives with a larger `-t`; `--op write` needs \
                 none",
            );
        (self.refusals(from) >= SEVERAL).then(|| self.path.set_subject(finding))
    }

    /// How many gaps there were in the sequence of packets that `from` sent.
    pub(super) fn gaps(&self, from: Host) -> u64 {
        let to = from.other();
        // What follows a message that found no receive is dropped on purpose, and counted as a gap.
        let seen = self.sum(to, &[GapsSeen]).saturating_sub(self.sum(to, NOT_READY_SEEN));
        // Only a software device reports such a gap back to the requester.
        let reported =
            self.sum(from, &[GapsReported]).saturating_sub(self.sum(to, &[NotReadySeenInSoftware]));
        seen.max(reported).saturating_add(self.sum(to, &[GapsInReadAnswers]))
    }

    /// The retries of both hosts. Each gives its largest count, since it may count one under several names.
    fn retries(&self) -> u64 {
        HOSTS.into_iter().map(|host| self.growth[host].most(&[Retries])).fold(0, u64::saturating_add)
    }

    /// Whether there was enough loss to explain a figure that fails.
    pub(super) fn loss_is_costly(&self) -> bool {
        let gaps = self.gaps(Host::Local).saturating_add(self.gaps(Host::Remote));
        self.retries() > 0 || gaps as f64 >= COSTLY * self.packets as f64
    }

    /// Loss in a latency test, where one message is in flight and so loss leaves no gap. The counters include
    /// other programs' time-outs, so one of the test's own round trips must have lasted as long as one.
    pub fn time_outs(&self, longest_round_trip_us: f64) -> Option<Finding> {
        const TIME_OUT_US: f64 = 67_000.0;
        if self.path.is_software() || self.retries() < SEVERAL || longest_round_trip_us < TIME_OUT_US {
            return None;
        }
        let [local, remote] = HOSTS.map(|host| self.name(host));
        let summary = format!(
            "requests timed out and were sent again: packets between {local} and {remote} are lost, or held \
             up for long"
        );
        let finding = LOSSY_FABRIC
            .warning(Side::Path, summary)
            .all_evidence(HOSTS.into_iter().filter_map(|host| self.grown(host, &[Retries])))
            .evidence(format!("the longest round trip took {} us", figure(longest_round_trip_us)));
        Some(finding.fix("`rdmakit check` shows the direction and the rate of loss"))
    }

    /// What happened to the packets that `from` sent, if many were lost, damaged or reordered.
    pub(super) fn loss(&self, from: Host, severity: Severity) -> Option<Finding> {
        let to = from.other();
        let direction = format!("from {} to {}", self.name(from), self.name(to));
        let minor = if severity == Severity::Error { severity } else { Severity::Note };
        // A host that received more than was sent has counted another sender's packets.
        let missing = self
            .packet_counts(from)
            .filter(|&(sent, received)| !self.shared && received.saturating_sub(sent) < SEVERAL)
            .map(|(sent, received)| (sent.saturating_sub(received), sent));
        // The kernel counts a bad checksum as a drop from the socket too.
        let overruns = self.sum(to, &[SocketOverruns]).saturating_sub(self.sum(to, &[UdpBadChecksums]));
        let unexplained =
            missing.map_or(0, |(missing, _)| missing.saturating_sub(overruns.saturating_mul(BATCH)));
        if overruns > 0 && unexplained < MANY {
            let summary = format!(
                "the soft device on {} could not keep up, and its socket dropped packets; the network is \
                 not to blame",
                self.name(to)
            );
            let finding =
                SOFT_OVERRUN.at(minor, to, summary).evidence(format!("socket_overruns +{overruns}"));
            return Some(
                finding.fix("send less at once, as with `bw -t 2`, or raise net.core.rmem_max there"),
            );
        }
        let (gaps, retries) = (self.gaps(from), self.retries());
        // Every lost packet causes a retry, which repeats at most a window. If more packets than that are
        // missing, they went to a third host.
        let finding = match missing.filter(|&(missing, _)| missing <= retries.saturating_mul(1024)) {
            Some((missing @ SEVERAL.., sent)) if gaps >= SEVERAL || retries >= SEVERAL => self
                .lost_or_damaged(to, (missing, sent), &direction, severity)
                .all_evidence((gaps < SEVERAL).then(|| NOT_ONLY_OURS.into())),
            Some((_, sent)) if gaps >= MANY && gaps as f64 > CPU_REORDERING * sent as f64 => {
                let summary = format!(
                    "packets {direction} arrive out of order, and RoCE sends everything after each such one \
                     again"
                );
                let fix = "have the switches and bonds balance by flow rather than by packet";
                LOSSY_FABRIC.at(severity, Side::Path, summary).fix(fix)
            }
            None if gaps >= if self.path.is_software() { MANY } else { SEVERAL } => {
                let sent = self.packet_counts(from).map_or(0, |(sent, _)| sent);
                let share = gaps as f64 / sent.max(self.packets).max(gaps) as f64;
                let harmless = if self.path.is_software() { CPU_REORDERING } else { HARMLESS };
                let severity = if share < harmless { minor } else { severity };
                let summary = format!(
                    "packets {direction} are lost or reordered: {gaps} gaps, or about {}% of the test's \
                     packets",
                    figure(100.0 * share)
                );
                LOSSY_FABRIC.at(severity, Side::Path, summary).fix(self.loss_fix()).evidence(NOT_ONLY_OURS)
            }
            _ => return None,
        };
        let counts = [
            self.describe_packet_counts(from),
            self.grown(from, &[GapsReported, Retries, Resent]),
            self.grown(to, &[GapsSeen, GapsInReadAnswers]),
        ];
        Some(Finding { evidence: counts.into_iter().flatten().chain(finding.evidence).collect(), ..finding })
    }

    /// Explains `missing` packets that were sent and never counted as received.
    fn lost_or_damaged(
        &self,
        to: Host,
        (missing, sent): (u64, u64),
        direction: &str,
        severity: Severity,
    ) -> Finding {
        let packets = format!("{}% of the packets {direction}", figure(100.0 * missing as f64 / sent as f64));
        let total = |meaning| self.growth[to].total(&[meaning]);
        // The kernel's Soft-RoCE counts no ICRC errors, but UDP counts such a packet and the device does not.
        let unclaimed =
            total(UdpDelivered).zip(total(PacketsReceived)).map(|(udp, own)| udp.saturating_sub(own));
        let damaged = total(IcrcErrors)
            .or(unclaimed)
            .map(|count| count.saturating_add(self.sum(to, &[UdpBadChecksums])));
        let lossy = |what: &str| {
            LOSSY_FABRIC.at(severity, Side::Path, format!("{packets} are {what}")).fix(self.loss_fix())
        };
        match damaged.map(|count| (count, count as f64 / missing as f64)) {
            Some((count, 0.7..=1.15)) => PACKET_CORRUPTION
                .at(severity, Side::Path, format!("{packets} arrive damaged, and are sent again"))
                .evidence(format!("{count} packets reached {} and failed their checksum", self.name(to)))
                .fix(
                    "look for CRC errors on each interface and switch port of the path, and replace the \
                     cable or module where they start, which interrupts its traffic",
                ),
            Some((_, ..=0.15)) if self.sum(to, &[IcrcErrors, UdpBadChecksums]) < SEVERAL => lossy("lost"),
            _ => lossy("lost or damaged; the counters cannot tell loss from corruption")
                .evidence("loss shows as drops on the switch ports, corruption as CRC errors"),
        }
    }

    fn loss_fix(&self) -> String {
        let look = "look for drops and rate limits on each interface and switch port of the path";
        match self.path.traffic_class {
            _ if self.path.is_software() => look.into(),
            _ if self.path.ends.local.port.link_layer == LinkLayer::Infiniband => {
                "look for bit errors and discards on the links of the route, with `ibtracert` and \
                 `ibqueryerrors`"
                    .into()
            }
            _ if crate::diagnose::lossless::outside_class(self.path).is_some() => {
                format!(
                    "test the lossless class that `outside-lossless-class` names; if that loses too, {look}"
                )
            }
            0 => format!(
                "if the fabric has a lossless class, use it (often --tclass 104 or 106); otherwise {look}, \
                 and set up PFC and ECN"
            ),
            class => format!(
                "check that DSCP {} maps to the PFC priority on both hosts and every switch; then {look}",
                class >> 2
            ),
        }
    }
}
