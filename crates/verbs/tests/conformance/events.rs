//! Cases for sleeping on a completion channel.

use crate::fixture::*;
use rdmakit_verbs::{CompletionKind as Kind, Notify, SendRequest};
use std::time::Duration;

crate::cases![
    arming_gives_one_event,
    solicited_arming_sleeps_through_other_messages,
    a_failure_wakes_solicited_arming,
    an_unread_event_does_not_block_teardown,
];

fn pair(target: &Target) -> Result<(End, End), Skip> {
    target.pair_with(Setup { events: true, ..Setup::default() })
}

fn wakes(end: &End, within: Duration) -> bool {
    end.channel.as_ref().unwrap().wait(within).unwrap()
}

fn arming_gives_one_event(target: &Target) -> Result<(), Skip> {
    let (mut a, mut b) = pair(target)?;
    (1..3).for_each(|id| b.post_recv(id, 0..8));
    a.send_cq.arm(Notify::All).unwrap();
    b.recv_cq.arm(Notify::All).unwrap();
    assert!(!wakes(&b, QUIET));
    a.post(0..8, |slice| SendRequest::send(slice).signalled(9));
    assert!(wakes(&b, TIMEOUT) && wakes(&a, TIMEOUT));
    assert_done(b.received(), 1, Kind::Receive);

    a.qp.post_send(&SendRequest::send(a.region.slice(0..8).unwrap())).unwrap();
    assert_done(b.received(), 2, Kind::Receive);
    assert!(!wakes(&b, QUIET));
    Ok(())
}

fn solicited_arming_sleeps_through_other_messages(target: &Target) -> Result<(), Skip> {
    let (mut a, mut b) = pair(target)?;
    (1..3).for_each(|id| b.post_recv(id, 0..8));
    a.send_cq.arm(Notify::Solicited).unwrap();
    b.recv_cq.arm(Notify::Solicited).unwrap();
    a.post(0..8, |slice| SendRequest::send(slice).signalled(8));
    assert_done(a.sent(), 8, Kind::Send);
    assert!(!wakes(&b, QUIET));

    a.post(0..8, |slice| SendRequest::send(slice).solicited().signalled(9));
    assert!(wakes(&b, TIMEOUT));
    (1..3).for_each(|id| assert_done(b.received(), id, Kind::Receive));
    assert_done(a.sent(), 9, Kind::Send);
    assert!(!wakes(&a, QUIET), "the flag is for the peer only");
    Ok(())
}

fn a_failure_wakes_solicited_arming(target: &Target) -> Result<(), Skip> {
    let (mut a, _b) = pair(target)?;
    a.post_recv(1, 0..8);
    a.recv_cq.arm(Notify::Solicited).unwrap();
    a.qp.abort().unwrap();
    assert!(wakes(&a, TIMEOUT));
    Ok(())
}

fn an_unread_event_does_not_block_teardown(target: &Target) -> Result<(), Skip> {
    let (mut a, b) = pair(target)?;
    for (id, read) in [(1, true), (2, false)] {
        a.send_cq.arm(Notify::All).unwrap();
        a.post(0..8, |slice| SendRequest::write(slice, b.at(0)).signalled(id));
        assert!(!read || wakes(&a, TIMEOUT));
        assert_done(a.sent(), id, Kind::Write);
    }
    let teardown = std::thread::spawn(move || drop(a));
    assert!(eventually(TIMEOUT, || teardown.is_finished().then_some(())).is_some());
    Ok(())
}
