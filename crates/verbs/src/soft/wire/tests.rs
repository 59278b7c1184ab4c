//! Tests of the packet format and the ICRC, against published packets and by round trips.

use super::icrc::{self, Flow};
use super::packet::Malformed;
use super::*;
use crate::request::Atomic;
use crate::{Psn, QpNumber, RemoteAddress, RemoteKey};

fn hex(text: &str) -> Vec<u8> {
    let digits: Vec<u8> = text.chars().filter_map(|c| c.to_digit(16)).map(|digit| digit as u8).collect();
    digits.chunks(2).map(|pair| pair[0] << 4 | pair[1]).collect()
}

fn flow(from: &str, to: &str) -> Flow {
    Flow { from: from.parse().unwrap(), to: to.parse().unwrap() }
}

// The five packets below are those of scapy's RoCE tests. The first was captured from a ConnectX-4 Lx.
const CNP: &str = "8100ffff4000011800000000 00000000000000000000000000000000 82fd002a";
const UC_SEND: &str = "2460ffff000000d300cf1710 4630818be28935d90e9a95505401be885e500000";
const V1_WRITE: &str = "0a70ffff0000010a80a788bc 000055d4c0726000000047b300000005 0000000001000000 e3d856bb";
const V1_ACK: &str = "1140ffff0000010900a788c0 00000005 25f0c038";

#[test]
fn icrc_matches_the_published_roce_v2_packets() {
    for (flow, id, datagram) in [
        (flow("10.0.17.1:0", "10.0.18.1:4791"), 0x718c, hex(CNP)),
        (flow("192.168.0.7:49152", "192.168.0.7:4791"), 0x0478, hex(&format!("{UC_SEND} 78f353f3"))),
        (flow("[2022::1023]:49152", "[2023::1024]:4791"), 0, hex(&format!("{UC_SEND} 3e5b743b"))),
    ] {
        let (covered, sent) = datagram.split_last_chunk().unwrap();
        assert_eq!(&icrc::compute(&flow, id, covered), sent);
        assert_eq!(icrc::verify(&flow, 0, &datagram), Some(id), "solving finds the real identification");
    }
}

/// Soft never sends RoCE v1, so the test masks the route header itself. These packets show that soft's
/// transport headers are, to the bit, what an adapter's ICRC was computed over.
#[test]
fn published_roce_v1_packets_parse_and_are_emitted_with_the_same_icrc() {
    let start = RemoteAddress { address: 0x55d4_c072_6000, key: RemoteKey(0x47b3) };
    let write = Body::Write { range: Some(Range { start, len: 5 }), last: true, immediate: None };
    let ack = Body::Ack { syndrome: Syndrome::Ack, msn: 5 };
    for (text, body, payload) in [(V1_WRITE, write, &[0, 0, 0, 0, 1][..]), (V1_ACK, ack, &[])] {
        let datagram = hex(text);
        let packet = Packet::parse(&datagram).unwrap();
        assert_eq!((packet.body, packet.payload), (body, payload));

        let mut emitted = Vec::new();
        packet.emit(&mut emitted);
        emitted[4] = 0xff;
        if body == ack {
            // That adapter gave a credit count of 0, where soft gives none.
            emitted[12] = 0;
        }
        let gid = "00000000000000000000ffff0f000002";
        let mut covered = hex(&format!("ffffffffffffffff 6fffffff {:04x} 1bff {gid} {gid}", datagram.len()));
        covered.extend(emitted);
        assert_eq!(&crc32fast::hash(&covered).to_le_bytes(), datagram.last_chunk().unwrap());
    }
}

#[test]
fn solving_finds_any_identification_at_any_length() {
    let flow = flow("192.0.2.1:50000", "192.0.2.2:4791");
    let mut random = fastrand::Rng::with_seed(1);
    for words in (3..1040).step_by(7) {
        let mut datagram: Vec<u8> = (0..4 * words).map(|_| random.u8(..)).collect();
        let id = random.u16(..);
        datagram.extend(icrc::compute(&flow, id, &datagram));
        assert_eq!(icrc::verify(&flow, random.u16(..), &datagram), Some(id));
    }
}

#[test]
fn a_flipped_bit_fails_the_icrc_unless_a_switch_may_flip_it() {
    for flow in [flow("192.0.2.1:1", "192.0.2.2:4791"), flow("[2001:db8::1]:1", "[2001:db8::2]:4791")] {
        let mut datagram = hex(UC_SEND);
        datagram.extend(icrc::compute(&flow, 0, &datagram));
        for bit in 0..8 * datagram.len() {
            let mut damaged = datagram.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(icrc::verify(&flow, 0, &damaged).is_some(), bit / 8 == 4, "bit {bit}");
        }
    }
}

#[test]
fn every_opcode_survives_a_round_trip() {
    let start = RemoteAddress { address: 0x0102_0304_0506_0708, key: RemoteKey(0x0a0b_0c0d) };
    let range = Range { start, len: 70_000 };
    let mut bodies = vec![
        Body::Read(range),
        Body::Atomic(start, Atomic::FetchAdd { add: u64::MAX - 1 }),
        Body::Atomic(start, Atomic::CompareSwap { compare: 1, swap: 2 }),
        Body::AtomicResponse { original: 1 << 40, msn: 9 },
        Body::Ack { syndrome: Syndrome::NotReady(12), msn: 0xff_ffff },
        Body::Ack { syndrome: Syndrome::Nak(Nak::RemoteAccess), msn: 1 },
    ];
    for (first, last) in [(true, false), (false, false), (false, true), (true, true)] {
        let position = Position { first, last };
        bodies.push(Body::ReadResponse { position, msn: u32::from(first || last) });
        for immediate in [None, last.then_some(0xdead_beef)] {
            bodies.push(Body::Send { position, immediate });
            bodies.push(Body::Write { range: first.then_some(range), last, immediate });
        }
    }
    let mut opcodes = std::collections::BTreeSet::new();
    for (index, body) in bodies.into_iter().enumerate() {
        let carries = matches!(body, Body::Send { .. } | Body::Write { .. } | Body::ReadResponse { .. });
        let packet = Packet {
            dest_qp: QpNumber::new(0xabcdef),
            psn: Psn::new(0xff_fffe),
            solicited: index % 2 == 0,
            ack_request: index % 3 == 0,
            body,
            payload: if carries { &b"1234567"[..index % 8] } else { &[] },
        };
        let mut datagram = Vec::new();
        packet.emit(&mut datagram);
        datagram.extend([0; icrc::LEN]);
        assert_eq!(Packet::parse(&datagram), Ok(packet));
        opcodes.insert(datagram[0]);
    }
    assert!(opcodes.into_iter().eq(0..=0x14));
}

#[test]
fn a_refused_datagram_comes_with_the_reason() {
    for (text, reason) in [
        ("", Malformed::Length),
        ("0a70ffff0000010a80a788bc 000055d4 00000000", Malformed::Length),
        ("0430ffff0000010a80a788bc 00000000", Malformed::Length),
        ("0441ffff0000010a80a788bc 00000000", Malformed::Version(1)),
        ("044080010000010a80a788bc 00000000", Malformed::Partition(0x8001)),
        (CNP, Malformed::Opcode(0x81)),
        ("1140ffff0000010900a788c0 7f000005 00000000", Malformed::Syndrome(0x7f)),
        ("1140ffff0000010900a788c0 00000005 00000000 00000000", Malformed::Payload),
    ] {
        assert_eq!(Packet::parse(&hex(text)), Err(reason), "{text}");
    }
}
