//! Tests of recording and replaying snapshots, and of snapshots and trees that are damaged or hostile.

use crate::devices::bonded;
use crate::tree::*;
use serde_json::json;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// A snapshot as the first release writes it. Never regenerate this file: add another beside it.
const VERSION_1: &str = include_str!("snapshot-v1.json");

#[test]
fn a_replay_gives_the_same_report() {
    let tree = bonded();
    let recorded = tree.pcie(CARD, "current", "4", "8.0").run("doctor --record host.json");
    tree.remove("sys").remove("proc");
    assert_eq!(
        tree.replay("host.json").finds(&["warning pcie-link-limited", "note mtu-small"]).report,
        recorded.report
    );
}

#[test]
fn the_first_format_still_opens() {
    let tree = Tree::empty();
    let ran = tree.write("old.json", VERSION_1).replay("old.json");
    let ran = ran.finds(&[
        "warning pcie-link-limited",
        "warning memlock-limit",
        "note uverbs-permission",
        "note mtu-small",
        "note cpu-power-state",
    ]);
    assert_eq!(json!([ran.port()["gid_index"], ran.port()["netdev"]]), json!([3, "bond0"]));

    // A field that was renamed would be dropped without an error.
    run(Command::new(PROGRAM)
        .args(["doctor", "--replay", "old.json", "--record", "new.json"])
        .current_dir(tree.path("")));
    let mut kept: Vec<_> = fs::read_to_string(tree.path("new.json")).unwrap().lines().map(bare).collect();
    for line in VERSION_1.lines().map(bare) {
        kept.remove(kept.iter().position(|other| *other == line).unwrap_or_else(|| panic!("lost {line}")));
    }
}

fn bare(line: &str) -> String {
    line.trim_end_matches(',').into()
}

#[test]
fn what_is_no_snapshot_is_refused() {
    let (tree, refused) = (Tree::empty(), &["error bad-usage"]);
    for text in ["", "{}", "[1]", &VERSION_1[..VERSION_1.len() / 2], &"[".repeat(100_000)] {
        tree.write("bad", text).replay("bad").finds(refused);
    }
    tree.write("bad", r#"{"rdmakit_snapshot": 2, "host": []}"#)
        .replay("bad")
        .finds(refused)
        .saying("version 2");
    tree.write("bad", " ".repeat(17 << 20)).replay("bad").finds(refused).saying("16 MiB");
    nix::unistd::mkfifo(&tree.path("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    for name in ["pipe", "sys", "absent"] {
        tree.replay(name).finds(refused);
    }
    tree.remove("sys").finds(refused).saying("not a recorded tree");
}

#[test]
fn a_record_replaces_only_an_ordinary_file_and_leaves_no_draft() {
    let tree = Tree::roce();
    tree.write("real.json", "old").link("link.json", "real.json").run("doctor --record link.json").finds(&[]);
    tree.replay("real.json").finds(&[]);
    for target in ["sys", "absent/host.json"] {
        tree.run(&format!("doctor --record {target}")).finds(&["error bad-usage"]);
    }
    assert_eq!(fs::read_dir(tree.path("")).unwrap().count(), 4);
}

#[test]
fn a_snapshot_cannot_reach_the_terminal_or_a_fix() {
    let tree = bonded();
    let ran = tree.with(|host| {
        host["devices"][0]["firmware"] = "\u{1b}[2J\nPASS".into();
        host["devices"][0]["ports"][0]["netdev"] = "x; reboot".into();
    });
    ran.saying("ip link set x__reboot mtu");
    let output =
        Command::new(PROGRAM).args(["doctor", "--replay"]).arg(tree.path("snapshot.json")).output().unwrap();
    assert!(String::from_utf8(output.stdout).unwrap().contains(r"\u{1b}[2J\nPASS"));
}

#[test]
fn a_link_out_of_the_tree_leads_nowhere() {
    let (tree, other) = (Tree::empty(), Tree::roce());
    tree.link(DEVICE, other.path(DEVICE))
        .link("sys/bus", other.path("sys/bus"))
        .finds(&["error no-rdma-device"]);
}

pub fn files_under(directory: &Path) -> Vec<PathBuf> {
    let entries =
        fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).filter(|path| !path.is_symlink());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

#[test]
fn an_attribute_that_cannot_be_read_is_no_fault() {
    let tree = Tree::roce();
    for file in files_under(&tree.path("")) {
        let good = fs::read(&file).unwrap();
        let passes = |how| {
            let ran = tree.run("doctor");
            assert!(ran.status == 0, "{} {how}: {:#}", file.display(), ran.report["findings"]);
        };
        fs::write(&file, b"\xff-99999999999999999999999 NaN\0").unwrap();
        passes("garbled");
        fs::remove_file(&file).unwrap();
        nix::unistd::mkfifo(&file, nix::sys::stat::Mode::S_IRWXU).unwrap();
        passes("as a pipe");
        fs::remove_file(&file).unwrap();
        fs::write(&file, good).unwrap();
    }
}
