//! Size sweeps as SVG.

use super::html::text;
use super::{Object, scalar};
use crate::units::{bytes, figure};
use std::collections::BTreeMap;

const LEFT: f64 = 64.0;
const TOP: f64 = 34.0;
const WIDTH: f64 = 630.0;
const HEIGHT: f64 = 240.0;
const COLOURS: [&str; 4] = ["#0b62c4", "#c2571a", "#1a7f37", "#8250df"];

/// Message size and figure, by the name of the line.
type Lines = BTreeMap<String, BTreeMap<u64, f64>>;

pub(super) fn curves(results: &[Object]) -> String {
    // Round trips span orders of magnitude, and the small sizes are the ones of interest.
    chart("Gb/s", &lines(results, [("gbps", ""), ("ceiling_gbps", " ceiling")]), false)
        + &chart("round trip, us", &lines(results, [("p50_us", " p50"), ("p99_us", " p99")]), true)
}

fn lines(results: &[Object], fields: [(&str, &str); 2]) -> Lines {
    let mut lines = Lines::new();
    for (row, (field, suffix)) in results.iter().flat_map(|row| fields.map(|field| (row, field))) {
        let size = row.get("size").and_then(|size| size.as_u64()).filter(|&size| size > 0);
        if let Some((size, value)) =
            size.zip(row.get(field).and_then(|value| value.as_f64()).filter(|&value| value > 0.0))
        {
            let back = if row.get("direction").is_some_and(|way| way == "reverse") { " reverse" } else { "" };
            let name = format!("{}{back}{suffix}", row.get("op").map(scalar).unwrap_or_default());
            lines.entry(name).or_default().insert(size, value);
        }
    }
    lines.retain(|_, points| points.len() > 2);
    lines
}

fn chart(unit: &str, lines: &Lines, logarithmic: bool) -> String {
    let points = || lines.values().flatten();
    let Some((first, last)) = points().map(|point| *point.0).min().zip(points().map(|point| *point.0).max())
    else {
        return String::new();
    };
    let (low, high) =
        points().fold((f64::MAX, 0.0), |(low, high), (_, value)| (value.min(low), value.max(high)));
    let ticks: Vec<f64> = if logarithmic {
        (low.log10().floor() as i32..=high.log10().floor() as i32 + 1)
            .map(|power| 10f64.powi(power))
            .collect()
    } else {
        let power = 10f64.powf((high / 5.0).log10().floor());
        let step = [1.0, 2.0, 5.0]
            .map(|m| m * power)
            .into_iter()
            .find(|step| 5.0 * step >= high)
            .unwrap_or(10.0 * power);
        (0..=(high / step).ceil().clamp(1.0, 6.0) as u32).map(|index| step * f64::from(index)).collect()
    };
    let scale = |value: f64| if logarithmic { value.ln() } else { value };
    let (bottom, top) = (scale(ticks[0]), scale(ticks[ticks.len() - 1]));
    let y = |value: f64| TOP + HEIGHT * (top - scale(value)) / (top - bottom);
    let x = |size: u64| LEFT + WIDTH * (size as f64 / first as f64).ln() / (last as f64 / first as f64).ln();

    let mut svg = format!(
        "<svg viewBox=\"0 0 730 306\" role=\"img\" aria-label=\"{unit} by message size\">\n<text y=\"14\" \
         font-weight=\"bold\">{unit}</text>\n"
    );
    for &tick in &ticks {
        svg += &format!(
            "<path d=\"M{LEFT} {0:.1}h{WIDTH}\" stroke=\"#d8dee4\"/><text x=\"{1}\" y=\"{0:.1}\" dy=\"4\" \
             text-anchor=\"end\">{2}</text>\n",
            y(tick),
            LEFT - 8.0,
            figure(tick)
        );
    }
    for size in (0..64).step_by(2).map(|power| 1 << power).filter(|size| (first..=last).contains(size)) {
        svg += &format!(
            "<text x=\"{:.1}\" y=\"{}\" text-anchor=\"middle\">{}</text>\n",
            x(size),
            TOP + HEIGHT + 20.0,
            bytes(size)
        );
    }
    for (index, (name, points)) in lines.iter().enumerate() {
        let (colour, name) = (COLOURS[index % COLOURS.len()], text(name));
        let path: String =
            points.iter().map(|(&size, &value)| format!("{:.1},{:.1} ", x(size), y(value))).collect();
        svg += &format!("<g fill=\"{colour}\"><text x=\"{}\" y=\"14\">{name}</text>\n", 130 + 145 * index);
        svg +=
            &format!("<polyline points=\"{path}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"2\"/>\n");
        svg.extend(points.iter().map(|(&size, &value)| {
            format!(
                "<circle cx=\"{:.1}\" cy=\"{:.1}\" r=\"3\"><title>{}: {}</title></circle>",
                x(size),
                y(value),
                bytes(size),
                figure(value)
            )
        }));
        svg += "</g>\n";
    }
    svg + "</svg>\n"
}
