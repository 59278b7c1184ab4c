//! Draws the intervals of a run as an SVG chart over time, for the HTML page.

use super::plot::{HEIGHT, LEFT, TOP, WIDTH, ticks};
use crate::model::run::{IntervalRecord, ResultRecord};
use crate::report::tables::moment;
use crate::units::figure;
use maud::{Markup, html};

/// More intervals share a column, which shows the worst of them, so that no dip is averaged away.
const COLUMNS: usize = 630;

pub(super) fn charts(results: &[ResultRecord]) -> Markup {
    html! { @for result in results { (chart(result).unwrap_or_default()) } }
}

fn chart(result: &ResultRecord) -> Option<Markup> {
    let point = |interval: &IntervalRecord| Some((interval.time?, interval.seconds?, interval.gbps?));
    let points: Vec<_> = result.intervals.iter().flatten().filter_map(point).collect();
    let (start, end) = (points.first()?.0, points.last().map(|(time, seconds, _)| time + seconds)?);
    let highest = points.iter().map(|point| point.2).fold(0.0, f64::max);
    if end <= start || highest <= 0.0 {
        return None;
    }
    let ticks = ticks(0.0, highest, false);
    let y = |gbps: f64| format!("{:.1}", TOP + HEIGHT * (1.0 - gbps / ticks[ticks.len() - 1]));
    let across = |time: f64| LEFT + WIDTH * ((time - start) / (end - start)).clamp(0.0, 1.0);
    let step = |column: &[(f64, f64, f64)]| {
        let (last, least) =
            (column[column.len() - 1], y(column.iter().map(|point| point.2).fold(f64::MAX, f64::min)));
        format!("{:.1},{least} {:.1},{least} ", across(column[0].0), across(last.0 + last.1))
    };
    let steps: String = points.chunks(points.len().div_ceil(COLUMNS)).map(step).collect();
    Some(html! {
        svg viewBox="0 0 730 306" role="img" aria-label="Gb/s over time" {
            text y="14" font-weight="bold" { "Gb/s over time" }
            @for &tick in &ticks {
                path d={ "M" (LEFT) " " (y(tick)) "h" (WIDTH) } stroke="#d8dee4" {}
                text x=(LEFT - 8.0) y=(y(tick)) dy="4" text-anchor="end" { (figure(tick)) }
            }
            @for (time, seconds, _) in result.stalls.iter().flatten().filter_map(point) {
                @let width = (across(time + seconds) - across(time)).max(1.0);
                rect x=(across(time)) y=(TOP) width=(width) height=(HEIGHT)
                    fill="#cf222e" opacity="0.25" { title { "a stall of " (figure(seconds)) " s" } }
            }
            polyline points=(steps) fill="none" stroke="#0b62c4" stroke-width="2" {}
            text x=(LEFT) y=(TOP + HEIGHT + 20.0) { (moment(start)) }
            text x=(LEFT + WIDTH) y=(TOP + HEIGHT + 20.0) text-anchor="end" { (moment(end)) }
        }
    })
}
