//! Runs a command on the test adapter. `cargo xtask adapter` builds and calls this.

use rdmakit_test_adapter::Adapter;
use std::convert::Infallible;
use std::error::Error;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

const USAGE: &str = "usage: cargo xtask adapter PROFILE [KEY=VALUE]... -- COMMAND...";

fn run() -> Result<Infallible, Box<dyn Error>> {
    let mut args = std::env::args_os().skip(1);
    let words: Vec<_> = args.by_ref().take_while(|arg| arg != "--").collect();
    let program = args.next().ok_or(USAGE)?;
    let adapter = Adapter::parse(&words.join(" ".as_ref()).to_string_lossy())?;
    let error = Command::new(&program).args(args).envs(adapter.env()?).exec();
    Err(format!("cannot run {}: {error}", program.display()).into())
}

fn main() -> ExitCode {
    let Err(error) = run();
    eprintln!("error: {error}");
    ExitCode::from(2)
}
