//! Tests of the soft engine's timers and limits, and of what a hostile peer cannot do.

use super::super::window;
use super::network::{DEPTH, MEMORY, Network};
use crate::request::Operation;
use crate::soft::wire::icrc::{self, Flow};
use crate::{AsyncEvent, Mtu, Status};
use std::time::Duration;

fn post_write(network: &mut Network, id: u64, len: usize) {
    let [near, far] = &mut network.hosts;
    near.memory(0, len).fill(0xaa);
    near.post(id, Operation::Write(far.remote(0)), near.local(0, len), None);
}

/// Gives a changed datagram a valid ICRC again.
fn recompute_icrc(network: &Network, from: std::net::SocketAddr, id: u16, datagram: &mut [u8]) {
    let (covered, trailer) = datagram.split_last_chunk_mut().unwrap();
    *trailer = icrc::compute(&Flow { from, to: network.hosts[1].address }, id, covered);
}

#[test]
fn a_dead_path_fails_after_exactly_its_retries() {
    let mut network = Network::new(0, false, 0, |connection| connection.retries = 3);
    network.faults.loss = 1.0;
    (0..3).for_each(|id| post_write(&mut network, id, 8));
    let start = network.now;
    network.run();
    assert_eq!(network.hosts[0].statuses(), [Status::RETRY_EXCEEDED, Status::FLUSHED, Status::FLUSHED]);
    assert_eq!(network.now - start, 4 * Duration::from_nanos(4096 << 14));
    assert_eq!(network.hosts[0].engine.shared.counters.sent_pkts, 4 * 3);
}

#[test]
fn a_send_waits_for_a_receive_at_the_pace_that_the_peer_asks() {
    let mut network = Network::plain();
    let near = &mut network.hosts[0];
    near.post(1, Operation::Send, near.local(0, 5000), None);
    network.run_for(Duration::from_secs(1));
    // Code 12 is 0.64 ms, and the round trip adds 0.01.
    assert_eq!(network.hosts[0].engine.shared.counters.rcvd_rnr_err, 1 + 999_990 / 650);
    assert_eq!(network.hosts[0].statuses(), []);
    let far = &mut network.hosts[1];
    far.post_recv(2, far.local(0, 5000));
    network.run();
    assert_eq!(network.hosts[0].statuses(), [Status::SUCCESS]);
    assert_eq!(network.hosts[1].completions[0].received_bytes(), Some(5000));
}

#[test]
fn what_is_in_flight_fits_the_usual_socket_buffer() {
    for (mtu, len) in [(Mtu::B4096, 1 << 20), (Mtu::B1024, 70_000), (Mtu::B256, 20_000), (Mtu::B4096, 8)] {
        for read in [false, true] {
            let mut network = Network::new(0, false, 0, |connection| {
                (connection.mtu, connection.initiator_depth, connection.responder_resources) = (mtu, 16, 16);
            });
            let [near, far] = &mut network.hosts;
            let operation =
                if read { Operation::Read(far.remote(0)) } else { Operation::Write(far.remote(0)) };
            let count = DEPTH.min((MEMORY / len) as u32);
            (0..count).for_each(|id| near.post(id.into(), operation, near.local(0, len), None));
            network.run();
            assert_eq!(network.hosts[0].statuses(), vec![Status::SUCCESS; count as usize]);
            assert!(
                network.peak_charge <= window::limit(window::USUAL_BUFFER),
                "{mtu} {len}: {}",
                network.peak_charge
            );
        }
    }
}

#[test]
fn unequal_mtus_are_an_invalid_request() {
    let mut network = Network::new(0, false, 0, |connection| {
        let towards_the_first = connection.path.global.unwrap().remote_gid.octets()[15] == 1;
        connection.mtu = if towards_the_first { Mtu::B1024 } else { Mtu::B4096 };
    });
    post_write(&mut network, 1, 4096);
    network.run();
    assert_eq!(network.hosts[0].statuses(), [Status::REMOTE_INVALID_REQUEST]);
    assert_eq!(network.hosts[1].engine.poll_event(), Some(AsyncEvent::QpRequestError(network.hosts[1].qp)));
}

#[test]
fn a_packet_from_anybody_but_the_peer_is_dropped() {
    let mut network = Network::plain();
    post_write(&mut network, 1, 8);
    let mut datagram = network.capture(0).remove(0);
    for stranger in ["192.0.2.3:4791", "192.0.2.1:4792"].map(|address| address.parse().unwrap()) {
        recompute_icrc(&network, stranger, 0, &mut datagram);
        network.hosts[1].engine.handle_datagram(network.now, stranger, 0, &datagram);
    }
    assert_eq!(network.hosts[1].engine.shared.counters.stray_pkts, 2);
    assert_eq!(network.hosts[1].memory(0, 8), [0; 8]);
}

#[test]
fn only_a_foreign_peer_may_use_any_ipv4_identification() {
    for soft in [true, false] {
        let mut network = Network::new(0, false, 0, |connection| {
            connection.path.soft_peer = connection.path.soft_peer.filter(|_| soft)
        });
        post_write(&mut network, 1, 8);
        let (from, mut datagram) = (network.hosts[0].address, network.capture(0).remove(0));
        recompute_icrc(&network, from, 0x718c, &mut datagram);
        network.hosts[1].engine.handle_datagram(network.now, from, 0, &datagram);
        assert_eq!(network.hosts[1].memory(0, 8) == [0xaa; 8], !soft);
    }
}

#[test]
fn a_write_cannot_outgrow_the_length_that_was_checked() {
    let mut network = Network::plain();
    post_write(&mut network, 1, 3000);
    let (from, mut datagrams) = (network.hosts[0].address, network.capture(0));
    datagrams[0][24..28].copy_from_slice(&1500u32.to_be_bytes());
    recompute_icrc(&network, from, 0, &mut datagrams[0]);
    datagrams
        .iter()
        .for_each(|datagram| network.hosts[1].engine.handle_datagram(network.now, from, 0, datagram));
    network.run();
    assert_eq!(network.hosts[0].statuses(), [Status::REMOTE_INVALID_REQUEST]);
    assert!(network.hosts[1].memory(1500, 1500).iter().all(|&byte| byte == 0));
}

#[test]
fn a_region_that_goes_in_the_middle_of_a_read_is_not_read() {
    let mut network = Network::plain();
    let [near, far] = &mut network.hosts;
    near.post(1, Operation::Read(far.remote(0)), near.local(0, 4096), None);
    let (from, datagram) = (near.address, network.capture(0).remove(0));
    network.hosts[1].engine.handle_datagram(network.now, from, 0, &datagram);
    network.hosts[1].deregister();
    network.run();
    assert_eq!(network.hosts[0].statuses(), [Status::REMOTE_ACCESS]);
}

#[test]
fn mangled_packets_with_good_icrcs_never_panic_or_wedge_the_engine() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut network = Network::new(seed, false, 0xff_fffe, |connection| connection.rnr_retries = 2);
        for (from, to) in [(0, 1), (1, 0)] {
            let remote = network.hosts[to].remote(0);
            let host = &mut network.hosts[from];
            host.post_recv(9, host.local(0, 3000));
            host.post(1, Operation::Read(remote), host.local(0, 3000), None);
            host.post(2, Operation::Write(remote), host.local(0, 3000), None);
            host.post(3, Operation::Send, host.local(0, 3000), None);
        }
        let from = network.hosts[0].address;
        network.capture(1);
        for mut datagram in network.capture(0) {
            let place = [0, 0, 1, 11, random.usize(12..32)][random.usize(..5)];
            datagram[place] = if place == 0 { random.u8(..0x16) } else { random.u8(..) };
            datagram.truncate([20, 28, 32, 44, 4096, 4096][random.usize(..6)]);
            recompute_icrc(&network, from, 0, &mut datagram);
            network.hosts[1].engine.handle_datagram(network.now, from, 0, &datagram);
        }
        network.run();
        for host in &network.hosts {
            assert_eq!(host.completions.iter().filter(|done| done.id() < 9).count(), 3, "seed {seed}");
        }
    }
}
