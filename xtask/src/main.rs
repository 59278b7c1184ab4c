//! Development tasks, run as `cargo xtask TASK`.

mod adapter;
mod bench;
mod bench_watch;
mod cargo;
mod dist;
mod filter;
mod lab;
mod mesh;
mod tool;
mod udp_limit;
mod wait;

use std::process::ExitCode;

use clap::Parser;

/// Development tasks of rdmakit
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run a verbs program on the strict test adapter
    Adapter(adapter::Args),
    /// Measure rdmakit beside its peers, and print a Markdown table
    Bench(bench::Args),
    /// Measure what `rdmakit watch` costs, and whether that stays flat
    BenchWatch(bench_watch::Args),
    /// Make a tarball and a Debian package
    Dist(dist::Args),
    /// Run scenarios on two virtual machines with kernel Soft-RoCE
    Lab(lab::Args),
    /// Measure bare UDP between two processes on loopback, the most that soft could reach
    UdpLimit(udp_limit::Args),
    /// Run `rdmakit mesh` under Slurm, Open MPI and sshd, on hosts made of network namespaces
    Mesh(mesh::Args),
}

fn main() -> ExitCode {
    let task = Task::parse();
    let outcome = wait::catch_interrupts().and_then(|()| match task {
        Task::Adapter(args) => adapter::main(args),
        Task::Bench(args) => bench::main(args),
        Task::BenchWatch(args) => bench_watch::main(args),
        Task::Dist(args) => dist::main(args),
        Task::Lab(args) => lab::main(args),
        Task::UdpLimit(args) => udp_limit::main(args),
        Task::Mesh(args) => mesh::main(args),
    });
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
