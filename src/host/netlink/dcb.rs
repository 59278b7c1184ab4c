//! Reads an interface's priority flow control (PFC) settings, which the kernel shows only over netlink's
//! Data Center Bridging messages. Asking needs no privilege.

use super::{ask, attribute};
use netlink_packet_core::{DefaultMessage, DefaultNla, Nla};
use netlink_sys::protocols::NETLINK_ROUTE;

// From linux/dcbnl.h.
const DCB_CMD_IEEE_GET: u8 = 21;
const DCB_ATTR_IFNAME: u16 = 1;
const DCB_ATTR_IEEE: u16 = 13;
const DCB_ATTR_IEEE_PFC: u16 = 2;
/// The `dcbmsg` that precedes the attributes: a family, a command and padding.
const HEADER: [u8; 4] = [libc::AF_UNSPEC as u8, DCB_CMD_IEEE_GET, 0, 0];

/// A bit for each priority that has PFC, or `None` if the driver does not say.
pub(in crate::host) fn pfc(interface: &str) -> Option<u8> {
    enabled_priorities(&ask(NETLINK_ROUTE, DefaultMessage::new(libc::RTM_GETDCB, request(interface)?))?)
}

fn request(interface: &str) -> Option<Vec<u8>> {
    let mut payload = HEADER.to_vec();
    DefaultNla::new(DCB_ATTR_IFNAME, format!("{interface}\0").into_bytes()).emit(&mut payload).ok()?;
    Some(payload)
}

/// The mask is the second byte of `struct ieee_pfc`.
fn enabled_priorities(reply: &[u8]) -> Option<u8> {
    attribute(attribute(reply.get(HEADER.len()..)?, DCB_ATTR_IEEE)?, DCB_ATTR_IEEE_PFC)?.get(1).copied()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::sample::Index;

    fn wrap(kind: u16, value: &[u8]) -> Vec<u8> {
        let mut bytes = [&(value.len() as u16 + 4).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        bytes
    }

    #[test]
    fn the_mask_is_found_in_a_whole_reply_only() {
        let settings = [wrap(1, &[7; 59]), wrap(DCB_ATTR_IEEE_PFC, &[8, 0b1000, 0, 0])].concat();
        let name = request("eth10").unwrap();
        assert_eq!(name, [&[0, 21, 0, 0], &wrap(1, b"eth10\0")[..]].concat());
        let reply = [name, wrap(DCB_ATTR_IEEE | 0x8000, &settings)].concat();
        assert_eq!(enabled_priorities(&reply), Some(0b1000));
        assert!((0..reply.len()).all(|len| enabled_priorities(&reply[..len]).is_none()));
        assert_eq!(pfc("lo"), None);
    }

    proptest! {
        #[test]
        fn a_damaged_reply_gives_one_of_its_own_bytes_or_nothing(
            before in prop::collection::vec((0..4u16, prop::collection::vec(any::<u8>(), 0..9)), 0..4),
            changes in prop::collection::vec((any::<Index>(), prop_oneof![0..9u8, any::<u8>()]), 0..4),
        ) {
            let mut settings: Vec<_> = before.iter().flat_map(|(kind, value)| wrap(*kind, value)).collect();
            settings.extend(wrap(DCB_ATTR_IEEE_PFC, &[8, 0b1000]));
            let mut reply = [request("eth0").unwrap(), wrap(DCB_ATTR_IEEE, &settings)].concat();
            for (at, byte) in changes {
                *at.get_mut(&mut reply) = byte;
            }
            assert!(enabled_priorities(&reply).is_none_or(|mask| reply[HEADER.len()..].contains(&mask)));
        }
    }
}
