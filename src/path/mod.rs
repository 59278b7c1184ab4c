//! A path between two hosts: the ports and GIDs that could carry RDMA, and how much. Nothing here does I/O.

mod ceiling;
mod choose;
#[cfg(test)]
pub mod fixtures;
pub mod rails;
mod routes;
pub mod selection;
#[cfg(test)]
mod tests;

pub use ceiling::{Ceiling, raise_disproved_rates};
pub use choose::{Candidates, HostView, NoPath, PortFilter, candidates, candidates_through_cm};
pub use routes::Routes;

use crate::host::inventory::UsablePort;
use crate::host::priorities::Priorities;
use crate::host::{DeviceKind, GidSlot, Limits};
use crate::model::gpu::Gpu;
use crate::model::{Finding, Host, Pair, PcieCause, PcieLink, Side, Subject};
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
    /// The address by which librdmacm finds the port. It is never IPv6 link-local, which would need a scope.
    pub address: Option<IpAddr>,
    /// The GPU whose memory runs on this path use.
    pub gpu: Option<Gpu>,
}

impl End {
    /// The adapter's narrowest PCIe link on the way to the memory in use, and why it is no faster.
    pub fn pcie(&self) -> Option<(&PcieLink, PcieCause)> {
        let to_gpu = self.gpu.as_ref().and_then(|gpu| gpu.placement.adapter_link.as_ref());
        to_gpu.map(|(link, cause)| (link, *cause)).or(self
            .port
            .pcie
            .as_ref()
            .map(|link| (link, self.port.pcie_cause)))
    }

    /// The GID's interface, or the device's name if it has none.
    pub fn interface(&self) -> &Name {
        self.gid.netdev.as_ref().unwrap_or(&self.port.device)
    }

    pub fn subject(&self) -> Subject {
        Subject { interface: self.gid.netdev.clone(), ..self.port.subject(&self.host) }
    }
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
    /// Each end's PFC and DSCP map, once the ports have been opened, where their drivers tell.
    pub priorities: Pair<Option<Priorities>>,
    /// The flow label of every queue pair, if the user has fixed one or some flows are known to fail.
    pub flow_label: Option<u32>,
    /// The label of the remote end's queue pairs, where it differs.
    pub remote_flow_label: Option<u32>,
    /// With `--as`, what the library has chosen for this host's port.
    pub chosen: Option<selection::Choice>,
    /// Whether packets carry a global route header.
    pub global: bool,
    /// Whether librdmacm connects the queue pairs of runs on this path. Probes never use librdmacm.
    pub cm: bool,
}

impl Path {
    /// Makes an end of this path the subject of `finding`, if the finding concerns only that end.
    pub fn set_subject(&self, finding: Finding) -> Finding {
        match finding.side {
            Side::Local => finding.about(self.ends.local.subject()),
            Side::Remote => finding.about(self.ends.remote.subject()),
            Side::Both | Side::Path => finding,
        }
    }
    pub fn protocol(&self) -> &'static str {
        match () {
            () if self.is_iwarp() => "iWARP",
            () if self.is_efa() => "EFA over SRD",
            () => protocol(self.ends.local.gid.gid_type),
        }
    }

    pub fn is_efa(&self) -> bool {
        self.ends.local.port.is_efa()
    }

    /// What both ends can do.
    pub fn limits(&self) -> Limits {
        self.ends.local.port.limits.common(self.ends.remote.port.limits)
    }

    pub fn has_ports_of(&self, other: &Self) -> bool {
        let ports = |path: &Self| path.ends.each().map(|(_, end)| end.port.to_string());
        ports(self) == ports(other)
    }

    pub fn is_iwarp(&self) -> bool {
        self.ends.local.port.transport == Transport::Iwarp
    }

    /// Whether the network may choose between parallel links by a flow label that the test picks.
    pub fn has_free_flow_label(&self) -> bool {
        self.ends.local.gid.gid_type == GidType::RoceV2 && self.flow_label.is_none() && !self.cm
    }

    /// The label of the packets that `host` sends, if it is fixed.
    pub fn label_of(&self, host: Host) -> Option<u32> {
        self.remote_flow_label.filter(|_| host == Host::Remote).or(self.flow_label)
    }

    /// The DSCPs that both hosts keep lossless, as a bit for each. Only RoCE v2 has a DSCP.
    pub fn lossless_dscps(&self) -> u64 {
        let sets = self.priorities.map(|known| known.as_ref().map_or(0, Priorities::lossless));
        if self.ends.local.gid.gid_type == GidType::RoceV2 { sets.local & sets.remote } else { 0 }
    }

    pub fn is_lossless(&self) -> bool {
        self.lossless_dscps() >> self.dscp() & 1 == 1
    }

    /// The traffic class of a test that was given none: one that both hosts keep lossless, or else 0.
    pub fn default_class(&self) -> u8 {
        crate::host::priorities::likely_class(self.lossless_dscps()).unwrap_or(0)
    }

    pub fn dscp(&self) -> u8 {
        self.traffic_class >> 2
    }

    /// The Ethernet priority in which `host` sends the test's packets, if that is known. RoCE v1 has no DSCP,
    /// and librdmacm replaces class 0 with the host's own default.
    pub fn priority(&self, host: Host) -> Option<u8> {
        let has_dscp =
            self.ends.local.gid.gid_type == GidType::RoceV2 && !(self.cm && self.traffic_class == 0);
        self.priorities[host].as_ref().filter(|_| has_dscp)?.dscp_map.priority(self.dscp())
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

    /// The hosts whose ends have a GPU. One that both ends use through one port counts once.
    pub fn gpu_hosts(&self) -> Vec<Host> {
        let ids = self.ends.map(|end| Some(&end.gpu.as_ref()?.id));
        let is_repeat = |host| host == Host::Remote && self.is_one_port() && ids.local == ids.remote;
        [Host::Local, Host::Remote]
            .into_iter()
            .filter(|&host| ids[host].is_some() && !is_repeat(host))
            .collect()
    }

    /// The slower port's rate, with all the members of a bond.
    pub fn rate_gbps(&self) -> Option<f64> {
        Some(self.ends.local.port.full_gbps()?.min(self.ends.remote.port.full_gbps()?))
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
