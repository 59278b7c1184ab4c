//! Which GID and which partition to prefer. The channel and the rdmakit program share these rules, so that a
//! test runs where the channel would.

use crate::{Gid, GidType};
use std::net::IpAddr;

/// The bit of a P_Key that marks a full member. The other bits are the partition's number.
pub const FULL_MEMBER: u16 = 0x8000;

/// What keeps a GID's packets from crossing a router. Lower is better, field by field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GidClass {
    /// RoCE v1 has no IP header.
    pub roce_v1: bool,
    /// Never set on InfiniBand, whose default subnet prefix only looks like a link-local address.
    pub link_local: bool,
}

/// How good a GID is, before anything is known of the peer. Lower is better, field by field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GidRank {
    /// Outranks anything that a caller knows of routes or speeds.
    pub class: GidClass,
    /// Only breaks ties.
    pub ipv6: bool,
}

impl GidRank {
    /// The rank of one GID. A pair of GIDs ranks as the worse of the two, which is their `max`.
    pub fn of(gid_type: GidType, gid: Gid) -> Self {
        let link_local = match gid.ip() {
            _ if gid_type == GidType::Infiniband => false,
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        };
        let class = GidClass { roce_v1: gid_type == GidType::RoceV1, link_local };
        Self { class, ipv6: gid.ip().is_ipv6() }
    }
}

/// Whether ports with these P_Keys can talk. Two limited members cannot.
pub fn pkeys_match(ours: u16, theirs: u16) -> bool {
    (ours ^ theirs) & !FULL_MEMBER == 0 && (ours | theirs) & FULL_MEMBER != 0
}

/// The index of the P_Key to use, given our table as pairs of index and P_Key, and the peer's P_Keys.
///
/// The highest partition that the ports share wins, which is the default one if they share that. Each end
/// reaches the same partition alone, so swapping the arguments gives the peer's index. The channel's
/// handshake relies on this rule, so its results must never change.
pub fn pkey_index(ours: &[(u16, u16)], theirs: impl Iterator<Item = u16> + Clone) -> Option<u16> {
    let usable = ours.iter().filter(|&&(_, pkey)| theirs.clone().any(|other| pkeys_match(pkey, other)));
    usable.max_by_key(|(_, pkey)| (pkey & !FULL_MEMBER, *pkey)).map(|&(index, _)| index)
}

/// [`pkey_index`] at both ends, ours first, for a caller that has both tables.
pub fn pkey_indexes(ours: &[(u16, u16)], theirs: &[(u16, u16)]) -> Option<(u16, u16)> {
    let index = |near, far: &[(u16, u16)]| pkey_index(near, far.iter().map(|&(_, pkey)| pkey));
    index(ours, theirs).zip(index(theirs, ours))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn roce_v2_comes_first_then_routable_addresses_then_ipv4() {
        let rank = |gid_type, ip: &str| GidRank::of(gid_type, ip.parse::<IpAddr>().unwrap().into());
        let best_first = ["192.0.2.1", "2001:db8::1", "169.254.0.1", "fe80::1"];
        let ranks =
            [GidType::RoceV2, GidType::RoceV1].map(|gid_type| best_first.map(|ip| rank(gid_type, ip)));
        assert!(ranks.as_flattened().is_sorted_by(|better, worse| better < worse));
        assert!(!rank(GidType::Infiniband, "fe80::1").class.link_local);
    }

    #[test]
    fn both_ends_choose_the_highest_shared_partition() {
        // Both are only limited members of the default partition, so they cannot talk on it.
        let a = [(0, 0x7fff), (1, 0x8002), (2, 0x0005)];
        let b = [(0, 0x8005), (3, 0x7fff), (4, 0x8002)];
        assert_eq!(pkey_indexes(&a, &b), Some((2, 0)));
        assert_eq!(pkey_indexes(&a, &[(0, 0x7fff), (1, 0x8009)]), None);
        // A port that is in one partition both ways uses its full membership.
        assert_eq!(pkey_indexes(&[(0, 0x8005), (1, 0x0005)], &b), Some((0, 0)));
    }
}
