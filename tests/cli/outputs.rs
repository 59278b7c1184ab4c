//! Where commands write: files, streams, and outputs that cannot or must not be written.

use crate::harness::*;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};

const RUN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/saved-runs/0.1.0-mesh.json");
const SNAPSHOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doctor/snapshot-v1.json");

/// Every command but `pipe`, whose output is the stream, to run without a terminal.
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
            concat!(
                "rdmakit_bandwidth_bytes_per_second",
                r#"{command="bw",device="soft",port="1",op="write",size="8388608""#
            ),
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
    let ended = run(&mut rdmakit("ping -d soft -c 1 --html /dev/full"));
    assert!(ended.status == Some(3) && ended.stderr.contains("cannot write /dev/full"), "{ended:#?}");
}

/// A folder with a saved run, a snapshot, a key file, a host file, `old.csv` and a stand-in for ssh.
fn folder_with_inputs() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let made = format!(
        "cat {RUN} >run.json; cat {SNAPSHOT} >snapshot.json; echo {KEY} >key.txt; chmod 600 key.txt
         echo 127.0.0.1 127.0.0.2 >hosts.txt; echo old >old.csv
         mkdir bin; printf '#!/bin/sh\\nfor last; do :; done; exec sh -c \"$last\"' >bin/ssh
         chmod +x bin/ssh"
    );
    assert_eq!(shell(&folder, &made).status, Some(0));
    folder
}

/// Runs `script` in `folder`, with the program on `PATH`, and `bin/ssh` standing in for ssh.
pub fn shell(folder: &tempfile::TempDir, script: &str) -> Ended {
    let programs = Path::new(PROGRAM).parent().unwrap().display();
    let path = format!("{}/bin:{programs}:/usr/bin:/bin", folder.path().display());
    let mut command = Command::new("sh");
    command.args(["-c", script]).current_dir(folder).stdin(Stdio::null());
    run(command.envs([("PATH", &*path), ("RDMAKIT_KEY", KEY)]))
}

/// Fails unless `script` is bad usage for `reason`, and leaves every file in `folder` as it was.
#[track_caller]
fn assert_refused(folder: &tempfile::TempDir, script: &str, reason: &str) {
    let files = || shell(folder, "ls -A; find . -type f -exec cksum {} +").stdout;
    let (before, ended) = (files(), shell(folder, script));
    let said = ended.stdout.clone() + &ended.stderr;
    assert!(ended.status == Some(2) && said.contains(reason), "{script}: {ended:#?}");
    assert_eq!(files(), before, "{script}");
}

#[test]
fn an_output_option_that_swallowed_the_host_is_refused() {
    let (_machine, folder) = (together(), folder_with_inputs());
    for command in ["check", "ping", "bw", "lat", "tune"] {
        for words in ["--html node2", "--prometheus 10.0.0.2", "--html node2.example.org:99", "--csv node2"] {
            let reason = if words.contains("csv") { "ends in .csv" } else { "looks like the HOST" };
            assert_refused(&folder, &format!("rdmakit {command} -d soft {words}"), reason);
        }
    }
    let meant = "rdmakit ping -c 1 -d soft --html ./page --prometheus a.prom && rdmakit report run.json \
                 --html node2 && test -s page -a -s a.prom -a -s node2";
    assert_eq!(shell(&folder, meant).status, Some(0));
}

#[test]
fn a_stream_is_written_to_and_never_replaced() {
    let (_machine, folder) = (together(), folder_with_inputs());
    assert_eq!(shell(&folder, "ln -s /dev/stdout link; mkfifo fifo; ln -s fifo fifo-link").status, Some(0));
    for (command, start) in [
        ("rdmakit report run.json --prometheus", "# HELP"),
        ("rdmakit ping -c 1 -d soft --html", "<!"),
        ("rdmakit report run.json --csv", "from,to"),
        ("rdmakit doctor --replay snapshot.json --record", "{"),
    ] {
        for script in [
            format!("echo first >log; {command} /dev/stdout >>log; echo last >>log; cat log"),
            format!("{{ echo first; {command} ./link; echo last; }} >log; cat log"),
            format!("{{ echo first >&3; {command} /dev/fd/3; echo last >&3; }} 3>log >/dev/null; cat log"),
            format!("echo first; {command} /proc/self/fd/1 | cat; echo last"),
            format!("echo first; {command} ./fifo-link >/dev/null & timeout 20 cat fifo; wait; echo last"),
        ] {
            let out = shell(&folder, &script).stdout;
            assert!(
                out.starts_with(&format!("first\n{start}")) && out.ends_with("last\n"),
                "{script}: {out}"
            );
        }
    }
    let discarded = shell(&folder, "rdmakit report run.json --html /dev/null --csv /dev/null >/dev/null");
    assert_eq!(discarded.status, Some(0), "{discarded:?}");
}

#[test]
fn an_output_never_replaces_an_input_or_another_output() {
    let (_machine, folder) = (together(), folder_with_inputs());
    let prepare =
        "ln -s run.json soft; ln run.json hard; ln -s . here; mkdir -p tree/sys; echo 1 >tree/sys/a";
    assert_eq!(shell(&folder, prepare).status, Some(0));
    for (words, reason) in [
        ("report run.json --html run.json", "as the saved run"),
        ("report run.json --html ./soft", "as the saved run"),
        ("report soft --prometheus hard", "as the saved run"),
        ("report run.json --html /dev/stdout >>run.json", "as the saved run"),
        ("report - --html run.json <run.json", "as standard input"),
        ("doctor --replay snapshot.json --record here/snapshot.json", "as --replay"),
        ("doctor --replay snapshot.json --html snapshot.json", "as --replay"),
        ("doctor --sysroot tree --record tree/sys/a", "--sysroot"),
        ("ping -d soft --key-file key.txt --html key.txt", "as --key-file"),
        ("mesh --ssh --hostfile hosts.txt --prometheus hosts.txt", "as --hostfile"),
        ("report run.json --html new --prometheus here/new", "--html writes to it too"),
        ("report run.json --html old.csv --csv ./old.csv", "--html writes to it too"),
        ("doctor --record new --html new", "--record writes to it too"),
        ("report run.json --html /dev/stdout --csv", "--html has standard output"),
        ("report run.json --csv old.csv >>old.csv", "standard output is redirected"),
    ] {
        assert_refused(&folder, &format!("rdmakit {words}"), reason);
    }
}

#[test]
fn a_replaced_file_keeps_its_mode_and_owner_and_a_read_only_one_is_refused() {
    let (_machine, folder) = (together(), folder_with_inputs());
    // Only root can give the file away. For anybody else, the test compares the owner that it has.
    shell(&folder, "chown 12:34 old.csv");
    for command in ["report run.json --html", "ping -c 1 -d soft --csv", "doctor --record"] {
        for mode in ["600", "664"] {
            let state = "stat -c '%a %u %g' old.csv";
            let before = shell(&folder, &format!("chmod {mode} old.csv; echo old >old.csv; {state}")).stdout;
            let script = format!("rdmakit {command} old.csv >/dev/null; grep -qx old old.csv || {state}");
            assert_eq!(shell(&folder, &script).stdout, before, "{command}");
        }
        assert_refused(&folder, &format!("chmod 444 old.csv; rdmakit {command} old.csv"), "read-only");
    }
    let perftest =
        shell(&folder, "timeout 20 rdmakit ib_write_bw -d none --out_json --out_json_file old.csv");
    assert!(perftest.status == Some(1) && perftest.stderr.contains("read-only"), "{perftest:?}");
}

#[test]
fn bad_usage_writes_no_file_and_an_unwritable_folder_is_found_before_the_run() {
    let (_machine, folder) = (together(), folder_with_inputs());
    let mesh = "rdmakit mesh -d soft --ssh --hostfile hosts.txt --quick";
    assert_refused(&folder, &format!("{mesh} --many-to-one typo --csv old.csv --html new.html"), "typo");
    // Not even root can make a file in /proc.
    for command in ["rdmakit bw -d soft -D 10", mesh] {
        assert_refused(&folder, &format!("{command} --csv /proc/new.csv"), "its folder takes no new file");
    }
}

#[test]
fn a_link_to_a_file_that_does_not_exist_yet_stands_for_that_file() {
    let _machine = together();
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink("new.prom", folder.path().join("link.prom")).unwrap();
    let ping = |words: &str| run(rdmakit(&format!("ping -d soft -c 1 --json {words}")).current_dir(&folder));
    ping("--prometheus link.prom --html ./new.prom").reports(2, Some("bad-usage"));
    ping("--prometheus link.prom").passes();
    assert!(folder.path().join("link.prom").is_symlink() && folder.path().join("new.prom").is_file());
}
