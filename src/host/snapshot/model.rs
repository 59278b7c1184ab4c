//! What a snapshot holds besides its devices. This is a saved format: add fields with defaults, but never
//! rename, remove or retype one. `None` means unknown, never absent.
//!
//! A snapshot may come from a peer or a file. A finding may quote a `String` from it as evidence, but only
//! `Name`s and numbers may go into a fix.

use crate::host::bounded::{FEW, MOST_DEVICES, MOST_INTERFACES, at_most};
use crate::host::priorities::{DscpMap, likely_class};
use crate::host::routing::OwnTable;
use crate::host::{Device, Function, Port};
use crate::name::Name;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::IpAddr;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The format's version, which rises only if an older release would misread the other fields.
    #[serde(rename = "rdmakit_snapshot")]
    pub version: u32,
    pub host: Name,
    /// True for a running machine, where what is missing is really absent. A recorded tree may be partial.
    #[serde(default)]
    pub live: bool,
    #[serde(default)]
    pub system: System,
    #[serde(default, deserialize_with = "at_most::<MOST_DEVICES, _, _>")]
    pub devices: Vec<Device>,
    /// PCI functions that are made for RDMA and have no RDMA device.
    #[serde(default, deserialize_with = "at_most::<FEW, _, _>")]
    pub bare_adapters: Vec<Function>,
    #[serde(default, deserialize_with = "at_most::<FEW, _, _>")]
    pub gpus: Vec<Function>,
    /// The further functions by which adapters reach GPUs directly, as on a GB300.
    #[serde(default, deserialize_with = "at_most::<FEW, _, _>", skip_serializing_if = "Vec::is_empty")]
    pub data_direct: Vec<Function>,
    #[serde(default, deserialize_with = "at_most::<MOST_INTERFACES, _, _>")]
    pub interfaces: Vec<Interface>,
    /// An open server has left out interfaces that have nothing to do with RDMA.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub interfaces_withheld: bool,
    /// The kernel's main routing table.
    #[serde(default, deserialize_with = "at_most::<MOST_INTERFACES, _, _>")]
    pub routes: Vec<Route>,
    pub library: Option<Library>,
    /// What could not be read, in words.
    #[serde(default, deserialize_with = "at_most::<FEW, _, _>")]
    pub unread: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct System {
    pub kernel: Option<String>,
    pub virtual_machine: bool,
    /// The loaded kernel modules that bear on RDMA.
    pub modules: BTreeMap<Name, Module>,
    /// Whether a module that is not in `modules` is known not to be loaded.
    pub all_modules_seen: bool,
    /// The kernels under /lib/modules for which a vendor stack has been built.
    #[serde(deserialize_with = "at_most::<FEW, _, _>")]
    pub vendor_stack_kernels: Vec<Name>,
    /// Whether the kernel offers verbs to programs.
    pub uverbs: Option<bool>,
    /// Whether the kernel offers the RDMA connection manager to programs.
    pub rdma_cm: Option<bool>,
    /// Whether each RDMA device shows in one network namespace only.
    pub exclusive_netns: Option<bool>,
    /// Whether the GPU driver can hand its memory to an adapter as a dma-buf.
    pub open_gpu_driver: Option<bool>,
    /// How many CPUs have each frequency governor.
    pub governors: BTreeMap<Name, u32>,
    pub clock_source: Option<Name>,
    /// The locked-memory limit of the process that took the snapshot.
    pub memlock: Option<Memlock>,
    /// That process belongs to a Slurm job, which gets its limits from Slurm.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub slurm_job: bool,
    /// The CPUs on which that process may run, as in `0-15,32-47`.
    pub allowed_cpus: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Memlock {
    Unlimited,
    Bytes(u64),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Module {
    pub version: Option<String>,
    pub out_of_tree: Option<bool>,
}

/// libibverbs, as this process finds it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Library {
    pub load_error: Option<String>,
    pub list_error: Option<String>,
    pub path: Option<String>,
    /// The providers that libibverbs.d names. This and `installed` are filled only if a device is unlisted.
    pub configured: Vec<Name>,
    /// The providers whose files lie beside the library.
    pub installed: Vec<Name>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interface {
    pub name: Name,
    /// Whether the interface is switched on, with or without a carrier.
    pub up: Option<bool>,
    pub carrier: Option<bool>,
    pub mtu: Option<u32>,
    pub speed_gbps: Option<f64>,
    /// Whether the interface has hardware of its own, unlike a VLAN or a bond.
    #[serde(default)]
    pub physical: bool,
    /// The bond, bridge or VRF that the interface belongs to.
    pub master: Option<Name>,
    pub bond: Option<Bond>,
    /// Pairs of address and prefix length.
    #[serde(default, deserialize_with = "at_most::<FEW, _, _>")]
    pub addresses: Vec<(IpAddr, u8)>,
    /// Whether the interface answers ARP for other interfaces' addresses too.
    pub answers_any_arp: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub arp: Option<ArpSettings>,
    /// Whether what the host sends from this interface's address to its subnet leaves by this interface.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replies_by_itself: Option<bool>,
    /// The routing tables that rules or a VRF give the addresses of an RDMA port's interface.
    #[serde(default, deserialize_with = "at_most::<FEW, _, _>", skip_serializing_if = "Vec::is_empty")]
    pub tables: Vec<OwnTable>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_vrf: bool,
    /// The interface that this VLAN, macvlan or IPoIB partition is made from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<Name>,
    /// A bit for each priority that has priority flow control.
    pub pfc: Option<u8>,
    #[serde(default, skip_serializing_if = "DscpMap::is_empty")]
    pub dscp_map: DscpMap,
    /// A bit for each priority on which the adapter both signals congestion and reacts to it.
    pub ecn: Option<u8>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bond {
    pub mode: Option<Name>,
    pub hash_policy: Option<String>,
    #[serde(deserialize_with = "at_most::<16, _, _>")]
    pub members: Vec<Name>,
    /// The members that LACP keeps out of the active aggregator, or does not send through.
    #[serde(deserialize_with = "at_most::<16, _, _>", skip_serializing_if = "Vec::is_empty")]
    pub unaggregated: Vec<Name>,
    /// The members on which the switch has not answered LACP.
    #[serde(deserialize_with = "at_most::<16, _, _>", skip_serializing_if = "Vec::is_empty")]
    pub unanswered: Vec<Name>,
}

/// The values of these sysctls that hold for an interface.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArpSettings {
    pub arp_ignore: u8,
    pub arp_filter: u8,
    pub arp_announce: u8,
    pub rp_filter: u8,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub network: IpAddr,
    pub prefix_len: u8,
    pub gateway: Option<IpAddr>,
    pub metric: u32,
    pub interface: Name,
}

impl Snapshot {
    pub fn interface(&self, name: &Name) -> Option<&Interface> {
        self.interfaces.iter().find(|interface| interface.name == *name)
    }

    pub fn interface_of(&self, port: &Port) -> Option<&Interface> {
        self.interface(port.netdev.as_ref()?)
    }

    /// The traffic class that is likely to be lossless on the port's interface, or on all members of its
    /// bond.
    pub fn lossless_class(&self, port: &Port) -> Option<u8> {
        likely_class(self.lossless_dscps(port))
    }

    /// A bit for each DSCP that is known to be lossless there.
    pub fn lossless_dscps(&self, port: &Port) -> u64 {
        let Some(own) = self.interface_of(port) else { return 0 };
        let Some(bond) = &own.bond else { return own.lossless_dscps() };
        let members =
            bond.members.iter().map(|name| self.interface(name).map_or(0, Interface::lossless_dscps));
        members.reduce(|a, b| a & b).unwrap_or(0)
    }

    /// The priorities that have PFC on the port's hardware, as a bit for each. On a bond they are those that
    /// all members have.
    pub fn pfc(&self, port: &Port) -> Option<u8> {
        let parent = |upper: &&Interface| self.interface(upper.parent.as_ref()?);
        let lowest = std::iter::successors(self.interface_of(port), parent).take(8).last()?;
        let Some(bond) = &lowest.bond else { return lowest.pfc };
        bond.members.iter().map(|name| self.interface(name)?.pfc).reduce(|a, b| Some(a? & b?))?
    }

    pub fn vrf_of(&self, member: &Interface) -> Option<&Interface> {
        self.interface(member.master.as_ref()?).filter(|master| master.is_vrf)
    }

    /// The port's own interface. On InfiniBand, also those of its IPoIB partitions and the bond above it.
    pub fn interfaces_of<'a>(&'a self, port: &'a Port) -> impl Iterator<Item = &'a Interface> {
        let own = self.interface_of(port);
        self.interfaces.iter().filter(move |other| {
            let Some(own) = own else { return false };
            let is_partition = other.parent.as_ref() == Some(&own.name)
                || other.name.as_str().starts_with(&format!("{}.", own.name));
            other.name == own.name
                || !port.is_ethernet() && (is_partition || own.master.as_ref() == Some(&other.name))
        })
    }
}

impl Interface {
    /// The traffic class that is likely to be lossless on this interface.
    pub fn lossless_class(&self) -> Option<u8> {
        likely_class(self.lossless_dscps())
    }

    fn lossless_dscps(&self) -> u64 {
        self.dscp_map.lossless(self.pfc.unwrap_or(0))
    }
}

impl System {
    pub fn module(&self, name: &str) -> Option<&Module> {
        self.modules.get(&Name::new(name))
    }
}
