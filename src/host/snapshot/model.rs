//! What a snapshot holds. This is a saved format: add fields with defaults, but never rename, remove
//! or retype one. `None` means unknown, never absent.
//!
//! A snapshot may come from a peer or a file, so its lists are cut to a length that keeps the rules
//! quick. A `String` may be quoted as evidence, but only `Name`s and numbers may go into a fix.

use crate::host::inventory::{DeviceKind, GidSlot};
use crate::model::PcieLink;
use crate::name::Name;
use rdmakit_verbs::{LinkLayer, Mtu, PortState};
use serde::de::{IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use std::collections::BTreeMap;
use std::net::IpAddr;

pub const MOST_DEVICES: usize = 512;
pub const MOST_INTERFACES: usize = 1024;
pub const FEW: usize = 64;

fn at_most<'de, const N: usize, D: Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<Vec<T>, D::Error> {
    struct First<const N: usize, T>(Vec<T>);

    impl<'de, const N: usize, T: Deserialize<'de>> Visitor<'de> for First<N, T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a list")
        }

        // The rest is never built: three bytes of text can stand for hundreds.
        fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Vec<T>, A::Error> {
            while self.0.len() < N {
                let Some(item) = list.next_element()? else { return Ok(self.0) };
                self.0.push(item);
            }
            while list.next_element::<IgnoredAny>()?.is_some() {}
            Ok(self.0)
        }
    }
    from.deserialize_seq(First::<N, T>(Vec::new()))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// Rises only if an older release would misread the rest.
    #[serde(rename = "rdmakit_snapshot")]
    pub version: u32,
    pub host: Name,
    /// Whether it was taken of a running machine, where what is not there is absent. A tree may be partial.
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
    #[serde(default, deserialize_with = "at_most::<MOST_INTERFACES, _, _>")]
    pub interfaces: Vec<Interface>,
    /// The main table.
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
    /// Those that bear on RDMA.
    pub modules: BTreeMap<Name, Module>,
    /// Whether one that is not in `modules` is known not to be loaded.
    pub all_modules_seen: bool,
    /// The kernels under /lib/modules for which a vendor stack has been built.
    #[serde(deserialize_with = "at_most::<FEW, _, _>")]
    pub vendor_stack_kernels: Vec<Name>,
    /// Whether the kernel offers verbs to programs.
    pub uverbs: Option<bool>,
    /// Whether it offers the connection manager.
    pub rdma_cm: Option<bool>,
    /// Whether each RDMA device shows in one network namespace only.
    pub exclusive_netns: Option<bool>,
    /// Whether the GPU driver can hand its memory to an adapter as a dma-buf.
    pub open_gpu_driver: Option<bool>,
    pub governors: BTreeMap<Name, u32>,
    pub clock_source: Option<Name>,
    /// The locked-memory limit of the process that took the snapshot.
    pub memlock: Option<Memlock>,
    /// The CPUs on which that process may run, in the kernel's form.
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
    /// The providers that its configuration names. Both lists are filled only if it leaves a device out.
    pub configured: Vec<Name>,
    /// The providers whose files lie beside it.
    pub installed: Vec<Name>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub name: Name,
    pub kind: DeviceKind,
    /// A stand-in for libibverbs offers devices that the kernel does not have.
    #[serde(default)]
    pub in_sysfs: bool,
    /// Reading it did not end in time.
    #[serde(default)]
    pub silent: bool,
    /// It manages a fabric or a switch, and carries no data.
    #[serde(default)]
    pub management: bool,
    #[serde(default)]
    pub iwarp: bool,
    pub model: Option<String>,
    pub board: Option<String>,
    pub firmware: Option<String>,
    pub node_guid: Option<u64>,
    /// Equal on all the functions of one card.
    pub card_guid: Option<u64>,
    pub function: Option<Function>,
    pub uverbs: Option<Uverbs>,
    pub verbs: Option<Verbs>,
    /// A limit of the process's cgroup that has been reached.
    pub exhausted: Option<Quota>,
    #[serde(default, deserialize_with = "at_most::<8, _, _>")]
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Uverbs {
    pub name: Name,
    pub abi: Option<u32>,
    pub node: Option<NodeAccess>,
}

/// What came of opening a file in /dev/infiniband.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NodeAccess {
    Opens,
    Missing,
    Refused { errno: i32, mode: u32, owner: u32 },
}

/// What libibverbs makes of a device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verbs {
    Opens,
    Unlisted,
    Fails { error: String, errno: Option<i32> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quota {
    pub cgroup: String,
    pub resource: Name,
    pub limit: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Port {
    pub number: u8,
    pub state: Option<PortState>,
    /// As InfiniBand numbers it.
    pub physical_state: Option<u8>,
    pub link_layer: Option<LinkLayer>,
    /// As it is advertised: 40 for QDR.
    pub rate_gbps: Option<f64>,
    /// After line coding: 32 for QDR.
    pub data_gbps: Option<f64>,
    /// Such as `4X EDR`.
    pub lanes: Option<String>,
    pub active_mtu: Option<Mtu>,
    pub max_mtu: Option<Mtu>,
    pub lid: Option<u16>,
    pub sm_lid: Option<u16>,
    pub netdev: Option<Name>,
    /// Whether `gids` is the whole table.
    pub gids_read: bool,
    #[serde(deserialize_with = "at_most::<256, _, _>")]
    pub gids: Vec<GidSlot>,
    /// The link's error counters since they were last reset, without those at 0.
    pub errors: BTreeMap<Name, u64>,
}

/// A PCI function.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Function {
    pub address: Name,
    pub vendor: Option<u16>,
    pub product: Option<u16>,
    pub driver: Option<Name>,
    /// The physical function, if this is a virtual one.
    pub parent: Option<Name>,
    pub numa_node: Option<u16>,
    pub local_cpus: Option<String>,
    pub iommu: Option<Name>,
    pub relaxed_ordering: Option<bool>,
    /// Its configuration space reads as all ones.
    #[serde(default)]
    pub off_the_bus: bool,
    pub fatal_errors: Option<u64>,
    /// From the card up to the root port.
    #[serde(default, deserialize_with = "at_most::<16, _, _>")]
    pub hops: Vec<Hop>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hop {
    pub address: Name,
    pub link: Option<PcieLink>,
    pub best_link: Option<PcieLink>,
    /// Whether ACS sends traffic between its peers up to the root complex.
    pub redirects: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interface {
    pub name: Name,
    /// Whether it has been switched on, with or without a carrier.
    pub up: Option<bool>,
    pub carrier: Option<bool>,
    pub mtu: Option<u32>,
    pub speed_gbps: Option<f64>,
    /// Whether a device of its own is behind it.
    #[serde(default)]
    pub physical: bool,
    /// The bond, bridge or VRF that it is in.
    pub master: Option<Name>,
    pub bond: Option<Bond>,
    /// With the lengths of their prefixes.
    #[serde(default, deserialize_with = "at_most::<FEW, _, _>")]
    pub addresses: Vec<(IpAddr, u8)>,
    /// Whether it answers ARP for the addresses of other interfaces too.
    pub answers_any_arp: Option<bool>,
    /// A bit for each priority that has priority flow control.
    pub pfc: Option<u8>,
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
}

impl System {
    pub fn module(&self, name: &str) -> Option<&Module> {
        self.modules.get(&Name::new(name))
    }
}

impl Device {
    pub fn named(name: Name, kind: DeviceKind) -> Self {
        Self {
            name,
            kind,
            in_sysfs: false,
            silent: false,
            management: false,
            iwarp: false,
            model: None,
            board: None,
            firmware: None,
            node_guid: None,
            card_guid: None,
            function: None,
            uverbs: None,
            verbs: None,
            exhausted: None,
            ports: Vec::new(),
        }
    }

    pub fn is_adapter(&self) -> bool {
        self.kind == DeviceKind::Adapter
    }
}

impl Port {
    pub fn is_ethernet(&self) -> bool {
        self.link_layer == Some(LinkLayer::Ethernet)
    }

    pub fn physical_state_name(&self) -> Option<&'static str> {
        let names = ["sleep", "polling", "disabled", "training", "link up", "error recovery", "test"];
        names.get(usize::from(self.physical_state?).checked_sub(1)?).copied()
    }
}

impl Function {
    pub fn narrowest(&self) -> Option<&PcieLink> {
        PcieLink::narrowest(self.hops.iter().filter_map(|hop| hop.link.as_ref()))
    }
}
