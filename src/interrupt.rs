//! Signal handling. Ctrl-C, SIGTERM and SIGHUP ask for an orderly stop, which long loops poll for with
//! [`requested`]. A second Ctrl-C ends the process at once.

use signal_hook::consts::signal::*;
use signal_hook::{SigId, low_level};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};

static REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
/// The action that ends the process on a second Ctrl-C.
static SECOND_CTRL_C: OnceLock<SigId> = OnceLock::new();

/// Sets the handlers. If one cannot be set, its signal keeps the default action, which ends the process.
pub fn install() {
    let seen_ctrl_c = Arc::new(AtomicBool::new(false));
    let _ = signal_hook::flag::register_conditional_default(SIGINT, Arc::clone(&seen_ctrl_c))
        .map(|id| SECOND_CTRL_C.set(id));
    let _ = signal_hook::flag::register(SIGINT, seen_ctrl_c);
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        // Under nohup a hang-up must stay ignored.
        if signal != SIGHUP || !is_ignored(signal) {
            let _ = signal_hook::flag::register(signal, Arc::clone(&REQUESTED));
        }
    }
}

/// Runs `undo` before a second Ctrl-C or another fatal signal ends the process. `undo` gets a thread of its
/// own, so it may do what a signal handler may not, and runs even if the other threads are stuck.
pub fn before_fatal_signal(undo: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let fatal = [SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGVTALRM, SIGPROF, SIGXCPU, SIGXFSZ];
    let not_ignored = fatal.into_iter().filter(|&signal| !is_ignored(signal));
    let mut signals = signal_hook::iterator::Signals::new(not_ignored.chain([SIGINT]))?;
    let mut seen_ctrl_c = requested();
    std::thread::Builder::new().spawn(move || {
        let last =
            signals.forever().find(|&signal| signal != SIGINT || std::mem::replace(&mut seen_ctrl_c, true));
        undo();
        let _ = last.map(low_level::emulate_default_handler);
    })?;
    let _ = SECOND_CTRL_C.get().map(|&id| low_level::unregister(id));
    Ok(())
}

fn is_ignored(signal: i32) -> bool {
    crate::host::process::status_mask("SigIgn").is_none_or(|mask| mask >> (signal - 1) & 1 == 1)
}

/// Asks for an orderly stop, as Ctrl-C does.
pub fn request() {
    REQUESTED.store(true, Ordering::Relaxed);
}

pub fn requested() -> bool {
    REQUESTED.load(Ordering::Relaxed)
}
