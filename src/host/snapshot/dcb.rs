//! Priority flow control, which the kernel shows only over netlink. Asking needs no privilege.

use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};
use std::os::fd::AsRawFd;

// From linux/rtnetlink.h and linux/dcbnl.h.
const RTM_GETDCB: u16 = 78;
const DCB_CMD_IEEE_GET: u8 = 21;
const DCB_ATTR_IFNAME: u16 = 1;
const DCB_ATTR_IEEE: u16 = 13;
const DCB_ATTR_IEEE_PFC: u16 = 2;
/// `nlmsghdr` and `dcbmsg`.
const HEADERS: usize = 16 + 4;

/// A bit for each priority that has it, unless the driver does not say.
pub(super) fn pfc(interface: &str) -> Option<u8> {
    let socket =
        socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkRoute)
            .ok()?;
    send(socket.as_raw_fd(), &request(interface), MsgFlags::empty()).ok()?;
    // The kernel answers within the call that asks.
    let mut reply = vec![0; 16 << 10];
    let len = recv(socket.as_raw_fd(), &mut reply, MsgFlags::MSG_DONTWAIT).ok()?;
    enabled_priorities(reply.get(..len)?)
}

fn request(interface: &str) -> Vec<u8> {
    let attribute_len = 4 + interface.len() + 1;
    let len = HEADERS + attribute_len.next_multiple_of(4);
    let mut message = (len as u32).to_ne_bytes().to_vec();
    message.extend([RTM_GETDCB, libc::NLM_F_REQUEST as u16].map(u16::to_ne_bytes).concat());
    message.extend([0; 8]);
    message.extend([libc::AF_UNSPEC as u8, DCB_CMD_IEEE_GET, 0, 0]);
    message.extend([attribute_len as u16, DCB_ATTR_IFNAME].map(u16::to_ne_bytes).concat());
    message.extend(interface.bytes());
    message.resize(len, 0);
    message
}

fn half(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(bytes.get(at..at + 2)?.try_into().ok()?))
}

fn attribute(mut list: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let len = usize::from(half(list, 0)?);
        let value = list.get(4..len)?;
        // The top two bits are flags.
        if half(list, 2)? & 0x3fff == wanted {
            return Some(value);
        }
        list = list.get(len.next_multiple_of(4)..)?;
    }
}

/// `ieee_pfc` starts with the number of classes that can have it, and then the mask of those that do.
fn enabled_priorities(reply: &[u8]) -> Option<u8> {
    half(reply, 4).filter(|&kind| kind == RTM_GETDCB)?;
    attribute(attribute(reply.get(HEADERS..)?, DCB_ATTR_IEEE)?, DCB_ATTR_IEEE_PFC)?.get(1).copied()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn wrap(kind: u16, value: &[u8]) -> Vec<u8> {
        let mut bytes = [&(value.len() as u16 + 4).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        bytes
    }

    #[test]
    fn the_mask_is_found_in_a_whole_reply_only() {
        let settings = [wrap(1, &[7; 59]), wrap(DCB_ATTR_IEEE_PFC, &[8, 0b1000, 0, 0])].concat();
        let reply = [request("eth10"), wrap(DCB_ATTR_IEEE | 0x8000, &settings)].concat();
        assert_eq!(enabled_priorities(&reply), Some(0b1000));
        assert!((0..reply.len()).all(|len| enabled_priorities(&reply[..len]).is_none()));
        assert_eq!(pfc("lo"), None);
    }

    proptest! {
        #[test]
        fn a_spoilt_reply_gives_a_byte_of_its_own_or_nothing(
            before in prop::collection::vec((0..4u16, prop::collection::vec(any::<u8>(), 0..9)), 0..4),
            changes in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![0..9u8, any::<u8>()]), 0..4),
        ) {
            let mut settings: Vec<_> = before.iter().flat_map(|(kind, value)| wrap(*kind, value)).collect();
            settings.extend(wrap(DCB_ATTR_IEEE_PFC, &[8, 0b1000]));
            let mut reply = [request("eth0"), wrap(DCB_ATTR_IEEE, &settings)].concat();
            for (at, byte) in changes {
                *at.get_mut(&mut reply) = byte;
            }
            assert!(enabled_priorities(&reply).is_none_or(|mask| reply[HEADERS..].contains(&mask)));
        }
    }
}
