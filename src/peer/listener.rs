//! `serve`'s listening socket. Each client gets a thread, and idle or surplus connections cannot crowd one
//! out.

use super::Sink;
use super::agent_connection::{AgentConnection, ServeAgent};
use super::connect::Connection;
use super::handshake;
use super::key::Key;
use super::message::{Reply, Request};
use super::pipe::{Deadline, Duplex};
use super::server::{self, Caps, ControlAddresses, Policy};
use crate::model::{ControlError, Fault, HandshakeError, ProcessLimit, Resources};
use crate::path::PortFilter;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, sockopt};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

/// How long a connection has to show that it is a client.
const HANDSHAKE_TIME: Duration = Duration::from_secs(5);
/// With more connections than this in their handshake, the oldest is dropped. A real client needs only a
/// moment.
const MOST_IN_HANDSHAKE: usize = 128;
/// How long a handshake may keep others waiting, where low limits leave room for only a few.
const GRACE: Duration = Duration::from_millis(500);
/// What a connection holds during its handshake, and a client during a test.
const HANDSHAKE_RESOURCES: Resources = Resources { descriptors: 5, threads: 2 };
const CLIENT_RESOURCES: Resources = Resources { descriptors: 10, threads: 3 };
const MOST_WAITING: usize = 16;
const SLOT_WAIT: Duration = Duration::from_millis(500);

/// The control connection must survive the MTU black hole that it is there to find. What a listener
/// sets is announced to the client, so it holds in both directions.
const SMALL_SEGMENT: u32 = 536;

pub struct Config {
    /// The key that clients must hold. With `None`, anybody may connect.
    pub key: Option<Key>,
    pub caps: Option<Caps>,
    pub max_clients: usize,
    /// What the process's limits leave, which may hold fewer clients than that.
    pub free: Resources,
    pub pick: PortFilter,
    /// Set by `pipe --listen`: the server takes one stream into this sink, and runs no tests.
    pub sink: Option<Arc<Sink>>,
    /// Set by `serve`, for a holder of the key who asks it to take part in `mesh`.
    pub agent: Option<ServeAgent>,
}

/// Something for the server's log.
pub enum Event {
    TurnedAway(SocketAddr, HandshakeError),
    Full(SocketAddr),
    Arrived(SocketAddr),
    /// A client left, after this many runs or with this error.
    Left(SocketAddr, Result<u64, ControlError>),
    /// A connection could not be taken, for want of descriptors or threads.
    Trouble(io::Error),
}

/// Listens on `address`, or on every address of both families.
pub fn bind(address: Option<IpAddr>, port: u16) -> io::Result<TcpListener> {
    let listen = |address: SocketAddr| {
        let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        let fd =
            socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)?;
        socket::setsockopt(&fd, sockopt::ReuseAddr, &true)?;
        if address.is_ipv6() {
            socket::setsockopt(&fd, sockopt::Ipv6V6Only, &false)?;
        }
        socket::setsockopt(&fd, sockopt::TcpMaxSeg, &SMALL_SEGMENT)?;
        socket::bind(fd.as_raw_fd(), &SockaddrStorage::from(address))?;
        socket::listen(&fd, Backlog::MAXCONN)?;
        Ok(TcpListener::from(fd))
    };
    match address {
        Some(address) => listen((address, port).into()),
        None => listen((Ipv6Addr::UNSPECIFIED, port).into())
            .or_else(|_: io::Error| listen((Ipv4Addr::UNSPECIFIED, port).into())),
    }
}

/// How many connections the server takes, so that it refuses a client before it runs out of anything.
struct Capacity {
    clients: usize,
    /// The option or limit that sets `clients`, for the message to a client that is refused.
    limited_by: String,
    in_handshake: usize,
}

impl Capacity {
    /// A quarter of what is `free` is kept for handshakes, without which no client could be told why.
    fn new(max_clients: usize, free: Resources) -> Self {
        let fitting = |quarters: u64, each: Resources| {
            let by_files = (free.descriptors / 4 * quarters / each.descriptors, ProcessLimit::OpenFiles);
            let by_threads = (free.threads / 4 * quarters / each.threads, ProcessLimit::Threads);
            let (count, limit) = std::cmp::min_by_key(by_files, by_threads, |(count, _)| *count);
            (usize::try_from(count).unwrap_or(usize::MAX).max(1), limit)
        };
        let (clients, limit) = fitting(3, CLIENT_RESOURCES);
        let limited_by = if clients < max_clients { limit.to_string() } else { "--max-clients".into() };
        Self {
            clients: clients.min(max_clients),
            limited_by,
            in_handshake: fitting(1, HANDSHAKE_RESOURCES).0,
        }
    }
}

struct Server<L> {
    key: Option<Key>,
    policy: Policy,
    agent: Option<ServeAgent>,
    capacity: Capacity,
    clients: AtomicUsize,
    /// How many clients are waiting for a slot.
    waiting: AtomicUsize,
    in_handshake: Mutex<VecDeque<(Arc<TcpStream>, Instant)>>,
    log: L,
}

/// Serves until the process is asked to stop, or the sink has had its stream. Sessions in progress end with
/// the process.
pub fn run(listener: &TcpListener, config: Config, log: impl Fn(Event) + Send + Sync + 'static) {
    let policy = Policy {
        caps: config.caps,
        sink: config.sink,
        needs_proof: config.key.is_none(),
        pick: config.pick,
        ..Policy::default()
    };
    let server = Arc::new(Server {
        agent: config.agent.filter(|_| config.key.is_some()),
        key: config.key,
        policy,
        capacity: Capacity::new(config.max_clients, config.free),
        clients: AtomicUsize::new(0),
        waiting: AtomicUsize::new(0),
        in_handshake: Mutex::default(),
        log,
    });
    // The sender of a stream may still have questions about why it failed.
    let has_its_stream = || {
        server.policy.sink.as_ref().is_some_and(|sink| sink.ended.get().is_some())
            && server.clients.load(Ordering::Relaxed) == 0
    };
    let mut used = false;
    while !crate::interrupt::requested() && !has_its_stream() {
        // Each connection's thread holds a reference to the server.
        let greeting =
            (Arc::strong_count(&server) - 1).saturating_sub(server.clients.load(Ordering::Relaxed));
        if greeting >= server.capacity.in_handshake {
            // New connections wait in the kernel's backlog meanwhile.
            let in_handshake = server.in_handshake.lock();
            let overdue = in_handshake.iter().filter(|(_, arrived)| arrived.elapsed() > GRACE);
            overdue.for_each(|(stream, _)| drop(stream.shutdown(Shutdown::Both)));
            drop(in_handshake);
            std::thread::sleep(Duration::from_millis(5));
            continue;
        }
        // The result of poll is not needed, since `accept` does not block.
        let _ = poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], 100u16);
        let taken = listener.accept().and_then(|(stream, peer)| {
            let (server, peer) =
                (Arc::clone(&server), SocketAddr::new(peer.ip().to_canonical(), peer.port()));
            std::thread::Builder::new()
                .name("client".into())
                .spawn(move || server.handle_connection(stream, peer))
        });
        match taken {
            Ok(_) => used = true,
            Err(error)
                if ![io::ErrorKind::WouldBlock, io::ErrorKind::ConnectionAborted].contains(&error.kind()) =>
            {
                (server.log)(Event::Trouble(error));
                std::thread::sleep(Duration::from_millis(200));
            }
            Err(_) if used && Arc::strong_count(&server) == 1 => {
                crate::host::heap::trim();
                used = false;
            }
            Err(_) => {}
        }
    }
}

impl<L: Fn(Event)> Server<L> {
    fn handle_connection(&self, stream: TcpStream, peer: SocketAddr) {
        let ends = ControlAddresses {
            client: Some(peer.ip()),
            server: stream.local_addr().ok().map(|local| local.ip().to_canonical()),
        };
        let stream = Arc::new(stream);
        {
            let mut in_handshake = self.in_handshake.lock();
            in_handshake.push_back((Arc::clone(&stream), Instant::now()));
            if in_handshake.len() > MOST_IN_HANDSHAKE {
                let _ = in_handshake.pop_front().map(|(oldest, _)| oldest.shutdown(Shutdown::Both));
            }
        }
        let greeted = (|| {
            let deadline = Deadline::of(HANDSHAKE_TIME);
            let duplex = stream.set_nodelay(true).and_then(|()| Duplex::of_socket(stream.try_clone()?));
            let control =
                handshake::as_server(duplex.map_err(ControlError::from)?, self.key.as_ref(), deadline)?;
            Ok((control.receive(deadline)?, control))
        })();
        self.in_handshake.lock().retain(|(other, _)| !Arc::ptr_eq(other, &stream));
        drop(stream);
        let (first, control) = match greeted {
            Ok(greeted) => greeted,
            Err(rejection) => return (self.log)(Event::TurnedAway(peer, rejection)),
        };
        let Some(_slot) = self.client_slot() else {
            let Capacity { clients, limited_by, .. } = &self.capacity;
            let clients = crate::units::counted(*clients, "client");
            let why = format!("the server has {clients} already, which is all that its {limited_by} allows");
            let _ = control.send(&Reply::Failed { fault: Fault::Refused { why } });
            return (self.log)(Event::Full(peer));
        };
        (self.log)(Event::Arrived(peer));
        let runs = match (first, self.agent) {
            (Request::JoinMesh, Some(agent)) => {
                agent(&AgentConnection(Connection::plain(control, ends.server)), self.policy.caps).map(|()| 1)
            }
            (first, _) => server::serve(control, first, &self.policy, ends),
        };
        (self.log)(Event::Left(peer, runs));
    }

    /// Takes a slot for a client. One that has exited holds its slot until its session ends, so a few may
    /// wait.
    fn client_slot(&self) -> Option<ClientSlot<'_>> {
        let (place, since) = (ClientSlot::take(&self.waiting, MOST_WAITING), Instant::now());
        loop {
            let client_slot = ClientSlot::take(&self.clients, self.capacity.clients);
            if client_slot.is_some() || place.is_none() || since.elapsed() >= SLOT_WAIT {
                return client_slot;
            }
            std::thread::sleep(SLOT_WAIT / 25);
        }
    }
}

struct ClientSlot<'a>(&'a AtomicUsize);

impl<'a> ClientSlot<'a> {
    fn take(taken: &'a AtomicUsize, most: usize) -> Option<Self> {
        let more = |count| (count < most).then(|| count + 1);
        taken.fetch_update(Ordering::Relaxed, Ordering::Relaxed, more).ok().map(|_| Self(taken))
    }
}

impl Drop for ClientSlot<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
