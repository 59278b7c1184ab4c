//! The screen of `top`. This file owns the terminal and the keys, `view.rs` holds what is shown, and
//! `draw.rs` lays it out.

mod draw;
mod view;

pub use view::{PortUsers, Update};

use crate::interrupt;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::crossterm::{cursor, execute, terminal};
use std::io;
use std::mem::ManuallyDrop;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::Builder;
use std::time::{Duration, Instant};
use view::View;

/// How soon a signal or a new size is noticed.
const TICK: Duration = Duration::from_millis(100);
/// How long a terminal that takes no output may delay the end.
const LAST_WAIT: Duration = Duration::from_secs(2);

/// Shows the `updates` until the user quits or a signal comes, and then restores the terminal. Keys are sent
/// through `sender`, to wake the same loop.
pub fn run(sender: Sender<Update>, updates: Receiver<Update>) -> io::Result<()> {
    interrupt::before_fatal_signal(restore)?;
    let (finished, outcome) = mpsc::channel();
    // The screen has a thread of its own, since a write to a terminal can block for ever.
    Builder::new().name("screen".into()).spawn(move || {
        let outcome = show(sender, &updates);
        restore();
        finished.send(outcome)
    })?;
    let mut not_stopping = Instant::now();
    while not_stopping.elapsed() < LAST_WAIT {
        match outcome.recv_timeout(TICK) {
            // A terminal that has hung up fails every write.
            Ok(outcome) => {
                return outcome.or_else(|error| if interrupt::requested() { Ok(()) } else { Err(error) });
            }
            Err(mpsc::RecvTimeoutError::Disconnected) => return Err(io::Error::other("the screen failed")),
            Err(_) if interrupt::requested() => {}
            Err(_) => not_stopping = Instant::now(),
        }
    }
    terminal::disable_raw_mode()
}

/// Failures are ignored: they mean that the terminal has gone.
fn restore() {
    let _ = terminal::disable_raw_mode();
    let _ = execute!(io::stdout(), terminal::LeaveAlternateScreen, cursor::Show);
}

fn show(sender: Sender<Update>, updates: &Receiver<Update>) -> io::Result<()> {
    // Dropping a `Terminal` panics if standard error has hung up, and `restore` does its work.
    let mut screen = ManuallyDrop::new(ratatui::try_init()?);
    Builder::new().name("keys".into()).spawn(move || {
        while let Ok(event) = event::read() {
            match event {
                Event::Key(key) if quits(key) => break,
                Event::Key(key) => drop(sender.send(Update::Key(key.code))),
                _ => {}
            }
        }
        interrupt::request();
        drop(sender.send(Update::Key(KeyCode::Null)));
    })?;
    let (mut view, mut drawn_size) = (View::default(), None);
    while !interrupt::requested() {
        let first = updates.recv_timeout(TICK).ok();
        let size = Some(screen.size()?);
        if first.is_some() || size != drawn_size {
            first.into_iter().chain(updates.try_iter().take(1024)).for_each(|update| view.apply(update));
            screen.draw(|frame| draw::all(frame, &mut view))?;
            drawn_size = size;
        }
    }
    Ok(())
}

fn quits(key: KeyEvent) -> bool {
    match key.code {
        KeyCode::Char('c' | 'd') => key.modifiers.contains(KeyModifiers::CONTROL),
        code => matches!(code, KeyCode::Char('q' | 'Q')),
    }
}
