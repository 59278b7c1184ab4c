//! The command line. Each command has a file, which declares its arguments and calls the code that does the
//! work. The doc comments of commands and arguments are the text of `--help`.

mod as_library;
mod bw;
mod check;
mod completions;
mod device_list;
mod devices;
mod diff;
mod doctor;
#[cfg(test)]
mod examples;
mod explain;
mod governor;
mod gpu_check;
mod gpu_options;
mod key;
mod lat;
mod link;
mod listening;
mod man;
mod mesh;
mod options;
mod output_options;
mod overview;
mod paths;
mod ping;
mod pipe;
mod rails;
mod report;
mod series;
mod serve;
mod soak;
mod top;
mod tune;
mod watch;

use crate::diagnose::kinds::BAD_USAGE;
use crate::model::{Outcome, Side, secret};
use crate::report::{Report, Style, done, escape, print, print_error};
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use std::ffi::OsString;
use std::process::ExitCode;

/// Tells whether RDMA works between two hosts, how fast it is, and if it is broken or slow, why.
#[derive(Parser)]
#[command(name = "rdmakit", version, max_term_width = 110, after_help = AFTER_HELP)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

const AFTER_HELP: &str = "\
Examples:
  rdmakit explain slurm-4711.out    find the RDMA fault in a job's log
  rdmakit check node2 --ssh         test every rail to node2
  rdmakit check                     test this machine, with or without an adapter

Also ib_write_bw, ib_read_bw, ib_send_bw, ib_atomic_bw, the four ib_*_lat and ibv_rc_pingpong,
which take their originals' flags and talk to them; see `rdmakit ib_write_bw --help`.

Exit status: 0 works, 1 RDMA is broken or too slow, 2 bad usage, 3 could not test.";

#[derive(Subcommand)]
enum Command {
    Check(check::Check),
    Explain(explain::Explain),
    Ping(ping::Ping),
    Paths(paths::Paths),
    Bw(bw::Bw),
    Lat(lat::Lat),
    Tune(tune::Tune),
    Doctor(doctor::Doctor),
    Devices(devices::Devices),
    Top(top::Top),
    Watch(watch::Watch),
    Mesh(mesh::Mesh),
    Report(report::Report),
    Diff(diff::Diff),
    Serve(serve::Serve),
    Key(key::Key),
    Link(link::LinkCommand),
    Pipe(pipe::Pipe),
    Completions(completions::Completions),
    #[command(hide = true)]
    Man(man::Man),
}

/// Bad usage: the reason why a command cannot start. The exit status is 2.
struct Usage(String);

impl<E: std::error::Error> From<E> for Usage {
    fn from(error: E) -> Self {
        Self(error.to_string())
    }
}

pub fn run(arguments: Vec<OsString>) -> ExitCode {
    // `--json` is looked for before parsing, so that a script gets JSON even for wrong arguments.
    let json = arguments.iter().take_while(|word| *word != "--").any(|word| word == "--json");
    // A key is refused before parsing, since the parser's errors quote the arguments.
    if let Err(reason) = secret::refuse_key_in_arguments(&arguments) {
        return Usage(reason).report(json);
    }
    let matches = overview::with_commands_by_job(Arguments::command()).try_get_matches_from(arguments);
    let subcommand = matches.iter().flat_map(ArgMatches::subcommand).next();
    if let Some(Err(usage)) = subcommand.map(|(_, matches)| options::refuse_two_ports(matches)) {
        return usage.report(json);
    }
    let command = match matches.and_then(|matches| Arguments::from_arg_matches(&matches)) {
        Ok(arguments) => arguments.command,
        Err(error) if error.use_stderr() => {
            let text = error.render().to_string();
            let reason = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
            return refuse(
                &reason.split_whitespace().collect::<Vec<_>>().join(" "),
                &error.render().ansi().to_string(),
                json,
            );
        }
        Err(help) => {
            print(&help.render().ansi().to_string());
            return done();
        }
    };
    let outcome = match command {
        Command::Check(command) => command.run(),
        Command::Explain(command) => command.run(),
        Command::Ping(command) => command.run(),
        Command::Paths(command) => command.run(),
        Command::Bw(command) => command.run(),
        Command::Lat(command) => command.run(),
        Command::Tune(command) => command.run(),
        Command::Doctor(command) => command.run(),
        Command::Devices(command) => command.run(),
        Command::Top(command) => command.run(),
        Command::Watch(command) => command.run(),
        Command::Mesh(command) => command.run(),
        Command::Report(command) => command.run(),
        Command::Diff(command) => command.run(),
        Command::Serve(command) => command.run(),
        Command::Key(command) => command.run(),
        Command::Link(command) => command.run(),
        Command::Pipe(command) => command.run(),
        Command::Completions(command) => command.run(),
        Command::Man(command) => command.run(),
    };
    outcome.unwrap_or_else(|usage| usage.report(json))
}

impl Usage {
    fn report(self, json: bool) -> ExitCode {
        refuse(&self.0, &format!("error: {}\n", escape(&self.0)), json)
    }
}

/// Prints `message` for people and, with `json`, a document that has `reason` as its finding.
fn refuse(reason: &str, message: &str, json: bool) -> ExitCode {
    print_error(message);
    if !json {
        return ExitCode::from(Outcome::Usage as u8);
    }
    let mut report = Report::new("usage", Style { json, strict: false });
    report.add([BAD_USAGE.error(Side::Local, secret::hide_keys(reason)).fix("see `rdmakit help`")]);
    report.finish()
}
