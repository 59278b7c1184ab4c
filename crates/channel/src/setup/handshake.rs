//! The framing of the TCP handshake.
//!
//! Each end sends the magic, and then frames of a 16-bit length and that many bytes, reading the peer's after
//! each. A length with its top bit set marks a refusal, which is the last frame: one byte of code, and a
//! reason in ASCII for people. This release sends code 0, and takes any.

use super::hello::{MAGIC, NOT_A_CHANNEL};
use crate::error::require;
use crate::wait::{Deadline, sleep_on};
use crate::{Error, Result};
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::Duration;

const MAX_FRAME: usize = 4096;
const REFUSAL: u16 = 0x8000;
const NO_CODE: u8 = 0;
const MAX_REASON: usize = 256;

/// A handshake in progress. One deadline covers all of it, so a peer cannot stretch it by trickling bytes.
pub(super) struct Handshake {
    pub(super) stream: TcpStream,
    deadline: Deadline,
}

impl Handshake {
    /// `stream` must be non-blocking.
    pub(super) fn new(stream: TcpStream, timeout: Duration) -> Self {
        Self { stream, deadline: Deadline::new(Some(timeout)) }
    }

    pub(super) fn greet(&mut self) -> Result<()> {
        self.write(&MAGIC)?;
        let mut magic = [0; MAGIC.len()];
        self.read(&mut magic)?;
        require(magic == MAGIC, || NOT_A_CHANNEL)
    }

    pub(super) fn exchange(&mut self, frame: &[u8]) -> Result<Vec<u8>> {
        self.write(&[&(frame.len() as u16).to_be_bytes(), frame].concat())?;
        let mut len = [0; 2];
        self.read(&mut len)?;
        let word = u16::from_be_bytes(len);
        let len = usize::from(word & !REFUSAL);
        require(len <= MAX_FRAME, || Error::Protocol("a frame of its handshake is too long"))?;
        let mut frame = vec![0; len];
        self.read(&mut frame)?;
        require(word & REFUSAL == 0, || Error::Refused { reason: reason(&frame) })?;
        Ok(frame)
    }

    /// Tells the peer why this end gives up, in place of the next frame.
    pub(super) fn refuse(&mut self, why: &Error) {
        if !matches!(why, Error::Refused { .. } | Error::PeerLost) {
            let frame: Vec<_> =
                [NO_CODE].into_iter().chain(why.to_string().bytes().take(MAX_REASON)).collect();
            // A failure to write is ignored, since `why` is the error to report.
            let _ = self.write(&[&(REFUSAL | frame.len() as u16).to_be_bytes(), &frame[..]].concat());
        }
    }

    /// The whole handshake fits the smallest socket buffer, so this never has to wait.
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.stream.write_all(bytes).map_err(io_error)
    }

    fn read(&mut self, mut out: &mut [u8]) -> Result<()> {
        while !out.is_empty() {
            let left = self.deadline.left()?;
            match self.stream.read(out) {
                Ok(0) => return Err(Error::PeerLost),
                Ok(count) => out = &mut out[count..],
                Err(error) if is_transient(&error) => sleep_on(self.stream.as_fd(), left)?,
                Err(error) => return Err(io_error(error)),
            }
        }
        Ok(())
    }
}

fn io_error(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Error::PeerLost,
        _ => Error::io("the handshake")(error),
    }
}

/// The reason in a refusal. It will be printed, so its length is limited and control characters are replaced.
fn reason(refusal: &[u8]) -> String {
    let printable = |&byte: &u8| if matches!(byte, b' '..=b'~') { char::from(byte) } else { '?' };
    refusal.iter().skip(1).take(MAX_REASON).map(printable).collect()
}

pub(super) fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
