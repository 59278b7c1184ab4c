//! Finds the network interface that has the soft device's address.

use super::socket::socket_address;
use nix::net::if_::{InterfaceFlags, if_nametoindex};
use std::net::SocketAddr;

pub(super) struct Interface {
    pub(super) name: String,
    pub(super) index: Option<u32>,
    pub(super) running: bool,
    /// The address that was looked up, with the scope that a link-local one needs.
    pub(super) address: SocketAddr,
}

impl Interface {
    /// The interface that has `wanted`'s IP address. Loopback has all of 127.0.0.0/8.
    pub(super) fn with_address(wanted: SocketAddr) -> Option<Self> {
        nix::ifaddrs::getifaddrs().ok()?.find_map(|entry| {
            let found = socket_address(entry.address.as_ref()?)?;
            let address = match (wanted, found) {
                (SocketAddr::V6(mut wanted), SocketAddr::V6(found))
                    if wanted.ip() == found.ip() && [0, found.scope_id()].contains(&wanted.scope_id()) =>
                {
                    wanted.set_scope_id(found.scope_id());
                    wanted.into()
                }
                (SocketAddr::V4(ours), SocketAddr::V4(found))
                    if ours.ip() == found.ip() || ours.ip().is_loopback() && found.ip().is_loopback() =>
                {
                    wanted
                }
                _ => return None,
            };
            Some(Self {
                index: if_nametoindex(entry.interface_name.as_str()).ok(),
                running: entry.flags.contains(InterfaceFlags::IFF_RUNNING),
                name: entry.interface_name,
                address,
            })
        })
    }
}
