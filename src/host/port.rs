//! One port of an RDMA device, as far as sysfs and verbs describe it. `Port` is saved in snapshots, so add
//! fields with defaults, and never rename, remove or retype one. `None` means unknown, never absent.

use super::bounded::at_most;
use super::routing::Source;
use crate::model::Op;
use crate::name::Name;
use rdmakit_verbs::ranking::GidRank;
use rdmakit_verbs::{Gid, GidType, LinkLayer, Mtu, PortState, Transport};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::IpAddr;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Port {
    pub number: u8,
    pub state: Option<PortState>,
    /// InfiniBand's number for the state of the physical link.
    pub physical_state: Option<u8>,
    pub link_layer: Option<LinkLayer>,
    /// The advertised rate: 40 for QDR. A software device has none, nor has a port that is down.
    pub rate_gbps: Option<f64>,
    /// The rate after line coding: 32 for QDR. Like `rate_gbps`, that of one member if the port is a bond.
    pub data_gbps: Option<f64>,
    /// What many queue pairs can get together, after line coding, if a bond or the driver says.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_gbps: Option<f64>,
    /// A higher rate that the driver or an interface claims. Snapshots leave it out, since only a test can
    /// bear it out.
    #[serde(skip)]
    pub(super) highest_gbps: Option<f64>,
    /// The bond that the port's interface is, lies on, or is a member of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bond: Option<Name>,
    /// InfiniBand's width and speed, such as `4X EDR`.
    pub lanes: Option<String>,
    pub active_mtu: Option<Mtu>,
    pub max_mtu: Option<Mtu>,
    pub lid: Option<u16>,
    pub sm_lid: Option<u16>,
    pub netdev: Option<Name>,
    /// Whether `gids` is the whole table.
    pub gids_read: bool,
    #[serde(deserialize_with = "at_most::<256, _, _>")]
    pub gids: Vec<GidSlot>,
    /// The GID table has no slots at all, as when RoCE is switched off. Empty slots are another matter.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub no_gid_slots: bool,
    /// InfiniBand's P_Keys that are in use, as pairs of table index and P_Key.
    #[serde(deserialize_with = "at_most::<256, _, _>", skip_serializing_if = "Vec::is_empty")]
    pub pkeys: Vec<(u16, u16)>,
    /// The link's error counters since they were last reset, without those at 0.
    pub errors: BTreeMap<Name, u64>,
    /// Set if verbs opened the device. Snapshots leave it out, since only a test needs it.
    #[serde(skip)]
    pub(super) opened: Option<OpenedDetails>,
}

/// What only an opened device tells about a port. `UsablePort` describes the fields.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct OpenedDetails {
    pub(super) transport: Transport,
    pub(super) global_route_required: bool,
    pub(super) partitions: Vec<(IpAddr, u16)>,
    pub(super) addresses: Vec<IpAddr>,
    pub(super) interfaces: Vec<Name>,
    pub(super) limits: Limits,
}

impl Port {
    pub fn is_ethernet(&self) -> bool {
        self.link_layer == Some(LinkLayer::Ethernet)
    }

    pub fn is_infiniband(&self) -> bool {
        self.link_layer == Some(LinkLayer::Infiniband)
    }

    pub fn physical_state_name(&self) -> Option<&'static str> {
        let names = ["sleep", "polling", "disabled", "training", "link up", "error recovery", "test"];
        names.get(usize::from(self.physical_state?).checked_sub(1)?).copied()
    }

    /// Also takes the port's interface from the GIDs. They name a bond where sysfs names only one member.
    pub(super) fn set_gids(&mut self, gids: Vec<GidSlot>, is_whole_table: bool) {
        self.netdev = gids.iter().find_map(|slot| slot.netdev.clone()).or(self.netdev.take());
        (self.gids, self.gids_read) = (gids, is_whole_table);
    }
}

/// An entry of a port's GID table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GidSlot {
    pub index: u8,
    pub gid: Gid,
    pub gid_type: GidType,
    pub netdev: Option<Name>,
    /// The prefix length of the GID's IP address, if an interface of this network namespace has it.
    pub prefix_len: Option<u8>,
    pub vlan: bool,
}

impl GidSlot {
    pub fn rank(&self) -> GidRank {
        GidRank::of(self.gid_type, self.gid)
    }

    pub fn is_link_local(&self) -> bool {
        self.rank().class.link_local
    }

    /// Whether this is the fe80:: GID that a port has even without an address. Unlike that one, an address in
    /// 169.254/16 is usable by applications, within its segment.
    pub fn is_ipv6_link_local(&self) -> bool {
        self.is_link_local() && self.gid.ip().is_ipv6()
    }

    /// Whether no interface here has this RoCE GID's address, as when a container sees the host's GIDs.
    /// Loopback answers on all of 127.0.0.0/8, but lists only one address.
    pub fn is_foreign(&self) -> bool {
        self.gid_type != GidType::Infiniband && self.prefix_len.is_none() && !self.gid.ip().is_loopback()
    }

    /// The address and interface with which the kernel looks up routes for this GID.
    pub fn source(&self) -> Option<Source> {
        let interface = self.netdev.clone().filter(|_| !self.is_ipv6_link_local())?;
        Some(Source { ip: self.gid.ip(), interface })
    }
}

/// The largest queues and messages that a port allows, and whether it has atomic operations.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub queue_depth: u32,
    pub cq_entries: u32,
    pub message_size: u32,
    pub atomics: bool,
    /// Set on EFA, where `message_size` holds for sends alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub srd: Option<SrdLimits>,
}

/// The largest read and write of an EFA device, if it has the operation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SrdLimits {
    pub read_size: Option<u32>,
    pub write_size: Option<u32>,
}

impl Limits {
    /// The largest message of `op`, or `None` if the device is EFA's and lacks that read or write.
    pub fn largest(self, op: Op) -> Option<u32> {
        match (self.srd, op) {
            (Some(srd), Op::Read) => srd.read_size,
            (Some(srd), Op::Write | Op::WriteImm) => srd.write_size,
            _ => Some(self.message_size),
        }
    }
    /// What both ends can do.
    pub fn common(self, other: Self) -> Self {
        Self {
            queue_depth: self.queue_depth.min(other.queue_depth),
            cq_entries: self.cq_entries.min(other.cq_entries),
            // Version 0.1.0 passes on the 0 that MANA's driver gives for an unknown limit.
            message_size: match (self.message_size, other.message_size) {
                (0, known) | (known, 0) => known,
                (ours, theirs) => ours.min(theirs),
            },
            atomics: self.atomics && other.atomics,
            // `None` is the smaller of two options.
            srd: self.srd.zip(other.srd).map(|(ours, theirs)| SrdLimits {
                read_size: ours.read_size.min(theirs.read_size),
                write_size: ours.write_size.min(theirs.write_size),
            }),
        }
    }
}
