//! Random numbers that a peer cannot guess, for all but keys.

use std::hash::{BuildHasher, RandomState};

/// 64 random bits, for packet sequence numbers, payload seeds and nonces. They are SipHash under a key from
/// the kernel, which unlike a direct request cannot fail.
pub fn word() -> u64 {
    RandomState::new().hash_one(0u8)
}

/// A flow label that is not 0, even with its low byte changed. Label 0 lets the adapter choose the flow.
pub fn flow_label() -> u32 {
    word() as u32 % 0xf_0000 + 0x100
}
