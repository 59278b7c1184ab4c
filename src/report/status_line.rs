//! Shows on standard error which step `mesh` has reached.

use super::progress::ERASE_LINE;
use super::{escape, print_error};
use std::cell::Cell;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

/// The least time between two lines, where standard error is not a terminal.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// In a terminal this is one line that changes, and is erased when dropped. Elsewhere it prints now and then.
pub struct StatusLine {
    terminal: bool,
    shown: Cell<Instant>,
}

impl Default for StatusLine {
    fn default() -> Self {
        Self { terminal: std::io::stderr().is_terminal(), shown: Cell::new(Instant::now()) }
    }
}

impl StatusLine {
    pub fn show(&self, step: &str) {
        if self.terminal {
            print_error(&format!("{ERASE_LINE}{:.78}", escape(step)));
        } else if self.shown.get().elapsed() > LOG_INTERVAL {
            self.shown.set(Instant::now());
            print_error(&format!("{}\n", escape(step)));
        }
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        if self.terminal {
            print_error(ERASE_LINE);
        }
    }
}
