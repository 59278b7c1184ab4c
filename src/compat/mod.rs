//! Stand-ins for perftest's commands and `ibv_rc_pingpong`, with their flags, handshakes and tables. The
//! measuring is `bench`'s.
//!
//! Standard output matches the originals' byte for byte, so any note of rdmakit's own goes to standard error.
//! See `docs/compatibility.md`.

mod cm;
mod control;
mod failure;
mod getopt;
mod opened_port;
mod original;
mod perftest;
mod pingpong;
mod run_monitor;

use crate::report;
use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

/// The port that perftest and `ibv_rc_pingpong` listen on.
const DEFAULT_PORT: u16 = 18_515;

pub fn names() -> impl Iterator<Item = &'static str> {
    perftest::COMMANDS.iter().map(|command| command.name).chain([pingpong::NAME])
}

/// Runs the command that the program's own name or its first argument names, if either does.
pub fn run(words: &[OsString]) -> Option<ExitCode> {
    let own_name = words.first().and_then(|word| Path::new(word).file_name());
    let candidates = [own_name, words.get(1).map(OsString::as_os_str)];
    let (at, name) = (0..)
        .zip(candidates)
        .find_map(|(at, word)| Some((at, names().find(|name| word == Some(name.as_ref()))?)))?;
    let key_check = crate::model::secret::refuse_key_in_arguments(words).map_err(failure::Failure::Usage);
    let mut context = failure::FailureContext { command: name, ..Default::default() };
    let outcome = match perftest::COMMANDS.iter().find(|command| command.name == name) {
        _ if key_check.is_err() => key_check,
        Some(command) => perftest::run(command, &words[at + 1..], &mut context),
        None => pingpong::run(&words[at + 1..], &mut context),
    };
    // This reports output that could not be written, which may be why the command failed.
    let written = report::done() == ExitCode::SUCCESS;
    Some(match outcome {
        Ok(()) if written => ExitCode::SUCCESS,
        Ok(()) => ExitCode::FAILURE,
        Err(failure) => failure.report(&context),
    })
}

/// Parses a command line without running it. `None` if it names no command of this module.
#[cfg(test)]
pub fn parse(words: &[OsString]) -> Option<Result<(), String>> {
    let outcome = match perftest::COMMANDS.iter().find(|command| words[0] == command.name) {
        Some(command) => perftest::parse(command, &words[1..]),
        None if words[0] == pingpong::NAME => pingpong::parse(&words[1..]),
        None => return None,
    };
    Some(outcome.map_err(|failure| format!("{failure:?}")))
}

/// Prints a line of rdmakit's own on standard error.
fn print_note(text: &str) {
    report::print_error(&format!("rdmakit: {}\n", report::escape(text)));
}
