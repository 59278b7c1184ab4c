//! The ssh processes through which `mesh` starts its agents. Each takes one descriptor and no thread.

use super::connect::LOGIN_NOISE;
use super::link::Link;
use super::pipe::Pipe;
use super::ssh::{self, RemoteCommand};
use crate::model::{ConnectError, HandshakeError, Target};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// ssh may not prompt, since nobody can answer many logins at once.
const AGENT: RemoteCommand = RemoteCommand { arguments: "mesh --stdio", prompts: false };

/// Starts logins, and ends all of them when it is dropped.
pub struct Logins {
    /// This program, if it is brought along.
    program: Option<Arc<Vec<u8>>>,
    children: Vec<Child>,
}

/// A login whose agent has yet to answer. Dropping it leaves ssh running, and closes its standard error.
pub struct Login {
    child: usize,
    errors: Pipe,
    said: Vec<u8>,
}

impl Logins {
    pub fn new(copy: bool) -> io::Result<Self> {
        let program = copy.then(|| std::fs::read("/proc/self/exe")).transpose()?;
        Ok(Self { program: program.map(Arc::new), children: Vec::new() })
    }

    pub fn start(&mut self, target: &Target) -> io::Result<(Login, Link)> {
        let ((near, far), (errors, stderr)) = (UnixStream::pair()?, io::pipe()?);
        let (link, far) = (Link::login(near.into(), self.program.clone(), LOGIN_NOISE)?, OwnedFd::from(far));
        let login = Login { child: self.children.len(), errors: Pipe::new(errors.into())?, said: Vec::new() };
        let mut command = ssh::command(target, self.program.as_ref().map(|program| program.len()), AGENT);
        self.children.push(command.stdin(far.try_clone()?).stdout(far).stderr(stderr).spawn()?);
        Ok((login, link))
    }

    pub fn copies(&self) -> bool {
        self.program.is_some()
    }

    pub fn has_exited(&mut self, login: &Login) -> bool {
        !matches!(self.children[login.child].try_wait(), Ok(None))
    }

    /// Gives up on a login whose link failed with `rejection`, and tells what ssh said.
    pub fn give_up(&mut self, mut login: Login, target: &Target, rejection: HandshakeError) -> ConnectError {
        let child = &mut self.children[login.child];
        let status = child.try_wait().ok().flatten().and_then(|status| status.code());
        login.read_errors();
        signal(child, Signal::SIGTERM);
        let (copy, said) = (self.copies(), ssh::last_lines(&login.said));
        ConnectError::Ssh { target: target.clone(), copy, status, said, rejection }
    }
}

impl Login {
    /// Takes what ssh has printed, so that it never waits for room.
    pub fn read_errors(&mut self) {
        let mut chunk = [0; 1 << 16];
        let count = self.errors.read_some(&mut chunk).unwrap_or(0);
        ssh::keep_tail(&mut self.said, &chunk[..count]);
    }
}

fn signal(child: &mut Child, signal: Signal) {
    if matches!(child.try_wait(), Ok(None)) {
        let _ = kill(Pid::from_raw(child.id() as i32), signal);
    }
}

impl Drop for Logins {
    /// Closing its input ends a healthy ssh.
    fn drop(&mut self) {
        for next in [Signal::SIGTERM, Signal::SIGKILL] {
            let deadline = Instant::now() + Duration::from_millis(250);
            while !self.children.is_empty() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(2));
                self.children.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
            }
            self.children.iter_mut().for_each(|child| signal(child, next));
        }
        self.children.iter_mut().for_each(|child| drop(child.wait()));
    }
}
