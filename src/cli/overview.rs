//! The program's own `--help`, which lists the commands by the job that they are for.

use clap::Command;

const JOBS: &[(&str, &[&str])] = &[
    ("A job failed", &["explain"]),
    ("Test two hosts", &["check", "ping", "paths"]),
    ("Measure and tune", &["bw", "lat", "tune"]),
    ("Look at this host, or guard it", &["doctor", "devices", "top", "watch"]),
    ("Check a fleet", &["mesh"]),
    ("Read saved runs", &["report", "diff"]),
    ("Set up", &["serve", "key", "link", "completions"]),
    ("Move data", &["pipe"]),
];

/// clap cannot put headings between commands, so the list is made here.
pub(super) fn with_commands_by_job(program: Command) -> Command {
    let (heading, literal) = (program.get_styles().get_header(), program.get_styles().get_literal());
    let mut list = String::new();
    for (job, names) in JOBS {
        list += &format!("{heading}{job}:{heading:#}\n");
        for command in names.iter().filter_map(|name| program.find_subcommand(name)) {
            let about = command.get_about().map(ToString::to_string).unwrap_or_default();
            list += &format!("  {literal}{:<13}{literal:#}{about}\n", command.get_name());
        }
    }
    let template = format!(
        "{{about-with-newline}}\n{{usage-heading}} {{usage}}\n\n{list}\n{heading}Options:{heading:#}\n\
         {{options}}{{after-help}}"
    );
    program.help_template(template)
}

#[test]
fn every_command_is_listed_under_one_job() {
    let program = <super::Arguments as clap::CommandFactory>::command();
    let mut shown: Vec<_> =
        program.get_subcommands().filter(|one| !one.is_hide_set()).map(Command::get_name).collect();
    let mut listed: Vec<_> = JOBS.iter().flat_map(|(_, names)| *names).copied().collect();
    shown.sort_unstable();
    listed.sort_unstable();
    assert_eq!(shown, listed);
}
