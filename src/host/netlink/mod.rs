//! Asks the kernel over netlink. This file frames a request and its reply, and each family's commands and
//! attributes have a file beside it.

pub(super) mod dcb;
pub(super) mod devlink;

use netlink_packet_core::{
    DefaultMessage, Emitable, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload, NlasIterator,
};
use netlink_sys::Socket;

/// Sends one request on a socket of `protocol`, and returns the reply's payload. `None` means that the
/// kernel refused, as it does when a driver lacks the feature.
fn ask(protocol: isize, request: DefaultMessage) -> Option<Vec<u8>> {
    let mut message = NetlinkMessage::from(request);
    message.header.flags = NLM_F_REQUEST;
    let mut bytes = Vec::new();
    message.emit(&mut bytes).ok()?;

    let socket = Socket::new(protocol).ok()?;
    // The kernel queues its reply before `send` returns, so there is nothing to wait for.
    socket.set_non_blocking(true).ok()?;
    socket.send(&bytes, 0).ok()?;
    let (reply, _) = socket.recv_from_full().ok()?;
    match NetlinkMessage::<DefaultMessage>::deserialize(reply).ok()?.payload {
        NetlinkPayload::InnerMessage(reply) => Some(reply.payload().to_vec()),
        _ => None,
    }
}

/// The value of the first attribute of type `kind` in a list of attributes.
fn attribute(list: &[u8], kind: u16) -> Option<&[u8]> {
    Some(NlasIterator::new(list).ok()?.find(|attribute| attribute.kind_bare() == kind)?.value())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_understands_a_request() {
        // An `ifinfomsg` for interface 1, which is always loopback.
        let link = [&[0; 4][..], &1i32.to_ne_bytes(), &[0; 8]].concat();
        let request = DefaultMessage::new(libc::RTM_GETLINK, link);
        let reply = ask(netlink_sys::protocols::NETLINK_ROUTE, request).unwrap();
        assert_eq!(attribute(&reply[16..], libc::IFLA_IFNAME), Some(&b"lo\0"[..]));
    }
}
