//! The server that runs on each lab node and executes the scenarios' shell commands. A command is killed when
//! its connection closes.

use std::io::{self, PipeReader, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

use super::wire::Message;
use crate::wait::{self, Timeout};

/// The poll timeout. It is long, since every wake-up is costly in an emulated guest.
const IDLE_MS: u16 = 500;
const IO_TIMEOUT: Duration = Duration::from_secs(60);
const GROUP_EXIT: Timeout = Timeout::uninterruptible(Duration::from_secs(2));
/// A pipe's capacity, so that one read empties it.
const CHUNK: usize = 64 << 10;

pub fn serve(address: SocketAddr) -> Result<()> {
    let listener = TcpListener::bind(address)?;
    thread::scope(|scope| {
        while !wait::interrupted() {
            if readable(&[listener.as_fd()], IDLE_MS)?[0]
                && let Ok((stream, _)) = listener.accept()
            {
                scope.spawn(move || {
                    if let Err(error) = session(&stream) {
                        let _ =
                            Message::Stderr(format!("lab agent: {error:#}\n").into_bytes()).write(&stream);
                    }
                });
            }
        }
        Ok(())
    })
}

struct Stream {
    pipe: PipeReader,
    wrap: fn(Vec<u8>) -> Message,
}

impl Stream {
    /// Sends the client one read's worth of output. Returns whether the pipe is still open.
    fn forward(&mut self, client: &TcpStream) -> io::Result<bool> {
        let mut bytes = vec![0; CHUNK];
        let count = self.pipe.read(&mut bytes)?;
        bytes.truncate(count);
        (self.wrap)(bytes).write(client)?;
        Ok(count > 0)
    }
}

fn session(client: &TcpStream) -> Result<()> {
    client.set_nodelay(true)?;
    client.set_read_timeout(Some(IO_TIMEOUT))?;
    client.set_write_timeout(Some(IO_TIMEOUT))?;
    let Message::Run { directory, command } = Message::read(client)? else { bail!("expected a command") };
    let ((stdout, stdout_end), (stderr, stderr_end)) = (io::pipe()?, io::pipe()?);
    let mut child = Command::new("bash")
        .args(["--norc", "-c", &command])
        .current_dir(if Path::new(&directory).is_dir() { &directory } else { "/" })
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(stdout_end)
        .stderr(stderr_end)
        .spawn()?;
    let group = Pid::from_raw(child.id().cast_signed());
    let mut streams =
        vec![Stream { pipe: stdout, wrap: Message::Stdout }, Stream { pipe: stderr, wrap: Message::Stderr }];
    let supervised = supervise(client, group, &mut streams);

    // The shell is not reaped yet, so its id cannot have passed to another group.
    let _ = killpg(group, Signal::SIGKILL);
    let status = child.wait()?;
    // Wait for the group to go, since the next command may want a port that one of its processes holds.
    let _ = GROUP_EXIT.until(|| killpg(group, None).is_err());
    supervised?;
    for stream in &mut streams {
        if readable(&[stream.pipe.as_fd()], 0)?[0] {
            stream.forward(client)?;
        }
    }
    let status = status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0));
    Ok(Message::Exited { status }.write(client)?)
}

/// Passes output and signals along until the shell ends, the client leaves or the agent is stopped.
fn supervise(client: &TcpStream, group: Pid, streams: &mut Vec<Stream>) -> Result<()> {
    Message::Started { pid: group.as_raw() }.write(client)?;
    // `ended` closes when the shell exits. The output pipes may not, since a daemon can keep them open.
    let (ended, alive) = io::pipe()?;
    thread::spawn(move || {
        while waitid(Id::Pid(group), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT) == Err(Errno::EINTR) {}
        drop(alive);
    });
    while !wait::interrupted() {
        let mut watched = vec![ended.as_fd(), client.as_fd()];
        watched.extend(streams.iter().map(|stream| stream.pipe.as_fd()));
        let ready = readable(&watched, IDLE_MS)?;
        if ready[0] {
            break;
        }
        if ready[1] {
            let Message::Signal(signal) = Message::read(client)? else { bail!("expected a signal") };
            killpg(group, Signal::try_from(signal)?)?;
        }
        for index in (0..streams.len()).rev() {
            if ready[2 + index] && !streams[index].forward(client)? {
                streams.remove(index);
            }
        }
    }
    Ok(())
}

fn readable(fds: &[BorrowedFd], timeout_ms: u16) -> Result<Vec<bool>> {
    let mut fds: Vec<_> = fds.iter().map(|&fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    match poll(&mut fds, timeout_ms) {
        Ok(_) | Err(Errno::EINTR) => Ok(fds.iter().map(|fd| fd.any() == Some(true)).collect()),
        Err(error) => Err(error.into()),
    }
}
