//! A measured program: timed, waited for under a deadline, and never left behind.

use std::fs;
use std::io::Read;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::wait::Limit;

const PATIENCE: Limit = Limit::new(Duration::from_secs(90));

/// Gives the text, and the moment at which it ended.
type Reader = JoinHandle<(String, Instant)>;

pub struct Child {
    label: String,
    process: process::Child,
    started: Instant,
    readers: Vec<Reader>,
}

pub struct Ended {
    pub stdout: String,
    pub stderr: String,
    /// Until its output closed, which is exact where a look at its status now and then is not.
    pub elapsed: Duration,
}

fn read(mut pipe: impl Read + Send + 'static) -> Reader {
    thread::spawn(move || {
        let mut bytes = Vec::new();
        let _ = pipe.read_to_end(&mut bytes);
        (String::from_utf8_lossy(&bytes).into_owned(), Instant::now())
    })
}

impl Child {
    /// In a process group of its own, so that a wrapper's children go with it.
    pub fn start(command: &mut Command) -> Result<Self> {
        let (label, started) = (format!("{command:?}"), Instant::now());
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = command.spawn().with_context(|| format!("starting {label}"))?;
        let readers = [process.stdout.take().map(read), process.stderr.take().map(read)];
        Ok(Self { label, process, started, readers: readers.into_iter().flatten().collect() })
    }

    /// Starts a server and waits until it listens. It never connects, since the peers accept only once.
    pub fn serve(command: &mut Command, port: u16) -> Result<Self> {
        let mut server = Self::start(command)?;
        let label = server.label.clone();
        PATIENCE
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

    /// Fails unless the status is 0.
    pub fn wait(mut self) -> Result<Ended> {
        let status = PATIENCE
            .until(|| self.readers.iter().all(Reader::is_finished))
            .and_then(|()| PATIENCE.poll(|| Ok(self.process.try_wait()?)))
            .with_context(|| format!("waiting for {}", self.label))?;
        let mut next = || self.readers.remove(0).join().map_err(|_| anyhow!("a reader panicked"));
        let ((stdout, closed), (stderr, also_closed)) = (next()?, next()?);
        ensure!(status.success(), "{}: {status}\n{stdout}{stderr}", self.label);
        Ok(Ended { stdout, stderr, elapsed: closed.max(also_closed) - self.started })
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // Once it is reaped, its number may be another's.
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
