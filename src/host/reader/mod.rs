//! The one reader of a host's RDMA devices and ports. It reads sysfs first, and then lets verbs overrule
//! that, since programs see what verbs see.

mod nvswitch;
mod pci;
mod rate;
mod sysfs;
mod verbs;

pub use pci::any_sign_of_rdma;
pub(super) use pci::{
    aer_total, bare_adapters_and_gpus, data_direct_functions, function, gpus, is_virtual_machine,
};
pub(super) use sysfs::port_state;
pub(super) use verbs::{ListError, add_opened};

use super::tree::Node;
use super::{Device, DeviceKind, VerbsAccess};
use crate::name::Name;
use rdmakit_verbs::{Context, PortState};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Depth {
    /// Enough to choose a path.
    Quick,
    /// Also what only an audit needs: error counters, device nodes, cgroup limits, PCI configuration space,
    /// and the GIDs of devices that do not open.
    Full,
    /// Also the configuration space of PCI bridges, which is slow to read and matters only to GPUs.
    FullWithBridges,
}

/// The devices under `root`, and why libibverbs listed none. It is asked only about this machine.
pub(super) fn read(root: &Node, depth: Depth) -> (Vec<Device>, Option<ListError>) {
    let mut devices = sysfs::devices(root, depth);
    let list_error = root.is_this_machine().then(|| verbs::add(&mut devices).err()).flatten();
    if depth != Depth::Quick {
        // A GID table is hundreds of files, so sysfs is read only where verbs gave none.
        let unopened = devices.iter_mut().filter(|device| device.verbs != Some(VerbsAccess::Opens));
        unopened.for_each(|device| sysfs::add_gids(root, device));
        rate::correct_unopened(root, &mut devices);
    }
    (devices, list_error)
}

/// The device at `entry` of /sys/class/infiniband, from sysfs alone and with no time limit. A GID table is
/// hundreds of files, so it is read only to learn whether a port that is not active has an address.
pub(super) fn unopened(root: &Node, entry: &Node) -> Device {
    let mut device = sysfs::device(root, entry, Depth::Quick);
    if device.ports.iter().any(|port| port.state != Some(PortState::Active)) {
        sysfs::add_gids(root, &mut device);
    }
    for port in &mut device.ports {
        let of_gids = entry.at(format!("ports/{}/gid_attrs/ndevs", port.number));
        let of_gids = (0..8).filter(|_| port.is_ethernet()).find_map(|n| of_gids.at(n.to_string()).text());
        port.netdev = of_gids.map(Name::from).or(port.netdev.take());
        rate::correct(root, &device.name, port);
    }
    device
}

pub fn kind_of(context: &Context) -> DeviceKind {
    if context.soft_endpoint().is_some() {
        return DeviceKind::Soft;
    }
    let entry = Node::this_machine().at("sys/class/infiniband").at(context.name());
    kernel_device_kind(&entry, Some(context.attr().vendor_id))
}

/// Whether this is a device that a multi-plane adapter has for subnet management alone.
fn is_smi_device(name: &str) -> bool {
    name.starts_with("smi")
}

/// Tells rxe and siw from adapters. No one sign is enough: older kernels give rxe no vendor id, only verbs
/// report that id, and an administrator can change the description.
fn kernel_device_kind(sysfs_entry: &Node, vendor_id: Option<u32>) -> DeviceKind {
    const RXE_VENDOR: u32 = 0xff_ffff;
    const SIW_VENDOR: u32 = 0x62_6d74;
    let description = sysfs_entry.at("node_desc").first_line().unwrap_or_default();
    let software = matches!(vendor_id, Some(RXE_VENDOR | SIW_VENDOR))
        || sysfs_entry.at("parent").exists()
        || description == "rxe"
        || description.starts_with("Software iWARP");
    if software { DeviceKind::Kernel } else { DeviceKind::Adapter }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    #[test]
    fn any_makers_adapter_without_its_rdma_module_is_a_sign_of_rdma() {
        let tree = tempfile::tempdir().unwrap();
        let (root, card) = (Node::root(tree.path()), tree.path().join("sys/bus/pci/devices/0000:01:00.0"));
        fs::create_dir_all(&card).unwrap();
        fs::write(card.join("class"), "0x020000\n").unwrap();
        fs::write(card.join("vendor"), "0x14e4\n").unwrap();
        assert!(!any_sign_of_rdma(&root));
        fs::create_dir(card.join("bnxt_en.rdma.0")).unwrap();
        assert!(any_sign_of_rdma(&root));
    }

    #[test]
    fn both_depths_agree_on_the_pcie_link_the_rate_and_a_management_device() {
        let tree = tempfile::tempdir().unwrap();
        let bridge = tree.path().join("sys/devices/pci0000:00/0000:00:01.0");
        let card = bridge.join("0000:01:00.0");
        let entry = tree.path().join("sys/class/infiniband/smi0");
        let port = entry.join("ports/1");
        [&card, &port, &tree.path().join("proc")].iter().for_each(|path| fs::create_dir_all(path).unwrap());
        std::os::unix::fs::symlink(&card, entry.join("device")).unwrap();
        for (hop, lanes) in [(&bridge, "8\n"), (&card, "16\n")] {
            fs::write(hop.join("current_link_width"), lanes).unwrap();
            fs::write(hop.join("current_link_speed"), "8.0 GT/s PCIe\n").unwrap();
        }
        fs::write(port.join("link_layer"), "InfiniBand\n").unwrap();
        fs::write(port.join("rate"), "40 Gb/sec (4X QDR)\n").unwrap();
        let root = Node::root(tree.path());
        for depth in [Depth::Quick, Depth::Full] {
            let device = read(&root, depth).0.remove(0);
            let link = device.pcie_link(is_virtual_machine(&root)).unwrap();
            assert_eq!((link.function.as_str(), link.payload_gbps().round()), ("0000:00:01.0", 58.0));
            assert_eq!((device.ports[0].rate_gbps, device.ports[0].data_gbps), (Some(40.0), Some(32.0)));
            assert!(device.management);
        }
        fs::write(tree.path().join("proc/cpuinfo"), "flags\t\t: fpu hypervisor sse\n").unwrap();
        assert_eq!(read(&root, Depth::Quick).0[0].pcie_link(is_virtual_machine(&root)), None);
    }
}
