//! Newtypes for PSNs, queue pair numbers, keys, LIDs, GIDs and MTUs.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

const MASK_24: u32 = 0xff_ffff;

#[cfg(feature = "serde")]
fn within_24_bits<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    match serde::Deserialize::deserialize(deserializer)? {
        value @ 0..=MASK_24 => Ok(value),
        _ => Err(serde::de::Error::custom("the number has more than 24 bits")),
    }
}

/// A packet sequence number: 24 bits that wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(transparent))]
pub struct Psn(#[cfg_attr(feature = "serde", serde(deserialize_with = "within_24_bits"))] u32);

impl Psn {
    /// Keeps the low 24 bits of `value`.
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    /// The number, below 2^24.
    pub const fn get(self) -> u32 {
        self.0
    }

    pub(crate) const fn plus(self, packets: u64) -> Self {
        Self::new(self.0.wrapping_add(packets as u32))
    }

    pub(crate) const fn previous(self) -> Self {
        Self::new(self.0.wrapping_sub(1))
    }

    /// How far `self` is ahead of `other`, taking the shorter way round.
    pub(crate) const fn since(self, other: Self) -> i32 {
        (self.0.wrapping_sub(other.0) << 8) as i32 >> 8
    }
}

/// A queue pair's number on its device: 24 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(transparent))]
pub struct QpNumber(#[cfg_attr(feature = "serde", serde(deserialize_with = "within_24_bits"))] u32);

impl QpNumber {
    /// Keeps the low 24 bits of `value`.
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    /// The number, below 2^24.
    pub const fn get(self) -> u32 {
        self.0
    }
}

/// The key that lets a peer reach a memory region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct RemoteKey(pub u32);

/// A port's address within an InfiniBand subnet. It is 0 on RoCE.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Lid(pub u16);

/// A port's global address. On RoCE v2 it is an IP address, with IPv4 mapped into IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Gid(Ipv6Addr);

impl Gid {
    /// The bytes in wire order.
    pub const fn octets(self) -> [u8; 16] {
        self.0.octets()
    }

    /// The IP address that this GID stands for on RoCE v2.
    pub const fn ip(self) -> IpAddr {
        self.0.to_canonical()
    }
}

impl From<[u8; 16]> for Gid {
    fn from(octets: [u8; 16]) -> Self {
        Self(octets.into())
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(v4) => Self(v4.to_ipv6_mapped()),
            IpAddr::V6(v6) => Self(v6),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The most payload that one packet carries. Casting it gives the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(try_from = "u32", into = "u32")
)]
#[non_exhaustive]
pub enum Mtu {
    /// 256 bytes.
    B256 = 256,
    /// 512 bytes.
    B512 = 512,
    /// 1024 bytes.
    B1024 = 1024,
    /// 2048 bytes.
    B2048 = 2048,
    /// 4096 bytes.
    B4096 = 4096,
}

impl Mtu {
    /// Every size, smallest first.
    pub const ALL: &[Self] = &[Self::B256, Self::B512, Self::B1024, Self::B2048, Self::B4096];

    /// The size in bytes.
    pub const fn bytes(self) -> u32 {
        self as u32
    }

    /// The value of this size in `enum ibv_mtu`.
    pub(crate) const fn code(self) -> u32 {
        (self.bytes() / 128).ilog2()
    }

    /// The largest size that is at most `bytes`, or the smallest there is.
    pub(crate) fn at_most(bytes: u32) -> Self {
        Self::ALL.iter().copied().rfind(|mtu| mtu.bytes() <= bytes).unwrap_or(Self::B256)
    }
}

impl TryFrom<u32> for Mtu {
    type Error = crate::Error;

    fn try_from(bytes: u32) -> crate::Result<Self> {
        let mtu = Self::at_most(bytes);
        crate::error::require(mtu.bytes() == bytes, "a path MTU is 256, 512, 1024, 2048 or 4096")?;
        Ok(mtu)
    }
}

impl From<Mtu> for u32 {
    fn from(mtu: Mtu) -> Self {
        mtu.bytes()
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn psn_distance_crosses_the_wrap() {
        let last = Psn::new(MASK_24);
        assert_eq!(last.plus(3), Psn::new(2));
        assert_eq!(Psn::new(2).since(last), 3);
        assert_eq!(last.since(Psn::new(2)), -3);
        assert_eq!(Psn::new(0).previous(), last);
    }

    #[test]
    fn only_real_mtus_convert() {
        assert_eq!(Mtu::try_from(2048).unwrap(), Mtu::B2048);
        assert!(Mtu::try_from(1500).is_err());
        assert!(Mtu::try_from(0).is_err());
        assert_eq!((Mtu::B1024 as u32, Mtu::B1024.code()), (1024, 3));
    }

    #[cfg(feature = "serde")]
    #[test]
    fn a_number_over_24_bits_does_not_deserialize() {
        use serde::Deserialize;
        let given = serde::de::value::U32Deserializer::<serde::de::value::Error>::new;
        assert_eq!(Psn::deserialize(given(MASK_24)), Ok(Psn::new(MASK_24)));
        assert!(Psn::deserialize(given(1 << 24)).is_err() && QpNumber::deserialize(given(1 << 24)).is_err());
    }
}
