//! Tests of the commands that help to install the program: `link`, `completions` and `man`.

use crate::harness::{rdmakit, run, together};
use std::os::unix::fs::symlink;

#[test]
fn link_makes_nothing_where_even_a_broken_link_is_in_the_way() {
    let _machine = together();
    let dir = tempfile::tempdir().unwrap();
    let theirs = dir.path().join("ibv_rc_pingpong");
    symlink("elsewhere", &theirs).unwrap();
    assert_eq!(run(rdmakit("link").arg(dir.path())).status, Some(2));
    assert_eq!(theirs.read_link().unwrap().to_str(), Some("elsewhere"));
    assert_eq!(dir.path().read_dir().unwrap().count(), 1);
}

#[test]
fn link_says_when_scripts_would_still_run_the_original() {
    let _machine = together();
    let [ours, stock] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    std::fs::write(stock.path().join("ib_read_lat"), "").unwrap();
    for (path, advised) in [([&stock, &ours], true), ([&ours, &stock], false)] {
        let path = std::env::join_paths(path.map(|dir| dir.path())).unwrap();
        let ended = run(rdmakit("link").arg(ours.path()).env("PATH", path));
        assert_eq!((ended.status, ended.stderr.contains("export PATH=")), (Some(0), advised), "{ended:?}");
    }
}

#[test]
fn bash_completes_commands_and_options() {
    let _machine = together();
    let script = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&script, run(&mut rdmakit("completions bash")).stdout).unwrap();
    let ask = r#"source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
                 _rdmakit rdmakit "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[*]}""#;
    for (typed, offered) in [("m", "mesh"), ("ib_write_b", "ib_write_bw"), ("check --tc", "--tclass")] {
        let mut bash = std::process::Command::new("bash");
        bash.args(["-c", ask]).arg(script.path()).arg("rdmakit").args(typed.split(' '));
        assert_eq!(run(&mut bash).stdout.trim(), offered);
    }
}

#[test]
fn each_command_has_a_manual_page_with_its_examples() {
    let _machine = together();
    let dir = tempfile::tempdir().unwrap();
    assert_eq!(run(rdmakit("man").arg(dir.path())).status, Some(0));
    for command in crate::manual::commands() {
        let page = std::fs::read_to_string(dir.path().join(format!("rdmakit-{command}.1"))).unwrap();
        let (_, examples) = page.split_once(".SH EXAMPLES").unwrap();
        assert!(examples.contains(&format!("rdmakit {command}")), "{page}");
    }
    assert!(dir.path().join("rdmakit.1").exists() && !dir.path().join("rdmakit-man.1").exists());
}
