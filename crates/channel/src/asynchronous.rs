//! `AsyncChannel`: the channel as a tokio byte stream.

use crate::error::require;
use crate::wait::EngineLock;
use crate::{Channel, Error, Mode, Result};
use std::io::{self, BufRead, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

/// A [`Channel`] as tokio's `AsyncRead` and `AsyncWrite`. Shutting down is
/// [`Sender::shutdown`](crate::Sender::shutdown), which does not wait for the peer to read.
///
/// Setting a channel up blocks, so do that in `spawn_blocking`.
#[derive(Debug)]
pub struct AsyncChannel {
    writable: AsyncFd<OwnedFd>,
    readable: AsyncFd<OwnedFd>,
    channel: Channel,
}

impl AsyncChannel {
    /// Registers a channel in event mode with the current runtime.
    ///
    /// # Panics
    /// Outside a runtime that has I/O enabled.
    pub fn new(mut channel: Channel) -> Result<Self> {
        let sleeps = channel.sender.shared.mode() == Mode::Event;
        require(sleeps, || Error::Invalid("only a channel in event mode can be asynchronous"))?;
        channel.sender.set_nonblocking(true);
        channel.receiver.set_nonblocking(true);
        #[allow(
            deprecated,
            reason = "tokio's concern is a descriptor that closes early, and these are owned"
        )]
        let register = |fd: BorrowedFd<'_>| {
            fd.try_clone_to_owned()
                .and_then(|fd| AsyncFd::with_interest(fd, Interest::READABLE))
                .map_err(Error::io("registering with the runtime"))
        };
        let (writable, readable) = (register(channel.sender.as_fd())?, register(channel.receiver.as_fd())?);
        Ok(Self { writable, readable, channel })
    }

    /// As [`Sender::finish`](crate::Sender::finish): success means that the peer's application has read
    /// everything. It may follow a shutdown, and may be cancelled and called again.
    pub async fn finish(&mut self) -> io::Result<()> {
        let Self { writable, channel, .. } = self;
        std::future::poll_fn(|context| drive(writable, context, || Ok(channel.sender.finish()?))).await
    }
}

/// Repeats `call` until it would not block. It runs first, since only `WouldBlock` arms the descriptor.
fn drive<T>(
    descriptor: &AsyncFd<OwnedFd>,
    context: &mut Context<'_>,
    mut call: impl FnMut() -> io::Result<T>,
) -> Poll<io::Result<T>> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                ready!(descriptor.poll_read_ready(context))?.clear_ready();
            }
            outcome => return Poll::Ready(outcome),
        }
    }
}

impl AsyncRead for AsyncChannel {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { readable, channel, .. } = self.get_mut();
        if out.remaining() == 0 {
            return Poll::Ready(Ok(()));
        }
        drive(readable, context, || {
            let bytes = channel.receiver.fill_buf()?;
            let count = bytes.len().min(out.remaining());
            out.put_slice(&bytes[..count]);
            channel.receiver.consume(count);
            Ok(())
        })
    }
}

impl AsyncWrite for AsyncChannel {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let Self { writable, channel, .. } = self.get_mut();
        drive(writable, context, || channel.write(bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { writable, channel, .. } = self.get_mut();
        drive(writable, context, || channel.flush())
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { writable, channel, .. } = self.get_mut();
        drive(writable, context, || Ok(channel.sender.shutdown()?))
    }
}
