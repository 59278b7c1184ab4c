//! Development tasks, run as `cargo xtask TASK`.

mod cargo;
mod lab;
mod tool;
mod wait;

use std::process::ExitCode;

use clap::Parser;

/// Development tasks of rdmakit
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run scenarios on two virtual machines with kernel Soft-RoCE
    Lab(lab::Args),
}

fn main() -> ExitCode {
    let Task::Lab(args) = Task::parse();
    wait::catch_interrupts().and_then(|()| lab::main(args)).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
