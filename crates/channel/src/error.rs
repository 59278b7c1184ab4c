//! The channel's error type, and its mapping to `io::Error`.

use rdmakit_verbs::Status;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::Arc;

/// The result of a call on a channel.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed.
///
/// After `PeerLost`, `Protocol`, `Transport`, `Device`, `PortDown` or `DeviceFatal` the channel is dead: it
/// delivers what had arrived, and then repeats the error.
///
/// All text in it is for people, and may change: match on the variant. Its message includes the cause,
/// so `source` gives `None`.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A non-blocking call would have to wait. Call again once the half's descriptor is readable.
    #[error("the call would block")]
    WouldBlock,
    /// The time-out passed. Nothing was lost, and the call can be repeated.
    #[error("the call timed out")]
    TimedOut,
    /// The message was not sent.
    #[error("a message of {len} bytes is over the limit of {limit}")]
    #[non_exhaustive]
    TooLarge {
        /// The message's length.
        len: usize,
        /// The most that would have been taken.
        limit: usize,
    },
    /// Sending has been finished.
    #[error("the channel has finished sending")]
    Finished,
    /// Closing found data that the application had not read. It can still be read.
    #[error("the peer sent data that has not been read")]
    Unread,
    /// The peer dropped its [`Sender`](crate::Sender) without ending it. Our own direction still works.
    #[error("the peer stopped sending without finishing")]
    Abandoned,
    /// The peer went away, or stopped answering, without an orderly close.
    #[error("the peer is gone")]
    PeerLost,
    /// The peer could not, or would not, set its end up.
    #[error("the peer refused the channel: {reason}")]
    #[non_exhaustive]
    Refused {
        /// The peer's reason, cut down to a line of printable ASCII.
        reason: String,
    },
    /// The peer broke a rule of the protocol. The text names the rule.
    #[error("the peer broke the channel's protocol: {0}")]
    Protocol(&'static str),
    /// A send or a receive failed on the device.
    #[error("the RDMA connection failed: {0}")]
    Transport(Status),
    /// The device refused a verb.
    #[error("{0}")]
    Device(Arc<rdmakit_verbs::Error>),
    /// This end's port stopped being active.
    #[error("port {port} of the RDMA device {device} went down")]
    #[non_exhaustive]
    PortDown {
        /// The device's name.
        device: String,
        /// The port, counting from 1.
        port: u8,
    },
    /// This end's device reported a fatal error, or was removed.
    #[error("the RDMA device {device} failed or was removed; `dmesg` may say why")]
    #[non_exhaustive]
    DeviceFatal {
        /// The device's name.
        device: String,
    },
    /// [`Listener::bind`](crate::Listener::bind) found no RDMA device on this host.
    #[error("this host has no RDMA device: {reason}; DeviceChoice::Soft works without one")]
    #[non_exhaustive]
    NoAdapter {
        /// What the search for devices came to.
        reason: String,
    },
    /// The device, or this pair of ends, cannot carry a channel.
    #[error("{0}")]
    Unsupported(&'static str),
    /// No device can stand for this local address of the set-up connection.
    #[error("no usable RDMA port has the address {address}, and there is no InfiniBand port to use instead")]
    #[non_exhaustive]
    NoDevice {
        /// The address.
        address: IpAddr,
    },
    /// [`DeviceChoice::Named`](crate::DeviceChoice::Named) names a device that this host does not have.
    #[error("there is no RDMA device called {name:?}")]
    #[non_exhaustive]
    UnknownDevice {
        /// The name.
        name: String,
    },
    /// A setting or an argument is not allowed. The text names the rule.
    #[error("{0}")]
    Invalid(&'static str),
    /// The operating system refused.
    #[error("{action} failed: {cause}")]
    #[non_exhaustive]
    Io {
        /// What was being done.
        action: &'static str,
        /// What the system said.
        cause: Arc<io::Error>,
    },
}

impl Error {
    /// A function for `map_err` that wraps an I/O error with what was being done.
    pub(crate) fn io<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |cause| Self::Io { action, cause: Arc::new(cause.into()) }
    }
}

impl From<rdmakit_verbs::Error> for Error {
    fn from(error: rdmakit_verbs::Error) -> Self {
        Self::Device(Arc::new(error))
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            // `WouldBlock` is routine, so it must not allocate.
            Error::WouldBlock => return ErrorKind::WouldBlock.into(),
            Error::TimedOut => ErrorKind::TimedOut,
            Error::TooLarge { .. } | Error::Invalid(_) => ErrorKind::InvalidInput,
            Error::Finished => ErrorKind::BrokenPipe,
            Error::Abandoned => ErrorKind::UnexpectedEof,
            Error::PeerLost => ErrorKind::ConnectionReset,
            Error::Refused { .. } => ErrorKind::ConnectionRefused,
            Error::Protocol(_) => ErrorKind::InvalidData,
            Error::Transport(_) => ErrorKind::ConnectionAborted,
            Error::Unsupported(_) => ErrorKind::Unsupported,
            Error::NoDevice { .. } => ErrorKind::AddrNotAvailable,
            Error::UnknownDevice { .. } | Error::NoAdapter { .. } => ErrorKind::NotFound,
            Error::PortDown { .. } | Error::DeviceFatal { .. } => ErrorKind::NetworkDown,
            Error::Io { cause, .. } => cause.kind(),
            Error::Unread | Error::Device(_) => ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

pub(crate) fn require(holds: bool, otherwise: impl FnOnce() -> Error) -> Result<()> {
    if holds { Ok(()) } else { Err(otherwise()) }
}
