//! What is known of one host's routes to the other's GIDs.

use crate::host::GidSlot;
use crate::host::routing::{MatchedRoute, SourceRoutes, Table};
use std::collections::BTreeMap;
use std::net::IpAddr;

#[derive(Clone, Debug, Default)]
pub struct Routes {
    /// For each of the other host's addresses, the one that an unbound socket would send from.
    pub unbound: BTreeMap<IpAddr, IpAddr>,
    /// Each GID's own routes, which are those that RDMA takes. The first release of `serve` sends none.
    pub by_gid: Vec<SourceRoutes>,
}

impl Routes {
    fn of(&self, gid: &GidSlot) -> Option<&SourceRoutes> {
        self.by_gid.iter().find(|routes| {
            routes.source.ip == gid.gid.ip() && Some(&routes.source.interface) == gid.netdev.as_ref()
        })
    }

    /// The kernel's answer for this GID, or `None` if it was not asked.
    pub fn answer(&self, from: &GidSlot, to: IpAddr) -> Option<Option<&MatchedRoute>> {
        Some(self.of(from)?.to.get(&to)?.as_ref())
    }

    /// Whether a route to `to` leaves by the GID's interface.
    pub fn leaves_from(&self, from: &GidSlot, to: IpAddr) -> bool {
        self.answer(from, to).map_or_else(|| self.is_default_source(from, to), |route| route.is_some())
    }

    pub fn is_default_source(&self, from: &GidSlot, to: IpAddr) -> bool {
        self.unbound.get(&to) == Some(&from.gid.ip())
    }

    /// The table that a rule or a VRF gives the GID's address.
    pub fn own_table(&self, gid: &GidSlot) -> Option<&Table> {
        self.of(gid)?.own_table.as_ref()
    }
}
