//! A host in the JSON document. These fields are a released interface, apart from the snapshot's own form.

use crate::diagnose::audit::{Egress, preferred};
use crate::host::snapshot::Snapshot;
use crate::host::{Device, DeviceKind, GidSlot, Port};
use crate::model::PcieLink;
use crate::name::Name;
use rdmakit_verbs::{Gid, GidType, LinkLayer, Mtu, PortState};
use serde::Serialize;
use std::collections::BTreeMap;
use std::net::IpAddr;

#[derive(Serialize)]
pub(in crate::report) struct HostRecord {
    host: Name,
    kernel: Option<String>,
    vendor_stack: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<WayRecord>,
    devices: Vec<DeviceRecord>,
    unread: Vec<String>,
}

#[derive(Serialize)]
struct WayRecord {
    local: StartRecord,
    assumed: bool,
}

#[derive(Serialize)]
struct StartRecord {
    device: Name,
    port: u8,
    gid_index: u8,
    gid: Gid,
    netdev: Option<Name>,
}

#[derive(Serialize)]
struct DeviceRecord {
    name: Name,
    software: bool,
    management: bool,
    model: Option<String>,
    board: Option<String>,
    firmware: Option<String>,
    driver: Option<String>,
    pci: Option<Name>,
    pcie: Option<PcieLink>,
    numa_node: Option<u16>,
    ports: Vec<PortRecord>,
}

#[derive(Serialize)]
struct PortRecord {
    port: u8,
    state: PortState,
    physical_state: Option<&'static str>,
    link_layer: LinkLayer,
    rate_gbps: Option<f64>,
    data_gbps: Option<f64>,
    active_mtu: Option<Mtu>,
    max_mtu: Option<Mtu>,
    lid: Option<u16>,
    sm_lid: Option<u16>,
    netdev: Option<Name>,
    /// The one that a test would choose.
    gid_index: Option<u8>,
    gids: Vec<GidRecord>,
    errors: BTreeMap<Name, u64>,
}

#[derive(Serialize)]
struct GidRecord {
    index: u8,
    gid: Gid,
    #[serde(rename = "type")]
    gid_type: GidType,
    address: Option<IpAddr>,
    netdev: Option<Name>,
}

impl HostRecord {
    pub(in crate::report) fn new(snapshot: &Snapshot) -> Self {
        let all = |device: &Device| {
            let ports = device.ports.iter().map(|port| PortRecord::new(port, &port.gids, preferred(port)));
            DeviceRecord::new(snapshot, device, ports.collect())
        };
        Self {
            host: snapshot.host.clone(),
            kernel: snapshot.system.kernel.clone(),
            vendor_stack: super::table::vendor_stack(snapshot),
            path: None,
            devices: snapshot.devices.iter().map(all).collect(),
            unread: snapshot.unread.clone(),
        }
    }

    /// With only that device, port and GID.
    pub(super) fn of_way(
        snapshot: &Snapshot,
        &Egress { device, port, gid, netdev, assumed }: &Egress,
    ) -> Self {
        let local = StartRecord {
            device: device.name.clone(),
            port: port.number,
            gid_index: gid.index,
            gid: gid.gid,
            netdev: netdev.cloned(),
        };
        let port = PortRecord {
            netdev: netdev.cloned(),
            ..PortRecord::new(port, std::slice::from_ref(gid), Some(gid))
        };
        Self {
            path: Some(WayRecord { local, assumed }),
            devices: vec![DeviceRecord::new(snapshot, device, vec![port])],
            ..Self::new(snapshot)
        }
    }
}

impl DeviceRecord {
    fn new(snapshot: &Snapshot, device: &Device, ports: Vec<PortRecord>) -> Self {
        let function = device.function.as_ref();
        Self {
            name: device.name.clone(),
            software: device.kind != DeviceKind::Adapter,
            management: device.management,
            model: device.model.clone(),
            board: device.board.clone(),
            firmware: device.firmware.clone(),
            driver: super::table::driver(snapshot, device),
            pci: function.map(|function| function.address.clone()),
            pcie: device.pcie_link(snapshot.system.virtual_machine).cloned(),
            numa_node: function.and_then(|function| function.numa_node),
            ports,
        }
    }
}

impl PortRecord {
    fn new(port: &Port, gids: &[GidSlot], chosen: Option<&GidSlot>) -> Self {
        let gid = |slot: &GidSlot| GidRecord {
            index: slot.index,
            gid: slot.gid,
            gid_type: slot.gid_type,
            address: port.is_ethernet().then(|| slot.gid.ip()),
            netdev: slot.netdev.clone(),
        };
        Self {
            port: port.number,
            state: port.state.unwrap_or(PortState::Unknown),
            physical_state: port.physical_state_name(),
            link_layer: port.link_layer.unwrap_or(LinkLayer::Unknown),
            rate_gbps: port.rate_gbps,
            data_gbps: port.data_gbps,
            active_mtu: port.active_mtu,
            max_mtu: port.max_mtu,
            lid: port.lid,
            sm_lid: port.sm_lid,
            netdev: port.netdev.clone(),
            gid_index: chosen.map(|slot| slot.index),
            gids: gids.iter().map(gid).collect(),
            errors: port.errors.clone(),
        }
    }
}
