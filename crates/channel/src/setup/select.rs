//! Chooses the device, port, GID and partitions for the local IP address of the set-up connection.

use super::endpoint::NO_IMMEDIATE;
use crate::{Error, Result};
use rdmakit_verbs::ranking::{FULL_MEMBER, GidRank, pkeys_match};
use rdmakit_verbs::{Context, Device, GidEntry, GidType, PortState, Transport};
use std::net::IpAddr;

/// A port of an adapter that can reach the peer.
pub(super) struct SelectedPort {
    pub(super) context: Context,
    pub(super) number: u8,
    pub(super) gid: GidEntry,
    /// Pairs of index and P_Key.
    pub(super) partitions: Vec<(u16, u16)>,
}

/// How well a GID matches an address, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    /// The GID is the address.
    Roce(GidRank),
    /// The address is on this port's IP-over-InfiniBand interface.
    Ipoib,
    /// InfiniBand needs no IP address, so any port may do.
    AnyInfiniband,
}

/// The port and the partition of an IP-over-InfiniBand interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Ipoib {
    port_guid: [u8; 8],
    pkey: u16,
}

impl Ipoib {
    fn with_address(local: IpAddr) -> Option<Self> {
        let interface = nix::ifaddrs::getifaddrs().ok()?.find(|entry| {
            let Some(address) = &entry.address else { return false };
            let v4 = address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
            v4.or(address.as_sockaddr_in6().map(|v6| v6.ip().into())) == Some(local)
        })?;
        // An alias such as ib0:1 has no folder of its own.
        let name = interface.interface_name.split(':').next()?;
        let read = |file| std::fs::read_to_string(format!("/sys/class/net/{name}/{file}")).ok();
        Self::parse(&read("address")?, &read("pkey")?)
    }

    /// Reads the interface's sysfs files. The hardware address has 20 bytes, and ends with the port's GUID.
    fn parse(address: &str, pkey: &str) -> Option<Self> {
        let bytes = address.trim().split(':').map(|byte| u8::from_str_radix(byte, 16).ok());
        let port_guid = bytes.collect::<Option<Vec<_>>>()?.get(12..)?.try_into().ok()?;
        Some(Self { port_guid, pkey: u16::from_str_radix(pkey.trim().strip_prefix("0x")?, 16).ok()? })
    }
}

fn fit(gid_type: GidType, gid: rdmakit_verbs::Gid, local: IpAddr, ipoib: Option<Ipoib>) -> Option<Fit> {
    match gid_type {
        GidType::RoceV1 | GidType::RoceV2 if gid.ip() == local => Some(Fit::Roce(GidRank::of(gid_type, gid))),
        GidType::Infiniband => match ipoib {
            Some(ipoib) => (gid.octets()[8..] == ipoib.port_guid).then_some(Fit::Ipoib),
            None => Some(Fit::AnyInfiniband),
        },
        _ => None,
    }
}

/// Fails unless this host has an RDMA device, and has the one called `name` if that is given.
pub(super) fn require_device(name: Option<&str>) -> Result<()> {
    let reason = match (Device::list(), name) {
        (Ok(devices), _) if devices.is_empty() => "libibverbs lists none".into(),
        (Ok(devices), Some(name)) if devices.iter().all(|device| device.name() != name) => {
            return Err(Error::UnknownDevice { name: name.into() });
        }
        (Ok(_), _) => return Ok(()),
        (Err(error), _) if error.raw_os_error() == Some(nix::libc::ENOSYS) => {
            "the kernel's RDMA modules are not loaded".into()
        }
        (Err(error), _) => error.to_string(),
    };
    Err(Error::NoAdapter { reason })
}

/// The best active port for `local`, among all devices or the one called `name`.
pub(super) fn port_for(local: IpAddr, name: Option<&str>) -> Result<SelectedPort> {
    let devices = match Device::list() {
        // The kernel has no RDMA support.
        Err(error) if error.raw_os_error() == Some(nix::libc::ENOSYS) => Vec::new(),
        devices => devices?,
    };
    let ipoib = Ipoib::with_address(local);
    let chosen = devices.iter().filter(|device| name.is_none_or(|name| name == device.name()));
    let mut outcomes: Vec<_> = chosen.map(|device| candidates(device, local, ipoib)).collect();
    // One broken device must not hide a working one.
    let found = outcomes.iter_mut().flatten().flat_map(std::mem::take);
    match found.min_by_key(|(fit, _)| *fit) {
        Some((_, port)) => Ok(port),
        None => Err(no_port_error(outcomes.into_iter().map(Result::err).collect(), local, name)),
    }
}

/// The likeliest reason why no port was found. `errors` has an entry for each device that was looked at.
fn no_port_error(errors: Vec<Option<Error>>, address: IpAddr, name: Option<&str>) -> Error {
    // A broken device may be the one with the address. A device of the wrong kind matters only if all are.
    let likelihood = |error: &Option<Error>| match error {
        Some(Error::Unsupported(_)) => 0,
        None => 1,
        Some(_) => 2,
    };
    match (errors.into_iter().max_by_key(likelihood), name) {
        (Some(Some(error)), _) => error,
        (None, Some(name)) => Error::UnknownDevice { name: name.into() },
        _ => Error::NoDevice { address },
    }
}

fn candidates(device: &Device, local: IpAddr, ipoib: Option<Ipoib>) -> Result<Vec<(Fit, SelectedPort)>> {
    let context = device.open()?;
    if context.attr().transport != Transport::Infiniband {
        return Err(NO_IMMEDIATE);
    }
    let mut found = Vec::new();
    for number in 1..=context.attr().ports {
        if context.query_port(number)?.state != PortState::Active {
            continue;
        }
        let gids = context.gid_table(number)?.into_iter();
        let fitting = gids.filter_map(|entry| Some((fit(entry.gid_type, entry.gid, local, ipoib)?, entry)));
        if let Some((fit, gid)) = fitting.min_by_key(|(fit, _)| *fit) {
            let mut partitions: Vec<_> =
                context.pkey_table(number)?.iter().map(|entry| (entry.index, entry.pkey)).collect();
            partitions
                .retain(|&(_, pkey)| ipoib.is_none_or(|ipoib| pkeys_match(pkey, ipoib.pkey | FULL_MEMBER)));
            found.push((fit, SelectedPort { context: context.clone(), number, gid, partitions }));
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gid_with_the_address_wins_and_roce_v2_comes_first() {
        let ip = |text: &str| text.parse::<IpAddr>().unwrap();
        let rank = |kind, gid, ipoib| fit(kind, ip(gid).into(), ip("192.0.2.1"), ipoib);
        assert_eq!(rank(GidType::RoceV2, "192.0.2.9", None), None);
        let ranks = [
            rank(GidType::RoceV2, "192.0.2.1", None),
            rank(GidType::RoceV1, "192.0.2.1", None),
            rank(GidType::Infiniband, "fe80::1", None),
        ];
        assert!(ranks.map(Option::unwrap).is_sorted_by(|better, worse| better < worse));

        let address = "00:00:10:49:fe:80:00:00:00:00:00:00:00:02:c9:03:00:aa:bb:01\n";
        let ipoib = Ipoib::parse(address, "0x8003\n");
        assert_eq!(ipoib.unwrap().pkey, 0x8003);
        assert_eq!(rank(GidType::Infiniband, "fe80::2:c903:aa:bb01", ipoib), Some(Fit::Ipoib));
        assert_eq!(rank(GidType::Infiniband, "fe80::2:c903:aa:bb02", ipoib), None);
        assert_eq!(Ipoib::parse("52:54:00:12:34:56", "0xffff"), None);
    }

    #[test]
    fn the_lack_of_a_port_is_put_down_to_its_likeliest_cause() {
        let why =
            |errors: &[Option<Error>], name| no_port_error(errors.to_vec(), [192, 0, 2, 1].into(), name);
        let broken = Error::from(rdmakit_verbs::Error::Invalid("broken"));
        assert!(matches!(why(&[], None), Error::NoDevice { .. }));
        assert!(matches!(why(&[], Some("mxl5_0")), Error::UnknownDevice { .. }));
        assert!(matches!(why(&[None], Some("mlx5_0")), Error::NoDevice { .. }));
        assert!(matches!(why(&[Some(NO_IMMEDIATE)], None), Error::Unsupported(_)));
        assert!(matches!(why(&[None, Some(NO_IMMEDIATE)], None), Error::NoDevice { .. }));
        assert!(matches!(why(&[Some(broken), None, Some(NO_IMMEDIATE)], None), Error::Device(_)));
    }
}
