//! The hello: what one end of a channel tells the other before any RDMA traffic. Numbers are big-endian.
//!
//! Both ends use the highest version that they share, and a feature only if both set its bit. A later release
//! keeps these fields and may append more. This one ignores the fields, flags and features that it does not
//! know, so a release that demands one must raise `oldest_version`.

use crate::config::{BUFFER_SIZES, DEPTHS};
use crate::error::require;
use crate::{Error, Result};
use rdmakit_verbs::{Gid, GidType, Lid, Mtu, Psn, QpNumber, SoftEndpoint};

pub(super) const MAGIC: [u8; 4] = *b"RKCH";
pub(super) const NOT_A_CHANNEL: Error = Error::Protocol("it is not a channel");
const MALFORMED: Error = Error::Protocol("its hello is malformed");

const VERSION: u8 = 1;
const LARGEST_MTU: u32 = Mtu::ALL[Mtu::ALL.len() - 1].bytes();
const FEATURES: u32 = 0;
const SLEEPS: u8 = 1;
const NEEDS_GLOBAL_ROUTE: u8 = 2;
const GID_TYPES: [GidType; 3] = [GidType::Infiniband, GidType::RoceV1, GidType::RoceV2];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Hello {
    /// Whether the end waits for events, and so needs the solicited flag.
    pub(super) sleeps: bool,
    pub(super) needs_global_route: bool,
    pub(super) gid_type: GidType,
    pub(super) depth: u32,
    pub(super) buffer_size: usize,
    pub(super) max_message: usize,
    pub(super) qp: QpNumber,
    pub(super) psn: Psn,
    pub(super) mtu: Mtu,
    pub(super) lid: Lid,
    pub(super) pkey: u16,
    pub(super) gid: Gid,
    pub(super) soft: Option<SoftEndpoint>,
}

impl Hello {
    pub(super) fn encode(&self) -> Vec<u8> {
        let flags =
            (u8::from(self.sleeps) * SLEEPS) | (u8::from(self.needs_global_route) * NEEDS_GLOBAL_ROUTE);
        let gid_type =
            GID_TYPES.iter().position(|&known| known == self.gid_type).map_or(u8::MAX, |at| at as u8);
        let soft = self.soft.unwrap_or(SoftEndpoint::new(0, 0));
        let (newest_version, oldest_version) = (VERSION, VERSION);
        let fields: &[&[u8]] = &[
            &MAGIC,
            &[newest_version, oldest_version, flags, gid_type],
            &FEATURES.to_be_bytes(),
            &self.depth.to_be_bytes(),
            &(self.buffer_size as u32).to_be_bytes(),
            &(self.max_message as u64).to_be_bytes(),
            &self.qp.get().to_be_bytes(),
            &self.psn.get().to_be_bytes(),
            &self.mtu.bytes().to_be_bytes(),
            &self.lid.0.to_be_bytes(),
            &self.pkey.to_be_bytes(),
            &self.gid.octets(),
            &soft.udp_port.to_be_bytes(),
            &soft.receive_buffer.to_be_bytes(),
        ];
        fields.concat()
    }

    pub(super) fn decode(mut bytes: &[u8]) -> Result<Self> {
        let bytes = &mut bytes;
        require(take(bytes).is_ok_and(|magic| magic == MAGIC), || NOT_A_CHANNEL)?;
        let [newest_version, oldest_version, flags, gid_type] = take(bytes)?;
        require((oldest_version..=newest_version).contains(&VERSION), || {
            Error::Unsupported("the peer speaks only other versions of the channel's protocol")
        })?;
        let _features: [u8; 4] = take(bytes)?;
        let hello = Self {
            sleeps: flags & SLEEPS != 0,
            needs_global_route: flags & NEEDS_GLOBAL_ROUTE != 0,
            gid_type: GID_TYPES.get(usize::from(gid_type)).copied().unwrap_or(GidType::Unknown),
            depth: u32::from_be_bytes(take(bytes)?),
            // The smaller of the two ends' buffer sizes and MTUs is used, so larger ones are no error.
            buffer_size: (u32::from_be_bytes(take(bytes)?) as usize).min(*BUFFER_SIZES.end()),
            max_message: u64::from_be_bytes(take(bytes)?).try_into().unwrap_or(usize::MAX),
            qp: QpNumber::new(u32::from_be_bytes(take(bytes)?)),
            psn: Psn::new(u32::from_be_bytes(take(bytes)?)),
            mtu: Mtu::try_from(u32::from_be_bytes(take(bytes)?).min(LARGEST_MTU)).map_err(|_| MALFORMED)?,
            lid: Lid(u16::from_be_bytes(take(bytes)?)),
            pkey: u16::from_be_bytes(take(bytes)?),
            gid: Gid::from(take::<16>(bytes)?),
            soft: Some(SoftEndpoint::new(u16::from_be_bytes(take(bytes)?), u32::from_be_bytes(take(bytes)?)))
                .filter(|soft| soft.udp_port != 0),
        };
        let possible = DEPTHS.contains(&hello.depth)
            && BUFFER_SIZES.contains(&hello.buffer_size)
            && hello.max_message > 0;
        if possible { Ok(hello) } else { Err(MALFORMED) }
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N]> {
    let (field, rest) = bytes.split_first_chunk().ok_or(MALFORMED)?;
    *bytes = rest;
    Ok(*field)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Hello {
        Hello {
            sleeps: true,
            needs_global_route: false,
            gid_type: GidType::RoceV2,
            depth: 16,
            buffer_size: 0x1000,
            max_message: 0x10_0000,
            qp: QpNumber::new(0x11),
            psn: Psn::new(0xab_cdef),
            mtu: Mtu::B1024,
            lid: Lid(7),
            pkey: 0xffff,
            gid: Gid::from(std::net::IpAddr::from([192, 0, 2, 1])),
            soft: Some(SoftEndpoint::new(4791, 0x3_4000)),
        }
    }

    #[test]
    fn the_layout_of_version_1_is_fixed() {
        let hex: String = sample().encode().iter().map(|byte| format!("{byte:02x}")).collect();
        let expected = "524b4348 01010102 00000000 00000010 00001000 0000000000100000 00000011 00abcdef \
                        00000400 0007 ffff 00000000000000000000ffffc0000201 12b7 00034000";
        assert_eq!(hex, expected.replace(' ', ""));
    }

    #[test]
    fn a_later_release_is_understood_unless_it_forbids_that() {
        let mut bytes = sample().encode();
        (bytes[4], bytes[11]) = (3, 0xff);
        bytes.extend(b"new fields");
        assert_eq!(Hello::decode(&bytes).unwrap(), sample());
        bytes[5] = 2;
        assert!(matches!(Hello::decode(&bytes), Err(Error::Unsupported(_))));
    }

    #[test]
    fn a_larger_mtu_or_buffer_counts_as_the_largest_known() {
        let mut bytes = Hello { buffer_size: u32::MAX as usize, ..sample() }.encode();
        bytes[36..40].copy_from_slice(&8192u32.to_be_bytes());
        assert_eq!(
            Hello::decode(&bytes).unwrap(),
            Hello { buffer_size: 1 << 30, mtu: Mtu::B4096, ..sample() }
        );
    }

    #[test]
    fn short_and_impossible_hellos_are_refused() {
        let bytes = sample().encode();
        let impossible = [
            Hello { depth: 3, ..sample() },
            Hello { depth: u32::MAX, ..sample() },
            Hello { buffer_size: 0, ..sample() },
            Hello { max_message: 0, ..sample() },
        ];
        let short = (0..bytes.len()).map(|len| bytes[..len].to_vec());
        for bad in short.chain(impossible.iter().map(Hello::encode)) {
            assert!(matches!(Hello::decode(&bad), Err(Error::Protocol(_))), "{bad:?}");
        }
    }
}
