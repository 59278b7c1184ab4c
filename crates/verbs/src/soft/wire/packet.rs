//! Parses RoCEv2 packets into checked, typed values, and emits them again.

use super::header::{AtomicEth, Bth, Reth, opcode};
use super::icrc;
use crate::request::Atomic;
use crate::{Psn, QpNumber, RemoteAddress, RemoteKey};
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, IntoBytes};

/// Why a datagram is not a packet that we can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Malformed {
    /// Shorter than its headers, or not a whole number of words.
    Length,
    Version(u8),
    Partition(u16),
    /// Another service, or a congestion notification.
    Opcode(u8),
    Syndrome(u8),
    /// A payload after a header that takes none.
    Payload,
}

/// Where a packet stands in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Position {
    pub(crate) first: bool,
    pub(crate) last: bool,
}

/// Bytes of the responder's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Range {
    pub(crate) start: RemoteAddress,
    pub(crate) len: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Nak {
    Sequence = 0,
    InvalidRequest = 1,
    RemoteAccess = 2,
    RemoteOperation = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Syndrome {
    Ack,
    /// No receive is posted; holds the code of the time to wait.
    NotReady(u8),
    Nak(Nak),
}

/// Only a last packet has an `immediate`, and a write has a `range` in exactly its first. `msn` counts
/// the messages that the responder has completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Body {
    Send { position: Position, immediate: Option<u32> },
    Write { range: Option<Range>, last: bool, immediate: Option<u32> },
    Read(Range),
    Atomic(RemoteAddress, Atomic),
    ReadResponse { position: Position, msn: u32 },
    AtomicResponse { original: u64, msn: u32 },
    Ack { syndrome: Syndrome, msn: u32 },
}

impl Body {
    pub(crate) fn is_request(&self) -> bool {
        matches!(self, Self::Send { .. } | Self::Write { .. } | Self::Read(_) | Self::Atomic(..))
    }

    fn opcode(&self) -> u8 {
        let step = |first: bool, last: bool, immediate: Option<u32>| match (first, last) {
            (true, false) => 0,
            (false, false) => 1,
            (false, true) => 2 + u8::from(immediate.is_some()),
            (true, true) => 4 + u8::from(immediate.is_some()),
        };
        match *self {
            Self::Send { position, immediate } => {
                opcode::SEND_FIRST + step(position.first, position.last, immediate)
            }
            Self::Write { range, last, immediate } => {
                opcode::WRITE_FIRST + step(range.is_some(), last, immediate)
            }
            Self::Read(_) => opcode::READ_REQUEST,
            Self::Atomic(_, Atomic::CompareSwap { .. }) => opcode::COMPARE_SWAP,
            Self::Atomic(_, Atomic::FetchAdd { .. }) => opcode::FETCH_ADD,
            Self::ReadResponse { position, .. } => match (position.first, position.last) {
                (true, false) => opcode::READ_RESPONSE_FIRST,
                (false, false) => opcode::READ_RESPONSE_MIDDLE,
                (false, true) => opcode::READ_RESPONSE_LAST,
                (true, true) => opcode::READ_RESPONSE_ONLY,
            },
            Self::AtomicResponse { .. } => opcode::ATOMIC_ACK,
            Self::Ack { .. } => opcode::ACK,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Packet<'a> {
    pub(crate) dest_qp: QpNumber,
    pub(crate) psn: Psn,
    pub(crate) solicited: bool,
    pub(crate) ack_request: bool,
    pub(crate) body: Body,
    pub(crate) payload: &'a [u8],
}

impl<'a> Packet<'a> {
    /// Reads a UDP payload. Its ICRC is not checked here, since that needs the IP addresses.
    pub(crate) fn parse(datagram: &'a [u8]) -> Result<Self, Malformed> {
        let covered =
            datagram.len().checked_sub(icrc::LEN).filter(|len| len % 4 == 0).ok_or(Malformed::Length)?;
        let mut rest = &datagram[..covered];
        let bth: Bth = take(&mut rest)?;
        if bth.flags & Bth::VERSION_MASK != 0 {
            return Err(Malformed::Version(bth.flags & Bth::VERSION_MASK));
        }
        if bth.pkey.get() | 0x8000 != Bth::DEFAULT_PKEY {
            return Err(Malformed::Partition(bth.pkey.get()));
        }
        let body = parse_body(bth.opcode, &mut rest)?;
        if !rest.is_empty()
            && !matches!(body, Body::Send { .. } | Body::Write { .. } | Body::ReadResponse { .. })
        {
            return Err(Malformed::Payload);
        }
        let pad = usize::from(bth.flags >> Bth::PAD_SHIFT & 3);
        Ok(Self {
            dest_qp: QpNumber::new(bth.dest_qp.get()),
            psn: Psn::new(bth.psn.get()),
            solicited: bth.flags & Bth::SOLICITED != 0,
            ack_request: bth.psn.get() & Bth::ACK_REQUEST != 0,
            body,
            payload: &rest[..rest.len().checked_sub(pad).ok_or(Malformed::Length)?],
        })
    }

    /// Appends everything but the ICRC.
    pub(crate) fn emit(&self, out: &mut Vec<u8>) {
        let pad = self.payload.len().wrapping_neg() % 4;
        let bth = Bth {
            opcode: self.body.opcode(),
            flags: Bth::MIGRATED
                | (pad as u8) << Bth::PAD_SHIFT
                | if self.solicited { Bth::SOLICITED } else { 0 },
            pkey: Bth::DEFAULT_PKEY.into(),
            dest_qp: self.dest_qp.get().into(),
            psn: (self.psn.get() | if self.ack_request { Bth::ACK_REQUEST } else { 0 }).into(),
        };
        out.extend_from_slice(bth.as_bytes());
        match self.body {
            Body::Send { immediate, .. } => emit_immediate(immediate, out),
            Body::Write { range, immediate, .. } => {
                range.inspect(|range| emit_range(range, out));
                emit_immediate(immediate, out);
            }
            Body::Read(range) => emit_range(&range, out),
            Body::Atomic(target, atomic) => {
                let (swap_or_add, compare) = match atomic {
                    Atomic::FetchAdd { add } => (add.into(), 0.into()),
                    Atomic::CompareSwap { compare, swap } => (swap.into(), compare.into()),
                };
                let (address, key) = (target.address.into(), target.key.0.into());
                out.extend_from_slice(AtomicEth { address, key, swap_or_add, compare }.as_bytes());
            }
            Body::ReadResponse { position: Position { first: false, last: false }, .. } => {}
            Body::ReadResponse { msn, .. } => emit_aeth(Syndrome::Ack, msn, out),
            Body::AtomicResponse { original, msn } => {
                emit_aeth(Syndrome::Ack, msn, out);
                out.extend_from_slice(&original.to_be_bytes());
            }
            Body::Ack { syndrome, msn } => emit_aeth(syndrome, msn, out),
        }
        out.extend_from_slice(self.payload);
        out.extend_from_slice(&[0; 3][..pad]);
    }
}

fn take<T: FromBytes>(rest: &mut &[u8]) -> Result<T, Malformed> {
    let (value, after) = T::read_from_prefix(rest).map_err(|_| Malformed::Length)?;
    *rest = after;
    Ok(value)
}

fn parse_body(code: u8, rest: &mut &[u8]) -> Result<Body, Malformed> {
    Ok(match code {
        ..opcode::READ_REQUEST => {
            let (write, step) = (code >= opcode::WRITE_FIRST, code % opcode::WRITE_FIRST);
            let position = Position { first: matches!(step, 0 | 4 | 5), last: step >= 2 };
            let range = (write && position.first).then(|| parse_range(rest)).transpose()?;
            let immediate = matches!(step, 3 | 5).then(|| take(rest).map(U32::get)).transpose()?;
            if write {
                Body::Write { range, last: position.last, immediate }
            } else {
                Body::Send { position, immediate }
            }
        }
        opcode::READ_REQUEST => Body::Read(parse_range(rest)?),
        opcode::READ_RESPONSE_FIRST..=opcode::READ_RESPONSE_ONLY => Body::ReadResponse {
            position: Position {
                first: matches!(code, opcode::READ_RESPONSE_FIRST | opcode::READ_RESPONSE_ONLY),
                last: code >= opcode::READ_RESPONSE_LAST,
            },
            msn: if code == opcode::READ_RESPONSE_MIDDLE { 0 } else { parse_positive_aeth(rest)? },
        },
        opcode::ACK => parse_aeth(rest).map(|(syndrome, msn)| Body::Ack { syndrome, msn })?,
        opcode::ATOMIC_ACK => {
            let msn = parse_positive_aeth(rest)?;
            Body::AtomicResponse { original: take(rest).map(U64::get)?, msn }
        }
        opcode::COMPARE_SWAP | opcode::FETCH_ADD => {
            let header: AtomicEth = take(rest)?;
            let atomic = match code {
                opcode::FETCH_ADD => Atomic::FetchAdd { add: header.swap_or_add.get() },
                _ => Atomic::CompareSwap { compare: header.compare.get(), swap: header.swap_or_add.get() },
            };
            Body::Atomic(
                RemoteAddress { address: header.address.get(), key: RemoteKey(header.key.get()) },
                atomic,
            )
        }
        _ => return Err(Malformed::Opcode(code)),
    })
}

fn parse_range(rest: &mut &[u8]) -> Result<Range, Malformed> {
    let reth: Reth = take(rest)?;
    Ok(Range {
        start: RemoteAddress { address: reth.address.get(), key: RemoteKey(reth.key.get()) },
        len: reth.len.get(),
    })
}

fn emit_range(range: &Range, out: &mut Vec<u8>) {
    let reth =
        Reth { address: range.start.address.into(), key: range.start.key.0.into(), len: range.len.into() };
    out.extend_from_slice(reth.as_bytes());
}

fn emit_immediate(immediate: Option<u32>, out: &mut Vec<u8>) {
    immediate.inspect(|value| out.extend_from_slice(&value.to_be_bytes()));
}

/// The acknowledgement header: three bits of kind, five of detail, and 24 of message count.
fn parse_aeth(rest: &mut &[u8]) -> Result<(Syndrome, u32), Malformed> {
    let word = take(rest).map(U32::get)?;
    let byte = (word >> 24) as u8;
    let syndrome = match (byte >> 5, byte & 0x1f) {
        (0, _) => Syndrome::Ack,
        (1, timer) => Syndrome::NotReady(timer),
        (3, 0) => Syndrome::Nak(Nak::Sequence),
        (3, 1) => Syndrome::Nak(Nak::InvalidRequest),
        (3, 2) => Syndrome::Nak(Nak::RemoteAccess),
        (3, 3) => Syndrome::Nak(Nak::RemoteOperation),
        _ => return Err(Malformed::Syndrome(byte)),
    };
    Ok((syndrome, word & 0xff_ffff))
}

fn parse_positive_aeth(rest: &mut &[u8]) -> Result<u32, Malformed> {
    match parse_aeth(rest)? {
        (Syndrome::Ack, msn) => Ok(msn),
        (other, _) => Err(Malformed::Syndrome(syndrome_byte(other))),
    }
}

fn syndrome_byte(syndrome: Syndrome) -> u8 {
    match syndrome {
        // All ones in the credit field: we give no end-to-end credits, so the peer may always send.
        Syndrome::Ack => 0x1f,
        Syndrome::NotReady(timer) => 1 << 5 | timer,
        Syndrome::Nak(code) => 3 << 5 | code as u8,
    }
}

fn emit_aeth(syndrome: Syndrome, msn: u32, out: &mut Vec<u8>) {
    out.extend_from_slice(&(u32::from(syndrome_byte(syndrome)) << 24 | msn & 0xff_ffff).to_be_bytes());
}
