//! `Sender`: the half of a channel that sends, as whole messages or as a byte stream.

use crate::device::Shared;
use crate::engine::{Engine, Want};
use crate::error::require;
use crate::wait::{Deadline, EngineLock, wait};
use crate::wire::Half;
use crate::{Error, Result, Stats};
use rdmakit_verbs::Buffer;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

/// The sending half of a [`Channel`](crate::Channel).
///
/// Dropping it before [`shutdown`](Self::shutdown) or [`finish`](Self::finish) may lose messages, and
/// the peer then gets an error rather than an end: [`Error::Abandoned`] while our receiver lives on.
pub struct Sender {
    pub(crate) shared: Arc<Shared>,
    pub(crate) deadline: Deadline,
    /// Whether the connection may outlive this sender, so that dropping it must tell the peer.
    pub(crate) split: bool,
    reserved: Option<Buffer>,
    piece_size: usize,
    max_message: usize,
}

impl Sender {
    pub(crate) fn new(
        shared: Arc<Shared>,
        deadline: Deadline,
        piece_size: usize,
        max_message: usize,
    ) -> Self {
        Self { shared, deadline, split: false, reserved: None, piece_size, max_message }
    }

    /// Copies a message out and sends it, waiting while the peer has no room.
    ///
    /// A message is taken whole or not at all. If the call runs out of time, or would block, after the
    /// first piece has left, it keeps a copy of the rest and succeeds. Later calls on either half
    /// send that rest, and [`flush`](Self::flush) waits for it.
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        let (len, limit) = (message.len(), self.max_message);
        require(len <= limit, || Error::TooLarge { len, limit })?;
        self.cancel_reservation();
        let (mut deadline, mut rest) = (self.deadline, message);
        loop {
            match wait(&*self.shared, Want::Room, &mut deadline, |engine| engine.send_piece(rest)) {
                Ok(None) => return Ok(()),
                Ok(Some(more)) => rest = more,
                Err(error) if rest.len() == len => return Err(error),
                Err(_) => {
                    return self.shared.with(|engine| {
                        engine.defer(rest);
                        engine.alive()
                    });
                }
            }
        }
    }

    /// Waits for room, and lends a registered buffer to fill for [`commit`](Self::commit).
    ///
    /// The length is the smallest of the two ends' buffer sizes and [`max_message`](Self::max_message).
    /// The buffer holds whatever this end last sent from it.
    pub fn reserve(&mut self) -> Result<&mut [u8]> {
        let buffer = match self.reserved.take() {
            Some(buffer) => buffer,
            None => wait(&*self.shared, Want::Room, &mut { self.deadline }, Engine::take_buffer)?,
        };
        Ok(&mut self.reserved.insert(buffer)[..self.piece_size])
    }

    /// Sends the first `len` bytes of the reserved buffer as one message, with no copy. Never waits.
    pub fn commit(&mut self, len: usize) -> Result<()> {
        require(len <= self.piece_size, || Error::TooLarge { len, limit: self.piece_size })?;
        let Some(buffer) = self.reserved.take() else { return Err(Error::Invalid("no buffer is reserved")) };
        self.shared.with(|engine| engine.send_buffer(buffer, len, true))
    }

    /// Waits until every message taken so far has been handed to the device.
    pub fn flush(&mut self) -> Result<()> {
        wait(&*self.shared, Want::Flushed, &mut { self.deadline }, |engine| engine.alive())
    }

    /// Ends this direction, and waits until everything has reached the peer's device. The peer can then
    /// read it all even if this end leaves, but need not have read any yet.
    ///
    /// Use this rather than [`finish`](Self::finish) before reading a reply: a peer that answers before it
    /// has seen the end gives no receipt while it waits for room to send.
    pub fn shutdown(&mut self) -> Result<()> {
        self.start_finishing();
        wait(&*self.shared, Want::Ended, &mut { self.deadline }, |engine| engine.ended())
    }

    /// Ends this direction, and waits until the peer's application has read everything and has come
    /// back for more, or has finished too. After a time-out it can be called again.
    ///
    /// A message that `recv` has lent counts as unread, so two ends that each hold one and finish will
    /// wait for each other. [`Channel::close`](crate::Channel::close) lets go of it first.
    pub fn finish(&mut self) -> Result<()> {
        self.start_finishing();
        wait(&*self.shared, Want::Receipt, &mut { self.deadline }, |engine| engine.receipt())
    }

    /// The longest message that the peer accepts.
    pub fn max_message(&self) -> usize {
        self.max_message
    }

    /// Why both halves have waited so far.
    pub fn stats(&self) -> Stats {
        self.shared.lock(|engine| engine.stats)
    }

    /// Limits each later call, which then fails with [`Error::TimedOut`].
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.deadline.timeout = timeout;
    }

    /// Makes later calls fail with [`Error::WouldBlock`] rather than wait.
    pub fn set_nonblocking(&mut self, nonblocking: bool) {
        self.deadline.nonblocking = nonblocking;
    }

    pub(crate) fn start_finishing(&mut self) {
        self.cancel_reservation();
        self.shared.with(Engine::finish);
    }

    fn cancel_reservation(&mut self) {
        if let Some(buffer) = self.reserved.take() {
            self.shared.with(|engine| engine.return_buffer(buffer));
        }
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        if self.split {
            self.shared.with(Engine::abandon);
        }
    }
}

/// Each write sends one message, of at most a buffer.
impl io::Write for Sender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = bytes.len().min(self.piece_size);
        if len > 0 {
            self.send(&bytes[..len])?;
        }
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(Self::flush(self)?)
    }
}

/// In event mode, after [`Error::WouldBlock`], this becomes *readable* when the call is worth repeating.
impl AsFd for Sender {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.descriptor(Half::Sender)
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").field("max_message", &self.max_message).finish_non_exhaustive()
    }
}
