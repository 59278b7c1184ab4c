//! Tests that every command line in the help, the manual and the systemd unit is one that the program takes.

use super::Arguments;
use crate::compat;
use clap::{CommandFactory, Parser};
use std::ffi::OsString;
use std::path::Path;

/// The call of the program in a line of shell, without what launches it, redirects it or explains it.
fn call(line: &str) -> Option<Vec<OsString>> {
    let line = line.split_once("$(").map_or(line, |(_, inner)| inner.trim_end_matches(')'));
    let command = line.trim().split("  ").next()?;
    let is_program = |word: &str| word == "rdmakit" || word.ends_with("/bin/rdmakit");
    let arguments: Vec<_> = command
        .split(' ')
        .skip_while(|word| !is_program(word))
        .take_while(|word| !["<", ">", "|", "&", "#"].contains(word))
        // The parser wants an IP address where the docs have these placeholders.
        .map(|word| if ["ADDRESS", "PEER"].contains(&word) { "10.0.0.2" } else { word })
        .map(|word| word.trim_matches('\'').into())
        .collect();
    (arguments.len() > 1).then_some(arguments)
}

fn parse(arguments: &[OsString]) -> Result<(), String> {
    compat::parse(&arguments[1..]).unwrap_or_else(|| match Arguments::try_parse_from(arguments) {
        Err(error) if error.use_stderr() => Err(error.to_string()),
        _ => Ok(()),
    })
}

/// The lines of a page's code blocks, its code spans, and the strings in its Rust.
fn code(page: &str) -> Vec<&str> {
    let (mut found, mut fence) = (Vec::new(), None);
    for line in page.lines() {
        match (line.strip_prefix("```"), fence) {
            (Some(language), None) => fence = Some(language),
            (Some(_), Some(_)) => fence = None,
            (None, Some("rust" | "rust,no_run")) => found.extend(line.split('"').skip(1).step_by(2)),
            (None, Some(_)) => found.push(line),
            (None, None) if line.starts_with("    ") => found.push(line),
            (None, None) => found.extend(line.split('`').skip(1).step_by(2)),
        }
    }
    found
}

#[test]
fn every_command_has_examples_that_parse() {
    let program = Arguments::command();
    program.clone().debug_assert();
    for command in program.get_subcommands().chain([&program]) {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let calls: Vec<_> = help.lines().filter(|line| line.starts_with("  ")).filter_map(call).collect();
        assert!(!calls.is_empty(), "{} has no example", command.get_name());
        for arguments in calls {
            assert_eq!(parse(&arguments), Ok(()), "{arguments:?}");
        }
    }
}

#[test]
fn every_command_line_in_the_manual_parses() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let pages = root.join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    let mut count = 0;
    for path in pages.chain([root.join("README.md")]) {
        let page = std::fs::read_to_string(&path).unwrap();
        for arguments in code(&page).into_iter().filter_map(call) {
            // Prose names a command without its operands, and COMMAND stands for any of them.
            let is_name =
                arguments.len() == 2 && Arguments::command().find_subcommand(&arguments[1]).is_some();
            if !is_name && arguments[1] != "COMMAND" {
                assert_eq!(parse(&arguments), Ok(()), "{}: {arguments:?}", path.display());
                count += 1;
            }
        }
    }
    assert!(count >= 25, "only {count} command lines were found");
}

#[test]
fn the_units_command_lines_parse() {
    for name in ["rdmakit.service", "rdmakit-watch.service"] {
        let unit = Path::new(env!("CARGO_MANIFEST_DIR")).join("packaging").join(name);
        let unit = std::fs::read_to_string(unit).unwrap();
        let line = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap();
        assert_eq!(parse(&call(line.trim_end_matches(" $RDMAKIT_OPTIONS")).unwrap()), Ok(()));
    }
}

#[test]
fn a_wrong_example_is_caught_wherever_it_stands() {
    let page = "Run `srun rdmakit mesh --quik`, or:\n\n    K=$(rdmakit kee)\n\n```sh\n\
                rdmakit ib_write_bw -q none  # why\n```\n```rust\nrun(\"rdmakit bw -s big\")\n```";
    let refused = code(page).into_iter().filter_map(call).filter(|arguments| parse(arguments).is_err());
    assert_eq!(refused.count(), 4);
}
