//! Puts a time limit on calls that may never return, such as a query to an adapter with stuck firmware.

use std::sync::mpsc;
use std::time::{Duration, Instant};

/// A healthy adapter answers in milliseconds. Stuck firmware holds a reader for a minute or for ever.
pub(super) const DEVICE_TIMEOUT: Duration = Duration::from_secs(5);

pub fn run_one<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static, timeout: Duration) -> Option<T> {
    run_all(vec![job], timeout).pop().flatten()
}

/// Runs each job on a thread of its own. A job that outlasts `timeout` gives `None`, and is left running.
pub(super) fn run_all<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
    jobs: Vec<F>,
    timeout: Duration,
) -> Vec<Option<T>> {
    let deadline = Instant::now() + timeout;
    let start = |job: F| {
        let (sender, receiver) = mpsc::channel();
        let slot = std::sync::Arc::new(parking_lot::Mutex::new(Some(job)));
        let run = move || {
            let job = slot.lock().take();
            let _ = job.map(|job| sender.send(job()));
        };
        // If no thread can start, the job runs here: a late answer is better than blaming the device.
        if std::thread::Builder::new().spawn(run.clone()).is_err() {
            run();
        }
        receiver
    };
    let answers: Vec<_> = jobs.into_iter().map(start).collect();
    answers
        .iter()
        .map(|answer| answer.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_never_returns_is_left_behind() {
        let (_held, never) = mpsc::channel::<()>();
        assert_eq!(run_one(move || never.recv().is_ok(), Duration::from_millis(10)), None);
        assert_eq!(run_all((1..3).map(|n| move || n).collect(), Duration::from_secs(60)), [Some(1), Some(2)]);
    }
}
