//! The invariant CRC: Ethernet's CRC-32 over the IP, UDP and transport headers and the payload, with
//! the fields that a router may change set to ones.
//!
//! The ICRC covers the IPv4 identification field, which a UDP socket neither sets nor reveals. Sending
//! relies on how Linux numbers datagrams (see `socket`). Receiving solves for the field: a CRC is
//! linear, so a mismatch corresponds to exactly one 16-bit value or else shows corruption.

use std::net::{IpAddr, SocketAddr};

pub(crate) const LEN: usize = 4;

/// Stands in for InfiniBand's local route header.
const LRH_LEN: usize = 8;
const IPV4_LEN: usize = 20;
const IPV6_LEN: usize = 40;
const UDP_LEN: usize = 8;
const BTH_LEN: usize = 12;
/// The byte of the base transport header that holds the congestion bits.
const BTH_VARIANT_BYTE: usize = 4;
const UDP: u8 = 17;

/// The two ends of a datagram, which are of one address family.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Flow {
    pub(crate) from: SocketAddr,
    pub(crate) to: SocketAddr,
}

/// The ICRC of `covered`, which runs from the base transport header through the padding, in wire order.
pub(crate) fn compute(flow: &Flow, ipv4_id: u16, covered: &[u8]) -> [u8; LEN] {
    let mut masked = [0xff; LRH_LEN + IPV6_LEN + UDP_LEN + BTH_LEN];
    let udp_len = (UDP_LEN + covered.len() + LEN) as u16;
    let ip = &mut masked[LRH_LEN..];
    let ip_len = if let (IpAddr::V4(from), IpAddr::V4(to)) = (flow.from.ip(), flow.to.ip()) {
        ip[0] = 0x45;
        ip[2..4].copy_from_slice(&udp_len.wrapping_add(IPV4_LEN as u16).to_be_bytes());
        ip[4..6].copy_from_slice(&ipv4_id.to_be_bytes());
        // RoCEv2 requires "don't fragment".
        ip[6..8].copy_from_slice(&[0x40, 0]);
        ip[9] = UDP;
        ip[12..16].copy_from_slice(&from.octets());
        ip[16..20].copy_from_slice(&to.octets());
        IPV4_LEN
    } else {
        ip[0] = 0x6f;
        ip[4..6].copy_from_slice(&udp_len.to_be_bytes());
        ip[6] = UDP;
        ip[8..24].copy_from_slice(&crate::Gid::from(flow.from.ip()).octets());
        ip[24..40].copy_from_slice(&crate::Gid::from(flow.to.ip()).octets());
        IPV6_LEN
    };
    let udp = &mut ip[ip_len..];
    udp[0..2].copy_from_slice(&flow.from.port().to_be_bytes());
    udp[2..4].copy_from_slice(&flow.to.port().to_be_bytes());
    udp[4..6].copy_from_slice(&udp_len.to_be_bytes());
    let (bth, rest) = covered.split_at(BTH_LEN.min(covered.len()));
    udp[UDP_LEN..][..bth.len()].copy_from_slice(bth);
    udp[UDP_LEN + BTH_VARIANT_BYTE] = 0xff;

    let mut crc = crc32fast::Hasher::new();
    crc.update(&masked[..LRH_LEN + ip_len + UDP_LEN + BTH_LEN]);
    crc.update(rest);
    crc.finalize().to_le_bytes()
}

/// The IPv4 identification with which `datagram` is intact, or `None` if there is none. A right
/// `guess` saves the solving. IPv6 has no such field, and an intact datagram gives 0.
pub(crate) fn verify(flow: &Flow, guess: u16, datagram: &[u8]) -> Option<u16> {
    let (covered, received) = datagram.split_last_chunk::<LEN>()?;
    let mismatch = u32::from_le_bytes(compute(flow, guess, covered)) ^ u32::from_le_bytes(*received);
    if flow.from.is_ipv6() {
        return (mismatch == 0).then_some(0);
    }
    if mismatch == 0 {
        return Some(guess);
    }
    // The mismatch is the error in the field, carried through every byte from the field on.
    let carried = IPV4_LEN - 4 + UDP_LEN + covered.len();
    let error = u16::try_from(multiply(mismatch, *REWIND.get(carried)?)).ok()?;
    Some(guess ^ error.swap_bytes())
}

/// The generator, bit-reflected like the CRC register: the top bit stands for 1.
const POLYNOMIAL: u32 = 0xedb8_8320;
const ONE: u32 = 1 << 31;

/// `REWIND[n]` is x^(-8n): multiplying by it undoes `n` bytes of shifting.
static REWIND: [u32; 4200] = {
    let mut table = [ONE; 4200];
    let mut bit = 8;
    let mut value = ONE;
    while bit < 8 * table.len() {
        value = if value & ONE != 0 { (value ^ POLYNOMIAL) << 1 | 1 } else { value << 1 };
        table[bit / 8] = value;
        bit += 1;
    }
    table
};

fn multiply(a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    for power in 0..32 {
        product ^= b & (a >> (31 - power) & 1).wrapping_neg();
        b = b >> 1 ^ POLYNOMIAL & (b & 1).wrapping_neg();
    }
    product
}
