//! Numbers that a peer cannot guess.

use std::hash::{BuildHasher, RandomState};

/// For packet sequence numbers, payload seeds and nonces. This is SipHash under a key from the
/// kernel, which unlike a direct request cannot fail. Keys do not come from here.
pub fn word() -> u64 {
    RandomState::new().hash_one(0u8)
}

/// Neither it nor one that differs in its low byte is 0, which would leave the flow to the adapter.
pub fn flow_label() -> u32 {
    word() as u32 % 0xf_0000 + 0x100
}
