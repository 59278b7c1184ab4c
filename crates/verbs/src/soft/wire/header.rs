//! The layouts of RoCE's transport headers (InfiniBand Architecture Specification, volume 1, chapter 9).

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Base transport header.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Bth {
    pub(super) opcode: u8,
    pub(super) flags: u8,
    pub(super) pkey: U16,
    /// The top byte holds the congestion bits.
    pub(super) dest_qp: U32,
    /// The top bit asks for an acknowledgement.
    pub(super) psn: U32,
}

impl Bth {
    pub(super) const SOLICITED: u8 = 0x80;
    /// Adapters set this whenever no alternate path is armed.
    pub(super) const MIGRATED: u8 = 0x40;
    pub(super) const PAD_SHIFT: u8 = 4;
    pub(super) const VERSION_MASK: u8 = 0x0f;
    pub(super) const ACK_REQUEST: u32 = 1 << 31;
    /// Full membership of the default partition, the only one on RoCE.
    pub(super) const DEFAULT_PKEY: u16 = 0xffff;
}

/// RDMA extended transport header.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Reth {
    pub(super) address: U64,
    pub(super) key: U32,
    pub(super) len: U32,
}

/// Atomic extended transport header.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct AtomicEth {
    pub(super) address: U64,
    pub(super) key: U32,
    pub(super) swap_or_add: U64,
    pub(super) compare: U64,
}

/// The opcodes of the reliable-connection service. A send's and a write's six follow one order:
/// first, middle, last, last with immediate, only, only with immediate.
pub(super) mod opcode {
    pub(crate) const SEND_FIRST: u8 = 0x00;
    pub(crate) const WRITE_FIRST: u8 = 0x06;
    pub(crate) const READ_REQUEST: u8 = 0x0c;
    pub(crate) const READ_RESPONSE_FIRST: u8 = 0x0d;
    pub(crate) const READ_RESPONSE_MIDDLE: u8 = 0x0e;
    pub(crate) const READ_RESPONSE_LAST: u8 = 0x0f;
    pub(crate) const READ_RESPONSE_ONLY: u8 = 0x10;
    pub(crate) const ACK: u8 = 0x11;
    pub(crate) const ATOMIC_ACK: u8 = 0x12;
    pub(crate) const COMPARE_SWAP: u8 = 0x13;
    pub(crate) const FETCH_ADD: u8 = 0x14;
}
