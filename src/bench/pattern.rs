//! The payloads of checked runs. They differ by message and by offset, so that data which is stale, misplaced
//! or meant for another message cannot pass for right.

use crate::model::Role;

/// An endless stream of bytes that both ends can compute.
#[derive(Clone, Copy)]
pub(super) struct Pattern(u64);

/// The finaliser of SplitMix64.
pub(super) fn mix(mut value: u64) -> u64 {
    value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

pub(super) fn first_difference(found: &[u8], expected: &[u8]) -> usize {
    found.iter().zip(expected).take_while(|(found, expected)| found == expected).count()
}

impl Pattern {
    /// The payload of one message. `from` is the end that the bytes come from.
    pub(super) fn new(seed: u64, from: Role, qp_index: usize, message: u64) -> Self {
        Self(mix(mix(seed ^ (qp_index as u64) << 1 ^ from as u64).wrapping_add(message)))
    }

    /// The same stream, starting `words` words of 8 bytes on.
    pub(super) fn skip(self, words: usize) -> Self {
        Self(self.0.wrapping_add(words as u64))
    }

    pub(super) fn fill(self, out: &mut [u8]) {
        let (words, tail) = out.as_chunks_mut::<8>();
        for (index, word) in words.iter_mut().enumerate() {
            *word = mix(self.skip(index).0).to_le_bytes();
        }
        tail.copy_from_slice(&mix(self.skip(words.len()).0).to_le_bytes()[..tail.len()]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashSet;

    #[test]
    fn no_word_repeats_across_offsets_messages_queue_pairs_or_directions() {
        let mut seen = HashSet::new();
        for (from, qp_index, message) in
            [(Role::Client, 0, 0), (Role::Client, 0, 1), (Role::Client, 1, 0), (Role::Server, 0, 0)]
        {
            let mut bytes = [0; 4096];
            Pattern::new(7, from, qp_index, message).fill(&mut bytes);
            assert!(bytes.chunks(8).all(|word| seen.insert(word.to_vec())));
        }
    }

    #[test]
    fn any_part_can_be_worked_out_alone() {
        let pattern = Pattern::new(1, Role::Client, 0, 0);
        let (mut whole, mut part) = ([0; 64], [0; 13]);
        pattern.fill(&mut whole);
        pattern.skip(3).fill(&mut part);
        assert_eq!(whole[24..37], part);
    }
}
