//! Asks the kernel over netlink. This file frames a request and its reply, and each family's commands and
//! attributes have a file beside it.

pub(super) mod dcb;
pub(super) mod devlink;
pub(super) mod rdma;
pub(super) mod route;

use netlink_packet_core::{
    DefaultMessage, Emitable, NLM_F_MULTIPART, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload, NlasIterator,
};
use netlink_sys::Socket;
use std::io;

/// The most replies to one request. Only a router's tables are longer.
const MOST_REPLIES: usize = 1 << 17;

/// Sends one request on a socket of `protocol`, and returns the reply's payload. `None` means that the
/// kernel refused, as it does when a driver lacks the feature.
fn ask(protocol: isize, request: DefaultMessage) -> Option<Vec<u8>> {
    exchange(protocol, request, 0).ok()?.into_iter().next()
}

/// Sends one request with further `flags`, such as `NLM_F_DUMP`, and returns the payload of each reply.
fn exchange(protocol: isize, request: DefaultMessage, flags: u16) -> io::Result<Vec<Vec<u8>>> {
    let mut message = NetlinkMessage::from(request);
    message.header.flags = NLM_F_REQUEST | flags;
    let mut bytes = Vec::new();
    message.emit(&mut bytes).map_err(io::Error::other)?;

    let socket = Socket::new(protocol)?;
    // The kernel queues each datagram before `send` or the previous `recv` returns, so nothing is waited for.
    socket.set_non_blocking(true)?;
    socket.send(&bytes, 0)?;
    let mut replies = Vec::new();
    while replies.len() < MOST_REPLIES {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = &datagram[..];
        while !rest.is_empty() {
            let reply = NetlinkMessage::<DefaultMessage>::deserialize(rest).map_err(io::Error::other)?;
            rest = rest.get((reply.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
            match reply.payload {
                NetlinkPayload::InnerMessage(reply) => replies.push(reply.payload().to_vec()),
                NetlinkPayload::Error(error) => return Err(error.to_io()),
                _ => return Ok(replies),
            }
            if reply.header.flags & NLM_F_MULTIPART == 0 {
                return Ok(replies);
            }
        }
    }
    Err(io::ErrorKind::FileTooLarge.into())
}

/// The values of all attributes of type `kind` in a list of attributes.
fn attributes(list: &[u8], kind: u16) -> impl Iterator<Item = &[u8]> {
    let all = NlasIterator::new(list).into_iter().flatten();
    all.filter(move |attribute| attribute.kind_bare() == kind).map(|attribute| attribute.value())
}

/// The value of the first attribute of type `kind` in a list of attributes.
fn attribute(list: &[u8], kind: u16) -> Option<&[u8]> {
    attributes(list, kind).next()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One attribute, as the kernel lays it out.
    pub(super) fn wrap(kind: u16, value: &[u8]) -> Vec<u8> {
        let mut bytes = [&(value.len() as u16 + 4).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        bytes
    }

    #[test]
    fn a_dump_lists_loopback() {
        let request = DefaultMessage::new(libc::RTM_GETLINK, vec![0; 16]);
        let links = exchange(netlink_sys::protocols::NETLINK_ROUTE, request, netlink_packet_core::NLM_F_DUMP)
            .unwrap();
        assert!(links.iter().any(|link| attribute(&link[16..], libc::IFLA_IFNAME) == Some(b"lo\0")));
    }

    #[test]
    fn the_kernel_understands_a_request() {
        // An `ifinfomsg` for interface 1, which is always loopback.
        let link = [&[0; 4][..], &1i32.to_ne_bytes(), &[0; 8]].concat();
        let request = DefaultMessage::new(libc::RTM_GETLINK, link);
        let reply = ask(netlink_sys::protocols::NETLINK_ROUTE, request).unwrap();
        assert_eq!(attribute(&reply[16..], libc::IFLA_IFNAME), Some(&b"lo\0"[..]));
    }
}
