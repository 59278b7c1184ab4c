//! `Debug` for the public handles. Each shows what identifies it, and none of the provider's internals.

use crate::{
    CmConnection, CmListener, CompletionChannel, CompletionQueue, Context, Device, MemoryRegion,
    ProtectionDomain, QueuePair, SendList, SharedReceiveQueue,
};
use std::fmt;

/// Each name in braces is a method, whose result is shown as a field.
macro_rules! debug {
    ($($handle:ident { $($method:ident),* })*) => {$(
        impl fmt::Debug for $handle {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($handle))
                    $(.field(stringify!($method), &self.$method()))*
                    .finish_non_exhaustive()
            }
        }
    )*};
}

debug! {
    CmConnection { device, port, peer }
    CmListener { local_addr }
    CompletionChannel {}
    CompletionQueue {}
    Context { name }
    Device { name }
    MemoryRegion { size }
    ProtectionDomain {}
    QueuePair { number, capacity }
    SendList {}
    SharedReceiveQueue {}
}

#[cfg(feature = "internal-channel")]
use crate::MessageQueuePair;
#[cfg(feature = "internal-channel")]
debug! { MessageQueuePair { number } }
