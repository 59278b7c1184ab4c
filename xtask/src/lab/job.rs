//! A shell command on a lab node, as a scenario sees it: `Background` while it runs, then its `Output`.

use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::signal::Signal;
use serde_json::Value;

use super::wire::Message;
use crate::cargo;
use crate::wait::{TICK, Timeout};

const KILL: Timeout = Timeout::uninterruptible(Duration::from_secs(10));
/// Keeps a command that prints without end from filling this machine's memory.
const MAX_OUTPUT: usize = 256 << 20;

pub struct Output {
    /// The exit status, or 128 plus the signal's number if a signal ended the command.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
    pub elapsed: Duration,
    label: String,
}

impl Output {
    pub fn ok(self) -> Result<Self> {
        self.exits(0)
    }

    pub fn exits(self, status: i32) -> Result<Self> {
        ensure!(self.status == status, "expected status {status} from {self}");
        Ok(self)
    }

    /// Fails unless standard output or standard error holds `text`.
    pub fn says(self, text: &str) -> Result<Self> {
        ensure!(self.stdout.contains(text) || self.stderr.contains(text), "expected {text:?} from {self}");
        Ok(self)
    }

    /// Standard output as one JSON document, whatever the status.
    pub fn json(&self) -> Result<Value> {
        serde_json::from_str(&self.stdout).with_context(|| format!("expected JSON from {self}"))
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let streams = transcript(&self.stdout, &self.stderr);
        write!(f, "{}: status {} after {:.1?}{streams}", self.label, self.status, self.elapsed)
    }
}

fn transcript(stdout: &str, stderr: &str) -> String {
    [("stdout", stdout), ("stderr", stderr)]
        .iter()
        .flat_map(|(name, text)| text.lines().map(move |line| format!("\n{name}| {line}")))
        .collect()
}

/// A running command. Dropping it kills the command's process group and waits until that is gone.
pub struct Background {
    label: String,
    limit: Timeout,
    agent: TcpStream,
    messages: Receiver<(Message, Instant)>,
    started: Instant,
    pid: Option<i32>,
    stdout: Vec<u8>,
    stderr: Vec<u8>,
    end: Option<(i32, Instant)>,
}

impl Background {
    pub(super) fn start(agent: TcpStream, label: String, command: &str, limit: Timeout) -> Result<Self> {
        agent.set_nodelay(true)?;
        agent.set_write_timeout(Some(Duration::from_secs(10)))?;
        let started = Instant::now();
        let directory = cargo::workspace().to_string_lossy().into_owned();
        Message::Run { directory, command: command.to_owned() }.write(&agent)?;
        let messages = receive_in_background(agent.try_clone()?);
        let (stdout, stderr) = Default::default();
        let mut job = Self { label, limit, agent, messages, started, pid: None, stdout, stderr, end: None };
        job.receive_until(limit, "start", |job| Ok(job.pid))?;
        Ok(job)
    }

    /// The process id on the node: the program's for a simple command, otherwise the shell's.
    pub fn pid(&self) -> i32 {
        self.pid.expect("start waits for the id")
    }

    /// Signals the whole process group, as a terminal does.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Message::Signal(signal as i32)
            .write(&self.agent)
            .with_context(|| format!("signalling {}", self.label))
    }

    /// Waits for the end. The node's deadline counts from this call.
    pub fn wait(mut self) -> Result<Output> {
        let (status, ended) = self.receive_until(self.limit, "end", |job| Ok(job.end))?;
        let (stdout, stderr) = self.text();
        Ok(Output { status, stdout, stderr, elapsed: ended - self.started, label: self.label.clone() })
    }

    /// Waits for a whole line that holds `text`, on either stream, and returns it.
    pub fn wait_for_line(&mut self, text: &str) -> Result<String> {
        self.receive_until(self.limit, &format!("print {text:?}"), |job| {
            let (stdout, stderr) = job.text();
            let mut lines = stdout.split_inclusive('\n').chain(stderr.split_inclusive('\n'));
            Ok(lines
                .find(|line| line.ends_with('\n') && line.contains(text))
                .map(|line| line.trim_end().into()))
        })
    }

    /// Like [`Self::wait_for_line`], but drops standard output up to that line, so the next call gives a
    /// later one.
    pub fn take_line(&mut self, text: &str) -> Result<String> {
        let line = self.wait_for_line(text)?;
        let start = self.stdout.windows(line.len()).position(|bytes| bytes == line.as_bytes());
        self.stdout.drain(..start.map_or(0, |start| start + line.len()));
        Ok(line)
    }

    /// Waits for `probe` to succeed, and gives up at once if this command ends first.
    pub(super) fn wait_for_probe(&mut self, goal: &str, mut probe: Self) -> Result<()> {
        self.receive_until(self.limit, goal, |_| {
            while probe.receive(Duration::ZERO)? {}
            Ok(probe.end)
        })?;
        probe.wait()?.ok().map(drop)
    }

    /// Copies the output to this process's streams as it comes, and returns the status.
    pub(super) fn relay(mut self) -> Result<u8> {
        let (status, _) = self.receive_until(self.limit, "end", |job| {
            io::stdout().write_all(&std::mem::take(&mut job.stdout))?;
            io::stdout().flush()?;
            io::stderr().write_all(&std::mem::take(&mut job.stderr))?;
            Ok(job.end)
        })?;
        Ok(status.try_into()?)
    }

    /// Receives the agent's messages until `reached` gives a value. An error carries the output so far.
    fn receive_until<T>(
        &mut self,
        limit: Timeout,
        goal: &str,
        mut reached: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<T> {
        let start = Instant::now();
        let mut attempt = || loop {
            if let Some(value) = reached(self)? {
                return Ok(value);
            }
            if let Some((status, _)) = self.end {
                bail!("it ended with status {status}");
            }
            limit.check(start)?;
            self.receive(TICK)?;
        };
        attempt().map_err(|error| {
            let (stdout, stderr) = self.text();
            anyhow!("{} did not {goal}: {error:#}{}", self.label, transcript(&stdout, &stderr))
        })
    }

    /// Handles one message from the agent. Returns whether one came within `timeout`.
    fn receive(&mut self, timeout: Duration) -> Result<bool> {
        match self.messages.recv_timeout(timeout) {
            Ok((Message::Started { pid }, _)) => self.pid = Some(pid),
            Ok((Message::Stdout(bytes), _)) => self.stdout.extend(bytes),
            Ok((Message::Stderr(bytes), _)) => self.stderr.extend(bytes),
            Ok((Message::Exited { status }, at)) => self.end = Some((status, at)),
            Ok((message, _)) => bail!("the agent sent {message:?}"),
            Err(RecvTimeoutError::Disconnected) if self.end.is_none() => {
                bail!("the node hung up, or the output passed {} MiB", MAX_OUTPUT >> 20)
            }
            Err(_) => return Ok(false),
        }
        Ok(true)
    }

    fn text(&self) -> (String, String) {
        (String::from_utf8_lossy(&self.stdout).into(), String::from_utf8_lossy(&self.stderr).into())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if self.end.is_none() && self.signal(Signal::SIGKILL).is_ok() {
            let _ = self.receive_until(KILL, "die", |job| Ok(job.end));
        }
        let _ = self.agent.shutdown(Shutdown::Both);
    }
}

/// Reads the agent's messages on a thread, so that a server whose output nobody waits for never blocks.
fn receive_in_background(agent: TcpStream) -> Receiver<(Message, Instant)> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut total = 0;
        while let Ok(message) = Message::read(&agent) {
            if let Message::Stdout(bytes) | Message::Stderr(bytes) = &message {
                total += bytes.len();
            }
            if total > MAX_OUTPUT || sender.send((message, Instant::now())).is_err() {
                break;
            }
        }
    });
    receiver
}
