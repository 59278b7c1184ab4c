//! The test adapter's model of a link: works out when a link of a given speed would have finished each
//! request.
//!
//! The engine moves data as fast as it can, and each request's completion is held back until that time.

use std::sync::Arc;
use std::time::{Duration, Instant};

/// The most lost time that a link makes up for.
const CATCH_UP: Duration = Duration::from_millis(500);
/// A completion polled this long after it was due means that the process was held up.
const STALL: Duration = Duration::from_millis(1);

/// Which way a request's data goes. Each direction has the full rate.
#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Out,
    In,
}

/// One direction of one member of a bond.
#[derive(Default)]
struct Lane {
    free_at: Option<Instant>,
    /// Each booking holds a clone, so the count shows whether any is outstanding.
    backlog: Arc<()>,
}

/// A request's time on a lane. The lane counts as busy until this is dropped, when its completion is polled.
pub(crate) struct Booking {
    pub(crate) due: Instant,
    backlog: Arc<()>,
}

impl Booking {
    /// Whether dropping this would forfeit time that the lane could still make up.
    pub(crate) fn ends_a_stalled_run(&self, now: Instant) -> bool {
        Arc::strong_count(&self.backlog) == 2 && now > self.due + STALL
    }
}

/// The member of the bond that a queue pair rides.
pub(crate) struct Flow {
    member: usize,
}

/// What a bond's transmit hash covers.
#[derive(Clone, Copy, Debug)]
pub(crate) enum BondHash {
    /// MAC addresses, which all queue pairs between two hosts share.
    Layer2,
    /// Also UDP ports, which follow the flow label.
    Layer3And4,
}

pub(crate) struct Link {
    member_rate: f64,
    members: Vec<[Lane; 2]>,
    hash: BondHash,
    /// How many queue pairs with label 0 have been given a member.
    dealt: usize,
}

impl Link {
    /// `member_rate` is in bits a second.
    pub(crate) fn new(member_rate: f64, members: u8, hash: BondHash) -> Self {
        Self { member_rate, members: (0..members).map(|_| Default::default()).collect(), hash, dealt: 0 }
    }

    /// The flow of a new queue pair. As on mlx5, those with label 0 take the members in turn, and any other
    /// label goes through the bond's hash.
    pub(crate) fn flow(&mut self, label: u32) -> Flow {
        let choice = match (label, self.hash) {
            (0, _) => {
                self.dealt += 1;
                self.dealt
            }
            (_, BondHash::Layer2) => 0,
            (_, BondHash::Layer3And4) => label as usize,
        };
        Flow { member: choice % self.members.len() }
    }

    /// Reserves the time to carry `bytes`, overhead included.
    ///
    /// While completions are outstanding the program is in the middle of a run, so a late post is blamed on
    /// this machine's load, and starts where the last one ended. An idle lane saves no time up, so a run is
    /// never faster than the link.
    pub(crate) fn book(&mut self, now: Instant, flow: &Flow, direction: Direction, bytes: u64) -> Booking {
        let lane = &mut self.members[flow.member][direction as usize];
        let busy = Arc::strong_count(&lane.backlog) > 1;
        let earliest = now.checked_sub(CATCH_UP).filter(|_| busy).unwrap_or(now);
        let start = lane.free_at.map_or(now, |free_at| free_at.max(earliest));
        let due = start + Duration::from_secs_f64(bytes as f64 * 8.0 / self.member_rate);
        lane.free_at = Some(due);
        Booking { due, backlog: Arc::clone(&lane.backlog) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A megabyte takes a millisecond.
    const RATE: f64 = 8e9;
    const MEGABYTE: u64 = 1_000_000;

    fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    #[test]
    fn a_stall_within_a_run_is_made_up_but_idle_time_is_not() {
        let (mut link, start) = (Link::new(RATE, 1, BondHash::Layer2), Instant::now());
        let flow = link.flow(0);
        let mut book = |at| link.book(start + ms(at), &flow, Direction::Out, MEGABYTE);
        let first = book(0);
        assert!(first.ends_a_stalled_run(start + ms(40)) && !first.ends_a_stalled_run(start + ms(1)));
        let late = book(40);
        assert_eq!([first.due, late.due], [start + ms(1), start + ms(2)]);
        assert!(!first.ends_a_stalled_run(start + ms(40)));
        assert_eq!(book(2000).due, start + ms(2001) - CATCH_UP);
        drop((first, late));
        assert_eq!(book(3000).due, start + ms(3001));
    }

    #[test]
    fn label_0_is_dealt_out_and_other_labels_follow_the_hash() {
        for (hash, labels, expected) in [
            (BondHash::Layer2, [0, 0, 0], [1, 1, 2]),
            (BondHash::Layer2, [6, 7, 8], [1, 2, 3]),
            (BondHash::Layer3And4, [6, 6, 7], [1, 2, 1]),
        ] {
            let (mut link, start) = (Link::new(RATE, 2, hash), Instant::now());
            let flows = labels.map(|label| link.flow(label));
            let due = flows.each_ref().map(|flow| link.book(start, flow, Direction::Out, MEGABYTE).due);
            assert_eq!(due, expected.map(|count| start + ms(count)));
            // The directions do not compete.
            assert_eq!(link.book(start, &flows[0], Direction::In, MEGABYTE).due, start + ms(1));
        }
    }
}
