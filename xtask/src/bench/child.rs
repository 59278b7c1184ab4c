//! Starts a benchmarked program, times it, collects its output, and kills it on a timeout or on drop.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::tool::{Reader, read_in_background};
use crate::wait::Timeout;

const TIMEOUT: Timeout = Timeout::new(Duration::from_secs(90));

pub struct Child {
    label: String,
    process: process::Child,
    started: Instant,
    readers: Vec<Reader>,
}

pub struct Ended {
    pub stdout: String,
    pub stderr: String,
    /// From the start until the program's output closed. Polling the exit status would be less exact.
    pub elapsed: Duration,
}

impl Child {
    /// Starts the program in a process group of its own, so that a wrapper's children are killed with it.
    pub fn start(command: &mut Command) -> Result<Self> {
        let (label, started) = (format!("{command:?}"), Instant::now());
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = command.spawn().with_context(|| format!("starting {label}"))?;
        let stdout = read_in_background(process.stdout.take().context("no standard output")?);
        let stderr = read_in_background(process.stderr.take().context("no standard error")?);
        Ok(Self { label, process, started, readers: vec![stdout, stderr] })
    }

    /// Starts a server and waits until it listens, without connecting: perftest and UCX accept only once.
    pub fn serve(command: &mut Command, port: u16) -> Result<Self> {
        let mut server = Self::start(command)?;
        let label = server.label.clone();
        TIMEOUT
            .until(|| listens(port) || !server.runs())
            .with_context(|| format!("waiting for {label} to listen"))?;
        if !server.runs() {
            server.wait()?;
            bail!("{label} ended before it had a client");
        }
        Ok(server)
    }

    fn runs(&mut self) -> bool {
        matches!(self.process.try_wait(), Ok(None))
    }

    /// Waits for the program to end, and fails unless its status is 0.
    pub fn wait(mut self) -> Result<Ended> {
        let status = TIMEOUT
            .until(|| self.readers.iter().all(Reader::is_finished))
            .and_then(|()| TIMEOUT.poll(|| Ok(self.process.try_wait()?)))
            .with_context(|| format!("waiting for {}", self.label))?;
        let mut next = || self.readers.remove(0).join().map_err(|_| anyhow!("a reader panicked"));
        let ((stdout, closed), (stderr, also_closed)) = (next()??, next()??);
        ensure!(status.success(), "{}: {status}\n{stdout}{stderr}", self.label);
        Ok(Ended { stdout, stderr, elapsed: closed.max(also_closed) - self.started })
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // A reaped process's id may have been reused, so only a running one is signalled.
        if self.runs() {
            let _ = killpg(Pid::from_raw(self.process.id() as i32), Signal::SIGKILL);
            let _ = self.process.wait();
        }
    }
}

pub fn free_port() -> Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

fn listens(port: u16) -> bool {
    const LISTEN: &str = "0A";
    let suffix = format!(":{port:04X}");
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    tables.iter().flatten().flat_map(|table| table.lines()).any(|line| {
        let fields: Vec<_> = line.split_whitespace().take(4).collect();
        matches!(fields[..], [_, local, _, LISTEN] if local.ends_with(&suffix))
    })
}
