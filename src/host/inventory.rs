//! The RDMA ports that a test can use: the short form of a host, which `serve` sends to its clients.
//! This is a released message, so add optional fields and change nothing.

use super::reader::{self, Depth};
use super::routing::Source;
use super::timeout::DEVICE_TIMEOUT;
use super::tree::Node;
use super::{Device, DeviceKind, Function, GidSlot, Limits, Port, VerbsAccess, net};
use crate::model::{PcieCause, PcieLink, Subject};
use crate::name::Name;
use rdmakit_verbs::{Context, GidType, Lid, LinkLayer, Mtu, PortState, SoftConfig, Transport};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

/// What `-d` calls the built-in device.
pub const SOFT: &str = "soft";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inventory {
    pub host: Name,
    pub ports: Vec<UsablePort>,
    /// Why libibverbs gave no list, or why a device on it would not open.
    pub obstacles: Vec<String>,
    /// An open server has left some of its addresses out of the soft device's GIDs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub addresses_withheld: bool,
}

/// A port whose device verbs could open, with the facts about that device. The link may still be down.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UsablePort {
    pub device: Name,
    pub number: u8,
    pub kind: DeviceKind,
    pub node_guid: u64,
    pub transport: Transport,
    pub state: PortState,
    pub link_layer: LinkLayer,
    /// The rate after line coding; of one member, if the port is a bond. A software device has none.
    #[serde(rename = "rate_gbps")]
    pub data_gbps: Option<f64>,
    /// What many queue pairs can get together, if a bond or the driver says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub total_gbps: Option<f64>,
    /// A higher rate that the driver or an interface claims, which counts once a figure disproves the
    /// others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub highest_gbps: Option<f64>,
    pub active_mtu: Mtu,
    pub max_mtu: Mtu,
    pub lid: Lid,
    pub sm_lid: Lid,
    pub global_route_required: bool,
    pub gids: Vec<GidSlot>,
    /// Pairs of table index and P_Key.
    pub pkeys: Vec<(u16, u16)>,
    /// The IP addresses that the GIDs do not show: those of IPoIB interfaces, or of an iWARP port.
    pub addresses: Vec<IpAddr>,
    /// The P_Key of each IPoIB address.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub partitions: Vec<(IpAddr, u16)>,
    pub limits: Limits,
    /// The slowest PCIe link between the card and the CPU.
    pub pcie: Option<PcieLink>,
    #[serde(default, skip_serializing_if = "PcieCause::is_unknown")]
    pub pcie_cause: PcieCause,
    /// The device manages a fabric or a switch. It carries no data and needs no subnet manager.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub management: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub firmware: Option<String>,
    /// The port's interfaces that its GIDs do not name: IPoIB's, or that of a port without GIDs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub interfaces: Vec<Name>,
    /// For a virtual function, the device of its physical one, if this host shows that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub physical_function: Option<Name>,
}

impl UsablePort {
    fn of(device: &Device, port: &Port, all: &[Device], virtual_machine: bool) -> Option<Self> {
        let opened = port.opened.clone()?;
        let parent = device.function.as_ref().and_then(|function| function.parent.as_ref());
        let is_parent = |other: &&Device| other.function.as_ref().is_some_and(|f| Some(&f.address) == parent);
        let mut interfaces: BTreeSet<_> = opened.interfaces.into_iter().chain(port.netdev.clone()).collect();
        interfaces.retain(|name| port.gids.iter().all(|slot| slot.netdev.as_ref() != Some(name)));
        Some(Self {
            device: device.name.clone(),
            number: port.number,
            kind: device.kind,
            node_guid: device.node_guid?,
            transport: opened.transport,
            state: port.state?,
            link_layer: port.link_layer?,
            data_gbps: port.data_gbps,
            total_gbps: port.total_gbps,
            highest_gbps: port.highest_gbps,
            active_mtu: port.active_mtu?,
            max_mtu: port.max_mtu?,
            lid: Lid(port.lid.unwrap_or(0)),
            sm_lid: Lid(port.sm_lid.unwrap_or(0)),
            global_route_required: opened.global_route_required,
            gids: port.gids.clone(),
            pkeys: port.pkeys.clone(),
            partitions: opened.partitions,
            addresses: opened.addresses,
            limits: opened.limits,
            pcie: device.pcie_link(virtual_machine).cloned(),
            pcie_cause: device.function.as_ref().map_or(PcieCause::Unknown, Function::pcie_cause),
            management: device.management,
            firmware: device.firmware.clone(),
            interfaces: interfaces.into_iter().collect(),
            physical_function: all.iter().find(is_parent).map(|parent| parent.name.clone()),
        })
    }

    pub fn has_interface(&self, name: &Name) -> bool {
        self.interfaces.contains(name) || self.gids.iter().any(|slot| slot.netdev.as_ref() == Some(name))
    }

    /// The port's interface, as its first GID names it. That is the base interface, and not a VLAN on it.
    pub fn netdev(&self) -> Option<&Name> {
        self.gids.iter().find_map(|slot| slot.netdev.as_ref())
    }

    pub fn subject(&self, host: &Name) -> Subject {
        Subject {
            host: Some(host.clone()),
            device: Some(self.device.clone()),
            port: Some(self.number),
            interface: self.netdev().cloned(),
            rail: None,
        }
    }

    /// The rate of all the port's links together.
    pub fn full_gbps(&self) -> Option<f64> {
        self.total_gbps.or(self.data_gbps)
    }

    pub fn is_roce(&self) -> bool {
        self.transport == Transport::Infiniband && self.link_layer == LinkLayer::Ethernet
    }

    pub fn is_efa(&self) -> bool {
        self.limits.srd.is_some()
    }

    /// Whether this is an InfiniBand port for data that a subnet manager has made active.
    pub fn has_subnet_manager(&self) -> bool {
        (self.link_layer, self.state) == (LinkLayer::Infiniband, PortState::Active) && !self.management
    }

    /// Whether this is a RoCE port with only link-local GIDs, as when its interface has no IP address.
    pub fn lacks_address(&self) -> bool {
        self.is_roce() && self.gids.iter().all(GidSlot::is_link_local)
    }

    pub fn has_address(&self, ip: IpAddr) -> bool {
        self.addresses.contains(&ip) || self.gids.iter().any(|slot| slot.gid.ip() == ip)
    }
}

impl std::fmt::Display for UsablePort {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.device, self.number)
    }
}

impl Inventory {
    /// Every port that libibverbs offers.
    pub fn system() -> Self {
        let root = Node::this_machine();
        let (devices, list_error) = reader::read(&root, Depth::Quick);
        let mut inventory = Self::of(&devices, !devices.is_empty() && reader::is_virtual_machine(&root));
        inventory.obstacles.splice(..0, list_error.map(|error| error.to_string()));
        inventory
    }

    /// The soft device, as one active port with a GID for each of this host's addresses. A test opens the
    /// device on the address that it chooses, and only then learns that interface's state and MTU.
    pub fn soft() -> Self {
        Self::soft_on(|_| true)
    }

    pub(super) fn soft_on(offered: impl Fn(&GidSlot) -> bool) -> Self {
        let slot = |(index, address): (u8, net::Address)| GidSlot {
            index,
            gid: address.ip.into(),
            gid_type: GidType::RoceV2,
            netdev: Some(address.interface),
            prefix_len: Some(address.prefix_len),
            vlan: false,
        };
        let gids: Vec<_> = (0..=u8::MAX).zip(net::addresses()).map(slot).filter(offered).collect();
        let any = gids.first().map_or(Ipv4Addr::LOCALHOST.into(), |slot| slot.gid.ip());
        let mut device = Device::named(Name::new(SOFT), DeviceKind::Soft);
        reader::add_opened(&mut device, Context::open_soft(&SoftConfig::new((any, 0).into())), &[]);
        let mut inventory = Self::of(&[device], false);
        for port in &mut inventory.ports {
            (port.gids, port.state, port.active_mtu) = (gids.clone(), PortState::Active, Mtu::B4096);
        }
        inventory
    }

    /// The address and interface of each RoCE GID that `keep` accepts, once each.
    pub fn sources(&self, keep: impl Fn(&UsablePort, &GidSlot) -> bool) -> Vec<Source> {
        let mut sources = BTreeSet::new();
        for port in self.ports.iter().filter(|port| port.is_roce()) {
            sources.extend(port.gids.iter().filter(|slot| keep(port, slot)).filter_map(GidSlot::source));
        }
        sources.into_iter().collect()
    }

    pub(super) fn has_address(&self, ip: IpAddr) -> bool {
        self.ports.iter().any(|port| port.has_address(ip))
    }

    fn of(devices: &[Device], virtual_machine: bool) -> Self {
        let (mut ports, mut obstacles) = (Vec::new(), Vec::new());
        for device in devices {
            ports.extend(
                device.ports.iter().filter_map(|port| UsablePort::of(device, port, devices, virtual_machine)),
            );
            if device.timed_out {
                obstacles.push(format!("{}: no answer in {} s", device.name, DEVICE_TIMEOUT.as_secs()));
            } else if let Some(VerbsAccess::Fails { error, .. }) = &device.verbs {
                obstacles.push(format!("{}: {error}", device.name));
            }
        }
        Self { host: super::name(), ports, obstacles, addresses_withheld: false }
    }
}
