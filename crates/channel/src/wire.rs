//! `Wire`: what the channel's engine needs of a queue pair and the operating system, real or simulated.

use crate::flow::Post;
use crate::{Error, Result};
use std::collections::VecDeque;
use std::ops::DerefMut;

/// One direction of a channel, and the thread or task that owns it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Half {
    Sender,
    Receiver,
}

#[cfg_attr(test, derive(Clone, Debug, Hash))]
pub(crate) struct Arrival<Buffer> {
    pub(crate) buffer: Buffer,
    pub(crate) len: usize,
    pub(crate) immediate: Option<u32>,
}

/// Each half's descriptor is readable while an event is pending, its wake-up is set, or the peer is gone.
pub(crate) trait Wire {
    type Buffer: DerefMut<Target = [u8]>;

    fn post_send(&mut self, post: Post, payload: Option<(Self::Buffer, usize)>) -> Result<()>;

    fn post_recv(&mut self, buffer: Self::Buffer) -> Result<()>;

    /// Empties the send completion queue, and hands over each retired send's buffer, if it had one.
    fn poll_send(&mut self, retired: impl FnMut(Option<Self::Buffer>)) -> Result<()>;

    /// Empties the receive completion queue. What arrived before a failure is added too.
    fn poll_recv(&mut self, arrivals: &mut VecDeque<Arrival<Self::Buffer>>) -> Result<()>;

    /// Asks for one event, for the next send completion.
    fn arm_send(&mut self) -> Result<()>;

    /// Asks for one event, for the next solicited or failed receive.
    fn arm_recv(&mut self) -> Result<()>;

    /// Clears the pending events, and fails if the peer, the port or the device is known to be gone.
    fn take_events(&mut self) -> Result<()>;

    fn set_wakeup(&mut self, half: Half, is_set: bool);

    /// The fault of this end's port or device that lies behind `error`, or else `error` itself.
    fn cause_of(&self, error: Error) -> Error {
        error
    }

    /// Stops the queue pair, and lets the peer know if there is a way to.
    fn abort(&mut self);
}
