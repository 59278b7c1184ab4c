//! The PCIe links between an adapter and memory.

use super::tree::Node;
use crate::model::PcieLink;
use crate::name::Name;

/// The slowest link from the RDMA device up to the root, unless a hypervisor makes the figures up.
pub fn narrowest(root: &Node, device: &Name) -> Option<PcieLink> {
    let function = root.at("sys/class/infiniband").at(device.as_str()).at("device");
    // A virtual function has no link of its own.
    let function = Some(function.at("physfn")).filter(Node::exists).unwrap_or(function);
    let links: Vec<_> = function.ancestry().iter().filter_map(|hop| link(hop, "current")).collect();
    PcieLink::narrowest(&links).cloned().filter(|_| !is_virtual_machine(root))
}

/// A function's `current` or `max` link.
pub fn link(hop: &Node, which: &str) -> Option<PcieLink> {
    let lanes = hop.at(format!("{which}_link_width")).number().filter(|lanes| (1..=32).contains(lanes))?;
    let speed =
        hop.at(format!("{which}_link_speed")).number().filter(|speed| (2.5..=256.0).contains(speed))?;
    Some(PcieLink { function: Name::new(hop.name()), lanes, speed })
}

pub fn is_virtual_machine(root: &Node) -> bool {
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

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    #[test]
    fn the_narrowest_hop_counts_except_in_a_virtual_machine() {
        let tree = tempfile::tempdir().unwrap();
        let bridge = tree.path().join("sys/devices/pci0000:00/0000:00:01.0");
        let card = bridge.join("0000:01:00.0");
        let class = tree.path().join("sys/class/infiniband/mlx5_0");
        [&card, &class, &tree.path().join("proc")]
            .into_iter()
            .for_each(|path| fs::create_dir_all(path).unwrap());
        std::os::unix::fs::symlink(&card, class.join("device")).unwrap();
        for (hop, lanes) in [(&bridge, "8\n"), (&card, "16\n")] {
            fs::write(hop.join("current_link_width"), lanes).unwrap();
            fs::write(hop.join("current_link_speed"), "8.0 GT/s PCIe\n").unwrap();
        }
        let (root, device) = (Node::root(tree.path()), Name::new("mlx5_0"));
        let link = narrowest(&root, &device).unwrap();
        assert_eq!(
            (link.function.as_str(), link.lanes, link.payload_gbps().round()),
            ("0000:00:01.0", 8, 58.0)
        );

        fs::write(tree.path().join("proc/cpuinfo"), "flags\t\t: fpu hypervisor sse\n").unwrap();
        assert_eq!(narrowest(&root, &device), None);
    }
}
