//! A fleet in the terminal.

use super::gbps;
use super::grid::{Grid, Shade};
use crate::model::fleet::{Fleet, ManyToOne};
use crate::report::escape;
use crate::report::terminal::{BOLD, DIM};
use anstyle::{AnsiColor, Style};

const MOST_SQUARES: usize = 32;
/// Up to here there is room for figures.
const MOST_WITH_FIGURES: usize = 10;

fn style(shade: Shade) -> Style {
    use AnsiColor::*;
    Black.on([Green, Yellow, BrightRed, Magenta, Red][shade as usize])
}

fn map(grid: &Grid<'_>) -> String {
    let figures = grid.labels.len() <= MOST_WITH_FIGURES;
    let width = if figures { 9 } else { 3 };
    let label = |&(name, lost): &(&str, bool)| escape(name) + if lost { " (lost)" } else { "" };
    let margin = grid.labels.iter().map(|name| label(name).len()).max().unwrap_or(0);
    let caption = grid.caption().join("\n        ");
    let mut text =
        format!("{BOLD}rail{BOLD:#}    {}: {caption}\n\n{:margin$}    {DIM}", escape(grid.name), "");
    text.extend((1..=grid.labels.len()).map(|column| format!("{column:>0$} ", width - 1)));
    text += &format!("{DIM:#}\n");
    for (row, (name, squares)) in grid.rows().enumerate() {
        text += &format!("{DIM}{:>2}{DIM:#} {:margin$} ", row + 1, label(name));
        for square in squares {
            let Some(cell) = square else {
                text += &" ".repeat(width);
                continue;
            };
            let (shade, mut content) = (Shade::of(cell), String::new());
            content.extend(cell.gbps.filter(|_| figures).map(gbps));
            if shade != Shade::Good || content.is_empty() {
                content.insert(0, shade.mark());
            }
            text += &format!("{0}{content:>1$} {0:#}", style(shade), width - 1);
        }
        text = text.trim_end().to_owned() + "\n";
    }
    let shown = grid.shades().filter(|&shade| shade != Shade::Good || !figures);
    let key: String = shown
        .map(|shade| format!("{0} {1} {0:#} {2}  ", style(shade), shade.mark(), shade.meaning()))
        .collect();
    if key.is_empty() { text } else { format!("{text}\n{:margin$}    {}\n", "", key.trim_end()) }
}

pub(super) fn many_to_one(load: &ManyToOne) -> String {
    let figures = || load.senders.values().flatten().copied();
    let range = figures().reduce(f32::min).zip(figures().reduce(f32::max));
    format!(
        "{} senders to {} on rail {}: at least {} Gb/s in all{}",
        load.senders.len(),
        load.to,
        load.rail,
        gbps(load.total_gbps),
        range.map(|(low, high)| format!(", from {} to {} each", gbps(low), gbps(high))).unwrap_or_default()
    )
}

pub(in crate::report) fn draw(fleet: &Fleet) -> String {
    let mut parts: Vec<_> = Grid::all(fleet, MOST_SQUARES).iter().map(map).collect();
    parts.extend(
        fleet
            .many_to_one
            .iter()
            .map(|load| format!("{BOLD}load{BOLD:#}    {}\n", escape(&many_to_one(load)))),
    );
    let mut culprits = String::new();
    for culprit in &fleet.culprits {
        culprits +=
            &format!("{BOLD}culprit{BOLD:#} {}: {}\n", escape(&culprit.describe()), escape(&culprit.finding));
    }
    let hosts = crate::diagnose::hosts_to_pull(fleet);
    if !hosts.is_empty() {
        culprits += &format!("{BOLD}hosts{BOLD:#}   {hosts}\n");
    }
    parts.extend((!culprits.is_empty()).then_some(culprits));
    parts.join("\n")
}
