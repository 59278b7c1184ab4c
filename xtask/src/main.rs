//! Development tasks, run as `cargo xtask TASK`.

mod adapter;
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
    /// Run a verbs program on the strict test adapter
    Adapter(adapter::Args),
    /// Run scenarios on two virtual machines with kernel Soft-RoCE
    Lab(lab::Args),
}

fn main() -> ExitCode {
    let task = Task::parse();
    let outcome = wait::catch_interrupts().and_then(|()| match task {
        Task::Adapter(args) => adapter::main(args),
        Task::Lab(args) => lab::main(args),
    });
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
