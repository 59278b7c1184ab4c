//! The facts of a host: its devices and ports, and from a snapshot also its settings.

use super::{Facts, Scale};
use crate::host::net::is_link_local;
use crate::host::snapshot::{Memlock, Snapshot};
use crate::model::PcieLink;
use crate::model::change::Effect;
use crate::model::host_record::{HostRecord, PortRecord};
use crate::units::bytes;
use rdmakit_verbs::{LinkLayer, PortState};
use std::collections::BTreeSet;

/// The counters whose growth is worse, even if it has never been seen before.
const LINK_ERRORS: [&str; 6] = [
    "link_downed",
    "link_error_recovery",
    "symbol_error",
    "port_rcv_errors",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
];

/// The priorities in a mask, as in `3,5`.
fn priorities(mask: u8) -> String {
    let set: Vec<_> = (0..8).filter(|bit| mask >> bit & 1 == 1).map(|bit| bit.to_string()).collect();
    if set.is_empty() { "none".into() } else { set.join(",") }
}

impl Facts {
    pub(super) fn pcie(&mut self, name: &str, link: Option<&PcieLink>) {
        link.into_iter()
            .for_each(|link| self.ranked(format!("{name} PCIe link"), link.to_string(), link.payload_gbps()));
    }

    pub(super) fn host(&mut self, host: &HostRecord) {
        for device in &host.devices {
            let name = &device.name;
            self.presence(format!("device {name}"), ["present", "missing"], Effect::Worse);
            device.ports.iter().for_each(|port| self.port(&format!("{name}/{}", port.port), port));
            self.pcie(name.as_str(), device.pcie.as_ref());
            self.setting(format!("{name} firmware"), &device.firmware);
            self.setting(format!("{name} model"), &device.model);
            self.setting(format!("{name} driver"), &device.driver);
            self.setting(format!("{name} NUMA node"), device.numa_node);
        }
        self.setting("kernel", &host.kernel);
        self.setting("vendor stack", host.vendor_stack.as_deref().unwrap_or("none"));
    }

    fn port(&mut self, name: &str, port: &PortRecord) {
        let is_active = port.state == PortState::Active;
        self.ranked(
            format!("{name} state"),
            Some(port.state).filter(|&state| state != PortState::Unknown),
            u8::from(is_active),
        );
        self.setting(format!("{name} link layer"), port.link_layer);
        for counter in LINK_ERRORS {
            let count = port
                .errors
                .iter()
                .find(|(known, _)| known.as_str() == counter)
                .map_or(0, |(_, count)| *count);
            self.add(format!("{name} {counter}"), count, Scale::Errors(count));
        }
        // All the rest follows from the state of a port that is down.
        if !is_active {
            return;
        }
        self.figure(format!("{name} rate, Gb/s"), port.total_gbps.or(port.rate_gbps), 0.01);
        self.figure(format!("{name} MTU"), port.active_mtu.map(|mtu| mtu.bytes()), 0.0);
        if port.link_layer == LinkLayer::Ethernet && !port.gids.is_empty() {
            let has_address = port.gids.iter().filter_map(|gid| gid.address).any(|ip| !is_link_local(ip));
            self.ranked(format!("{name} has an address"), has_address, u8::from(has_address));
            self.setting(format!("{name} GID index"), port.gid_index);
        }
        let pkeys: BTreeSet<_> = port.pkeys.iter().map(|entry| format!("{:#06x}", entry.pkey)).collect();
        self.setting(format!("{name} P_Keys"), Some(pkeys).filter(|pkeys| !pkeys.is_empty()));
        self.setting(format!("{name} lossless class"), port.lossless_tclass);
    }

    pub(super) fn settings(&mut self, snapshot: &Snapshot) {
        for device in &snapshot.devices {
            for port in &device.ports {
                let Some(interface) = snapshot.interface_of(port) else { continue };
                let name = &interface.name;
                self.figure(format!("{name} interface MTU"), interface.mtu, 0.0);
                let members = interface.bond.iter().flat_map(|bond| &bond.members);
                let of_members = members.map(|one| snapshot.interface(one)?.ecn).reduce(|a, b| Some(a? & b?));
                for (what, mask) in
                    [("PFC", snapshot.pfc(port)), ("ECN", of_members.unwrap_or(interface.ecn))]
                {
                    let scale = Scale::Switches(mask.unwrap_or(0));
                    self.add(format!("{name} priorities with {what}"), mask.map(priorities), scale);
                }
                if let Some(bond) = &interface.bond {
                    self.ranked(
                        format!("{name} bond members"),
                        bond.members.len(),
                        bond.members.len() as f64,
                    );
                    self.setting(format!("{name} bond mode"), &bond.mode);
                    self.setting(format!("{name} bond hash"), &bond.hash_policy);
                }
            }
            let Some(function) = &device.function else { continue };
            let name = &device.name;
            self.setting(format!("{name} IOMMU"), &function.iommu);
            self.setting(format!("{name} relaxed ordering"), function.relaxed_ordering);
            self.setting(
                format!("{name} ACS redirects"),
                function.hops.iter().filter_map(|hop| hop.redirects).max(),
            );
        }
        self.ranked("GPUs", snapshot.gpus.len(), snapshot.gpus.len() as f64);
        let system = &snapshot.system;
        match system.memlock {
            Some(Memlock::Unlimited) => self.ranked("memlock limit", "unlimited", f64::MAX),
            Some(Memlock::Bytes(limit)) => self.ranked("memlock limit", bytes(limit), limit as f64),
            None => {}
        }
        self.setting(
            "CPU governors",
            Some(system.governors.keys().collect::<Vec<_>>()).filter(|names| !names.is_empty()),
        );
        self.setting("clock source", &system.clock_source);
        for (name, module) in &system.modules {
            self.setting(format!("module {name} version"), &module.version);
        }
    }
}
