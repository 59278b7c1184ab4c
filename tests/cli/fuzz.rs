//! Property tests of the perftest and pingpong servers, against a client that sends a spoilt handshake.

use crate::compat::listening;
use crate::harness::*;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use std::io::Write;
use std::net::{Shutdown, TcpStream, UdpSocket};

/// This GID and the LID, which is soft's UDP port, are never spoilt, so packets reach only the test's socket.
const GID: [u8; 16] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 127, 0, 0, 1];

/// A field of the handshake. It is mostly `usual`, so that a case gets past the first check.
fn field(usual: impl Into<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let usual = usual.into();
    let filled = |bytes: &'static [u8]| prop::collection::vec(select(bytes), usual.len());
    prop_oneof![
        40 => Just(usual.clone()),
        2 => filled(b"0f"),
        1 => filled(b"\0\0\0\x01\x20\x7f\x80\xff"),
        1 => filled(b"+-.e9 "),
    ]
}

/// A queue pair's limit on reads, number, first packet number, remote key and buffer address.
fn numbers() -> impl Strategy<Value = [Vec<u8>; 5]> {
    ["0010", "000012", "abcdef", "00000366", "0000562c5046f000"].map(field)
}

fn preamble(verb: u32) -> impl Strategy<Value = Vec<u8>> {
    let version = select(&["5.70", "6.16", "6.24", "6.28", "6.29", "99.999", "5.6", "nan"][..]);
    let words = [0, 0, verb, 1, 0, 0, 1, 0, 0, 65_536, 0, 5, 0, 1, 5, 0].map(u32::to_be_bytes);
    let (size, block) = (|usual: u32| field(usual.to_be_bytes()), [words.as_flattened(), &[0; 256]].concat());
    (version, size(4096), size(64), field(*b"3\0"), field(block)).prop_map(
        |(version, page, line, mtu, block)| {
            let block = if ["6.28", "6.29", "99.999"].contains(&version) { block } else { Vec::new() };
            [format!("{version:\0<16}").into_bytes(), page, line, mtu, block].concat()
        },
    )
}

fn figure() -> impl Strategy<Value = u64> {
    let odd = [0.0, 1.5, -1.0, 5e-324, f64::MAX, f64::INFINITY, f64::NAN].map(f64::to_bits);
    prop_oneof![select(odd.to_vec()), select(vec![1, 65_536, (1 << 56) - 1]), any::<u64>()]
}

/// Sends the server `bytes`, up to `cut` if given, and fails unless it ends with a result or a reason.
fn survives(words: &str, mut bytes: Vec<u8>, cut: Option<Index>) -> Ended {
    let port = rdmakit_test_adapter::free_port().unwrap();
    let server = listening(rdmakit(&format!("{words} -d soft")), port);
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
    // The server may hang up before it has read it all.
    let _ = stream.write_all(&bytes).and_then(|()| stream.shutdown(Shutdown::Write));
    let ended = server.wait();
    assert!(ended.status == Some(0) || ended.status == Some(1) && !ended.stderr.is_empty(), "{ended:?}");
    ended
}

/// A UDP socket that swallows the server's packets, and its port as a LID.
fn udp_sink() -> (UdpSocket, Vec<u8>) {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let lid = format!("{:04x}", socket.local_addr().unwrap().port());
    (socket, lid.into_bytes())
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    #[test]
    fn a_perftest_server_ends_with_a_result_or_a_reason(
        (name, start) in select(&[("write", 2), ("read", 4)][..])
            .prop_flat_map(|(name, verb)| (Just(name), preamble(verb))),
        keys in prop::array::uniform5(numbers()),
        report in prop::array::uniform4(figure()),
        size in select(&[0, 65_536, (1u64 << 56) - 1][..]),
        cut in prop::option::weighted(0.2, any::<Index>()),
    ) {
        let (_machine, (_sink, lid)) = (together(), udp_sink());
        let gid = GID.map(|byte| format!("{byte:02x}:")).concat() + "00000000:\0";
        let keys =
            keys.map(|numbers| [lid.clone(), numbers.join(&b':'), gid.clone().into_bytes()].join(&b':'));
        let report = [&size.to_be_bytes(), report.map(u64::to_be_bytes).as_flattened()].concat();
        let bytes = [start, keys[..4].concat(), report, keys[4].clone()].concat();
        let ended = survives(&format!("ib_{name}_bw -n 5"), bytes, cut);
        assert!(ended.status != Some(0) || ended.stdout.contains("#iterations"), "{ended:?}");
    }

    #[test]
    fn a_pingpong_server_ends_with_a_reason(
        numbers in ["000012", "abcdef"].map(field),
        end in field([0]),
        cut in prop::option::weighted(0.3, any::<Index>()),
    ) {
        let (_machine, (_sink, lid)) = (together(), udp_sink());
        let gid = GID.map(|byte| format!("{byte:02x}")).concat().into_bytes();
        let card = [[lid, numbers.join(&b':'), gid].join(&b':'), end].concat();
        assert_eq!(survives("ibv_rc_pingpong", card, cut).status, Some(1));
    }
}
