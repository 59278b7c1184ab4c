//! This machine's IP addresses, interfaces and routes, and name resolution with a time limit.

use super::timeout::run_one;
use super::tree::Node;
use crate::name::Name;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::time::Duration;

pub const RESOLVING: Duration = Duration::from_secs(10);

/// One IP address of an interface that is up.
#[derive(Clone, Debug)]
pub struct Address {
    pub ip: IpAddr,
    pub prefix_len: u8,
    pub interface: Name,
}

pub fn ip_of(address: &SockaddrStorage) -> Option<IpAddr> {
    let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
    v4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
}

pub fn addresses() -> Vec<Address> {
    let entries = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let up = entries.filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP));
    up.filter_map(|entry| {
        let prefix_len = match ip_of(entry.netmask.as_ref()?)? {
            IpAddr::V4(mask) => mask.to_bits().count_ones(),
            IpAddr::V6(mask) => mask.to_bits().count_ones(),
        };
        // An alias such as eth0:1 is an address of eth0.
        let interface = Name::new(entry.interface_name.split(':').next()?);
        Some(Address { ip: ip_of(entry.address.as_ref()?)?, prefix_len: prefix_len as u8, interface })
    })
    .collect()
}

pub fn interface_name(index: u32) -> Option<Name> {
    let name = nix::net::if_::if_indextoname(index).ok().filter(|name| !name.is_empty())?;
    Some(Name::new(&name.to_string_lossy()))
}

pub(super) fn sysfs_entry(interface: &Name) -> Node {
    Node::this_machine().at("sys/class/net").at(interface.as_str())
}

pub(super) fn is_vlan(interface: &Name) -> bool {
    let uevent = sysfs_entry(interface).at("uevent").text();
    uevent.is_some_and(|text| text.lines().any(|line| line == "DEVTYPE=vlan"))
}

/// The P_Key of an IPoIB interface.
pub(super) fn pkey(interface: &Name) -> Option<u16> {
    sysfs_entry(interface).at("pkey").hex()
}

/// An interface with no link shows 0, -1 or all ones as its speed.
pub(super) fn speed_gbps(sysfs_entry: &Node) -> Option<f64> {
    let mbps = sysfs_entry.at("speed").number::<u32>().filter(|mbps| (1..1 << 24).contains(mbps))?;
    Some(f64::from(mbps) / 1e3)
}

/// The interface's link-layer address, which is empty if it cannot be read.
pub(super) fn hardware_address(interface: &Name) -> Vec<u8> {
    let text = sysfs_entry(interface).at("address").text().unwrap_or_default();
    text.split(':').filter_map(|byte| u8::from_str_radix(byte, 16).ok()).collect()
}

/// Resolves `host` within `RESOLVING`, since the system's resolver has no time limit of its own.
pub fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let name = host.to_owned();
    let answer = run_one(move || (name, port).to_socket_addrs(), RESOLVING);
    Ok(answer.ok_or(io::ErrorKind::TimedOut)??.collect())
}

/// The address that the kernel would send from to reach `destination`. No packet is sent.
pub fn source_towards(destination: IpAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if destination.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((destination, rdmakit_verbs::ROCE_V2_PORT)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

pub fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(v4) => v4.is_link_local(),
        IpAddr::V6(v6) => v6.is_unicast_link_local(),
    }
}

/// How many leading bits two addresses share, if they are of one family.
pub fn common_prefix(a: IpAddr, b: IpAddr) -> Option<u32> {
    match (a, b) {
        (IpAddr::V4(a), IpAddr::V4(b)) => Some((a.to_bits() ^ b.to_bits()).leading_zeros()),
        (IpAddr::V6(a), IpAddr::V6(b)) => Some((a.to_bits() ^ b.to_bits()).leading_zeros()),
        _ => None,
    }
}

pub fn same_subnet(a: IpAddr, b: IpAddr, prefix_len: u8) -> bool {
    common_prefix(a, b) >= Some(prefix_len.into())
}

/// The first address of the subnet that `ip` is in.
pub fn network_of(ip: IpAddr, prefix_len: u8) -> IpAddr {
    let host_bits = u128::MAX.checked_shr(prefix_len.into()).unwrap_or(0);
    match ip {
        IpAddr::V4(v4) => Ipv4Addr::from_bits(v4.to_bits() & !(host_bits >> 96) as u32).into(),
        IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits() & !host_bits).into(),
    }
}
