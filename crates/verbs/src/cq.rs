//! Completion queues, and the channels on which they wake a sleeper.

use crate::error::require;
use crate::provider::{OTHER_CONTEXT, Provider, either};
use crate::system::CqKind;
use crate::{Completion, Context, Error, Result, soft, system};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

/// Which completions raise an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notify {
    /// Any.
    All,
    /// Only receives whose sender marked them solicited, and failures. On a device that cannot tell
    /// those apart, such as MANA, any completion raises the event.
    Solicited,
}

/// A queue of finished work requests.
pub struct CompletionQueue {
    pub(crate) handle: Provider<Arc<system::Cq>, Arc<soft::Cq>>,
    has_channel: bool,
}

impl CompletionQueue {
    pub(crate) fn new(
        context: &Context,
        entries: u32,
        channel: Option<&CompletionChannel>,
        kind: CqKind,
    ) -> Result<Self> {
        require(entries > 0, "a completion queue needs at least one entry")?;
        require(
            entries <= context.attr().max_cq_entries,
            "more completion queue entries than the device allows",
        )?;
        use Provider::{Soft, System};
        let handle = match (&context.0, channel.map(|channel| &channel.0)) {
            (System(context), None) => System(system::Cq::new(context, entries, None, kind)?),
            (System(context), Some(System(channel))) => {
                System(system::Cq::new(context, entries, Some(channel), kind)?)
            }
            (Soft(_), _) if kind == CqKind::Timestamped => {
                return Err(Error::unsupported("timestamps on soft"));
            }
            (Soft(device), None) => Soft(soft::Cq::new(device, entries, None)?),
            (Soft(device), Some(Soft(channel))) => Soft(soft::Cq::new(device, entries, Some(channel))?),
            _ => return Err(OTHER_CONTEXT),
        };
        Ok(Self { handle, has_channel: channel.is_some() })
    }

    /// Moves waiting completions into `out` and returns how many. Never blocks.
    ///
    /// This is what frees work queue slots: those of each completed request and of the unsignalled
    /// ones before it.
    #[inline(always)]
    pub fn poll(&mut self, out: &mut [Completion]) -> Result<usize> {
        either!(&self.handle, cq => cq.poll(out))
    }

    /// Takes one completion of a queue from [`Context::create_timestamped_cq`], with the device's clock
    /// at that moment, in its own ticks. A failed completion has no time, and gives 0.
    #[cfg(feature = "internal-unstable")]
    #[doc(hidden)]
    pub fn poll_timestamped(&mut self) -> Result<Option<(Completion, u64)>> {
        let polled = match &self.handle {
            Provider::System(cq) => cq.poll_timestamped(),
            Provider::Soft(_) => None,
        };
        polled.unwrap_or(Err(Error::Invalid("the completion queue records no timestamps")))
    }

    /// Asks for one event on the queue's channel, for the next completion to be added.
    ///
    /// Completions that are already waiting may raise none, so poll once more before sleeping.
    pub fn arm(&mut self, notify: Notify) -> Result<()> {
        require(self.has_channel, "only a completion queue with a channel can be armed")?;
        either!(&self.handle, cq => cq.arm(notify))
    }
}

/// A descriptor that becomes readable when an armed completion queue gets a completion.
pub struct CompletionChannel(Provider<Arc<system::Channel>, Arc<soft::Channel>>);

impl CompletionChannel {
    pub(crate) fn new(context: &Context) -> Result<Self> {
        Ok(Self(match &context.0 {
            Provider::System(context) => Provider::System(Arc::new(system::Channel::new(context)?)),
            Provider::Soft(_) => Provider::Soft(Arc::new(soft::Channel::new()?)),
        }))
    }

    /// Sleeps until there is an event, a signal arrives or `timeout` passes, then takes and
    /// acknowledges every event. Returns whether there was any; the queues that raised one need
    /// arming again.
    ///
    /// After waiting on the descriptor elsewhere, call this with a zero `timeout`.
    pub fn wait(&self, timeout: Duration) -> Result<bool> {
        if !timeout.is_zero() {
            let timeout = timeout.min(Duration::from_secs(i32::MAX as u64));
            match ppoll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], Some(timeout.into()), None) {
                Ok(0) | Err(Errno::EINTR) => return Ok(false),
                Ok(_) => {}
                Err(errno) => return Err(Error::os("ppoll", errno)),
            }
        }
        either!(&self.0, channel => channel.take_events())
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        either!(&self.0, channel => channel.as_fd())
    }
}
