//! What the growth of both ports' counters says about a test.
//!
//! Counters belong to a device, so other programs' traffic is in them too. A single retry proves nothing.

use super::kinds::*;
use super::{Finding, Severity, Side};
use crate::host::counters::{self, Counters};
use crate::path::{Host, Pair, Path};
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
/// Loss below this share cannot take a link down to where it fails, unless it causes time-outs.
const COSTLY: f64 = 1e-4;
/// The most packets that one drop from a socket stands for, with GRO.
const BATCH: u64 = 64;

/// Software devices' packets pass through the kernel's queues for each CPU, which swap up to this share of them.
const CPU_REORDERING: f64 = 5e-3;

const NOT_ONLY_OURS: &str = "the counters include other programs' traffic on these devices";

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
        // A repeat that arrives when its queue pair has gone was not lost on the way.
        let late = self.sum(from.other(), &["stray_pkts"]);
        let received = self.growth[from.other()].get("rcvd_pkts").map(|count| count.saturating_add(late));
        self.growth[from].get("sent_pkts").zip(received)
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
            if let Some(evidence) = self.grown(host, FAILOVERS).filter(|_| !self.kept_its_member(host)) {
                let ending = if failed { ", which ended the run" } else { "" };
                let finding = BOND_FAILOVER.at(severity, host, format!("the bond under {} on {name} failed over{ending}", end.port));
                return Some(finding.evidence(evidence).fix(format!("find the member that lost its link in /proc/net/bonding (for {interface}), and check its cable and switch port")));
            }
            let finding = LINK_FLAP_ERRORS.at(severity, host, format!("the link of {} on {name} went down and came back", end.port));
            Some(finding.evidence(self.grown(host, FLAPS)?).fix("reseat or replace the cable and its modules; see the switch's log for the same moment"))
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
                .fix("give the receiver an idle core, or more receives with a larger `-t`; `--op write` needs none")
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
        (!self.path.is_software() && self.retries() >= SEVERAL && longest_round_trip_us >= TIME_OUT_US).then(|| {
            let summary = format!(
                "requests timed out and were sent again: packets between {} and {} are lost, or held up for long",
                self.name(Host::Local),
                self.name(Host::Remote)
            );
            LOSSY_FABRIC
                .warning(Side::Path, summary)
                .all_evidence([Host::Local, Host::Remote].into_iter().filter_map(|host| self.grown(host, RETRIES)))
                .evidence(format!("the longest round trip took {} us", figure(longest_round_trip_us)))
                .fix("`rdmakit check` shows the direction and the rate of loss")
        })
    }

    fn loss(&self, from: Host, severity: Severity) -> Option<Finding> {
        let to = from.other();
        let way = format!("from {} to {}", self.name(from), self.name(to));
        // Whoever received more than was sent has counted another sender's packets.
        let missing = self
            .tally(from)
            .filter(|&(sent, received)| !self.shared && received.saturating_sub(sent) < SEVERAL)
            .map(|(sent, received)| (sent.saturating_sub(received), sent));
        // The kernel counts a bad checksum as a drop from the socket too.
        let overruns =
            self.sum(to, &["socket_overruns"]).saturating_sub(self.sum(to, &[counters::UDP_BAD_CHECKSUMS]));
        let unexplained =
            missing.map_or(0, |(missing, _)| missing.saturating_sub(overruns.saturating_mul(BATCH)));
        if overruns > 0 && unexplained < MANY {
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
        let (gaps, retries) = (self.gaps(from), self.retries());
        let evidence = [
            self.describe_tally(from),
            self.grown(from, &[GAPS_REPORTED, RETRIES].concat()),
            self.grown(to, &[GAPS_SEEN, GAPS_IN_ANSWERS].concat()),
        ];
        // Every lost packet belongs to a retry, which repeats at most a window. More than that went to somebody else.
        let finding = match missing.filter(|&(missing, _)| missing <= retries.saturating_mul(1024)) {
            Some((missing @ SEVERAL.., sent)) if gaps >= SEVERAL || retries >= SEVERAL => self
                .vanished(to, (missing, sent), &way, severity)
                .all_evidence((gaps < SEVERAL).then(|| NOT_ONLY_OURS.into())),
            Some((_, sent)) if gaps >= MANY && gaps as f64 > CPU_REORDERING * sent as f64 => LOSSY_FABRIC
                .at(severity, Side::Path, format!("packets {way} arrive out of order, and RoCE sends everything after each such one again"))
                .fix("have the switches and bonds balance by flow rather than by packet"),
            None if gaps >= if self.path.is_software() { MANY } else { SEVERAL } => {
                let share = gaps as f64 / self.tally(from).map_or(0, |(sent, _)| sent).max(self.packets).max(gaps) as f64;
                let harmless = if self.path.is_software() { CPU_REORDERING } else { HARMLESS };
                let severity = if share < harmless && severity != Severity::Error { Severity::Note } else { severity };
                let summary = format!("packets {way} are lost or reordered: {gaps} gaps, or about {}% of the test's packets", figure(100.0 * share));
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
                .at(severity, Side::Path, format!("{percent}% of the packets {way} arrive damaged, and are sent again"))
                .all_evidence(damaged.map(|count| format!("{count} packets reached {} and failed their checksum", self.name(to))))
                .fix("look for CRC errors on each interface and switch port of the path, and replace the cable or module where they start"),
            Some(..=0.15) if self.sum(to, &["icrc_errors", counters::UDP_BAD_CHECKSUMS]) < SEVERAL => lossy("lost"),
            _ => lossy("lost or damaged; the counters cannot tell loss from corruption")
                .evidence("to tell: loss shows as drops on the switch ports, corruption as CRC errors"),
        }
    }

    fn loss_fix(&self) -> String {
        let look = "look for drops and rate limits on each interface and switch port of the path";
        match self.path.traffic_class {
            _ if self.path.is_software() => look.into(),
            _ if self.path.ends.local.port.link_layer == LinkLayer::Infiniband => {
                "look for bit errors and discards on the links of the route, with `ibtracert` and `ibqueryerrors`".into()
            }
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
        let late = &[("sent_pkts", 900), ("completer_retry_err", 3), ("local_ack_timeout_err", 3)];
        assert_eq!(impairments(late, &[("rcvd_pkts", 700), ("stray_pkts", 200)]), [""; 0]);
        assert!(impairments(LOSING, &[("rcvd_pkts", 5102)])[0].contains("out of order"));
        assert_eq!(
            impairments(&[("sent_pkts", 11_666), ("rcvd_seq_err", 18)], &[("rcvd_pkts", 11_666)]),
            [""; 0]
        );
    }

    #[test]
    fn an_overrun_hides_neither_corruption_nor_loss() {
        let damaged =
            [("rcvd_pkts", 5055), ("icrc_errors", 0), ("socket_overruns", 45), ("udp_in_csum_errors", 45)];
        assert!(impairments(LOSING, &damaged)[0].starts_with("Warning packet-corruption"));
        // Damage to a header loses the packet before any checksum is tested.
        let both = [("rcvd_pkts", 4800), ("icrc_errors", 0), ("udp_in_csum_errors", 30)];
        assert!(impairments(LOSING, &both)[0].contains("lost or damaged"));
        let lost = [("rcvd_pkts", 4800), ("icrc_errors", 0), ("socket_overruns", 1)];
        assert!(impairments(LOSING, &lost)[0].starts_with("Warning lossy-fabric"));
    }

    #[test]
    fn a_third_hosts_packets_do_not_turn_loss_into_reordering() {
        let found = impairments(LOSING, &[("rcvd_pkts", 5115)]);
        assert!(found[0].contains("lost or reordered"), "{found:?}");
    }

    #[test]
    fn time_outs_count_only_if_the_test_felt_one() {
        let felt = |local, us| with(local, &[], |traffic| traffic.time_outs(us).is_some());
        assert!(felt(&[("local_ack_timeout_err", 20)], 540_000.0));
        assert!(!felt(&[("local_ack_timeout_err", 20)], 12.0) && !felt(&[], 540_000.0));
    }

    #[test]
    fn a_few_gaps_explain_no_failing_figure() {
        let costly = |local| with(local, &[], |traffic| traffic.loss_is_costly());
        assert!(!costly(&[("packet_seq_err", 12)]));
        assert!(
            costly(&[("packet_seq_err", 12_000)])
                && costly(&[("packet_seq_err", 12), ("local_ack_timeout_err", 4)])
        );
    }

    #[test]
    fn a_standby_members_flap_is_no_failover() {
        with(&[("bond_link_failures", 1), ("bond_active_member", 0)], &[], |traffic| {
            assert!(traffic.upheaval(true).is_none());
            assert_eq!(traffic.member_flap().unwrap().kind.id, "bond-degraded");
        });
        let and_back =
            [("bond_link_failures", 1), ("bond_active_member", 0), ("bond_active_link_failures", 1)];
        assert!(with(&and_back, &[], |traffic| traffic.upheaval(true).is_some()));
        with(&[("bond_link_failures", 1)], &[], |traffic| {
            assert!(
                traffic.upheaval(true).is_some() && traffic.member_flap().is_none(),
                "LACP has no active member"
            );
        });
    }

    #[test]
    fn a_slow_receiver_is_not_blamed_on_the_fabric() {
        let rxe: (Growth, Growth) = (
            &[("sent_pkts", 860), ("rcvd_seq_err", 23), ("rcvd_rnr_err", 25)],
            &[("rcvd_pkts", 860), ("out_of_seq_request", 23), ("send_rnr_err", 25)],
        );
        let mlx5: (Growth, Growth) =
            (&[("rnr_nak_retry_err", 40)], &[("out_of_sequence", 40), ("out_of_buffer", 40)]);
        for (local, remote) in [rxe, mlx5] {
            assert_eq!(impairments(local, remote), [""; 0]);
            let found = with(local, remote, |traffic| traffic.slow_receiver()).unwrap();
            assert_eq!((found.kind.id, found.side), ("receiver-not-ready", Side::Remote));
        }
        let beside_a_job: (Growth, Growth) =
            (&[("packet_seq_err", 900)], &[("out_of_sequence", 900), ("out_of_buffer", 5000)]);
        assert!(impairments(beside_a_job.0, beside_a_job.1)[0].contains("900 gaps"));
        assert!(with(beside_a_job.0, beside_a_job.1, |traffic| traffic.slow_receiver().is_none()));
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
