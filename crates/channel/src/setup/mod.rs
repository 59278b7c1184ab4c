//! From a device, or from a bare address, to a connected channel.

mod endpoint;
mod handshake;
mod hello;
mod select;
mod tcp;

#[cfg(feature = "internal-unstable")]
pub use endpoint::{Endpoint, Route};
pub use tcp::Listener;
