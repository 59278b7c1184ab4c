//! Runs the channel's engine on a real queue pair, with eventfds and epoll to sleep on.

use crate::engine::Engine;
use crate::flow::Post;
use crate::port_watch::PortWatch;
use crate::wait::{EngineLock, sleep_on};
use crate::wire::{Arrival, Half, Wire};
use crate::{Error, Mode, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;
use rdmakit_verbs::{Buffer, CompletionChannel, Message, MessageQueuePair, Notify, Status};
use std::collections::VecDeque;
use std::io::{ErrorKind, Read};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

/// How often a spinning call spends a system call to check the set-up connection and the port.
const PEER_CHECK_INTERVAL: Duration = Duration::from_millis(10);

pub(crate) struct DeviceWire {
    qp: MessageQueuePair,
    /// The completion channel, in event mode.
    events: Option<CompletionChannel>,
    wakeups: [EventFd; 2],
    /// The TCP set-up connection, if any. It is non-blocking, and silent while the peer lives.
    setup_stream: Option<TcpStream>,
    /// `None` on soft, and where the owner of a shared context reads its events.
    port: Option<PortWatch>,
    peer_checked: Instant,
}

impl DeviceWire {
    pub(crate) fn new(
        qp: MessageQueuePair,
        events: Option<CompletionChannel>,
        setup_stream: Option<TcpStream>,
        port: Option<PortWatch>,
    ) -> Result<Self> {
        let wakeup = || {
            EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).map_err(Error::io("eventfd"))
        };
        Ok(Self {
            qp,
            events,
            wakeups: [wakeup()?, wakeup()?],
            setup_stream,
            port,
            peer_checked: Instant::now(),
        })
    }

    /// Whether the device has an event, or the set-up connection has stirred. One system call asks both.
    fn has_news(&self, port: &PortWatch) -> bool {
        let sources = port.descriptor().zip(self.setup_stream.as_ref().map(AsFd::as_fd));
        sources.is_none_or(|(device, stream)| {
            let mut fds = [device, stream].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            poll(&mut fds, PollTimeout::ZERO) != Ok(0)
        })
    }

    fn descriptor(&self, half: Half) -> nix::Result<Epoll> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let sources = [
            Some(self.wakeups[half as usize].as_fd()),
            self.events.as_ref().map(AsFd::as_fd),
            self.setup_stream.as_ref().map(AsFd::as_fd),
            self.port.as_ref().and_then(PortWatch::descriptor),
        ];
        for source in sources.into_iter().flatten() {
            epoll.add(source, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        Ok(epoll)
    }
}

fn outcome(first_failure: Option<Status>) -> Result<()> {
    first_failure.map_or(Ok(()), |status| Err(Error::Transport(status)))
}

impl Wire for DeviceWire {
    type Buffer = Buffer;

    #[inline]
    fn post_send(&mut self, post: Post, payload: Option<(Buffer, usize)>) -> Result<()> {
        let mut message = Message::default();
        (message.payload, message.immediate) = (payload, post.header.encode());
        (message.signalled, message.solicited) = (post.signalled, post.solicited);
        Ok(self.qp.post_send(message)?)
    }

    #[inline]
    fn post_recv(&mut self, buffer: Buffer) -> Result<()> {
        Ok(self.qp.post_recv(buffer)?)
    }

    fn poll_send(&mut self, mut retired: impl FnMut(Option<Buffer>)) -> Result<()> {
        let mut failure = None;
        self.qp.poll_send(|buffer, status| match status.is_success() {
            true => retired(buffer),
            false => failure = failure.or(Some(status)),
        })?;
        outcome(failure)
    }

    #[inline]
    fn poll_recv(&mut self, arrivals: &mut VecDeque<Arrival<Buffer>>) -> Result<()> {
        let mut failure = None;
        self.qp.poll_recv(|buffer, completion| match completion.received_bytes() {
            Some(len) => {
                arrivals.push_back(Arrival { buffer, len: len as usize, immediate: completion.immediate() });
            }
            None => failure = failure.or(Some(completion.status())),
        })?;
        // A flushed receive only follows from another failure, whose status may be in the send queue.
        if failure == Some(Status::FLUSHED) {
            self.poll_send(drop)?;
        }
        outcome(failure)
    }

    fn arm_send(&mut self) -> Result<()> {
        Ok(self.qp.arm_send()?)
    }

    fn arm_recv(&mut self) -> Result<()> {
        Ok(self.qp.arm_recv(Notify::Solicited)?)
    }

    fn take_events(&mut self) -> Result<()> {
        match &self.events {
            Some(events) => drop(events.wait(Duration::ZERO)?),
            None if self.peer_checked.elapsed() < PEER_CHECK_INTERVAL => return Ok(()),
            None => self.peer_checked = Instant::now(),
        }
        if let Some(port) = &self.port {
            if !self.has_news(port) {
                return Ok(());
            }
            port.check()?;
        }
        match self.setup_stream.as_mut().map(|setup_stream| setup_stream.read(&mut [0])) {
            None => Ok(()),
            Some(Err(error)) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                Ok(())
            }
            Some(Ok(1..)) => Err(Error::Protocol("it wrote to the set-up connection after the handshake")),
            Some(_) => Err(Error::PeerLost),
        }
    }

    fn set_wakeup(&mut self, half: Half, is_set: bool) {
        // The engine sets and clears in turn, so the count is 0 or 1 and neither call can fail.
        let wakeup = &self.wakeups[half as usize];
        let _ = if is_set { wakeup.write(1).map(drop) } else { wakeup.read().map(drop) };
    }

    #[cold]
    fn cause_of(&self, error: Error) -> Error {
        let may_follow = matches!(error, Error::Transport(_) | Error::Device(_) | Error::PeerLost);
        match self.port.as_ref().filter(|_| may_follow).map(PortWatch::check) {
            Some(Err(cause @ (Error::PortDown { .. } | Error::DeviceFatal { .. }))) => cause,
            _ => error,
        }
    }

    fn abort(&mut self) {
        // Errors are ignored: the channel has its error already, and either of these may be what broke.
        let _ = self.qp.abort();
        let _ = self.setup_stream.as_ref().map(|setup_stream| setup_stream.shutdown(Shutdown::Both));
    }
}

/// The engine and the descriptors that the sender and the receiver share.
pub(crate) struct Shared {
    /// A fair lock, since a spinning half takes it nearly all the time.
    engine: Mutex<Engine<DeviceWire>>,
    descriptors: [Epoll; 2],
    mode: Mode,
}

impl Shared {
    pub(crate) fn new(engine: Engine<DeviceWire>, mode: Mode) -> Result<Self> {
        let descriptor = |half| engine.wire.descriptor(half).map_err(Error::io("epoll"));
        let descriptors = [descriptor(Half::Sender)?, descriptor(Half::Receiver)?];
        Ok(Self { engine: Mutex::new(engine), descriptors, mode })
    }

    pub(crate) fn descriptor(&self, half: Half) -> BorrowedFd<'_> {
        self.descriptors[half as usize].0.as_fd()
    }
}

impl EngineLock for Shared {
    type Wire = DeviceWire;

    fn mode(&self) -> Mode {
        self.mode
    }

    #[inline]
    fn lock<T>(&self, act: impl FnOnce(&mut Engine<DeviceWire>) -> T) -> T {
        act(&mut self.engine.lock())
    }

    fn sleep(&self, half: Half, limit: Option<Duration>) -> Result<()> {
        sleep_on(self.descriptor(half), limit)
    }
}
