//! `ReorderWindow`: puts the numbers of messages that finish in any order, as on SRD, back into sequence.

/// Tracks the numbers from the oldest missing one up to a window's length beyond it.
#[derive(Clone)]
pub(super) struct ReorderWindow {
    oldest_missing: u64,
    seen: Vec<bool>,
}

impl ReorderWindow {
    pub(super) fn new(len: u32) -> Self {
        Self { oldest_missing: 0, seen: vec![false; len.max(1) as usize] }
    }

    /// The number that has these low 32 bits and is not behind the window.
    pub(super) fn widen(&self, low: u32) -> u64 {
        self.oldest_missing + u64::from(low.wrapping_sub(self.oldest_missing as u32))
    }

    /// Records `number`. Returns false if it was seen before or lies beyond the window.
    pub(super) fn insert(&mut self, number: u64) -> bool {
        let len = self.seen.len() as u64;
        (self.oldest_missing..self.oldest_missing + len).contains(&number)
            && !std::mem::replace(&mut self.seen[(number % len) as usize], true)
    }

    /// The next number in sequence, once it has been seen.
    pub(super) fn pop(&mut self) -> Option<u64> {
        let index = (self.oldest_missing % self.seen.len() as u64) as usize;
        std::mem::take(&mut self.seen[index]).then(|| {
            self.oldest_missing += 1;
            self.oldest_missing - 1
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_come_out_in_sequence_and_none_twice() {
        let mut window = ReorderWindow::new(3);
        assert_eq!([2, 1, 1, 3].map(|number| window.insert(number)), [true, true, false, false]);
        assert_eq!(window.pop(), None);
        assert!(window.insert(0));
        assert_eq!([(); 4].map(|()| window.pop()), [Some(0), Some(1), Some(2), None]);
        assert_eq!([2, 5].map(|number| window.insert(number)), [false, true]);
    }

    #[test]
    fn a_number_is_found_across_the_wrap_of_its_low_bits() {
        let window = ReorderWindow { oldest_missing: u32::MAX.into(), ..ReorderWindow::new(4) };
        assert_eq!([u32::MAX, 1].map(|low| window.widen(low)), [(1 << 32) - 1, (1 << 32) + 1]);
    }
}
