//! The library's error type.

use std::io;

/// The result of a verb.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a verb failed. A request that fails after it was posted gives a
/// [`Status`](crate::Status) instead.
///
/// All text in it is for people, and may change: match on the variant and on
/// [`raw_os_error`](Self::raw_os_error). Its message includes the cause, so `source` gives `None`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// libibverbs is missing or unusable. Holds the dynamic loader's own words.
    #[error("cannot load libibverbs: {0}")]
    Load(String),
    /// librdmacm is missing or unusable. Holds the dynamic loader's own words.
    #[error("cannot load librdmacm: {0}")]
    LoadCm(String),
    /// libefa, which an EFA device needs, is missing or unusable. Holds the dynamic loader's own words.
    #[error("cannot load libefa: {0}")]
    LoadEfa(String),
    /// librdmacm is there, but the kernel's connection manager is not.
    #[error("librdmacm finds no /dev/infiniband/rdma_cm")]
    NoCm,
    /// The device, its driver or the library lacks what was asked for. This stands for every `EOPNOTSUPP`.
    #[error("not supported: {what}")]
    #[non_exhaustive]
    Unsupported {
        /// The call or the feature, in words for people.
        what: &'static str,
    },
    /// The device, its driver or the operating system refused.
    #[error("{verb} failed: {cause}")]
    #[non_exhaustive]
    Verb {
        /// The call that failed, in words for people.
        verb: &'static str,
        /// What it returned.
        cause: io::Error,
    },
    /// The work queue has no free slot. Poll for completions and post again.
    #[error("the work queue is full")]
    #[non_exhaustive]
    QueueFull {
        /// How many requests of the list went in before it filled.
        posted: usize,
    },
    /// The arguments break a rule of the verbs. The text names the rule.
    #[error("{0}")]
    Invalid(&'static str),
}

impl Error {
    pub(crate) fn os(verb: &'static str, cause: impl Into<io::Error>) -> Self {
        match cause.into() {
            cause if cause.raw_os_error() == Some(libc::EOPNOTSUPP) => Self::unsupported(verb),
            cause => Self::Verb { verb, cause },
        }
    }

    pub(crate) fn errno(verb: &'static str, errno: i32) -> Self {
        Self::os(verb, io::Error::from_raw_os_error(errno))
    }

    pub(crate) fn unsupported(what: &'static str) -> Self {
        Self::Unsupported { what }
    }

    pub(crate) fn last(verb: &'static str) -> Self {
        Self::os(verb, io::Error::last_os_error())
    }

    /// Adds to `QueueFull`'s count the `before` requests of the same list that earlier calls posted.
    #[cold]
    pub(crate) fn after(self, before: usize) -> Self {
        match self {
            Self::QueueFull { posted } => Self::QueueFull { posted: before + posted },
            other => other,
        }
    }

    /// The `errno` behind this error, if it has one.
    pub fn raw_os_error(&self) -> Option<i32> {
        match self {
            Self::Verb { cause, .. } => cause.raw_os_error(),
            Self::Unsupported { .. } => Some(libc::EOPNOTSUPP),
            Self::NoCm => Some(libc::ENODEV),
            _ => None,
        }
    }
}

pub(crate) fn require(holds: bool, rule: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Invalid(rule)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drivers_lack_is_unsupported_and_a_cause_is_told_once() {
        let lack = Error::errno("ibv_create_srq", libc::EOPNOTSUPP);
        assert!(matches!(lack, Error::Unsupported { .. }) && lack.raw_os_error() == Some(libc::EOPNOTSUPP));
        let refusal = Error::errno("ibv_reg_mr", libc::ENOMEM);
        assert!(refusal.to_string().contains("os error 12") && std::error::Error::source(&refusal).is_none());
    }
}
