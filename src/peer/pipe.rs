//! Reads and writes the control connection's bytes, on a socket or a pair of pipes, always with a deadline.

use crate::model::ControlError;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

/// The longest single sleep, and so how soon a wait notices Ctrl-C.
const SLICE: Duration = Duration::from_millis(50);

/// One direction of a connection, set not to block.
pub(super) struct Pipe(File);

/// The time at which a wait gives up.
#[derive(Clone, Copy)]
pub(super) struct Deadline {
    deadline: Instant,
    interruptible: bool,
}

impl Deadline {
    pub(super) fn of(time: Duration) -> Self {
        Self { deadline: Instant::now() + time, interruptible: false }
    }

    /// A deadline that Ctrl-C also ends.
    pub(super) fn interruptible(time: Duration) -> Self {
        Self { interruptible: true, ..Self::of(time) }
    }

    /// How long to sleep next, or why the wait is over.
    pub(super) fn slice(self) -> Result<Duration, ControlError> {
        if self.interruptible && crate::interrupt::requested() {
            return Err(ControlError::Interrupted);
        }
        self.deadline
            .checked_duration_since(Instant::now())
            .map(|left| left.min(SLICE))
            .ok_or(ControlError::Silent)
    }
}

/// The reading and the writing end.
pub(super) struct Duplex(pub(super) Pipe, pub(super) Pipe);

impl Duplex {
    pub(super) fn new(from: impl Into<OwnedFd>, to: impl Into<OwnedFd>) -> io::Result<Self> {
        Ok(Self(Pipe::new(from.into())?, Pipe::new(to.into())?))
    }

    pub(super) fn of_socket(socket: impl Into<OwnedFd>) -> io::Result<Self> {
        let socket = socket.into();
        Self::new(socket.try_clone()?, socket)
    }
}

impl Pipe {
    pub(super) fn new(fd: OwnedFd) -> io::Result<Self> {
        let flags = OFlag::from_bits_retain(fcntl(&fd, FcntlArg::F_GETFL)?);
        fcntl(&fd, FcntlArg::F_SETFL(flags | OFlag::O_NONBLOCK))?;
        Ok(Self(fd.into()))
    }

    fn wait(&self, events: PollFlags, deadline: Deadline) -> Result<(), ControlError> {
        let milliseconds = deadline.slice()?.as_millis() as u16 + 1;
        // The result of poll is not needed, since the caller's next read or write does not block.
        let _ = poll(&mut [PollFd::new(self.0.as_fd(), events)], milliseconds);
        Ok(())
    }

    /// Reads what has arrived, which may be nothing.
    pub(super) fn read_some(&mut self, out: &mut [u8]) -> Result<usize, ControlError> {
        match self.0.read(out) {
            Ok(0) => Err(ControlError::Closed),
            outcome => or_nothing(outcome),
        }
    }

    pub(super) fn read_exact(&mut self, mut out: &mut [u8], deadline: Deadline) -> Result<(), ControlError> {
        while !out.is_empty() {
            match self.read_some(out)? {
                0 => self.wait(PollFlags::POLLIN, deadline)?,
                count => out = &mut out[count..],
            }
        }
        Ok(())
    }

    /// Writes what there is room for, which may be nothing.
    pub(super) fn write_some(&mut self, data: &[u8]) -> Result<usize, ControlError> {
        or_nothing(self.0.write(data))
    }

    pub(super) fn write_all(&mut self, mut data: &[u8], deadline: Deadline) -> Result<(), ControlError> {
        while !data.is_empty() {
            match self.write_some(data)? {
                0 => self.wait(PollFlags::POLLOUT, deadline)?,
                count => data = &data[count..],
            }
        }
        Ok(())
    }

    /// A frame is a 16-bit length, big-endian, and that many bytes.
    pub(super) fn write_frame(&mut self, frame: &[u8], deadline: Deadline) -> Result<(), ControlError> {
        self.write_all(&[&(frame.len() as u16).to_be_bytes(), frame].concat(), deadline)
    }

    pub(super) fn read_frame(&mut self, deadline: Deadline) -> Result<Vec<u8>, ControlError> {
        let mut len = [0; 2];
        self.read_exact(&mut len, deadline)?;
        let mut frame = vec![0; u16::from_be_bytes(len).into()];
        self.read_exact(&mut frame, deadline)?;
        Ok(frame)
    }
}

fn or_nothing(outcome: io::Result<usize>) -> Result<usize, ControlError> {
    match outcome.as_ref().map_err(io::Error::kind) {
        Err(ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
        Err(ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => Err(ControlError::Closed),
        _ => Ok(outcome?),
    }
}

impl AsFd for Pipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
