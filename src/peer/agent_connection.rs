//! The control connection between `mesh`'s coordinator and one agent, and the test sessions relayed over it.

use super::Auth;
use super::connect::{self, Connection};
use super::control::ControlSender;
use super::handshake;
use super::key::Key;
use super::pipe::{Deadline, Duplex};
use super::server::{self, ControlAddresses};
use super::ssh::RemoteCommand;
use crate::model::{ConnectError, ControlError, HandshakeError, Pair, Target};
use serde::de::DeserializeOwned;
use std::io;
use std::net::{IpAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// Longer than `serve` allows, since thousands of ranks may call at once.
const HANDSHAKE_TIME: Duration = Duration::from_secs(15);

pub struct AgentConnection(Connection);

impl AgentConnection {
    pub fn dial(host: &str, port: u16, auth: &Auth) -> Result<Self, ConnectError> {
        connect::to_server(host, port, auth, &Default::default()).map(Self)
    }

    /// Answers a rank's call. The caller has shown that it holds the key only once a message has come from
    /// it.
    pub fn accept(stream: TcpStream, key: Option<&Key>) -> Result<Self, HandshakeError> {
        let address = stream.local_addr().ok().map(|local| local.ip().to_canonical());
        Self::answer(stream.set_nodelay(true).and_then(|()| Duplex::of_socket(stream)), key, address)
    }

    /// Starts an agent on `target`. ssh may not prompt, since nobody can answer many logins at once.
    pub fn over_ssh(target: &Target, copy: bool, time: Duration) -> Result<Self, ConnectError> {
        let command = RemoteCommand { arguments: "mesh --stdio", prompts: false };
        connect::ssh_with(target, copy, command, Deadline::interruptible(time)).map(Self)
    }

    /// The far end of [`Self::over_ssh`].
    pub fn stdio() -> Result<Self, HandshakeError> {
        let ssh = std::env::var("SSH_CONNECTION").unwrap_or_default();
        let address = ssh.split([' ']).nth(2).and_then(|address| address.parse::<IpAddr>().ok());
        let streams = || {
            Duplex::new(io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?)
        };
        Self::answer(streams(), None, address.map(|ip| ip.to_canonical()))
    }

    /// Makes both ends of a connection in this process, for rank 0's own agent.
    pub fn pair() -> Result<[Self; 2], ConnectError> {
        let (near, far) = UnixStream::pair().map_err(|error| ConnectError::Control(error.into()))?;
        let answering = std::thread::Builder::new()
            .spawn(|| Self::answer(Duplex::of_socket(OwnedFd::from(far)), None, None))
            .map_err(|error| ConnectError::Control(error.into()))?;
        let near = connect::relayed(&near)?;
        let far =
            answering.join().ok().and_then(Result::ok).ok_or(ConnectError::Control(ControlError::Closed))?;
        Ok([Self(near), far])
    }

    fn answer(
        duplex: io::Result<Duplex>,
        key: Option<&Key>,
        address: Option<IpAddr>,
    ) -> Result<Self, HandshakeError> {
        let control =
            handshake::as_server(duplex.map_err(ControlError::from)?, key, Deadline::of(HANDSHAKE_TIME))?;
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
    pub fn poll<T: DeserializeOwned>(&self, wait: Duration) -> Result<Option<T>, ControlError> {
        self.0.control.poll(wait)
    }
}

/// The far end of [`super::PeerSpec::Relayed`]. The addresses are the client's and this host's.
pub fn serve_relayed(stream: UnixStream, addresses: Pair<Option<IpAddr>>) -> Result<(), HandshakeError> {
    let duplex = Duplex::of_socket(stream).map_err(ControlError::from)?;
    server::serve_trusted(duplex, ControlAddresses { client: addresses.local, server: addresses.remote })
}
