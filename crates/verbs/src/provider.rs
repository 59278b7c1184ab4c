//! The choice between the two providers, made by a branch rather than a virtual call so that
//! posting and polling can be inlined.

use crate::Error;

/// One provider's handle on a verbs object. The two types have methods of the same names.
pub(crate) enum Provider<System, Soft> {
    System(System),
    Soft(Soft),
}

/// Evaluates one expression on whichever handle is there.
macro_rules! either {
    ($provider:expr, $handle:ident => $call:expr) => {
        match $provider {
            $crate::provider::Provider::System($handle) => $call,
            $crate::provider::Provider::Soft($handle) => $call,
        }
    };
}
pub(crate) use either;

pub(crate) const OTHER_CONTEXT: Error =
    Error::Invalid("objects of different contexts cannot be used together");
