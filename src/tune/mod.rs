//! The search of `tune`: from given settings to the best ones, one change at a time. It measures through a
//! [`Bench`], so that tests can give it a model in place of the real runs in `trials`.

pub mod commands;
mod knobs;
#[cfg(test)]
mod tests;
pub mod trials;

pub use knobs::Bounds;

use crate::median::median;
use crate::model::tuning::{Bottleneck, Knob, Point, Step};
use std::time::Duration;

/// The smallest gain that counts. A smaller one is not worth a user's change, even if it is real.
const LEAST_GAIN: f64 = 1.02;
/// Figures this close count as equal, and the smaller or simpler change is taken.
const TIE: f64 = 0.99;
/// A gain this large in each of three runs needs no further runs to confirm it.
const OBVIOUS: f64 = 1.3;
const SEARCH_TIME: Duration = Duration::from_secs(18);
const TOTAL_TIME: Duration = Duration::from_secs(24);
/// If a trial takes longer than this, only one value of each knob is tried.
const SLOW_TRIAL: Duration = Duration::from_millis(120);

pub trait Bench {
    type Error;

    /// A short run's Gb/s, or `None` if a device or the server does not allow these settings.
    fn trial(&mut self, point: &Point) -> Result<Option<f64>, Self::Error>;
    /// The time since the search began.
    fn elapsed(&self) -> Duration;
}

pub struct Search<'a, B> {
    bench: &'a mut B,
    bounds: Bounds,
    kept: &'a [Knob],
    pub point: Point,
    /// A typical figure at `point`.
    gbps: f64,
    trials: u32,
    /// Whether a trial was left out for lack of time, so that a gain may have been missed.
    pub out_of_time: bool,
}

impl<'a, B: Bench> Search<'a, B> {
    pub fn new(bench: &'a mut B, bounds: Bounds, kept: &'a [Knob], point: Point, gbps: f64) -> Self {
        Self { bench, bounds, kept, point, gbps, trials: 0, out_of_time: false }
    }

    fn trial(&mut self, point: &Point, until: Duration) -> Result<Option<f64>, B::Error> {
        if self.bench.elapsed() > until {
            self.out_of_time = true;
            return Ok(None);
        }
        self.trials += 1;
        self.bench.trial(point)
    }

    /// Takes the change that gains most, if any gains at all.
    pub fn step(&mut self) -> Result<Option<Step>, B::Error> {
        let mut promising = Vec::new();
        for knob in Knob::ALL.into_iter().filter(|knob| !self.kept.contains(knob)) {
            let coarse = self.trials > 0 && self.bench.elapsed() > SLOW_TRIAL * (self.trials + 4);
            let mut tried = Vec::new();
            for point in knob.candidates(&self.point, &self.bounds, self.kept, coarse) {
                tried.extend(self.trial(&point, SEARCH_TIME)?.map(|gbps| (knob, point, gbps)));
            }
            promising.extend(take_first_of_the_best(&mut tried));
        }
        // A promising figure may be one lucky run, so if it is not confirmed the next is tried.
        while let Some((knob, to, _)) =
            take_first_of_the_best(&mut promising).filter(|candidate| candidate.2 > LEAST_GAIN * self.gbps)
        {
            if let Some((before_gbps, gbps)) = self.confirm(&to, TOTAL_TIME)? {
                let from = std::mem::replace(&mut self.point, to);
                self.gbps = gbps;
                return Ok(Some(Step { knob, from, to, before_gbps, gbps }));
            }
        }
        Ok(None)
    }

    /// Runs the present settings and `other` in turn, and returns both medians if `other` is better beyond
    /// doubt: seven runs of seven, or eight of nine, beat every present run by a margin. Chance alone does
    /// either less than once in 2000 times, even with no margin.
    fn confirm(&mut self, other: &Point, until: Duration) -> Result<Option<(f64, f64)>, B::Error> {
        let (mut ours, mut theirs, present) = (Vec::new(), Vec::new(), self.point);
        for round in 1..=9 {
            let (Some(a), Some(b)) = (self.trial(&present, until)?, self.trial(other, until)?) else {
                return Ok(None);
            };
            ours.push(a);
            theirs.push(b);
            let our_best = ours.iter().copied().fold(0.0, f64::max);
            let short_of = |margin: f64| theirs.iter().filter(|&&gbps| gbps <= margin * our_best).count();
            if short_of(LEAST_GAIN) > 1 {
                return Ok(None);
            } else if round >= 3 && short_of(OBVIOUS) == 0 || round >= 7 && short_of(LEAST_GAIN) == 0 {
                break;
            }
        }
        Ok(median(&mut ours).zip(median(&mut theirs)))
    }

    /// Finds the bottleneck by seeing which setting would still raise the figure, kept ones included.
    /// `otherwise` is the answer if none does.
    pub fn bottleneck(&mut self, otherwise: Bottleneck) -> Result<Bottleneck, B::Error> {
        // More queue pairs and larger messages put more in flight too, so depth must be ruled out first.
        let relaxations = [
            (Knob::Depth, Bottleneck::LatencyTimesWindow),
            (Knob::Qps, Bottleneck::OneQueuePair),
            (Knob::Size, Bottleneck::MessageRate),
        ];
        for (knob, bottleneck) in relaxations {
            let Some(relaxed) = knob.relax(&self.point, &self.bounds) else { continue };
            if self.confirm(&relaxed, TOTAL_TIME)?.is_some_and(|(before, after)| after > 1.1 * before) {
                return Ok(bottleneck);
            }
        }
        Ok(if self.bench.elapsed() > TOTAL_TIME { Bottleneck::Unknown } else { otherwise })
    }

    /// The smallest power of two that reaches 90% of `best_gbps`, at a depth that keeps as much in flight.
    pub fn smallest_good_size(&mut self, best_gbps: f64) -> Result<Option<Point>, B::Error> {
        if !self.bounds.sizes {
            return Ok(None);
        }
        let (mut low, mut high, mut found) = (0, self.point.size.next_power_of_two().ilog2(), self.point);
        while low < high {
            let middle = (low + high) / 2;
            let point = self.point.shrunk(1 << middle, &self.bounds, self.kept);
            // Noise only ever lowers a figure, so one good run is proof and one bad run is not.
            let mut reaches = false;
            for _ in 0..2 {
                reaches =
                    reaches || self.trial(&point, TOTAL_TIME)?.is_some_and(|gbps| gbps >= 0.9 * best_gbps);
            }
            (low, high, found) = if reaches { (low, middle, point) } else { (middle + 1, high, found) };
        }
        Ok(Some(found).filter(|_| self.bench.elapsed() <= TOTAL_TIME))
    }
}

/// Removes the earliest entry that ties with the best.
fn take_first_of_the_best(tried: &mut Vec<(Knob, Point, f64)>) -> Option<(Knob, Point, f64)> {
    let best = tried.iter().map(|entry| entry.2).fold(0.0, f64::max);
    // Between knobs the tie is wider, or a run's noise would credit queue pairs with what depth does.
    let tie = if tried.iter().all(|entry| entry.0 == tried[0].0) { TIE } else { 0.9 };
    Some(tried.remove(tried.iter().position(|entry| entry.2 >= tie * best)?))
}
