//! A soft queue pair's connection parameters, and the device-wide state that all queue pairs work on.

use super::counters::Counters;
use super::regions::Regions;
use super::{Cqs, window};
use crate::soft::ROCE_V2_PORT;
use crate::soft::outbox::{Destination, Outbox};
use crate::soft::wire::{Body, Packet};
use crate::{Connection, Error, Psn, QpNumber, Result, SoftEndpoint};
use std::net::SocketAddr;
use std::time::Duration;

/// The parts of the device that every queue pair works on.
#[derive(Default)]
pub(crate) struct Shared {
    pub(crate) regions: Regions,
    pub(crate) cqs: Cqs,
    pub(crate) counters: Counters,
    /// What all packets in flight would take up of a socket's buffer.
    pub(super) in_flight: usize,
}

#[derive(Debug)]
pub(super) struct QpParams {
    pub(super) to: Destination,
    pub(super) peer_is_soft: bool,
    remote_qp: QpNumber,
    pub(super) mtu: u32,
    /// This queue pair sends only while `Shared::in_flight` stays within this.
    pub(super) window: usize,
    pub(super) ack_timeout: Option<Duration>,
    pub(super) retries: u8,
    /// `None` for no limit.
    pub(super) rnr_retries: Option<u8>,
    pub(super) min_rnr_timer: u8,
    pub(super) initiator_depth: usize,
    pub(super) responder_resources: usize,
}

impl QpParams {
    pub(super) fn new(local: SocketAddr, receive_buffer: u32, connection: &Connection) -> Result<Self> {
        let refuse = |errno| Err(Error::errno("moving the queue pair to RTR", errno));
        let Some(route) = connection.path.global else { return refuse(libc::EINVAL) };
        let peer = connection.path.soft_peer.unwrap_or(SoftEndpoint::new(ROCE_V2_PORT, window::USUAL_BUFFER));
        if route.local_gid_index != 0 {
            return refuse(libc::ENODATA);
        }
        let depth = connection.initiator_depth.max(connection.responder_resources);
        if route.remote_gid.ip().is_ipv4() != local.is_ipv4() || depth > super::MAX_READS {
            return refuse(libc::EINVAL);
        }
        // Starting from our own address keeps its scope, which a link-local peer needs.
        let mut address = local;
        address.set_ip(route.remote_gid.ip());
        address.set_port(peer.udp_port);
        Ok(Self {
            to: Destination {
                address,
                traffic_class: route.traffic_class,
                hop_limit: route.hop_limit.max(1),
                source_port: None,
            },
            peer_is_soft: connection.path.soft_peer.is_some(),
            remote_qp: connection.remote_qp,
            mtu: connection.mtu.bytes(),
            // Requests fill the peer's buffer, and the responses to reads fill ours.
            window: window::limit(receive_buffer.min(peer.receive_buffer)),
            ack_timeout: (connection.ack_timeout > 0)
                .then(|| Duration::from_nanos(4096 << connection.ack_timeout)),
            retries: connection.retries,
            rnr_retries: (connection.rnr_retries < 7).then_some(connection.rnr_retries),
            min_rnr_timer: connection.min_rnr_timer,
            // Adapters round a depth of 0 up as well.
            initiator_depth: connection.initiator_depth.max(1).into(),
            responder_resources: connection.responder_resources.max(1).into(),
        })
    }

    /// How many packets a message of `len` bytes takes. An empty message takes one.
    pub(super) fn packets(&self, len: u32) -> u64 {
        len.div_ceil(self.mtu).max(1).into()
    }

    pub(super) fn packet<'a>(&self, psn: Psn, body: Body, payload: &'a [u8]) -> Packet<'a> {
        Packet { dest_qp: self.remote_qp, psn, solicited: false, ack_request: false, body, payload }
    }

    pub(super) fn send(&self, packet: &Packet<'_>, outbox: &mut Outbox, counters: &mut Counters) {
        counters.sent_pkts += 1;
        outbox.push(&self.to, packet);
    }
}
