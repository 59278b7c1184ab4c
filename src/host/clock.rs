//! The machine's clocks: which source the kernel keeps time by, and how fast the cycle counter runs.

use super::tree::Node;
use crate::name::Name;
use std::time::{Duration, Instant};

/// The rate of the processor's cycle counter in MHz, timed against the kernel's clock.
pub fn cycle_counter_mhz() -> Option<f64> {
    // Of several tries, the one with the least time between its clock readings was disturbed the least.
    let read = || {
        let once = |_| Some((Instant::now(), cycles()?, Instant::now()));
        (0..16).filter_map(once).min_by_key(|(before, _, after)| *after - *before)
    };
    let (start, first, _) = read()?;
    std::thread::sleep(Duration::from_millis(20));
    let (end, last, _) = read()?;
    Some(last.checked_sub(first)? as f64 / (end - start).as_secs_f64() / 1e6)
}

#[allow(unsafe_code, unreachable_code)]
fn cycles() -> Option<u64> {
    // SAFETY: the instruction only reads a register, which Linux lets every process read.
    #[cfg(target_arch = "x86_64")]
    return Some(unsafe { std::arch::x86_64::_rdtsc() });
    #[cfg(target_arch = "aarch64")]
    {
        let count;
        // SAFETY: as above.
        unsafe { std::arch::asm!("mrs {}, cntvct_el0", out(reg) count, options(nomem, nostack)) };
        return Some(count);
    }
    None
}

/// The kernel's clock source, such as `tsc` or `hpet`.
pub fn source(root: &Node) -> Option<Name> {
    let text = root.at("sys/devices/system/clocksource/clocksource0/current_clocksource").text()?;
    text.split_whitespace().next().map(Name::new)
}
