//! Tests of reading a saved run, and of every format that is made from one.

use super::tables::COLUMNS;
use super::terminal::saved_run;
use super::*;
use crate::fuzz::{assert_inert, edits, spoil_for};
use proptest::prelude::*;
use serde_json::{Value, json};
use std::collections::HashSet;

/// A run that has `text` wherever a file or a peer could put a string.
fn with_text(text: &str, fleet: bool) -> Run {
    let row = |size| json!({ "op": text, "size": size, "gbps": 1.5, text: text });
    let mut document = json!({
        "schema": 1, "verdict": "fail", "command": text, "target": text, text: { text: [{ text: text }] },
        "results": [row(2), row(4), row(8)],
        "findings": [{
            "id": text, "severity": "error", "side": "path", "summary": text, "evidence": [text], "fix": text,
        }],
    });
    if fleet {
        document["hosts"] =
            json!([{ "name": text, "ports": { text: { "device": text, "firmware": text } } }]);
        let pair =
            json!({ "from": text, "to": "b", "rail": text, "verdict": "fail", "state": text, "gbps": 1 });
        document["pairs"] = json!([pair]);
        document["culprits"] =
            json!([{ "host": text, "finding": text, "scope": text, "rail": text, "direction": text }]);
        document["many_to_one"] = json!([{ "to": text, "rail": text, "senders": { text: 1 } }]);
    }
    saved::read(document.to_string().as_bytes()).unwrap()
}

type Format = fn(&Run) -> String;

#[test]
fn text_from_outside_stays_text_in_every_format() {
    for fleet in [false, true] {
        let (odd, plain) = (with_text("=1<script>\"'},\\\n\u{1b}]0;x", fleet), with_text("plain", fleet));
        let formats: [(Format, &[char]); 4] = [
            // An apostrophe means nothing in a page whose attributes are all in double quotes.
            (html::page, &['<', '>', '"', '\n', '\u{1b}']),
            (csv::table, &['\n', '\u{1b}']),
            (prometheus::metrics, &['\n', '\u{1b}']),
            (saved_run::text, &['\n', '\u{1b}']),
        ];
        for (format, signs) in formats {
            assert_eq!(
                format(&odd).matches(signs).count(),
                format(&plain).matches(signs).count(),
                "{}",
                format(&odd)
            );
        }
        assert!(csv::table(&odd).lines().nth(1).unwrap().starts_with(r#""'=1<script>""'},"#));
        assert!(prometheus::metrics(&odd).contains(r#"{command="=1<script>\"'},\\\\n\\u{1b}]0;x","#));
    }
}

#[test]
fn the_least_that_the_contract_promises_is_enough() {
    let text = r#"{"schema": 1, "verdict": "fail", "time": 1709210040,
        "culprits": [{"host": "b", "finding": "port-down"}],
        "pairs": [{"from": "a", "to": "b", "verdict": "pass", "gbps": 90.5},
                  {"from": "b", "to": "a", "verdict": "fail", "gbps": null}]}"#;
    let run = saved::read(format!("\u{feff}{text}").as_bytes()).unwrap();
    assert_eq!(
        csv::table(&run).lines().collect::<Vec<_>>()[1..],
        ["a,b,,pass,measured,90.5,,false", "b,a,,fail,failed,,,false"]
    );
    assert_eq!(tables::date(&run).unwrap(), "2024-02-29 12:34 UTC");
    for wrong in [&text[..text.len() - 1], &text.replace(": 1,", ": 2,"), "[]", "{}", ""] {
        assert!(saved::read(wrong.as_bytes()).is_err(), "{wrong}");
    }
}

fn check(device: &str, software: bool, row: Value) -> Run {
    let path = json!({ "software": software, "local": { "device": device, "port": 1 } });
    let document = json!({ "schema": 1, "verdict": "pass", "target": "b", "path": path, "results": [row] });
    saved::read(document.to_string().as_bytes()).unwrap()
}

#[test]
fn two_rails_share_no_series_and_soft_figures_are_marked() {
    let [first, second] = [("mlx5_0", false), ("rxe0", true)]
        .map(|(device, software)| prometheus::metrics(&check(device, software, json!({ "gbps": 8 }))));
    assert!(first.lines().all(|line| line.starts_with('#') || !second.contains(line)), "{first}");
    assert!(second.contains(r#"device="rxe0",port="1",software="true"} 1000000000"#), "{second}");
}

#[test]
fn columns_keep_their_places_whatever_a_run_holds() {
    let heading = |row| csv::table(&check("a", false, row)).lines().next().unwrap().to_owned();
    assert_eq!(heading(json!({ "p50_us": 1 })), COLUMNS);
    assert_eq!(heading(json!({ "a_new_one": 1, "qps": 1 })), format!("{COLUMNS},a_new_one"));
}

#[test]
fn absurd_figures_cannot_break_a_page() {
    let row = |size: u64, value: f64| json!({ "op": "x", "size": size, "gbps": value, "p50_us": value });
    for value in [f64::MAX, f64::MIN_POSITIVE, 5e-324, 1.0, -1.0] {
        let results = json!([row(1, value), row(2, value), row(u64::MAX, value), {}]);
        let document = json!({ "schema": 1, "verdict": "pass", "results": results });
        assert!(html::page(&saved::read(document.to_string().as_bytes()).unwrap()).ends_with("</html>\n"));
    }
}

/// `document` without its nulls, which mean the same as absent fields.
fn without_nulls(document: Value) -> Value {
    match document {
        Value::Object(fields) => {
            let present = fields.into_iter().filter(|(_, value)| !value.is_null());
            present.map(|(name, value)| (name, without_nulls(value))).collect()
        }
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

#[track_caller]
fn assert_written_as_read(text: &str) -> Run {
    let run = saved::read(text.as_bytes()).unwrap();
    let parse = |text: &str| without_nulls(serde_json::from_str(text).unwrap());
    assert_eq!(parse(&serde_json::to_string(&run).unwrap()), parse(text));
    run
}

#[test]
fn every_released_run_is_written_as_it_was_read() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/0.1.0/runs");
    let files: Vec<_> = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(files.len() >= 11);
    for file in files {
        let run = assert_written_as_read(&std::fs::read_to_string(&file).unwrap());
        assert!(run.unknown.is_empty(), "{file:?}: {:?}", run.unknown);
    }
}

#[test]
fn several_rails_and_unknown_fields_are_kept_and_shown() {
    let path = json!({ "a": "new1", "local": { "device": "mlx5_0", "b": "new2" } });
    let document = json!({
        "schema": 1, "command": "check", "verdict": "pass", "findings": [], "c": ["new3"],
        "path": path, "results": [{ "op": "write", "d": "new4" }],
        "rails": [{ "name": "new5", "verdict": "fail", "path": path, "results": [{ "gbps": 1.5 }] }],
    });
    let run = assert_written_as_read(&document.to_string());
    assert_eq!(run.rails[0].verdict, Some(crate::model::Verdict::Fail));
    for shown in [saved_run::text(&run), html::page(&run)] {
        assert!((1..=5).all(|number| shown.contains(&format!("new{number}"))), "{shown}");
    }
}

#[test]
fn a_fix_from_a_file_is_only_quoted() {
    let text = anstream::adapter::strip_str(&saved_run::text(&with_text("reboot", false))).to_string();
    assert!(text.contains(" recorded fix: reboot") && text.matches("fix:").count() == 1, "{text}");
}

/// `cargo xtask mesh scale` runs this alone, and measures its time and memory.
#[test]
fn all_pairs_of_2048_hosts() {
    let mut run = Run::new("mesh");
    run.fleet = Some(crate::fleet::tests::all_pairs_of_2048_hosts());
    let page = html::page(&run);
    assert!(page.contains("n[4-6]") && page.len() < 1 << 20, "{} bytes", page.len());
}

pub fn page_of(run: &Run) -> String {
    html::page(run)
}

/// Strings that a run's fields can hold, for the property test to put in.
const WORDS: &[&str] = &["pass", "warn", "fail", "error", "note", "reverse", "in", "out", "blocked", "size"];

/// Fails unless every format of `run` is well formed and keeps outside text inert.
pub fn check_formats(run: &Run) {
    let (page, table, metrics) = (html::page(run), csv::table(run), prometheus::metrics(run));
    [&page, &table, &metrics, &saved_run::text(run)].into_iter().for_each(|shown| assert_inert(shown));
    assert!(page.ends_with("</html>\n") && !page.contains("<script"), "{page}");
    let commas = |line: &str| line.split('"').step_by(2).map(|unquoted| unquoted.matches(',').count()).sum();
    assert_eq!(table.lines().map(commas).collect::<HashSet<usize>>().len(), 1, "{table}");
    let mut series = HashSet::new();
    for line in metrics.lines().filter(|line| !line.starts_with('#')) {
        let (name, value) = line.rsplit_once(' ').unwrap();
        assert!(series.insert(name) && value.parse::<f64>().is_ok(), "{line}");
    }
}

/// A saved run with its lists cut short, so that edits also meet the other fields.
fn released_run(name: &str) -> Value {
    let path = format!("{}/tests/saved-runs/0.1.0-{name}.json", env!("CARGO_MANIFEST_DIR"));
    let mut run: Fields = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    run.values_mut().filter_map(Value::as_array_mut).for_each(|list| list.truncate(4));
    run.into()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(200))]

    #[test]
    fn fuzz_whatever_opens_can_be_shown(
        name in prop::sample::select(&["check", "lat-sweep", "mesh"][..]),
        edits in edits(WORDS),
    ) {
        let read = |run: &Value| saved::read(run.to_string().as_bytes()).ok();
        check_formats(&spoil_for(released_run(name), &edits, &[], read));
    }
}
