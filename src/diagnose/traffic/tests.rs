//! Tests of the counter rules, on made-up growth.

use super::*;
use crate::path::fixtures::{best, two_roce_hosts};

type Counts<'a> = &'a [(&'a str, u64)];

fn with<T>(local: Counts, remote: Counts, look: impl FnOnce(&Traffic) -> T) -> T {
    let growth = Pair { local: local.iter().copied().collect(), remote: remote.iter().copied().collect() };
    look(&Traffic { path: &best(&two_roce_hosts()), growth, packets: 10_000_000, shared: false })
}

fn impairments(local: Counts, remote: Counts) -> Vec<String> {
    with(local, remote, |traffic| {
        traffic
            .impairments(false)
            .iter()
            .map(|f| format!("{:?} {}: {}", f.severity, f.kind.id, f.summary))
            .collect()
    })
}

const LOSING: Counts = &[("sent_pkts", 5102), ("completer_retry_err", 30), ("rcvd_seq_err", 30)];

#[test]
fn loss_has_a_rate_and_a_direction() {
    let found =
        impairments(LOSING, &[("rcvd_pkts", 5055), ("out_of_seq_request", 30), ("udp_in_datagrams", 5055)]);
    assert_eq!(found, ["Warning lossy-fabric: 0.921% of the packets from node1 to node2 are lost"]);
    let found = impairments(&[("out_of_sequence", 900)], &[("packet_seq_err", 900)]);
    assert!(
        found.len() == 1 && found[0].contains("from node2 to node1") && found[0].contains("0.00900%"),
        "{found:?}"
    );
}

#[test]
fn corruption_is_named_only_where_the_counters_tell() {
    let with_udp =
        |delivered| impairments(LOSING, &[("rcvd_pkts", 5055), ("udp_in_datagrams", delivered)]).remove(0);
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
        assert!(traffic.link_change(true).is_none());
        assert_eq!(traffic.member_flap().unwrap().kind.id, "bond-degraded");
    });
    let and_back = [("bond_link_failures", 1), ("bond_active_member", 0), ("bond_active_link_failures", 1)];
    assert!(with(&and_back, &[], |traffic| traffic.link_change(true).is_some()));
    with(&[("bond_link_failures", 1)], &[], |traffic| {
        assert!(
            traffic.link_change(true).is_some() && traffic.member_flap().is_none(),
            "LACP has no active member"
        );
    });
}

#[test]
fn a_slow_receiver_is_not_blamed_on_the_fabric() {
    let rxe: (Counts, Counts) = (
        &[("sent_pkts", 860), ("rcvd_seq_err", 23), ("rcvd_rnr_err", 25)],
        &[("rcvd_pkts", 860), ("out_of_seq_request", 23), ("send_rnr_err", 25)],
    );
    let mlx5: (Counts, Counts) =
        (&[("rnr_nak_retry_err", 40)], &[("out_of_sequence", 40), ("out_of_buffer", 40)]);
    for (local, remote) in [rxe, mlx5] {
        assert_eq!(impairments(local, remote), [""; 0]);
        let found = with(local, remote, |traffic| traffic.slow_receiver()).unwrap();
        assert_eq!((found.kind.id, found.side), ("receiver-not-ready", Side::Remote));
    }
    let beside_a_job: (Counts, Counts) =
        (&[("packet_seq_err", 900)], &[("out_of_sequence", 900), ("out_of_buffer", 5000)]);
    assert!(impairments(beside_a_job.0, beside_a_job.1)[0].contains("900 gaps"));
    assert!(with(beside_a_job.0, beside_a_job.1, |traffic| traffic.slow_receiver().is_none()));
}

#[test]
fn trouble_on_a_link_is_placed_on_its_host() {
    assert!(
        impairments(&[], &[("symbol_error", 40)])[0].contains("link-flap-errors: mlx5_bond_0/1 on node2")
    );
    let link_change = |local, remote| {
        with(local, remote, |traffic| {
            traffic.link_change(true).map(|finding| (finding.kind.id, finding.side))
        })
    };
    assert_eq!(
        link_change(&[("bond_active_member", 1), ("carrier_changes", 2)], &[]),
        Some(("bond-failover", Side::Local))
    );
    assert_eq!(link_change(&[], &[("link_downed", 1)]), Some(("link-flap-errors", Side::Remote)));
    assert_eq!(link_change(&[("link_downed", 0)], &[]), None);
}

#[test]
fn congestion_needs_more_than_a_trickle() {
    assert!(with(&[("rp_cnp_handled", 5000)], &[], |traffic| traffic.congestion().is_some()));
    assert!(with(&[("rp_cnp_handled", 2), ("port_xmit_wait", 70_000)], &[], |traffic| traffic
        .congestion()
        .is_none()));
}
