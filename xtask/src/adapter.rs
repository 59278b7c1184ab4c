//! `cargo xtask adapter`: runs a verbs program on the test adapter, a simulated RDMA device.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

use crate::cargo;

#[derive(clap::Args)]
pub struct Args {
    /// connectx-roce, connectx-ib, minimal, efa or no-data
    profile: String,
    /// Overrides such as host=2 or delivers=70; docs/test-adapter.md lists them
    #[arg(value_name = "KEY=VALUE")]
    settings: Vec<String>,
    /// The verbs program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Replaces this process with the command, so that exit status and signals pass straight through.
pub fn main(args: Args) -> Result<ExitCode> {
    let launcher = cargo::build_test_adapter()?;
    let error =
        Command::new(&launcher).arg(args.profile).args(args.settings).arg("--").args(args.command).exec();
    Err(error).with_context(|| format!("running {}", launcher.display()))
}
