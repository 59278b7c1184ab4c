//! A control connection that never blocks and has no thread, so that one thread can hold thousands.
//!
//! It speaks the protocol of `handshake` and `control`, and the other end is an ordinary connection.

use super::control::{LAST, LONGEST_MESSAGE, MORE, RECORD_LEN, TAG_LEN};
use super::handshake::{self, MAGIC, Preamble};
use super::key::Key;
use super::pipe::Pipe;
use crate::model::{ControlError, HandshakeError};
use snow::{HandshakeState, TransportState};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

/// A peer that leaves this much unread is taken to have stopped.
const MOST_UNSENT: usize = 16 << 20;

pub enum LinkEvent {
    /// The handshake is over, so messages may be sent.
    Opened,
    Message(Vec<u8>),
    Ended(HandshakeError),
}

enum Stage {
    /// `noise` is how many more bytes may come before the preamble.
    Preamble {
        key: Option<Key>,
        is_server: bool,
        noise: usize,
    },
    Handshake(Box<HandshakeState>),
    Open(TransportState),
    Failed,
}

pub struct Link {
    socket: Pipe,
    stage: Stage,
    /// The program that `--copy` sends ahead of everything else, and how much of it has gone.
    program: Option<(Arc<Vec<u8>>, usize)>,
    unsent: Vec<u8>,
    unread: Vec<u8>,
    /// The parts of a message that has yet to end.
    message: Vec<u8>,
}

impl Link {
    fn new(socket: OwnedFd, stage: Stage) -> io::Result<Self> {
        let (socket, [unsent, unread, message]) = (Pipe::new(socket)?, Default::default());
        Ok(Self { socket, stage, program: None, unsent, unread, message })
    }

    /// Answers a caller, which has shown that it holds the key only once a message has come from it.
    pub fn server(socket: impl Into<OwnedFd>, key: Option<&Key>) -> io::Result<Self> {
        let stage = Stage::Preamble { key: key.cloned(), is_server: true, noise: 0 };
        Ok(Self { unsent: handshake::preamble(key).into(), ..Self::new(socket.into(), stage)? })
    }

    pub fn client(socket: impl Into<OwnedFd>, key: Option<&Key>) -> io::Result<Self> {
        Self::new(socket.into(), Stage::Preamble { key: key.cloned(), is_server: false, noise: 0 })
    }

    /// The client of a login, whose start-up files may print up to `noise` bytes.
    pub(super) fn login(socket: OwnedFd, program: Option<Arc<Vec<u8>>>, noise: usize) -> io::Result<Self> {
        let link = Self::new(socket, Stage::Preamble { key: None, is_server: false, noise })?;
        Ok(Self { program: program.map(|program| (program, 0)), ..link })
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open(_))
    }

    /// How many bytes of the program have yet to go.
    pub(super) fn uncopied(&self) -> usize {
        self.program.as_ref().map_or(0, |(program, sent)| program.len() - sent)
    }

    pub(super) fn has_unsent(&self) -> bool {
        self.program.is_some() || !self.unsent.is_empty()
    }

    /// Queues a message. An empty one is a heartbeat.
    pub(super) fn queue(&mut self, message: &[u8]) -> Result<(), ControlError> {
        let Stage::Open(noise) = &mut self.stage else { return Ok(()) };
        let mut rest = message;
        loop {
            let (part, later) = rest.split_at(rest.len().min(RECORD_LEN));
            let kind = if later.is_empty() && !message.is_empty() { LAST } else { MORE };
            let len = 1 + part.len() + TAG_LEN;
            self.unsent.extend_from_slice(&(len as u16).to_be_bytes());
            let start = self.unsent.len();
            self.unsent.resize(start + len, 0);
            noise.write_message(&[&[kind], part].concat(), &mut self.unsent[start..])?;
            if later.is_empty() {
                return if self.unsent.len() > MOST_UNSENT { Err(ControlError::Silent) } else { Ok(()) };
            }
            rest = later;
        }
    }

    /// Writes as much of what is queued as the socket takes.
    pub(super) fn flush(&mut self) -> Result<(), ControlError> {
        if let Some((program, sent)) = &mut self.program {
            *sent += self.socket.write_some(&program[*sent..])?;
            if *sent < program.len() {
                return Ok(());
            }
            self.program = None;
        }
        if !self.unsent.is_empty() {
            let count = self.socket.write_some(&self.unsent)?;
            self.unsent.drain(..count);
        }
        Ok(())
    }

    /// Reads once, and returns whether anything had arrived. `scratch` must hold the longest frame.
    pub(super) fn receive(
        &mut self,
        scratch: &mut [u8],
        emit: &mut dyn FnMut(LinkEvent),
    ) -> Result<bool, HandshakeError> {
        let count = self.socket.read_some(scratch)?;
        let mut unread = std::mem::take(&mut self.unread);
        unread.extend_from_slice(&scratch[..count]);
        let mut rest = &unread[..];
        self.take_preamble(&mut rest)?;
        while !matches!(self.stage, Stage::Preamble { .. })
            && let Some((len, after)) = rest.split_first_chunk()
            && let Some((frame, later)) = after.split_at_checked(u16::from_be_bytes(*len).into())
        {
            self.take_frame(frame, scratch, emit)?;
            rest = later;
        }
        self.unread = rest.into();
        Ok(count > 0)
    }

    fn take_preamble(&mut self, rest: &mut &[u8]) -> Result<(), HandshakeError> {
        let Stage::Preamble { key, is_server, noise } = &mut self.stage else { return Ok(()) };
        while !MAGIC.starts_with(&rest[..rest.len().min(MAGIC.len())]) {
            *noise = noise.checked_sub(1).ok_or(HandshakeError::Stranger)?;
            *rest = &rest[1..];
        }
        let Some((&theirs, later)): Option<(&Preamble, _)> = rest.split_first_chunk() else { return Ok(()) };
        *rest = later;
        if theirs[MAGIC.len()] == 0 {
            return Err(HandshakeError::Stranger);
        }
        let ours = handshake::preamble(key.as_ref());
        let state = if *is_server {
            handshake::start(key.as_ref(), [ours, theirs], false)?
        } else {
            self.unsent.extend_from_slice(&ours);
            let mut state = handshake::start(key.as_ref(), [theirs, ours], true)?;
            self.speak(&mut state)?;
            state
        };
        self.stage = Stage::Handshake(state.into());
        Ok(())
    }

    fn speak(&mut self, state: &mut HandshakeState) -> Result<(), HandshakeError> {
        let frame = handshake::next_frame(state)?;
        self.unsent.extend((frame.len() as u16).to_be_bytes().into_iter().chain(frame));
        Ok(())
    }

    fn take_frame(
        &mut self,
        frame: &[u8],
        scratch: &mut [u8],
        emit: &mut dyn FnMut(LinkEvent),
    ) -> Result<(), HandshakeError> {
        if let Stage::Open(noise) = &mut self.stage {
            let len = noise.read_message(frame, scratch)?;
            let Some((&kind, part)) = scratch[..len].split_first() else { return Ok(()) };
            self.message.extend_from_slice(part);
            if self.message.len() > LONGEST_MESSAGE {
                return Err(ControlError::Protocol("too much was sent".into()).into());
            } else if kind != MORE {
                emit(LinkEvent::Message(std::mem::take(&mut self.message)));
            }
        } else if let Stage::Handshake(mut state) = std::mem::replace(&mut self.stage, Stage::Failed) {
            if state.read_message(frame, scratch).is_err() {
                // An answer that cannot decrypt tells a caller more than a closed connection would.
                self.unsent.extend([0, 0]);
                return Err(HandshakeError::WrongKey);
            } else if !state.is_handshake_finished() {
                self.speak(&mut state)?;
            }
            self.stage = Stage::Open(state.into_transport_mode()?);
            emit(LinkEvent::Opened);
        }
        Ok(())
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
