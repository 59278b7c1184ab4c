//! Caps on the lists in a snapshot, which may come from a peer or a file. They keep the audit's rules quick.

use serde::de::{IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

pub(super) const MOST_DEVICES: usize = 512;
pub(super) const MOST_PORTS: usize = 8;
pub(super) const MOST_INTERFACES: usize = 1024;
/// The cap on lists that real hosts keep short, such as GPUs or an interface's addresses.
pub(super) const FEW: usize = 64;

/// Deserializes the first `N` items of a list, and skips the rest.
pub(super) fn at_most<'de, const N: usize, D: Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<Vec<T>, D::Error> {
    struct First<const N: usize, T>(Vec<T>);

    impl<'de, const N: usize, T: Deserialize<'de>> Visitor<'de> for First<N, T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a list")
        }

        // Items past the cap are never built: three bytes of JSON can take hundreds in memory.
        fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Vec<T>, A::Error> {
            while self.0.len() < N {
                let Some(item) = list.next_element()? else { return Ok(self.0) };
                self.0.push(item);
            }
            while list.next_element::<IgnoredAny>()?.is_some() {}
            Ok(self.0)
        }
    }
    from.deserialize_seq(First::<N, T>(Vec::new()))
}
