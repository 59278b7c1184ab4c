//! Tests of sending and receiving whole messages.

use crate::assert_fails;
use crate::fixture::*;
use rdmakit_channel::*;
use std::thread::scope;

const SIZES: [usize; 10] = [0, 1, 129, BUFFER - 1, BUFFER, BUFFER + 1, 0, 2 * BUFFER, 40 * BUFFER + 7, 64];

fn both_ways_at_once(a: &Config, b: &Config) {
    let (a, b) = pair_with(a, b);
    let messages =
        |seed: u64| SIZES.iter().cycle().zip(seed..seed + 200).map(|(&len, seed)| bytes(len, seed));
    scope(|scope| {
        for (channel, ours, theirs) in [(a, 0, 1000), (b, 1000, 0)] {
            let (mut sender, mut receiver) = channel.split();
            scope.spawn(move || {
                messages(ours).for_each(|message| sender.send(&message).unwrap());
                sender.finish().unwrap();
            });
            scope.spawn(move || {
                messages(theirs).for_each(|message| assert!(receiver.recv().unwrap() == Some(&message)));
                assert_eq!(receiver.recv().unwrap(), None);
            });
        }
    });
}

#[test]
fn mixed_sizes_go_both_ways_in_event_mode() {
    both_ways_at_once(&config(), &config());
}

#[test]
fn a_spinning_end_talks_to_a_sleeping_one() {
    both_ways_at_once(&config(), &adjusted(|config| config.mode = Mode::BusyPoll));
}

#[test]
fn the_ends_need_not_agree_on_depth_or_buffer_size() {
    let deep = adjusted(|config| (config.depth, config.buffer_size) = (4096, 700));
    both_ways_at_once(&adjusted(|config| config.depth = 4), &deep);
}

#[test]
fn a_message_over_the_peers_limit_is_refused_and_harms_nothing() {
    let (mut a, mut b) = pair_with(&config(), &adjusted(|config| config.max_message = 3000));
    assert_fails!(a.send(&[1; 3001]), Error::TooLarge { len: 3001, limit: 3000, .. });
    a.send(&[2; 3000]).unwrap();
    assert_eq!(b.recv().unwrap(), Some(&[2; 3000][..]));
}

#[test]
fn a_reserved_buffer_is_filled_in_place() {
    let (mut a, mut b) = pair();
    let (sender, _) = a.halves();
    assert_fails!(sender.commit(1), Error::Invalid(_));
    for round in 0..3 * WINDOW as u64 {
        // An abandoned reservation must not cost a buffer.
        sender.reserve().unwrap();
        sender.send(b"between").unwrap();
        assert_eq!(b.recv().unwrap(), Some(&b"between"[..]));
        sender.reserve().unwrap().copy_from_slice(&bytes(BUFFER, round));
        assert_fails!(sender.commit(BUFFER + 1), Error::TooLarge { .. });
        sender.commit(1000).unwrap();
        assert_eq!(b.recv().unwrap(), Some(&bytes(BUFFER, round)[..1000]));
    }
}
