//! `Channel`: a `Sender` and a `Receiver` together.

use crate::engine::Want;
use crate::wait::wait;
use crate::{Receiver, Result, Sender, Stats};
use std::io;
use std::time::Duration;

/// One end of a reliable, ordered message channel.
///
/// A sender waits while the peer's application is not reading. So, as with TCP, two ends that only
/// send will block: [`split`](Self::split) the channel to do both at once.
#[derive(Debug)]
pub struct Channel {
    pub(crate) sender: Sender,
    pub(crate) receiver: Receiver,
}

impl Channel {
    /// As [`Sender::send`].
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        self.sender.send(message)
    }

    /// As [`Receiver::recv`].
    pub fn recv(&mut self) -> Result<Option<&[u8]>> {
        self.receiver.recv()
    }

    /// Ends our direction and waits for the peer to end its own, or to leave.
    ///
    /// Success means that the peer's application has read everything that we sent. If the peer has sent
    /// more than we have read, this fails with [`Error::Unread`](crate::Error::Unread); read on, and
    /// call it again. It waits as the sending half does.
    pub fn close(&mut self) -> Result<()> {
        let mut deadline = self.sender.deadline;
        self.sender.start_finishing();
        self.receiver.expect_end(&mut deadline)?;
        wait(&*self.sender.shared, Want::Receipt, &mut deadline, |engine| engine.receipt())
    }

    /// Limits each later call on either half.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.sender.set_timeout(timeout);
        self.receiver.set_timeout(timeout);
    }

    /// Lends both halves, so that a received message can be sent on.
    pub fn halves(&mut self) -> (&mut Sender, &mut Receiver) {
        (&mut self.sender, &mut self.receiver)
    }

    /// Gives up both halves, for two threads to own. The connection lasts until both are dropped.
    ///
    /// To the peer, a dropped [`Receiver`] is a reader that has stopped: its sends wait once the window is
    /// full.
    pub fn split(mut self) -> (Sender, Receiver) {
        self.sender.split = true;
        (self.sender, self.receiver)
    }

    /// As [`Sender::stats`].
    pub fn stats(&self) -> Stats {
        self.sender.stats()
    }
}

impl io::Read for Channel {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.receiver.read(out)
    }
}

impl io::Write for Channel {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.sender.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        io::Write::flush(&mut self.sender)
    }
}
