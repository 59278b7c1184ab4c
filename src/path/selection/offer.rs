//! A port as libibverbs offers it to a library, whether it comes from a snapshot or from an inventory.

use crate::host::inventory::Inventory;
use crate::host::snapshot::Snapshot;
use crate::host::{Device, DeviceKind, GidSlot, Port, VerbsAccess};
use crate::model::Subject;
use crate::name::Name;
use rdmakit_verbs::{LinkLayer, PortState, Transport};
use std::fmt;

#[derive(Clone, Debug)]
pub struct Offer {
    pub device: Name,
    pub number: u8,
    pub is_active: bool,
    pub is_ethernet: bool,
    pub is_iwarp: bool,
    pub is_management: bool,
    pub may_be_mlx5: bool,
    pub gbps: Option<f64>,
    pub gids: Vec<GidSlot>,
    /// Whether `gids` is the whole table.
    pub gids_read: bool,
    pub pkeys: Vec<(u16, u16)>,
    /// A bit for each DSCP that is known to be lossless.
    pub lossless: u64,
}

/// Goes by the name that another driver gives its devices. udev's names and an operator's say nothing.
fn may_be_mlx5(device: &Name) -> bool {
    let others =
        ["mlx4", "bnxt", "irdma", "ionic", "mana", "efa", "erdma", "hns", "hfi", "qedr", "rxe", "siw"];
    !others.iter().any(|prefix| device.as_str().starts_with(prefix))
}

impl Offer {
    pub fn all_in_snapshot(snapshot: &Snapshot) -> Vec<Self> {
        let loads = snapshot.library.as_ref().is_none_or(|library| library.load_error.is_none());
        let opens = |device: &&Device| loads && matches!(device.verbs, None | Some(VerbsAccess::Opens));
        let offer = |device: &Device, port: &Port| Self {
            device: device.name.clone(),
            number: port.number,
            is_active: port.state == Some(PortState::Active),
            is_ethernet: port.is_ethernet(),
            is_iwarp: device.iwarp,
            is_management: device.management,
            may_be_mlx5: may_be_mlx5(&device.name),
            gbps: port.total_gbps.or(port.data_gbps),
            gids: port.gids.clone(),
            gids_read: port.gids_read,
            pkeys: port.pkeys.clone(),
            lossless: snapshot.lossless_dscps(port),
        };
        let ports = snapshot
            .devices
            .iter()
            .filter(opens)
            .flat_map(|device| device.ports.iter().map(move |port| (device, port)));
        ports
            .filter(|(_, port)| port.is_ethernet() || port.is_infiniband())
            .map(|(d, port)| offer(d, port))
            .collect()
    }

    /// No library sees the soft device.
    pub fn all_in_inventory(inventory: &Inventory) -> Vec<Self> {
        let ports = inventory.ports.iter();
        let seen =
            ports.filter(|port| port.kind != DeviceKind::Soft && port.link_layer != LinkLayer::Unknown);
        let offers = seen.map(|port| Self {
            device: port.device.clone(),
            number: port.number,
            is_active: port.state == PortState::Active,
            is_ethernet: port.link_layer == LinkLayer::Ethernet,
            is_iwarp: port.transport == Transport::Iwarp,
            is_management: port.management,
            may_be_mlx5: may_be_mlx5(&port.device),
            gbps: port.full_gbps(),
            gids: port.gids.clone(),
            gids_read: true,
            pkeys: port.pkeys.clone(),
            lossless: 0,
        });
        offers.collect()
    }

    pub fn is(&self, device: &Name, port: u8) -> bool {
        (&self.device, self.number) == (device, port)
    }

    pub fn is_roce(&self) -> bool {
        self.is_ethernet && !self.is_iwarp
    }

    pub fn gid(&self, index: u8) -> Option<&GidSlot> {
        self.gids.iter().find(|slot| slot.index == index)
    }

    /// Whether slot `index` is known to be empty.
    pub fn lacks_gid(&self, index: u8) -> bool {
        self.gids_read && self.gid(index).is_none()
    }

    pub fn subject(&self, host: &Name) -> Subject {
        let (host, device) = (Some(host.clone()), Some(self.device.clone()));
        Subject { host, device, port: Some(self.number), ..Subject::default() }
    }
}

impl fmt::Display for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.device, self.number)
    }
}
