//! A run's flows on the HTML page: for each direction, a graph of the hops from left to right, and tables.

use super::{section, table};
use crate::model::run::{FlowRecord, Run};
use crate::report::escape;
use crate::report::flows::{self, Group, HopCount};
use maud::{Markup, html};
use std::collections::BTreeMap;

// In the SVG's units.
const COLUMN: usize = 230;
const ROW: usize = 46;
const BOX: (usize, usize) = (170, 36);
/// The routers drawn at one distance. Those with failing flows come first.
const MOST_ROWS: usize = 32;

/// `paths` shows all its flows, and another command only those that failed.
pub(super) fn sections(run: &Run) -> Markup {
    let wanted: fn(&FlowRecord) -> bool =
        if run.command == "paths" { |_| true } else { |flow| !flows::passes(flow) };
    let rows = |rows: Vec<Vec<String>>| table(&rows[0], rows[1..].iter().cloned());
    let groups = flows::groups(run);
    let shown = || groups.iter().filter(|group| group.flows.iter().any(|flow| wanted(flow)));
    html! {
        @for group in shown() {
            (section(&format!("Hops {}", group.title), html! { (graph(group)) (rows(group.hop_rows())) }))
        }
        @for group in shown() { (section(&format!("Flows {}", group.title), rows(group.flow_rows(wanted)))) }
    }
}

fn graph(group: &Group<'_>) -> Markup {
    let mut columns = BTreeMap::<usize, Vec<HopCount>>::new();
    group.hops().into_iter().for_each(|hop| columns.entry(hop.distance).or_default().push(hop));
    for column in columns.values_mut().filter(|column| column.len() > MOST_ROWS) {
        column.sort_by_key(|hop| std::cmp::Reverse(hop.failed));
        column.truncate(MOST_ROWS);
    }
    let Some(rows) = columns.values().map(Vec::len).max() else { return html! {} };
    let last = columns.len() + 1;
    // The top left corner of a box. The sender has distance 0, and the receiver the `last`.
    let corner =
        |distance: usize, row: usize, of: usize| (distance * COLUMN, (rows - of + 2 * row) * ROW / 2);
    let place = |distance: usize, address| {
        let column = columns.get(&distance)?;
        Some(corner(distance, column.iter().position(|hop| hop.address == address)?, column.len()))
    };
    let mut links = BTreeMap::<_, (usize, usize)>::new();
    for flow in group.flows.iter().filter(|flow| !flows::route(flow).is_empty()) {
        let routers = (1..).zip(flows::reached(flow)).map(|(distance, &address)| place(distance, address));
        let end = flows::arrives(flow).then(|| corner(last, 0, 1));
        let stops: Vec<_> = [Some(corner(0, 0, 1))].into_iter().chain(routers).chain([end]).collect();
        for link in stops.windows(2).filter_map(|pair| pair[0].zip(pair[1])) {
            let (failed, all) = links.entry(link).or_default();
            (*failed, *all) = (*failed + usize::from(!flows::passes(flow)), *all + 1);
        }
    }
    let node = |(x, y): (usize, usize), fill: &str, is_known: bool, lines: [String; 2]| {
        html! {
            rect x=(x + 1) y=(y + 1) width=(BOX.0) height=(BOX.1) rx="5" fill=(fill) stroke="#57606a"
                stroke-dasharray=[(!is_known).then_some("4 3")] {}
            @for (line, drop) in lines.iter().zip([16, 30]) {
                text x=(x + BOX.0 / 2) y=(y + drop) text-anchor="middle" { (line) }
            }
        }
    };
    let all_flows = format!("{} flows", group.flows.len());
    let router = |hop: &HopCount, row, of| {
        let fill = match (hop.remark, hop.address) {
            ("", None) => "#fff",
            ("", _) => "#f6f8fa",
            _ => "#ffc1c6",
        };
        let lines =
            [flows::hop_name(hop.address), format!("{} of {} fail {}", hop.failed, hop.flows, hop.remark)];
        node(corner(hop.distance, row, of), fill, hop.address.is_some(), lines)
    };
    let width = last * COLUMN + BOX.0 + 2;
    html! {
        div.wide { svg.hops width=(width) viewBox={ "0 0 " (width) " " (rows * ROW) } role="img"
            aria-label={ "Hops " (escape(&group.title)) } {
            @for (((x1, y1), (x2, y2)), (failed, all)) in &links {
                line x1=(x1 + BOX.0) y1=(y1 + BOX.1 / 2) x2=(x2) y2=(y2 + BOX.1 / 2) stroke-width="2"
                    stroke=(if 2 * failed > *all { "#b3202c" } else { "#8c959f" }) {
                    title { (failed) " of " (all) " flows fail" }
                }
            }
            (node(corner(0, 0, 1), "#f6f8fa", true, ["sender".into(), all_flows]))
            (node(corner(last, 0, 1), "#f6f8fa", true, ["receiver".into(), String::new()]))
            @for column in columns.values() {
                @for (row, hop) in column.iter().enumerate() { (router(hop, row, column.len())) }
            }
        } }
    }
}
