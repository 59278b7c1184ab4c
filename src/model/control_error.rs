//! The ways in which a control connection fails: while it is made, in its handshake, and afterwards.

use super::{Fault, Target};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

#[derive(Debug)]
pub enum ConnectError {
    Resolve {
        host: String,
        error: io::Error,
    },
    Connect {
        address: SocketAddr,
        error: io::Error,
    },
    Rejected {
        address: SocketAddr,
        rejection: HandshakeError,
    },
    Ssh {
        target: Target,
        copy: bool,
        status: Option<i32>,
        said: Vec<String>,
        rejection: HandshakeError,
    },
    /// The server answered, and refused the client.
    Declined(Fault),
    /// This host could not set up its own end, or the connection broke at once.
    Control(ControlError),
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error(transparent)]
    Control(#[from] ControlError),
    #[error("it does not speak rdmakit's protocol")]
    Stranger,
    #[error("the server has a key and the client has none")]
    KeyNeeded,
    #[error("the server is open, and the client does not expect that")]
    ServerIsOpen,
    #[error("the keys differ")]
    WrongKey,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum ControlError {
    #[error("the connection was closed")]
    Closed,
    #[error("the other side stopped answering")]
    Silent,
    #[error("interrupted")]
    Interrupted,
    #[error("{0}")]
    Io(Arc<io::Error>),
    #[error("protocol error: {0}")]
    Protocol(String),
}

impl From<io::Error> for ControlError {
    fn from(error: io::Error) -> Self {
        Self::Io(error.into())
    }
}
