//! `--ssh`, through a stand-in that runs the remote command here. The lab has a real sshd.

use crate::harness::*;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Runs the program with a stand-in for ssh, whose remote side has the program only if it is `installed`.
fn through_ssh(words: &str, installed: bool, prelude: &str) -> (Ended, String, usize) {
    let folder = tempfile::tempdir().unwrap();
    let [script, log, scratch] = ["ssh", "arguments", "scratch"].map(|name| folder.path().join(name));
    std::fs::create_dir(&scratch).unwrap();
    let remote_path = if installed { Path::new(PROGRAM).parent().unwrap() } else { &scratch };
    let text = format!(
        "#!/bin/sh\necho \"$@\" > {log:?}\n{prelude}\nwhile [ \"$1\" != -- ]; do shift; \
         done\nPATH={remote_path:?}:/usr/bin:/bin TMPDIR={scratch:?} SSH_CONNECTION='127.0.0.1 1 127.0.0.1 \
         22' exec sh -c \"$3\"\n"
    );
    // Written by a child, since a descriptor of ours that another test's fork inherits would make it
    // unrunnable.
    assert!(
        std::process::Command::new("sh")
            .args(["-c", "printf %s \"$0\" > \"$1\"", &text])
            .arg(&script)
            .status()
            .unwrap()
            .success()
    );
    std::fs::set_permissions(&script, PermissionsExt::from_mode(0o700)).unwrap();
    let ended =
        run(rdmakit(&format!("ping -c 3 -d soft --remote-device soft --json {words}"))
            .env("PATH", folder.path()));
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
