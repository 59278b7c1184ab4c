//! Turns a snapshot into the record of a host that `doctor` and `devices` put in their run.

use crate::diagnose::audit::{Egress, preferred};
use crate::host::snapshot::Snapshot;
use crate::host::{Device, DeviceKind, GidSlot, Port};
use crate::model::host_record::{DeviceRecord, GidRecord, HostRecord, PkeyRecord, PortRecord};
use crate::model::run::{EndRecord, Fields, PathRecord};
use rdmakit_verbs::{LinkLayer, PortState};

/// The local end of the path to an address.
pub(super) fn path(&Egress { device, port, gid, netdev, assumed, ref route, .. }: &Egress) -> PathRecord {
    let local = EndRecord {
        device: Some(device.name.clone()),
        port: Some(port.number),
        gid_index: Some(gid.index),
        gid: Some(gid.gid),
        netdev: Some(netdev.cloned()),
        ..EndRecord::default()
    };
    PathRecord {
        local: Some(local),
        assumed: Some(assumed),
        table: route.as_ref().map(|route| route.table.id),
        vrf: route.as_ref().and_then(|route| route.table.vrf.clone()),
        gateway: route.as_ref().and_then(|route| route.gateway),
        ..PathRecord::default()
    }
}

impl HostRecord {
    pub fn new(snapshot: &Snapshot) -> Self {
        let all = |device: &Device| {
            let ports = device.ports.iter().map(|port| PortRecord {
                lossless_tclass: snapshot.lossless_class(port),
                ..PortRecord::new(port, &port.gids, preferred(port))
            });
            DeviceRecord::new(snapshot, device, ports.collect())
        };
        Self {
            host: Some(snapshot.host.clone()),
            kernel: snapshot.system.kernel.clone(),
            vendor_stack: super::table::vendor_stack(snapshot),
            devices: snapshot.devices.iter().map(all).collect(),
            gpus: super::gpus::records(snapshot),
            unread: snapshot.unread.clone(),
        }
    }

    /// The host with only the device, port and GID of one egress.
    pub(super) fn of_egress(snapshot: &Snapshot, &Egress { device, port, gid, netdev, .. }: &Egress) -> Self {
        let port = PortRecord {
            netdev: netdev.cloned(),
            ..PortRecord::new(port, std::slice::from_ref(gid), Some(gid))
        };
        Self { devices: vec![DeviceRecord::new(snapshot, device, vec![port])], ..Self::new(snapshot) }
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
            unknown: Fields::new(),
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
            unknown: Fields::new(),
        };
        Self {
            port: port.number,
            state: port.state.unwrap_or(PortState::Unknown),
            physical_state: port.physical_state_name().map(Into::into),
            link_layer: port.link_layer.unwrap_or(LinkLayer::Unknown),
            rate_gbps: port.rate_gbps,
            data_gbps: port.data_gbps,
            total_gbps: port.total_gbps,
            active_mtu: port.active_mtu,
            max_mtu: port.max_mtu,
            lid: port.lid,
            sm_lid: port.sm_lid,
            netdev: port.netdev.clone(),
            gid_index: chosen.map(|slot| slot.index),
            gids: gids.iter().map(gid).collect(),
            pkeys: port.pkeys.iter().map(|&(index, pkey)| PkeyRecord { index, pkey }).collect(),
            errors: port.errors.clone(),
            lossless_tclass: None,
            unknown: Fields::new(),
        }
    }
}
