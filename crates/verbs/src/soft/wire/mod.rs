//! The RoCEv2 packet format, from the base transport header to the ICRC. No protocol state.

mod header;
pub(crate) mod icrc;
mod packet;
#[cfg(test)]
mod tests;

pub(crate) use packet::{Body, Nak, Packet, Position, Range, Syndrome};

/// The most that the transport headers, padding and ICRC add to a payload.
pub(crate) const MAX_OVERHEAD: usize = 12 + 28 + icrc::LEN;
