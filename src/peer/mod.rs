//! The other end: reaching it, the control protocol, and the server that speaks it.

mod client;
#[cfg(test)]
mod fuzz;
mod handshake;
pub mod key;
mod link;
pub mod listener;
mod loads;
mod message;
mod pipe;
mod reach;
mod run;
mod server;
mod ssh;
mod stream;
mod target;
mod trunk;

pub use client::{ProbeFate, ProbeResult, Session};
pub use handshake::Rejection;
pub use link::{LinkError, Outlet};
pub use reach::{Auth, Reach, ReachError};
pub use run::RunError;
pub use server::{Caps, serve_stdio};
pub use stream::Sink;
pub use target::{IpAndPort, Target};
pub use trunk::{Trunk, serve_relayed};

/// The TCP port of `serve`, beside perftest's 18515.
pub const DEFAULT_PORT: u16 = 18_520;
