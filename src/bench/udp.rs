//! Plain UDP sockets that leave a port as its RoCE packets do, for traces and for probes of the IP header.
//! None of this needs a privilege.

use super::adapter::Adapter;
use crate::host::DeviceKind;
use crate::host::net::is_link_local;
use nix::sys::socket::{
    self, AddressFamily, ControlMessageOwned, MsgFlags, SockFlag, SockType, SockaddrStorage, sockopt,
};
use nix::{getsockopt_impl, setsockopt_impl, sockopt_impl};
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

/// The time to live of RoCE packets.
pub(super) const HOP_LIMIT: u8 = 64;

#[allow(unsafe_code, clippy::undocumented_unsafe_blocks, reason = "nix generates the calls")]
mod ipv6 {
    use super::*;
    sockopt_impl!(SendFlowInfo, Both, libc::IPPROTO_IPV6, libc::IPV6_FLOWINFO_SEND, bool);
    sockopt_impl!(AutoFlowLabel, Both, libc::IPPROTO_IPV6, libc::IPV6_AUTOFLOWLABEL, bool);
}

pub(super) struct ProbeSocket {
    udp: UdpSocket,
    is_ipv4: bool,
    /// What goes in the flow label field of an IPv6 header, unless the kernel chooses.
    ipv6_label: u32,
}

/// A datagram or an ICMP error, with the first bytes of its payload.
pub(super) struct Received {
    pub(super) from: Option<IpAddr>,
    pub(super) payload: Vec<u8>,
    pub(super) control: Vec<ControlMessageOwned>,
}

impl ProbeSocket {
    /// A socket on the address of `adapter`'s GID. It has the UDP source port of `label`, or any free one.
    pub(super) fn open(adapter: &Adapter, label: Option<u32>, traffic_class: u8) -> io::Result<Self> {
        let ip = adapter.at.gid.ip();
        let family = if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let fd = socket::socket(family, SockType::Datagram, flags, None)?;
        if let Some(name) =
            adapter.netdev.as_ref().filter(|_| adapter.kind != DeviceKind::Soft || is_link_local(ip))
        {
            // Before Linux 5.7 this needs a privilege, and the source address alone then chooses the route.
            let _ = socket::setsockopt(&fd, sockopt::BindToDevice, &name.as_str().into());
        }
        // A soft queue pair may be sending from the same port.
        socket::setsockopt(&fd, sockopt::ReuseAddr, &label.is_some())?;
        let address = SocketAddr::new(ip, label.map_or(0, rdmakit_verbs::udp_source_port));
        socket::bind(fd.as_raw_fd(), &SockaddrStorage::from(address))?;
        if ip.is_ipv4() {
            socket::setsockopt(&fd, sockopt::Ipv4Tos, &traffic_class.into())?;
            socket::setsockopt(&fd, sockopt::IpRecvTos, &true)?;
            socket::setsockopt(&fd, sockopt::Ipv4RecvTtl, &true)?;
            socket::setsockopt(&fd, sockopt::Ipv4RecvErr, &true)?;
        } else {
            socket::setsockopt(&fd, sockopt::Ipv6TClass, &traffic_class.into())?;
            socket::setsockopt(&fd, sockopt::Ipv6RecvTClass, &true)?;
            socket::setsockopt(&fd, sockopt::Ipv6RecvHopLimit, &true)?;
            socket::setsockopt(&fd, sockopt::Ipv6RecvErr, &true)?;
            // Routers may hash IPv6's own label field. An adapter puts its label there, Soft-RoCE leaves it
            // 0, and for the soft device the kernel derives it from the ports.
            if adapter.kind != DeviceKind::Soft {
                socket::setsockopt(&fd, ipv6::AutoFlowLabel, &false)?;
                socket::setsockopt(&fd, ipv6::SendFlowInfo, &true)?;
            }
        }
        let ipv6_label = label.filter(|_| adapter.kind == DeviceKind::Adapter).unwrap_or(0) & 0xf_ffff;
        Ok(Self { udp: fd.into(), is_ipv4: ip.is_ipv4(), ipv6_label })
    }

    pub(super) fn port(&self) -> Option<u16> {
        Some(self.udp.local_addr().ok()?.port())
    }

    pub(super) fn send(&self, mut to: SocketAddr, hop_limit: u8, payload: &[u8]) -> io::Result<()> {
        match self.is_ipv4 {
            true => socket::setsockopt(&self.udp, sockopt::Ipv4Ttl, &hop_limit.into())?,
            false => socket::setsockopt(&self.udp, sockopt::Ipv6Ttl, &hop_limit.into())?,
        }
        if let SocketAddr::V6(to) = &mut to {
            to.set_flowinfo(self.ipv6_label.to_be());
        }
        // An earlier probe's ICMP error fails one call.
        self.udp.send_to(payload, to).or_else(|_| self.udp.send_to(payload, to)).map(drop)
    }

    /// The next datagram that is waiting, or with `MSG_ERRQUEUE` the next error.
    pub(super) fn receive(&self, flags: MsgFlags) -> Option<Received> {
        let (mut payload, mut control) = (vec![0; 16], [0; 256]);
        let mut parts = [IoSliceMut::new(&mut payload)];
        let message =
            socket::recvmsg::<SockaddrStorage>(self.udp.as_raw_fd(), &mut parts, Some(&mut control), flags)
                .ok()?;
        let from = message.address.as_ref().and_then(crate::host::net::ip_of);
        let (len, control) = (message.bytes, message.cmsgs().ok()?.collect());
        payload.truncate(len);
        Some(Received { from, payload, control })
    }
}

impl AsFd for ProbeSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.udp.as_fd()
    }
}
