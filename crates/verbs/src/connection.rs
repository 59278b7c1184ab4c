//! The parameters that connect a queue pair to its peer: the path, the packet numbers, time-outs and retries.

use crate::error::require;
use crate::{Gid, Lid, Mtu, Psn, QpNumber, Result};

/// The part of a [`Path`] that can cross routers. RoCE always needs one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GlobalRoute {
    /// The index of the local GID. Both GIDs must be of one type and one address family.
    pub local_gid_index: u8,
    /// The peer's GID.
    pub remote_gid: Gid,
    /// The time to live; 64 by default.
    pub hop_limit: u8,
    /// On RoCE v2 the IP traffic class: four times the DSCP.
    pub traffic_class: u8,
    /// 20 bits that choose among equal paths and the members of a bond.
    pub flow_label: u32,
}

impl GlobalRoute {
    /// A route with hop limit 64, in traffic class 0.
    pub fn new(local_gid_index: u8, remote_gid: Gid) -> Self {
        Self { local_gid_index, remote_gid, hop_limit: 64, traffic_class: 0, flow_label: 0 }
    }
}

/// RoCE v2 sends from this UDP port and those above it.
pub(crate) const FIRST_SOURCE_PORT: u16 = 0xc000;

/// The UDP source port that a flow label other than 0 gives on RoCE v2.
pub fn udp_source_port(flow_label: u32) -> u16 {
    FIRST_SOURCE_PORT | (flow_label ^ flow_label >> 14) as u16
}

/// What one soft device tells another, so that they can use any UDP port, check each packet's ICRC
/// in full, and keep within each other's socket buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct SoftEndpoint {
    /// The UDP port that the device listens on.
    pub udp_port: u16,
    /// The size of the device's socket receive buffer, as the kernel counts it.
    pub receive_buffer: u32,
    /// Whether the device takes its peer's packets from the UDP ports that flow labels give.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "std::ops::Not::not"))]
    pub(crate) any_source_port: bool,
}

impl SoftEndpoint {
    /// Rebuilds what a peer's [`Context::soft_endpoint`](crate::Context::soft_endpoint) gave. Flow labels
    /// have no effect towards an endpoint made this way, since the peer may be a version that refuses
    /// their ports.
    pub fn new(udp_port: u16, receive_buffer: u32) -> Self {
        Self { udp_port, receive_buffer, any_source_port: false }
    }
}

/// How packets are addressed to a peer's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The peer's LID, on InfiniBand.
    pub remote_lid: Lid,
    /// Needed where [`PortAttr::global_route_required`](crate::PortAttr) says so, and between subnets.
    pub global: Option<GlobalRoute>,
    /// The service level, 0 to 15. On RoCE it chooses the VLAN priority.
    pub service_level: u8,
    /// Set when both ends are soft. Other devices ignore it and always use UDP port 4791.
    pub soft_peer: Option<SoftEndpoint>,
}

impl Path {
    /// A path within one InfiniBand subnet.
    pub fn lid(remote_lid: Lid) -> Self {
        Self { remote_lid, global: None, service_level: 0, soft_peer: None }
    }

    /// A RoCE path.
    pub fn global(route: GlobalRoute) -> Self {
        Self { global: Some(route), ..Self::lid(Lid(0)) }
    }
}

/// Everything that takes a queue pair from created to ready to send.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Connection {
    /// How packets are addressed to the peer.
    pub path: Path,
    /// Must be the same on both ends, and at most either port's active MTU.
    pub mtu: Mtu,
    /// The peer's queue pair.
    pub remote_qp: QpNumber,
    /// The number of our first packet.
    pub local_psn: Psn,
    /// The number of the peer's first packet.
    pub remote_psn: Psn,
    /// How many of our reads and atomics may be outstanding: at most the peer's `responder_resources`.
    pub initiator_depth: u8,
    /// How many of the peer's reads and atomics we answer at once.
    pub responder_resources: u8,
    /// A packet is sent again after 4.096 us times two to this power; 0 waits for ever.
    pub ack_timeout: u8,
    /// How often a packet is sent again, up to 7. Kernel Soft-RoCE takes 7 to mean for ever.
    pub retries: u8,
    /// How often a message that found no receive is sent again; 7 means for ever.
    pub rnr_retries: u8,
    /// How long the peer is asked to wait when no receive is posted, in InfiniBand's encoding.
    pub min_rnr_timer: u8,
}

impl Connection {
    /// A connection with one read at a time, a 67 ms time-out, 6 retries, and endless RNR retries
    /// 0.64 ms apart.
    pub fn new(path: Path, mtu: Mtu, remote_qp: QpNumber, local_psn: Psn, remote_psn: Psn) -> Self {
        Self {
            path,
            mtu,
            remote_qp,
            local_psn,
            remote_psn,
            initiator_depth: 1,
            responder_resources: 1,
            ack_timeout: 14,
            retries: 6,
            rnr_retries: 7,
            min_rnr_timer: 12,
        }
    }

    /// Refuses values that do not fit their fields, which drivers would silently mask.
    pub(crate) fn check_ranges(&self) -> Result<()> {
        require(self.path.service_level < 16, "a service level is 0 to 15")?;
        require(self.path.global.is_none_or(|route| route.flow_label < 1 << 20), "a flow label has 20 bits")?;
        require(self.ack_timeout < 32 && self.min_rnr_timer < 32, "a timer's code is 0 to 31")?;
        require(self.retries < 8 && self.rnr_retries < 8, "a retry count is 0 to 7")
    }
}
