//! Spoilt runs, through every format.

use super::*;
use crate::fuzz::{assert_inert, edits, spoil_for};
use proptest::prelude::*;
use std::collections::HashSet;

const WORDS: &[&str] = &["pass", "warn", "fail", "error", "note", "reverse", "in", "out", "blocked", "size"];

pub fn check_formats(run: &Run) {
    let (page, table, metrics) = (html::page(run), csv::table(run), prometheus::metrics(run));
    [&page, &table, &metrics, &text::whole(run)].into_iter().for_each(|shown| assert_inert(shown));
    assert!(page.ends_with("</html>\n") && !page.contains("<script"), "{page}");
    let commas = |line: &str| line.split('"').step_by(2).map(|unquoted| unquoted.matches(',').count()).sum();
    assert_eq!(table.lines().map(commas).collect::<HashSet<usize>>().len(), 1, "{table}");
    let mut series = HashSet::new();
    for line in metrics.lines().filter(|line| !line.starts_with('#')) {
        let (name, value) = line.rsplit_once(' ').unwrap();
        assert!(series.insert(name) && value.parse::<f64>().is_ok(), "{line}");
    }
}

/// With the lists cut short, so that edits also meet the other fields.
fn saved(name: &str) -> Value {
    let path = format!("{}/tests/saved-runs/0.1.0-{name}.json", env!("CARGO_MANIFEST_DIR"));
    let mut run: Object = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    run.values_mut().filter_map(Value::as_array_mut).for_each(|list| list.truncate(4));
    run.into()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(200))]

    #[test]
    fn whatever_opens_can_be_shown(
        name in prop::sample::select(&["check", "lat-sweep", "mesh"][..]),
        edits in edits(WORDS),
    ) {
        check_formats(&spoil_for(saved(name), &edits, &[], |run| Run::read(run.to_string().as_bytes()).ok()));
    }
}
