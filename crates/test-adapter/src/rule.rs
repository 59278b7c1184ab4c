//! The rules that the test adapter enforces, and how it reports a breach on standard error.

use nix::errno::Errno;
use std::fmt::Display;
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};

/// Starts the line about something that no correct program does. The rule's name and a colon follow.
pub const BROKEN_PREFIX: &str = "test-adapter: broken rule ";
/// Starts the line about a refusal or a loss that a correct program can meet too.
pub const NOTE_PREFIX: &str = "test-adapter: note ";

/// The result of a verb.
pub(crate) type Verb<T = ()> = Result<T, Errno>;

macro_rules! rules {
    ($($prefix:ident { $($rule:ident = $name:literal,)* })*) => {
        /// Something that real adapters demand. `docs/test-adapter.md` explains each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Rule { $($($rule,)*)* }

        impl Rule {
            pub const ALL: &[Self] = &[$($(Self::$rule,)*)*];

            /// The rule's name in reports.
            pub fn name(self) -> &'static str {
                match self { $($(Self::$rule => $name,)*)* }
            }

            fn prefix(self) -> &'static str {
                match self { $($(Self::$rule)|* => $prefix,)* }
            }
        }
    };
}

rules! {
    BROKEN_PREFIX {
        Handle = "handle",
        DestroyOrder = "destroy-order",
        EventAck = "event-ack",
        Transition = "transition",
        Attributes = "attributes",
        AttributeRange = "attribute-range",
        GlobalRoute = "global-route",
        GidIndex = "gid-index",
        GidFamily = "gid-family",
        HopLimit = "hop-limit",
        Lid = "lid",
        PkeyIndex = "pkey-index",
        PathMtu = "path-mtu",
        Start = "start",
        ReadDepth = "read-depth",
        AtomicCap = "atomic-cap",
        AtomicAlignment = "atomic-alignment",
        DeviceLimit = "device-limit",
        Capacity = "capacity",
        MessageSize = "message-size",
        EmptyEntry = "empty-entry",
        WorkRequest = "work-request",
        ExtendedList = "extended-list",
        Srd = "srd",
        CqOverrun = "cq-overrun",
        Registration = "registration",
        LocalKey = "local-key",
        RemoteKey = "remote-key",
        RemoteRequest = "remote-request",
        ReceiveLength = "receive-length",
    }
    NOTE_PREFIX {
        Unsupported = "unsupported",
        InlineLimit = "inline-limit",
        QueueFull = "queue-full",
        DeepReads = "deep-reads",
        StrictOrdering = "strict-ordering",
        StaleRead = "stale-read",
        Shuffled = "shuffled",
        Flush = "flush",
        NotReady = "not-ready",
        Retries = "retries",
        Unreachable = "unreachable",
        GidType = "gid-type",
        Partition = "partition",
        BlackHole = "black-hole",
        PortDown = "port-down",
    }
}

impl Rule {
    /// Prints the rule and `detail` once only, since a loop may break a rule a million times a second.
    pub(crate) fn report(self, detail: impl Display) {
        static REPORTED: AtomicU64 = AtomicU64::new(0);
        let bit = 1 << self as u32;
        if REPORTED.fetch_or(bit, Ordering::Relaxed) & bit == 0 {
            // One write, so that processes do not interleave.
            let line = format!("{}{}: {detail}\n", self.prefix(), self.name());
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }

    pub(crate) fn refuse(self, errno: Errno, detail: impl Display) -> Errno {
        self.report(detail);
        errno
    }

    /// Refuses with `EINVAL` unless the rule `holds`.
    pub(crate) fn require(self, holds: bool, detail: impl Display) -> Verb {
        self.require_or(Errno::EINVAL, holds, detail)
    }

    pub(crate) fn require_or(self, errno: Errno, holds: bool, detail: impl Display) -> Verb {
        if holds { Ok(()) } else { Err(self.refuse(errno, detail)) }
    }
}

/// The names of the rules that a program's standard error reports as broken.
pub fn broken_rules(stderr: &str) -> Vec<&str> {
    names_after(BROKEN_PREFIX, stderr)
}

/// The names of the notes in a program's standard error.
pub fn notes(stderr: &str) -> Vec<&str> {
    names_after(NOTE_PREFIX, stderr)
}

fn names_after<'a>(prefix: &str, stderr: &'a str) -> Vec<&'a str> {
    stderr.split(prefix).skip(1).filter_map(|rest| rest.split(':').next()).collect()
}
