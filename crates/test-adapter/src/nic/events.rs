//! The test adapter's asynchronous and completion events, and the check that each is acknowledged.

use super::lock::announce_progress;
use super::{Handle, Locked, Nic};
use crate::abi::*;
use crate::rule::{Rule, Verb};
use nix::errno::Errno;
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::collections::VecDeque;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long a destroy waits for another thread's acknowledgement, where libibverbs waits for ever.
const ACK_TIMEOUT: Duration = Duration::from_secs(2);

/// Events and a descriptor that is readable exactly while there are any.
pub(super) struct Events<T> {
    waiting: VecDeque<T>,
    count: Arc<EventFd>,
}

impl<T> Events<T> {
    pub(super) fn new() -> Verb<Self> {
        let count = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_SEMAPHORE)?;
        Ok(Self { waiting: VecDeque::new(), count: Arc::new(count) })
    }

    pub(super) fn fd(&self) -> RawFd {
        self.count.as_raw_fd()
    }

    pub(super) fn push(&mut self, event: T) {
        if self.count.write(1).is_ok() {
            self.waiting.push_back(event);
        }
    }

    /// The oldest event, or else the descriptor to wait on.
    fn pop(&mut self) -> Result<T, Arc<EventFd>> {
        let event = self.waiting.pop_front().ok_or_else(|| Arc::clone(&self.count))?;
        let _ = self.count.read();
        Ok(event)
    }

    /// Drops the unread events of an object that is being destroyed.
    pub(super) fn forget(&mut self, stale: impl Fn(&T) -> bool) {
        self.waiting.retain(|event| {
            if stale(event) {
                let _ = self.count.read();
            }
            !stale(event)
        });
    }
}

/// An event, or the descriptor to wait on for one.
pub(crate) type Next<T> = Verb<Result<T, Arc<EventFd>>>;

impl Nic {
    pub(super) fn raise(&mut self, context: Handle, event_type: u32, object: Handle) {
        if let Ok(context) = self.contexts.get(context) {
            context.events.push(ibv_async_event { element: object.0, event_type });
        }
    }

    pub(super) fn raise_port_down_events(&mut self, now: Instant) {
        let mut element = [0; size_of::<usize>()];
        element[..4].copy_from_slice(&1u32.to_ne_bytes());
        let event_type =
            if self.settings.down_is_fatal { IBV_EVENT_DEVICE_FATAL } else { IBV_EVENT_PORT_ERR };
        let event = ibv_async_event { element: usize::from_ne_bytes(element), event_type };
        for (device, port) in self.ports.iter_mut().enumerate() {
            if port.take_went_down(now) {
                let contexts = self.contexts.values_mut().filter(|context| context.device == device);
                contexts.for_each(|context| context.events.push(event));
            }
        }
    }

    fn unacknowledged(&mut self, event: &ibv_async_event) -> Verb<Option<&mut u32>> {
        Ok(match event.event_type {
            IBV_EVENT_CQ_ERR => Some(&mut self.cqs.get(Handle(event.element))?.unacknowledged),
            IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                Some(&mut self.qps.get(Handle(event.element))?.unacknowledged)
            }
            _ => None,
        })
    }

    pub(crate) fn next_async_event(&mut self, context: Handle) -> Next<ibv_async_event> {
        let next = self.contexts.get(context)?.events.pop();
        if let Ok(event) = &next
            && let Some(count) = self.unacknowledged(event)?
        {
            *count += 1;
        }
        Ok(next)
    }

    pub(crate) fn ack_async_event(&mut self, event: &ibv_async_event) -> Verb {
        self.unacknowledged(event)?.map_or(Ok(()), |count| acknowledge(count, 1))
    }

    /// The next event's completion queue, and the program's `cq_context` for it.
    pub(crate) fn next_cq_event(&mut self, channel: Handle) -> Next<(Handle, Handle)> {
        let next = self.channels.get(channel)?.events.pop();
        if let Ok((cq, _)) = next {
            self.cqs.get(cq)?.unacknowledged += 1;
        }
        Ok(next)
    }

    pub(crate) fn ack_cq_events(&mut self, cq: Handle, events: u32) -> Verb {
        acknowledge(&mut self.cqs.get(cq)?.unacknowledged, events)
    }

    /// Waits, with the lock released, until `count` gives 0.
    pub(super) fn await_acks(nic: &mut Locked, count: impl Fn(&mut Self) -> Verb<u32>) -> Verb {
        let deadline = Instant::now() + ACK_TIMEOUT;
        while count(nic)? > 0 {
            let detail = "an event is not acknowledged, so libibverbs would hang in this destroy";
            Rule::EventAck.require_or(Errno::EBUSY, Instant::now() < deadline, detail)?;
            nic.wait(deadline.saturating_duration_since(Instant::now()));
        }
        Ok(())
    }
}

fn acknowledge(count: &mut u32, events: u32) -> Verb {
    Rule::EventAck.require(events <= *count, "more events acknowledged than were read")?;
    *count -= events;
    announce_progress();
    Ok(())
}
