//! Adds the changes that `diff` has found to the report.

use super::tables::{json_name, plain_text};
use super::terminal::{BAD, BOLD, DIM, GOOD};
use super::{Report, escape};
use crate::model::change::{Change, Effect};

/// A fleet can have thousands of changes, and `--json` has them all.
const MOST_SHOWN: usize = 60;

impl Report {
    pub fn changes(&mut self, changes: Vec<Change>) {
        self.show(|| text(&changes));
        self.run.changes = Some(changes);
    }
}

pub(super) fn text(changes: &[Change]) -> String {
    let shown = &changes[..changes.len().min(MOST_SHOWN)];
    let width = shown.iter().map(|change| escape(&change.what).len().min(60)).max().unwrap_or(0);
    let line = |Change { what, old, new, effect }: &Change| {
        let style = match effect {
            Effect::Worse => BAD,
            Effect::Different => BOLD,
            Effect::Better => GOOD,
        };
        let [what, old, new] = [escape(what), escape(&plain_text(old)), escape(&plain_text(new))];
        format!("{style}{:<10}{style:#}{what:<width$}  {old} -> {new}\n", json_name(effect))
    };
    let ending = match changes.len() - shown.len() {
        _ if changes.is_empty() => "nothing has changed beyond noise\n".into(),
        0 => String::new(),
        more => format!("{DIM}and {more} more, which --json lists{DIM:#}\n"),
    };
    shown.iter().map(line).chain([ending]).collect()
}
