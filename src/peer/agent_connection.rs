//! The control connection between `mesh`'s coordinator and one agent, from the agent's side, and the server's
//! end of a pair's session.

use super::connect::{self, Connection};
use super::control::{ControlConnection, ControlSender, Relay};
use super::handshake;
use super::message::{Reply, Request};
use super::pipe::{Deadline, Duplex};
use super::server::{self, ControlAddresses, Policy};
use super::{Auth, Caps};
use crate::bench::SharedContexts;
use crate::model::{ConnectError, ControlError, Fault, HandshakeError, Pair};
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

const HANDSHAKE_TIME: Duration = Duration::from_secs(15);

pub struct AgentConnection(pub(super) Connection);

/// What `serve` runs for a coordinator that asks it to take part in `mesh`.
pub type ServeAgent = fn(&AgentConnection, Option<Caps>) -> Result<(), ControlError>;

impl AgentConnection {
    pub fn dial(host: &str, port: u16, auth: &Auth) -> Result<Self, ConnectError> {
        connect::to_server(host, port, auth, &Default::default()).map(Self)
    }

    /// The connection of an agent that ssh has started.
    pub fn stdio() -> Result<Self, HandshakeError> {
        let ssh = std::env::var("SSH_CONNECTION").unwrap_or_default();
        let address = ssh.split([' ']).nth(2).and_then(|address| address.parse::<IpAddr>().ok());
        let streams = || {
            Duplex::new(io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?)
        };
        Self::answer(streams(), address.map(|ip| ip.to_canonical()))
    }

    /// The connection of rank 0's own agent, whose coordinator has the other end of `socket`.
    pub fn in_process(socket: UnixStream) -> Result<Self, HandshakeError> {
        Self::answer(Duplex::of_socket(socket), None)
    }

    fn answer(duplex: io::Result<Duplex>, address: Option<IpAddr>) -> Result<Self, HandshakeError> {
        let control =
            handshake::as_server(duplex.map_err(ControlError::from)?, None, Deadline::of(HANDSHAKE_TIME))?;
        Ok(Self(Connection::plain(control, address)))
    }

    /// This end's IP address, if the connection has one.
    pub fn address(&self) -> Option<IpAddr> {
        self.0.local_address
    }

    pub fn sender(&self) -> ControlSender {
        self.0.control.sender()
    }

    /// The next message, if one comes within `wait`.
    pub fn poll(&self, wait: Duration) -> Result<Option<Vec<u8>>, ControlError> {
        self.0.control.poll_bytes(wait)
    }
}

/// The first message to a `serve` that is to be an agent.
pub fn request_for_agent() -> Vec<u8> {
    serde_json::to_vec(&Request::JoinMesh).unwrap_or_default()
}

/// Why `serve` will not be an agent, if that is what its `answer` says.
pub fn refusal_of_agent(answer: &[u8]) -> Option<Fault> {
    if let Ok(Reply::Failed { fault }) = serde_json::from_slice(answer) { Some(fault) } else { None }
}

/// The far end of [`super::PeerSpec::Relayed`]. The addresses are the client's and this host's.
pub fn serve_relayed(
    relay: Arc<dyn Relay>,
    addresses: Pair<Option<IpAddr>>,
    caps: Option<Caps>,
    contexts: Option<SharedContexts>,
) -> Result<u64, ControlError> {
    let control = ControlConnection::Relayed(relay);
    let hello = control.receive(Deadline::of(server::IDLE))?;
    let ends = ControlAddresses { client: addresses.local, server: addresses.remote };
    server::serve(control, hello, &Policy { caps, contexts, ..Policy::default() }, ends)
}
