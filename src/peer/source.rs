//! Chooses the local address of a TCP control connection. Under policy routing or in a VRF, a peer's rail
//! address is reached only from an address of that rail.

use crate::host::net::common_prefix;
use crate::host::routing::{self, Source, UnboundRoute};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage, sockopt};
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

const NEXT_ATTEMPT: Duration = Duration::from_millis(400);

/// The GIDs that the test may use on this host.
#[derive(Clone, Default)]
pub struct LocalSources {
    pub gids: Vec<Source>,
    /// Whether the user has chosen them with -d or -x.
    pub named: bool,
}

/// A GID's address that a connection is bound to.
pub(super) struct Binding {
    source: Source,
    in_vrf: bool,
}

impl LocalSources {
    /// The ways to connect to `peer`, in the order to try them. `None` leaves the choice to the kernel.
    pub(super) fn bindings(&self, peer: SocketAddr) -> Vec<Option<Binding>> {
        let (to, unbound) = (peer.ip(), UnboundRoute::towards(peer.ip()));
        if self.gids.is_empty()
            || unbound.is_some_and(|unbound| self.gids.iter().any(|gid| gid.ip == unbound.source))
        {
            return vec![None];
        }
        let routed = routing::look_up(&self.gids, &[to]).into_iter();
        let routed = routed.filter_map(|mut routes| Some((routes.to.remove(&to)??, routes.source)));
        let best = routed.max_by_key(|(route, source)| (route.prefix_len, common_prefix(source.ip, to)));
        let Some((route, source)) = best else { return vec![None] };
        let binding = Some(Binding { source, in_vrf: route.table.vrf.is_some() });
        // A rail's table often has a default route, which says nothing about where the peer's address lies.
        match unbound {
            None => vec![binding],
            Some(unbound) if self.named && route.prefix_len > unbound.prefix_len => vec![binding, None],
            Some(unbound) if route.prefix_len >= unbound.prefix_len => vec![None, binding],
            Some(_) => vec![None],
        }
    }
}

/// Connects to `peer` within `time`. A connection that hashes to a dead one of several paths never comes up,
/// so while there is no answer, more are started beside it from other ports.
pub(super) fn connect(peer: SocketAddr, binding: Option<Binding>, time: Duration) -> io::Result<TcpStream> {
    let (deadline, mut attempts) = (Instant::now() + time, Vec::new());
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        attempts.push(start_connecting(peer, binding.as_ref())?);
        let mut fds: Vec<_> =
            attempts.iter().map(|stream| PollFd::new(stream.as_fd(), PollFlags::POLLOUT)).collect();
        // An interrupted wait only starts the next attempt early.
        let _ = poll(&mut fds, left.min(NEXT_ATTEMPT).as_millis() as u16 + 1);
        if let Some(ended) = fds.iter().position(|fd| fd.any() == Some(true)) {
            let stream = attempts.swap_remove(ended);
            return stream.take_error()?.map_or_else(|| stream.set_nonblocking(false).map(|()| stream), Err);
        }
    }
    Err(io::Error::new(io::ErrorKind::TimedOut, "connection timed out"))
}

/// The standard library can neither bind a socket before it connects, nor return before it has.
fn start_connecting(peer: SocketAddr, binding: Option<&Binding>) -> io::Result<TcpStream> {
    let family = if peer.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let fd =
        socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)?;
    if let Some(Binding { source, in_vrf }) = binding {
        if *in_vrf {
            socket::setsockopt(&fd, sockopt::BindToDevice, &source.interface.as_str().into())?;
        }
        socket::bind(fd.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(source.ip, 0)))?;
    }
    match socket::connect(fd.as_raw_fd(), &SockaddrStorage::from(peer)) {
        Ok(()) | Err(Errno::EINPROGRESS) => Ok(fd.into()),
        Err(error) => Err(error.into()),
    }
}
