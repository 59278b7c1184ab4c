//! Reads an interface's priority flow control (PFC) settings and DSCP map, which the kernel shows only over
//! netlink's Data Center Bridging messages. Asking needs no privilege.

use super::{ask, attribute, attributes};
use crate::host::priorities::{DscpMap, Priorities};
use netlink_packet_core::{DefaultMessage, DefaultNla, Nla};
use netlink_sys::protocols::NETLINK_ROUTE;

// From linux/dcbnl.h.
const DCB_CMD_IEEE_GET: u8 = 21;
const DCB_ATTR_IFNAME: u16 = 1;
const DCB_ATTR_IEEE: u16 = 13;
const DCB_ATTR_IEEE_PFC: u16 = 2;
const DCB_ATTR_IEEE_APP_TABLE: u16 = 3;
const DCB_ATTR_IEEE_APP: u16 = 1;
const IEEE_8021QAZ_APP_SEL_DSCP: u8 = 5;
/// The `dcbmsg` that precedes the attributes: a family, a command and padding.
const HEADER: [u8; 4] = [libc::AF_UNSPEC as u8, DCB_CMD_IEEE_GET, 0, 0];

/// The interface's settings, or `None` if the driver does not say.
pub(in crate::host) fn priorities(interface: &str) -> Option<Priorities> {
    let reply = ask(NETLINK_ROUTE, DefaultMessage::new(libc::RTM_GETDCB, request(interface)?))?;
    Some(Priorities { pfc: enabled_priorities(&reply)?, dscp_map: dscp_map(&reply) })
}

fn request(interface: &str) -> Option<Vec<u8>> {
    let mut payload = HEADER.to_vec();
    DefaultNla::new(DCB_ATTR_IFNAME, format!("{interface}\0").into_bytes()).emit(&mut payload).ok()?;
    Some(payload)
}

fn setting(reply: &[u8], kind: u16) -> Option<&[u8]> {
    attribute(attribute(reply.get(HEADER.len()..)?, DCB_ATTR_IEEE)?, kind)
}

/// The mask is the second byte of `struct ieee_pfc`.
fn enabled_priorities(reply: &[u8]) -> Option<u8> {
    setting(reply, DCB_ATTR_IEEE_PFC)?.get(1).copied()
}

/// Each entry is a `struct dcb_app`: what it selects by, a priority, and the 16-bit value that it selects.
fn dscp_map(reply: &[u8]) -> DscpMap {
    let entry = |app: &[u8]| match *app {
        [IEEE_8021QAZ_APP_SEL_DSCP, priority, a, b] => {
            Some((u16::from_ne_bytes([a, b]).try_into().ok()?, priority))
        }
        _ => None,
    };
    let table = setting(reply, DCB_ATTR_IEEE_APP_TABLE).unwrap_or_default();
    let mut entries: Vec<_> = attributes(table, DCB_ATTR_IEEE_APP).filter_map(entry).collect();
    entries.sort_unstable();
    DscpMap(entries)
}

#[cfg(test)]
mod tests {
    use super::super::tests::wrap;
    use super::*;
    use proptest::prelude::*;
    use proptest::sample::Index;

    #[test]
    fn the_dscp_map_leaves_out_entries_that_select_by_anything_else() {
        let app =
            |selector, priority, value: u16| wrap(1, &[[selector, priority], value.to_ne_bytes()].concat());
        let table = [app(5, 6, 48), app(3, 4, 4791), app(1, 2, 0), app(5, 3, 26)].concat();
        let reply = [request("eth0").unwrap(), wrap(DCB_ATTR_IEEE, &wrap(3, &table))].concat();
        assert_eq!(dscp_map(&reply), DscpMap(vec![(26, 3), (48, 6)]));
    }

    #[test]
    fn the_mask_is_found_in_a_whole_reply_only() {
        let settings = [wrap(1, &[7; 59]), wrap(DCB_ATTR_IEEE_PFC, &[8, 0b1000, 0, 0])].concat();
        let name = request("eth10").unwrap();
        assert_eq!(name, [&[0, 21, 0, 0], &wrap(1, b"eth10\0")[..]].concat());
        let reply = [name, wrap(DCB_ATTR_IEEE | 0x8000, &settings)].concat();
        assert_eq!(enabled_priorities(&reply), Some(0b1000));
        assert!((0..reply.len()).all(|len| enabled_priorities(&reply[..len]).is_none()));
        assert_eq!(priorities("lo"), None);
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
