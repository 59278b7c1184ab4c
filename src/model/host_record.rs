//! A host's devices, ports and GIDs as `doctor` and `devices` record them in a run. The fields are a released
//! interface (docs/doctor.md), separate from those of a snapshot file.

use super::PcieLink;
use super::run::Fields;
use crate::name::Name;
use rdmakit_verbs::{Gid, GidType, LinkLayer, Mtu, PortState};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::IpAddr;

#[derive(Serialize)]
pub struct HostRecord {
    pub host: Option<Name>,
    pub kernel: Option<String>,
    pub vendor_stack: Option<String>,
    pub devices: Vec<DeviceRecord>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<GpuDistances>,
    /// What could not be read.
    pub unread: Vec<String>,
}

/// A GPU, and how far it is from each port.
#[derive(Serialize, Deserialize)]
pub struct GpuDistances {
    pub pci: Name,
    pub numa_node: Option<u16>,
    #[serde(default)]
    pub unified_memory: bool,
    /// By `DEVICE/PORT`. A port whose distance is unknown is left out.
    #[serde(default)]
    pub distances: BTreeMap<String, String>,
    /// The distance of the nearest Data Direct function.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data_direct: Option<String>,
    #[serde(flatten)]
    pub unknown: Fields,
}

#[derive(Serialize, Deserialize)]
pub struct DeviceRecord {
    pub name: Name,
    pub software: bool,
    pub management: bool,
    pub model: Option<String>,
    pub board: Option<String>,
    pub firmware: Option<String>,
    pub driver: Option<String>,
    pub pci: Option<Name>,
    pub pcie: Option<PcieLink>,
    pub numa_node: Option<u16>,
    pub ports: Vec<PortRecord>,
    #[serde(flatten)]
    pub unknown: Fields,
}

#[derive(Serialize, Deserialize)]
pub struct PortRecord {
    pub port: u8,
    pub state: PortState,
    pub physical_state: Option<String>,
    pub link_layer: LinkLayer,
    pub rate_gbps: Option<f64>,
    pub data_gbps: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub total_gbps: Option<f64>,
    pub active_mtu: Option<Mtu>,
    pub max_mtu: Option<Mtu>,
    pub lid: Option<u16>,
    pub sm_lid: Option<u16>,
    pub netdev: Option<Name>,
    /// The GID that a test would choose.
    pub gid_index: Option<u8>,
    pub gids: Vec<GidRecord>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pkeys: Vec<PkeyRecord>,
    pub errors: BTreeMap<Name, u64>,
    /// The traffic class that the interface's settings make likely to be lossless.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lossless_tclass: Option<u8>,
    #[serde(flatten)]
    pub unknown: Fields,
}

#[derive(Serialize, Deserialize)]
pub struct PkeyRecord {
    pub index: u16,
    pub pkey: u16,
}

#[derive(Serialize, Deserialize)]
pub struct GidRecord {
    pub index: u8,
    pub gid: Gid,
    #[serde(rename = "type")]
    pub gid_type: GidType,
    pub address: Option<IpAddr>,
    pub netdev: Option<Name>,
    #[serde(flatten)]
    pub unknown: Fields,
}
