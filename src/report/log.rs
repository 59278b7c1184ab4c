//! A server's log on standard error, written by a thread so that a reader who stalls holds up no client.

use super::{escape, print_error};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

const MOST_WAITING: usize = 1024;
const LAST_WORDS: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Counts {
    waiting: AtomicU64,
    dropped: AtomicU64,
}

#[derive(Clone)]
pub struct Log(SyncSender<String>, Arc<Counts>);

impl Log {
    pub fn start() -> std::io::Result<Self> {
        let (sender, lines) = mpsc::sync_channel::<String>(MOST_WAITING);
        let log = Self(sender, Arc::default());
        let counts = Arc::clone(&log.1);
        std::thread::Builder::new().name("log".into()).spawn(move || {
            for line in lines {
                print_error(&line);
                if let dropped @ 1.. = counts.dropped.swap(0, Ordering::Relaxed) {
                    print_error(&format!("{dropped} lines were left out while the log was not read\n"));
                }
                counts.waiting.fetch_sub(1, Ordering::Relaxed);
            }
        })?;
        Ok(log)
    }

    pub fn line(&self, line: &str) {
        self.1.waiting.fetch_add(1, Ordering::Relaxed);
        if self.0.try_send(escape(line) + "\n").is_err() {
            self.1.waiting.fetch_sub(1, Ordering::Relaxed);
            self.1.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Gives the lines that wait a moment to leave.
    pub fn flush(&self) {
        let deadline = Instant::now() + LAST_WORDS;
        while self.1.waiting.load(Ordering::Relaxed) > 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
