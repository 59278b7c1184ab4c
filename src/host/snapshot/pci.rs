//! PCI functions: adapters, GPUs, and the bridges above them.

use super::{FEW, Function, Hop, label};
use crate::host::pcie;
use crate::host::tree::Node;
use crate::name::Name;

const MELLANOX: u16 = 0x15b3;
const NVIDIA: u16 = 0x10de;
const AMD: u16 = 0x1002;

/// The adapters that have no RDMA device, and the GPUs.
pub(super) fn survey(root: &Node) -> (Vec<Function>, Vec<Function>) {
    let (mut bare, mut gpus) = (Vec::new(), Vec::new());
    for node in root.at("sys/bus/pci/devices").children() {
        let Some(class) = node.at("class").hex::<u32>().map(|class| class >> 8) else { continue };
        if !matches!(class >> 8, 0x02 | 0x03 | 0x0c | 0x12) {
            continue;
        }
        match (class, node.at("vendor").hex()) {
            (0x0300 | 0x0302, Some(NVIDIA)) | (0x0380 | 0x1200, Some(AMD)) if gpus.len() < FEW => {
                gpus.extend(function(&node, true));
            }
            (_, vendor)
                if bare.len() < FEW
                    && is_made_for_rdma(&node, class, vendor)
                    && node.at("infiniband").children().is_empty() =>
            {
                bare.extend(function(&node, false));
            }
            _ => {}
        }
    }
    (bare, gpus)
}

/// Other makers' drivers also serve cards that have no RDMA, but offer an auxiliary device on those that do.
fn is_made_for_rdma(node: &Node, class: u32, vendor: Option<u16>) -> bool {
    let offers_rdma =
        |child: &Node| [".roce.", ".iwarp.", ".rdma."].iter().any(|mark| child.name().contains(mark));
    matches!(class, 0x0207 | 0x0208 | 0x0c06)
        || class >> 8 == 0x02 && (vendor == Some(MELLANOX) || node.children().iter().any(offers_rdma))
}

fn is_address(name: &str) -> bool {
    name.matches(':').count() == 2 && name.contains('.') && name.starts_with(|c: char| c.is_ascii_hexdigit())
}

pub(super) fn function(link: &Node, bridges: bool) -> Option<Function> {
    // A subfunction lies below its PCI function. A copied tree may hold a plain directory in place of the
    // link.
    let above = link.ancestry();
    let node = above.iter().take(2).find(|node| is_address(node.name())).or(above.first())?;
    let uevent = node.at("uevent").text().unwrap_or_default();
    let event = |key| uevent.lines().find_map(|line| line.strip_prefix(key));
    let parent = node.at("physfn").ancestry().into_iter().next();
    let config = if parent.is_none() { node.at("config").bytes(256).unwrap_or_default() } else { Vec::new() };
    // A virtual function has no link of its own.
    let card = parent.as_ref().unwrap_or(node).ancestry();
    let hops = card.iter().enumerate().filter(|(depth, hop)| *depth == 0 || is_address(hop.name())).map(
        |(depth, hop)| Hop {
            address: Name::new(hop.name()),
            link: pcie::link(hop, "current"),
            best_link: pcie::link(hop, "max"),
            redirects: (bridges && depth > 0).then(|| redirects(&hop.at("config").bytes(4096)?)).flatten(),
        },
    );
    let fatal = node.at("aer_dev_fatal").text();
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
        local_cpus: label(&node.at("local_cpulist")),
        iommu: label(&node.at("iommu_group/type")).map(Name::from),
        relaxed_ordering: relaxed_ordering(&config),
        off_the_bus: config.len() >= 64 && config.iter().all(|&byte| byte == 0xff),
        fatal_errors: fatal.and_then(|text| {
            text.lines().find_map(|line| line.strip_prefix("TOTAL_ERR_FATAL ")?.parse().ok())
        }),
        hops: hops.take(16).collect(),
    })
}

fn word(config: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_le_bytes(config.get(at..at + 2)?.try_into().ok()?))
}

/// Bit 4 of Device Control, in the PCI Express capability. The list of capabilities may be a loop.
fn relaxed_ordering(config: &[u8]) -> Option<bool> {
    const FIRST: usize = 0x34;
    const EXPRESS: u8 = 0x10;
    let follow = |pointer: usize| config.get(pointer).map(|&at| usize::from(at & 0xfc)).filter(|&at| at != 0);
    let mut list = std::iter::successors(follow(FIRST), |at| follow(at + 1)).take(64);
    Some(word(config, list.find(|&at| config.get(at) == Some(&EXPRESS))? + 8)? & 1 << 4 != 0)
}

/// Request or completion redirection in ACS Control, which is in an extended capability.
fn redirects(config: &[u8]) -> Option<bool> {
    const FIRST: usize = 0x100;
    const ACS: u16 = 0x000d;
    word(config, FIRST)?;
    let next = |at: &usize| Some(usize::from(word(config, at + 2)? >> 4) & !3).filter(|&at| at >= FIRST);
    let acs = std::iter::successors(Some(FIRST), next).take(1024).find(|&at| word(config, at) == Some(ACS));
    acs.map_or(Some(false), |at| Some(word(config, at + 6)? & 0b1100 != 0))
}
