//! Takes a snapshot: everything about one host that bears on RDMA, read without root and without changing
//! anything. `doctor` audits and saves it, and `serve` sends it to a client that has a fault to explain.

mod file;
mod library;
mod model;
mod network;
mod policy;
mod system;

pub use model::*;
pub use network::ROCE_HEADERS;

use super::netlink::devlink;
use super::reader::{self, Depth};
use super::timeout::run_all;
use super::tree::Node;

const VERSION: u32 = 1;
/// devlink answers at once unless the driver is reloading or stuck.
const DEVLINK_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(2);

impl Snapshot {
    /// A snapshot of this machine, as this process sees it.
    pub fn take() -> Self {
        Self::of_tree(&Node::this_machine())
    }

    /// A snapshot of the host under `root`. Nothing of this machine gets into that of a recorded tree.
    pub fn of_tree(root: &Node) -> Self {
        let live = root.is_this_machine();
        let (mut bare_adapters, gpus) = reader::bare_adapters_and_gpus(root);
        let (devices, list_error) =
            reader::read(root, if gpus.is_empty() { Depth::Full } else { Depth::FullWithBridges });
        // A tree may lack the links from functions to their devices. A device with no known function may
        // belong to any of them.
        let adapters = || devices.iter().filter(|device| device.in_sysfs && device.is_adapter());
        bare_adapters.retain(|bare| {
            adapters().all(|device| device.function.as_ref().is_some_and(|own| own.address != bare.address))
        });
        let mut snapshot = Self {
            version: VERSION,
            host: super::name_in(root),
            live,
            system: system::read(root),
            library: live.then(|| library::describe(&devices, list_error)),
            devices,
            bare_adapters,
            data_direct: if gpus.is_empty() { Vec::new() } else { reader::data_direct_functions(root) },
            gpus,
            interfaces: Vec::new(),
            interfaces_withheld: false,
            routes: network::routes(root),
            unread: Vec::new(),
        };
        network::add(&mut snapshot, root);
        if live {
            snapshot.add_devlink();
        }
        policy::add(&mut snapshot, root);
        snapshot.note_unread()
    }

    fn add_devlink(&mut self) {
        let of_devices = self.devices.iter_mut().filter_map(|device| device.function.as_mut());
        let functions: Vec<_> = of_devices.chain(&mut self.bare_adapters).collect();
        let addresses = functions.iter().map(|function| function.address.clone());
        let jobs = addresses.map(|address| move || devlink::read(&address)).collect();
        for (function, answer) in functions.into_iter().zip(run_all(jobs, DEVLINK_TIMEOUT)) {
            function.devlink = answer.flatten();
        }
    }

    /// Lists what could not be read, so that a clean audit is not taken for a complete one.
    fn note_unread(mut self) -> Self {
        let adapters = || self.devices.iter().filter(|device| device.is_adapter() && !device.management);
        let functions = || adapters().filter_map(|device| device.function.as_ref());
        let ports = || self.devices.iter().flat_map(|device| &device.ports);
        let roce = || adapters().flat_map(|device| &device.ports).filter(|port| port.is_ethernet());
        let (system, any) = (&self.system, adapters().next().is_some());
        let any_card_lacks = |has: fn(&super::Function) -> bool| {
            adapters().any(|device| device.function.as_ref().is_none_or(|own| !own.is_virtual() && !has(own)))
        };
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
            (!system.virtual_machine && adapters().any(|d| d.pcie_link(false).is_none()), "PCIe links"),
            (
                functions().any(|function| function.parent.is_none() && function.relaxed_ordering.is_none()),
                "PCI configuration space (only root may)",
            ),
            (any_card_lacks(|card| card.fatal_errors.is_some()), "PCIe error counts"),
            (
                any_card_lacks(|card| card.devlink.iter().any(|own| !own.reporters.is_empty())),
                "the firmware's health",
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
