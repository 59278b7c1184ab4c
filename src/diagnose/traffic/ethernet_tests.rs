//! Tests of the rules for cables, pauses, discards and unread counters, on one second of made-up growth.

use super::*;
use crate::diagnose::speed::JudgedMeasurement;
use crate::diagnose::speed::tests::judged;
use crate::model::Op;
use crate::path::fixtures::{best, pfc_on, two_roce_hosts};

type Counts<'a> = &'a [(&'a str, u64)];

/// A path of 100 Gb/s from node1 to node2, in priority 3.
fn lossless() -> Path {
    let priorities = Pair { local: Some(pfc_on(3)), remote: Some(pfc_on(3)) };
    Path { traffic_class: 106, priorities, ..best(&two_roce_hosts()) }
}

fn traffic<'a>(path: &'a Path, local: Counts, remote: Counts) -> Traffic<'a> {
    let growth = Pair { local: local.iter().copied().collect(), remote: remote.iter().copied().collect() };
    Traffic { path, growth, packets: 10_000_000, shared: false }
}

/// Each finding's severity, id, and the host and interface that it blames.
fn blame(findings: &[Finding]) -> Vec<String> {
    let describe = |finding: &Finding| {
        let subject = finding.subject.clone().unwrap_or_default();
        let place =
            subject.host.zip(subject.interface).map(|(host, interface)| format!(" {host} {interface}"));
        format!("{:?} {}{}", finding.severity, finding.kind.id, place.unwrap_or_default())
    };
    findings.iter().map(describe).collect()
}

fn impairments(local: Counts, remote: Counts) -> Vec<Finding> {
    traffic(&lossless(), local, remote).impairments(false)
}

/// Writes at 43% of the ceiling.
fn slow() -> JudgedMeasurement {
    judged(4_800.0)
}

fn pauses(local: Counts, remote: Counts) -> Vec<Finding> {
    traffic(&lossless(), local, remote).pauses(&[slow()])
}

const LOSING: Counts = &[("packet_seq_err", 2000)];

#[test]
fn every_makers_loss_and_congestion_are_read() {
    let path = lossless();
    for (reported, seen, notified) in [
        ("packet_seq_err", "out_of_sequence", "rp_cnp_handled"),
        ("seq_err_naks_rcvd", "oos_drop_count", "rx_cnp_pkts"),
        ("req_rx_pkt_seq_err", "resp_rx_outouf_seq", "rx_rdma_cnp_pkts"),
        ("requester_oos_nak", "responder_oos", "received_cnps"),
    ] {
        for found in [impairments(&[(reported, 900)], &[]), impairments(&[], &[(seen, 900)])] {
            assert!(found[0].summary.contains("from node1 to node2 are lost or reordered: 900"), "{found:?}");
        }
        assert!(traffic(&path, &[(notified, 5000)], &[]).congestion().is_some());
    }
    let one_mark_counted_twice = [("np_ecn_marked_roce_packets", 60), ("np_cnp_sent", 60)];
    assert!(traffic(&path, &[], &one_mark_counted_twice).congestion().is_none());
}

#[test]
fn a_bad_cable_is_named_by_its_bond_member_in_place_of_the_fabric() {
    for crc in ["rx_crc_errors_phy", "rx_fcs_err_frames", "rx_crc_errors.nic", "frames_rx_bad_fcs"] {
        let found = impairments(LOSING, &[(&format!("{crc}@eth0"), 0), (&format!("{crc}@eth1"), 2100)]);
        assert_eq!(blame(&found), ["Warning link-flap-errors node2 eth1"]);
        assert!(found[0].fix.starts_with("if a switch port"), "CRC errors may come from further up");
    }
    let found = impairments(LOSING, &[("rx_pcs_symbol_err_phy@eth0", 40_000)]);
    assert_eq!(blame(&found), ["Warning link-flap-errors node2 eth0"]);
    assert!(found[0].fix.starts_with("clean") && found[0].fix.contains("interrupts"), "{found:?}");
}

#[test]
fn damage_that_cost_little_is_not_the_cause() {
    let corrected = [("rx_corrected_bits_phy@eth0", 1 << 40), ("rx_fec_corrected_blocks@eth0", 1 << 30)];
    assert_eq!(impairments(&[], &corrected), []);
    for harmless in [("rx_crc_errors_phy@eth0", 4), ("rx_pcs_symbol_err_phy@eth0", 900)] {
        assert_eq!(blame(&impairments(&[], &[harmless])), ["Note link-flap-errors node2 eth0"]);
    }
    let found = impairments(LOSING, &[("rx_crc_errors_phy@eth0", 50)]);
    assert_eq!(blame(&found), ["Warning link-flap-errors node2 eth0", "Warning lossy-fabric"]);
    let path = lossless();
    let idle_errors = traffic(&path, &[], &[("rx_pcs_symbol_err_phy@eth0", 900)]);
    assert_eq!(idle_errors.impairments(true), [], "errors that cost no packet did not fail the run");
    let explains = |local, crc| {
        let traffic = traffic(&path, local, &[("rx_crc_errors_phy@eth0", crc)]);
        traffic.could_slow_the_test(&traffic.impairments(false)[0])
    };
    assert_eq!([explains(&[], 50), explains(LOSING, 50), explains(&[], 5000)], [false, false, true]);
}

#[test]
fn discards_blame_the_receiver_only_if_they_account_for_rdmas_loss() {
    let discards = |count| [("rx_discards_phy@eth0", count), ("rx_prio3_discards@eth0", count)];
    assert_eq!(blame(&impairments(LOSING, &discards(9000))), ["Warning receiver-discarding node2 eth0"]);
    assert_eq!(blame(&impairments(LOSING, &discards(600))), ["Warning lossy-fabric"]);
    assert_eq!(impairments(&[], &discards(9000)), [], "TCP's packets");
    let at_the_sender = [LOSING, &discards(9000)].concat();
    assert_eq!(blame(&impairments(&at_the_sender, &[])), ["Warning lossy-fabric"]);
}

#[test]
fn pauses_are_traced_to_the_receiver_or_else_the_fabric() {
    for (received, sent) in [
        ("rx_prio3_pause_duration@eth0", "tx_prio3_pause_duration@eth1"),
        ("rx_global_pause_duration@eth0", "tx_global_pause_duration@eth1"),
        ("pfc_pri3_rx_duration_us@eth0", "pfc_pri3_tx_duration_us@eth1"),
        ("rx_pripause_3_1us_count@eth0", "tx_pripause_3_1us_count@eth1"),
    ] {
        let paused = [(received, 400_000)];
        assert_eq!(blame(&pauses(&paused, &[(sent, 380_000)])), ["Warning receiver-pausing node2 eth1"]);
        let found = pauses(&paused, &[(sent, 20)]);
        assert_eq!(blame(&found), ["Warning sender-paused node1 eth0"]);
        assert!(found[0].side == Side::Path && found[0].summary.contains("for 40% of"), "{found:?}");
        assert!(found[0].evidence[0].contains("node2 sent too few"), "{found:?}");
        assert!(pauses(&paused, &[])[0].evidence[0].contains("were not read"));
    }
}

#[test]
fn pauses_that_cannot_explain_the_figure_are_left_out() {
    let paused: Counts = &[("rx_prio3_pause_duration@eth0", 400_000)];
    assert_eq!(pauses(&[("rx_prio3_pause_duration@eth0", 9000), ("rx_prio3_pause@eth0", 90_000)], &[]), []);
    assert_eq!(
        pauses(&[("rx_prio5_pause_duration@eth0", 900_000), ("rx_pause_ctrl_phy@eth0", 9000)], &[]),
        []
    );
    assert_eq!(pauses(&[("link_xoff_rx.nic@eth0", 50)], &[]), []);
    assert_eq!(pauses(&[], paused), [], "the data went the other way");
    let (mut path, mut read) = (lossless(), slow());
    read.measurement.plan.op = Op::Read;
    assert_eq!(blame(&traffic(&path, &[], paused).pauses(&[read])), ["Warning sender-paused node2 eth0"]);
    assert_eq!(traffic(&path, paused, &[]).pauses(&[judged(10_800.0)]), [], "a figure that passes");
    path.ends.local.port.data_gbps = Some(400.0);
    assert_eq!(traffic(&path, paused, &[]).pauses(&[slow()]), [], "a fast port is paused by design");
}

#[test]
fn pauses_of_unknown_length_or_priority_are_only_noted() {
    let found = pauses(&[("rx_priority_3_xoff.nic@eth0", 2000)], &[]);
    assert_eq!(blame(&found), ["Note sender-paused node1 eth0"]);
    assert!(found[0].summary.contains("at most 67%"), "{found:?}");
    let path = best(&two_roce_hosts());
    let found = traffic(&path, &[("rx_prio3_pause_duration@eth0", 990_000)], &[]).pauses_in_failure();
    assert_eq!(blame(&found), ["Note sender-paused node1 eth0"]);
    assert!(found[0].summary.contains("may not be the test's"), "{found:?}");
}

#[test]
fn what_a_driver_does_not_count_is_said_to_be_unread() {
    let mlx5 = [
        "out_of_sequence",
        "local_ack_timeout_err",
        "rp_cnp_handled",
        "rx_pause_ctrl_phy@eth0",
        "rx_crc_errors_phy@eth0",
        "rx_discards_phy@eth0",
    ]
    .map(|name| (name, 0));
    let irdma =
        ["cnpHandled", "ip4InDiscards", "link_xoff_rx.nic@e", "rx_crc_errors.nic@e", "rx_dropped.nic@e"]
            .map(|name| (name, 7));
    let path = lossless();
    assert_eq!(traffic(&path, &mlx5, &mlx5).unread(), None);
    let found = traffic(&path, &mlx5, &irdma).unread().unwrap();
    assert!(found.summary.ends_with(": packet loss, time-outs of mlx5_bond_0/1 on node2"), "{found:?}");
    assert!(found.side == Side::Remote && found.evidence[0].contains("ip4InDiscards +7"), "{found:?}");
    let found = traffic(&path, &mlx5[..3], &mlx5[..3]).unread().unwrap();
    assert!(found.summary.ends_with(": pauses, CRC errors, discards of either port"), "{found:?}");
}
