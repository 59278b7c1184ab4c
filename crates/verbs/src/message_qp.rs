//! `MessageQueuePair`: a queue pair whose requests own their buffers, as the channel needs.
//!
//! [`Buffer`] lends out references, so its soundness rests on this file: a posted buffer comes back only once
//! the device has completed its request. The protection domain and both completion queues are private, so no
//! other request can complete there and no caller can supply a completion. Dropping the queue pair drops the
//! buffers in flight, and forgetting it leaks them.

use crate::qp::Posting;
use crate::system::CqKind;
use crate::{
    Buffer, Completion, CompletionChannel, CompletionQueue, Connection, Context, Error, Notify,
    ProtectionDomain, QpCapacity, QpConfig, QpNumber, QueuePair, Result, SendRequest, Slice, Status,
};
use std::collections::VecDeque;

const BATCH: usize = 16;
const UNKNOWN_REQUEST: Error = Error::Invalid("the device completed a request that is not outstanding");

/// The settings of a new [`MessageQueuePair`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MessageQpConfig<'a> {
    /// The device's port.
    pub port: u8,
    /// The P_Key index of a partition that the peer's port belongs to as well.
    pub pkey_index: u16,
    /// The depths are exact. The device may grant a smaller inline size; messages that fit it go inline.
    pub capacity: QpCapacity,
    /// Where [`MessageQueuePair::arm_send`] and [`MessageQueuePair::arm_recv`] raise their events.
    pub channel: Option<&'a CompletionChannel>,
}

impl MessageQpConfig<'_> {
    /// Port 1 and its first partition, both queues `depth` deep, nothing inline and no events.
    pub fn new(depth: u32) -> Self {
        let capacity = QpCapacity { send_depth: depth, recv_depth: depth, max_inline: 0 };
        Self { port: 1, pkey_index: 0, capacity, channel: None }
    }
}

/// One send for a [`MessageQueuePair`]. The default is empty, unsignalled and unsolicited.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Message {
    /// A buffer, and how many of its bytes to send.
    pub payload: Option<(Buffer, usize)>,
    /// A value that the peer finds in its completion.
    pub immediate: Option<u32>,
    /// Asks for a completion, which also retires the unsignalled sends before this one.
    pub signalled: bool,
    /// Wakes a peer that waits with [`Notify::Solicited`].
    pub solicited: bool,
}

/// The buffers of one work queue's outstanding requests, oldest first. Request ids count up from 0.
struct InFlight<T> {
    owned: VecDeque<T>,
    oldest: u64,
    depth: usize,
    cq: CompletionQueue,
}

impl<T> InFlight<T> {
    fn new(context: &Context, depth: u32, channel: Option<&CompletionChannel>) -> Result<Self> {
        // Sound: only the `MessageQueuePair` that owns the queue and its queue pair uses them, through
        // `&mut`.
        let cq = CompletionQueue::new(context, depth, channel, CqKind::SingleThreaded)?;
        Ok(Self { owned: VecDeque::with_capacity(depth as usize), oldest: 0, depth: depth as usize, cq })
    }

    /// The id for the next request, or `QueueFull`. A device may grant a deeper work queue, but the
    /// completion queue has room only for the depth asked for.
    fn next_id(&self) -> Result<u64> {
        if self.owned.len() == self.depth {
            return Err(Error::QueueFull { posted: 0 });
        }
        Ok(self.oldest + self.owned.len() as u64)
    }

    /// Passes each finished request's buffer to `each`. A work queue completes in order, so a completion also
    /// covers the requests before its own, which are passed with `None`.
    #[inline]
    fn poll(&mut self, batch: &mut [Completion], mut each: impl FnMut(T, Option<&Completion>)) -> Result<()> {
        loop {
            let count = self.cq.poll(batch)?;
            for completion in &batch[..count] {
                let before = completion.id().wrapping_sub(self.oldest);
                if before >= self.owned.len() as u64 {
                    return Err(UNKNOWN_REQUEST);
                }
                self.oldest += before + 1;
                for (index, owned) in (0..).zip(self.owned.drain(..=before as usize)) {
                    each(owned, (index == before).then_some(completion));
                }
            }
            if count < batch.len() {
                return Ok(());
            }
        }
    }
}

/// One end of a reliable connection that only sends and receives, in [`Buffer`]s that are used in place.
///
/// Each has its own protection domain and completion queues, and gives its peer no remote access.
/// A buffer whose post is refused is dropped.
pub struct MessageQueuePair {
    qp: QueuePair,
    pd: ProtectionDomain,
    sends: InFlight<Option<Buffer>>,
    receives: InFlight<Buffer>,
    batch: [Completion; BATCH],
}

impl MessageQueuePair {
    /// Makes a queue pair that is ready to have receives posted.
    pub fn new(context: &Context, config: &MessageQpConfig<'_>) -> Result<Self> {
        let pd = context.alloc_pd()?;
        let sends = InFlight::new(context, config.capacity.send_depth, config.channel)?;
        let receives = InFlight::new(context, config.capacity.recv_depth, config.channel)?;
        let mut wanted = QpConfig::new(&sends.cq, &receives.cq);
        (wanted.port, wanted.pkey_index, wanted.capacity) = (config.port, config.pkey_index, config.capacity);
        // Sound with the `ibv_wr_*` calls: `sends` counts the slots, and gives no id when all are in use.
        wanted.posting = Posting::ExtendedIfSound;
        let qp = pd.create_qp(&wanted)?;
        Ok(Self { qp, pd, sends, receives, batch: [Completion::default(); BATCH] })
    }

    /// Registers `count` zeroed buffers of `len` bytes, which only this queue pair accepts.
    ///
    /// Each takes `len` rounded up to [`Buffer::ALIGNMENT`], until all of them and the queue pair are
    /// dropped.
    pub fn allocate(&self, count: usize, len: usize) -> Result<Vec<Buffer>> {
        Buffer::allocate(&self.pd, count, len)
    }

    /// The number that the peer connects to.
    pub fn number(&self) -> QpNumber {
        self.qp.number()
    }

    /// As [`QueuePair::connect`].
    pub fn connect(&mut self, connection: &Connection) -> Result<()> {
        self.qp.connect(connection)
    }

    /// Moves the queue pair to the error state. Polling then returns the flushed requests' buffers.
    pub fn abort(&mut self) -> Result<()> {
        self.qp.abort()
    }

    /// Posts a buffer for the next message that arrives.
    #[inline]
    pub fn post_recv(&mut self, buffer: Buffer) -> Result<()> {
        self.qp.post_recv(self.receives.next_id()?, buffer.prefix(buffer.len())?)?;
        self.receives.owned.push_back(buffer);
        Ok(())
    }

    /// Posts a send.
    #[inline]
    pub fn post_send(&mut self, message: Message) -> Result<()> {
        let source =
            message.payload.as_ref().map_or(Ok(Slice::EMPTY), |(buffer, len)| buffer.prefix(*len))?;
        let mut request = SendRequest::send(source);
        let work = &mut request.work;
        // An unsignalled request needs its id too, since it completes if it fails.
        work.id = self.sends.next_id()?;
        work.inline = (1..=self.qp.capacity().max_inline).contains(&work.local.len);
        (work.immediate, work.signalled, work.solicited) =
            (message.immediate, message.signalled, message.solicited);
        self.qp.post_send(&request)?;
        self.sends.owned.push_back(message.payload.map(|(buffer, _)| buffer));
        Ok(())
    }

    /// Hands over, in order, every send that has been retired: its buffer, if it had one, and how it ended.
    #[inline]
    pub fn poll_send(&mut self, mut each: impl FnMut(Option<Buffer>, Status)) -> Result<()> {
        self.sends.poll(&mut self.batch, |buffer, completion| {
            each(buffer, completion.map_or(Status::SUCCESS, Completion::status));
        })
    }

    /// Hands over, in order, every receive that has completed.
    #[inline]
    pub fn poll_recv(&mut self, mut each: impl FnMut(Buffer, &Completion)) -> Result<()> {
        let mut skipped = false;
        self.receives.poll(&mut self.batch, |buffer, completion| match completion {
            Some(completion) => each(buffer, completion),
            None => skipped = true,
        })?;
        if skipped { Err(Error::Invalid("the device skipped a receive")) } else { Ok(()) }
    }

    /// As [`CompletionQueue::arm`], for any completion of a send.
    pub fn arm_send(&mut self) -> Result<()> {
        self.sends.cq.arm(Notify::All)
    }

    /// As [`CompletionQueue::arm`], for receives.
    pub fn arm_recv(&mut self, notify: Notify) -> Result<()> {
        self.receives.cq.arm(notify)
    }
}
