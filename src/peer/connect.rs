//! Opens the client's control connection: within this process, to `serve`, through ssh, or over a relay.

use super::control::{ControlConnection, Relay};
use super::handshake;
use super::key::Key;
use super::pipe::{Deadline, Duplex};
use super::server::{self, ControlAddresses};
use super::source::{self, LocalSources};
use super::ssh::{self, RemoteCommand, Ssh};
use crate::model::{ConnectError, ControlError, HandshakeError, Target};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const CONNECT: Duration = Duration::from_secs(4);
const HANDSHAKE_TIME: Duration = Duration::from_secs(5);
const SSH_UNATTENDED: Duration = Duration::from_secs(60);
const SSH_WITH_PROMPTS: Duration = Duration::from_secs(180);
/// How many bytes a login's start-up files may print before the program starts.
pub(super) const LOGIN_NOISE: usize = 64 << 10;

pub enum Auth {
    Key(Key),
    Open,
    /// The user gave neither a key nor --open, so the handshake only shows which of them the server wants.
    Unset,
}

pub enum PeerSpec {
    /// Both ends run in this process.
    Here,
    Serve {
        target: Target,
        port: u16,
        auth: Auth,
    },
    Ssh {
        target: Target,
        copy: bool,
    },
    /// The other end is a host of the same `mesh`.
    Relayed(Arc<dyn Relay>),
}

/// A control connection, and the ssh or thread behind it. Fields are dropped in order.
pub(super) struct Connection {
    pub(super) control: ControlConnection,
    /// This host's IP address on the connection, if it is a TCP socket of ours.
    pub(super) local_address: Option<IpAddr>,
    _ssh: Option<Ssh>,
    _thread: Option<JoinOnDrop>,
}

impl Connection {
    pub(super) fn plain(control: ControlConnection, local_address: Option<IpAddr>) -> Self {
        Self { control, local_address, _ssh: None, _thread: None }
    }
}

/// The other end's thread gets a moment to free what it holds, so that exit handlers do not race it.
struct JoinOnDrop(JoinHandle<()>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        let deadline = Instant::now() + Duration::from_secs(2);
        while !self.0.is_finished() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

impl PeerSpec {
    pub(super) fn connect(&self, sources: &LocalSources) -> Result<Connection, ConnectError> {
        match self {
            Self::Here => here().map_err(|rejection| match rejection {
                HandshakeError::Control(error) => ConnectError::Control(error),
                other => ConnectError::Control(ControlError::Protocol(other.to_string())),
            }),
            Self::Serve { target, port, auth } => to_server(&target.host, *port, auth, sources),
            Self::Ssh { target, copy } => through_ssh(target, *copy),
            Self::Relayed(relay) => {
                Ok(Connection::plain(ControlConnection::Relayed(Arc::clone(relay)), None))
            }
        }
    }
}

fn here() -> Result<Connection, HandshakeError> {
    let loopback = Some(Ipv4Addr::LOCALHOST.into());
    let start = || {
        let (near, far) = UnixStream::pair()?;
        let far = Duplex::of_socket(far)?;
        // Whatever ends the server's thread shows on this end as a closed connection.
        let serve =
            move || drop(server::serve_trusted(far, ControlAddresses { client: loopback, server: loopback }));
        io::Result::Ok((
            Duplex::of_socket(near)?,
            std::thread::Builder::new().name("other-end".into()).spawn(serve)?,
        ))
    };
    let (duplex, thread) = start().map_err(ControlError::from)?;
    let control = handshake::as_client(duplex, None, 0, Deadline::of(SSH_UNATTENDED))?;
    Ok(Connection { control, local_address: loopback, _ssh: None, _thread: Some(JoinOnDrop(thread)) })
}

/// Runs a call that has no deadline of its own, or cannot be interrupted, on a thread that is left behind if
/// need be.
fn within<T: Send + 'static>(
    time: Duration,
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<io::Result<T>, ConnectError> {
    let (done, outcome) = mpsc::channel();
    std::thread::Builder::new()
        .spawn(move || done.send(call()).is_ok())
        .map_err(|error| ConnectError::Control(error.into()))?;
    let deadline = Deadline::interruptible(time);
    loop {
        match deadline.slice() {
            Ok(wait) => match outcome.recv_timeout(wait) {
                Ok(outcome) => return Ok(outcome),
                Err(_) => continue,
            },
            Err(ControlError::Silent) => return Ok(Err(io::ErrorKind::TimedOut.into())),
            Err(error) => return Err(ConnectError::Control(error)),
        }
    }
}

fn dial(host: &str, port: u16, sources: &LocalSources) -> Result<(TcpStream, SocketAddr), ConnectError> {
    let name = host.to_owned();
    let unresolved = |error| ConnectError::Resolve { host: host.into(), error };
    let addresses =
        within(crate::host::net::RESOLVING, move || (name, port).to_socket_addrs())?.map_err(unresolved)?;
    let mut failure = None;
    let ways = |address| sources.bindings(address).into_iter().map(move |binding| (address, binding));
    for (address, binding) in addresses.take(4).flat_map(ways) {
        match within(2 * CONNECT, move || source::connect(address, binding, CONNECT))? {
            Ok(stream) => return Ok((stream, address)),
            // A refusal shows that the host is there, which says more than another address's silence.
            Err(error) if failure.is_none() || error.kind() == io::ErrorKind::ConnectionRefused => {
                failure = Some(ConnectError::Connect { address, error });
            }
            Err(_) => {}
        }
    }
    Err(failure.unwrap_or_else(|| unresolved(io::ErrorKind::NotFound.into())))
}

/// Connects on the calling thread, for a caller that has many servers to reach and few threads.
pub fn dial_plainly(host: &str, port: u16) -> Result<(TcpStream, SocketAddr), ConnectError> {
    let unresolved = |error| ConnectError::Resolve { host: host.into(), error };
    let mut failure = unresolved(io::ErrorKind::NotFound.into());
    for address in (host, port).to_socket_addrs().map_err(unresolved)?.take(4) {
        let stream = TcpStream::connect_timeout(&address, CONNECT);
        match stream.and_then(|stream| stream.set_nodelay(true).map(|()| stream)) {
            Ok(stream) => return Ok((stream, address)),
            Err(error) => failure = ConnectError::Connect { address, error },
        }
    }
    Err(failure)
}

pub(super) fn to_server(
    host: &str,
    port: u16,
    auth: &Auth,
    sources: &LocalSources,
) -> Result<Connection, ConnectError> {
    let (stream, address) = dial(host, port, sources)?;
    let local_address = stream.local_addr().ok().map(|local| local.ip().to_canonical());
    let duplex = stream
        .set_nodelay(true)
        .and_then(|()| Duplex::of_socket(stream))
        .map_err(|error| ConnectError::Control(error.into()))?;
    let key = if let Auth::Key(key) = auth { Some(key) } else { None };
    match handshake::as_client(duplex, key, 0, Deadline::interruptible(HANDSHAKE_TIME)) {
        Ok(_) if matches!(auth, Auth::Unset) => {
            Err(ConnectError::Rejected { address, rejection: HandshakeError::ServerIsOpen })
        }
        Ok(control) => Ok(Connection::plain(control, local_address)),
        Err(HandshakeError::Control(ControlError::Interrupted)) => {
            Err(ConnectError::Control(ControlError::Interrupted))
        }
        Err(rejection) => Err(ConnectError::Rejected { address, rejection }),
    }
}

fn through_ssh(target: &Target, copy: bool) -> Result<Connection, ConnectError> {
    let command = RemoteCommand { arguments: "serve --stdio", prompts: ssh::can_prompt() };
    let time = if command.prompts { SSH_WITH_PROMPTS } else { SSH_UNATTENDED };
    let deadline = Deadline::interruptible(time);
    let (mut ssh, duplex) =
        Ssh::start(target, copy, command, deadline).map_err(|error| ConnectError::Control(error.into()))?;
    match duplex
        .map_err(HandshakeError::from)
        .and_then(|duplex| handshake::as_client(duplex, None, LOGIN_NOISE, deadline))
    {
        Ok(control) => Ok(Connection { control, local_address: None, _ssh: Some(ssh), _thread: None }),
        Err(HandshakeError::Control(ControlError::Interrupted)) => {
            Err(ConnectError::Control(ControlError::Interrupted))
        }
        Err(rejection) => {
            let (status, said) = ssh.status_and_stderr();
            Err(ConnectError::Ssh { target: target.clone(), copy, status, said, rejection })
        }
    }
}
