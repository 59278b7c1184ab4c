//! A table of the soft device's queue pairs, completion queues or regions, by the number that names each.

/// A number is a slot and a generation, so a stale one finds nothing. It fits a queue pair's 24 bits
/// and is never one of the reserved low values.
pub(crate) struct Table<T> {
    slots: Vec<(u8, Option<T>)>,
    free: std::collections::VecDeque<u16>,
}

pub(crate) const CAPACITY: u32 = 1 << 16;

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), free: Default::default() }
    }
}

impl<T> Table<T> {
    /// Gives `None` when the table is full.
    pub(crate) fn insert(&mut self, make: impl FnOnce(u32) -> T) -> Option<u32> {
        let index = match self.free.pop_front() {
            Some(index) => index,
            None => {
                let index = u16::try_from(self.slots.len()).ok()?;
                self.slots.push((0, None));
                index
            }
        };
        let (generation, value) = &mut self.slots[usize::from(index)];
        // 1 to 254: all ones in a queue pair number means multicast.
        *generation = *generation % 254 + 1;
        let number = u32::from(*generation) << 16 | u32::from(index);
        *value = Some(make(number));
        Some(number)
    }

    pub(crate) fn get(&self, number: u32) -> Option<&T> {
        let (generation, value) = self.slots.get(usize::from(number as u16))?;
        value.as_ref().filter(|_| u32::from(*generation) == number >> 16)
    }

    pub(crate) fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        let (generation, value) = self.slots.get_mut(usize::from(number as u16))?;
        value.as_mut().filter(|_| u32::from(*generation) == number >> 16)
    }

    pub(crate) fn remove(&mut self, number: u32) -> Option<T> {
        self.get(number)?;
        self.free.push_back(number as u16);
        self.slots[usize::from(number as u16)].1.take()
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().filter_map(|(_, value)| value.as_mut())
    }
}
