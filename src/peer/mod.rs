//! The control protocol between two rdmakit processes: connecting, the client's side, and the server's side.

mod agent_connection;
mod cabling;
mod capabilities;
mod client;
mod client_usage;
mod connect;
mod control;
mod flows;
#[cfg(test)]
mod fuzz;
mod handshake;
pub mod key;
pub mod listener;
mod message;
mod pipe;
mod port_loads;
mod progress;
mod run;
mod server;
mod server_flows;
mod source;
mod ssh;
mod stream;

pub use agent_connection::{AgentConnection, serve_relayed};
pub use capabilities::Capabilities;
pub use client::ClientSession;
pub use connect::{Auth, PeerSpec};
pub use control::ControlSender;
pub use run::RunError;
pub use server::{Caps, serve_stdio};
pub use source::LocalSources;
pub use stream::Sink;

/// The TCP port of `serve`, beside perftest's 18515.
pub const DEFAULT_PORT: u16 = 18_520;
