//! Finds the interface that each dead rail's network really leads to, which shows swapped cables behind
//! routers. There no RDMA probe can, since an address on the wrong cable reaches nothing.
//!
//! Two signs need no privilege. A UDP datagram from the peer may arrive on another port, since Linux answers
//! ARP and takes packets for any of its addresses. Where it does not, the rail's gateway may answer ARP
//! there.

use super::net;
use super::routing::{self, Source};
use super::tree::Node;
use crate::name::Name;
use nix::net::if_::if_nametoindex;
use nix::sys::socket::{self, ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, sockopt};
use serde::{Deserialize, Serialize};
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

/// More rails than a host has.
pub const MOST_RAILS: usize = 32;
const PAUSE: Duration = Duration::from_millis(50);
/// How many pauses to listen for. An unanswered ARP request is repeated after a second.
const LISTENING: u32 = 26;
const PAUSES_BETWEEN_DATAGRAMS: u32 = 6;
const ARP_TIME: Duration = Duration::from_millis(400);
const DISCARD_PORT: u16 = 9;

/// A random value that tells this check's datagrams from others.
pub type Token = [u64; 2];

/// One host's end of a dead rail.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RailEnd {
    pub own: Source,
    pub peer: IpAddr,
}

/// A socket on the address of each end. One that could not be opened shows nothing.
pub struct CablingCheck {
    ends: Vec<(RailEnd, Option<UdpSocket>)>,
    token: Vec<u8>,
}

impl CablingCheck {
    pub fn open(ends: Vec<RailEnd>, token: Token) -> Self {
        let bind = |own: IpAddr| {
            let socket = UdpSocket::bind((own, 0))?;
            socket.set_nonblocking(true)?;
            match own {
                IpAddr::V4(_) => socket::setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?,
                IpAddr::V6(_) => socket::setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?,
            }
            io::Result::Ok(socket)
        };
        let with_socket = |end: RailEnd| {
            let socket = bind(end.own.ip).ok();
            (end, socket)
        };
        let ends = ends.into_iter().take(MOST_RAILS).map(with_socket).collect();
        Self { ends, token: token.map(u64::to_be_bytes).concat() }
    }

    pub fn udp_ports(&self) -> Vec<Option<u16>> {
        self.ends.iter().map(|(_, socket)| Some(socket.as_ref()?.local_addr().ok()?.port())).collect()
    }

    /// For each end, the place in the list of the end whose interface its network leads to, if that shows.
    /// The client sends to the `server_ports`. The server has none, and only returns what it gets.
    pub fn run(&self, server_ports: Option<&[Option<u16>]>) -> Vec<Option<usize>> {
        let mut leads_to = vec![None; self.ends.len()];
        for round in 0..LISTENING {
            for (place, (end, socket)) in self.ends.iter().enumerate() {
                let Some(socket) = socket else { continue };
                // A datagram that cannot be sent is one that does not arrive, so failures are ignored.
                if let Some(port) = server_ports.and_then(|ports| *ports.get(place)?)
                    && round.is_multiple_of(PAUSES_BETWEEN_DATAGRAMS)
                {
                    let _ = socket.send_to(&self.token, (end.peer, port));
                }
                let Some((from, interface)) = self.receive(socket, end.peer) else { continue };
                leads_to[place] = self.ends.iter().position(|(end, _)| end.own.interface == interface);
                if server_ports.is_none() {
                    let _ = socket.send_to(&self.token, from);
                }
            }
            std::thread::sleep(PAUSE);
        }
        self.look_for_gateways(&mut leads_to);
        leads_to
    }

    /// The sender and the arrival interface of a waiting datagram, if it is `peer`'s and has the token.
    fn receive(&self, socket: &UdpSocket, peer: IpAddr) -> Option<(SocketAddr, Name)> {
        let (mut payload, mut control) = ([0; size_of::<Token>()], nix::cmsg_space!(libc::in6_pktinfo));
        let mut parts = [IoSliceMut::new(&mut payload)];
        let message = socket::recvmsg::<SockaddrStorage>(
            socket.as_raw_fd(),
            &mut parts,
            Some(&mut control),
            MsgFlags::empty(),
        );
        let message = message.ok()?;
        let index = message.cmsgs().ok()?.find_map(|item| match item {
            ControlMessageOwned::Ipv4PacketInfo(info) => u32::try_from(info.ipi_ifindex).ok(),
            ControlMessageOwned::Ipv6PacketInfo(info) => Some(info.ipi6_ifindex),
            _ => None,
        })?;
        let from = message.address?;
        let v4 = from.as_sockaddr_in().map(|&v4| SocketAddr::from(v4));
        let from = v4.or_else(|| from.as_sockaddr_in6().map(|&v6| v6.into()))?;
        (from.ip() == peer && self.token == payload).then_some((from, net::interface_name(index)?))
    }

    /// Asks for each silent IPv4 gateway on the interfaces of the other such. A gateway that answers on its
    /// own interface is left alone: it may answer everywhere, and would learn a wrong place for the address.
    fn look_for_gateways(&self, leads_to: &mut [Option<usize>]) {
        let gateway = |(place, (end, _)): (usize, &(RailEnd, _))| {
            let mut routes = routing::look_up(std::slice::from_ref(&end.own), &[end.peer]).pop()?;
            match (end.own.ip, routes.to.remove(&end.peer)??.gateway?) {
                (IpAddr::V4(own), IpAddr::V4(gateway)) if leads_to[place].is_none() => {
                    Some((place, own, gateway))
                }
                _ => None,
            }
        };
        let mut silent: Vec<_> = self.ends.iter().enumerate().filter_map(gateway).collect();
        let interface = |place: usize| &self.ends[place].0.own.interface;
        for &(place, own, gateway) in &silent {
            let _ = send_on_link(own, interface(place), gateway);
        }
        std::thread::sleep(if silent.len() > 1 { ARP_TIME } else { Duration::ZERO });
        let known = neighbours();
        silent.retain(|&(place, _, gateway)| !known.contains(&(gateway, interface(place).clone())));
        if silent.len() < 2 {
            return;
        }
        for &(_, own, gateway) in &silent {
            for &(other, others_own, _) in silent.iter().filter(|other| other.2 != gateway) {
                // Switches ignore ARP from outside their subnet, but a VRF allows only its own addresses.
                let _ = send_on_link(own, interface(other), gateway)
                    .or_else(|_| send_on_link(others_own, interface(other), gateway));
            }
        }
        std::thread::sleep(ARP_TIME);
        let known = neighbours();
        for &(place, _, gateway) in &silent {
            let mut places = silent.iter().map(|other| other.0);
            leads_to[place] = places.find(|&other| known.contains(&(gateway, interface(other).clone())));
        }
    }
}

/// Sends an empty datagram straight out of `interface`, which makes the kernel ask for `to` by ARP.
fn send_on_link(from: Ipv4Addr, interface: &Name, to: Ipv4Addr) -> io::Result<()> {
    let socket = UdpSocket::bind((from, 0))?;
    socket::setsockopt(&socket, sockopt::DontRoute, &true)?;
    let source = libc::in_addr { s_addr: from.to_bits().to_be() };
    let ipi_ifindex = if_nametoindex(interface.as_str())? as libc::c_int;
    let info = libc::in_pktinfo { ipi_ifindex, ipi_spec_dst: source, ipi_addr: source };
    let (control, to) = ([ControlMessage::Ipv4PacketInfo(&info)], SocketAddr::from((to, DISCARD_PORT)));
    let to = SockaddrStorage::from(to);
    socket::sendmsg(socket.as_raw_fd(), &[IoSlice::new(&[])], &control, MsgFlags::MSG_DONTWAIT, Some(&to))?;
    Ok(())
}

/// The IPv4 neighbours that have answered, each with its interface.
fn neighbours() -> Vec<(Ipv4Addr, Name)> {
    let table = Node::this_machine().at("proc/net/arp").text().unwrap_or_default();
    let entry = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [address, _, flags, _, _, interface] if flags != "0x0" => {
            Some((address.parse().ok()?, Name::new(interface)))
        }
        _ => None,
    };
    table.lines().filter_map(entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_end_learns_where_the_others_datagrams_arrive_and_ignores_a_strangers() {
        let open = |own: u8, peer: u8, token| {
            let own = Source { ip: [127, 0, 0, own].into(), interface: Name::new("lo") };
            CablingCheck::open(vec![RailEnd { own, peer: [127, 0, 0, peer].into() }], token)
        };
        for (token, expected) in [([1, 2], Some(0)), ([3, 4], None)] {
            let (client, server) = (open(1, 2, token), open(2, 1, [1, 2]));
            std::thread::scope(|scope| {
                let serving = scope.spawn(|| server.run(None));
                assert_eq!(client.run(Some(&server.udp_ports())), [expected]);
                assert_eq!(serving.join().unwrap(), [expected]);
            });
        }
    }
}
