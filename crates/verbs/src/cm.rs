//! Connecting by IP address through librdmacm, which is loaded on first use.

use crate::provider::Provider;
use crate::{Error, Gid, QueuePair, Result, system};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

/// Listens for reliable connections on a librdmacm port, which is not a TCP port.
pub struct CmListener {
    id: system::CmId,
    address: SocketAddr,
}

impl CmListener {
    /// Listens on `address`; port 0 picks a free one. `tos` is the IP type of service of its connections.
    pub fn bind(address: SocketAddr, tos: Option<u8>) -> Result<Self> {
        Self::bind_for(address, tos, false)
    }

    /// As [`bind`](Self::bind). With `datagrams`, it takes requests for UD queue pairs instead.
    #[doc(hidden)]
    pub fn bind_for(mut address: SocketAddr, tos: Option<u8>, datagrams: bool) -> Result<Self> {
        let id = system::CmId::listen(address, tos, datagrams)?;
        address.set_port(id.bound_port());
        Ok(Self { id, address })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The next connection request, or `None` if none came within `timeout`. Dropping a request refuses it.
    ///
    /// # Errors
    /// `ENODEV` when the listener's device is removed. No more requests arrive after that.
    pub fn next_request(&mut self, timeout: Duration) -> Result<Option<CmConnection>> {
        Ok(self.id.next_request(timeout)?.map(CmConnection::new))
    }
}

/// A librdmacm connection for one queue pair. Dropping it tells the peer that the connection has ended.
pub struct CmConnection {
    id: system::CmId,
    device: String,
    port: u8,
    gid: Gid,
    ended: bool,
}

impl CmConnection {
    fn new(id: system::CmId) -> Self {
        let (device, port, gid) = id.local_end();
        Self { id, device, port, gid, ended: false }
    }

    /// Resolves the address of a listener at `to`, and then the route to it. Each step may take `timeout`.
    pub fn resolve(from: Option<IpAddr>, to: SocketAddr, tos: Option<u8>, timeout: Duration) -> Result<Self> {
        Self::resolve_for(from, to, tos, timeout, false)
    }

    /// As [`resolve`](Self::resolve). With `datagrams`, the route is for a UD queue pair instead.
    #[doc(hidden)]
    pub fn resolve_for(
        from: Option<IpAddr>,
        to: SocketAddr,
        tos: Option<u8>,
        timeout: Duration,
        datagrams: bool,
    ) -> Result<Self> {
        system::CmId::resolve(from, to, tos, timeout, datagrams).map(Self::new)
    }

    /// Sets how often packets are sent again, up to the default of 7. The connecting end's count holds for
    /// both.
    #[cfg(feature = "internal-unstable")]
    #[doc(hidden)]
    pub fn set_retries(&mut self, retries: u8) {
        self.id.retries = retries.min(7);
    }

    /// The name of the device that the queue pair must be made on.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// That device's port, counting from 1.
    pub fn port(&self) -> u8 {
        self.port
    }

    /// This end's GID.
    pub fn gid(&self) -> Gid {
        self.gid
    }

    /// The other end's IP address.
    pub fn peer(&self) -> Option<IpAddr> {
        self.id.peer()
    }

    /// Makes or accepts the connection, in place of [`QueuePair::connect`]. `reads` is the most reads and
    /// atomics outstanding each way, and is lowered to what both ends allow.
    ///
    /// # Errors
    /// `ECONNREFUSED` if nobody listens there, after which the queue pair can be tried on a new route.
    pub fn connect(&mut self, qp: &mut QueuePair, reads: u8, timeout: Duration) -> Result<()> {
        match &mut qp.handle {
            Provider::System(qp) => self.id.connect(qp, reads, timeout),
            Provider::Soft(_) => Err(Error::unsupported("librdmacm on soft")),
        }
    }

    /// Whether the peer has disconnected, or the device has gone. Never blocks.
    pub fn has_ended(&mut self) -> Result<bool> {
        self.ended = self.ended || self.id.saw_disconnect()?;
        Ok(self.ended)
    }
}
