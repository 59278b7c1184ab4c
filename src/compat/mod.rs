//! perftest's commands and `ibv_rc_pingpong`: their flags, handshakes and tables, over `bench`.
//!
//! Standard output is theirs, byte for byte. Whatever we have to add goes to standard error. See
//! `docs/compatibility.md`.

mod cm;
mod control;
mod failure;
mod getopt;
mod opened_port;
mod perftest;
mod pingpong;
mod run_monitor;

use crate::report;
use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

/// Where both originals listen.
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
    let mut trail = failure::FailureContext::default();
    let outcome = match perftest::COMMANDS.iter().find(|command| command.name == name) {
        _ if key_check.is_err() => key_check,
        Some(command) => perftest::run(command, &words[at + 1..], &mut trail),
        None => pingpong::run(&words[at + 1..], &mut trail),
    };
    // A failure may follow from output that could not be written, which this names.
    let written = report::done() == ExitCode::SUCCESS;
    Some(match outcome {
        Ok(()) if written => ExitCode::SUCCESS,
        Ok(()) => ExitCode::FAILURE,
        Err(failure) => failure.report(&trail),
    })
}

/// Whether the command that `words` start with takes the rest, if it is one of these.
#[cfg(test)]
pub fn parse(words: &[OsString]) -> Option<Result<(), String>> {
    let outcome = match perftest::COMMANDS.iter().find(|command| words[0] == command.name) {
        Some(command) => perftest::parse(command, &words[1..]),
        None if words[0] == pingpong::NAME => pingpong::parse(&words[1..]),
        None => return None,
    };
    Some(outcome.map_err(|failure| format!("{failure:?}")))
}

/// One line of our own.
fn remark(text: &str) {
    report::print_error(&format!("rdmakit: {}\n", report::escape(text)));
}
