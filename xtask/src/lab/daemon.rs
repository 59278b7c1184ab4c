//! Starts and stops the lab's background processes (each guest's QEMU, the host's agent) through pid files.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::config::{Config, Role};
use crate::wait::Timeout;

const STOP: Timeout = Timeout::uninterruptible(Duration::from_secs(10));

pub struct Daemon {
    record: PathBuf,
    log: PathBuf,
}

impl Daemon {
    pub fn of(config: &Config, role: Role) -> Self {
        Self {
            record: config.state.join(format!("{role}.pid")),
            log: config.state.join(format!("{role}.log")),
        }
    }

    pub fn start(&self, mut command: Command) -> Result<()> {
        let log = File::create(&self.log)?;
        // A process group of its own keeps the daemon alive through Ctrl-C, while faults are undone.
        command.process_group(0).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let mut child = command.spawn().with_context(|| format!("starting {command:?}"))?;
        let pid = child.id();
        let recorded = fs::write(&self.record, format!("{pid} {}", start_time(pid).unwrap_or_default()));
        if recorded.is_err() {
            child.kill()?;
        }
        std::thread::spawn(move || child.wait());
        Ok(recorded?)
    }

    pub fn is_running(&self) -> bool {
        self.pid().is_some()
    }

    pub fn stop(&self) -> Result<()> {
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            let Some(pid) = self.pid() else { return Ok(()) };
            let _ = kill(pid, signal);
            if STOP.until(|| !self.is_running()).is_ok() {
                return Ok(());
            }
        }
        bail!("the process in {} survived SIGKILL", self.record.display())
    }

    pub fn log_tail(&self) -> String {
        let log = fs::read(&self.log).unwrap_or_default();
        String::from_utf8_lossy(&log[log.len().saturating_sub(4000)..]).into_owned()
    }

    fn pid(&self) -> Option<Pid> {
        let record = fs::read_to_string(&self.record).ok()?;
        let (pid, started) = record.split_once(' ')?;
        let pid = pid.parse().ok()?;
        (start_time(pid)? == started).then_some(Pid::from_raw(pid.try_into().ok()?))
    }
}

/// When a live process started, which tells it from a later one with the same id.
fn start_time(pid: u32) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    let (state, start_time) = (fields.next()?, fields.nth(18)?);
    (state != "Z").then(|| start_time.to_owned())
}
