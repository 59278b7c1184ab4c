//! The file descriptors and threads that a process needs, and the limits on them that it can run into.

use super::Fault;
use serde::{Deserialize, Serialize};
use std::io;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Resources {
    pub descriptors: u64,
    /// Child processes count too.
    pub threads: u64,
}

impl Resources {
    /// These resources, and `each` again for every one of `count`.
    pub fn plus(self, count: usize, each: Self) -> Self {
        let count = count as u64;
        Self {
            descriptors: self.descriptors + count * each.descriptors,
            threads: self.threads + count * each.threads,
        }
    }
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum ProcessLimit {
    #[error("limit on open files (`ulimit -n`, RLIMIT_NOFILE)")]
    OpenFiles,
    #[error("limit on processes and threads (`ulimit -u`, RLIMIT_NPROC, or the cgroup's pids.max)")]
    Threads,
}

impl ProcessLimit {
    /// The limit behind a failure to open a descriptor, or to start a thread or a process.
    pub fn behind(error: &io::Error) -> Option<Self> {
        match error.raw_os_error()? {
            libc::EMFILE | libc::ENFILE => Some(Self::OpenFiles),
            libc::EAGAIN => Some(Self::Threads),
            _ => None,
        }
    }

    /// The limit behind a failed verb. Drivers give EAGAIN for other reasons, so only open files count.
    pub fn behind_fault(fault: &Fault) -> Option<Self> {
        matches!(fault, Fault::Verb { errno: Some(libc::EMFILE | libc::ENFILE), .. })
            .then_some(Self::OpenFiles)
    }

    pub fn reached(self) -> String {
        format!("rdmakit has reached its {self}")
    }
}

/// A limit that leaves a process less than it needs.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("its {limit} leaves {free}, and it needs {needed}")]
pub struct Shortage {
    pub limit: ProcessLimit,
    pub needed: u64,
    pub free: u64,
}
