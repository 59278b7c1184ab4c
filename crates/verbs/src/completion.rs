//! Work completions and their statuses.

use crate::QpNumber;
use crate::system::abi;
use std::fmt;

/// How a work request ended, numbered as `ibv_wc_status` is.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Status(u32);

impl Status {
    /// The request succeeded.
    pub const SUCCESS: Self = Self(0);
    /// The message was longer than the receive buffer, or than the port allows.
    pub const LOCAL_LENGTH: Self = Self(1);
    /// The local memory does not allow this access.
    pub const LOCAL_PROTECTION: Self = Self(4);
    /// The queue pair had already failed. The first failure has the cause.
    pub const FLUSHED: Self = Self(5);
    /// The peer's answer did not fit the request.
    pub const BAD_RESPONSE: Self = Self(7);
    /// The peer found the request malformed, too long or not enabled.
    pub const REMOTE_INVALID_REQUEST: Self = Self(9);
    /// The peer refused the key, the address range or the kind of access.
    pub const REMOTE_ACCESS: Self = Self(10);
    /// The peer failed while carrying the request out.
    pub const REMOTE_OPERATION: Self = Self(11);
    /// The peer never acknowledged it.
    pub const RETRY_EXCEEDED: Self = Self(12);
    /// The peer had no receive posted.
    pub const RNR_RETRY_EXCEEDED: Self = Self(13);
    /// The peer never answered. EFA reports this in place of [`Status::RETRY_EXCEEDED`].
    pub const RESPONSE_TIMEOUT: Self = Self(20);

    /// Whether this is [`Status::SUCCESS`].
    #[inline(always)]
    pub const fn is_success(self) -> bool {
        self.0 == 0
    }

    /// The number that other RDMA tools print.
    pub const fn code(self) -> u32 {
        self.0
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = match self.0 {
            0 => "success",
            1 => "local length error",
            2 => "local queue pair operation error",
            4 => "local protection error",
            5 => "request flushed",
            7 => "bad response",
            8 => "local access error",
            9 => "remote invalid request",
            10 => "remote access error",
            11 => "remote operation error",
            12 => "transport retries exceeded",
            13 => "receiver-not-ready retries exceeded",
            16 => "remote abort",
            19 => "fatal error",
            20 => "response timeout",
            21 => "general error",
            _ => "completion error",
        };
        write!(f, "{words} (status {})", self.0)
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// What kind of request completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CompletionKind {
    /// A send.
    Send = 0,
    /// An RDMA write.
    Write = 1,
    /// An RDMA read.
    Read = 2,
    /// A compare-and-swap.
    CompareSwap = 3,
    /// A fetch-and-add.
    FetchAdd = 4,
    /// A receive that a send filled.
    Receive = 128,
    /// A receive that a write with an immediate value used up, leaving its buffer alone.
    ReceiveWrite = 129,
}

/// A finished work request. Of a failed one, only the id, status, queue pair and vendor code are known.
#[derive(Clone, Copy, Default)]
#[repr(transparent)] // so that a device can fill a slice of these directly
pub struct Completion(pub(crate) abi::ibv_wc);

impl Completion {
    pub(crate) fn new(id: u64, qp: QpNumber, kind: CompletionKind, bytes: u32, imm: Option<u32>) -> Self {
        Self(abi::ibv_wc {
            wr_id: id,
            opcode: kind as u32,
            byte_len: bytes,
            imm_data: imm.unwrap_or(0).to_be(),
            qp_num: qp.get(),
            wc_flags: if imm.is_some() { abi::IBV_WC_WITH_IMM } else { 0 },
            ..Default::default()
        })
    }

    pub(crate) fn failed(id: u64, qp: QpNumber, status: Status) -> Self {
        Self(abi::ibv_wc { wr_id: id, status: status.0, qp_num: qp.get(), ..Default::default() })
    }

    /// The id that the request was posted with.
    #[inline(always)]
    pub fn id(&self) -> u64 {
        self.0.wr_id
    }

    /// How the request ended.
    #[inline(always)]
    pub fn status(&self) -> Status {
        Status(self.0.status)
    }

    /// The queue pair that the request was posted to.
    #[inline(always)]
    pub fn qp(&self) -> QpNumber {
        QpNumber::new(self.0.qp_num)
    }

    /// The adapter's own code for a failure.
    pub fn vendor_error(&self) -> u32 {
        self.0.vendor_err
    }

    /// The kind of request, if it succeeded.
    pub fn kind(&self) -> Option<CompletionKind> {
        use CompletionKind::*;
        let kinds = [Send, Write, Read, CompareSwap, FetchAdd, Receive, ReceiveWrite];
        kinds.into_iter().find(|&kind| self.status().is_success() && kind as u32 == self.0.opcode)
    }

    /// The length of the message, if this is a receive that succeeded.
    #[inline(always)]
    pub fn received_bytes(&self) -> Option<u32> {
        let receive = self.0.opcode & CompletionKind::Receive as u32 != 0;
        (self.status().is_success() && receive).then_some(self.0.byte_len)
    }

    /// The immediate value, if this is a receive that succeeded and the message had one.
    #[inline(always)]
    pub fn immediate(&self) -> Option<u32> {
        self.received_bytes()?;
        (self.0.wc_flags & abi::IBV_WC_WITH_IMM != 0).then_some(u32::from_be(self.0.imm_data))
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("id", &self.id())
            .field("status", &self.status())
            .field("qp", &self.qp())
            .field("kind", &self.kind())
            .finish_non_exhaustive()
    }
}
