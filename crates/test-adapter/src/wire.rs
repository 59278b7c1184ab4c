//! The test adapter's fabric: which packets reach which port, and the sockets that carry them between
//! processes.
//!
//! Each queue pair has a Unix datagram socket whose abstract name holds its fabric, host and number. These
//! push back instead of dropping, as a lossless network does, and need no port, file or privilege.

use crate::port::Port;
use crate::profile::GidType;
use crate::rule::{Rule, Verb};
use crate::settings::Settings;
use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr, sockopt};
use rdmakit_verbs::internal_unstable_engine::PACKET_OVERHEAD;
use std::io::IoSlice;
use std::net::Ipv6Addr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Room for an envelope and the engine's largest batch.
pub(crate) const DATAGRAM: usize = size_of::<Envelope>() + (64 << 10);
/// Enough in flight to last through a time slice. The kernel grants no more than its limit.
const SEND_BUFFER: usize = 2 << 20;
const FULL_MEMBER: u16 = 0x8000;

/// What goes before each batch of packets: the headers below the transport's, and those of the
/// sender's settings that must agree with the receiver's.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Envelope {
    pub(crate) source: [u8; 16],
    pub(crate) target: [u8; 16],
    pub(crate) source_qp: u32,
    pub(crate) packet_len: u32,
    pub(crate) mtu: u32,
    pub(crate) black_hole_above: u32,
    /// On SRD: the Q_Key, and whether the sender has posted a read or a write.
    pub(crate) qkey: u32,
    pub(crate) one_sided: u32,
    pub(crate) lid: u16,
    pub(crate) pkey: u16,
    pub(crate) network: [u8; 2],
    pub(crate) global: u8,
    pub(crate) gid_type: u8,
    pub(crate) hop_limit: u8,
    pub(crate) routers: u8,
    pub(crate) subnet: u8,
    /// The sender's `max_rd_atomic`, once it has posted a read or an atomic.
    pub(crate) read_depth: u8,
}

impl Envelope {
    pub(crate) fn target_host(&self) -> u8 {
        if self.lid != 0 { self.lid as u8 } else { self.target[15] }
    }

    fn is_ipv4(&self) -> bool {
        Ipv6Addr::from(self.target).to_ipv4_mapped().is_some()
    }

    /// What `len` bytes of payload take of the wire, with each packet's headers, preamble and gap.
    pub(crate) fn wire_bytes(&self, len: u32) -> u64 {
        let overhead = match self.gid_type {
            gid_type if gid_type == GidType::RoceV1 as u8 => 94,
            gid_type if gid_type == GidType::RoceV2 as u8 && self.is_ipv4() => 82,
            gid_type if gid_type == GidType::RoceV2 as u8 => 102,
            _ => 26 + 40 * u64::from(self.global),
        };
        u64::from(len) + u64::from(len.div_ceil(self.mtu).max(1)) * overhead
    }

    /// Checks that the fabric delivers these packets to `port`.
    pub(crate) fn reaches(&self, port: &Port) -> Verb {
        let settings = port.settings;
        let same_subnet = self.subnet == settings.subnet;
        let addressed = if self.global == 0 {
            same_subnet && self.lid == port.lid()
        } else {
            let mut gids = (0..settings.profile.gid_slots.into()).map(|index| port.gid(index));
            (!same_subnet || self.lid == port.lid())
                && gids.any(|gid| gid.is_some_and(|(gid, _)| gid.octets() == self.target))
        };
        Rule::Unreachable.require(
            self.network == port.network() && addressed,
            format_args!("packets for LID {} and GID {} are lost", self.lid, Ipv6Addr::from(self.target)),
        )?;
        let routers = self.routers.max(settings.routers);
        let routable = self.gid_type == GidType::RoceV2 as u8 && self.is_ipv4() && self.hop_limit > routers;
        Rule::Unreachable.require(
            routers == 0 || port.is_infiniband() || routable,
            format_args!("routers pass only RoCE v2 over IPv4 with a hop limit above {routers}"),
        )
    }

    /// Checks that a queue pair whose own packets carry `ours` accepts these as its peer's.
    pub(crate) fn matches_peer(&self, ours: &Self) -> Verb {
        Rule::GidType.require(self.gid_type == ours.gid_type, "one end is RoCE v1 and one v2")?;
        Rule::Unreachable.require(
            self.lid != 0 || (self.source, self.target) == (ours.target, ours.source),
            "the two ends' paths name different pairs of GIDs",
        )?;
        let shared =
            (self.pkey ^ ours.pkey) & !FULL_MEMBER == 0 && (self.pkey | ours.pkey) & FULL_MEMBER != 0;
        Rule::Partition
            .require(shared, format_args!("P_Keys {:#06x} and {:#06x} do not match", self.pkey, ours.pkey))?;
        Rule::PathMtu.require(
            self.mtu == ours.mtu,
            format_args!("one end's path MTU is {} and the other's {}", self.mtu, ours.mtu),
        )
    }

    /// Checks that every switch between the sender and `port` passes a packet of `len` bytes.
    pub(crate) fn fits(&self, port: &Port, len: usize) -> Verb {
        let limit = self.black_hole_above.min(port.settings.black_hole_above);
        Rule::BlackHole.require(
            len <= limit as usize + PACKET_OVERHEAD,
            format_args!("packets with over {limit} bytes of payload are lost"),
        )
    }
}

/// Where a queue pair listens.
pub(crate) fn address(settings: &Settings, host: u8, qp: u32) -> Verb<UnixAddr> {
    UnixAddr::new_abstract(format!("rdmakit-test-adapter/{}/{host}/{qp}", settings.fabric).as_bytes())
}

pub(crate) struct Socket(OwnedFd);

impl Socket {
    pub(crate) fn bind(address: &UnixAddr) -> Verb<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let fd = socket::socket(AddressFamily::Unix, SockType::Datagram, flags, None)?;
        socket::setsockopt(&fd, sockopt::SndBuf, &SEND_BUFFER)?;
        socket::bind(fd.as_raw_fd(), address)?;
        Ok(Self(fd))
    }

    /// Keeps out other senders, and lifts the kernel's limit on the datagrams that `peer` may queue here.
    pub(crate) fn pair_with(&self, peer: &UnixAddr) {
        // A peer that does not exist shows when the retries run out.
        let _ = socket::connect(self.0.as_raw_fd(), peer);
    }

    /// Sends a batch. Returns false if it must be sent again later. Any other failure is a lost packet.
    pub(crate) fn send(&self, to: &UnixAddr, envelope: &Envelope, packets: &[u8]) -> bool {
        let parts = [IoSlice::new(envelope.as_bytes()), IoSlice::new(packets)];
        // Always addressed by name: a plain send to a peer that has exited discards what that peer sent last.
        let sent = socket::sendmsg(self.0.as_raw_fd(), &parts, &[], MsgFlags::MSG_NOSIGNAL, Some(to));
        !matches!(sent, Err(Errno::EAGAIN | Errno::EINTR))
    }

    pub(crate) fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<(Envelope, &'a [u8])> {
        let len = socket::recv(self.0.as_raw_fd(), buffer, MsgFlags::empty()).ok()?;
        Envelope::read_from_prefix(&buffer[..len]).ok()
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::ibv_ah_attr;

    fn port(words: &str) -> Port {
        let settings: &Settings = Box::leak(Box::new(words.parse().unwrap()));
        Port::new(settings, settings.profile.devices.len() - 1)
    }

    fn envelope(from: &Port, to: &Port, gid_index: Option<u8>) -> Envelope {
        let mut path = ibv_ah_attr { dlid: to.lid(), port_num: 1, ..Default::default() };
        if let Some(index) = gid_index {
            (path.is_global, path.grh.sgid_index, path.grh.hop_limit) = (1, index, 64);
            path.grh.dgid.raw = to.gid(index.into()).unwrap().0.octets();
        }
        Envelope { mtu: 1024, ..from.resolve(&path).unwrap() }
    }

    #[test]
    fn another_subnet_needs_the_global_header() {
        let (here, there) = (port("connectx-ib"), port("connectx-ib host=2 subnet=1"));
        assert!(envelope(&here, &there, None).reaches(&there).is_err());
        assert!(envelope(&here, &there, Some(0)).reaches(&there).is_ok());
    }

    #[test]
    fn each_gid_type_has_its_overhead() {
        let (roce, infiniband) = (port("connectx-roce"), port("connectx-ib"));
        let cost = |port, index| envelope(port, port, index).wire_bytes(1025) - 1025;
        assert_eq!([5, 1, 4].map(|index| cost(&roce, Some(index))), [2 * 82, 2 * 102, 2 * 94]);
        assert_eq!([None, Some(0)].map(|index| cost(&infiniband, index)), [2 * 26, 2 * 66]);
    }
}
