//! Tests of how a channel ends: in order, with unread data, or by the loss of a peer.

use crate::assert_fails;
use crate::fixture::*;
use rdmakit_channel::*;
use rdmakit_verbs::Status;
use std::thread::scope;

#[test]
fn finishing_waits_until_the_reader_comes_back_for_more() {
    let (mut a, mut b) = pair();
    let (sender, _) = a.halves();
    sender.send(b"last").unwrap();
    sender.set_timeout(Some(QUIET));
    assert_fails!(sender.finish(), Error::TimedOut);
    assert_fails!(sender.send(b"more"), Error::Finished);
    assert_eq!(b.recv().unwrap(), Some(&b"last"[..]));
    assert_fails!(sender.finish(), Error::TimedOut);

    // The reader may leave the moment that it has seen the end.
    assert_eq!(b.recv().unwrap(), None);
    assert_eq!(b.recv().unwrap(), None);
    drop(b);
    sender.set_timeout(Some(TIMEOUT));
    sender.finish().unwrap();
    a.close().unwrap();
}

#[test]
fn both_ends_may_close_at_once_and_leave() {
    for _ in 0..20 {
        let (a, b) = pair();
        scope(|scope| {
            for mut channel in [a, b] {
                scope.spawn(move || {
                    channel.send(b"bye").unwrap();
                    assert_eq!(channel.recv().unwrap(), Some(&b"bye"[..]));
                    channel.close().unwrap();
                });
            }
        });
    }
}

#[test]
fn closing_over_unread_data_fails_on_both_ends() {
    let (mut a, mut b) = pair();
    a.send(b"never read").unwrap();
    assert_fails!(b.close(), Error::Unread);
    drop(b);
    assert_fails!(a.close(), Error::PeerLost | Error::Transport(_));
}

#[test]
fn a_peer_that_vanishes_is_an_error_after_what_it_had_sent() {
    for mode in [Mode::Event, Mode::BusyPoll] {
        let (mut a, mut b) = pair_with(&config(), &adjusted(|config| config.mode = mode));
        a.send(b"arrived").unwrap();
        assert_eq!(b.recv().unwrap(), Some(&b"arrived"[..]));
        drop(a);
        assert_fails!(b.recv(), Error::PeerLost);
        assert_fails!(b.send(b"anyone?"), Error::PeerLost);
    }
}

#[test]
fn sending_to_a_dead_queue_pair_ends_a_wait_for_the_reply() {
    let contexts = [soft(), soft()];
    let (mut a, b) = bare_pair(contexts.each_ref(), &config());
    drop(b);
    a.send(b"request").unwrap();
    assert_fails!(a.recv(), Error::Transport(Status::RETRY_EXCEEDED));
}

#[test]
fn a_dropped_sender_fails_its_own_direction_only() {
    let (a, mut b) = pair();
    let (mut sender, mut receiver) = a.split();
    sender.send(b"whole").unwrap();
    sender.set_nonblocking(true);
    sender.send(&bytes(2 * WINDOW * BUFFER, 1)).unwrap();
    drop(sender);
    assert_eq!(b.recv().unwrap(), Some(&b"whole"[..]));
    assert_fails!(b.recv(), Error::Abandoned);
    assert_fails!(b.recv(), Error::Abandoned);

    b.send(b"still heard").unwrap();
    b.halves().0.shutdown().unwrap();
    assert_eq!(receiver.recv().unwrap(), Some(&b"still heard"[..]));
    assert_eq!(receiver.recv().unwrap(), None);
    b.halves().0.finish().unwrap();
}

#[test]
fn a_sender_dropped_after_its_shutdown_is_an_orderly_end() {
    let (a, mut b) = pair();
    let (mut sender, _receiver) = a.split();
    sender.shutdown().unwrap();
    drop(sender);
    assert_eq!(b.recv().unwrap(), None);
}
