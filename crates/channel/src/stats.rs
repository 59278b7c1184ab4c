/// What one end has done, and why it waited. A call counts as one wait, however long it lasts.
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
    /// Sends that carried a message or a piece of one.
    pub data_sends: u64,
    /// Sends that only returned credits or closed the channel.
    pub control_sends: u64,
    /// Sends that asked for a completion.
    pub signalled: u64,
    /// Sends that asked to wake the peer.
    pub solicited: u64,
}
