//! The attributes of devices and ports, their GID and P_Key tables, and asynchronous events.

use crate::{Gid, Lid, Mtu, QpNumber};

/// The protocol family of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum Transport {
    /// The InfiniBand transport, which RoCE uses too.
    Infiniband,
    /// iWARP, which connects only through librdmacm.
    Iwarp,
    /// A transport with no reliable connections, such as EFA's or usNIC's.
    #[cfg_attr(feature = "serde", serde(other))]
    Other,
}

/// A device's identity and limits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceAttr {
    /// The protocol family.
    pub transport: Transport,
    /// The firmware's version, as the driver words it.
    pub firmware: String,
    /// The device's unique number.
    pub node_guid: u64,
    /// The maker's IEEE identifier or PCI vendor number, depending on the driver.
    pub vendor_id: u32,
    /// The model.
    pub vendor_part_id: u32,
    /// The number of ports. Port numbers start at 1.
    pub ports: u8,
    /// The most queue pairs.
    pub max_qps: u32,
    /// The deepest work queue.
    pub max_queue_depth: u32,
    /// The most entries in a completion queue.
    pub max_cq_entries: u32,
    /// The most reads and atomics that one queue pair can have outstanding.
    pub max_initiator_depth: u8,
    /// The most reads and atomics that one queue pair can be answering.
    pub max_responder_resources: u8,
    /// Whether the device has fetch-and-add and compare-and-swap.
    pub atomics: bool,
}

/// What an EFA device offers over [`QpType::Srd`](crate::QpType::Srd) beside sends, whose limit is the port's
/// [`max_message_size`](PortAttr::max_message_size).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SrdAttr {
    /// Whether the device has RDMA reads.
    pub reads: bool,
    /// Whether the device has RDMA writes.
    pub writes: bool,
    /// The largest read or write, in bytes.
    pub max_rdma_size: u32,
    pub(crate) rnr_retries: bool,
}

/// A port's logical state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum PortState {
    /// No link.
    Down,
    /// A link, but no subnet manager has configured it.
    Init,
    /// Configured, and about to become active.
    Armed,
    /// Carries traffic.
    Active,
    /// A state that this library does not know.
    #[cfg_attr(feature = "serde", serde(other))]
    Unknown,
}

/// What a port's cable carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum LinkLayer {
    /// InfiniBand: peers are addressed by LID.
    Infiniband,
    /// Ethernet: peers are addressed by GID.
    Ethernet,
    /// Neither InfiniBand nor Ethernet.
    #[cfg_attr(feature = "serde", serde(other))]
    Unknown,
}

/// A port as it is now.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PortAttr {
    /// The logical state.
    pub state: PortState,
    /// InfiniBand or Ethernet.
    pub link_layer: LinkLayer,
    /// The largest MTU that the link allows now.
    pub active_mtu: Mtu,
    /// The largest MTU that the port could use.
    pub max_mtu: Mtu,
    /// The largest message, in bytes. If the driver gives no limit, this is the protocol's own, 2 GiB.
    pub max_message_size: u32,
    /// The port's address on InfiniBand.
    pub lid: Lid,
    /// The subnet manager's address, or 0 if there is none.
    pub sm_lid: Lid,
    /// Whether paths need a [`GlobalRoute`](crate::GlobalRoute) even within a subnet. Always so on Ethernet.
    pub global_route_required: bool,
    /// The link's data rate in Gb/s, after line coding: 32 for QDR's nominal 40. Kernel software
    /// devices make one up.
    pub rate_gbps: Option<f64>,
    /// The data rate in Gb/s of all the port's links together, as in a bond. Only newer drivers say, and
    /// they may already allow for PCIe.
    pub total_gbps: Option<f64>,
}

/// How packets from a GID are framed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum GidType {
    /// Native InfiniBand.
    Infiniband,
    /// Directly in Ethernet frames, which no router forwards.
    RoceV1,
    /// In UDP.
    RoceV2,
    /// A type that this library does not know.
    #[cfg_attr(feature = "serde", serde(other))]
    Unknown,
}

/// A slot of a port's GID table that is in use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// The index in the table. It can change after a link flap, so look it up for each connection.
    pub index: u8,
    /// The address.
    pub gid: Gid,
    /// The framing.
    pub gid_type: GidType,
    /// The index of the network interface that the address belongs to.
    pub ifindex: Option<u32>,
}

/// A slot of a port's P_Key table that is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PkeyEntry {
    /// The index in the table.
    pub index: u16,
    /// The partition's number, with the top bit set for a full member.
    pub pkey: u16,
}

/// Something that happened to a device outside any work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AsyncEvent {
    /// This port became active.
    PortActive(u8),
    /// This port lost its link.
    PortDown(u8),
    /// This port's GID table changed.
    GidChanged(u8),
    /// This port's LID changed.
    LidChanged(u8),
    /// This port's P_Key table changed.
    PkeyChanged(u8),
    /// The device failed, and everything on it with it.
    DeviceFatal,
    /// A completion queue overran or failed.
    CqError,
    /// This queue pair failed with no completion to say so.
    QpFatal(QpNumber),
    /// The peer of this queue pair sent a malformed request.
    QpRequestError(QpNumber),
    /// The peer of this queue pair tried to reach memory that it may not.
    QpAccessError(QpNumber),
    /// Another `ibv_event_type`. Later versions may give it a name of its own.
    Other(u32),
}
