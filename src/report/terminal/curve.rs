//! Draws a sweep over message sizes as a bar chart in the terminal.

use super::{BOLD, DIM, GOOD};
use crate::diagnose::speed::JudgedMeasurement;
use crate::units::{bytes, figure};

const HEIGHT: usize = 10;
const BAR_WIDTH: usize = 3;
const MARGIN: usize = 10;

/// The characters for one cell of a bar, from empty to full.
fn levels() -> &'static [char] {
    let locale = ["LC_ALL", "LC_CTYPE", "LANG"]
        .iter()
        .find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()));
    if locale.is_some_and(|locale| locale.to_ascii_lowercase().replace('-', "").contains("utf8")) {
        &[' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█']
    } else {
        &[' ', '.', '#']
    }
}

pub fn draw(sweep: &[&JudgedMeasurement]) -> String {
    let latencies: Option<Vec<f64>> =
        sweep.iter().map(|judged| Some(judged.measurement.latency?.p50_us)).collect();
    let sizes: Vec<u32> = sweep.iter().map(|judged| judged.measurement.plan.size).collect();
    match latencies {
        // Round trips span orders of magnitude, and the small sizes are the ones of interest.
        Some(values) => {
            let floor = values.iter().copied().fold(f64::MAX, f64::min).max(1e-3) / 2.0;
            let heights: Vec<f64> = values.iter().map(|value| (value / floor).ln()).collect();
            chart(
                "p50 in us, on a logarithmic scale",
                &sizes,
                &heights,
                |height| floor * height.exp(),
                levels(),
            )
        }
        None => {
            let values: Vec<f64> = sweep.iter().map(|judged| judged.measurement.gbps()).collect();
            chart("Gb/s", &sizes, &values, |height| height, levels())
        }
    }
}

/// `value_at` turns a height back into what the axis shows.
fn chart(
    title: &str,
    sizes: &[u32],
    heights: &[f64],
    value_at: impl Fn(f64) -> f64,
    levels: &[char],
) -> String {
    let top = heights.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    let steps = levels.len() - 1;
    let mut text = format!("\n{:MARGIN$} {BOLD}{title}{BOLD:#}\n", "");
    for line in (0..HEIGHT).rev() {
        let label = if (line + 1) % (HEIGHT / 2) == 0 {
            figure(value_at(top * (line + 1) as f64 / HEIGHT as f64))
        } else {
            String::new()
        };
        let bar = |height: &f64| {
            let filled =
                ((height / top * (HEIGHT * steps) as f64).round() as usize).saturating_sub(line * steps);
            format!("{} ", levels[filled.min(steps)].to_string().repeat(BAR_WIDTH - 1))
        };
        let bars: String = heights.iter().map(bar).collect();
        text += &format!("{label:>0$} {DIM}|{DIM:#}{GOOD}{1}{GOOD:#}\n", MARGIN - 1, bars.trim_end());
    }
    let labels: String =
        sizes.iter().step_by(3).map(|&size| format!("{:<1$}", bytes(size.into()), 3 * BAR_WIDTH)).collect();
    text + &format!(
        "{:MARGIN$}{DIM}+{}{DIM:#}\n{:MARGIN$} {}\n",
        "",
        "-".repeat(BAR_WIDTH * sizes.len()),
        "",
        labels.trim_end()
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn bars_are_in_proportion_and_the_axes_are_labelled() {
        let text = super::chart(
            "Gb/s",
            &[2, 4, 8, 16],
            &[0.0, 25.0, 50.0, 100.0],
            |height| height,
            &[' ', '.', '#'],
        );
        let plain = anstream::adapter::strip_str(&text).to_string();
        let lines: Vec<_> = plain.lines().collect();
        assert_eq!(lines[2], "      100 |         ##");
        assert_eq!(lines[7], "     50.0 |      ## ##");
        assert_eq!(lines[9], "          |   .. ## ##");
        assert_eq!(lines[13], "           2 B      16 B");
    }
}
