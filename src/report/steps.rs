//! What a long run is doing, on standard error.

use super::progress::ERASE_LINE;
use super::{escape, print_error};
use std::cell::Cell;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

const IN_A_LOG: Duration = Duration::from_secs(10);

/// One line that changes in a terminal and is gone afterwards, and elsewhere a line now and then.
pub struct Steps {
    terminal: bool,
    shown: Cell<Instant>,
}

impl Default for Steps {
    fn default() -> Self {
        Self { terminal: std::io::stderr().is_terminal(), shown: Cell::new(Instant::now()) }
    }
}

impl Steps {
    pub fn show(&self, step: &str) {
        if self.terminal {
            print_error(&format!("{ERASE_LINE}{:.78}", escape(step)));
        } else if self.shown.get().elapsed() > IN_A_LOG {
            self.shown.set(Instant::now());
            print_error(&format!("{}\n", escape(step)));
        }
    }
}

impl Drop for Steps {
    fn drop(&mut self) {
        if self.terminal {
            print_error(ERASE_LINE);
        }
    }
}
