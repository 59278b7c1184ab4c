//! A run as one self-contained HTML page, for `--html`. It has no script, and its policy would stop one.
//!
//! maud escapes markup in every value. Outside text also goes through [`escape`], for control characters.

mod course;
mod flows;
mod hosts;
mod plot;
mod rails;

use super::escape;
use super::grid::{Grid, Shade, worst_first};
use super::tables::{self, gbps, json_name};
use crate::model::fleet::{Cell, Fleet};
use crate::model::hostlist::fold;
use crate::model::run::{ResultRecord, Run};
use crate::model::{FindingRecord, Verdict};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use std::collections::BTreeMap;

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";
/// Squares along a side of a rail's matrix.
const MAX_SQUARES: usize = 64;
/// A larger matrix has no room for figures in its squares.
const MAX_SQUARES_WITH_FIGURES: usize = 16;
const MAX_LISTED_PAIRS: usize = 200;

pub(super) fn page(run: &Run) -> String {
    let (title, verdict) = (format!("rdmakit {}", escape(&run.command)), json_name(run.verdict));
    let results = if run.rails.len() > 1 { rails::results(run) } else { results(&run.results) };
    let details = tables::details(run).into_iter().map(|(place, facts)| vec![place, facts]);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            meta charset="utf-8";
            meta http-equiv="Content-Security-Policy" content=(POLICY);
            meta name="viewport" content="width=device-width, initial-scale=1";
            title { (title) ": " (verdict) }
            style { (PreEscaped(include_str!("page.css"))) }
            h1 { (title) " " span class={ "verdict " (verdict) } { (verdict) } }
            p.dim { code { (escape(&tables::command_line(run))) } (escape(&tables::origin(run))) }
            @if run.is_software() == Some(true) {
                p { "A software device, so the figures describe CPUs and not an adapter." }
            }
            @if let Some(fleet) = &run.fleet {
                (culprits(fleet))
                (section("Hosts and rails", hosts::by_rail(fleet)))
            }
            (section("Rails", rails::table(run)))
            (section("Findings", findings(run)))
            @if let Some(fleet) = &run.fleet {
                @for grid in &Grid::all(fleet, squares_a_side(fleet)) { (matrix(fleet, grid)) }
            }
            (flows::sections(run))
            (section("Curves", html! { (plot::curves(&run.results)) (course::charts(&run.results)) }))
            (section("Results", results))
            @if let Some(fleet) = &run.fleet { (many_to_one(fleet)) (worst_pairs(fleet)) (ports(fleet)) }
            (section("Details", table(&["field", "value"], details)))
        }
    };
    page.into_string() + "\n"
}

/// The matrices of many rails are smaller, so that a browser still shows the page at once.
fn squares_a_side(fleet: &Fleet) -> usize {
    let is_large = fleet.pairs.hosts.len() > MAX_SQUARES && fleet.pairs.rails.len() > 2;
    if is_large { MAX_SQUARES / 2 } else { MAX_SQUARES }
}

/// A section with no body is left out.
fn section(title: &str, body: Markup) -> Markup {
    html! { @if !body.0.is_empty() { "\n" h2 { (escape(title)) } (body) } }
}

/// A table with no rows is left out.
fn table(heading: &[impl AsRef<str>], rows: impl ExactSizeIterator<Item = Vec<String>>) -> Markup {
    html! {
        @if rows.len() > 0 {
            div.wide { table.list {
                tr { @for name in heading { th { (escape(name.as_ref())) } } }
                @for row in rows { "\n" tr { @for cell in &row { td { (escape(cell)) } } } }
            } }
        }
    }
}

fn results(results: &[ResultRecord]) -> Markup {
    let mut rows = tables::results(results).into_iter();
    table(&rows.next().unwrap_or_default(), rows)
}

/// Outside text, with what lies between backticks in code type.
fn prose(text: &str) -> Markup {
    let text = escape(text);
    let is_paired = text.matches('`').count().is_multiple_of(2);
    html! {
        @if is_paired {
            @for (index, part) in text.split('`').enumerate() {
                @if index % 2 == 1 { code { (part) } } @else { (part) }
            }
        } @else {
            (text)
        }
    }
}

fn findings(run: &Run) -> Markup {
    html! {
        @for each in &run.findings { (finding(each, run)) }
        // `report` makes the same page from a saved run, which anybody may have written.
        @if run.findings.iter().any(|finding| !finding.fix.is_empty()) {
            p.dim { "Commands are as recorded in the run. Paste one only if you trust its source." }
        }
    }
}

fn finding(finding: &FindingRecord, run: &Run) -> Markup {
    let (severity, (label, fix)) = (json_name(finding.severity), tables::label_of_fix(&finding.fix));
    html! {
        "\n"
        div class={ "finding " (severity) } {
            p {
                b { (severity) " " code { (escape(&finding.id)) } }
                (escape(&super::place::of(finding, run))) " " (prose(&finding.summary))
            }
            ul { @for line in &finding.evidence { li { (prose(line)) } } }
            @if !fix.is_empty() {
                p { b { @if label == "fix" { "Fix:" } @else { "Next:" } } " " (prose(fix)) }
            }
        }
    }
}

fn culprits(fleet: &Fleet) -> Markup {
    let rows = fleet
        .culprits
        .iter()
        .map(|culprit| vec![culprit.describe(), culprit.scope.clone(), culprit.finding.clone()]);
    // The list is for pasting, so `escape` must not shorten it. It is built from validated names.
    let hosts = crate::diagnose::hosts_to_pull(fleet);
    let body = html! {
        (table(&["culprit", "scope", "finding"], rows))
        @if fleet.culprits.is_empty() { p { "No host or pair is singled out." } }
        @if !hosts.is_empty() { p { "Hosts: " code.paste { (hosts) } } }
    };
    section("Culprits", body)
}

/// A pair's bandwidth and ceiling, or why it has none.
fn pair_result(cell: &Cell) -> String {
    let ceiling = cell.ceiling_gbps.map(|ceiling| format!(" of {}", gbps(ceiling))).unwrap_or_default();
    cell.gbps.map_or_else(|| cell.state.word().into(), |figure| format!("{}{ceiling} Gb/s", gbps(figure)))
}

fn matrix(fleet: &Fleet, grid: &Grid<'_>) -> Markup {
    let has_figures = grid.labels.len() <= MAX_SQUARES_WITH_FIGURES;
    let square = |cell: &Cell| {
        let (shade, [from, to, _]) = (Shade::of(cell), fleet.pairs.names(cell).map(escape));
        html! {
            td class={ "s" (shade as u8) } title={ (from) " to " (to) ": " (pair_result(cell)) } {
                @if shade != Shade::Good { (shade.mark()) " " }
                @if let Some(figure) = cell.gbps.filter(|_| has_figures) { (gbps(figure)) }
            }
        }
    };
    let body = html! {
        p.dim { (grid.caption().join("; ")) "." }
        p {
            @for shade in grid.shades() {
                span class={ "key s" (shade as u8) } { (shade.mark()) } " " (shade.meaning()) " "
            }
        }
        div.wide { table.matrix.roomy[has_figures] {
            tr { td {} @for label in &grid.labels { th scope="col" { span { (label) } } } }
            @for (label, squares) in grid.rows() {
                "\n"
                tr {
                    th scope="row" { (label) }
                    @for cell in squares { (cell.map_or_else(|| html! { td {} }, square)) }
                }
            }
        } }
    };
    section(&format!("Rail {}", grid.name), body)
}

fn many_to_one(fleet: &Fleet) -> Markup {
    let row =
        |(name, figure): (&String, &Option<f32>)| vec![name.clone(), figure.map_or("failed".into(), gbps)];
    let body = html! {
        @for load in &fleet.many_to_one {
            p { (escape(&load.describe())) "." }
            @for line in load.mechanisms() { p { (escape(&line)) "." } }
            (table(&["sender", "Gb/s"], load.senders.iter().map(row)))
        }
    };
    section("Many to one", body)
}

fn worst_pairs(fleet: &Fleet) -> Markup {
    let mut bad: Vec<_> = fleet.pairs.cells.iter().filter(|cell| cell.verdict != Verdict::Pass).collect();
    bad.sort_by(|a, b| worst_first(a, b));
    let rows = bad.iter().take(MAX_LISTED_PAIRS).map(|cell| {
        let [from, to, rail] = fleet.pairs.names(cell).map(String::from);
        let alone = if cell.alone { "yes" } else { "" };
        vec![from, to, rail, json_name(cell.verdict), pair_result(cell), alone.into()]
    });
    let title = match bad.len() {
        ..=MAX_LISTED_PAIRS => "Pairs that did not pass".into(),
        count => format!("The worst {MAX_LISTED_PAIRS} of {count} pairs that did not pass"),
    };
    section(&title, table(&["from", "to", "rail", "verdict", "result", "tested again alone"], rows))
}

/// Hosts whose ports are alike share a row.
fn ports(fleet: &Fleet) -> Markup {
    let mut alike: BTreeMap<_, Vec<&str>> = BTreeMap::new();
    for host in &fleet.hosts {
        for (rail, port) in &host.ports {
            alike.entry((rail, port.describe())).or_default().push(&host.name);
        }
    }
    let rows = alike.into_iter().map(|((rail, port), hosts)| vec![rail.clone(), fold(hosts), port]);
    section("Ports", table(&["rail", "hosts", "port"], rows))
}
