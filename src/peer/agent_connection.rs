//! The control link between a fleet's coordinator and one of its members, and the sessions that ride on it.

use super::Auth;
use super::connect::{self, Connection};
use super::control::ControlSender;
use super::handshake;
use super::key::Key;
use super::pipe::{Deadline, Duplex};
use super::server::{self, Ends};
use super::ssh::RemoteCommand;
use crate::model::{ConnectError, ControlError, HandshakeError, Pair, Target};
use serde::de::DeserializeOwned;
use std::io;
use std::net::{IpAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// Thousands of ranks may call at once.
const GREETING: Duration = Duration::from_secs(15);

pub struct AgentConnection(Connection);

impl AgentConnection {
    pub fn dial(host: &str, port: u16, auth: &Auth) -> Result<Self, ConnectError> {
        connect::to_server(host, port, auth).map(Self)
    }

    /// The caller has shown that it holds the key only once a message has come from it.
    pub fn accept(stream: TcpStream, key: Option<&Key>) -> Result<Self, HandshakeError> {
        let address = stream.local_addr().ok().map(|local| local.ip().to_canonical());
        Self::answer(stream.set_nodelay(true).and_then(|()| Duplex::of_socket(stream)), key, address)
    }

    /// Nobody can answer the prompts of many logins at once, so there are none.
    pub fn over_ssh(target: &Target, copy: bool, time: Duration) -> Result<Self, ConnectError> {
        let errand = RemoteCommand { arguments: "mesh --stdio", prompts: false };
        connect::ssh_with(target, copy, errand, Deadline::interruptible(time)).map(Self)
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

    /// Two ends in this process.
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
        let link = handshake::as_server(duplex.map_err(ControlError::from)?, key, Deadline::of(GREETING))?;
        Ok(Self(Connection::plain(link, address)))
    }

    /// This end's address, where it can be seen.
    pub fn address(&self) -> Option<IpAddr> {
        self.0.local_address
    }

    pub fn sender(&self) -> ControlSender {
        self.0.link.sender()
    }

    /// The next message, if one comes within `wait`.
    pub fn poll<T: DeserializeOwned>(&self, wait: Duration) -> Result<Option<T>, ControlError> {
        self.0.link.poll(wait)
    }
}

/// The far end of [`super::PeerSpec::Relayed`]. The addresses are the client's and this host's.
pub fn serve_relayed(stream: UnixStream, addresses: Pair<Option<IpAddr>>) -> Result<(), HandshakeError> {
    let duplex = Duplex::of_socket(stream).map_err(ControlError::from)?;
    server::serve_trusted(duplex, Ends { client: addresses.local, server: addresses.remote })
}
