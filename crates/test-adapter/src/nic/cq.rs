//! The test adapter's completion queues and completion channels.

use super::device::CLOCK_KHZ;
use super::events::Events;
use super::lock::announce_progress;
use super::{Handle, Locked, Nic, Owned};
use crate::abi::*;
use crate::link::Booking;
use crate::no_data::RawCq;
use crate::rule::{Rule, Verb};
use nix::errno::Errno;
use std::collections::VecDeque;
use std::time::Instant;

pub(super) struct Channel {
    _raw: Owned<ibv_comp_channel>,
    context: Handle,
    /// Each event is a completion queue and the program's `cq_context` for it.
    pub(super) events: Events<(Handle, Handle)>,
}

/// The slots that polling an entry gives back.
#[derive(Clone, Copy)]
pub(super) enum Frees {
    Sends(u32),
    Receive,
}

pub(crate) struct Entry {
    pub(crate) wc: ibv_wc,
    /// In ticks of the adapter's clock.
    pub(crate) timestamp: u64,
    pub(super) qp: Handle,
    pub(super) frees: Frees,
    pub(super) booking: Option<Booking>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Armed {
    No,
    Solicited,
    All,
}

pub(super) struct Cq {
    _raw: Owned<RawCq>,
    pub(super) context: Handle,
    channel: Option<Handle>,
    user: Handle,
    capacity: usize,
    pub(super) entries: VecDeque<Entry>,
    /// The entry that the extended calls are looking at.
    current: Option<Entry>,
    armed: Armed,
    overrun: bool,
    pub(super) unacknowledged: u32,
}

impl Nic {
    pub(crate) fn create_channel(&mut self, context: Handle) -> Verb<*mut ibv_comp_channel> {
        self.contexts.get(context)?;
        let events = Events::new()?;
        let raw = Owned::new(ibv_comp_channel { context: context.pointer(), fd: events.fd(), refcnt: 0 });
        Ok(self.channels.insert(raw.get(), Channel { _raw: raw, context, events }))
    }

    pub(crate) fn destroy_channel(&mut self, channel: Handle) -> Verb {
        self.cqs.require_none(|cq| cq.channel == Some(channel))?;
        self.channels.remove(channel).map(drop)
    }

    /// Makes a completion queue. `raw` holds the extended functions, if any.
    pub(crate) fn create_cq(
        &mut self,
        context: Handle,
        attr: &ibv_cq_init_attr_ex,
        mut raw: ibv_cq_ex,
    ) -> Verb<*mut ibv_cq_ex> {
        let (profile, most) = (self.profile(), self.profile().max_cq_entries);
        self.contexts.get(context)?;
        Rule::DeviceLimit.require(
            (1..=most).contains(&attr.cqe) && attr.comp_vector == 0,
            format_args!(
                "{} entries on vector {}; max_cqe is {most}, on one vector",
                attr.cqe, attr.comp_vector
            ),
        )?;
        let channel = Some(attr.channel).filter(|channel| !channel.is_null()).map(Handle::from);
        if let Some(channel) = channel {
            let ours = self.channels.get(channel)?.context == context;
            Rule::Handle.require(ours, "the channel belongs to another context")?;
        }
        // A ring keeps one entry empty.
        let cqe = profile.grant(attr.cqe + 1) - 1;
        let (cq_context, user) = (attr.cq_context, attr.cq_context.into());
        raw._base =
            ibv_cq { context: context.pointer(), channel: attr.channel, cq_context, cqe, ..raw._base };
        let raw = Owned::new(RawCq::new(raw));
        let pointer = raw.get().cast();
        let cq = Cq {
            _raw: raw,
            context,
            channel,
            user,
            capacity: cqe as usize,
            entries: VecDeque::new(),
            current: None,
            armed: Armed::No,
            overrun: false,
            unacknowledged: 0,
        };
        Ok(self.cqs.insert(pointer, cq))
    }

    pub(crate) fn destroy_cq(nic: &mut Locked, handle: Handle) -> Verb {
        Self::await_acks(nic, |nic| Ok(nic.cqs.get(handle)?.unacknowledged))?;
        nic.qps.require_none(|qp| qp.cqs.contains(&handle))?;
        nic.cqs.remove(handle)?;
        nic.channels.values_mut().for_each(|channel| channel.events.forget(|&(cq, _)| cq == handle));
        nic.contexts
            .values_mut()
            .for_each(|context| context.events.forget(|event| event.element == handle.0));
        Ok(())
    }

    /// As on an adapter, completions that are already waiting raise no event.
    pub(crate) fn arm(&mut self, cq: Handle, solicited_only: bool) -> Verb {
        let possible = !solicited_only || self.profile().solicited_events;
        Rule::Unsupported.require_or(
            Errno::EOPNOTSUPP,
            possible,
            "arming for solicited completions alone",
        )?;
        let cq = self.cqs.get(cq)?;
        cq.armed = cq.armed.max(if solicited_only { Armed::Solicited } else { Armed::All });
        Ok(())
    }

    pub(super) fn ticks(&self, now: Instant) -> u64 {
        (now.saturating_duration_since(self.epoch).as_nanos() * u128::from(CLOCK_KHZ) / 1_000_000) as u64
    }

    pub(super) fn complete(&mut self, handle: Handle, entry: Entry, solicited: bool) -> Verb {
        let cq = self.cqs.get(handle)?;
        if cq.entries.len() == cq.capacity {
            let context = cq.context;
            if !std::mem::replace(&mut cq.overrun, true) {
                Rule::CqOverrun.report(format_args!("a completion queue of {} entries overran", cq.capacity));
                self.raise(context, IBV_EVENT_CQ_ERR, handle);
            }
            return Ok(());
        }
        let urgent = solicited || entry.wc.status != IBV_WC_SUCCESS;
        cq.entries.push_back(entry);
        announce_progress();
        if cq.armed >= if urgent { Armed::Solicited } else { Armed::All } {
            cq.armed = Armed::No;
            if let Some(channel) = cq.channel {
                self.channels.get(channel)?.events.push((handle, cq.user));
            }
        }
        Ok(())
    }

    /// The next completion, whose slots are then free. `first` says that this poll has returned none yet.
    pub(crate) fn poll(&mut self, cq: Handle, first: bool) -> Verb<Option<Entry>> {
        let cq = self.cqs.get(cq)?;
        if cq.overrun {
            return Err(Errno::EOVERFLOW);
        }
        // After a stall the last completion waits for the next poll, so that the program posts again before
        // the link looks idle. With a channel it does not, since a short poll may send the program to sleep.
        let booking = cq.entries.front().and_then(|entry| entry.booking.as_ref());
        if !first
            && cq.channel.is_none()
            && booking.is_some_and(|booking| booking.ends_a_stalled_run(Instant::now()))
        {
            return Ok(None);
        }
        let Some(mut entry) = cq.entries.pop_front() else { return Ok(None) };
        entry.booking = None;
        let queues = &mut self.qps.get(entry.qp)?.queues;
        match entry.frees {
            Frees::Sends(count) => queues.send_slots -= count,
            Frees::Receive => queues.recv_slots -= 1,
        }
        Ok(Some(entry))
    }

    pub(crate) fn has_completions(&self) -> bool {
        self.cqs.find(|cq| !cq.entries.is_empty()).is_some()
    }

    /// The entry that `ibv_start_poll` or `ibv_next_poll` stopped at.
    pub(crate) fn current(&mut self, cq: Handle) -> Verb<&mut Option<Entry>> {
        Ok(&mut self.cqs.get(cq)?.current)
    }
}
