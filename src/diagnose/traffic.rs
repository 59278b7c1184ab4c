//! What the growth of both ports' counters says about a test.
//!
//! Counters belong to a device, so other programs' traffic is in them too. A single retry proves nothing.

use super::kinds::*;
use super::{Finding, Severity, Side};
use crate::host::counters::{self, Counters};
use crate::path::{Host, Pair, Path};
use crate::units::figure;

/// Gaps that a responder saw in the requests, under mlx5's name and rxe's.
const GAPS_SEEN: &[&str] = &["out_of_sequence", "out_of_seq_request"];
/// Gaps that were reported back to the requester.
const GAPS_REPORTED: &[&str] = &["packet_seq_err", "rcvd_seq_err"];
/// Gaps that a requester saw in the answers to its reads.
const GAPS_IN_ANSWERS: &[&str] = &["implied_nak_seq_err"];
/// Messages that found no receive, as the responder counts them, and as the requester does.
const NOT_READY_SEEN: &[&str] = &["out_of_buffer", "send_rnr_err"];
const NOT_READY_REPORTED: &[&str] = &["rnr_nak_retry_err", "rcvd_rnr_err"];
const RETRIES: &[&str] = &["completer_retry_err", "local_ack_timeout_err", "roce_adp_retrans"];
const BIT_ERRORS: &[&str] =
    &["symbol_error", "port_rcv_errors", "link_error_recovery", "rx_icrc_encapsulated"];
const FLAPS: &[&str] = &["link_downed", counters::CARRIER_CHANGES];
const FAILOVERS: &[&str] = &[counters::BOND_LINK_FAILURES, counters::BOND_ACTIVE_MEMBER];
const CONGESTION: &[&str] = &["rp_cnp_handled", "np_ecn_marked_roce_packets", "port_xmit_wait"];

/// Fewer events than this can happen on a healthy link.
const SEVERAL: u64 = 3;
/// With fewer, a share of the packets says nothing about a software device.
const MANY: u64 = 20;
/// Loss below this share costs no bandwidth that can be measured.
const HARMLESS: f64 = 1e-6;

/// Software devices' packets pass through the kernel's queues for each CPU, which swap up to this share of them.
const CPU_REORDERING: f64 = 5e-3;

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
    pub fn tally(&self, from: Host) -> Option<(u64, u64)> {
        self.growth[from].get("sent_pkts").zip(self.growth[from.other()].get("rcvd_pkts"))
    }

    pub fn describe_tally(&self, from: Host) -> Option<String> {
        let (sent, received) = self.tally(from)?;
        Some(format!(
            "{} sent {sent} packets and {} received {received}",
            self.name(from),
            self.name(from.other())
        ))
    }

    /// A change of a link under the test. It is an error if the test `failed`.
    pub fn upheaval(&self, failed: bool) -> Option<Finding> {
        let severity = if failed { Severity::Error } else { Severity::Warning };
        [Host::Local, Host::Remote].into_iter().find_map(|host| {
            let (end, name) = (&self.path.ends[host], self.name(host));
            let interface = end.gid.netdev.as_ref().unwrap_or(&end.port.device);
            if let Some(evidence) = self.grown(host, FAILOVERS) {
                let ending = if failed { ", which ended the run" } else { "" };
                let finding = BOND_FAILOVER.at(severity, host, format!("the bond under {} on {name} failed over{ending}", end.port));
                return Some(finding.evidence(evidence).fix(format!("find the member that lost its link in /proc/net/bonding (for {interface}), and check its cable and switch port")));
            }
            let finding = LINK_FLAP_ERRORS.at(severity, host, format!("the link of {} on {name} went down and came back", end.port));
            Some(finding.evidence(self.grown(host, FLAPS)?).fix("reseat or replace the cable and its modules; see the switch's log for the same moment"))
        })
    }

    /// Loss and its likes, root cause first. They are errors if the test `failed`.
    pub fn impairments(&self, failed: bool) -> Vec<Finding> {
        let severity = if failed { Severity::Error } else { Severity::Warning };
        let hosts = [Host::Local, Host::Remote];
        let bit_errors = hosts.into_iter().filter(|&host| self.sum(host, BIT_ERRORS) >= SEVERAL).map(|host| {
            LINK_FLAP_ERRORS
                .at(severity, host, format!("{} on {} received damaged bits during the test", self.path.ends[host].port, self.name(host)))
                .all_evidence(self.grown(host, BIT_ERRORS))
                .fix("clean, reseat or replace that port's cable and modules; if other ports show it too, look further up the fabric")
        });
        // With one port, both hosts' counters are the same ones.
        let directions = if self.path.is_one_port() { &hosts[..1] } else { &hosts };
        bit_errors.chain(directions.iter().filter_map(|&from| self.loss(from, severity))).collect()
    }

    /// How often a message of `from`'s found no receive.
    fn refusals(&self, from: Host) -> u64 {
        self.sum(from.other(), NOT_READY_SEEN).max(self.sum(from, NOT_READY_REPORTED))
    }

    /// For a test whose messages need receives, and which has no flow control.
    pub fn slow_receiver(&self) -> Option<Finding> {
        let from = [Host::Remote, Host::Local].into_iter().max_by_key(|&from| self.refusals(from))?;
        let to = from.other();
        let side = if self.path.is_one_port() { Side::Both } else { to.into() };
        (self.refusals(from) >= SEVERAL).then(|| {
            let summary = format!(
                "the receiver on {} ran out of receives, so messages waited and were sent again; that is no loss in the network",
                self.name(to)
            );
            RECEIVER_NOT_READY
                .note(side, summary)
                .all_evidence(self.grown(to, NOT_READY_SEEN))
                .all_evidence(self.grown(from, NOT_READY_REPORTED))
                .fix("give the receiver an idle core, or more receives with a larger `-t`; `--op write` needs none")
        })
    }

    fn loss(&self, from: Host, severity: Severity) -> Option<Finding> {
        let to = from.other();
        let way = format!("from {} to {}", self.name(from), self.name(to));
        if let Some(overruns) = self.growth[to].get("socket_overruns").filter(|&count| count > 0) {
            let summary = format!(
                "the soft device on {} could not keep up, and its socket dropped packets; the network is not to blame",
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
        // What follows a message that found no receive is dropped on purpose, and both ends count a gap.
        let in_requests = self.sum(to, GAPS_SEEN).max(self.sum(from, GAPS_REPORTED));
        let gaps =
            in_requests.saturating_sub(self.refusals(from)).saturating_add(self.sum(to, GAPS_IN_ANSWERS));
        let retries = self.sum(from, RETRIES).saturating_add(self.sum(to, RETRIES));
        let evidence = [
            self.describe_tally(from),
            self.grown(from, &[GAPS_REPORTED, RETRIES].concat()),
            self.grown(to, &[GAPS_SEEN, GAPS_IN_ANSWERS].concat()),
        ];
        // Every lost packet belongs to a retry, which repeats at most a window. More than that went to somebody else.
        let missing = self
            .tally(from)
            .filter(|_| !self.shared)
            .map(|(sent, received)| (sent.saturating_sub(received), sent));
        let finding = match missing.filter(|&(missing, _)| missing <= retries.saturating_mul(1024)) {
            Some((missing @ SEVERAL.., sent)) if gaps >= SEVERAL || retries >= SEVERAL => self.vanished(to, (missing, sent), &way, severity),
            Some((_, sent)) if gaps >= MANY && gaps as f64 > CPU_REORDERING * sent as f64 => LOSSY_FABRIC
                .at(severity, Side::Path, format!("packets {way} arrive out of order, and RoCE sends everything after each such one again"))
                .fix("have the switches and bonds balance by flow rather than by packet"),
            None if gaps >= if self.path.is_software() { MANY } else { SEVERAL } => {
                let share = gaps as f64 / self.packets.max(gaps) as f64;
                let harmless = if self.path.is_software() { CPU_REORDERING } else { HARMLESS };
                let severity = if share < harmless && severity != Severity::Error { Severity::Note } else { severity };
                let summary = format!("packets {way} are lost or reordered: {gaps} gaps, or about {}% of the test's packets", figure(100.0 * share));
                LOSSY_FABRIC.at(severity, Side::Path, summary).fix(self.loss_fix()).evidence("the counters include other programs' traffic on these devices")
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
                .at(severity, Side::Path, format!("{percent}% of the packets {way} arrive damaged, and are sent again"))
                .all_evidence(damaged.map(|count| format!("{count} packets reached {} and failed their checksum", self.name(to))))
                .fix("look for CRC errors on each interface and switch port of the path, and replace the cable or module where they start"),
            Some(..=0.15) => lossy("lost"),
            _ => lossy("lost or damaged; the counters cannot tell loss from corruption")
                .evidence("to tell: loss shows as drops on the switch ports, corruption as CRC errors"),
        }
    }

    fn loss_fix(&self) -> String {
        let look = "look for drops and rate limits on each interface and switch port of the path";
        match self.path.traffic_class {
            _ if self.path.is_software() => look.into(),
            0 => format!(
                "if the fabric has a lossless class, use it (often --tclass 104 or 106); otherwise {look}, and set up PFC and ECN"
            ),
            class => format!(
                "check that DSCP {} maps to the PFC priority on both hosts and every switch; then {look}",
                class >> 2
            ),
        }
    }

    /// For a test that was too slow.
    pub fn congestion(&self) -> Option<Finding> {
        // A sender at line rate always waits a little for credits, so the count must be of the order of its packets.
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
                .warning(Side::Path, "the fabric told the sender to slow down: other traffic shares a link, a link between switches is slower, or the receiver cannot keep up")
                .all_evidence(evidence)
                .fix("to tell: `rdmakit check` on the receiver alone shows its own limit, and one against a host on the same switch leaves out the uplinks")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::path::fixtures::{best, two_roce_hosts};

    type Growth<'a> = &'a [(&'a str, u64)];

    fn with<T>(local: Growth, remote: Growth, look: impl FnOnce(&Traffic) -> T) -> T {
        let growth =
            Pair { local: local.iter().copied().collect(), remote: remote.iter().copied().collect() };
        look(&Traffic { path: &best(&two_roce_hosts()), growth, packets: 10_000_000, shared: false })
    }

    fn impairments(local: Growth, remote: Growth) -> Vec<String> {
        with(local, remote, |traffic| {
            traffic
                .impairments(false)
                .iter()
                .map(|f| format!("{:?} {}: {}", f.severity, f.kind.id, f.summary))
                .collect()
        })
    }

    const LOSING: Growth = &[("sent_pkts", 5102), ("completer_retry_err", 30), ("rcvd_seq_err", 30)];

    #[test]
    fn loss_has_a_rate_and_a_direction() {
        let found = impairments(
            LOSING,
            &[("rcvd_pkts", 5055), ("out_of_seq_request", 30), ("udp_in_datagrams", 5055)],
        );
        assert_eq!(found, ["Warning lossy-fabric: 0.921% of the packets from node1 to node2 are lost"]);
        let found = impairments(&[("out_of_sequence", 900)], &[("packet_seq_err", 900)]);
        assert!(
            found.len() == 1 && found[0].contains("from node2 to node1") && found[0].contains("0.00900%"),
            "{found:?}"
        );
    }

    #[test]
    fn corruption_is_named_only_where_the_counters_tell() {
        let with_udp = |delivered| {
            impairments(LOSING, &[("rcvd_pkts", 5055), ("udp_in_datagrams", delivered)]).remove(0)
        };
        assert!(with_udp(5100).contains("packet-corruption"));
        assert!(with_udp(9000).contains("lossy-fabric") && with_udp(9000).contains("corruption"));
    }

    #[test]
    fn what_is_no_loss_is_not_called_loss() {
        let queueing = (
            &[("sent_pkts", 6296), ("completer_retry_err", 24)],
            &[("rcvd_pkts", 6296), ("duplicate_request", 3096)],
        );
        assert_eq!(impairments(queueing.0, queueing.1), [""; 0]);
        assert_eq!(
            impairments(&[("sent_pkts", 90_000), ("completer_retry_err", 4)], &[("rcvd_pkts", 5000)]),
            [""; 0],
            "traffic to a third host"
        );
        assert_eq!(impairments(&[("packet_seq_err", 1), ("local_ack_timeout_err", 1)], &[]), [""; 0]);
        assert!(impairments(&[("packet_seq_err", 4)], &[])[0].starts_with("Note"));
        assert!(
            impairments(LOSING, &[("rcvd_pkts", 5055), ("socket_overruns", 9)])[0]
                .starts_with("Note soft-overrun")
        );
        assert!(impairments(LOSING, &[("rcvd_pkts", 5102)])[0].contains("out of order"));
        assert_eq!(
            impairments(&[("sent_pkts", 11_666), ("rcvd_seq_err", 18)], &[("rcvd_pkts", 11_666)]),
            [""; 0]
        );
    }

    #[test]
    fn a_slow_receiver_is_not_blamed_on_the_fabric() {
        let rxe: (Growth, Growth) = (
            &[("sent_pkts", 860), ("rcvd_seq_err", 23), ("rcvd_rnr_err", 25)],
            &[("rcvd_pkts", 860), ("out_of_seq_request", 23), ("send_rnr_err", 25)],
        );
        let mlx5: (Growth, Growth) =
            (&[("packet_seq_err", 40)], &[("out_of_sequence", 40), ("out_of_buffer", 40)]);
        let only_reported: (Growth, Growth) = (&[("packet_seq_err", 40), ("rnr_nak_retry_err", 40)], &[]);
        for (local, remote) in [rxe, mlx5, only_reported] {
            assert_eq!(impairments(local, remote), [""; 0]);
            let found = with(local, remote, |traffic| traffic.slow_receiver()).unwrap();
            assert_eq!((found.kind.id, found.side), ("receiver-not-ready", Side::Remote));
        }
        let with_loss =
            impairments(&[("packet_seq_err", 940)], &[("out_of_sequence", 940), ("out_of_buffer", 40)]);
        assert!(with_loss[0].contains("900 gaps"), "{with_loss:?}");
        assert!(with(LOSING, &[], |traffic| traffic.slow_receiver().is_none()));
    }

    #[test]
    fn trouble_on_a_link_is_placed_on_its_host() {
        assert!(
            impairments(&[], &[("symbol_error", 40)])[0].contains("link-flap-errors: mlx5_bond_0/1 on node2")
        );
        let upheaval = |local, remote| {
            with(local, remote, |traffic| {
                traffic.upheaval(true).map(|finding| (finding.kind.id, finding.side))
            })
        };
        assert_eq!(
            upheaval(&[("bond_active_member", 1), ("carrier_changes", 2)], &[]),
            Some(("bond-failover", Side::Local))
        );
        assert_eq!(upheaval(&[], &[("link_downed", 1)]), Some(("link-flap-errors", Side::Remote)));
        assert_eq!(upheaval(&[("link_downed", 0)], &[]), None);
    }

    #[test]
    fn congestion_needs_more_than_a_trickle() {
        assert!(with(&[("rp_cnp_handled", 5000)], &[], |traffic| traffic.congestion().is_some()));
        assert!(with(&[("rp_cnp_handled", 2), ("port_xmit_wait", 70_000)], &[], |traffic| traffic
            .congestion()
            .is_none()));
    }
}
