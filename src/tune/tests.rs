//! Tests of the search, on links that are modelled by a formula and a virtual clock.

use super::*;
use rdmakit_verbs::Mtu;

const NAIVE: Point =
    Point { size: 16, qps: 1, depth: 1, post_list: 1, signal_every: 1, inline: false, mtu: Mtu::B4096 };
const BOUNDS: Bounds =
    Bounds { sizes: true, inline: true, mtu: Mtu::B4096, depth: 1024, in_flight: 64 << 20 };

/// A link of 92 Gb/s, with these further limits.
#[derive(Clone, Copy)]
struct Formula {
    latency_ns: f64,
    qp_gbps: f64,
    doorbell_ns: f64,
    /// Each run loses a random share of up to this.
    noise: f64,
    seed: u64,
    trial_time: Duration,
    elapsed: Duration,
}

const PLAIN: Formula = Formula {
    latency_ns: 0.0,
    qp_gbps: 92.0,
    doorbell_ns: 20.0,
    noise: 0.0,
    seed: 0,
    trial_time: Duration::from_millis(30),
    elapsed: Duration::ZERO,
};

impl Formula {
    fn gbps(&self, point: &Point) -> f64 {
        let (bits, qps) = (8.0 * f64::from(point.size), f64::from(point.qps));
        let window = qps * f64::from(point.depth) * bits / (self.latency_ns + bits / 92.0);
        let posting = bits / (5.0 + self.doorbell_ns / f64::from(point.post_list));
        [92.0, qps * self.qp_gbps, window, posting].into_iter().fold(f64::MAX, f64::min)
    }
}

impl Bench for Formula {
    type Error = ();

    fn trial(&mut self, point: &Point) -> Result<Option<f64>, ()> {
        self.elapsed += self.trial_time;
        self.seed = self.seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        Ok(Some(self.gbps(point) * (1.0 - self.noise * (self.seed >> 40) as f64 / f64::from(1 << 24))))
    }

    fn elapsed(&self) -> Duration {
        self.elapsed
    }
}

struct Outcome {
    knobs: Vec<Knob>,
    gbps: f64,
    bottleneck: Bottleneck,
    smallest: Option<Point>,
    elapsed: Duration,
}

fn tune(link: Formula, from: Point, kept: &[Knob]) -> Outcome {
    let mut bench = link;
    let start = bench.trial(&from).unwrap().unwrap();
    let mut search = Search::new(&mut bench, BOUNDS, kept, from, start);
    let knobs = std::iter::from_fn(|| search.step().unwrap()).map(|step| step.knob).collect();
    let gbps = link.gbps(&search.point);
    let (bottleneck, smallest) =
        (search.bottleneck(Bottleneck::Link).unwrap(), search.smallest_good_size(gbps).unwrap());
    Outcome { knobs, gbps, bottleneck, smallest, elapsed: bench.elapsed }
}

#[test]
fn a_long_link_needs_size_and_depth_and_not_queue_pairs() {
    let outcome = tune(Formula { latency_ns: 50_000.0, noise: 0.005, ..PLAIN }, NAIVE, &[]);
    assert_eq!(
        (outcome.knobs, outcome.gbps, outcome.bottleneck),
        (vec![Knob::Size, Knob::Depth], 92.0, Bottleneck::Link)
    );
    assert_eq!(outcome.smallest.map(|point| (point.size, point.depth)), Some((1024, 512)));
}

#[test]
fn a_slow_queue_pair_needs_more_of_them() {
    let link = Formula { qp_gbps: 12.0, ..PLAIN };
    let outcome = tune(link, NAIVE, &[]);
    assert!(
        outcome.gbps == 92.0 && outcome.knobs.contains(&Knob::Qps) && !outcome.knobs.contains(&Knob::Depth),
        "{:?}",
        outcome.knobs
    );
    assert_eq!(tune(link, NAIVE, &[Knob::Qps]).bottleneck, Bottleneck::OneQueuePair);
}

#[test]
fn a_costly_doorbell_needs_a_list_even_where_depth_alone_gains_nothing() {
    let outcome = tune(Formula { doorbell_ns: 400.0, ..PLAIN }, NAIVE, &[Knob::Size]);
    assert_eq!((outcome.knobs, outcome.bottleneck), (vec![Knob::PostList], Bottleneck::MessageRate));
}

#[test]
fn a_kept_window_is_named_as_the_limit() {
    let outcome =
        tune(Formula { latency_ns: 50_000.0, ..PLAIN }, NAIVE, &[Knob::Size, Knob::Depth, Knob::Qps]);
    assert_eq!((outcome.knobs, outcome.bottleneck), (vec![], Bottleneck::LatencyTimesWindow));
}

#[test]
fn noise_is_not_a_gain() {
    let best = Point { size: 4096, depth: 16, ..NAIVE };
    let fooled = (0..200)
        .filter(|&seed| !tune(Formula { noise: 0.3, seed, ..PLAIN }, best, &[]).knobs.is_empty())
        .count();
    assert_eq!(fooled, 0);
}

#[test]
fn a_slow_bench_still_gains_and_ends_in_time() {
    let outcome =
        tune(Formula { latency_ns: 50_000.0, trial_time: Duration::from_millis(500), ..PLAIN }, NAIVE, &[]);
    assert!(
        outcome.knobs.len() >= 2 && outcome.elapsed < Duration::from_secs(26),
        "{:?} in {:?}",
        outcome.knobs,
        outcome.elapsed
    );
}

#[test]
fn a_confirmation_that_is_cut_short_is_out_of_time() {
    // The seven sizes are tried within the search's time, and the third round of the best is not.
    let mut bench = Formula { trial_time: Duration::from_millis(2200), ..PLAIN };
    let mut search = Search::new(&mut bench, BOUNDS, &Knob::ALL[1..], NAIVE, PLAIN.gbps(&NAIVE));
    assert!(search.step().unwrap().is_none() && search.out_of_time);
}

#[test]
fn a_change_is_named_as_its_setting_is() {
    let settings = serde_json::json!(NAIVE);
    for knob in Knob::ALL {
        assert!(settings.get(serde_json::json!(knob).as_str().unwrap()).is_some(), "{knob:?}");
    }
}
