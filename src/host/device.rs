//! An RDMA device, and the PCI function behind it. These types are saved in snapshots, so add fields with
//! defaults, and never rename, remove or retype one. `None` means unknown, never absent.

use super::bounded::{MOST_PORTS, at_most};
use super::{Devlink, Port};
use crate::model::{PcieCause, PcieLink};
use crate::name::Name;
use serde::{Deserialize, Serialize};

pub(super) const MELLANOX: u16 = 0x15b3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DeviceKind {
    Adapter,
    /// One of the kernel's software devices, rxe or siw.
    Kernel,
    /// rdmakit's built-in software device.
    Soft,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub name: Name,
    pub kind: DeviceKind,
    /// False for a device that only a replacement for libibverbs offers, such as the test adapter.
    #[serde(default)]
    pub in_sysfs: bool,
    /// The driver did not answer a query within the time limit.
    #[serde(default, rename = "silent")]
    pub timed_out: bool,
    /// The device manages a fabric or a switch, and carries no data.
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
    pub verbs: Option<VerbsAccess>,
    /// A limit on this device that the process's cgroup has reached.
    pub exhausted: Option<Quota>,
    #[serde(default, deserialize_with = "at_most::<MOST_PORTS, _, _>")]
    pub ports: Vec<Port>,
}

impl Device {
    pub fn named(name: Name, kind: DeviceKind) -> Self {
        Self {
            name,
            kind,
            in_sysfs: false,
            timed_out: false,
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

    /// The slowest PCIe link between the card and the CPU. A virtual machine's figures are made up.
    pub fn pcie_link(&self, virtual_machine: bool) -> Option<&PcieLink> {
        self.function.as_ref()?.narrowest_link().filter(|_| !virtual_machine)
    }
}

/// A device's entry in /sys/class/infiniband_verbs, through which programs open it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Uverbs {
    pub name: Name,
    pub abi: Option<u32>,
    pub node: Option<NodeAccess>,
}

/// The result of opening a file in /dev/infiniband.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NodeAccess {
    Opens,
    Missing,
    Refused { errno: i32, mode: u32, owner: u32 },
}

/// Whether libibverbs lists and opens a device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum VerbsAccess {
    Opens,
    Unlisted,
    Fails { error: String, errno: Option<i32> },
}

/// One limit in a cgroup's rdma.max.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quota {
    pub cgroup: String,
    pub resource: Name,
    pub limit: u64,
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
    /// The configuration space reads as all ones, as when a card has stopped answering.
    #[serde(default)]
    pub off_the_bus: bool,
    pub fatal_errors: Option<u64>,
    /// The card, and each bridge above it up to the root port.
    #[serde(default, deserialize_with = "at_most::<16, _, _>")]
    pub hops: Vec<Hop>,
    /// The adapter's embedded switch is in switchdev mode.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub switchdev: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub devlink: Option<Devlink>,
}

impl Function {
    /// A guest sees no physical function, so there only the product id tells.
    pub fn is_virtual(&self) -> bool {
        const CONNECTX_VFS: [u16; 8] = [0x1004, 0x1012, 0x1014, 0x1016, 0x1018, 0x101a, 0x101c, 0x101e];
        self.parent.is_some()
            || self.vendor == Some(MELLANOX) && self.product.is_some_and(|id| CONNECTX_VFS.contains(&id))
    }

    /// Why the narrowest link is no faster.
    pub fn pcie_cause(&self) -> PcieCause {
        let Some(link) = self.narrowest_link() else { return PcieCause::Unknown };
        // A switch is two hops, so from the card upwards each pair of hops is the two ends of one link.
        let ends = self.hops.chunks(2).find(|ends| ends.iter().any(|end| end.address == link.function));
        let best = |end: usize| ends?.get(end)?.best_link.as_ref();
        PcieCause::of(link, best(0), best(1))
    }
    pub fn narrowest_link(&self) -> Option<&PcieLink> {
        let links = self.hops.iter().filter_map(|hop| hop.link.as_ref());
        links.min_by(|a, b| a.payload_gbps().total_cmp(&b.payload_gbps()))
    }
}

/// A card or bridge on the way to the CPU, with its PCIe link as it runs and at its best.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hop {
    pub address: Name,
    /// A bridge's vendor and product.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<(u16, u16)>,
    pub link: Option<PcieLink>,
    pub best_link: Option<PcieLink>,
    /// Whether ACS sends traffic between the devices below this bridge up to the root complex.
    pub redirects: Option<bool>,
    /// Set if the hop has counted any error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub errors: Option<PcieErrors>,
}

/// What PCIe's Advanced Error Reporting (AER) has counted on one function since boot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PcieErrors {
    pub corrected: u64,
    pub nonfatal: u64,
    pub fatal: u64,
}
