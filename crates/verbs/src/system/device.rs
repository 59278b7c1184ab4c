//! Listing and opening libibverbs' devices.

use super::abi::ibv_device;
use super::library::Library;
use super::{Context, Raw, text};
use crate::Result;
use std::sync::Arc;

/// The result of `ibv_get_device_list`. Its devices can be opened only while it lives, but stay open after.
struct List {
    raw: Raw<*mut ibv_device>,
    library: &'static Library,
}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: the last `Device` of this list is gone.
        unsafe { (self.library.ibv_free_device_list)(self.raw.get()) };
    }
}

pub(crate) struct Device {
    raw: Raw<ibv_device>,
    name: String,
    list: Arc<List>,
}

impl Device {
    pub(crate) fn list() -> Result<Vec<Self>> {
        let library = Library::get()?;
        let mut count = 0;
        // SAFETY: the call writes only `count`.
        let raw = Raw::new("ibv_get_device_list", unsafe { (library.ibv_get_device_list)(&mut count) })?;
        let list = Arc::new(List { raw, library });
        (0..usize::try_from(count).unwrap_or(0))
            .map(|index| {
                // SAFETY: the list has `count` entries.
                let raw = Raw::new("ibv_get_device_list", unsafe { *list.raw.get().add(index) })?;
                // SAFETY: a listed device is valid, and its name never changes.
                let name = text(unsafe { &(*raw.get()).name });
                Ok(Self { raw, name, list: Arc::clone(&list) })
            })
            .collect()
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn open(&self) -> Result<Context> {
        // SAFETY: `self.list` keeps the device valid.
        unsafe { Context::open(self.list.library, self.raw.get()) }
    }
}
