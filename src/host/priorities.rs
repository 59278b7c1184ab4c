//! Which Ethernet priority each DSCP travels in on an interface, and which of those priorities are lossless.
//! This is the host's view. The switches may map and pause otherwise.

use super::bounded::at_most;
use super::netlink::dcb;
use super::timeout::{DEVICE_TIMEOUT, run_one};
use super::tree::Node;
use super::wires;
use crate::name::Name;
use serde::{Deserialize, Serialize};

/// Pairs of DSCP and priority. The map is empty if it is unknown, or if the VLAN tag sets the priority.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DscpMap(#[serde(deserialize_with = "at_most::<256, _, _>")] pub Vec<(u8, u8)>);

impl DscpMap {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The priority of `dscp`. Of several entries the highest counts. With none, drivers take either
    /// priority 0 or the DSCP's top three bits, so the answer is known only where those agree.
    pub fn priority(&self, dscp: u8) -> Option<u8> {
        let mapped = self.0.iter().filter(|&&(key, priority)| key == dscp && priority < 8);
        mapped.map(|&(_, priority)| priority).max().or((dscp < 8 && !self.is_empty()).then_some(0))
    }

    /// The DSCPs whose priority is in the mask `pfc`, as a bit for each.
    pub fn lossless(&self, pfc: u8) -> u64 {
        let is_lossless = |&dscp: &u8| self.priority(dscp).is_some_and(|priority| pfc >> priority & 1 == 1);
        (0..64).filter(is_lossless).map(|dscp| 1 << dscp).sum()
    }
}

/// The traffic class to suggest for a set of `lossless` DSCPs: the default if that is lossless, then those
/// that fabrics usually keep for RoCE, then the lowest.
pub fn likely_class(lossless: u64) -> Option<u8> {
    let dscp = [0, 26, 24, 40].into_iter().chain(0..64u8).find(|dscp| lossless >> dscp & 1 == 1)?;
    Some(class_of(dscp))
}

/// The traffic class for a DSCP. Its low bits mark the packets as ECN-capable, except in the default class.
pub fn class_of(dscp: u8) -> u8 {
    if dscp == 0 { 0 } else { dscp << 2 | 2 }
}

/// An interface's priority flow control (PFC) and DSCP map. `serve` sends this, so only add optional fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Priorities {
    /// A bit for each priority that has PFC.
    pub pfc: u8,
    pub dscp_map: DscpMap,
}

impl Priorities {
    /// The settings of the hardware under `interface`. They are unknown if a bond's members disagree.
    pub fn under(interface: &Name) -> Option<Self> {
        let wires = wires::under(&Node::this_machine(), interface);
        let read =
            move || wires.iter().map(|wire| dcb::priorities(wire.as_str())).collect::<Option<Vec<_>>>();
        let mut all = run_one(read, DEVICE_TIMEOUT)??;
        all.pop().filter(|last| all.iter().all(|other| other == last))
    }

    pub fn lossless(&self) -> u64 {
        self.dscp_map.lossless(self.pfc)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_likely_class_is_a_usual_one_among_the_lossless() {
        let by_top_bits = DscpMap((0..64).map(|dscp| (dscp, dscp >> 3)).collect());
        let classes = [0, 1 << 3, 1 << 4, 1 << 5, 0xff].map(|pfc| likely_class(by_top_bits.lossless(pfc)));
        assert_eq!(classes, [None, Some(106), Some(130), Some(162), Some(0)]);
        assert_eq!(DscpMap::default().lossless(0xff), 0);
        let sparse = DscpMap(vec![(24, 1), (24, 3), (26, 200), (99, 3)]);
        assert_eq!([0, 24, 26].map(|dscp| sparse.priority(dscp)), [Some(0), Some(3), None]);
        assert_eq!(likely_class(sparse.lossless(1 << 3)), Some(98));
    }
}
