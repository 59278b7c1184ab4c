//! Rails: which of a host's ports are in use, and which port of another host each is tested against.

mod pairing;
#[cfg(test)]
mod tests;

pub use pairing::{between, counterpart};

use super::PortFilter;
use crate::host::DeviceKind;
use crate::host::inventory::UsablePort;
use crate::host::net::is_link_local;
use crate::model::hostlist::natural;
use crate::model::{Host, Pair, rail_name};
use rdmakit_verbs::{LinkLayer, PortState};

/// What shows that two ports belong together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Each is the other's nearest by address, or they alone have the same subnet manager.
    Network,
    Name,
    /// Nothing but their places in the hosts' lists of ports.
    Order,
}

/// A port of each of two hosts, which are meant to reach each other.
#[derive(Clone, Debug)]
pub struct Rail {
    /// `None` for a host that lacks the rail.
    pub ports: Pair<Option<UsablePort>>,
    /// The GIDs to use. One that is left open follows -x, or else the routes.
    pub gid_indexes: Pair<Option<u8>>,
    pub pairing: Pairing,
    /// This host lacks the rail, and has given its name to another.
    name_is_taken: bool,
}

impl Rail {
    pub fn new(ports: Pair<Option<&UsablePort>>, pairing: Pairing) -> Self {
        Self {
            ports: ports.map(|port| port.cloned()),
            gid_indexes: Pair::default(),
            pairing,
            name_is_taken: false,
        }
    }

    /// The name of this host's port, or of the peer's if this host has none.
    pub fn name(&self) -> String {
        let port = self.ports.local.as_ref().or(self.ports.remote.as_ref());
        let name = port.map(|port| rail_name(&port.device, port.number)).unwrap_or_default();
        if self.name_is_taken { format!("peer-{name}") } else { name }
    }

    /// Both ports, unless a host lacks the rail.
    pub fn ends(&self) -> Option<Pair<&UsablePort>> {
        Some(Pair { local: self.ports.local.as_ref()?, remote: self.ports.remote.as_ref()? })
    }

    /// Whether `filter` names this rail's port on `host`.
    pub fn is_named_by(&self, host: Host, filter: &PortFilter) -> bool {
        self.ports[host].as_ref().is_some_and(|port| {
            filter.device.as_ref() == Some(&port.device) && filter.port.is_none_or(|n| n == port.number)
        })
    }

    /// Whether this is the rail of the same ports as `other`.
    pub fn is(&self, other: &Self) -> bool {
        let names = |rail: &Self| rail.ports.each().map(|(_, port)| port.as_ref().map(ToString::to_string));
        names(self) == names(other)
    }
}

/// The filter that leaves only `port`.
pub fn pick(port: &UsablePort, gid_index: Option<u8>) -> PortFilter {
    PortFilter { device: Some(port.device.clone()), port: Some(port.number), gid_index }
}

/// Whether a port has an address that is not link-local, which shows that somebody means to use it.
pub fn has_address(port: &UsablePort) -> bool {
    let of_gids =
        port.gids.iter().filter(|_| port.link_layer == LinkLayer::Ethernet).map(|slot| slot.gid.ip());
    of_gids.chain(port.addresses.iter().copied()).any(|ip| !is_link_local(ip))
}

/// Whether a port is meant to work: it has an address, or it is InfiniBand, which needs none, and has a link.
pub fn is_configured(port: &UsablePort) -> bool {
    let has_link = ![PortState::Down, PortState::Unknown].contains(&port.state);
    has_address(port) || port.link_layer == LinkLayer::Infiniband && has_link
}

/// Whether a port is down, and has a cable of its own if it has any. Without an address, nothing shows
/// whether it is uncabled or behind a dead switch.
pub fn is_down(port: &UsablePort) -> bool {
    port.state == PortState::Down && !port.management && port.physical_function.is_none()
}

/// Whether a port that is down is more likely a lost rail than a spare: it is InfiniBand, which needs no
/// address, and not the second port of a card in use. The functions of a card have consecutive GUIDs.
pub fn may_be_lost(port: &UsablePort, of_host: &[UsablePort]) -> bool {
    let is_on_card = |other: &UsablePort| other.node_guid.abs_diff(port.node_guid) <= 1;
    port.link_layer == LinkLayer::Infiniband
        && !of_host.iter().any(|other| other.state == PortState::Active && is_on_card(other))
}

/// The active ones of a host's `ports`, by name. RoCE ports without an address are left out, unless all are
/// such.
pub fn in_use<'a>(ports: impl IntoIterator<Item = &'a UsablePort>) -> Vec<&'a UsablePort> {
    let mut active: Vec<_> = ports.into_iter().filter(|port| port.state == PortState::Active).collect();
    let addressed = |port: &&UsablePort| port.link_layer != LinkLayer::Ethernet || has_address(port);
    let has_ipv4 = |port: &&UsablePort| port.gids.iter().any(|slot| slot.gid.ip().is_ipv4());
    if active.iter().any(addressed) {
        active.retain(addressed);
    } else if active.iter().any(has_ipv4) {
        // Two hosts may be joined by addresses in 169.254/16 alone.
        active.retain(has_ipv4);
    }
    with_cables_of_their_own(active)
}

/// Sorts `ports` by name, and leaves out those that add no cable to the rest: a virtual function beside its
/// physical one, and a software device beside adapters.
fn with_cables_of_their_own(ports: Vec<&UsablePort>) -> Vec<&UsablePort> {
    let has_adapter = ports.iter().any(|port| port.kind == DeviceKind::Adapter);
    let is_own = |port: &&UsablePort| {
        !ports.iter().any(|other| port.physical_function.as_ref() == Some(&other.device))
            && (port.kind == DeviceKind::Adapter || !has_adapter)
    };
    let mut own: Vec<_> = ports.iter().copied().filter(is_own).collect();
    own.sort_by_cached_key(|port| natural(&port.to_string()));
    own
}
