//! Every command, when its output cannot be written and it has no terminal.

use crate::harness::*;
use std::fs::{self, File};
use std::process::{Command, Stdio};

const RUN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/saved-runs/0.1.0-mesh.json");
const SNAPSHOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doctor/snapshot-v1.json");

/// `pipe` has tests of its own, since its output is the stream.
fn commands(folder: &tempfile::TempDir) -> Vec<Command> {
    let plain = [
        "--help",
        "key",
        "check -d soft",
        "ping -c 1 -d soft",
        "bw -n 2 -d soft --json",
        "lat -n 2 -d soft --csv",
        "tune -d soft",
        "serve -p 0 --bind 127.0.0.1",
        "link links",
        "ib_write_bw --help",
        "ibv_rc_pingpong --help",
        "doctor --replay snapshot",
        "devices --replay snapshot",
        "report run",
        "mesh --open -d soft --coordinator 127.0.0.1 --timeout 1ms",
    ];
    fs::copy(RUN, folder.path().join("run")).unwrap();
    fs::copy(SNAPSHOT, folder.path().join("snapshot")).unwrap();
    let port = rdmakit_test_adapter::free_port().unwrap();
    let command = |words: &str| {
        // A session of its own has no terminal.
        let mut command = Command::new("setsid");
        command.args(["--wait", PROGRAM]).args(words.split(' ')).current_dir(folder).stdin(Stdio::null());
        command.args(words.starts_with("mesh").then(|| format!("--port={port}")));
        command.envs([("RDMAKIT_KEY", KEY), ("RANK", "0"), ("WORLD_SIZE", "2")]).env_remove("TERM");
        command
    };
    plain.map(command).into()
}

#[test]
fn a_closed_pipe_ends_every_command_quietly() {
    let (_machine, folder) = (together(), tempfile::tempdir().unwrap());
    for mut command in commands(&folder) {
        let (_, writer) = std::io::pipe().unwrap();
        let ended = start_with_output(&mut command, Some(writer.into())).wait();
        assert!(
            matches!(ended.status, Some(0 | 1 | 3)) && !ended.stderr.contains("error: "),
            "{command:?}: {ended:?}"
        );
    }
}

#[test]
fn a_full_disk_fails_every_command_and_is_named() {
    let (_machine, folder) = (together(), tempfile::tempdir().unwrap());
    for mut command in commands(&folder) {
        let full = File::options().write(true).open("/dev/full").unwrap();
        let ended = start_with_output(&mut command, Some(full.into())).wait();
        assert!(
            matches!(ended.status, Some(1 | 3)) && ended.stderr.contains("No space left"),
            "{command:?}: {ended:?}"
        );
    }
}

#[test]
fn a_file_that_does_not_fit_leaves_the_old_one_and_no_draft() {
    let (_machine, folder) = (together(), tempfile::tempdir().unwrap());
    // The old file takes the disk's only page.
    let on_small_disk = |script: &str| {
        let script =
            format!("mount -t tmpfs -o size=1 none \"$1\" && cd \"$1\" && echo old >out.csv && {script}");
        let mut command = Command::new("unshare");
        run(command.args(["-rm", "sh", "-c", &script, PROGRAM]).arg(folder.path()).args([RUN, SNAPSHOT]))
    };
    if on_small_disk("true").status != Some(0) {
        return skip("a small disk needs a mount namespace");
    }
    for (words, status) in [
        (r#"report "$2" --html"#, 3),
        (r#"report "$2" --prometheus"#, 3),
        ("ping -c 1 -d soft --csv", 3),
        (r#"doctor --replay "$3" --record"#, 2),
    ] {
        let ended =
            on_small_disk(&format!(r#"{{ "$0" {words} out.csv >/dev/null; echo $?; ls -A; cat out.csv; }}"#));
        assert!(
            ended.stdout == format!("{status}\nout.csv\nold\n") && ended.stderr.contains("No space left"),
            "{ended:?}"
        );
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
