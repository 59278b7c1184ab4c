//! Ctrl-C and `kill`: the first asks for an orderly stop, and a second ends the process at once.

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

static REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// If a handler cannot be set, the signal keeps its default action, which ends the process.
pub fn install() {
    let again = Arc::new(AtomicBool::new(false));
    let _ = signal_hook::flag::register_conditional_default(SIGINT, Arc::clone(&again));
    let _ = signal_hook::flag::register(SIGINT, again);
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        // Under nohup a hang-up must stay ignored.
        if signal != SIGHUP || !is_ignored(signal) {
            let _ = signal_hook::flag::register(signal, Arc::clone(&REQUESTED));
        }
    }
}

fn is_ignored(signal: i32) -> bool {
    crate::host::process::status_mask("SigIgn").is_none_or(|mask| mask >> (signal - 1) & 1 == 1)
}

pub fn request() {
    REQUESTED.store(true, Ordering::Relaxed);
}

pub fn requested() -> bool {
    REQUESTED.load(Ordering::Relaxed)
}
