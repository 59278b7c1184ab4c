//! A server's log on standard error, written by a thread so that a reader who stalls holds up no client.

use super::{escape, print_error};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

const MAX_WAITING_LINES: usize = 1024;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Counts {
    waiting: AtomicU64,
    dropped: AtomicU64,
}

#[derive(Clone)]
pub struct Log {
    sender: SyncSender<String>,
    counts: Arc<Counts>,
}

impl Log {
    pub fn start() -> std::io::Result<Self> {
        let (sender, lines) = mpsc::sync_channel::<String>(MAX_WAITING_LINES);
        let counts = Arc::<Counts>::default();
        let log = Self { sender, counts: Arc::clone(&counts) };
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

    /// Queues a line, or drops and counts it if the queue is full.
    pub fn line(&self, line: &str) {
        self.counts.waiting.fetch_add(1, Ordering::Relaxed);
        if self.sender.try_send(escape(line) + "\n").is_err() {
            self.counts.waiting.fetch_sub(1, Ordering::Relaxed);
            self.counts.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Waits briefly for the queued lines to be written.
    pub fn flush(&self) {
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        while self.counts.waiting.load(Ordering::Relaxed) > 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
