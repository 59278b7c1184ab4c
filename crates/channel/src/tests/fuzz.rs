//! Fuzzes the channel with hellos and headers from a peer that follows no rule.

use super::sim::{Byte, pair};
use crate::engine::{Step, Want};
use crate::{Config, Endpoint, Error, Route};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use rdmakit_verbs::{Context, SoftConfig};

/// Where a hello has its GID and UDP port. These stay, so that packets reach only the test's own socket.
const ADDRESS: std::ops::Range<usize> = 44..62;

#[derive(Clone, Debug)]
enum Move {
    Arrive(Option<u32>, usize),
    Read,
    Send,
    Finish,
    Complete,
}

fn a_move() -> impl Strategy<Value = Move> {
    let header = |kind: u32, credits: u32| Some(kind << 28 | credits);
    let lawful = (0..5u32, prop_oneof![4 => Just(0), 1 => 0..4u32])
        .prop_map(move |(kind, credits)| Move::Arrive(header(kind, credits), matches!(kind, 1 | 2).into()));
    prop_oneof![
        12 => Just(Move::Arrive(None, 1)),
        8 => Just(Move::Arrive(header(1, 0), 1)),
        6 => lawful,
        1 => (any::<Option<u32>>(), 0..3usize).prop_map(|(immediate, len)| Move::Arrive(immediate, len)),
        20 => Just(Move::Read),
        10 => Just(Move::Send),
        1 => Just(Move::Finish),
        10 => Just(Move::Complete),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(500))]

    #[test]
    fn no_header_overflows_a_queue(
        depths in [4..12u32, 4..12u32],
        moves in prop::collection::vec(a_move(), 0..80),
    ) {
        let [mut end, _] = pair(depths);
        for step in moves {
            match step {
                Move::Arrive(immediate, len) => end.wire.inject(immediate, Some((Byte([1]), len)), true),
                Move::Read if end.attempt(Want::Piece) => {
                    if let Ok(Some(piece)) = end.take_piece() {
                        assert!(piece.len <= piece.buffer.len());
                        end.release(piece);
                    }
                }
                Move::Send if end.attempt(Want::Room) => drop(end.send_piece(&[1])),
                Move::Finish => end.finish(),
                _ => {
                    (end.wire.delivered, end.wire.acked) = (end.wire.sends.len(), end.wire.sends.len());
                    end.step(Step::PollRecv);
                }
            }
            assert!(!end.wire.overflowed && matches!(end.alive(), Ok(()) | Err(Error::Protocol(_))));
        }
    }

    #[test]
    fn a_hello_is_refused_or_gives_a_channel_that_keeps_its_limit(
        changes in prop::collection::vec(
            (any::<Index>(), prop_oneof![select(&[0, 1, 0x7f, 0xff][..]), any::<u8>()]),
            1..5,
        ),
        len in prop_oneof![4 => Just(66), 1 => 0..80usize],
    ) {
        let context = Context::open_soft(&SoftConfig::new(([127, 0, 0, 1], 0).into())).unwrap();
        let config = Config { depth: 8, buffer_size: 64, max_message: 256, ..Config::default() };
        let [ours, theirs] = [(); 2].map(|()| Endpoint::new(&context, Route::new(1, 0), &config).unwrap());
        let mut hello = theirs.hello();
        assert_eq!(hello[ADDRESS][12..16], [127, 0, 0, 1]);
        for (at, byte) in changes {
            let at = at.index(hello.len());
            if !ADDRESS.contains(&at) {
                hello[at] = byte;
            }
        }
        hello.resize(len, 0);
        if let Ok(mut channel) = ours.connect(&hello) {
            let (sender, _) = channel.halves();
            sender.set_nonblocking(true);
            let too_large = matches!(sender.send(&[0; 200]), Err(Error::TooLarge { .. }));
            assert_eq!(too_large, sender.max_message() < 200);
        }
    }
}
