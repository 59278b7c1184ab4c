//! Sets a channel up in two steps, for a caller that carries the hellos between the ends itself.

use super::hello::Hello;
use crate::device::{DeviceWire, Shared};
use crate::engine::{Engine, Sizes};
use crate::error::require;
use crate::flow::{CONTROL_SLOTS, Flow};
use crate::port_watch::PortWatch;
use crate::wait::Deadline;
use crate::{Channel, Config, Error, Mode, Receiver, Result, Sender};
use rdmakit_verbs::ranking::pkeys_match;
use rdmakit_verbs::{
    Buffer, CompletionChannel, Connection, Context, Gid, GidType, GlobalRoute, Lid, MessageQpConfig,
    MessageQueuePair, Mtu, Path, PortState, Psn, Transport,
};
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::net::TcpStream;
use std::sync::Arc;

/// Messages up to this size go inside their work request, which saves an adapter a read of memory.
const INLINE: u32 = 128;
/// The code for 268 ms a try, so that a busy host is not taken for dead.
const ACK_TIMEOUT: u8 = 16;

pub(super) const NO_IMMEDIATE: Error = Error::Unsupported(
    "the device has no reliable send with immediate data, which a channel needs; iWARP and EFA lack it",
);
pub(super) const NO_PARTITION: Error =
    Error::Unsupported("the two ports share no partition in which one is a full member");

/// The port, GID and partition that an [`Endpoint`] uses, and the address that it expects of the peer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Route {
    /// The device's port, counting from 1.
    pub port: u8,
    /// The index of the local GID.
    pub gid_index: u8,
    /// The P_Key index of a partition that the peer's port belongs to as well.
    pub pkey_index: u16,
    /// A limit on the path MTU, which is otherwise the smaller of the two ports'.
    pub mtu: Option<Mtu>,
    /// Refuse a hello with any other GID, so that the peer cannot aim our traffic at a third host.
    pub peer_gid: Option<Gid>,
    /// Refuse any other LID, which is what InfiniBand delivers by.
    pub peer_lid: Option<Lid>,
    /// Refuse any other UDP port, which only a soft device can choose.
    pub peer_udp_port: Option<u16>,
}

impl Route {
    /// The port's first partition, its full MTU and any peer.
    pub fn new(port: u8, gid_index: u8) -> Self {
        Self {
            port,
            gid_index,
            pkey_index: 0,
            mtu: None,
            peer_gid: None,
            peer_lid: None,
            peer_udp_port: None,
        }
    }
}

/// One end of a channel that has its memory and its queue pair, but no peer yet.
///
/// Carry each end's [`hello`](Self::hello) to the other, and give it to [`connect`](Self::connect).
/// Neither end may send until *both* have returned from that, so exchange one more word afterwards.
/// An idle channel sends nothing, so tell it of a dead peer with
/// [`Monitor::peer_lost`](crate::Monitor::peer_lost). The context's asynchronous events are left to the
/// caller, who may share the context.
pub struct Endpoint {
    qp: MessageQueuePair,
    events: Option<CompletionChannel>,
    send_buffers: Vec<Buffer>,
    hello: Hello,
    route: Route,
    config: Config,
    /// Set by a caller that opened the context for this channel alone.
    pub(super) port_watch: Option<PortWatch>,
}

impl Endpoint {
    /// Registers the buffers and posts the receives, in a protection domain of their own.
    pub fn new(context: &Context, route: Route, config: &Config) -> Result<Self> {
        config.check()?;
        require(context.attr().transport == Transport::Infiniband, || NO_IMMEDIATE)?;
        let port = context.query_port(route.port)?;
        require(port.state == PortState::Active, || Error::Unsupported("the RDMA port is not active"))?;
        require(config.buffer_size <= port.max_message_size as usize, || {
            Error::Invalid("a buffer is larger than the port's longest message")
        })?;
        let gid = context.gid_table(route.port)?.into_iter().find(|entry| entry.index == route.gid_index);
        let gid = gid.ok_or(Error::Invalid("the port has no GID at that index"))?;
        let pkey = context.pkey_table(route.port)?.into_iter().find(|entry| entry.index == route.pkey_index);
        let pkey = pkey.ok_or(Error::Invalid("the port has no partition at that index"))?.pkey;

        let sleeps = config.mode == Mode::Event;
        let events = sleeps.then(|| context.create_completion_channel()).transpose()?;
        let mut wanted = MessageQpConfig::new(config.depth);
        (wanted.port, wanted.pkey_index) = (route.port, route.pkey_index);
        (wanted.capacity.max_inline, wanted.channel) = (INLINE, events.as_ref());
        let mut qp = MessageQueuePair::new(context, &wanted)?;
        let window = config.depth - CONTROL_SLOTS;
        let mut receive_buffers = qp.allocate((config.depth + window) as usize, config.buffer_size)?;
        let send_buffers = receive_buffers.split_off(config.depth as usize);
        receive_buffers.into_iter().try_for_each(|buffer| qp.post_recv(buffer))?;

        let hello = Hello {
            sleeps,
            needs_global_route: port.global_route_required,
            gid_type: gid.gid_type,
            depth: config.depth,
            buffer_size: config.buffer_size,
            max_message: config.max_message,
            qp: qp.number(),
            // Random, so that a stray packet for an earlier queue pair of this number is not taken.
            psn: Psn::new(RandomState::new().hash_one(qp.number()) as u32),
            mtu: route.mtu.map_or(port.active_mtu, |limit| limit.min(port.active_mtu)),
            lid: port.lid,
            pkey,
            gid: gid.gid,
            soft: context.soft_endpoint(),
        };
        Ok(Self { qp, events, send_buffers, hello, route, config: config.clone(), port_watch: None })
    }

    /// What the peer needs to connect. It is opaque, and no release will make it longer than 4096 bytes.
    pub fn hello(&self) -> Vec<u8> {
        self.hello.encode()
    }

    /// Connects to the end that made `peer_hello`. On RoCE this can block for seconds.
    #[cfg(feature = "internal-unstable")]
    pub fn connect(mut self, peer_hello: &[u8]) -> Result<Channel> {
        let peer = self.connect_qp(peer_hello)?;
        self.start(&peer, None)
    }

    /// Makes the queue pair ready to send, and returns the peer's decoded hello.
    pub(super) fn connect_qp(&mut self, peer_hello: &[u8]) -> Result<Hello> {
        let (ours, peer) = (&self.hello, Hello::decode(peer_hello)?);
        let mut path = path(ours, &peer, &self.route)?;
        path.service_level = self.config.service_level;
        if let Some(global) = &mut path.global {
            global.traffic_class = self.config.traffic_class;
        }
        let mut connection = Connection::new(path, ours.mtu.min(peer.mtu), peer.qp, ours.psn, peer.psn);
        // With no RNR retries, a mistake in flow control is an error rather than a slowdown.
        (connection.rnr_retries, connection.ack_timeout) = (0, ACK_TIMEOUT);
        self.qp.connect(&connection)?;
        Ok(peer)
    }

    pub(super) fn start(self, peer: &Hello, setup_stream: Option<TcpStream>) -> Result<Channel> {
        let Self { qp, events, send_buffers, config, port_watch, .. } = self;
        let piece = config.buffer_size.min(peer.buffer_size).min(peer.max_message);
        let engine = Engine::new(
            DeviceWire::new(qp, events, setup_stream, port_watch)?,
            Flow::new(config.depth, peer.depth, peer.sleeps),
            send_buffers,
            Sizes { piece, max_message: config.max_message },
        );
        let (shared, deadline) = (Arc::new(Shared::new(engine, config.mode)?), Deadline::new(config.timeout));
        Ok(Channel {
            sender: Sender::new(Arc::clone(&shared), deadline, piece, peer.max_message),
            receiver: Receiver::new(shared, deadline, config.max_message),
        })
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("hello", &self.hello).finish_non_exhaustive()
    }
}

/// The path to the peer, unless the two hellos cannot work together. A device would accept most of these
/// mismatches, and then silently lose every packet.
fn path(ours: &Hello, peer: &Hello, route: &Route) -> Result<Path> {
    let udp_port = peer.soft.map_or(rdmakit_verbs::ROCE_V2_PORT, |soft| soft.udp_port);
    let expected = route.peer_gid.is_none_or(|gid| gid == peer.gid)
        && route.peer_lid.is_none_or(|lid| lid == peer.lid)
        && route.peer_udp_port.is_none_or(|port| port == udp_port);
    require(expected, || Error::Protocol("its hello names an address that is not its own"))?;
    require(ours.gid_type == peer.gid_type, || {
        Error::Unsupported("the two ends do not use the same one of InfiniBand, RoCE v1 and RoCE v2")
    })?;
    require(pkeys_match(ours.pkey, peer.pkey), || NO_PARTITION)?;
    let global = GlobalRoute::new(route.gid_index, peer.gid);
    if ours.gid_type == GidType::Infiniband {
        let routed = ours.gid.octets()[..8] != peer.gid.octets()[..8];
        let mut path = Path::lid(peer.lid);
        path.global = (routed || ours.needs_global_route || peer.needs_global_route).then_some(global);
        return Ok(path);
    }
    require(ours.gid.ip().is_ipv4() == peer.gid.ip().is_ipv4(), || {
        Error::Unsupported("one end's GID is IPv4 and the other's IPv6")
    })?;
    let reachable = match (ours.soft, peer.soft) {
        (Some(soft), None) | (None, Some(soft)) => soft.udp_port == rdmakit_verbs::ROCE_V2_PORT,
        _ => true,
    };
    require(reachable, || {
        Error::Unsupported("a soft device must use UDP port 4791 to talk to any other kind")
    })?;
    let mut path = Path::global(global);
    path.soft_peer = peer.soft;
    Ok(path)
}

#[cfg(test)]
mod tests {
    use super::*;
    use rdmakit_verbs::{Lid, QpNumber, SoftEndpoint};

    fn end(gid_type: GidType, gid: &str, lid: u16) -> Hello {
        Hello {
            sleeps: true,
            needs_global_route: gid_type != GidType::Infiniband,
            gid_type,
            depth: 16,
            buffer_size: 64,
            max_message: 64,
            qp: QpNumber::new(1),
            psn: Psn::new(0),
            mtu: Mtu::B1024,
            lid: Lid(lid),
            pkey: 0xffff,
            gid: gid.parse::<std::net::IpAddr>().unwrap().into(),
            soft: None,
        }
    }

    #[test]
    fn infiniband_goes_by_lid_and_adds_the_global_header_only_when_it_must() {
        let (ours, peer) = (end(GidType::Infiniband, "fe80::1", 1), end(GidType::Infiniband, "fe80::2", 2));
        let to = |peer: Hello| path(&ours, &peer, &Route::new(1, 0)).unwrap();
        assert_eq!(to(peer), Path::lid(Lid(2)));
        assert!(to(Hello { needs_global_route: true, ..peer }).global.is_some());
        assert!(to(end(GidType::Infiniband, "fec0::2", 2)).global.is_some());
    }

    #[test]
    fn ends_that_could_never_talk_are_refused() {
        let ours = Hello { pkey: 0x7fff, ..end(GidType::RoceV2, "192.0.2.1", 0) };
        let peer = end(GidType::RoceV2, "192.0.2.2", 0);
        let mut route = Route::new(1, 3);
        assert_eq!(path(&ours, &peer, &route).unwrap(), Path::global(GlobalRoute::new(3, peer.gid)));
        for unfit in [
            Hello { gid_type: GidType::RoceV1, ..peer },
            Hello { pkey: 0x7fff, ..peer },
            Hello { pkey: 0x8001, ..peer },
            Hello { soft: Some(SoftEndpoint::new(5000, 1 << 20)), ..peer },
            end(GidType::RoceV2, "2001:db8::2", 0),
        ] {
            assert!(matches!(path(&ours, &unfit, &route), Err(Error::Unsupported(_))), "{unfit:?}");
        }
        let elsewhere = Route { peer_lid: Some(Lid(9)), ..route };
        assert!(matches!(path(&ours, &peer, &elsewhere), Err(Error::Protocol(_))));
        let elsewhere = Route { peer_udp_port: Some(9), ..route };
        assert!(matches!(path(&ours, &peer, &elsewhere), Err(Error::Protocol(_))));
        route.peer_gid = Some(ours.gid);
        assert!(matches!(path(&ours, &peer, &route), Err(Error::Protocol(_))));
    }
}
