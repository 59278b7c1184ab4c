//! Tests of the channel as a byte stream.

use crate::assert_fails;
use crate::fixture::*;
use rdmakit_channel::Error;
use std::io::{ErrorKind, Read, Write};

#[test]
fn a_stream_arrives_whole_through_any_sizes_of_read() {
    let (mut a, mut b) = pair();
    let data = bytes(300_000, 3);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            a.write_all(&data[..1000]).unwrap();
            // An empty message must not read as the end.
            a.send(b"").unwrap();
            a.send(&data[1000..50_000]).unwrap();
            a.write_all(&data[50_000..]).unwrap();
            a.close().unwrap();
        });
        let (mut read, mut chunk, mut sizes) = (Vec::new(), [0; 3000], fastrand::Rng::with_seed(4));
        while let count @ 1.. = b.read(&mut chunk[..sizes.usize(1..3000)]).unwrap() {
            read.extend_from_slice(&chunk[..count]);
        }
        b.close().unwrap();
        assert!(read == data);
    });
}

#[test]
fn reads_and_receives_can_be_mixed() {
    let (mut a, mut b) = pair();
    let mut start = [0; 10];
    for len in [100, 3 * BUFFER] {
        let message = bytes(len, 5);
        a.send(&message).unwrap();
        b.read_exact(&mut start).unwrap();
        assert_eq!([&start, b.recv().unwrap().unwrap()].concat(), message);
    }

    // The sender stalls within this one, so the receive gives up with part of it.
    let message = bytes(2 * WINDOW * BUFFER, 6);
    a.halves().0.set_nonblocking(true);
    a.send(&message).unwrap();
    b.set_timeout(Some(QUIET));
    assert_fails!(b.recv(), Error::TimedOut);
    b.set_timeout(Some(TIMEOUT));
    b.read_exact(&mut start).unwrap();
    a.halves().0.set_nonblocking(false);
    std::thread::scope(|scope| {
        scope.spawn(|| a.flush().unwrap());
        assert!([&start, b.recv().unwrap().unwrap()].concat() == message);
    });
}

#[test]
fn a_cut_stream_is_an_error_and_not_an_end() {
    let (a, mut b) = pair();
    drop(a);
    assert_eq!(b.read_to_end(&mut Vec::new()).unwrap_err().kind(), ErrorKind::ConnectionReset);
}
