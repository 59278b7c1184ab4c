//! Everything about one host that bears on RDMA, read without root and without changing anything.

mod dcb;
mod devices;
mod drivers;
mod file;
mod model;
mod network;
mod pci;
mod system;
mod verbs;

pub use drivers::Family;
pub use model::*;

use super::gather::{PATIENCE, gather};
use super::tree::Node;
use crate::name::Name;

const VERSION: u32 = 1;

impl Snapshot {
    /// Of this machine, as this process sees it.
    pub fn take() -> Self {
        Self::read(&Node::this_machine(), true)
    }

    /// Of a recorded tree, with nothing of this machine.
    pub fn of_tree(root: &Node) -> Self {
        Self::read(root, false)
    }

    fn read(root: &Node, live: bool) -> Self {
        let recorded =
            || root.at("proc/sys/kernel/hostname").text().unwrap_or_else(|| "recorded-host".into());
        let (bare_adapters, gpus) = pci::survey(root);
        let mut snapshot = Self {
            version: VERSION,
            host: if live { super::name() } else { Name::new(&recorded()) },
            live,
            system: system::read(root, live),
            devices: devices::read(root, live, !gpus.is_empty()),
            bare_adapters,
            gpus,
            interfaces: Vec::new(),
            routes: network::routes(root),
            library: None,
            unread: Vec::new(),
        };
        // A tree may lack the links from functions to their devices.
        let unplaced = snapshot.devices.iter().any(|device| device.is_adapter() && device.function.is_none());
        snapshot.bare_adapters.retain(|bare| {
            let mut taken = snapshot.devices.iter().filter_map(|device| device.function.as_ref());
            !unplaced && !taken.any(|function| function.address == bare.address)
        });
        if live {
            verbs::add(&mut snapshot);
        }
        // A table is hundreds of files, so it is read only where verbs gave none.
        let unopened = snapshot.devices.iter_mut().filter(|device| device.verbs != Some(Verbs::Opens));
        unopened.for_each(|device| devices::add_gids(root, device));
        network::add(&mut snapshot, root);
        snapshot.finish()
    }

    fn finish(mut self) -> Self {
        let adapters = || self.devices.iter().filter(|device| device.is_adapter() && !device.management);
        let functions = || adapters().filter_map(|device| device.function.as_ref());
        let ports = || self.devices.iter().flat_map(|device| &device.ports);
        let roce = || adapters().flat_map(|device| &device.ports).filter(|port| port.is_ethernet());
        let (system, any) = (&self.system, adapters().next().is_some());
        let gaps = [
            (self.library.is_none(), "libibverbs and its providers"),
            (
                self.devices
                    .iter()
                    .any(|d| d.verbs.is_none() && d.uverbs.as_ref().is_none_or(|u| u.node.is_none())),
                "device nodes",
            ),
            (!system.all_modules_seen, "the list of kernel modules"),
            (ports().any(|port| port.state.is_none()), "port states"),
            (ports().any(|port| !port.gids_read), "GID tables"),
            (ports().any(|port| port.active_mtu.is_none()), "MTUs"),
            (any && system.virtual_machine, "PCIe links (a virtual machine makes them up)"),
            (
                !system.virtual_machine
                    && adapters().any(|d| d.function.as_ref().and_then(Function::narrowest).is_none()),
                "PCIe links",
            ),
            (
                functions().any(|function| function.parent.is_none() && function.relaxed_ordering.is_none()),
                "PCI configuration space (only root may)",
            ),
            (roce().next().is_some() && self.interfaces.iter().all(|i| i.pfc.is_none()), "PFC settings"),
            (roce().next().is_some() && self.interfaces.iter().all(|i| i.ecn.is_none()), "ECN settings"),
            (system.memlock.is_none(), "the locked-memory limit"),
            (any && system.governors.is_empty(), "CPU governors"),
        ];
        self.unread.extend(gaps.into_iter().filter(|(unread, _)| *unread).map(|(_, what)| what.to_owned()));
        self
    }
}

/// A short attribute's first line.
fn label(node: &Node) -> Option<String> {
    Some(node.text()?.lines().next()?.chars().take(200).collect())
}
