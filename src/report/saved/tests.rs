use super::*;

/// Every string is `text`, wherever a file or a peer could put one.
fn with_text(text: &str, fleet: bool) -> Run {
    let row = |size| serde_json::json!({ "op": text, "size": size, "gbps": 1.5, text: text });
    let mut document = serde_json::json!({
        "schema": 1, "verdict": "fail", "command": text, "target": text, text: { text: [{ text: text }] },
        "results": [row(2), row(4), row(8)],
        "findings": [{ "id": text, "severity": "error", "side": "path", "summary": text, "evidence": [text], "fix": text }],
    });
    if fleet {
        document["hosts"] =
            serde_json::json!([{ "name": text, "ports": { text: { "device": text, "firmware": text } } }]);
        document["pairs"] = serde_json::json!([{ "from": text, "to": "b", "rail": text, "verdict": "fail", "state": text, "gbps": 1 }]);
        document["culprits"] = serde_json::json!([{ "host": text, "finding": text, "scope": text, "rail": text, "direction": text }]);
        document["many_to_one"] = serde_json::json!([{ "to": text, "rail": text, "senders": { text: 1 } }]);
    }
    Run::read(document.to_string().as_bytes()).unwrap()
}

#[test]
fn text_from_outside_stays_text_in_every_format() {
    for fleet in [false, true] {
        let (odd, plain) = (with_text("=1<script>\"'},\\\n\u{1b}]0;x", fleet), with_text("plain", fleet));
        let formats: [(files::Format, &[char]); 4] = [
            (html::page, &['<', '>', '"', '\'', '\n', '\u{1b}']),
            (csv::table, &['\n', '\u{1b}']),
            (prometheus::metrics, &['\n', '\u{1b}']),
            (text::whole, &['\n', '\u{1b}']),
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
    let text = r#"{"schema": 1, "verdict": "fail", "time": 1709210040, "culprits": [{"host": "b", "finding": "port-down"}],
        "pairs": [{"from": "a", "to": "b", "verdict": "pass", "gbps": 90.5}, {"from": "b", "to": "a", "verdict": "fail", "gbps": null}]}"#;
    let run = Run::read(format!("\u{feff}{text}").as_bytes()).unwrap();
    assert_eq!(
        csv::table(&run).lines().collect::<Vec<_>>()[1..],
        ["a,b,,pass,measured,90.5,,false", "b,a,,fail,failed,,,false"]
    );
    assert_eq!(run.date().unwrap(), "2024-02-29 12:34 UTC");
    for wrong in [&text[..text.len() - 1], &text.replace(": 1,", ": 2,"), "[]", "{}", ""] {
        assert!(Run::read(wrong.as_bytes()).is_err(), "{wrong}");
    }
}

fn check(device: &str, software: bool, row: Value) -> Run {
    let path = serde_json::json!({ "software": software, "local": { "device": device, "port": 1 } });
    let document =
        serde_json::json!({ "schema": 1, "verdict": "pass", "target": "b", "path": path, "results": [row] });
    Run::read(document.to_string().as_bytes()).unwrap()
}

#[test]
fn two_rails_share_no_series_and_soft_figures_are_marked() {
    let [first, second] = [("mlx5_0", false), ("rxe0", true)].map(|(device, software)| {
        prometheus::metrics(&check(device, software, serde_json::json!({ "gbps": 8 })))
    });
    assert!(first.lines().all(|line| line.starts_with('#') || !second.contains(line)), "{first}");
    assert!(second.contains(r#"device="rxe0",port="1",software="true"} 1000000000"#), "{second}");
}

#[test]
fn columns_keep_their_places_whatever_a_run_holds() {
    let heading = |row| csv::table(&check("a", false, row)).lines().next().unwrap().to_owned();
    assert_eq!(heading(serde_json::json!({ "p50_us": 1 })), COLUMNS);
    assert_eq!(heading(serde_json::json!({ "a_new_one": 1, "qps": 1 })), format!("{COLUMNS},a_new_one"));
}

#[test]
fn absurd_figures_cannot_break_a_page() {
    let row = |size: u64, value: f64| serde_json::json!({ "op": "x", "size": size, "gbps": value, "p50_us": value });
    for value in [f64::MAX, f64::MIN_POSITIVE, 5e-324, 1.0, -1.0] {
        let document = serde_json::json!({ "schema": 1, "verdict": "pass", "results": [row(1, value), row(2, value), row(u64::MAX, value), {}] });
        assert!(html::page(&Run::read(document.to_string().as_bytes()).unwrap()).ends_with("</html>\n"));
    }
}

/// `cargo xtask mesh scale` runs this alone, and takes its time and memory.
#[test]
fn all_pairs_of_2048_hosts() {
    let mut run = Run::read(&br#"{"schema": 1, "verdict": "fail"}"#[..]).unwrap();
    run.fleet = Some(crate::fleet::tests::all_pairs_of_2048_hosts());
    let page = html::page(&run);
    assert!(page.contains("n[4-6]") && page.len() < 1 << 20, "{} bytes", page.len());
}
