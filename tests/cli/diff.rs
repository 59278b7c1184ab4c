//! Tests of `diff` on files that the program wrote, today and at its release.

use crate::harness::*;
use rdmakit_test_adapter::{Adapter, Profile};
use serde_json::Value;
use std::path::Path;
use tempfile::NamedTempFile;

fn saved(ended: Ended) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, ended.stdout).unwrap();
    file
}

fn diff(old: impl AsRef<Path>, new: impl AsRef<Path>) -> Ended {
    run(rdmakit("diff --json").args([old.as_ref(), new.as_ref()]))
}

fn listed(report: &Value) -> Vec<String> {
    let line = |change: &Value| format!("{} {}", change["effect"], change["what"]).replace('"', "");
    report["changes"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn a_slower_run_is_worse_and_another_host_is_no_change() {
    let (_machine, here) = (together(), Adapter::new(&Profile::CONNECTX_ROCE));
    let bw = |host: &Adapter, options| saved(run(&mut on(host, &format!("bw -D 1 -s 1K --json {options}"))));
    let old = bw(&here, "--rate-limit 0.01");
    let (same, slow) =
        (bw(&here.clone().host(7), "--rate-limit 0.01"), bw(&here, "--rate-limit 0.004 -m 1024"));
    assert_eq!(listed(&diff(&old, &same).passes()), [""; 0]);
    let report = diff(&old, &slow).reports(1, Some("got-worse"));
    assert_eq!(listed(&report), ["worse write 1 KiB, Gb/s", "worse MTU"]);
    assert_eq!([&report["changes"][1]["old"], &report["changes"][1]["new"]], [4096.0, 1024.0]);
    assert_eq!(listed(&diff(&slow, &old).passes())[0], "better write 1 KiB, Gb/s");
}

#[test]
fn snapshots_differ_in_their_ports_and_not_in_their_addresses() {
    let here = Adapter::new(&Profile::CONNECTX_ROCE);
    let record = |host: Adapter| {
        let file = NamedTempFile::new().unwrap();
        run(on(&host, "doctor --record").arg(file.path()));
        file
    };
    let good = record(here.clone());
    assert_eq!(listed(&diff(&good, record(here.clone().host(9))).passes()), [""; 0]);
    for (host, first) in [
        (here.clone().mtu(1024), "worse mlx5_bond_0/1 MTU"),
        (here.clone().port_down(), "worse mlx5_bond_0/1 state"),
        (here.clone().set("devices", "none"), "worse device mlx5_bond_0"),
    ] {
        let changes = listed(&diff(&good, record(host)).reports(1, Some("got-worse")));
        assert!(changes.contains(&first.into()) && changes[0].starts_with("worse"), "{changes:?}");
    }
}

#[test]
fn every_released_file_equals_itself_and_unlike_files_are_refused() {
    let runs =
        ["tests/saved-runs", "tests/released/0.1.0/runs"].map(|folder| std::fs::read_dir(folder).unwrap());
    let snapshot = Path::new("tests/released/0.1.0/snapshot.json");
    for file in runs.into_iter().flatten().map(|entry| entry.unwrap().path()).chain([snapshot.into()]) {
        assert_eq!(listed(&diff(&file, &file).passes()), [""; 0], "{file:?}");
    }
    let check = "tests/saved-runs/0.1.0-check.json";
    for (other, said) in [
        (snapshot, "is a snapshot"),
        (Path::new("tests/saved-runs/0.1.0-mesh.json"), "a run of `mesh`"),
        (Path::new("Cargo.toml"), "Cargo.toml: it is not a saved run"),
    ] {
        let ended = diff(check, other);
        assert!(ended.status == Some(2) && ended.stderr.contains(said), "{ended:?}");
    }
}
