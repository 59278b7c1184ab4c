//! The settings that `tune` changes, and the values worth trying for each.

use crate::model::tuning::{Knob, Point};
use rdmakit_verbs::Mtu;

/// The bounds of the search.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// Whether the operation has more than one size, and a payload that could go inline.
    pub sizes: bool,
    pub inline: bool,
    pub mtu: Mtu,
    pub depth: u32,
    /// The most bytes in flight. A trial lasts until its queues have drained, so more would take too long.
    pub in_flight: u64,
}

/// The largest message to send inline. Adapters that take more gain nothing by it.
const INLINE_SIZE: u32 = 256;

impl Point {
    fn in_flight(&self) -> u64 {
        u64::from(self.size) * u64::from(self.depth) * u64::from(self.qps)
    }

    fn sized(self, size: u32) -> Self {
        Self { size, inline: self.inline && size <= INLINE_SIZE.max(self.size), ..self }
    }

    pub(super) fn shrunk(self, size: u32, bounds: &Bounds, kept: &[Knob]) -> Self {
        let same_bytes = self.depth.saturating_mul(self.size / size).min(512).min(bounds.depth);
        Self {
            depth: if kept.contains(&Knob::Depth) { self.depth } else { same_bytes.max(self.depth) },
            ..self.sized(size)
        }
    }
}

impl Knob {
    pub const ALL: [Self; 7] =
        [Self::Size, Self::Depth, Self::Signalling, Self::PostList, Self::Inline, Self::Mtu, Self::Qps];

    /// The points that this setting leads to from `at`, nearest first. `coarse` leaves only the likeliest.
    pub(super) fn candidates(self, at: &Point, bounds: &Bounds, kept: &[Self], coarse: bool) -> Vec<Point> {
        let above = |now: u32, values: &[u32], likeliest: u32, change: &dyn Fn(u32) -> Point| {
            values
                .iter()
                .filter(|&&value| value > now && (!coarse || value == likeliest))
                .map(|&value| change(value))
                .collect::<Vec<_>>()
        };
        // A batch needs a queue that holds two, so that one is on its way while the next is posted.
        let holding =
            |batch: u32| if kept.contains(&Self::Depth) { at.depth } else { at.depth.max(2 * batch) };
        let points = match self {
            Self::Size if bounds.sizes => above(
                at.size,
                &[256, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20],
                16 << 10,
                &|size| at.sized(size),
            ),
            Self::Depth => above(at.depth, &[2, 4, 16, 64, 128, 512], 16, &|depth| Point { depth, ..*at }),
            Self::Signalling => above(at.signal_every, &[4, 16, 64], 16, &|signal_every| Point {
                signal_every,
                depth: holding(signal_every),
                ..*at
            }),
            Self::PostList => above(at.post_list, &[4, 16, 32], 16, &|post_list| Point {
                post_list,
                depth: holding(post_list),
                ..*at
            }),
            Self::Inline if bounds.inline && (at.inline || at.size <= INLINE_SIZE) => {
                vec![Point { inline: !at.inline, ..*at }]
            }
            Self::Mtu if at.mtu < bounds.mtu => vec![Point { mtu: bounds.mtu, ..*at }],
            Self::Qps => above(at.qps, &[2, 4, 8, 16], 4, &|qps| Point { qps, ..*at }),
            _ => Vec::new(),
        };
        let fits = |point: &Point| {
            point.depth >= point.post_list.max(point.signal_every) && Self::within(point, at, bounds)
        };
        points.into_iter().filter(fits).collect()
    }

    fn within(point: &Point, at: &Point, bounds: &Bounds) -> bool {
        point.depth <= bounds.depth && point.in_flight() <= bounds.in_flight.max(at.in_flight())
    }

    /// `at` with four times as much of this setting, to see whether the setting is the bottleneck.
    pub(super) fn relax(self, at: &Point, bounds: &Bounds) -> Option<Point> {
        let point = match self {
            Self::Depth => Point { depth: at.depth.saturating_mul(4), ..*at },
            Self::Qps => Point { qps: at.qps.saturating_mul(4), ..*at },
            Self::Size if bounds.sizes => at.sized(at.size.saturating_mul(4)),
            _ => return None,
        };
        Self::within(&point, at, bounds).then_some(point)
    }
}
