//! The ceiling of a path: the most payload that it can carry, derived from its ports' rates, its packet
//! headers and its PCIe links.

use super::Path;
use crate::model::Host;
use rdmakit_verbs::GidType;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ceiling {
    /// The payload rate in one direction.
    pub gbps: f64,
    /// What the ports and cables alone would allow.
    pub link_gbps: f64,
    /// The host whose PCIe link sets the ceiling, if one does.
    pub pcie: Option<Host>,
}

impl Ceiling {
    /// The ceiling for messages of `size` bytes. A path has none if a software device sets its pace, if it
    /// loops back within one port, or on iWARP, whose overhead depends on how the adapter cuts its TCP
    /// stream.
    pub fn of(path: &Path, size: u32) -> Option<Self> {
        let rate =
            path.rate_gbps().filter(|_| !path.is_software() && !path.is_one_port() && !path.is_iwarp())?;
        let packets = size.div_ceil(path.mtu.bytes()).max(1);
        let link_gbps =
            rate * f64::from(size) / (f64::from(size) + f64::from(packets) * f64::from(overhead(path)));
        let mut ceiling = Self { gbps: link_gbps, link_gbps, pcie: None };
        for (host, end) in path.ends.each() {
            if let Some(gbps) =
                end.port.pcie.as_ref().map(|link| link.payload_gbps()).filter(|&gbps| gbps < ceiling.gbps)
            {
                (ceiling.gbps, ceiling.pcie) = (gbps, Some(host));
            }
        }
        Some(ceiling)
    }
}

/// Bytes on the wire for each packet, beyond its payload. Ethernet's count its preamble and gap.
fn overhead(path: &Path) -> u32 {
    let gid = &path.ends.local.gid;
    let vlan = if path.ends.any(|end| end.gid.vlan) { 4 } else { 0 };
    match gid.gid_type {
        GidType::Infiniband if path.global => 26 + 40,
        GidType::Infiniband => 26,
        GidType::RoceV1 => 94 + vlan,
        _ if gid.gid.ip().is_ipv4() => 82 + vlan,
        _ => 102 + vlan,
    }
}
