//! Standard output behind a thread, so that a reader who stalls cannot keep the program from stopping.

use crate::interrupt;
use crate::report::print;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

const MOST_WAITING: usize = 64;
/// How long the reader has to take the last lines, once the program is asked to stop.
const LAST_WAIT: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(10);

pub(super) struct Queue {
    sender: Sender<String>,
    waiting: Arc<AtomicUsize>,
}

impl Queue {
    pub(super) fn start() -> std::io::Result<Self> {
        let (sender, texts) = mpsc::channel::<String>();
        let waiting = Arc::<AtomicUsize>::default();
        let queue = Self { sender, waiting: Arc::clone(&waiting) };
        std::thread::Builder::new().name("output".into()).spawn(move || {
            for text in texts {
                print(&text);
                waiting.fetch_sub(1, Ordering::Release);
            }
        })?;
        Ok(queue)
    }

    pub(super) fn is_full(&self) -> bool {
        self.waiting.load(Ordering::Acquire) >= MOST_WAITING
    }

    /// Waits for room, unless the program is asked to stop.
    pub(super) fn print(&self, text: String) {
        while self.is_full() && !interrupt::requested() {
            std::thread::sleep(TICK);
        }
        self.waiting.fetch_add(1, Ordering::Release);
        let _ = self.sender.send(text);
    }

    pub(super) fn flush(&self) {
        let mut not_stopping = Instant::now();
        while self.waiting.load(Ordering::Acquire) > 0 && not_stopping.elapsed() < LAST_WAIT {
            if !interrupt::requested() {
                not_stopping = Instant::now();
            }
            std::thread::sleep(TICK);
        }
    }
}
