//! The side channel of perftest and `ibv_rc_pingpong`: messages in lockstep, over TCP or librdmacm.

use super::cm::CmSideChannel;
use super::failure::{Failure, Result};
use crate::interrupt;
use crate::model::Role;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{setsockopt, sockopt};
use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

/// An environment variable: how long the peer may take over one step.
const TIMEOUT_VARIABLE: &str = "RDMAKIT_PEER_TIMEOUT";
/// How often a wait checks for Ctrl-C.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(super) fn peer_timeout() -> Duration {
    let given =
        std::env::var(TIMEOUT_VARIABLE).ok().and_then(|text| crate::units::parse_duration(&text).ok());
    given.unwrap_or(Duration::from_secs(60))
}

pub(super) fn check_interrupt() -> Result<()> {
    if interrupt::requested() { Err(Failure::Interrupted) } else { Ok(()) }
}

/// Where to connect, or without a host, where to listen.
#[derive(Clone, Debug)]
pub(super) struct Rendezvous {
    pub(super) host: Option<String>,
    pub(super) port: u16,
    pub(super) source: Option<IpAddr>,
    pub(super) ipv6: bool,
}

impl Rendezvous {
    /// The addresses of `host`, with those of the preferred family first.
    pub(super) fn addresses(&self, host: &str) -> Result<Vec<SocketAddr>> {
        let mut addresses = crate::host::net::resolve(host, self.port)
            .map_err(|error| Failure::Peer(format!("cannot resolve {host}: {error}")))?;
        addresses.sort_by_key(|address| address.is_ipv6() != self.ipv6);
        Ok(addresses)
    }

    pub(super) fn listening_address(&self) -> SocketAddr {
        let any = if self.ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        SocketAddr::new(self.source.unwrap_or(any), self.port)
    }

    fn dial(&self, host: &str) -> Result<TcpStream> {
        let mut first_error = None;
        for address in self.addresses(host)? {
            match dial(self.source, address) {
                Ok(stream) => return Ok(stream),
                Err(error) => first_error.get_or_insert(error),
            };
            check_interrupt()?;
        }
        let why = first_error.unwrap_or(ErrorKind::NotFound.into());
        Err(Failure::Peer(format!(
            "cannot connect to {host} on TCP port {}: {why}; is the server running, and without -R or -z?",
            self.port
        )))
    }

    fn accept(&self) -> Result<TcpStream> {
        let failed = |error| Failure::Usage(format!("cannot listen on TCP port {}: {error}", self.port));
        let ipv4 = Self { ipv6: false, ..self.clone() };
        let listener = TcpListener::bind(self.listening_address())
            // The host may have no IPv6.
            .or_else(|error| if self.ipv6 { TcpListener::bind(ipv4.listening_address()) } else { Err(error) })
            .map_err(failed)?;
        while !is_readable(&listener, POLL_INTERVAL) {
            check_interrupt()?;
        }
        Ok(listener.accept().map_err(failed)?.0)
    }
}

fn dial(source: Option<IpAddr>, address: SocketAddr) -> io::Result<TcpStream> {
    use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrStorage, bind, connect, socket};
    let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let stream = TcpStream::from(socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?);
    if let Some(source) = source {
        bind(stream.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(source, 0)))?;
    }
    // The write time-out limits `connect` too.
    stream.set_write_timeout(Some(peer_timeout()))?;
    match connect(stream.as_raw_fd(), &SockaddrStorage::from(address)) {
        Err(nix::Error::EINPROGRESS) => Err(ErrorKind::TimedOut.into()),
        outcome => Ok(outcome.map(|()| stream)?),
    }
}

fn is_readable(socket: &impl AsFd, wait: Duration) -> bool {
    ppoll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], Some(wait.into()), None)
        .is_ok_and(|ready| ready > 0)
}

enum Transport {
    Tcp(TcpStream),
    Cm(Box<CmSideChannel>),
}

/// What the peer has done since its last message was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PeerActivity {
    Nothing,
    Sent,
    Closed,
}

pub(super) struct Control {
    transport: Transport,
    inbox: VecDeque<u8>,
    closed: bool,
    /// Whether this end connected. The client sends first at every step.
    pub(super) is_client: bool,
}

impl Control {
    /// Connects or accepts. Also returns this end's address on the connection, and the peer's.
    pub(super) fn over_tcp(rendezvous: &Rendezvous) -> Result<(Self, IpAddr, IpAddr)> {
        let stream =
            rendezvous.host.as_ref().map_or_else(|| rendezvous.accept(), |host| rendezvous.dial(host))?;
        // The connection is silent during a run, so only keepalives can tell that the peer's host has died.
        let prepare = || {
            setsockopt(&stream, sockopt::KeepAlive, &true)?;
            setsockopt(&stream, sockopt::TcpKeepIdle, &10)?;
            setsockopt(&stream, sockopt::TcpKeepInterval, &5)?;
            setsockopt(&stream, sockopt::TcpKeepCount, &10)?;
            stream.set_nodelay(true)?;
            stream.set_write_timeout(Some(peer_timeout()))?;
            io::Result::Ok((
                stream.local_addr()?.ip().to_canonical(),
                stream.peer_addr()?.ip().to_canonical(),
            ))
        };
        let (ours, theirs) =
            prepare().map_err(|error| Failure::Peer(format!("the connection failed at once: {error}")))?;
        Ok((Self::new(Transport::Tcp(stream), rendezvous), ours, theirs))
    }

    pub(super) fn over_cm(link: CmSideChannel, rendezvous: &Rendezvous) -> Self {
        Self::new(Transport::Cm(Box::new(link)), rendezvous)
    }

    fn new(transport: Transport, rendezvous: &Rendezvous) -> Self {
        Self { transport, inbox: VecDeque::new(), closed: false, is_client: rendezvous.host.is_some() }
    }

    pub(super) fn is_tcp(&self) -> bool {
        matches!(self.transport, Transport::Tcp(_))
    }

    /// Sends `message` in one piece, since the original programs read each message with one call.
    pub(super) fn send(&mut self, message: &[u8]) -> Result<()> {
        match &mut self.transport {
            Transport::Tcp(stream) => stream.write_all(message).map_err(|_| peer_closed()),
            Transport::Cm(link) => link.send(message, &mut self.inbox),
        }
    }

    /// Sends `message` only if this end has that `role`.
    pub(super) fn send_as(&mut self, role: Role, message: &[u8]) -> Result<()> {
        if self.is_client == (role == Role::Client) { self.send(message) } else { Ok(()) }
    }

    fn pull(&mut self, wait: Duration) {
        self.closed = self.closed
            || match &mut self.transport {
                Transport::Tcp(stream) if is_readable(stream, wait) => {
                    let mut bytes = [0; 512];
                    stream.read(&mut bytes).inspect(|&count| self.inbox.extend(&bytes[..count])).unwrap_or(0)
                        == 0
                }
                Transport::Tcp(_) => false,
                Transport::Cm(link) => !link.pull(wait, &mut self.inbox).unwrap_or(false),
            };
    }

    /// Waits up to `wait` for the peer to send or close.
    pub(super) fn activity(&mut self, wait: Duration) -> PeerActivity {
        if self.inbox.is_empty() {
            self.pull(wait);
        }
        match (self.inbox.is_empty(), self.closed) {
            (false, _) => PeerActivity::Sent,
            (true, true) => PeerActivity::Closed,
            (true, false) => PeerActivity::Nothing,
        }
    }

    /// Waits for the next `len` bytes, and leaves them unread.
    pub(super) fn peek(&mut self, len: usize) -> Result<&[u8]> {
        let (started, peer_timeout) = (Instant::now(), peer_timeout());
        while self.inbox.len() < len {
            if self.closed {
                return Err(peer_closed());
            } else if started.elapsed() > peer_timeout {
                return Err(Failure::Peer(format!(
                    "the peer has been silent for {} s; it may have been given other options, or need \
                     longer, which {TIMEOUT_VARIABLE} allows",
                    peer_timeout.as_secs_f64()
                )));
            }
            self.pull(POLL_INTERVAL);
            // Ctrl-C is noticed only after a second, so that an endless run can still close in good order.
            if started.elapsed() > 10 * POLL_INTERVAL {
                check_interrupt()?;
            }
        }
        Ok(&self.inbox.make_contiguous()[..len])
    }

    pub(super) fn receive(&mut self, len: usize) -> Result<Vec<u8>> {
        self.peek(len)?;
        Ok(self.inbox.drain(..len).collect())
    }

    /// How many bytes have arrived and not been read.
    pub(super) fn waiting(&self) -> usize {
        self.inbox.len()
    }

    pub(super) fn exchange(&mut self, ours: &[u8]) -> Result<Vec<u8>> {
        self.send_as(Role::Client, ours)?;
        let theirs = self.receive(ours.len())?;
        self.send_as(Role::Server, ours)?;
        Ok(theirs)
    }
}

pub(super) fn peer_closed() -> Failure {
    Failure::Peer(
        "the peer closed the connection early; its own output may say why, and both sides need the same \
         command and options"
            .into(),
    )
}
