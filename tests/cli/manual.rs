//! Tests that the help has examples and that the docs' links work.
//! `src/cli/examples.rs` parses their command lines.

use crate::compat::on_soft;
use crate::harness::{rdmakit, run, together};
use std::path::{Path, PathBuf};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The commands that `--help` lists.
pub fn commands() -> Vec<String> {
    let help = run(&mut rdmakit("--help")).stdout;
    let lines = help.lines().skip_while(|line| *line != "A job failed:").take_while(|line| !line.is_empty());
    let names = lines.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let names: Vec<_> = names.filter(|name| !["", "help"].contains(name)).map(String::from).collect();
    assert!(names.len() > 10, "{help}");
    names
}

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

fn docs() -> impl Iterator<Item = PathBuf> {
    let all = Path::new(ROOT).join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    all.filter(|path| path.extension().is_some_and(|extension| extension == "md"))
}

#[test]
fn every_help_shows_an_example_of_its_command() {
    let _machine = together();
    for command in commands().into_iter().chain([String::new()]) {
        for flag in ["-h", "--help"] {
            let help = run(&mut rdmakit(&format!("{command} {flag}"))).stdout;
            assert!(help.contains(&format!("Examples:\n  rdmakit {command}")), "{help}");
        }
    }
}

#[test]
fn the_example_of_every_compatible_command_runs() {
    let _machine = together();
    let dir = tempfile::tempdir().unwrap();
    run(rdmakit("link").arg(dir.path()));
    let links: Vec<_> = dir.path().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(links.len(), 9);
    for link in links {
        let help = run(std::process::Command::new(link).arg("--help")).stdout;
        let (_, example) = help.split_once("Example:\n").expect("an example");
        let lines: Vec<_> = example.lines().filter_map(|line| line.trim().split("  ").next()).collect();
        // `on_soft` adds `-d soft`, which overrides the example's device by coming later.
        for ended in on_soft(lines[1].strip_suffix(" node2").unwrap(), lines[0]) {
            assert_eq!(ended.status, Some(0), "{example}{ended:?}");
        }
    }
}

#[test]
fn every_link_leads_to_a_file_and_its_heading() {
    let anchor = |heading: &str| {
        let kept = heading.trim().chars().filter(|c| c.is_alphanumeric() || " -_".contains(*c));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    let readmes =
        ["", "crates/verbs", "crates/channel"].map(|dir| Path::new(ROOT).join(dir).join("README.md"));
    let mut count = 0;
    for page in docs().chain(readmes) {
        let text = read(&page);
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, fragment) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let heads =
                |line: &str| line.starts_with('#') && anchor(line.trim_start_matches('#')) == fragment;
            let resolves = target.exists() && (fragment.is_empty() || read(&target).lines().any(heads));
            assert!(resolves, "{}: {link}", page.display());
            count += 1;
        }
    }
    assert!(count >= 30, "only {count} links were found");
}

#[test]
fn the_readme_leads_to_every_page() {
    let readme = read("README.md");
    for page in docs() {
        assert!(readme.contains(&format!("]({})", page.strip_prefix(ROOT).unwrap().display())), "{page:?}");
    }
}

#[test]
fn the_channels_page_shows_the_examples_that_it_tells_the_reader_to_run() {
    for example in ["echo_server", "echo_client"] {
        let source = read(format!("crates/channel/examples/{example}.rs"));
        assert!(read("docs/channel.md").contains(&source[source.find("use ").unwrap()..]), "{example}");
    }
}
