//! Tests that the files written by earlier releases can still be read. See `tests/released/README.md`.

use crate::harness::*;
use serde_json::{Value, json};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

const TESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests");

fn list<'a>(report: &'a Value, name: &str) -> &'a [Value] {
    report[name].as_array().unwrap()
}

fn released(name: &str) -> Value {
    serde_json::from_slice(&fs::read(format!("{TESTS}/released/0.1.0/{name}")).unwrap()).unwrap()
}

/// Fails unless `now` has every field of `then`, with the same value. Later releases may add fields.
#[track_caller]
fn assert_keeps(then: &Value, now: &Value) {
    match (then, now) {
        (Value::Object(then), _) => {
            then.iter().for_each(|(name, then)| assert_keeps(then, now.get(name).expect(name)))
        }
        (Value::Array(then), Value::Array(now)) if then.len() == now.len() => {
            then.iter().zip(now).for_each(|(then, now)| assert_keeps(then, now))
        }
        _ => assert_eq!(then, now),
    }
}

#[test]
fn no_released_file_has_been_edited() {
    let checked = run(Command::new("sha256sum").args(["--check", "released/SHA256SUMS"]).current_dir(TESTS));
    assert_eq!(checked.status, Some(0), "{checked:#?}");
}

#[test]
fn a_released_snapshot_keeps_every_field_and_gives_the_same_report() {
    let (_machine, folder) = (together(), tempfile::tempdir().unwrap());
    let mut replay = rdmakit("doctor --json --record again.json --replay");
    let ended = run(replay.arg(format!("{TESTS}/released/0.1.0/snapshot.json")).current_dir(&folder));
    assert_keeps(&released("runs/doctor.json"), &ended.json());
    let again = serde_json::from_slice(&fs::read(folder.path().join("again.json")).unwrap()).unwrap();
    assert_keeps(&released("snapshot.json"), &again);
}

#[test]
fn a_released_key_file_still_opens_a_server() {
    let (_machine, file) = (together(), tempfile::NamedTempFile::new().unwrap());
    let key = include_str!("../released/0.1.0/key");
    fs::write(&file, key).unwrap();
    fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
    let (_server, host) = serve(rdmakit(&format!("serve --key-file {}", file.path().display())), "127.0.0.1");
    let ping = format!("ping -c 1 -d soft --remote-device soft --json {host}");
    run(rdmakit(&ping).env("RDMAKIT_KEY", key.trim())).passes();
    run(&mut rdmakit(&ping)).reports(3, Some("wrong-key"));
}

#[test]
fn runs_of_every_release_open_whole() {
    let _machine = together();
    let listing =
        |folder| fs::read_dir(Path::new(TESTS).join(folder)).unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = ["saved-runs", "released/0.1.0/runs"].into_iter().flat_map(listing).collect();
    assert!(files.len() >= 14);
    for file in files {
        let saved: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        let [text, csv] = ["report", "report --csv -"].map(|words| run(rdmakit(words).arg(&file)).stdout);
        let mut expected = vec![
            json!(saved["verdict"].as_str().unwrap().to_uppercase()),
            saved["path"]["remote"]["gid"].clone(),
        ];
        for finding in list(&saved, "findings") {
            expected.extend(["id", "summary", "fix"].map(|field| finding[field].clone()));
            expected.extend(list(finding, "evidence").iter().cloned());
        }
        for culprit in saved["culprits"].as_array().into_iter().flatten() {
            expected.push(json!(format!("culprit {}", culprit["host"].as_str().unwrap())));
        }
        for words in expected.iter().filter_map(Value::as_str) {
            assert!(text.contains(words), "{file:?} lost {words:?}:\n{text}");
        }
        let rows = saved["pairs"].as_array().map_or(list(&saved, "results"), Vec::as_slice);
        if rows.is_empty() {
            continue;
        }
        let mut lines = csv.lines().map(|line| line.split(',').collect::<Vec<_>>());
        let (heading, lines): (_, Vec<_>) = (lines.next().unwrap(), lines.collect());
        assert_eq!(lines.len(), rows.len(), "{file:?}");
        for (row, line) in rows.iter().zip(lines) {
            for (field, value) in row.as_object().unwrap().iter().filter(|(_, value)| !value.is_null()) {
                let cell = line[heading.iter().position(|name| name == field).unwrap()];
                let close = |number: f64| (cell.parse::<f64>().unwrap() - number).abs() <= 1e-12 * number;
                assert!(
                    value.as_f64().map_or_else(|| value.to_string().trim_matches('"') == cell, close),
                    "{file:?}: {field} is {cell}, not {value}"
                );
            }
        }
    }
}
