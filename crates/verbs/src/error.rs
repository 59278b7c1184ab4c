use std::io;

/// The result of a verb.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a verb failed. A request that fails after it was posted gives a
/// [`Status`](crate::Status) instead.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// libibverbs is missing or unusable. Holds the dynamic loader's own words.
    #[error("cannot load libibverbs: {0}")]
    Load(String),
    /// librdmacm is missing or unusable. Holds the dynamic loader's own words.
    #[error("cannot load librdmacm: {0}")]
    LoadCm(String),
    /// The device, its driver or the operating system refused.
    #[error("{verb} failed: {source}")]
    #[non_exhaustive]
    Verb {
        /// The call that failed.
        verb: &'static str,
        /// What it returned.
        source: io::Error,
    },
    /// The work queue has no free slot. Poll for completions and post again.
    #[error("the work queue is full")]
    #[non_exhaustive]
    QueueFull {
        /// How many requests of the list went in before it filled.
        posted: usize,
    },
    /// The arguments break a rule of the verbs, which this names.
    #[error("{0}")]
    Invalid(&'static str),
}

impl Error {
    pub(crate) fn os(verb: &'static str, source: impl Into<io::Error>) -> Self {
        Self::Verb { verb, source: source.into() }
    }

    pub(crate) fn errno(verb: &'static str, errno: i32) -> Self {
        Self::os(verb, io::Error::from_raw_os_error(errno))
    }

    pub(crate) fn unsupported(what: &'static str) -> Self {
        Self::errno(what, libc::EOPNOTSUPP)
    }

    pub(crate) fn last(verb: &'static str) -> Self {
        Self::os(verb, io::Error::last_os_error())
    }

    /// For a list of which `before` requests went in by earlier calls.
    #[cold]
    pub(crate) fn after(self, before: usize) -> Self {
        match self {
            Self::QueueFull { posted } => Self::QueueFull { posted: before + posted },
            other => other,
        }
    }

    /// The `errno` behind this error, if the system gave one.
    pub fn raw_os_error(&self) -> Option<i32> {
        match self {
            Self::Verb { source, .. } => source.raw_os_error(),
            _ => None,
        }
    }
}

pub(crate) fn require(holds: bool, rule: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Invalid(rule)) }
}
