//! Calls that may never return.

use std::sync::mpsc;
use std::time::{Duration, Instant};

/// A healthy adapter answers in milliseconds. Stuck firmware holds a reader for a minute or for ever.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);

/// Runs the jobs side by side, and gives `None` for each that outlasts `patience`. Such a one is left behind.
pub(super) fn gather<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
    jobs: Vec<F>,
    patience: Duration,
) -> Vec<Option<T>> {
    let deadline = Instant::now() + patience;
    let start = |job: F| {
        let (give, take) = mpsc::channel();
        let slot = std::sync::Arc::new(parking_lot::Mutex::new(Some(job)));
        let run = move || {
            let job = slot.lock().take();
            let _ = job.map(|job| give.send(job()));
        };
        // At the limit on threads, a late answer is better than blaming the device.
        if std::thread::Builder::new().spawn(run.clone()).is_err() {
            run();
        }
        take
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
        assert_eq!(gather(vec![move || never.recv().is_ok()], Duration::from_millis(10)), [None]);
        assert_eq!(gather((1..3).map(|n| move || n).collect(), Duration::from_secs(60)), [Some(1), Some(2)]);
    }
}
