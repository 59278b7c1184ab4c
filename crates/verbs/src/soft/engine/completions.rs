//! The soft device's completion queues and their one-shot notification.

use super::table::Table;
use crate::{Completion, Notify};
use std::collections::VecDeque;

/// The work queue slots that polling an entry gives back.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Frees {
    /// The slots of all requests up to this count, which runs from the first ever posted to the send queue.
    SendsUpTo(u64),
    Receive,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub(crate) completion: Completion,
    pub(crate) frees: Frees,
    pub(crate) solicited: bool,
}

pub(crate) struct Cq {
    pub(crate) entries: VecDeque<Entry>,
    capacity: usize,
    armed: Option<Notify>,
    /// An entry was lost. As on an adapter, the queue is useless from then on.
    pub(crate) overrun: bool,
}

#[derive(Default)]
pub(crate) struct Cqs {
    table: Table<Cq>,
    armed: usize,
    /// The queues whose channels are owed an event.
    pub(crate) fired: Vec<u32>,
    /// How many overruns have not yet been reported as asynchronous events.
    pub(crate) overruns: usize,
}

impl Cqs {
    pub(crate) fn create(&mut self, capacity: usize) -> Option<u32> {
        self.table.insert(|_| Cq {
            entries: VecDeque::with_capacity(capacity),
            capacity,
            armed: None,
            overrun: false,
        })
    }

    pub(crate) fn destroy(&mut self, id: u32) {
        self.armed -= usize::from(self.table.remove(id).is_some_and(|cq| cq.armed.is_some()));
    }

    pub(crate) fn get_mut(&mut self, id: u32) -> Option<&mut Cq> {
        self.table.get_mut(id)
    }

    pub(crate) fn has_entries(&self, id: u32) -> bool {
        self.table.get(id).is_some_and(|cq| !cq.entries.is_empty())
    }

    /// Whether somebody may be asleep, waiting for an event.
    pub(crate) fn any_armed(&self) -> bool {
        self.armed > 0
    }

    pub(crate) fn arm(&mut self, id: u32, notify: Notify) {
        let Some(cq) = self.table.get_mut(id) else { return };
        self.armed += usize::from(cq.armed.is_none());
        // A request for every completion outranks one for the solicited ones, in either order.
        if cq.armed != Some(Notify::All) {
            cq.armed = Some(notify);
        }
    }

    pub(crate) fn push(&mut self, id: u32, entry: Entry) {
        let Some(cq) = self.table.get_mut(id) else { return };
        if cq.entries.len() < cq.capacity {
            cq.entries.push_back(entry);
        } else if !std::mem::replace(&mut cq.overrun, true) {
            self.overruns += 1;
        }
        let urgent = entry.solicited || cq.overrun || !entry.completion.status().is_success();
        if cq.armed.take_if(|notify| *notify == Notify::All || urgent).is_some() {
            self.armed -= 1;
            self.fired.push(id);
        }
    }
}
