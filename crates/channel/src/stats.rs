//! The counters that say why a channel has waited.

/// Why one end has waited. A call counts as one wait, however long it lasts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Waits to send because the peer had no buffer free: its reader is the limit.
    pub credit_waits: u64,
    /// Waits to send because our own send queue was full: the link or the device is the limit.
    pub slot_waits: u64,
    /// Times that a blocked sender slept and was woken.
    pub sender_wakeups: u64,
    /// Times that a blocked receiver slept and was woken.
    pub receiver_wakeups: u64,
}
