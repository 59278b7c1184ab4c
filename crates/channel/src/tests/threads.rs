//! Tests the real waiting loop under loom, which fails if any order of the threads leaves one asleep.

use super::sim::{End, Sim, pair};
use crate::engine::{Engine, Want};
use crate::wait::{Deadline, EngineLock, wait};
use crate::wire::Half;
use crate::{Error, Mode, Result};
use loom::sync::{Condvar, Mutex};
use loom::thread::{self, JoinHandle};
use std::sync::Arc;
use std::time::Duration;

struct LoomLock {
    engine: Mutex<End>,
    /// Stands for the kernel, which lets a sleeper go only while its descriptor is readable.
    descriptors: [Condvar; 2],
}

impl EngineLock for LoomLock {
    type Wire = Sim;

    fn mode(&self) -> Mode {
        Mode::Event
    }

    fn lock<T>(&self, act: impl FnOnce(&mut End) -> T) -> T {
        let mut engine = self.engine.lock().unwrap();
        let outcome = act(&mut engine);
        for half in [Half::Sender, Half::Receiver].into_iter().filter(|&half| engine.wire.readable(half)) {
            self.descriptors[half as usize].notify_one();
        }
        outcome
    }

    fn sleep(&self, half: Half, _: Option<Duration>) -> Result<()> {
        let mut engine = self.engine.lock().unwrap();
        while !engine.wire.readable(half) {
            engine = self.descriptors[half as usize].wait(engine).unwrap();
        }
        Ok(())
    }
}

/// An end whose only credit and only slot are spent, and its peer, which has read that message.
fn blocked_end() -> (Arc<LoomLock>, End) {
    let [mut ours, mut peer] = pair([4, 4]);
    ours.send_piece(&[1]).unwrap();
    ours.wire.deliver(&mut peer.wire);
    assert!(peer.attempt(Want::Piece));
    let piece = peer.take_piece().unwrap().unwrap();
    peer.release(piece);
    (Arc::new(LoomLock { engine: Mutex::new(ours), descriptors: [Condvar::new(), Condvar::new()] }), peer)
}

/// Starts a thread that sends a byte, and one that receives a byte.
fn both_halves(host: &Arc<LoomLock>) -> (JoinHandle<Result<()>>, JoinHandle<Result<u8>>) {
    let (sender, receiver) = (Arc::clone(host), Arc::clone(host));
    let send =
        move || wait(&*sender, Want::Room, &mut Deadline::default(), |end| end.send_piece(&[2]).map(drop));
    let receive = move || wait(&*receiver, Want::Piece, &mut Deadline::default(), Engine::take_piece);
    (thread::spawn(send), thread::spawn(move || receive().map(|piece| piece.unwrap().buffer[0])))
}

fn explore(scenario: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(4);
    builder.check(scenario);
}

#[test]
fn either_half_may_poll_what_the_other_waits_for() {
    explore(|| {
        let (host, mut peer) = blocked_end();
        peer.send_piece(&[9]).unwrap();
        let (sender, receiver) = both_halves(&host);
        // A device sets no wake-up, so it takes the bare lock. The grant precedes the message.
        host.lock(|end| end.wire.acknowledge());
        host.lock(|end| while peer.wire.deliver(&mut end.wire) {});
        sender.join().unwrap().unwrap();
        assert_eq!(receiver.join().unwrap().unwrap(), 9);
    });
}

#[test]
fn a_half_that_leaves_does_not_take_the_others_event_along() {
    explore(|| {
        let (host, mut peer) = blocked_end();
        let (sender, receiver) = both_halves(&host);
        host.lock(|end| peer.wire.deliver(&mut end.wire));
        host.lock(|end| end.wire.acknowledge());
        sender.join().unwrap().unwrap();
        peer.send_piece(&[9]).unwrap();
        host.lock(|end| peer.wire.deliver(&mut end.wire));
        assert_eq!(receiver.join().unwrap().unwrap(), 9);
    });
}

#[test]
fn news_of_a_dead_peer_wakes_both_halves() {
    explore(|| {
        let (host, _) = blocked_end();
        let (sender, receiver) = both_halves(&host);
        host.with(Engine::peer_lost);
        assert!(matches!(sender.join().unwrap(), Err(Error::PeerLost)));
        assert!(matches!(receiver.join().unwrap(), Err(Error::PeerLost)));
    });
}
