//! Cases for post lists, signalling and queue depths.

use crate::fixture::*;
use rdmakit_verbs::{CompletionKind as Kind, Error, SendRequest, Status};

crate::cases![
    a_prepared_list_can_be_posted_in_parts_and_again,
    a_run_can_take_several_doorbells,
    only_signalled_requests_complete,
    a_full_send_queue_refuses,
    a_full_receive_queue_refuses,
    a_slot_is_free_only_once_polled,
    flushing_completes_every_request,
];

fn a_prepared_list_can_be_posted_in_parts_and_again(target: &Target) -> Result<(), Skip> {
    let (mut a, b) = target.pair()?;
    let write = |index: usize| {
        SendRequest::write(a.region.slice(index * 100..index * 100 + 100).unwrap(), b.at(index * 100))
    };
    let mut list = a.qp.prepare(&(0..4).map(write).collect::<Vec<_>>()).unwrap();
    let first = a.fill(0..400, 1);
    list.set_signal(2, Some(7));
    a.qp.post_list(&mut list, 1..3).unwrap();
    assert_done(a.sent(), 7, Kind::Write);
    assert_eq!(b.bytes(0..400), [&[0; 100], &first[100..300], &[0; 100]].concat());

    let second = a.fill(0..400, 2);
    list.set_signal(2, None);
    list.set_signal(3, Some(8));
    a.qp.post_list(&mut list, 0..4).unwrap();
    assert_done(a.sent(), 8, Kind::Write);
    assert_eq!(b.bytes(0..400), second);

    assert!(a.qp.post_list(&mut list, 3..5).is_err() && a.qp.post_list(&mut list, 2..2).is_err());
    let mut b = b;
    assert!(b.qp.post_list(&mut list, 0..1).is_err(), "a list belongs to one queue pair");
    Ok(())
}

fn a_run_can_take_several_doorbells(target: &Target) -> Result<(), Skip> {
    let (mut a, b) = target.pair()?;
    let write = |index: usize| {
        SendRequest::write(a.region.slice(index * 100..index * 100 + 100).unwrap(), b.at(index * 100))
    };
    let mut list = a.qp.prepare(&(0..5).map(write).collect::<Vec<_>>()).unwrap();
    list.set_signal(4, Some(7));
    for (round, each) in (1..).zip([1, 2, 5, usize::MAX]) {
        let bytes = a.fill(0..500, round);
        a.qp.post_lists(&mut list, 0..5, each).unwrap();
        assert_done(a.sent(), 7, Kind::Write);
        assert_eq!(b.bytes(0..500), bytes);
    }
    assert!(a.qp.post_lists(&mut list, 0..5, 0).is_err());
    Ok(())
}

fn only_signalled_requests_complete(target: &Target) -> Result<(), Skip> {
    let (mut a, b) = target.pair()?;
    // Many times the depth, so each completion must free the unsignalled slots before it.
    for round in 0..20 {
        (0..7).for_each(|_| a.post(0..8, |slice| SendRequest::write(slice, b.at(0))));
        a.post(0..8, |slice| SendRequest::write(slice, b.at(0)).signalled(round));
        assert_done(a.sent(), round, Kind::Write);
    }
    assert!(next(&mut a.send_cq, QUIET).is_none());
    Ok(())
}

fn a_full_send_queue_refuses(target: &Target) -> Result<(), Skip> {
    // The peer has no receive, so nothing completes.
    let (mut a, _b) = target.pair_with(Setup { overfills: true, ..Setup::default() })?;
    let depth = a.qp.capacity().send_depth;
    assert!(depth >= 16);
    let mut outcomes =
        (0..4 * depth).map(|_| a.try_post(0..8, |slice| SendRequest::send(slice).signalled(0)));
    let (accepted, refusal) =
        outcomes.by_ref().enumerate().find(|(_, outcome)| outcome.is_err()).expect("never full");
    assert!(
        accepted >= depth as usize && matches!(refusal, Err(Error::QueueFull { posted: 0, .. })),
        "{refusal:?}"
    );
    Ok(())
}

fn a_full_receive_queue_refuses(target: &Target) -> Result<(), Skip> {
    let mut end = target.end(&Setup::default())?;
    let depth = end.qp.capacity().recv_depth;
    let outcomes = (0..4 * depth).map(|_| end.qp.post_recv(0, end.region.slice(0..8).unwrap()));
    let (accepted, refusal) = outcomes.enumerate().find(|(_, outcome)| outcome.is_err()).expect("never full");
    assert!(accepted >= depth as usize && matches!(refusal, Err(Error::QueueFull { .. })), "{refusal:?}");
    Ok(())
}

fn a_slot_is_free_only_once_polled(target: &Target) -> Result<(), Skip> {
    let (mut a, b) = target.pair_with(Setup { overfills: true, ..Setup::default() })?;
    if ["rxe", "siw"].iter().any(|prefix| a.context.name().starts_with(prefix)) {
        return Err(Skip("the kernel's software devices free a slot as soon as it completes".into()));
    }
    let depth = a.qp.capacity().send_depth as usize;
    let data = a.fill(0..depth, 1);
    (0..depth)
        .for_each(|at| a.post(at..at + 1, |slice| SendRequest::write(slice, b.at(at)).signalled(at as u64)));
    eventually(TIMEOUT, || (b.bytes(0..depth) == data).then_some(())).expect("the writes never arrived");
    std::thread::sleep(QUIET);
    let post = |a: &mut End| a.try_post(0..1, |slice| SendRequest::write(slice, b.at(0)).signalled(0));
    assert!(matches!(post(&mut a), Err(Error::QueueFull { .. })));
    assert_done(a.sent(), 0, Kind::Write);
    post(&mut a).unwrap();
    assert!(matches!(post(&mut a), Err(Error::QueueFull { .. })));
    Ok(())
}

fn flushing_completes_every_request(target: &Target) -> Result<(), Skip> {
    let (mut a, _b) = target.pair()?;
    (1..4).for_each(|id| a.post_recv(id, 0..8));
    a.qp.post_send(&SendRequest::send(a.region.slice(0..8).unwrap())).unwrap();
    a.post(0..8, |slice| SendRequest::send(slice).signalled(5));
    a.qp.abort().unwrap();
    let flushed = [a.sent(), a.sent(), a.received(), a.received(), a.received()];
    assert_eq!(flushed.map(|done| done.id()), [0, 5, 1, 2, 3]);
    assert!(flushed.iter().all(|done| done.status() == Status::FLUSHED && done.kind().is_none()));
    Ok(())
}
