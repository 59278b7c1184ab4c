//! `Receiver`: the half of a channel that receives, as whole messages or as a byte stream.

use crate::device::Shared;
use crate::engine::{Engine, Piece, Want};
use crate::error::require;
use crate::wait::{Deadline, EngineLock, wait};
use crate::wire::Half;
use crate::{Error, Result};
use rdmakit_verbs::Buffer;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

/// The receiving half of a [`Channel`](crate::Channel).
pub struct Receiver {
    shared: Arc<Shared>,
    pub(crate) deadline: Deadline,
    /// The piece that the application is reading. It has had the first `consumed` bytes.
    piece: Option<Piece<Buffer>>,
    consumed: usize,
    /// A longer message's pieces so far. The application has had the first `joined_consumed` bytes.
    joined: Vec<u8>,
    joined_consumed: usize,
    max_message: usize,
}

impl Receiver {
    pub(crate) fn new(shared: Arc<Shared>, deadline: Deadline, max_message: usize) -> Self {
        Self {
            shared,
            deadline,
            piece: None,
            consumed: 0,
            joined: Vec::new(),
            joined_consumed: 0,
            max_message,
        }
    }

    /// Waits for the next message. `None` is the peer's orderly end.
    ///
    /// A message that fits one buffer is lent in place, with no copy, and counts as read when the next
    /// call starts. After [`Read`](io::Read) has taken part of a message, this gives the rest.
    pub fn recv(&mut self) -> Result<Option<&[u8]>> {
        let mut deadline = self.deadline;
        // A piece that `read` has left unfinished is the start of the answer.
        let mut have_piece = self.has_unconsumed_piece();
        loop {
            if !std::mem::take(&mut have_piece) && !self.next_piece(&mut deadline)? {
                return Ok(None);
            }
            let Some(Piece { len, last, .. }) = self.piece else { return Ok(None) };
            let rest = std::mem::replace(&mut self.consumed, len)..len;
            if last && self.joined.is_empty() {
                return Ok(self.piece.as_ref().map(|piece| &piece.buffer[rest]));
            }
            self.joined.reserve_exact(self.growth(rest.len()));
            self.joined.extend_from_slice(self.piece.as_ref().map_or(&[], |piece| &piece.buffer[rest]));
            if last {
                let start = std::mem::replace(&mut self.joined_consumed, self.joined.len());
                return Ok(Some(&self.joined[start..]));
            }
        }
    }

    /// Limits each later call, which then fails with [`Error::TimedOut`].
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.deadline.timeout = timeout;
    }

    /// Makes later calls fail with [`Error::WouldBlock`] rather than wait.
    pub fn set_nonblocking(&mut self, nonblocking: bool) {
        self.deadline.nonblocking = nonblocking;
    }

    /// Waits for the peer's end, and fails if anything comes before it.
    pub(crate) fn expect_end(&mut self, deadline: &mut Deadline) -> Result<()> {
        require(!self.has_unconsumed_piece() && self.joined_consumed == self.joined.len(), || Error::Unread)?;
        self.release();
        wait(&*self.shared, Want::Piece, deadline, |engine| require(!engine.has_unread(), || Error::Unread))
    }

    /// How much to reserve in `joined` for `more` bytes: double, but never past `max_message`.
    fn growth(&self, more: usize) -> usize {
        let (len, needed) = (self.joined.len(), self.joined.len() + more);
        if needed <= self.joined.capacity() { 0 } else { needed.max(self.max_message.min(2 * len)) - len }
    }

    fn has_unconsumed_piece(&self) -> bool {
        self.piece.as_ref().is_some_and(|piece| self.consumed < piece.len)
    }

    fn release(&mut self) {
        if let Some(piece) = self.piece.take() {
            self.shared.with(|engine| engine.release(piece));
        }
    }

    /// Releases what has been read and waits for the next piece. Returns false at the peer's end.
    fn next_piece(&mut self, deadline: &mut Deadline) -> Result<bool> {
        if self.joined_consumed == self.joined.len() {
            self.joined.clear();
            self.joined_consumed = 0;
        }
        self.release();
        self.piece = wait(&*self.shared, Want::Piece, deadline, Engine::take_piece)?;
        self.consumed = 0;
        Ok(self.piece.is_some())
    }
}

/// The messages' bytes as one stream, with no copy.
impl io::BufRead for Receiver {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        // A `recv` that ran out of time may have left the start of a message.
        if self.joined_consumed < self.joined.len() {
            return Ok(&self.joined[self.joined_consumed..]);
        }
        let mut deadline = self.deadline;
        while !self.has_unconsumed_piece() && self.next_piece(&mut deadline)? {}
        Ok(self.piece.as_ref().map_or(&[], |piece| &piece.buffer[self.consumed..piece.len]))
    }

    fn consume(&mut self, amount: usize) {
        if self.joined_consumed < self.joined.len() {
            self.joined_consumed = self.joined.len().min(self.joined_consumed.saturating_add(amount));
        } else if let Some(piece) = &self.piece {
            self.consumed = piece.len.min(self.consumed.saturating_add(amount));
            if self.consumed == piece.len {
                self.release();
            }
        }
    }
}

/// The messages' bytes as one stream. Only the peer's orderly end reads as 0.
impl io::Read for Receiver {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        use io::BufRead;
        if out.is_empty() {
            return Ok(0);
        }
        let count = self.fill_buf()?.read(out)?;
        self.consume(count);
        Ok(count)
    }
}

/// In event mode, after [`Error::WouldBlock`], this becomes readable when the call is worth repeating.
impl AsFd for Receiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.descriptor(Half::Receiver)
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").finish_non_exhaustive()
    }
}
