//! The state machine of one end of a channel. It posts and polls buffers as [`Flow`] allows, and records what
//! each half (the sender and the receiver) is waiting for.
//!
//! The engine never blocks, and has no clock or lock of its own.

use crate::error::require;
use crate::flow::{Flow, Shortage};
use crate::header::{Header, Kind};
use crate::wire::{Arrival, Half, Wire};
use crate::{Error, Result, Stats};
use std::collections::VecDeque;

/// What a call waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Want {
    /// A credit and a send slot for one piece of a message.
    Room,
    /// An empty backlog.
    Flushed,
    /// The arrival of this end's `End` at the peer's device.
    Ended,
    /// The peer's receipt for everything sent, and the delivery of this end's receipt if that is due.
    Receipt,
    /// A piece to read, or the end.
    Piece,
}

impl Want {
    pub(crate) fn half(self) -> Half {
        if self == Self::Piece { Half::Receiver } else { Half::Sender }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Step {
    TakeEvents,
    ArmSend,
    ArmRecv,
    PollSend,
    PollRecv,
}

/// What a half must do between finding nothing and sleeping.
///
/// Arming covers only later completions, so both queues are polled after it. Events are taken nowhere else,
/// so a half that takes the event on which the other sleeps always arms again for both.
pub(crate) const BEFORE_SLEEP: [Step; 5] =
    [Step::TakeEvents, Step::ArmSend, Step::ArmRecv, Step::PollSend, Step::PollRecv];

#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct Sizes {
    /// The most bytes in one send.
    pub(crate) piece: usize,
    /// The longest message that this end accepts.
    pub(crate) max_message: usize,
}

/// Data that has arrived. It holds a credit until it is [released](Engine::release).
#[cfg_attr(test, derive(Clone, Debug, Hash))]
pub(crate) struct Piece<Buffer> {
    pub(crate) buffer: Buffer,
    pub(crate) len: usize,
    pub(crate) last: bool,
}

#[cfg_attr(test, derive(Clone, Debug, Hash))]
pub(crate) struct Engine<W: Wire> {
    pub(crate) wire: W,
    pub(crate) flow: Flow,
    pub(crate) stats: Stats,
    sizes: Sizes,
    /// A buffer for each free data slot, less one that the sender may be filling. Most recently used last.
    free: Vec<W::Buffer>,
    /// The rest of a message whose call could not wait for it, from `backlog_sent` on.
    backlog: Vec<u8>,
    backlog_sent: usize,
    arrivals: VecDeque<Arrival<W::Buffer>>,
    inbox: VecDeque<Piece<W::Buffer>>,
    /// The length so far of the message that is arriving.
    incoming: usize,
    finishing: bool,
    /// The application has asked for more while the inbox was empty, and has had nothing since.
    reader_waiting: bool,
    failure: Option<Error>,
    /// For each half: what it is sleeping for, and whether its wake-up descriptor has been set.
    parked: [Option<Want>; 2],
    wakeup_set: [bool; 2],
}

impl<W: Wire> Engine<W> {
    /// `wire` has its receives posted already. `free` has a buffer for each data slot.
    pub(crate) fn new(wire: W, flow: Flow, free: Vec<W::Buffer>, sizes: Sizes) -> Self {
        Self {
            wire,
            flow,
            stats: Stats::default(),
            sizes,
            free,
            backlog: Vec::new(),
            backlog_sent: 0,
            arrivals: VecDeque::new(),
            inbox: VecDeque::new(),
            incoming: 0,
            finishing: false,
            reader_waiting: false,
            failure: None,
            parked: [None; 2],
            wakeup_set: [false; 2],
        }
    }

    /// Whether a call that waits for `want` can return, with success or an error.
    pub(crate) fn ready(&self, want: Want) -> bool {
        self.failure.is_some()
            || match want {
                Want::Room => self.finishing || self.backlog.is_empty() && self.flow.shortage().is_none(),
                Want::Flushed => self.backlog.is_empty(),
                Want::Ended => self.flow.end_delivered(),
                Want::Receipt => self.flow.finished(),
                Want::Piece => {
                    !self.inbox.is_empty() || self.flow.receipt_delivered() || self.flow.peer_has_abandoned()
                }
            }
    }

    /// Starts or resumes a call: polls as little as it can, and returns whether `want` is ready.
    pub(crate) fn attempt(&mut self, want: Want) -> bool {
        let half = want.half();
        self.parked[half as usize] = None;
        if std::mem::take(&mut self.wakeup_set[half as usize]) {
            self.wire.set_wakeup(half, false);
        }
        if want == Want::Piece && self.inbox.is_empty() {
            self.reader_waiting = true;
            self.run(Self::send_pending);
        }
        if !self.ready(want) && self.flow.needs_completions() {
            self.step(Step::PollSend);
        }
        if !self.ready(want) {
            self.step(Step::PollRecv);
        }
        self.ready(want)
    }

    pub(crate) fn step(&mut self, step: Step) {
        self.run(|engine| match step {
            Step::TakeEvents => engine.wire.take_events().inspect_err(|_| engine.drain_receives()),
            Step::ArmSend => engine.wire.arm_send(),
            Step::ArmRecv => engine.wire.arm_recv(),
            Step::PollSend => engine
                .poll_send()
                .inspect_err(|_| engine.drain_receives())
                .and_then(|()| engine.send_pending()),
            Step::PollRecv => engine.poll_recv().and_then(|()| engine.send_pending()),
        });
    }

    /// Records that a half will sleep, after [`BEFORE_SLEEP`]. Returns false if `want` has become ready.
    pub(crate) fn park(&mut self, want: Want) -> bool {
        let sleeps = !self.ready(want);
        self.parked[want.half() as usize] = sleeps.then_some(want);
        sleeps
    }

    /// Wakes each half whose wait is over, since one half may have polled what the other sleeps for.
    pub(crate) fn wake_sleepers(&mut self) {
        for want in self.parked.into_iter().flatten() {
            if self.ready(want) && !std::mem::replace(&mut self.wakeup_set[want.half() as usize], true) {
                self.wire.set_wakeup(want.half(), true);
            }
        }
    }

    pub(crate) fn count_wait(&mut self, want: Want) {
        match (want, self.flow.shortage()) {
            (Want::Room | Want::Flushed, Some(Shortage::Credits)) => self.stats.credit_waits += 1,
            (Want::Room | Want::Flushed, Some(Shortage::Slots)) => self.stats.slot_waits += 1,
            _ => {}
        }
    }

    pub(crate) fn alive(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Takes the buffer for the next piece, once [`Want::Room`] is ready. The room stays until it is used.
    pub(crate) fn take_buffer(&mut self) -> Result<W::Buffer> {
        self.alive()?;
        require(!self.finishing, || Error::Finished)?;
        self.free.pop().ok_or(Error::WouldBlock)
    }

    pub(crate) fn return_buffer(&mut self, buffer: W::Buffer) {
        self.free.push(buffer);
    }

    /// Sends a buffer from [`take_buffer`](Self::take_buffer).
    pub(crate) fn send_buffer(&mut self, buffer: W::Buffer, len: usize, last: bool) -> Result<()> {
        self.run(|engine| engine.post_data(buffer, len, last));
        self.alive()
    }

    /// Sends the first piece of `rest` once [`Want::Room`] is ready, and returns what is left, if anything.
    pub(crate) fn send_piece<'a>(&mut self, rest: &'a [u8]) -> Result<Option<&'a [u8]>> {
        let mut buffer = self.take_buffer()?;
        let (piece, rest) = rest.split_at(rest.len().min(self.sizes.piece));
        buffer[..piece.len()].copy_from_slice(piece);
        self.send_buffer(buffer, piece.len(), rest.is_empty())?;
        Ok(Some(rest).filter(|rest| !rest.is_empty()))
    }

    /// Keeps the rest of a message that has been started, for later calls on either half to send.
    pub(crate) fn defer(&mut self, rest: &[u8]) {
        self.backlog = rest.to_vec();
        self.run(Self::send_pending);
    }

    /// Sends the `End` once the backlog has been sent.
    pub(crate) fn finish(&mut self) {
        self.finishing = true;
        self.run(Self::send_pending);
    }

    /// Tells the peer that the sender was dropped, unless its `End` is only waiting for a slot.
    pub(crate) fn abandon(&mut self) {
        if !self.finishing || !self.backlog.is_empty() {
            (self.backlog, self.backlog_sent) = (Vec::new(), 0);
            self.flow.abandon();
        }
        // Credit grants that completed long ago may still hold every control slot, until they are polled.
        self.step(Step::PollSend);
    }

    /// The outcome of [`Want::Ended`].
    pub(crate) fn ended(&self) -> Result<()> {
        if self.flow.end_delivered() { Ok(()) } else { self.alive() }
    }

    /// The outcome of [`Want::Receipt`]. Once the peer has confirmed, its loss is no error.
    pub(crate) fn receipt(&self) -> Result<()> {
        if self.flow.confirmed() { Ok(()) } else { self.alive() }
    }

    pub(crate) fn has_unread(&self) -> bool {
        !self.inbox.is_empty()
    }

    /// The outcome of [`Want::Piece`]: `None` is the peer's orderly end.
    pub(crate) fn take_piece(&mut self) -> Result<Option<Piece<W::Buffer>>> {
        match self.inbox.pop_front() {
            None if self.flow.peer_has_abandoned() => Err(Error::Abandoned),
            None if !self.flow.peer_has_ended() => self.alive().and(Err(Error::WouldBlock)),
            piece => {
                self.reader_waiting &= piece.is_none();
                Ok(piece)
            }
        }
    }

    /// Takes back a piece that the application has read. Its buffer is posted before its credit is counted.
    pub(crate) fn release(&mut self, piece: Piece<W::Buffer>) {
        self.run(|engine| {
            engine.wire.post_recv(piece.buffer)?;
            engine.flow.handle_read();
            engine.send_pending()
        });
        // A reader with a full inbox never polls, so the slot for its credit grant must be freed here.
        if self.flow.grant_needs_slot() {
            self.step(Step::PollSend);
        }
    }

    /// Fails the channel because its owner has learnt by other means that the peer is dead.
    #[cfg(feature = "internal-unstable")]
    pub(crate) fn peer_lost(&mut self) {
        self.run(|engine| {
            engine.drain_receives();
            Err(Error::PeerLost)
        });
    }

    #[cfg(test)]
    pub(crate) fn buffers_held(&self) -> usize {
        self.free.len() + self.inbox.len()
    }

    /// Runs `act` unless the channel has failed. The first error is kept, and aborts the queue pair.
    #[inline]
    fn run(&mut self, act: impl FnOnce(&mut Self) -> Result<()>) {
        if self.failure.is_none()
            && let Err(error) = act(self)
        {
            self.failure = Some(self.wire.cause_of(error));
            self.wire.abort();
        }
    }

    /// Collects the peer's last messages, which news of a failure can overtake. This poll's own error is
    /// ignored in favour of that failure.
    fn drain_receives(&mut self) {
        let _ = self.poll_recv();
    }

    fn poll_send(&mut self) -> Result<()> {
        self.wire.poll_send(|buffer| {
            self.flow.handle_retired(buffer.is_some());
            self.free.extend(buffer);
        })
    }

    fn poll_recv(&mut self) -> Result<()> {
        let polled = self.wire.poll_recv(&mut self.arrivals);
        while let Some(Arrival { buffer, len, immediate }) = self.arrivals.pop_front() {
            let header = Header::decode(immediate)?;
            let fits = match header.kind {
                Kind::Part => (1..=buffer.len()).contains(&len),
                Kind::Last => len <= buffer.len(),
                Kind::Credits | Kind::End | Kind::Receipt | Kind::Abandon => len == 0,
            };
            require(fits, || Error::Protocol("a send has a length that its kind does not allow"))?;
            require(len <= self.sizes.max_message - self.incoming, || {
                Error::Protocol("it sent a message over the limit")
            })?;
            self.flow.handle_arrival(header)?;
            if header.kind.is_data() {
                let last = header.kind == Kind::Last;
                self.incoming = if last { 0 } else { self.incoming + len };
                self.inbox.push_back(Piece { buffer, len, last });
            } else if polled.is_ok() {
                self.wire.post_recv(buffer)?;
            }
        }
        polled
    }

    /// Sends all that is due and allowed.
    fn send_pending(&mut self) -> Result<()> {
        while !self.backlog.is_empty()
            && self.flow.shortage().is_none()
            && let Some(mut buffer) = self.free.pop()
        {
            let rest = &self.backlog[self.backlog_sent..];
            let len = rest.len().min(self.sizes.piece);
            buffer[..len].copy_from_slice(&rest[..len]);
            self.backlog_sent += len;
            if self.backlog_sent == self.backlog.len() {
                (self.backlog, self.backlog_sent) = (Vec::new(), 0);
            }
            self.post_data(buffer, len, self.backlog.is_empty())?;
        }
        // Two ends that both finish, with nothing left to read, must not wait for each other.
        let read_to_end = self.reader_waiting || self.finishing;
        while let Some(post) = self.flow.send_control(self.finishing && self.backlog.is_empty(), read_to_end)
        {
            self.wire.post_send(post, None)?;
        }
        Ok(())
    }

    fn post_data(&mut self, buffer: W::Buffer, len: usize, last: bool) -> Result<()> {
        let Some(post) = self.flow.send_data(last) else {
            return Err(Error::Invalid("a piece was sent with no room for it"));
        };
        self.wire.post_send(post, Some((buffer, len)))
    }
}
