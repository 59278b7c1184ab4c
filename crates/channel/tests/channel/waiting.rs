//! Tests of blocking, time-outs, non-blocking calls and wake-ups.

use crate::assert_fails;
use crate::fixture::*;
use rdmakit_channel::*;
use std::thread::scope;

#[test]
fn a_reader_that_stops_holds_the_sender_to_one_window() {
    let (mut a, mut b) = pair();
    (0..WINDOW as u8).for_each(|number| a.send(&[number]).unwrap());
    a.set_timeout(Some(QUIET));
    assert_fails!(a.send(b"too many"), Error::TimedOut);
    let stats = a.stats();
    assert_eq!((stats.credit_waits, stats.slot_waits), (1, 0));

    (0..WINDOW as u8).for_each(|number| assert_eq!(b.recv().unwrap(), Some(&[number][..])));
    a.set_timeout(Some(TIMEOUT));
    a.send(b"now").unwrap();
    assert_eq!(b.recv().unwrap(), Some(&b"now"[..]));
}

#[test]
fn a_receive_times_out_in_both_modes_and_can_be_repeated() {
    for mode in [Mode::Event, Mode::BusyPoll] {
        let (mut a, mut b) = pair_with(&config(), &adjusted(|config| config.mode = mode));
        b.set_timeout(Some(QUIET));
        assert_fails!(b.recv(), Error::TimedOut);
        a.send(b"late").unwrap();
        b.set_timeout(Some(TIMEOUT));
        assert_eq!(b.recv().unwrap(), Some(&b"late"[..]));
    }
}

#[test]
fn descriptors_alone_carry_a_message_of_many_windows() {
    // Dropping an unused sender would tell its peer, and so wake the descriptor.
    let ((mut sender, _unused), (_also_unused, mut receiver)) = {
        let (a, b) = pair();
        (a.split(), b.split())
    };
    sender.set_nonblocking(true);
    receiver.set_nonblocking(true);
    assert_fails!(receiver.recv(), Error::WouldBlock);
    assert!(!readable(&receiver, QUIET));

    let message = bytes(10 * WINDOW * BUFFER, 1);
    sender.send(&message).unwrap();
    assert_fails!(sender.send(b"behind the rest"), Error::WouldBlock);
    scope(|scope| {
        scope.spawn(|| {
            while let Err(error) = sender.flush() {
                assert!(matches!(error, Error::WouldBlock) && readable(&sender, TIMEOUT));
            }
        });
        loop {
            assert!(readable(&receiver, TIMEOUT));
            match receiver.recv() {
                Err(Error::WouldBlock) => {}
                outcome => break assert!(outcome.unwrap() == Some(&message)),
            }
        }
    });
}

#[test]
fn waiting_for_the_reply_sends_the_rest_of_the_request() {
    let (mut a, mut b) = pair();
    let request = bytes(5 * WINDOW * BUFFER, 2);
    a.halves().0.set_nonblocking(true);
    a.send(&request).unwrap();
    scope(|scope| {
        scope.spawn(|| {
            assert!(b.recv().unwrap() == Some(&request));
            b.send(b"reply").unwrap();
        });
        assert_eq!(a.recv().unwrap(), Some(&b"reply"[..]));
    });
}

#[test]
fn an_idle_channel_neither_wakes_nor_sends() {
    let contexts = [soft(), soft()];
    let (mut a, mut b) = bare_pair(contexts.each_ref(), &config());
    a.send(b"once").unwrap();
    assert_eq!(b.recv().unwrap(), Some(&b"once"[..]));
    let received = |context: &rdmakit_verbs::Context| {
        context.soft_counters().unwrap().into_iter().find(|&(name, _)| name == "rcvd_pkts").unwrap().1
    };
    let monitors = [a.monitor(), b.monitor()];
    let activity = || (contexts.each_ref().map(received), monitors.each_ref().map(Monitor::stats));
    scope(|scope| {
        for channel in [&mut a, &mut b] {
            scope.spawn(|| assert_fails!(channel.recv(), Error::PeerLost));
        }
        // The message's acknowledgement is the last packet.
        eventually(|| received(&contexts[0]) > 0);
        std::thread::sleep(QUIET);
        let before = activity();
        std::thread::sleep(5 * QUIET);
        let after = activity();
        monitors.iter().for_each(Monitor::peer_lost);
        assert_eq!(before, after);
    });
}

#[test]
fn a_monitor_wakes_both_blocked_halves() {
    for mode in [Mode::Event, Mode::BusyPoll] {
        let (a, _b) = bare_pair([&soft(), &soft()], &adjusted(|config| config.mode = mode));
        let monitor = a.monitor();
        let (mut sender, mut receiver) = a.split();
        scope(|scope| {
            scope.spawn(|| assert_fails!(receiver.recv(), Error::PeerLost));
            scope.spawn(|| assert_fails!(sender.send(&[0; 20 * BUFFER]), Error::PeerLost));
            eventually(|| monitor.stats().unwrap().credit_waits > 0);
            monitor.peer_lost();
        });
        drop((sender, receiver));
        assert_eq!(monitor.stats(), None);
    }
}
