//! libibverbs' ABI, written from `infiniband/verbs.h`. It is not shared with rdmakit-verbs' binding, so that
//! a mistake in one shows against the other.
//!
//! A member whose name starts with an underscore stands for some that the adapter never touches.

#![allow(non_camel_case_types, non_snake_case, unsafe_code)]

/// Declares C structs, all valid when zeroed, and lists their layout for the test against the header.
macro_rules! structs {
    ($($(#[$attribute:meta])* struct $name:ident { $($field:ident: $type:ty,)* })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            $(#[$attribute])*
            pub struct $name { $(pub $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every member is made of integers, raw pointers and optional functions.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub(super) const LAYOUTS: &[super::check::Layout] = &[$((
            stringify!($name),
            size_of::<$name>(),
            &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),)*],
        ),)*];
    };
}

/// A member that points to a function, if the device has it.
macro_rules! function {
    ($($signature:tt)*) => { Option<unsafe extern "C" fn $($signature)*> };
}

#[cfg(test)]
mod check;
mod constants;
mod device;
mod queues;

pub use constants::*;
pub use device::*;
pub use queues::*;
