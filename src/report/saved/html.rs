//! One page that needs nothing else. It has no script, and its policy would stop one.

use super::grid::{Grid, Shade, badness};
use super::{Run, gbps, heat_map, plot, word};
use crate::model::fleet::{Cell, Fleet};
use crate::model::hostlist::fold;
use crate::model::{FindingRecord, Verdict};
use std::collections::BTreeMap;

const STYLE: &str = include_str!("page.css");
const MOST_SQUARES: usize = 64;
const MOST_WITH_FIGURES: usize = 16;
const MOST_LISTED: usize = 200;

/// Safe between tags and in a quoted attribute.
pub(super) fn text(raw: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities.iter().fold(crate::report::escape(raw), |text, (sign, entity)| text.replace(*sign, entity))
}

pub(super) fn page(run: &Run) -> String {
    let (title, verdict) = (format!("rdmakit {}", text(&run.command)), word(run.verdict));
    let mut page = format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n<meta \
         http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src \
         'unsafe-inline'\">\n<meta name=\"viewport\" content=\"width=device-width, \
         initial-scale=1\">\n<title>{title}: {verdict}</title>\n<style>\n{STYLE}</style>\n<h1>{title} <span \
         class=\"verdict {verdict}\">{verdict}</span></h1>\n<p class=\"dim\">{}</p>\n",
        run.date().unwrap_or_default()
    );
    if run.rest.get("path").is_some_and(|path| path["software"] == true) {
        page += "<p>A software device, so the figures describe CPUs and not an adapter.</p>\n";
    }
    if let Some(fleet) = &run.fleet {
        page += &culprits(fleet);
        page.extend(Grid::all(fleet, MOST_SQUARES).iter().map(|grid| matrix(fleet, grid)));
    }
    page += &section("Findings", run.findings.iter().map(finding).collect());
    page += &section("Curves", plot::curves(&run.results));
    page += &section("Results", table(run.table()));
    page.extend(run.fleet.as_ref().map(|fleet| many_to_one(fleet) + &worst_pairs(fleet) + &ports(fleet)));
    let details = run.details().into_iter().map(|(place, facts)| vec![place, facts]);
    page + &section("Details", table(under(&["field", "value"], details))) + "</html>\n"
}

fn section(title: &str, body: String) -> String {
    if body.is_empty() { body } else { format!("<h2>{}</h2>\n{body}", text(title)) }
}

fn under(heading: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Vec<Vec<String>> {
    [heading.iter().map(ToString::to_string).collect()].into_iter().chain(rows).collect()
}

/// The first row is the heading. With no other, there is no table.
fn table(rows: Vec<Vec<String>>) -> String {
    let row = |(index, cells): (usize, &Vec<String>)| {
        let tag = if index == 0 { "th" } else { "td" };
        format!(
            "<tr>{}</tr>\n",
            cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", text(cell))).collect::<String>()
        )
    };
    if rows.len() < 2 {
        return String::new();
    }
    format!(
        "<div class=\"wide\"><table class=\"list\">\n{}</table></div>\n",
        rows.iter().enumerate().map(row).collect::<String>()
    )
}

fn finding(finding: &FindingRecord) -> String {
    let (severity, side, id) = (word(finding.severity), word(finding.side), text(&finding.id));
    let evidence: String = finding.evidence.iter().map(|line| format!("<li>{}</li>", text(line))).collect();
    let fix = if finding.fix.is_empty() {
        String::new()
    } else {
        format!("<p><b>Recorded fix:</b> {}</p>", text(&finding.fix))
    };
    format!(
        "<div class=\"finding {severity}\"><p><b>{severity} <code>{id}</code></b> ({side}) \
         {}</p><ul>{evidence}</ul>{fix}</div>\n",
        text(&finding.summary)
    )
}

fn culprits(fleet: &Fleet) -> String {
    let rows = fleet
        .culprits
        .iter()
        .map(|culprit| vec![culprit.describe(), culprit.scope.clone(), culprit.finding.clone()]);
    let mut body = table(under(&["culprit", "scope", "finding"], rows));
    // Built from `Name`s, and not to be cut short.
    match crate::diagnose::hosts_to_pull(fleet) {
        _ if body.is_empty() => body += "<p>No host or pair is singled out.</p>\n",
        hosts if !hosts.is_empty() => {
            body += &format!("<p>Hosts: <code class=\"paste\">{hosts}</code></p>\n")
        }
        _ => {}
    }
    section("Culprits", body)
}

fn outcome(cell: &Cell) -> String {
    let ceiling = cell.ceiling_gbps.map(|ceiling| format!(" of {}", gbps(ceiling))).unwrap_or_default();
    cell.gbps.map_or_else(|| cell.state.word().into(), |figure| format!("{}{ceiling} Gb/s", gbps(figure)))
}

fn matrix(fleet: &Fleet, grid: &Grid<'_>) -> String {
    let figures = grid.labels.len() <= MOST_WITH_FIGURES;
    let label = |&(name, lost): &(&str, bool)| text(name) + if lost { " (lost)" } else { "" };
    let mut body = format!("<p class=\"dim\">{}.</p>\n<p>", grid.caption().join("; "));
    body.extend(grid.shades().map(|shade| {
        format!("<span class=\"key s{}\">{}</span> {} ", shade as u8, shade.mark(), shade.meaning())
    }));
    body += &format!(
        "</p>\n<div class=\"wide\"><table class=\"matrix{}\">\n<tr><td></td>",
        if figures { " roomy" } else { "" }
    );
    body.extend(
        grid.labels.iter().map(|name| format!("<th scope=\"col\"><span>{}</span></th>", label(name))),
    );
    for (name, squares) in grid.rows() {
        body += &format!("</tr>\n<tr><th scope=\"row\">{}</th>", label(name));
        body.extend(squares.iter().map(|square| {
            let Some(cell) = square else { return "<td></td>".into() };
            let (shade, [from, to, _]) = (Shade::of(cell), fleet.pairs.names(cell).map(text));
            let mark = if shade == Shade::Good { String::new() } else { format!("{} ", shade.mark()) };
            let figure = cell.gbps.filter(|_| figures).map(gbps).unwrap_or_default();
            format!(
                "<td class=\"s{}\" title=\"{from} to {to}: {}\">{mark}{figure}</td>",
                shade as u8,
                outcome(cell)
            )
        }));
    }
    section(&format!("Rail {}", grid.name), body + "</tr>\n</table></div>\n")
}

fn many_to_one(fleet: &Fleet) -> String {
    let loads = fleet.many_to_one.iter().map(|load| {
        let rows = load
            .senders
            .iter()
            .map(|(name, figure)| vec![name.clone(), figure.map_or("failed".into(), gbps)]);
        format!("<p>{}.</p>\n{}", text(&heat_map::many_to_one(load)), table(under(&["sender", "Gb/s"], rows)))
    });
    section("Many to one", loads.collect())
}

fn worst_pairs(fleet: &Fleet) -> String {
    let mut bad: Vec<_> = fleet.pairs.cells.iter().filter(|cell| cell.verdict != Verdict::Pass).collect();
    bad.sort_by(|a, b| badness(a, b));
    let rows = bad.iter().take(MOST_LISTED).map(|cell| {
        let [from, to, rail] = fleet.pairs.names(cell).map(String::from);
        vec![from, to, rail, word(cell.verdict), outcome(cell), if cell.alone { "yes" } else { "" }.into()]
    });
    let title = match bad.len() {
        ..=MOST_LISTED => "Pairs that did not pass".into(),
        count => format!("The worst {MOST_LISTED} of {count} pairs that did not pass"),
    };
    section(&title, table(under(&["from", "to", "rail", "verdict", "result", "tested again alone"], rows)))
}

/// Hosts whose ports are alike share a row.
fn ports(fleet: &Fleet) -> String {
    let mut alike: BTreeMap<_, Vec<&str>> = BTreeMap::new();
    for host in &fleet.hosts {
        host.ports
            .iter()
            .for_each(|(rail, port)| alike.entry((rail, port.describe())).or_default().push(&host.name));
    }
    let rows = alike.into_iter().map(|((rail, port), hosts)| vec![rail.clone(), fold(hosts), port]);
    section("Ports", table(under(&["rail", "hosts", "port"], rows)))
}
