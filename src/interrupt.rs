//! Ctrl-C and `kill`: the first asks for an orderly stop, and a second ends the process at once.

use signal_hook::consts::signal::*;
use signal_hook::{SigId, low_level};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};

static REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
/// The action that ends the process on a second Ctrl-C.
static AT_ONCE: OnceLock<SigId> = OnceLock::new();

/// If a handler cannot be set, the signal keeps its default action, which ends the process.
pub fn install() {
    let again = Arc::new(AtomicBool::new(false));
    let _ =
        signal_hook::flag::register_conditional_default(SIGINT, Arc::clone(&again)).map(|id| AT_ONCE.set(id));
    let _ = signal_hook::flag::register(SIGINT, again);
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        // Under nohup a hang-up must stay ignored.
        if signal != SIGHUP || !is_ignored(signal) {
            let _ = signal_hook::flag::register(signal, Arc::clone(&REQUESTED));
        }
    }
}

/// Has `undo` run before a second Ctrl-C, or another signal whose default is to end the process, does so.
/// It runs on a thread of its own, so it is free of a handler's limits and of whatever is stuck.
pub fn before_dying(undo: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let fatal = [SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGVTALRM, SIGPROF, SIGXCPU, SIGXFSZ];
    let heeded = fatal.into_iter().filter(|&signal| !is_ignored(signal));
    let mut signals = signal_hook::iterator::Signals::new(heeded.chain([SIGINT]))?;
    let mut again = requested();
    std::thread::Builder::new().spawn(move || {
        let last = signals.forever().find(|&signal| signal != SIGINT || std::mem::replace(&mut again, true));
        undo();
        let _ = last.map(low_level::emulate_default_handler);
    })?;
    let _ = AT_ONCE.get().map(|&id| low_level::unregister(id));
    Ok(())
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
