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
mod hub;
pub mod key;
mod link;
pub mod listener;
mod login;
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
mod tunnel;

pub use agent_connection::{AgentConnection, refusal_of_agent, request_for_agent, serve_relayed};
pub use capabilities::Capabilities;
pub use client::ClientSession;
pub use connect::{Auth, PeerSpec, dial_plainly};
pub use control::ControlSender;
pub use hub::{Hub, LinkId};
pub use link::{Link, LinkEvent};
pub use login::{Login, Logins};
pub use run::RunError;
pub use server::{Caps, serve_stdio};
pub use source::LocalSources;
pub use stream::Sink;
pub use tunnel::{Offer, Part, RelayEnds, Tunnel, TunnelDevices};

/// The TCP port of `serve`, beside perftest's 18515.
pub const DEFAULT_PORT: u16 = 18_520;
