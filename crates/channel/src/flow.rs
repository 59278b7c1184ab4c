//! Flow control: counters and rules, with no I/O, buffer or clock.
//!
//! A data send spends two things, which come back at different times and are never merged: a
//! *credit*, which is a receive buffer at the peer, and a *slot* of our own send queue. The peer
//! returns a credit once its application has read. Only a polled completion returns a slot.

use crate::error::require;
use crate::header::{Header, Kind};
use crate::{Error, Result};

/// The part of each work queue that is kept for sends with no data, which need no credit.
///
/// Three receives are enough because no more can be unread: one `End` or `Abandon`, one `Receipt`,
/// and one `Credits`, since each of those returns over half of the window.
pub(crate) const CONTROL_SLOTS: u32 = 3;

/// A send that has been accounted for, and must now be posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Post {
    pub(crate) header: Header,
    pub(crate) signalled: bool,
    pub(crate) solicited: bool,
}

/// What keeps data from being sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shortage {
    Credits,
    Slots,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Outbound {
    Open,
    EndSent,
    Confirmed,
    AbandonDue,
    AbandonSent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Inbound {
    BetweenMessages,
    WithinMessage,
    Ended,
    ReceiptSent,
    Abandoned,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Flow {
    /// The number of data slots in the send queue, which is also the peer's allowance of credits.
    window: u32,
    peer_window: u32,
    peer_sleeps: bool,
    credits: u32,
    slots: u32,
    control_slots: u32,
    /// Pieces that have arrived and whose buffers have not been posted again.
    unread: u32,
    /// Buffers posted again that the peer has not been told of.
    owed: u32,
    /// Control sends yet to be retired, up to and including our `End`.
    until_end: u32,
    unsignalled: u32,
    unsolicited: u32,
    outbound: Outbound,
    inbound: Inbound,
}

impl Flow {
    /// Both depths must exceed [`CONTROL_SLOTS`], and each window must fit the header's 16 bits.
    pub(crate) fn new(depth: u32, peer_depth: u32, peer_sleeps: bool) -> Self {
        let (window, peer_window) = (depth - CONTROL_SLOTS, peer_depth - CONTROL_SLOTS);
        Self {
            window,
            peer_window,
            peer_sleeps,
            credits: peer_window,
            slots: window,
            control_slots: CONTROL_SLOTS,
            unread: 0,
            owed: 0,
            until_end: 0,
            unsignalled: 0,
            unsolicited: 0,
            outbound: Outbound::Open,
            inbound: Inbound::BetweenMessages,
        }
    }

    pub(crate) fn shortage(&self) -> Option<Shortage> {
        match (self.credits, self.slots) {
            (0, _) => Some(Shortage::Credits),
            (_, 0) => Some(Shortage::Slots),
            _ => None,
        }
    }

    /// Accounts for one piece of a message, unless there is a [`shortage`](Self::shortage).
    pub(crate) fn send_data(&mut self, last: bool) -> Option<Post> {
        if self.shortage().is_some() {
            return None;
        }
        self.credits -= 1;
        self.slots -= 1;
        self.unsignalled += 1;
        self.unsolicited += 1;
        // Fewer than a window go unsignalled, so a full send queue always has a completion coming.
        let signalled = self.unsignalled > self.window / 4;
        // The peer may sleep through a piece only if another is sure to follow at once. It is also woken now
        // and then within a long message, to keep that moving.
        let pauses = last || self.shortage().is_some();
        let solicited = pauses || self.unsolicited > self.window.min(self.peer_window) / 4;
        Some(self.post(if last { Kind::Last } else { Kind::Part }, signalled, solicited))
    }

    /// Accounts for the next send without data, if one is due and has a slot.
    ///
    /// `finishing` says that all our data has been sent, and `read_to_end` that the application
    /// wants no more. Call this until it gives `None`, after every other change.
    pub(crate) fn send_control(&mut self, finishing: bool, read_to_end: bool) -> Option<Post> {
        if self.control_slots == 0 {
            return None;
        }
        let kind = if finishing && self.outbound == Outbound::Open {
            self.outbound = Outbound::EndSent;
            self.until_end = CONTROL_SLOTS - self.control_slots + 1;
            Kind::End
        } else if self.outbound == Outbound::AbandonDue {
            self.outbound = Outbound::AbandonSent;
            Kind::Abandon
        } else if self.inbound == Inbound::Ended && self.unread == 0 && read_to_end {
            self.inbound = Inbound::ReceiptSent;
            Kind::Receipt
        } else if self.grant_due() {
            Kind::Credits
        } else {
            return None;
        };
        self.control_slots -= 1;
        Some(self.post(kind, true, true))
    }

    /// Makes an `Abandon` due, unless our end has been sent.
    pub(crate) fn abandon(&mut self) {
        if self.outbound == Outbound::Open {
            self.outbound = Outbound::AbandonDue;
        }
    }

    fn grant_due(&self) -> bool {
        self.owed > self.window / 2 && self.peer_may_send()
    }

    pub(crate) fn grant_needs_slot(&self) -> bool {
        self.control_slots == 0 && self.grant_due()
    }

    fn post(&mut self, kind: Kind, signalled: bool, solicited: bool) -> Post {
        if signalled {
            self.unsignalled = 0;
        }
        if solicited {
            self.unsolicited = 0;
        }
        let header = Header { kind, credits: std::mem::take(&mut self.owed) as u16 };
        Post { header, signalled, solicited: solicited && self.peer_sleeps }
    }

    /// Frees the slot of a send that a polled completion has retired.
    pub(crate) fn handle_retired(&mut self, data: bool) {
        *(if data { &mut self.slots } else { &mut self.control_slots }) += 1;
        self.until_end = self.until_end.saturating_sub((!data).into());
    }

    /// Accounts for a send from the peer, and checks it against every rule.
    pub(crate) fn handle_arrival(&mut self, header: Header) -> Result<()> {
        let rule = |holds, broken| require(holds, || Error::Protocol(broken));
        let granted = u32::from(header.credits);
        rule(self.credits + granted <= self.peer_window, "it returned credits that were never spent")?;
        match header.kind {
            Kind::Credits => rule(granted > 0, "it sent an empty grant")?,
            Kind::Part | Kind::Last => {
                rule(self.peer_may_send(), "it sent data after its end")?;
                rule(self.unread + self.owed < self.window, "it sent data without a credit")?;
                self.unread += 1;
                self.inbound =
                    if header.kind == Kind::Last { Inbound::BetweenMessages } else { Inbound::WithinMessage };
            }
            Kind::End => {
                rule(self.inbound == Inbound::BetweenMessages, "it ended twice, or within a message")?;
                self.inbound = Inbound::Ended;
            }
            Kind::Abandon => {
                rule(self.peer_may_send(), "it ended twice")?;
                self.inbound = Inbound::Abandoned;
            }
            Kind::Receipt => {
                rule(self.outbound == Outbound::EndSent, "it confirmed an end that was not sent")?;
                self.outbound = Outbound::Confirmed;
            }
        }
        self.credits += granted;
        Ok(())
    }

    /// Accounts for a piece that the application has read, and whose buffer has been posted again.
    pub(crate) fn handle_read(&mut self) {
        self.unread -= 1;
        self.owed += 1;
    }

    /// Whether anything may be held up by a send completion. If not, polling for them can wait.
    pub(crate) fn needs_completions(&self) -> bool {
        let closing = self.inbound == Inbound::ReceiptSent && self.control_slots < CONTROL_SLOTS;
        self.slots == 0 || self.control_slots == 0 || self.until_end > 0 || closing
    }

    fn peer_may_send(&self) -> bool {
        matches!(self.inbound, Inbound::BetweenMessages | Inbound::WithinMessage)
    }

    pub(crate) fn peer_has_abandoned(&self) -> bool {
        self.inbound == Inbound::Abandoned
    }

    pub(crate) fn peer_has_ended(&self) -> bool {
        matches!(self.inbound, Inbound::Ended | Inbound::ReceiptSent)
    }

    /// Whether our receipt has reached the peer's device, so that our queue pair may go.
    pub(crate) fn receipt_delivered(&self) -> bool {
        self.inbound == Inbound::ReceiptSent && self.control_slots == CONTROL_SLOTS
    }

    /// Whether our end, and so all our data, has reached the peer's device.
    pub(crate) fn end_delivered(&self) -> bool {
        self.confirmed() || self.outbound == Outbound::EndSent && self.until_end == 0
    }

    /// Whether the peer's application has read all that we sent.
    pub(crate) fn confirmed(&self) -> bool {
        self.outbound == Outbound::Confirmed
    }

    /// Whether the queue pair may go: our end is confirmed, and no receipt is still due to the peer.
    pub(crate) fn finished(&self) -> bool {
        let owes_receipt = self.peer_has_ended() && self.unread == 0 && !self.receipt_delivered();
        self.confirmed() && !owes_receipt
    }

    /// The credits that this end holds, and those of the peer that are unread or not yet returned.
    #[cfg(test)]
    pub(crate) fn balances(&self) -> (u32, u32) {
        (self.credits, self.unread + self.owed)
    }
}
