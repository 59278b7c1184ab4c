//! rdmakit: does RDMA work between these hosts, how fast is it, and if it is broken or slow, why?
//!
//! Data moves one way: arguments, plan, measurements and evidence, findings, report. See
//! `docs/architecture.md`.

mod bench;
mod cli;
mod compat;
mod diagnose;
mod explain;
mod fleet;
#[cfg(test)]
mod fuzz;
mod host;
mod interrupt;
mod job;
mod median;
mod model;
mod monitor;
mod name;
mod path;
mod peer;
mod random;
mod report;
mod tune;
mod units;

fn main() -> std::process::ExitCode {
    // SAFETY: the program has started no other thread yet.
    #[allow(unsafe_code)]
    unsafe {
        bench::install_scatter_switch()
    };
    interrupt::install();
    let words: Vec<_> = std::env::args_os().collect();
    compat::run(&words).unwrap_or_else(|| cli::run(words))
}
