//! The way between two hosts: which ports and GIDs could carry RDMA, and how much. No I/O.

mod ceiling;
mod choose;
#[cfg(test)]
pub mod fixtures;
#[cfg(test)]
mod tests;

pub use ceiling::Ceiling;
pub use choose::{Candidates, HostView, NoPath, PortFilter, candidates, candidates_through_cm};

use crate::host::inventory::UsablePort;
use crate::host::{DeviceKind, GidSlot};
use crate::model::Pair;
use crate::name::Name;
use rdmakit_verbs::{GidType, LinkLayer, Mtu, Transport};
use std::fmt;
use std::net::IpAddr;

/// Where a path starts or ends.
#[derive(Clone, Debug)]
pub struct End {
    pub host: Name,
    pub port: UsablePort,
    pub gid: GidSlot,
    pub pkey_index: u16,
    /// By which librdmacm finds the port. An IPv6 link-local address will not do, having no scope here.
    pub address: Option<IpAddr>,
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.port.link_layer, self.port.kind) {
            _ if self.port.transport == Transport::Iwarp => {
                write!(f, "{} {}", self.host, self.port)?;
                self.address.map_or(Ok(()), |address| write!(f, " {address}"))
            }
            (LinkLayer::Infiniband, _) => write!(f, "{} {} lid {}", self.host, self.port, self.port.lid.0),
            (_, DeviceKind::Soft) => write!(f, "{} soft {}", self.host, self.gid.gid.ip()),
            _ => write!(f, "{} {} gid {} {}", self.host, self.port, self.gid.index, self.gid.gid.ip()),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Path {
    pub ends: Pair<End>,
    pub mtu: Mtu,
    pub traffic_class: u8,
    pub service_level: u8,
    /// For every queue pair, if the user has fixed it.
    pub flow_label: Option<u32>,
    /// Whether packets carry a global route header.
    pub global: bool,
    /// Whether librdmacm connects the queue pairs of its runs. Probes never use it.
    pub cm: bool,
}

impl Path {
    pub fn protocol(&self) -> &'static str {
        if self.is_iwarp() { "iWARP" } else { protocol(self.ends.local.gid.gid_type) }
    }

    pub fn is_iwarp(&self) -> bool {
        self.ends.local.port.transport == Transport::Iwarp
    }

    /// Whether the network may choose between parallel links by a flow label that the test picks.
    pub fn has_free_flow_label(&self) -> bool {
        self.ends.local.gid.gid_type == GidType::RoceV2 && self.flow_label.is_none() && !self.cm
    }

    /// Whether a CPU, rather than a link, sets the pace.
    pub fn is_software(&self) -> bool {
        self.ends.any(|end| end.port.kind != DeviceKind::Adapter)
    }

    /// Whether traffic turns round inside one adapter and never meets a cable.
    pub fn is_one_port(&self) -> bool {
        let Pair { local, remote } =
            self.ends.map(|end| (end.port.node_guid, end.port.number, end.port.lid, end.gid.gid));
        // A virtual function may have no GUID, so the address has to agree as well.
        (local.0, local.1) == (remote.0, remote.1) && (local.0 != 0 || local == remote)
    }

    /// The slower port's rate.
    pub fn rate_gbps(&self) -> Option<f64> {
        Some(self.ends.local.port.data_gbps?.min(self.ends.remote.port.data_gbps?))
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}  ->  {}", self.ends.local, self.ends.remote)
    }
}

pub fn protocol(gid_type: GidType) -> &'static str {
    match gid_type {
        GidType::Infiniband => "InfiniBand",
        GidType::RoceV1 => "RoCE v1",
        GidType::RoceV2 => "RoCE v2",
        _ => "an unknown protocol",
    }
}
