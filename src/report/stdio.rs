//! Printing to standard output and standard error, either of which may be closed or full, and escaping the
//! outside text that is printed.

use crate::model::Outcome;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;
use std::sync::OnceLock;

/// The first error in writing to standard output.
static FAILURE: OnceLock<io::Error> = OnceLock::new();

/// Prints to standard output, without colours unless it is a terminal. A failure stops the running test,
/// since nobody will read the rest.
pub fn print(text: &str) {
    let mut out = anstream::stdout().lock();
    note_failure(out.write_all(text.as_bytes()).and_then(|()| out.flush()));
}

/// As [`print`], for a document without colours that `write` makes piece by piece.
pub(super) fn print_with(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) {
    let mut out = io::BufWriter::with_capacity(1 << 16, io::stdout().lock());
    note_failure(write(&mut out).and_then(|()| out.flush()));
}

fn note_failure(written: io::Result<()>) {
    if let Err(error) = written {
        FAILURE.get_or_init(|| error);
        crate::interrupt::request();
    }
}

/// Prints to standard error. A failure is ignored, since there is nowhere left to report it.
pub fn print_error(text: &str) {
    let _ = anstream::stderr().lock().write_all(text.as_bytes());
}

/// The exit status. Output that could not be written is a failure, unless its reader left, as `head` does.
pub(super) fn exit_code(outcome: Option<Outcome>) -> ExitCode {
    let lost = FAILURE.get().filter(|error| error.kind() != ErrorKind::BrokenPipe);
    lost.inspect(|error| print_error(&format!("error: cannot write to standard output: {error}\n")));
    outcome
        .or(lost.map(|_| Outcome::Untested))
        .map_or(ExitCode::SUCCESS, |outcome| ExitCode::from(outcome as u8))
}

/// Makes text from a peer, a file or the user safe to show: no control sequence, line break, change of
/// writing direction or key survives.
pub fn escape(text: &str) -> String {
    let (text, mut safe) = (crate::model::secret::hide_keys(text), String::new());
    let mut chars = text.chars();
    for c in chars.by_ref().take(2000) {
        if c.is_control()
            || matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    match chars.count() {
        0 => safe,
        rest => format!("{safe}... ({rest} more characters)"),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_peer_cannot_draw_on_the_terminal_or_forge_a_line() {
        assert_eq!(super::escape("é\u{1b}[2J\nPASS\u{202e}"), r"é\u{1b}[2J\nPASS\u{202e}");
    }

    #[test]
    fn a_cut_shows() {
        assert!(super::escape(&"x".repeat(2000)).ends_with('x'));
        assert!(super::escape(&"x".repeat(2005)).ends_with("x... (5 more characters)"));
    }
}
