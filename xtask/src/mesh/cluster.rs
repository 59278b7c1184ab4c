//! Starts a test cluster of network namespaces with Slurm and sshd (`cluster.sh`), and runs commands on it.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::tool::Tool;
use crate::wait::Timeout;

pub const HOSTS: u32 = 8;
/// Each link's Mb/s: far below what two shared cores carry, so that links and not CPUs set every figure.
pub const MEGABITS: u32 = 40;
/// Where a scenario's reports go.
pub const OUT: &str = "/run/mesh/out";
const TIMEOUT: Timeout = Timeout::new(Duration::from_secs(480));

/// A `tc` discipline for this rate. Its queue holds more than is ever in flight, so it drops nothing.
pub fn shape(megabits: u32) -> String {
    format!("tbf rate {megabits}mbit burst 16kb limit 4mb")
}

pub struct Cluster {
    key: String,
}

/// A command in progress. Its process group is killed on drop.
pub struct Job(Child);

fn bash(script: &str) -> Command {
    let mut command = Command::new("/bin/bash");
    command.args(["-ec", script, "mesh"]).current_dir("/").env_clear().envs([
        ("PATH", "/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin"),
        ("HOME", "/root"),
        ("SLURM_CONF", "/run/mesh/slurm.conf"),
    ]);
    command
}

impl Cluster {
    /// `script` is `cluster.sh`, or `large.sh` for many hosts with no daemons.
    pub fn start(program: &Path, script: &str, hosts: u32) -> Result<Self> {
        ensure!(std::process::id() == 1, "--inside is for the task's own namespaces");
        let script = crate::cargo::workspace().join("xtask/src/mesh").join(script);
        bash(r#"exec bash "$@""#)
            .arg(script)
            .arg(program)
            .args([hosts.to_string(), shape(MEGABITS)])
            .slow()?;
        Ok(Self { key: bash("rdmakit key").quick()?.trim().into() })
    }

    /// Runs a script on the head node, where `on HOST COMMAND` reaches the other hosts.
    pub fn run(&self, script: &str) -> Result<String> {
        bash(script).quick()
    }

    /// Starts a script on the head node, with its output in `NAME.out` and `NAME.err` in [`OUT`].
    pub fn spawn(&self, name: &str, script: &str) -> Result<Job> {
        let [out, err] = ["out", "err"].map(|stream| File::create(format!("{OUT}/{name}.{stream}")));
        let mut command = bash(script);
        command.env("RDMAKIT_KEY", &self.key).stdin(Stdio::null()).stdout(out?).stderr(err?);
        Ok(Job(command.process_group(0).spawn()?))
    }

    /// The text of a file in [`OUT`], or nothing if it does not exist.
    pub fn output(&self, file: &str) -> String {
        fs::read_to_string(Path::new(OUT).join(file)).unwrap_or_default()
    }
}

impl Job {
    pub fn wait(&mut self) -> Result<Option<i32>> {
        self.watch(|| {})
    }

    /// Waits, and calls `look` now and then meanwhile.
    pub fn watch(&mut self, mut look: impl FnMut()) -> Result<Option<i32>> {
        let status = TIMEOUT.poll(|| {
            look();
            Ok(self.0.try_wait()?)
        });
        Ok(status?.code())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            let _ = killpg(Pid::from_raw(self.0.id() as i32), Signal::SIGKILL);
            let _ = self.0.wait();
        }
    }
}
