//! Where GPUs and adapters lie on the PCI tree, from sysfs alone. Nothing here touches a GPU.

use super::Function;
use super::reader::{self, Depth};
use super::tree::Node;
use crate::model::gpu::{BusId, Distance, Placement};
use crate::model::{PcieCause, PcieLink};
use crate::name::Name;

pub(super) const NVIDIA: u16 = 0x10de;
pub(super) const AMD: u16 = 0x1002;
/// Broadcom's switches that show as two levels, and forward as one.
const TWO_LEVEL_SWITCHES: [(u16, u16); 2] = [(0x1000, 0xc010), (0x1000, 0xc030)];
/// The root port of the GB10 in a DGX Spark.
const GB10_ROOT_PORT: (u16, u16) = (NVIDIA, 0x22ce);
/// The GB10's GPU, and AMD's MI300A.
const UNIFIED_GPUS: [(u16, u16); 2] = [(NVIDIA, 0x2e12), (AMD, 0x74a0)];

impl Function {
    fn root_port_id(&self) -> Option<(u16, u16)> {
        self.hops.last()?.id
    }

    /// Whether this GPU has no memory but the host's.
    pub fn has_unified_memory(&self) -> bool {
        self.vendor.zip(self.product).is_some_and(|id| UNIFIED_GPUS.contains(&id))
            || self.root_port_id() == Some(GB10_ROOT_PORT)
    }

    /// Whether this GPU reaches the CPU by a link other than PCIe, as it does on each of NVIDIA's own CPUs.
    pub fn is_coherent(&self) -> bool {
        self.has_unified_memory() || self.root_port_id().is_some_and(|(vendor, _)| vendor == NVIDIA)
    }

    /// How many hops lie below the first bridge that this function shares with `other`.
    pub fn hops_to_shared_bridge(&self, other: &Self) -> Option<usize> {
        self.hops.iter().position(|hop| other.hops.iter().any(|theirs| theirs.address == hop.address))
    }

    /// How far this GPU is from `adapter`, unless the tree is too flat to tell.
    pub fn distance_to(&self, adapter: &Self) -> Option<Distance> {
        if let (Some(ours), Some(theirs)) =
            (self.hops_to_shared_bridge(adapter), adapter.hops_to_shared_bridge(self))
        {
            // A switch is two hops: the port above the device, and the bridge that all its ports share.
            let mut bridges = self.hops[1..=ours].iter().chain(&adapter.hops[1..=theirs]);
            let is_one_switch = ours.max(theirs) <= 2
                || bridges.all(|hop| hop.id.is_some_and(|id| TWO_LEVEL_SWITCHES.contains(&id)));
            return Some(if is_one_switch { Distance::Pix } else { Distance::Pxb });
        }
        if self.numa_node.zip(adapter.numa_node).is_some_and(|(ours, theirs)| ours != theirs) {
            return Some(Distance::Sys);
        }
        let is_placed = self.hops.len() > 1 && adapter.hops.len() > 1;
        if self.is_coherent() { Some(Distance::P2c) } else { is_placed.then_some(Distance::Phb) }
    }

    /// This function with only the hops that its traffic to `other` passes.
    fn towards(&self, other: &Self) -> Self {
        let mut part = self.clone();
        part.hops.truncate(self.hops_to_shared_bridge(other).unwrap_or(usize::MAX));
        part
    }

    fn narrowest_link_and_cause(&self) -> Option<(PcieLink, PcieCause)> {
        Some((self.narrowest_link()?.clone(), self.pcie_cause()))
    }

    /// The best that both ends of the narrowest link can do.
    fn best_of_narrowest_link(&self) -> Option<PcieLink> {
        let link = self.narrowest_link()?;
        let ends = self.hops.chunks(2).find(|ends| ends.iter().any(|end| end.address == link.function))?;
        let (card, slot) = (ends[0].best_link.as_ref()?, ends.get(1)?.best_link.as_ref()?);
        Some(PcieLink {
            lanes: card.lanes.min(slot.lanes),
            speed: card.speed.min(slot.speed),
            ..link.clone()
        })
    }
}

/// A key that sorts nearer pairs first. An unknown distance is within one NUMA node.
fn nearness(gpu: &Function, adapter: &Function) -> (Distance, Option<usize>) {
    (gpu.distance_to(adapter).unwrap_or(Distance::Phb), gpu.hops_to_shared_bridge(adapter))
}

fn pci_entry(root: &Node, address: BusId) -> Node {
    root.at("sys/bus/pci/devices").at(address.to_string())
}

/// The size of the largest of a function's six address windows.
pub fn bar_bytes(root: &Node, gpu: BusId) -> Option<u64> {
    let size = |line: &str| {
        let mut numbers = line.split(' ').map(|word| u64::from_str_radix(word.trim_start_matches("0x"), 16));
        let (start, end) = (numbers.next()?.ok()?, numbers.next()?.ok()?);
        end.checked_sub(start).filter(|&last| last > 0)?.checked_add(1)
    };
    pci_entry(root, gpu).at("resource").text()?.lines().take(6).filter_map(size).max()
}

/// Whether the kernel has a module that lets `ibv_reg_mr` take NVIDIA's GPU memory.
pub fn has_peer_memory_module(root: &Node) -> bool {
    ["nvidia_peermem", "nv_peer_mem"].iter().any(|name| root.at("sys/module").at(name).exists())
}

/// One adapter, as the end of traffic from GPUs.
pub struct AdapterSite {
    root: Node,
    device: Name,
    /// The PCI function that reaches the GPUs: the adapter's own, or its Data Direct function.
    entry: Node,
    is_data_direct: bool,
}

impl AdapterSite {
    pub fn new(root: Node, device: &Name) -> Self {
        let entry = root.at("sys/class/infiniband").at(device.as_str()).at("device");
        Self { root, device: device.clone(), entry, is_data_direct: false }
    }

    pub fn data_direct(root: Node, device: &Name, function: BusId) -> Self {
        Self { entry: pci_entry(&root, function), root, device: device.clone(), is_data_direct: true }
    }

    fn gpu(&self, address: BusId, depth: Depth) -> Option<Function> {
        reader::function(&pci_entry(&self.root, address), depth)
    }

    fn active_adapters(&self) -> Vec<(Name, Function)> {
        const ACTIVE: u8 = 4;
        let is_active = |entry: &&Node| {
            entry.at("ports").children().iter().any(|port| port.at("state").number() == Some(ACTIVE))
        };
        let function = |entry: &Node| {
            Some((Name::new(entry.name()), reader::function(&entry.at("device"), Depth::Quick)?))
        };
        self.root
            .at("sys/class/infiniband")
            .directories()
            .iter()
            .filter(is_active)
            .filter_map(function)
            .collect()
    }

    /// The index of the nearest of `gpus`, unless sysfs lacks the adapter or all of them. Adapters that have
    /// the same nearest GPUs take them in turn, so that rails do not share one.
    pub fn nearest(&self, gpus: &[Option<BusId>]) -> Option<usize> {
        let read =
            |(index, id): (usize, &Option<BusId>)| Some(((*id)?, index, self.gpu((*id)?, Depth::Quick)?));
        let mut known: Vec<_> = gpus.iter().enumerate().filter_map(read).collect();
        known.sort_by_key(|&(id, ..)| id);
        let nearest_to = |adapter: &Function| -> Vec<usize> {
            let best = known.iter().map(|(.., gpu)| nearness(gpu, adapter)).min();
            let tied = known.iter().filter(|(.., gpu)| Some(nearness(gpu, adapter)) == best);
            tied.map(|&(_, index, _)| index).collect()
        };
        let tied = nearest_to(&reader::function(&self.entry, Depth::Quick)?);
        let mut rivals = self.active_adapters();
        rivals.retain(|(_, adapter)| nearest_to(adapter) == tied);
        rivals.sort_by(|a, b| a.1.address.cmp(&b.1.address));
        let turn = rivals.iter().position(|(name, _)| *name == self.device).unwrap_or(0);
        tied.get(turn.checked_rem(tied.len())?).copied()
    }

    pub fn placement(&self, address: Option<BusId>) -> Placement {
        let root = &self.root;
        let host = Placement {
            virtual_machine: reader::is_virtual_machine(root),
            data_direct_host: self.is_data_direct || !reader::data_direct_functions(root).is_empty(),
            bar_bytes: address.and_then(|address| bar_bytes(root, address)),
            ..Placement::default()
        };
        let gpu = address.and_then(|address| self.gpu(address, Depth::FullWithBridges));
        let host = Placement { coherent: gpu.as_ref().is_some_and(Function::is_coherent), ..host };
        let (Some(address), Some(gpu), Some(adapter)) =
            (address, gpu, reader::function(&self.entry, Depth::FullWithBridges))
        else {
            return host;
        };
        let (distance, shares_switch) =
            (gpu.distance_to(&adapter), gpu.hops_to_shared_bridge(&adapter).is_some());
        let (gpu_side, adapter_side) = (gpu.towards(&adapter), adapter.towards(&gpu));
        let bridges = || {
            [&gpu_side, &adapter_side]
                .into_iter()
                .filter(|_| shares_switch)
                .flat_map(|side| side.hops.iter().skip(1))
        };
        // A virtual machine's links are made up, and a coherent GPU's PCIe link serves only its own switch.
        let gpu_link_counts = !host.virtual_machine && (shares_switch || !host.coherent);
        let group = |entry: &Node| entry.at("iommu_group").link_name()?.parse().ok();
        let is_nearer = |key: (Distance, _)| distance.is_some_and(|ours| ours.is_far() && key.0 < ours);
        let other_adapters = self.active_adapters().into_iter();
        let other_adapters = other_adapters.map(|(name, other)| (nearness(&gpu, &other), name));
        let other_gpus = distance.filter(|distance| distance.is_far()).map(|_| reader::gpus(root));
        let other_gpus = other_gpus.iter().flatten().map(|other| (nearness(other, &adapter), &other.address));
        Placement {
            distance,
            nearer_adapter: other_adapters.min().filter(|(key, _)| is_nearer(*key)).map(|(_, name)| name),
            nearer_gpu: (other_gpus.min().filter(|(key, _)| is_nearer(*key)))
                .and_then(|(_, address)| BusId::parse(address.as_str())),
            adapter_link: adapter_side
                .narrowest_link_and_cause()
                .filter(|_| shares_switch && !host.virtual_machine),
            gpu_link: gpu_side.narrowest_link_and_cause().filter(|_| gpu_link_counts),
            best_gpu_link: gpu_side.best_of_narrowest_link().filter(|_| gpu_link_counts),
            redirecting: bridges()
                .filter(|hop| hop.redirects == Some(true))
                .map(|hop| hop.address.clone())
                .collect(),
            acs_unread: bridges().any(|hop| hop.redirects.is_none()),
            // A coherent GPU's host is built to work with its IOMMU on.
            iommu_translates: !host.coherent
                && adapter.iommu.as_ref().is_some_and(|mode| mode.as_str().starts_with("DMA")),
            iommu_groups: group(&pci_entry(root, address)).zip(group(&self.entry)).map(Into::into),
            ..host
        }
    }
}
