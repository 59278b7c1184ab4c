//! Shows on standard error which step `mesh` has reached.

use super::progress::ERASE_LINE;
use super::{escape, print_error};
use std::cell::{Cell, RefCell};
use std::io::IsTerminal;
use std::time::{Duration, Instant};

/// The least time between two lines, where standard error is not a terminal.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// In a terminal this is one line that changes, and is erased when dropped. Elsewhere it prints now and then.
pub struct StatusLine {
    terminal: bool,
    shown: Cell<Instant>,
    step: RefCell<String>,
    /// Whether the terminal shows `step` now.
    is_visible: Cell<bool>,
}

impl Default for StatusLine {
    fn default() -> Self {
        let (step, is_visible) = Default::default();
        Self { terminal: std::io::stderr().is_terminal(), shown: Cell::new(Instant::now()), step, is_visible }
    }
}

impl StatusLine {
    pub fn show(&self, step: &str) {
        if self.step.replace(escape(step)) != *self.step.borrow() {
            self.is_visible.set(false);
        }
        self.repeat();
    }

    /// Shows the latest step again, if it has been erased or a log's next line is due.
    pub fn repeat(&self) {
        let step = self.step.borrow();
        if self.terminal && !self.is_visible.replace(true) {
            print_error(&format!("{ERASE_LINE}{step:.78}"));
        } else if !self.terminal && self.shown.get().elapsed() > LOG_INTERVAL {
            self.shown.set(Instant::now());
            print_error(&format!("{step}\n"));
        }
    }

    /// Makes room in a terminal for other output.
    pub fn erase(&self) {
        if self.is_visible.replace(false) {
            print_error(ERASE_LINE);
        }
    }

    /// Prints a line that stays.
    pub fn announce(&self, text: &str) {
        self.erase();
        print_error(&format!("{}\n", escape(text)));
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.erase();
    }
}
