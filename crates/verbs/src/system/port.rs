//! Querying a port through libibverbs: its state, its rate, and its GID and P_Key tables.

use super::abi::{self, ibv_gid_entry, ibv_port_attr};
use super::{Context, check};
use crate::{Gid, GidEntry, GidType, Lid, LinkLayer, Mtu, PkeyEntry, PortAttr, PortState, Result, Transport};
use zerocopy::transmute;

impl Context {
    fn raw_port(&self, port: u8) -> Result<ibv_port_attr> {
        // The exported function is the old entry point, which leaves the newer fields as it finds them.
        let mut attr = ibv_port_attr::default();
        // SAFETY: the type is that member's, and both calls write at most the struct that they are given.
        let code = unsafe {
            match self.extended::<abi::QueryPort>(abi::before_context::QUERY_PORT) {
                Some(query) => query(self.raw(), port, &mut attr, size_of::<ibv_port_attr>()),
                None => (self.library().ibv_query_port)(self.raw(), port, &mut attr),
            }
        };
        check("ibv_query_port", code)?;
        Ok(attr)
    }

    fn link_layer(&self, attr: &ibv_port_attr) -> LinkLayer {
        match (attr.link_layer, self.attr().transport) {
            (abi::IBV_LINK_LAYER_ETHERNET, _) => LinkLayer::Ethernet,
            // Drivers from before RoCE leave it unspecified.
            (abi::IBV_LINK_LAYER_INFINIBAND, _)
            | (abi::IBV_LINK_LAYER_UNSPECIFIED, Transport::Infiniband) => LinkLayer::Infiniband,
            _ => LinkLayer::Unknown,
        }
    }

    pub(crate) fn query_port(&self, port: u8) -> Result<PortAttr> {
        let attr = self.raw_port(port)?;
        let link_layer = self.link_layer(&attr);
        let mtu = |code: u32| Mtu::at_most(128 << code.min(16));
        let speed = if attr.active_speed_ex != 0 { attr.active_speed_ex } else { attr.active_speed.into() };
        let rate_gbps = data_rate(attr.active_width, speed, link_layer);
        let nominal = data_rate(attr.active_width, speed, LinkLayer::Ethernet);
        let coding = rate_gbps.zip(nominal).map_or(1.0, |(data, nominal)| data / nominal);
        Ok(PortAttr {
            state: match attr.state {
                abi::IBV_PORT_DOWN => PortState::Down,
                abi::IBV_PORT_INIT => PortState::Init,
                abi::IBV_PORT_ARMED => PortState::Armed,
                abi::IBV_PORT_ACTIVE | abi::IBV_PORT_ACTIVE_DEFER => PortState::Active,
                _ => PortState::Unknown,
            },
            link_layer,
            active_mtu: mtu(attr.active_mtu),
            max_mtu: mtu(attr.max_mtu),
            // MANA's driver long left the limit at 0.
            max_message_size: if attr.max_msg_sz == 0 { 1 << 31 } else { attr.max_msg_sz },
            lid: Lid(attr.lid),
            sm_lid: Lid(attr.sm_lid),
            global_route_required: link_layer == LinkLayer::Ethernet
                || attr.flags & abi::IBV_QPF_GRH_REQUIRED != 0,
            rate_gbps,
            total_gbps: self.nominal_total_gbps(port).map(|total| total * coding),
        })
    }

    /// The rate of all the port's links before line coding. rdma-core has had the call since release 62.
    fn nominal_total_gbps(&self, port: u8) -> Option<f64> {
        let (query, mut tenths) = (self.library().ibv_query_port_speed?, 0);
        // SAFETY: the call writes one number.
        let code = unsafe { query(self.raw(), port.into(), &mut tenths) };
        (code == 0 && (1..1 << 20).contains(&tenths)).then(|| tenths as f64 / 10.0)
    }

    pub(crate) fn gid_table(&self, port: u8) -> Result<Vec<GidEntry>> {
        let attr = self.raw_port(port)?;
        let link_layer = self.link_layer(&attr);
        // A path names its GID in eight bits, so later slots are of no use.
        let slots = (0..=u8::MAX).take(usize::try_from(attr.gid_tbl_len).unwrap_or(0));
        let entries = slots.filter_map(|index| self.gid_entry(port, index, link_layer));
        Ok(entries.filter(|entry| !is_unused(entry.gid)).collect())
    }

    /// `None` for a slot that cannot be read: it is empty, or belongs to another network namespace.
    fn gid_entry(&self, port: u8, index: u8, link_layer: LinkLayer) -> Option<GidEntry> {
        let Some(query) = self.library()._ibv_query_gid_ex else {
            return self.gid_entry_of_old_library(port, index, link_layer);
        };
        let mut entry = ibv_gid_entry::default();
        // SAFETY: the call writes at most the size that it is given.
        let code =
            unsafe { query(self.raw(), port.into(), index.into(), &mut entry, 0, size_of_val(&entry)) };
        (code == 0).then(|| GidEntry {
            index,
            gid: gid(entry.gid),
            gid_type: match entry.gid_type {
                abi::IBV_GID_TYPE_IB => GidType::Infiniband,
                abi::IBV_GID_TYPE_ROCE_V1 => GidType::RoceV1,
                abi::IBV_GID_TYPE_ROCE_V2 => GidType::RoceV2,
                _ => GidType::Unknown,
            },
            ifindex: Some(entry.ndev_ifindex).filter(|&ifindex| ifindex != 0),
        })
    }

    /// Before rdma-core 32 only sysfs knew a GID's type and interface.
    fn gid_entry_of_old_library(&self, port: u8, index: u8, link_layer: LinkLayer) -> Option<GidEntry> {
        let mut raw = [0; 2];
        // SAFETY: the call writes one GID.
        let code = unsafe { (self.library().ibv_query_gid)(self.raw(), port, index.into(), &mut raw) };
        let attribute = |name: &str| {
            std::fs::read_to_string(self.sysfs.join(format!("ports/{port}/gid_attrs/{name}/{index}"))).ok()
        };
        (code == 0).then(|| GidEntry {
            index,
            gid: gid(raw),
            gid_type: match link_layer {
                LinkLayer::Ethernet if attribute("types").is_some_and(|text| text.contains("v2")) => {
                    GidType::RoceV2
                }
                LinkLayer::Ethernet => GidType::RoceV1,
                _ => GidType::Infiniband,
            },
            ifindex: attribute("ndevs").and_then(|name| nix::net::if_::if_nametoindex(name.trim()).ok()),
        })
    }

    pub(crate) fn pkey_table(&self, port: u8) -> Result<Vec<PkeyEntry>> {
        let entries = (0..self.raw_port(port)?.pkey_tbl_len).filter_map(|index| {
            let mut pkey = 0;
            // SAFETY: the call writes one P_Key.
            let code = unsafe { (self.library().ibv_query_pkey)(self.raw(), port, index.into(), &mut pkey) };
            (code == 0).then_some(PkeyEntry { index, pkey: u16::from_be(pkey) })
        });
        // The top bit is only the kind of membership.
        Ok(entries.filter(|entry| entry.pkey & 0x7fff != 0).collect())
    }
}

pub(super) fn gid(raw: [u64; 2]) -> Gid {
    let octets: [u8; 16] = transmute!(raw);
    octets.into()
}

/// Unused slots read as zeros, or on InfiniBand as the subnet prefix alone.
fn is_unused(gid: Gid) -> bool {
    let [prefix, id] = transmute!(gid.octets());
    let (prefix, id): ([u8; 8], [u8; 8]) = (prefix, id);
    id == [0; 8] && (prefix == [0; 8] || prefix[0] == 0xfe)
}

/// The rate left for packets. InfiniBand's speeds are named before line coding, while Ethernet
/// drivers pick the width and speed whose nominal product is the Ethernet rate.
fn data_rate(width: u8, speed: u32, link_layer: LinkLayer) -> Option<f64> {
    let lanes = match width {
        1 => 1.0,
        2 => 4.0,
        4 => 8.0,
        8 => 12.0,
        16 => 2.0,
        _ => return None,
    };
    let (nominal, after_coding) = match speed {
        1 => (2.5, 2.0),
        2 => (5.0, 4.0),
        4 => (10.0, 8.0),
        8 => (10.0, 10.0),
        16 => (14.0, 14.0625 * 64.0 / 66.0),
        32 => (25.0, 25.0),
        64 => (50.0, 50.0),
        128 => (100.0, 100.0),
        256 => (200.0, 200.0),
        _ => return None,
    };
    Some(lanes * if link_layer == LinkLayer::Infiniband { after_coding } else { nominal })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_coding_counts_on_infiniband_only() {
        assert_eq!(data_rate(2, 4, LinkLayer::Infiniband), Some(32.0));
        assert_eq!(data_rate(2, 4, LinkLayer::Ethernet), Some(40.0));
        assert_eq!(data_rate(2, 16, LinkLayer::Infiniband).map(|rate| (rate * 10.0).round()), Some(545.0));
        assert_eq!(data_rate(16, 64, LinkLayer::Infiniband), Some(100.0));
        assert_eq!(data_rate(2, 128, LinkLayer::Ethernet), Some(400.0));
        assert_eq!(data_rate(0, 0, LinkLayer::Ethernet), None);
    }

    #[test]
    fn both_forms_of_an_unused_slot_are_recognised() {
        let unused = |text: &str| is_unused(text.parse::<std::net::IpAddr>().unwrap().into());
        assert!(unused("::") && unused("fe80::"));
        assert!(!unused("fe80::1") && !unused("10.0.0.1") && !unused("2001:db8::"));
    }
}
