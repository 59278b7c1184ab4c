//! Setting a channel up: by address over TCP, or in two steps on a device that the caller has opened.

mod endpoint;
mod handshake;
mod hello;
mod select;
mod tcp;

#[cfg(feature = "internal-unstable")]
pub use endpoint::{Endpoint, Route};
pub use tcp::Listener;
