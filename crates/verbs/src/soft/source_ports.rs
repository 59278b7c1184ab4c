//! The sockets that give the soft device's queue pairs their UDP source ports.
//!
//! Switches choose among equal paths by the source port, which an adapter takes from the flow label. A UDP
//! socket sends only from the port that it is bound to, so each port in use has a socket that only sends.

use super::socket::Socket;
use crate::connection::udp_source_port;
use crate::{Connection, QpNumber};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

/// Queue pairs with label 0 share this many ports, since each port takes a descriptor.
const UNLABELLED_PORTS: u32 = 32;

/// The sockets by port. Each lives for as long as a queue pair holds it.
#[derive(Default)]
pub(super) struct SourcePorts(BTreeMap<u16, Weak<Socket>>);

impl SourcePorts {
    pub(super) fn get(&self, port: u16) -> Option<Arc<Socket>> {
        self.0.get(&port)?.upgrade()
    }

    /// The socket for queue pair `qp` of the device on `listening`. With `None` it sends from the listening
    /// socket: its peer accepts no other, another program has the port, or no descriptor is left.
    pub(super) fn open(
        &mut self,
        listening: &Socket,
        qp: QpNumber,
        connection: &Connection,
    ) -> Option<Arc<Socket>> {
        if connection.path.soft_peer.is_some_and(|peer| !peer.any_source_port) {
            return None;
        }
        let port = udp_source_port(match connection.path.global?.flow_label {
            0 => u32::from(listening.local.port()) * UNLABELLED_PORTS + qp.get() % UNLABELLED_PORTS,
            label => label,
        });
        self.get(port).or_else(|| {
            let socket = Arc::new(Socket::bind_sender(with_port(listening.local, Some(port))).ok()?);
            self.0.retain(|_, socket| socket.strong_count() > 0);
            self.0.insert(port, Arc::downgrade(&socket));
            Some(socket)
        })
    }
}

/// `address`, at `port` if one is given.
pub(super) fn with_port(mut address: SocketAddr, port: Option<u16>) -> SocketAddr {
    address.set_port(port.unwrap_or(address.port()));
    address
}
