//! Tests that every byte arrives once and in order despite loss, duplication, reordering and corruption.

use super::network::{Faults, MEMORY, Network};
use crate::request::{Atomic, Operation};
use crate::{CompletionKind, Mtu};

const REQUESTS: usize = 60;
/// Each request has an area of its own on both hosts, and the two directions use different halves.
const AREA: usize = 68 << 10;

/// What must hold once the link has fallen silent.
#[derive(Default)]
struct Expected {
    /// Host, offset and contents.
    memory: Vec<(usize, usize, Vec<u8>)>,
    /// For each host, its receives' ids, lengths and immediate values in order.
    receives: [Vec<(u64, u32, Option<u32>)>; 2],
}

fn post_a_mix(network: &mut Network, from: usize, random: &mut fastrand::Rng, expected: &mut Expected) {
    let to = 1 - from;
    let [a, b] = &mut network.hosts;
    let (near, far) = if from == 0 { (a, b) } else { (b, a) };
    let counter_at = from * MEMORY / 2;
    let mut counter = 0u64;
    for index in 0..REQUESTS {
        let (id, at) = (index as u64, counter_at + 8 + index * AREA);
        let most = [4, 3000, AREA][random.usize(..3)];
        let data: Vec<u8> = (0..random.usize(..most)).map(|_| random.u8(..)).collect();
        let (local, immediate) = (near.local(at, data.len()), random.bool().then(|| random.u32(..)));
        match random.u8(..5) {
            kind @ (0 | 1) => {
                near.memory(at, data.len()).copy_from_slice(&data);
                if kind == 0 || immediate.is_some() {
                    far.post_recv(id, far.local(at, AREA));
                    expected.receives[to].push((id, data.len() as u32, immediate));
                }
                near.post(
                    id,
                    if kind == 0 { Operation::Send } else { Operation::Write(far.remote(at)) },
                    local,
                    immediate,
                );
                expected.memory.push((to, at, data));
            }
            2 => {
                far.memory(at, data.len()).copy_from_slice(&data);
                near.post(id, Operation::Read(far.remote(at)), local, None);
                expected.memory.push((from, at, data));
            }
            kind => {
                // An atomic that ran twice, or out of turn, would shift every later result.
                let add = random.u64(1..1000);
                let atomic = if kind == 3 {
                    Atomic::FetchAdd { add }
                } else {
                    Atomic::CompareSwap { compare: counter, swap: counter + add }
                };
                near.post(id, Operation::Atomic(far.remote(counter_at), atomic), near.local(at, 8), None);
                expected.memory.push((from, at, counter.to_ne_bytes().into()));
                counter += add;
            }
        }
    }
    expected.memory.push((to, counter_at, counter.to_ne_bytes().into()));
}

/// Runs a random mix of requests both ways at once, and returns the sum of one counter over the seeds.
fn survives(faults: Faults, counter: &str) -> u64 {
    let mut total = 0;
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mtu = Mtu::ALL[random.usize(..Mtu::ALL.len())];
        // Close enough to the top that every run wraps.
        let first_psn = (1 << 24) - random.u32(1..REQUESTS as u32);
        let mut network = Network::new(seed, seed % 3 == 0, first_psn, |connection| connection.mtu = mtu);
        network.faults = faults;
        let mut expected = Expected::default();
        (0..2).for_each(|from| post_a_mix(&mut network, from, &mut random, &mut expected));
        network.run();

        for (host, receives) in network.hosts.iter().zip(expected.receives) {
            assert!(
                host.statuses().iter().all(|status| status.is_success()),
                "seed {seed}: {:?}",
                host.completions
            );
            let is_receive =
                |kind| matches!(kind, Some(CompletionKind::Receive | CompletionKind::ReceiveWrite));
            let (received, sent): (Vec<&crate::Completion>, Vec<_>) =
                host.completions.iter().partition(|done| is_receive(done.kind()));
            assert!(sent.iter().map(|done| done.id()).eq(0..REQUESTS as u64), "seed {seed}: {sent:?}");
            let received =
                received.iter().map(|done| (done.id(), done.received_bytes().unwrap(), done.immediate()));
            assert!(received.eq(receives), "seed {seed}");
            total += host.engine.shared.counters.named().iter().find(|(name, _)| *name == counter).unwrap().1;
            assert_eq!(host.engine.shared.in_flight, 0, "seed {seed}");
        }
        for (host, at, data) in expected.memory {
            assert!(network.hosts[host].memory(at, data.len()) == data, "seed {seed}: host {host} at {at}");
        }
    }
    total
}

#[test]
fn a_clean_link_needs_no_retry() {
    assert_eq!(survives(Faults::default(), "completer_retry_err"), 0);
}

#[test]
fn loss() {
    assert!(survives(Faults { loss: 0.05, ..Faults::default() }, "local_ack_timeout_err") > 0);
}

#[test]
fn duplication() {
    assert!(survives(Faults { duplication: 0.2, ..Faults::default() }, "duplicate_request") > 0);
}

#[test]
fn reordering() {
    assert!(survives(Faults { reordering: 0.05, ..Faults::default() }, "out_of_seq_request") > 0);
}

#[test]
fn corruption() {
    assert!(survives(Faults { corruption: 0.05, ..Faults::default() }, "icrc_errors") > 0);
}

#[test]
fn everything_at_once() {
    let faults = Faults { loss: 0.02, duplication: 0.05, reordering: 0.02, corruption: 0.02 };
    assert!(survives(faults, "rcvd_seq_err") > 0);
}
