//! The page's tables for a test of two hosts' rails: a row for each rail, and all their results.

use crate::model::Verdict;
use crate::model::run::Run;
use crate::report::tables::{self, json_name};
use crate::report::{escape, rail_table};
use maud::{Markup, html};

pub(super) fn table(run: &Run) -> Markup {
    let rows = rail_table::rows(&run.rails);
    let crossed = run.cross_rail.iter().filter(|probe| probe.verdict == Some(Verdict::Pass)).count();
    html! {
        @if !run.rails.is_empty() {
            div.wide { table.list {
                tr { @for name in &rows[0] { th { (escape(name)) } } }
                @for (row, rail) in rows[1..].iter().zip(&run.rails) {
                    "\n"
                    tr { @for (column, cell) in row.iter().enumerate() {
                        @if column == rail_table::VERDICT {
                            td { span class={ "verdict " (json_name(rail.verdict)) } { (escape(cell)) } }
                        } @else {
                            td { (escape(cell)) }
                        }
                    } }
                }
            } }
            @for line in rail_table::settings(&run.rails) { p.dim { (escape(&line)) } }
            @if !run.cross_rail.is_empty() {
                p { (crossed) " of " (run.cross_rail.len()) " pairs of unlike rails pass a probe." }
            }
        }
    }
}

pub(super) fn results(run: &Run) -> Markup {
    let each = run
        .rails
        .iter()
        .flat_map(|rail| rail.results.iter().flatten().map(|result| (json_name(&rail.name), result.clone())));
    let (names, results): (Vec<_>, Vec<_>) = each.unzip();
    let names = ["rail".into()].into_iter().chain(names);
    let rows: Vec<_> =
        names.zip(tables::results(&results)).map(|(name, row)| [vec![name], row].concat()).collect();
    super::table(&rows[0], rows[1..].iter().cloned())
}
