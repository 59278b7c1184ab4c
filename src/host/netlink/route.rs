//! Reads routes, routing rules and VRF membership over netlink. /proc shows only the main table, and no rule.

use super::{ask, attribute, exchange};
use netlink_packet_core::{DefaultMessage, DefaultNla, NLM_F_DUMP, Nla};
use netlink_sys::protocols::NETLINK_ROUTE;
use std::io;
use std::net::IpAddr;

// From linux/rtnetlink.h, linux/fib_rules.h and linux/if_link.h.
const RTM_F_LOOKUP_TABLE: u32 = 0x1000;
const RTM_F_FIB_MATCH: u32 = 0x2000;
const RTA_VIA: u16 = 18;
const FR_ACT_TO_TBL: u8 = 1;
const FIB_RULE_INVERT: u32 = 2;
const FRA_SRC: u16 = 2;
const FRA_IIFNAME: u16 = 3;
const FRA_TABLE: u16 = 15;
const FRA_OIFNAME: u16 = 17;
/// A rule's mark, protocol, ports and DSCP. RDMA's lookup has none of them.
const FRA_OTHER_SELECTORS: [u16; 5] = [10, 22, 23, 24, 25];
const IFLA_INFO_SLAVE_KIND: u16 = 4;
const IFLA_INFO_SLAVE_DATA: u16 = 5;
const IFLA_VRF_PORT_TABLE: u16 = 1;
/// The length of `rtmsg` and of `fib_rule_hdr`, which have the same layout.
const HEADER: usize = 12;
const LINK_HEADER: usize = 16;

/// A route of any table, or the answer to a lookup.
pub(in crate::host) struct Entry {
    pub table: u32,
    /// One of the kernel's `RTN_` values.
    pub kind: u8,
    pub network: IpAddr,
    pub prefix_len: u8,
    pub metric: u32,
    /// Pairs of interface index and gateway.
    pub next_hops: Vec<(u32, Option<IpAddr>)>,
}

/// A rule that sends lookups to `table` by their source address or their outgoing interface.
pub(in crate::host) struct Rule {
    pub ipv4: bool,
    pub source: Option<(IpAddr, u8)>,
    pub interface: Option<String>,
    pub table: u32,
}

fn number(list: &[u8], kind: u16) -> Option<u32> {
    Some(u32::from_ne_bytes(attribute(list, kind)?.try_into().ok()?))
}

fn text(list: &[u8], kind: u16) -> Option<&str> {
    Some(str::from_utf8(attribute(list, kind)?).ok()?.trim_end_matches('\0'))
}

fn ip(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(v4) => v4.octets().into(),
        IpAddr::V6(v6) => v6.octets().into(),
    }
}

/// `RTA_VIA` holds a gateway of the other address family, after that family's number.
fn gateway(list: &[u8]) -> Option<IpAddr> {
    ip(attribute(list, libc::RTA_GATEWAY).or_else(|| attribute(list, RTA_VIA)?.get(2..))?)
}

/// Each `rtnexthop` is a length, two bytes of flags, an interface index, and attributes.
fn multipath(mut hops: &[u8]) -> Vec<(u32, Option<IpAddr>)> {
    let next = || {
        let &[low, high, _, _, a, b, c, d] = hops.first_chunk()?;
        let len = usize::from(u16::from_ne_bytes([low, high]));
        let hop = (u32::from_ne_bytes([a, b, c, d]), gateway(hops.get(8..len)?));
        hops = hops.get(len..)?;
        Some(hop)
    };
    std::iter::from_fn(next).collect()
}

fn entry(message: &[u8]) -> Option<Entry> {
    let (&[family, prefix_len, _, _, table, _, _, kind, ..], list) = message.split_first_chunk::<HEADER>()?;
    let everywhere = match family.into() {
        libc::AF_INET => IpAddr::from([0u8; 4]),
        libc::AF_INET6 => IpAddr::from([0u8; 16]),
        _ => return None,
    };
    let single = number(list, libc::RTA_OIF).map(|index| vec![(index, gateway(list))]);
    Some(Entry {
        table: number(list, libc::RTA_TABLE).unwrap_or(table.into()),
        kind,
        network: attribute(list, libc::RTA_DST).and_then(ip).unwrap_or(everywhere),
        prefix_len,
        metric: number(list, libc::RTA_PRIORITY).unwrap_or(0),
        next_hops: single.or(attribute(list, libc::RTA_MULTIPATH).map(multipath)).unwrap_or_default(),
    })
}

/// `ip route get TO [from SOURCE] [oif INDEX]`, or `None` if no route matches. The entry's network is that of
/// the route that matched, and its next hop is the one that the kernel chose.
pub(in crate::host) fn lookup(
    to: IpAddr,
    from: Option<IpAddr>,
    interface: Option<u32>,
) -> io::Result<Option<Entry>> {
    let get = |flags: u32| {
        let (family, bits) = if to.is_ipv4() { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
        let start = [family as u8, bits, if from.is_some() { bits } else { 0 }, 0, 0, 0, 0, 0];
        // Only IPv4 needs to be asked for the table, and newer kernels refuse the flag for IPv6.
        let flags = if to.is_ipv4() { flags | RTM_F_LOOKUP_TABLE } else { flags };
        let mut payload = [&start[..], &flags.to_ne_bytes()].concat();
        let attributes = [
            Some((libc::RTA_DST, octets(to))),
            from.map(|from| (libc::RTA_SRC, octets(from))),
            interface.map(|index| (libc::RTA_OIF, index.to_ne_bytes().into())),
        ];
        for (kind, value) in attributes.into_iter().flatten() {
            DefaultNla::new(kind, value).emit(&mut payload).map_err(io::Error::other)?;
        }
        let replies = exchange(NETLINK_ROUTE, DefaultMessage::new(libc::RTM_GETROUTE, payload), 0)?;
        replies.first().and_then(|reply| entry(reply)).ok_or(io::Error::from(io::ErrorKind::InvalidData))
    };
    // Given an interface and no route, a plain IPv4 lookup succeeds, by assuming that the peer is on the
    // link. Asking for the route that matched fails instead.
    let matched = match get(RTM_F_FIB_MATCH) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENETUNREACH | libc::EHOSTUNREACH)) => {
            return Ok(None);
        }
        other => other?,
    };
    Ok(Some(Entry { network: matched.network, prefix_len: matched.prefix_len, ..get(0)? }))
}

fn dump(command: u16) -> io::Result<Vec<Vec<u8>>> {
    exchange(NETLINK_ROUTE, DefaultMessage::new(command, vec![0; HEADER]), NLM_F_DUMP)
}

/// The routes of every table.
pub(in crate::host) fn all() -> io::Result<Vec<Entry>> {
    Ok(dump(libc::RTM_GETROUTE)?.iter().filter_map(|message| entry(message)).collect())
}

/// The rules that RDMA's lookups can match.
pub(in crate::host) fn rules() -> io::Result<Vec<Rule>> {
    Ok(dump(libc::RTM_GETRULE)?.iter().filter_map(|message| rule(message)).collect())
}

fn rule(message: &[u8]) -> Option<Rule> {
    let (&[family, _, source_len, tos, table, _, _, action, flags @ ..], list) =
        message.split_first_chunk::<HEADER>()?;
    let applies = matches!(family.into(), libc::AF_INET | libc::AF_INET6)
        && (action, tos) == (FR_ACT_TO_TBL, 0)
        && u32::from_ne_bytes(flags) & FIB_RULE_INVERT == 0
        && text(list, FRA_IIFNAME).is_none_or(|name| name == "lo")
        && FRA_OTHER_SELECTORS.iter().all(|&kind| attribute(list, kind).is_none());
    applies.then(|| Rule {
        ipv4: i32::from(family) == libc::AF_INET,
        source: attribute(list, FRA_SRC).and_then(ip).map(|network| (network, source_len)),
        interface: text(list, FRA_OIFNAME).map(Into::into),
        table: number(list, FRA_TABLE).unwrap_or(table.into()),
    })
}

/// The interface index and the routing table of the VRF that `interface` is a member of.
pub(in crate::host) fn vrf_of(interface: u32) -> Option<(u32, u32)> {
    let link = [&[0; 4][..], &interface.to_ne_bytes(), &[0; 8]].concat();
    let reply = ask(NETLINK_ROUTE, DefaultMessage::new(libc::RTM_GETLINK, link))?;
    let list = reply.get(LINK_HEADER..)?;
    let info = attribute(list, libc::IFLA_LINKINFO)
        .filter(|info| text(info, IFLA_INFO_SLAVE_KIND) == Some("vrf"))?;
    number(list, libc::IFLA_MASTER).zip(number(attribute(info, IFLA_INFO_SLAVE_DATA)?, IFLA_VRF_PORT_TABLE))
}
