//! `Fault`: what went wrong on one end of a run, as observed. Finding the cause is `diagnose`'s job.

use super::gpu::GpuFault;
use crate::name::Name;
use crate::units::bytes;
use rdmakit_verbs::Status;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[serde(tag = "fault", rename_all = "kebab-case")]
pub enum Fault {
    #[error("{what}")]
    Unsupported { what: String },
    /// The request is beyond the server's limits, or does not fit what the other end set up.
    #[error("{why}")]
    Refused { why: String },
    #[error("{text}")]
    Verb { text: String, errno: Option<i32> },
    /// The queue pair could not be given its peer's address.
    #[error("{text}")]
    Connect { text: String, errno: Option<i32> },
    /// librdmacm made no connection. If the peer `refused` it, the peer may know why.
    #[error("{text}")]
    Cm { text: String, refused: bool },
    #[error("librdmacm finds no /dev/infiniband/rdma_cm")]
    NoCm,
    #[error("the run needs {} of locked memory, and the limit is {}", bytes(*needed), bytes(*allowed))]
    Memlock { needed: u64, allowed: u64 },
    #[error("{cause}")]
    Gpu { cause: Box<GpuFault> },
    #[error("{device} is gone")]
    DeviceGone { device: Name },
    #[error("the GID is no longer in the port's table")]
    GidGone,
    /// `at_start` means that the port was down already when the test first tried to use it.
    #[error("the port {} down", if *at_start { "is" } else { "went" })]
    PortDown {
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        at_start: bool,
    },
    #[error("the adapter reported a fatal error")]
    DeviceFatal,
    #[error("{status}")]
    Completion { status: Status, vendor: u32 },
    #[error("nothing completed for {seconds} s")]
    Stalled { seconds: u64 },
    #[error("message {message} arrived with wrong data at byte {offset}")]
    WrongData { message: u64, offset: u64 },
    #[error("{sent} messages were acknowledged, but {received} arrived")]
    WrongCount { sent: u64, received: u64 },
    /// Messages were lost on UC or UD, which promise no delivery.
    #[error("{} of {sent} messages were lost", sent.saturating_sub(*received))]
    Lost { sent: u64, received: u64 },
    /// `pipe` cannot read or write its own end of the stream.
    #[error("{text}")]
    Stream { text: String },
    /// The run's `RunControl` ended it, and has the reason.
    #[error("the run was abandoned")]
    Abandoned,
    #[error("a fault that only a later version can describe")]
    #[serde(other)]
    Unknown,
}

impl From<rdmakit_verbs::Error> for Fault {
    #[cold]
    fn from(error: rdmakit_verbs::Error) -> Self {
        Self::Verb { errno: error.raw_os_error(), text: error.to_string() }
    }
}

impl From<GpuFault> for Fault {
    fn from(cause: GpuFault) -> Self {
        Self::Gpu { cause: Box::new(cause) }
    }
}

impl Fault {
    /// Whether all that is wrong is that a GPU has no memory of its own to test.
    pub fn is_unified_memory(&self) -> bool {
        matches!(self, Self::Gpu { cause } if matches!(**cause, GpuFault::Unified { .. }))
    }
    /// How many messages were lost, if that is all that went wrong and others did arrive.
    pub fn partial_loss(&self) -> Option<u64> {
        match *self {
            Self::Lost { sent, received: received @ 1.. } => Some(sent.saturating_sub(received)),
            _ => None,
        }
    }

    /// Whether the peer never answered, as opposed to refusing.
    pub fn is_silence(&self) -> bool {
        // Kernel Soft-RoCE flushes a queue pair when its own host drops one of its packets.
        let unanswered = matches!(
            self,
            Self::Completion {
                status: Status::RETRY_EXCEEDED | Status::RESPONSE_TIMEOUT | Status::FLUSHED,
                ..
            }
        );
        unanswered || matches!(self, Self::Stalled { .. } | Self::Connect { .. } | Self::Cm { .. })
    }

    /// How far this fault is from a root cause. When both ends fail, the lower number is reported.
    pub fn distance(&self) -> u8 {
        match self {
            Self::PortDown { .. } | Self::DeviceFatal | Self::DeviceGone { .. } => 0,
            Self::Completion { status: Status::FLUSHED, .. } => 4,
            Self::Completion { status: Status::RETRY_EXCEEDED | Status::RESPONSE_TIMEOUT, .. }
            | Self::Cm { refused: true, .. } => 2,
            Self::Stalled { .. } | Self::WrongCount { .. } => 3,
            Self::Abandoned => 5,
            _ => 1,
        }
    }
}
