//! Tests of fixed orders of events that would break simpler designs. Depth 16 gives a window of 13.

use super::sim::{Byte, End, forged, pair};
use crate::Error;
use crate::engine::{BEFORE_SLEEP, Step, Want};
use crate::flow::{Flow, Shortage};
use crate::header::Kind;
use crate::wire::Half;
use rdmakit_verbs::Status;

const WINDOW: usize = 13;

/// Sends one-piece messages until `most` have gone or the next would block, and returns how many.
fn send(end: &mut End, most: usize) -> usize {
    (0..most).take_while(|_| end.attempt(Want::Room) && end.send_piece(&[7]).is_ok()).count()
}

/// Reads pieces until `most` have been read or the next would block, and returns how many.
fn read(end: &mut End, most: usize) -> usize {
    let mut one = || {
        let piece = end.attempt(Want::Piece).then(|| end.take_piece())?.ok()??;
        end.release(piece);
        Some(())
    };
    (0..most).map_while(|_| one()).count()
}

/// Delivers all that is on its way, and holds the sender's completions back.
fn deliver(from: &mut End, to: &mut End) {
    while from.wire.deliver(&mut to.wire) {}
}

fn complete(end: &mut End) {
    while end.wire.acknowledge() {}
}

fn exchange(a: &mut End, b: &mut End) {
    deliver(a, b);
    deliver(b, a);
    complete(a);
    complete(b);
}

/// Returns whether the half has nothing to do but sleep.
fn sleeps(end: &mut End, want: Want) -> bool {
    if end.attempt(want) {
        return false;
    }
    BEFORE_SLEEP.into_iter().for_each(|step| end.step(step));
    end.park(want) && !end.wire.readable(want.half())
}

/// Two ends, of which the first has spent its window and has credits again, but has seen no completion.
fn credits_before_completions(merged: bool) -> [End; 2] {
    let [mut a, mut b] = pair([16, 16]);
    a.wire.merged = merged.then_some(0);
    assert_eq!(send(&mut a, 99), WINDOW);
    deliver(&mut a, &mut b);
    assert_eq!(read(&mut b, 8), 8);
    deliver(&mut b, &mut a);
    a.step(Step::PollRecv);
    [a, b]
}

#[test]
fn a_credit_does_not_free_a_send_slot() {
    let [mut a, _] = credits_before_completions(false);
    assert_eq!((send(&mut a, 99), a.flow.shortage()), (0, Some(Shortage::Slots)));
    a.count_wait(Want::Room);
    assert_eq!((a.stats.slot_waits, a.stats.credit_waits), (1, 0));
    complete(&mut a);
    assert_eq!((send(&mut a, 99), a.flow.shortage()), (7, Some(Shortage::Credits)));

    let [mut broken, _] = credits_before_completions(true);
    assert_eq!((send(&mut broken, 99), broken.wire.overflowed), (3, true), "post 17 overflows");
}

#[test]
fn grants_have_their_own_slots_and_wait_for_them() {
    let [mut a, mut b] = pair([16, 16]);
    assert_eq!(send(&mut a, 99), WINDOW);
    let mut streamed = 0;
    while let count @ 1.. = send(&mut b, 99) {
        streamed += count;
        deliver(&mut b, &mut a);
        complete(&mut b);
        read(&mut a, 99);
        deliver(&mut a, &mut b);
    }
    assert_eq!((streamed, a.wire.sends.len()), (WINDOW + 3 * 7, 16));
    assert!(sleeps(&mut a, Want::Piece));

    complete(&mut a);
    assert!(a.wire.readable(Half::Receiver) && sleeps(&mut a, Want::Piece));
    deliver(&mut a, &mut b);
    b.step(Step::PollRecv);
    assert_eq!(b.flow.balances().0, WINDOW as u32);
}

#[test]
fn a_send_completion_wakes_a_sender() {
    let [mut a, mut b] = credits_before_completions(false);
    assert_eq!(read(&mut b, 99), 5);
    assert!(b.wire.on_the_way().next().is_none() && sleeps(&mut a, Want::Room));
    complete(&mut a);
    assert!(a.wire.readable(Half::Sender) && a.attempt(Want::Room));
}

#[test]
fn a_completion_at_any_step_before_sleep_is_noticed() {
    for want in [Want::Piece, Want::Room] {
        for moment in 0..=BEFORE_SLEEP.len() {
            let [mut a, mut b] = credits_before_completions(false);
            send(&mut b, 1);
            assert!(!a.attempt(want));
            let (before, after) = BEFORE_SLEEP.split_at(moment);
            before.iter().for_each(|&step| a.step(step));
            if want == Want::Piece {
                deliver(&mut b, &mut a)
            } else {
                complete(&mut a)
            }
            after.iter().for_each(|&step| a.step(step));
            assert!(!a.park(want) || a.wire.readable(want.half()), "{want:?} is lost at step {moment}");
            assert!(a.attempt(want));
        }
    }
}

#[test]
fn two_full_windows_do_not_deadlock() {
    let [mut a, mut b] = pair([16, 16]);
    assert_eq!([send(&mut a, 99), send(&mut b, 99)], [WINDOW; 2]);
    exchange(&mut a, &mut b);
    assert_eq!([read(&mut a, 99), read(&mut b, 99)], [WINDOW; 2]);
    a.finish();
    b.finish();
    for _ in 0..2 {
        exchange(&mut a, &mut b);
        a.attempt(Want::Receipt);
        b.attempt(Want::Receipt);
    }
    assert!(a.flow.confirmed() && b.flow.confirmed() && !a.wire.met_rnr && !b.wire.met_rnr);
}

#[test]
fn the_wire_goes_quiet_when_traffic_stops() {
    let [mut a, mut b] = pair([16, 16]);
    let (mut sent, mut grants) = (0, [0; 2]);
    for _ in 0..100 {
        sent += send(&mut a, 70 - sent);
        for (count, end) in grants.iter_mut().zip([&a, &b]) {
            *count += end.wire.on_the_way().filter(|header| !header.kind.is_data()).count();
        }
        exchange(&mut a, &mut b);
        read(&mut b, 99);
        read(&mut a, 99);
    }
    assert_eq!((sent, grants), (70, [0, 10]));
    assert!([a, b].iter_mut().all(|end| sleeps(end, Want::Piece) && end.wire.is_quiet()));
}

/// rdmakit-verbs' conformance suite tests that the device gives each buffer back once.
#[test]
fn a_failure_with_full_windows_keeps_what_arrived_and_posts_no_more() {
    let [mut a, mut b] = pair([16, 16]);
    assert_eq!([send(&mut a, 99), send(&mut b, 99)], [WINDOW; 2]);
    deliver(&mut b, &mut a);
    a.wire.failed = true;
    assert!(a.attempt(Want::Room));
    assert!(matches!(a.send_piece(&[7]), Err(Error::Transport(Status::FLUSHED))));
    assert_eq!(read(&mut a, 99), WINDOW);
    assert!(matches!(a.take_piece(), Err(Error::Transport(Status::FLUSHED))));
    assert_eq!((a.wire.sends.len(), a.wire.receives), (WINDOW, 3));
}

/// Needs a real device, since it tests that a channel never reuses a queue pair or a completion queue.
#[test]
fn nothing_of_an_earlier_channel_reaches_the_next() {
    use crate::{Config, Endpoint, Route};
    use rdmakit_verbs::{Context, SoftConfig};
    let context = Context::open_soft(&SoftConfig::new("127.0.0.1:0".parse().unwrap())).unwrap();
    let timeout = Some(std::time::Duration::from_secs(30));
    let config = Config { depth: 16, buffer_size: 64, timeout, ..Config::default() };
    for generation in 0..20 {
        let [a, b] = [(); 2].map(|()| Endpoint::new(&context, Route::new(1, 0), &config).unwrap());
        let (hello_a, hello_b) = (a.hello(), b.hello());
        let (mut a, mut b) = (a.connect(&hello_b).unwrap(), b.connect(&hello_a).unwrap());
        a.send(&[generation]).unwrap();
        assert_eq!(b.recv().unwrap(), Some(&[generation][..]));
        // These are left behind, as packets or as completions.
        (1..WINDOW).for_each(|_| a.send(b"stale").unwrap());
    }
}

#[test]
fn unequal_depths_meet_no_rnr_and_a_forged_grant_is_an_error() {
    let [mut shallow, mut deep] = pair([16, 4096]);
    let mut moved = [0; 2];
    for round in 0..1000 {
        send(&mut shallow, 9999);
        send(&mut deep, 9999);
        exchange(&mut shallow, &mut deep);
        moved[0] += read(&mut shallow, 5);
        // The deep end lets its whole window fill first.
        moved[1] += read(&mut deep, if round < 500 { 0 } else { 9999 });
    }
    assert!(moved.iter().all(|&count| count > 4096), "{moved:?}");
    assert!([&shallow, &deep].iter().all(|end| end.alive().is_ok() && !end.wire.met_rnr));

    deep.wire.inject(forged(Kind::Credits, WINDOW as u16 + 1), None, true);
    deep.step(Step::PollRecv);
    assert!(deep.attempt(Want::Room) && matches!(deep.send_piece(&[7]), Err(Error::Protocol(_))));
}

#[test]
fn each_breach_of_the_protocol_is_an_error() {
    let (data, empty) = (Some((Byte([1]), 1)), None);
    let [part, last, end, abandon] =
        [Kind::Part, Kind::Last, Kind::End, Kind::Abandon].map(|kind| forged(kind, 0));
    let breaches = [
        vec![(Some(u32::MAX), data)],
        vec![(forged(Kind::Last, 1), data)],
        vec![(forged(Kind::Credits, 0), empty)],
        vec![(forged(Kind::Receipt, 0), empty)],
        vec![(part, empty)],
        vec![(end, data)],
        vec![(part, data), (end, empty)],
        vec![(end, empty), (end, empty)],
        vec![(end, empty), (last, data)],
        vec![(abandon, data)],
        vec![(end, empty), (abandon, empty)],
        vec![(abandon, empty), (abandon, empty)],
        vec![(abandon, empty), (end, empty)],
        vec![(abandon, empty), (last, data)],
        vec![(last, data); 126],
        vec![(part, data); 101],
    ];
    for sends in breaches {
        let [mut receiver, _] = pair([128, 128]);
        for &(immediate, payload) in &sends {
            assert!(receiver.alive().is_ok(), "{sends:?}");
            receiver.wire.inject(immediate, payload, true);
            receiver.step(Step::PollRecv);
        }
        assert!(matches!(receiver.alive(), Err(Error::Protocol(_))) && receiver.wire.failed, "{sends:?}");
    }
}

#[test]
fn only_a_sleeping_peer_is_solicited_and_few_sends_are_signalled() {
    let [mut sleeper, mut spinner] = pair([16, 16]);
    sleeper.flow = Flow::new(16, 16, false);
    let mut posts = [Vec::new(), Vec::new()];
    let turn = |from: &mut End, to: &mut End, posts: &mut Vec<_>| {
        assert_eq!(send(from, 1), 1);
        posts.extend(from.wire.sends.iter().skip(from.wire.delivered).map(|request| request.post));
        exchange(from, to);
        assert_eq!(read(to, 1), 1);
    };
    for _ in 0..100 {
        turn(&mut sleeper, &mut spinner, &mut posts[0]);
        turn(&mut spinner, &mut sleeper, &mut posts[1]);
    }
    let counts = posts.map(|posts| {
        let signalled = posts.iter().filter(|post| post.signalled).count();
        (posts.len(), signalled, posts.iter().filter(|post| post.solicited).count())
    });
    // Every credit rode on a reply.
    assert_eq!(counts, [(100, 25, 0), (100, 25, 100)]);
}

#[test]
fn finishing_outlasts_the_receipt_that_it_has_to_send() {
    let [mut a, mut b] = pair([16, 16]);
    a.finish();
    exchange(&mut a, &mut b);
    b.finish();
    assert!(!b.attempt(Want::Receipt));
    // B's end and its receipt arrive together. If A left now, B would never get A's receipt.
    deliver(&mut b, &mut a);
    assert!(sleeps(&mut a, Want::Receipt) && a.flow.confirmed());
    exchange(&mut a, &mut b);
    assert!(a.wire.readable(Half::Sender) && a.attempt(Want::Receipt) && b.attempt(Want::Receipt));
}

#[test]
fn a_dropped_sender_is_announced_once_a_control_slot_is_free() {
    let [mut a, mut b] = pair([16, 16]);
    // A's grants arrive, but do not complete.
    while send(&mut b, 99) > 0 {
        deliver(&mut b, &mut a);
        complete(&mut b);
        read(&mut a, 99);
        deliver(&mut a, &mut b);
    }
    a.abandon();
    assert!(a.wire.on_the_way().next().is_none() && sleeps(&mut a, Want::Piece));
    complete(&mut a);
    assert!(a.wire.readable(Half::Receiver) && sleeps(&mut a, Want::Piece));
    deliver(&mut a, &mut b);
    assert!(b.attempt(Want::Piece) && matches!(b.take_piece(), Err(Error::Abandoned)));
    assert!(b.alive().is_ok() && !b.wire.met_rnr);
}
