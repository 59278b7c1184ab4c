//! Works out an Ethernet port's true rate from the interfaces under it.
//!
//! The rate that verbs give is often wrong there: drivers round 25 Gb/s up to 40, cap it at 100, or report
//! one member of a bond.

use crate::host::timeout::{DEVICE_TIMEOUT, run_one};
use crate::host::tree::Node;
use crate::host::{Device, Port, VerbsAccess, net};
use crate::name::Name;

/// The most interfaces stacked on one another, as in a VLAN on a bridge on a bond.
const DEEPEST: usize = 8;

/// Corrects the ports of the devices that verbs did not open, and so did not correct.
pub(super) fn correct_unopened(root: &Node, devices: &mut Vec<Device>) {
    let is_due = |device: &Device| {
        device.verbs != Some(VerbsAccess::Opens) && device.ports.iter().any(Port::is_ethernet)
    };
    if !devices.iter().any(is_due) {
        return;
    }
    let (root, mut corrected) = (root.clone(), devices.clone());
    // Speeds are read under a lock that a stuck driver may hold.
    let read = move || {
        for device in corrected.iter_mut().filter(|device| is_due(device)) {
            device.ports.iter_mut().for_each(|port| correct(&root, &device.name, port));
        }
        corrected
    };
    if let Some(corrected) = run_one(read, DEVICE_TIMEOUT) {
        *devices = corrected;
    }
}

/// Sets the rates and the bond of an Ethernet `port`, whose rates so far are those that its driver gave.
pub(super) fn correct(root: &Node, device: &Name, port: &mut Port) {
    let Some(netdev) = port.netdev.as_ref().filter(|_| port.is_ethernet()) else { return };
    let interfaces = root.at("sys/class/net");
    let lowest = lowest_interface(&interfaces, interfaces.at(netdev.as_str()));
    let master = lowest.at("master").link_name().map(|name| interfaces.at(name));
    let bond = [lowest.clone()].into_iter().chain(master).find(|node| node.at("bonding").exists());
    port.bond = bond.as_ref().map(|bond| Name::new(bond.name()));
    let Some(reported) = port.data_gbps else { return };

    let speed = net::speed_gbps(bond.as_ref().unwrap_or(&lowest));
    // An interface with no hardware in sight, such as a pod's macvlan, may show the sum of a bond, so it can
    // only lower the rate.
    let lowered = speed.map_or(reported, |speed| speed.min(reported));
    let link_gbps = match &bond {
        Some(bond) => {
            let members =
                Members::of(&interfaces, bond, &root.at("sys/class/infiniband").at(device.as_str()));
            if members.are_one_port() {
                let total = if shares_load(bond) { speed } else { members.slowest_gbps() };
                port.total_gbps = [port.total_gbps, total].into_iter().flatten().reduce(f64::max);
            }
            members.slowest_gbps().unwrap_or(lowered)
        }
        None if lowest.at("device").exists() => speed.unwrap_or(reported),
        None => lowered,
    };
    (port.data_gbps, port.rate_gbps) = (Some(link_gbps), Some(link_gbps));
    let highest = speed.map_or(reported, |speed| speed.max(reported));
    port.highest_gbps = Some(highest).filter(|&highest| highest > port.total_gbps.unwrap_or(link_gbps));
}

/// Descends through VLANs and the like to a bond or to hardware, or as far as there is only one way down.
fn lowest_interface(interfaces: &Node, mut interface: Node) -> Node {
    for _ in 0..DEEPEST {
        if interface.at("bonding").exists() || interface.at("device").exists() {
            break;
        }
        let entries = interface.children();
        let lower: Vec<_> = entries.iter().filter_map(|entry| entry.name().strip_prefix("lower_")).collect();
        let [only] = lower[..] else { break };
        interface = interfaces.at(only);
    }
    interface
}

/// Whether the bond's mode is one in which adapters spread RDMA traffic over the members.
fn shares_load(bond: &Node) -> bool {
    let mode = bond.at("bonding/mode").first_line().unwrap_or_default();
    mode.starts_with("802.3ad") || mode.starts_with("balance-xor")
}

/// The members of a bond, as one RDMA device sees them.
struct Members {
    /// The members that carry this device's traffic.
    own: Vec<Node>,
    others: usize,
    device_has_one_port: bool,
}

impl Members {
    fn of(interfaces: &Node, bond: &Node, device: &Node) -> Self {
        let slot = |node: &Node| {
            let function = node.at("device").ancestry().into_iter().next()?;
            Some(function.name().rsplit_once('.')?.0.to_owned())
        };
        // A card that offloads a bond keeps one RDMA device, and removes those of its other functions.
        let is_own = |member: &Node| {
            let rdma_devices = member.at("device/infiniband").children();
            slot(member).is_some()
                && slot(member) == slot(device)
                && rdma_devices.iter().all(|theirs| theirs.name() == device.name())
        };
        let names = bond.at("bonding/slaves").text().unwrap_or_default();
        let all = names.split_whitespace().take(16).map(|name| interfaces.at(name));
        let (own, others): (Vec<_>, Vec<_>) = all.partition(is_own);
        Self { own, others: others.len(), device_has_one_port: device.at("ports").children().len() == 1 }
    }

    fn are_one_port(&self) -> bool {
        !self.own.is_empty() && self.others == 0 && self.device_has_one_port
    }

    /// The rate that a queue pair can count on, whichever of the device's active members it rides.
    fn slowest_gbps(&self) -> Option<f64> {
        let is_active = |member: &&Node| member.at("bonding_slave/state").text().as_deref() != Some("backup");
        self.own.iter().filter(is_active).filter_map(net::speed_gbps).reduce(f64::min)
    }
}
