//! Starts rdmakit on the real libibverbs and mlx5 provider, over the simulated ConnectX of `simulator.c`.

use super::host;
pub use super::host::Link;
use crate::harness::{rdmakit, run, skip};
use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;
use tempfile::TempDir;

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/connectx/simulator.c");
const LIBRARY: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/simulated-connectx.so");
const HEADER: &str = "/usr/include/infiniband/mlx5dv.h";
const PROVIDER: &str = "/etc/libibverbs.d/mlx5.driver";

/// Compiles the simulator, once for all tests. Returns false if this machine lacks what that takes.
fn build() -> bool {
    static BUILT: OnceLock<bool> = OnceLock::new();
    *BUILT.get_or_init(|| {
        let has_files = [HEADER, PROVIDER].iter().all(|file| Path::new(file).exists());
        if !has_files || Command::new("cc").arg("--version").output().is_err() {
            return false;
        }
        // Renamed into place, since another run of the tests may have the library loaded.
        let fresh = format!("{LIBRARY}.{}", std::process::id());
        let compiled = run(&mut host::compile(SOURCE, Path::new(&fresh)));
        assert_eq!(compiled.status, Some(0), "{}", compiled.stderr);
        fs::rename(fresh, LIBRARY).unwrap();
        true
    })
}

/// A network of simulated hosts, which no other test can reach.
pub struct Fabric {
    folder: TempDir,
    link: Link,
}

impl Fabric {
    /// `None`, after saying so, where the simulator cannot run.
    pub fn new(link: Link) -> Option<Self> {
        if !build() {
            skip(&format!("the simulated ConnectX needs cc, {HEADER} and {PROVIDER}"));
            return None;
        }
        Some(Self { folder: tempfile::tempdir().unwrap(), link })
    }

    /// rdmakit on host number `host`, which has `rails` devices.
    pub fn on(&self, host: u8, rails: u8, words: &str) -> Command {
        let mut command = rdmakit(words);
        host::place(&mut command, Path::new(LIBRARY), (self.folder.path(), self.link), host, rails);
        command
    }
}
