//! Both halves together.

use crate::device::Shared;
use crate::engine::{Engine, Want};
use crate::wait::{Host, wait};
use crate::{Receiver, Result, Sender, Stats};
use std::io;
use std::sync::{Arc, Weak};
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
        let mut patience = self.sender.patience;
        self.sender.start_finishing();
        self.receiver.expect_end(&mut patience)?;
        wait(&*self.sender.shared, Want::Receipt, &mut patience, |engine| engine.receipt())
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
    pub fn split(self) -> (Sender, Receiver) {
        (self.sender, self.receiver)
    }

    /// A way to watch the channel, and to declare its peer dead, from any thread.
    pub fn monitor(&self) -> Monitor {
        Monitor(Arc::downgrade(&self.sender.shared))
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

/// A handle on a [`Channel`] that does not keep it open.
#[derive(Clone, Debug)]
pub struct Monitor(Weak<Shared>);

impl Monitor {
    /// Makes blocked and later calls fail with [`Error::PeerLost`](crate::Error::PeerLost).
    ///
    /// What has arrived, an orderly end or a receipt included, is still delivered first. So it is safe
    /// to call this whenever the peer's control connection closes.
    pub fn peer_lost(&self) {
        if let Some(shared) = self.0.upgrade() {
            shared.with(Engine::peer_lost);
        }
    }

    /// The counters, unless the channel has been dropped.
    pub fn stats(&self) -> Option<Stats> {
        self.0.upgrade().map(|shared| shared.lock(|engine| engine.stats))
    }
}
