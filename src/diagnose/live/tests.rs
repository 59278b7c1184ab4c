//! Tests of the live rules on made-up samples, for what a recorded tree cannot show.

use super::counters::{Rules, Tallies};
use super::*;
use crate::host::live::PortFacts;
use crate::model::Severity;
use rdmakit_verbs::LinkLayer;

/// The findings in the last of several seconds, each with the growth of these counters.
fn found(seconds: u32, counters: &[(&str, u64)]) -> Vec<(&'static str, Severity)> {
    let facts = PortFacts {
        device: Name::new("mlx5_0"),
        number: 1,
        netdev: None,
        link_layer: LinkLayer::Ethernet,
        software: false,
        virtual_function: false,
        pci: None,
        firmware: None,
        rate_gbps: Some(400.0),
        link_gbps: Some(400.0),
        ceiling_gbps: Some(400.0),
        has_address: true,
    };
    let (growth, mut tallies) = (counters.iter().copied().collect(), Tallies::default());
    let rules = Rules { host: &Name::new("node1"), facts: &facts, growth: &growth };
    let all =
        (0..seconds).map(|_| [rules.link_errors(&mut tallies), rules.host_errors(&mut tallies)].concat());
    all.fold(Vec::new(), |_, last| last).iter().map(|finding| (finding.kind.id, finding.severity)).collect()
}

#[test]
fn a_busy_healthy_port_has_no_finding() {
    let busy = [
        ("port_xmit_data", 12_000_000_000),
        ("packet_seq_err", 5),
        ("rp_cnp_handled", 90_000),
        ("rx_prio3_pause@eth0", 50_000),
        ("rx_prio3_pause_duration@eth0", 80_000),
        ("rx_corrected_bits_phy@eth0", 1_000_000),
        ("rx_discards_phy@eth0", 40),
        ("out_of_buffer", 900),
        ("out_of_sequence", 900),
        ("aer_dev_correctable", 1),
    ];
    assert_eq!(found(100, &busy), []);
}

#[test]
fn each_fault_has_its_finding() {
    use Severity::*;
    for (seconds, counters, expected) in [
        (1, &[("packet_seq_err", 5)][..], ("lossy-fabric", Warning)),
        (3, &[("local_ack_timeout_err", 1)], ("lossy-fabric", Warning)),
        (1, &[("out_of_sequence", 50), ("rx_prio3_discards@eth0", 70)], ("receiver-discarding", Warning)),
        (3, &[("rx_crc_errors_phy@eth0", 1)], ("link-flap-errors", Warning)),
        (1, &[("rx_prio3_pause_duration@eth0", 600_000)], ("sender-paused", Warning)),
        (1, &[("tx_prio3_pause_duration@eth0", 600_000)], ("receiver-pausing", Warning)),
        (1, &[("link_xoff_rx.nic@eth0", 9000)], ("sender-paused", Note)),
        (1, &[("aer_dev_nonfatal", 1)], ("adapter-fault", Warning)),
        (1, &[("bond_link_failures", 1)], ("bond-degraded", Warning)),
    ] {
        assert_eq!(found(seconds, counters), [expected], "{counters:?}");
    }
    assert_eq!(found(1, &[("symbol_error", 1), ("local_ack_timeout_err", 1)]), []);
}

#[test]
fn a_flap_starts_a_finding_beside_bit_errors() {
    use crate::diagnose::kinds::LINK_FLAP_ERRORS;
    let mut episodes = Episodes::default();
    let started = ["damaged bits", "went down", "damaged bits"].map(|summary| {
        let seen = [(LINK_FLAP_ERRORS.warning(Side::Local, summary), QUIET_SAMPLES)];
        episodes.advance(SystemTime::now(), seen.into_iter()).0.len()
    });
    assert_eq!(started, [1, 1, 0]);
}

#[test]
fn a_slow_driver_is_blamed_only_once_it_is_stuck() {
    let mut judge = Judge::new(Name::new("node1"), Vec::new(), None);
    let mut started = |stuck_for| {
        let device = DeviceSample { name: Name::new("mlx5_0"), ports: None, stuck_for };
        judge
            .judge(SystemTime::now(), vec![device], None)
            .started
            .iter()
            .map(|one| one.kind.id)
            .collect::<Vec<_>>()
    };
    let stuck = Some(Duration::from_secs(6));
    assert_eq!([None, stuck, stuck].map(&mut started), [vec![], vec!["adapter-fault"], vec![]]);
}
