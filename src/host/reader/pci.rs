//! Reads PCI functions from sysfs: adapters, GPUs, and the bridges and PCIe links above them.

use super::Depth;
use crate::host::bounded::FEW;
use crate::host::device::{Function, Hop, MELLANOX, PcieErrors};
use crate::host::gpu::{AMD, NVIDIA};
use crate::host::tree::Node;
use crate::model::PcieLink;
use crate::name::Name;

fn is_gpu(class: u32, vendor: Option<u16>) -> bool {
    matches!((class, vendor), (0x0300 | 0x0302, Some(NVIDIA)) | (0x0380 | 0x1200, Some(AMD)))
}

/// The GPUs, read only as deeply as their distances need.
pub(in crate::host) fn gpus(root: &Node) -> Vec<Function> {
    let is_one = |node: &&Node| {
        node.at("class").hex::<u32>().is_some_and(|class| is_gpu(class >> 8, node.at("vendor").hex()))
    };
    let nodes = root.at("sys/bus/pci/devices").children();
    nodes.iter().filter(is_one).filter_map(|node| function(node, Depth::Quick)).take(FEW).collect()
}

/// Whether the host has an RDMA device or an adapter, even one that verbs cannot use.
pub fn any_sign_of_rdma(root: &Node) -> bool {
    !root.at("sys/class/infiniband").children().is_empty() || !bare_adapters_and_gpus(root).0.is_empty()
}

/// The adapters that have no RDMA device, and the GPUs.
pub(in crate::host) fn bare_adapters_and_gpus(root: &Node) -> (Vec<Function>, Vec<Function>) {
    let (mut bare, mut gpus) = (Vec::new(), Vec::new());
    for node in root.at("sys/bus/pci/devices").children() {
        let Some(class) = node.at("class").hex::<u32>().map(|class| class >> 8) else { continue };
        // The base classes of network, display, serial-bus and accelerator functions.
        if !matches!(class >> 8, 0x02 | 0x03 | 0x0c | 0x12) {
            continue;
        }
        match (class, node.at("vendor").hex()) {
            (_, vendor) if is_gpu(class, vendor) && gpus.len() < FEW => {
                gpus.extend(function(&node, Depth::FullWithBridges));
            }
            (_, vendor)
                if bare.len() < FEW
                    && is_made_for_rdma(&node, class, vendor)
                    && node.at("infiniband").children().is_empty() =>
            {
                bare.extend(function(&node, Depth::Full));
            }
            _ => {}
        }
    }
    (bare, gpus)
}

pub(super) fn has_nvidia_gpu(root: &Node) -> bool {
    let is_display = |node: &Node| node.at("class").hex::<u32>().is_some_and(|class| class >> 16 == 0x03);
    root.at("sys/bus/pci/devices")
        .children()
        .iter()
        .any(|node| is_display(node) && node.at("vendor").hex() == Some(NVIDIA))
}

/// The functions by which ConnectX-8 adapters reach GPUs apart from their link to the CPU, as on a GB300.
pub(in crate::host) fn data_direct_functions(root: &Node) -> Vec<Function> {
    const DATA_DIRECT: u16 = 0x2100;
    let is_one = |node: &&Node| {
        node.at("device").hex() == Some(DATA_DIRECT) && node.at("vendor").hex() == Some(MELLANOX)
    };
    let nodes = root.at("sys/bus/pci/devices").children();
    nodes.iter().filter(is_one).filter_map(|node| function(node, Depth::Quick)).take(FEW).collect()
}

/// Every InfiniBand or fabric controller is made for RDMA, and every Mellanox network card. Other makers'
/// drivers also serve cards without RDMA, and add an auxiliary device to those that have it.
fn is_made_for_rdma(node: &Node, class: u32, vendor: Option<u16>) -> bool {
    let offers_rdma =
        |child: &Node| [".roce.", ".iwarp.", ".rdma."].iter().any(|mark| child.name().contains(mark));
    matches!(class, 0x0207 | 0x0208 | 0x0c06)
        || class >> 8 == 0x02 && (vendor == Some(MELLANOX) || node.children().iter().any(offers_rdma))
}

fn is_address(name: &str) -> bool {
    name.matches(':').count() == 2 && name.contains('.') && name.starts_with(|c: char| c.is_ascii_hexdigit())
}

/// The function that a sysfs link such as a device's `device` leads to.
pub(in crate::host) fn function(sysfs_link: &Node, depth: Depth) -> Option<Function> {
    // A subfunction lies below its PCI function. A copied tree may have a plain directory for the link.
    let above = sysfs_link.ancestry();
    let node = above.iter().take(2).find(|node| is_address(node.name())).or(above.first())?;
    let uevent = node.at("uevent").text().unwrap_or_default();
    let event = |key| uevent.lines().find_map(|line| line.strip_prefix(key));
    let parent = node.at("physfn").ancestry().into_iter().next();
    let wants_config = parent.is_none() && depth != Depth::Quick;
    let config = wants_config.then(|| node.at("config").bytes(256)).flatten().unwrap_or_default();
    // A virtual function has no link of its own.
    let card = parent.as_ref().unwrap_or(node).ancestry();
    let hop = |(level, hop): (usize, &Node)| Hop {
        address: Name::new(hop.name()),
        id: (level > 0).then(|| hop.at("vendor").hex().zip(hop.at("device").hex())).flatten(),
        link: link(hop, "current"),
        best_link: link(hop, "max"),
        errors: (depth != Depth::Quick)
            .then(|| errors(hop))
            .filter(|errors| *errors != PcieErrors::default()),
        redirects: (depth == Depth::FullWithBridges && level > 0)
            .then(|| redirects(&hop.at("config").bytes(4096)?))
            .flatten(),
    };
    let hops = card.iter().enumerate().filter(|(level, hop)| *level == 0 || is_address(hop.name())).map(hop);
    let is_representor_device = |child: &Node| child.name().contains(".rdma-rep.");
    Some(Function {
        address: Name::new(event("PCI_SLOT_NAME=").unwrap_or(node.name())),
        vendor: node.at("vendor").hex(),
        product: node.at("device").hex(),
        driver: node.at("driver").link_name().as_deref().or(event("DRIVER=")).map(Name::new),
        parent: node
            .at("physfn")
            .link_name()
            .or(parent.as_ref().map(|parent| parent.name().into()))
            .map(Name::from),
        numa_node: node.at("numa_node").number(),
        local_cpus: node.at("local_cpulist").first_line(),
        iommu: node.at("iommu_group/type").first_line().map(Name::from),
        relaxed_ordering: relaxed_ordering(&config),
        off_the_bus: config.len() >= 64 && config.iter().all(|&byte| byte == 0xff),
        fatal_errors: error_total(node, "aer_dev_fatal"),
        hops: hops.take(16).collect(),
        switchdev: depth != Depth::Quick && node.children().iter().any(is_representor_device),
        devlink: None,
    })
}

fn errors(function: &Node) -> PcieErrors {
    let [corrected, nonfatal, fatal] = ["aer_dev_correctable", "aer_dev_nonfatal", "aer_dev_fatal"]
        .map(|file| error_total(function, file).unwrap_or(0));
    PcieErrors { corrected, nonfatal, fatal }
}

fn error_total(function: &Node, file: &str) -> Option<u64> {
    aer_total(&function.at(file).text()?)
}

/// The number in the last line of one of AER's files, such as `TOTAL_ERR_FATAL 2`.
pub(in crate::host) fn aer_total(text: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix("TOTAL_ERR_")?.split_once(' ')?.1.parse().ok())
}

fn word(config: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_le_bytes(config.get(at..at + 2)?.try_into().ok()?))
}

/// Bit 4 of Device Control, in the PCI Express capability. A damaged list of capabilities may loop.
fn relaxed_ordering(config: &[u8]) -> Option<bool> {
    const FIRST: usize = 0x34;
    const EXPRESS: u8 = 0x10;
    let follow = |pointer: usize| config.get(pointer).map(|&at| usize::from(at & 0xfc)).filter(|&at| at != 0);
    let mut list = std::iter::successors(follow(FIRST), |at| follow(at + 1)).take(64);
    Some(word(config, list.find(|&at| config.get(at) == Some(&EXPRESS))? + 8)? & 1 << 4 != 0)
}

/// Whether ACS Control, in an extended capability, has request or completion redirection on.
fn redirects(config: &[u8]) -> Option<bool> {
    const FIRST: usize = 0x100;
    const ACS: u16 = 0x000d;
    word(config, FIRST)?;
    let next = |at: &usize| Some(usize::from(word(config, at + 2)? >> 4) & !3).filter(|&at| at >= FIRST);
    let acs = std::iter::successors(Some(FIRST), next).take(1024).find(|&at| word(config, at) == Some(ACS));
    acs.map_or(Some(false), |at| Some(word(config, at + 6)? & 0b1100 != 0))
}

/// `which` is `current` for the link as it runs, or `max` for its best.
fn link(hop: &Node, which: &str) -> Option<PcieLink> {
    let lanes = hop.at(format!("{which}_link_width")).number().filter(|lanes| (1..=32).contains(lanes))?;
    let speed =
        hop.at(format!("{which}_link_speed")).number().filter(|speed| (2.5..=256.0).contains(speed))?;
    Some(PcieLink { function: Name::new(hop.name()), lanes, speed })
}

pub(in crate::host) fn is_virtual_machine(root: &Node) -> bool {
    let cpuinfo = root.at("proc/cpuinfo").text().unwrap_or_default();
    let flags = cpuinfo.lines().find(|line| line.starts_with("flags"));
    // Only x86 has the flag. Elsewhere the firmware's name for the machine has to tell.
    let product = ["sys_vendor", "product_name"]
        .map(|file| root.at("sys/class/dmi/id").at(file).text().unwrap_or_default());
    flags.is_some_and(|flags| flags.split(' ').any(|flag| flag == "hypervisor"))
        || root.at("sys/hypervisor/type").text().is_some()
        || product
            .iter()
            .any(|text| ["QEMU", "KVM", "VMware", "Virtual Machine"].iter().any(|mark| text.contains(mark)))
}
