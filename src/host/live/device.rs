//! Samples one device's ports. States and counters are read each time. What else is known of a port costs ten
//! times as much to read, so it is kept until the port changes.

use crate::host::bounded::MOST_PORTS;
use crate::host::counters::{Files, Sample, SampledPort, Sockets};
use crate::host::folder::Folder;
use crate::host::tree::Node;
use crate::host::{Device, Port, net, reader};
use crate::name::Name;
use rdmakit_verbs::{LinkLayer, PortState};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// After a change the facts are read again at growing distances, since a new device's files and its
/// interface appear one by one.
const SOON: Duration = Duration::from_millis(100);
const RARELY: Duration = Duration::from_secs(300);

/// What is known of a port besides its state and its counters.
#[derive(Clone, Debug, PartialEq)]
pub struct PortFacts {
    pub device: Name,
    pub number: u8,
    pub netdev: Option<Name>,
    pub link_layer: LinkLayer,
    pub software: bool,
    pub virtual_function: bool,
    pub pci: Option<Name>,
    pub firmware: Option<String>,
    /// The advertised rate; of one member, if the port is a bond.
    pub rate_gbps: Option<f64>,
    /// The rate after line coding, of all a bond's members together.
    pub link_gbps: Option<f64>,
    /// That rate, or what the card's PCIe link carries if that is less.
    pub ceiling_gbps: Option<f64>,
    /// An address shows that somebody means to use the port. It is looked for only if the port is not
    /// active.
    pub has_address: bool,
}

impl std::fmt::Display for PortFacts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.device, self.number)
    }
}

pub struct PortSample {
    pub facts: Arc<PortFacts>,
    /// `None` if it could not be read.
    pub state: Option<PortState>,
    pub counters: Sample,
    pub lost_bond_members: Vec<Name>,
}

pub(super) struct DeviceReader {
    root: Node,
    entry: Node,
    name: Name,
    ports: Vec<PortReader>,
    /// Each port's link when the facts were read.
    seen: Option<Vec<Link>>,
    read_at: Instant,
    valid_for: Duration,
}

/// A port's number, state and rate.
type Link = (u8, Option<PortState>, Option<String>);

struct PortReader {
    facts: Arc<PortFacts>,
    files: Files,
    sockets: Option<Sockets>,
}

impl DeviceReader {
    /// `is_new` says that the device has only just appeared.
    pub(super) fn new(root: &Node, entry: &Node, name: Name, is_new: bool) -> Self {
        let (root, entry, seen) = (root.clone(), entry.clone(), is_new.then(Vec::new));
        Self { root, entry, name, ports: Vec::new(), seen, read_at: Instant::now(), valid_for: RARELY }
    }

    pub(super) fn sample(&mut self) -> Vec<PortSample> {
        let Some(device) = Folder::open(&self.entry) else { return Vec::new() };
        let Some(mut ports) = device.folder("ports") else { return Vec::new() };
        let mut numbers: Vec<u8> = ports.names().iter().filter_map(|name| name.parse().ok()).collect();
        numbers.sort_unstable();
        numbers.dedup();
        let open = |number: u8| Some((number, ports.folder(&number.to_string())?));
        let folders: Vec<_> = numbers.into_iter().filter_map(open).take(MOST_PORTS).collect();
        let look = |(number, folder): &(u8, Folder)| {
            let state = folder.text("state").and_then(|text| reader::port_state(&text));
            (*number, state.filter(|state| *state != PortState::Unknown), folder.text("rate"))
        };
        let now: Vec<_> = folders.iter().map(look).collect();
        let next_in = match &self.seen {
            None => Some(RARELY),
            Some(seen) if *seen != now => Some(SOON),
            Some(_) => (self.read_at.elapsed() >= self.valid_for).then(|| RARELY.min(4 * self.valid_for)),
        };
        if let Some(valid_for) = next_in {
            self.read_facts();
            (self.seen, self.read_at, self.valid_for) = (Some(now.clone()), Instant::now(), valid_for);
        }
        let sample = |((number, folder), (_, state, _)): (&(u8, Folder), (_, _, _))| {
            let port = self.ports.iter_mut().find(|port| port.facts.number == *number)?;
            let mut counters = port.files.sample(&device, folder);
            port.sockets.iter_mut().for_each(|sockets| sockets.add_to(&mut counters));
            let lost_bond_members = port.files.lost_bond_members();
            Some(PortSample { facts: Arc::clone(&port.facts), state, counters, lost_bond_members })
        };
        folders.iter().zip(now).filter_map(sample).collect()
    }

    fn read_facts(&mut self) {
        let device = reader::unopened(&self.root, &self.entry);
        let earlier = std::mem::take(&mut self.ports);
        for port in device.ports.iter().filter(|_| !device.management) {
            let mut facts = self.facts(&device, port);
            // A port that is down may have no GID left to name its interface.
            let old = earlier.iter().find(|old| old.facts.number == port.number);
            facts.netdev = facts.netdev.or_else(|| old?.facts.netdev.clone());
            let sampled =
                SampledPort { device: self.name.clone(), number: port.number, netdev: facts.netdev.clone() };
            self.ports.push(PortReader {
                facts: facts.into(),
                files: Files::new(&self.root, &self.entry, &sampled),
                sockets: Sockets::new(&self.root, &self.entry, &sampled),
            });
        }
    }

    fn facts(&self, device: &Device, port: &Port) -> PortFacts {
        let link_gbps = port.total_gbps.or(port.data_gbps);
        // Only a PCIe link that would matter is worth learning whether a virtual machine made it up.
        let pcie_gbps = device.pcie_link(false).map(|link| link.payload_gbps_in(512.0));
        let pcie_gbps =
            pcie_gbps.filter(|&gbps| Some(gbps) < link_gbps && !reader::is_virtual_machine(&self.root));
        let on_interface = || {
            let is_own = |address: &net::Address| Some(&address.interface) == port.netdev.as_ref();
            net::addresses().iter().any(|address| is_own(address) && !net::is_link_local(address.ip))
        };
        let in_gids = port.is_ethernet() && port.gids.iter().any(|slot| !slot.is_link_local());
        let is_worth_asking = port.state != Some(PortState::Active) && self.root.is_this_machine();
        PortFacts {
            device: self.name.clone(),
            number: port.number,
            netdev: port.netdev.clone(),
            link_layer: port.link_layer.unwrap_or(LinkLayer::Unknown),
            software: !device.is_adapter(),
            virtual_function: device.function.as_ref().is_some_and(|function| function.parent.is_some()),
            pci: device.function.as_ref().map(|function| function.address.clone()),
            firmware: device.firmware.clone(),
            rate_gbps: port.rate_gbps,
            link_gbps,
            ceiling_gbps: pcie_gbps.or(link_gbps),
            has_address: in_gids || is_worth_asking && on_interface(),
        }
    }
}
