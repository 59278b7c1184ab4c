//! Cases that check that each operation moves the right bytes to the right place.

use crate::fixture::*;
use rdmakit_verbs::{Access, CompletionKind as Kind, PortState, SendRequest, Slice};

crate::cases![
    the_port_describes_itself,
    sends_of_every_length,
    writes_of_every_length,
    reads_of_every_length,
    immediates_arrive,
    empty_messages,
    atomics,
    inline_data_is_copied_when_posted,
    more_reads_than_the_initiator_depth,
    a_request_keeps_its_region_alive,
    relaxed_ordering_is_never_refused,
];

/// Either side of the pad boundary, of each MTU, and of soft's batches.
const LENGTHS: [usize; 12] = [1, 3, 4, 5, 1023, 1024, 1025, 4096, 4097, 65_536, 65_537, 200_001];

fn the_port_describes_itself(target: &Target) -> Result<(), Skip> {
    let (context, port) = target.open()?;
    let attr = context.query_port(port).unwrap();
    assert_eq!(attr.state, PortState::Active);
    assert!(attr.active_mtu <= attr.max_mtu && attr.max_message_size >= 1 << 20);
    let gids = context.gid_table(port).unwrap();
    assert!(!gids.is_empty() && gids.iter().all(|entry| entry.gid.octets()[8..] != [0; 8]));
    assert!(!context.pkey_table(port).unwrap().is_empty());
    assert!(context.query_port(context.attr().ports + 1).is_err());
    Ok(())
}

/// Checks that `data` lies at `offset`, and that the bytes on either side are untouched.
#[track_caller]
fn assert_arrived(end: &End, offset: usize, data: &[u8]) {
    assert!(
        end.bytes(offset - 1..offset + data.len() + 1) == [&[0], data, &[0]].concat(),
        "{} bytes",
        data.len()
    );
}

fn sends_of_every_length(target: &Target) -> Result<(), Skip> {
    let (mut a, mut b) = target.pair()?;
    for len in LENGTHS {
        let data = a.fill(3..3 + len, len as u64);
        b.post_recv(7, 5..REGION);
        a.post(3..3 + len, |slice| SendRequest::send(slice).signalled(8));
        let received = b.received();
        assert_done(received, 7, Kind::Receive);
        assert_eq!((received.received_bytes(), received.immediate()), (Some(len as u32), None));
        assert_eq!(received.qp(), b.qp.number());
        assert_arrived(&b, 5, &data);
        assert_done(a.sent(), 8, Kind::Send);
    }
    Ok(())
}

fn writes_of_every_length(target: &Target) -> Result<(), Skip> {
    let (mut a, b) = target.pair()?;
    for len in LENGTHS {
        let data = a.fill(3..3 + len, len as u64);
        a.post(3..3 + len, |slice| SendRequest::write(slice, b.at(5)).signalled(1));
        assert_done(a.sent(), 1, Kind::Write);
        assert_arrived(&b, 5, &data);
    }
    Ok(())
}

fn reads_of_every_length(target: &Target) -> Result<(), Skip> {
    let (mut a, mut b) = target.pair()?;
    for len in LENGTHS {
        let data = b.fill(3..3 + len, len as u64);
        a.post(5..5 + len, |slice| SendRequest::read(slice, b.at(3)).signalled(1));
        assert_done(a.sent(), 1, Kind::Read);
        assert_arrived(&a, 5, &data);
    }
    Ok(())
}

fn immediates_arrive(target: &Target) -> Result<(), Skip> {
    let (mut a, mut b) = target.pair()?;
    let data = a.fill(0..5000, 1);
    b.post_recv(1, 1..6000);
    b.post_recv(2, 7000..7008);
    a.post(0..5000, |slice| SendRequest::send(slice).immediate(0x0102_0304));
    a.post(0..5000, |slice| SendRequest::write(slice, b.at(10_000)).immediate(0xfffe_fdfc));
    for (id, kind, immediate, offset) in
        [(1, Kind::Receive, 0x0102_0304, 1), (2, Kind::ReceiveWrite, 0xfffe_fdfc, 10_000)]
    {
        let received = b.received();
        assert_done(received, id, kind);
        assert_eq!((received.immediate(), received.received_bytes()), (Some(immediate), Some(5000)));
        assert_arrived(&b, offset, &data);
    }
    assert_eq!(b.bytes(7000..7008), [0; 8], "a write leaves the receive's buffer alone");
    Ok(())
}

fn empty_messages(target: &Target) -> Result<(), Skip> {
    let (mut a, mut b) = target.pair()?;
    b.qp.post_recv(1, Slice::EMPTY).unwrap();
    b.post_recv(2, 0..8);
    a.qp.post_send(&SendRequest::send(Slice::EMPTY).immediate(5)).unwrap();
    a.post(4..4, |slice| SendRequest::write(slice, b.at(0)).immediate(6).signalled(3));
    for immediate in [5, 6] {
        let received = b.received();
        assert_eq!((received.received_bytes(), received.immediate()), (Some(0), Some(immediate)));
    }
    assert_done(a.sent(), 3, Kind::Write);
    Ok(())
}

fn atomics(target: &Target) -> Result<(), Skip> {
    if !target.open()?.0.attr().atomics {
        return Err(Skip("the device has no atomics".into()));
    }
    let (mut a, mut b) = target.pair_with(Setup { access: Access::REMOTE_ATOMIC, ..Setup::default() })?;
    b.region.write_at(64, &(u64::MAX - 1).to_ne_bytes()).unwrap();
    a.post(0..8, |slice| SendRequest::fetch_add(slice, b.at(64), 5).signalled(1));
    a.post(8..16, |slice| SendRequest::compare_swap(slice, b.at(64), 4, 99).signalled(2));
    a.post(16..24, |slice| SendRequest::compare_swap(slice, b.at(64), 3, 1 << 40).signalled(3));
    for (id, kind) in [(1, Kind::FetchAdd), (2, Kind::CompareSwap), (3, Kind::CompareSwap)] {
        assert_done(a.sent(), id, kind);
    }
    assert_eq!(a.bytes(0..24), [u64::MAX - 1, 3, 3].map(u64::to_ne_bytes).concat());
    assert_eq!(b.bytes(64..72), (1u64 << 40).to_ne_bytes());
    assert!(a.try_post(0..8, |slice| SendRequest::fetch_add(slice, b.at(4), 1)).is_err(), "unaligned");
    assert!(a.try_post(0..4, |slice| SendRequest::fetch_add(slice, b.at(8), 1)).is_err(), "too short");
    Ok(())
}

fn inline_data_is_copied_when_posted(target: &Target) -> Result<(), Skip> {
    // More than any device grants, so the library has to lower the size.
    let (mut a, mut b) = target.pair_with(Setup { max_inline: 5000, ..Setup::default() })?;
    let len = a.qp.capacity().max_inline as usize;
    if len == 0 {
        return Err(Skip("the device has no inline data".into()));
    }
    let data = a.fill(0..len, 1);
    // With no receive posted yet, only a retransmission can arrive, after the source has changed.
    a.post(0..len, |slice| SendRequest::send(slice).inline().signalled(1));
    a.fill(0..len, 2);
    b.post_recv(2, 1..REGION);
    assert_eq!(b.received().received_bytes(), Some(len as u32));
    assert_arrived(&b, 1, &data);
    assert_done(a.sent(), 1, Kind::Send);
    assert!(a.try_post(0..len + 1, |slice| SendRequest::send(slice).inline()).is_err());
    Ok(())
}

fn more_reads_than_the_initiator_depth(target: &Target) -> Result<(), Skip> {
    let (mut a, mut b) = target.pair()?;
    let data = b.fill(0..16 * 3000, 1);
    for index in 0..16 {
        let offset = index * 3000;
        a.post(offset..offset + 3000, |slice| SendRequest::read(slice, b.at(offset)).signalled(index as u64));
    }
    (0..16).for_each(|id| assert_done(a.sent(), id, Kind::Read));
    assert!(a.bytes(0..data.len()) == data);
    Ok(())
}

fn a_request_keeps_its_region_alive(target: &Target) -> Result<(), Skip> {
    let (mut a, mut b) = target.pair()?;
    let mut source = a.pd.register(4096, Access::NONE).unwrap();
    source.write_at(0, &[9; 4096]).unwrap();
    a.qp.post_send(&SendRequest::send(source.slice(0..4096).unwrap()).signalled(1)).unwrap();
    drop(source);
    b.post_recv(2, 1..5000);
    assert_done(b.received(), 2, Kind::Receive);
    assert_arrived(&b, 1, &[9; 4096]);
    Ok(())
}

fn relaxed_ordering_is_never_refused(target: &Target) -> Result<(), Skip> {
    let (mut a, mut b) = target.pair()?;
    b.region = b.pd.register(REGION, Access::REMOTE_WRITE | Access::RELAXED_ORDERING).unwrap();
    let data = a.fill(0..9000, 1);
    b.qp.post_recv(1, Slice::EMPTY).unwrap();
    a.post(0..9000, |slice| SendRequest::write(slice, b.at(1)).immediate(0));
    assert_done(b.received(), 1, Kind::ReceiveWrite);
    assert_arrived(&b, 1, &data);
    Ok(())
}
