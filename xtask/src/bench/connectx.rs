//! Runs benchmarks on the real libibverbs and mlx5 provider, over the tests' simulated ConnectX.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use crate::tool::Tool;

#[allow(dead_code)] // The tests use more of it.
#[path = "../../../tests/cli/connectx/host.rs"]
mod host;

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/cli/connectx/simulator.c");

/// Which requests the simulated adapter reads. Each that it reads costs the program a cache miss later.
#[derive(Clone, Copy, PartialEq)]
pub enum Reads {
    All,
    Signalled,
}

/// A folder with the compiled simulator and its fabric.
pub struct Connectx(TempDir);

impl Connectx {
    pub fn build() -> Result<Self> {
        let connectx = Self(tempfile::tempdir()?);
        host::compile(SOURCE, &connectx.library()).quick()?;
        Ok(connectx)
    }

    fn library(&self) -> PathBuf {
        self.0.path().join("simulator.so")
    }

    /// `program` on host number `host`, whose adapter completes requests without moving their data.
    pub fn command(&self, host: u8, reads: Reads, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        host::place(&mut command, &self.library(), (self.0.path(), host::Link::Roce), host, 1);
        command.env("SIM_NO_DATA", "1").env("SIM_SKIM", if reads == Reads::Signalled { "1" } else { "0" });
        command
    }
}
