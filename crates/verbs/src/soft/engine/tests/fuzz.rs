//! Fuzzes the soft engine: real traffic whose packets are damaged or forged on the way, with valid ICRCs.

#![allow(unsafe_code)]

use super::super::Domain;
use super::network::{Host, Network};
use crate::pages::Pages;
use crate::request::{Atomic, Operation, Sge};
use crate::soft::wire::icrc::{self, Flow};
use crate::soft::wire::{Body, Nak, Packet, Position, Range, Syndrome};
use crate::*;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use std::time::Duration;

/// Each region has this many bytes, and as many on either side that belong to none.
const REGION: usize = 2048;
const ARENA: usize = 15 * REGION;
/// `PUBLIC` fills the readable region, and `SECRET` everything else.
const PUBLIC: u8 = 0x52;
const SECRET: u8 = 0xee;

/// A host's regions.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Area {
    Writable,
    Readable,
    Atomic,
    /// For receives, and for what reads and atomics fetch.
    Destination,
    Source,
    OtherDomain,
    Deregistered,
}

use Area::{Deregistered, Destination, OtherDomain, Readable, Source, Writable};
const AREAS: [Area; 7] = [Writable, Readable, Area::Atomic, Destination, Source, OtherDomain, Deregistered];

impl Area {
    fn start(self) -> usize {
        (2 * self as usize + 1) * REGION
    }
}

struct Arena {
    pages: Pages,
    keys: [u32; 7],
    /// For each byte of the pages, whether a peer may change it.
    granted: Vec<bool>,
}

impl Arena {
    fn new(host: &mut Host) -> Self {
        host.deregister();
        let (pages, regions) = (Pages::new(ARENA).unwrap(), &mut host.engine.shared.regions);
        let all = Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC;
        let rights = [Access::REMOTE_WRITE, Access::REMOTE_READ, Access::REMOTE_ATOMIC, Access::LOCAL_WRITE];
        // SAFETY: all ranges lie in the pages, which outlive the engine and are read only after it has gone.
        let keys = unsafe {
            pages.start().write_bytes(SECRET, ARENA);
            pages.start().add(Readable.start()).write_bytes(PUBLIC, REGION);
            AREAS.map(|area| {
                let access =
                    *rights.get(area as usize).unwrap_or(if area == Source { &Access::NONE } else { &all });
                let domain = Domain((area == OtherDomain).into());
                regions.insert(domain, pages.start().add(area.start()), REGION, access).unwrap()
            })
        };
        regions.remove(keys[Deregistered as usize]);
        let mut arena = Self { pages, keys, granted: vec![false; ARENA] };
        arena.grant(Writable, 0, REGION);
        arena.grant(Area::Atomic, 0, REGION);
        arena
    }

    fn remote(&self, area: Area, offset: i64) -> RemoteAddress {
        let address = (self.pages.start().addr().get() + area.start()) as u64;
        RemoteAddress {
            address: address.wrapping_add_signed(offset),
            key: RemoteKey(self.keys[area as usize]),
        }
    }

    fn local(&self, area: Area, offset: usize, len: usize) -> Sge {
        Range { start: self.remote(area, offset as i64), len: len as u32 }.into()
    }

    fn grant(&mut self, area: Area, offset: usize, len: usize) -> Sge {
        self.granted[area.start() + offset..][..len].fill(true);
        self.local(area, offset, len)
    }

    fn assert_only_granted_bytes_changed(&self) {
        // SAFETY: the pages are mapped, and the engine that used them has gone.
        let bytes = unsafe { std::slice::from_raw_parts(self.pages.start().as_ptr(), ARENA) };
        for (at, (&byte, granted)) in bytes.iter().zip(&self.granted).enumerate() {
            let before = if at / REGION == Readable.start() / REGION { PUBLIC } else { SECRET };
            assert!(*granted || byte == before, "byte {at} changed");
        }
    }
}

/// A valid request, as an application would post it.
#[derive(Clone, Debug)]
struct Post {
    from: usize,
    kind: u8,
    offset: usize,
    len: usize,
    immediate: Option<u32>,
}

impl Post {
    fn on(&self, hosts: &mut [Host; 2], arenas: &mut [Arena; 2]) {
        let Self { from, kind, offset, len, immediate } = *self;
        let (to, len) = (1 - from, len.min(REGION - offset));
        let (source, target) =
            (arenas[from].local(Source, 0, len), |area| arenas[to].remote(area, offset as i64));
        let (operation, local) = match kind {
            0 => (Operation::Send, source),
            1 => (Operation::Write(target(Writable)), source),
            2 => (Operation::Read(target(Readable)), arenas[from].grant(Destination, offset, len)),
            _ => {
                let add = Operation::Atomic(target(Area::Atomic), Atomic::FetchAdd { add: 1 });
                (add, arenas[from].grant(Destination, offset, 8))
            }
        };
        if kind == 0 || kind == 1 && immediate.is_some() {
            hosts[to].post_recv(0, arenas[to].grant(Destination, offset, len));
        }
        hosts[from].post(1, operation, local, immediate.filter(|_| kind < 2));
    }
}

fn post() -> impl Strategy<Value = Post> {
    let len = prop_oneof![0..16usize, 250..260usize, 0..1100usize];
    (0..2usize, 0..4u8, 0..REGION / 8, len, any::<Option<u32>>())
        .prop_map(|(from, kind, word, len, immediate)| Post { from, kind, offset: 8 * word, len, immediate })
}

/// What happens to one packet.
#[derive(Clone, Debug)]
enum PacketFault {
    None,
    Lost,
    /// A copy follows the packet, with its PSN moved by this much.
    Duplicated(i32),
    /// A forged packet comes first, with the same PSN or one close by.
    Forged {
        step: i32,
        kind: u8,
        area: Area,
        offset: i64,
        len: u32,
        payload: usize,
        flags: [bool; 3],
    },
    HeaderByte(Index, u8),
    Resized(usize),
}

fn packet_fault() -> impl Strategy<Value = PacketFault> {
    let step =
        || prop_oneof![4 => Just(0), 3 => -6..6, 1 => select(&[1 << 23, (1 << 23) - 1, (1 << 23) + 1][..])];
    let end = REGION as i64;
    let offset =
        prop_oneof![Just(0), -9..9i64, end - 520..end + 9, select(vec![end - 8, end, i64::MAX, i64::MIN])];
    let len = || prop_oneof![0..17u32, Just(256), 250..520u32];
    let huge = select(&[1 << 30, u32::MAX][..]);
    let long = prop_oneof![2 => Just(None), 2 => len().prop_map(Some), 1 => huge.prop_map(Some)];
    let forged = (step(), 0..7u8, select(&AREAS[..]), offset, long, len(), any::<[bool; 3]>()).prop_map(
        |(step, kind, area, offset, len, payload, flags)| {
            let (len, payload) = (len.unwrap_or(payload), payload as usize);
            PacketFault::Forged { step, kind, area, offset, len, payload, flags }
        },
    );
    prop_oneof![
        30 => Just(PacketFault::None),
        2 => Just(PacketFault::Lost),
        2 => step().prop_map(PacketFault::Duplicated),
        8 => forged,
        3 => any::<(Index, u8)>().prop_map(|(at, byte)| PacketFault::HeaderByte(at, byte)),
        1 => (0..300usize).prop_map(PacketFault::Resized),
    ]
}

impl PacketFault {
    /// What arrives in place of `datagram`, without ICRCs.
    fn apply(&self, datagram: &[u8], receiver: &Arena) -> Vec<Vec<u8>> {
        let (packet, mut bytes) =
            (Packet::parse(datagram).unwrap(), datagram[..datagram.len() - icrc::LEN].to_vec());
        let moved = |step: i32, body, payload| {
            let mut bytes = Vec::new();
            Packet { psn: Psn::new(packet.psn.get().wrapping_add_signed(step)), body, payload, ..packet }
                .emit(&mut bytes);
            bytes
        };
        match *self {
            Self::None => {}
            Self::Lost => return Vec::new(),
            Self::Duplicated(step) => return vec![bytes, moved(step, packet.body, packet.payload)],
            Self::Forged { step, kind, area, offset, len, payload, flags: [first, last, more] } => {
                let (range, position) =
                    (Range { start: receiver.remote(area, offset), len }, Position { first, last });
                let immediate = (last && more).then_some(len);
                let naks = [Nak::Sequence, Nak::InvalidRequest, Nak::RemoteAccess, Nak::RemoteOperation];
                let syndrome = match (first, last) {
                    (true, _) => Syndrome::Ack,
                    (_, true) => Syndrome::NotReady(payload as u8 % 32),
                    _ => Syndrome::Nak(naks[payload % 4]),
                };
                let (body, payload) = match kind {
                    0 => (Body::Send { position, immediate }, payload),
                    1 => (Body::Write { range: first.then_some(range), last, immediate }, payload),
                    2 => (Body::ReadResponse { position, msn: 0 }, payload),
                    3 => (Body::Read(range), 0),
                    4 => (Body::Atomic(range.start, Atomic::FetchAdd { add: 1 }), 0),
                    5 => (Body::AtomicResponse { original: 0, msn: 0 }, 0),
                    _ => (Body::Ack { syndrome, msn: 0 }, 0),
                };
                return vec![moved(step, body, &[0x11; 520][..payload]), bytes];
            }
            Self::HeaderByte(ref at, byte) => {
                let at = at.index(bytes.len().min(40));
                bytes[at] = byte;
            }
            Self::Resized(len) => bytes.resize(len, 0x11),
        }
        vec![bytes]
    }
}

/// Carries what each host has to send, and returns whether there was anything.
fn exchange<'a>(
    net: &mut Network,
    arenas: &[Arena; 2],
    faults: &mut impl Iterator<Item = &'a PacketFault>,
) -> bool {
    let mut any = false;
    for (from, to) in [(0, 1), (1, 0)] {
        let flow = Flow { from: net.hosts[from].address, to: net.hosts[to].address };
        for datagram in net.capture(from) {
            let packet = Packet::parse(&datagram).unwrap();
            let leaks = packet.payload.iter().any(|&byte| byte != PUBLIC);
            assert!(!leaks || !matches!(packet.body, Body::ReadResponse { .. }), "{packet:?}");
            for mut bytes in faults.next().unwrap_or(&PacketFault::None).apply(&datagram, &arenas[to]) {
                bytes.extend(icrc::compute(&flow, 0, &bytes));
                net.hosts[to].engine.handle_datagram(net.now, flow.from, 0, &bytes);
            }
            any = true;
        }
    }
    any
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn no_packet_reaches_beyond_its_grant_or_strands_a_request(
        posts in prop::collection::vec(post(), 1..8),
        faults in prop::collection::vec(packet_fault(), 0..40),
        first_psn in prop_oneof![Just(0), 0xff_fff0..0x100_0000u32],
        peer_buffer in select(&[0, 4096, 1 << 20, u32::MAX][..]),
        ipv6: bool,
    ) {
        let mut arenas;
        let mut net = Network::new(0, ipv6, first_psn, |connection| {
            connection.path.soft_peer = Some(SoftEndpoint::new(4791, peer_buffer));
            (connection.mtu, connection.rnr_retries) = (Mtu::B256, 3);
        });
        arenas = net.hosts.each_mut().map(Arena::new);
        posts.iter().for_each(|post| post.on(&mut net.hosts, &mut arenas));
        let mut faults = faults.iter();
        for _ in 0..200 {
            if !exchange(&mut net, &arenas, &mut faults) {
                net.now += Duration::from_secs(1);
                net.hosts.iter_mut().for_each(|host| host.engine.handle_timeout(net.now));
            }
        }
        net.run();
        for (index, host) in net.hosts.iter().enumerate() {
            assert_eq!(host.engine.shared.counters.icrc_errors, 0);
            let completed = host.completions.iter().filter(|completion| completion.id() == 1).count();
            assert_eq!(completed, posts.iter().filter(|post| post.from == index).count());
        }
        drop(net);
        arenas.iter().for_each(Arena::assert_only_granted_bytes_changed);
    }
}
