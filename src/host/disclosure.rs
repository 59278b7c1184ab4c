//! Decides how much of this host a client of `serve` gets to see. Anybody can connect to `serve --open`, so
//! its clients get only what concerns the RDMA ports.

use super::counters::{Meaning, Sample};
use super::inventory::Inventory;
use super::port_users::{self, PortUser};
use super::routing::{self, Source, SourceRoutes};
use super::settings::Surroundings;
use super::snapshot::Snapshot;
use super::{DeviceKind, net};
use crate::model::Fault;
use crate::model::library::{JobEnvironment, Settings};
use crate::name::Name;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

const MOST_USERS: usize = 64;

#[derive(Clone, Copy, Default)]
pub enum Disclosure {
    /// For a client that has the key or came through ssh.
    #[default]
    Everything,
    /// The soft device could run on any interface, so it is offered only on the address that the client has
    /// `reached`, and on the GID that the server was started with.
    RdmaOnly { reached: Option<IpAddr>, gid_index: Option<u8> },
}

impl Disclosure {
    pub fn soft_inventory(self) -> Inventory {
        let Self::RdmaOnly { reached, gid_index } = self else { return Inventory::soft() };
        // Loopback answers on all of 127.0.0.0/8, but lists only one address.
        let is_reached =
            |ip: IpAddr| reached.is_some_and(|at| at == ip || at.is_loopback() && ip.is_loopback());
        let inventory = Inventory::soft_on(|slot| is_reached(slot.gid.ip()) || Some(slot.index) == gid_index);
        Inventory { addresses_withheld: true, ..inventory }
    }

    /// Whether the client may have the soft device opened on `ip`.
    pub fn offers_soft_on(self, ip: IpAddr) -> bool {
        matches!(self, Self::Everything) || self.soft_inventory().has_address(ip)
    }

    /// This host's settings for a job. A stranger may not choose the file that they are read from.
    pub fn library_settings(self, job: &JobEnvironment) -> Result<Settings, Fault> {
        let names_file = job.library.family.file_setting();
        if matches!(self, Self::RdmaOnly { .. }) && job.variables.contains_key(names_file) {
            return Err(Fault::Refused {
                why: format!("an open server reads no file that {names_file} names"),
            });
        }
        Ok(Surroundings::here().with(&job.variables).settings(job.library))
    }

    /// Whether the client may have librdmacm listen on `ip`.
    pub fn offers_cm_on(self, ip: IpAddr) -> bool {
        matches!(self, Self::Everything) || Inventory::system().has_address(ip)
    }

    /// Pairs of a destination and the address that this host would send from, for those that have a route.
    ///
    /// Where the answer is withheld, the source is 0.0.0.0 whether or not a route exists. Leaving the
    /// destination out would make the client report a missing route.
    pub fn routes(self, destinations: impl Iterator<Item = IpAddr>) -> Vec<(IpAddr, IpAddr)> {
        if let Self::Everything = self {
            return destinations.filter_map(|to| Some((to, net::source_towards(to)?))).collect();
        }
        let (system, soft) = (Inventory::system(), self.soft_inventory());
        let source =
            |to| net::source_towards(to).filter(|&ip| system.has_address(ip) || soft.has_address(ip));
        destinations.map(|to| (to, source(to).unwrap_or(Ipv4Addr::UNSPECIFIED.into()))).collect()
    }

    /// The routes of those `sources` that the client may know about.
    pub fn routes_by_gid(self, mut sources: Vec<Source>, destinations: &[IpAddr]) -> Vec<SourceRoutes> {
        if matches!(self, Self::RdmaOnly { .. }) && !sources.is_empty() {
            let of_ports = Inventory::system().sources(|_, _| true);
            sources.retain(|source| of_ports.contains(source));
        }
        routing::look_up(&sources, destinations)
    }

    /// UDP's counters are the whole host's. Only a software device needs one of them, the count of bad
    /// checksums, without which damaged packets would be blamed on a slow receiver.
    pub fn counters(self, mut sample: Sample, kind: DeviceKind) -> Sample {
        if let Self::RdmaOnly { .. } = self {
            sample.remove(Meaning::UdpDelivered);
            if kind == DeviceKind::Adapter {
                sample.remove(Meaning::UdpBadChecksums);
            }
        }
        sample
    }

    /// The other holders of queue pairs on a port. A stranger learns nothing of this host's processes.
    pub fn port_users(self, device: &Name, port: u8) -> Option<Vec<PortUser>> {
        let mut users = matches!(self, Self::Everything).then(|| port_users::of(device, port))??;
        // The kernel's own queue pairs for management are on every port.
        users.retain(|user| user.pid != Some(std::process::id()) && user.command != "[ib_core]");
        users.truncate(MOST_USERS);
        Some(users)
    }

    pub fn snapshot(self) -> Snapshot {
        match self {
            Self::Everything => Snapshot::take(),
            Self::RdmaOnly { .. } => rdma_only(Snapshot::take()),
        }
    }
}

/// Whatever is removed reads as unknown, from which the audit draws no finding.
fn rdma_only(mut snapshot: Snapshot) -> Snapshot {
    let system = &mut snapshot.system;
    (system.kernel, system.open_gpu_driver, system.clock_source, system.allowed_cpus) =
        (None, None, None, None);
    system.vendor_stack_kernels.clear();
    system.governors.clear();
    system.modules.retain(|name, _| !name.as_str().starts_with("nv"));
    // The kernel's own modules may carry the kernel's version.
    system.modules.values_mut().for_each(|module| module.version = None);
    system.slurm_job = false;
    snapshot.gpus.clear();
    snapshot.data_direct.clear();
    snapshot.routes.clear();
    // Without the main table, which may serve in its place, an empty table would be misjudged.
    snapshot.interfaces.iter_mut().for_each(|interface| interface.tables.clear());
    snapshot.library.iter_mut().for_each(|library| library.path = None);
    for quota in snapshot.devices.iter_mut().filter_map(|device| device.exhausted.as_mut()) {
        quota.cgroup = "the server's cgroup".into();
    }
    keep_rdma_interfaces(&mut snapshot);
    snapshot
}

/// Keeps the ports' interfaces, their IPoIB partitions and their bonds' members. Another interface stays only
/// with its addresses in a port's IPv4 subnet, since there it can answer ARP in the port's place.
fn keep_rdma_interfaces(snapshot: &mut Snapshot) {
    let mut own: BTreeSet<Name> = BTreeSet::new();
    for port in snapshot.devices.iter().flat_map(|device| &device.ports) {
        own.extend(port.gids.iter().filter_map(|slot| slot.netdev.clone()));
        own.extend(snapshot.interfaces_of(port).map(|interface| interface.name.clone()));
    }
    let of_ports = || snapshot.interfaces.iter().filter(|interface| own.contains(&interface.name));
    let subnets: Vec<_> = of_ports().flat_map(|interface| interface.addresses.clone()).collect();
    let members: Vec<_> =
        of_ports().flat_map(|own| &own.bond).flat_map(|bond| bond.members.clone()).collect();
    let in_port_subnet =
        |ip: IpAddr| ip.is_ipv4() && subnets.iter().any(|&(theirs, len)| net::same_subnet(ip, theirs, len));
    let count = snapshot.interfaces.len();
    snapshot.interfaces.retain_mut(|interface| {
        own.contains(&interface.name) || members.contains(&interface.name) || {
            interface.dscp_map = Default::default();
            interface.addresses.retain(|&(ip, _)| in_port_subnet(ip));
            !interface.addresses.is_empty()
        }
    });
    snapshot.interfaces_withheld = snapshot.interfaces.len() < count;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnose::audit::audit;
    use crate::model::Host;
    use serde_json::json;

    fn host(port: serde_json::Value) -> Snapshot {
        let interfaces = [("eth0", "10.0.0.2"), ("eth1", "10.0.0.3"), ("secret0", "192.0.2.1")];
        let interfaces = interfaces.map(|(name, ip)| {
            let addresses = [(ip, 24)];
            json!({ "name": name, "physical": true, "answers_any_arp": true, "addresses": addresses })
        });
        let snapshot = json!({
            "rdmakit_snapshot": 1, "host": "b", "live": true, "interfaces": interfaces,
            "system": { "kernel": "6.8.0-secret", "modules": { "mlx5_core": { "version": "6.8.0-secret" } } },
            "devices": [{
                "name": "mlx5_0", "kind": "adapter", "in_sysfs": true, "verbs": "opens", "ports": [port],
            }],
        });
        serde_json::from_value(snapshot).unwrap()
    }

    #[test]
    fn what_is_withheld_changes_no_finding_about_a_port() {
        let gid = json!({
            "index": 3, "gid": "::ffff:10.0.0.2", "gid_type": "roce-v2", "netdev": "eth0", "prefix_len": 24,
            "vlan": false,
        });
        for (netdev, gids, id) in
            [(Some("eth0"), vec![gid], "same-subnet-arp"), (None, vec![], "container-no-roce-netdev")]
        {
            let whole = host(json!({
                "number": 1, "state": "active", "link_layer": "ethernet", "netdev": netdev, "gids_read": true,
                "gids": gids,
            }));
            let shown = rdma_only(whole.clone());
            let text = serde_json::to_string(&shown).unwrap();
            assert!(!text.contains("secret") && !text.contains("192.0.2.1"), "{text}");
            for snapshot in [whole, shown] {
                let ids: Vec<_> = audit(&snapshot, Host::Remote, None).iter().map(|f| f.kind.id).collect();
                assert_eq!(ids, [id]);
            }
        }
    }
}
