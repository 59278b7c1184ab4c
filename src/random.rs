//! Numbers that a peer cannot guess.

use std::hash::{BuildHasher, RandomState};

/// For packet sequence numbers, payload seeds and nonces. This is SipHash under a key from the
/// kernel, which unlike a direct request cannot fail. Keys do not come from here.
pub fn word() -> u64 {
    RandomState::new().hash_one(0u8)
}
