//! Tables of the test adapter's objects, keyed by the pointers that the program holds.

#![allow(unsafe_code)]

use crate::rule::{Rule, Verb};
use nix::errno::Errno;
use std::collections::BTreeMap;
use std::ptr::{self, NonNull};

/// A program's pointer, used only as a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Handle(pub(crate) usize);

impl<T> From<*mut T> for Handle {
    fn from(pointer: *mut T) -> Self {
        Self(pointer.expose_provenance())
    }
}

impl Handle {
    pub(crate) fn pointer<T>(self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.0)
    }
}

/// An allocation that the program may read and write too, so no reference to it is ever made.
pub(crate) struct Owned<T: ?Sized>(NonNull<T>);

// SAFETY: `Owned` is used only for C structs and bytes, which belong to no thread.
unsafe impl<T: ?Sized> Send for Owned<T> {}

impl<T> Owned<T> {
    pub(crate) fn new(value: T) -> Self {
        Box::new(value).into()
    }
}

impl<T: ?Sized> From<Box<T>> for Owned<T> {
    fn from(value: Box<T>) -> Self {
        Self(Box::leak(value).into())
    }
}

impl<T: ?Sized> Owned<T> {
    pub(crate) fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T: ?Sized> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is the box that was leaked.
        drop(unsafe { Box::from_raw(self.get()) });
    }
}

pub(super) struct Table<T> {
    kind: &'static str,
    objects: BTreeMap<Handle, T>,
}

impl<T> Table<T> {
    pub(super) fn new(kind: &'static str) -> Self {
        Self { kind, objects: BTreeMap::new() }
    }

    /// Adds an object, and returns `pointer` for the program.
    pub(super) fn insert<C>(&mut self, pointer: *mut C, object: T) -> *mut C {
        self.objects.insert(pointer.into(), object);
        pointer
    }

    pub(super) fn get(&mut self, handle: Handle) -> Verb<&mut T> {
        self.objects.get_mut(&handle).ok_or_else(|| unknown(self.kind, handle))
    }

    pub(super) fn remove(&mut self, handle: Handle) -> Verb<T> {
        self.objects.remove(&handle).ok_or_else(|| unknown(self.kind, handle))
    }

    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = (Handle, &T)> {
        self.objects.iter().map(|(&handle, object)| (handle, object))
    }

    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.objects.values_mut()
    }

    pub(super) fn find(&self, wanted: impl Fn(&T) -> bool) -> Option<Handle> {
        self.iter().find(|(_, object)| wanted(object)).map(|(handle, _)| handle)
    }

    /// Refuses to destroy a parent while an object of this table `uses` it.
    pub(super) fn require_none(&self, uses: impl Fn(&T) -> bool) -> Verb {
        let unused = self.find(uses).is_none();
        Rule::DestroyOrder.require_or(Errno::EBUSY, unused, format_args!("a {} still uses it", self.kind))
    }
}

fn unknown(kind: &str, handle: Handle) -> Errno {
    Rule::Handle.refuse(Errno::EINVAL, format_args!("{:#x} is not a live {kind}", handle.0))
}
