//! `mesh` with its ranks on loopback, and the files that runs write. `cargo xtask mesh` has real launchers.

#[expect(dead_code, reason = "tests/cli uses the rest")]
#[path = "cli/harness.rs"]
mod harness;

use harness::*;
use rdmakit_test_adapter::{Adapter, Profile, free_port};
use serde_json::{Value, json};
use std::fs;
use std::process::Command;

/// Runs each command as one of `size` ranks, and gives how they ended.
fn launch(size: usize, commands: impl IntoIterator<Item = Command>) -> Vec<Ended> {
    let port = free_port().unwrap();
    let start_rank = |(rank, mut command): (usize, Command)| {
        command.envs(
            [("RANK", rank), ("WORLD_SIZE", size), ("MASTER_PORT", port.into())]
                .map(|(name, value)| (name, value.to_string())),
        );
        start(command.env("MASTER_ADDR", "127.0.0.1"))
    };
    let running: Vec<_> = commands.into_iter().enumerate().map(start_rank).collect();
    running.into_iter().map(Running::wait).collect()
}

fn list<'a>(report: &'a Value, name: &str) -> &'a [Value] {
    report[name].as_array().unwrap()
}

/// The culprits' ranks, which end the names of ranks that share a machine, and their findings.
fn culprits(report: &Value) -> Vec<(&str, &str)> {
    let all = list(report, "culprits").iter();
    all.map(|culprit| {
        (culprit["host"].as_str().unwrap().rsplit(':').next().unwrap(), culprit["finding"].as_str().unwrap())
    })
    .collect()
}

#[test]
fn a_rank_with_another_key_is_missing_and_the_rest_finish() {
    let _machine = together();
    let mut commands = [(); 4].map(|()| rdmakit("mesh -d soft -D 20ms --timeout 4 --retests 0 --json"));
    commands[3].env("RDMAKIT_KEY", KEY.replace("-01", "-10"));
    let ended = launch(4, commands);
    let report = ended[0].reports(3, Some("host-missing"));
    assert_eq!(culprits(&report), [("rank3", "host-missing")]);
    assert!(report["findings"][0]["evidence"].to_string().contains("the keys differ"), "{report:#}");
    assert_eq!(list(&report, "pairs").iter().filter(|pair| pair["gbps"].as_f64() > Some(0.0)).count(), 6);
    let others: Vec<_> = ended[1..].iter().map(|rank| (rank.status, rank.stdout.as_str())).collect();
    assert_eq!(others, [(Some(0), ""), (Some(0), ""), (Some(3), "")]);
}

#[test]
fn on_adapters_a_dead_port_is_named_and_the_rest_have_a_ceiling() {
    let _machine = together();
    let first = Adapter::new(&Profile::CONNECTX_ROCE);
    let hosts =
        [first.clone(), first.clone().host(2).port_down(), first.clone().host(3).mtu(1024), first.host(4)];
    let report =
        launch(4, hosts.iter().map(|host| on(host, "mesh -D 20ms --json")))[0].reports(1, Some("port-down"));
    assert_eq!(culprits(&report)[0], ("1", "port-down"), "{report:#}");
    let measured: Vec<_> = list(&report, "pairs").iter().filter(|pair| pair["state"] == "measured").collect();
    assert!(measured.len() == 6 && measured.iter().all(|pair| pair["ceiling_gbps"].is_f64()), "{report:#}");
    let differs = list(&report, "findings").iter().find(|finding| finding["id"] == "hosts-differ").unwrap();
    assert!(
        differs["summary"].as_str().unwrap().ends_with(":2 on rail mlx5_bond_0/1 differs from the rest"),
        "{differs}"
    );
}

#[test]
fn what_cannot_be_a_fleet_is_bad_usage() {
    let _machine = together();
    let ranks = [("RANK", "0"), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "127.0.0.1"), ("RDMAKIT_KEY", "")];
    for (words, variables, why) in [
        ("", 0, "srun"),
        ("", 2, "--coordinator"),
        ("", 4, "need a key"),
        ("--hosts n[1-99999999999] --ssh", 0, "at most 16384"),
        ("--hosts a,b", 0, "--ssh"),
        ("--html /nowhere/page.html", 0, "no folder"),
        ("--csv", 0, "name a file"),
        ("--csv node2", 0, "ends in .csv"),
    ] {
        let mut command = rdmakit(&format!("mesh --json {words}"));
        let report =
            run(command.env_clear().envs(ranks[..variables].iter().copied())).reports(2, Some("bad-usage"));
        assert!(report["findings"][0]["summary"].as_str().unwrap().contains(why), "{report:#}");
    }
}

#[test]
fn a_saved_run_gives_the_files_that_the_run_itself_wrote() {
    let _machine = together();
    for (words, metric, shown) in [
        (
            "bw -d soft -a -n 2",
            r#"rdmakit_bandwidth_bytes_per_second{command="bw",device="soft",port="1",op="write",size="8388608""#,
            "<polyline",
        ),
        (
            "check -d soft",
            r#"rdmakit_round_trip_seconds{command="check",device="soft",port="1",op="ping""#,
            "<td>send</td>",
        ),
        ("doctor", r#"rdmakit_verdict{command="doctor",verdict="fail"}"#, "rdmakit doctor"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let write = |words: &str, name: &str| {
            let ended = run(rdmakit(&format!(
                "{words} --html {name}.html --csv {name}.csv --prometheus {name}.prom"
            ))
            .current_dir(&folder));
            (
                ended,
                ["html", "csv", "prom"]
                    .map(|kind| fs::read_to_string(folder.path().join(format!("{name}.{kind}"))).unwrap()),
            )
        };
        let (ended, files) = write(&format!("{words} --json"), "live");
        fs::write(folder.path().join("run.json"), ended.stdout).unwrap();
        let (ended, again) = write("report run.json", "again");
        assert_eq!((ended.status, &again), (Some(0), &files));
        assert!(files[0].contains(shown) && files[2].contains(metric), "{files:#?}");
        let heading = files[1].lines().next().unwrap();
        assert!(words == "doctor" || heading.ends_with(",lost"), "a field has no fixed column: {heading}");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 7);
    }
}

#[test]
fn a_file_that_cannot_be_written_is_no_success() {
    let _machine = together();
    let folder = tempfile::tempdir().unwrap();
    let ended = run(rdmakit(&format!("ping -d soft -c 1 --html {}", "x".repeat(300))).current_dir(&folder));
    assert!(ended.status == Some(3) && ended.stderr.contains("cannot write"), "{ended:#?}");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

/// The files in `tests/saved-runs` are what releases wrote. Add to them, and never change one.
#[test]
fn runs_of_every_release_open_whole() {
    let _machine = together();
    let files: Vec<_> = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/saved-runs"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert!(files.len() >= 3);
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
