//! The ceiling of a path: the most payload that it can carry, derived from its ports' rates, its packet
//! headers and its PCIe links.

use super::Path;
use crate::model::Host;
use rdmakit_verbs::GidType;

/// A figure above this share of a limit is beyond measuring error, and shows that the limit is wrong.
const IMPOSSIBLE: f64 = 1.01;
/// The sizes of PCIe packets: the usual one, and the largest that adapters use.
const PCIE_PACKETS: [f64; 2] = [256.0, 512.0];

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
    /// The ceiling for messages of `size` bytes on many queue pairs. A path has none if a software device
    /// sets its pace, if it loops back within one port, on iWARP, whose overhead depends on how the
    /// adapter cuts its TCP stream, or on EFA, whose overhead is not published.
    pub fn of(path: &Path, size: u32) -> Option<Self> {
        Self::of_run(path, size, u32::MAX, 0.0)
    }

    /// The ceiling of a run on `qps` queue pairs that reached `gbps` in each direction. A limit that this
    /// figure disproves gives way to the next candidate for it; with none left, there is no ceiling.
    pub fn of_run(path: &Path, size: u32, qps: u32, gbps: f64) -> Option<Self> {
        if path.is_software() || path.is_one_port() || path.is_iwarp() || path.is_efa() {
            return None;
        }
        let holds = |limit: &f64| gbps <= IMPOSSIBLE * limit;
        // Queue pairs that look alike to a bond's hash ride one member.
        let is_one_flow = path.flow_label.is_some_and(|label| label != 0)
            || path.ends.local.gid.gid_type == GidType::RoceV1;
        let flows = if is_one_flow { 1.0 } else { f64::from(qps) };
        let ports = path.ends.map(|end| {
            let (member, full) = (end.port.data_gbps?, end.port.full_gbps()?);
            let rates = [full.min(flows * member), full, full.max(member)].into_iter();
            rates.chain(end.port.highest_gbps).map(|rate| rate * payload_share(path, size)).find(holds)
        });
        let link_gbps = ports.local?.min(ports.remote?);
        let mut ceiling = Self { gbps: link_gbps, link_gbps, pcie: None };
        for (host, end) in path.ends.each() {
            // A GPU's link that is below its best may only be idle, so only its best excuses a slow figure.
            let gpu_link = end.gpu.as_ref().and_then(|gpu| gpu.placement.best_gpu_link.as_ref());
            if let Some(limit) =
                gpu_link.map(|link| link.payload_gbps()).filter(|limit| holds(limit) && *limit < ceiling.gbps)
            {
                (ceiling.gbps, ceiling.pcie) = (limit, Some(host));
            }
            let Some((link, _)) = end.pcie() else { continue };
            let limit = PCIE_PACKETS.map(|bytes| link.payload_gbps_in(bytes)).into_iter().find(holds)?;
            if limit < ceiling.gbps {
                (ceiling.gbps, ceiling.pcie) = (limit, Some(host));
            }
        }
        Some(ceiling)
    }
}

/// Gives each port whose full rate a figure of `gbps` has disproved the higher rate that is claimed for it,
/// so that later runs are held to that too.
pub fn raise_disproved_rates(path: &mut Path, size: u32, gbps: f64) {
    let needed = gbps / payload_share(path, size) / IMPOSSIBLE;
    for port in [&mut path.ends.local.port, &mut path.ends.remote.port] {
        if port.full_gbps() < Some(needed) && Some(needed) <= port.highest_gbps {
            port.total_gbps = port.highest_gbps;
        }
    }
}

/// The share of a link's rate that is payload, in messages of `size` bytes.
fn payload_share(path: &Path, size: u32) -> f64 {
    let packets = size.div_ceil(path.mtu.bytes()).max(1);
    f64::from(size) / (f64::from(size) + f64::from(packets) * f64::from(overhead(path)))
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
