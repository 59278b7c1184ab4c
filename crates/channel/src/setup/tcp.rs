//! Set-up by address, over a TCP connection that then stays open to tell whether the peer lives.
//!
//! The handshake is the same from both ends. Each sends three frames: an offer, its hello, and an
//! empty one that says that its queue pair is ready. A refusal may take the place of any.

use super::endpoint::{Endpoint, NO_PARTITION, Route};
use super::handshake::{Handshake, is_transient};
use super::hello::Hello;
use super::select::{port_for, require_device};
use crate::port_watch::PortWatch;
use crate::wait::{Deadline, sleep_on};
use crate::{Channel, Config, DeviceChoice, Error, Result};
use nix::sys::socket::{setsockopt, sockopt};
use rdmakit_verbs::{Context, GidType, ROCE_V2_PORT, SoftConfig, ranking};
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

const MAX_PARTITIONS: usize = 255;
const DEFAULT_PARTITION: u16 = 0xffff;
const OFFER_SOFT: u8 = 1;
const KEEPALIVE_PROBES: u32 = 3;

/// Accepts channels on a TCP address. Anyone who can reach it may connect.
#[derive(Debug)]
pub struct Listener {
    socket: TcpListener,
    config: Config,
    timeout: Option<Duration>,
}

impl Listener {
    /// Listens. The device is chosen for each client, from the address that it connected to.
    ///
    /// # Errors
    /// [`Error::NoAdapter`] on a host with no RDMA device, and [`Error::UnknownDevice`] if the named one is
    /// not among them. [`DeviceChoice::Soft`] needs none. A port that is down is no error, as it may come up.
    pub fn bind(address: impl ToSocketAddrs, config: &Config) -> Result<Self> {
        config.check()?;
        match &config.device {
            DeviceChoice::Auto => require_device(None)?,
            DeviceChoice::Named(name) => require_device(Some(name))?,
            DeviceChoice::Soft => {}
        }
        let socket = TcpListener::bind(address).map_err(Error::io("listening"))?;
        socket.set_nonblocking(true).map_err(Error::io("listening"))?;
        Ok(Self { socket, config: config.clone(), timeout: None })
    }

    /// Limits how long each later [`accept`](Self::accept) waits for a client. By default there is no limit.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> Result<SocketAddr> {
        self.socket.local_addr().map_err(Error::io("getsockname"))
    }

    /// Waits for a client and sets its channel up.
    ///
    /// An error concerns one client, and the listener stays usable. A silent client holds the call
    /// for [`Config::setup_timeout`], so a busy server accepts from several threads.
    pub fn accept(&self) -> Result<(Channel, SocketAddr)> {
        let mut deadline = Deadline::new(self.timeout);
        loop {
            match self.socket.accept() {
                Ok((stream, peer)) => return Ok((establish(stream, &self.config)?, peer)),
                Err(error) if is_transient(&error) => sleep_on(self.as_fd(), deadline.left()?)?,
                Err(error) => return Err(Error::io("accepting")(error)),
            }
        }
    }
}

/// Readable when a client is waiting.
impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Channel {
    /// Connects to a [`Listener`]. On RoCE, `address` must be one of the peer's RDMA interface.
    pub fn connect(address: impl ToSocketAddrs, config: &Config) -> Result<Self> {
        config.check()?;
        let mut failure = Error::Invalid("the name has no address");
        for address in address.to_socket_addrs().map_err(Error::io("resolving the address"))? {
            match TcpStream::connect_timeout(&address, config.setup_timeout) {
                Ok(stream) => return establish(stream, config),
                Err(error) => failure = Error::io("connecting")(error),
            }
        }
        Err(failure)
    }
}

fn establish(stream: TcpStream, config: &Config) -> Result<Channel> {
    let (local, peer) = prepare(&stream, config.keepalive).map_err(Error::io("preparing the socket"))?;
    let mut handshake = Handshake::new(stream, config.setup_timeout);
    handshake.greet()?;
    let (endpoint, hello) =
        negotiate(&mut handshake, local, peer, config).inspect_err(|why| handshake.refuse(why))?;
    handshake.exchange(&[])?;
    endpoint.start(&hello, Some(handshake.stream))
}

/// Exchanges offers and hellos. Returns this end, ready to send, and the peer's hello.
fn negotiate(
    handshake: &mut Handshake,
    mut local: SocketAddr,
    peer: SocketAddr,
    config: &Config,
) -> Result<(Endpoint, Hello)> {
    // A dual-stack listener sees IPv4 addresses as mapped ones. A link-local one keeps its scope.
    local.set_ip(local.ip().to_canonical());
    let adapter = match &config.device {
        DeviceChoice::Auto => Some(port_for(local.ip(), None)?),
        DeviceChoice::Named(name) => Some(port_for(local.ip(), Some(name))?),
        DeviceChoice::Soft => None,
    };
    let mut partitions =
        adapter.as_ref().map_or(vec![(0, DEFAULT_PARTITION)], |port| port.partitions.clone());
    partitions.truncate(MAX_PARTITIONS);

    // The offer precedes the hello, because the queue pair needs the partition and soft needs the UDP port.
    let offer = Offer { soft: adapter.is_none(), pkeys: partitions.iter().map(|&(_, pkey)| pkey).collect() };
    let offer = Offer::decode(&handshake.exchange(&offer.encode())?)?;
    let by_ip = adapter.as_ref().is_none_or(|port| port.gid.gid_type != GidType::Infiniband);
    let (context, mut route) = match adapter {
        Some(port) => (port.context, Route::new(port.number, port.gid.index)),
        None => {
            local.set_port(if offer.soft { 0 } else { ROCE_V2_PORT });
            (Context::open_soft(&SoftConfig::new(local))?, Route::new(1, 0))
        }
    };
    route.pkey_index = ranking::pkey_index(&partitions, offer.pkeys.iter().copied()).ok_or(NO_PARTITION)?;
    route.peer_gid = by_ip.then(|| peer.ip().into());

    let mut endpoint = Endpoint::new(&context, route, config)?;
    endpoint.port_watch = PortWatch::new(&context, route.port);
    let hello = handshake.exchange(&endpoint.hello())?;
    let hello = endpoint.connect_qp(&hello)?;
    Ok((endpoint, hello))
}

/// Sets the socket's options, keepalive among them. Returns the local and the peer's address.
fn prepare(stream: &TcpStream, keepalive: Duration) -> io::Result<(SocketAddr, SocketAddr)> {
    stream.set_nodelay(true)?;
    stream.set_nonblocking(true)?;
    // One interval of silence, and then one for each probe. The kernel takes no more than 32767 s.
    let interval = ((keepalive / (KEEPALIVE_PROBES + 1)).as_secs_f64().ceil() as u32).clamp(1, 32767);
    setsockopt(stream, sockopt::KeepAlive, &true)?;
    setsockopt(stream, sockopt::TcpKeepIdle, &interval)?;
    setsockopt(stream, sockopt::TcpKeepInterval, &interval)?;
    setsockopt(stream, sockopt::TcpKeepCount, &KEEPALIVE_PROBES)?;
    // Keepalive does not start while our last frame is unacknowledged.
    setsockopt(stream, sockopt::TcpUserTimeout, &(interval * (KEEPALIVE_PROBES + 1) * 1000))?;
    Ok((stream.local_addr()?, stream.peer_addr()?))
}

/// The first frame: flags, a count and that many P_Keys. Later releases may add flags and bytes.
struct Offer {
    soft: bool,
    pkeys: Vec<u16>,
}

impl Offer {
    fn encode(&self) -> Vec<u8> {
        let head = [u8::from(self.soft) * OFFER_SOFT, self.pkeys.len() as u8];
        head.into_iter().chain(self.pkeys.iter().flat_map(|pkey| pkey.to_be_bytes())).collect()
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        const MALFORMED: Error = Error::Protocol("its offer is malformed");
        let (&[flags, count], rest) = bytes.split_first_chunk().ok_or(MALFORMED)?;
        let pkeys = rest.as_chunks().0.get(..count.into()).ok_or(MALFORMED)?;
        Ok(Self {
            soft: flags & OFFER_SOFT != 0,
            pkeys: pkeys.iter().copied().map(u16::from_be_bytes).collect(),
        })
    }
}
