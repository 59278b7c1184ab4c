//! A fleet's results in the terminal: a coloured matrix of pairs for each rail, and then the culprits.

use super::{BOLD, DIM, escape};
use crate::model::fleet::Fleet;
use crate::report::grid::{Grid, Shade};
use crate::report::tables::gbps;
use anstyle::{AnsiColor, Style};

/// Squares along a side of a rail's matrix.
const MAX_SQUARES: usize = 32;
/// A larger matrix has no room for figures in its squares.
const MAX_SQUARES_WITH_FIGURES: usize = 10;

fn style(shade: Shade) -> Style {
    use AnsiColor::*;
    Black.on([Green, Yellow, BrightRed, Magenta, Red][shade as usize])
}

fn matrix(grid: &Grid<'_>) -> String {
    let figures = grid.labels.len() <= MAX_SQUARES_WITH_FIGURES;
    let width = if figures { 9 } else { 3 };
    let margin = grid.labels.iter().map(String::len).max().unwrap_or(0);
    let caption = grid.caption().join("\n        ");
    let mut text =
        format!("{BOLD}rail{BOLD:#}    {}: {caption}\n\n{:margin$}    {DIM}", escape(grid.name), "");
    text.extend((1..=grid.labels.len()).map(|column| format!("{column:>0$} ", width - 1)));
    text += &format!("{DIM:#}\n");
    for (row, (label, squares)) in grid.rows().enumerate() {
        text += &format!("{DIM}{:>2}{DIM:#} {label:margin$} ", row + 1);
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

pub fn draw(fleet: &Fleet) -> String {
    let mut parts: Vec<_> = Grid::all(fleet, MAX_SQUARES).iter().map(matrix).collect();
    for load in &fleet.many_to_one {
        let mechanisms: String =
            load.mechanisms().map(|line| format!("{:8}{}\n", "", escape(&line))).collect();
        parts.push(format!("{BOLD}load{BOLD:#}    {}\n{mechanisms}", escape(&load.describe())));
    }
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
