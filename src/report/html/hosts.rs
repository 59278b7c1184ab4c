//! The page's summary of a fleet with several rails: a row for each host, and a square for each of its ports.

use crate::model::fleet::Fleet;
use crate::model::hostlist::natural;
use crate::report::escape;
use crate::report::grid::Shade;
use crate::units::figure;
use maud::{Markup, html};
use std::cmp::Reverse;

const MAX_HOSTS: usize = 64;
const MAX_RAILS: usize = 32;

/// The pairs that one port took part in.
#[derive(Clone, Copy, Default)]
struct Tally {
    by_shade: [u32; Shade::ALL.len()],
    figures: u32,
    total_gbps: f64,
}

impl Tally {
    /// The worst shade that over half of the pairs reach, so that one bad host does not colour all others.
    fn shade(&self) -> Option<Shade> {
        let all: u32 = self.by_shade.iter().sum();
        let reach = |shade: &Shade| self.by_shade[*shade as usize..].iter().sum::<u32>();
        Shade::ALL.into_iter().rfind(|shade| 2 * reach(shade) > all)
    }

    fn square(&self) -> Markup {
        let (all, good) = (self.by_shade.iter().sum::<u32>(), self.by_shade[Shade::Good as usize]);
        let Some(shade) = self.shade() else { return html! { td {} } };
        html! {
            td class={ "s" (shade as u8) } title={ (good) " of " (all) " pairs pass" } {
                @if shade != Shade::Good { (shade.mark()) " " }
                @if self.figures > 0 { (figure(self.total_gbps / f64::from(self.figures))) }
            }
        }
    }
}

pub(super) fn by_rail(fleet: &Fleet) -> Markup {
    let pairs = &fleet.pairs;
    let rails = &pairs.rails[..pairs.rails.len().min(MAX_RAILS)];
    if rails.len() < 2 {
        return html! {};
    }
    let mut rows: Vec<_> =
        pairs.hosts.iter().map(|host| (host, vec![Tally::default(); rails.len()])).collect();
    for (cell, host) in pairs.cells.iter().flat_map(|cell| [(cell, cell.from), (cell, cell.to)]) {
        let Some(tally) = rows[host as usize].1.get_mut(usize::from(cell.rail)) else { continue };
        tally.by_shade[Shade::of(cell) as usize] += 1;
        tally.figures += u32::from(cell.gbps.is_some());
        tally.total_gbps += f64::from(cell.gbps.unwrap_or(0.0));
    }
    // A port with no pair at all is one that the host lacks.
    let worst = |tallies: &[Tally]| tallies.iter().map(|tally| tally.shade().unwrap_or(Shade::Broken)).max();
    rows.sort_by_cached_key(|(host, tallies)| (Reverse(worst(tallies)), natural(host)));
    html! {
        p.dim {
            "Each port's mean Gb/s, coloured as most of its pairs are. The worst hosts come first"
            @if rows.len() > MAX_HOSTS { ", and " (MAX_HOSTS) " of " (rows.len()) " are shown" }
            "."
        }
        div.wide { table.matrix.roomy {
            tr { td {} @for rail in rails { th scope="col" { (escape(rail)) } } }
            @for (host, tallies) in rows.iter().take(MAX_HOSTS) {
                "\n" tr { th scope="row" { (escape(host)) } @for tally in tallies { (tally.square()) } }
            }
        } }
    }
}
