//! What commands read: files, keys, sizes and addresses as users bring them, and beyond the limits.

use crate::harness::*;
use crate::outputs::shell;
use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

/// The commands that read a file, each up to where the file's name goes.
const READERS: [&str; 4] =
    ["serve --bind 127.0.0.1:0 --key-file", "mesh --ssh --hostfile", "doctor --replay", "report"];
const RUN: &str = r#"{"schema": 1, "verdict": "pass","#;

/// The program with `file` as its last argument, and with a cap on memory and on processor time.
fn capped(words: &str, file: &Path) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", r#"ulimit -v 2000000 && ulimit -t 60 && exec "$0" "$@""#, PROGRAM]);
    command.args(words.split(' ')).arg(file);
    command
}

fn private_file(contents: impl AsRef<[u8]>) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, contents).unwrap();
    fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
    file
}

#[track_caller]
fn refused(running: Running, reason: &str) {
    let ended = running.wait();
    assert!(ended.status == Some(2) && ended.stderr.contains(reason), "not `{reason}`: {ended:?}");
}

#[test]
fn what_has_no_end_is_refused_by_every_reader() {
    let _machine = together();
    let folder = tempfile::tempdir().unwrap();
    let (pipe, huge) = (folder.path().join("pipe"), private_file(""));
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    huge.as_file().set_len(1 << 40).unwrap();
    for (file, reason) in [
        (Path::new("/dev/zero"), "it is a device"),
        (folder.path(), "it is a directory"),
        (&pipe, "nothing writes to"),
    ] {
        READERS.map(|words| start(&mut capped(words, file))).into_iter().for_each(|one| refused(one, reason));
    }
    for (words, reason) in READERS.iter().zip(["64 KiB", "16 MiB", "16 MiB", "not a saved run"]) {
        refused(start(&mut capped(words, huge.path())), reason);
    }
}

#[test]
fn a_pipe_is_read_if_it_speaks_and_refused_if_it_does_not() {
    let _machine = together();
    let stdin = Path::new("/dev/stdin");
    let (reader, _silent) = std::io::pipe().unwrap();
    let waiting = start(capped("report", stdin).stdin(reader));
    let (reader, mut writer) = std::io::pipe().unwrap();
    let reading = start(capped("mesh --ssh --hostfile", stdin).stdin(reader));
    writer.write_all(b"node1\n").unwrap();
    drop(writer);
    refused(reading, "rdmakit check node1 --ssh");
    refused(waiting, "silent for 10 s");
}

#[test]
fn a_run_beyond_the_limits_is_refused() {
    let _machine = together();
    let list = |item: &dyn Fn(usize) -> String, count| (0..count).map(item).collect::<Vec<_>>().join(",");
    let pair = |index| format!(r#"{{"from": "n{index}", "to": "n0", "verdict": "pass"}}"#);
    for (rest, reason) in [
        (format!(r#""x": {}"#, "[".repeat(100_000)), "recursion limit"),
        (r#""time": 1798176183000}"#.into(), "in `time`"),
        (format!(r#""x": [{}"#, "0,".repeat(2_000_001)), "2000000 values"),
        (format!(r#""x": "{}"#, "x".repeat(65 << 20)), "64 MiB"),
        (format!(r#""results": [{}]}}"#, list(&|index| format!(r#"{{"{index}": 1}}"#), 4000)), "128 fields"),
        (format!(r#""results": [{}]}}"#, list(&|_| "{}".into(), 5000)), "4096 results"),
        (format!(r#""pairs": [{}]}}"#, list(&pair, 20_000)), "16384 hosts"),
    ] {
        refused(start(&mut capped("report", private_file(RUN.to_owned() + &rest).path())), reason);
    }
    // Pairs do not count as values.
    let many = private_file(format!(r#"{RUN} "pairs": [{}]}}"#, list(&|index| pair(index % 1000), 700_000)));
    assert!(run(&mut capped("report", many.path())).stdout.contains("700000 of 999000 directed pairs"));
}

#[test]
fn long_names_and_lists_cost_little() {
    let _machine = together();
    let nested = format!(r#"{RUN} "{}": [{}{{}}]}}"#, "x".repeat(1 << 20), "{},".repeat(10_000));
    let ports = format!(
        r#"{{"rdmakit_snapshot": 1, "host": "a",
            "devices": [{{"name": "a", "kind": "adapter", "ports": [{}{{}}]}}]}}"#,
        "{},".repeat(5_000_000)
    );
    let padded = format!(
        r#"{RUN} "pairs": [], "hosts": [{{"name": "{}", "ports": {{"a": {{}}}}}}]}}"#,
        "0".repeat(70_000)
    );
    let page = private_file("");
    let html = format!("report --html {}", page.path().display());
    for (words, text) in [(&*html, nested), ("devices --replay", ports), (&html, padded)] {
        assert_eq!(run(&mut capped(words, private_file(text).path())).status, Some(0));
    }
}

#[test]
fn a_snapshot_and_a_run_open_as_windows_saves_them() {
    let _machine = together();
    for (words, text) in [
        ("doctor --replay", include_str!("../doctor/snapshot-v1.json")),
        ("report", include_str!("../saved-runs/0.1.0-mesh.json")),
    ] {
        let show = |bytes: &[u8]| run(rdmakit(words).arg(private_file(bytes).path())).stdout;
        let (expected, windows) = (show(text.as_bytes()), format!("\u{feff}{}", text.replace('\n', "\r\n")));
        assert!(expected.lines().count() > 10 && show(windows.as_bytes()) == expected);
        assert_eq!(show(&windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()), expected);
    }
}

#[test]
fn an_address_may_bring_its_port_and_a_size_its_unit() {
    let _machine = together();
    let mut server = start(&mut rdmakit("serve -d soft --bind [127.0.0.1]:0"));
    let words = format!("bw 127.0.0.1:{} -d soft --json -n 2 -s 0.125KiB -I 0.125k", server.port());
    assert_eq!(results(&run(&mut rdmakit(&words)).passes())[0]["inline"], true);
    refused(start(&mut rdmakit("serve --bind 127.0.0.1:0 -p 1")), "--bind names port 0, and -p names 1");
    assert!(run(&mut rdmakit("ib_atomic_bw -s 64KiB")).stderr.contains("must be 8 in atomic tests"));
    refused(start(&mut rdmakit("mesh --ssh --hosts n[1-99999999999]")), "at most 16384 hosts");
    let snapshot = private_file(include_str!("../doctor/snapshot-v1.json"));
    let way = run(rdmakit("devices --for 10.0.0.2:18520 --replay").arg(snapshot.path()));
    assert!(way.stdout.contains("mlx5_bond_0"), "{way:?}");
}

#[test]
fn a_key_in_the_wrong_place_is_never_shown() {
    let (_machine, folder) = (together(), tempfile::tempdir().unwrap());
    // The stand-in for ssh keeps a key that is taken for a host from being looked up.
    shell(&folder, "mkdir bin; printf '#!/bin/sh\\necho \"$@\" >&2; exit 255' >bin/ssh; chmod +x bin/ssh");
    for key in [KEY, &KEY[1..], &KEY[..KEY.len() - 1], &KEY.replacen('-', "", 1), &KEY.to_uppercase()] {
        for script in [
            "rdmakit check 127.0.0.1 --json --key-file KEY",
            "rdmakit check KEY --ssh --json --html page.html",
            "rdmakit check --json --size=KEY",
            "rdmakit bw -s KEY",
            "rdmakit KEY",
            "rdmakit report KEY",
            "rdmakit ib_write_bw -s KEY",
            "rdmakit mesh --ssh --json --hosts a,KEY",
            "echo a1 KEY >hosts; rdmakit mesh --ssh --json --hostfile hosts",
            "echo RDMAKIT_KEY=KEY >hosts; rdmakit mesh --ssh --json --hostfile hosts",
            r#"echo '{"schema": 1, "verdict": "fail", "target": "KEY"}' | rdmakit report - --html page.html"#,
        ] {
            let script = script.replace("RDMAKIT_KEY", "@@").replace("KEY", key).replace("@@", "RDMAKIT_KEY");
            let ended = shell(&folder, &format!("exec 2>&1; {script}; cat page.html"));
            let said = ended.stdout.to_lowercase();
            assert!(said.contains("key") && !said.contains(&KEY[10..26]), "{script}: {said}");
        }
    }
}

#[test]
fn ssh_does_not_inherit_the_key() {
    let (_machine, folder) = (together(), tempfile::tempdir().unwrap());
    shell(&folder, "mkdir bin; printf '#!/bin/sh\\necho key=$RDMAKIT_KEY >seen' >bin/ssh; chmod +x bin/ssh");
    assert_eq!(shell(&folder, "rdmakit ping node2 --ssh >/dev/null; cat seen").stdout, "key=\n");
}

#[test]
fn a_run_or_a_snapshot_opens_among_other_lines_and_a_log_is_called_no_run() {
    let _machine = together();
    let saved = include_str!("../saved-runs/0.1.0-check.json");
    for (words, text) in [("report", saved), ("doctor --replay", include_str!("../doctor/snapshot-v1.json"))]
    {
        let show = |text: &str| run(rdmakit(words).arg(private_file(text).path())).stdout;
        let expected = show(text);
        assert!(expected.lines().count() > 5);
        assert_eq!(show(&format!("write 64 KiB: 2 s of 5\r  \rnote: {{a}}\n{text}srun: done\n")), expected);
    }
    for (text, reason) in [
        ("node1:7:7 [0] NCCL INFO Bootstrap : Using eth0\n", "not a saved run"),
        ("step 1\n{'loss': 2.5}\n", "not a saved run"),
        ("{\"level\": \"info\"}\n{\"level\": \"warn\"}\n", "not a saved run"),
        (&saved[..200], "not a whole run"),
        (&saved.repeat(2), "more than one JSON document"),
    ] {
        refused(start(rdmakit("report").arg(private_file(text).path())), reason);
    }
}
