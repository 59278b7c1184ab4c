//! The built-in device: RoCEv2's reliable connections from an ordinary UDP socket.
//!
//! Layers, from the bottom: `wire` is the packet format; `outbox` lays packets out in batches;
//! `engine` is the protocol, and owns no socket, clock or thread; `socket` does the system calls;
//! `driver` joins them; `device` and `objects` give them the shape of verbs.

mod device;
mod driver;
mod engine;
mod interface;
mod objects;
mod outbox;
mod socket;
mod source_ports;
mod wire;

pub(crate) use device::Device;
pub use device::SoftConfig;
#[cfg(feature = "internal-unstable")]
pub use engine::embedded as internal_unstable_engine;
pub(crate) use objects::{Channel, Cq, Mr, Pd, Qp};

/// The UDP port of RoCEv2. A peer that is not soft sends to no other.
pub const ROCE_V2_PORT: u16 = 4791;
