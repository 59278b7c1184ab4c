//! An established control connection: encrypted JSON messages, and a heartbeat that finds a dead peer.
//!
//! A thread of its own reads and keeps the heartbeat going, so that both go on while the owner spins
//! in a measuring loop or is blocked in a driver. One connection can carry several sessions, each with an
//! owner and messages of its own.

use super::pipe::{Deadline, Duplex, Pipe};
use crate::model::ControlError;
use nix::poll::{PollFd, PollFlags, poll};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use snow::StatelessTransportState;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TrySendError};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const HEARTBEAT: Duration = Duration::from_millis(400);
/// A peer that sends nothing for this long is taken for dead.
pub(super) const SILENCE: Duration = Duration::from_millis(3800);
pub(super) const LONGEST_MESSAGE: usize = 4 << 20;
/// With this many messages unread, reading pauses until the owner has caught up.
const MOST_WAITING: usize = 8;
pub(super) const TAG_LEN: usize = 16;
/// The most of a message in one record. A record is one Noise frame: `MORE` or `LAST`, then part of a
/// message.
pub(super) const RECORD_LEN: usize = u16::MAX as usize - TAG_LEN - 1;
pub(super) const MORE: u8 = 0;
/// Ends a message of the first session. A further session adds its number.
pub(super) const LAST: u8 = 1;

impl From<snow::Error> for ControlError {
    fn from(error: snow::Error) -> Self {
        Self::Protocol(error.to_string())
    }
}

struct Shared {
    noise: StatelessTransportState,
    /// The writing end, with the number of the next record.
    to: Mutex<(Pipe, u64)>,
    /// When the last record or heartbeat arrived.
    last_received: Mutex<Instant>,
    /// Why the reader stopped.
    ended: OnceLock<ControlError>,
    /// Where each session's messages go, by its number. The reader empties it when it stops.
    inboxes: Mutex<Vec<SyncSender<Vec<u8>>>>,
    /// A pipe that stops the reader when it is closed.
    stop: Mutex<Option<PipeWriter>>,
}

/// Carries the whole messages of one session, and answers for their secrecy and for noticing a dead peer.
pub trait Relay: Send + Sync {
    fn send(&self, message: Vec<u8>) -> Result<(), ControlError>;
    /// The next message if one comes within `wait`.
    fn receive(&self, wait: Duration) -> Result<Option<Vec<u8>>, ControlError>;
}

pub(super) enum ControlConnection {
    Stream(StreamSession),
    Relayed(Arc<dyn Relay>),
}

pub(super) struct StreamSession {
    shared: Arc<Shared>,
    inbox: Receiver<Vec<u8>>,
    session: u8,
    /// The reader thread, which the first session owns.
    reader: Option<JoinHandle<()>>,
}

fn malformed(error: serde_json::Error) -> ControlError {
    ControlError::Protocol(error.to_string())
}

impl ControlConnection {
    pub(super) fn start(
        Duplex(from, to): Duplex,
        noise: StatelessTransportState,
    ) -> Result<Self, ControlError> {
        let (deliver, inbox) = mpsc::sync_channel(MOST_WAITING);
        let (stopped, stop) = io::pipe()?;
        let shared = Arc::new(Shared {
            noise,
            to: Mutex::new((to, 0)),
            last_received: Instant::now().into(),
            ended: OnceLock::new(),
            inboxes: Mutex::new(vec![deliver]),
            stop: Mutex::new(Some(stop)),
        });
        let theirs = Arc::clone(&shared);
        let thread = std::thread::Builder::new().name("control".into()).spawn(move || {
            let Err(error) = theirs.read(from, &stopped);
            theirs.ended.get_or_init(|| error);
            theirs.inboxes.lock().clear();
        })?;
        Ok(Self::Stream(StreamSession { shared, inbox, session: 0, reader: Some(thread) }))
    }

    /// A further session on this connection. Both ends number theirs in the order in which they make them. A
    /// relay carries only one.
    pub(super) fn next_session(&self) -> Option<Self> {
        let Self::Stream(StreamSession { shared, .. }) = self else { return None };
        let (deliver, inbox) = mpsc::sync_channel(MOST_WAITING);
        let mut inboxes = shared.inboxes.lock();
        let session = inboxes.len() as u8;
        inboxes.extend(shared.ended.get().is_none().then_some(deliver));
        Some(Self::Stream(StreamSession { shared: Arc::clone(shared), inbox, session, reader: None }))
    }

    /// Ends the connection, for all of its sessions.
    pub(super) fn close(&self) {
        if let Self::Stream(stream) = self {
            stream.shared.stop.lock().take();
        }
    }

    pub(super) fn send(&self, message: &impl Serialize) -> Result<(), ControlError> {
        let bytes = serde_json::to_vec(message).map_err(malformed)?;
        match self {
            Self::Stream(stream) => stream.shared.send(stream.session, &bytes),
            Self::Relayed(relay) => relay.send(bytes),
        }
    }

    pub(super) fn sender(&self) -> ControlSender {
        ControlSender(if let Self::Stream(stream) = self {
            Arc::downgrade(&stream.shared)
        } else {
            Weak::new()
        })
    }

    /// The next message if one comes within `wait`. With no wait this is cheap enough for a measuring loop.
    pub(super) fn poll<T: DeserializeOwned>(&self, wait: Duration) -> Result<Option<T>, ControlError> {
        self.poll_bytes(wait)?.map(|bytes| serde_json::from_slice(&bytes).map_err(malformed)).transpose()
    }

    pub(super) fn poll_bytes(&self, wait: Duration) -> Result<Option<Vec<u8>>, ControlError> {
        let StreamSession { shared, inbox, .. } = match self {
            Self::Stream(stream) => stream,
            Self::Relayed(relay) => return relay.receive(wait),
        };
        let next = match wait {
            Duration::ZERO => inbox.try_recv().map_err(|error| error == mpsc::TryRecvError::Empty),
            _ => inbox.recv_timeout(wait).map_err(|error| error == RecvTimeoutError::Timeout),
        };
        match next {
            Ok(bytes) => Ok(Some(bytes)),
            Err(true) => Ok(None),
            Err(false) => Err(shared.ended.get().cloned().unwrap_or(ControlError::Closed)),
        }
    }

    pub(super) fn receive<T: DeserializeOwned>(&self, deadline: Deadline) -> Result<T, ControlError> {
        loop {
            if let Some(message) = self.poll(deadline.slice()?)? {
                return Ok(message);
            }
        }
    }
}

impl Drop for StreamSession {
    fn drop(&mut self) {
        if let Some(thread) = self.reader.take() {
            self.shared.stop.lock().take();
            // A panic in the thread has been printed already.
            let _ = thread.join();
        }
    }
}

/// Sends on a control connection from other threads, without keeping it open.
#[derive(Clone)]
pub struct ControlSender(Weak<Shared>);

impl ControlSender {
    pub fn send(&self, message: &[u8]) -> Result<(), ControlError> {
        self.0.upgrade().ok_or(ControlError::Closed)?.send(0, message)
    }
}

/// Queues a message for the connection's owner. Returns false if the queue stayed full for too long.
fn deliver_message(deliver: &SyncSender<Vec<u8>>, mut message: Vec<u8>) -> bool {
    let deadline = Instant::now() + SILENCE;
    loop {
        match deliver.try_send(message) {
            Err(TrySendError::Full(back)) if Instant::now() < deadline => message = back,
            outcome => return outcome.is_ok(),
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl Shared {
    /// Hands a message to its session, and fails if there is none or it takes no more.
    fn deliver(&self, session: u8, message: Vec<u8>) -> bool {
        let inbox = self.inboxes.lock().get(usize::from(session)).cloned();
        inbox.is_some_and(|inbox| deliver_message(&inbox, message))
    }

    fn send(&self, session: u8, bytes: &[u8]) -> Result<(), ControlError> {
        let (mut to, deadline) = (self.to.lock(), Deadline::of(SILENCE));
        let mut parts = bytes.chunks(RECORD_LEN).peekable();
        while let Some(part) = parts.next() {
            self.write(&mut to, if parts.peek().is_some() { MORE } else { LAST + session }, part, deadline)?;
        }
        Ok(())
    }

    fn write(
        &self,
        (pipe, number): &mut (Pipe, u64),
        kind: u8,
        part: &[u8],
        deadline: Deadline,
    ) -> Result<(), ControlError> {
        let mut frame = vec![0; 1 + part.len() + TAG_LEN];
        self.noise.write_message(*number, &[&[kind], part].concat(), &mut frame)?;
        *number += 1;
        pipe.write_frame(&frame, deadline)
    }

    fn read(&self, mut from: Pipe, stopped: &PipeReader) -> Result<std::convert::Infallible, ControlError> {
        let (mut unread, mut message, mut chunk) = (Vec::new(), Vec::new(), vec![0; 1 << 16]);
        let (mut number, mut last_sent) = (0, Instant::now());
        loop {
            let mut fds = [stopped.as_fd(), from.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            // The result of poll is not needed, since the reads below do not block.
            let _ = poll(&mut fds, HEARTBEAT.as_millis() as u16 / 2);
            if fds[0].any().unwrap_or(true) {
                return Err(ControlError::Closed);
            }
            let count = from.read_some(&mut chunk)?;
            unread.extend_from_slice(&chunk[..count]);
            while let Some(frame) =
                unread.split_first_chunk().and_then(|(len, rest)| rest.get(..u16::from_be_bytes(*len).into()))
            {
                let len = self.noise.read_message(number, frame, &mut chunk)?;
                unread.drain(..2 + frame.len());
                (number, *self.last_received.lock()) = (number + 1, Instant::now());
                let Some((&kind, part)) = chunk[..len].split_first() else { continue };
                message.extend_from_slice(part);
                if message.len() > LONGEST_MESSAGE
                    || kind >= LAST && !self.deliver(kind - LAST, std::mem::take(&mut message))
                {
                    return Err(ControlError::Protocol("too much was sent".into()));
                }
            }
            if self.last_received.lock().elapsed() > SILENCE {
                return Err(ControlError::Silent);
            }
            // A heartbeat is an empty record. If the owner holds the lock, its message will do as well.
            if let Some(mut to) = self.to.try_lock().filter(|_| last_sent.elapsed() >= HEARTBEAT) {
                // A failed write is ignored, since the peer's last messages may still be waiting to be read.
                let _ = self.write(&mut to, MORE, &[], Deadline::of(HEARTBEAT));
                last_sent = Instant::now();
            }
        }
    }
}
