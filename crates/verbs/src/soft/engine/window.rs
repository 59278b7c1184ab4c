//! How much data the soft device may have in flight.
//!
//! RoCE has no window of its own, since it expects the network to pause a sender. A UDP socket drops instead,
//! so soft keeps what is in flight below what the receiving socket can hold.

use crate::soft::wire::MAX_OVERHEAD;

/// What Linux grants a socket under its usual limit of 208 KiB, which it doubles for bookkeeping.
pub(super) const USUAL_BUFFER: u32 = 2 * 212_992;

/// The largest window. More in flight only falls out of the processors' caches.
const MAX_WINDOW: usize = 1 << 20;

/// The window for a socket buffer of this size. The kernel frees the room of datagrams already read a quarter
/// of the buffer at a time, and acknowledgements need a little too.
pub(super) fn limit(receive_buffer: u32) -> usize {
    (receive_buffer as usize / 100 * 72).min(MAX_WINDOW)
}

/// What the kernel charges a socket for one packet that arrives outside a batch: its buffer, rounded
/// up to a power of two with the headers and trailer, and its descriptor.
pub(super) fn charge(payload: u32) -> usize {
    (payload as usize + MAX_OVERHEAD + 512).next_power_of_two() + 256
}

/// A message is sent, and a read is asked for, in pieces of this many packets: about one batch.
pub(super) fn piece(mtu: u32) -> u64 {
    ((64 << 10) / u64::from(mtu)).min(64)
}
