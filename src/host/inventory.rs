//! The RDMA ports that a host can use, as verbs report them. This is all that choosing a path needs;
//! sysfs only adds to it.

use super::gather::{PATIENCE, gather};
use super::tree::Node;
use super::{net, pcie};
use crate::name::Name;
use rdmakit_verbs::{
    Context, Device, Gid, GidEntry, GidType, Lid, LinkLayer, Mtu, PortState, SoftConfig, Transport,
};
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

/// What `-d` calls the built-in device.
pub const SOFT: &str = "soft";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inventory {
    pub host: Name,
    pub ports: Vec<Port>,
    /// Why libibverbs gave no list, or why a device on it would not open.
    pub obstacles: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DeviceKind {
    Adapter,
    /// The kernel's rxe or siw.
    Kernel,
    /// Our own.
    Soft,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Port {
    pub device: Name,
    pub number: u8,
    pub kind: DeviceKind,
    pub node_guid: u64,
    pub transport: Transport,
    pub state: PortState,
    pub link_layer: LinkLayer,
    /// After line coding. Software devices have none.
    pub rate_gbps: Option<f64>,
    pub active_mtu: Mtu,
    pub max_mtu: Mtu,
    pub lid: Lid,
    pub sm_lid: Lid,
    pub global_route_required: bool,
    pub gids: Vec<GidSlot>,
    /// Index and P_Key.
    pub pkeys: Vec<(u16, u16)>,
    /// The IP addresses that its GIDs do not show: those of its IPoIB interfaces, or of an iWARP port.
    pub addresses: Vec<IpAddr>,
    pub limits: Limits,
    pub pcie: Option<crate::model::PcieLink>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GidSlot {
    pub index: u8,
    pub gid: Gid,
    pub gid_type: GidType,
    pub netdev: Option<Name>,
    pub prefix_len: Option<u8>,
    pub vlan: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    pub queue_depth: u32,
    pub cq_entries: u32,
    pub message_size: u32,
    pub atomics: bool,
}

impl Limits {
    /// What both ends can do.
    pub fn common(self, other: Self) -> Self {
        Self {
            queue_depth: self.queue_depth.min(other.queue_depth),
            cq_entries: self.cq_entries.min(other.cq_entries),
            message_size: self.message_size.min(other.message_size),
            atomics: self.atomics && other.atomics,
        }
    }
}

impl Port {
    pub fn is_roce(&self) -> bool {
        self.transport == Transport::Infiniband && self.link_layer == LinkLayer::Ethernet
    }
}

impl std::fmt::Display for Port {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.device, self.number)
    }
}

impl Inventory {
    /// Every port that libibverbs offers.
    pub fn system() -> Self {
        let mut inventory = Self { host: super::name(), ports: Vec::new(), obstacles: Vec::new() };
        let silence = format!("no answer in {} s", PATIENCE.as_secs());
        let devices = match gather(vec![Device::list], PATIENCE).pop().flatten() {
            Some(listed) => listed.map_err(|error| error.to_string()),
            None => Err(format!("libibverbs: {silence}")),
        };
        let devices = devices.unwrap_or_else(|why| {
            inventory.obstacles.push(why);
            Vec::new()
        });
        let addresses = Arc::new(net::addresses());
        let names: Vec<_> = devices.iter().map(|device| device.name().to_owned()).collect();
        let open = |device: Device| {
            let addresses = Arc::clone(&addresses);
            move || device.open().and_then(|context| ports(&context, &addresses))
        };
        for (name, answer) in names.iter().zip(gather(devices.into_iter().map(open).collect(), PATIENCE)) {
            match answer {
                Some(Ok(ports)) => inventory.ports.extend(ports),
                Some(Err(error)) => inventory.obstacles.push(format!("{name}: {error}")),
                None => inventory.obstacles.push(format!("{name}: {silence}")),
            }
        }
        inventory
    }

    /// The soft device, as one port with a GID for each of this host's addresses. It is opened on the
    /// one that is chosen, and only then is its MTU known.
    pub fn soft() -> Self {
        let addresses = net::addresses();
        let slot = |(index, address): (u8, &net::Address)| GidSlot {
            index,
            gid: address.ip.into(),
            gid_type: GidType::RoceV2,
            netdev: Some(address.interface.clone()),
            prefix_len: Some(address.prefix_len),
            vlan: false,
        };
        let gids: Vec<_> = (0..=u8::MAX).zip(&addresses).map(slot).collect();
        let any = addresses.first().map_or(Ipv4Addr::LOCALHOST.into(), |address| address.ip);
        let described =
            Context::open_soft(&SoftConfig::new((any, 0).into())).and_then(|context| ports(&context, &[]));
        let widen =
            |port| Port { gids: gids.clone(), state: PortState::Active, active_mtu: Mtu::B4096, ..port };
        match described {
            Ok(ports) => Self {
                host: super::name(),
                ports: ports.into_iter().map(widen).collect(),
                obstacles: Vec::new(),
            },
            Err(error) => {
                Self { host: super::name(), ports: Vec::new(), obstacles: vec![format!("{SOFT}: {error}")] }
            }
        }
    }
}

/// Whether this machine shows any sign of RDMA, even if verbs cannot use it.
pub fn any_sign_of_rdma(root: &Node) -> bool {
    const MELLANOX: &str = "0x15b3";
    let is_adapter = |function: &Node| {
        let class = function.at("class").text().unwrap_or_default();
        let infiniband = class.starts_with("0x0207") || class.starts_with("0x0c06");
        infiniband || class.starts_with("0x02") && function.at("vendor").text().as_deref() == Some(MELLANOX)
    };
    !root.at("sys/class/infiniband").children().is_empty()
        || root.at("sys/bus/pci/devices").children().iter().any(is_adapter)
}

pub fn kind_of(context: &Context) -> DeviceKind {
    const RXE_VENDOR: u32 = 0xff_ffff;
    const SIW_VENDOR: u32 = 0x62_6d74;
    // Older kernels give rxe no vendor, but only software devices have a `parent`.
    let parent = Node::this_machine().at("sys/class/infiniband").at(context.name()).at("parent");
    if context.soft_endpoint().is_some() {
        DeviceKind::Soft
    } else if [RXE_VENDOR, SIW_VENDOR].contains(&context.attr().vendor_id) || parent.exists() {
        DeviceKind::Kernel
    } else {
        DeviceKind::Adapter
    }
}

pub(super) fn ports(context: &Context, addresses: &[net::Address]) -> rdmakit_verbs::Result<Vec<Port>> {
    let (device, kind, attr) = (Name::new(context.name()), kind_of(context), context.attr());
    let describe = |number| {
        let port = context.query_port(number)?;
        let mut gids: Vec<_> =
            context.gid_table(number)?.iter().map(|entry| gid_slot(entry, addresses)).collect();
        // Some Ethernet drivers round the rate up to the next that verbs can express, 25 to 40 for one.
        let netdev_speed = gids.first().and_then(|slot| net::speed_gbps(slot.netdev.as_ref()?));
        let rate_gbps = port.rate_gbps.map(|rate| rate.min(netdev_speed.unwrap_or(rate)));
        let first = gids.first().map(|slot| slot.gid.octets());
        let on_port = |address: &&net::Address| {
            let hardware = || net::hardware_address(&address.interface);
            first.is_some_and(|gid| match (attr.transport, port.link_layer) {
                // An iWARP port's GID starts with its interface's MAC address.
                (Transport::Iwarp, _) => hardware() == gid[..6],
                // An IPoIB interface's 20-byte address ends with its port's GUID.
                (_, LinkLayer::Infiniband) => hardware().get(12..) == Some(&gid[8..]),
                _ => false,
            })
        };
        // Verbs name no interface for an iWARP port. VLANs share its address, and have longer names.
        if let (Transport::Iwarp, Some(slot)) = (attr.transport, gids.first_mut()) {
            let own = addresses.iter().filter(on_port).map(|address| &address.interface);
            slot.netdev = own.min_by_key(|name| name.as_str().len()).cloned();
        }
        Ok(Port {
            device: device.clone(),
            number,
            kind,
            node_guid: attr.node_guid,
            transport: attr.transport,
            state: port.state,
            link_layer: port.link_layer,
            rate_gbps: rate_gbps.filter(|_| kind == DeviceKind::Adapter),
            active_mtu: port.active_mtu,
            max_mtu: port.max_mtu,
            lid: port.lid,
            sm_lid: port.sm_lid,
            global_route_required: port.global_route_required,
            pkeys: if port.link_layer == LinkLayer::Infiniband {
                context.pkey_table(number)?.iter().map(|entry| (entry.index, entry.pkey)).collect()
            } else {
                Vec::new()
            },
            addresses: addresses.iter().filter(on_port).map(|address| address.ip).collect(),
            gids,
            limits: Limits {
                queue_depth: attr.max_queue_depth,
                cq_entries: attr.max_cq_entries,
                message_size: port.max_message_size,
                atomics: attr.atomics,
            },
            pcie: (kind == DeviceKind::Adapter)
                .then(|| pcie::narrowest(&Node::this_machine(), &device))
                .flatten(),
        })
    };
    (1..=attr.ports).map(describe).collect()
}

fn gid_slot(entry: &GidEntry, addresses: &[net::Address]) -> GidSlot {
    let netdev = entry.ifindex.and_then(net::interface_name);
    GidSlot {
        index: entry.index,
        gid: entry.gid,
        gid_type: entry.gid_type,
        prefix_len: addresses
            .iter()
            .find(|address| address.ip == entry.gid.ip())
            .map(|address| address.prefix_len),
        vlan: netdev.as_ref().is_some_and(net::is_vlan),
        netdev,
    }
}
