//! Work requests for the send queue.

use crate::error::require;
use crate::provider::Provider;
use crate::{CompletionKind, RemoteAddress, Result, Slice, system};

/// A scatter/gather entry: a range of local memory and its key.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sge {
    pub(crate) address: u64,
    pub(crate) len: u32,
    pub(crate) key: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Atomic {
    FetchAdd { add: u64 },
    CompareSwap { compare: u64, swap: u64 },
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operation {
    Send,
    Write(RemoteAddress),
    Read(RemoteAddress),
    Atomic(RemoteAddress, Atomic),
}

impl Operation {
    /// Whether the peer answers with data, rather than a bare acknowledgement.
    pub(crate) fn fetches(self) -> bool {
        matches!(self, Self::Read(_) | Self::Atomic(..))
    }

    pub(crate) fn completion_kind(self) -> CompletionKind {
        match self {
            Self::Send => CompletionKind::Send,
            Self::Write(_) => CompletionKind::Write,
            Self::Read(_) => CompletionKind::Read,
            Self::Atomic(_, Atomic::FetchAdd { .. }) => CompletionKind::FetchAdd,
            Self::Atomic(_, Atomic::CompareSwap { .. }) => CompletionKind::CompareSwap,
        }
    }
}

/// A send request in the form that both providers take. It does not keep its memory registered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Work {
    pub(crate) id: u64,
    pub(crate) operation: Operation,
    pub(crate) local: Sge,
    pub(crate) immediate: Option<u32>,
    pub(crate) signalled: bool,
    pub(crate) solicited: bool,
    pub(crate) inline: bool,
    pub(crate) fenced: bool,
}

impl Work {
    pub(crate) fn new(operation: Operation, local: Sge) -> Self {
        Self {
            id: 0,
            operation,
            local,
            immediate: None,
            signalled: false,
            solicited: false,
            inline: false,
            fenced: false,
        }
    }

    #[inline(always)]
    pub(crate) fn check(&self, max_inline: u32) -> Result<()> {
        let fetches = self.operation.fetches();
        require(!fetches || self.immediate.is_none(), "only sends and writes carry an immediate value")?;
        require(!fetches || !self.inline, "only sends and writes can be inline")?;
        require(!self.inline || self.local.len <= max_inline, "more inline data than the queue pair allows")?;
        if let Operation::Atomic(target, _) = self.operation {
            require(self.local.len == 8, "an atomic's result takes exactly 8 bytes")?;
            require(target.address % 8 == 0, "an atomic's target must be 8-byte aligned")?;
        }
        Ok(())
    }
}

/// One request for a send queue. Unless it is [`signalled`](Self::signalled), it completes silently.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct SendRequest<'a> {
    pub(crate) work: Work,
    pub(crate) local: Slice<'a>,
}

impl<'a> SendRequest<'a> {
    fn new(operation: Operation, local: Slice<'a>) -> Self {
        Self { work: Work::new(operation, local.sge), local }
    }

    /// Sends `source` into the peer's next receive.
    pub fn send(source: Slice<'a>) -> Self {
        Self::new(Operation::Send, source)
    }

    /// Writes `source` to the peer's memory.
    pub fn write(source: Slice<'a>, target: RemoteAddress) -> Self {
        Self::new(Operation::Write(target), source)
    }

    /// Fills `sink` from the peer's memory.
    pub fn read(sink: Slice<'a>, source: RemoteAddress) -> Self {
        Self::new(Operation::Read(source), sink)
    }

    /// Adds to a 64-bit number in the peer's memory, and puts its old value in `result`.
    pub fn fetch_add(result: Slice<'a>, target: RemoteAddress, add: u64) -> Self {
        Self::new(Operation::Atomic(target, Atomic::FetchAdd { add }), result)
    }

    /// Replaces a 64-bit number in the peer's memory if it equals `compare`. `result` gets its old value.
    pub fn compare_swap(result: Slice<'a>, target: RemoteAddress, compare: u64, swap: u64) -> Self {
        Self::new(Operation::Atomic(target, Atomic::CompareSwap { compare, swap }), result)
    }

    /// Asks for a completion with this id. An unsignalled request that fails completes with id 0.
    pub fn signalled(mut self, id: u64) -> Self {
        (self.work.signalled, self.work.id) = (true, id);
        self
    }

    /// Adds a value that the peer finds in its completion. A write then uses up one of the peer's receives.
    pub fn immediate(mut self, value: u32) -> Self {
        self.work.immediate = Some(value);
        self
    }

    /// Wakes a peer that waits with [`Notify::Solicited`](crate::Notify).
    pub fn solicited(mut self) -> Self {
        self.work.solicited = true;
        self
    }

    /// Starts only once the earlier reads and atomics have completed. On an adapter that places data out of
    /// order, this also makes a read see the earlier writes.
    #[cfg(feature = "internal-unstable")]
    #[doc(hidden)]
    pub fn fenced(mut self) -> Self {
        self.work.fenced = true;
        self
    }

    /// Copies the payload into the request as it is posted, so the source can be reused at once.
    pub fn inline(mut self) -> Self {
        self.work.inline = true;
        self
    }
}

/// Requests that [`QueuePair::prepare`](crate::QueuePair::prepare) has checked and put into the
/// device's own form, to be posted any number of times.
pub struct SendList {
    pub(crate) owner: u64,
    pub(crate) requests: Provider<system::Chain, Box<[Work]>>,
}

impl SendList {
    /// Makes request `index` signalled with the given id, or unsignalled.
    ///
    /// # Panics
    /// If there is no such request.
    #[inline(always)]
    pub fn set_signal(&mut self, index: usize, id: Option<u64>) {
        match &mut self.requests {
            Provider::System(chain) => chain.set_signal(index, id),
            Provider::Soft(list) => (list[index].signalled, list[index].id) = (id.is_some(), id.unwrap_or(0)),
        }
    }
}
