//! Draws a sweep over message sizes as an SVG line chart, for the HTML page.

use crate::model::Direction;
use crate::model::run::ResultRecord;
use crate::report::escape;
use crate::units::{bytes, figure};
use maud::{Markup, html};
use std::collections::BTreeMap;

// The area within the axes, in the SVG's units.
pub(super) const LEFT: f64 = 64.0;
pub(super) const TOP: f64 = 34.0;
pub(super) const WIDTH: f64 = 630.0;
pub(super) const HEIGHT: f64 = 240.0;
const COLOURS: [&str; 4] = ["#0b62c4", "#c2571a", "#1a7f37", "#8250df"];

/// For each line's name, its figure at each message size.
type Lines = BTreeMap<String, BTreeMap<u64, f64>>;

pub(super) fn curves(results: &[ResultRecord]) -> Markup {
    let bandwidth = lines(results, |result| [("", result.gbps), (" ceiling", result.ceiling_gbps.flatten())]);
    let latency = lines(results, |result| [(" p50", result.p50_us), (" p99", result.p99_us)]);
    // Round trips span orders of magnitude, and the small sizes are the ones of interest.
    html! { (chart("Gb/s", &bandwidth, false)) (chart("round trip, us", &latency, true)) }
}

/// The ending of a line's name, and a result's value on that line.
type Figure = (&'static str, Option<f64>);

fn lines(results: &[ResultRecord], figures: fn(&ResultRecord) -> [Figure; 2]) -> Lines {
    let mut lines = Lines::new();
    for result in results {
        let op = result.op.as_deref().unwrap_or_default();
        let reverse = if result.direction == Some(Direction::Reverse) { " reverse" } else { "" };
        for (ending, value) in figures(result) {
            if let Some((size, value)) = result.size.zip(value).filter(|&(x, y)| x > 0 && y > 0.0) {
                lines.entry(format!("{op}{reverse}{ending}")).or_default().insert(size, value);
            }
        }
    }
    lines.retain(|_, points| points.len() > 2);
    lines
}

/// Round values for the vertical axis, from at most `low` to at least `high`.
pub(super) fn ticks(low: f64, high: f64, logarithmic: bool) -> Vec<f64> {
    if logarithmic {
        let powers = low.log10().floor() as i32..=high.log10().floor() as i32 + 1;
        return powers.map(|power| 10f64.powi(power)).collect();
    }
    let power = 10f64.powf((high / 5.0).log10().floor());
    let step = [power, 2.0 * power, 5.0 * power].into_iter().find(|step| 5.0 * step >= high);
    let step = step.unwrap_or(10.0 * power);
    (0..=(high / step).ceil().clamp(1.0, 6.0) as u32).map(|index| step * f64::from(index)).collect()
}

fn chart(unit: &str, lines: &Lines, logarithmic: bool) -> Markup {
    let sizes = || lines.values().flat_map(BTreeMap::keys).copied();
    let Some((first, last)) = sizes().min().zip(sizes().max()) else { return html! {} };
    let values = || lines.values().flat_map(BTreeMap::values).copied();
    let ticks = ticks(values().fold(f64::MAX, f64::min), values().fold(0.0, f64::max), logarithmic);
    let scale = |value: f64| if logarithmic { value.ln() } else { value };
    let (bottom, top) = (scale(ticks[0]), scale(ticks[ticks.len() - 1]));
    let y = |value: f64| format!("{:.1}", TOP + HEIGHT * (top - scale(value)) / (top - bottom));
    let from_first = |size: u64| (size as f64 / first as f64).ln();
    let x = |size: u64| format!("{:.1}", LEFT + WIDTH * from_first(size) / from_first(last));
    let labelled_sizes = (0..64).step_by(2).map(|power| 1 << power).filter(|n| (first..=last).contains(n));
    html! {
        svg viewBox="0 0 730 306" role="img" aria-label={ (unit) " by message size" } {
            text y="14" font-weight="bold" { (unit) }
            @for &tick in &ticks {
                path d={ "M" (LEFT) " " (y(tick)) "h" (WIDTH) } stroke="#d8dee4" {}
                text x=(LEFT - 8.0) y=(y(tick)) dy="4" text-anchor="end" { (figure(tick)) }
            }
            @for size in labelled_sizes {
                text x=(x(size)) y=(TOP + HEIGHT + 20.0) text-anchor="middle" { (bytes(size)) }
            }
            @for (index, (name, points)) in lines.iter().enumerate() {
                @let colour = COLOURS[index % COLOURS.len()];
                g fill=(colour) {
                    text x=(130 + 145 * index) y="14" { (escape(name)) }
                    polyline points={ @for (&size, &value) in points { (x(size)) "," (y(value)) " " } }
                        fill="none" stroke=(colour) stroke-width="2" {}
                    @for (&size, &value) in points {
                        circle cx=(x(size)) cy=(y(value)) r="3" {
                            title { (bytes(size)) ": " (figure(value)) }
                        }
                    }
                }
            }
        }
    }
}
