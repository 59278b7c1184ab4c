//! Why packets were sent again: loss, damage, reordering, or a receiver that fell behind.

use super::{SEVERAL, Traffic};
use crate::diagnose::kinds::*;
use crate::host::counters;
use crate::model::{Finding, Host, Severity, Side};
use crate::units::figure;
use rdmakit_verbs::LinkLayer;

/// Gaps that a responder saw in the requests, under mlx5's name and rxe's.
const GAPS_SEEN: &[&str] = &["out_of_sequence", "out_of_seq_request"];
/// Gaps that were reported back to the requester.
const GAPS_REPORTED: &[&str] = &["packet_seq_err", "rcvd_seq_err"];
/// Gaps that a requester saw in the answers to its reads.
const GAPS_IN_ANSWERS: &[&str] = &["implied_nak_seq_err"];
/// Messages that found no receive, as the responder counts them.
const NOT_READY_SEEN: &[&str] = &["out_of_buffer", SOFTWARE_NOT_READY];
const SOFTWARE_NOT_READY: &str = "send_rnr_err";
/// The same, as the requester does.
const NOT_READY_REPORTED: &[&str] = &["rnr_nak_retry_err", "rcvd_rnr_err"];
const RETRIES: &[&str] = &["completer_retry_err", "local_ack_timeout_err", "roce_adp_retrans"];

/// With fewer, a share of the packets says nothing about a software device.
const MANY: u64 = 20;
/// Loss below this share costs no bandwidth that can be measured.
const HARMLESS: f64 = 1e-6;
/// Loss below this share cannot take a link down to where it fails, unless it causes time-outs.
const COSTLY: f64 = 1e-4;
/// The most packets that one drop from a socket stands for, with GRO.
const BATCH: u64 = 64;

/// Software devices' packets pass through the kernel's queues for each CPU, which swap up to this share of
/// them.
const CPU_REORDERING: f64 = 5e-3;

const NOT_ONLY_OURS: &str = "the counters include other programs' traffic on these devices";

impl Traffic<'_> {
    /// How often a message of `from`'s found no receive. What only one end has counted is another program's.
    fn refusals(&self, from: Host) -> u64 {
        self.sum(from.other(), NOT_READY_SEEN).min(self.sum(from, NOT_READY_REPORTED))
    }

    /// For a test whose messages need receives, and which has no flow control.
    pub fn slow_receiver(&self) -> Option<Finding> {
        let from = [Host::Remote, Host::Local].into_iter().max_by_key(|&from| self.refusals(from))?;
        let to = from.other();
        let side = if self.path.is_one_port() { Side::Both } else { to.into() };
        (self.refusals(from) >= SEVERAL).then(|| {
            let summary = format!(
                "the receiver on {} ran out of receives, so messages waited and were sent again",
                self.name(to)
            );
            RECEIVER_NOT_READY
                .note(side, summary)
                .all_evidence(self.grown(to, NOT_READY_SEEN))
                .all_evidence(self.grown(from, NOT_READY_REPORTED))
                .fix(
                    "give the receiver an idle core, or more receives with a larger `-t`; `--op write` \
                     needs none",
                )
        })
    }

    /// Holes in what `from` sent.
    fn gaps(&self, from: Host) -> u64 {
        let to = from.other();
        // What follows a message that found no receive is dropped on purpose, and counted as a gap.
        let seen = self.sum(to, GAPS_SEEN).saturating_sub(self.sum(to, NOT_READY_SEEN));
        // Soft-RoCE even reports that gap. An adapter does not, and its refusals may be any program's.
        let reported = self.sum(from, GAPS_REPORTED).saturating_sub(self.sum(to, &[SOFTWARE_NOT_READY]));
        seen.max(reported).saturating_add(self.sum(to, GAPS_IN_ANSWERS))
    }

    /// On both hosts. A device may count one retry under several names.
    fn retries(&self) -> u64 {
        let most = |host| RETRIES.iter().map(|name| self.sum(host, &[name])).max().unwrap_or(0);
        most(Host::Local).saturating_add(most(Host::Remote))
    }

    /// Whether there was enough loss to explain a figure that fails.
    pub fn loss_is_costly(&self) -> bool {
        let gaps = self.gaps(Host::Local).saturating_add(self.gaps(Host::Remote));
        self.retries() > 0 || gaps as f64 >= COSTLY * self.packets as f64
    }

    /// With one message in flight, loss leaves no gap. Other programs' time-outs are counted too, so it
    /// takes a round trip of the test's own that lasted as long as one.
    pub fn time_outs(&self, longest_round_trip_us: f64) -> Option<Finding> {
        const TIME_OUT_US: f64 = 67_000.0;
        (!self.path.is_software() && self.retries() >= SEVERAL && longest_round_trip_us >= TIME_OUT_US).then(
            || {
                let summary = format!(
                    "requests timed out and were sent again: packets between {} and {} are lost, or held up \
                     for long",
                    self.name(Host::Local),
                    self.name(Host::Remote)
                );
                LOSSY_FABRIC
                    .warning(Side::Path, summary)
                    .all_evidence(
                        [Host::Local, Host::Remote].into_iter().filter_map(|host| self.grown(host, RETRIES)),
                    )
                    .evidence(format!("the longest round trip took {} us", figure(longest_round_trip_us)))
                    .fix("`rdmakit check` shows the direction and the rate of loss")
            },
        )
    }

    pub(super) fn loss(&self, from: Host, severity: Severity) -> Option<Finding> {
        let to = from.other();
        let way = format!("from {} to {}", self.name(from), self.name(to));
        // Whoever received more than was sent has counted another sender's packets.
        let missing = self
            .packet_counts(from)
            .filter(|&(sent, received)| !self.shared && received.saturating_sub(sent) < SEVERAL)
            .map(|(sent, received)| (sent.saturating_sub(received), sent));
        // The kernel counts a bad checksum as a drop from the socket too.
        let overruns =
            self.sum(to, &["socket_overruns"]).saturating_sub(self.sum(to, &[counters::UDP_BAD_CHECKSUMS]));
        let unexplained =
            missing.map_or(0, |(missing, _)| missing.saturating_sub(overruns.saturating_mul(BATCH)));
        if overruns > 0 && unexplained < MANY {
            let summary = format!(
                "the soft device on {} could not keep up, and its socket dropped packets; the network is \
                 not to blame",
                self.name(to)
            );
            let finding = SOFT_OVERRUN.at(
                if severity == Severity::Error { severity } else { Severity::Note },
                to,
                summary,
            );
            return Some(
                finding
                    .evidence(format!("socket_overruns +{overruns}"))
                    .fix("send less at once, as with `bw -t 2`, or raise net.core.rmem_max there"),
            );
        }
        let (gaps, retries) = (self.gaps(from), self.retries());
        let evidence = [
            self.describe_packet_counts(from),
            self.grown(from, &[GAPS_REPORTED, RETRIES].concat()),
            self.grown(to, &[GAPS_SEEN, GAPS_IN_ANSWERS].concat()),
        ];
        // Every lost packet belongs to a retry, which repeats at most a window. More than that went to
        // somebody else.
        let finding = match missing.filter(|&(missing, _)| missing <= retries.saturating_mul(1024)) {
            Some((missing @ SEVERAL.., sent)) if gaps >= SEVERAL || retries >= SEVERAL => self
                .vanished(to, (missing, sent), &way, severity)
                .all_evidence((gaps < SEVERAL).then(|| NOT_ONLY_OURS.into())),
            Some((_, sent)) if gaps >= MANY && gaps as f64 > CPU_REORDERING * sent as f64 => LOSSY_FABRIC
                .at(
                    severity,
                    Side::Path,
                    format!(
                        "packets {way} arrive out of order, and RoCE sends everything after each such one \
                         again"
                    ),
                )
                .fix("have the switches and bonds balance by flow rather than by packet"),
            None if gaps >= if self.path.is_software() { MANY } else { SEVERAL } => {
                let share = gaps as f64
                    / self.packet_counts(from).map_or(0, |(sent, _)| sent).max(self.packets).max(gaps) as f64;
                let harmless = if self.path.is_software() { CPU_REORDERING } else { HARMLESS };
                let severity =
                    if share < harmless && severity != Severity::Error { Severity::Note } else { severity };
                let summary = format!(
                    "packets {way} are lost or reordered: {gaps} gaps, or about {}% of the test's packets",
                    figure(100.0 * share)
                );
                LOSSY_FABRIC.at(severity, Side::Path, summary).fix(self.loss_fix()).evidence(NOT_ONLY_OURS)
            }
            _ => return None,
        };
        let caveats = finding.evidence.clone();
        Some(Finding { evidence: evidence.into_iter().flatten().chain(caveats).collect(), ..finding })
    }

    /// Packets that were sent and never counted as received: lost, or damaged and thrown away.
    fn vanished(&self, to: Host, (missing, sent): (u64, u64), way: &str, severity: Severity) -> Finding {
        let percent = figure(100.0 * missing as f64 / sent as f64);
        let growth = &self.growth[to];
        // Kernel Soft-RoCE counts no ICRC errors, but such a packet is counted by UDP and then by nobody.
        let unclaimed = growth
            .get(counters::UDP_DELIVERED)
            .zip(growth.get("rcvd_pkts"))
            .map(|(udp, rdma)| udp.saturating_sub(rdma));
        let damaged = growth
            .get("icrc_errors")
            .or(unclaimed)
            .map(|count| count.saturating_add(self.sum(to, &[counters::UDP_BAD_CHECKSUMS])));
        let lossy = |what: &str| {
            LOSSY_FABRIC
                .at(severity, Side::Path, format!("{percent}% of the packets {way} are {what}"))
                .fix(self.loss_fix())
        };
        match damaged.map(|damaged| damaged as f64 / missing as f64) {
            Some(0.7..=1.15) => PACKET_CORRUPTION
                .at(
                    severity,
                    Side::Path,
                    format!("{percent}% of the packets {way} arrive damaged, and are sent again"),
                )
                .all_evidence(damaged.map(|count| {
                    format!("{count} packets reached {} and failed their checksum", self.name(to))
                }))
                .fix(
                    "look for CRC errors on each interface and switch port of the path, and replace the \
                     cable or module where they start",
                ),
            Some(..=0.15) if self.sum(to, &["icrc_errors", counters::UDP_BAD_CHECKSUMS]) < SEVERAL => {
                lossy("lost")
            }
            _ => lossy("lost or damaged; the counters cannot tell loss from corruption")
                .evidence("to tell: loss shows as drops on the switch ports, corruption as CRC errors"),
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
