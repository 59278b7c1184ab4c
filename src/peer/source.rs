//! Chooses the local address of a TCP control connection. Under policy routing or in a VRF, a peer's rail
//! address is reached only from an address of that rail.

use crate::host::net::common_prefix;
use crate::host::routing::{self, Source, UnboundRoute};
use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage, sockopt};
use nix::sys::time::{TimeVal, TimeValLike};
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::time::Duration;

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

/// The standard library cannot bind a socket before it connects.
pub(super) fn connect(peer: SocketAddr, binding: Option<Binding>, time: Duration) -> io::Result<TcpStream> {
    let Some(Binding { source, in_vrf }) = binding else { return TcpStream::connect_timeout(&peer, time) };
    let family = if peer.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let fd = socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    if in_vrf {
        socket::setsockopt(&fd, sockopt::BindToDevice, &source.interface.as_str().into())?;
    }
    socket::bind(fd.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(source.ip, 0)))?;
    // The time limit for sending also limits `connect`, which then fails with EINPROGRESS.
    socket::setsockopt(&fd, sockopt::SendTimeout, &TimeVal::milliseconds(time.as_millis() as i64))?;
    match socket::connect(fd.as_raw_fd(), &SockaddrStorage::from(peer)) {
        Err(Errno::EINPROGRESS) => return Err(io::ErrorKind::TimedOut.into()),
        result => result?,
    }
    let stream = TcpStream::from(fd);
    stream.set_write_timeout(None)?;
    Ok(stream)
}
