//! Switches mlx5's scatter to CQE off while a run has memory that the processor cannot reach.
//!
//! With it on, the provider copies a short message to its buffer with the processor. The provider reads an
//! environment variable as it makes each queue pair. Setting a variable is unsound once threads run, and
//! setting this one for good would slow small messages in host memory. So the environment gets a string of
//! ours at the start, and only its last character changes.

#![allow(unsafe_code)]

use parking_lot::Mutex;
use std::sync::atomic::{AtomicU8, Ordering};

const NAME: &str = "MLX5_SCATTER_TO_CQE";
const VALUE_AT: usize = NAME.len() + 1;

/// `NAME=1`, as a C string.
static ENTRY: [AtomicU8; VALUE_AT + 2] = {
    let mut entry = [const { AtomicU8::new(0) }; VALUE_AT + 2];
    let mut at = 0;
    while at < NAME.len() {
        entry[at] = AtomicU8::new(NAME.as_bytes()[at]);
        at += 1;
    }
    entry[at] = AtomicU8::new(b'=');
    entry[VALUE_AT] = AtomicU8::new(b'1');
    entry
};
static HOLDERS: Mutex<usize> = Mutex::new(0);

/// Puts the switch into the environment, unless the user has turned scatter to CQE off for good.
///
/// # Safety
/// No other thread has started.
pub unsafe fn install_scatter_switch() {
    if std::env::var_os(NAME).is_none_or(|value| value != "0") {
        // SAFETY: the string is terminated and static, and no other thread can be reading the environment.
        unsafe { libc::putenv(ENTRY.as_ptr().cast_mut().cast()) };
    }
}

/// Queue pairs that are made while one of these lives do not scatter to their completions. The verbs library
/// reads the variable too, and refuses such memory on any other queue pair.
pub(in crate::bench) struct ScatterOff(());

impl ScatterOff {
    pub(in crate::bench) fn hold() -> Self {
        let mut holders = HOLDERS.lock();
        *holders += 1;
        ENTRY[VALUE_AT].store(b'0', Ordering::SeqCst);
        Self(())
    }
}

impl Drop for ScatterOff {
    fn drop(&mut self) {
        let mut holders = HOLDERS.lock();
        *holders -= 1;
        if *holders == 0 {
            ENTRY[VALUE_AT].store(b'1', Ordering::SeqCst);
        }
    }
}
