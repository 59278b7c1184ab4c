//! Tests of `--ssh`, with a fake `ssh` that runs the remote command here. The lab tests a real sshd.

use crate::harness::*;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

/// Runs `ping` through a fake `ssh` that first runs `prelude`, and finds rdmakit only if `installed`. Returns
/// the run, ssh's arguments, and the number of temporary files left behind.
fn through_ssh(words: &str, installed: bool, prelude: &str) -> (Ended, String, usize) {
    run_through_ssh(
        rdmakit(&format!("ping -c 3 -d soft --remote-device soft --json {words}")),
        installed,
        prelude,
    )
}

fn run_through_ssh(mut ping: Command, installed: bool, prelude: &str) -> (Ended, String, usize) {
    let folder = tempfile::tempdir().unwrap();
    let [script, log, scratch] = ["ssh", "arguments", "scratch"].map(|name| folder.path().join(name));
    std::fs::create_dir(&scratch).unwrap();
    let remote_path = if installed { Path::new(PROGRAM).parent().unwrap() } else { &scratch };
    let text = format!(
        r#"#!/bin/sh
        echo "$@" >> {log:?}
        {prelude}
        while [ "$1" != -- ]; do shift; done
        PATH={remote_path:?}:/usr/bin:/bin TMPDIR={scratch:?} \
            SSH_CONNECTION='127.0.0.1 1 127.0.0.1 22' exec sh -c "$3""#
    );
    // A child writes the script: if another test's fork inherited our descriptor, exec would give ETXTBSY.
    let written = run(Command::new("sh").args(["-c", r#"printf %s "$0" > "$1""#, &text]).arg(&script));
    assert_eq!(written.status, Some(0));
    std::fs::set_permissions(&script, PermissionsExt::from_mode(0o700)).unwrap();
    let ended = run(ping.env("PATH", folder.path()));
    (ended, std::fs::read_to_string(log).unwrap_or_default(), std::fs::read_dir(scratch).unwrap().count())
}

#[test]
fn the_other_end_starts_through_ssh_despite_a_talkative_login() {
    let _machine = together();
    let (ended, arguments, _) = through_ssh("--ssh admin@node2:2222", true, "echo Welcome to node2");
    ended.passes();
    assert!(arguments.contains("-p 2222 -- admin@node2 rdmakit serve"), "{arguments}");
}

#[test]
fn all_rails_share_one_login() {
    let _machine = together();
    let ping = on(&crate::rails::host(8), "ping -c 3 --json --ssh node2");
    let (ended, logins, _) =
        run_through_ssh(ping, true, r#"RDMAKIT_TEST_ADAPTER="$RDMAKIT_TEST_ADAPTER host=2""#);
    assert_eq!((ended.passes()["rails"].as_array().unwrap().len(), logins.lines().count()), (8, 1));
}

#[test]
fn copy_brings_the_program_along_and_leaves_nothing() {
    let _machine = together();
    let (ended, _, left_behind) = through_ssh("--ssh --copy node2", false, "");
    ended.passes();
    assert_eq!(left_behind, 0);
}

#[test]
fn failures_come_with_the_words_of_ssh() {
    let _machine = together();
    let refused = through_ssh("--ssh node2", true, "echo 'Permission denied (publickey).' >&2; exit 255").0;
    assert_eq!(
        refused.reports(3, Some("ssh-failed"))["findings"][0]["evidence"][0],
        "Permission denied (publickey)."
    );
    let missing = through_ssh("--ssh node2", true, "exit 127").0;
    assert!(missing.reports(3, Some("ssh-failed"))["findings"][0]["fix"].to_string().contains("--copy"));
}

#[test]
fn a_host_never_reaches_ssh_as_an_option() {
    let _machine = together();
    let (ended, arguments, _) = through_ssh("--ssh -- -oProxyCommand=true", true, "");
    ended.reports(2, Some("bad-usage"));
    assert_eq!(arguments, "");
}
